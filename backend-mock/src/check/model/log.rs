//! A schedule's steps, kept to be written as a trace if it fails. Each takes a microsecond there.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use shmem_api::backend::Op;
use shmem_api::watch::trace::{self, Arguments, Event, Phase, Place, TraceFile, Track};
use shmem_api::watch::{About, list_of};
use shmem_api::{Operation, Result};

use super::streams::Work;
use super::{Call, World};

/// A longer schedule keeps its last spans.
const MOST_SPANS: usize = 1 << 17;

struct Span {
    call: Call,
    pe: usize,
    track: Track,
    about: About,
    /// A collective's, among the world's teams.
    team: Option<usize>,
    start: u64,
    end: u64,
}

#[derive(Default)]
pub struct Log {
    /// Without one, nothing is kept.
    path: Option<PathBuf>,
    now: u64,
    open: BTreeMap<(usize, Track), Span>,
    ended: VecDeque<Span>,
}

impl Log {
    pub fn new(path: Option<PathBuf>) -> Self {
        Self { path, ..Self::default() }
    }

    /// It does nothing if the track is in a span.
    fn begin(
        &mut self,
        (pe, track): (usize, Track),
        call: Call,
        about: About,
        team: Option<usize>,
    ) {
        if self.path.is_some() && !self.open.contains_key(&(pe, track)) {
            self.now += 1;
            self.open.insert(
                (pe, track),
                Span { call, pe, track, about, team, start: self.now, end: 0 },
            );
        }
    }

    fn end(&mut self, place: (usize, Track)) {
        let Some(span) = self.open.remove(&place) else { return };
        if self.ended.len() == MOST_SPANS {
            self.ended.pop_front();
        }
        self.now += 1;
        self.ended.push_back(Span { end: self.now, ..span });
    }

    pub fn begin_on_host(&mut self, call: Call) {
        self.begin(host_of(call), call, About::Nothing, None);
    }

    pub fn describe_on_host(&mut self, call: Call, about: About) {
        self.open.entry(host_of(call)).and_modify(|span| span.about = about);
    }

    pub fn end_on_host(&mut self, call: Call) {
        self.end(host_of(call));
    }

    /// What `call` sent has landed on `pe`.
    pub fn note_landing(&mut self, call: Call, pe: usize, bytes: usize) {
        self.begin((pe, Track::Landings), call, About::Data { bytes, pe: Some(call.pe) }, None);
        self.end((pe, Track::Landings));
    }

    /// The file that a failure is written to.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }
}

fn host_of(call: Call) -> (usize, Track) {
    (call.pe, Track::Host(call.thread.into()))
}

impl World {
    fn track_of(&self, id: usize, call: Call) -> (usize, Track) {
        (call.pe, Track::Stream(self.streams[id].number as u64))
    }

    pub(super) fn log_begin(&mut self, id: usize, work: &Work, call: Call) {
        let collective = match work {
            _ if self.log.path.is_none() => return,
            Work::Record(_) => return,
            Work::Op(Op::Collective(collective)) => Some(*collective),
            Work::Any(any) => Some(any.collective()),
            _ => None,
        };
        let team = collective.and_then(|it| self.hosts[call.pe].teams.get(&it.team).copied());
        let about = match (work, collective.zip(team)) {
            (_, Some((collective, team))) => {
                let bytes = About::bytes_of(&collective, || self.teams[team].members.len());
                About::Data { bytes, pe: None }
            }
            (Work::Op(op), _) => About::of(op),
            (&Work::PutFrom(_, put, signal), _) => About::of(&Op::Put(put, signal)),
            (Work::Copy { dst, .. }, _) => About::Data { bytes: dst.range().len(), pe: None },
            _ => About::Nothing,
        };
        self.log.begin(self.track_of(id, call), call, about, team);
    }

    pub(super) fn log_end(&mut self, id: usize, call: Call) {
        self.log.end(self.track_of(id, call));
    }

    /// Writes the schedule so far, with `report` where it ends.
    pub fn write_trace(&self, path: &Path, report: &str) -> Result<()> {
        let (mut lines, mut named) = (Vec::new(), BTreeSet::new());
        (0..self.hosts.len()).flat_map(Event::process).for_each(|event| event.write(&mut lines));
        for span in self.log.ended.iter().chain(self.log.open.values()) {
            if named.insert((span.pe, span.track)) {
                Event::track(span.pe, span.track).write(&mut lines);
            }
            self.event_of(span).write(&mut lines);
        }
        let end =
            Event::new("report", Phase::Instant, 0, Track::Host(0), 1000 * (self.log.now + 1));
        let args = Arguments { text: Some(report.into()), ..Arguments::default() };
        Event { cat: Some(Place::Note), args, ..end }.write(&mut lines);
        let file = TraceFile::at(path)?;
        file.begin()?;
        file.append(&lines)?;
        trace::finish(path).map(drop)
    }

    fn event_of(&self, &Span { call, pe, track, about, team, start, end }: &Span) -> Event<'_> {
        let signal = match about {
            About::Signal { update, .. } => Some(update.offset),
            About::Wait(wait) => Some(wait.offset),
            _ => None,
        };
        let block = signal.and_then(|offset| Some((offset, self.block_at(Some(pe), offset)?)));
        let args = Arguments {
            line: (!call.site.is_internal()).then(|| call.site.to_string().into()),
            team: team.map(|team| list_of(&self.teams[team].members).into()),
            signal: block.map(|(offset, (first, _))| (first as u64, (offset - first) / 8)),
            made_at: block.map(|(_, (_, block))| block.site.to_string().into()),
            ..Arguments::of(about)
        };
        let is_queued = call.stream.is_some() && call.operation != Operation::Synchronize;
        let place = match track {
            Track::Host(_) if is_queued => Place::Queue,
            Track::Host(_) => Place::Host,
            Track::Stream(_) => Place::Stream,
            Track::Landings => Place::Note,
        };
        let dur = end.checked_sub(start).map(|steps| steps as f64);
        let phase = if dur.is_some() { Phase::Whole } else { Phase::Begin };
        let event = Event::new(call.operation.name(), phase, pe, track, 1000 * start);
        Event { cat: Some(place), dur, args, ..event }
    }
}
