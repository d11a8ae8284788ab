//! Where the parts are that link NVSHMEM's device calls: its archive and headers, CUDA's headers, and
//! nvJitLink. A machine may have some as wheels and others in a toolkit.

use std::path::{Path, PathBuf};

use shmem_api::{Error, Result};
use shmem_platform::internal::search::{self, Search};

use super::linker::Linker;
use crate::library::loaded::Loaded;
use crate::library::locate::site_packages;

/// A header of each package that NVSHMEM's headers include.
const CUDA_HEADERS: [&str; 3] = ["cuda_runtime.h", "crt/host_defines.h", "cuda/std/type_traits"];

fn missing(message: String) -> Error {
    Error::Vendor { call: "finding what links them", message }
}

/// The linker that goes with the NVRTC at `nvrtc`, which is of this major version.
pub fn find(nvshmem: &Loaded, nvrtc: &Path, major: i32) -> Result<Linker> {
    let (archive, headers) = device_parts(nvshmem, major)?;
    let roots = cuda_roots(nvshmem, nvrtc, major);
    let include = [vec![headers], cuda_headers(&roots, major)?].concat();
    let library = find_nvjitlink(&roots, nvrtc, major)?;
    // SAFETY: this name belongs to nvJitLink.
    unsafe { Linker::open(&library, (&nvshmem.version, &archive), include) }
}

/// The archive, and the folder of headers.
fn device_parts(nvshmem: &Loaded, major: i32) -> Result<(PathBuf, PathBuf)> {
    let archive = nvshmem.path.with_file_name("libnvshmem_device.a");
    let beside = nvshmem.path.ancestors().nth(2).map(|home| home.join("include"));
    let folders = beside.into_iter().chain([format!("/usr/include/nvshmem_{major}").into()]);
    let headers = folders.into_iter().find(|folder| folder.join("nvshmem.h").is_file());
    match headers.filter(|_| archive.is_file()) {
        Some(headers) => Ok((archive, headers)),
        None => Err(missing(format!(
            "{} or NVSHMEM's headers are absent; install its development and static packages, \
             or run `pip install nvidia-nvshmem-cu{major}`",
            archive.display()
        ))),
    }
}

/// Folders that may have `include` and `lib` or `lib64`, the likeliest to fit this NVRTC first.
fn cuda_roots(nvshmem: &Loaded, nvrtc: &Path, major: i32) -> Vec<PathBuf> {
    let above = |file: &Path, levels| file.ancestors().nth(levels).map(Path::to_owned);
    let wheels: &[&str] = match major {
        12 => &["cuda_runtime", "cuda_nvcc", "cuda_cccl", "nvjitlink"],
        _ => &["cu13"],
    };
    let vendors =
        [above(nvrtc, 3), site_packages(&nvshmem.path).map(|folder| folder.join("nvidia"))];
    let wheels =
        vendors.iter().flatten().flat_map(|nvidia| wheels.iter().map(|wheel| nvidia.join(wheel)));
    let nvcc = search::programs("nvcc").filter_map(|file| file.canonicalize().ok());
    let prefixes = (above(nvrtc, 2).into_iter().chain(wheels))
        .chain(["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(search::folder_in))
        .chain(nvcc.filter_map(|nvcc| above(&nvcc, 2)))
        .chain(search::expand(Path::new("/usr/local"), &format!("cuda-{major}*")))
        .chain(["/usr/local/cuda".into(), "/usr".into()]);
    let mut roots = Vec::new();
    for prefix in prefixes.filter(|prefix| prefix.is_absolute() && prefix.is_dir()) {
        for root in [vec![prefix.clone()], search::expand(&prefix, "targets/*")].concat() {
            if !roots.contains(&root) {
                roots.push(root);
            }
        }
    }
    roots
}

/// The folders to include. One root that has every header is better than a mix of releases.
fn cuda_headers(roots: &[PathBuf], major: i32) -> Result<Vec<PathBuf>> {
    let folders_in = |roots: &[PathBuf]| -> Result<Vec<PathBuf>, &str> {
        let folders =
            roots.iter().flat_map(|root| [root.join("include"), root.join("include/cccl")]);
        let holder =
            |header| folders.clone().find(|folder| folder.join(header).is_file()).ok_or(header);
        CUDA_HEADERS.into_iter().map(holder).collect()
    };
    let whole = roots.chunks(1).find_map(|root| folders_in(root).ok());
    let mut folders = whole.map_or_else(|| folders_in(roots), Ok).map_err(|header| {
        let wheels = match major {
            12 => "nvidia-cuda-runtime-cu12 nvidia-cuda-nvcc-cu12 nvidia-cuda-cccl-cu12",
            _ => "nvidia-cuda-runtime nvidia-cuda-crt nvidia-cuda-cccl",
        };
        missing(format!(
            "CUDA's header {header} was not found; run `pip install {wheels}`, or set CUDA_HOME. \
             Tried under {roots:?}"
        ))
    })?;
    folders.dedup();
    Ok(folders)
}

fn find_nvjitlink(roots: &[PathBuf], nvrtc: &Path, major: i32) -> Result<PathBuf> {
    let name = format!("libnvJitLink.so.{major}");
    let (names, in_python) = ([name.as_str()], &["nvidia/cu13/lib", "nvidia/nvjitlink/lib"]);
    let mut search = Search::new(&names);
    let found = (search.loaded())
        .or_else(|| search.under(nvrtc.parent(), &["."]))
        .or_else(|| search.under(roots, &["lib", "lib64"]))
        .or_else(|| search.pip(in_python))
        // SAFETY: this name belongs to nvJitLink.
        .or_else(|| unsafe { search.loader() })
        .or_else(|| search.ask_python(in_python));
    found.ok_or_else(|| {
        let wheel = if major == 12 { "nvidia-nvjitlink-cu12" } else { "nvidia-nvjitlink" };
        missing(format!(
            "{name} was not found; run `pip install {wheel}`, or set CUDA_HOME. Tried:{search}"
        ))
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn tree(files: &[&str]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for file in files.iter().map(|file| root.path().join(file)) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "").unwrap();
        }
        root
    }

    #[test]
    fn a_whole_toolkit_wins_over_wheels_that_have_only_some_headers() {
        let tree = tree(&[
            "wheel/include/cuda_runtime.h",
            "toolkit/include/cuda_runtime.h",
            "toolkit/include/crt/host_defines.h",
            "toolkit/include/cccl/cuda/std/type_traits",
        ]);
        let at = |folder: &str| tree.path().join(folder);
        let found = cuda_headers(&[at("wheel"), at("toolkit")], 13);
        assert_eq!(found, Ok(vec![at("toolkit/include"), at("toolkit/include/cccl")]));

        let message = cuda_headers(&[at("wheel")], 13).unwrap_err().to_string();
        assert!(message.contains("crt/host_defines.h") && message.contains("nvidia-cuda-crt"));
    }

    #[test]
    fn headers_can_come_from_separate_wheels() {
        let tree = tree(&[
            "a/include/cuda_runtime.h",
            "b/include/crt/host_defines.h",
            "c/include/cuda/std/type_traits",
        ]);
        let roots = ["a", "b", "c"].map(|root| tree.path().join(root));
        assert_eq!(cuda_headers(&roots, 12), Ok(roots.map(|root| root.join("include")).into()));
    }
}
