//! Every backend that a program could name, and how it fares on this machine.

use std::fmt;

use shmem_api::{Error, Operation, Result, Settings, Support};

use crate::select::{Candidate, OURS, by_name, candidates, examine};

/// One backend, from [`backends`].
pub struct BackendInfo {
    name: &'static str,
    /// `None` if its feature is off.
    provider: Option<Candidate>,
    found: Result<String>,
}

impl BackendInfo {
    /// The name that `SHMEM_BACKEND` selects.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// What its probe found, such as a library's version and path.
    ///
    /// # Errors
    /// Why it cannot be used, and the fix.
    pub fn found(&self) -> Result<&str, &Error> {
        self.found.as_deref()
    }

    /// How it expects to provide `operation` in a job whose PEs all have each other mapped, or in one
    /// whose PEs do not, as across hosts. `None` if it does not say. A running job's
    /// [`supports`](shmem_api::Pe::supports) has the last word.
    pub fn supports(&self, operation: Operation, all_mapped: bool) -> Option<Support> {
        self.provider.as_ref()?.supports(operation, all_mapped)
    }
}

impl fmt::Debug for BackendInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {:?}", self.name, self.found)
    }
}

/// Probes every backend in this program, the most preferred first, without starting any. Those of
/// anyshmem's whose features are off come last.
pub fn backends(settings: &Settings) -> Vec<BackendInfo> {
    let probed = candidates().into_iter().map(|provider| BackendInfo {
        name: provider.name(),
        found: examine(&provider, settings),
        provider: Some(provider),
    });
    let left_out = OURS.iter().filter_map(|&name| {
        Some(BackendInfo { name, provider: None, found: Err(by_name(name).err()?) })
    });
    probed.chain(left_out).collect()
}
