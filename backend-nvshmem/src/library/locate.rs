//! Where NVSHMEM is installed.

use std::path::{Path, PathBuf};

use shmem_api::Result;
use shmem_api::platform::Arch;
use shmem_platform::internal::search::{self, Search};

use crate::error::unavailable;

const FILE: &str = "libnvshmem_host.so.3";
pub const HPC_SDK: &str = "/opt/nvidia/hpc_sdk";

pub fn host_library(cuda: i32) -> Result<PathBuf> {
    const IN_PYTHON: &[&str] = &["nvidia/nvshmem/lib"];
    let mut search = Search::new(&[FILE]);
    // A second copy beside the one that PyTorch has loaded would fight it over the GPU.
    if let Some(path) = search.loaded() {
        return Ok(path);
    }
    if let Some(path) = search.required_in("NVSHMEM_HOME", &["lib", "lib64", "."])? {
        return Ok(path);
    }
    // The HPC SDK and NVIDIA's system packages keep a build for each CUDA version, `#` below. A driver
    // runs those of its own major version and earlier ones.
    let by_cuda = |search: &mut Search, root: &Path, folder: &str| {
        let mut folders = (12..=cuda).rev().map(|major| folder.replace('#', &major.to_string()));
        folders.find_map(|folder| search.under([root], &[&folder]))
    };
    let (module, sdk, usr) = (search::folder_in("NVHPC_ROOT"), HPC_SDK.as_ref(), "/usr".as_ref());
    let path = (search.pip(IN_PYTHON))
        .or_else(|| search.conda(IN_PYTHON))
        .or_else(|| by_cuda(&mut search, &module?, "comm_libs/#.*/nvshmem/lib"))
        .or_else(|| by_cuda(&mut search, sdk, "Linux_*/*/comm_libs/#.*/nvshmem/lib"))
        // SAFETY: this name belongs to NVSHMEM.
        .or_else(|| unsafe { search.loader() })
        .or_else(|| by_cuda(&mut search, usr, "lib/*-linux-gnu/nvshmem/#"))
        .or_else(|| by_cuda(&mut search, usr, "lib64/nvshmem/#"))
        .or_else(|| search.under(["/usr/local", "/opt"], &["nvshmem/lib"]))
        .or_else(|| search.ask_python(IN_PYTHON));
    path.ok_or_else(|| {
        let fix = how_to_install(cuda);
        unavailable(format!("there is a GPU, but {FILE} was not found; {fix}. Tried:{search}"))
    })
}

/// NCCL, or what to do about its absence. It loads nothing, since most jobs have no use for it.
pub fn nccl(nvshmem: &Path, cuda: i32) -> Result<PathBuf, String> {
    const IN_PYTHON: &[&str] = &["nvidia/nccl/lib"];
    let mut search = Search::new(&["libnccl.so.2"]);
    let path = (search.loaded())
        .or_else(|| search.under(search::folder_in("NCCL_HOME"), &["lib", "lib64", "."]))
        // PyTorch would load this one, and two copies in a process clash.
        .or_else(|| search.under(site_packages(nvshmem), IN_PYTHON))
        .or_else(|| search.pip(IN_PYTHON))
        .or_else(|| search.conda(IN_PYTHON))
        .or_else(|| search.under(search::folders_in("LD_LIBRARY_PATH"), &["."]))
        // The HPC SDK has it beside NVSHMEM.
        .or_else(|| search.under(nvshmem.ancestors().nth(3), &["nccl/lib"]))
        .or_else(|| search.under(["/usr"], &["local/lib", "lib64", "lib/*-linux-gnu"]));
    let wheel = format!("nvidia-nccl-cu{}", cuda.clamp(12, 13));
    path.ok_or_else(|| format!("NCCL was not found; run `pip install {wheel}`, or set NCCL_HOME"))
}

pub fn bitcode(arch: Arch) -> Result<PathBuf> {
    // A running job has loaded its copy, which is found first whatever the CUDA version.
    let library = host_library(13)?;
    bitcode_beside(&library, arch).ok_or_else(|| {
        unavailable(format!(
            "there is no libnvshmem_device.bc beside {}; install NVSHMEM's pip package",
            library.display()
        ))
    })
}

/// Release 3.4 has one file for all architectures. Later ones have a few, and their plain one is sm_90's.
pub fn bitcode_beside(library: &Path, arch: Arch) -> Option<PathBuf> {
    let (major, minor, _) = arch.version();
    let up_to_ours = (0..=major * 10 + minor).rev().map(|sm| format!("_sm_{sm}"));
    (up_to_ours.chain([String::new()]))
        .map(|suffix| library.with_file_name(format!("libnvshmem_device{suffix}.bc")))
        .find(|file| file.is_file())
}

pub fn how_to_install(cuda: i32) -> String {
    let wheel = format!("nvidia-nvshmem-cu{}", cuda.clamp(12, 13));
    format!("run `pip install --upgrade {wheel}`, or set NVSHMEM_HOME to an installation")
}

/// The folder of Python packages that holds this NVSHMEM, if it came in a wheel.
pub fn site_packages(library: &Path) -> Option<&Path> {
    library.ancestors().nth(4).filter(|_| library.ends_with(format!("nvidia/nvshmem/lib/{FILE}")))
}

pub fn is_wheel_for_cuda_13(library: &Path) -> bool {
    site_packages(library).is_some_and(|folder| {
        let has =
            |n| !search::expand(folder, &format!("nvidia_nvshmem_cu{n}-*.dist-info")).is_empty();
        has(13) && !has(12)
    })
}
