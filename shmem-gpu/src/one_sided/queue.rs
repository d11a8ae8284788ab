//! Queueing operations on a raw stream: by our kernels where the peer is mapped, else by the vendor.
//!
//! Work over mapped memory needs no quiet, only a system fence; `kernels/ordering.cuh` says when.
//!
//! # Safety
//! For every unsafe function here: the stream is live, the typed layer has checked the arguments, and
//! the memory that they name stays allocated until the stream has passed.

use std::sync::Arc;

use bytemuck::Zeroable;
use parking_lot::MappedMutexGuard;
use shmem_api::backend::{Atomic, Op, Place, SignalUpdate, Transfer, Wait};
use shmem_api::{AtomicOp, Cmp, Operation, Result};

use crate::device::{Context, CopyArgs};
use crate::kernels::{
    AtomicCode, Details, KernelTable, THREADS, defines, kernel_set, shared_structs,
};
use crate::layout::{RELAY_LOCKS, RELAY_SLOT_BYTES, RELAY_SLOTS};
use crate::vendor::{Atomics, Library, RawSignal, RawStream};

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
    RelayArgs { control as "Control*", locks as "u64*", slots, local, remote, bytes, is_get, pe }
}

kernel_set!(Kernels { fence, update, wait });
kernel_set!(LinkedKernels { atomic, acquire, transfer_rows, relay });

pub(crate) fn source() -> String {
    UpdateArgs::cpp() + &WaitArgs::cpp() + include_str!("signals.cu")
}

pub(crate) fn linked_source() -> String {
    defines([("RELAY_SLOTS", RELAY_SLOTS), ("RELAY_SLOT_BYTES", RELAY_SLOT_BYTES)])
        + &UpdateArgs::cpp()
        + &TransferArgs::cpp()
        + &RelayArgs::cpp()
        + include_str!("linked.cu")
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
        let (context, has_atomics) = (&*self.context, self.context.topology().has_atomics);
        let own = |offset: usize| context.base + offset;
        // SAFETY: each arm touches only what `op` names.
        unsafe {
            // Our own signals begin with a fence.
            if matches!(op, Op::Signal(_) | Op::Put(_, Some(_))) && !has_atomics {
                self.system_fence(on)?;
            }
            match *op {
                Op::Put(transfer, None) => self.transfer(&transfer, false, on),
                Op::Put(transfer, Some(signal)) => self.put_signal(&transfer, &signal, on),
                Op::Get(transfer) => self.transfer(&transfer, true, on),
                Op::PutFrom(src, put, signal) => self.put_from(src, &put, signal, on),
                Op::GetInto(dst, get) => self.transfer_ordinary(dst, &get, true, on),
                Op::Signal(signal) => self.signal(&signal, on),
                Op::Atomic(atomic, None) => self.atomic(&atomic, Fetch::Nothing, on),
                Op::Atomic(atomic, Some(old)) => {
                    self.atomic(&atomic, Fetch::ForStream(own(old)), on)
                }
                Op::Wait(wait, index) => {
                    self.wait(&wait, index.map_or(0, own), on)?;
                    self.acquire_from_network(on)
                }
                Op::Fence | Op::Quiet if has_atomics => self.system_fence(on),
                Op::Fence | Op::Quiet => self.quiet(on),
                Op::Copy { dst, src, bytes, .. } => {
                    let (dst, src) = context.copy_ends(dst, src)?;
                    context.copy(dst, src, bytes, on)
                }
                Op::Fill { dst, count, width, bits, .. } => {
                    let pattern = (0..8 / width).fold(0, |all, at| all | bits << (8 * width * at));
                    context.fill(own(dst), count * width, pattern, on)
                }
                _ => Err(context.unsupported(op.operation(), "this version does not know it")),
            }
        }
    }

    unsafe fn transfer(&self, transfer: &Transfer, is_get: bool, on: RawStream) -> Result<()> {
        let Transfer { pe, dst, src, bytes, rows, dst_stride, src_stride, .. } = *transfer;
        let (context, own) = (&*self.context, self.context.base);
        // SAFETY: every row is allocated on both sides.
        unsafe {
            if let Some(theirs) = context.bases[pe] {
                let (dst, src) =
                    if is_get { (own + dst, theirs + src) } else { (theirs + dst, own + src) };
                if rows == 1 {
                    return context.copy(dst, src, bytes, on);
                }
                let args = CopyArgs { dst, src, bytes, rows, dst_stride, src_stride };
                return context.copy_rows(&args, on);
            }
            if let Some(linked) = self.linked.as_ref().ok().filter(|_| rows > LAUNCHED_ROWS_UP_TO) {
                let (dst, src, is_get) = (own + dst, own + src, is_get.into());
                let args =
                    TransferArgs { dst, src, bytes, rows, dst_stride, src_stride, is_get, pe };
                return context.launch(
                    linked.transfer_rows,
                    rows.saturating_mul(THREADS),
                    &args,
                    on,
                );
            }
            let library = self.library_for(on)?;
            transfer.runs().try_for_each(|(dst, src)| match is_get {
                true => library.get(own + dst, own + src, bytes, pe, on),
                false => library.put(own + dst, own + src, bytes, pe, on),
            })
        }
    }

    unsafe fn transfer_ordinary(
        &self,
        local: Place,
        transfer: &Transfer,
        is_get: bool,
        on: RawStream,
    ) -> Result<()> {
        let (context, Transfer { pe, dst, src, bytes, .. }) = (&*self.context, *transfer);
        let (local, _) = context.copy_ends(local, local)?;
        let (operation, offset) =
            if is_get { (Operation::Get, src) } else { (Operation::Put, dst) };
        // SAFETY: both sides are allocated, and the layout has the slots and their locks.
        unsafe {
            match context.bases[pe] {
                Some(theirs) if is_get => context.copy(local, theirs + offset, bytes, on),
                Some(theirs) => context.copy(theirs + offset, local, bytes, on),
                None => {
                    let (control, is_get) = (context.base, is_get.into());
                    let (locks, slots) =
                        (control + RELAY_LOCKS, control + context.layout.relay_slots);
                    let args = RelayArgs {
                        control,
                        locks,
                        slots,
                        local,
                        remote: control + offset,
                        bytes,
                        is_get,
                        pe,
                    };
                    let blocks = bytes.div_ceil(RELAY_SLOT_BYTES).min(RELAY_SLOTS);
                    context.launch(self.linked(operation)?.relay, blocks * THREADS, &args, on)
                }
            }
        }
    }

    unsafe fn put_from(
        &self,
        src: Place,
        put: &Transfer,
        signal: Option<SignalUpdate>,
        on: RawStream,
    ) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            self.transfer_ordinary(src, put, false, on)?;
            // Our own signals begin with a fence, and the vendor's need its quiet.
            signal.map_or(Ok(()), |signal| {
                self.quiet(on).and_then(|()| self.submit(&Op::Signal(signal), on))
            })
        }
    }

    unsafe fn put_signal(
        &self,
        put: &Transfer,
        signal: &SignalUpdate,
        on: RawStream,
    ) -> Result<()> {
        let (context, own) = (&*self.context, self.context.base);
        let Transfer { pe, dst, src, bytes, .. } = *put;
        // SAFETY: both sides and the signal are allocated.
        unsafe {
            match context.bases[pe].filter(|_| context.topology().has_atomics) {
                _ if bytes == 0 => self.signal(signal, on),
                Some(theirs) if bytes <= FUSED_SIGNAL_UP_TO => {
                    let update = self.update(&signal.as_atomic())?;
                    let args = UpdateArgs { dst: theirs + dst, src: own + src, bytes, ..update };
                    context.launch(self.kernels.update, THREADS.min(bytes / 16), &args, on)
                }
                Some(_) => self.transfer(put, false, on).and_then(|()| self.signal(signal, on)),
                None => {
                    let (word, put) = (own + signal.offset, Some((own + dst, own + src, bytes)));
                    self.library_for(on)?.signal(RawSignal { word, op: signal.op, pe, put }, on)
                }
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
            let (word, op, pe) = (self.context.base + signal.offset, signal.op, signal.pe);
            self.library_for(on)?.signal(RawSignal { word, op, pe, put: None }, on)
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
        let available = self.context.topology().atomics;
        if available < if is_plain_add { Atomics::Adds } else { Atomics::All } {
            return Err(available.refusal(self.context.name, Operation::Atomic));
        }
        let kernel = self.linked(Operation::Atomic)?.atomic;
        // SAFETY: the word and the result are allocated.
        unsafe { self.context.launch(kernel, 1, &args, on) }
    }

    /// The word is the peer's where atomics are direct, and this PE's own where they are the vendor's.
    fn update(&self, atomic: &Atomic) -> Result<UpdateArgs> {
        use shmem_api::backend::Arithmetic::*;
        let refuse = |reason| self.context.unsupported(Operation::Atomic, reason);
        let (control, Atomic { pe, offset, width, .. }) = (self.context.base, *atomic);
        let theirs = self.context.bases[pe].filter(|_| self.context.topology().has_atomics);
        let (op, operand, expected) = match atomic.op {
            AtomicOp::Fetch => (AtomicCode::Add, 0, 0),
            AtomicOp::Set(value) => (AtomicCode::Set, value, 0),
            AtomicOp::CompareSwap { expected, new } => (AtomicCode::CompareSwap, new, expected),
            AtomicOp::Add(value) => (AtomicCode::Add, value, 0),
            AtomicOp::And(value) => (AtomicCode::And, value, 0),
            AtomicOp::Or(value) => (AtomicCode::Or, value, 0),
            AtomicOp::Xor(value) => (AtomicCode::Xor, value, 0),
            AtomicOp::Min(value) => (AtomicCode::Min, value, 0),
            AtomicOp::Max(value) => (AtomicCode::Max, value, 0),
            AtomicOp::Typed { op: AddF32 | AddF64, value, .. } => (AtomicCode::FloatAdd, value, 0),
            AtomicOp::Typed { op: MinI32 | MinI64, value, .. } => (AtomicCode::SignedMin, value, 0),
            AtomicOp::Typed { op: MaxI32 | MaxI64, value, .. } => (AtomicCode::SignedMax, value, 0),
            _ => return Err(refuse("this version does not know that operator")),
        };
        let (word, op) = (theirs.unwrap_or(control) + offset, op as usize);
        Ok(UpdateArgs { control, pe, word, width, op, operand, expected, ..UpdateArgs::zeroed() })
    }

    /// `index` is where the index of the signal that ended the wait goes, or zero.
    unsafe fn wait(&self, wait: &Wait, index: usize, on: RawStream) -> Result<()> {
        let refuse = |reason| self.context.unsupported(Operation::Wait, reason);
        let (low, high, inside) = match wait.cmp {
            Cmp::Eq(value) => (value, value, true),
            Cmp::Ne(value) => (value, value, false),
            Cmp::Ge(value) => (value, u64::MAX, true),
            Cmp::Lt(value) => (value, u64::MAX, false),
            Cmp::Le(value) => (0, value, true),
            Cmp::Gt(value) => (0, value, false),
            _ => return Err(refuse("this version does not know that comparison")),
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
        let (context, driver) = (&self.context, &self.context.driver);
        // SAFETY: the stream is live, and the kernel touches no memory.
        unsafe {
            let is_needed = context.topology().maps_other_gpus
                && (!driver.fences_between_launches() || driver.is_capturing(on)?);
            if is_needed { context.launch(self.kernels.fence, 1, &0_u64, on) } else { Ok(()) }
        }
    }

    /// Completes the vendor's work, which includes a system fence where one is needed.
    pub unsafe fn quiet(&self, on: RawStream) -> Result<()> {
        if self.context.topology().has_atomics {
            return Ok(());
        }
        // SAFETY: the stream is live.
        unsafe { self.library_for(on)?.quiet(on) }
    }

    unsafe fn library_for(&self, on: RawStream) -> Result<MappedMutexGuard<'_, dyn Library>> {
        // SAFETY: the stream is live.
        unsafe { self.context.before_foreign_work(on) }.and_then(|()| self.context.library())
    }

    /// After a wait: makes later work see what the network wrote before the awaited word.
    ///
    /// # Safety
    /// The stream is live.
    pub unsafe fn acquire_from_network(&self, on: RawStream) -> Result<()> {
        let linked = self.linked.as_ref().ok().filter(|_| self.context.topology().has_remote_gpus);
        let Some(linked) = linked else { return Ok(()) };
        // SAFETY: the kernel reads only the control block.
        unsafe { self.context.launch(linked.acquire, 1, &self.context.base, on) }
    }

    /// The kernels, or the error for an `operation` that needs them.
    pub fn linked(&self, operation: Operation) -> Result<&LinkedKernels> {
        self.linked.as_ref().map_err(|why| {
            let name = self.context.name;
            let reason = format!("in this job it needs {name}'s device calls, but {why}");
            self.context.unsupported(operation, reason)
        })
    }
}
