//! Does what hiprtc does, for processors that are newer than any hiprtc that CI can install.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use shmem_api::Error;
use shmem_gpu::internal::{Built, Compiler, Program, VendorCalls};

use super::{LLVM, RUNTIME};
use crate::hiprtc;
use crate::packages::Package::{self, Conda, CondaWithDependencies};

const CLANG: Package = CondaWithDependencies("clang-21", LLVM);
const LINKER: Package = CondaWithDependencies("lld", LLVM);
const DEVICE_LIBRARIES: Package = Conda("rocm-device-libs", "6.4.3");

pub struct Clang {
    program: PathBuf,
    target: &'static str,
    options: Vec<String>,
    /// What hiprtc puts before every source.
    built_ins: String,
}

impl Clang {
    pub fn new(target: &'static str) -> Result<Self> {
        // SAFETY: the file comes from a pinned HIP package, and its header has that size.
        let built_ins = unsafe {
            let library = libloading::Library::new(RUNTIME.path("lib/libhiprtc-builtins.so.6")?)?;
            let size = **library.get::<*const u32>("__hipRTC_header_size")?;
            let start = *library.get::<*const u8>("__hipRTC_header")?;
            str::from_utf8(std::slice::from_raw_parts(start, size as usize))?.to_owned()
        };
        let mut options = hiprtc::options(target).to_vec();
        let (linker, bitcode) = (LINKER.path("bin")?, DEVICE_LIBRARIES.path("lib/amdgcn/bitcode")?);
        options.push(format!("-B{}", linker.display()));
        options.push(format!("--hip-device-lib-path={}", bitcode.display()));
        Ok(Self { program: CLANG.path("bin/clang-21")?, target, options, built_ins })
    }
}

impl Compiler for Clang {
    fn identity(&self) -> String {
        format!("clang {LLVM} for {}", self.target)
    }

    fn build(&self, program: &Program) -> shmem_api::Result<Built> {
        // Taking a template's address instantiates it.
        let uses = program.kernels.iter().enumerate();
        let uses =
            uses.map(|(index, name)| format!("\n__device__ void* use_{index} = (void*)&{name};"));
        let source = program.source.to_owned() + &uses.collect::<String>();
        let run = || {
            let folder = tempfile::tempdir()?;
            let files = [(program.name, &*source), ("built_ins.h", &self.built_ins)];
            for (name, text) in program.headers.iter().chain(&files) {
                fs::write(folder.path().join(name), text)?;
            }
            let as_hiprtc = "-x hip --offload-device-only --no-gpu-bundle-output -nogpuinc -nostdinc \
                             -D__HIPCC_RTC__ -include built_ins.h -I. -Werror -o -";
            let mut clang = Command::new(&self.program);
            clang.args(as_hiprtc.split_whitespace()).args(&self.options).args(program.options);
            clang.arg(program.name).current_dir(&folder).output()
        };
        let output = run().map_err(Error::other)?;
        let message = String::from_utf8_lossy(&output.stderr).into();
        // Nothing is launched, so those variables stand for the kernels.
        let symbols = (0..program.kernels.len()).map(|index| format!("use_{index}")).collect();
        match output.status.success() {
            true => Ok(Built { image: output.stdout, log: message, symbols }),
            false => Err(Error::Vendor { call: "clang", message }),
        }
    }

    fn vendor_calls(&self) -> shmem_api::Result<VendorCalls> {
        Err(Error::other("only hiprtc links the vendor's calls"))
    }
}
