//! Streams: each is a timeline of its own, which runs one queued operation per step.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use shmem_api::backend::{self, CollectiveKind, Op, SignalUpdate, Transfer};
use shmem_api::{Cmp, Operation};

use super::footprint::PER_RECORD;
use super::launches::Progress;
use super::network::{Fetcher, Message, Outbox, Source};
use super::order::{Clock, Epoch, Point};
use super::schedule::Task;
use super::shadow::Mode;
use super::{Call, Checked, Span, Waiting, World};
use crate::check::memory::Chosen;
use crate::check::worker::Vouched;

/// How many of a stream's synchronizing operations are kept to explain a race.
const TRAIL: usize = 256;

/// How many of the streams that were dropped last are tried for a clock component.
const RECENTLY_CLOSED: usize = 64;

/// An event: once its stream has passed it, what the stream knew then, and when that was.
pub type Marker = Arc<OnceLock<(Clock, Instant)>>;

#[derive(Clone)]
pub enum Work {
    /// An operation that names only heaps.
    Op(Op),
    /// A collective on any memory.
    Any(Arc<Chosen>),
    Copy {
        dst: Span,
        src: Span,
    },
    /// A batch, with its team's slot.
    Messages(usize, Arc<[(backend::Message, Span)]>),
    PutFrom(Span, Transfer, Option<SignalUpdate>),
    Launch(Arc<Vouched>),
    Record(Marker),
    Await(Marker),
    /// The same, where the typed layer keeps a team's collectives, or a route's messages, in order.
    Follow(Marker),
}

/// What a stream that is asleep waits for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Awaited {
    /// A change of a word that leaves at least this in it.
    Signal { pe: usize, offset: usize, least: u64 },
    /// All that this stream has sent.
    Landings(usize),
    /// The marker at this address.
    Marker(usize),
}

impl Awaited {
    fn marker(marker: &Marker) -> Self {
        Self::Marker(Arc::as_ptr(marker).addr())
    }
}

pub struct Queued {
    pub work: Work,
    pub call: Call,
    /// What the host knew when it issued this.
    issuer: Clock,
    /// Passed when this completes.
    marker: Option<Marker>,
}

pub struct Stream {
    /// Its number among its PE's streams.
    pub number: usize,
    pub actor: u32,
    pub queue: VecDeque<Queued>,
    /// The progress of the first operation, if that is a wait.
    pub waiting: Option<Waiting>,
    /// The same, if it is a launch.
    pub progress: Option<Progress>,
    /// Those of its blocks. Each launch starts after the last has ended, and so can use them again.
    pub(super) block_actors: Vec<Vec<u32>>,
    /// What the fences of its kernels have covered.
    pub(super) fenced: Clock,
    pub issued: u64,
    pub(super) outbox: Outbox,
    /// The work that has run since the host last synchronized this stream.
    pub unsettled: Vec<(Call, Point)>,
    /// Recent operations that a program might mistake for a quiet.
    pub trail: VecDeque<(Call, Epoch)>,
}

impl Stream {
    /// Whether the first `count` operations have run, and nothing is in flight.
    pub fn has_landed(&self, count: u64) -> bool {
        self.outbox.in_flight == 0 && self.issued - self.queue.len() as u64 >= count
    }
}

impl World {
    pub fn add_stream(&mut self, pe: usize) -> usize {
        // A stream that starts after another has ended can carry on its clock component, which keeps
        // clocks short in a program that makes a stream per call.
        let host = &mut self.hosts[pe];
        let known = self.order.clock(host.actors[0]).clone();
        let ended = (0..host.closed_streams.len()).rev().take(RECENTLY_CLOSED).find(|&index| {
            let old = &self.streams[host.closed_streams[index]];
            old.has_landed(old.issued) && known.knows(self.order.now(old.actor))
        });
        let (actor, block_actors) = match ended {
            Some(index) => {
                let old = &mut self.streams[host.closed_streams.remove(index)];
                (old.queue, old.outbox.channels) = Default::default();
                old.unsettled.shrink_to_fit();
                (old.actor, std::mem::take(&mut old.block_actors))
            }
            None => (self.order.add_actor(), Vec::new()),
        };
        self.streams.push(Stream {
            number: host.streams_made,
            actor,
            queue: VecDeque::new(),
            waiting: None,
            progress: None,
            block_actors,
            fenced: Clock::default(),
            issued: 0,
            outbox: Outbox::new(&mut self.order),
            unsettled: Vec::new(),
            trail: VecDeque::new(),
        });
        host.streams_made += 1;
        self.streams.len() - 1
    }

    pub fn issue(&mut self, id: usize, work: Work, call: Call) -> Checked {
        self.afford(PER_RECORD, call)?;
        let (host, stream) = (&mut self.hosts[call.pe], &mut self.streams[id]);
        let team = match &work {
            Work::Op(Op::Collective(collective)) => Some(collective.team),
            Work::Any(any) => Some(any.collective().team),
            _ => None,
        };
        if let Some(team) = team {
            host.count_collective(host.teams[&team], true);
        }
        let (issuer, call) = (
            self.order.clock(host.actors[call.thread as usize]).clone(),
            Call { stream: Some(id), ..call },
        );
        stream.issued += 1;
        stream.queue.push_back(Queued { work, call, issuer, marker: None });
        if stream.queue.len() == 1 {
            self.schedule.push(Task::Stream(id), call.pe);
        }
        Ok(())
    }

    /// Runs an operation whose bytes the host moves itself, once it has caught up with the stream.
    pub fn run_on_host(
        &mut self,
        id: usize,
        accesses: &[(Range<usize>, Mode)],
        call: Call,
    ) -> Checked {
        let (actor, issuer) = (self.streams[id].actor, self.host_actor(call));
        self.order.join(actor, &self.order.clock(issuer).clone());
        let (epoch, call) = (self.order.tick(actor), Call { stream: Some(id), ..call });
        for (addresses, mode) in accesses {
            let (pe, start) = self.memory.locate(addresses.start);
            let bytes = start..start + addresses.len();
            self.touch_bytes(pe, bytes.clone(), *mode, call, epoch.into())?;
            if mode.writes() {
                self.note_overwrite(pe, bytes);
            }
        }
        Ok(())
    }

    /// A marker for the work queued so far, which takes no step and leaves no trace.
    pub fn mark(&mut self, id: usize) -> Marker {
        let stream = &mut self.streams[id];
        match stream.queue.back_mut() {
            Some(last) => last.marker.get_or_insert_default().clone(),
            None => Arc::new((self.order.clock(stream.actor).clone(), Instant::now()).into()),
        }
    }

    fn pass(&mut self, marker: &Marker, actor: u32, pe: usize) {
        marker.get_or_init(|| (self.order.clock(actor).clone(), Instant::now()));
        self.wake_streams(Awaited::marker(marker), pe);
        self.wake(pe);
        self.wake_pollers(pe);
    }

    fn sleep(&mut self, id: usize, awaited: Awaited) -> Checked {
        self.asleep.entry(awaited).or_default().push(id);
        Ok(())
    }

    /// Wakes the streams that wait for `awaited`, which are all `pe`'s.
    pub(super) fn wake_streams(&mut self, awaited: Awaited, pe: usize) {
        for id in self.asleep.remove(&awaited).into_iter().flatten() {
            self.schedule.push(Task::Stream(id), pe);
        }
    }

    /// Wakes the streams whose waits the word at `offset` may now end.
    pub(super) fn wake_waiters(&mut self, pe: usize, offset: usize) {
        let signal = |least| Awaited::Signal { pe, offset, least };
        let met = signal(0)..=signal(self.memory.load(Span::heap(pe, offset, 8)));
        while let Some((&awaited, _)) = self.asleep.range(met.clone()).next() {
            self.wake_streams(awaited, pe);
        }
    }

    /// Runs the first operation, or arranges for it to be tried again or completed later.
    pub(super) fn step_stream(&mut self, id: usize) -> Checked {
        let first = &self.streams[id].queue[0];
        let (work, call) = (first.work.clone(), first.call);
        self.log_begin(id, &work, call);
        let stream = &self.streams[id];
        let (actor, first) = (stream.actor, &stream.queue[0]);
        self.order.join(actor, &first.issuer);
        // What the host has waited for is complete.
        let is_fence = matches!(work, Work::Op(Op::Fence | Op::Quiet));
        let fenced = if is_fence { self.order.clock(actor) } else { &first.issuer };
        self.hosts[call.pe].peer_stores.fence(fenced);

        let needs_quiet = matches!(work, Work::Op(Op::Quiet))
            || matches!(work, Work::Op(Op::Collective(it)) if it.kind == CollectiveKind::Barrier);
        if needs_quiet && stream.outbox.in_flight > 0 {
            return self.sleep(id, Awaited::Landings(id));
        }
        if let Work::Await(marker) | Work::Follow(marker) = &work
            && marker.get().is_none()
        {
            return self.sleep(id, Awaited::marker(marker));
        }
        let epoch = self.order.tick(actor);
        if needs_quiet {
            self.order.quiet(stream.outbox.id, epoch);
        }

        match work {
            Work::Op(op) => return self.run(id, op, call, epoch),
            Work::Any(any) => return self.enter_collective(id, any.collective(), Some(any), call),
            Work::Messages(team, batch) => return self.enter_batch(id, team, &batch, call),
            Work::Launch(launch) => return self.begin_launch(id, &launch, call),
            Work::Copy { dst, src } => {
                self.touch(src, Mode::Read, call, epoch)?;
                self.touch(dst, Mode::Write, call, epoch)?;
                // A PE that has failed may have unwound past the memory that it lent.
                if self.hosts[call.pe].failure.is_none() || dst.pe().and(src.pe()).is_some() {
                    self.overwrite(dst).copy(dst, src);
                }
            }
            // Likewise.
            Work::PutFrom(..) if self.hosts[call.pe].failure.is_some() => {}
            Work::PutFrom(src, put, signal) => {
                let (source, atomic) = (Source::Elsewhere(src), signal.map(|it| it.as_atomic()));
                let message =
                    Message { target: put.pe, put: Some(put), source, atomic, fetcher: None };
                return self
                    .send(id, None, message, call, epoch)
                    .map(|done| self.complete(id, done));
            }
            Work::Record(marker) => self.pass(&marker, actor, call.pe),
            Work::Await(marker) | Work::Follow(marker) => {
                marker.get().into_iter().for_each(|(clock, _)| self.order.join(actor, clock))
            }
        }
        self.complete(id, epoch.into());
        Ok(())
    }

    fn run(&mut self, id: usize, op: Op, call: Call, epoch: Epoch) -> Checked {
        let mut send = |target, put, atomic, result: Option<usize>| {
            let fetcher = result.map(Fetcher::Stream);
            self.send(
                id,
                None,
                Message { target, put, source: Source::Heap, atomic, fetcher },
                call,
                epoch,
            )
        };
        let done = match op {
            Op::Put(put, signal) => send(put.pe, Some(put), signal.map(|it| it.as_atomic()), None)?,
            Op::Signal(signal) => send(signal.pe, None, Some(signal.as_atomic()), None)?,
            Op::Atomic(atomic, None) => send(atomic.pe, None, Some(atomic), None)?,
            Op::Atomic(atomic, result) => {
                return send(atomic.pe, None, Some(atomic), result).map(drop);
            }
            Op::Collective(collective) => return self.enter_collective(id, collective, None, call),
            Op::Get(get) => self.get(get, call, epoch).map(|()| epoch.into())?,
            Op::Wait(wait, result) => {
                let mut waiting = match self.streams[id].waiting.take() {
                    Some(waiting) => waiting,
                    None => self.begin_wait(wait, call, epoch.actor)?,
                };
                let Some((index, _)) = self.try_wait(&mut waiting, call, epoch.actor) else {
                    self.streams[id].waiting = Some(waiting);
                    if !wait.any || wait.count == 1 {
                        let offset = waiting.signal(call.pe, waiting.passed).range().start;
                        let least = match wait.cmp {
                            Cmp::Eq(value) | Cmp::Ge(value) | Cmp::Gt(value) => value,
                            _ => 0,
                        };
                        return self.sleep(id, Awaited::Signal { pe: call.pe, offset, least });
                    }
                    self.blocked[call.pe].push(Task::Stream(id));
                    return Ok(());
                };
                if let Some(result) = result {
                    self.store_result(id, Span::heap(call.pe, result, 8), index as u64, call)?;
                }
                self.order.now(epoch.actor).into()
            }
            Op::Fill { dst, count, width, bits, .. } => {
                self.touch(Span::heap(call.pe, dst, count * width), Mode::Write, call, epoch)?;
                let pattern = bits.to_le_bytes()[..width].repeat(count.min(4096));
                for done in (0..count * width).step_by(pattern.len()) {
                    let bytes = pattern.len().min(count * width - done);
                    let span = Span::heap(call.pe, dst + done, bytes);
                    self.overwrite(span).write(span, &pattern[..bytes]);
                }
                epoch.into()
            }
            Op::Fence => {
                self.streams[id].outbox.fences += 1;
                epoch.into()
            }
            Op::Quiet => epoch.into(),
            _ => unreachable!("`submit` refuses what it does not know"),
        };
        self.complete(id, done);
        Ok(())
    }

    pub(super) fn get(&mut self, get: Transfer, call: Call, epoch: Epoch) -> Checked {
        get.runs().try_for_each(|(dst, src)| {
            let (dst, src) =
                (Span::heap(call.pe, dst, get.bytes), Span::heap(get.pe, src, get.bytes));
            self.touch(src, Mode::Read, call, epoch)?;
            self.touch(dst, Mode::Write, call, epoch)?;
            self.overwrite(dst).copy(dst, src);
            Ok(())
        })
    }

    /// Stores what a wait or a fetching atomic found, in a moment that its peers cannot know of yet.
    pub(super) fn store_result(
        &mut self,
        id: usize,
        word: Span,
        value: u64,
        call: Call,
    ) -> Checked<Epoch> {
        let epoch = self.order.tick(self.streams[id].actor);
        self.touch(word, Mode::Write, call, epoch)?;
        self.overwrite(word).store(word, value);
        Ok(epoch)
    }

    /// The first operation is locally complete, and wholly complete at `done`.
    pub(super) fn complete(&mut self, id: usize, done: Point) {
        use Operation as O;
        let stream = &mut self.streams[id];
        let Queued { call, marker, .. } =
            stream.queue.pop_front().expect("only a queued operation runs");
        if !matches!(call.operation, O::Fence | O::Quiet | O::Event | O::Synchronize) {
            stream.unsettled.push((call, done));
        }
        if matches!(call.operation, O::Fence | O::Event | O::Signal | O::PutSignal | O::Atomic) {
            self.leave_trail(id, call, done.epoch);
        }
        self.log_end(id, call);
        if let Some(marker) = marker.filter(|marker| Arc::strong_count(marker) > 1) {
            self.pass(&marker, self.streams[id].actor, call.pe);
        }
        if !self.streams[id].queue.is_empty() {
            self.schedule.push(Task::Stream(id), call.pe);
        }
        if self.hosts[call.pe].draining > 0 {
            self.wake(call.pe);
        }
    }

    pub(super) fn leave_trail(&mut self, id: usize, call: Call, epoch: Epoch) {
        let trail = &mut self.streams[id].trail;
        if trail.len() == TRAIL {
            trail.pop_front();
        }
        trail.push_back((call, epoch));
    }
}
