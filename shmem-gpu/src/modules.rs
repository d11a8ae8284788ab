//! The program's own kernels: loading their modules, and launching them.

use std::any::Any;
use std::ffi::{CString, c_void};
use std::sync::Arc;

use parking_lot::Mutex;
use shmem_api::backend::{Argument, Code, Kernel, Module, Place};
use shmem_api::{Error, Grid, Operation, Result};

use crate::args::Context;
use crate::gpu::Gpu;
use crate::{Builder, KernelFacts, Loader, RawModule, RawStream};

fn invalid(reason: String) -> Error {
    Error::Invalid { operation: Operation::Kernel, reason }
}

impl Gpu {
    pub fn loader(&self) -> Result<&dyn Loader> {
        self.driver
            .loader()
            .ok_or_else(|| self.unsupported(Operation::Kernel, "it loads no modules"))
    }

    pub fn builder(&self) -> Result<Builder<'_>> {
        match &self.compiler {
            Ok(compiler) => Ok(Builder { compiler: &**compiler, cache: &self.cache }),
            Err(why) => Err(self.unsupported(Operation::Kernel, why.to_string())),
        }
    }

    /// # Safety
    /// As for [`Shmem::load`](shmem_api::Shmem::load).
    pub unsafe fn load_code(self: &Arc<Self>, code: &Code) -> Result<Arc<dyn Module>> {
        // SAFETY: the caller vouches for the code.
        let raw = unsafe {
            match *code {
                Code::Source { name, text, options, .. } => {
                    let (builder, is_linked) = (self.builder()?, !self.routes().has_atomics);
                    if is_linked {
                        self.linked(Operation::Kernel)?;
                    }
                    self.load_image(&builder.program(name, text, options, is_linked)?)?
                }
                Code::Image(image) => self.load_image(image)?,
                Code::Loaded(raw) => self.register(RawModule(raw.expose_provenance()))?,
                _ => {
                    return Err(self.unsupported(Operation::Kernel, "this version lacks that form"));
                }
            }
        };
        Ok(Arc::new(GpuModule { gpu: self.clone(), raw }))
    }

    /// # Safety
    /// The image is whole, and any vendor code in it fits the library.
    pub unsafe fn load_image(&self, image: &[u8]) -> Result<RawModule> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            let module = self.loader()?.load_module(image).map_err(|error| {
                invalid(format!("the driver refuses the module ({error}); build it for this GPU"))
            })?;
            self.register(module)
        }
    }

    /// Gives a module our context and the vendor's, if it has a use for them.
    ///
    /// # Safety
    /// The module stays loaded until the finish, and any vendor code in it fits the library.
    unsafe fn register(&self, module: RawModule) -> Result<RawModule> {
        let mut known = self.modules.lock();
        if known.contains(&module) {
            return Ok(module);
        }
        let context = Context {
            control: self.base,
            rank: self.rank,
            n_pes: self.bases.len(),
            atomics: self.routes().atomics as usize,
        };
        // SAFETY: the module is live, and the variable has the context's size.
        unsafe {
            if let Some((address, size)) = self.loader()?.variable(module, c"anyshmem_context")? {
                if size != size_of::<Context>() {
                    return Err(invalid(
                        "the module is of another anyshmem; compile it again".into(),
                    ));
                }
                self.write(Place::Private { address }, bytemuck::bytes_of(&context))?;
            }
            self.on_lane(|stream| {
                self.wait_in_library("set-up of a module", move |library| {
                    library.init_module(module, stream)
                })
            })?;
        }
        known.push(module);
        Ok(module)
    }

    /// # Safety
    /// As for [`Stream::launch`](shmem_api::Stream::launch), and the stream is live.
    pub unsafe fn launch_program(
        self: &Arc<Self>,
        kernel: &dyn Kernel,
        grid: &Grid,
        arguments: &[Argument],
        on: RawStream,
    ) -> Result<()> {
        let kernel = (kernel as &dyn Any)
            .downcast_ref::<GpuKernel>()
            .filter(|kernel| Arc::ptr_eq(&kernel.gpu, self))
            .ok_or(Error::OtherWorld { what: "kernel" })?;
        let unknown = || self.unsupported(Operation::Kernel, "it cannot pass such an argument");
        // The driver reads each parameter through a pointer, and may take that to be aligned.
        let (mut packed, mut starts) = (Vec::<u128>::new(), Vec::with_capacity(arguments.len()));
        for argument in arguments {
            let address;
            let bytes = match *argument {
                Argument::Value(bytes) => bytes,
                Argument::Pointer(place) => {
                    address = self.address(place).ok_or_else(unknown)?.to_ne_bytes();
                    &address
                }
                _ => return Err(unknown()),
            };
            let start = packed.len();
            packed.resize(start + bytes.len().div_ceil(size_of::<u128>()), 0);
            bytemuck::cast_slice_mut(&mut packed[start..])[..bytes.len()].copy_from_slice(bytes);
            starts.push(start);
        }
        let first = packed.as_mut_ptr();
        let mut pointers: Vec<*mut c_void> =
            starts.into_iter().map(|start| first.wrapping_add(start).cast()).collect();
        // SAFETY: the caller vouches for the kernel and its arguments, which the driver copies.
        unsafe { self.loader()?.launch_grid(kernel.facts.raw, grid, &mut pointers, on) }
    }
}

struct GpuModule {
    gpu: Arc<Gpu>,
    raw: RawModule,
}

impl Module for GpuModule {
    fn kernel(&self, name: &str) -> Result<Option<Arc<dyn Kernel>>> {
        let (_open, Ok(name)) = (self.gpu.open()?, CString::new(name)) else { return Ok(None) };
        // SAFETY: the module stays loaded until the finish.
        let facts = unsafe { self.gpu.loader()?.kernel(self.raw, &name) }?;
        Ok(facts.map(|facts| {
            Arc::new(GpuKernel { gpu: self.gpu.clone(), facts, last_asked: Mutex::default() }) as _
        }))
    }
}

struct GpuKernel {
    gpu: Arc<Gpu>,
    facts: KernelFacts,
    /// A block's threads and shared memory, and how many such blocks fit on a multiprocessor.
    last_asked: Mutex<((usize, usize), usize)>,
}

impl Kernel for GpuKernel {
    fn parameter_sizes(&self) -> Option<&[usize]> {
        self.facts.parameter_sizes.as_deref()
    }

    fn resident_blocks(&self, threads: usize, shared_bytes: usize) -> Result<usize> {
        if threads > self.facts.max_threads || shared_bytes > self.facts.max_shared_bytes {
            return Ok(0);
        }
        let (_open, mut last) = (self.gpu.open()?, self.last_asked.lock());
        if last.0 != (threads, shared_bytes) {
            // SAFETY: the module stays loaded until the finish, and the block is within its limits.
            let each =
                unsafe { self.gpu.loader()?.occupancy(self.facts.raw, threads, shared_bytes) }?;
            *last = ((threads, shared_bytes), each);
        }
        // MPS limits how many multiprocessors a PE may use, but not which. At worst all get the same.
        let routes = self.gpu.routes();
        Ok((last.1 * routes.max_blocks).div_ceil(routes.sharers))
    }
}
