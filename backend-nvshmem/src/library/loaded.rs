//! Loading NVSHMEM and its plug-ins, and refusing what will not do.

use std::path::PathBuf;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use shmem_api::{Error, Result};
use shmem_platform::internal::search;

use super::locate::{self, how_to_install, is_wheel_for_cuda_13};
use super::variables;
use crate::sys::{nvshmem::Nvshmem, optional::Optional};

/// NVSHMEM's host library, loaded and not started.
pub struct Loaded {
    pub api: Nvshmem,
    pub optional: Optional,
    pub path: PathBuf,
    pub version: String,
}

impl Loaded {
    /// Finds and loads NVSHMEM for a driver of this major CUDA version.
    pub fn find(cuda: i32) -> Result<Self> {
        let path = locate::host_library(cuda)?;
        let unusable = |why: String| Error::Vendor {
            call: "loading NVSHMEM",
            message: format!("{} {why}; {}", path.display(), how_to_install(cuda)),
        };
        let unloadable = |why| unusable(format!("cannot be used ({why})"));
        // SAFETY: this name belongs to NVSHMEM.
        let optional =
            unsafe { search::open(&path, Optional::from_library) }.map_err(unloadable)?;
        let get_version = optional.nvshmemx_vendor_get_version_info.as_ref();
        let get_version = get_version.map_err(|error| unloadable(search::root_cause(error)))?;
        let (mut major, mut minor, mut patch) = (0, 0, 0);
        // SAFETY: the outputs are valid, and it works before the start.
        unsafe { get_version(&mut major, &mut minor, &mut patch) };
        let version = format!("{major}.{minor}.{patch}");
        if major != 3 || minor < 4 {
            let why = format!("is version {version}, but 3.4 or a later 3.x is needed");
            return Err(unusable(why));
        }
        if cuda == 12 && is_wheel_for_cuda_13(&path) {
            // Its first CUDA call would end the process.
            return Err(unusable("is built for CUDA 13, but the driver is for CUDA 12".into()));
        }
        let lacking = |why| unusable(format!("is version {version}, but is incomplete ({why})"));
        // SAFETY: releases with one major version share their prototypes.
        let api = unsafe { search::open(&path, Nvshmem::from_library) }.map_err(lacking)?;
        Ok(Self { api, optional, path, version })
    }

    pub fn release(&self) -> String {
        format!("NVSHMEM {}", self.version)
    }

    /// NVSHMEM opens its plug-ins by bare name, and only some builds have a run path to their own
    /// folder. A plug-in that is already loaded is found by any build.
    pub fn preload_bootstrap(&self) {
        if let Some(file) = self.plugin("bootstrap_uid") {
            // SAFETY: it is part of NVSHMEM, which reports a failure itself if it matters.
            let _ = unsafe { search::load(&file) };
        }
    }

    /// The same for its transports, while the result lives. After that only those that have started
    /// stay loaded, which is how Triton's kernels learn of them.
    pub fn preload_transports(&self) -> Vec<Library> {
        // Only those that it will open: some transports' libraries hook signals and `mmap`.
        let ibgda = variables::has_ibgda().then(|| "ibgda".into());
        let names = [variables::transport()].into_iter().chain(ibgda);
        let files = names.filter_map(|name| self.plugin(&format!("transport_{name}")));
        // SAFETY: as above, and NVSHMEM itself unloads one that fails.
        let open = |file| unsafe { Library::open(Some(&file), RTLD_NOW | RTLD_LOCAL) };
        files.flat_map(open).collect()
    }

    fn plugin(&self, name: &str) -> Option<PathBuf> {
        let folder = self.path.parent().filter(|folder| folder.is_absolute())?;
        search::expand(folder, &format!("nvshmem_{name}.so.*")).into_iter().next()
    }
}
