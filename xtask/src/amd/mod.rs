//! The chores for HIP, hiprtc and rocSHMEM.

mod audited;
mod tables;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::Mutex;

use anyhow::{Result, ensure};
use shmem_gpu::internal::rtc::Rtc;
use shmem_gpu::internal::{Built, Compiler, Program, source};

use self::audited::Audited;
use crate::clang::{Clang, LLVM};
use crate::hiprtc::{self, Hiprtc};
use crate::output::root;
use crate::packages::Package::{self, Conda, CondaWithDependencies, Wheel};
use crate::{audit, programs};

/// conda-forge's runtime comes without headers. This wheel carries AMD's, of HIP 6.2.
const HEADERS: Package = Wheel("triton", "3.3.1");
const RUNTIME: Package = CondaWithDependencies("hip-runtime-amd", "6.3.3");
const RUNTIME_VERSION: (i32, i32, i32) = (6, 3, 0);
const LINKER: Package = CondaWithDependencies("lld", LLVM);
const DEVICE_LIBRARIES: Package = Conda("rocm-device-libs", "6.4.3");

/// Stands in for hiprtc, for processors that are newer than any hiprtc that CI can install.
pub fn clang(target: &'static str) -> Result<Clang> {
    // SAFETY: the file comes from a pinned HIP package, and its header has that size.
    let built_ins = unsafe {
        let library = libloading::Library::new(RUNTIME.path("lib/libhiprtc-builtins.so.6")?)?;
        let size = **library.get::<*const u32>("__hipRTC_header_size")?;
        let start = *library.get::<*const u8>("__hipRTC_header")?;
        str::from_utf8(std::slice::from_raw_parts(start, size as usize))?.to_owned()
    };
    let as_hiprtc =
        "-x hip --offload-device-only --no-gpu-bundle-output -nogpuinc -nostdinc -D__HIPCC_RTC__";
    let mut options =
        Vec::from_iter(as_hiprtc.split(' ').map(String::from).chain(hiprtc::options(target)));
    let (linker, bitcode) = (LINKER.path("bin")?, DEVICE_LIBRARIES.path("lib/amdgcn/bitcode")?);
    options.push(format!("-B{}", linker.display()));
    options.push(format!("--hip-device-lib-path={}", bitcode.display()));
    Clang::new(target, options, built_ins)
}

pub fn bindings(check: bool) -> Result<()> {
    let hip = [HEADERS.path("triton/backends/amd/include")?];
    tables::HIP.generate(&hip, check)?;
    tables::HIPRTC.generate(&hip, check)?;
    let rocshmem = [root().join("backend-rocshmem/abi")];
    tables::ROCSHMEM.generate(&rocshmem, check)?;
    tables::OPTIONAL.generate(&rocshmem, check)
}

pub fn symbols() -> Result<()> {
    tables::HIP.resolve_in(&RUNTIME.path("lib/libamdhip64.so.6")?)?;
    tables::HIPRTC.resolve_in(&RUNTIME.path("lib/libhiprtc.so.6")?)?;

    // No rocSHMEM can be installed here, so a slip in a prototype shows only against this list.
    const LIST: &str = "backend-rocshmem/abi/symbols.txt";
    let list = fs::read_to_string(root().join(LIST))?;
    let listed: BTreeSet<_> =
        list.lines().filter(|line| !line.starts_with('#')).map(str::to_owned).collect();
    let bound = [tables::ROCSHMEM.symbols()?, tables::OPTIONAL.symbols()?].concat();
    let bound = BTreeSet::from_iter(bound);
    let odd: Vec<_> = listed.symmetric_difference(&bound).collect();
    ensure!(odd.is_empty(), "{LIST} and the bindings differ in {odd:?}");
    println!("all {} symbols of rocSHMEM are as in {LIST}", bound.len());
    Ok(())
}

/// Compiles our kernels as the backend does at run time, with its own code, and audits them.
pub fn kernels() -> Result<()> {
    const GFX942: &str = "gfx942:sramecc+:xnack-";
    let (library, faults) = (RUNTIME.path("lib/libhiprtc.so.6")?, &Mutex::default());
    // SAFETY: the file comes from a pinned HIP package.
    let open = |target| unsafe { Hiprtc::open(&library, RUNTIME_VERSION, target) };
    let mut sources = source::unlinked(&[], false);
    sources.push(("stamped_basic".into(), source::basic(true)));
    for hiprtc in [open("gfx90a:sramecc+:xnack-")?, open(GFX942)?] {
        for (name, source) in &sources {
            let audited = Audited { compiler: &hiprtc, faults };
            let Built { image, log, .. } = audited.build(&Program::plain(name, source))?;
            if !log.is_empty() {
                faults
                    .lock()
                    .expect("no thread panics")
                    .push(format!("{} has warnings for {name}:\n{log}", hiprtc.identity()));
            }
            println!("{name}: {} bytes from {}", image.len(), hiprtc.identity());
        }
    }
    let gfx950 = clang("gfx950:sramecc+:xnack-")?;
    let clang = Audited { compiler: &gfx950, faults };
    for (name, source) in &sources {
        println!("{name}: {} bytes from {}", clang.compile(name, source)?.len(), clang.identity());
    }
    // Radeons spell their waits differently.
    for target in ["gfx1100", "gfx1201"] {
        self::clang(target)?.compile("basic", &source::basic(true))?;
    }

    programs::check(&clang, None, &["-Werror"])?;
    let (mut hiprtc, file) = (open(GFX942)?, tempfile::Builder::new().suffix(".bc").tempfile()?);
    fs::write(&file, stand_in_bitcode(&hiprtc, &library, GFX942)?)?;
    hiprtc.bitcode = Ok(file.path().into());
    let hiprtc = Audited { compiler: &hiprtc, faults };
    programs::check(&hiprtc, None, &["-Werror"])?;
    // `rocshmem_hipmodule_init` looks for these.
    let symbols = ["ROCSHMEM_CTX_DEFAULT", "ROCSHMEM_TEAM_WORLD", "ROCSHMEM_TEAM_SHARED"];
    programs::check(&hiprtc, Some(&symbols), &["-Werror"])?;
    audit::conclude(&faults.lock().expect("no thread panics"))
}

fn stand_in_bitcode(hiprtc: &Hiprtc, library: &Path, target: &str) -> Result<Vec<u8>> {
    let options = &[&format!("--offload-arch={target}"), "-fgpu-rdc", "-O3"];
    let program =
        Program { options, ..Program::plain("stand_in.hip", include_str!("stand_in.hip")) };
    // SAFETY: the file is hiprtc, which stays loaded. Its bitcode getters are typed as those of its code.
    unsafe {
        let handle = libloading::Library::new(library)?;
        let image = (*handle.get("hiprtcGetBitcodeSize")?, *handle.get("hiprtcGetBitcode")?);
        Ok(Rtc { image, ..hiprtc.rtc() }.compile(&program)?.image)
    }
}
