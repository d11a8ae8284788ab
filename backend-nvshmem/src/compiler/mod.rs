//! NVRTC, and nvJitLink for kernels that call NVSHMEM.

mod linker;
mod locate;
pub mod nvrtc;
