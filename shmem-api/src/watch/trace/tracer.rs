//! One PE's part of a trace. A call only takes its times and leaves a record, which the monitor writes.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::{Instant, SystemTime};

use fnv::FnvHashMap;
use parking_lot::Mutex;

use super::stream_clock::{Queued, StreamClock};
use super::{Arguments, Event, Phase, Place, TraceFile, Track};
use crate::backend::{Site, Timestamp};
use crate::warnings::warn;
use crate::watch::call::{About, Call};
use crate::watch::{Journal, monitor};
use crate::{Operation, Stream};

/// Viewers manage little more. The PEs share it evenly.
const MOST_BYTES: usize = 256 << 20;
/// How many records may wait to be written, and how many calls for their streams' times. More are lost.
const MOST_RECORDS: usize = 1 << 16;
const MOST_QUEUED: usize = 1 << 14;
/// The monitor asks the streams for their times. A calling thread does only for this many calls after a wait, or
/// once in this many while the monitor is far behind.
const FEW_CALLS: usize = 32;
/// A call that has lasted this long is written as begun, in case the job is killed in it.
const LONG_NANOS: u64 = 100_000_000;

thread_local! {
    static ALGORITHM: Cell<Option<&'static str>> = const { Cell::new(None) };
    static THREAD: ThreadId = thread::current().id();
}

/// Names the algorithm of the collective that this thread is queueing, in case it is traced.
#[inline]
pub fn note_algorithm(name: &'static str) {
    ALGORITHM.set(Some(name));
}

/// Times are in nanoseconds since the job's start.
#[derive(Clone, Copy)]
pub(super) struct Record {
    call: Call,
    /// The line and the number of the allocation that the call names, and the word in it.
    buffer: Option<(u64, u64, usize)>,
    algorithm: Option<&'static str>,
    place: Place,
    track: Track,
    pub phase: Phase,
    pub start: u64,
    pub end: u64,
}

impl Record {
    pub fn ended(&self, end: u64) -> Self {
        let phase = if self.phase == Phase::Begin { Phase::End } else { Phase::Whole };
        Self { phase, end, ..*self }
    }
}

#[derive(Default)]
struct Records {
    waiting: Vec<Record>,
    lost: u64,
}

impl Records {
    fn push(&mut self, record: Record) {
        // Half of a span would spoil its track.
        if self.waiting.len() >= MOST_RECORDS && record.phase == Phase::Whole {
            self.lost += 1;
            return;
        }
        self.waiting.push(record);
        if self.waiting.len() == MOST_RECORDS / 8 {
            monitor::wake();
        }
    }
}

#[derive(Default)]
struct State {
    is_closed: bool,
    /// By track, the calls that the host is in.
    hosts: Vec<Option<(ThreadId, Record)>>,
    /// With their streams' numbers, the calls that are not yet in the clock.
    fresh: Vec<(u64, Queued)>,
    /// Those, and the ones that wait there.
    queued: usize,
    records: Records,
}

struct Writer {
    room: usize,
    named: BTreeSet<Track>,
    texts: FnvHashMap<u64, Option<Arc<str>>>,
    // Kept for their memory.
    records: Vec<Record>,
    lines: Vec<u8>,
}

pub(crate) struct Tracer {
    journal: Arc<Journal>,
    file: TraceFile,
    rank: usize,
    origin: Instant,
    state: Mutex<State>,
    /// It has a lock of its own, which comes first, so that settling holds up no call.
    clock: Mutex<StreamClock>,
    /// `None` once nothing more is written.
    writer: Mutex<Option<Writer>>,
}

/// A call in progress.
#[must_use]
pub(crate) struct Traced<'a> {
    tracer: &'a Tracer,
    row: usize,
    /// The stream that is being queued on, its number, and when it begins the call.
    stream: Option<(&'a dyn Stream, u64, Arc<dyn Timestamp>)>,
}

impl Tracer {
    /// `started` is the job's start by the wall clock, which is all that its hosts share.
    pub fn new(
        journal: Arc<Journal>,
        file: TraceFile,
        [rank, n_pes]: [usize; 2],
        started: SystemTime,
    ) -> Self {
        let (named, texts, records, mut lines) = Default::default();
        Event::process(rank).iter().for_each(|event| event.write(&mut lines));
        let writer = Writer { room: MOST_BYTES / n_pes, named, texts, records, lines };
        // Being interrupted between the two clocks makes a reading early, and would shift all of this PE's times.
        let read = |_| Instant::now().checked_sub(started.elapsed().unwrap_or_default());
        let origin = (0..8).filter_map(read).max().unwrap_or_else(Instant::now);
        Self {
            journal,
            file,
            rank,
            origin,
            state: Mutex::default(),
            clock: Mutex::default(),
            writer: Some(writer).into(),
        }
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    fn now(&self) -> u64 {
        self.origin.elapsed().as_nanos() as u64
    }

    /// Begins a call, unless this thread is in one. One that is queued comes with its stream and that one's number.
    pub fn enter<'a>(
        &'a self,
        operation: Operation,
        site: Site,
        about: About,
        stream: Option<(&'a dyn Stream, u64)>,
    ) -> Option<Traced<'a>> {
        let offset = match about {
            About::Signal { update, .. } => Some(update.offset),
            About::Wait(wait) => Some(wait.offset),
            About::Collective { buffer, bytes: 1.., .. } => buffer,
            _ => None,
        };
        let buffer = offset.and_then(|offset| {
            self.journal.buffer_at(offset).map(|it| (it.line, it.number, (offset - it.offset) / 8))
        });
        let call = Call { operation, line: self.journal.line(site), about };
        let (thread, mut state) = (THREAD.try_with(|id| *id).ok()?, self.state.lock());
        if state.is_closed || state.hosts.iter().flatten().any(|(other, _)| *other == thread) {
            return None;
        }
        let row = state.hosts.iter().position(Option::is_none).unwrap_or_else(|| {
            state.hosts.push(None);
            state.hosts.len() - 1
        });
        let place = if stream.is_some() { Place::Queue } else { Place::Host };
        let (track, phase, start) = (Track::Host(row as u64), Phase::Whole, self.now());
        let record =
            Record { call, buffer, algorithm: None, place, track, phase, start, end: start };
        state.hosts[row] = Some((thread, record));
        let is_full = stream.is_some() && state.queued >= MOST_QUEUED;
        state.records.lost += u64::from(is_full);
        drop(state);
        ALGORITHM.set(None);
        let stream = stream
            .filter(|_| !is_full)
            .and_then(|(stream, number)| Some((stream, number, stream.begin_timing(operation)?)));
        Some(Traced { tracer: self, row, stream })
    }

    /// Asks the streams for the times of what they have run.
    fn settle(&self, clock: &mut StreamClock) {
        let (fresh, mut ended) = (std::mem::take(&mut self.state.lock().fresh), Vec::new());
        fresh.into_iter().for_each(|(stream, call)| clock.push(stream, call));
        clock.settle(self.origin, |record| ended.push(record));
        let mut state = self.state.lock();
        state.queued -= ended.len();
        ended.into_iter().for_each(|record| state.records.push(record));
    }

    pub(in crate::watch) fn flush(&self) {
        self.write(LONG_NANOS, false);
    }

    /// Writes the rest. Later calls are not traced.
    pub fn close(&self) {
        self.write(0, true);
    }

    /// Writes the calls that have ended, and the beginnings of those that have lasted for `long`.
    fn write(&self, long: u64, is_last: bool) {
        let mut slot = self.writer.lock();
        let Some(writer) = &mut *slot else { return };
        let mut clock = self.clock.lock();
        self.settle(&mut clock);
        let (mut state, now) = (self.state.lock(), self.now());
        let State { hosts, records, is_closed, .. } = &mut *state;
        let on_hosts = hosts.iter_mut().flatten().map(|(_, record)| record);
        for record in on_hosts.chain(clock.running()) {
            if record.phase == Phase::Whole && now.saturating_sub(record.start) >= long {
                record.phase = Phase::Begin;
                records.push(*record);
            }
        }
        *is_closed |= is_last;
        std::mem::swap(&mut records.waiting, &mut writer.records);
        let lost = std::mem::take(&mut records.lost);
        drop((state, clock));

        if !writer.write(self, lost, now) || is_last {
            *slot = None;
            let (mut clock, mut state) = (self.clock.lock(), self.state.lock());
            (state.is_closed, state.fresh, state.records) = (true, Vec::new(), Records::default());
            *clock = StreamClock::default();
        }
    }
}

impl Traced<'_> {
    /// Settles after a call that `has_waited` for a stream, when the bound on the stream's clock is tightest.
    pub fn end(self, has_waited: bool) {
        let tracer = self.tracer;
        let end = tracer.now();
        let queued = self
            .stream
            .and_then(|(stream, number, before)| Some((number, before, stream.end_timing()?)));
        let mut state = tracer.state.lock();
        let Some((_, record)) = state.hosts[self.row].take().filter(|_| !state.is_closed) else {
            return;
        };
        let record = Record { algorithm: ALGORITHM.take(), ..record.ended(end) };
        state.records.push(record);
        if let Some((number, before, after)) = queued {
            let (place, track) = (Place::Stream, Track::Stream(number));
            let record = Record { place, track, phase: Phase::Whole, ..record };
            state.fresh.push((number, Queued { record, before: Some(before), after }));
            state.queued += 1;
            if state.fresh.len() == MOST_QUEUED / 8 {
                monitor::wake();
            }
        }
        let is_behind = state.queued >= MOST_QUEUED / 2 && state.fresh.len() >= FEW_CALLS;
        if is_behind || has_waited && (1..=FEW_CALLS).contains(&state.queued) {
            drop(state);
            tracer.settle(&mut tracer.clock.lock());
        }
    }
}

impl Writer {
    /// Says whether there can be more.
    fn write(&mut self, tracer: &Tracer, lost: u64, now: u64) -> bool {
        let mut records = std::mem::take(&mut self.records);
        let fits = records.drain(..).all(|record| {
            self.add(tracer, &record);
            self.lines.len() < self.room
        });
        self.records = records;
        let mut remark = |name, lost| {
            let event = Event::new(name, Phase::Instant, tracer.rank, Track::Host(0), now);
            let args = Arguments { lost, ..Arguments::default() };
            Event { cat: Some(Place::Note), args, ..event }.write(&mut self.lines);
        };
        if lost > 0 {
            remark(super::table::LOST, Some(lost));
        }
        if !fits {
            remark(super::table::FULL, None);
        }
        self.room = self.room.saturating_sub(self.lines.len());
        let written = if self.lines.is_empty() { Ok(()) } else { tracer.file.append(&self.lines) };
        self.lines.clear();
        let rank = tracer.rank;
        written.inspect_err(|error| warn(format_args!("PE {rank} traces no more: {error}"))).is_ok()
            && fits
    }

    fn add(&mut self, tracer: &Tracer, record: &Record) {
        let &Record { call, buffer, algorithm, place, track, phase, start, end } = record;
        let (Self { named, texts, lines, .. }, rank) = (self, tracer.rank);
        if named.insert(track) {
            Event::track(rank, track).write(lines);
        }
        let (team, kernel) = match call.about {
            About::Collective { team, .. } => (Some(team), None),
            About::Kernel { name } => (None, Some(name)),
            _ => (None, None),
        };
        let keys = [Some(call.line), team, kernel, buffer.map(|(line, ..)| line)];
        for &key in keys.iter().flatten() {
            texts.entry(key).or_insert_with(|| tracer.journal.text(key));
        }
        let [line, team, name, made_at] =
            keys.map(|key| texts.get(&key?)?.as_deref().map(Into::into));
        let is_signal = matches!(call.about, About::Signal { .. } | About::Wait(_));
        let signal = buffer.filter(|_| is_signal).map(|(_, number, index)| (number, index));
        let algorithm = algorithm.map(Into::into);
        let args = match place {
            // The stream's span has the rest.
            Place::Queue => Arguments { line, ..Arguments::default() },
            _ => Arguments {
                line,
                team,
                name,
                made_at,
                signal,
                algorithm,
                ..Arguments::of(call.about)
            },
        };
        let time = if phase == Phase::End { end } else { start };
        let dur = (phase == Phase::Whole).then(|| end.saturating_sub(start) as f64 / 1e3);
        let event = Event::new(call.operation.name(), phase, rank, track, time);
        Event { cat: Some(place), dur, args, ..event }.write(lines);
    }
}
