//! The layout of a journal. It is all atomics, since other processes read it as it changes. Only the pages that
//! are used take memory.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU8, AtomicU64};

use super::call::Words;
use crate::backend::Scope;

/// The first word of a journal that is in use. Change it with the layout.
pub(super) const MARK: u64 = u64::from_le_bytes(*b"shmemJ01");

/// How many of its last calls a host or a stream keeps.
pub(super) const ENTRIES: usize = 512;
pub(super) const LANES: usize = 32;
pub(super) const TEAMS: usize = Scope::SLOTS + 1024;
pub(super) const BUFFERS: usize = 8192;
pub(super) const TEXT_BYTES: usize = 256 << 10;

/// The `end` of a call that the host is still in.
pub(super) const OPEN: u64 = u64::MAX;

/// The `finished` of a lane whose backend does not say how far it is.
pub(super) const UNCOUNTED: u64 = u64::MAX;

// Who has a lane. A stream has its number plus `FIRST_STREAM`.
pub(super) const NOBODY: u64 = 0;
pub(super) const HOST: u64 = 1;
pub(super) const FIRST_STREAM: u64 = 2;

#[repr(C)]
pub(super) struct Pages {
    pub mark: AtomicU64,
    /// Equal on all of a job's PEs.
    pub job: AtomicU64,
    pub rank: AtomicU64,
    pub n_pes: AtomicU64,
    pub process: AtomicU64,
    /// The keys of two texts: the backend's name, and the list of this host's PEs.
    pub backend: AtomicU64,
    pub neighbours: AtomicU64,
    /// How many streams have found no lane.
    pub unseen_streams: AtomicU64,
    pub has_foreign_graphs: AtomicU64,
    // How much of each table has been used.
    pub lanes_used: AtomicU64,
    pub teams_used: AtomicU64,
    pub buffers_used: AtomicU64,
    pub text_used: AtomicU64,
    pub teams: [TeamRow; TEAMS],
    pub lanes: [LanePage; LANES],
    pub buffers: [BufferRow; BUFFERS],
    /// Each text is its key, its length in two bytes, and UTF-8.
    pub text: [AtomicU8; TEXT_BYTES],
}

#[repr(C)]
pub(super) struct TeamRow {
    /// It also names the list of the members.
    pub key: AtomicU64,
    /// How many collectives the PE has begun on its host, and how many it has queued on streams.
    pub entered: [AtomicU64; 2],
}

/// The calls of one host or stream.
#[repr(C)]
pub(super) struct LanePage {
    pub owner: AtomicU64,
    pub calls: AtomicU64,
    /// The backend keeps this and `finished`, in units of its own.
    pub queued: AtomicU64,
    /// A [`position`](Self::position) that the monitor saw, and since when, in milliseconds of Unix time.
    pub seen: [AtomicU64; 2],
    pub finished: OwnLine,
    pub entries: [Entry; ENTRIES],
}

/// For a word that another thread writes.
#[repr(C, align(64))]
pub(super) struct OwnLine(pub AtomicU64);

#[repr(C, align(64))]
pub(super) struct Entry {
    pub call: Words,
    /// The lane's `queued` when the call returned.
    pub end: AtomicU64,
}

#[repr(C)]
pub(super) struct BufferRow {
    pub offset: AtomicU64,
    /// Zero once its memory has gone to another.
    pub bytes: AtomicU64,
    pub width: AtomicU64,
    pub line: AtomicU64,
}

fn used<'a, T>(table: &'a [T], count: &AtomicU64) -> &'a [T] {
    &table[..table.len().min(count.load(Acquire) as usize)]
}

impl Pages {
    pub fn lanes(&self) -> &[LanePage] {
        used(&self.lanes, &self.lanes_used)
    }

    pub fn teams(&self) -> &[TeamRow] {
        used(&self.teams, &self.teams_used)
    }

    pub fn buffers(&self) -> &[BufferRow] {
        used(&self.buffers, &self.buffers_used)
    }

    pub fn texts(&self) -> HashMap<u64, String> {
        let all =
            Vec::from_iter(used(&self.text, &self.text_used).iter().map(|it| it.load(Relaxed)));
        let mut rest = &all[..];
        let next = || {
            let (key, after) = rest.split_first_chunk()?;
            let (len, after) = after.split_first_chunk()?;
            let text;
            (text, rest) = after.split_at_checked(u16::from_le_bytes(*len).into())?;
            Some((u64::from_le_bytes(*key), String::from_utf8_lossy(text).into_owned()))
        };
        std::iter::from_fn(next).collect()
    }
}

impl LanePage {
    /// A number that changes whenever the lane gets further. What is queued behind a wait does not count.
    pub fn position(&self) -> u64 {
        let (calls, finished) = (self.calls.load(Acquire), self.finished.0.load(Relaxed));
        if finished < self.queued.load(Relaxed) {
            return !finished;
        }
        let last = &self.entries[calls.wrapping_sub(1) as usize % ENTRIES];
        calls << 1 | u64::from(calls > 0 && last.end.load(Relaxed) == OPEN)
    }
}
