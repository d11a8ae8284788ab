//! The source of our three modules.

use crate::kernels::prelude;
pub use crate::kernels::{vendor_definitions, vendor_shim};
use crate::{collectives, device, one_sided};

/// Transfers, atomics, waits, and what surrounds the vendor's collectives. Every job needs these.
pub fn basic() -> String {
    prelude() + &device::source() + &one_sided::source() + &collectives::basic_source()
}

/// The collectives over peer pointers.
pub fn direct() -> String {
    prelude() + &collectives::direct_source()
}

/// What needs the vendor's device calls, for [`Builder::linked`](crate::kernels::Builder::linked).
pub fn linked() -> String {
    one_sided::linked_source() + &collectives::linked_source()
}
