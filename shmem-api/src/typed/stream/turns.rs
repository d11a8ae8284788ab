//! A team's collectives take effect in the order in which the host queued them, whatever their streams.
//!
//! Each call, or replay of a graph, is one *turn* at the team. Only a turn on another stream than the
//! last one has to wait for anything.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::PeStream;
use crate::backend::{AnyCollective, Event, Norm, Op, Place, Site, Turn};
use crate::typed::team::{PeTeam, Turns};
use crate::typed::world::lease::Lease;
use crate::typed::world::timeline::NO_STREAM;
use crate::watch::About;
use crate::{Error, Operation, Result, Stream};

const BEING_QUEUED: u64 = u64::MAX;

/// While this lives, no other thread queues on the team.
pub(crate) struct Queueing<'a> {
    turns: &'a Turns,
    stream: u64,
}

impl Queueing<'_> {
    pub fn ends_with(&self, event: Arc<dyn Event>) {
        *self.turns.end.lock() = Some(event);
    }
}

impl Drop for Queueing<'_> {
    #[inline]
    fn drop(&mut self) {
        self.turns.stream.store(self.stream, Release);
    }
}

impl PeStream {
    /// Makes what is queued next follow the team's earlier turns.
    #[inline]
    pub(crate) fn begin_turn<'a>(&self, team: &'a PeTeam, site: Site) -> Result<Queueing<'a>> {
        let turns = &*team.turns;
        let last = turns.stream.swap(BEING_QUEUED, Acquire);
        if last == BEING_QUEUED {
            return Err(self.collide(turns, site));
        }
        turns.site.store(std::ptr::from_ref(site).cast_mut(), Relaxed);
        let queueing = Queueing { turns, stream: self.number };
        if last != self.number && last != NO_STREAM {
            self.follow(team, site)?;
        }
        Ok(queueing)
    }

    #[cold]
    fn follow(&self, team: &PeTeam, site: Site) -> Result<()> {
        let end = team.turns.end.lock().take();
        let followed = end.map_or(Ok(()), |end| self.stream.wait_event(&end, site));
        // SAFETY: the turn that comes next keeps the team.
        let followed = followed.and_then(|()| unsafe { self.stream.await_turns(team.slot, site) });
        self.world.escalate(followed)
    }

    #[cold]
    fn collide(&self, turns: &Turns, site: Site) -> Error {
        // SAFETY: only static references are stored there.
        let other = unsafe { &*turns.site.load(Relaxed) };
        let calls = format!(
            "two threads of PE {} queued collectives on one team at once, at {other} and at {site}; \
             let them take turns in the same order on every PE, or give each a team of its own",
            self.world.rank
        );
        self.world.raise(Error::Mismatch { calls })
    }

    /// Queues one collective call, whose operations `queue` submits. `sides` are its bytes, and its destination's
    /// offset if it has one.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit), of each operation. The team is among the leases.
    #[inline(always)]
    pub(crate) unsafe fn take_turn(
        &self,
        team: &PeTeam,
        leases: &[&Arc<Lease>],
        (operation, sides): (Operation, (usize, Option<usize>)),
        site: Site,
        queue: impl FnOnce(&mut InTurn) -> Result<()>,
    ) -> Result<()> {
        self.world.check()?;
        let is_captured = self.note_captured(|graph| graph.add_collective(team));
        let queueing = if is_captured { None } else { Some(self.begin_turn(team, site)?) };
        // Only now, as taking the turn would wait for these stores.
        let about = team.count_collectives(&self.world, true, (!is_captured).into(), sides);
        // Unlike `noted_span`, this does not ask the driver again.
        let on_stream = || (!is_captured).then_some((&*self.stream, self.track));
        let _span = self.world.noted_span(self.lane.as_deref(), operation, site, about, on_stream);
        let next = Turn { team: team.slot, opens: true, closes: false, is_captured };
        let queued = queue(&mut InTurn { stream: self, queueing: &queueing, next, site });
        // Even a failed call may have queued a part of its work.
        self.note_uses(leases.iter().copied());
        let Err(error) = queued else { return Ok(()) };
        if let Some(queueing) = &queueing
            && let Ok(end) = self.stream.record_turn(site)
        {
            queueing.ends_with(end);
        }
        self.world.escalate(Err(error))
    }

    /// Queues a collective call that is one operation.
    ///
    /// # Safety
    /// As for [`take_turn`](Self::take_turn).
    #[inline(always)]
    pub(crate) unsafe fn submit_collective(
        &self,
        team: &PeTeam,
        (operation, op): (Operation, &Op),
        leases: &[&Arc<Lease>],
        site: Site,
    ) -> Result<()> {
        let sides = match op {
            Op::Collective(call) => (About::bytes_of(call, || team.size()), Some(call.dst)),
            _ => (0, None),
        };
        // SAFETY: the caller's promise is the same.
        unsafe {
            self.take_turn(team, leases, (operation, sides), site, |turn| turn.submit(op, true))
        }
    }

    /// The same on any memory. `queue` submits it whole, or stages it.
    ///
    /// # Safety
    /// As for [`take_turn`](Self::take_turn).
    #[inline(always)]
    pub(crate) unsafe fn take_turn_for(
        &self,
        team: &PeTeam,
        any: &AnyCollective,
        leases: &[&Arc<Lease>],
        site: Site,
        queue: impl FnOnce(&mut InTurn) -> Result<()>,
    ) -> Result<()> {
        let buffer = if let Place::Heap { offset, .. } = any.dst { Some(offset) } else { None };
        let sides = (About::bytes_of(&any.call, || team.size()), buffer);
        // SAFETY: the caller's promise is the same.
        unsafe { self.take_turn(team, leases, (any.operation(), sides), site, queue) }
    }
}

/// A turn that is being queued, from [`PeStream::take_turn`].
pub(crate) struct InTurn<'a> {
    stream: &'a PeStream,
    queueing: &'a Option<Queueing<'a>>,
    next: Turn,
    site: Site,
}

impl InTurn<'_> {
    #[inline(always)]
    pub fn submit(&mut self, op: &Op, is_last: bool) -> Result<()> {
        // SAFETY: whoever took the turn vouches for its operations, and their use is noted after it.
        self.step(is_last, |stream, turn, site| unsafe { stream.submit_in_turn(op, turn, site) })
    }

    #[inline(always)]
    pub fn submit_any(&mut self, call: &AnyCollective) -> Result<()> {
        // SAFETY: as in `submit`.
        self.step(true, |stream, turn, site| unsafe { stream.submit_any(call, turn, site) })
    }

    pub fn submit_norm(
        &mut self,
        norm: &Norm,
        dst: Place,
        sums: (Place, usize),
        is_last: bool,
    ) -> Result<()> {
        // SAFETY: as in `submit`.
        self.step(is_last, |stream, turn, site| unsafe {
            stream.submit_norm(norm, dst, sums, turn, site)
        })
    }

    #[inline(always)]
    fn step(
        &mut self,
        is_last: bool,
        submit: impl FnOnce(&dyn Stream, Turn, Site) -> Result<Option<Arc<dyn Event>>>,
    ) -> Result<()> {
        let turn = Turn { closes: is_last, ..self.next };
        self.next.opens = false;
        let end = submit(&*self.stream.stream, turn, self.site)?;
        if let (Some(end), Some(queueing)) = (end, self.queueing) {
            queueing.ends_with(end);
        }
        Ok(())
    }
}
