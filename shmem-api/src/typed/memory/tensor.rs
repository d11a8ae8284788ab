//! Symmetric memory with a shape, and an element type that is known at run time.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use super::operand::{Operand, Reducible, Region, Symmetric, check_len, within};
use super::{Buffer, View};
use crate::backend::Place;
use crate::typed::world::lease::Lease;
use crate::{DType, Element, Error, Operation, Result};

/// A symmetric, contiguous, row-major tensor, from [`Pe::tensor`](crate::Pe::tensor).
///
/// Transfers and collectives take tensors where they take buffers, and then check shapes and types
/// too. Collectives split and join tensors by rows, that is, along the first dimension.
///
/// ```
/// # use anyshmem::DType;
/// anyshmem::mock::run(2, |pe| {
///     let all = pe.tensor(&[2, 3], DType::F32)?;
///     let mine = all.rows(pe.rank()..=pe.rank())?;
///     assert_eq!(mine.shape(), [1, 3]);
///     pe.write(&mine.as_buffer::<f32>()?, &[pe.rank() as f32; 3])?;
///
///     let stream = pe.stream()?;
///     stream.all_gather(pe.world(), &all, &mine)?;
///     stream.synchronize()?;
///     assert_eq!(pe.to_vec(&all.as_buffer::<f32>()?)?, [0., 0., 0., 1., 1., 1.]);
///     Ok(())
/// });
/// ```
#[derive(Clone)]
pub struct Tensor {
    lease: Arc<Lease>,
    offset: usize,
    shape: Arc<[usize]>,
    dtype: DType,
}

/// The number of a tensor's elements.
pub(crate) fn volume(shape: &[usize], dtype: DType) -> Result<usize> {
    if shape.is_empty() {
        let reason = "a tensor needs a dimension; use shape [1] for a scalar";
        return Err(Error::invalid(Operation::Alloc, reason));
    }
    count_of(shape, dtype.size())
}

/// Empty dimensions do not excuse others that overflow, so that every partial product of a valid shape
/// can be formed unchecked.
pub(crate) fn count_of(shape: &[usize], width: usize) -> Result<usize> {
    shape.iter().try_fold(width, |size, &count| {
        size.checked_mul(count.max(1)).ok_or(Error::Overflow { count, size })
    })?;
    Ok(shape.iter().product())
}

fn check_dtype<T: Element>(found: DType) -> Result<()> {
    if found == T::DTYPE { Ok(()) } else { Err(Error::ElementType { found, expected: T::DTYPE }) }
}

impl Tensor {
    pub(crate) fn new(lease: Arc<Lease>, offset: usize, shape: &[usize], dtype: DType) -> Self {
        Self { lease, offset, shape: shape.into(), dtype }
    }

    /// A handle to the memory of `buffer`, with this shape. Not collective.
    ///
    /// # Errors
    /// [`Error::Length`] unless the shape has as many elements as the buffer.
    pub fn from_buffer<T: Element>(buffer: &Buffer<T>, shape: &[usize]) -> Result<Self> {
        check_len(Operation::Alloc, "shape", volume(shape, T::DTYPE)?, buffer.len)?;
        Ok(Self::new(buffer.lease.clone(), buffer.offset, shape, T::DTYPE))
    }

    /// The length of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// A handle to some of the rows.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`].
    pub fn rows(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let rows = within(range, self.shape[0])?;
        let row_bytes = self.shape[1..].iter().product::<usize>() * self.dtype.size();
        let shape = [&[rows.len()], &self.shape[1..]].concat();
        Ok(Self::new(self.lease.clone(), self.offset + rows.start * row_bytes, &shape, self.dtype))
    }

    /// A handle to the elements, for the host to read and write.
    ///
    /// # Errors
    /// [`Error::ElementType`] unless they are of type `T`.
    pub fn as_buffer<T: Element>(&self) -> Result<Buffer<T>> {
        check_dtype::<T>(self.dtype)?;
        Ok(Buffer::new(self.lease.clone(), self.offset, self.operand().len))
    }

    pub(crate) fn view_at(&self, place: Place) -> TensorView {
        TensorView { tensor: self.clone(), place }
    }

    pub(crate) fn region(&self) -> Region<'_> {
        let place = Place::Heap { pe: self.lease.world.rank, offset: self.offset };
        Region { lease: &self.lease, place, len: self.shape.iter().product() }
    }
}

impl Symmetric for Tensor {
    fn operand(&self) -> Operand<'_> {
        Operand {
            lease: &self.lease,
            offset: self.offset,
            len: self.shape.iter().product(),
            width: self.dtype.size(),
            dtype: Some(self.dtype),
            shape: Some(&self.shape),
        }
    }
}

impl Reducible for Tensor {}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({:?} of {} at heap offset {:#x})", self.shape, self.dtype, self.offset)
    }
}

/// A mapped peer's copy of a [`Tensor`], from [`Pe::peer_tensor`](crate::Pe::peer_tensor).
#[derive(Clone, Debug)]
pub struct TensorView {
    tensor: Tensor,
    place: Place,
}

impl TensorView {
    /// The length of each dimension.
    pub fn shape(&self) -> &[usize] {
        self.tensor.shape()
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.tensor.dtype
    }

    /// A handle to the elements.
    ///
    /// # Errors
    /// [`Error::ElementType`] unless they are of type `T`.
    pub fn as_view<T: Element>(&self) -> Result<View<T>> {
        check_dtype::<T>(self.dtype())?;
        Ok(View::new(self.region()))
    }

    pub(crate) fn region(&self) -> Region<'_> {
        Region { place: self.place, ..self.tensor.region() }
    }
}
