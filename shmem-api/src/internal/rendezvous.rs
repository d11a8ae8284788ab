//! An all-gather among PEs that are no team, and so share no scratch and no count of their calls.
//!
//! Each pair has a count instead. A PE keeps a word for each peer, and raises it twice in every call that
//! names that peer: once its record is ready, and once it has read all the others' records. So a PE that
//! is busy with other members is only late, and one that names this PE in another list is a mismatch.

use std::cell::Cell;
use std::collections::HashMap;
use std::time::Duration;

use bytemuck::{bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};

use super::{LastCall, Wire, digest};
use crate::backend::Signature;
use crate::error::who_did_what;
use crate::{Error, Operation, Result};

/// A record starts with a digest of the call, and the number of its members.
const PAYLOAD: usize = 16;
/// The words follow the payload, and the list of members follows them.
const WORDS: usize = PAYLOAD + (1 << 10);

/// A waiter asks whether a peer has finished in one of this many rounds, as that costs a remote read.
const ROUNDS_PER_QUESTION: u32 = 16;

/// One PE's side of every rendezvous.
#[derive(Debug)]
pub struct Rendezvous {
    offset: usize,
    n_pes: usize,
    /// The word for each peer that has been named.
    counts: HashMap<usize, u64>,
}

impl Rendezvous {
    /// The heap that it takes.
    pub const fn bytes(n_pes: usize) -> usize {
        (WORDS + 16 * n_pes).next_multiple_of(256)
    }

    /// Clears this PE's words. All PEs must have done so before any of them calls.
    ///
    /// # Safety
    /// [`bytes`](Self::bytes) at `offset` are set aside for it on all `n_pes`, and it is only used with this wire.
    ///
    /// # Errors
    /// The wire's.
    pub unsafe fn new(wire: &impl Wire, offset: usize, n_pes: usize) -> Result<Self> {
        // SAFETY: the words lie in those bytes.
        unsafe { wire.post(offset + WORDS, &vec![0; 8 * n_pes]) }?;
        Ok(Self { offset, n_pes, counts: HashMap::new() })
    }

    /// Does what [`Shmem::rendezvous`](crate::Shmem::rendezvous) promises.
    ///
    /// # Safety
    /// As for that.
    ///
    /// # Errors
    /// A mismatch, a timeout, or the wire's.
    pub unsafe fn gather(
        &mut self,
        wire: &impl Wire,
        members: &[usize],
        mine: &[u8],
        all: &mut [u8],
        timeout: Duration,
    ) -> Result<()> {
        let (header, bytes) = ([digest((members, mine.len())), members.len() as u64], mine.len());
        // SAFETY: the record has room for the payload, and for a list of all PEs.
        unsafe {
            wire.post(self.offset, &[bytes_of(&header), mine].concat())?;
            wire.post(self.list(), cast_slice(members))?;
        }
        wire.note(&LastCall::collective(
            &Signature::new(Operation::TeamOf),
            false,
            members.len(),
            0,
        ))?;
        let mut record = vec![0; PAYLOAD + bytes];
        self.meet(wire, members, timeout, |this, rank| {
            let pe = members[rank];
            // SAFETY: the PE exists, and this much lies in its record.
            unsafe { wire.fetch(pe, this.offset, &mut record) }?;
            if record[..PAYLOAD] != *bytes_of(&header) {
                return Err(different_members([
                    (wire.rank(), members),
                    (pe, &this.list_of(wire, pe)?),
                ]));
            }
            all[rank * bytes..][..bytes].copy_from_slice(&record[PAYLOAD..]);
            Ok(())
        })?;
        self.meet(wire, members, timeout, |_, _| Ok(()))
    }

    fn word_for(&self, pe: usize) -> usize {
        self.offset + WORDS + 8 * pe
    }

    fn list(&self) -> usize {
        self.word_for(self.n_pes)
    }

    /// The members that `pe` has named. It cannot move on before this PE does.
    #[cold]
    fn list_of(&self, wire: &impl Wire, pe: usize) -> Result<Vec<usize>> {
        let mut size = 0_usize;
        // SAFETY: the PE exists, and the list is cut to the room that it has.
        unsafe {
            wire.fetch(pe, self.offset + 8, bytes_of_mut(&mut size))?;
            let mut list = vec![0; size.clamp(1, self.n_pes)];
            wire.fetch(pe, self.list(), cast_slice_mut(&mut list)).map(|()| list)
        }
    }

    /// Raises the members' words, and waits for theirs. `on_arrival` gets each one's place in the list.
    fn meet(
        &mut self,
        wire: &impl Wire,
        members: &[usize],
        timeout: Duration,
        mut on_arrival: impl FnMut(&Self, usize) -> Result<()>,
    ) -> Result<()> {
        for &pe in members {
            let count = *self.counts.entry(pe).and_modify(|count| *count += 1).or_insert(1);
            // SAFETY: each PE that exists has a word.
            unsafe { wire.publish(self.word_for(pe), count) }?;
        }
        let has_arrived = |pe| {
            // SAFETY: likewise.
            let count = unsafe { wire.peek(pe, self.word_for(wire.rank())) };
            count.map(|count| count >= self.counts[&pe])
        };
        let (mut missing, awaited, rounds) =
            (Vec::from_iter(0..members.len()), Cell::new(members[0]), Cell::new(0));
        let can_arrive = || {
            wire.health()?;
            rounds.set((rounds.get() + 1) % ROUNDS_PER_QUESTION);
            let pe = awaited.get();
            if rounds.get() == 0 && wire.last_call(pe)?.is_finish() && !has_arrived(pe)? {
                let calls = [(wire.rank(), Operation::TeamOf), (pe, Operation::Finish)];
                return Err(Signature::mismatch(
                    calls.map(|(pe, call)| (pe, Signature::new(call))),
                ));
            }
            Ok(())
        };
        let met = wire.polling().0.until(timeout, can_arrive, || {
            for rank in std::mem::take(&mut missing) {
                if has_arrived(members[rank])? {
                    on_arrival(self, rank)?
                } else {
                    missing.push(rank)
                }
            }
            Ok(missing.first().map(|&rank| awaited.set(members[rank])).is_none().then_some(()))
        })?;
        met.ok_or_else(|| {
            let missing = Vec::from_iter(missing.iter().map(|&rank| members[rank]));
            Error::Timeout {
                pe: wire.rank(),
                waiting_for: format!("team_of({})", listed(members, 0)),
                last_calls: wire.last_calls(&missing, members),
                missing,
                after: timeout,
            }
        })
    }
}

/// A list for a message. A long one is cut to some members around the one at `place`.
fn listed(members: &[usize], place: usize) -> String {
    const SHOWN: usize = 16;
    if members.len() <= SHOWN {
        return format!("{members:?}");
    }
    let first = place.saturating_sub(SHOWN / 2).min(members.len() - SHOWN);
    format!("{} PEs, with {:?} from place {first}", members.len(), &members[first..first + SHOWN])
}

/// The error for two PEs that have named each other in different lists.
#[cold]
pub fn different_members(mut calls: [(usize, &[usize]); 2]) -> Error {
    calls.sort_unstable();
    let [(_, one), (_, other)] = calls;
    let place = one.iter().zip(other).take_while(|(one, other)| one == other).count();
    let calls = who_did_what(
        calls.map(|(pe, members)| (pe, format!("entered team_of({})", listed(members, place)))),
    );
    let fix = match one == other {
        true => "but one of them is in the `destroy` of that team",
        false => "all must name the same PEs in the same order",
    };
    Error::Mismatch { calls: format!("{calls}; {fix}") }
}
