//! Queueing copies and fills of mapped memory.
//!
//! # Safety
//! For every unsafe function here: the stream is live, and the memory stays allocated until it has passed.

use shmem_api::backend::Place;
use shmem_api::{Operation, Result};

use super::Context;
use crate::kernels::{kernel_set, shared_structs};
use crate::vendor::RawStream;

/// From here on, a copy is left to the driver, which between GPUs occupies no multiprocessor.
pub(crate) const DRIVER_COPY_FROM: usize = 4 << 20;

shared_structs! {
    CopyArgs { dst, src, bytes, rows, dst_stride, src_stride }
    /// `pattern` is the element, repeated to fill a word.
    FillArgs { dst, bytes, pattern: u64 }
}

kernel_set!(MemoryKernels { copy_rows, fill });

pub(crate) fn source() -> String {
    CopyArgs::cpp() + &FillArgs::cpp() + include_str!("memory.cu")
}

impl CopyArgs {
    pub fn row(dst: usize, src: usize, bytes: usize) -> Self {
        Self { dst, src, bytes, rows: 1, dst_stride: 0, src_stride: 0 }
    }
}

impl Context {
    #[inline]
    pub fn copy_ends(&self, dst: Place, src: Place) -> Result<(usize, usize)> {
        (self.address(dst).zip(self.address(src)))
            .ok_or_else(|| self.unsupported(Operation::Copy, "one side is not mapped"))
    }

    pub unsafe fn fill(&self, dst: usize, bytes: usize, pattern: u64, on: RawStream) -> Result<()> {
        // SAFETY: the bytes are allocated.
        unsafe { self.launch(self.kernels.fill, bytes / 16, &FillArgs { dst, bytes, pattern }, on) }
    }

    pub unsafe fn copy(&self, dst: usize, src: usize, bytes: usize, on: RawStream) -> Result<()> {
        // SAFETY: both sides are allocated.
        unsafe {
            match bytes < DRIVER_COPY_FROM {
                true => self.copy_rows(&CopyArgs::row(dst, src, bytes), on),
                false => self
                    .before_foreign_work(on)
                    .and_then(|()| self.driver.copy(dst, src, bytes, on)),
            }
        }
    }

    pub unsafe fn copy_rows(&self, args: &CopyArgs, on: RawStream) -> Result<()> {
        let threads = args.rows * args.bytes.div_ceil(16);
        // SAFETY: every row is allocated on both sides.
        unsafe { self.launch(self.kernels.copy_rows, threads, args, on) }
    }
}
