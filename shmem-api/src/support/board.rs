//! A meeting of a team's members, built from reads of each other's memory.

use std::cell::Cell;
use std::time::Duration;

use bytemuck::{Zeroable, bytes_of, bytes_of_mut};

use super::{LastCall, Poller, digest};
use crate::backend::Signature;
use crate::{Error, Operation, Result};

/// Blocking access to the heap, as a [`Board`] needs it.
///
/// # Safety
/// For each unsafe method: the PE exists, and the bytes lie in the heap.
#[allow(
    clippy::missing_safety_doc,
    clippy::missing_errors_doc,
    reason = "stated once; all errors are fatal"
)]
pub trait Wire {
    /// This PE's rank.
    fn rank(&self) -> usize;
    /// How to wait, and for how long.
    fn patience(&self) -> (Poller, Duration);
    /// Whether any PE has failed. It need not be cheap.
    fn health(&self) -> Result<()>;
    /// Writes this PE's heap.
    unsafe fn post(&self, offset: usize, bytes: &[u8]) -> Result<()>;
    /// Writes a word of this PE's heap, so that whoever sees it also sees what was posted before.
    unsafe fn publish(&self, offset: usize, word: u64) -> Result<()>;
    /// Reads a published word.
    unsafe fn peek(&self, pe: usize, offset: usize) -> Result<u64>;
    /// Reads any PE's heap.
    unsafe fn fetch(&self, pe: usize, offset: usize, bytes: &mut [u8]) -> Result<()>;
    /// Keeps this PE's last call where its peers can read it.
    fn note(&self, call: &LastCall) -> Result<()>;
    /// What a PE has last noted.
    fn last_call(&self, pe: usize) -> Result<LastCall>;
    /// Describes the last calls of `pes`, for a timeout.
    fn last_calls(&self, missing: &[usize], pes: &[usize]) -> String;
}

/// A waiter asks whether its peer has finished in one of this many rounds, as that costs a remote read.
const ROUNDS_PER_QUESTION: u32 = 16;

/// Where a record's signature and payload begin. With its epoch, they share one cache line.
const SIGNATURE: usize = 8;
const PAYLOAD: usize = SIGNATURE + size_of::<Signature>();
const RECORD: usize = Board::CAPACITY + 256;

/// Each member writes a record in its own heap, and reads everyone else's.
///
/// Two records take turns. A member can overwrite one only after the next meeting, which every other
/// member enters only once it has finished reading.
#[derive(Debug)]
pub struct Board {
    offset: usize,
    epoch: u64,
    on_stream: bool,
}

impl Board {
    /// The most payload that one meeting carries.
    pub const CAPACITY: usize = 16 << 10;
    /// The heap that a board takes.
    pub const BYTES: usize = 2 * RECORD;

    /// Clears this PE's records. All members must have done so before any of them meets.
    ///
    /// # Safety
    /// [`BYTES`](Self::BYTES) at `offset` are set aside for this board on every member, and it is only
    /// used with this wire and with members that exist.
    ///
    /// # Errors
    /// The wire's.
    pub unsafe fn new(wire: &impl Wire, offset: usize) -> Result<Self> {
        for record in [offset, offset + RECORD] {
            // SAFETY: the word lies in the board.
            unsafe { wire.publish(record, 0) }?;
        }
        Ok(Self { offset, epoch: 0, on_stream: false })
    }

    /// Makes messages say that its meetings are those of streams.
    #[must_use]
    pub fn on_stream(self) -> Self {
        Self { on_stream: true, ..self }
    }

    fn record(&self, epoch: u64) -> usize {
        self.offset + (epoch % 2) as usize * RECORD
    }

    /// Where the payload of the next meeting goes. It can be read until the meeting after that.
    #[inline]
    pub fn next_payload(&self) -> usize {
        self.record(self.epoch + 1) + PAYLOAD
    }

    /// Returns once all `members` have arrived with the same signature.
    ///
    /// # Errors
    /// [`Error::Mismatch`], [`Error::Timeout`], or the wire's.
    #[inline]
    pub fn meet(&mut self, wire: &impl Wire, members: &[usize], call: &Signature) -> Result<()> {
        self.arrive(wire, members.len(), call)?;
        self.await_members(wire, members, call)
    }

    /// The first half of a meeting, which waits for nobody.
    #[inline]
    pub(crate) fn arrive(&mut self, wire: &impl Wire, size: usize, call: &Signature) -> Result<()> {
        self.epoch += 1;
        let (epoch, record) = (self.epoch, self.record(self.epoch));
        // SAFETY: both lie in this record.
        unsafe {
            wire.post(record + SIGNATURE, bytes_of(call))?;
            wire.publish(record, epoch)?;
        }
        // After the record, so that no peer waits for it.
        wire.note(&LastCall::collective(call, self.on_stream, size, epoch))
    }

    /// Whether the other members arrive too, in about the time that a cache line takes to cross.
    #[inline]
    pub(crate) fn fills_at_once(&self, wire: &impl Wire, members: &[usize]) -> bool {
        let (record, rank) = (self.record(self.epoch), wire.rank());
        // SAFETY: the word lies in this record, on a member.
        let epoch_of = |pe| unsafe { wire.peek(pe, record) }.ok();
        let has_arrived = |&pe: &usize| pe == rank || epoch_of(pe) == Some(self.epoch);
        wire.patience().0.holds_at_once(|| members.iter().all(has_arrived))
    }

    /// The second half.
    #[inline]
    pub(crate) fn await_members(
        &self,
        wire: &impl Wire,
        members: &[usize],
        call: &Signature,
    ) -> Result<()> {
        let (epoch, record, rank) = (self.epoch, self.record(self.epoch), wire.rank());
        // SAFETY: every access here and below lies in this record, on a member.
        let has_arrived =
            |pe| Ok::<_, Error>(pe == rank || unsafe { wire.peek(pe, record) }? == epoch);
        let call_of = |pe| {
            let mut theirs = Signature::zeroed();
            // SAFETY: as above.
            unsafe { wire.fetch(pe, record + SIGNATURE, bytes_of_mut(&mut theirs)) }
                .map(|()| theirs)
        };

        let (next, rounds, mut agreed) = (Cell::new(0), Cell::new(0), true);
        let can_arrive = || {
            rounds.set((rounds.get() + 1) % ROUNDS_PER_QUESTION);
            let pe = members[next.get()];
            if rounds.get() == 0 && wire.last_call(pe)?.is_finish() && !has_arrived(pe)? {
                let finish = Signature::new(Operation::Finish);
                return Err(Signature::mismatch([(pe, finish), (rank, *call)]));
            }
            Ok(())
        };
        let (poller, after) = wire.patience();
        let all_arrived = poller.until(
            after,
            || wire.health().and_then(|()| can_arrive()),
            || {
                while let Some(&pe) = members.get(next.get()) {
                    if !has_arrived(pe)? {
                        return Ok(None);
                    }
                    agreed &= pe == rank || call_of(pe)? == *call;
                    next.set(next.get() + 1);
                }
                Ok(Some(()))
            },
        )?;
        if all_arrived.is_none() {
            let next = next.get();
            let is_missing = |&pe: &usize| pe == members[next] || has_arrived(pe) != Ok(true);
            let missing: Vec<_> = members[next..].iter().copied().filter(is_missing).collect();
            let (waiting_for, last_calls) = (call.to_string(), wire.last_calls(&missing, members));
            return Err(Error::Timeout { pe: rank, waiting_for, missing, last_calls, after });
        }
        if !agreed {
            let calls: Result<Vec<_>> = members.iter().map(|&pe| Ok((pe, call_of(pe)?))).collect();
            return Err(Signature::mismatch(calls?));
        }
        Ok(())
    }

    /// Does what [`Team::exchange`](crate::Team::exchange) promises.
    ///
    /// # Errors
    /// As for [`meet`](Self::meet).
    #[inline]
    pub fn exchange(
        &mut self,
        wire: &impl Wire,
        members: &[usize],
        call: &Signature,
        mine: &[u8],
        all: &mut [u8],
    ) -> Result<()> {
        if mine.is_empty() {
            return self.meet(wire, members, call);
        }
        for (index, chunk) in mine.chunks(Self::CAPACITY).enumerate() {
            let payload = self.next_payload();
            // SAFETY: a chunk fits in a record.
            unsafe { wire.post(payload, chunk) }?;
            self.meet(wire, members, call)?;
            for (&pe, theirs) in members.iter().zip(all.chunks_exact_mut(mine.len())) {
                // SAFETY: a chunk fits in a record.
                unsafe {
                    wire.fetch(pe, payload, &mut theirs[index * Self::CAPACITY..][..chunk.len()])
                }?;
            }
        }
        Ok(())
    }
}

/// Which PEs share a host, and which have each other mapped.
#[derive(Debug)]
pub struct Neighbours {
    /// By PE: a name for its host, and one for the set of PEs that it has mapped.
    places: Vec<[u64; 2]>,
}

impl Neighbours {
    /// Learns them on the world's board.
    ///
    /// # Errors
    /// As for [`Board::meet`].
    pub fn discover(
        board: &mut Board,
        wire: &impl Wire,
        world: &[usize],
        is_mapped: impl Fn(usize) -> bool,
    ) -> Result<Self> {
        let name = |file| std::fs::read(file).unwrap_or_default();
        let host =
            digest((name("/proc/sys/kernel/hostname"), name("/proc/sys/kernel/random/boot_id")));
        let mapped: Vec<_> =
            world.iter().filter(|&&pe| pe == wire.rank() || is_mapped(pe)).collect();
        let mut places = vec![[0; 2]; world.len()];
        let call = Signature::new(Operation::Start);
        board.exchange(
            wire,
            world,
            &call,
            bytes_of(&[host, digest(mapped)]),
            bytemuck::cast_slice_mut(&mut places),
        )?;
        Ok(Self { places })
    }

    /// The PEs on `pe`'s host.
    pub fn node(&self, pe: usize) -> Vec<usize> {
        self.alike(pe, 0)
    }

    /// The PEs that have the same PEs mapped as `pe`. Each counts itself, so they have each other.
    pub fn shared(&self, pe: usize) -> Vec<usize> {
        self.alike(pe, 1)
    }

    /// Whether all of these PEs have each other mapped.
    pub fn are_mapped(&self, pes: &[usize]) -> bool {
        pes.iter().all(|&pe| self.places[pe][1] == self.places[pes[0]][1])
    }

    fn alike(&self, pe: usize, aspect: usize) -> Vec<usize> {
        (0..self.places.len())
            .filter(|&other| self.places[other][aspect] == self.places[pe][aspect])
            .collect()
    }
}
