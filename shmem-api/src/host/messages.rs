//! Sends and receives in terms of a transport.
//!
//! A receiver tells the sender what it wants. The sender then offers a chunk at a time in its own heap, where
//! the source lies or in a buffer, and the receiver copies it from there and says so. A buffer is thus only
//! ever held for a receiver that is running, so a few of them serve all pairs and teams.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::engine::Engine;
use super::{Lock, Transport};
use crate::backend::{Envelope, Message, Place, Route, Signature};
use crate::internal::{LastCall, TeamTimeout, Wire};
use crate::{AtomicOp, Error, Operation, Result};

pub(super) const CHUNK: usize = 128 << 10;
pub(super) const BUFFERS: usize = 16;

// A member's mailbox has the words that it writes here. Whoever reads one clears it before it answers.
/// The envelope of its receive.
const WANTED: usize = 0;
/// For two chunks in turn: the offset, plus one, at which it offers the chunk.
const FULL: usize = 8;
/// Likewise: that it has taken the chunk.
const EMPTY: usize = 24;
pub(super) const MAILBOX_BYTES: usize = 40;

/// A waiter asks whether a peer has finished in one of this many rounds, as that costs a remote read.
const ROUNDS_PER_QUESTION: usize = 16;

/// What one team's messages run on.
pub(super) struct Mailboxes {
    pub offset: usize,
    pub members: Arc<[usize]>,
    pub rank: usize,
    pub timeout: TeamTimeout,
    /// The routes that have a message under way.
    pub busy: Lock<BTreeSet<Route>>,
}

/// A batch's messages on one route, which pass one after another.
struct Run<'a, T> {
    engine: &'a Engine<T>,
    team: &'a Mailboxes,
    /// Those that are not over.
    left: &'a [Message],
    /// Whether the first has been asked for.
    is_wanted: bool,
    /// Of its chunks.
    offered: usize,
    taken: usize,
    buffers: [Option<usize>; 2],
}

impl<T: Transport> Run<'_, T> {
    fn peer(&self) -> usize {
        self.team.members[self.left[0].route.peer]
    }

    fn tell(&self, word: usize, value: u64) -> Result<()> {
        let offset = self.team.offset + self.team.rank * MAILBOX_BYTES + word;
        // SAFETY: each member has a mailbox for each.
        unsafe { self.engine.transport.store(self.peer(), offset, value) }
    }

    /// Takes what the peer has written, if it has.
    fn hear(&self, word: usize) -> Result<Option<u64>> {
        let Engine { transport, rank, .. } = self.engine;
        let offset = self.team.offset + self.left[0].route.peer * MAILBOX_BYTES + word;
        // SAFETY: as in `tell`.
        unsafe {
            let has_come = transport.load(*rank, offset)? != 0;
            has_come.then(|| transport.atomic(*rank, offset, AtomicOp::Set(0))).transpose()
        }
    }

    /// An empty message has one too.
    fn chunk(&self, index: usize) -> Option<Range<usize>> {
        let (start, bytes) = (index * CHUNK, self.left[0].envelope.bytes());
        (index == 0 || start < bytes).then_some(start..bytes.min(start + CHUNK))
    }

    /// Does something that needs no waiting, and says whether there was any.
    ///
    /// # Safety
    /// The messages' memory is allocated.
    unsafe fn step(&mut self) -> Result<bool> {
        let Some(&message) = self.left.first() else { return Ok(false) };
        // SAFETY: the caller's promise is the same.
        let has_moved = unsafe {
            if message.route.is_send { self.send(message)? } else { self.receive(message)? }
        };
        if self.chunk(self.taken).is_none() {
            (self.left, self.is_wanted, self.offered, self.taken) = (&self.left[1..], false, 0, 0);
        }
        Ok(has_moved)
    }

    unsafe fn send(&mut self, Message { place, envelope, .. }: Message) -> Result<bool> {
        let engine = self.engine;
        if !self.is_wanted {
            let Some(wanted) = self.hear(WANTED)?.map(bytemuck::cast) else { return Ok(false) };
            if wanted != envelope {
                return Err(Envelope::mismatch((engine.rank, envelope), (self.peer(), wanted)));
            }
            self.is_wanted = true;
            return Ok(true);
        }
        if self.taken < self.offered && self.hear(EMPTY + self.taken % 2 * 8)?.is_some() {
            engine.buffers.lock().extend(self.buffers[self.taken % 2].take());
            self.taken += 1;
            return Ok(true);
        }
        let Some(chunk) = self.chunk(self.offered).filter(|_| self.offered < self.taken + 2) else {
            return Ok(false);
        };
        let offer = match place.advanced(chunk.start) {
            _ if chunk.is_empty() => 0,
            Place::Heap { pe, offset } if pe == engine.rank => offset,
            src => {
                let Some(buffer) = engine.buffers.lock().pop() else { return Ok(false) };
                self.buffers[self.offered % 2] = Some(buffer);
                // SAFETY: the chunk lies in the source, and fits a buffer.
                unsafe { engine.start_copy(engine.own(buffer), src, chunk.len()) }?;
                buffer
            }
        };
        engine.transport.quiet()?;
        self.tell(FULL + self.offered % 2 * 8, offer as u64 + 1)?;
        self.offered += 1;
        Ok(true)
    }

    unsafe fn receive(&mut self, Message { place, envelope, .. }: Message) -> Result<bool> {
        if !std::mem::replace(&mut self.is_wanted, true) {
            return self.tell(WANTED, bytemuck::cast(envelope)).map(|()| true);
        }
        let Some(offer) = self.hear(FULL + self.taken % 2 * 8)? else { return Ok(false) };
        if let Some(chunk) = self.chunk(self.taken).filter(|chunk| !chunk.is_empty()) {
            let src = Place::Heap { pe: self.peer(), offset: offer as usize - 1 };
            // SAFETY: the sender has seen the same length, and keeps the chunk there until it is told.
            unsafe { self.engine.start_copy(place.advanced(chunk.start), src, chunk.len()) }?;
        }
        self.tell(EMPTY + self.taken % 2 * 8, 1)?;
        self.taken += 1;
        Ok(true)
    }
}

impl<T: Transport> Engine<T> {
    /// Runs a batch to its local completion.
    ///
    /// # Safety
    /// As for [`Stream::submit_messages`](crate::Stream::submit_messages).
    pub unsafe fn pass_messages(&self, slot: usize, batch: &[Message]) -> Result<()> {
        let team = &*self.mailboxes[slot].lock().clone().ok_or(Error::Finished)?;
        let routes = || batch.chunk_by(|one, next| one.route == next.route);
        if let Some(route) =
            routes().map(|run| run[0].route).find(|&it| !team.busy.lock().insert(it))
        {
            return Err(route.overlap(self.rank, team.members[route.peer]));
        }
        let start = |left| Run {
            engine: self,
            team,
            left,
            is_wanted: false,
            offered: 0,
            taken: 0,
            buffers: [None; 2],
        };
        let (mut runs, timeout) =
            (Vec::from_iter(routes().map(start)), team.timeout.get().unwrap_or(self.timeout));
        while !runs.is_empty() {
            let (awaited, rounds) = (runs[0].left[0], Cell::new(0));
            let status = || {
                rounds.set(rounds.get() + 1);
                self.status()?;
                if rounds.get() % ROUNDS_PER_QUESTION == 0 {
                    self.ask_after(team, awaited)
                } else {
                    Ok(())
                }
            };
            let moved = self.poller.until(timeout, status, || {
                // SAFETY: the caller's promise is the same.
                let step = |has_moved, run: &mut Run<T>| Ok(unsafe { run.step() }? || has_moved);
                runs.iter_mut().try_fold(false, step).map(|has_moved| has_moved.then_some(()))
            })?;
            if moved.is_none() {
                let missing = Vec::from_iter(BTreeSet::from_iter(runs.iter().map(Run::peer)));
                return Err(Error::Timeout {
                    pe: self.rank,
                    waiting_for: awaited.route.describe(awaited.envelope, runs[0].peer()),
                    last_calls: self.last_calls(&missing, &missing),
                    missing,
                    after: timeout,
                });
            }
            runs.retain(|run| !run.left.is_empty());
        }
        routes().for_each(|run| _ = team.busy.lock().remove(&run[0].route));
        self.transport.quiet()
    }

    /// Notes what this PE waits in, and fails if the peer has finished without it.
    fn ask_after(&self, team: &Mailboxes, Message { route, envelope, .. }: Message) -> Result<()> {
        let (pe, call) = (team.members[route.peer], Signature::new(route.operation()));
        self.note(&LastCall::collective(&call, true, team.members.len(), 0))?;
        if !self.last_call(pe)?.is_finish() {
            return Ok(());
        }
        let (own, finish) = (route.describe(envelope, pe), Operation::Finish);
        Err(Error::Mismatch {
            calls: format!("PE {} entered {own}; PE {pe} entered {finish}", self.rank),
        })
    }
}
