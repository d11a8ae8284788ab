//! A compiler whose every code object is audited.

use std::fs;
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Result, ensure};
use shmem_gpu::internal::{Built, Compiler, Program, VendorCalls};

use super::LLVM;
use crate::audit::amdgcn;
use crate::packages::Package::{self, CondaWithDependencies};

const TOOLS: Package = CondaWithDependencies("llvm-tools", LLVM);

pub struct Audited<'a> {
    pub compiler: &'a dyn Compiler,
    pub faults: &'a Mutex<Vec<String>>,
}

fn faults(image: &[u8]) -> Result<Vec<String>> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, image)?;
    let read = |tool: &str, options: &[&str]| {
        let output = Command::new(TOOLS.path(tool)?).args(options).arg(file.path()).output()?;
        ensure!(output.status.success(), "{tool}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    };
    let listing = read("bin/llvm-objdump", &["--disassemble", "--symbolize-operands"])?;
    amdgcn::faults(&listing, &read("bin/llvm-readelf", &["--notes"])?)
}

impl Compiler for Audited<'_> {
    fn identity(&self) -> String {
        self.compiler.identity()
    }

    fn build(&self, program: &Program) -> shmem_api::Result<Built> {
        let built = self.compiler.build(program)?;
        let found = faults(&built.image).unwrap_or_else(|error| vec![format!("{error:#}")]);
        let place = |fault| format!("{} from {}: {fault}", program.name, self.identity());
        self.faults.lock().expect("no thread panics").extend(found.iter().map(place));
        Ok(built)
    }

    fn vendor_calls(&self) -> shmem_api::Result<VendorCalls> {
        self.compiler.vendor_calls()
    }
}
