//! What all our kernels have in common, and how a source becomes kernels. The source is the same for CUDA
//! and HIP, and includes no header.

mod abi;
mod builder;
mod source;
mod table;

pub(crate) use abi::*;
pub use builder::Builder;
pub use source::{c_headers, primitives, vendor_definitions, vendor_shim};
pub(crate) use source::{entries, prelude};
pub(crate) use table::{KernelTable, kernel_set};
