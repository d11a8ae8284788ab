//! Building and loading the modules that are not needed in every job.

use std::ffi::{CStr, CString};
use std::sync::Arc;

use parking_lot::Mutex;
use shmem_api::backend::{Place, Scope};
use shmem_api::internal::Cache;
use shmem_api::{Error, Operation, Result};

use crate::device::Context;
use crate::failure::Health;
use crate::kernels::{Builder, KernelTable, ModuleContext};
use crate::vendor::deadline::{COMPILING, OWN_WORK};
use crate::vendor::{Compiler, KernelFacts, RawModule};

fn invalid(reason: impl Into<String>) -> Error {
    Error::Invalid { operation: Operation::Kernel, reason: reason.into() }
}

/// A module that has been given its contexts.
#[derive(Clone, Copy)]
pub(crate) struct Registered {
    pub raw: RawModule,
    /// Whether it includes the device header.
    pub has_header: bool,
}

pub(crate) struct Modules {
    context: Arc<Context>,
    health: Arc<Health>,
    compiler: Result<Box<dyn Compiler>>,
    cache: Cache,
    registered: Mutex<Vec<Registered>>,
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
        let module = unsafe { self.load_image(&self.builder()?.linked(source)?) }?.raw;
        let kernel = |name: &&CStr| {
            // SAFETY: the module is never unloaded.
            let found = unsafe { self.kernel(module, (*name).into()) }?;
            let lost =
                || self.context.unsupported(Operation::Kernel, format!("the link lost {name:?}"));
            found.map(|facts| facts.raw).ok_or_else(lost)
        };
        KernelTable::new(source, |names| names.iter().map(kernel).collect())
    }

    /// # Safety
    /// The image is whole, and any vendor code in it fits the library.
    pub unsafe fn load_image(&self, image: &[u8]) -> Result<Registered> {
        let refusal =
            |why| invalid(format!("the driver refuses the module ({why}); build it for this GPU"));
        let image = image.to_vec();
        // The driver compiles an image that is PTX.
        let loaded = self.health.wait_in_driver("loading a module", COMPILING, move |driver| {
            // SAFETY: the caller's promise is the same.
            Ok(unsafe { driver.load_module(&image) })
        })?;
        // SAFETY: likewise.
        unsafe { self.register(loaded.map_err(refusal)?) }
    }

    /// # Safety
    /// The module stays loaded.
    pub unsafe fn kernel(&self, module: RawModule, name: CString) -> Result<Option<KernelFacts>> {
        // SAFETY: the caller's promise is the same.
        self.health.wait_in_driver("loading a kernel", OWN_WORK, move |driver| unsafe {
            driver.kernel(module, &name)
        })
    }

    /// Gives a module our context and the vendor's, if it has a use for them.
    ///
    /// # Safety
    /// The module stays loaded until the finish, and any vendor code in it fits the library.
    pub unsafe fn register(&self, module: RawModule) -> Result<Registered> {
        let mut known = self.registered.lock();
        if let Some(&registered) = known.iter().find(|it| it.raw == module) {
            return Ok(registered);
        }
        let Context { base, rank, ref bases, .. } = *self.context;
        let atomics = self.context.topology().atomics as usize;
        let world = self.context.layout.slot(Scope::World as usize, bases.len()).kernel_team;
        let context = ModuleContext { control: base, rank, n_pes: bases.len(), atomics, world };
        // SAFETY: the module is live, and the variable has the context's size.
        let registered = unsafe {
            let found =
                self.health.wait_in_driver("loading a module", COMPILING, move |driver| {
                    driver.variable(module, c"anyshmem_context")
                })?;
            if let Some((address, size)) = found {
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
            Registered { raw: module, has_header: found.is_some() }
        };
        known.push(registered);
        Ok(registered)
    }
}
