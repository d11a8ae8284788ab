//! HIP's calls for the program's own kernels.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use shmem_api::{Grid, Result};
use shmem_gpu::internal::{KernelFacts, Loader, RawKernel, RawModule, RawStream};

use super::gpu::{Gpu, on};
use crate::sys::hip::*;

impl Loader for Gpu {
    unsafe fn load_module(&self, image: &[u8]) -> Result<RawModule> {
        // A module may keep pointing into its image, and is never unloaded. HIP is given no length,
        // so text must end.
        let (image, mut module) = ([image, &[0]].concat().leak(), null_mut());
        on!(self, hipModuleLoadData(&mut module, image.as_ptr().cast()))?;
        Ok(RawModule(module as usize))
    }

    unsafe fn variable(&self, module: RawModule, name: &CStr) -> Result<Option<(usize, usize)>> {
        let (mut address, mut size, module, name) = (null_mut(), 0, module.0 as _, name.as_ptr());
        on!(self, hipModuleGetGlobal(&mut address, &mut size, module, name), unless hipErrorNotFound)
            .map(|is_found| is_found.then_some((address as usize, size)))
    }

    unsafe fn kernel(&self, module: RawModule, name: &CStr) -> Result<Option<KernelFacts>> {
        let (mut kernel, module, name) = (null_mut(), module.0 as _, name.as_ptr());
        if !on!(self, hipModuleGetFunction(&mut kernel, module, name), unless hipErrorNotFound)? {
            return Ok(None);
        }
        let ask = |attribute| {
            let mut value = 0;
            on!(self, hipFuncGetAttribute(&mut value, attribute, kernel)).map(|()| value)
        };
        let (mut room, shared) = (0, hipDeviceAttributeMaxSharedMemoryPerBlock);
        on!(self, hipDeviceGetAttribute(&mut room, shared, self.device))?;
        Ok(Some(KernelFacts {
            raw: RawKernel(kernel as usize),
            // HIP has no call that tells them.
            parameter_sizes: None,
            max_threads: ask(HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)? as usize,
            max_shared_bytes: (room - ask(HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?).max(0) as usize,
        }))
    }

    unsafe fn occupancy(&self, kernel: RawKernel, threads: usize, shared: usize) -> Result<usize> {
        let (mut blocks, kernel, threads) = (0, kernel.0 as _, threads as _);
        let fit = &mut blocks;
        on!(
            self,
            hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(fit, kernel, threads, shared)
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
        let [[bx, by, bz], [tx, ty, tz]] =
            [grid.blocks(), grid.threads()].map(|sizes| sizes.map(|size| size as u32));
        let (f, shared, on) = (kernel.0 as _, grid.shared_bytes() as u32, stream.0 as _);
        let list = arguments.as_mut_ptr();
        if grid.is_cooperative() {
            on!(self, hipModuleLaunchCooperativeKernel(f, bx, by, bz, tx, ty, tz, shared, on, list))
        } else {
            on!(
                self,
                hipModuleLaunchKernel(f, bx, by, bz, tx, ty, tz, shared, on, list, null_mut())
            )
        }
    }
}
