//! A lock among the PEs' hosts.
//!
//! It is the queue lock of Mellor-Crummey and Scott. PE 0 knows only who came last, and each waiter watches a
//! signal of its own.

use std::fmt;
use std::mem::ManuallyDrop;
use std::time::Duration;

use super::Pe;
use crate::typed::memory::Signal;
use crate::{AtomicOp, Cmp, Result, Shmem, SignalOp};

/// The words that name a PE hold its rank plus one.
const NOBODY: u64 = 0;

/// A lock that one PE at a time can hold, from [`Pe::lock`]. PEs get it in the order in which they asked.
///
/// Its holder sees all that was complete for earlier holders when they released it. That covers the host's
/// calls, and work on a stream only after a `synchronize`.
///
/// ```
/// anyshmem::mock::run(4, |pe| {
///     let (mut lock, total) = (pe.lock()?, pe.alloc::<u32>(1)?);
///     let (held, mut seen) = (lock.acquire(pe)?, [0]);
///     pe.get(&mut seen, &total, 0)?;
///     pe.put(&total, &[seen[0] + 1], 0)?;
///     held.release()?;
///
///     pe.barrier(pe.world())?;
///     pe.get(&mut seen, &total, 0)?;
///     assert_eq!(seen, [4]);
///     Ok(())
/// });
/// ```
#[derive(Debug)]
pub struct Lock {
    /// On PE 0, the last PE to ask.
    last: Signal,
    /// The PE that asked after this one.
    next: Signal,
    /// Whether the PE before this one has passed the lock on.
    granted: Signal,
}

impl<B: Shmem> Pe<B> {
    /// Allocates a lock that no PE holds. Collective.
    ///
    /// # Errors
    /// As for [`alloc`](Self::alloc).
    #[track_caller]
    pub fn lock(&self) -> Result<Lock> {
        let words = self.signals(3)?;
        Ok(Lock { last: words.get(0)?, next: words.get(1)?, granted: words.get(2)? })
    }
}

impl Lock {
    /// Waits until this PE holds the lock (`shmem_set_lock`). Not collective.
    ///
    /// # Errors
    /// As for [`Pe::atomic`], or a timeout after `SHMEM_TIMEOUT`.
    #[doc(alias = "shmem_set_lock")]
    #[track_caller]
    pub fn acquire<'a, B: Shmem>(&'a mut self, pe: &'a Pe<B>) -> Result<LockGuard<'a, B>> {
        let before = self.update_last(pe, AtomicOp::Set(name_of(pe)))?;
        if before != NOBODY {
            pe.send_signal(&self.next, SignalOp::Set(name_of(pe)), before as usize - 1)?;
            take(pe, &self.granted)?;
        }
        Ok(LockGuard { lock: self, pe })
    }

    /// Takes the lock only if it is free (`shmem_test_lock`). Not collective.
    ///
    /// # Errors
    /// As for [`Pe::atomic`].
    #[doc(alias = "shmem_test_lock")]
    #[track_caller]
    pub fn try_acquire<'a, B: Shmem>(
        &'a mut self,
        pe: &'a Pe<B>,
    ) -> Result<Option<LockGuard<'a, B>>> {
        let claim = AtomicOp::CompareSwap { expected: NOBODY, new: name_of(pe) };
        Ok((self.update_last(pe, claim)? == NOBODY).then(|| LockGuard { lock: self, pe }))
    }

    #[track_caller]
    fn update_last(&self, pe: &Pe<impl Shmem>, op: AtomicOp<u64>) -> Result<u64> {
        pe.atomic(self.last.as_buffer(), 0, op, 0)
    }

    #[track_caller]
    fn release(&self, pe: &Pe<impl Shmem>) -> Result<()> {
        let free = AtomicOp::CompareSwap { expected: name_of(pe), new: NOBODY };
        if self.update_last(pe, free)? == name_of(pe) {
            return Ok(());
        }
        let next = take(pe, &self.next)?;
        pe.send_signal(&self.granted, SignalOp::Set(1), next as usize - 1)
    }
}

fn name_of(pe: &Pe<impl Shmem>) -> u64 {
    pe.rank() as u64 + 1
}

/// Waits for a peer to set `signal`, and clears it for the next time.
#[track_caller]
fn take(pe: &Pe<impl Shmem>, signal: &Signal) -> Result<u64> {
    let value = pe.wait_until(signal, Cmp::Ne(0), Duration::MAX)?;
    pe.send_signal(signal, SignalOp::Set(0), pe.rank()).map(|()| value)
}

/// Holds a [`Lock`] until it is released or dropped.
#[must_use = "dropping it releases the lock"]
pub struct LockGuard<'a, B: Shmem> {
    lock: &'a mut Lock,
    pe: &'a Pe<B>,
}

impl<B: Shmem> LockGuard<'_, B> {
    /// Passes the lock on (`shmem_clear_lock`). Not collective.
    ///
    /// # Errors
    /// A fatal error.
    #[doc(alias = "shmem_clear_lock")]
    #[track_caller]
    pub fn release(self) -> Result<()> {
        let this = ManuallyDrop::new(self);
        this.lock.release(this.pe)
    }
}

impl<B: Shmem> Drop for LockGuard<'_, B> {
    fn drop(&mut self) {
        // Only a fatal error is possible, and the next call gives that too.
        let _ = self.lock.release(self.pe);
    }
}

impl<B: Shmem> fmt::Debug for LockGuard<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LockGuard(of PE {})", self.pe.rank())
    }
}
