//! The run-time compiler. `cargo xtask kernels` builds this file too, to check what a GPU would get.

use std::ffi::c_char;
use std::path::{Path, PathBuf};

use shmem_api::{Error, Result};
use shmem_gpu::internal::rtc::Rtc;
use shmem_gpu::internal::{Built, Compiler, Program, VendorCalls, source};
use shmem_platform::internal::search;

use crate::sys::hiprtc as sys;

/// hiprtc crashes on a processor that it does not know, and cannot list those that it does. Before
/// HIP 7 it is given only these.
const BEFORE_HIP_7: [&str; 3] = ["gfx90a", "gfx942", "gfx1100"];

/// How every source is compiled.
pub fn options(target: &str) -> [String; 4] {
    [&format!("--offload-arch={target}"), "-std=c++20", "-O3", "-ffp-contract=off"]
        .map(String::from)
}

/// hiprtc, set up for one target.
pub struct Hiprtc {
    api: sys::Hiprtc,
    version: (i32, i32, i32),
    target: String,
    /// rocSHMEM's device functions for the target, or why there are none.
    pub bitcode: Result<PathBuf>,
}

impl Hiprtc {
    /// Loads hiprtc for a target such as `gfx942:sramecc+:xnack-`. `version` is that of the HIP
    /// runtime that it came with, because its own does not follow the releases.
    ///
    /// # Safety
    /// The file is hiprtc.
    pub unsafe fn open(path: &Path, version: (i32, i32, i32), target: &str) -> Result<Self> {
        let unusable = |why: String| Error::Vendor {
            call: "loading hiprtc",
            message: format!("{}: {why}", path.display()),
        };
        let (processor, (major, minor, _)) = (target.split(':').next().unwrap_or(target), version);
        if major < 7 && !BEFORE_HIP_7.contains(&processor) {
            let why =
                format!("HIP {major}.{minor} is too old for {processor}; install ROCm 7 or later");
            return Err(unusable(why));
        }
        // SAFETY: the caller vouches for the file.
        let api = unsafe { search::open(path, sys::Hiprtc::from_library) }.map_err(unusable)?;
        let bitcode = Err(unusable("it was given no bitcode".into()));
        Ok(Self { api, version, target: target.into(), bitcode })
    }

    pub fn rtc(&self) -> Rtc<sys::_hiprtcProgram, *mut *const c_char> {
        let api = &self.api;
        Rtc {
            call: "hiprtcCompileProgram",
            list: std::convert::identity,
            create_program: api.hiprtcCreateProgram,
            compile_program: api.hiprtcCompileProgram,
            add_name_expression: api.hiprtcAddNameExpression,
            get_lowered_name: api.hiprtcGetLoweredName,
            destroy_program: api.hiprtcDestroyProgram,
            get_error_string: api.hiprtcGetErrorString,
            log: (api.hiprtcGetProgramLogSize, api.hiprtcGetProgramLog),
            image: (api.hiprtcGetCodeSize, api.hiprtcGetCode),
        }
    }
}

impl Compiler for Hiprtc {
    fn identity(&self) -> String {
        let (major, minor, build) = self.version;
        format!("hiprtc {major}.{minor}.{build} {}", options(&self.target).join(" "))
    }

    fn build(&self, program: &Program) -> Result<Built> {
        let mut ours = options(&self.target).to_vec();
        if program.link.is_some() {
            // hiprtc's own link calls would need a GPU, and this works in CI too.
            let file = self.bitcode.clone()?.display().to_string();
            // As a built-in, it gives only what is used, and not its own kernels.
            ours.extend(["-Xclang", "-mlink-builtin-bitcode", "-Xclang", &file].map(String::from));
        }
        let mut headers = program.headers.to_vec();
        if program.includes_vendor {
            let names =
                source::c_headers().chain(["hip/hip_runtime.h", "hip/hip_runtime_api.h", "mpi.h"]);
            headers.extend(names.map(|name| (name, "#include <anyshmem_prelude.cuh>\n")));
            headers.push(("anyshmem_prelude.cuh", include_str!("prelude.cuh")));
            // The bitcode lies in the installation's `lib`.
            let folder = self.bitcode.clone()?.with_file_name("../include");
            ours.push(format!("-I{}", folder.display()));
        }
        let options = &[&Vec::from_iter(ours.iter().map(String::as_str)), program.options].concat();
        // hiprtc makes a file of this name, in a folder of its own.
        let name = &program.name.replace('/', "_");
        // SAFETY: these are hiprtc's functions.
        unsafe { self.rtc().compile(&Program { name, options, headers: &headers, ..*program }) }
    }

    fn misses_vendor(&self, log: &str) -> bool {
        log.contains("rocshmem.hpp' file not found")
    }

    fn vendor_calls(&self) -> Result<VendorCalls> {
        let file = self.bitcode.clone()?;
        let changed = file.metadata().and_then(|file| file.modified()).ok();
        Ok(VendorCalls {
            identity: format!("{} of {changed:?}", file.display()),
            definitions: source::vendor_definitions(include_str!("device_calls.cuh")),
        })
    }
}
