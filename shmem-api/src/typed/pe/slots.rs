//! Which slots this PE's teams occupy, and how the members of a new team agree on one.

use std::sync::Arc;

use crate::backend::{Scope, Site};
use crate::typed::world::World;
use crate::typed::world::lease::Resource;
use crate::typed::world::timeline::IfBusy;
use crate::{Error, Result, Team};

/// A team in its slot.
#[derive(Clone)]
pub(super) struct Tenant {
    pub team: Arc<dyn Team>,
    /// Without one, no later split need have all its members.
    pub has_parent: bool,
}

enum Slot {
    Free,
    Live(Tenant),
    /// This PE is done with the team, but a slower member may still read its scratch memory.
    Retired(Tenant),
}

/// All slots but the built-in teams'.
pub(crate) struct Slots(Vec<Slot>);

impl Slots {
    pub fn new(count: usize) -> Self {
        Self((0..count).map(|_| Slot::Free).collect())
    }

    pub(super) fn occupy(&mut self, slot: usize, tenant: Tenant) {
        self.0[slot - Scope::SLOTS] = Slot::Live(tenant);
    }

    /// The team in a slot, unless it is a built-in one or has been retired.
    pub(super) fn live(&self, slot: usize) -> Option<Tenant> {
        let Slot::Live(tenant) = &self.0[slot.checked_sub(Scope::SLOTS)?] else { return None };
        Some(tenant.clone())
    }

    pub(super) fn retire(
        &mut self,
        world: &World,
        only: Option<usize>,
        if_busy: IfBusy,
        site: Site,
    ) -> Result<()> {
        let wanted = |resource: &Resource| matches!(resource, Resource::Team(slot) if only.is_none_or(|only| only == *slot));
        for resource in world.dropped.retire(wanted, if_busy, site)? {
            if let Resource::Team(slot) = resource
                && let Some(tenant) = self.live(slot)
            {
                self.0[slot - Scope::SLOTS] = Slot::Retired(tenant);
            }
        }
        Ok(())
    }

    /// # Safety
    /// Every member of the team in the slot, if there is one, is done with it.
    pub(super) unsafe fn free(&mut self, slot: usize) {
        if let Slot::Retired(tenant) =
            std::mem::replace(&mut self.0[slot - Scope::SLOTS], Slot::Free)
        {
            // SAFETY: the caller's promise is the same.
            unsafe { tenant.team.destroy() };
        }
    }

    /// Finds the first `N` slots that are free on all of `pes`, among which `gather` is an all-gather.
    pub(super) fn agree<const N: usize>(
        &mut self,
        world: &World,
        pes: &[usize],
        gather: impl Fn(&[u8]) -> Result<Vec<u8>>,
        site: Site,
    ) -> Result<[usize; N]> {
        let mut is_here = vec![false; world.n_pes];
        pes.iter().for_each(|&pe| is_here[pe] = true);
        for if_busy in [IfBusy::Skip, IfBusy::Wait] {
            self.retire(world, None, if_busy, site)?;
            // Only PEs that include all of an old team's members can know that they are done.
            let is_busy = |slot: &Slot| match slot {
                Slot::Free => false,
                Slot::Live(_) => true,
                Slot::Retired(tenant) => tenant.team.members().iter().any(|&pe| !is_here[pe]),
            };
            let mut busy = vec![0_u8; self.0.len().div_ceil(8)];
            for (index, slot) in self.0.iter().enumerate() {
                busy[index / 8] |= u8::from(is_busy(slot)) << (index % 8);
            }
            let bytes = busy.len();
            for (index, theirs) in gather(&busy)?.into_iter().enumerate() {
                busy[index % bytes] |= theirs;
            }
            let free = (0..self.0.len()).filter(|index| busy[index / 8] >> (index % 8) & 1 == 0);
            let free: Vec<_> = free.map(|index| index + Scope::SLOTS).collect();
            // SAFETY: every member has just said that it is done with the team.
            free.iter().for_each(|&slot| unsafe { self.free(slot) });
            if let Some(first) = free.first_chunk() {
                return Ok(*first);
            }
        }
        Err(Error::TeamLimit { limit: self.0.len(), setting: "SHMEM_MAX_TEAMS" })
    }
}
