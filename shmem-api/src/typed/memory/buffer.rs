//! Typed handles to symmetric memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::Pod;

use super::View;
use super::operand::{Addressable, Operand, Reducible, Region, Symmetric, within};
use crate::backend::Place;
use crate::typed::world::lease::Lease;
use crate::{DType, Element, Result};

/// A handle to elements that every PE has a copy of, from [`Pe::alloc`](crate::Pe::alloc).
///
/// Peers write the memory at any time, and on a GPU the host cannot read it, so a buffer lends out
/// no reference: use [`Pe::read`](crate::Pe::read) and [`Pe::write`](crate::Pe::write).
///
/// Clones and sub-ranges share the allocation. Dropping never communicates: the memory is reused
/// once every PE has dropped its last handle and its queued uses have landed.
///
/// ```
/// # use anyshmem::Error;
/// anyshmem::mock::run(2, |pe| {
///     let buffer = pe.alloc_from(&[1_u16, 2, 3, 4])?;
///     let tail = buffer.slice(2..)?; // the same memory
///     pe.write(&tail, &[30, 40])?;
///     assert_eq!(pe.to_vec(&buffer)?, [1, 2, 30, 40]);
///     assert!(matches!(buffer.slice(..5), Err(Error::OutOfBounds { len: 4, .. })));
///     Ok(())
/// });
/// ```
pub struct Buffer<T> {
    pub(crate) lease: Arc<Lease>,
    pub(crate) offset: usize,
    pub(crate) len: usize,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> Buffer<T> {
    pub(crate) fn new(lease: Arc<Lease>, offset: usize, len: usize) -> Self {
        Self { lease, offset, len, element: PhantomData }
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
        Ok(Self::new(self.lease.clone(), self.offset + range.start * size_of::<T>(), range.len()))
    }

    /// A handle to the same memory as bytes.
    pub fn as_bytes(&self) -> Buffer<u8> {
        Buffer::new(self.lease.clone(), self.offset, self.len * size_of::<T>())
    }

    /// A handle to the same memory as elements of another type. Not collective.
    ///
    /// ```
    /// anyshmem::mock::run(1, |pe| {
    ///     let workspace = pe.alloc::<u8>(12)?;
    ///     let floats = workspace.slice(4..)?.cast::<f32>()?;
    ///     pe.write(&floats, &[1.0, -0.0])?;
    ///     assert_eq!(pe.to_vec(&workspace.cast::<u32>()?)?, [0, 0x3f80_0000, 1 << 31]);
    ///     assert!(workspace.cast::<u64>().is_err() && workspace.slice(2..6)?.cast::<f32>().is_err());
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::Invalid`](crate::Error::Invalid) unless the bytes are whole `U`s, and aligned for them.
    #[doc(alias("view", "reinterpret", "transmute"))]
    pub fn cast<U: Pod>(&self) -> Result<Buffer<U>> {
        Ok(Buffer::new(self.lease.clone(), self.offset, self.region().cast::<T, U>()?.len))
    }

    /// A handle to this PE's copy as a [`View`]. In a collective on views each member chooses its own memory.
    /// If all choose the same symmetric ranges, a team that need not stage works where they lie.
    pub fn as_view(&self) -> View<T> {
        View::new(self.region())
    }

    /// The offset of one element.
    #[inline]
    pub(crate) fn offset_of(&self, index: usize) -> Result<usize> {
        Ok(self.offset + within(index..=index, self.len)?.start * size_of::<T>())
    }
}

impl<T: Pod> Symmetric for Buffer<T> {
    #[inline]
    fn operand(&self) -> Operand<'_> {
        let Self { ref lease, offset, len, .. } = *self;
        Operand { lease, offset, len, width: size_of::<T>(), dtype: DType::of::<T>(), shape: None }
    }
}

impl<T: Element> Reducible for Buffer<T> {}

impl<T: Pod> Addressable<T> for Buffer<T> {
    #[inline]
    fn region(&self) -> Region<'_> {
        let place = Place::Heap { pe: self.lease.world.rank, offset: self.offset };
        Region { lease: &self.lease, place, len: self.len }
    }
}

impl<T> Clone for Buffer<T> {
    fn clone(&self) -> Self {
        Self { lease: self.lease.clone(), ..*self }
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let element = std::any::type_name::<T>();
        write!(f, "Buffer({} x {element} at heap offset {:#x})", self.len, self.offset)
    }
}
