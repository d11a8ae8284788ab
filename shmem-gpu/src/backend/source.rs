//! The source of our modules. Kernels that `are_stamped` can note their times for a trace.

pub use crate::kernels::{c_headers, primitives, vendor_definitions, vendor_shim};
use crate::kernels::{entries, prelude};
use crate::{collectives, device, messages, one_sided};

/// Transfers, atomics, waits, messages, and the collectives of several launches. Every job needs these.
pub fn basic(are_stamped: bool) -> String {
    let transfers = device::source() + &one_sided::source() + &messages::source(false);
    prelude() + &entries(are_stamped) + &transfers + &collectives::exchange_source(false)
}

/// The name and source of each module that is loaded at the start: [`basic`], and then the collectives over
/// peer pointers, for teams of any size and of each of `tuned_sizes`.
pub fn unlinked(tuned_sizes: &[usize], are_stamped: bool) -> Vec<(String, String)> {
    let direct = collectives::direct_sources(&(prelude() + &entries(are_stamped)), tuned_sizes);
    [("basic".into(), basic(are_stamped))].into_iter().chain(direct).collect()
}

/// What needs the vendor's device calls, for [`Builder::linked`](crate::kernels::Builder::linked).
pub fn linked(are_stamped: bool) -> String {
    entries(are_stamped)
        + &one_sided::linked_source()
        + &messages::source(true)
        + &collectives::exchange_source(true)
}
