//! One-sided operations on a stream.

use std::panic::Location;

use bytemuck::Pod;

use super::PeStream;
use crate::backend::{Atomic, Op, Transfer};
use crate::element::to_bits;
use crate::typed::memory::operand::{Operand, Region, check_disjoint, check_len, within};
use crate::typed::memory::{Addressable, Buffer, Signal, Signals, Symmetric};
use crate::typed::world::World;
use crate::{AtomicElement, AtomicOp, Cmp, Element, Error, Operation, Result, SignalOp};

/// Which elements a strided transfer moves: `count` runs of `len` elements, the first at the start of
/// each buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strides {
    count: usize,
    len: usize,
    dst: usize,
    src: usize,
}

impl Strides {
    /// `count` runs of `len` elements, packed on both sides until a stride is set.
    pub const fn new(count: usize, len: usize) -> Self {
        Self { count, len, dst: len, src: len }
    }

    /// Starts the destination's runs `stride` elements apart, which must be at least their length.
    #[must_use]
    pub const fn dst(self, stride: usize) -> Self {
        Self { dst: stride, ..self }
    }

    /// Starts the source's runs `stride` elements apart.
    #[must_use]
    pub const fn src(self, stride: usize) -> Self {
        Self { src: stride, ..self }
    }
}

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
    Ok(Atomic { pe, offset: target.offset_of(index)?, width: size_of::<T>(), op: op.map(to_bits) })
}

/// Transfers. `pe` is a world rank, which may be this PE's.
impl PeStream {
    /// Copies this PE's `src` into `pe`'s `dst` (`shmem_put`).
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
    /// PE. For tensors, also [`Error::Shape`] and [`Error::ElementType`].
    #[doc(alias = "shmem_put")]
    #[inline]
    #[track_caller]
    pub fn put<S: Symmetric>(&self, dst: &S, src: &S, pe: usize) -> Result<()> {
        let (dst, src) = (dst.operand(), src.operand());
        let transfer = self.contiguous(Operation::Put, &dst, &src, pe)?;
        self.transfer(transfer, |transfer| Op::Put(transfer, None), &dst, &src)
    }

    /// Copies `pe`'s `src` into this PE's `dst` (`shmem_get`). Locally complete, `dst` is filled.
    ///
    /// Not collective. On return it is only queued.
    ///
    /// ```
    /// anyshmem::mock::run(2, |pe| {
    ///     let (copy, mine) = (pe.alloc::<usize>(2)?, pe.alloc_from(&[pe.rank(); 2])?);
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
    pub fn get<S: Symmetric>(&self, dst: &S, src: &S, pe: usize) -> Result<()> {
        let (dst, src) = (dst.operand(), src.operand());
        self.transfer(self.contiguous(Operation::Get, &dst, &src, pe)?, Op::Get, &dst, &src)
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
    #[doc(alias = "shmem_put_signal")]
    #[inline]
    #[track_caller]
    pub fn put_signal<S: Symmetric>(
        &self,
        dst: &S,
        src: &S,
        signal: &Signal,
        op: SignalOp,
        pe: usize,
    ) -> Result<()> {
        let (dst, src, word) = (dst.operand(), src.operand(), signal.0.operand());
        let transfer = self.contiguous(Operation::PutSignal, &dst, &src, pe)?;
        let update = signal.update(&self.world, op, pe)?;
        check_disjoint(Operation::PutSignal, dst.bytes(), word.bytes())?;
        let leases = [dst.lease, src.lease, word.lease];
        // SAFETY: all three are this world's, and the transfer is exactly their length.
        unsafe { self.submit(&Op::Put(transfer, Some(update)), &leases, Location::caller()) }
    }

    /// A [`put`](Self::put) of the elements that `strides` picks (`shmem_iput`, `shmem_ibput`).
    ///
    /// Not collective. On return it is only queued.
    ///
    /// ```
    /// # use anyshmem::Strides;
    /// anyshmem::mock::run(2, |pe| {
    ///     // Sends a vector into the middle column of the peer's 2 x 3 matrix.
    ///     let (matrix, vector) = (pe.alloc::<u8>(6)?, pe.alloc_from(&[7_u8, 8])?);
    ///     let (stream, column) = (pe.stream()?, Strides::new(2, 1).dst(3));
    ///     stream.put_strided(&matrix.slice(1..)?, &vector, column, 1 - pe.rank())?;
    ///     stream.barrier(pe.world())?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&matrix)?, [0, 7, 0, 0, 8, 0]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::OutOfBounds`] if a run reaches past its buffer, [`Error::Invalid`] if the destination's
    /// runs overlap each other, and otherwise as for `put`.
    #[doc(alias("shmem_iput", "shmem_ibput"))]
    #[track_caller]
    pub fn put_strided<T: Pod>(
        &self,
        dst: &Buffer<T>,
        src: &Buffer<T>,
        strides: Strides,
        pe: usize,
    ) -> Result<()> {
        let (dst, src) = (dst.operand(), src.operand());
        let transfer = self.strided(Operation::PutStrided, &dst, &src, strides, pe)?;
        self.transfer(transfer, |transfer| Op::Put(transfer, None), &dst, &src)
    }

    /// A [`get`](Self::get) of the elements that `strides` picks (`shmem_iget`, `shmem_ibget`).
    ///
    /// Not collective. On return it is only queued.
    ///
    /// ```
    /// # use anyshmem::Strides;
    /// anyshmem::mock::run(2, |pe| {
    ///     // Fetches the first two columns of PE 0's 2 x 3 matrix.
    ///     let (tile, matrix) = (pe.alloc::<u8>(4)?, pe.alloc_from(&[1_u8, 2, 3, 4, 5, 6])?);
    ///     let stream = pe.stream()?;
    ///     stream.get_strided(&tile, &matrix, Strides::new(2, 2).src(3), 0)?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&tile)?, [1, 2, 4, 5]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// As for [`put_strided`](Self::put_strided).
    #[doc(alias("shmem_iget", "shmem_ibget"))]
    #[track_caller]
    pub fn get_strided<T: Pod>(
        &self,
        dst: &Buffer<T>,
        src: &Buffer<T>,
        strides: Strides,
        pe: usize,
    ) -> Result<()> {
        let (dst, src) = (dst.operand(), src.operand());
        self.transfer(
            self.strided(Operation::GetStrided, &dst, &src, strides, pe)?,
            Op::Get,
            &dst,
            &src,
        )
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

    fn strided(
        &self,
        operation: Operation,
        dst: &Operand,
        src: &Operand,
        strides: Strides,
        pe: usize,
    ) -> Result<Transfer> {
        Operand::check_pair(&self.world, dst, src)?;
        self.world.check_pe(pe)?;
        let (Strides { count, len, .. }, width) = (strides, dst.width);
        if count == 0 || len == 0 {
            return Ok(Transfer::contiguous(pe, dst.offset, src.offset, 0));
        }
        // One run has no stride, so whatever was given must not matter.
        let strides = if count == 1 { Strides::new(1, len) } else { strides };
        if strides.dst < len {
            let reason = format!(
                "runs of {len} would overlap at a destination stride of {}; use at least {len}",
                strides.dst
            );
            return Err(Error::invalid(operation, reason));
        }
        within(..(count - 1).saturating_mul(strides.dst).saturating_add(len), dst.len)?;
        within(..(count - 1).saturating_mul(strides.src).saturating_add(len), src.len)?;
        let transfer = Transfer {
            rows: count,
            dst_stride: strides.dst * width,
            src_stride: strides.src * width,
            ..Transfer::contiguous(pe, dst.offset, src.offset, len * width)
        };
        if pe == self.world.rank {
            check_runs_disjoint(operation, &transfer)?;
        }
        if strides.dst == len && strides.src == len {
            return Ok(Transfer::contiguous(pe, dst.offset, src.offset, count * len * width));
        }
        Ok(transfer)
    }

    /// `transfer` came from `contiguous` or `strided`, for these operands.
    #[inline]
    #[track_caller]
    fn transfer(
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

/// Runs may interleave, as when one column of a matrix is copied to another, but not overlap.
fn check_runs_disjoint(operation: Operation, transfer: &Transfer) -> Result<()> {
    let Transfer { dst, src, bytes, rows, dst_stride, src_stride, .. } = *transfer;
    let extent = |start, stride| start..start + (rows - 1) * stride + bytes;
    if check_disjoint(operation, extent(dst, dst_stride), extent(src, src_stride)).is_ok() {
        return Ok(());
    }
    transfer.runs().try_for_each(|(_, read)| {
        // Only the last written run that starts before this one's end can reach into it.
        let row = ((read + bytes - 1).saturating_sub(dst) / dst_stride).min(rows - 1);
        let written = dst + row * dst_stride;
        check_disjoint(operation, written..written + bytes, read..read + bytes)
    })
}

/// Signals and atomics.
impl PeStream {
    /// Updates `pe`'s copy of `signal` (`shmem_signal_set`, `shmem_signal_add`). It vouches for earlier
    /// puts only after a [`fence`](Self::fence).
    ///
    /// Not collective. On return it is only queued, and it is sure to have landed only after a quiet.
    ///
    /// # Errors
    /// [`Error::NoSuchPe`] or [`Error::OtherWorld`].
    #[doc(alias("shmem_signal_set", "shmem_signal_add"))]
    #[inline]
    #[track_caller]
    pub fn send_signal(&self, signal: &Signal, op: SignalOp, pe: usize) -> Result<()> {
        let update = signal.update(&self.world, op, pe)?;
        // SAFETY: the signal is this world's, and the PE exists.
        unsafe {
            self.submit(&Op::Signal(update), &[&signal.as_buffer().lease], Location::caller())
        }
    }

    /// Holds later work until this PE's copy of `signal` meets `cmp` (`shmem_signal_wait_until`).
    ///
    /// Not collective. On return it is only queued.
    ///
    /// # Errors
    /// [`Error::OtherWorld`]. A wait longer than `SHMEM_TIMEOUT` fails the stream.
    #[doc(alias = "shmem_signal_wait_until")]
    #[track_caller]
    pub fn wait_until(&self, signal: &Signal, cmp: Cmp) -> Result<()> {
        self.wait_all(&signal.0, cmp)
    }

    /// Holds later work until each of `signals` has met `cmp` (`shmem_wait_until_all`).
    ///
    /// Not collective. On return it is only queued.
    ///
    /// ```
    /// # use anyshmem::{Cmp, SignalOp};
    /// anyshmem::mock::run(3, |pe| {
    ///     // Each PE sends to all, with a signal for each sender.
    ///     let (me, stream) = (pe.rank(), pe.stream()?);
    ///     let (inbox, from) = (pe.alloc::<usize>(3)?, pe.signals(3)?);
    ///     let (mine, my_place) = (pe.alloc_from(&[10 + me])?, inbox.slice(me..=me)?);
    ///     for peer in 0..3 {
    ///         stream.put_signal(&my_place, &mine, &from.get(me)?, SignalOp::Set(1), peer)?;
    ///     }
    ///     stream.wait_all(&from, Cmp::Ge(1))?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&inbox)?, [10, 11, 12]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// As for [`wait_until`](Self::wait_until).
    #[doc(alias = "shmem_wait_until_all")]
    #[track_caller]
    pub fn wait_all(&self, signals: &Signals, cmp: Cmp) -> Result<()> {
        let Some(wait) = signals.wait(&self.world, cmp, false)? else { return self.world.check() };
        // SAFETY: the signals are this world's, and there is at least one.
        unsafe {
            self.submit(&Op::Wait(wait, None), &[&signals.as_buffer().lease], Location::caller())
        }
    }

    /// Holds later work until one of `signals` meets `cmp`, and stores its index in the one element of
    /// this PE's `index` (`shmem_wait_until_any`).
    ///
    /// Not collective. On return it is only queued.
    ///
    /// # Errors
    /// As for [`wait_until`](Self::wait_until), [`Error::Length`], [`Error::Overlap`], and
    /// [`Error::Invalid`] if there are no signals.
    #[doc(alias = "shmem_wait_until_any")]
    #[track_caller]
    pub fn wait_any(&self, index: &Buffer<u64>, signals: &Signals, cmp: Cmp) -> Result<()> {
        self.world.check_owns(&index.lease.world, "buffer")?;
        check_len(Operation::Wait, "index buffer", index.len, 1)?;
        let Some(wait) = signals.wait(&self.world, cmp, true)? else { return self.world.check() };
        check_disjoint(Operation::Wait, index.operand().bytes(), signals.operand().bytes())?;
        let leases = [&index.lease, &signals.as_buffer().lease];
        // SAFETY: both are this world's; `index` is one word, and there is at least one signal.
        unsafe { self.submit(&Op::Wait(wait, Some(index.offset)), &leases, Location::caller()) }
    }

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
    /// [`Error::OutOfBounds`], [`Error::NoSuchPe`], [`Error::OtherWorld`] or [`Error::Unsupported`].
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
