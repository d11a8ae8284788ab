//! Parts that the host emulation shares with `shmem-gpu`, the mock and the command. This is not
//! public API: it may change in any release.

mod cache;
mod failure;
mod kernels;
mod last_call;
mod neighbours;
mod norm;
pub(crate) mod poll;
mod private;
mod rendezvous;
mod room;
mod sync_area;
mod team_timeout;
pub mod wait_hook;
mod wire;

use std::hash::{BuildHasher, Hash};

pub use cache::{Cache, includes_other_files};
pub use failure::{LAST_WORDS, OwnFailure, as_fatal, last_words, peer_failed, timeout};
pub use inventory;
pub use kernels::{Kernels, Prepared, kernel_message};
pub use last_call::{LastCall, comparison, comparison_number, last_calls, pack_wait, unpack_wait};
pub use neighbours::{Names, Neighbours};
pub use norm::{Normaliser, Places};
pub use poll::Poller;
pub use private::alloc_on_host;
pub use rendezvous::{Rendezvous, different_members};
pub use sync_area::SyncArea;
pub use team_timeout::TeamTimeout;
pub use wire::Wire;

pub use crate::atomic_op::combining;
pub use crate::backend::message::ENVELOPE_SIZE_BITS;
pub use crate::backend::provider::{Registration, Wrapped};
pub use crate::backend::signature::{PLACEMENT_WORDS, with_placement};
use crate::backend::{Atomic, Scope, Site, Wait};
pub use crate::reduce::Reducer;
pub use crate::reduce_op::{Scale, arithmetic, code_of};
pub use crate::settings::{bytes as parse_bytes, number as parse_number, variables};
use crate::{AtomicOp, Error, Operation, Result};
pub use room::{Room, available_memory};

/// The name and text of the header that kernels include.
pub const DEVICE_HEADER: (&str, &str) = ("anyshmem.cuh", include_str!("../../device/anyshmem.cuh"));

/// The part of [`DEVICE_HEADER`] that has teams.
pub const DEVICE_TEAMS: (&str, &str) =
    ("anyshmem_teams.cuh", include_str!("../../device/anyshmem_teams.cuh"));

/// The name under which [`DEVICE_HEADER`] includes a backend's primitives.
pub const DEVICE_PRIMITIVES: &str = "anyshmem_primitives.cuh";

/// Whether `site` is a line of this crate, as for the start and finish that [`run`](crate::run) makes.
pub fn is_internal(site: Site) -> bool {
    file!().strip_suffix("internal/mod.rs").is_some_and(|folder| site.file().starts_with(folder))
}

/// Whether `operation` takes several host collectives, whose number is no business of the program's.
#[inline]
pub fn is_bookkeeping(operation: Operation) -> bool {
    use Operation as O;
    matches!(
        operation,
        O::Start | O::Finish | O::Alloc | O::Free | O::Split | O::TeamOf | O::Destroy
    )
}

/// A hash that is the same in every process, which `DefaultHasher` does not promise.
pub fn digest(value: impl Hash) -> u64 {
    fnv::FnvBuildHasher::default().hash_one(value)
}

/// Checks a split's slot against the backend's number of `slots`, which may have come from other
/// settings than the `Pe`'s.
///
/// # Errors
/// [`Error::TeamLimit`].
pub fn check_slot(slot: usize, slots: usize) -> Result<()> {
    if slot < slots {
        return Ok(());
    }
    Err(Error::TeamLimit { limit: slots - Scope::SLOTS, setting: "SHMEM_MAX_TEAMS" })
}

/// Looks at a wait's signals once, and gives the index and value of one that ends it. `first_unmet`
/// starts at zero, and remembers how far a wait for all of them has come.
///
/// # Errors
/// Those of `load`, which gives a signal's value by its index.
#[inline]
pub fn scan_signals(
    wait: &Wait,
    first_unmet: &mut usize,
    load: impl Fn(usize) -> Result<u64>,
) -> Result<Option<(usize, u64)>> {
    for index in *first_unmet..wait.count {
        let value = load(index)?;
        if wait.cmp.holds(value) {
            if wait.any || index + 1 == wait.count {
                return Ok(Some((index, value)));
            }
        } else if !wait.any {
            *first_unmet = index;
            break;
        }
    }
    Ok(None)
}

/// An atomic with these fields.
#[inline]
pub fn atomic_on(pe: usize, offset: usize, width: usize, op: AtomicOp<u64>) -> Atomic {
    Atomic { pe, offset, width, op }
}
