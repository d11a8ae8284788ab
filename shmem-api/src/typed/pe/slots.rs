//! Which slots this PE's teams occupy, and how the members of a new team agree on one.

use std::sync::Arc;
use std::time::Duration;

use crate::backend::{Scope, Site};
use crate::typed::world::World;
use crate::typed::world::dropped::spells;
use crate::typed::world::lease::Resource;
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
        limit: Duration,
        site: Site,
    ) -> Result<()> {
        let wanted = |resource: &Resource| only.is_none() || only == resource.slot();
        for resource in world.dropped.retire(wanted, limit, site)? {
            if let Some(slot) = resource.slot()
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
        let after = world.reclaim_timeout;
        for limit in std::iter::once(Duration::ZERO).chain(spells(after)) {
            self.retire(world, None, limit, site)?;
            let free = self.unused(&is_here, &[], &gather)?;
            // SAFETY: every member has just said that it is done with the team.
            free.iter().for_each(|&slot| unsafe { self.free(slot) });
            if let Some(first) = free.first_chunk() {
                return Ok(*first);
            }
            if self.unused(&is_here, &world.dropped.list(Resource::slot), &gather)?.len() < N {
                return Err(Error::TeamLimit { limit: self.0.len(), setting: "SHMEM_MAX_TEAMS" });
            }
        }
        Err(Error::StillBusy { wanted: format!("more than {} teams", self.0.len()), after })
    }

    /// The slots that no PE here would need any more, if each had retired its `dropped` ones.
    fn unused(
        &self,
        is_here: &[bool],
        dropped: &[usize],
        gather: impl Fn(&[u8]) -> Result<Vec<u8>>,
    ) -> Result<Vec<usize>> {
        let mut busy = vec![0_u8; self.0.len().div_ceil(8)];
        for (index, slot) in self.0.iter().enumerate() {
            let is_busy = match slot {
                Slot::Free => false,
                Slot::Live(_) if !dropped.contains(&(index + Scope::SLOTS)) => true,
                // Only PEs that include all of an old team's members can know that they are done.
                Slot::Live(tenant) | Slot::Retired(tenant) => {
                    tenant.team.members().iter().any(|&pe| !is_here[pe])
                }
            };
            busy[index / 8] |= u8::from(is_busy) << (index % 8);
        }
        let bytes = busy.len();
        for (index, theirs) in gather(&busy)?.into_iter().enumerate() {
            busy[index % bytes] |= theirs;
        }
        let free = (0..self.0.len()).filter(|index| busy[index / 8] >> (index % 8) & 1 == 0);
        Ok(free.map(|index| index + Scope::SLOTS).collect())
    }
}
