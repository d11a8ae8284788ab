//! Splitting teams, and destroying them.

use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use super::Pe;
use super::slots::Tenant;
use crate::backend::Site;
use crate::typed::team::{PeTeam, TeamRank};
use crate::typed::world::Round;
use crate::typed::world::dropped::BRIEFLY;
use crate::typed::world::lease::{Lease, Resource};
use crate::{Error, Operation, Result, Shmem, Team};

/// The members of a new team, as ranks of its parent: their start, stride and size.
type Group = (usize, usize, usize);

/// What the members of a parent compare: which split it is, and its arguments.
const STRIDED: usize = 0;
const TWO_D: usize = 1;
const BY_COLOUR: usize = 2;

/// Splits. These are host collectives of the parent, which may be any team. New teams start with its timeout.
impl<B: Shmem> Pe<B> {
    /// Makes a team of the members of `parent` that give the same `colour`, for each colour. They are in the
    /// order of their keys, and of their ranks in `parent` where those are equal. With no colour, a member
    /// gets `None`.
    ///
    /// Collective over `parent`. On return the teams can be used. It waits for no stream while a slot is free.
    ///
    /// ```
    /// anyshmem::mock::run(5, |pe| {
    ///     let colour = (pe.rank() < 4).then_some(pe.rank() as i64 % 2);
    ///     let team = pe.split(pe.world(), colour, -(pe.rank() as i64))?;
    ///     let expected: [Option<&[usize]>; 5] =
    ///         [Some(&[2, 0]), Some(&[3, 1]), Some(&[2, 0]), Some(&[3, 1]), None];
    ///     assert_eq!(team.as_ref().map(|team| team.members()), expected[pe.rank()]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::Disagreement`], [`Error::TeamLimit`], [`Error::StillBusy`], [`Error::Capturing`] or
    /// [`Error::Unsupported`]. All members of the parent then fail, and the world stays usable.
    #[doc(alias("MPI_Comm_split", "ncclCommSplit"))]
    #[track_caller]
    pub fn split(&self, parent: &PeTeam, colour: Option<i64>, key: i64) -> Result<Option<PeTeam>> {
        let site = Location::caller();
        let _span = self.collective_span(Operation::Split, site, parent, 0);
        let round = self.agree_on_split(parent, [BY_COLOUR, 0, 0, 0], None, site)?;
        let mine = [colour.is_some().into(), colour.unwrap_or(0), key];
        let all = round.gather(&[mine])?;
        let [slot] = self.agree_on_slots(round)?;

        let mut ranks = Vec::from_iter((0..all.len()).filter(|&rank| all[rank][..2] == mine[..2]));
        ranks.sort_by_key(|&rank| all[rank][2]);
        let members = Vec::from_iter(ranks.into_iter().map(|rank| parent.members()[rank]));
        // SAFETY: they are members of the parent, this one among them, and agreed that the slot is free.
        let made = colour.map(|_| unsafe { self.backend.make_team(&members, slot) });
        self.share_slot(round, parent, slot, [made.transpose()].into_iter())
    }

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
    /// [`Error::Disagreement`], [`Error::TeamLimit`], [`Error::StillBusy`] or [`Error::Capturing`]. All
    /// members of the parent then fail, and the world stays usable.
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
        let _span = self.collective_span(Operation::Split, site, parent, 0);
        let last =
            size.checked_sub(1).and_then(|steps| steps.checked_mul(stride)?.checked_add(start));
        let refusal = (stride == 0 || last.is_none_or(|last| last >= parent.size())).then(|| {
            format!(
                "start {start}, stride {stride} and size {size} do not pick members of a parent of {}; \
                 stride and size must be at least 1, and the last member must exist",
                parent.size()
            )
        });
        let round = self.agree_on_split(parent, [STRIDED, start, stride, size], refusal, site)?;
        let [slot] = self.agree_on_slots(round)?;
        self.split_groups(round, parent, slot, [(start, stride, size)].into_iter())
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
        let _span = self.collective_span(Operation::Split, site, parent, 0);
        let refusal =
            (row_len == 0).then(|| "a row of 0 members is empty; use at least 1".to_owned());
        let round = self.agree_on_split(parent, [TWO_D, 0, row_len, 0], refusal, site)?;
        let [row_slot, column_slot] = self.agree_on_slots(round)?;

        let (all, row_len) = (parent.size(), row_len.min(parent.size()));
        let rows = (0..all).step_by(row_len).map(|start| (start, 1, row_len.min(all - start)));
        let columns = (0..row_len).map(|start| (start, row_len, (all - start).div_ceil(row_len)));
        let row = self.split_groups(round, parent, row_slot, rows)?;
        let column = self.split_groups(round, parent, column_slot, columns)?;
        self.world.escalate(row.zip(column).ok_or_else(|| Error::Vendor {
            call: "split",
            message: format!("the backend left PE {} out of its own row or column", self.rank()),
        }))
    }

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
                [STRIDED, start, stride, size] => {
                    format!("asked for start {start}, stride {stride} and size {size}")
                }
                [TWO_D, _, row_len, _] => format!("asked for rows of {row_len}"),
                [BY_COLOUR, ..] => "split by colour".into(),
                _ => "made a request that was refused".into(),
            });
            return Err(round.disagreement(calls));
        }
        Ok(round)
    }

    fn agree_on_slots<const N: usize>(&self, round: Round) -> Result<[usize; N]> {
        let gather = |mine: &[u8]| round.gather(mine);
        self.slots.borrow_mut().agree(&self.world, round.team.members(), gather, round.site)
    }

    fn split_groups(
        &self,
        round: Round,
        parent: &PeTeam,
        slot: usize,
        groups: impl Iterator<Item = Group>,
    ) -> Result<Option<PeTeam>> {
        // SAFETY: the group lies within the parent, whose members agreed that the slot is free.
        let make = |(start, stride, size)| unsafe { round.team.split(start, stride, size, slot) };
        self.share_slot(round, parent, slot, groups.map(make))
    }

    /// Takes a new team into its slot, and gives the first handle.
    pub(super) fn admit(
        &self,
        slot: usize,
        tenant: Tenant,
        timeout: Option<Duration>,
    ) -> Result<PeTeam> {
        self.slots.borrow_mut().occupy(slot, tenant.clone());
        let team = PeTeam::new(Lease::new(&self.world, Resource::Team(slot)), slot, tenant.team)?;
        timeout.map_or(Ok(()), |timeout| team.set_timeout(timeout)).map(|()| team)
    }

    /// Makes disjoint teams, which can share one slot, and gives the one that this PE is in.
    fn share_slot(
        &self,
        round: Round,
        parent: &PeTeam,
        slot: usize,
        teams: impl Iterator<Item = Result<Option<Arc<dyn Team>>>>,
    ) -> Result<Option<PeTeam>> {
        let (mut mine, mut refusal) = (None, None);
        for made in teams {
            let admit =
                |team| self.admit(slot, Tenant { team, has_parent: true }, parent.timeout());
            match self.world.escalate(made).and_then(|team| team.map(admit).transpose()) {
                Ok(team) => mine = team.or(mine),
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

    /// Gives a team up now (`shmem_team_destroy`), so that its slot can be reused: by any team if it
    /// came from [`team_of`](Self::team_of), and otherwise once all its members make a team or split together.
    /// Collective over the team itself.
    ///
    /// The streams that have used the team get a second to let go of it. After that it counts as dropped.
    ///
    /// # Errors
    /// [`Error::StillHeld`] if any member has another handle to it, or [`Error::Invalid`] for a
    /// built-in team. The handle is then just dropped, and the world stays usable.
    #[doc(alias = "shmem_team_destroy")]
    #[track_caller]
    pub fn destroy(&self, team: PeTeam) -> Result<()> {
        let site = Location::caller();
        let _span = self.collective_span(Operation::Destroy, site, &team, 0);
        self.check()?;
        team.in_world(&self.world)?;
        let (slot, lease, timeout) = (team.slot, team.lease.clone(), team.timeout());
        drop(team);
        let tenant = self.slots.borrow().live(slot);
        let reason = "the world, node and shared teams last until the finish";
        let Tenant { team, has_parent } =
            tenant.ok_or_else(|| Error::invalid(Operation::Destroy, reason))?;
        let round = Round { world: &self.world, team: &*team, operation: Operation::Destroy, site };
        let held = Arc::into_inner(lease).is_none();
        // A drop on another thread cannot free the slot under us: only this `Pe`'s splits do that.
        self.slots.borrow_mut().retire(&self.world, Some(slot), BRIEFLY, site)?;
        round.agree_to_release("team", Some(slot), held)?;
        if has_parent {
            return Ok(());
        }
        // A round on the team itself could not show that all have finished reading it.
        let is_retired = self.slots.borrow().live(slot).is_none();
        // SAFETY: they are a team's members, and each has said that it is done with that.
        unsafe {
            if !self.rendezvous(team.members(), &[is_retired.into()], timeout, site)?.contains(&0) {
                self.slots.borrow_mut().free(slot);
            }
        }
        Ok(())
    }
}
