//! The CUDA driver and one GPU. This layer knows nothing of NVSHMEM's library.

pub mod driver;
pub mod gpu;
mod modules;
pub mod nvml;
