//! Does what a vendor's run-time compiler does, with a pinned clang.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use shmem_api::Error;
use shmem_gpu::internal::{Built, Compiler, Program, VendorCalls};

use crate::packages::Package::{self, CondaWithDependencies};

/// It knows gfx950, and still drops a release's wait.
pub const LLVM: &str = "21.1.8";
const CLANG: Package = CondaWithDependencies("clang-21", LLVM);

pub struct Clang {
    program: PathBuf,
    target: &'static str,
    options: Vec<String>,
    /// What the vendor's compiler puts before every source.
    built_ins: String,
}

impl Clang {
    pub fn new(target: &'static str, options: Vec<String>, built_ins: String) -> Result<Self> {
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
            let mut clang = Command::new(&self.program);
            clang.args(&self.options).args([
                "-include",
                "built_ins.h",
                "-I.",
                "-Werror",
                "-o",
                "-",
            ]);
            clang.args(program.options);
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
