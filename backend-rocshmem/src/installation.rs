//! The parts of ROCm that go together, or the best reason why there are none.

use std::sync::OnceLock;

use shmem_api::{Error, Result, Settings};

use crate::compiler::Hiprtc;
use crate::error::unavailable;
use crate::hip::runtime::Runtime;
use crate::library::loaded::Loaded;
use crate::library::relinked;
use crate::locate::{self, ARCHIVE};

/// rocSHMEM, and the very copy of HIP that it uses.
pub struct Installation {
    pub library: Loaded,
    pub hip: Runtime,
}

impl Installation {
    /// A failure is not remembered, so that a notebook can install what was missing and try again.
    pub fn get(settings: &Settings) -> Result<&'static Self> {
        static INSTALLED: OnceLock<Installation> = OnceLock::new();
        if let Some(installed) = INSTALLED.get() {
            return Ok(installed);
        }
        let library = Loaded::find(settings).map_err(explain)?;
        // A handle also finds the symbols of the libraries that it links to.
        let hip = Runtime::start(&library.path)?;
        Ok(INSTALLED.get_or_init(|| Self { library, hip }))
    }

    /// The compiler for a GPU's target, if rocSHMEM can run there too.
    pub fn compiler_for(&self, target: &str) -> Result<Hiprtc> {
        relinked::check_target(&self.library.path, target)?;
        // SAFETY: this name belongs to hiprtc.
        let mut hiprtc = unsafe { Hiprtc::open(&locate::hiprtc()?, self.hip.version, target) }?;
        if let Ok(arch) = target.parse() {
            hiprtc.bitcode = locate::bitcode(arch);
        }
        Ok(hiprtc)
    }
}

/// With no GPU, that is the better reason than what is wrong with rocSHMEM, and it ends no detection.
fn explain(error: Error) -> Error {
    let runtime = match locate::hip() {
        Ok(file) => Runtime::start(&file),
        // A login node may have the archive alone, and its user needs to hear of the next step.
        Err(absent) if locate::rocshmem(&[ARCHIVE]).is_ok() => {
            return unavailable(format!("{}. Also, {}", reason(error), reason(absent)));
        }
        Err(absent) => return absent,
    };
    match (runtime, error) {
        (Ok(_), error) => error,
        (Err(broken @ Error::Unavailable { .. }), error)
        | (Err(broken), error @ Error::Unavailable { .. }) => {
            unavailable(format!("{}. Also, {}", reason(broken), reason(error)))
        }
        (Err(_), error) => error,
    }
}

fn reason(error: Error) -> String {
    match error {
        Error::Unavailable { reason, .. } => reason,
        _ => error.to_string(),
    }
}
