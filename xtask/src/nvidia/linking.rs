//! Links device calls with NVSHMEM's real archives, as the backend does at run time.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use shmem_gpu::internal::{Builder, Program, source};

use crate::linker::Linker;
use crate::nvrtc::{Nvrtc, Target};
use crate::packages::Package;

/// This NVRTC for `sm_<arch>`, with the linker for this NVSHMEM.
pub fn compiler(nvrtc: &Path, nvshmem: Package, arch: i32) -> Result<Nvrtc> {
    let archive = nvshmem.path("nvidia/nvshmem/lib/libnvshmem_device.a")?;
    let shown = archive.strip_prefix(crate::output::root())?.display();
    println!("linking for sm_{arch} with {shown}");
    let (library, include) = (super::nvjitlink_13()?, super::include_folders(nvshmem)?);
    // SAFETY: the files come from pinned NVRTC and nvJitLink wheels.
    unsafe {
        let linker = Linker::open(&library, ("as pinned", &archive), include);
        Ok(Nvrtc::open(nvrtc, Target::Cubin(arch))?.with_linker(|_| linker))
    }
}

/// Builds sources that include NVSHMEM's own headers. The mock's tests build them too.
pub fn check_own_headers(compiler: &Nvrtc) -> Result<()> {
    let (_folder, cache) = crate::programs::empty_cache()?;
    for (file, kernel) in [
        ("shmem-conformance/src/cases/vendor_kernels.cu", "shift"),
        ("tests/kernels/nvshmem_calls.cu", "each_family"),
        ("examples/put_scopes.cu", "fill<anyshmem::Scope::Warp, true>"),
        ("examples/put_scopes.cu", "fill<anyshmem::Scope::Warp, false>"),
    ] {
        let source = fs::read_to_string(crate::output::root().join(file))?;
        let program = Program { kernels: &[kernel], ..Program::plain(file, &source) };
        let (image, _) = Builder { compiler, cache: &cache }.program(&program, false)?;
        println!("{file}: {} bytes, with NVSHMEM's headers", image.len());
    }
    Ok(())
}

/// Links for each Blackwell GPU, and expects a clear refusal for the one that the archive lacks.
pub fn check_blackwell(nvrtc: &Path, nvshmem: Package) -> Result<()> {
    let (_folder, cache) = crate::programs::empty_cache()?;
    let link = |arch| {
        let compiler = &compiler(nvrtc, nvshmem, arch)?;
        anyhow::Ok(Builder { compiler, cache: &cache }.linked(&source::linked(false)))
    };
    for arch in [100, 103, 120, 121] {
        let image = link(arch)??;
        // The second byte of a cubin's ELF flags.
        let built_for = i32::from(image[49]);
        println!("linked.cu: {} bytes for sm_{built_for}", image.len());
        ensure!([arch, arch / 10 * 10].contains(&built_for), "sm_{arch} cannot run that");
    }
    let refusal = link(110)?.err().context("sm_110 links now")?.to_string();
    ensure!(refusal.contains("has no code for sm_110"), "sm_110 gave: {refusal}");
    Ok(())
}
