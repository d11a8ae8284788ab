//! What calls need to know about their arguments, and the checks that they share.

use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;

use super::{SourceFor, View};
use crate::backend::Place;
use crate::typed::world::World;
use crate::typed::world::lease::Lease;
use crate::{DType, Error, Operation, Result};

/// Symmetric memory that a stream can transfer: a [`Buffer`](super::Buffer), a
/// [`Tensor`](super::Tensor) or [`Signals`](super::Signals). This trait is sealed.
pub trait Symmetric: SourceFor<Self> {
    #[doc(hidden)]
    fn operand(&self) -> Operand<'_>;
}

/// [`Symmetric`] memory that holds numbers. This trait is sealed.
pub trait Reducible: Symmetric {}

/// Memory that this PE can address: its own copy of a [`Buffer`](super::Buffer), or a
/// [`View`]. This trait is sealed.
pub trait Addressable<T: Pod> {
    #[doc(hidden)]
    fn region(&self) -> Region<'_>;

    /// A handle to this memory, which generic code can keep or pass to a kernel.
    fn to_view(&self) -> View<T> {
        View::new(self.region())
    }
}

/// No other crate can name or make this, which is what seals [`Symmetric`].
#[derive(Clone, Copy)]
#[allow(missing_debug_implementations, reason = "it cannot be named")]
pub struct Operand<'a> {
    pub(crate) lease: &'a Arc<Lease>,
    pub(crate) offset: usize,
    pub(crate) len: usize,
    pub(crate) width: usize,
    pub(crate) dtype: Option<DType>,
    /// A tensor's; it has at least one dimension.
    pub(crate) shape: Option<&'a [usize]>,
}

impl<'a> Operand<'a> {
    /// This PE's copy.
    pub(crate) fn region(&self) -> Region<'a> {
        let place = Place::Heap { pe: self.lease.world.rank, offset: self.offset };
        Region { lease: self.lease, place, len: self.len }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> Range<usize> {
        self.offset..self.offset + self.len * self.width
    }

    /// Checks that both are of this world, and hold the same type.
    #[inline]
    pub(crate) fn check_pair(world: &World, dst: &Self, src: &Self) -> Result<()> {
        world.check_owns(&dst.lease.world, "buffer")?;
        world.check_owns(&src.lease.world, "buffer")?;
        match (dst.dtype, src.dtype) {
            (Some(expected), Some(found)) if found != expected => {
                Err(Error::ElementType { found, expected })
            }
            _ => Ok(()),
        }
    }

    /// Checks that both have the same length, and the same shape if they have one.
    #[inline]
    pub(crate) fn check_alike(operation: Operation, dst: &Self, src: &Self) -> Result<()> {
        if dst.shape != src.shape {
            return Err(Self::shape_error(operation, dst, src));
        }
        check_len(operation, "source", src.len, dst.len)
    }

    #[cold]
    pub(crate) fn shape_error(operation: Operation, dst: &Self, src: &Self) -> Error {
        let shape =
            |operand: &Self| operand.shape.map_or_else(|| vec![operand.len], <[usize]>::to_vec);
        Error::Shape { operation, dst: shape(dst), src: shape(src) }
    }
}

/// No other crate can name or make this, which is what seals [`Addressable`].
#[derive(Clone, Copy)]
#[allow(missing_debug_implementations, reason = "it cannot be named")]
pub struct Region<'a> {
    pub(crate) lease: &'a Arc<Lease>,
    pub(crate) place: Place,
    pub(crate) len: usize,
}

impl<'a> Region<'a> {
    /// For the checks of a collective. Its offset is the [`position`](Self::position).
    #[inline]
    pub(crate) fn operand(&self, (width, dtype): (usize, Option<DType>)) -> Operand<'a> {
        let Self { lease, len, .. } = *self;
        Operand { lease, offset: self.position(), len, width, dtype, shape: None }
    }

    /// A number for the first byte, which serves to find overlaps: its address, where it has one.
    #[inline]
    pub(crate) fn position(&self) -> usize {
        const UNMAPPED: usize = 1 << (usize::BITS - 1);
        match self.place {
            Place::Heap { pe, offset } => {
                self.lease.world.backend.heap().base(pe).unwrap_or(UNMAPPED) + offset
            }
            Place::Private { address } => address,
        }
    }

    /// The same bytes, which hold `T`s, as `U`s.
    pub(crate) fn cast<T: Pod, U: Pod>(self) -> Result<Self> {
        let (bytes, width, align) = (self.len * size_of::<T>(), size_of::<U>(), align_of::<U>());
        let name = std::any::type_name::<U>();
        let (Place::Heap { offset: start, .. } | Place::Private { address: start }) = self.place;
        let reason = if width == 0 {
            format!("{name} has no size; use a type that has one")
        } else if bytes % width != 0 {
            format!(
                "{bytes} bytes are no whole number of {name}, which takes {width}; slice them first"
            )
        } else if !(start | self.position()).is_multiple_of(align) {
            format!(
                "the first byte is not aligned to {align}, as {name} needs; start the slice elsewhere"
            )
        } else {
            return Ok(Self { len: bytes / width, ..self });
        };
        Err(Error::invalid(Operation::Cast, reason))
    }

    /// Checks that both are of this world and equally long, and share no element of `width` bytes.
    pub(crate) fn check_copy(
        world: &World,
        operation: Operation,
        dst: &Self,
        src: &Self,
        width: usize,
    ) -> Result<()> {
        world.check_owns(&dst.lease.world, "buffer")?;
        world.check_owns(&src.lease.world, "buffer")?;
        check_len(operation, "source", src.len, dst.len)?;
        let (first, second) = match (dst.place, src.place) {
            (Place::Heap { pe, offset }, Place::Heap { pe: other, offset: second })
                if pe == other =>
            {
                (offset, second)
            }
            (Place::Private { address }, Place::Private { address: second }) => (address, second),
            _ => return Ok(()),
        };
        let bytes = dst.len * width;
        check_disjoint(operation, first..first + bytes, second..second + bytes)
    }
}

#[inline]
pub(crate) fn check_len(
    operation: Operation,
    operand: &'static str,
    found: usize,
    expected: usize,
) -> Result<()> {
    if found == expected {
        Ok(())
    } else {
        Err(Error::Length { operation, operand, found, expected })
    }
}

#[inline]
pub(crate) fn check_disjoint(
    operation: Operation,
    first: Range<usize>,
    second: Range<usize>,
) -> Result<()> {
    if first.start.max(second.start) < first.end.min(second.end) {
        return Err(Error::Overlap { operation, first, second });
    }
    Ok(())
}

/// Resolves `range` within `0..len`.
#[inline]
pub(crate) fn within(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start <= end && end <= len {
        Ok(start..end)
    } else {
        Err(Error::OutOfBounds { start, end, len })
    }
}
