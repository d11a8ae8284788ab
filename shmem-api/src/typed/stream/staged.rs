//! Collectives on memory that is not symmetric, through the team's scratch.

use std::panic::Location;

use super::PeStream;
use super::collectives::without_data;
use super::turns::InTurn;
use crate::backend::{Collective, CollectiveKind as Kind, Op, Place, Signature};
use crate::typed::memory::operand::Region;
use crate::typed::team::PeTeam;
use crate::{DType, Error, Result};

/// A collective whose memory need not be symmetric.
pub(crate) struct Staged {
    pub kind: Kind,
    /// The elements of one part, as in [`Collective`].
    pub count: usize,
    pub width: usize,
    pub dtype: Option<DType>,
    pub src_len: usize,
}

impl PeStream {
    /// Runs the collective in place in the team's scratch, on a piece of every part at a time.
    ///
    /// # Safety
    /// The regions are this world's, and have the sizes that `staged` implies.
    #[track_caller]
    pub(crate) unsafe fn stage(
        &self,
        team: &PeTeam,
        &Staged { kind, count, width, dtype, src_len }: &Staged,
        dst: &Region,
        src: &Region,
    ) -> Result<()> {
        let (staging, me) = (team.in_world(&self.world)?.staging(), team.rank().0);
        // Each piece carries the whole length, so that unequal lengths already differ in the first.
        let signature = Signature::new(kind.operation()).elements(src_len, width, dtype);
        let (all, mine, only) = (0..team.size(), me..me + 1, 0..1);
        // Which places of the scratch are filled before, and read after.
        let (signature, before, after) = match kind {
            Kind::AllReduce(op) => (signature.reduction(op), only.clone(), only),
            Kind::ReduceScatter(op) => (signature.reduction(op), all, mine),
            Kind::Broadcast(root) => {
                (signature.extra(root as u64), 0..usize::from(me == root), only)
            }
            Kind::AllGather => (signature, mine, all),
            Kind::AllToAll => (signature, all.clone(), all),
            Kind::Barrier | Kind::Sync | Kind::AllToAllV { .. } => {
                unreachable!("it has no equal parts")
            }
        };
        if count == 0 {
            return self.handshake(team, Kind::Sync, signature);
        }
        let places = before.len().max(after.len());
        let (part, piece) = (count * width, staging.len() / places / 16 * 16);
        if piece == 0 {
            let reason = "the team's scratch is too small for its size; use symmetric memory";
            return self.or_refuse(
                team,
                kind.operation(),
                Err(Error::invalid(kind.operation(), reason)),
            );
        }
        let queue = |turn: &mut InTurn| {
            for done in (0..part).step_by(piece) {
                let bytes = piece.min(part - done);
                let offset = |place| staging.start + place * bytes;
                // Whole parts lie as they do in the scratch, and so take one copy.
                let copies = |places: &std::ops::Range<usize>| {
                    let (first, step) =
                        (places.start, if bytes == part { places.len().max(1) } else { 1 });
                    places.clone().step_by(step).map(move |place| {
                        let scratch = Place::Heap { pe: self.world.rank, offset: offset(place) };
                        (scratch, (place - first) * part + done, bytes * step)
                    })
                };
                for (scratch, at, bytes) in copies(&before) {
                    let copy = Op::Copy { dst: scratch, src: src.place.advanced(at), bytes };
                    turn.submit(&copy, false)?;
                }
                let collective = Collective {
                    dst: offset(after.start),
                    src: offset(before.start),
                    count: bytes / width,
                    width,
                    dtype,
                    in_place: true,
                    ..without_data(team, kind, signature)
                };
                turn.submit(&Op::Collective(collective), false)?;
                for (scratch, at, bytes) in copies(&after) {
                    let copy = Op::Copy { dst: dst.place.advanced(at), src: scratch, bytes };
                    turn.submit(&copy, at + bytes == after.len() * part)?;
                }
            }
            Ok(())
        };
        let leases = [&team.lease, dst.lease, src.lease];
        // SAFETY: each piece lies within its part of a region, and within the team's scratch.
        unsafe { self.take_turn(team, &leases, Location::caller(), queue) }
    }
}
