//! anyshmem's backend for AMD GPUs. It has not run on AMD hardware.
//!
//! It finds and loads rocSHMEM, HIP and hiprtc at run time, so it builds without any of them.
//! Programs reach it through the `anyshmem` crate; docs/rocshmem.md is its manual.
//!
//! Imports run one way: `setup`, `installation`, `compiler`, `library`, `hip`, `locate`, `sys`.

mod compiler;
mod error;
mod hip;
mod installation;
mod library;
mod locate;
#[doc(hidden)]
pub mod setup;
mod sys;

use std::path::PathBuf;
use std::sync::Arc;

use shmem_api::backend::{Join, Provider};
use shmem_api::platform::{Arch, Generation, Requirement};
use shmem_api::{Error, Operation, Result, Settings, Support};
use shmem_gpu::GpuShmem;
use shmem_gpu::internal::bootstrap::device_for;
use shmem_gpu::internal::nccl::Nccl;
use shmem_gpu::internal::{Toolchain, interfaces};
use shmem_platform::internal::{environment, search};

use crate::error::NAME;
use crate::hip::gpu::Gpu;
use crate::installation::Installation;
use crate::library::bootstrap::{self, Id};
use crate::library::variables::{self, LOOPBACK};

/// Starts the rocSHMEM backend, which has one PE per process, and one world in a process's life.
#[derive(Clone, Copy, Debug)]
pub struct Rocshmem;

impl Rocshmem {
    /// The variables that a launcher should give every PE of a job, where the user has not set them.
    pub fn variables(settings: &Settings, is_one_host: bool) -> Vec<(&'static str, String)> {
        let loopback = is_one_host.then(|| (LOOPBACK.0, LOOPBACK.1.into()));
        variables::for_any_job(settings).into_iter().chain(loopback).collect()
    }

    /// Keeps a one-host job off the network, if the process has one thread. Loading rocSHMEM sets the
    /// other [`variables`](Self::variables), and reads them all, so this must come before
    /// [`probe`](Provider::probe).
    pub fn prepare(is_one_host: bool) {
        environment::set_defaults(is_one_host.then_some(LOOPBACK).as_slice());
    }

    /// The file of rocSHMEM's device functions for an AMD architecture, for kernels that call them.
    ///
    /// # Errors
    /// [`Error::Setting`] if `ROCSHMEM_LIB_DIR` is set and lacks it, and otherwise
    /// [`Error::Unavailable`] with the places tried.
    pub fn device_bitcode(arch: Arch) -> Result<PathBuf> {
        locate::bitcode(arch)
    }
}

impl Provider for Rocshmem {
    type Backend = GpuShmem;

    fn name(&self) -> &'static str {
        NAME
    }

    fn priority(&self) -> Option<i32> {
        Some(100)
    }

    fn requirement(&self) -> Requirement {
        Requirement::new().at_least(Generation::Cdna2.first())
    }

    fn supports(&self, operation: Operation, all_mapped: bool) -> Option<Support> {
        Some(shmem_gpu::internal::expected_support(operation, all_mapped))
    }

    fn probe(&self, settings: &Settings) -> Result<String> {
        let found = Installation::get(settings)?;
        check_interface()?;
        let (hip, path) = (&found.hip, found.library.path.display());
        let target = hip.target(hip.current_device()?)?;
        found.compiler_for(&target)?;
        let bitcode = match target.parse().map(Self::device_bitcode) {
            Ok(Ok(file)) => format!("device bitcode at {}", file.display()),
            Ok(Err(error @ Error::Setting { .. })) => return Err(error),
            _ => "no device bitcode".into(),
        };
        let (release, (major, minor, _), gpus) = (found.library.release(), hip.version, hip.gpus);
        let rccl =
            locate::rccl().map_or("no RCCL".into(), |file| format!("RCCL at {}", file.display()));
        Ok(format!(
            "{release} at {path}, HIP {major}.{minor}, {gpus} x {target}, {bitcode}, {rccl}"
        ))
    }

    fn version(&self, settings: &Settings) -> Option<String> {
        Some(Installation::get(settings).ok()?.library.release())
    }

    fn start(&self, settings: &Settings) -> Result<Vec<GpuShmem>> {
        Self::prepare(true);
        let join = Join::new(self.unique_id(settings)?, 0, 1)?;
        mention_loopback();
        Ok(vec![self.join(&join, settings)?])
    }

    fn unique_id(&self, settings: &Settings) -> Result<Vec<u8>> {
        Ok(Id::new(&Installation::get(settings)?.library)?.to_bytes())
    }

    fn join(&self, join: &Join, settings: &Settings) -> Result<GpuShmem> {
        let id = Id::from_bytes(&join.id)?;
        let found = Installation::get(settings)?;
        check_interface()?;
        let device = device_for(join, found.hip.gpus, settings, || found.hip.current_device())?;
        if join.rank == 0 && join.local.is_some_and(|(_, local_pes)| local_pes == join.n_pes) {
            mention_loopback();
        }
        let compiler = found.compiler_for(&found.hip.target(device)?)?;
        let gpu = Arc::new(Gpu::open(&found.hip, device)?);
        let library = bootstrap::join(&found.library, gpu.clone(), id, join, settings)?;
        // No AMD GPU has shown that kernels for a team's size would repay their compile time.
        let toolchain =
            Toolchain { compiler: Ok(Box::new(compiler)), prebuilt_basic: None, tuned_sizes: &[] };
        // SAFETY: all four are the vendor's own, and the first two have started on this device.
        unsafe {
            let rccl = || Nccl::open("RCCL", &locate::rccl()?, search::open);
            shmem_gpu::internal::start(gpu, Box::new(library), toolchain, rccl, settings)
        }
    }
}

fn check_interface() -> Result<()> {
    interfaces::check(LOOPBACK.0, "ROCSHMEM_BOOTSTRAP_SOCKET_FAMILY")
}

fn mention_loopback() {
    environment::warn_if_unset("to keep this one-host job off the network", &[LOOPBACK]);
}
