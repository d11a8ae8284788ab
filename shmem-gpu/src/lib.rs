//! What anyshmem's CUDA and HIP backends share. Only [`GpuShmem`], as a `Shmem`, is public API: the
//! rest may change in any release.

mod args;
mod builder;
mod direct;
mod gpu;
mod heap;
mod kernels;
mod lane;
mod last_calls;
mod layout;
mod linked;
mod meeting;
mod modules;
mod one_sided;
mod reach;
mod registered;
mod report;
mod routes;
mod shmem;
mod source;
mod spent;
mod stream;
mod team;
mod turns;
mod uneven;
mod vendor;
mod vendor_collectives;
mod vendor_teams;
mod waiting;

use internal::*;
pub use shmem::GpuShmem;

/// For the vendors' crates, which are released together with this one.
#[doc(hidden)]
pub mod internal {
    pub use crate::builder::Builder;
    pub use crate::kernels::Toolchain;
    pub use crate::layout::scratch_bytes;
    pub use crate::reach::expected_support;
    pub use crate::vendor::*;

    /// The source of our kernels.
    pub mod source {
        pub use crate::source::{basic, direct, vendor_definitions, vendor_shim};
    }
}
