//! Queueing operations on a raw stream: by our kernels where the peer is mapped, else by the vendor.
//!
//! Work over mapped memory needs no quiet, only a system fence; `kernels/ordering.cuh` says when.
//!
//! # Safety
//! For every unsafe function here: the stream is live, the typed layer has checked the arguments, and
//! the memory that they name stays allocated until the stream has passed.

use std::sync::Arc;

use bytemuck::Zeroable;
use shmem_api::backend::{Atomic, Op, SignalUpdate, Transfer, Wait};
use shmem_api::{AtomicOp, Cmp, Operation, Result};

use crate::device::{Context, CopyArgs};
use crate::kernels::{AtomicCode, Details, KernelTable, THREADS, kernel_set, shared_structs};
use crate::vendor::{Atomics, RawStream};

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

shared_structs! {
    UpdateArgs {
        control as "Control*", dst, src, bytes, word, width, op, operand: u64, expected: u64, result,
        is_for_host, pe,
    }
    WaitArgs {
        control as "Control*", signals as "const u64*", count, low: u64, span: u64, inside, any,
        index as "u64*", details: Details as "Details",
    }
    TransferArgs { dst, src, bytes, rows, dst_stride, src_stride, is_get, pe }
}

kernel_set!(Kernels { fence, update, wait });
kernel_set!(LinkedKernels { atomic, acquire, transfer_rows });

pub(crate) fn source() -> String {
    UpdateArgs::cpp() + &WaitArgs::cpp() + include_str!("signals.cu")
}

pub(crate) fn linked_source() -> String {
    UpdateArgs::cpp() + &TransferArgs::cpp() + include_str!("linked.cu")
}

pub(crate) struct OneSided {
    pub context: Arc<Context>,
    kernels: Kernels,
    /// For what the vendor's host calls cannot do with a peer that is not mapped; or why there are none.
    linked: Result<LinkedKernels, String>,
}

impl OneSided {
    pub fn new(
        context: Arc<Context>,
        basic: &KernelTable,
        linked: &Result<KernelTable, String>,
    ) -> Self {
        let linked = linked.as_ref().map(LinkedKernels::find).map_err(Clone::clone);
        Self { context, kernels: Kernels::find(basic), linked }
    }

    pub unsafe fn submit(&self, op: &Op, on: RawStream) -> Result<()> {
        let own = |offset: Option<usize>| offset.map_or(0, |offset| self.context.base + offset);
        // SAFETY: each arm touches only what `op` names.
        unsafe {
            // Our own signals begin with a fence.
            if matches!(op, Op::Signal(_) | Op::Put(_, Some(_)))
                && !self.context.topology().has_atomics
            {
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
                Op::Fence | Op::Quiet if self.context.topology().has_atomics => {
                    self.system_fence(on)
                }
                Op::Fence | Op::Quiet => self.quiet(on),
                Op::Copy { dst, src, bytes, .. } => self
                    .context
                    .copy_ends(dst, src)
                    .and_then(|(dst, src)| self.context.copy(dst, src, bytes, on)),
                Op::Fill { dst, count, width, bits, .. } => {
                    let pattern = (0..8 / width)
                        .fold(0, |pattern, index| pattern | bits << (8 * width * index));
                    self.context.fill(self.context.base + dst, count * width, pattern, on)
                }
                _ => Err(self.context.unsupported(op.operation(), "this version does not know it")),
            }
        }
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
                1 => self.context.copy(dst, src, bytes, on),
                _ => self
                    .context
                    .copy_rows(&CopyArgs { dst, src, bytes, rows, dst_stride, src_stride }, on),
            }
        }
    }

    unsafe fn transfer(&self, transfer: &Transfer, is_get: bool, on: RawStream) -> Result<()> {
        let (own, Transfer { pe, bytes, rows, dst_stride, src_stride, .. }) =
            (self.context.base, *transfer);
        // SAFETY: every row is allocated on both sides.
        unsafe {
            if let Some(theirs) = self.context.bases[pe] {
                let bases = if is_get { [own, theirs] } else { [theirs, own] };
                return self.transfer_mapped(transfer, bases, on);
            }
            if let Some(linked) = self.linked.as_ref().ok().filter(|_| rows > LAUNCHED_ROWS_UP_TO) {
                let (dst, src, is_get) = (own + transfer.dst, own + transfer.src, is_get.into());
                let args =
                    TransferArgs { dst, src, bytes, rows, dst_stride, src_stride, is_get, pe };
                return self.context.launch(
                    linked.transfer_rows,
                    rows.saturating_mul(THREADS),
                    &args,
                    on,
                );
            }
            let library = self.context.library()?;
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
        let (own, Transfer { pe, dst, src, bytes, .. }) = (self.context.base, *transfer);
        // SAFETY: both sides and the signal are allocated.
        unsafe {
            match self.context.bases[pe].filter(|_| self.context.topology().has_atomics) {
                _ if bytes == 0 => self.signal(signal, on),
                Some(theirs) if bytes <= FUSED_SIGNAL_UP_TO => {
                    let args = UpdateArgs {
                        dst: theirs + dst,
                        src: own + src,
                        bytes,
                        ..self.update(&signal.as_atomic())?
                    };
                    self.context.launch(self.kernels.update, THREADS.min(bytes / 16), &args, on)
                }
                Some(_) => {
                    self.transfer(transfer, false, on).and_then(|()| self.signal(signal, on))
                }
                None => self.context.library()?.put_signal(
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
        // SAFETY: the signal is allocated.
        unsafe {
            if self.context.topology().has_atomics {
                return self.atomic(&signal.as_atomic(), Fetch::Nothing, on);
            }
            self.context.library()?.signal(
                (self.context.base + signal.offset, signal.op),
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
        if self.context.topology().has_atomics {
            // SAFETY: the word and the result are allocated.
            return unsafe { self.context.launch(self.kernels.update, 1, &args, on) };
        }
        let is_plain_add =
            matches!(atomic.op, AtomicOp::Add(_)) && atomic.width == 8 && result == 0;
        if self.context.topology().atomics < if is_plain_add { Atomics::Adds } else { Atomics::All }
        {
            return Err(self
                .context
                .topology()
                .atomics
                .refusal(self.context.name, Operation::Atomic));
        }
        let kernel = self.linked(Operation::Atomic)?.atomic;
        // SAFETY: the word and the result are allocated.
        unsafe { self.context.launch(kernel, 1, &args, on) }
    }

    /// The word is the peer's where atomics are direct, and this PE's own where they are the vendor's.
    fn update(&self, atomic: &Atomic) -> Result<UpdateArgs> {
        let refuse = |reason| self.context.unsupported(Operation::Atomic, reason);
        let theirs = self.context.bases[atomic.pe]
            .filter(|_| self.context.topology().has_atomics)
            .unwrap_or(self.context.base);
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
        let (control, word, width) = (self.context.base, theirs + atomic.offset, atomic.width);
        Ok(UpdateArgs {
            control,
            pe: atomic.pe,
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
                return Err(self
                    .context
                    .unsupported(Operation::Wait, "this version does not know that comparison"));
            }
        };
        let args = WaitArgs {
            control: self.context.base,
            signals: self.context.base + wait.offset,
            count: wait.count,
            low,
            span: high - low,
            inside: inside.into(),
            any: wait.any.into(),
            index,
            details: Details { words: shmem_api::internal::pack_wait(wait) },
        };
        // SAFETY: the signals and the index are allocated.
        unsafe { self.context.launch(self.kernels.wait, wait.count.min(THREADS), &args, on) }
    }

    /// Makes the whole system see what earlier kernels stored, unless it does anyway.
    pub unsafe fn system_fence(&self, on: RawStream) -> Result<()> {
        // SAFETY: the stream is live, and the kernel touches no memory.
        unsafe {
            let is_needed = self.context.topology().maps_other_gpus
                && (!self.context.driver.fences_between_launches()
                    || self.context.driver.is_capturing(on)?);
            if is_needed { self.context.launch(self.kernels.fence, 1, &0_u64, on) } else { Ok(()) }
        }
    }

    /// Completes the vendor's work, which includes a system fence where one is needed.
    pub unsafe fn quiet(&self, on: RawStream) -> Result<()> {
        if self.context.topology().has_atomics {
            return Ok(());
        }
        // SAFETY: the stream is live.
        unsafe { self.context.library()?.quiet(on) }
    }

    /// After a wait: makes later work see what the network wrote before the awaited word.
    ///
    /// # Safety
    /// The stream is live.
    pub unsafe fn acquire_from_network(&self, on: RawStream) -> Result<()> {
        match self.linked.as_ref().ok().filter(|_| self.context.topology().has_remote_gpus) {
            // SAFETY: the kernel reads only the control block.
            Some(linked) => unsafe {
                self.context.launch(linked.acquire, 1, &self.context.base, on)
            },
            None => Ok(()),
        }
    }

    /// The kernels, or the error for an `operation` that needs them.
    pub fn linked(&self, operation: Operation) -> Result<&LinkedKernels> {
        self.linked.as_ref().map_err(|why| {
            let name = self.context.name;
            self.context.unsupported(
                operation,
                format!("in this job it needs {name}'s device calls, but {why}"),
            )
        })
    }
}
