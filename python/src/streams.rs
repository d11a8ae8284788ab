//! The streams that calls run on, and which thread's work each of them holds.

use std::collections::btree_map::{BTreeMap, Entry};

use anyshmem::dynamic::{ForeignCapture, visit};
use anyshmem::{Device, Event, Pe, PeStream, Result};

/// What Python's `threading.get_ident` gives.
pub type ThreadId = libc::pthread_t;

pub fn this_thread() -> ThreadId {
    // SAFETY: it has no precondition.
    unsafe { libc::pthread_self() }
}

/// The user of a stream whose work, like a daemon thread's, need not end.
const NOBODY: ThreadId = 0;

#[derive(Default)]
pub struct Streams {
    /// On a GPU by their raw handles, and under the checker by number, with the thread that used each last.
    adopted: BTreeMap<usize, (PeStream, ThreadId)>,
    /// The ends of the calls on those that are not PyTorch's own, and so may be gone.
    visited: BTreeMap<usize, Option<Event>>,
    /// On the CPU each call has one to itself, so that one thread's wait holds up no other.
    idle: Vec<PeStream>,
    /// The ends of the calls in progress on the CPU, by number.
    calls: BTreeMap<u64, (Event, ThreadId)>,
    last_call: u64,
    pub capture: ForeignCapture,
}

impl Streams {
    pub fn adopt(&mut self, pe: &Pe, raw: usize) -> Result<&mut PeStream> {
        let (stream, user) = match self.adopted.entry(raw) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) if pe.device() == Device::Cpu => new.insert((pe.stream()?, NOBODY)),
            Entry::Vacant(new) => {
                // SAFETY: it is a stream of this device. PyTorch destroys none of its own, and others are only visited.
                let mut stream = unsafe { pe.adopt_stream(raw as _) }?;
                self.capture.watch(&mut stream);
                new.insert((stream, NOBODY))
            }
        };
        *user = this_thread();
        Ok(stream)
    }

    /// Queues work on the stream `raw`, which the program may destroy afterwards unless it `lasts`.
    pub fn queue(
        &mut self,
        pe: &Pe,
        (raw, lasts): (usize, bool),
        work: impl FnOnce(&PeStream) -> Result<()>,
    ) -> Result<()> {
        if lasts && !self.visited.contains_key(&raw) {
            return work(self.adopt(pe, raw)?);
        }
        let (queued, end) = visit(self.adopt(pe, raw)?, work)?;
        self.visited.insert(raw, end);
        queued
    }

    pub fn synchronize_all(&self) -> Result<()> {
        self.adopted.values().try_for_each(|(stream, _)| stream.synchronize())
    }

    pub fn disown(&mut self, raw: usize) {
        self.adopted.entry(raw).and_modify(|(_, user)| *user = NOBODY);
    }

    pub fn take_idle(&mut self) -> Option<PeStream> {
        self.idle.pop()
    }

    pub fn begin_call(&mut self, end: Event) -> u64 {
        self.last_call += 1;
        self.calls.insert(self.last_call, (end, this_thread()));
        self.last_call
    }

    pub fn end_call(&mut self, call: u64, stream: PeStream) {
        self.calls.remove(&call);
        self.idle.push(stream);
    }

    /// Whether `daemons` or disowned streams have work left once all other work is done.
    pub fn are_stuck(&self, daemons: &[ThreadId]) -> Result<bool> {
        if daemons.is_empty() && self.adopted.values().all(|&(_, user)| user != NOBODY) {
            return Ok(false);
        }
        let mut ends: Vec<_> = self.calls.values().cloned().collect();
        for (raw, (stream, user)) in &self.adopted {
            let end =
                self.visited.get(raw).cloned().map_or_else(|| stream.record().map(Some), Ok)?;
            ends.extend(end.map(|end| (end, *user)));
        }
        let (theirs, others): (Vec<_>, _) =
            ends.iter().partition(|(_, user)| *user == NOBODY || daemons.contains(user));
        others.iter().try_for_each(|(end, _)| end.synchronize())?;
        theirs.iter().try_fold(false, |is_any_left, (end, _)| Ok(is_any_left || !end.is_done()?))
    }
}
