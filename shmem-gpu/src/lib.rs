//! What anyshmem's CUDA and HIP backends share. Only [`GpuShmem`], as a `Shmem`, is public API: the
//! rest may change in any release.

// In layers, of which each uses only those before it: vendor, layout, hosts, topology, kernels, device, failure,
// modules, one_sided, messages, collectives, backend.
mod backend;
mod collectives;
mod device;
mod failure;
mod hosts;
mod kernels;
mod layout;
mod messages;
mod modules;
mod one_sided;
mod topology;
mod vendor;

pub use backend::GpuShmem;

/// For the vendors' crates, which are released together with this one.
#[doc(hidden)]
pub mod internal {
    pub use crate::backend::{Toolchain, expected_support, source, start};
    pub use crate::kernels::Builder;
    pub use crate::layout::scratch_bytes;
    pub use crate::vendor::*;
}
