//! The backend contract for streams, events and graphs, as calls into the engine.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use shmem_api::backend::{
    self, AnyCollective, Argument, Event, Graph, Kernel, Message, Op, Place, Site,
};
use shmem_api::{Error, Grid, Operation, Result, Stream};

use super::NAME;
use super::engine::{Engine, Turn};
use super::memory::{Chosen, Span};
use super::model::Call;
use super::model::footprint::PER_RECORD;
use super::model::hosts::Want;
use super::model::streams::{Marker, Work};
use super::worker::Vouched;
use crate::runner::{Heaps, Launch};

pub(super) struct CheckStream {
    pub engine: Arc<Engine>,
    pub pe: usize,
    pub id: usize,
    captured: Mutex<Option<Recording>>,
}

#[derive(Default)]
struct Recording(Vec<(Work, Call)>);

impl Graph for Recording {}

impl CheckStream {
    pub fn new(engine: &Arc<Engine>, pe: usize) -> Self {
        let id = engine.lock().world.add_stream(pe);
        Self { engine: engine.clone(), pe, id, captured: Mutex::default() }
    }

    fn call(&self, operation: Operation, site: Site) -> Call {
        Call { stream: Some(self.id), ..Call::host(self.pe, operation, site) }
    }

    /// Queueing lets nobody else run: that would only be the same as a slower stream.
    fn issue(&self, work: Work, call: Call) -> Result<()> {
        self.issue_in(&mut self.engine.enter(call)?, work, call)
    }

    fn issue_in(&self, turn: &mut Turn, work: Work, call: Call) -> Result<()> {
        let call = Call { thread: turn.call.thread, ..call };
        let issued = turn.issue(self.id, work, call);
        turn.check(issued)
    }

    fn issue_or_capture(&self, work: Work, call: Call) -> Result<()> {
        if let Some(Recording(recorded)) = &mut *self.captured.lock() {
            let doubling =
                if recorded.len() < recorded.capacity() { 0 } else { size_of_val(&recorded[..]) };
            let mut turn = self.engine.enter_uncounted(call)?;
            let afforded = turn.afford(PER_RECORD + doubling, call);
            turn.check(afforded)?;
            recorded.push((work, call));
            return Ok(());
        }
        self.issue(work, call)
    }
}

impl Drop for CheckStream {
    fn drop(&mut self) {
        self.engine.lock().world.hosts[self.pe].closed_streams.push(self.id);
    }
}

// SAFETY: operations run under the engine's one lock, and none runs once the world has ended. After a
// failure, no event says that it is done.
unsafe impl Stream for CheckStream {
    #[deny(clippy::wildcard_enum_match_arm)]
    unsafe fn submit(&self, op: &Op, site: Site) -> Result<()> {
        let mut operation = op.operation();
        let work = match *op {
            // SAFETY: the caller keeps both places allocated until the copy has run.
            Op::Copy { dst, src, bytes, .. } => unsafe {
                Work::Copy { dst: Span::at(dst, bytes), src: Span::at(src, bytes) }
            },
            Op::PutFrom(src, put, signal) => {
                // SAFETY: the caller keeps the place allocated until the transfer is locally complete.
                Work::PutFrom(unsafe { Span::at(src, put.bytes) }, put, signal)
            }
            Op::GetInto(dst, get) => {
                // SAFETY: likewise.
                let dst = unsafe { Span::at(dst, get.bytes) };
                Work::Copy { dst, src: Span::heap(get.pe, get.src, get.bytes) }
            }
            Op::Collective(collective) => {
                // A sync can stand in for another collective.
                operation = collective.signature.operation().unwrap_or(operation);
                Work::Op(*op)
            }
            Op::Put(..) | Op::Get(_) | Op::Signal(_) | Op::Atomic(..) | Op::Wait(..) => {
                Work::Op(*op)
            }
            Op::Fence | Op::Quiet | Op::Fill { .. } => Work::Op(*op),
            _ => {
                let reason = "it has no model of this operation".into();
                return Err(Error::Unsupported { backend: NAME, operation, reason });
            }
        };
        self.issue_or_capture(work, self.call(operation, site))
    }

    unsafe fn submit_any(
        &self,
        any: &AnyCollective,
        turn: backend::Turn,
        site: Site,
    ) -> Result<Option<Arc<dyn Event>>> {
        let size = {
            let world = &self.engine.lock().world;
            world.teams[world.hosts[self.pe].teams[&any.call.team]].members.len()
        };
        // SAFETY: the caller keeps the memory allocated until the collective has run.
        let chosen = Arc::new(unsafe { Chosen::new(any, size) });
        self.issue_or_capture(Work::Any(chosen), self.call(any.operation(), site))?;
        (!turn.is_captured).then(|| self.record_turn(site)).transpose()
    }

    unsafe fn submit_messages(&self, team: usize, batch: &[Message], site: Site) -> Result<()> {
        // SAFETY: the caller keeps the memory allocated until the batch has run.
        let spans =
            batch.iter().map(|it| (*it, unsafe { Span::at(it.place, it.envelope.bytes()) }));
        let call = self.call(Message::operation(batch), site);
        self.issue_or_capture(Work::Messages(team, spans.collect()), call)
    }

    unsafe fn launch(
        &self,
        kernel: &Arc<dyn Kernel>,
        grid: &Grid,
        arguments: &[Argument],
        site: Site,
    ) -> Result<()> {
        let (engine, rank) = (&self.engine, self.pe);
        let bases = (0..engine.settings.pes).map(|pe| engine.base(rank, pe).unwrap_or(0)).collect();
        let (capacity, wall_limit) = {
            let control = engine.lock();
            (control.world.memory.capacity(), control.options.wall_limit)
        };
        let launch = Launch::new(
            kernel,
            grid,
            arguments,
            Heaps::new(rank, engine.neighbourhoods[rank].host.clone(), bases, capacity),
        )?;
        let private = arguments.iter().filter_map(|argument| match *argument {
            Argument::Pointer(Place::Private { address }) => Some(address),
            _ => None,
        });
        // SAFETY: the caller vouches for the kernel, and keeps its memory until it has run. The model
        // resumes no block that has private memory of a PE that has failed.
        let launch = unsafe { Vouched::new(launch, private.collect(), wall_limit) };
        self.issue_or_capture(Work::Launch(Arc::new(launch)), self.call(Operation::Kernel, site))
    }

    fn synchronize(&self, site: Site) -> Result<()> {
        let (call, marker) = (self.call(Operation::Synchronize, site), Marker::default());
        let mut turn = self.engine.enter(call)?;
        self.issue_in(&mut turn, Work::Op(Op::Quiet), call)?;
        self.issue_in(&mut turn, Work::Record(marker.clone()), call)?;
        turn.block(Want::Event(marker))?;
        turn.streams[self.id].unsettled.clear();
        Ok(())
    }

    fn record(&self, site: Site) -> Result<Arc<dyn Event>> {
        let (engine, marker) = (self.engine.clone(), Marker::default());
        self.issue(Work::Record(marker.clone()), self.call(Operation::Event, site))?;
        Ok(Arc::new(Recorded { engine, pe: self.pe, marker, ends_turn: false }))
    }

    fn record_turn(&self, _: Site) -> Result<Arc<dyn Event>> {
        let (engine, marker) = (self.engine.clone(), self.engine.lock().world.mark(self.id));
        Ok(Arc::new(Recorded { engine, pe: self.pe, marker, ends_turn: true }))
    }

    fn record_landing(&self, _: Site) -> Result<Arc<dyn Event>> {
        let count = self.engine.lock().world.streams[self.id].issued;
        Ok(Arc::new(Landed { engine: self.engine.clone(), pe: self.pe, stream: self.id, count }))
    }

    fn wait_event(&self, event: &Arc<dyn Event>, site: Site) -> Result<()> {
        let event: &Recorded = downcast(&**event, "event")?;
        if event.ends_turn {
            let (call, work) =
                (self.call(Operation::Synchronize, site), Work::Follow(event.marker.clone()));
            return self.issue_in(&mut self.engine.enter_uncounted(call)?, work, call);
        }
        self.issue(Work::Await(event.marker.clone()), self.call(Operation::Event, site))
    }

    fn begin_capture(&self) -> Result<()> {
        *self.captured.lock() = Some(Recording::default());
        Ok(())
    }

    fn end_capture(&self) -> Result<Arc<dyn Graph>> {
        Ok(Arc::new(self.captured.lock().take().unwrap_or_default()))
    }

    unsafe fn replay(&self, graph: &Arc<dyn Graph>, site: Site) -> Result<()> {
        let Recording(recorded) = downcast(&**graph, "graph")?;
        let mut turn = self.engine.enter(self.call(Operation::Graph, site))?;
        for (work, call) in recorded {
            self.issue_in(&mut turn, work.clone(), Call { replay: Some(site), ..*call })?;
        }
        Ok(())
    }
}

fn downcast<'a, T: Any>(object: &'a dyn Any, what: &'static str) -> Result<&'a T> {
    object.downcast_ref().ok_or(Error::OtherWorld { what })
}

struct Recorded {
    engine: Arc<Engine>,
    pe: usize,
    marker: Marker,
    /// Then the program did not make it, so it counts as no call and appears in no report.
    ends_turn: bool,
}

impl Event for Recorded {
    fn is_done(&self, site: Site) -> Result<bool> {
        let call = Call::host(self.pe, Operation::Event, site);
        let mut turn = self.engine.enter(call)?;
        turn.block(Want::Turn)?;
        let call = turn.call;
        let is_done = turn.has_passed(&self.marker, call);
        if !is_done {
            turn.note_fruitless(call, self.pe);
        }
        Ok(is_done)
    }

    fn synchronize(&self, site: Site) -> Result<()> {
        let call = Call::host(self.pe, Operation::Event, site);
        self.engine.enter(call)?.block(Want::Event(self.marker.clone())).map(drop)
    }

    fn since(&self, earlier: &dyn Event) -> Result<Duration> {
        let time = |event: &Self| event.marker.get().map(|(_, time)| *time);
        let times = time(self).zip(time(downcast(earlier, "event")?));
        Ok(times.map_or(Duration::ZERO, |(this, earlier)| this.saturating_duration_since(earlier)))
    }
}

/// An event of the allocator's. It is no operation on the stream, and nobody learns anything from it,
/// so it cannot hide a missing quiet.
struct Landed {
    engine: Arc<Engine>,
    pe: usize,
    stream: usize,
    count: u64,
}

impl Landed {
    fn wait(&self, limit: Option<Duration>, site: Site) -> Result<()> {
        let mut turn = self.engine.enter_uncounted(Call::host(self.pe, Operation::Free, site))?;
        let deadline = limit.map(|limit| turn.deadline_after(limit));
        turn.block(Want::Drained(self.stream, self.count, deadline)).map(drop)
    }
}

impl Event for Landed {
    fn is_done(&self, _: Site) -> Result<bool> {
        let control = self.engine.lock();
        control.status(self.pe).map(|()| control.world.streams[self.stream].has_landed(self.count))
    }

    fn synchronize(&self, site: Site) -> Result<()> {
        self.wait(None, site)
    }

    fn synchronize_within(&self, limit: Duration, site: Site) -> Result<bool> {
        self.wait(Some(limit), site).and_then(|()| self.is_done(site))
    }

    fn since(&self, _: &dyn Event) -> Result<Duration> {
        Ok(Duration::ZERO)
    }
}
