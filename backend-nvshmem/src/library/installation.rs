//! Where NVSHMEM and NVRTC are installed, and whether what is there will do.

use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use shmem_api::platform::Arch;
use shmem_api::{Error, Result};
use shmem_platform::internal::search::{self, Search};

use crate::compiler::nvrtc::{Nvrtc, Target};
use crate::library::network;
use crate::sys::{nvshmem::Nvshmem, reductions::Reductions, version::Version};
use crate::unavailable;

const FILE: &str = "libnvshmem_host.so.3";
const HPC_SDK: &str = "/opt/nvidia/hpc_sdk";

/// NVSHMEM's host library, loaded and not started.
pub struct Installation {
    pub api: Nvshmem,
    pub reductions: Reductions,
    pub path: PathBuf,
    pub version: String,
}

impl Installation {
    /// Finds and loads NVSHMEM for a driver of this major CUDA version.
    pub fn find(cuda: i32) -> Result<Self> {
        let path = find_nvshmem(cuda)?;
        let unusable = |why: String| Error::Vendor {
            call: "loading NVSHMEM",
            message: format!("{} {why}; {}", path.display(), how_to_install(cuda)),
        };
        let (mut major, mut minor, mut patch) = (0, 0, 0);
        // SAFETY: this name belongs to NVSHMEM, which tells its version before it is started.
        unsafe {
            let table = search::open(&path, Version::from_library)
                .map_err(|why| unusable(format!("cannot be used ({why})")))?;
            (table.nvshmemx_vendor_get_version_info)(&mut major, &mut minor, &mut patch);
        }
        let version = format!("{major}.{minor}.{patch}");
        if major != 3 || minor < 4 {
            return Err(unusable(format!(
                "is version {version}, but 3.4 or a later 3.x is needed"
            )));
        }
        if cuda == 12 && is_wheel_for_cuda_13(&path) {
            // Its first CUDA call would end the process.
            return Err(unusable("is built for CUDA 13, but the driver is for CUDA 12".into()));
        }
        let lacking = |why| unusable(format!("is version {version}, but is incomplete ({why})"));
        // SAFETY: releases with one major version share their prototypes.
        let (api, reductions) = unsafe {
            (
                search::open(&path, Nvshmem::from_library).map_err(lacking)?,
                search::open(&path, Reductions::from_library).map_err(lacking)?,
            )
        };
        Ok(Self { api, reductions, path, version })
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
        let names =
            [network::transport()].into_iter().chain(network::has_ibgda().then(|| "ibgda".into()));
        let files = names.filter_map(|name| self.plugin(&format!("transport_{name}")));
        // SAFETY: as above, and NVSHMEM itself unloads one that fails.
        files
            .flat_map(|file| unsafe { Library::open(Some(&file), RTLD_NOW | RTLD_LOCAL) })
            .collect()
    }

    fn plugin(&self, name: &str) -> Option<PathBuf> {
        let folder = self.path.parent().filter(|folder| folder.is_absolute())?;
        search::expand(folder, &format!("nvshmem_{name}.so.*")).into_iter().next()
    }

    /// Finds and loads an NVRTC whose output the driver can load on this architecture.
    pub fn compiler(&'static self, cuda: i32, arch: i32) -> Result<Nvrtc> {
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
            .or_else(|| search.under(site_packages(&self.path), IN_PYTHON))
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
        let major = nvrtc.major();
        Ok(nvrtc.with_linker(move || self.linker(&path, major)))
    }
}

fn find_nvshmem(cuda: i32) -> Result<PathBuf> {
    const IN_PYTHON: &[&str] = &["nvidia/nvshmem/lib"];
    let mut search = Search::new(&[FILE]);
    // A second copy beside the one that PyTorch has loaded would fight it over the GPU.
    if let Some(path) = search.loaded() {
        return Ok(path);
    }
    if let Some(path) = search.required_in("NVSHMEM_HOME", &["lib", "lib64", "."])? {
        return Ok(path);
    }
    // The HPC SDK and NVIDIA's system packages keep a build for each CUDA version. A driver runs
    // those of its own major version and earlier ones.
    let by_cuda = |search: &mut Search, root: Option<PathBuf>, folder: fn(i32) -> String| {
        (12..=cuda).rev().find_map(|major| search.under(&root, &[&folder(major)]))
    };
    let root = |path: &str| Some(PathBuf::from(path));
    let module = search::folder_in("NVHPC_ROOT");
    let path = (search.pip(IN_PYTHON))
        .or_else(|| search.conda(IN_PYTHON))
        .or_else(|| by_cuda(&mut search, module, |n| format!("comm_libs/{n}.*/nvshmem/lib")))
        .or_else(|| {
            by_cuda(&mut search, root(HPC_SDK), |n| {
                format!("Linux_*/*/comm_libs/{n}.*/nvshmem/lib")
            })
        })
        // SAFETY: this name belongs to NVSHMEM.
        .or_else(|| unsafe { search.loader() })
        .or_else(|| by_cuda(&mut search, root("/usr"), |n| format!("lib/*-linux-gnu/nvshmem/{n}")))
        .or_else(|| by_cuda(&mut search, root("/usr"), |n| format!("lib64/nvshmem/{n}")))
        .or_else(|| search.under(["/usr/local", "/opt"], &["nvshmem/lib"]))
        .or_else(|| search.ask_python(IN_PYTHON));
    path.ok_or_else(|| {
        let fix = how_to_install(cuda);
        unavailable(format!("there is a GPU, but {FILE} was not found; {fix}. Tried:{search}"))
    })
}

pub fn bitcode(arch: Arch) -> Result<PathBuf> {
    // A running job has loaded its copy, which is found first whatever the CUDA version.
    let library = find_nvshmem(13)?;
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

fn how_to_install(cuda: i32) -> String {
    let wheel = format!("nvidia-nvshmem-cu{}", cuda.clamp(12, 13));
    format!("run `pip install --upgrade {wheel}`, or set NVSHMEM_HOME to an installation")
}

/// The folder of Python packages that holds this NVSHMEM, if it came in a wheel.
pub fn site_packages(library: &Path) -> Option<&Path> {
    library.ancestors().nth(4).filter(|_| library.ends_with(format!("nvidia/nvshmem/lib/{FILE}")))
}

fn is_wheel_for_cuda_13(library: &Path) -> bool {
    site_packages(library).is_some_and(|folder| {
        let has =
            |n| !search::expand(folder, &format!("nvidia_nvshmem_cu{n}-*.dist-info")).is_empty();
        has(13) && !has(12)
    })
}
