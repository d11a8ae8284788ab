//! Collectives whose members each choose their own memory: one operation on a team that takes those, and
//! otherwise copies through the team's scratch.

use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;

use super::PeStream;
use super::collectives::without_data;
use super::turns::InTurn;
use crate::backend::{AnyCollective, Collective, CollectiveKind as Kind, Op, Place};
use crate::typed::memory::operand::Region;
use crate::typed::team::PeTeam;
use crate::typed::world::lease::Lease;
use crate::{DType, Error, Result};

impl PeStream {
    /// The regions' lengths are in elements of `width` bytes.
    #[track_caller]
    pub(crate) fn collective_on_any(
        &self,
        team: &PeTeam,
        kind: Kind,
        element: (usize, Option<DType>),
        dst: Region,
        src: Region,
    ) -> Result<()> {
        team.in_world(&self.world)?;
        let [to, from] = [dst, src].map(|region| region.operand(element));
        let call = self.or_refuse(team, kind.operation(), self.describe(team, kind, &to, &from))?;
        let call = Collective { dst: 0, src: 0, signature: call.signature.anywhere(), ..call };
        if call.piece() == 0 {
            return self.handshake(team, Kind::Sync, call.signature);
        }
        let call = AnyCollective::new(call, dst.place, src.place);
        // SAFETY: the description was checked against both sides and the team.
        unsafe { self.submit_on_any(team, &call, &[&team.lease, dst.lease, src.lease]) }
    }

    /// # Safety
    /// As for [`take_turn`](Self::take_turn).
    #[inline]
    #[track_caller]
    pub(super) unsafe fn submit_on_any(
        &self,
        team: &PeTeam,
        call: &AnyCollective,
        leases: &[&Arc<Lease>],
    ) -> Result<()> {
        let site = Location::caller();
        if team.backend().takes_any_memory() {
            // SAFETY: the caller's promise is the same.
            match unsafe {
                self.take_turn_for(team, call, leases, site, |turn| turn.submit_any(call))
            } {
                // A backend may lend another's teams to streams of its own.
                Err(Error::Unsupported { .. }) => {}
                queued => return queued,
            }
        }
        let staged = self.or_refuse(team, call.operation(), Staged::new(team, call))?;
        // SAFETY: each piece lies within its part of a side, and within the team's scratch.
        unsafe { self.take_turn_for(team, call, leases, site, |turn| staged.queue(turn)) }
    }
}

/// A collective that runs in place in the team's scratch, on a piece of every part at a time.
struct Staged<'a> {
    team: &'a PeTeam,
    any: &'a AnyCollective,
    /// Which places of the scratch are filled before, and read after.
    before: Range<usize>,
    after: Range<usize>,
    /// The most bytes of a part that go at a time.
    piece: usize,
}

impl<'a> Staged<'a> {
    fn new(team: &'a PeTeam, any: &'a AnyCollective) -> Result<Self> {
        let (me, kind) = (team.rank().0, any.call.kind);
        let (all, mine, only) = (0..team.size(), me..me + 1, 0..1);
        let (before, after) = match kind {
            Kind::AllReduce(_) => (only, 0..usize::from(!any.discards)),
            Kind::ReduceScatter(_) => (all, mine),
            Kind::Broadcast(root) => (0..usize::from(me == root), only),
            Kind::AllGather => (mine, all),
            Kind::AllToAll => (all.clone(), all),
            Kind::Barrier | Kind::Sync | Kind::AllToAllV { .. } => {
                unreachable!("it has no equal parts")
            }
        };
        let width = any.call.width;
        let unit = match any.norm {
            Some(norm) => norm.row * width,
            None if width.is_power_of_two() => width.max(16),
            None => width,
        };
        let room = team.backend().staging().len() / before.len().max(after.len());
        if room < unit {
            let reason = format!(
                "the team's scratch holds {room} bytes of each part, and {unit} must go at once; \
                 use a collective on symmetric buffers"
            );
            return Err(Error::invalid(any.operation(), reason));
        }
        Ok(Self { team, any, before, after, piece: room / unit * unit })
    }

    /// Each piece carries the whole call's signature, so that unequal lengths already differ in the first.
    fn queue(&self, turn: &mut InTurn) -> Result<()> {
        let Self { team, any: &AnyCollective { call, dst, src, norm, .. }, piece, .. } = *self;
        let (part, start) = (call.piece(), team.backend().staging().start);
        let scratch = |offset| Place::Heap { pe: team.lease.world.rank, offset };
        for done in (0..part).step_by(piece) {
            let bytes = piece.min(part - done);
            let offset = |place| start + place * bytes;
            // Whole parts lie as they do in the scratch, and so take one copy.
            let copies = |places: &Range<usize>| {
                let (first, step) =
                    (places.start, if bytes == part { places.len().max(1) } else { 1 });
                places.clone().step_by(step).map(move |place| {
                    (scratch(offset(place)), (place - first) * part + done, bytes * step)
                })
            };
            for (scratch, at, bytes) in copies(&self.before) {
                turn.submit(&Op::Copy { dst: scratch, src: src.advanced(at), bytes }, false)?;
            }
            let collective = Collective {
                dst: offset(self.after.start),
                src: offset(self.before.start),
                count: bytes / call.width,
                width: call.width,
                dtype: call.dtype,
                in_place: true,
                ..without_data(team, call.kind, call.signature)
            };
            turn.submit(
                &Op::Collective(collective),
                self.after.is_empty() && done + bytes == part,
            )?;
            if let Some(norm) = norm {
                let (first, rows) = (done / norm.row_bytes(), bytes / norm.row_bytes());
                let (norm, dst) = norm.skip_rows(first, dst);
                turn.submit_norm(&norm, dst, (scratch(start), rows), done + bytes == part)?;
                continue;
            }
            for (scratch, at, bytes) in copies(&self.after) {
                let copy = Op::Copy { dst: dst.advanced(at), src: scratch, bytes };
                turn.submit(&copy, at + bytes == self.after.len() * part)?;
            }
        }
        Ok(())
    }
}
