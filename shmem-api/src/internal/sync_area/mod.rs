//! A barrier that also compares the members' calls, built from reads of each other's memory. Its area of
//! the heap is what OpenSHMEM once called a `pSync` array.

mod collectives;
mod diagnosis;

use std::cell::Cell;
use std::time::Duration;

use bytemuck::{Zeroable, bytes_of, bytes_of_mut};

use super::{LastCall, TeamTimeout, Wire, is_bookkeeping};
use crate::Result;
use crate::backend::Signature;

/// A waiter asks whether its peer has finished in one of this many rounds, as that costs a remote read.
const ROUNDS_PER_QUESTION: u32 = 16;

/// Where a record's signature and payload begin. With its epoch, they share one cache line.
const SIGNATURE: usize = 8;
const PAYLOAD: usize = SIGNATURE + size_of::<Signature>();
/// What a record takes beyond its capacity. The first record's last line is a large team's leader's.
const OVERHEAD: usize = 256;

/// Each member writes a record in its own heap, and reads everyone else's. In a large
/// team only the first member, its leader, reads them, and the others wait for its word.
///
/// Two records take turns. A member can overwrite one only after the next barrier, which every other
/// member enters only once it has finished reading.
#[derive(Debug)]
pub struct SyncArea {
    offset: usize,
    capacity: usize,
    epoch: u64,
    /// How many of the program's collectives have begun here, and the epoch at which the last call did.
    collectives: u64,
    first_epoch: u64,
    on_stream: bool,
    timeout: TeamTimeout,
}

impl SyncArea {
    /// The payload that one barrier usually carries, and the least that a sync area can be made for.
    pub const CAPACITY: usize = 16 << 10;
    /// See [`CAPACITY`](Self::CAPACITY).
    pub const LEAST_CAPACITY: usize = 4 << 10;

    /// The heap that a sync area takes.
    pub const fn bytes(capacity: usize) -> usize {
        2 * (capacity + OVERHEAD)
    }

    /// How many members of a large team work on the data of all.
    pub(crate) const WORKERS: usize = 32;

    /// Whether a team is too large for every member to touch every other's memory. Between processes,
    /// each pair that does so costs page faults and 4 KiB of page tables.
    #[inline]
    pub(crate) fn is_large(size: usize) -> bool {
        size > 2 * Self::WORKERS
    }

    /// Clears this PE's records. All members must have done so before any of them arrives.
    ///
    /// # Safety
    /// [`bytes`](Self::bytes) at `offset` are set aside for this sync area on every member, and it is only
    /// used with this wire and with members that exist.
    ///
    /// # Errors
    /// The wire's.
    pub unsafe fn new(wire: &impl Wire, offset: usize, capacity: usize) -> Result<Self> {
        let (epoch, collectives, first_epoch, on_stream, timeout) = Default::default();
        let sync = Self { offset, capacity, epoch, collectives, first_epoch, on_stream, timeout };
        for word in [sync.record(0), sync.record(1), sync.released()] {
            // SAFETY: the word lies in the sync area.
            unsafe { wire.publish(word, 0) }?;
        }
        Ok(sync)
    }

    /// Makes messages say that its barriers are those of streams.
    #[must_use]
    pub fn on_stream(self) -> Self {
        Self { on_stream: true, ..self }
    }

    /// Makes `timeout` bound its waits, once that is set.
    #[must_use]
    pub fn within(self, timeout: &TeamTimeout) -> Self {
        Self { timeout: timeout.clone(), ..self }
    }

    #[inline]
    fn limit(&self, wire: &impl Wire) -> Duration {
        self.timeout.get().unwrap_or(wire.polling().1)
    }

    /// The most payload that one barrier carries.
    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    fn record(&self, epoch: u64) -> usize {
        self.offset + (epoch % 2) as usize * (self.capacity + OVERHEAD)
    }

    /// Where a large team's leader gives the last epoch that it has seen everyone reach.
    fn released(&self) -> usize {
        self.record(1) - 64
    }

    /// Where the payload of the next barrier goes. It can be read until the barrier after that.
    #[inline]
    pub fn next_payload(&self) -> usize {
        self.record(self.epoch + 1) + PAYLOAD
    }

    /// Returns once all `members` have arrived with the same signature.
    ///
    /// # Errors
    /// A mismatch, a timeout, or the wire's.
    #[inline]
    pub fn barrier(&mut self, wire: &impl Wire, members: &[usize], call: &Signature) -> Result<()> {
        self.arrive(wire, members.len(), call)?;
        self.await_members(wire, members, call).map(drop)
    }

    /// A further barrier within one call.
    #[inline]
    pub(crate) fn barrier_again(
        &mut self,
        wire: &impl Wire,
        members: &[usize],
        call: &Signature,
    ) -> Result<()> {
        self.advance(wire, members.len(), call)?;
        self.await_members(wire, members, call).map(drop)
    }

    /// The first half of a call's first barrier, which waits for nobody.
    #[inline]
    pub(crate) fn arrive(&mut self, wire: &impl Wire, size: usize, call: &Signature) -> Result<()> {
        self.collectives += count_of(call);
        self.first_epoch = self.epoch + 1;
        self.advance(wire, size, call)
    }

    #[inline]
    fn advance(&mut self, wire: &impl Wire, size: usize, call: &Signature) -> Result<()> {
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

    /// Whether the other members arrive in the same call, in about the time that a cache line takes to
    /// cross. If so, the barrier needs no second half.
    #[inline]
    pub(crate) fn fills_at_once(
        &self,
        wire: &impl Wire,
        members: &[usize],
        call: &Signature,
    ) -> bool {
        let agrees = |&pe: &usize| {
            pe == wire.rank()
                || matches!(self.has_arrived(wire, pe), Ok(true))
                    && self.call_of(wire, pe).is_ok_and(|theirs| theirs.agrees_with(call))
        };
        !Self::is_large(members.len())
            && wire.polling().0.holds_at_once(|| members.iter().all(agrees))
    }

    #[inline]
    fn has_arrived(&self, wire: &impl Wire, pe: usize) -> Result<bool> {
        // SAFETY: the word lies in this record, on a member.
        Ok(pe == wire.rank() || unsafe { wire.peek(pe, self.record(self.epoch)) }? == self.epoch)
    }

    /// What a member that has arrived is in.
    #[inline]
    fn call_of(&self, wire: &impl Wire, pe: usize) -> Result<Signature> {
        let (mut call, offset) = (Signature::zeroed(), self.record(self.epoch) + SIGNATURE);
        // SAFETY: the signature lies in this record, on a member.
        unsafe { wire.fetch(pe, offset, bytes_of_mut(&mut call)) }.map(|()| call)
    }

    /// The second half. Unless the team is large, it gives whether the placements are equal too.
    #[inline]
    pub(crate) fn await_members(
        &self,
        wire: &impl Wire,
        members: &[usize],
        call: &Signature,
    ) -> Result<bool> {
        let (rank, is_large) = (wire.rank(), Self::is_large(members.len()));
        if is_large && rank != members[0] {
            return self.await_leader(wire, members, call).map(|()| true);
        }
        let (next, mut agreed, mut all_alike) = (Cell::new(0), true, true);
        let awaited = || members[next.get()];
        self.wait(wire, members, call, awaited, || {
            while let Some(&pe) = members.get(next.get()) {
                if !self.has_arrived(wire, pe)? {
                    return Ok(false);
                }
                if pe != rank
                    && let theirs = self.call_of(wire, pe)?
                    && theirs != *call
                {
                    (agreed, all_alike) = (agreed && theirs.agrees_with(call), false);
                }
                next.set(next.get() + 1);
            }
            Ok(true)
        })?;
        match (agreed, is_large) {
            (false, _) => Err(self.mismatch(wire, members, call)?),
            // SAFETY: the word lies in the sync area.
            (true, true) => unsafe { wire.publish(self.released(), self.epoch) }.map(|()| true),
            (true, false) => Ok(all_alike),
        }
    }

    /// A leader that finds a mismatch ends the world, and so this wait.
    #[inline(never)]
    fn await_leader(&self, wire: &impl Wire, members: &[usize], call: &Signature) -> Result<()> {
        // SAFETY: the word lies in the sync area, on a member.
        let is_over = || Ok(unsafe { wire.peek(members[0], self.released()) }? == self.epoch);
        self.wait(wire, members, call, || members[0], is_over)
    }

    /// `awaited` gives the member that `is_over` last waited for.
    #[inline]
    fn wait(
        &self,
        wire: &impl Wire,
        members: &[usize],
        call: &Signature,
        awaited: impl Fn() -> usize,
        mut is_over: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        let rounds = Cell::new(0);
        let can_arrive = || {
            wire.health()?;
            rounds.set((rounds.get() + 1) % ROUNDS_PER_QUESTION);
            // In a call's later barriers every member is inside that call, which may be the finish.
            let (pe, asks) = (awaited(), rounds.get() == 0 && self.epoch == self.first_epoch);
            if asks && wire.last_call(pe)?.is_finish() && !self.has_arrived(wire, pe)? {
                wire.await_turn_to_explain(members.len())?;
                return Err(self.finished_early(wire, members, call, pe)?);
            }
            Ok(())
        };
        match wire
            .polling()
            .0
            .until(self.limit(wire), can_arrive, || Ok(is_over()?.then_some(())))?
        {
            Some(()) => Ok(()),
            None => {
                wire.await_turn_to_explain(members.len())?;
                Err(self.timed_out(wire, members, call, awaited()))
            }
        }
    }
}

/// What `call` adds to the program's count of collectives.
#[inline]
fn count_of(call: &Signature) -> u64 {
    u64::from(!call.operation().is_some_and(is_bookkeeping))
}
