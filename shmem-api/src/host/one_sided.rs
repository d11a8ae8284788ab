//! Operations in terms of a transport.
//!
//! # Safety
//! For every unsafe function here: the typed layer has checked the arguments, and keeps the memory that
//! they name allocated.

use std::borrow::Cow;
use std::time::Duration;
use std::{ptr, slice};

use super::engine::Engine;
use super::{BOUNCE, Transport, update};
use crate::backend::{Atomic, Op, Place, SignalUpdate, Transfer, Wait};
use crate::internal::{LastCall, Places, Wire, scan_signals};
use crate::{AtomicOp, Error, Result, SignalOp};

impl<T: Transport> Engine<T> {
    /// Runs `op` to its local completion.
    #[inline]
    pub unsafe fn execute(&self, op: &Op) -> Result<()> {
        let (transport, me) = (&self.transport, self.rank);
        // SAFETY: each arm touches only what `op` names.
        unsafe {
            match *op {
                Op::Put(transfer, signal) => {
                    let bytes = transfer.bytes;
                    transfer.runs().try_for_each(|(dst, src)| {
                        transport.copy((transfer.pe, dst), (me, src), bytes)
                    })?;
                    self.signal_after_put(signal)
                }
                Op::PutFrom(src, Transfer { pe, dst, bytes, .. }, signal) => {
                    self.start_copy(Place::Heap { pe, offset: dst }, src, bytes)?;
                    self.signal_after_put(signal)
                }
                Op::GetInto(dst, Transfer { pe, src, bytes, .. }) => {
                    self.start_copy(dst, Place::Heap { pe, offset: src }, bytes)?;
                    self.finish_writing(dst)
                }
                Op::Get(transfer) => {
                    let bytes = transfer.bytes;
                    transfer.runs().try_for_each(|(dst, src)| {
                        transport.copy((me, dst), (transfer.pe, src), bytes)
                    })?;
                    transport.fence()
                }
                Op::Signal(signal) => self.signal(&signal),
                Op::Atomic(atomic, result) => {
                    let old = self.atomic(&atomic)?.to_le_bytes();
                    result.map_or(Ok(()), |result| self.post(result, &old[..atomic.width]))
                }
                Op::Wait(wait, result) => {
                    let woken = self.wait(&wait, self.timeout)?;
                    let (index, _) = woken.ok_or_else(|| self.timed_out(&wait))?;
                    result.map_or(Ok(()), |result| self.post(result, &(index as u64).to_le_bytes()))
                }
                Op::Fence => transport.fence(),
                Op::Quiet => transport.quiet(),
                Op::Copy { dst, src, bytes } => {
                    self.start_copy(dst, src, bytes)?;
                    self.finish_writing(dst)
                }
                Op::Fill { dst, count, width, bits } => {
                    self.fill(dst, count * width, &bits.to_le_bytes()[..width])
                }
                Op::Collective(ref collective) => self.collective(collective),
            }
        }
    }

    #[inline]
    unsafe fn signal_after_put(&self, update: Option<SignalUpdate>) -> Result<()> {
        let Some(update) = update else { return Ok(()) };
        self.transport.fence()?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.signal(&update) }
    }

    #[inline]
    unsafe fn signal(&self, update: &SignalUpdate) -> Result<()> {
        // SAFETY: the signal is an allocated word.
        unsafe {
            match update.op {
                SignalOp::Set(value) => self.transport.store(update.pe, update.offset, value),
                SignalOp::Add(_) => self.atomic(&update.as_atomic()).map(drop),
            }
        }
    }

    #[inline]
    pub unsafe fn atomic(&self, &Atomic { pe, offset, width, op }: &Atomic) -> Result<u64> {
        // A transport may know only the operations of OpenSHMEM.
        let is_standard =
            !matches!(op, AtomicOp::Min(_) | AtomicOp::Max(_) | AtomicOp::Typed { .. });
        if width == 8 && is_standard {
            // SAFETY: the word is allocated and aligned.
            return unsafe { self.transport.atomic(pe, offset, op) };
        }
        let (shift, mask) = (offset % 8 * 8, u64::MAX >> (64 - 8 * width));
        let change =
            |word: u64| word & !(mask << shift) | (op.apply(word >> shift & mask) & mask) << shift;
        // SAFETY: blocks are made of whole words, so the one around this number is allocated too.
        Ok(unsafe { update(&self.transport, pe, offset / 8 * 8, change) }? >> shift & mask)
    }

    /// The usual case, a prompt answer on one signal, is inlined: each return on its way adds latency.
    #[inline(always)]
    pub unsafe fn wait(&self, wait: &Wait, limit: Duration) -> Result<Option<(usize, u64)>> {
        let mut loaded = Ok(0);
        let is_over = || {
            // SAFETY: the signal is an allocated word.
            loaded = unsafe { self.transport.load(self.rank, wait.offset) };
            loaded.as_ref().map_or(true, |&value| wait.cmp.holds(value))
        };
        if wait.count == 1 && !limit.is_zero() && self.poller.holds_at_once(is_over) {
            return Ok(Some((0, loaded?)));
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.wait_with_backoff(wait, limit) }
    }

    #[inline(never)]
    unsafe fn wait_with_backoff(
        &self,
        wait: &Wait,
        limit: Duration,
    ) -> Result<Option<(usize, u64)>> {
        // SAFETY: the signals are allocated words.
        let load = |index| unsafe { self.transport.load(self.rank, wait.offset + 8 * index) };
        let mut first_unmet = 0;
        // Only a wait that has outlasted its spins pays for the note.
        let status = || self.status().and_then(|()| self.note(&LastCall::wait(wait)));
        self.poller.until(limit, status, || scan_signals(wait, &mut first_unmet, load))
    }

    #[cold]
    pub fn timed_out(&self, wait: &Wait) -> Error {
        self.explain_timeout(self.transport.n_pes(), wait.to_string(), Vec::new())
    }

    #[inline]
    pub unsafe fn write(&self, dst: Place, src: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.start_write(dst, src) }?;
        self.finish_writing(dst)
    }

    #[inline]
    fn finish_writing(&self, dst: Place) -> Result<()> {
        if matches!(dst, Place::Heap { .. }) { self.transport.quiet() } else { Ok(()) }
    }

    /// It need not land before a quiet.
    #[inline]
    pub unsafe fn start_write(&self, dst: Place, src: &[u8]) -> Result<()> {
        match dst {
            // SAFETY: the bytes are allocated.
            Place::Heap { pe, offset } => unsafe { self.transport.put(pe, offset, src) },
            Place::Private { address } => {
                let _exclusive = self.private_memory.lock();
                // SAFETY: the bytes are allocated, and the lock keeps our other accesses out.
                unsafe {
                    ptr::copy(src.as_ptr(), ptr::with_exposed_provenance_mut(address), src.len())
                };
                Ok(())
            }
        }
    }

    #[inline]
    pub unsafe fn read(&self, dst: &mut [u8], src: Place) -> Result<()> {
        match src {
            // SAFETY: the bytes are allocated.
            Place::Heap { pe, offset } => unsafe { self.transport.get(pe, offset, dst) },
            Place::Private { address } => {
                let _exclusive = self.private_memory.lock();
                // SAFETY: the bytes are allocated, and the lock keeps our other accesses out.
                unsafe {
                    ptr::copy(ptr::with_exposed_provenance(address), dst.as_mut_ptr(), dst.len())
                };
                Ok(())
            }
        }
    }

    /// It need not land before a quiet.
    pub unsafe fn start_copy(&self, dst: Place, src: Place, bytes: usize) -> Result<()> {
        let private = |address| ptr::with_exposed_provenance_mut::<u8>(address);
        // SAFETY: both places are allocated and disjoint, and a private one is used under the lock.
        unsafe {
            match (dst, src) {
                (Place::Heap { pe, offset }, Place::Heap { pe: from, offset: at }) => {
                    self.transport.copy((pe, offset), (from, at), bytes)
                }
                (Place::Heap { .. }, Place::Private { address }) => {
                    let _exclusive = self.private_memory.lock();
                    self.start_write(dst, slice::from_raw_parts(private(address), bytes))
                }
                (Place::Private { address }, Place::Heap { .. }) => {
                    let _exclusive = self.private_memory.lock();
                    self.read(slice::from_raw_parts_mut(private(address), bytes), src)
                }
                (Place::Private { address }, Place::Private { address: from }) => {
                    let _exclusive = self.private_memory.lock();
                    ptr::copy(private(from), private(address), bytes);
                    Ok(())
                }
            }
        }
    }

    pub unsafe fn fill(&self, dst: usize, bytes: usize, element: &[u8]) -> Result<()> {
        static ZEROS: [u8; BOUNCE] = [0; BOUNCE];
        let pattern = match element.iter().all(|&byte| byte == 0) {
            true => Cow::Borrowed(&ZEROS[..]),
            false => Cow::Owned(element.repeat(BOUNCE.min(bytes) / element.len())),
        };
        for done in (0..bytes).step_by(BOUNCE) {
            // SAFETY: the chunk lies within the allocated bytes.
            unsafe {
                self.transport.put(self.rank, dst + done, &pattern[..BOUNCE.min(bytes - done)])
            }?;
        }
        self.transport.fence()
    }
}

impl<T: Transport> Places for &Engine<T> {
    unsafe fn load(&mut self, dst: &mut [u8], src: Place) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.read(dst, src) }
    }

    unsafe fn store(&mut self, dst: Place, src: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.start_write(dst, src) }
    }
}
