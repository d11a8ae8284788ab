//! A whole backend from a few blocking calls on host memory.
//!
//! Implement [`Transport`], and wrap it in [`Emulated`]. That supplies queue-backed streams, graphs,
//! signals, atomics, teams, collectives, mismatch detection and timeouts.

mod any_memory;
mod backlog;
mod collectives;
mod emulated;
mod engine;
mod event;
mod layout;
mod messages;
mod one_sided;
mod queue;
#[cfg(target_arch = "x86_64")]
mod sums;
mod team;
mod uneven;

pub use crate::internal::available_memory;
pub use emulated::Emulated;

use crate::{AtomicOp, Operation, Result, Support};

/// For locks that every call takes and hardly any finds held. Releasing it is a plain store, where a
/// mutex that can sleep needs a second atomic update: a sixth of a small collective's time.
type Lock<T> = spin::mutex::SpinMutex<T, spin::Yield>;

/// The most that an emulated copy or fill moves at a time.
const BOUNCE: usize = 16 << 10;

/// One PE's blocking access to heaps in host memory. Memory is named by PE and heap offset, and the PE
/// may be this one. Every error is fatal.
///
/// The provided methods are built from the required ones. Override those that can be done faster.
///
/// # Safety
/// To implement: accesses that race give stale bytes and never undefined behaviour, and every method
/// stays safe to call from any thread, even during and after [`finish`](Self::finish).
///
/// To call an unsafe method: the PEs exist, the bytes lie in what [`grow`](Self::grow) gave, and a word
/// is aligned to 8.
#[allow(
    clippy::missing_safety_doc,
    clippy::missing_errors_doc,
    reason = "the trait states both for every method"
)]
pub unsafe trait Transport: Send + Sync + 'static {
    /// The name that `SHMEM_BACKEND` selects.
    fn name(&self) -> &'static str;

    /// This PE's rank.
    fn rank(&self) -> usize;

    /// How many PEs there are.
    fn n_pes(&self) -> usize;

    /// Adds `bytes`, with any contents, to this PE's heap, and gives their offset: a multiple of 256
    /// that is the same on all PEs. Collective. `None`, on all PEs, means that there is no room.
    fn grow(&self, bytes: usize) -> Result<Option<usize>>;

    /// Starts writing `src` to `pe`. It need not land before a [`quiet`](Self::quiet).
    unsafe fn put(&self, pe: usize, offset: usize, src: &[u8]) -> Result<()>;

    /// Reads from `pe`.
    unsafe fn get(&self, pe: usize, offset: usize, dst: &mut [u8]) -> Result<()>;

    /// Returns once the earlier puts of all this PE's threads have landed.
    fn quiet(&self) -> Result<()>;

    /// Returns once every PE has called it. It is used only at the start and at the finish.
    fn barrier(&self) -> Result<()>;

    /// Atomically replaces a little-endian word by `new` if it equals `expected`, and gives the value
    /// that was there. It has landed on return, and has acquire and release ordering.
    unsafe fn compare_swap(&self, pe: usize, offset: usize, expected: u64, new: u64)
    -> Result<u64>;

    /// Makes earlier puts land before any later access to the same PE.
    fn fence(&self) -> Result<()> {
        self.quiet()
    }

    /// Applies `op` to a word as [`compare_swap`](Self::compare_swap) does.
    unsafe fn atomic(&self, pe: usize, offset: usize, op: AtomicOp<u64>) -> Result<u64> {
        // SAFETY: the caller's promise is the same.
        unsafe { update(self, pe, offset, |old| op.apply(old)) }
    }

    /// Reads a word atomically, with acquire ordering.
    unsafe fn load(&self, pe: usize, offset: usize) -> Result<u64> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.compare_swap(pe, offset, 0, 0) }
    }

    /// Writes a word atomically, with release ordering. It lands without any further call.
    unsafe fn store(&self, pe: usize, offset: usize, word: u64) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.atomic(pe, offset, AtomicOp::Set(word)) }.map(drop)
    }

    /// A get from `src` and a put to `dst`, each a PE and an offset. The two do not overlap.
    unsafe fn copy(&self, dst: (usize, usize), src: (usize, usize), bytes: usize) -> Result<()> {
        let mut bounce = [0; BOUNCE];
        (0..bytes).step_by(BOUNCE).try_for_each(|done| {
            let chunk = &mut bounce[..BOUNCE.min(bytes - done)];
            // SAFETY: the chunk lies within what the caller vouches for.
            unsafe {
                self.get(src.0, src.1 + done, chunk)?;
                self.put(dst.0, dst.1 + done, chunk)
            }
        })
    }

    /// The most that [`grow`](Self::grow) may safely be asked for now.
    fn headroom(&self) -> usize {
        usize::MAX
    }

    /// The setting or limit that caps [`headroom`](Self::headroom), unless free memory does.
    fn headroom_limit(&self) -> Option<&'static str> {
        None
    }

    /// Whether the heap's size was settled at the start, so that [`headroom`](Self::headroom) is all
    /// there will ever be. Equal on all PEs.
    fn is_fixed(&self) -> bool {
        false
    }

    /// Whether the bytes of each [`grow`](Self::grow) follow those of the one before.
    fn is_contiguous(&self) -> bool {
        false
    }

    /// Whether the heaps stay mapped after [`finish`](Self::finish), for as long as this lives.
    fn outlives_finish(&self) -> bool {
        false
    }

    /// The address of offset 0 of `pe`'s heap, a multiple of 256, if that heap is mapped here.
    fn base(&self, pe: usize) -> Option<usize> {
        let _ = pe;
        None
    }

    /// Whether collectives may load and store at each [`base`](Self::base) themselves. The heaps then
    /// stay mapped for as long as the transport lives, and a put has landed when it returns. Equal on
    /// all PEs.
    fn is_plain_memory(&self) -> bool {
        false
    }

    /// Whether the overridden methods make `operation` more than an emulation.
    fn supports(&self, operation: Operation) -> Support {
        match operation {
            Operation::Read
            | Operation::Write
            | Operation::Put
            | Operation::Get
            | Operation::Quiet => Support::Native,
            _ => Support::Emulated,
        }
    }

    /// What runs the program's kernels, if anything does.
    #[doc(hidden)]
    fn kernels(&self) -> Option<&dyn crate::internal::Kernels> {
        None
    }

    /// Shuts down, after a last [`barrier`](Self::barrier).
    fn finish(&self) -> Result<()> {
        Ok(())
    }
}

/// Atomically replaces a word by `change` of it, and gives the old value.
///
/// # Safety
/// As for [`Transport::compare_swap`].
unsafe fn update<T: Transport + ?Sized>(
    transport: &T,
    pe: usize,
    offset: usize,
    change: impl Fn(u64) -> u64,
) -> Result<u64> {
    let mut guess = 0;
    loop {
        // SAFETY: the caller's promise is the same.
        match unsafe { transport.compare_swap(pe, offset, guess, change(guess)) }? {
            old if old == guess => return Ok(old),
            old => guess = old,
        }
    }
}
