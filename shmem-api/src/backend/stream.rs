//! Queues of operations, and their events and graphs.

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{AnyCollective, Argument, Kernel, Message, Norm, Op, Place, Site, Turn};
use crate::internal::poll::Poller;
use crate::{Error, Grid, Operation, Result};

/// A queue of operations that run in order, beside the host. Dropping it cancels nothing, and must
/// not call a driver.
///
/// # Safety
/// See [`Shmem`](super::Shmem). Also, an event counts as done only when no earlier operation can still touch
/// private memory, even after a failure: the memory's owner is dropped then.
pub unsafe trait Stream: Any + Send + Sync {
    /// Queues `op`, without waiting for any peer.
    ///
    /// # Safety
    /// The memory and team that `op` names stay allocated until it has run and landed.
    ///
    /// # Errors
    /// [`Error::Unsupported`], or a fatal error.
    unsafe fn submit(&self, op: &Op, site: Site) -> Result<()>;

    /// Queues an operation of a collective call. At the end of a turn that is not captured, it gives the
    /// event that a next turn on another stream must wait for. A backend that can count turns at less
    /// cost gives none, and overrides [`await_turns`](Self::await_turns).
    ///
    /// # Safety
    /// As for [`submit`](Self::submit).
    ///
    /// # Errors
    /// As for `submit`.
    unsafe fn submit_in_turn(
        &self,
        op: &Op,
        turn: Turn,
        site: Site,
    ) -> Result<Option<Arc<dyn Event>>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.submit(op, site) }?;
        (turn.closes && !turn.is_captured).then(|| self.record_turn(site)).transpose()
    }

    /// Like [`submit_in_turn`](Self::submit_in_turn), for a collective that is a whole turn.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit), and the team [takes any memory](super::Team::takes_any_memory) or the
    /// call is an all-to-all-v, which cannot be staged.
    ///
    /// # Errors
    /// As for `submit`. After [`Error::Unsupported`], which all members must get, the typed layer stages it
    /// if it can.
    unsafe fn submit_any(
        &self,
        call: &AnyCollective,
        turn: Turn,
        site: Site,
    ) -> Result<Option<Arc<dyn Event>>> {
        let _ = (turn, site);
        let reason =
            "it takes only symmetric memory; pass no views, or implement `Stream::submit_any`"
                .into();
        Err(Error::Unsupported { backend: "selected", operation: call.operation(), reason })
    }

    /// Like [`submit_in_turn`](Self::submit_in_turn), for the norm of `rows` rows of `sums` into `dst`,
    /// which is not collective. It serves teams that do not [take any memory](super::Team::takes_any_memory).
    ///
    /// # Safety
    /// As for [`submit`](Self::submit).
    ///
    /// # Errors
    /// As for `submit`.
    unsafe fn submit_norm(
        &self,
        norm: &Norm,
        dst: Place,
        (sums, rows): (Place, usize),
        turn: Turn,
        site: Site,
    ) -> Result<Option<Arc<dyn Event>>> {
        let (_, reason) = ((norm, dst, sums, rows, turn, site), "it has no norm".into());
        Err(Error::Unsupported {
            backend: "this backend",
            operation: Operation::AllReduceRmsNorm,
            reason,
        })
    }

    /// Queues sends and receives on the team in slot `team`, which progress together. They take no turn at the
    /// team: the typed layer orders each route's messages, with events from [`record_turn`](Self::record_turn).
    ///
    /// There is at least one, none is with this PE, and no destination overlaps another message. They are sorted
    /// by their sender and receiver, in an order that all members share, and within a route as they are matched.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit).
    ///
    /// # Errors
    /// As for `submit`.
    unsafe fn submit_messages(&self, team: usize, batch: &[Message], site: Site) -> Result<()> {
        let (_, reason) =
            ((team, site), "it has no sends and receives; use puts and signals".into());
        Err(Error::Unsupported {
            backend: "selected",
            operation: Message::operation(batch),
            reason,
        })
    }

    /// Like [`record`](Self::record), for the end of a turn. The program never sees this event.
    ///
    /// # Errors
    /// As for `record`.
    fn record_turn(&self, site: Site) -> Result<Arc<dyn Event>> {
        self.record(site)
    }

    /// For a trace: when the stream begins the call that this thread queues next. The thread calls
    /// [`end_timing`](Self::end_timing) after that call, which no capture takes.
    fn begin_timing(&self, operation: Operation) -> Option<Arc<dyn Timestamp>> {
        let _ = operation;
        None
    }

    /// When the stream ends that call, unless the call has queued nothing.
    fn end_timing(&self) -> Option<Arc<dyn Timestamp>> {
        None
    }

    /// Makes later operations wait for the turns that this PE has queued, and the backend has counted,
    /// at the team in slot `team`. They wait for nothing else on those turns' streams.
    ///
    /// # Safety
    /// The team lives until the wait is over.
    ///
    /// # Errors
    /// A fatal error.
    unsafe fn await_turns(&self, team: usize, site: Site) -> Result<()> {
        let _ = (team, site);
        Ok(())
    }

    /// Queues a kernel of this PE, without waiting for any peer. The grid fits the kernel, and the
    /// arguments have the sizes that it states.
    ///
    /// # Safety
    /// The kernel is sound with these arguments, whose memory stays allocated until it has run and
    /// its work has landed.
    ///
    /// # Errors
    /// [`Error::Unsupported`], [`Error::Invalid`], or a fatal error.
    unsafe fn launch(
        &self,
        kernel: &Arc<dyn Kernel>,
        grid: &Grid,
        arguments: &[Argument],
        site: Site,
    ) -> Result<()> {
        let _ = (kernel, grid, arguments, site);
        Err(Error::Unsupported {
            backend: "selected",
            operation: Operation::Kernel,
            reason: "its streams run no kernels".into(),
        })
    }

    /// Blocks until everything queued has run and landed.
    ///
    /// # Errors
    /// A fatal error.
    fn synchronize(&self, site: Site) -> Result<()>;

    /// Queues an event.
    ///
    /// # Errors
    /// A fatal error.
    fn record(&self, site: Site) -> Result<Arc<dyn Event>>;

    /// Queues an event that is done once everything before it has landed. The typed layer asks, from
    /// any thread, to learn when memory can be reused; the program can rely on no ordering from it.
    ///
    /// # Errors
    /// A fatal error.
    fn record_landing(&self, site: Site) -> Result<Arc<dyn Event>> {
        // SAFETY: a quiet names no memory.
        unsafe { self.submit(&Op::Quiet, site) }?;
        self.record(site)
    }

    /// Makes later operations wait for an event of this PE.
    ///
    /// # Errors
    /// A fatal error.
    fn wait_event(&self, event: &Arc<dyn Event>, site: Site) -> Result<()>;

    /// From now on, records submitted operations instead of running them.
    ///
    /// # Errors
    /// [`Error::Unsupported`], or a fatal error.
    fn begin_capture(&self) -> Result<()>;

    /// Ends the capture.
    ///
    /// # Errors
    /// The driver rejected what was captured.
    fn end_capture(&self) -> Result<Arc<dyn Graph>>;

    /// Queues the operations of a graph of this PE.
    ///
    /// # Safety
    /// As for submitting each of them.
    ///
    /// # Errors
    /// A fatal error.
    unsafe fn replay(&self, graph: &Arc<dyn Graph>, site: Site) -> Result<()>;

    /// The vendor's number for the capture that the program is making through the stream's handle, if any.
    fn owners_capture(&self) -> Option<u64> {
        None
    }

    /// Notes that the program has dropped its handle. The owner of an adopted stream that was
    /// synchronized may destroy it from now on. It must not call a driver.
    fn disown(&self) {}

    /// Notes that the program is being given the [`raw`](Self::raw) handle.
    fn note_shared(&self) {}

    /// Has the stream tell `progress` how far it is from now on, if it knows that at no cost, and says whether it
    /// will. `anyshmem status` then shows the very call that it is in. Nothing has been queued yet.
    fn report_to(&self, progress: Arc<dyn Progress>) -> bool {
        drop(progress);
        false
    }

    /// The vendor's handle, if there is one.
    fn raw(&self) -> Option<*mut c_void> {
        None
    }
}

/// Where a stream says how far it is. It counts in units of its own, and leaves out what runs inside the call that
/// submits it.
pub trait Progress: Send + Sync {
    /// So many have been queued in all. It is told before the call that queues them returns.
    fn queued(&self, count: u64);

    /// So many of them have run.
    fn finished(&self, count: u64);
}

/// A point in a stream. Dropping it must not call a driver.
pub trait Event: Any + Send + Sync {
    /// Whether the stream has passed it.
    ///
    /// # Errors
    /// A fatal error.
    fn is_done(&self, site: Site) -> Result<bool>;

    /// Blocks until the stream has passed it.
    ///
    /// # Errors
    /// A fatal error.
    fn synchronize(&self, site: Site) -> Result<()>;

    /// Blocks until the stream has passed it, but for at most `limit`, and says whether it has.
    ///
    /// # Errors
    /// A fatal error.
    fn synchronize_within(&self, limit: Duration, site: Site) -> Result<bool> {
        let has_passed = || Ok(self.is_done(site)?.then_some(()));
        Ok(Poller::without_spinning().until(limit, || Ok(()), has_passed)?.is_some())
    }

    /// The time since `earlier`, or zero if that came later. Both are done, and of one PE.
    ///
    /// # Errors
    /// A fatal error.
    fn since(&self, earlier: &dyn Event) -> Result<Duration>;
}

/// A point in a stream, for a trace. Any thread may ask or drop it, even during a capture, so neither may call a driver.
pub trait Timestamp: Send + Sync {
    /// When the stream passed it, if it has done so before any failure. The trace corrects a slow drift.
    fn get(&self) -> Option<Instant>;
}

/// Captured operations. Dropping it cancels no replay, and must not call a driver.
pub trait Graph: Any + Send + Sync {}
