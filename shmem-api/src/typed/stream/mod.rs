//! Streams, and the events that order and time them.

mod any_memory;
pub(crate) mod atomics;
pub(crate) mod collectives;
pub(crate) mod foreign_graph;
pub(crate) mod graph;
pub(crate) mod messages;
pub(crate) mod norm;
mod signals;
pub(crate) mod sized;
pub(crate) mod strided;
mod transfers;
pub(crate) mod turns;
mod uneven;

use std::cell::RefCell;
use std::ffi::c_void;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::backend::{self, Op, Progress, Site};
use crate::typed::world::World;
use crate::typed::world::lease::Lease;
use crate::typed::world::span::{NotedSpan, OnStream};
use crate::typed::world::timeline::{Timeline, new_stream_id};
use crate::watch::{About, Lane};
use crate::{Error, Operation, Result, Stream};
use foreign_graph::ForeignCapture;
use graph::Captured;

/// A queue of operations that run in order, beside the host; from [`Pe::stream`](crate::Pe::stream).
///
/// A call returns once its operation is queued, and never waits for a peer. Later work on the stream
/// starts after the operation's *local* completion, which each method describes. Queued work keeps
/// its buffers and teams alive, and dropping the stream cancels nothing.
///
/// A failure on the stream is fatal: every later call returns it.
///
/// ```
/// # use anyshmem::ReduceOp;
/// anyshmem::mock::run(2, |pe| {
///     let (values, stream) = (pe.alloc::<f32>(4)?, pe.stream()?);
///     stream.fill(&values, 1.5)?;
///     stream.all_reduce(pe.world(), &values, &values, ReduceOp::Sum)?;
///     stream.synchronize()?; // before this, neither call need have run
///     assert_eq!(pe.to_vec(&values)?, [3.0; 4]);
///     Ok(())
/// });
/// ```
pub struct PeStream {
    pub(crate) world: Arc<World>,
    pub(crate) stream: Arc<dyn Stream>,
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) number: u64,
    pub(crate) captured: RefCell<Option<Captured>>,
    foreign: Option<ForeignCapture>,
    /// What a status and a trace call it.
    track: u64,
    lane: Option<Arc<Lane>>,
}

impl PeStream {
    pub(crate) fn new(world: &Arc<World>, stream: Arc<dyn Stream>, adopted: Option<usize>) -> Self {
        let (timeline, track) =
            (Timeline::new(stream.clone()), world.timelines.lock().number(adopted));
        let lane = world.lane(Some(track)).map(Arc::new);
        if let Some(lane) = &lane
            && stream.report_to(lane.clone())
        {
            lane.finished(0);
        }
        world.timelines.lock().push(timeline.clone());
        let (number, captured) = (timeline.id(), RefCell::new(None));
        Self {
            world: world.clone(),
            stream,
            timeline,
            number,
            captured,
            foreign: None,
            track,
            lane,
        }
    }

    /// A span around a call that is queued, and that can wait or end a wait.
    #[inline(always)]
    pub(crate) fn noted_span(
        &self,
        operation: Operation,
        site: Site,
        about: About,
    ) -> NotedSpan<'_> {
        self.world.noted_span(self.lane.as_deref(), operation, site, about, || self.on_stream())
    }

    #[inline(always)]
    fn on_stream(&self) -> OnStream<'_> {
        self.stream.owners_capture().is_none().then_some((&*self.stream, self.track))
    }

    /// # Safety
    /// `op` is valid, and names only memory and teams of this world that `leases` hold.
    #[inline(always)]
    pub(crate) unsafe fn submit(&self, op: &Op, leases: &[&Arc<Lease>], site: Site) -> Result<()> {
        let _span = match About::of(op) {
            about @ (About::Signal { .. } | About::Wait(_)) => {
                self.noted_span(op.operation(), site, about)
            }
            about => {
                (self.world.span(op.operation(), site, move || (about, self.on_stream())), None)
            }
        };
        self.world.check()?;
        // SAFETY: noting the use keeps the leases' resources until the operation has landed.
        let submitted = unsafe { self.stream.submit(op, site) };
        // Even a failed call may have queued a part of its work.
        self.note_uses(leases.iter().copied());
        self.world.escalate(submitted)
    }

    #[inline(always)]
    pub(crate) fn note_uses<'a>(&self, leases: impl Iterator<Item = &'a Arc<Lease>>) {
        match &mut *self.captured.borrow_mut() {
            Some(captured) => captured.leases.extend(leases.cloned()),
            None => {
                let number = self.timeline.advance();
                for lease in leases {
                    lease.note_use(&self.timeline, number);
                }
            }
        }
    }

    #[inline]
    pub(crate) fn check_not_capturing(&self, operation: Operation) -> Result<()> {
        if self.captured.borrow().is_some() { Err(Error::Capturing { operation }) } else { Ok(()) }
    }

    /// Blocks until everything queued has run, and its puts, signals and atomics have landed.
    ///
    /// Not collective.
    ///
    /// # Errors
    /// The fatal error of a queued operation, or [`Error::Capturing`].
    #[inline]
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        let site = Location::caller();
        match &self.lane {
            Some(lane) if !lane.is_idle() => self.drain_noted(lane, site),
            _ => self.drain(site),
        }
    }

    /// Only a call that may wait pays for the journal.
    #[inline(never)]
    fn drain_noted(&self, lane: &Lane, site: Site) -> Result<()> {
        let _inside = lane.enter(Operation::Synchronize, site, About::Nothing);
        self.drain(site)
    }

    #[inline(always)]
    fn drain(&self, site: Site) -> Result<()> {
        let _span = self.world.span(Operation::Synchronize, site, || (About::Nothing, None));
        // A peer's failure is left to the backend, which may have a more precise error of its own.
        self.world.check_unfinished()?;
        self.check_not_capturing(Operation::Synchronize)?;
        self.world.escalate(self.stream.synchronize(site))?;
        self.timeline.note_landed(self.timeline.submitted());
        if self.world.has_dropped_private.load(Relaxed) {
            self.world.collect_private(site)?;
        }
        Ok(())
    }

    /// Queues an event, which is done once the work before it is locally complete.
    ///
    /// Not collective.
    ///
    /// # Errors
    /// [`Error::Capturing`].
    #[track_caller]
    pub fn record(&self) -> Result<Event> {
        let site = Location::caller();
        let _span = self.world.span(Operation::Event, site, || (About::Nothing, None));
        self.world.check()?;
        self.check_not_capturing(Operation::Event)?;
        let event = self.world.escalate(self.stream.record(site))?;
        Ok(Event { world: self.world.clone(), event })
    }

    /// Makes later work on this stream wait for `event`, which another stream of this PE recorded.
    ///
    /// Not collective.
    ///
    /// # Errors
    /// [`Error::OtherWorld`] or [`Error::Capturing`].
    #[track_caller]
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        let site = Location::caller();
        let _span = self.noted_span(Operation::Event, site, About::Nothing);
        self.world.check()?;
        self.world.check_owns(&event.world, "event")?;
        self.check_not_capturing(Operation::Event)?;
        self.world.escalate(self.stream.wait_event(&event.event, site))
    }

    /// The `cudaStream_t` or `hipStream_t`, for queueing kernels of your own; `None` with no GPU.
    /// It is valid while this handle lives.
    pub fn as_raw(&self) -> Option<*mut c_void> {
        self.stream.note_shared();
        self.stream.raw()
    }
}

/// Makes `calls` on an adopted stream that its owner may destroy at any other time, which is then allowed. All
/// calls on it must be made so.
///
/// It also gives an event for the end of the last visit that ran anything, unless that is known to be over. A visit
/// costs a quiet and an event, and counts as a change of stream.
///
/// # Errors
/// A fatal error.
#[track_caller]
pub fn visit<T>(
    stream: &mut PeStream,
    calls: impl FnOnce(&PeStream) -> T,
) -> Result<(T, Option<Event>)> {
    // The driver gives a destroyed stream's handle to a new one, even while the old one's work runs.
    stream.number = new_stream_id();
    stream.timeline.enter();
    let (outcome, world) = (calls(stream), &stream.world);
    let end = world.escalate(stream.timeline.leave(&*stream.stream, Location::caller()))?;
    Ok((outcome, end.map(|event| Event { world: world.clone(), event })))
}

impl Drop for PeStream {
    fn drop(&mut self) {
        self.timeline.note_handle_dropped();
        self.stream.disown();
    }
}

impl fmt::Debug for PeStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PeStream(of PE {})", self.world.rank)
    }
}

/// A point in a stream, from [`PeStream::record`]. It is no quiet: earlier puts need not have landed.
///
/// ```
/// anyshmem::mock::run(1, |pe| {
///     let (made, used) = (pe.alloc::<u32>(2)?, pe.alloc::<u32>(2)?);
///     let (producer, consumer) = (pe.stream()?, pe.stream()?);
///     producer.fill(&made, 7)?;
///     consumer.wait_event(&producer.record()?)?; // the host does not wait
///     consumer.copy(&used, &made)?;
///     consumer.synchronize()?;
///     assert_eq!(pe.to_vec(&used)?, [7, 7]);
///     Ok(())
/// });
/// ```
#[derive(Clone)]
pub struct Event {
    world: Arc<World>,
    event: Arc<dyn backend::Event>,
}

impl Event {
    /// Whether the stream has passed this point.
    ///
    /// # Errors
    /// A fatal error.
    #[track_caller]
    pub fn is_done(&self) -> Result<bool> {
        self.world.check()?;
        self.world.escalate(self.event.is_done(Location::caller()))
    }

    /// Blocks until the stream has passed this point.
    ///
    /// # Errors
    /// A fatal error.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        let site = Location::caller();
        let lane = self.world.lane(None);
        let _span = self.world.noted_span(
            lane.as_ref(),
            Operation::Synchronize,
            site,
            About::Nothing,
            || None,
        );
        self.world.check_unfinished()?;
        self.world.escalate(self.event.synchronize(site))
    }

    /// Waits for both events, and gives the time from `earlier` to this one, or zero if it came later.
    ///
    /// # Errors
    /// [`Error::OtherWorld`].
    #[track_caller]
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        self.world.check_owns(&earlier.world, "event")?;
        earlier.synchronize()?;
        self.synchronize()?;
        self.world.escalate(self.event.since(&*earlier.event))
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event(of PE {})", self.world.rank)
    }
}
