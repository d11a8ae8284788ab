//! What anyshmem's CUDA and HIP backends share. Only [`GpuShmem`], as a `Shmem`, is public API: the
//! rest may change in any release.

// In layers: each module uses only those above it in this list.
mod vendor;

mod layout;

mod topology;

mod kernels;

mod device;

mod failure;

mod modules;

mod one_sided;

mod collectives;

mod backend;

pub use backend::GpuShmem;

/// For the vendors' crates, which are released together with this one.
#[doc(hidden)]
pub mod internal {
    pub use crate::backend::{Toolchain, expected_support, source, start};
    pub use crate::kernels::Builder;
    pub use crate::layout::scratch_bytes;
    pub use crate::vendor::*;
}
