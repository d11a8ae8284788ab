//! Where rocSHMEM, its device bitcode, HIP and hiprtc are installed.

use std::path::{Path, PathBuf};

use shmem_api::platform::Arch;
use shmem_api::{Error, Result};
use shmem_platform::internal::search::{self, Search};

use crate::error::unavailable;

pub const SHARED_OBJECT: &str = "librocshmem.so";
pub const ARCHIVE: &str = "librocshmem.a";
const IN_HOME: &[&str] = &["lib", "lib64", "."];
const HIP: &[&str] = &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];
const HIPRTC: &[&str] = &["libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so"];

/// Looks wherever a part of ROCm may be. It loads nothing, since rocSHMEM reads its variables then.
fn in_rocm(search: &mut Search) -> Option<PathBuf> {
    const IN_PYTHON: &[&str] = &["amd/rocshmem/lib", "_rocm_sdk_devel/lib", "_rocm_sdk_core/lib"];
    (search.pip(IN_PYTHON))
        .or_else(|| search.conda(IN_PYTHON))
        .or_else(|| search.under(search::folder_in("ROCM_PATH"), &["lib", "lib64", "core*/lib"]))
        .or_else(|| search.under(search::folders_in("LD_LIBRARY_PATH"), &["."]))
        .or_else(|| search.under(search::folder_in("HOME"), &["rocshmem/lib"]))
        .or_else(|| search.under(["/opt"], &["rocm/lib", "rocm/core*/lib", "rocm-*/lib"]))
        .or_else(|| search.under(["/usr"], &["local/lib", "lib64", "lib/*-linux-gnu", "lib"]))
        // Every program probes this backend, and most machines have no reason to start Python.
        .or_else(|| Path::new("/dev/kfd").exists().then(|| search.ask_python(IN_PYTHON))?)
}

/// The first file with one of these names.
pub fn rocshmem(names: &[&str]) -> Result<PathBuf> {
    let (mut search, wanted) = (Search::new(names), names.join(" or "));
    if let Some(path) = search.required_in("ROCSHMEM_HOME", IN_HOME)? {
        return Ok(path);
    }
    let found = search.under(search::folder_in("ROCSHMEM_LIB_DIR"), &["."]);
    found.or_else(|| in_rocm(&mut search)).ok_or_else(|| {
        unavailable(format!(
            "{wanted} was not found; from ROCm 7.14 or later, install amdrocm-rocshmem-dev (Debian) or \
             amdrocm-rocshmem-devel (RPM), or unpack its devel wheel with `rocm-sdk init`, or set \
             ROCSHMEM_HOME to an installation. Tried:{search}"
        ))
    })
}

pub fn bitcode(arch: Arch) -> Result<PathBuf> {
    let file = format!("librocshmem_device_{arch}.bc");
    let names = [file.as_str()];
    let mut search = Search::new(&names);
    if let Some(path) = search.required_in("ROCSHMEM_LIB_DIR", &["."])? {
        return Ok(path);
    }
    let found = search.under(search::folder_in("ROCSHMEM_HOME"), IN_HOME);
    found.or_else(|| in_rocm(&mut search)).ok_or_else(|| {
        unavailable(format!(
            "{file} was not found; set ROCSHMEM_LIB_DIR to its folder. Tried:{search}"
        ))
    })
}

pub fn hip() -> Result<PathBuf> {
    let mut search = Search::new(HIP);
    search.loaded().or_else(|| in_rocm(&mut search)).ok_or_else(|| {
        unavailable(format!(
            "there is no HIP runtime (libamdhip64.so); install ROCm, or set ROCM_PATH. Tried:{search}"
        ))
    })
}

/// RCCL, or what to do about its absence. One beside the HIP runtime in use, such as PyTorch's, is built for that.
pub fn rccl() -> Result<PathBuf, String> {
    let mut search = Search::new(&["librccl.so.1", "librccl.so"]);
    (search.loaded())
        .or_else(|| search.under(hip().ok()?.parent(), &["."]))
        .or_else(|| in_rocm(&mut search))
        .ok_or_else(|| "RCCL was not found; install ROCm's rccl package, or set ROCM_PATH".into())
}

/// The hiprtc beside the loaded HIP runtime. Another release's code might not load.
pub fn hiprtc() -> Result<PathBuf> {
    let (runtime, mut search) = (hip()?, Search::new(HIPRTC));
    search.under(runtime.parent(), &["."]).ok_or_else(|| {
        let runtime = runtime.display();
        let message = format!("there is no libhiprtc.so beside {runtime}; install all of HIP");
        Error::Vendor { call: "loading hiprtc", message }
    })
}
