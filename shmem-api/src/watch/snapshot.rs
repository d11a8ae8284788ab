//! Reading journals. One may change meanwhile, so any bits must give some answer.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, SystemTime};

use super::call::Call;
use super::journal::name_part;
use super::pages::{ENTRIES, FIRST_STREAM, LanePage, MARK, NOBODY, OPEN, Pages, UNCOUNTED};
use super::text::ranks_in;
use super::{plain, shelf};
use crate::Operation;

/// More PEs than this in a journal's header is damage.
const MOST_PES: u64 = 1 << 24;

/// One PE's journal at one moment.
pub(super) struct Snapshot {
    pub job: u64,
    pub rank: usize,
    pub n_pes: usize,
    pub process: u32,
    pub is_stopped: bool,
    pub backend: String,
    pub neighbours: Vec<usize>,
    pub lanes: Vec<LaneSnapshot>,
    pub unseen_streams: u64,
    /// Its counts of collectives may then differ from its peers' in a sound job.
    pub has_foreign_graphs: bool,
    /// By key, the collectives entered on the host and on streams.
    pub teams: HashMap<u64, [u64; 2]>,
    /// By offset: the bytes and the width, and the line.
    buffers: BTreeMap<usize, ([usize; 2], u64)>,
    texts: HashMap<u64, String>,
}

pub(super) struct LaneSnapshot {
    pub stream: Option<u64>,
    /// Otherwise its handle is gone, and it only holds history.
    pub is_live: bool,
    /// Whether `pending` starts with the very call that the stream is in.
    pub is_exact: bool,
    /// Whether it holds every call since the start.
    pub is_whole: bool,
    /// Whether it is known to have work, if only of a kind that is not noted.
    pub is_busy: bool,
    /// The oldest comes first in both.
    pub done: Vec<Call>,
    pub pending: Vec<Call>,
    /// The call that a thread of the host is in.
    pub open: Option<Call>,
    /// How long it has got no further.
    pub still_for: Duration,
}

pub(super) fn now_in_millis() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64)
}

impl LaneSnapshot {
    pub fn of(page: &LanePage) -> Self {
        let (owner, calls) = (page.owner.load(Relaxed), page.calls.load(Acquire));
        let read = |number: u64| {
            let entry = &page.entries[number as usize % ENTRIES];
            let found = (Call::load(&entry.call)?, entry.end.load(Relaxed));
            // The writer may have come round to it.
            (page.calls.load(Acquire).wrapping_sub(number) < ENTRIES as u64).then_some(found)
        };
        let mut entries =
            Vec::from_iter((calls.saturating_sub(ENTRIES as u64)..calls).filter_map(read));
        let is_whole = entries.len() as u64 == calls;
        let open = entries.iter().rfind(|(_, end)| *end == OPEN).map(|&(call, _)| call);
        entries.retain(|(_, end)| *end != OPEN);

        let (stream, finished) = (owner.checked_sub(FIRST_STREAM), page.finished.0.load(Relaxed));
        let is_counted = finished != UNCOUNTED;
        let is_synchronize = |call: &Call| call.operation == Operation::Synchronize;
        let over = match stream {
            Some(_) if !is_counted => entries.iter().rposition(|(call, _)| is_synchronize(call)),
            _ => entries.iter().rposition(|&(_, end)| end <= finished),
        };
        let (done, pending) = entries.split_at(over.map_or(0, |last| last + 1));
        let calls_in = |part: &[(Call, u64)]| {
            Vec::from_iter(part.iter().map(|&(call, _)| call).filter(|call| !is_synchronize(call)))
        };
        let [position, since] = page.seen.each_ref().map(|word| word.load(Relaxed));
        let is_still = since != 0 && position == page.position();
        Self {
            stream,
            is_live: owner != NOBODY,
            is_exact: is_counted && (is_whole || over.is_some()),
            is_whole,
            is_busy: finished < page.queued.load(Relaxed),
            done: calls_in(done),
            pending: calls_in(pending),
            open,
            still_for: Duration::from_millis(now_in_millis().saturating_sub(since))
                * is_still.into(),
        }
    }
}

impl Snapshot {
    /// Those of all the PEs that this user has on this host.
    pub fn all() -> Vec<Self> {
        let mut all = Vec::new();
        shelf::visit_all(|pages, holders| all.extend(Self::of(pages, holders)));
        all
    }

    fn of(pages: &Pages, holders: &[u32]) -> Option<Self> {
        let mark = pages.mark.load(Acquire);
        let [rank, n_pes] = [&pages.rank, &pages.n_pes].map(|word| word.load(Relaxed));
        if mark != MARK || rank >= n_pes || n_pes > MOST_PES {
            return None;
        }
        // In a container, a process has another number for itself. A fork may also outlive it.
        let own = pages.process.load(Relaxed).to_string();
        let (process, is_stopped) = holders.iter().find_map(|&process| {
            let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
            let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
            let number = field("NSpid:").or(field("Pid:"))?.split_whitespace().next_back()?;
            (number == own).then_some((process, field("State:")?.trim().starts_with(['T', 't'])))
        })?;
        let texts = pages.texts();
        let text = |key: u64| texts.get(&key).map_or("", String::as_str);
        let team = |row: &super::pages::TeamRow| {
            (row.key.load(Relaxed), row.entered.each_ref().map(|count| count.load(Relaxed)))
        };
        let buffers = pages.buffers().iter().filter_map(|row| {
            let [bytes, offset, width, line] =
                [&row.bytes, &row.offset, &row.width, &row.line].map(|word| word.load(Acquire));
            (bytes > 0).then_some((offset as usize, ([bytes as usize, width as usize], line)))
        });
        Some(Self {
            job: pages.job.load(Relaxed),
            rank: rank as usize,
            n_pes: n_pes as usize,
            process,
            is_stopped,
            backend: plain(text(pages.backend.load(Relaxed))),
            neighbours: ranks_in(text(pages.neighbours.load(Relaxed)), n_pes as usize),
            lanes: pages.lanes().iter().map(LaneSnapshot::of).collect(),
            unseen_streams: pages.unseen_streams.load(Relaxed),
            has_foreign_graphs: pages.has_foreign_graphs.load(Relaxed) != 0,
            teams: pages.teams().iter().map(team).collect(),
            buffers: buffers.collect(),
            texts,
        })
    }

    pub fn text(&self, key: u64) -> Option<String> {
        self.texts.get(&key).filter(|text| !text.is_empty()).map(|text| plain(text))
    }

    pub fn members(&self, team: u64) -> Vec<usize> {
        self.texts.get(&team).map_or(Vec::new(), |list| ranks_in(list, self.n_pes))
    }

    /// As in "made at ring.rs:12".
    pub fn origin_of(&self, offset: usize) -> String {
        let named =
            self.buffers.range(..=offset).next_back().and_then(|(start, &(sizes, line))| {
                let within = Some(offset - start).filter(|&within| within < sizes[0])?;
                Some(name_part(within, sizes, &self.text(line)?))
            });
        named.unwrap_or_else(|| format!("at heap offset {offset:#x}"))
    }

    pub fn live_lanes(&self) -> impl DoubleEndedIterator<Item = &LaneSnapshot> {
        self.lanes.iter().filter(|lane| lane.is_live)
    }
}
