//! The variables by which a library is configured, and the checks that must precede its start.

use std::env;

use shmem_api::backend::Join;
use shmem_api::{Error, Result};
use shmem_platform::internal::environment;

use crate::library::Library;

/// Open MPI 4 reads only the first. Version 5 and the standard have the second, which is also our own
/// setting; but the library needs room beyond that, and reads fewer spellings.
const HEAP_SIZES: [&str; 2] = ["SHMEM_SYMMETRIC_HEAP_SIZE", "SHMEM_SYMMETRIC_SIZE"];

/// Open MPI 4's memory hooks make it crash in its finish.
const NO_PATCHER: (&str, &str) = ("OMPI_MCA_memory", "^patcher");

/// These keep Open MPI and UCX from listening on any interface. System V segments would be open to
/// the user's group, and copying by CMA is several times slower.
const ONE_HOST: [(&str, &str); 3] =
    [("UCX_TLS", "posix,self"), ("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "self,vader")];

/// Without a launcher, Open MPI 4 would start a daemon.
const NO_DAEMON: (&str, &str) = ("OMPI_MCA_ess_singleton_isolated", "1");

/// Checks that the library can start as this PE, and asks it for a heap of `heap_bytes`. The user's
/// own variables win, apart from the heap's size.
pub(crate) fn prepare(library: &Library, join: &Join, heap_bytes: usize) -> Result<()> {
    let mut defaults = Vec::new();
    if library.is_open_mpi() {
        let (pmix_rank, Join { rank, n_pes, .. }) = (env::var("PMIX_RANK").ok(), join);
        if *n_pes > 1 && pmix_rank != Some(rank.to_string()) {
            let reason = format!(
                "this process was started as rank {rank} of {n_pes}, but not by a launcher that Open \
                 MPI knows, so the library would make it PE 0 of 1; start it with `oshrun -np {n_pes}`"
            );
            return Err(Error::Launch { reason });
        }
        defaults.push(NO_PATCHER);
        defaults.extend(pmix_rank.is_none().then_some(NO_DAEMON));
        if join.local.is_some_and(|(_, size)| size == join.n_pes) {
            defaults.extend(ONE_HOST);
        }
    }
    defaults.retain(|(name, _)| env::var_os(name).is_none());

    let size = format!("{}M", heap_bytes.div_ceil(1 << 20));
    let sizes = HEAP_SIZES.map(|name| (name, size.as_str()));
    if environment::set(&[&defaults[..], &sizes].concat()) {
        return Ok(());
    }
    // The heap then has whatever size the library gives it, which must be one that it can read.
    let is_unreadable = |value: String| {
        let digits = value.strip_suffix(['K', 'M', 'G', 'k', 'm', 'g']).unwrap_or(&value);
        digits.parse::<usize>().is_err()
    };
    let mut defaults: Vec<(&str, &str)> = defaults;
    defaults.extend(sizes.into_iter().filter(|(name, _)| env::var(name).is_ok_and(is_unreadable)));
    if defaults.is_empty() {
        return Ok(());
    }
    let settings: Vec<_> = defaults.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let reason = format!(
        "this process already has threads, so it cannot set Open MPI's variables; call \
         `anyshmem::run` before starting any, or launch with {}",
        settings.join(" ")
    );
    Err(Error::Launch { reason })
}
