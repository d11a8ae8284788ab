//! Linking NVSHMEM's device calls into a kernel. `cargo xtask kernels` builds this file too.

use std::ffi::{CStr, CString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use shmem_api::{Error, Result};
use shmem_gpu::internal::source;
use shmem_platform::internal::search;

use crate::sys::nvjitlink::*;

/// What must come before NVSHMEM's headers.
pub const PRELUDE: &str = include_str!("prelude.cuh");

const LINKING: &str = "linking NVSHMEM's device calls";

fn check(status: nvJitLinkResult) -> Result<(), nvJitLinkResult> {
    if status == NVJITLINK_SUCCESS { Ok(()) } else { Err(status) }
}

/// nvJitLink, and what it and the shim need of one NVSHMEM.
pub struct Linker {
    api: NvJitLink,
    archive: CString,
    include: Vec<PathBuf>,
    /// All that a link depends on, besides its inputs.
    pub identity: String,
}

impl Linker {
    /// `include` has the folders of NVSHMEM's headers and CUDA's, and `archive` is `libnvshmem_device.a`.
    ///
    /// # Safety
    /// `library` is nvJitLink.
    pub unsafe fn open(
        library: &Path,
        (version, archive): (&str, &Path),
        include: Vec<PathBuf>,
    ) -> Result<Self> {
        let unusable = |why: String| Error::Vendor {
            call: "loading nvJitLink",
            message: format!("{}: {why}; install that of CUDA 12.3 or later", library.display()),
        };
        // SAFETY: the caller vouches for the file.
        let api = unsafe { search::open(library, NvJitLink::from_library) }.map_err(unusable)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the outputs are valid.
        unsafe { (api.nvJitLinkVersion)(&mut major, &mut minor) };
        // A build from source keeps its version and its path.
        let changed = archive.metadata().and_then(|file| file.modified()).ok();
        let identity = format!(
            "nvJitLink {major}.{minor}, NVSHMEM {version} at {} of {changed:?}, with {include:?}\n{}",
            archive.display(),
            Self::shim()
        );
        let archive = CString::new(archive.as_os_str().as_bytes()).map_err(Error::other)?;
        Ok(Self { api, archive, include, identity })
    }

    /// The source that defines the calls of `shmem-gpu`'s `vendor.cuh`.
    pub fn shim() -> String {
        source::vendor_shim(&[PRELUDE, include_str!("device_calls.cuh")].concat())
    }

    /// The options that compile it. A kernel cannot link to a function that needs more registers than
    /// its launch bounds leave, so the shim takes as few as the archive does.
    pub fn shim_options(&self) -> Vec<String> {
        let own = ["--std=c++17", "-rdc=true", "--maxrregcount=32"].map(String::from);
        [&self.include_options()[..], &own].concat()
    }

    /// The options that find NVSHMEM's headers and CUDA's.
    pub fn include_options(&self) -> Vec<String> {
        self.include.iter().map(|folder| format!("-I{}", folder.display())).collect()
    }

    /// The first of the `candidates` for which the archive has machine code. All run on `sm_<gpu>`.
    pub fn first_served(&self, candidates: &[i32], gpu: i32) -> Result<i32> {
        // SAFETY: the handle is live.
        let is_served =
            |&arch: &i32| self.session(arch, |handle| unsafe { self.add_archive(handle) }).is_ok();
        candidates.iter().copied().find(is_served).ok_or_else(|| {
            let message = format!(
                "{} has no code for sm_{gpu} that this nvJitLink can read; install an nvJitLink as new as \
                 NVSHMEM and the GPU, or build NVSHMEM with CMAKE_CUDA_ARCHITECTURES={gpu} and set NVSHMEM_HOME",
                self.archive.to_string_lossy()
            );
            Error::Vendor { call: LINKING, message }
        })
    }

    /// Links relocatable cubins, each with its name, and the archive, into a cubin for `sm_<arch>`.
    pub fn link(&self, arch: i32, objects: [(&CStr, &[u8]); 2]) -> Result<Vec<u8>> {
        let api = &self.api;
        // SAFETY: the handle is live, the inputs outlive it, and the output has the size that was asked for.
        self.session(arch, |handle| unsafe {
            for (name, cubin) in objects {
                let (data, len, name) = (cubin.as_ptr().cast(), cubin.len(), name.as_ptr());
                check((api.nvJitLinkAddData)(handle, NVJITLINK_INPUT_CUBIN, data, len, name))?;
            }
            self.add_archive(handle)?;
            check((api.nvJitLinkComplete)(handle))?;
            let mut size = 0;
            check((api.nvJitLinkGetLinkedCubinSize)(handle, &mut size))?;
            let mut cubin = vec![0_u8; size];
            check((api.nvJitLinkGetLinkedCubin)(handle, cubin.as_mut_ptr().cast()))?;
            Ok(cubin)
        })
    }

    /// # Safety
    /// The handle is live.
    unsafe fn add_archive(&self, handle: nvJitLinkHandle) -> Result<(), nvJitLinkResult> {
        let path = self.archive.as_ptr();
        // SAFETY: by the caller's promise, and the path ends with a NUL.
        check(unsafe { (self.api.nvJitLinkAddFile)(handle, NVJITLINK_INPUT_LIBRARY, path) })
    }

    /// Gives `work` a handle that links for `sm_<arch>`, and adds the log to its failure.
    fn session<T>(
        &self,
        arch: i32,
        work: impl FnOnce(nvJitLinkHandle) -> Result<T, nvJitLinkResult>,
    ) -> Result<T> {
        let (api, target) = (&self.api, format!("-arch=sm_{arch}\0"));
        let (mut handle, options) = (null_mut(), [target.as_ptr().cast::<c_char>()]);
        // SAFETY: the log has the size that was asked for, and the handle is live from its creation until
        // it is destroyed.
        unsafe {
            let linked = check((api.nvJitLinkCreate)(&mut handle, 1, options.as_ptr()))
                .and_then(|()| work(handle));
            let mut log = Vec::new();
            if !handle.is_null() {
                let mut size = 0;
                (api.nvJitLinkGetErrorLogSize)(handle, &mut size);
                log.resize(size + 1, 0_u8);
                (api.nvJitLinkGetErrorLog)(handle, log.as_mut_ptr().cast());
                (api.nvJitLinkDestroy)(&mut handle);
            }
            let log = String::from_utf8_lossy(&log);
            let log = log.trim_end_matches(['\0', '\n']);
            let message = |status| format!("nvJitLink gave status {status}\n{log}");
            linked.map_err(|status| Error::Vendor { call: LINKING, message: message(status) })
        }
    }
}
