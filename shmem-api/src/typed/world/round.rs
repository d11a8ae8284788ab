//! The typed layer's own host collectives, by which the PEs agree.

use bytemuck::Pod;

use super::World;
use crate::backend::{Signature, Site};
use crate::error::who_did_what;
use crate::{Error, Operation, Result, Team};

/// One host collective on the world, which is all that the protocol needs.
#[derive(Clone, Copy)]
pub(crate) struct Round<'a> {
    pub world: &'a World,
    pub team: &'a dyn Team,
    pub operation: Operation,
    pub site: Site,
}

impl Round<'_> {
    /// Gathers `mine` from each member's host, in rank order.
    pub fn gather<T: Pod>(&self, mine: &[T]) -> Result<Vec<T>> {
        let Self { world, team, operation, site } = *self;
        let mut all = bytemuck::zeroed_vec(mine.len() * team.members().len());
        let (mine, slots) = (bytemuck::cast_slice(mine), bytemuck::cast_slice_mut(&mut all));
        // SAFETY: there is a slot for each member, and this is the typed layer's own round.
        world.escalate(unsafe { team.exchange(&Signature::new(operation), mine, slots, site) })?;
        Ok(all)
    }

    /// The error for members that asked for different things. `calls` is in rank order.
    pub fn disagreement(&self, calls: impl Iterator<Item = String>) -> Error {
        let calls = who_did_what(self.team.members().iter().copied().zip(calls));
        Error::Disagreement { operation: self.operation, calls }
    }

    pub fn least(&self, mine: usize) -> Result<usize> {
        Ok(self.gather(&[mine])?.into_iter().fold(mine, usize::min))
    }

    /// Agrees that every member gave up the last handle to the same thing, which `id` names.
    pub fn agree_to_release(
        &self,
        what: &'static str,
        id: Option<usize>,
        held: bool,
    ) -> Result<()> {
        let all = self.gather(&[[id.map_or(0, |id| id + 1), usize::from(held)]])?;
        if all.iter().any(|other| other[0] != all[0][0]) {
            let calls = all.iter().map(|&[id, _]| match id {
                0 => format!("gave an empty or refused {what}"),
                id => format!("gave the {what} at {:#x}", id - 1),
            });
            return Err(self.disagreement(calls));
        }
        let holders = self.team.members().iter().zip(&all).filter(|(_, [_, held])| *held != 0);
        let pes: Vec<_> = holders.map(|(&pe, _)| pe).collect();
        if pes.is_empty() { Ok(()) } else { Err(Error::StillHeld { what, pes }) }
    }
}
