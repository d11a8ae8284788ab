//! The source of our modules.

use crate::kernels::prelude;
pub use crate::kernels::{c_headers, primitives, vendor_definitions, vendor_shim};
use crate::{collectives, device, messages, one_sided};

/// Transfers, atomics, waits, messages, and the collectives of several launches. Every job needs these.
pub fn basic() -> String {
    let transfers = device::source() + &one_sided::source() + &messages::source(false);
    prelude() + &transfers + &collectives::exchange_source(false)
}

/// The name and source of each module that is loaded at the start: [`basic`], and then the collectives over
/// peer pointers, for teams of any size and of each of `tuned_sizes`.
pub fn unlinked(tuned_sizes: &[usize]) -> Vec<(String, String)> {
    let direct = collectives::direct_sources(&prelude(), tuned_sizes);
    [("basic".into(), basic())].into_iter().chain(direct).collect()
}

/// What needs the vendor's device calls, for [`Builder::linked`](crate::kernels::Builder::linked).
pub fn linked() -> String {
    one_sided::linked_source() + &messages::source(true) + &collectives::exchange_source(true)
}
