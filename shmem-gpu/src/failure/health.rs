//! Whether the world is well, and the waits that must end when it is not.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use shmem_api::backend::Place;
use shmem_api::internal::{LAST_WORDS, LastCall, Poller, Wire, last_words, peer_failed};
use shmem_api::{Error, Result};

use super::FirstFailure;
use super::last_calls::LastCalls;
use crate::device::{Context, HostAccess};
use crate::layout::MESSAGE;
use crate::vendor::deadline::{COMPILING, Deadline, GRACE, OWN_WORK};
use crate::vendor::{Driver, Library};

pub(crate) struct Health {
    pub context: Arc<Context>,
    pub host: Arc<HostAccess>,
    pub first: Arc<FirstFailure>,
    pub last_calls: LastCalls,
    pub timeout: Duration,
    /// Until then a peer may be compiling or connecting to other hosts, and deadlines allow for that.
    pub has_started: AtomicBool,
}

impl Health {
    pub fn new(context: Arc<Context>, timeout: Duration) -> Result<Self> {
        let first = Arc::new(FirstFailure::new(&*context.driver, context.bases.len())?);
        let (failure, device) = (first.clone(), context.clone());
        // The host's kernels wait for the program's if those fill the GPU, and for a peer only
        // through the vendor.
        let host = Arc::new(HostAccess::new(context.clone(), move || {
            let limit =
                if failure.on_host.get().is_some() { GRACE } else { timeout.max(10 * GRACE) };
            let is_local = device.topology.get().is_some_and(|topology| !topology.uses_vendor);
            (limit, is_local && !failure.has_happened())
        })?);
        let last_calls = LastCalls::new(context.clone(), host.clone());
        Ok(Self { context, host, first, last_calls, timeout, has_started: false.into() })
    }

    /// How long to wait for a peer that first has `own_work` to do.
    fn timeout_with(&self, own_work: Duration) -> Duration {
        let has_started = self.has_started.load(Relaxed);
        self.timeout.saturating_add(if has_started { own_work } else { COMPILING })
    }

    /// The error for a wait of the host's that took too long.
    pub fn timed_out(&self, waiting_for: String, after: Duration) -> Error {
        let (pe, missing) = (self.context.rank, Vec::new());
        let last_calls = self.last_calls.describe(&missing, &self.context.everyone());
        Error::Timeout { pe, waiting_for, missing, last_calls, after }
    }

    #[inline]
    pub fn status(&self) -> Result<()> {
        if self.first.has_happened() { Err(self.failure()) } else { Ok(()) }
    }

    /// The failure that one of this PE's kernels has reported.
    fn kernels_failure(&self) -> Option<Error> {
        let Context { rank, ref teams, .. } = *self.context;
        let team = |slot| {
            teams
                .get(slot)
                .map(|team| (team.members.clone(), team.timeout.get()))
                .unwrap_or_default()
        };
        self.first.is_in_kernel().then(|| self.first.in_kernel(rank, self.timeout, team))
    }

    #[cold]
    fn failure(&self) -> Error {
        if let Some(error) = self.first.on_host.get() {
            return error.clone();
        }
        if let Some(mut error) = self.kernels_failure() {
            if let Error::Timeout { missing, last_calls, .. } = &mut error {
                *last_calls = self.last_calls.describe(missing, &self.context.everyone());
            }
            return error;
        }
        // A kernel that fails names itself at once, and its host adds the words a moment later.
        let mut message = [0; LAST_WORDS];
        let has_words = || {
            // SAFETY: the message lies in this PE's control block.
            unsafe { self.fetch(self.context.rank, MESSAGE, &mut message) }?;
            Ok((message[0] != 0).then_some(()))
        };
        let _ = Poller::without_spinning().until(GRACE / 10, || Ok(()), has_words);
        peer_failed(self.first.culprit().unwrap_or(self.context.rank), &message)
    }

    /// Like [`status`](Self::status), but also looks for a failure that no kernel has seen yet.
    pub fn check(&self) -> Result<()> {
        if !self.first.has_happened()
            && let Some(culprit) = self.culprit()?
        {
            self.first.note_culprit(culprit);
        }
        self.status()
    }

    fn culprit(&self) -> Result<Option<usize>> {
        // SAFETY: the word starts this PE's control block.
        Ok((unsafe { self.peek(self.context.rank, 0) }? as usize).checked_sub(1))
    }

    #[cold]
    pub fn fail(&self, error: &Error) {
        if self.first.on_host.fail(self.context.rank, error, || self.first.has_happened()) {
            // A thread can be stuck in the library, behind a spinning kernel that only this releases.
            if self.context.library.try_lock_for(GRACE).is_none() {
                self.first.abort();
            }
            // If the device is what failed, the peers are left to their timeouts.
            let _ = self.tell_peers(error);
        }
        self.first.abort();
    }

    fn tell_peers(&self, error: &Error) -> Result<()> {
        let rank = self.context.rank;
        if self.culprit()?.is_some_and(|culprit| culprit != rank) {
            return Ok(());
        }
        let (message, me) = (last_words(error), (rank + 1).to_le_bytes());
        // SAFETY: both lie in the control block of a PE that exists.
        (rank..self.context.bases.len()).chain(0..rank).try_for_each(|pe| unsafe {
            self.host.write(Place::Heap { pe, offset: MESSAGE }, &message)?;
            self.host.write(Place::Heap { pe, offset: 0 }, &me)
        })
    }

    /// Makes a call that can wait for other PEs or for the device. `what` names it, as in "barrier".
    pub fn wait_in_library<T: Send + 'static>(
        &self,
        what: &str,
        call: impl FnOnce(&mut dyn Library) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let deadline = Deadline {
            pe: self.context.rank,
            waiting_for: format!("{}'s {what}", self.context.name),
            after: self.timeout_with(OWN_WORK),
        };
        deadline.lend(&mut self.context.library.lock(), || self.known_failure(), call)
    }

    /// Makes a call of the driver that can wait for the whole device, where a kernel may never end.
    /// `what` names it, as in "freeing memory", and `own_work` is what it may take on an idle device.
    pub fn wait_in_driver<T: Send + 'static>(
        &self,
        what: &str,
        own_work: Duration,
        call: impl FnOnce(&dyn Driver) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let deadline = Deadline {
            pe: self.context.rank,
            waiting_for: format!("the work on its GPU to end before {what}"),
            after: self.timeout.saturating_add(own_work),
        };
        let driver = self.context.driver.clone();
        deadline.run(|| self.known_failure(), move || call(&*driver))?
    }

    /// The caller may hold the host's stream, so this asks nothing of the device.
    fn known_failure(&self) -> Option<Error> {
        match self.first.on_host.get() {
            // The finish marks the world as ended before its last calls.
            Some(Error::Finished) => None,
            Some(error) => Some(error.clone()),
            None => (self.kernels_failure())
                .or_else(|| Some(peer_failed(self.first.culprit()?, &[0; LAST_WORDS]))),
        }
    }

    /// Blocks the host until every PE's host has arrived.
    pub fn host_barrier(&self) -> Result<()> {
        self.wait_in_library("barrier", |library| library.host_barrier())
    }
}

impl Wire for Health {
    fn rank(&self) -> usize {
        self.context.rank
    }

    fn polling(&self) -> (Poller, Duration) {
        (Poller::without_spinning(), self.timeout_with(Duration::ZERO))
    }

    fn health(&self) -> Result<()> {
        self.check().and_then(|()| self.last_calls.check_nobody_is_left_behind())
    }

    unsafe fn post(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.host.write(Place::Heap { pe: self.context.rank, offset }, bytes) }
    }

    unsafe fn publish(&self, offset: usize, word: u64) -> Result<()> {
        // SAFETY: the caller's promise is the same. Earlier posts have landed, and words are not torn.
        unsafe { self.post(offset, &word.to_le_bytes()) }
    }

    unsafe fn peek(&self, pe: usize, offset: usize) -> Result<u64> {
        let mut word = [0; 8];
        // SAFETY: the caller's promise is the same.
        unsafe { self.fetch(pe, offset, &mut word) }.map(|()| u64::from_le_bytes(word))
    }

    unsafe fn fetch(&self, pe: usize, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.host.read(bytes, Place::Heap { pe, offset }) }
    }

    fn note(&self, call: &LastCall) -> Result<()> {
        self.last_calls.note(call)
    }

    fn last_call(&self, pe: usize) -> Result<LastCall> {
        self.last_calls.on_host(pe)
    }

    fn last_calls(&self, missing: &[usize], pes: &[usize]) -> String {
        self.last_calls.describe(missing, pes)
    }
}
