//! Turning a source into an image, through the cache.

use shmem_api::internal::{Cache, DEVICE_HEADER, DEVICE_PRIMITIVES, includes_other_files};
use shmem_api::{Error, Result};

use super::source;
use crate::vendor::{Compiler, Program};

/// A compiler and the cache of its output. `cargo xtask kernels` uses it too, to check what a GPU
/// would get.
#[allow(missing_debug_implementations, reason = "a compiler has nothing to show")]
#[derive(Clone, Copy)]
pub struct Builder<'a> {
    /// The compiler.
    pub compiler: &'a dyn Compiler,
    /// The cache.
    pub cache: &'a Cache,
}

impl Builder<'_> {
    /// Builds a program's own source, which can include the device header.
    ///
    /// # Errors
    /// [`Error::Compile`], or why the compiler cannot link.
    pub fn program(
        &self,
        name: &str,
        source: &str,
        options: &[&str],
        is_linked: bool,
    ) -> Result<Vec<u8>> {
        let vendor = is_linked.then(|| self.compiler.vendor_calls()).transpose()?;
        let primitives = source::primitives(vendor.as_ref().map(|vendor| &*vendor.definitions));
        let headers = &[DEVICE_HEADER, (DEVICE_PRIMITIVES, &primitives)];
        let identity = vendor.map(|vendor| vendor.identity).unwrap_or_default();
        let link = is_linked.then_some(self.cache);
        self.build(&Program { name, source, headers, options, link }, &identity)
    }

    /// Builds `kernels`, which are ours and call the vendor.
    ///
    /// # Errors
    /// As for [`program`](Self::program).
    pub fn linked(&self, kernels: &str) -> Result<Vec<u8>> {
        let vendor = self.compiler.vendor_calls()?;
        let source = &(source::linked_prelude(&vendor.definitions) + kernels);
        let program = Program { link: Some(self.cache), ..Program::plain("linked", source) };
        self.build(&program, &vendor.identity)
    }

    fn build(&self, program: &Program, vendor: &str) -> Result<Vec<u8>> {
        let Program { name, source, headers, options, .. } = *program;
        let build = || match self.compiler.build(program) {
            Err(Error::Vendor { message, .. }) => {
                let log = message.strip_prefix(&format!("{name}: ")).unwrap_or(&message);
                Err(Error::Compile { name: name.into(), log: log.into() })
            }
            built => built.map(|(image, _)| image),
        };
        if includes_other_files(source, options) {
            return build();
        }
        let compiler = self.compiler.identity();
        let mut key = vec![&compiler, vendor, name, source];
        key.extend(headers.iter().map(|&(_, text)| text).chain(options.iter().copied()));
        self.cache.get_or_make(name, &key, build)
    }
}
