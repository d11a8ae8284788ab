//! Building and loading the modules that are not needed in every job.

use std::ffi::CStr;
use std::sync::Arc;

use parking_lot::Mutex;
use shmem_api::backend::Place;
use shmem_api::internal::Cache;
use shmem_api::{Error, Operation, Result};

use crate::device::Context;
use crate::failure::Health;
use crate::kernels::{Builder, KernelTable, ModuleContext};
use crate::vendor::{Compiler, RawModule};

fn invalid(reason: impl Into<String>) -> Error {
    Error::Invalid { operation: Operation::Kernel, reason: reason.into() }
}

pub(crate) struct Modules {
    context: Arc<Context>,
    health: Arc<Health>,
    compiler: Result<Box<dyn Compiler>>,
    cache: Cache,
    /// Those that have been given their contexts.
    registered: Mutex<Vec<RawModule>>,
}

impl Modules {
    pub fn new(health: Arc<Health>, compiler: Result<Box<dyn Compiler>>, cache: Cache) -> Self {
        let context = health.context.clone();
        Self { context, health, compiler, cache, registered: Mutex::default() }
    }

    pub fn builder(&self) -> Result<Builder<'_>> {
        match &self.compiler {
            Ok(compiler) => Ok(Builder { compiler: &**compiler, cache: &self.cache }),
            Err(why) => Err(self.context.unsupported(Operation::Kernel, why.to_string())),
        }
    }

    /// Builds and loads `source`, whose kernels are ours and call the vendor.
    pub fn link(&self, source: &str) -> Result<KernelTable> {
        // SAFETY: the image is our own source, linked with the running library's device code.
        let module = unsafe { self.load_image(&self.builder()?.linked(source)?) }?;
        let kernel = |name: &&CStr| {
            // SAFETY: the module is never unloaded.
            let found = unsafe { self.context.driver.kernel(module, name) }?;
            let lost =
                || self.context.unsupported(Operation::Kernel, format!("the link lost {name:?}"));
            found.map(|facts| facts.raw).ok_or_else(lost)
        };
        KernelTable::new(source, |names| names.iter().map(kernel).collect())
    }

    /// # Safety
    /// The image is whole, and any vendor code in it fits the library.
    pub unsafe fn load_image(&self, image: &[u8]) -> Result<RawModule> {
        let refusal =
            |why| invalid(format!("the driver refuses the module ({why}); build it for this GPU"));
        // SAFETY: the caller's promise is the same.
        unsafe { self.register(self.context.driver.load_module(image).map_err(refusal)?) }
    }

    /// Gives a module our context and the vendor's, if it has a use for them.
    ///
    /// # Safety
    /// The module stays loaded until the finish, and any vendor code in it fits the library.
    pub unsafe fn register(&self, module: RawModule) -> Result<RawModule> {
        let mut known = self.registered.lock();
        if known.contains(&module) {
            return Ok(module);
        }
        let Context { base, rank, ref bases, ref driver, .. } = *self.context;
        let atomics = self.context.topology().atomics as usize;
        let context = ModuleContext { control: base, rank, n_pes: bases.len(), atomics };
        // SAFETY: the module is live, and the variable has the context's size.
        unsafe {
            if let Some((address, size)) = driver.variable(module, c"anyshmem_context")? {
                if size != size_of::<ModuleContext>() {
                    return Err(invalid("the module is of another anyshmem; compile it again"));
                }
                self.health.host.write(Place::Private { address }, bytemuck::bytes_of(&context))?;
            }
            self.health.host.run(|stream| {
                self.health.wait_in_library("set-up of a module", move |library| {
                    library.init_module(module, stream)
                })
            })?;
        }
        known.push(module);
        Ok(module)
    }
}
