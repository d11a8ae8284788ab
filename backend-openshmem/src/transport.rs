//! Puts, gets and atomics, as calls of the library.
//!
//! Of its atomics only `long` fetch, swap, add and compare-swap are used: in Open MPI 4 the bitwise ones
//! give wrong results, and the 32-bit compare-swap overruns the stack.

use std::ffi::{c_long, c_void};
use std::fmt;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use shmem_api::host::Transport;
use shmem_api::{AtomicOp, Operation, Result, Settings, Support};

use crate::NAME;
use crate::session::Session;

const _: () = assert!(size_of::<c_long>() == 8, "words travel as C's long");

/// The most that one call moves, so that no thread keeps the library from the others for long.
const CHUNK: usize = 1 << 20;
/// For a copy between two other PEs.
const BOUNCE: usize = 64 << 10;

/// The backend's [`Transport`].
pub struct Cluster {
    session: &'static Session,
    /// How much of the heap has been handed out.
    grown: AtomicUsize,
    may_map: Range<usize>,
}

impl Cluster {
    pub(crate) fn new(session: &'static Session, settings: &Settings) -> Result<Self> {
        let this = Self { session, grown: 0.into(), may_map: 0..0 };
        Ok(Self { may_map: settings.neighbourhood(this.rank(), this.n_pes())?.mapped, ..this })
    }

    /// Moves `bytes` between `local` and `pe`'s heap.
    ///
    /// # Safety
    /// The PE exists, and both sides have that many bytes.
    #[inline]
    unsafe fn transfer(
        &self,
        direction: Direction,
        (pe, offset): (usize, usize),
        local: *mut c_void,
        bytes: usize,
    ) -> Result<()> {
        (0..bytes).step_by(CHUNK).try_for_each(|done| {
            let (remote, len) = (self.session.heap.at(offset + done), CHUNK.min(bytes - done));
            // SAFETY: the chunk lies within what the caller vouches for.
            self.session.call(pe, |api, pe| unsafe {
                match direction {
                    Direction::Put => (api.shmem_putmem)(remote, local.byte_add(done), len, pe),
                    Direction::Get => (api.shmem_getmem)(local.byte_add(done), remote, len, pe),
                }
            })
        })
    }
}

#[derive(Clone, Copy)]
enum Direction {
    Put,
    Get,
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cluster(PE {} of {})", self.rank(), self.n_pes())
    }
}

// SAFETY: only the library touches the heap, so no race involves Rust's accesses. Every call goes through
// the session, which lets in one thread at a time, and none after the finish.
unsafe impl Transport for Cluster {
    fn name(&self) -> &'static str {
        NAME
    }

    fn rank(&self) -> usize {
        self.session.rank
    }

    fn n_pes(&self) -> usize {
        self.session.n_pes
    }

    fn grow(&self, bytes: usize) -> Result<Option<usize>> {
        let end = |start: usize| {
            let end = start.checked_add(bytes)?.checked_next_multiple_of(256)?;
            (end <= self.session.heap.len).then_some(end)
        };
        Ok(self.grown.fetch_update(Relaxed, Relaxed, end).ok())
    }

    unsafe fn put(&self, pe: usize, offset: usize, src: &[u8]) -> Result<()> {
        let local = src.as_ptr().cast_mut().cast();
        // SAFETY: the caller's promise is the same, and a put only reads its local side.
        unsafe { self.transfer(Direction::Put, (pe, offset), local, src.len()) }
    }

    unsafe fn get(&self, pe: usize, offset: usize, dst: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.transfer(Direction::Get, (pe, offset), dst.as_mut_ptr().cast(), dst.len()) }
    }

    unsafe fn copy(&self, dst: (usize, usize), src: (usize, usize), bytes: usize) -> Result<()> {
        let heap = &self.session.heap;
        // SAFETY: the caller's promise is the same, and each chunk fits in the bounce buffer.
        unsafe {
            if dst.0 == self.rank() {
                return self.transfer(Direction::Get, src, heap.at(dst.1), bytes);
            }
            if src.0 == self.rank() {
                return self.transfer(Direction::Put, dst, heap.at(src.1), bytes);
            }
            let mut bounce = vec![0; BOUNCE.min(bytes)];
            (0..bytes).step_by(BOUNCE).try_for_each(|done| {
                let chunk = &mut bounce[..BOUNCE.min(bytes - done)];
                self.get(src.0, src.1 + done, chunk)?;
                self.put(dst.0, dst.1 + done, chunk)
            })
        }
    }

    // It serves as the fence too, because `shmem_fence` does not order a later get.
    fn quiet(&self) -> Result<()> {
        // SAFETY: the library is open.
        self.session.call_all(|api| unsafe { (api.shmem_quiet)() })
    }

    fn barrier(&self) -> Result<()> {
        // SAFETY: the library is open.
        self.session.call_all(|api| unsafe { (api.shmem_barrier_all)() })
    }

    unsafe fn compare_swap(
        &self,
        pe: usize,
        offset: usize,
        expected: u64,
        new: u64,
    ) -> Result<u64> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.atomic(pe, offset, AtomicOp::CompareSwap { expected, new }) }
    }

    unsafe fn atomic(&self, pe: usize, offset: usize, op: AtomicOp<u64>) -> Result<u64> {
        let (word, mut guess) = (self.session.heap.at::<c_long>(offset), 0);
        loop {
            // SAFETY: the PE exists, and the word is aligned and lies in the heap.
            let old = self.session.call(pe, |api, pe| unsafe {
                let compare_swap = |expected: u64, new: u64| {
                    (api.shmem_long_atomic_compare_swap)(word, expected as _, new as _, pe)
                };
                match op {
                    AtomicOp::Fetch => Ok((api.shmem_long_atomic_fetch)(word, pe)),
                    AtomicOp::Set(value) => Ok((api.shmem_long_atomic_swap)(word, value as _, pe)),
                    AtomicOp::Add(value) => {
                        Ok((api.shmem_long_atomic_fetch_add)(word, value as _, pe))
                    }
                    AtomicOp::CompareSwap { expected, new } => Ok(compare_swap(expected, new)),
                    _ => match compare_swap(guess, op.apply(guess)) {
                        old if old as u64 == guess => Ok(old),
                        old => Err(old),
                    },
                }
            })?;
            match old {
                Ok(old) => return Ok(old as u64),
                Err(old) => guess = old as u64,
            }
        }
    }

    unsafe fn load(&self, pe: usize, offset: usize) -> Result<u64> {
        // SAFETY: the PE exists, and the word is aligned and lies in the heap.
        self.session.call(pe, |api, pe| unsafe {
            // Whoever polls a word of its own would otherwise wait for the keeper's next visit.
            self.session.serve_unmapped_peers();
            (api.shmem_long_atomic_fetch)(self.session.heap.at(offset), pe) as u64
        })
    }

    fn headroom(&self) -> usize {
        self.session.heap.len - self.grown.load(Relaxed)
    }

    fn is_fixed(&self) -> bool {
        true
    }

    fn is_contiguous(&self) -> bool {
        true
    }

    fn base(&self, pe: usize) -> Option<usize> {
        match pe == self.rank() {
            true => Some(self.session.heap.start),
            false => {
                self.session.heap.mapped.get(pe).copied()?.filter(|_| self.may_map.contains(&pe))
            }
        }
    }

    fn supports(&self, operation: Operation) -> Support {
        supports(operation)
    }

    fn finish(&self) -> Result<()> {
        self.session.finish()
    }
}

/// What the library does itself, of the operations that every host backend has.
pub(crate) fn supports(operation: Operation) -> Support {
    use Operation::{Atomic, Get, Put, Quiet, Read, Write};
    match operation {
        Read | Write | Put | Get | Quiet | Atomic => Support::Native,
        _ => Support::Emulated,
    }
}
