//! What each PE last did, for a timeout's message and for a PE that finishes too early.
//!
//! A host notes its own calls in its control block. Collectives on streams need no note, because the
//! header that each member sends to the others stays in their channels.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::{Zeroable, bytes_of, cast, cast_slice_mut};
use shmem_api::backend::{Scope, Signature};
use shmem_api::internal::{LastCall, Wire, last_calls};
use shmem_api::{Operation, Result};

use crate::args::{MAX_MEMBERS, SIGNATURE_WORDS};
use crate::gpu::Gpu;
use crate::layout::LAST_CALL;
use crate::team::TeamState;

/// Where `Channel` in `meeting.cuh` has its headers.
const HEADERS: usize = 256;

/// An ordinary finish is over by then, and so never pays for looking at the channels.
const SLOW_FINISH: Duration = Duration::from_millis(250);

/// The note that is in this PE's control block.
pub(crate) struct Noted {
    call: LastCall,
    since: Instant,
}

impl Default for Noted {
    fn default() -> Self {
        Self { call: LastCall::zeroed(), since: Instant::now() }
    }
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

impl Gpu {
    /// A note costs a kernel, so one that would only repeat the last is left out.
    pub fn note_call(&self, call: &LastCall) -> Result<()> {
        let (call, mut noted) = (call.uncounted(), self.noted.lock());
        if noted.call == call {
            return Ok(());
        }
        *noted = Noted { call, since: Instant::now() };
        drop(noted);
        // SAFETY: the note lies in this PE's control block.
        unsafe { self.post(LAST_CALL, bytes_of(&call)) }
    }

    /// Reads only this PE's memory.
    fn heard(&self) -> Result<Vec<Heard>> {
        let mut heard = Vec::new();
        let teams = self.teams.iter().filter_map(|team| team.read_recursive().clone());
        for team in teams.filter(|team| team.direct.is_some()) {
            let mut headers = vec![Header::zeroed(); 2 * MAX_MEMBERS];
            // SAFETY: the headers lie in the team's channel.
            unsafe {
                self.fetch(self.rank, team.scratch.channel + HEADERS, cast_slice_mut(&mut headers))
            }?;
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
    pub fn describe_last_calls(&self, missing: &[usize], pes: &[usize]) -> String {
        let heard = self.heard().unwrap_or_default();
        last_calls(missing, pes.iter().copied(), |pe| {
            let on_host = self.bases[pe].and_then(|_| self.last_call(pe).ok());
            let on_host = on_host.map_or("could not be asked".into(), |call| call.to_string());
            let on_stream = (heard.iter().filter(|heard| heard.pe == pe))
                .filter(|heard| heard.is_ahead || heard.team.slot == Scope::World as usize)
                .max_by_key(|heard| heard.is_ahead);
            on_stream.map_or(on_host.clone(), |Heard { call, team, .. }| {
                format!(
                    "{on_host}, and {}",
                    LastCall::collective(call, true, team.members.len(), 0)
                )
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
        let mut calls = vec![(self.rank, Signature::new(Operation::Finish))];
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
