//! NVSHMEM's host library: finding it, starting it, and calling it.

pub mod bootstrap;
mod exits;
mod heap;
pub mod installation;
pub mod network;
pub mod started;
pub mod variables;
