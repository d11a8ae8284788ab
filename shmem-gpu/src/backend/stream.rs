//! The driver's streams, events and graphs behind our traits.

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use shmem_api::backend::{
    AnyCollective, Argument, Event, Graph, Kernel, Message, Norm, Op, Place, Site, Timestamp, Turn,
};
use shmem_api::{Error, Grid, Operation, Result, Stream};

use super::stamped::Stamped;
use super::{Gpu, kernel};
use crate::failure::await_device;
use crate::vendor::{RawEvent, RawGraph, RawStream};

pub(super) struct GpuStream {
    gpu: Arc<Gpu>,
    raw: RawStream,
    is_adopted: bool,
    /// Whether the program has the vendor's handle, and so can capture the stream or wait for it without us.
    is_shared: AtomicBool,
}

impl GpuStream {
    pub fn create(gpu: &Arc<Gpu>) -> Result<Self> {
        gpu.recycler.destroy_streams_and_graphs(gpu.driver())?;
        let raw = gpu.driver().create_stream(false)?;
        Ok(Self { gpu: gpu.clone(), raw, is_adopted: false, is_shared: false.into() })
    }

    /// # Safety
    /// `raw` is a stream of this device, and is live until it is idle and disowned.
    pub unsafe fn adopt(gpu: &Arc<Gpu>, raw: RawStream) -> Self {
        let stream = Self { gpu: gpu.clone(), raw, is_adopted: true, is_shared: false.into() };
        stream.note_shared();
        stream
    }

    /// Keeps the heap in place while a collective is queued.
    #[inline]
    fn open_for_collective(&self) -> Result<impl Sized> {
        self.gpu.may_start_early_on.store(0, Relaxed);
        self.gpu.context.open()
    }

    /// A kernel that spun for this turn on another stream could keep a cooperative one before it from starting. So
    /// where only a kernel could wait for the turn's count, that first waits for an event.
    #[inline]
    fn end_of(&self, turn: Turn, site: Site) -> Result<Option<Arc<dyn Event>>> {
        let is_needed = !self.gpu.can_hold && self.gpu.may_run_cooperative.load(Relaxed);
        (is_needed && turn.closes && !turn.is_captured).then(|| self.record(site)).transpose()
    }

    /// These would ruin a capture of the program's.
    fn check_not_captured(&self, operation: Operation) -> Result<()> {
        self.owners_capture().map_or(Ok(()), |_| Err(Error::Capturing { operation }))
    }
}

impl Drop for GpuStream {
    fn drop(&mut self) {
        if !self.is_adopted {
            self.gpu.recycler.streams.lock().push(self.raw);
        }
    }
}

/// The object behind a handle, if this PE made it.
pub(super) fn own<'a, T: 'static>(
    object: &'a dyn Any,
    gpu: &Arc<Gpu>,
    owner: fn(&T) -> &Arc<Gpu>,
    what: &'static str,
) -> Result<&'a T> {
    let object = object.downcast_ref().filter(|object| Arc::ptr_eq(owner(object), gpu));
    object.ok_or(Error::OtherWorld { what })
}

// SAFETY: work runs in order on the driver's stream, and nothing is queued once the heap is gone. The raw
// stream is live for as long as `self`, which is all that the driver calls below need beyond their handles.
unsafe impl Stream for GpuStream {
    unsafe fn submit(&self, op: &Op, _: Site) -> Result<()> {
        let _open = self.gpu.context.open()?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.gpu.one_sided.submit(op, self.raw) }
    }

    unsafe fn submit_in_turn(
        &self,
        op: &Op,
        turn: Turn,
        site: Site,
    ) -> Result<Option<Arc<dyn Event>>> {
        let _open = self.open_for_collective()?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.gpu.collectives.submit_in_turn(op, turn, self.raw) }?;
        self.end_of(turn, site)
    }

    unsafe fn submit_any(
        &self,
        call: &AnyCollective,
        turn: Turn,
        site: Site,
    ) -> Result<Option<Arc<dyn Event>>> {
        let _open = self.open_for_collective()?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.gpu.collectives.submit_any(call, turn, self.raw) }?;
        self.end_of(turn, site)
    }

    unsafe fn submit_norm(
        &self,
        norm: &Norm,
        dst: Place,
        sums: (Place, usize),
        turn: Turn,
        site: Site,
    ) -> Result<Option<Arc<dyn Event>>> {
        let _open = self.open_for_collective()?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.gpu.collectives.submit_norm(norm, dst, sums, turn, self.raw) }?;
        self.end_of(turn, site)
    }

    unsafe fn submit_messages(&self, team: usize, batch: &[Message], _: Site) -> Result<()> {
        let (Gpu { context, messages, collectives, .. }, on) = (&*self.gpu, self.raw);
        let _open = context.open()?;
        // The typed layer cannot order the streams of a capture of the program's.
        let captured = if self.owners_capture().is_some() { batch } else { &[] };
        let orders = || captured.iter().map(|message| (team, Some(message.route)));
        // SAFETY: the caller's promise is the same.
        unsafe {
            orders().try_for_each(|order| collectives.turns.follow_in_capture(order, on))?;
            messages.submit(team, batch, on)?;
            orders().try_for_each(|order| collectives.turns.note_captured(order, on))
        }
    }

    unsafe fn await_turns(&self, team: usize, _: Site) -> Result<()> {
        let _open = self.gpu.context.open()?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.gpu.collectives.turns.await_all(team, self.raw) }
    }

    unsafe fn launch(
        &self,
        kernel: &Arc<dyn Kernel>,
        grid: &Grid,
        arguments: &[Argument],
        _: Site,
    ) -> Result<()> {
        let _open = self.gpu.context.open()?;
        // A collective admits the next kernel while it still needs its members' blocks, which that could crowd out.
        let stream = !self.raw.0;
        let is_clear = self.gpu.may_start_early_on.swap(stream, Relaxed) == stream;
        let grid = &if is_clear { *grid } else { grid.in_turn() };
        if grid.is_cooperative() {
            self.gpu.may_run_cooperative.store(true, Relaxed);
        }
        // SAFETY: the caller's promise is the same.
        unsafe {
            self.gpu.context.before_foreign_work(self.raw)?;
            kernel::launch(&self.gpu, &**kernel, grid, arguments, self.raw)
        }
    }

    fn synchronize(&self, _: Site) -> Result<()> {
        self.check_not_captured(Operation::Synchronize)?;
        // SAFETY: the stream is live.
        unsafe {
            self.gpu.context.open().and_then(|_open| self.gpu.one_sided.quiet(self.raw))?;
            await_device(&self.gpu.health, || self.gpu.driver().is_idle(self.raw))
        }
    }

    fn record(&self, _: Site) -> Result<Arc<dyn Event>> {
        self.check_not_captured(Operation::Event)?;
        let recycled = self.gpu.recycler.events.lock().pop();
        let raw = recycled.map_or_else(|| self.gpu.driver().create_event(), Ok)?;
        let event = GpuEvent { gpu: self.gpu.clone(), raw };
        // SAFETY: the stream is live, and events are never destroyed.
        unsafe { self.gpu.driver().record(event.raw, self.raw) }?;
        Ok(Arc::new(event))
    }

    fn begin_timing(&self, operation: Operation) -> Option<Arc<dyn Timestamp>> {
        let stamps = self.gpu.context.stamps.as_ref()?;
        // A framework's replay queues nothing through us, but must show.
        let slot = stamps.begin(self.raw, operation == Operation::Graph)?;
        Some(Arc::new(Stamped { gpu: self.gpu.clone(), slot, last_launch: None }))
    }

    fn end_timing(&self) -> Option<Arc<dyn Timestamp>> {
        let Gpu { context, .. } = &*self.gpu;
        // SAFETY: the stream is live.
        let (slot, last) = unsafe { context.stamps.as_ref()?.end(context, self.raw) }?;
        Some(Arc::new(Stamped { gpu: self.gpu.clone(), slot, last_launch: Some(last) }))
    }

    fn wait_event(&self, event: &Arc<dyn Event>, _: Site) -> Result<()> {
        self.check_not_captured(Operation::Event)?;
        let event = own(&**event, &self.gpu, |event: &GpuEvent| &event.gpu, "event")?;
        // SAFETY: the stream is live, and events are never destroyed.
        unsafe {
            self.gpu.context.before_foreign_work(self.raw)?;
            self.gpu.driver().wait_event(self.raw, event.raw)
        }
    }

    fn begin_capture(&self) -> Result<()> {
        self.check_not_captured(Operation::Graph)?;
        // The null, legacy and per-thread default streams have the handles 0, 1 and 2.
        if self.raw.0 < 2 {
            let reason = "the default stream cannot be captured; use `Pe::stream`";
            return Err(self.gpu.context.unsupported(Operation::Graph, reason));
        }
        self.gpu.recycler.destroy_streams_and_graphs(self.gpu.driver())?;
        // SAFETY: the stream is live.
        unsafe { self.gpu.driver().begin_capture(self.raw) }
    }

    fn end_capture(&self) -> Result<Arc<dyn Graph>> {
        // SAFETY: the stream is live.
        let raw = unsafe { self.gpu.driver().end_capture(self.raw) }?;
        Ok(Arc::new(GpuGraph { gpu: self.gpu.clone(), raw }))
    }

    unsafe fn replay(&self, graph: &Arc<dyn Graph>, _: Site) -> Result<()> {
        self.check_not_captured(Operation::Graph)?;
        let _open = self.gpu.context.open()?;
        let graph = own(&**graph, &self.gpu, |graph: &GpuGraph| &graph.gpu, "graph")?;
        // SAFETY: the stream and the graph are live, and the caller vouches for the graph's memory.
        unsafe {
            self.gpu.context.before_foreign_work(self.raw)?;
            self.gpu.driver().launch_graph(graph.raw, self.raw)
        }
    }

    fn owners_capture(&self) -> Option<u64> {
        // SAFETY: the stream is live.
        let ask = || unsafe { self.gpu.driver().capture_id(self.raw) };
        self.is_shared.load(Relaxed).then(ask)?.ok()?
    }

    fn note_shared(&self) {
        self.is_shared.store(true, Relaxed);
        self.gpu.may_run_cooperative.store(true, Relaxed);
        self.gpu.health.first.hold_failed_streams();
    }

    fn raw(&self) -> Option<*mut c_void> {
        Some(std::ptr::with_exposed_provenance_mut(self.raw.0))
    }
}

struct GpuEvent {
    gpu: Arc<Gpu>,
    raw: RawEvent,
}

impl GpuEvent {
    fn is_passed(&self) -> Result<bool> {
        // SAFETY: events are never destroyed.
        unsafe { self.gpu.driver().is_done(self.raw) }
    }
}

impl Event for GpuEvent {
    fn is_done(&self, _: Site) -> Result<bool> {
        // In this order, because a failure lets the stream run through to the event.
        let passed = self.is_passed()?;
        self.gpu.health.status().map(|()| passed)
    }

    fn synchronize(&self, _: Site) -> Result<()> {
        await_device(&self.gpu.health, || self.is_passed())
    }

    fn since(&self, earlier: &dyn Event) -> Result<Duration> {
        let earlier = own(earlier, &self.gpu, |event: &Self| &event.gpu, "event")?;
        // SAFETY: events are never destroyed.
        unsafe { self.gpu.driver().elapsed(earlier.raw, self.raw) }
    }
}

impl Drop for GpuEvent {
    fn drop(&mut self) {
        self.gpu.recycler.events.lock().push(self.raw);
    }
}

struct GpuGraph {
    gpu: Arc<Gpu>,
    raw: RawGraph,
}

impl Graph for GpuGraph {}

impl Drop for GpuGraph {
    fn drop(&mut self) {
        self.gpu.recycler.graphs.lock().push(self.raw);
    }
}
