//! What one PE's host, streams and teams share: the device, the library, and the world's health.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytemuck::Pod;
use parking_lot::{
    MappedMutexGuard, MappedRwLockReadGuard, Mutex, MutexGuard, RwLock, RwLockReadGuard,
};
use shmem_api::backend::Place;
use shmem_api::internal::{Cache, LAST_WORDS, Poller, as_fatal, last_words, peer_failed};
use shmem_api::{Error, Operation, Result};

use crate::args::THREADS;
use crate::kernels::{Basic, Direct};
use crate::lane::Lane;
use crate::last_calls::Noted;
use crate::layout::{Layout, MESSAGE};
use crate::linked::Linked;
use crate::report::Report;
use crate::routes::Routes;
use crate::spent::Spent;
use crate::team::TeamState;
use crate::turns::CapturedTurns;
use crate::vendor::deadline::{COMPILING, Deadline, GRACE, OWN_WORK, Slot};
use crate::vendor_teams::VendorTeams;
use crate::{Compiler, Driver, Library, RawKernel, RawModule, RawStream};

pub(crate) struct Gpu {
    pub name: &'static str,
    pub rank: usize,
    pub timeout: Duration,
    pub driver: Arc<dyn Driver>,
    pub library: Mutex<Slot>,
    /// Held for reading while work is being queued; true after the finish, when the heap is gone.
    pub closed: RwLock<bool>,
    /// Whether the finish must leave the library running, because its heap is exported.
    pub keeps_heap: std::sync::atomic::AtomicBool,
    /// The address of offset 0 of this PE's heap, where its control block is.
    pub base: usize,
    /// The same for each PE, if it is mapped.
    pub bases: Vec<Option<usize>>,
    pub layout: Layout,
    pub basic: Basic,
    pub direct: Result<Direct>,
    pub compiler: Result<Box<dyn Compiler>>,
    pub cache: Cache,
    /// Those that have been given their contexts.
    pub modules: Mutex<Vec<RawModule>>,
    /// Known once the routes are; otherwise why there are none.
    pub linked: OnceLock<Result<Linked, String>>,
    /// Known once the PEs have met.
    pub routes: OnceLock<Routes>,
    pub teams: Box<[RwLock<Option<Arc<TeamState>>>]>,
    pub captured_turns: CapturedTurns,
    pub lane: Mutex<Lane>,
    pub report: Report,
    pub own_error: OnceLock<Error>,
    pub noted: Mutex<Noted>,
    pub spent: Spent,
    pub vendor_teams: VendorTeams,
}

impl Gpu {
    /// For calls that return by themselves. The others go through [`wait_in_library`](Self::wait_in_library).
    pub fn library(&self) -> Result<MappedMutexGuard<'_, dyn Library>> {
        MutexGuard::try_map(self.library.lock(), |slot| slot.as_deref_mut().ok())
            .map_err(|slot| slot.as_ref().err().cloned().unwrap_or(Error::Finished))
    }

    /// Keeps the heap in place while the result lives.
    #[inline]
    pub fn open(&self) -> Result<RwLockReadGuard<'_, bool>> {
        Some(self.closed.read_recursive()).filter(|closed| !**closed).ok_or(Error::Finished)
    }

    #[inline]
    pub fn team(&self, slot: usize) -> Result<MappedRwLockReadGuard<'_, TeamState>> {
        RwLockReadGuard::try_map(self.teams[slot].read(), Option::as_deref)
            .map_err(|_| Error::Finished)
    }

    /// `duration` on the clock that kernels read.
    pub fn ticks(&self, duration: Duration) -> u64 {
        (duration.as_secs_f64() * self.driver.facts().clock_hz as f64) as u64
    }

    pub fn routes(&self) -> &Routes {
        self.routes.get().expect("the start sets the routes before it hands out the backend")
    }

    /// Where this PE's device sees `place`, if it does.
    #[inline]
    pub fn address(&self, place: Place) -> Option<usize> {
        match place {
            Place::Heap { pe, offset } => Some(self.bases[pe]? + offset),
            Place::Private { address } => Some(address),
            _ => None,
        }
    }

    pub fn everyone(&self) -> Vec<usize> {
        (0..self.bases.len()).collect()
    }

    pub fn unsupported(&self, operation: Operation, reason: impl Into<String>) -> Error {
        Error::Unsupported { backend: self.name, operation, reason: reason.into() }
    }

    /// Launches about `threads` threads, or as many as this PE's multiprocessors hold at one block each.
    ///
    /// # Safety
    /// `args` is the kernel's argument, and names live memory.
    #[inline]
    pub unsafe fn launch(
        &self,
        kernel: RawKernel,
        threads: usize,
        args: &impl Pod,
        on: RawStream,
    ) -> Result<()> {
        let blocks = threads
            .div_ceil(THREADS)
            .clamp(1, self.routes.get().map_or(1, |routes| routes.max_blocks));
        let threads = threads.div_ceil(blocks).clamp(1, THREADS).next_multiple_of(64);
        // SAFETY: the caller vouches for the argument, and every kernel copes with any grid.
        unsafe {
            self.driver.launch(kernel, blocks as u32, threads as u32, bytemuck::bytes_of(args), on)
        }
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.own_error.get().is_some()
            || self.report.has_failure()
            || self.report.culprit().is_some()
    }

    #[inline]
    pub fn status(&self) -> Result<()> {
        if self.has_failed() { Err(self.failure()) } else { Ok(()) }
    }

    /// The failure that one of this PE's kernels has reported.
    pub fn kernels_failure(&self) -> Option<Error> {
        let members = |slot: usize| {
            let team = self.teams.get(slot).and_then(|team| team.read().clone());
            team.map(|team| team.members.to_vec()).unwrap_or_default()
        };
        self.report.has_failure().then(|| self.report.failure(self.rank, self.timeout, members))
    }

    #[cold]
    fn failure(&self) -> Error {
        if let Some(error) = self.own_error.get() {
            return error.clone();
        }
        if let Some(mut error) = self.kernels_failure() {
            if let Error::Timeout { missing, last_calls, .. } = &mut error {
                *last_calls = self.describe_last_calls(missing, &self.everyone());
            }
            return error;
        }
        // A kernel that fails names itself at once, and its host adds the words a moment later.
        let mut message = [0; LAST_WORDS];
        let _ = Poller::without_spinning().until(
            GRACE / 10,
            || Ok(()),
            || {
                // SAFETY: the message lies in this PE's control block.
                unsafe { self.read(&mut message, Place::Heap { pe: self.rank, offset: MESSAGE }) }?;
                Ok((message[0] != 0).then_some(()))
            },
        );
        peer_failed(self.report.culprit().unwrap_or(self.rank), &message)
    }

    /// Like [`status`](Self::status), but also looks for a failure that no kernel has seen yet.
    pub fn health(&self) -> Result<()> {
        if !self.has_failed()
            && let Some(culprit) = self.culprit()?
        {
            self.report.note_culprit(culprit);
        }
        self.status()
    }

    fn culprit(&self) -> Result<Option<usize>> {
        let mut word = [0; 8];
        // SAFETY: the word starts this PE's control block.
        unsafe { self.read(&mut word, Place::Heap { pe: self.rank, offset: 0 }) }?;
        Ok(usize::from_le_bytes(word).checked_sub(1))
    }

    #[cold]
    pub fn fail(&self, error: &Error) {
        let is_news = !(matches!(error, Error::PeerFailed { .. }) && self.has_failed());
        if is_news && self.own_error.set(as_fatal(self.rank, error)).is_ok() {
            // A thread can be stuck in the library, behind a spinning kernel that only this releases.
            if self.library.try_lock_for(GRACE).is_none() {
                self.report.abort();
            }
            // If the device is what failed, the peers are left to their timeouts.
            let _ = self.tell_peers(error);
        }
        self.report.abort();
    }

    fn tell_peers(&self, error: &Error) -> Result<()> {
        if self.culprit()?.is_some_and(|culprit| culprit != self.rank) {
            return Ok(());
        }
        let (message, me) = (last_words(error), (self.rank + 1).to_le_bytes());
        (self.rank..self.bases.len()).chain(0..self.rank).try_for_each(|pe| {
            // SAFETY: both lie in the control block of a PE that exists.
            unsafe {
                self.write(Place::Heap { pe, offset: MESSAGE }, &message)?;
                self.write(Place::Heap { pe, offset: 0 }, &me)
            }
        })
    }

    /// How long the host's own short kernels may take, and whether a healthy world can take longer: they
    /// wait for the program's kernels if those fill the GPU, and for a peer only through the vendor.
    pub fn lane_limit(&self) -> (Duration, bool) {
        let limit =
            if self.own_error.get().is_some() { GRACE } else { self.timeout.max(10 * GRACE) };
        (limit, !self.has_failed() && self.routes.get().is_some_and(|routes| !routes.uses_vendor))
    }
}

impl Gpu {
    /// Makes a call that can wait for other PEs or for the device. `what` names it, as in "barrier".
    pub fn wait_in_library<T: Send + 'static>(
        &self,
        what: &str,
        call: impl FnOnce(&mut dyn Library) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let has_started = self.linked.get().is_some();
        let deadline = Deadline {
            pe: self.rank,
            waiting_for: format!("{}'s {what}", self.name),
            after: self.timeout.saturating_add(if has_started { OWN_WORK } else { COMPILING }),
        };
        // The caller may hold the lane, so this asks nothing of the device.
        let failure = || match self.own_error.get() {
            // The finish marks the world as ended before its last calls.
            Some(Error::Finished) => None,
            Some(error) => Some(error.clone()),
            None => (self.kernels_failure())
                .or_else(|| Some(peer_failed(self.report.culprit()?, &[0; LAST_WORDS]))),
        };
        deadline.lend(&mut self.library.lock(), failure, call)
    }

    /// Blocks the host until every PE's host has arrived.
    pub fn host_barrier(&self) -> Result<()> {
        self.wait_in_library("barrier", |library| library.host_barrier())
    }
}
