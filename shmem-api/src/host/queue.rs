//! Streams as queues on the host.
//!
//! Whichever thread is at hand runs the work. On an idle stream, a short operation that need not wait
//! runs inside the call that submits it. A host that synchronizes runs the queue itself, and a worker
//! thread runs the rest.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::any_memory::on_own_heap;
use super::backlog::Backlog;
use super::engine::Engine;
use super::event::{HostEvent, Pending};
use super::{Lock, Transport};
use crate::backend::{
    AnyCollective, Argument, Event, Graph, Kernel, Message, Norm, Op, Place, Progress, Site,
    Timestamp, Transfer, Turn,
};
use crate::internal::{Normaliser, Prepared, wait_hook};
use crate::{Error, Grid, Operation, Result, Stream};

/// Up to this many bytes, moving them costs less than handing them to another thread.
const SHORT: usize = 64 << 10;

/// While the host keeps running the queue itself, the worker looks in this often instead of being woken
/// for each operation, which would cost the host a system call.
const LOOK_IN: Duration = Duration::from_millis(1);

/// After this many looks at one operation, a system call is nothing beside it, and the worker sleeps.
const MOST_LOOKS: u32 = 8;

/// A full stream that finishes nothing for this long is taken to be waiting for its own host.
const STUCK_AFTER: Duration = Duration::from_secs(5);

enum Item {
    Op(Op),
    /// This and the next are boxed so that they make no other item larger.
    Any(Box<AnyCollective>),
    Norm(Box<(Norm, Place, (Place, usize))>),
    /// With their team's slot.
    Messages(usize, Box<[Message]>),
    Launch(Arc<dyn Prepared>),
    Replay(Arc<Recording>),
    WaitFor(Arc<dyn Event>, Site),
}

struct State<T> {
    items: Backlog<Item>,
    /// How many items have run.
    finished: u64,
    events: Pending<T>,
    /// Whether some thread is running an item that it took from `items`.
    running: bool,
    /// Whether the worker will see new work without being woken.
    is_watched: bool,
    /// Threads that wait for the one that is running to finish.
    waiting: Vec<Thread>,
    /// Whether anything was queued since the worker last looked.
    fresh: bool,
    closed: bool,
    capture: Option<Backlog<Item>>,
}

type Locked<'a, T> = spin::mutex::SpinMutexGuard<'a, State<T>>;

/// Unlocks, and then wakes whoever can go on: a thread woken sooner could take this one's core, and find
/// the lock held. A second waiter is rare, and is woken sooner so that the list keeps its allocation.
#[inline]
fn release<T>(mut state: Locked<T>) {
    if !state.running
        && let Some(last) = state.waiting.pop()
    {
        state.waiting.drain(..).for_each(|other| other.unpark());
        drop(state);
        last.unpark();
    }
}

impl<T> State<T> {
    fn new() -> Self {
        let (items, finished, events, waiting, capture) = Default::default();
        let (running, is_watched, fresh, closed) = Default::default();
        Self { items, finished, events, running, is_watched, waiting, fresh, closed, capture }
    }

    fn is_idle(&self) -> bool {
        !self.running && self.items.is_empty()
    }
}

pub(super) struct Queue<T> {
    pub engine: Arc<Engine<T>>,
    state: Lock<State<T>>,
    /// Whether the state is idle with no capture. It changes under the lock, and spares calls taking it.
    is_clear: AtomicBool,
    /// How many items were queued. It too changes under the lock.
    pushed: AtomicU64,
    worker: OnceLock<Thread>,
    progress: OnceLock<Arc<dyn Progress>>,
}

impl<T> Queue<T> {
    #[inline]
    fn note_if_clear(&self, state: &State<T>) {
        self.is_clear.store(state.is_idle() && state.capture.is_none(), Release);
    }

    pub fn wake_worker(&self) {
        if let Some(worker) = self.worker.get() {
            worker.unpark();
        }
    }
}

impl<T: Transport> Queue<T> {
    #[inline(always)]
    fn push<'a>(self: &'a Arc<Self>, mut state: Locked<'a, T>, item: Item) -> Result<()> {
        if self.worker.get().is_none() {
            self.start_worker()?;
        }
        if state.items.is_full() {
            state = self.make_room(state)?;
        }
        state.fresh = true;
        self.is_clear.store(false, Relaxed);
        state.items.push(item);
        let pushed = self.pushed.load(Relaxed) + 1;
        self.pushed.store(pushed, Relaxed);
        self.progress.get().inspect(|progress| progress.queued(pushed));
        if !std::mem::replace(&mut state.is_watched, true) {
            drop(state);
            self.wake_worker();
        }
        Ok(())
    }

    #[inline(always)]
    fn note_turn(self: &Arc<Self>, turn: Turn) {
        if turn.closes && !turn.is_captured && !self.is_clear.load(Acquire) {
            let (last, address) = (&self.engine.last_turns[turn.team], Arc::as_ptr(self).addr());
            if last.address.load(Relaxed) != address {
                *last.queue.lock() = Arc::downgrade(self);
                last.address.store(address, Relaxed);
            }
            last.count.store(self.pushed.load(Relaxed), Relaxed);
        }
    }

    /// An event for the first `count` items, unless they have all run.
    fn event_after(self: &Arc<Self>, count: u64) -> Option<Arc<HostEvent<T>>> {
        let mut state = self.state.lock();
        if state.finished < count { Some(state.events.add(self.clone(), count)) } else { None }
    }

    /// An event after all that has been pushed.
    #[inline]
    fn event(self: &Arc<Self>) -> Arc<HostEvent<T>> {
        let is_busy = !self.is_clear.load(Acquire);
        let pending = is_busy.then(|| self.event_after(self.pushed.load(Relaxed))).flatten();
        pending.unwrap_or_else(|| HostEvent::passed(self.clone()))
    }

    /// At the limit, holds the host back to the stream's pace.
    #[cold]
    fn make_room<'a>(&'a self, mut state: Locked<'a, T>) -> Result<Locked<'a, T>> {
        let start = Instant::now();
        while state.items.is_full()
            && let Err(limit) = state.items.extend()
        {
            if start.elapsed() > STUCK_AFTER {
                let (pe, queued) = (self.engine.rank, state.items.len());
                return Err(Error::QueueFull { pe, queued, limit, after: STUCK_AFTER });
            }
            drop(state);
            thread::sleep(LOOK_IN);
            self.engine.status()?;
            state = self.state.lock();
        }
        Ok(state)
    }

    #[inline(always)]
    fn enqueue(self: &Arc<Self>, item: Item) -> Result<()> {
        let mut state = self.state.lock();
        let Some(captured) = &mut state.capture else { return self.push(state, item) };
        if captured.is_full() {
            captured.extend().map_err(|limit| capture_is_full(captured.len(), limit))?;
        }
        captured.push(item);
        Ok(())
    }

    /// # Safety
    /// As for [`Stream::submit`].
    #[inline(always)]
    unsafe fn run_or_enqueue(self: &Arc<Self>, op: &Op) -> Result<()> {
        if self.is_clear.load(Acquire) {
            // SAFETY: the caller keeps what the operation names allocated.
            unsafe {
                match op {
                    Op::Collective(call) if self.engine.begin_collective(call) => return Ok(()),
                    _ if is_short(op) => return self.engine.execute(op),
                    _ => {}
                }
            }
        }
        self.enqueue(Item::Op(*op))
    }

    /// # Safety
    /// As for [`Stream::submit`].
    #[inline(never)]
    unsafe fn submit_out_of_line(self: &Arc<Self>, op: &Op) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.run_or_enqueue(op) }
    }

    #[inline(never)]
    fn run_or_await_all(&self) {
        let mut state = self.state.lock();
        while !state.is_idle() {
            if state.running {
                let me = thread::current();
                if state.waiting.iter().all(|other| other.id() != me.id()) {
                    state.waiting.push(me);
                }
                drop(state);
                if !wait_hook::nap() {
                    thread::park();
                }
                state = self.state.lock();
            } else {
                state = self.drain(state);
            }
        }
        release(state);
    }

    #[cold]
    fn start_worker(self: &Arc<Self>) -> Result<()> {
        let (queue, name) = (self.clone(), format!("PE {} stream", self.engine.rank));
        let worker =
            thread::Builder::new().name(name).spawn(move || queue.work()).map_err(|error| {
                Error::Vendor { call: "starting a stream's thread", message: error.to_string() }
            })?;
        self.worker.get_or_init(|| worker.thread().clone());
        Ok(())
    }

    fn work(&self) {
        let mut looks = 0;
        loop {
            let mut state = self.state.lock();
            let ran = !state.running && !state.items.is_empty();
            if ran {
                state = self.drain(state);
            }
            let is_over = state.closed && state.is_idle();
            let fresh = std::mem::take(&mut state.fresh);
            looks = if fresh { 0 } else { looks + 1 };
            // Having had to run the work suggests that the host will not run the next either.
            let watches = fresh && !ran || state.running && looks < MOST_LOOKS;
            state.is_watched = watches;
            release(state);
            if is_over {
                return;
            }
            if watches { thread::park_timeout(LOOK_IN) } else { thread::park() }
        }
    }

    /// The caller must [`release`] the result.
    #[inline]
    fn drain<'a>(&'a self, mut state: Locked<'a, T>) -> Locked<'a, T> {
        state.running = true;
        while let Some(item) = state.items.pop() {
            drop(state);
            let ran = catch_unwind(AssertUnwindSafe(|| self.run(&item))).unwrap_or_else(|panic| {
                Err(Error::Panicked {
                    pe: self.engine.rank,
                    message: crate::error::text_of(&*panic),
                })
            });
            if let Err(error) = ran {
                self.engine.fail(&error);
            }
            drop(item);
            state = self.state.lock();
            let State { finished, events, .. } = &mut *state;
            *finished += 1;
            self.progress.get().inspect(|progress| progress.finished(*finished));
            events.pass(*finished);
        }
        state.running = false;
        self.note_if_clear(&state);
        state
    }

    fn run(&self, item: &Item) -> Result<()> {
        let engine = &*self.engine;
        match item {
            // SAFETY: whoever queued the operation keeps what it names allocated until it has run.
            Item::Op(op) => engine.status().and_then(|()| unsafe { engine.execute(op) }),
            // SAFETY: likewise.
            Item::Any(any) => engine.status().and_then(|()| unsafe { engine.collective(&**any) }),
            Item::Norm(arguments) => {
                let (norm, dst, sums) = **arguments;
                engine.status()?;
                // SAFETY: likewise.
                unsafe { Normaliser::default().run(&mut &*engine, &norm, dst, sums) }?;
                engine.transport.quiet()
            }
            Item::Messages(team, batch) => {
                // SAFETY: likewise.
                engine.status().and_then(|()| unsafe { engine.pass_messages(*team, batch) })
            }
            // SAFETY: whoever queued the launch vouches for it in the same way.
            Item::Launch(launch) => unsafe { launch.run(engine) },
            Item::Replay(recording) => recording.0.iter().try_for_each(|item| self.run(item)),
            Item::WaitFor(event, site) => event.synchronize(site),
        }
    }
}

#[cold]
fn capture_is_full(captured: usize, limit: &str) -> Error {
    let reason = format!(
        "the capture holds {captured} operations, which is all that {limit} allows; capture fewer, \
         and replay them more often"
    );
    Error::invalid(Operation::Graph, reason)
}

fn is_short(op: &Op) -> bool {
    match *op {
        Op::Put(transfer, _) | Op::Get(transfer) => transfer.bytes * transfer.rows <= SHORT,
        Op::PutFrom(_, transfer, _) | Op::GetInto(_, transfer) => transfer.bytes <= SHORT,
        Op::Copy { bytes, .. } => bytes <= SHORT,
        Op::Fill { count, width, .. } => count * width <= SHORT,
        Op::Signal(_) | Op::Atomic(..) | Op::Fence | Op::Quiet => true,
        Op::Wait(..) | Op::Collective(_) => false,
    }
}

/// Where a team's last turn ends, of those that did not run at once: a queue, and a count of its items.
/// A team's turns are queued one after another, which orders the accesses.
pub(super) struct LastTurn<T> {
    queue: Lock<Weak<Queue<T>>>,
    /// That of `queue`. It spares the lock while a team stays on one stream.
    address: AtomicUsize,
    count: AtomicU64,
}

impl<T> Default for LastTurn<T> {
    fn default() -> Self {
        Self { queue: Lock::default(), address: 0.into(), count: 0.into() }
    }
}

pub(super) struct HostStream<T>(Arc<Queue<T>>);

impl<T> HostStream<T> {
    pub fn new(engine: Arc<Engine<T>>) -> Self {
        let (state, is_clear, worker) = (Lock::new(State::new()), true.into(), OnceLock::new());
        let (pushed, progress) = Default::default();
        Self(Arc::new(Queue { engine, state, is_clear, pushed, worker, progress }))
    }
}

impl<T> Drop for HostStream<T> {
    fn drop(&mut self) {
        self.0.state.lock().closed = true;
        self.0.wake_worker();
    }
}

// SAFETY: operations run in order, through a transport that tolerates races, and an event is passed
// only once everything before it has returned.
unsafe impl<T: Transport> Stream for HostStream<T> {
    unsafe fn submit(&self, op: &Op, _: Site) -> Result<()> {
        let engine = &self.0.engine;
        // SAFETY: the caller keeps what the operation names allocated.
        unsafe {
            match op {
                // The commonest operation is spared the frames of the general path.
                Op::Put(put @ Transfer { rows: 1, bytes: ..=SHORT, .. }, None)
                    if self.0.is_clear.load(Acquire) =>
                {
                    engine.transport.copy((put.pe, put.dst), (engine.rank, put.src), put.bytes)
                }
                _ => self.0.submit_out_of_line(op),
            }
        }
    }

    unsafe fn submit_in_turn(
        &self,
        op: &Op,
        turn: Turn,
        _: Site,
    ) -> Result<Option<Arc<dyn Event>>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.run_or_enqueue(op) }?;
        self.0.note_turn(turn);
        Ok(None)
    }

    unsafe fn submit_any(
        &self,
        any: &AnyCollective,
        turn: Turn,
        site: Site,
    ) -> Result<Option<Arc<dyn Event>>> {
        let queue = &self.0;
        if let Some(call) = on_own_heap(any, queue.engine.rank) {
            // SAFETY: it names the same memory.
            return unsafe { self.submit_in_turn(&Op::Collective(call), turn, site) };
        }
        // SAFETY: the caller's promise is the same.
        if !(queue.is_clear.load(Acquire) && unsafe { queue.engine.begin_collective(any) }) {
            queue.enqueue(Item::Any(Box::new(any.clone())))?;
            queue.note_turn(turn);
        }
        Ok(None)
    }

    unsafe fn submit_norm(
        &self,
        norm: &Norm,
        dst: Place,
        sums: (Place, usize),
        turn: Turn,
        _: Site,
    ) -> Result<Option<Arc<dyn Event>>> {
        self.0.enqueue(Item::Norm(Box::new((*norm, dst, sums))))?;
        self.0.note_turn(turn);
        Ok(None)
    }

    unsafe fn submit_messages(&self, team: usize, batch: &[Message], _: Site) -> Result<()> {
        self.0.enqueue(Item::Messages(team, batch.into()))
    }

    unsafe fn await_turns(&self, team: usize, site: Site) -> Result<()> {
        let last = &self.0.engine.last_turns[team];
        // A queue's worker keeps it alive for as long as it has work.
        let queue = last.queue.lock().upgrade();
        let end = queue.and_then(|queue| queue.event_after(last.count.load(Relaxed)));
        end.map_or(Ok(()), |end| self.wait_event(&(end as _), site))
    }

    unsafe fn launch(
        &self,
        kernel: &Arc<dyn Kernel>,
        grid: &Grid,
        arguments: &[Argument],
        _: Site,
    ) -> Result<()> {
        let engine = &self.0.engine;
        let sync_count = |slot| Ok(engine.slot(slot)?.kernel_syncs);
        let launch = engine.kernels()?.prepare(kernel, grid, arguments, &sync_count)?;
        self.0.enqueue(Item::Launch(launch))
    }

    fn synchronize(&self, _: Site) -> Result<()> {
        if !self.0.is_clear.load(Acquire) {
            self.0.run_or_await_all();
        }
        self.0.engine.status()?;
        self.0.engine.transport.quiet()
    }

    fn record(&self, _: Site) -> Result<Arc<dyn Event>> {
        Ok(self.0.event())
    }

    fn begin_timing(&self, _: Operation) -> Option<Arc<dyn Timestamp>> {
        Some(self.0.event())
    }

    fn end_timing(&self) -> Option<Arc<dyn Timestamp>> {
        Some(self.0.event())
    }

    fn wait_event(&self, event: &Arc<dyn Event>, site: Site) -> Result<()> {
        if event.is_done(site)? {
            return Ok(());
        }
        self.0.push(self.0.state.lock(), Item::WaitFor(event.clone(), site))
    }

    fn report_to(&self, progress: Arc<dyn Progress>) -> bool {
        self.0.progress.set(progress).is_ok()
    }

    fn begin_capture(&self) -> Result<()> {
        let mut state = self.0.state.lock();
        state.capture = Some(Backlog::default());
        self.0.note_if_clear(&state);
        Ok(())
    }

    fn end_capture(&self) -> Result<Arc<dyn Graph>> {
        let mut state = self.0.state.lock();
        let captured = state.capture.take().unwrap_or_default();
        self.0.note_if_clear(&state);
        Ok(Arc::new(Recording(captured)))
    }

    unsafe fn replay(&self, graph: &Arc<dyn Graph>, _: Site) -> Result<()> {
        let graph: Arc<dyn Any + Send + Sync> = graph.clone();
        let recording = graph.downcast().map_err(|_| Error::OtherWorld { what: "graph" })?;
        self.0.push(self.0.state.lock(), Item::Replay(recording))
    }
}

struct Recording(Backlog<Item>);

impl Graph for Recording {}
