//! What is known about this machine before a world starts.

use std::path::PathBuf;

use anyshmem::Settings;
use anyshmem::platform::{Arch, Launch, Vendor};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use serde_json::json;
use shmem_backend_nvshmem::Nvshmem;
use shmem_backend_rocshmem::Rocshmem;

use crate::errors::exception;

type Gpu = (String, String, u64, Option<usize>);

/// The GPUs, their interconnect, their features, and why parts of that are absent.
#[pyfunction]
pub fn platform(py: Python<'_>) -> (Vec<Gpu>, String, Vec<String>, Vec<String>) {
    let found = py.detach(anyshmem::platform::detect);
    let gpus = (found.gpus.iter())
        .map(|gpu| (gpu.name.clone(), gpu.arch.to_string(), gpu.memory_bytes, gpu.sm_count));
    // The names of `anyshmem info --json`, which stay as they are.
    let name = |value: serde_json::Value| value.as_str().unwrap_or_default().to_owned();
    let features = found.features().iter().map(|feature| name(json!(feature))).collect();
    (gpus.collect(), name(json!(found.interconnect)), features, found.problems.clone())
}

/// Defaults for the vendors' variables, which Rust cannot set in a process that has threads. If
/// `is_one_host` is `None`, the launcher is asked.
#[pyfunction]
pub fn vendor_variables(is_one_host: Option<bool>) -> PyResult<Vec<(&'static str, String)>> {
    let settings = Settings::from_env().map_err(exception)?;
    let is_one_host = match is_one_host {
        Some(known) => known,
        None => Launch::detect().map_err(exception)?.is_none_or(|launch| launch.is_one_host()),
    };
    let variables = |vendor| match vendor {
        Vendor::Amd => Rocshmem::variables(&settings, is_one_host),
        _ => Nvshmem::variables(&settings, is_one_host),
    };
    Ok(shmem_platform::gpus_present().into_iter().flat_map(variables).collect())
}

/// SHMEM_TIMEOUT, in seconds.
#[pyfunction]
pub fn default_timeout() -> PyResult<f64> {
    Ok(Settings::from_env().map_err(exception)?.timeout.as_secs_f64())
}

/// The vendor's device functions for an architecture such as `sm_90` or `gfx942`.
#[pyfunction]
pub fn device_bitcode(arch: &str) -> PyResult<PathBuf> {
    let arch: Arch = arch.parse().map_err(|error| PyValueError::new_err(format!("{error}")))?;
    match arch.vendor() {
        Vendor::Amd => Rocshmem::device_bitcode(arch),
        _ => Nvshmem::device_bitcode(arch),
    }
    .map_err(exception)
}
