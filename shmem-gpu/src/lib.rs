//! What anyshmem's CUDA and HIP backends share. Only [`GpuShmem`], as a `Shmem`, is public API: the
//! rest may change in any release.

// Only glibc tells an exit handler the status, and the vendors build for no other C library.
#[cfg(target_env = "gnu")]
mod abandoned;
mod args;
mod atomics;
mod builder;
mod deadline;
mod direct;
mod driver;
mod gpu;
mod heap;
#[doc(hidden)]
pub mod interfaces;
#[doc(hidden)]
pub mod joining;
mod kernels;
mod lane;
mod last_calls;
mod layout;
mod library;
mod linked;
mod loader;
mod meeting;
mod modules;
mod one_sided;
mod placement;
mod reach;
mod registered;
mod report;
mod routes;
#[doc(hidden)]
pub mod rtc;
#[doc(hidden)]
pub mod search;
mod shmem;
#[doc(hidden)]
pub mod source;
mod spent;
mod stream;
mod team;
mod turns;
mod uneven;
mod vendor;
mod vendor_teams;
mod waiting;

#[doc(hidden)]
pub use atomics::Atomics;
#[doc(hidden)]
pub use builder::Builder;
#[doc(hidden)]
pub use driver::{Compiler, DeviceFacts, Driver, RawEvent, RawGraph, RawKernel, RawStream};
#[doc(hidden)]
pub use kernels::Toolchain;
#[doc(hidden)]
pub use layout::scratch_bytes;
#[doc(hidden)]
pub use library::{Library, RawTeam};
#[doc(hidden)]
pub use loader::{KernelFacts, Loader, Program, RawModule, VendorCalls};
#[doc(hidden)]
pub use placement::choose_device;
#[doc(hidden)]
pub use reach::expected_support;
pub use shmem::GpuShmem;
