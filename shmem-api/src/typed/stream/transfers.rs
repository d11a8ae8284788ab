//! Contiguous transfers on a stream, and the calls that order them.

use std::panic::Location;
use std::sync::Arc;

use bytemuck::Pod;

use super::PeStream;
use crate::backend::{Op, Place, SignalUpdate, Transfer};
use crate::element::to_bits;
use crate::typed::memory::operand::{Operand, Region, check_disjoint, check_len};
use crate::typed::memory::sides::Sides;
use crate::typed::memory::{Addressable, Buffer, GetTarget, Signal, SourceFor, Symmetric};
use crate::typed::world::lease::Lease;
use crate::{Element, Operation, Result, SignalOp};

/// What a put does to a signal afterwards.
type Signalled<'a> = Option<(&'a Signal, SignalOp)>;

#[inline]
fn put_with(signal: Signalled) -> Operation {
    if signal.is_some() { Operation::PutSignal } else { Operation::Put }
}

/// Transfers. `pe` is a world rank, which may be this PE's.
impl PeStream {
    /// Copies this PE's `src` into `pe`'s `dst` (`shmem_put`). `src` may be a [`View`](crate::View).
    ///
    /// Locally complete, `src` can be reused. The target is sure to have the data only after this
    /// stream's [`quiet`](Self::quiet), barrier or `synchronize`.
    ///
    /// Not collective. On return it is only queued.
    ///
    /// ```
    /// anyshmem::mock::run(2, |pe| {
    ///     let (inbox, outbox) = (pe.alloc::<usize>(2)?, pe.alloc_from(&[pe.rank(); 2])?);
    ///     let (stream, peer) = (pe.stream()?, 1 - pe.rank());
    ///     stream.put(&inbox, &outbox, peer)?;
    ///     stream.barrier(pe.world())?; // after it, every PE's put has landed
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&inbox)?, [peer; 2]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::Length`], [`Error::NoSuchPe`], [`Error::OtherWorld`], or [`Error::Overlap`] within one
    /// PE. For tensors, also [`Error::Shape`] and [`Error::ElementType`]. For a view, also
    /// [`Unsupported`](crate::Error::Unsupported).
    ///
    /// [`Error::Length`]: crate::Error::Length
    /// [`Error::NoSuchPe`]: crate::Error::NoSuchPe
    /// [`Error::OtherWorld`]: crate::Error::OtherWorld
    /// [`Error::Overlap`]: crate::Error::Overlap
    /// [`Error::Shape`]: crate::Error::Shape
    /// [`Error::ElementType`]: crate::Error::ElementType
    #[doc(alias = "shmem_put")]
    #[inline]
    #[track_caller]
    pub fn put<S: Symmetric>(&self, dst: &S, src: &impl SourceFor<S>, pe: usize) -> Result<()> {
        match src.sides(dst) {
            Sides::Symmetric(dst, src) => self.put_symmetric(&dst, &src, None, pe),
            Sides::Any(.., src) => self.put_from(&dst.operand(), src, None, pe),
        }
    }

    /// Copies `pe`'s `src` into this PE's `dst` (`shmem_get`). Locally complete, `dst` is filled.
    /// It may be a [`View`](crate::View).
    ///
    /// Not collective. On return it is only queued.
    ///
    /// ```
    /// anyshmem::mock::run(2, |pe| {
    ///     let (copy, mine) = (pe.alloc_local::<usize>(2)?, pe.alloc_from(&[pe.rank(); 2])?);
    ///     let (stream, peer) = (pe.stream()?, 1 - pe.rank());
    ///     stream.get(&copy, &mine, peer)?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&copy)?, [peer; 2]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// As for [`put`](Self::put).
    #[doc(alias = "shmem_get")]
    #[inline]
    #[track_caller]
    pub fn get<D: GetTarget>(&self, dst: &D, src: &D::Source, pe: usize) -> Result<()> {
        match src.sides(dst) {
            Sides::Symmetric(dst, src) => self.get_symmetric(&dst, &src, pe),
            Sides::Any(_, dst, _) => self.get_into(dst, &src.operand(), pe),
        }
    }

    /// A [`put`](Self::put) that then updates `pe`'s `signal` (`shmem_put_signal`).
    ///
    /// Whoever sees that update has this payload. Nothing follows for other puts without a
    /// [`fence`](Self::fence), and two of these may land in either order.
    ///
    /// Not collective. On return it is only queued.
    ///
    /// ```
    /// # use anyshmem::{Cmp, SignalOp};
    /// anyshmem::mock::run(2, |pe| {
    ///     let (inbox, outbox) = (pe.alloc::<usize>(2)?, pe.alloc_from(&[pe.rank(); 2])?);
    ///     let (arrived, stream, peer) = (pe.signal()?, pe.stream()?, 1 - pe.rank());
    ///     stream.put_signal(&inbox, &outbox, &arrived, SignalOp::Set(1), peer)?;
    ///     stream.wait_until(&arrived, Cmp::Ge(1))?; // for the peer's put; no barrier is needed
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&inbox)?, [peer; 2]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// As for `put`, and [`Error::Overlap`] if the signal lies in `dst`.
    ///
    /// [`Error::Overlap`]: crate::Error::Overlap
    #[doc(alias = "shmem_put_signal")]
    #[inline]
    #[track_caller]
    pub fn put_signal<S: Symmetric>(
        &self,
        dst: &S,
        src: &impl SourceFor<S>,
        signal: &Signal,
        op: SignalOp,
        pe: usize,
    ) -> Result<()> {
        let signal = Some((signal, op));
        match src.sides(dst) {
            Sides::Symmetric(dst, src) => self.put_symmetric(&dst, &src, signal, pe),
            Sides::Any(.., src) => self.put_from(&dst.operand(), src, signal, pe),
        }
    }

    #[inline(always)]
    #[track_caller]
    fn put_symmetric(
        &self,
        dst: &Operand,
        src: &Operand,
        signal: Signalled,
        pe: usize,
    ) -> Result<()> {
        let transfer = self.contiguous(put_with(signal), dst, src, pe)?;
        self.queue_put(|update| Op::Put(transfer, update), dst, src.lease, signal, pe)
    }

    #[inline(always)]
    #[track_caller]
    fn get_symmetric(&self, dst: &Operand, src: &Operand, pe: usize) -> Result<()> {
        self.transfer(self.contiguous(Operation::Get, dst, src, pe)?, Op::Get, dst, src)
    }

    /// `src` holds elements like those of `dst`.
    #[inline]
    #[track_caller]
    pub(crate) fn put_from(
        &self,
        dst: &Operand,
        src: Region,
        signal: Signalled,
        pe: usize,
    ) -> Result<()> {
        if let Some(src) = self.in_own_heap(src, dst) {
            return self.put_symmetric(dst, &src, signal, pe);
        }
        check_len(put_with(signal), "source", src.len, dst.len)?;
        let transfer =
            Transfer::contiguous(pe, dst.offset, 0, self.apart(put_with(signal), src, dst, pe)?);
        let op = |update| match transfer.bytes {
            0 => Op::Put(transfer, update),
            _ => Op::PutFrom(src.place, transfer, update),
        };
        self.queue_put(op, dst, src.lease, signal, pe)
    }

    /// `dst` holds elements like those of `src`.
    #[inline]
    #[track_caller]
    pub(crate) fn get_into(&self, dst: Region, src: &Operand, pe: usize) -> Result<()> {
        if let Some(dst) = self.in_own_heap(dst, src) {
            return self.get_symmetric(&dst, src, pe);
        }
        check_len(Operation::Get, "source", src.len, dst.len)?;
        let transfer =
            Transfer::contiguous(pe, 0, src.offset, self.apart(Operation::Get, dst, src, pe)?);
        self.transfer(
            transfer,
            |get| Op::GetInto(dst.place, get),
            &dst.operand((src.width, src.dtype)),
            src,
        )
    }

    #[inline]
    fn in_own_heap<'a>(&self, local: Region<'a>, like: &Operand<'a>) -> Option<Operand<'a>> {
        let Place::Heap { pe, offset } = local.place else { return None };
        (pe == self.world.rank).then_some(Operand {
            lease: local.lease,
            offset,
            len: local.len,
            ..*like
        })
    }

    /// Checks `local` against `pe`'s copy of `remote`, which is as long, and gives their size.
    fn apart(
        &self,
        operation: Operation,
        local: Region,
        remote: &Operand,
        pe: usize,
    ) -> Result<usize> {
        self.world.check_pe(pe)?;
        let theirs = Region { place: Place::Heap { pe, offset: remote.offset }, ..remote.region() };
        let [local, theirs] = [local, theirs].map(|it| it.operand((remote.width, remote.dtype)));
        Operand::check_pair(&self.world, &local, &theirs)?;
        check_disjoint(operation, local.bytes(), theirs.bytes()).map(|()| local.bytes().len())
    }

    /// `op` gives a put that was checked to be from within `src` into `pe`'s `dst`.
    #[inline(always)]
    #[track_caller]
    fn queue_put(
        &self,
        op: impl Fn(Option<SignalUpdate>) -> Op,
        dst: &Operand,
        src: &Arc<Lease>,
        signal: Signalled,
        pe: usize,
    ) -> Result<()> {
        let Some((signal, change)) = signal else {
            if dst.bytes().is_empty() {
                return self.world.check();
            }
            // SAFETY: both are this world's.
            return unsafe { self.submit(&op(None), &[dst.lease, src], Location::caller()) };
        };
        let (word, update) = (signal.0.operand(), signal.update(&self.world, change, pe)?);
        check_disjoint(Operation::PutSignal, dst.bytes(), word.bytes())?;
        // SAFETY: all three are this world's.
        unsafe { self.submit(&op(Some(update)), &[dst.lease, src, word.lease], Location::caller()) }
    }

    #[inline(always)]
    fn contiguous(
        &self,
        operation: Operation,
        dst: &Operand,
        src: &Operand,
        pe: usize,
    ) -> Result<Transfer> {
        Operand::check_pair(&self.world, dst, src)?;
        Operand::check_alike(operation, dst, src)?;
        self.world.check_pe(pe)?;
        if pe == self.world.rank {
            check_disjoint(operation, dst.bytes(), src.bytes())?;
        }
        Ok(Transfer::contiguous(pe, dst.offset, src.offset, dst.len * dst.width))
    }

    /// `transfer` came from `contiguous` or `strided`, for these operands.
    #[inline]
    #[track_caller]
    pub(super) fn transfer(
        &self,
        transfer: Transfer,
        op: impl Fn(Transfer) -> Op,
        dst: &Operand,
        src: &Operand,
    ) -> Result<()> {
        if transfer.bytes == 0 {
            return self.world.check();
        }
        // SAFETY: the transfer was checked to lie within these operands, which are this world's.
        unsafe { self.submit(&op(transfer), &[dst.lease, src.lease], Location::caller()) }
    }

    /// Copies between this PE's copies of buffers, views of peers' copies, and ordinary device memory.
    /// Locally complete, `dst` is filled, even if it is a peer's.
    ///
    /// Not collective. On return it is only queued.
    ///
    /// # Errors
    /// [`Error::Length`], [`Error::Overlap`] or [`Error::OtherWorld`].
    ///
    /// [`Error::Length`]: crate::Error::Length
    /// [`Error::Overlap`]: crate::Error::Overlap
    /// [`Error::OtherWorld`]: crate::Error::OtherWorld
    #[track_caller]
    pub fn copy<T: Pod>(&self, dst: &impl Addressable<T>, src: &impl Addressable<T>) -> Result<()> {
        let (dst, src) = (dst.region(), src.region());
        Region::check_copy(&self.world, Operation::Copy, &dst, &src, size_of::<T>())?;
        let bytes = dst.len * size_of::<T>();
        if bytes == 0 {
            return self.world.check();
        }
        let op = Op::Copy { dst: dst.place, src: src.place, bytes };
        // SAFETY: both regions are this world's, that long, and disjoint.
        unsafe { self.submit(&op, &[dst.lease, src.lease], Location::caller()) }
    }

    /// Sets every element of this PE's copy of `dst` to `value`.
    ///
    /// Not collective. On return it is only queued; locally complete, `dst` is filled.
    ///
    /// # Errors
    /// [`Error::OtherWorld`].
    ///
    /// [`Error::OtherWorld`]: crate::Error::OtherWorld
    #[track_caller]
    pub fn fill<T: Element>(&self, dst: &Buffer<T>, value: T) -> Result<()> {
        self.world.check_owns(&dst.lease.world, "buffer")?;
        if dst.is_empty() {
            return self.world.check();
        }
        let op = Op::Fill {
            dst: dst.offset,
            count: dst.len,
            width: size_of::<T>(),
            bits: to_bits(value),
        };
        // SAFETY: the operation covers exactly this world's buffer.
        unsafe { self.submit(&op, &[&dst.lease], Location::caller()) }
    }

    /// This stream's earlier puts, signals and atomics to a PE land before its later ones to that PE
    /// (`shmem_fence`). It completes nothing.
    ///
    /// Not collective. On return it is only queued.
    ///
    /// ```
    /// # use anyshmem::{Cmp, SignalOp};
    /// anyshmem::mock::run(2, |pe| {
    ///     let (keys, values) = (pe.alloc::<u32>(1)?, pe.alloc::<u32>(1)?);
    ///     let (src, arrived) = (pe.alloc_from(&[7_u32])?, pe.signal()?);
    ///     let (stream, peer) = (pe.stream()?, 1 - pe.rank());
    ///     stream.put(&keys, &src, peer)?;
    ///     stream.put(&values, &src, peer)?;
    ///     stream.fence()?; // without it, the signal could overtake the puts
    ///     stream.send_signal(&arrived, SignalOp::Set(1), peer)?;
    ///
    ///     stream.wait_until(&arrived, Cmp::Ge(1))?;
    ///     stream.synchronize()?;
    ///     assert_eq!([pe.to_vec(&keys)?, pe.to_vec(&values)?], [[7], [7]]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// A fatal error.
    #[doc(alias = "shmem_fence")]
    #[track_caller]
    pub fn fence(&self) -> Result<()> {
        // SAFETY: a fence names no memory.
        unsafe { self.submit(&Op::Fence, &[], Location::caller()) }
    }

    /// Later work starts only once this stream's earlier puts, signals and atomics have landed
    /// (`shmem_quiet`).
    ///
    /// Not collective. On return it is only queued.
    ///
    /// ```
    /// anyshmem::mock::run(2, |pe| {
    ///     let (remote, back) = (pe.alloc::<u32>(1)?, pe.alloc::<u32>(1)?);
    ///     let (src, stream, peer) = (pe.alloc_from(&[7_u32])?, pe.stream()?, 1 - pe.rank());
    ///     stream.put(&remote, &src, peer)?;
    ///     stream.quiet()?; // a fence would not do: it orders no get
    ///     stream.get(&back, &remote, peer)?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&back)?, [7]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// A fatal error.
    #[doc(alias = "shmem_quiet")]
    #[track_caller]
    pub fn quiet(&self) -> Result<()> {
        // SAFETY: a quiet names no memory.
        unsafe { self.submit(&Op::Quiet, &[], Location::caller()) }
    }
}
