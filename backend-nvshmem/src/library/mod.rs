//! NVSHMEM's host library: finding it, starting it, and calling it.

pub mod bootstrap;
pub mod defaults;
mod device_state;
mod exits;
mod heap;
pub mod loaded;
pub mod locate;
pub mod network;
mod reductions;
mod signals;
pub mod started;
mod variables;
mod warm_up;
