//! Where symmetric and private memory come from.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use super::{Event, Place, Site};
use crate::{Error, Operation, Result};

/// The source of symmetric memory. The typed layer takes a few large segments from it, and
/// sub-allocates them in the same way on every PE.
///
/// # Safety
/// Segments are disjoint, stay valid until the finish, and have the same offset on every PE. Offsets
/// and bases are multiples of 256. Two segments that touch can be used as one.
pub unsafe trait SymmetricAlloc: Send + Sync {
    /// Adds a segment of `bytes`, and gives its offset. Collective, with equal arguments. `None`
    /// means that there is no room, and must be the answer on every PE.
    ///
    /// # Safety
    /// Every PE makes the same call, for no more than any of them has as [`headroom`](Self::headroom).
    ///
    /// # Errors
    /// A fatal error.
    unsafe fn grow(&self, bytes: usize) -> Result<Option<usize>>;

    /// The most that [`grow`](Self::grow) may safely be asked for now, as far as this PE can tell.
    fn headroom(&self) -> usize;

    /// The limit that caps [`headroom`](Self::headroom), such as `ulimit -v`, unless free memory does.
    fn headroom_limit(&self) -> Option<&'static str> {
        None
    }

    /// The size that segments are a multiple of, where there is room.
    fn granularity(&self) -> usize;

    /// Whether the heap's size was settled at the start, so that its first
    /// [`headroom`](Self::headroom) is all there will ever be. Equal on all PEs.
    fn is_fixed(&self) -> bool {
        false
    }

    /// Whether each segment begins where the last one ended.
    fn is_contiguous(&self) -> bool {
        false
    }

    /// The address at which this PE sees offset 0 of `pe`'s heap, if it is mapped. It never changes.
    fn base(&self, pe: usize) -> Option<usize>;

    /// Zeroes this PE's copy of a block that has just been allocated at `site`.
    ///
    /// # Safety
    /// The block lies in the heap's segments.
    ///
    /// # Errors
    /// A fatal error, or [`Error::OutOfMemory`] if the block cannot be backed after all.
    unsafe fn prepare(&self, block: Range<usize>, site: Site) -> Result<()>;

    /// Notes, for diagnostics, that the program allocated or adopted `count` elements of `width` bytes
    /// at `site`. `label` names their type. Neither number is zero.
    fn annotate(&self, first: Place, count: usize, width: usize, label: &str, site: Site) {
        let _ = (first, count, width, label, site);
    }

    /// Notes that every PE is done with a block.
    fn release(&self, block: Range<usize>) {
        let _ = block;
    }

    /// Gives an event that is done once all the work now queued on this PE's device has run and landed,
    /// other libraries' too, or `None` if it has. It is asked before exported memory is reused, and must
    /// not block: a stream may be waiting for a peer. A backend on the CPU has nothing to wait for.
    ///
    /// # Errors
    /// A fatal error.
    fn begin_await_device(&self) -> Result<Option<Arc<dyn Event>>> {
        Ok(None)
    }

    /// Asks, on every PE, that the heaps stay mapped after the finish for as long as the backend lives,
    /// because of an export. Gives whether they will.
    fn outlive_finish(&self) -> bool {
        false
    }

    /// Allocates zeroed memory of this PE's device that is not symmetric.
    ///
    /// # Errors
    /// [`Error::Invalid`] or [`Error::StillBusy`] if there is no room, or a fatal error.
    fn alloc_private(&self, bytes: usize) -> Result<Arc<dyn PrivateMemory>>;

    /// Lets this PE's GPU reach host memory, and keeps `owner` until it no longer can. A backend on
    /// the CPU is never asked.
    ///
    /// # Safety
    /// The addresses, of which there are some, can be read and written while `owner` lives.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the driver refuses, [`Error::StillBusy`], or a fatal error.
    unsafe fn register_host(
        &self,
        host: Range<usize>,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Result<Arc<dyn PrivateMemory>> {
        let _ = (host, owner);
        Err(Error::invalid(Operation::Alloc, "this backend cannot register host memory"))
    }
}

/// Memory from [`SymmetricAlloc::alloc_private`]. Dropping it must not call a driver.
pub trait PrivateMemory: Any + Send + Sync {
    /// The device's address of its first byte; a multiple of 8 if the backend allocated it.
    fn address(&self) -> usize;
}
