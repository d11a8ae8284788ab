//! NVRTC, and nvJitLink for kernels that call NVSHMEM.

mod linker;
mod locate_linker;
mod nvrtc;

use shmem_api::{Error, Result};
use shmem_platform::internal::search::{self, Search};

use self::nvrtc::{Nvrtc, Target};
use crate::library::loaded::Loaded;
use crate::library::locate::{HPC_SDK, site_packages};

/// The basic kernels for a machine with no NVRTC, from `cargo xtask kernels`.
pub const PREBUILT_BASIC: &str = concat!(include_str!("basic.ptx"), "\0");

/// Finds and loads an NVRTC whose output the driver can load on this architecture.
pub fn find(nvshmem: &'static Loaded, cuda: i32, arch: i32) -> Result<Nvrtc> {
    const IN_PYTHON: &[&str] = &["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"];
    // CUDA 13 dropped the architectures before Turing.
    let (names, wheel): (&[&str], _) = match cuda >= 13 && arch >= 75 {
        true => (&["libnvrtc.so.13", "libnvrtc.so.12"], "nvidia-cuda-nvrtc"),
        false => (&["libnvrtc.so.12"], "nvidia-cuda-nvrtc-cu12"),
    };
    let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(search::folder_in);
    let mut search = Search::new(names);
    let path = (search.loaded())
        .or_else(|| search.under(toolkits, &["lib64", "lib"]))
        .or_else(|| search.under(site_packages(&nvshmem.path), IN_PYTHON))
        .or_else(|| search.pip(IN_PYTHON))
        .or_else(|| search.conda(IN_PYTHON))
        .or_else(|| search.under(search::folder_in("NVHPC_ROOT"), &["cuda/*/lib64"]))
        .or_else(|| search.under([HPC_SDK], &["Linux_*/*/cuda/*/lib64"]))
        // SAFETY: these names belong to NVRTC.
        .or_else(|| unsafe { search.loader() })
        .or_else(|| search.under(["/usr/local"], &["cuda/lib64", "cuda-*/lib64"]))
        .or_else(|| search.ask_python(IN_PYTHON));
    let path = path.ok_or_else(|| Error::Vendor {
        call: "loading NVRTC",
        message: format!(
            "{} was not found; run `pip install {wheel}`, or set CUDA_HOME. Tried:{search}",
            names.join(" or ")
        ),
    })?;
    // SAFETY: these names belong to NVRTC.
    let nvrtc = unsafe { Nvrtc::open(&path, Target::Cubin(arch)) }?;
    Ok(nvrtc.with_linker(move |major| locate_linker::find(nvshmem, &path, major)))
}
