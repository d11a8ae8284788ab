//! Turning a source into an image, through the cache.

use shmem_api::internal::{
    Cache, DEVICE_HEADER, DEVICE_PRIMITIVES, DEVICE_TEAMS, includes_other_files,
};
use shmem_api::{Error, Result};

use super::source;
use crate::vendor::{Built, Compiler, Program};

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
    /// Builds a program's own source, which can include the device header or the vendor's. Gives the
    /// image, and the symbol of each of its `kernels`.
    ///
    /// # Errors
    /// [`Error::Compile`], or why the compiler cannot link.
    pub fn program(&self, program: &Program, is_linked: bool) -> Result<(Vec<u8>, Vec<String>)> {
        let vendor = is_linked.then(|| self.compiler.vendor_calls()).transpose()?;
        let primitives = source::primitives(vendor.as_ref().map(|vendor| &*vendor.definitions));
        let headers = &[DEVICE_HEADER, DEVICE_TEAMS, (DEVICE_PRIMITIVES, &primitives)];
        let identity = vendor.map(|vendor| vendor.identity).unwrap_or_default();
        let program = Program { headers, link: is_linked.then_some(self.cache), ..*program };
        match self.build(&program, &identity) {
            // Only the compiler sees what the source's own headers include.
            Err(Error::Compile { log, .. }) if self.compiler.misses_vendor(&log) => {
                let identity = self.compiler.vendor_calls()?.identity;
                let link = Some(self.cache);
                self.build(&Program { link, includes_vendor: true, ..program }, &identity)
            }
            built => built,
        }
    }

    /// Builds `kernels`, which are ours and call the vendor.
    ///
    /// # Errors
    /// As for [`program`](Self::program).
    pub fn linked(&self, kernels: &str) -> Result<Vec<u8>> {
        let vendor = self.compiler.vendor_calls()?;
        let source = &(source::linked_prelude(&vendor.definitions) + kernels);
        let program = Program { link: Some(self.cache), ..Program::plain("linked", source) };
        Ok(self.build(&program, &vendor.identity)?.0)
    }

    fn build(&self, program: &Program, vendor: &str) -> Result<(Vec<u8>, Vec<String>)> {
        let Program { name, source, headers, options, kernels, .. } = *program;
        // In the cache, a line for each symbol comes before the image.
        let build = || match self.compiler.build(program) {
            Ok(Built { image, symbols, .. }) => {
                Ok(symbols.iter().flat_map(|it| it.bytes().chain(*b"\n")).chain(image).collect())
            }
            Err(Error::Vendor { message, .. }) => {
                let log = message.strip_prefix(&format!("{name}: ")).unwrap_or(&message);
                Err(Error::Compile { name: name.into(), log: log.into() })
            }
            Err(error) => Err(error),
        };
        let (compiler, names) = (self.compiler.identity(), kernels.join("\n"));
        let mut key = vec![&compiler, vendor, name, source, &names];
        key.extend(headers.iter().map(|&(_, text)| text).chain(options.iter().copied()));
        let entry: Vec<u8> = match includes_other_files(source, options, &[DEVICE_HEADER.0]) {
            true => build()?,
            false => self.cache.get_or_make(name, &key, build)?,
        };
        let mut parts = entry.splitn(kernels.len() + 1, |&byte| byte == b'\n');
        let symbols = parts.by_ref().take(kernels.len()).map(String::from_utf8_lossy);
        let symbols = symbols.map(String::from).collect();
        Ok((parts.next().unwrap_or_default().to_vec(), symbols))
    }
}
