//! The state that NVSHMEM gives to device code. It shows failures that no call reports.

use std::ffi::c_int;

use shmem_api::Result;
use shmem_gpu::internal::{Driver, Loader};

use super::exits::{self, check};
use super::loaded::Loaded;
use crate::cuda::gpu::Gpu;

/// The start of `nvshmemi_device_host_state_t`, whose layout is part of NVSHMEM's ABI.
#[repr(C)]
#[derive(Default)]
pub struct DeviceState {
    _before: [u32; 8],
    job_connectivity: c_int,
    _between: [u32; 15],
    team_pool: usize,
}

impl DeviceState {
    /// Has NVSHMEM fill a module that holds nothing else, and copies it back.
    ///
    /// # Safety
    /// NVSHMEM is started on this GPU, and no other thread calls it.
    pub unsafe fn read(found: &Loaded, gpu: &Gpu) -> Result<Self> {
        const INIT: &str = "nvshmemx_cumodule_init";
        let ptx = format!(
            ".version 7.0\n.target sm_70\n.address_size 64\n\
             .visible .const .align 8 .b8 nvshmemi_device_state_d[8192];\n\
             .visible .const .align 4 .u32 nvshmemi_device_lib_version_d[3] = {{{}}};\n",
            found.version.replace('.', ", ")
        );
        let (_current, api, mut state) = (gpu.enter()?, &found.api, Self::default());
        // SAFETY: it is whole PTX, whose variable is longer than `state`, and the copy ends in here.
        unsafe {
            let module = gpu.load_module(ptx.as_bytes())?;
            check(INIT, exits::inside(INIT, || (api.nvshmemx_cumodule_init)(module.0 as _)))?;
            if let Some((source, _)) = gpu.variable(module, c"nvshmemi_device_state_d")? {
                let stream = gpu.create_stream(false)?;
                gpu.copy((&raw mut state).expose_provenance(), source, size_of::<Self>(), stream)?;
                gpu.synchronize(stream)?;
                gpu.destroy_stream(stream)?;
            }
            (api.nvshmemx_cumodule_finalize)(module.0 as _);
        }
        Ok(state)
    }

    /// Whether atomics go through a transport. One that finds no adapter fails without a word.
    pub fn has_transport(&self) -> bool {
        // Up to `NVSHMEMI_JOB_GPU_LDST`, a signal add is a GPU atomic whatever the link.
        self.job_connectivity > 2
    }

    /// Whether NVSHMEM has freed its teams, which leaves their address here.
    pub fn has_lost_teams(&self, gpu: &Gpu) -> bool {
        self.team_pool != 0 && gpu.is_allocated(self.team_pool) == Ok(false)
    }
}
