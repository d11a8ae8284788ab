//! The driver's calls for the program's own kernels.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use shmem_api::{Error, Grid, Operation, Result};
use shmem_gpu::internal::{KernelFacts, Loader, RawKernel, RawModule, RawStream};

use super::gpu::{Gpu, within};
use crate::sys::cuda::*;

#[inline]
pub(super) fn early_start() -> CUlaunchAttribute {
    // SAFETY: it is plain data, for which zeros are valid.
    let mut attribute: CUlaunchAttribute = unsafe { std::mem::zeroed() };
    attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attribute.value.programmaticStreamSerializationAllowed = 1;
    attribute
}

/// It points to `attribute`.
#[inline]
pub(super) fn launch_config(
    grid: &Grid,
    attribute: &mut CUlaunchAttribute,
    stream: RawStream,
) -> CUlaunchConfig {
    let [blocks, threads] =
        [grid.blocks(), grid.threads()].map(|sizes| sizes.map(|size| size as u32));
    CUlaunchConfig {
        gridDimX: blocks[0],
        gridDimY: blocks[1],
        gridDimZ: blocks[2],
        blockDimX: threads[0],
        blockDimY: threads[1],
        blockDimZ: threads[2],
        sharedMemBytes: grid.shared_bytes() as u32,
        hStream: stream.0 as _,
        attrs: attribute,
        numAttrs: 1,
    }
}

impl Gpu {
    /// Hopper brought such launches, and CUDA 12.3 lets a graph capture them.
    #[inline]
    pub(super) fn can_start_early(&self) -> bool {
        self.arch >= 90 && self.cuda.version >= 12_030
    }

    /// `None` before CUDA 12.4.
    ///
    /// # Safety
    /// The kernel is live, and the context is current.
    unsafe fn parameter_sizes(&self, kernel: CUfunction) -> Option<Vec<usize>> {
        let ask = self.cuda.recent.cuFuncGetParamInfo.as_ref().ok()?;
        let mut sizes = Vec::new();
        loop {
            let (mut offset, mut size) = (0, 0);
            // SAFETY: the outputs are valid, and the driver refuses an index past the last.
            match unsafe { ask(kernel.cast(), sizes.len(), &mut offset, &mut size) } {
                CUDA_SUCCESS => sizes.push(size),
                CUDA_ERROR_INVALID_VALUE => return Some(sizes),
                _ => return None,
            }
        }
    }
}

impl Loader for Gpu {
    unsafe fn load_module(&self, image: &[u8]) -> Result<RawModule> {
        // The driver takes no length: PTX ends at a NUL, and a cubin needs the heap's alignment.
        let image = [image, &[0]].concat();
        let mut module = null_mut();
        within!(self, cuModuleLoadData(&mut module, image.as_ptr().cast()))?;
        Ok(RawModule(module as usize))
    }

    unsafe fn variable(&self, module: RawModule, name: &CStr) -> Result<Option<(usize, usize)>> {
        let (mut address, mut size, module, name) = (0, 0, module.0 as _, name.as_ptr());
        within!(self, cuModuleGetGlobal_v2(&mut address, &mut size, module, name), unless CUDA_ERROR_NOT_FOUND)
            .map(|is_found| is_found.then_some((address as usize, size)))
    }

    unsafe fn kernel(&self, module: RawModule, name: &CStr) -> Result<Option<KernelFacts>> {
        let (_current, mut kernel) = (self.enter()?, null_mut());
        let (module, name) = (module.0 as _, name.as_ptr());
        if !within!(self, cuModuleGetFunction(&mut kernel, module, name), unless CUDA_ERROR_NOT_FOUND)?
        {
            return Ok(None);
        }
        // Under lazy loading, asking about a kernel's code also brings that code to the device.
        let ask = |attribute| {
            let mut value = 0;
            within!(self, cuFuncGetAttribute(&mut value, attribute, kernel)).map(|()| value)
        };
        ask(CU_FUNC_ATTRIBUTE_NUM_REGS)?;
        // More than 48 KiB must be asked for. A refusal leaves the limit that is read below.
        let most = self.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
            - ask(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
        let _ = within!(
            self,
            cuFuncSetAttribute(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)
        );
        Ok(Some(KernelFacts {
            raw: RawKernel(kernel as usize),
            // SAFETY: the kernel was just found, in this context.
            parameter_sizes: unsafe { self.parameter_sizes(kernel) },
            max_threads: ask(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)? as usize,
            max_shared_bytes: ask(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)? as usize,
        }))
    }

    unsafe fn occupancy(&self, kernel: RawKernel, threads: usize, shared: usize) -> Result<usize> {
        let (mut blocks, kernel, threads) = (0, kernel.0 as _, threads as _);
        within!(
            self,
            cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut blocks, kernel, threads, shared)
        )?;
        Ok(blocks as usize)
    }

    unsafe fn launch_grid(
        &self,
        kernel: RawKernel,
        grid: &Grid,
        arguments: &mut [*mut c_void],
        stream: RawStream,
    ) -> Result<()> {
        let (_current, api) = (self.enter()?, &self.cuda.api);
        let [[bx, by, bz], [tx, ty, tz]] =
            [grid.blocks(), grid.threads()].map(|sizes| sizes.map(|size| size as u32));
        let (kernel, shared, on) = (kernel.0 as _, grid.shared_bytes() as u32, stream.0 as _);
        let list = if arguments.is_empty() { null_mut() } else { arguments.as_mut_ptr() };
        let (launch, cooperative) = (api.cuLaunchKernel, api.cuLaunchCooperativeKernel);
        // SAFETY: the caller vouches for the handles and the arguments.
        let (call, status) = unsafe {
            if grid.is_cooperative() {
                (
                    "cuLaunchCooperativeKernel",
                    cooperative(kernel, bx, by, bz, tx, ty, tz, shared, on, list),
                )
            } else if grid.is_early() && self.can_start_early() {
                let mut early = early_start();
                let config = launch_config(grid, &mut early, stream);
                ("cuLaunchKernelEx", (api.cuLaunchKernelEx)(&config, kernel, list, null_mut()))
            } else {
                (
                    "cuLaunchKernel",
                    launch(kernel, bx, by, bz, tx, ty, tz, shared, on, list, null_mut()),
                )
            }
        };
        self.cuda.check(call, status).map_err(|error| match status {
            // These refuse one launch, and leave the context as it was.
            CUDA_ERROR_INVALID_VALUE
            | CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
            | CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE => Error::Invalid {
                operation: Operation::Kernel,
                reason: format!("{error}, for {grid:?}"),
            },
            _ => error,
        })
    }
}
