//! What a backend that runs the program's own kernels is given, and hands out.

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;

use super::Place;
use crate::{Error, Operation, Result};

pub(crate) fn no_kernels(backend: &'static str) -> Error {
    let reason = "it runs no kernels; use stream calls, or a GPU backend or the mock".into();
    Error::Unsupported { backend, operation: Operation::Kernel, reason }
}

/// Where a module comes from.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Code<'a> {
    /// CUDA C++ that may include `<anyshmem.cuh>`. No string holds a NUL.
    #[non_exhaustive]
    Source {
        /// The file name for the compiler's log and for reports. It is never opened.
        name: &'a str,
        /// The source.
        text: &'a str,
        /// Options for the compiler.
        options: &'a [&'a str],
        /// The C++ names of kernels that are to be looked up, beside those that are `extern "C"`.
        kernels: &'a [&'a str],
    },
    /// What the device's driver can load: a cubin, a fatbin, PTX or a code object. It is never empty.
    Image(&'a [u8]),
    /// A `CUmodule` or `hipModule_t` that its owner has loaded. It is never null, and may come again.
    Loaded(*mut c_void),
}

/// Kernels that stay loaded until the finish. Dropping it must not call a driver.
pub trait Module: Any + Send + Sync {
    /// The `extern "C"` or listed kernel with this name, if there is one. The name holds no NUL.
    ///
    /// # Errors
    /// A fatal error.
    fn kernel(&self, name: &str) -> Result<Option<Arc<dyn Kernel>>>;
}

/// One kernel of a [`Module`], which it can outlive. Dropping it must not call a driver.
pub trait Kernel: Any + Send + Sync {
    /// The size of each parameter, if the backend can tell.
    fn parameter_sizes(&self) -> Option<&[usize]>;

    /// How many blocks of this shape this PE can run at once: zero if even one is too large.
    /// `threads` is in `1..=1024`. Asked before every launch, so it must be cheap.
    ///
    /// # Errors
    /// A fatal error.
    fn resident_blocks(&self, threads: usize, shared_bytes: usize) -> Result<usize>;
}

/// One argument of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Argument<'a> {
    /// The kernel gets the address of this place, which is mapped.
    Pointer(Place),
    /// The kernel gets these bytes, which need not be aligned. There is at least one.
    Value(&'a [u8]),
    /// The kernel gets a handle to a team of this PE's: of 8 bytes, or of 4 if that is its parameter's size.
    #[non_exhaustive]
    Team {
        /// Its slot.
        slot: usize,
        /// The world rank of each member.
        members: &'a [usize],
    },
}

impl Argument<'_> {
    /// The size of the parameter that it fills.
    #[inline]
    pub fn size(&self) -> usize {
        match self {
            Self::Pointer(_) => size_of::<usize>(),
            Self::Value(bytes) => bytes.len(),
            Self::Team { .. } => size_of::<u64>(),
        }
    }
}
