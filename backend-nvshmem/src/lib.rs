//! anyshmem's backend for NVIDIA GPUs.
//!
//! It finds and loads NVSHMEM, the CUDA driver and NVRTC at run time, so it builds without any of
//! them. Programs reach it through the `anyshmem` crate; docs/nvshmem.md is its manual.
//!
//! Imports run one way: `compiler`, `library`, `cuda`, `sys`.

mod compiler;
mod cuda;
mod error;
mod library;
mod sys;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use shmem_api::backend::{Join, Provider};
use shmem_api::platform::{Arch, Requirement};
use shmem_api::{Error, Operation, Result, Settings, Support};
use shmem_gpu::GpuShmem;
use shmem_gpu::internal::bootstrap::device_for;
use shmem_gpu::internal::nccl::Nccl;
use shmem_gpu::internal::{Compiler, Toolchain, interfaces};
use shmem_platform::internal::{environment, search};

use crate::cuda::driver::CudaDriver;
use crate::cuda::gpu::Gpu;
use crate::error::{NAME, unavailable};
use crate::library::bootstrap::Id;
use crate::library::loaded::Loaded;
use crate::library::{bootstrap, defaults, locate};

/// Starts the NVSHMEM backend, which has one PE per process, and one world in a process's life.
#[derive(Clone, Copy, Debug)]
pub struct Nvshmem;

impl Nvshmem {
    /// The variables that a launcher should give every PE of a job, where the user has not set them.
    pub fn variables(settings: &Settings, is_one_host: bool) -> Vec<(&'static str, String)> {
        let one_host = if is_one_host { defaults::one_host() } else { Vec::new() };
        let all = one_host.into_iter().chain(defaults::any_job(settings));
        all.map(|(name, value)| (name, value.into())).collect()
    }

    /// Sets those [`variables`](Self::variables) that have no value, if the process has one thread.
    ///
    /// It must come before [`probe`](Provider::probe), which starts the driver and so its threads.
    pub fn prepare(settings: &Settings, is_one_host: bool) {
        environment::set_defaults(&defaults::any_job(settings));
        // The loopback goes first, in case NVML leaves a thread behind.
        if is_one_host && environment::set_defaults(&[defaults::LOOPBACK]) {
            environment::set_defaults(&defaults::one_host());
        }
    }

    /// The file of NVSHMEM's device functions for an NVIDIA architecture, for Triton's kernels. It lies
    /// beside the host library that a job uses. Finding it needs no GPU.
    ///
    /// # Errors
    /// [`Error::Unavailable`] with the places tried, or [`Error::Setting`] for a wrong `NVSHMEM_HOME`.
    pub fn device_bitcode(arch: Arch) -> Result<PathBuf> {
        locate::bitcode(arch)
    }
}

impl Provider for Nvshmem {
    type Backend = GpuShmem;

    fn name(&self) -> &'static str {
        NAME
    }

    fn priority(&self) -> Option<i32> {
        Some(100)
    }

    fn requirement(&self) -> Requirement {
        Requirement::new().at_least(Arch::nvidia(7, 0))
    }

    fn supports(&self, operation: Operation, all_mapped: bool) -> Option<Support> {
        Some(shmem_gpu::internal::expected_support(operation, all_mapped))
    }

    fn probe(&self, _settings: &Settings) -> Result<String> {
        let (cuda, found) = installed()?;
        check_interface()?;
        let (path, gpus, driver) = (found.path.display(), cuda.gpus, cuda.release());
        let plural = if gpus == 1 { "" } else { "s" };
        let nccl = locate::nccl(&found.path, cuda.major());
        let nccl = nccl.map_or("no NCCL".into(), |file| format!("NCCL at {}", file.display()));
        Ok(format!(
            "{} at {path}, CUDA {driver} driver, {gpus} GPU{plural}, {nccl}",
            found.release()
        ))
    }

    fn version(&self, _settings: &Settings) -> Option<String> {
        Some(installed().ok()?.1.release())
    }

    fn start(&self, settings: &Settings) -> Result<Vec<GpuShmem>> {
        Self::prepare(settings, true);
        let join = Join::new(self.unique_id(settings)?, 0, 1)?;
        mention_loopback();
        Ok(vec![self.join(&join, settings)?])
    }

    fn unique_id(&self, _settings: &Settings) -> Result<Vec<u8>> {
        Ok(Id::new(&installed()?.1)?.to_bytes())
    }

    fn join(&self, join: &Join, settings: &Settings) -> Result<GpuShmem> {
        let id = Id::from_bytes(&join.id)?;
        let (cuda, found) = installed()?;
        check_interface()?;
        let device = device_for(join, cuda.gpus, settings, || cuda.current_device())?;
        // It is too late to set the variables here: the PE that made the id has read them.
        if join.rank == 0 && join.local.is_some_and(|(_, local_pes)| local_pes == join.n_pes) {
            mention_loopback();
        }
        let gpu = Arc::new(Gpu::open(cuda, device)?);
        let library = bootstrap::join(found, gpu.clone(), id, join, settings.timeout)?;
        let compiler = compiler::find(found, cuda.major(), gpu.arch);
        let toolchain = Toolchain {
            compiler: compiler.map(|nvrtc| Box::new(nvrtc) as Box<dyn Compiler>),
            prebuilt_basic: Some(compiler::PREBUILT_BASIC.as_bytes()),
            tuned_sizes: &[2, 4, 8],
        };
        // SAFETY: all four are the vendor's own, and the first two have started on this device.
        unsafe {
            let nccl =
                || Nccl::open("NCCL", &locate::nccl(&found.path, cuda.major())?, search::open);
            shmem_gpu::internal::start(gpu, Box::new(library), toolchain, nccl, settings)
        }
    }
}

/// The driver and the library. A failure is not remembered, so that a notebook can install what
/// was missing and try again.
fn installed() -> Result<&'static (CudaDriver, Loaded)> {
    static INSTALLED: OnceLock<(CudaDriver, Loaded)> = OnceLock::new();
    if let Some(installed) = INSTALLED.get() {
        return Ok(installed);
    }
    let is_absent = || matches!(Loaded::find(13), Err(Error::Unavailable { .. }));
    let cuda = CudaDriver::start().map_err(|error| match error {
        Error::Unavailable { .. } => error,
        // A broken driver should not stop a program on a machine that never had NVSHMEM.
        _ if is_absent() => unavailable(format!("{error}; NVSHMEM is absent too")),
        _ => error,
    })?;
    let found = Loaded::find(cuda.major())?;
    Ok(INSTALLED.get_or_init(|| (cuda, found)))
}

fn check_interface() -> Result<()> {
    // With a session's address, NVSHMEM takes the interface of that subnet.
    if std::env::var_os("NVSHMEM_BOOTSTRAP_UID_SESSION_ID").is_some() {
        return Ok(());
    }
    interfaces::check("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "NVSHMEM_BOOTSTRAP_UID_SOCK_FAMILY")
}

fn mention_loopback() {
    environment::warn_if_unset("to keep this one-host job off the network", &defaults::one_host());
}
