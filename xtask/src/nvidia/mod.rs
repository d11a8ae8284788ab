//! The chores for CUDA, NVRTC and NVSHMEM.

mod fences;
mod kernels;
mod linking;
mod tables;

use std::path::PathBuf;

use anyhow::Result;

pub use self::kernels::kernels;
use crate::output::root;
use crate::packages::Package::{self, Conda, Wheel};

const OLDEST_NVSHMEM: Package = Wheel("nvidia-nvshmem-cu13", "3.4.5");
const RECENT_NVSHMEM: Package = Wheel("nvidia-nvshmem-cu13", "3.9.1");
const NCCL: Package = Wheel("nvidia-nccl-cu13", "2.27.7");
/// A driver loads only PTX that is no newer than itself, so the prebuilt module comes from this.
const NVRTC_12: Package = Wheel("nvidia-cuda-nvrtc-cu12", "12.0.140");
const NVRTC_13: Package = Wheel("nvidia-cuda-nvrtc", "13.0.88");
const NVJITLINK_13: Package = Wheel("nvidia-nvjitlink", "13.0.88");
const NVJITLINK_12: Package = Wheel("nvidia-nvjitlink-cu12", "12.3.101");
const RUNTIME_12: Package = Wheel("nvidia-cuda-runtime-cu12", "12.1.105");
/// NVSHMEM's headers include these.
const HEADERS_13: [(Package, &str); 3] = [
    (Wheel("nvidia-cuda-runtime", "13.0.96"), "nvidia/cu13/include"),
    (Wheel("nvidia-cuda-crt", "13.0.88"), "nvidia/cu13/include"),
    (Wheel("nvidia-cuda-cccl", "13.0.85"), "nvidia/cu13/include/cccl"),
];
/// Link-time stubs, which export what the drivers of their CUDA version do.
const DRIVER_STUBS: [Package; 2] =
    [Conda("cuda-driver-dev_linux-64", "12.0.107"), Conda("cuda-driver-dev_linux-64", "13.2.75")];

fn nvrtc_libraries() -> Result<[PathBuf; 2]> {
    Ok([
        NVRTC_12.path("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")?,
        NVRTC_13.path("nvidia/cu13/lib/libnvrtc.so.13")?,
    ])
}

/// The folders of this NVSHMEM's headers, and of those that they include.
fn include_folders(nvshmem: Package) -> Result<Vec<PathBuf>> {
    let all = [(nvshmem, "nvidia/nvshmem/include")].into_iter().chain(HEADERS_13);
    all.map(|(package, folder)| package.path(folder)).collect()
}

fn nvjitlink_13() -> Result<PathBuf> {
    NVJITLINK_13.path("nvidia/cu13/lib/libnvJitLink.so.13")
}

pub fn bindings(check: bool) -> Result<()> {
    tables::DRIVER.generate(&[RUNTIME_12.path("nvidia/cuda_runtime/include")?], check)?;
    tables::NVRTC.generate(&[NVRTC_12.path("nvidia/cuda_nvrtc/include")?], check)?;
    let nvjitlink = [root().join("xtask/src/nvidia"), NVJITLINK_13.path("nvidia/cu13/include")?];
    tables::NVJITLINK.generate(&nvjitlink, check)?;
    let include = include_folders(OLDEST_NVSHMEM)?;
    tables::RECENT_DRIVER.generate(&include, check)?;
    tables::NVSHMEM.generate(&include, check)?;
    tables::OPTIONAL.generate(&include, check)?;
    tables::NCCL.generate(&[&include[..], &[NCCL.path("nvidia/nccl/include")?]].concat(), check)
}

pub fn symbols() -> Result<()> {
    for package in [OLDEST_NVSHMEM, RECENT_NVSHMEM] {
        let library = package.path("nvidia/nvshmem/lib/libnvshmem_host.so.3")?;
        tables::NVSHMEM.resolve_in(&library)?;
        tables::OPTIONAL.resolve_in(&library)?;
    }
    for library in nvrtc_libraries()? {
        tables::NVRTC.resolve_in(&library)?;
    }
    tables::NVJITLINK.resolve_in(&NVJITLINK_12.path("nvidia/nvjitlink/lib/libnvJitLink.so.12")?)?;
    tables::NVJITLINK.resolve_in(&nvjitlink_13()?)?;
    tables::NCCL.resolve_in(&NCCL.path("nvidia/nccl/lib/libnccl.so.2")?)?;
    let stub = |at: usize| DRIVER_STUBS[at].path("targets/x86_64-linux/lib/stubs/libcuda.so");
    let (oldest, recent) = (stub(0)?, stub(1)?);
    tables::DRIVER.resolve_in(&oldest)?;
    tables::DRIVER.resolve_in(&recent)?;
    tables::RECENT_DRIVER.resolve_in(&recent)
}
