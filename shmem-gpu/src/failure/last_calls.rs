//! What each PE last did, for a timeout's message and for a PE that finishes too early.
//!
//! A host notes its own calls in its control block. Collectives on streams need no note, because the
//! header that each member sends to the others stays in their channels.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::{Zeroable, bytes_of, bytes_of_mut, cast, cast_slice_mut};
use parking_lot::Mutex;
use shmem_api::backend::{Place, Scope, Signature};
use shmem_api::internal::{LastCall, last_calls};
use shmem_api::{Operation, Result};

use crate::device::{Context, HostAccess, TeamState};
use crate::kernels::SIGNATURE_WORDS;
use crate::layout::LAST_CALL;
use crate::topology::MAX_MEMBERS;

/// An ordinary finish is over by then, and so never pays for looking at the channels.
const SLOW_FINISH: Duration = Duration::from_millis(250);

pub(crate) struct LastCalls {
    context: Arc<Context>,
    host: Arc<HostAccess>,
    noted: Mutex<Noted>,
}

/// The note that is in this PE's control block.
struct Noted {
    call: LastCall,
    since: Instant,
}

/// A member's last direct collective on one team.
struct Heard {
    pe: usize,
    call: Signature,
    team: Arc<TeamState>,
    /// Whether this PE has yet to enter it.
    is_ahead: bool,
}

type Header = [u64; SIGNATURE_WORDS];

/// The later of a member's two headers, and its epoch. A half-written one is the earlier.
fn newest(headers: [&Header; 2]) -> (u16, Signature) {
    let epoch = |word: u64| (word >> 48) as u16;
    let is_whole = |header: &Header| header.iter().all(|&word| epoch(word) == epoch(header[0]));
    let [even, odd] = headers;
    let odd_follows = epoch(odd[0]) == epoch(even[0]).wrapping_add(1);
    let header = if !is_whole(even) || odd_follows && is_whole(odd) { odd } else { even };
    (epoch(header[0]), cast(header.map(|word| word << 16 >> 16)))
}

impl LastCalls {
    pub fn new(context: Arc<Context>, host: Arc<HostAccess>) -> Self {
        let noted = Mutex::new(Noted { call: LastCall::zeroed(), since: Instant::now() });
        Self { context, host, noted }
    }

    /// A note costs a kernel, so one that would only repeat the last is left out.
    pub fn note(&self, call: &LastCall) -> Result<()> {
        let (call, mut noted) = (call.uncounted(), self.noted.lock());
        if noted.call == call {
            return Ok(());
        }
        *noted = Noted { call, since: Instant::now() };
        drop(noted);
        let note = Place::Heap { pe: self.context.rank, offset: LAST_CALL };
        // SAFETY: the note lies in this PE's control block.
        unsafe { self.host.write(note, bytes_of(&call)) }
    }

    pub fn on_host(&self, pe: usize) -> Result<LastCall> {
        let (mut call, note) = (LastCall::zeroed(), Place::Heap { pe, offset: LAST_CALL });
        if pe < self.context.bases.len() {
            // SAFETY: the PE exists, and the note lies in its control block.
            unsafe { self.host.read(bytes_of_mut(&mut call), note) }?;
        }
        Ok(call)
    }

    /// Reads only this PE's memory.
    fn heard(&self) -> Result<Vec<Heard>> {
        let mut heard = Vec::new();
        for team in self.context.teams.all().filter(|team| team.bases.is_some()) {
            let mut headers = vec![Header::zeroed(); 2 * MAX_MEMBERS];
            let channel = Place::Heap { pe: self.context.rank, offset: team.scratch.channel.start };
            // SAFETY: the headers start the team's channel.
            unsafe { self.host.read(cast_slice_mut(&mut headers), channel) }?;
            let of = |rank: usize| newest([&headers[rank], &headers[MAX_MEMBERS + rank]]);
            for (rank, &pe) in team.members.iter().enumerate() {
                let (epoch, call) = of(rank);
                if epoch != 0 || call != Signature::zeroed() {
                    let is_ahead = epoch == of(team.rank).0.wrapping_add(1);
                    heard.push(Heard { pe, call, team: team.clone(), is_ahead });
                }
            }
        }
        Ok(heard)
    }

    /// The last calls of `pes`. Those that are not mapped are not asked, because a vendor's read of a
    /// dead PE never ends.
    pub fn describe(&self, missing: &[usize], pes: &[usize]) -> String {
        let heard = self.heard().unwrap_or_default();
        last_calls(missing, pes.iter().copied(), |pe| {
            let on_host = self.context.bases[pe].and_then(|_| self.on_host(pe).ok());
            let on_host = on_host.map_or("could not be asked".into(), |call| call.to_string());
            let on_stream = (heard.iter().filter(|heard| heard.pe == pe))
                .filter(|heard| heard.is_ahead || heard.team.slot == Scope::World as usize)
                .max_by_key(|heard| heard.is_ahead);
            on_stream.map_or(on_host.clone(), |Heard { call, team, .. }| {
                let on_stream = LastCall::collective(call, true, team.members.len(), 0);
                format!("{on_host}, and {on_stream}")
            })
        })
    }

    /// Fails if this PE is in its finish while a peer's stream waits for it in a collective.
    pub fn check_nobody_is_left_behind(&self) -> Result<()> {
        let Noted { call, since } = *self.noted.lock();
        if !call.is_finish() || since.elapsed() < SLOW_FINISH {
            return Ok(());
        }
        let waiting = self.heard()?.into_iter().filter(|heard| heard.is_ahead);
        let mut calls = vec![(self.context.rank, Signature::new(Operation::Finish))];
        calls.extend(waiting.map(|heard| (heard.pe, heard.call)));
        if calls.len() == 1 { Ok(()) } else { Err(Signature::mismatch(calls)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_whole_header_counts_also_where_epochs_wrap() {
        let header = |epoch: u64| [epoch << 48 | 7; SIGNATURE_WORDS];
        for (even, odd, expected) in
            [(0, 1, 1), (2, 1, 2), (0, 0xffff, 0), (0xfffe, 0xffff, 0xffff)]
        {
            let (epoch, call) = newest([&header(even), &header(odd)]);
            assert_eq!((epoch, cast(call)), (expected, [7_u64; SIGNATURE_WORDS]));
        }
        let mut torn = header(2);
        torn[0] = 4 << 48;
        assert_eq!(newest([&torn, &header(3)]).0, 3);
    }
}
