//! Teams that their members make alone.

use std::panic::Location;
use std::time::Duration;

use super::Pe;
use super::slots::Tenant;
use crate::backend::Site;
use crate::typed::team::{PeTeam, check_timeout};
use crate::{Error, Operation, Result, Shmem};

/// Teams with no parent.
impl<B: Shmem> Pe<B> {
    /// Makes the team of the PEs with these world ranks, in this order. Only they call it, and the other PEs
    /// may do anything meanwhile. Two PEs must make the teams that have both of them in the same order.
    ///
    /// On return the team can be used. It waits for no stream while a slot is free.
    ///
    /// ```
    /// anyshmem::mock::run(4, |pe| {
    ///     for members in [[3, 0], [1, 3]] {
    ///         if members.contains(&pe.rank()) {
    ///             let team = pe.team_of(&members)?;
    ///             assert_eq!(pe.all_gather(&team, &[pe.rank()])?, members);
    ///         }
    ///     }
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// On this PE alone, which then takes no part: [`Error::NoSuchPe`], [`Error::Invalid`] if the list lacks this
    /// PE or repeats one, or [`Error::Capturing`]. On all members: [`Error::TeamLimit`], [`Error::StillBusy`]
    /// or [`Error::Unsupported`].
    /// A member that names other members is a fatal [`Error::Mismatch`], and one that never comes a fatal
    /// [`Error::Timeout`].
    #[doc(alias = "MPI_Comm_create_group")]
    #[track_caller]
    pub fn team_of(&self, members: &[usize]) -> Result<PeTeam> {
        self.make_team(members, None, Location::caller())
    }

    /// Like [`team_of`](Self::team_of), but `timeout` bounds this call, and becomes the team's
    /// [own](PeTeam::set_timeout).
    ///
    /// # Errors
    /// As for those two.
    #[track_caller]
    pub fn team_of_within(&self, members: &[usize], timeout: Duration) -> Result<PeTeam> {
        check_timeout(timeout)?;
        self.make_team(members, Some(timeout), Location::caller())
    }

    fn make_team(
        &self,
        members: &[usize],
        timeout: Option<Duration>,
        site: Site,
    ) -> Result<PeTeam> {
        let _span = self.noted_span(Operation::TeamOf, site, self.world.about_new_team(members));
        self.check()?;
        self.check_members(members)?;
        self.world.check_not_capturing(Operation::TeamOf)?;
        // SAFETY: the members have been checked, and there is at most a bit for each of 1,024 slots.
        let gather = |mine: &[u8]| unsafe { self.rendezvous(members, mine, timeout, site) };
        let [slot] = self.slots.borrow_mut().agree(&self.world, members, gather, site)?;
        // SAFETY: the members have agreed that the slot is free.
        let made = self.world.escalate(unsafe { self.backend.make_team(members, slot) });
        let made =
            made.and_then(|team| self.admit(slot, Tenant { team, has_parent: false }, timeout));
        if gather(&[made.is_ok().into()])?.contains(&0) && made.is_ok() {
            return Err(Error::invalid(
                Operation::TeamOf,
                "the backend refused the team on another PE",
            ));
        }
        made
    }

    fn check_members(&self, members: &[usize]) -> Result<()> {
        let refuse = |reason| Err(Error::invalid(Operation::TeamOf, reason));
        let mut is_named = vec![false; self.n_pes()];
        for &pe in members {
            self.world.check_pe(pe)?;
            if std::mem::replace(&mut is_named[pe], true) {
                return refuse(format!("PE {pe} is named twice; name each member once"));
            }
        }
        if !is_named[self.rank()] {
            return refuse(format!(
                "PE {} is not among the members, and only they may call it",
                self.rank()
            ));
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Shmem::rendezvous`].
    pub(super) unsafe fn rendezvous(
        &self,
        members: &[usize],
        mine: &[u8],
        timeout: Option<Duration>,
        site: Site,
    ) -> Result<Vec<u8>> {
        let (mut all, timeout) =
            (vec![0; mine.len() * members.len()], timeout.unwrap_or(self.timeout));
        // SAFETY: the caller's promise is the same, and there is room for each member.
        let met = unsafe { self.backend.rendezvous(members, mine, &mut all, timeout, site) };
        self.world.escalate(met).map(|()| all)
    }
}
