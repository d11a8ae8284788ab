//! Making and destroying teams, and agreeing on their slots.

use std::panic::Location;
use std::sync::Arc;

use super::Pe;
use crate::backend::{Scope, Site};
use crate::typed::team::{PeTeam, TeamRank};
use crate::typed::world::Round;
use crate::typed::world::dropped::IfBusy;
use crate::typed::world::lease::{Lease, Resource};
use crate::{Error, Operation, Result, Shmem, Team};

enum Slot {
    Free,
    Live(Arc<dyn Team>),
    /// This PE is done with the team, but a slower member may still read its scratch memory.
    Retired(Arc<dyn Team>),
}

/// The slots that split teams can occupy.
pub(crate) struct Slots(Vec<Slot>);

/// The members of a new team, as ranks of its parent: their start, stride and size.
type Group = (usize, usize, usize);

impl Slots {
    pub fn new(count: usize) -> Self {
        Self((0..count).map(|_| Slot::Free).collect())
    }

    /// The team in a slot, unless it is a built-in one or has been retired.
    fn live(&self, slot: usize) -> Option<Arc<dyn Team>> {
        let Slot::Live(team) = &self.0[slot.checked_sub(Scope::SLOTS)?] else { return None };
        Some(team.clone())
    }

    fn retire(&mut self, round: Round, only: Option<usize>, if_busy: IfBusy) -> Result<()> {
        let wanted = |resource: &Resource| matches!(resource, Resource::Team(slot) if only.is_none_or(|only| only == *slot));
        for resource in round.world.dropped.retire(wanted, if_busy, round.site)? {
            if let Resource::Team(slot) = resource
                && let Some(team) = self.live(slot)
            {
                self.0[slot - Scope::SLOTS] = Slot::Retired(team);
            }
        }
        Ok(())
    }

    /// Finds `N` slots that are free on every member of the parent.
    fn agree<const N: usize>(&mut self, round: Round) -> Result<[usize; N]> {
        for if_busy in [IfBusy::Skip, IfBusy::Wait] {
            self.retire(round, None, if_busy)?;
            // Only a parent that has all of an old team's members can know that they are done.
            let is_busy = |slot: &Slot| match slot {
                Slot::Free => false,
                Slot::Live(_) => true,
                Slot::Retired(team) => {
                    team.members().iter().any(|&pe| round.team.rank_of(pe).is_none())
                }
            };
            let mine: Vec<u8> = self.0.iter().map(|slot| is_busy(slot).into()).collect();
            let all = round.gather(&mine)?;
            let free: Vec<_> = (0..mine.len())
                .filter(|&i| all.chunks(mine.len()).all(|busy| busy[i] == 0))
                .collect();
            for &index in &free {
                if let Slot::Retired(team) = std::mem::replace(&mut self.0[index], Slot::Free) {
                    // SAFETY: every member has just said that it is done with the team.
                    unsafe { team.destroy() };
                }
            }
            if let Some(first) = free.first_chunk::<N>() {
                return Ok(first.map(|index| index + Scope::SLOTS));
            }
        }
        Err(Error::TeamLimit { limit: self.0.len(), setting: "SHMEM_MAX_TEAMS" })
    }
}

/// Teams. These are host collectives of the parent team, which may itself be a split.
impl<B: Shmem> Pe<B> {
    /// Makes the team of `size` members of `parent`: `start`, and every `stride`-th after it
    /// (`shmem_team_split_strided`). The other members of the parent get `None`.
    ///
    /// Collective over `parent`. On return the teams can be used.
    ///
    /// ```
    /// # use anyshmem::TeamRank;
    /// anyshmem::mock::run(4, |pe| {
    ///     match pe.split_strided(pe.world(), TeamRank(1), 2, 2)? {
    ///         Some(odd) => assert_eq!(odd.members(), [1, 3]),
    ///         None => assert_eq!(pe.rank() % 2, 0),
    ///     }
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::Invalid`] if the team would be empty or reach past the parent,
    /// [`Error::Disagreement`], [`Error::TeamLimit`] or [`Error::Capturing`]. All members of the parent
    /// then fail, and the world stays usable.
    #[doc(alias = "shmem_team_split_strided")]
    #[track_caller]
    pub fn split_strided(
        &self,
        parent: &PeTeam,
        start: TeamRank,
        stride: usize,
        size: usize,
    ) -> Result<Option<PeTeam>> {
        let (site, start) = (Location::caller(), start.0);
        let _span = self.world.span(Operation::Split, site);
        let last =
            size.checked_sub(1).and_then(|steps| steps.checked_mul(stride)?.checked_add(start));
        let refusal = (stride == 0 || last.is_none_or(|last| last >= parent.size())).then(|| {
            format!(
                "start {start}, stride {stride} and size {size} do not pick members of a parent of {}; \
                 stride and size must be at least 1, and the last member must exist",
                parent.size()
            )
        });
        let round = self.agree_on_split(parent, [0, start, stride, size], refusal, site)?;
        let [slot] = self.slots.borrow_mut().agree(round)?;
        self.split(round, slot, [(start, stride, size)].into_iter())
    }

    /// Lays `parent` out in rows of `row_len` members, the last of which may be shorter, and gives
    /// this PE's row and its column (`shmem_team_split_2d`).
    ///
    /// Collective over `parent`. On return the teams can be used.
    ///
    /// ```
    /// anyshmem::mock::run(6, |pe| {
    ///     // 0 1 2
    ///     // 3 4 5
    ///     let (row, column) = pe.split_2d(pe.world(), 3)?;
    ///     if pe.rank() == 4 {
    ///         assert_eq!(row.members(), [3, 4, 5]);
    ///         assert_eq!(column.members(), [1, 4]);
    ///     }
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// As for [`split_strided`](Self::split_strided); `row_len` must be at least 1.
    #[doc(alias = "shmem_team_split_2d")]
    #[track_caller]
    pub fn split_2d(&self, parent: &PeTeam, row_len: usize) -> Result<(PeTeam, PeTeam)> {
        let site = Location::caller();
        let _span = self.world.span(Operation::Split, site);
        let refusal =
            (row_len == 0).then(|| "a row of 0 members is empty; use at least 1".to_owned());
        let round = self.agree_on_split(parent, [1, 0, row_len, 0], refusal, site)?;
        let [row_slot, column_slot] = self.slots.borrow_mut().agree(round)?;

        let (all, row_len) = (parent.size(), row_len.min(parent.size()));
        let rows = (0..all).step_by(row_len).map(|start| (start, 1, row_len.min(all - start)));
        let columns = (0..row_len).map(|start| (start, row_len, (all - start).div_ceil(row_len)));
        let (row, column) =
            (self.split(round, row_slot, rows)?, self.split(round, column_slot, columns)?);
        self.world.escalate(row.zip(column).ok_or_else(|| Error::Vendor {
            call: "split",
            message: format!("the backend left PE {} out of its own row or column", self.rank()),
        }))
    }

    /// `arguments` is whether the split is 2-D, then its start, stride and size.
    fn agree_on_split<'a>(
        &'a self,
        parent: &'a PeTeam,
        arguments: [usize; 4],
        refusal: Option<String>,
        site: Site,
    ) -> Result<Round<'a>> {
        self.check()?;
        let team = parent.in_world(&self.world)?;
        let round = Round { world: &self.world, team, operation: Operation::Split, site };
        let admitted = match refusal {
            Some(reason) => Err(Error::invalid(Operation::Split, reason)),
            None => self.world.check_not_capturing(Operation::Split),
        };
        let mine = if admitted.is_ok() { arguments } else { [usize::MAX; 4] };
        let all = round.gather(&[mine])?;
        admitted?;
        if all.iter().any(|theirs| *theirs != mine) {
            let calls = all.iter().map(|theirs| match theirs {
                [0, start, stride, size] => {
                    format!("asked for start {start}, stride {stride} and size {size}")
                }
                [1, _, row_len, _] => format!("asked for rows of {row_len}"),
                _ => "made a request that was refused".into(),
            });
            return Err(round.disagreement(calls));
        }
        Ok(round)
    }

    /// Makes disjoint teams, which can share one slot, and gives the one that this PE is in.
    fn split(
        &self,
        round: Round,
        slot: usize,
        groups: impl Iterator<Item = Group>,
    ) -> Result<Option<PeTeam>> {
        let (mut mine, mut refusal) = (None, None);
        for (start, stride, size) in groups {
            // SAFETY: the group lies within the parent, whose members agreed that the slot is free.
            match self.world.escalate(unsafe { round.team.split(start, stride, size, slot) }) {
                Ok(None) => {}
                Ok(Some(team)) => {
                    self.slots.borrow_mut().0[slot - Scope::SLOTS] = Slot::Live(team.clone());
                    let lease = Lease::new(&self.world, Resource::Team(slot));
                    mine = Some(PeTeam::new(lease, slot, team)?);
                }
                Err(error) if error.is_fatal() => return Err(error),
                Err(error) => refusal = Some(error),
            }
        }
        let made_everywhere = round.least(refusal.is_none().into())? == 1;
        match refusal {
            Some(error) => Err(error),
            None if made_everywhere => Ok(mine),
            None => {
                Err(Error::invalid(Operation::Split, "the backend refused the team on another PE"))
            }
        }
    }

    /// Gives a team up now (`shmem_team_destroy`), so that the next split of a parent that has all its
    /// members can reuse its slot. Collective over the team itself.
    ///
    /// It first waits for this PE's streams that have used the team, as [`free`](Self::free) does.
    ///
    /// # Errors
    /// [`Error::StillHeld`] if any member has another handle to it, or [`Error::Invalid`] for a team
    /// that no split made. The handle is then just dropped, and the world stays usable.
    #[doc(alias = "shmem_team_destroy")]
    #[track_caller]
    pub fn destroy(&self, team: PeTeam) -> Result<()> {
        let site = Location::caller();
        let _span = self.world.span(Operation::Destroy, site);
        self.check()?;
        team.in_world(&self.world)?;
        let (slot, lease) = (team.slot, team.lease.clone());
        drop(team);
        let backend = self.slots.borrow().live(slot);
        let reason = "the world, node and shared teams last until the finish";
        let backend = backend.ok_or_else(|| Error::invalid(Operation::Destroy, reason))?;
        let round =
            Round { world: &self.world, team: &*backend, operation: Operation::Destroy, site };
        let held = Arc::into_inner(lease).is_none();
        // A drop on another thread cannot free the slot under us: only this `Pe`'s splits do that.
        self.slots.borrow_mut().retire(round, Some(slot), IfBusy::Wait)?;
        round.agree_to_release("team", Some(slot), held)
    }
}
