//! The program's own kernels: loading their modules, and launching them.

use std::collections::BTreeMap;
use std::ffi::{CString, c_void};
use std::sync::Arc;

use parking_lot::Mutex;
use shmem_api::backend::{Argument, Code, Kernel, Module, Scope};
use shmem_api::{Grid, Operation, Result};

use super::Gpu;
use super::stream::own;
use crate::modules::Registered;
use crate::vendor::{KernelFacts, Program, RawModule, RawStream};

/// # Safety
/// As for [`Shmem::load`](shmem_api::Shmem::load).
pub(super) unsafe fn load(gpu: &Arc<Gpu>, code: &Code) -> Result<Arc<dyn Module>> {
    let Gpu { context, modules, one_sided, .. } = &**gpu;
    let mut symbols = BTreeMap::new();
    // SAFETY: the caller vouches for the code.
    let module = unsafe {
        match *code {
            Code::Source { name, text, options, kernels, .. } => {
                let (builder, is_linked) = (modules.builder()?, !context.topology().has_atomics);
                if is_linked {
                    one_sided.linked(Operation::Kernel)?;
                }
                let program = Program { options, kernels, ..Program::plain(name, text) };
                let (image, lowered) = builder.program(&program, is_linked)?;
                symbols.extend(kernels.iter().map(|&name| name.into()).zip(lowered));
                modules.load_image(&image)?
            }
            Code::Image(image) => modules.load_image(image)?,
            Code::Loaded(raw) => modules.register(RawModule(raw.expose_provenance()))?,
            _ => return Err(context.unsupported(Operation::Kernel, "this version lacks that form")),
        }
    };
    Ok(Arc::new(GpuModule { gpu: gpu.clone(), module, symbols }))
}

/// # Safety
/// As for [`Stream::launch`](shmem_api::Stream::launch), and the stream is live.
pub(super) unsafe fn launch(
    gpu: &Arc<Gpu>,
    kernel: &dyn Kernel,
    grid: &Grid,
    arguments: &[Argument],
    on: RawStream,
) -> Result<()> {
    let kernel = own(kernel, gpu, |kernel: &GpuKernel| &kernel.gpu, "kernel")?;
    let unknown = || gpu.context.unsupported(Operation::Kernel, "it cannot pass such an argument");
    // The driver reads each parameter through a pointer, and may take that to be aligned.
    let (mut packed, mut starts) = (Vec::<u128>::new(), Vec::with_capacity(arguments.len()));
    for argument in arguments {
        let (address, handle);
        let bytes = match *argument {
            Argument::Value(bytes) => bytes,
            Argument::Pointer(place) => {
                address = gpu.context.address(place).ok_or_else(unknown)?.to_ne_bytes();
                &address
            }
            Argument::Team { slot, .. } => {
                // The driver takes as many of these bytes as the parameter has.
                handle = kernel.handle_to(slot, starts.len())?.to_le_bytes();
                &handle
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
    unsafe { gpu.driver().launch_grid(kernel.facts.raw, grid, &mut pointers, on) }
}

struct GpuModule {
    gpu: Arc<Gpu>,
    module: Registered,
    /// By the C++ name.
    symbols: BTreeMap<String, String>,
}

impl Module for GpuModule {
    fn kernel(&self, name: &str) -> Result<Option<Arc<dyn Kernel>>> {
        let _open = self.gpu.context.open()?;
        let symbol = self.symbols.get(name).map_or(name, String::as_str);
        let Ok(symbol) = CString::new(symbol) else { return Ok(None) };
        // SAFETY: the module stays loaded until the finish.
        let facts = unsafe { self.gpu.modules.kernel(self.module.raw, symbol) }?;
        let (gpu, has_header, last_asked) =
            (self.gpu.clone(), self.module.has_header, Mutex::default());
        Ok(facts.map(|facts| Arc::new(GpuKernel { gpu, facts, has_header, last_asked }) as _))
    }
}

struct GpuKernel {
    gpu: Arc<Gpu>,
    facts: KernelFacts,
    has_header: bool,
    /// A block's threads and shared memory, and how many such blocks fit on a multiprocessor.
    last_asked: Mutex<((usize, usize), usize)>,
}

impl GpuKernel {
    /// Ours if the module includes our header and that parameter can take it, and otherwise the vendor's.
    fn handle_to(&self, slot: usize, parameter: usize) -> Result<isize> {
        let is_nvshmems =
            self.parameter_sizes().is_some_and(|it| it[parameter] == size_of::<i32>());
        let context = &self.gpu.context;
        let team = context.teams.get(slot)?;
        match team.vendor {
            _ if self.has_header && !is_nvshmems => Ok(team.scratch.kernel_team as isize),
            _ if slot == Scope::World as usize => Ok(context.library()?.world().0),
            Some(vendor) => Ok(vendor.raw.0),
            None => {
                let reason = format!(
                    "the kernel takes the vendor's teams, which has none for PEs {:?}; pass the \
                     world, or take an anyshmem::Team",
                    team.members
                );
                Err(context.unsupported(Operation::Kernel, reason))
            }
        }
    }
}

impl Kernel for GpuKernel {
    fn parameter_sizes(&self) -> Option<&[usize]> {
        self.facts.parameter_sizes.as_deref()
    }

    fn resident_blocks(&self, threads: usize, shared_bytes: usize) -> Result<usize> {
        if threads > self.facts.max_threads || shared_bytes > self.facts.max_shared_bytes {
            return Ok(0);
        }
        let (_open, mut last) = (self.gpu.context.open()?, self.last_asked.lock());
        if last.0 != (threads, shared_bytes) {
            // SAFETY: the module stays loaded until the finish, and the block is within its limits.
            let each =
                unsafe { self.gpu.driver().occupancy(self.facts.raw, threads, shared_bytes) }?;
            *last = ((threads, shared_bytes), each);
        }
        Ok(self.gpu.context.topology().resident_blocks(last.1))
    }
}
