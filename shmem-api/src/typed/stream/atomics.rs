//! Atomics on a stream.

use std::panic::Location;

use super::PeStream;
use crate::backend::{Atomic, Op};
use crate::typed::memory::operand::{check_disjoint, check_len};
use crate::typed::memory::{Buffer, Symmetric};
use crate::typed::world::World;
use crate::{AtomicElement, AtomicOp, Operation, Result};

#[inline]
pub(crate) fn atomic_on<T: AtomicElement>(
    world: &World,
    target: &Buffer<T>,
    index: usize,
    op: AtomicOp<T>,
    pe: usize,
) -> Result<Atomic> {
    world.check_owns(&target.lease.world, "buffer")?;
    world.check_pe(pe)?;
    Ok(Atomic { pe, offset: target.offset_of(index)?, width: size_of::<T>(), op: op.on_bits()? })
}

/// Atomics.
impl PeStream {
    /// Applies `op` to element `index` of `pe`'s copy of `target` (`shmem_atomic_add` and the like).
    ///
    /// Not collective. On return it is only queued, and it is sure to have landed only after a quiet.
    ///
    /// ```
    /// # use anyshmem::AtomicOp;
    /// anyshmem::mock::run(3, |pe| {
    ///     let (bins, stream) = (pe.alloc::<u32>(2)?, pe.stream()?);
    ///     stream.atomic(&bins, pe.rank() % 2, AtomicOp::Add(1), 0)?;
    ///     stream.barrier(pe.world())?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&bins)?, if pe.rank() == 0 { [2, 1] } else { [0, 0] });
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::OutOfBounds`], [`Error::NoSuchPe`], [`Error::OtherWorld`], [`Error::Unsupported`], or
    /// [`Error::Invalid`] for an operation that a float lacks.
    ///
    /// [`Error::Invalid`]: crate::Error::Invalid
    /// [`Error::OutOfBounds`]: crate::Error::OutOfBounds
    /// [`Error::NoSuchPe`]: crate::Error::NoSuchPe
    /// [`Error::OtherWorld`]: crate::Error::OtherWorld
    /// [`Error::Unsupported`]: crate::Error::Unsupported
    #[doc(alias = "shmem_atomic_add")]
    #[inline]
    #[track_caller]
    pub fn atomic<T: AtomicElement>(
        &self,
        target: &Buffer<T>,
        index: usize,
        op: AtomicOp<T>,
        pe: usize,
    ) -> Result<()> {
        let atomic = atomic_on(&self.world, target, index, op, pe)?;
        // SAFETY: the element lies in this world's buffer, whose elements are aligned.
        unsafe { self.submit(&Op::Atomic(atomic, None), &[&target.lease], Location::caller()) }
    }

    /// An [`atomic`](Self::atomic) that stores the value that was there in the one element of this
    /// PE's `old` (`shmem_atomic_fetch_*_nbi`). Locally complete, it has landed and `old` is filled.
    ///
    /// Not collective. On return it is only queued.
    ///
    /// ```
    /// # use anyshmem::AtomicOp;
    /// anyshmem::mock::run(3, |pe| {
    ///     // An election: exactly one PE finds PE 0's word still zero.
    ///     let (winner, old, stream) = (pe.alloc::<u32>(1)?, pe.alloc::<u32>(1)?, pe.stream()?);
    ///     let claim = AtomicOp::CompareSwap { expected: 0, new: pe.rank() as u32 + 1 };
    ///     stream.fetch_atomic(&old, &winner, 0, claim, 0)?;
    ///     stream.synchronize()?;
    ///
    ///     let found = pe.all_gather(pe.world(), &pe.to_vec(&old)?)?;
    ///     assert_eq!(found.iter().filter(|&&word| word == 0).count(), 1);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// As for `atomic`, [`Error::Length`], and [`Error::Overlap`] if `old` is the target.
    ///
    /// [`Error::Length`]: crate::Error::Length
    /// [`Error::Overlap`]: crate::Error::Overlap
    #[track_caller]
    pub fn fetch_atomic<T: AtomicElement>(
        &self,
        old: &Buffer<T>,
        target: &Buffer<T>,
        index: usize,
        op: AtomicOp<T>,
        pe: usize,
    ) -> Result<()> {
        let atomic = atomic_on(&self.world, target, index, op, pe)?;
        self.world.check_owns(&old.lease.world, "buffer")?;
        check_len(Operation::Atomic, "result buffer", old.len, 1)?;
        if pe == self.world.rank {
            check_disjoint(
                Operation::Atomic,
                old.operand().bytes(),
                atomic.offset..atomic.offset + atomic.width,
            )?;
        }
        let op = Op::Atomic(atomic, Some(old.offset));
        // SAFETY: both elements lie in this world's buffers, whose elements are aligned.
        unsafe { self.submit(&op, &[&target.lease, &old.lease], Location::caller()) }
    }
}
