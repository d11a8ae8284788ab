//! Detects the GPUs, interconnect and launcher that a SHMEM program runs on.
//!
//! [`detect`] describes the GPUs, as the plain data of [`shmem_api::platform`]. [`Launch`] gives
//! this process's place in a job.
//!
//! ```
//! use shmem_platform::{Arch, Feature, Gpu, Interconnect, Platform};
//!
//! fn can_use_f8() -> bool {
//!     shmem_platform::detect().has(Feature::F8TensorCores)
//! }
//!
//! let mi300x = Gpu::new("MI300X", Arch::amd(9, 4, 2), 192 << 30);
//! let machine = Platform::new(vec![mi300x; 8], Interconnect::XgmiFull);
//! assert!(shmem_platform::with_platform(machine, can_use_f8));
//! assert!(!shmem_platform::with_platform(Platform::default(), can_use_f8));
//! ```

mod gpus;
/// For the backends' crates and the command, which are released together with this one.
#[doc(hidden)]
pub mod internal {
    pub mod environment;
    pub mod search;
    pub use crate::launch::JobFolder;
}
mod launch;

pub use gpus::{detect, detect_topology, detect_vendor, gpus_present, with_platform};
pub use launch::{Launch, Membership, Watchdog};
pub use shmem_api::platform::*;
