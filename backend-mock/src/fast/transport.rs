//! One PE's access to a segment.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicUsize, fence};
use std::time::Duration;

use shmem_api::backend::Neighbourhood;
use shmem_api::host::Transport;
use shmem_api::internal::{Cache, Kernels, Poller, Room};
use shmem_api::{AtomicOp, Error, Operation, Result, Settings, Support};

use super::segment::Segment;
use super::{NAME, racy};

/// The fast engine's [`Transport`]: loads and stores on heaps that all PEs have mapped.
#[derive(Debug)]
pub struct SharedMemory {
    pub(super) segment: Arc<Segment>,
    pub(super) cache: Cache,
    rank: usize,
    /// How much of this PE's heap has been handed out.
    grown: AtomicUsize,
    pub(super) neighbourhood: Neighbourhood,
    timeout: Duration,
}

impl SharedMemory {
    pub(super) fn new(segment: Arc<Segment>, rank: usize, settings: &Settings) -> Result<Self> {
        if rank >= segment.n_pes {
            return Err(Error::NoSuchPe { rank, size: segment.n_pes });
        }
        let neighbourhood = settings.neighbourhood(rank, segment.n_pes)?;
        if segment.progress(rank).compare_exchange(0, 1, AcqRel, Acquire).is_err() {
            return Err(Error::Launch {
                reason: format!(
                    "rank {rank} has already joined; give each process its own rank, and each world its own id"
                ),
            });
        }
        Ok(Self {
            segment,
            cache: Cache::new(settings),
            rank,
            grown: 0.into(),
            neighbourhood,
            timeout: settings.timeout,
        })
    }

    /// This PE's share of the free memory, as far as its part of the segment goes.
    fn room(&self) -> Room {
        let (all, left) = (Room::in_memory(), self.segment.stride - self.grown.load(Relaxed));
        Room { bytes: all.bytes / self.n_pes(), ..all }
            .within(Some(left as u64), self.segment.limit)
    }
}

// SAFETY: heaps are touched only by atomics and by `racy`, and stay mapped for as long as this lives.
unsafe impl Transport for SharedMemory {
    fn name(&self) -> &'static str {
        NAME
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn n_pes(&self) -> usize {
        self.segment.n_pes
    }

    fn grow(&self, bytes: usize) -> Result<Option<usize>> {
        let end = |start: usize| {
            start
                .checked_add(bytes)?
                .checked_next_multiple_of(256)
                .filter(|&end| end <= self.segment.stride)
        };
        Ok(self.grown.fetch_update(Relaxed, Relaxed, end).ok())
    }

    #[inline]
    unsafe fn put(&self, pe: usize, offset: usize, src: &[u8]) -> Result<()> {
        // SAFETY: the bytes lie in a heap, to which no slice refers.
        unsafe { racy::store(self.segment.address(pe, offset), src) };
        Ok(())
    }

    #[inline]
    unsafe fn get(&self, pe: usize, offset: usize, dst: &mut [u8]) -> Result<()> {
        // SAFETY: the bytes lie in a heap, to which no slice refers.
        unsafe { racy::load(dst, self.segment.address(pe, offset)) };
        Ok(())
    }

    #[inline]
    unsafe fn copy(&self, dst: (usize, usize), src: (usize, usize), bytes: usize) -> Result<()> {
        let (dst, src) = (self.segment.address(dst.0, dst.1), self.segment.address(src.0, src.1));
        // SAFETY: both sides lie in heaps, and do not overlap.
        unsafe { racy::copy(dst, src, bytes) };
        Ok(())
    }

    #[inline]
    fn quiet(&self) -> Result<()> {
        fence(SeqCst);
        Ok(())
    }

    #[inline]
    fn fence(&self) -> Result<()> {
        fence(Release);
        Ok(())
    }

    fn barrier(&self) -> Result<()> {
        let entered = self.segment.progress(self.rank).fetch_add(1, AcqRel) + 1;
        let is_missing = |&pe: &usize| self.segment.progress(pe).load(Acquire) < entered;
        let mut missing: Vec<_> = (0..self.n_pes()).collect();
        let all_arrived = Poller::new(self.n_pes()).until(
            self.timeout,
            || Ok(()),
            || {
                while missing.pop_if(|pe| !is_missing(pe)).is_some() {}
                Ok(missing.is_empty().then_some(()))
            },
        )?;
        all_arrived.ok_or_else(|| {
            let last = missing.last().copied();
            missing.retain(|pe| Some(*pe) == last || is_missing(pe));
            Error::Timeout {
                pe: self.rank,
                waiting_for: "the job's start or finish".into(),
                missing,
                last_calls: String::new(),
                after: self.timeout,
            }
        })
    }

    #[inline]
    unsafe fn compare_swap(
        &self,
        pe: usize,
        offset: usize,
        expected: u64,
        new: u64,
    ) -> Result<u64> {
        // SAFETY: the caller's promise is the same.
        let (Ok(old) | Err(old)) = unsafe { self.segment.word(pe, offset) }
            .compare_exchange(expected, new, SeqCst, SeqCst);
        Ok(old)
    }

    #[inline]
    unsafe fn atomic(&self, pe: usize, offset: usize, op: AtomicOp<u64>) -> Result<u64> {
        // SAFETY: the caller's promise is the same.
        let word = unsafe { self.segment.word(pe, offset) };
        Ok(match op {
            AtomicOp::Fetch => word.load(SeqCst),
            AtomicOp::Set(value) => word.swap(value, SeqCst),
            AtomicOp::Add(value) => word.fetch_add(value, SeqCst),
            _ => word
                .fetch_update(SeqCst, SeqCst, |old| Some(op.apply(old)))
                .unwrap_or_else(|old| old),
        })
    }

    #[inline]
    unsafe fn load(&self, pe: usize, offset: usize) -> Result<u64> {
        // SAFETY: the caller's promise is the same.
        Ok(unsafe { self.segment.word(pe, offset) }.load(Acquire))
    }

    #[inline]
    unsafe fn store(&self, pe: usize, offset: usize, word: u64) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.segment.word(pe, offset) }.store(word, Release);
        Ok(())
    }

    fn headroom(&self) -> usize {
        self.room().bytes
    }

    fn headroom_limit(&self) -> Option<&'static str> {
        self.room().limit
    }

    fn outlives_finish(&self) -> bool {
        true
    }

    fn is_contiguous(&self) -> bool {
        true
    }

    fn base(&self, pe: usize) -> Option<usize> {
        let is_mapped = self.neighbourhood.mapped.contains(&pe);
        is_mapped.then(|| self.segment.address(pe, 0).expose_provenance())
    }

    fn is_plain_memory(&self) -> bool {
        self.neighbourhood.mapped.len() == self.n_pes()
    }

    fn supports(&self, operation: Operation) -> Support {
        crate::support::support(operation, true)
    }

    fn kernels(&self) -> Option<&dyn Kernels> {
        Some(self)
    }
}
