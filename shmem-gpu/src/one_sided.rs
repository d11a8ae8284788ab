//! Queueing operations on a raw stream: by our kernels where the peer is mapped, else by the vendor.
//!
//! Work over mapped memory needs no quiet, only a system fence; `kernels/ordering.cuh` says when.
//!
//! # Safety
//! For every unsafe function here: the stream is live, the typed layer has checked the arguments, and
//! the memory that they name stays allocated until the stream has passed.

use bytemuck::Zeroable;
use shmem_api::backend::{Atomic, Op, Place, SignalUpdate, Transfer, Wait};
use shmem_api::{AtomicOp, Cmp, Operation, Result};

use crate::args::{
    AtomicArgs, AtomicCode, CopyArgs, FillArgs, THREADS, TransferArgs, UpdateArgs, WaitArgs,
};
use crate::gpu::Gpu;
use crate::layout::SPARE;
use crate::report::Report;
use crate::{Atomics, RawStream};

/// From here on, a copy is left to the driver, which between GPUs occupies no multiprocessor.
pub(crate) const DRIVER_COPY_FROM: usize = 4 << 20;
/// Up to here, one block copies a payload sooner than a second kernel would start.
const FUSED_SIGNAL_UP_TO: usize = 32 << 10;
/// A launch for each of many rows would fill the driver's queue, which blocks the host.
const LAUNCHED_ROWS_UP_TO: usize = 8;

/// The address to which an atomic's old value goes.
#[derive(Clone, Copy)]
pub(crate) enum Fetch {
    Nothing,
    ForStream(usize),
    ForHost(usize),
}

impl Gpu {
    pub unsafe fn submit(&self, op: &Op, on: RawStream) -> Result<()> {
        let own = |offset: Option<usize>| offset.map_or(0, |offset| self.base + offset);
        // SAFETY: each arm touches only what `op` names.
        unsafe {
            // Our own signals begin with a fence.
            if matches!(op, Op::Signal(_) | Op::Put(_, Some(_))) && !self.routes().has_atomics {
                self.system_fence(on)?;
            }
            match *op {
                Op::Put(transfer, None) => self.transfer(&transfer, false, on),
                Op::Put(transfer, Some(signal)) => self.put_signal(&transfer, &signal, on),
                Op::Get(transfer) => self.transfer(&transfer, true, on),
                Op::Signal(signal) => self.signal(&signal, on),
                Op::Atomic(atomic, result) => {
                    let fetch = result.map_or(Fetch::Nothing, |_| Fetch::ForStream(own(result)));
                    self.atomic(&atomic, fetch, on)
                }
                Op::Wait(wait, index) => {
                    self.wait(&wait, own(index), on).and_then(|()| self.acquire_from_network(on))
                }
                Op::Fence | Op::Quiet if self.routes().has_atomics => self.system_fence(on),
                Op::Fence | Op::Quiet => self.quiet(on),
                Op::Copy { dst, src, bytes, .. } => {
                    self.copy_ends(dst, src).and_then(|(dst, src)| self.copy(dst, src, bytes, on))
                }
                Op::Fill { dst, count, width, bits, .. } => {
                    let pattern = (0..8 / width)
                        .fold(0, |pattern, index| pattern | bits << (8 * width * index));
                    self.fill(self.base + dst, count * width, pattern, on)
                }
                _ => Err(self.unsupported(op.operation(), "this version does not know it")),
            }
        }
    }

    #[inline]
    pub fn copy_ends(&self, dst: Place, src: Place) -> Result<(usize, usize)> {
        (self.address(dst).zip(self.address(src)))
            .ok_or_else(|| self.unsupported(Operation::Copy, "one side is not mapped"))
    }

    pub unsafe fn fill(&self, dst: usize, bytes: usize, pattern: u64, on: RawStream) -> Result<()> {
        // SAFETY: the bytes are allocated.
        unsafe { self.launch(self.basic.fill, bytes / 16, &FillArgs { dst, bytes, pattern }, on) }
    }

    pub unsafe fn copy(&self, dst: usize, src: usize, bytes: usize, on: RawStream) -> Result<()> {
        // SAFETY: both sides are allocated.
        unsafe {
            if bytes < DRIVER_COPY_FROM {
                self.copy_by_kernel(dst, src, bytes, on)
            } else {
                self.driver.copy(dst, src, bytes, on)
            }
        }
    }

    pub unsafe fn copy_by_kernel(
        &self,
        dst: usize,
        src: usize,
        bytes: usize,
        on: RawStream,
    ) -> Result<()> {
        // SAFETY: both sides are allocated.
        unsafe {
            self.copy_rows(&CopyArgs { dst, src, bytes, rows: 1, dst_stride: 0, src_stride: 0 }, on)
        }
    }

    pub unsafe fn copy_rows(&self, args: &CopyArgs, on: RawStream) -> Result<()> {
        // SAFETY: every row is allocated on both sides.
        unsafe { self.launch(self.basic.copy_rows, args.rows * args.bytes.div_ceil(16), args, on) }
    }

    /// `bases` are those of the destination's heap and the source's.
    unsafe fn transfer_mapped(
        &self,
        transfer: &Transfer,
        bases: [usize; 2],
        on: RawStream,
    ) -> Result<()> {
        let Transfer { bytes, rows, dst_stride, src_stride, .. } = *transfer;
        let (dst, src) = (bases[0] + transfer.dst, bases[1] + transfer.src);
        // SAFETY: every row is allocated on both sides.
        unsafe {
            match rows {
                1 => self.copy(dst, src, bytes, on),
                _ => {
                    self.copy_rows(&CopyArgs { dst, src, bytes, rows, dst_stride, src_stride }, on)
                }
            }
        }
    }

    unsafe fn transfer(&self, transfer: &Transfer, is_get: bool, on: RawStream) -> Result<()> {
        let (own, Transfer { pe, bytes, rows, dst_stride, src_stride, .. }) =
            (self.base, *transfer);
        // SAFETY: every row is allocated on both sides.
        unsafe {
            if let Some(theirs) = self.bases[pe] {
                let bases = if is_get { [own, theirs] } else { [theirs, own] };
                return self.transfer_mapped(transfer, bases, on);
            }
            if let Some(linked) = self.linked_if_any().filter(|_| rows > LAUNCHED_ROWS_UP_TO) {
                let (dst, src, is_get) = (own + transfer.dst, own + transfer.src, is_get.into());
                let args =
                    TransferArgs { dst, src, bytes, rows, dst_stride, src_stride, is_get, pe };
                return self.launch(linked.transfer_rows, rows.saturating_mul(THREADS), &args, on);
            }
            let library = self.library()?;
            transfer.runs().try_for_each(|(dst, src)| match is_get {
                true => library.get(own + dst, own + src, bytes, pe, on),
                false => library.put(own + dst, own + src, bytes, pe, on),
            })
        }
    }

    unsafe fn put_signal(
        &self,
        transfer: &Transfer,
        signal: &SignalUpdate,
        on: RawStream,
    ) -> Result<()> {
        let (own, Transfer { pe, dst, src, bytes, .. }) = (self.base, *transfer);
        // SAFETY: both sides and the signal are allocated.
        unsafe {
            match self.bases[pe].filter(|_| self.routes().has_atomics) {
                _ if bytes == 0 => self.signal(signal, on),
                Some(theirs) if bytes <= FUSED_SIGNAL_UP_TO => {
                    let args = UpdateArgs {
                        dst: theirs + dst,
                        src: own + src,
                        bytes,
                        ..self.update(&signal.as_atomic())?
                    };
                    self.launch(self.basic.update, THREADS.min(bytes / 16), &args, on)
                }
                Some(_) => {
                    self.transfer(transfer, false, on).and_then(|()| self.signal(signal, on))
                }
                None => self.library()?.put_signal(
                    own + dst,
                    own + src,
                    bytes,
                    (own + signal.offset, signal.op),
                    pe,
                    on,
                ),
            }
        }
    }

    /// A GPU's atomics and a network's are not atomic with each other, so all PEs use the same kind.
    pub unsafe fn signal(&self, signal: &SignalUpdate, on: RawStream) -> Result<()> {
        // SAFETY: the signal and the spare bytes are allocated.
        unsafe {
            if self.routes().has_atomics {
                return self.atomic(&signal.as_atomic(), Fetch::Nothing, on);
            }
            self.library()?.signal(
                (self.base + signal.offset, signal.op),
                self.base + SPARE,
                signal.pe,
                on,
            )
        }
    }

    pub unsafe fn atomic(&self, atomic: &Atomic, fetch: Fetch, on: RawStream) -> Result<()> {
        let (result, is_for_host) = match fetch {
            Fetch::Nothing => (0, 0),
            Fetch::ForStream(address) => (address, 0),
            Fetch::ForHost(address) => (address, 1),
        };
        let args = UpdateArgs { result, is_for_host, ..self.update(atomic)? };
        if self.routes().has_atomics {
            // SAFETY: the word and the result are allocated.
            return unsafe { self.launch(self.basic.update, 1, &args, on) };
        }
        let is_plain_add =
            matches!(atomic.op, AtomicOp::Add(_)) && atomic.width == 8 && result == 0;
        if self.routes().atomics < if is_plain_add { Atomics::Adds } else { Atomics::All } {
            return Err(self.routes().atomics.refusal(self.name, Operation::Atomic));
        }
        let kernel = self.linked(Operation::Atomic)?.atomic;
        let UpdateArgs { control, word, width, op, operand, expected, .. } = args;
        let args = AtomicArgs {
            control,
            word,
            width,
            op,
            operand,
            expected,
            result,
            is_for_host,
            pe: atomic.pe,
        };
        // SAFETY: the word and the result are allocated.
        unsafe { self.launch(kernel, 1, &args, on) }
    }

    /// The word is the peer's where atomics are direct, and this PE's own where they are the vendor's.
    fn update(&self, atomic: &Atomic) -> Result<UpdateArgs> {
        let refuse = |reason| self.unsupported(Operation::Atomic, reason);
        let theirs =
            self.bases[atomic.pe].filter(|_| self.routes().has_atomics).unwrap_or(self.base);
        let (op, operand, expected) = match atomic.op {
            AtomicOp::Fetch => (AtomicCode::Add, 0, 0),
            AtomicOp::Set(value) => (AtomicCode::Set, value, 0),
            AtomicOp::CompareSwap { expected, new } => (AtomicCode::CompareSwap, new, expected),
            AtomicOp::Add(value) => (AtomicCode::Add, value, 0),
            AtomicOp::And(value) => (AtomicCode::And, value, 0),
            AtomicOp::Or(value) => (AtomicCode::Or, value, 0),
            AtomicOp::Xor(value) => (AtomicCode::Xor, value, 0),
            _ => return Err(refuse("this version does not know that operator")),
        };
        let (control, word, width) = (self.base, theirs + atomic.offset, atomic.width);
        Ok(UpdateArgs {
            control,
            word,
            width,
            op: op as usize,
            operand,
            expected,
            ..UpdateArgs::zeroed()
        })
    }

    /// `index` is where the index of the signal that ended the wait goes, or zero.
    unsafe fn wait(&self, wait: &Wait, index: usize, on: RawStream) -> Result<()> {
        let (low, high, inside) = match wait.cmp {
            Cmp::Eq(value) => (value, value, true),
            Cmp::Ne(value) => (value, value, false),
            Cmp::Ge(value) => (value, u64::MAX, true),
            Cmp::Lt(value) => (value, u64::MAX, false),
            Cmp::Le(value) => (0, value, true),
            Cmp::Gt(value) => (0, value, false),
            _ => {
                return Err(
                    self.unsupported(Operation::Wait, "this version does not know that comparison")
                );
            }
        };
        let args = WaitArgs {
            control: self.base,
            signals: self.base + wait.offset,
            count: wait.count,
            low,
            span: high - low,
            inside: inside.into(),
            any: wait.any.into(),
            index,
            details: Report::describe(wait),
        };
        // SAFETY: the signals and the index are allocated.
        unsafe { self.launch(self.basic.wait, wait.count.min(THREADS), &args, on) }
    }

    /// Makes the whole system see what earlier kernels stored, unless it does anyway.
    pub unsafe fn system_fence(&self, on: RawStream) -> Result<()> {
        // SAFETY: the stream is live, and the kernel touches no memory.
        unsafe {
            let is_needed = self.routes().maps_other_gpus
                && (!self.driver.fences_between_launches() || self.driver.is_capturing(on)?);
            if is_needed { self.launch(self.basic.fence, 1, &0_u64, on) } else { Ok(()) }
        }
    }

    /// Completes the vendor's work, which includes a system fence where one is needed.
    pub unsafe fn quiet(&self, on: RawStream) -> Result<()> {
        // SAFETY: the stream is live.
        if self.routes().has_atomics { Ok(()) } else { unsafe { self.library()?.quiet(on) } }
    }
}
