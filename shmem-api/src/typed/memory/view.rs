//! Typed handles to memory that one PE can address.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::Pod;

use super::operand::{Addressable, Region, within};
use crate::Result;
use crate::backend::Place;
use crate::typed::world::lease::Lease;

/// A handle to elements in one place: a mapped peer's copy of a buffer
/// ([`Pe::peer_view`](crate::Pe::peer_view)), or ordinary memory of this PE's device
/// ([`Pe::alloc_local`](crate::Pe::alloc_local), [`Pe::adopt_memory`](crate::Pe::adopt_memory)).
///
/// It keeps the memory alive. It can be read, written, copied and passed to collectives, and be a put's source or a
/// get's destination. A peer cannot reach it.
///
/// ```
/// anyshmem::mock::run(2, |pe| {
///     let (local, inbox) = (pe.alloc_local::<usize>(2)?, pe.alloc::<usize>(2)?);
///     pe.write(&local, &[5, pe.rank()])?;
///     let (stream, peer) = (pe.stream()?, 1 - pe.rank());
///     stream.put(&inbox, &local, peer)?;
///     stream.barrier(pe.world())?;
///     stream.synchronize()?;
///     assert_eq!(pe.to_vec(&inbox)?, [5, peer]);
///     Ok(())
/// });
/// ```
pub struct View<T> {
    lease: Arc<Lease>,
    place: Place,
    len: usize,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> View<T> {
    pub(crate) fn new(Region { lease, place, len }: Region) -> Self {
        Self { lease: lease.clone(), place, len, element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A handle to some of the elements.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`](crate::Error::OutOfBounds).
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within(range, self.len)?;
        let place = self.place.advanced(range.start * size_of::<T>());
        Ok(Self::new(Region { lease: &self.lease, place, len: range.len() }))
    }

    /// A handle to the same memory as elements of another type.
    ///
    /// # Errors
    /// As for [`Buffer::cast`](crate::Buffer::cast).
    pub fn cast<U: Pod>(&self) -> Result<View<U>> {
        self.region().cast::<T, U>().map(View::new)
    }

    /// The first element's address on this PE's device, valid while a handle lives, until the finish.
    /// `None` only if the backend does not even map a PE's own heap.
    pub fn as_ptr(&self) -> Option<*mut T> {
        let address = match self.place {
            Place::Heap { pe, offset } => self.lease.world.backend.heap().base(pe)? + offset,
            Place::Private { address } => address,
        };
        Some(std::ptr::with_exposed_provenance_mut(address))
    }
}

impl<T: Pod> Addressable<T> for View<T> {
    #[inline]
    fn region(&self) -> Region<'_> {
        Region { lease: &self.lease, place: self.place, len: self.len }
    }
}

impl<T> Clone for View<T> {
    fn clone(&self) -> Self {
        Self { lease: self.lease.clone(), ..*self }
    }
}

impl<T> fmt::Debug for View<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "View({} x {} at {:x?})", self.len, std::any::type_name::<T>(), self.place)
    }
}
