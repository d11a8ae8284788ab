//! Writing a PE's journal. Noting a call is a few stores, with no lock and no clock.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::process;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use parking_lot::Mutex;

use super::call::{About, Call};
use super::pages::{
    BUFFERS, ENTRIES, Entry, FIRST_STREAM, HOST, LanePage, MARK, NOBODY, OPEN, Pages, TEAMS,
    UNCOUNTED,
};
use super::shelf::Mapping;
use super::{line, list_of, plain};
use crate::backend::{Progress, Site};
use crate::internal::digest;
use crate::{Error, Operation};

const RECENT_LINES: usize = 256;
const LONGEST_TEXT: usize = 4096;
const OFFSET: &str = "heap offset 0x";

pub(crate) struct Journal {
    pub(super) pages: Mapping,
    process: u32,
    /// Keys of lines whose texts are in the pages. They spare a call the lock.
    recent_lines: [AtomicU64; RECENT_LINES],
    texts: Mutex<HashMap<u64, Arc<str>>>,
    buffers: Mutex<Buffers>,
}

/// A block is known until its memory goes to another, since the last calls may still speak of it.
#[derive(Default)]
struct Buffers {
    by_offset: BTreeMap<usize, Buffer>,
    free_rows: Vec<usize>,
    made: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Buffer {
    pub offset: usize,
    pub bytes: usize,
    pub width: usize,
    pub line: u64,
    /// Its place among the job's allocations.
    pub number: u64,
    row: usize,
}

/// Who keeps a journal.
pub(crate) struct Identity<'a> {
    pub job: u64,
    pub rank: usize,
    pub n_pes: usize,
    pub backend: &'a str,
    /// The job's PEs on this host.
    pub neighbours: &'a [usize],
}

/// The same on all members, and for no other team that they have at the time.
pub(crate) fn team_key(slot: usize, members: &[usize]) -> u64 {
    digest((slot, members))
}

/// Says which part of which allocation an offset is, as in "element 2 of those made at ring.rs:12".
pub(super) fn name_part(within: usize, [bytes, width]: [usize; 2], line: &str) -> String {
    match within / width.max(1) {
        0 if bytes <= width || width != 8 => format!("made at {line}"),
        index => format!("element {index} of those made at {line}"),
    }
}

impl Journal {
    pub fn new() -> Option<Arc<Self>> {
        Some(Arc::new(Self {
            pages: Mapping::new().ok()?,
            process: process::id(),
            recent_lines: [const { AtomicU64::new(0) }; RECENT_LINES],
            texts: Mutex::default(),
            buffers: Mutex::default(),
        }))
    }

    /// Lets `status` find it.
    pub fn publish(&self, who: &Identity) {
        let pages = &*self.pages;
        pages.job.store(who.job, Relaxed);
        pages.rank.store(who.rank as u64, Relaxed);
        pages.n_pes.store(who.n_pes as u64, Relaxed);
        pages.process.store(self.process.into(), Relaxed);
        pages.backend.store(self.name(who.backend), Relaxed);
        pages.neighbours.store(self.name_ranks(who.neighbours), Relaxed);
        pages.mark.store(MARK, Release);
    }

    pub(super) fn withdraw(&self) {
        self.pages.mark.store(0, Release);
    }

    /// False in a fork, where a lock may be held for ever.
    pub(super) fn is_own(&self) -> bool {
        self.process == process::id()
    }

    /// The key of `text`.
    pub fn name(&self, text: &str) -> u64 {
        let key = digest(text);
        self.add_text(key, || text);
        key
    }

    pub fn name_ranks(&self, ranks: &[usize]) -> u64 {
        self.name(&list_of(ranks))
    }

    /// One that is too long, or finds no room, is left out.
    fn add_text<T: Display>(&self, key: u64, text: impl FnOnce() -> T) {
        let (Pages { text: room, text_used, .. }, mut texts) = (&*self.pages, self.texts.lock());
        if texts.contains_key(&key) {
            return;
        }
        let (text, used) = (text().to_string(), text_used.load(Relaxed) as usize);
        let len = (text.len() as u16).to_le_bytes();
        let bytes = [&key.to_le_bytes()[..], &len, text.as_bytes()].concat();
        if text.len() <= LONGEST_TEXT
            && let Some(room) = room.get(used..used + bytes.len())
        {
            room.iter().zip(&bytes).for_each(|(place, &byte)| place.store(byte, Relaxed));
            text_used.store((used + bytes.len()) as u64, Release);
            texts.insert(key, text.into());
        }
    }

    pub(super) fn text(&self, key: u64) -> Option<Arc<str>> {
        self.texts.lock().get(&key).filter(|text| !text.is_empty()).cloned()
    }

    /// The key of the line that makes this thread's call at `site`.
    #[inline(always)]
    pub(super) fn line(&self, site: Site) -> u64 {
        let key = line::key(site);
        let recent = &self.recent_lines[(key >> 3) as usize % RECENT_LINES];
        if recent.load(Relaxed) != key {
            self.add_line(site, recent);
        }
        key
    }

    #[cold]
    #[inline(never)]
    fn add_line(&self, site: Site, recent: &AtomicU64) {
        let key = line::key(site);
        self.add_text(key, || line::text(site));
        recent.store(key, Relaxed);
    }

    pub fn add_team(&self, slot: usize, members: &[usize]) {
        let (row, key) = (&self.pages.teams[slot % TEAMS], team_key(slot, members));
        self.add_text(key, || list_of(members));
        row.entered.iter().for_each(|count| count.store(0, Relaxed));
        row.key.store(key, Relaxed);
        self.pages.teams_used.fetch_max(slot as u64 + 1, Release);
    }

    /// Counts collectives of the team in `slot`, and gives the number of the last. They have one order already.
    #[inline(always)]
    pub fn count_collectives(&self, slot: usize, on_stream: bool, count: u64) -> u64 {
        let Some(row) = self.pages.teams.get(slot) else { return 0 };
        let entered = &row.entered[usize::from(on_stream)];
        let number = entered.load(Relaxed).wrapping_add(count);
        entered.store(number, Relaxed);
        number
    }

    /// Notes that the program has captured a collective, whose replays will not be counted.
    #[cold]
    pub fn note_foreign_graph(&self) {
        self.pages.has_foreign_graphs.store(1, Relaxed);
    }

    pub fn add_buffer(&self, offset: usize, bytes: usize, width: usize, site: Site) {
        let (pages, line) = (&*self.pages, self.line(site));
        let Buffers { by_offset, free_rows, made } = &mut *self.buffers.lock();
        *made += 1;
        let made = |row| Buffer { offset, bytes, width, line, number: *made, row };
        let row = loop {
            match by_offset.range_mut(..offset + bytes).next_back() {
                // The usual case in a loop: the block that has just been freed.
                Some((&start, old)) if start == offset => {
                    *old = made(old.row);
                    break old.row;
                }
                Some((&start, old)) if start + old.bytes > offset => {
                    pages.buffers[old.row].bytes.store(0, Relaxed);
                    free_rows.push(old.row);
                    by_offset.remove(&start);
                }
                _ => {
                    let row = free_rows.pop().unwrap_or(by_offset.len());
                    if row == BUFFERS {
                        return;
                    }
                    by_offset.insert(offset, made(row));
                    break row;
                }
            }
        };
        let words = &pages.buffers[row];
        words.offset.store(offset as u64, Relaxed);
        words.width.store(width as u64, Relaxed);
        words.line.store(line, Relaxed);
        words.bytes.store(bytes as u64, Release);
        pages.buffers_used.store((by_offset.len() + free_rows.len()) as u64, Release);
    }

    pub(super) fn buffer_at(&self, offset: usize) -> Option<Buffer> {
        let buffers = self.buffers.lock();
        let (_, &buffer) = buffers.by_offset.range(..=offset).next_back()?;
        (offset < buffer.offset + buffer.bytes).then_some(buffer)
    }

    /// Follows each heap offset in the message of a wait that failed with the line that made the memory. Backends
    /// know only offsets, and those mean the same on every PE.
    #[cold]
    pub fn explain(&self, mut error: Error) -> Error {
        let texts = match &mut error {
            Error::Timeout { waiting_for, last_calls, .. } => vec![waiting_for, last_calls],
            Error::Deadline { waiting_for: text, .. }
            | Error::PeerFailed { message: text, .. }
            | Error::Mismatch { calls: text } => vec![text],
            _ => Vec::new(),
        };
        texts.into_iter().for_each(|text| *text = self.with_names(text));
        error
    }

    fn with_names(&self, text: &str) -> String {
        let mut named = String::new();
        for part in text.split_inclusive("0x") {
            // A collective's two buffers are "from heap offset 0x10 to 0x20".
            let is_offset = named.ends_with(OFFSET) || named.ends_with(" to 0x");
            let end = part.find(|it: char| !it.is_ascii_hexdigit()).unwrap_or(part.len());
            let (digits, rest) = part.split_at(end);
            let offset = usize::from_str_radix(digits, 16).ok().filter(|_| is_offset);
            let name = offset.and_then(|offset| self.name_of(offset));
            let name = name.map(|name| format!(" ({})", plain(&name)));
            named.extend([
                digits,
                name.as_deref().filter(|it| !rest.starts_with(it)).unwrap_or(""),
                rest,
            ]);
        }
        named
    }

    fn name_of(&self, offset: usize) -> Option<String> {
        let Buffer { offset: start, bytes, width, line, .. } = self.buffer_at(offset)?;
        Some(name_part(offset - start, [bytes, width], &self.text(line)?))
    }

    /// Room for the calls of a stream, or else of a thread of the host's, unless all is taken.
    pub fn lane(self: &Arc<Self>, stream: Option<u64>) -> Option<Lane> {
        let owner = stream.map_or(HOST, |number| FIRST_STREAM + number);
        let claim = |lane: &LanePage| {
            lane.owner.load(Relaxed) == NOBODY
                && lane.owner.compare_exchange(NOBODY, owner, Acquire, Relaxed).is_ok()
        };
        let Some((index, page)) = self.pages.lanes.iter().enumerate().find(|(_, page)| claim(page))
        else {
            self.pages.unseen_streams.fetch_add(stream.is_some().into(), Relaxed);
            return None;
        };
        [&page.calls, &page.queued, &page.seen[1]].iter().for_each(|word| word.store(0, Relaxed));
        page.finished.0.store(UNCOUNTED, Relaxed);
        self.pages.lanes_used.fetch_max(index as u64 + 1, Release);
        Some(Lane { journal: self.clone(), page: page.into() })
    }
}

/// One thread at a time notes calls in it.
pub(crate) struct Lane {
    journal: Arc<Journal>,
    /// Finding it by its index would be a third of a note's cost.
    page: NonNull<LanePage>,
}

// SAFETY: the pointer stands for a shared reference to atomics.
unsafe impl Send for Lane {}
// SAFETY: as above.
unsafe impl Sync for Lane {}

impl Lane {
    #[inline(always)]
    fn page(&self) -> &LanePage {
        // SAFETY: it lies in the journal's mapping, which stays in place while the journal lives.
        unsafe { self.page.as_ref() }
    }

    /// Whether its stream is known to have nothing left to run.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.page().finished.0.load(Relaxed) == self.page().queued.load(Relaxed)
    }

    #[inline(always)]
    pub fn enter(&self, operation: Operation, site: Site, about: About) -> Inside<'_> {
        let (page, line) = (self.page(), self.journal.line(site));
        let calls = page.calls.load(Relaxed);
        let entry = &page.entries[calls as usize % ENTRIES];
        Call { operation, line, about }.store(&entry.call);
        entry.end.store(OPEN, Relaxed);
        page.calls.store(calls.wrapping_add(1), Release);
        Inside { page, entry }
    }
}

impl Progress for Lane {
    fn queued(&self, count: u64) {
        self.page().queued.store(count, Relaxed);
    }

    fn finished(&self, count: u64) {
        self.page().finished.0.store(count, Relaxed);
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        // A fork shares the pages.
        if self.journal.is_own() {
            self.page().owner.store(NOBODY, Release);
        }
    }
}

/// While this lives, the journal has the host inside a call.
pub(crate) struct Inside<'a> {
    page: &'a LanePage,
    entry: &'a Entry,
}

impl Drop for Inside<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.entry.end.store(self.page.queued.load(Relaxed), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::panic::Location;

    use super::*;
    use crate::watch::pages::LANES;

    #[test]
    fn an_offset_is_named_once_and_by_the_last_block_to_have_it() {
        let journal = Journal::new().unwrap();
        for (line, offset, bytes) in [("a:1", 0x100, 64), ("b:2", 0x200, 8), ("c:3", 0x80, 0x90)] {
            let _line = line::on_behalf_of(line);
            journal.add_buffer(offset, bytes, 8, Location::caller());
        }
        let text = "from heap offset 0x100 to 0x200, heap offset 0x120, hash 0x200";
        let expected = "from heap offset 0x100 (element 16 of those made at c:3) to 0x200 \
                        (made at b:2), heap offset 0x120, hash 0x200";
        assert_eq!([text, expected].map(|text| journal.with_names(text)), [expected; 2]);
    }

    #[test]
    fn full_tables_lose_names_and_lanes_but_nothing_else() {
        let journal = Journal::new().unwrap();
        (0..=BUFFERS).for_each(|index| journal.add_buffer(8 * index, 8, 8, Location::caller()));
        assert!(journal.buffer_at(8 * BUFFERS - 1).is_some());
        assert!(journal.buffer_at(8 * BUFFERS).is_none());
        let keys = Vec::from_iter((0..100).map(|index| journal.name(&format!("{index:4000}"))));
        assert!(journal.text(keys[0]).is_some() && journal.text(keys[99]).is_none());
        assert_eq!(journal.pages.texts().len(), journal.texts.lock().len());
        let mut lanes = Vec::from_iter((0..=LANES).map_while(|_| journal.lane(None)));
        assert_eq!(lanes.len(), LANES);
        lanes.pop();
        assert!(journal.lane(Some(0)).is_some());
    }
}
