//! NCCL's communicators along this PE's rail, and the thread that gives their kernels a deadline.
//!
//! Making, connecting or freeing one blocks the host, and can wait for the device. So all are made at the start, for
//! the first few slots, and a team borrows its slot's. Teams cannot share one, since they have no common order.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Once, OnceLock, Weak};
use std::time::Duration;
use std::{process, thread};

use parking_lot::Mutex;
use shmem_api::{Error, Result};

use crate::device::Rail;
use crate::failure::Health;
use crate::layout::NCCL_SLOTS;
use crate::vendor::deadline::{Deadline, GRACE};
use crate::vendor::nccl::{Communicator, Nccl, Transfer};
use crate::vendor::{RawStream, with_current};

/// Time is counted in these, so that a job that was suspended for long goes on.
const TICK: Duration = Duration::from_millis(20);

/// A process has one world. With them is its id, since a fork has none of their threads.
static OF_PROCESS: OnceLock<(u32, Weak<Communicators>)> = OnceLock::new();

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
}

pub(crate) struct Communicators {
    health: Arc<Health>,
    nccl: Arc<Nccl>,
    /// One for each of [`NCCL_SLOTS`], unless this PE is alone on its rail.
    all: Vec<Communicator>,
    /// Each is held while its communicator is in a call. None begins once `is_closing` is set.
    in_use: [Mutex<()>; NCCL_SLOTS.len()],
    is_closing: AtomicBool,
    /// For each, when a kernel last handed over to NCCL, or zero once the next has taken over again.
    clocks: &'static [AtomicU64; NCCL_SLOTS.len()],
    clocks_address: usize,
    closed: Once,
}

impl Communicators {
    pub fn new(health: Arc<Health>, nccl: Arc<Nccl>, all: Vec<Communicator>) -> Result<Arc<Self>> {
        let (host, clocks_address) = health.context.driver.alloc_mapped(8 * NCCL_SLOTS.len())?;
        // SAFETY: the memory is that long, aligned to a page, never freed, and the host only uses atomics on it.
        let clocks = unsafe {
            host.write_bytes(0, 8 * NCCL_SLOTS.len());
            NonNull::as_ref(&host.cast())
        };
        let (in_use, is_closing, closed) = (Default::default(), false.into(), Once::new());
        let made = Arc::new(Self {
            health,
            nccl,
            all,
            in_use,
            is_closing,
            clocks,
            clocks_address,
            closed,
        });
        let watched = made.clone();
        thread::Builder::new().name("anyshmem nccl".into()).spawn(move || watch(&watched))?;
        OF_PROCESS.get_or_init(|| (process::id(), Arc::downgrade(&made)));
        atexit(close_at_exit);
        Ok(made)
    }

    /// Where kernels see the rail's clock.
    pub fn clock_of(&self, rail: &Rail) -> usize {
        self.clocks_address + 8 * rail.communicator
    }

    /// This PE is on the rail.
    pub unsafe fn carry(
        &self,
        rail: &Rail,
        transfers: impl Iterator<Item = Transfer>,
        on: RawStream,
    ) -> Result<()> {
        let _in_use = self.in_use[rail.communicator].lock();
        if self.is_closing.load(SeqCst) {
            return self.health.status().and(Err(Error::Finished));
        }
        // SAFETY: it is live, and the caller vouches for the rest.
        with_current(&*self.health.context.driver, || unsafe {
            self.nccl.carry(self.all[rail.communicator], transfers, on)
        })
    }

    /// Aborts all at once, since each can wait for the others' kernels.
    pub fn close(&self) {
        let abort = |index: usize| {
            // A call can be stuck behind a full queue of launches, which only the abort lets go on.
            drop(self.in_use[index].try_lock_for(GRACE));
            let (context, nccl) = (self.health.context.clone(), self.nccl.clone());
            let (communicator, waiting_for) = (self.all[index], "its end".into());
            // SAFETY: this happens once, after the world has ended, and no call on it begins after that.
            let abort =
                move || with_current(&*context.driver, || unsafe { nccl.abort(communicator) });
            // Its kernels have left by then, even if a graph of the program's keeps it from being freed.
            let _ = Deadline { pe: 0, waiting_for, after: 2 * GRACE }.run(|| None, abort);
        };
        self.closed.call_once(|| {
            self.is_closing.store(true, SeqCst);
            thread::scope(|scope| {
                (0..self.all.len()).for_each(|index| drop(scope.spawn(move || abort(index))))
            });
        });
    }

    /// Telling the peers can need the vendor's library, which a thread may hold until NCCL is aborted.
    fn end_with(&self, error: &Error) {
        thread::scope(|scope| {
            scope.spawn(|| self.health.fail(error));
            while !self.health.first.has_happened() {
                thread::yield_now();
            }
            // Our next kernel must not take what NCCL leaves for a result.
            self.health.first.abort();
            self.close();
        });
    }

    /// The failure of a transfer that has been under way for this long.
    fn failure(&self, index: usize, waited: Duration) -> Option<Error> {
        let (context, name) = (&self.health.context, self.nccl.name);
        let team = context.teams.get(NCCL_SLOTS[index]).ok()?;
        // SAFETY: it is live until the closing.
        let status = (self.in_use[index].try_lock().filter(|_| !self.is_closing.load(SeqCst)))
            .map_or(Ok(()), |_in_use| unsafe { self.nccl.status(self.all[index]) });
        let (peers, after) =
            (team.across_rail(), team.timeout.get().unwrap_or(self.health.timeout));
        match status {
            Err(error) => Some(Error::Vendor {
                call: name,
                message: format!("PE {} lost touch with PEs {peers:?}: {error}", context.rank),
            }),
            Ok(()) => (waited > after).then(|| Error::Timeout {
                pe: context.rank,
                waiting_for: format!("{name} to carry a collective between hosts"),
                missing: peers,
                last_calls: String::new(),
                after,
            }),
        }
    }
}

/// NCCL's own exit handlers come next, and an abort that is still under way would crash on what they free.
extern "C" fn close_at_exit() {
    let own = OF_PROCESS.get().filter(|(id, _)| *id == process::id());
    if let Some(all) = own.and_then(|(_, all)| all.upgrade()) {
        // The watching thread does it, as this one has lost its thread-locals.
        all.is_closing.store(true, SeqCst);
        all.closed.wait();
    }
}

fn watch(all: &Communicators) {
    let mut seen = NCCL_SLOTS.map(|_| (0, Duration::ZERO));
    while !all.closed.is_completed() {
        if all.is_closing.load(SeqCst) {
            // Our next kernel must not take what NCCL leaves for a result.
            all.health.first.abort();
            return all.close();
        }
        for (index, (last, waited)) in seen.iter_mut().enumerate() {
            let clock = all.clocks[index].load(Relaxed);
            (*last, *waited) =
                (clock, if clock == *last { *waited + TICK } else { Duration::ZERO });
            if clock == 0 || waited.is_zero() {
                continue;
            }
            // A call of the driver could be stuck behind the transfer, or spoil the program's capture.
            if let Some(error) = all.health.status().err().or_else(|| all.failure(index, *waited)) {
                return all.end_with(&error);
            }
        }
        thread::sleep(TICK);
    }
}
