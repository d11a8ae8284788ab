//! What `anyshmem setup rocshmem` needs of this backend.

use std::path::Path;

use shmem_api::Result;

use crate::hip::runtime::Runtime;
use crate::library::loaded::Loaded;
pub use crate::library::relinked::{Relinked, runs_on};
use crate::locate;

/// The targets of the GPUs here, each once.
///
/// # Errors
/// There is no HIP runtime, or it has no GPU.
pub fn gpu_targets() -> Result<Vec<String>> {
    let hip = Runtime::start(&locate::hip()?)?;
    let mut targets: Vec<_> = (0..hip.gpus).map(|gpu| hip.target(gpu)).collect::<Result<_>>()?;
    targets.sort();
    targets.dedup();
    Ok(targets)
}

/// Loads a shared object as the backend would, and gives rocSHMEM's version.
///
/// # Errors
/// It does not load, is too old, or lacks a function.
///
/// # Safety
/// The file is rocSHMEM.
pub unsafe fn try_loading(library: &Path) -> Result<String> {
    // SAFETY: the caller's promise is the same.
    Ok(unsafe { Loaded::open(library) }?.version)
}
