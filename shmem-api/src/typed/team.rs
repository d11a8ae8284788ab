//! Handles to teams, and ranks within them.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;

use crate::backend::{Event, Route, Scope};
use crate::internal::TeamTimeout;
use crate::settings::TIMEOUTS;
use crate::typed::world::World;
use crate::typed::world::lease::{Lease, Resource};
use crate::typed::world::timeline::NO_STREAM;
use crate::watch::{About, team_key};
use crate::{Error, Operation, Result, Team};

/// A rank within a team. World ranks are plain `usize`, so the two cannot be mixed up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TeamRank(pub usize);

impl fmt::Display for TeamRank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A PE's handle to a team that it is a member of.
///
/// Clones share the team. Dropping never communicates: once each member has dropped its last handle,
/// the team's slot is reused when all of them next take part in one split or [`team_of`](crate::Pe::team_of).
///
/// ```
/// # use anyshmem::TeamRank;
/// anyshmem::mock::run(4, |pe| {
///     let (pair, _) = pe.split_2d(pe.world(), 2)?;
///     assert_eq!((pair.rank(), pair.size()), (TeamRank(pe.rank() % 2), 2));
///
///     // Collectives take ranks in the team. Puts and gets take ranks in the world.
///     let first = pair.world_rank(TeamRank(0))?;
///     assert_eq!(pe.all_gather(&pair, &[pe.rank()])?, [first, first + 1]);
///     Ok(())
/// });
/// ```
#[derive(Clone)]
pub struct PeTeam {
    pub(crate) lease: Arc<Lease>,
    pub(crate) slot: usize,
    pub(crate) turns: Arc<Turns>,
    team: Arc<dyn Team>,
    /// Names it in the journal.
    key: u64,
    rank: usize,
    timeout: TeamTimeout,
}

impl PeTeam {
    pub(crate) fn builtin(world: &Arc<World>, scope: Scope) -> Result<Self> {
        let team = world.escalate(world.backend.team(scope))?;
        Self::new(Lease::new(world, Resource::Nothing), scope as usize, team)
    }

    pub(crate) fn new(lease: Arc<Lease>, slot: usize, team: Arc<dyn Team>) -> Result<Self> {
        let pe = lease.world.rank;
        let rank = team.rank_of(pe).ok_or_else(|| Error::Vendor {
            call: "making a team",
            message: format!("the backend gave PE {pe} the team of {:?}", team.members()),
        })?;
        lease.world.journal.iter().for_each(|journal| journal.add_team(slot, team.members()));
        Ok(Self {
            key: team_key(slot, team.members()),
            lease,
            slot,
            turns: Arc::new(Turns::new()),
            team,
            rank,
            timeout: TeamTimeout::default(),
        })
    }

    /// This PE's rank in the team (`shmem_team_my_pe`).
    #[doc(alias = "shmem_team_my_pe")]
    pub fn rank(&self) -> TeamRank {
        TeamRank(self.rank)
    }

    /// How many members there are (`shmem_team_n_pes`).
    #[doc(alias = "shmem_team_n_pes")]
    #[inline]
    pub fn size(&self) -> usize {
        self.members().len()
    }

    /// The world rank of each member, in team order.
    #[inline]
    pub fn members(&self) -> &[usize] {
        self.team.members()
    }

    /// The world rank of a member.
    ///
    /// # Errors
    /// [`Error::NoSuchPe`].
    pub fn world_rank(&self, TeamRank(rank): TeamRank) -> Result<usize> {
        self.members().get(rank).copied().ok_or(Error::NoSuchPe { rank, size: self.size() })
    }

    /// The team rank of the PE with this world rank, if it is a member.
    pub fn rank_of(&self, pe: usize) -> Option<TeamRank> {
        self.team.rank_of(pe).map(TeamRank)
    }

    /// The rank in `other` of one of this team's members, if it has one (`shmem_team_translate_pe`).
    ///
    /// # Errors
    /// [`Error::NoSuchPe`] or [`Error::OtherWorld`].
    #[doc(alias = "shmem_team_translate_pe")]
    pub fn translate(&self, rank: TeamRank, other: &Self) -> Result<Option<TeamRank>> {
        other.in_world(&self.lease.world)?;
        Ok(other.rank_of(self.world_rank(rank)?))
    }

    /// Bounds this PE's waits for the team's members, on the host and on streams, in place of `SHMEM_TIMEOUT`.
    ///
    /// Not collective. It holds for all handles to the team, and for waits that begin later, in graphs too.
    ///
    /// ```
    /// # use std::time::Duration;
    /// anyshmem::mock::run(2, |pe| {
    ///     let team = pe.team_of(&[1, 0])?;
    ///     assert_eq!(team.timeout(), None);
    ///     team.set_timeout(Duration::from_secs(30))?;
    ///     assert_eq!(team.timeout(), Some(Duration::from_secs(30)));
    ///     pe.barrier(&team)
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::Invalid`] unless it is from a millisecond to a year, or [`Error::Unsupported`].
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        check_timeout(timeout)?;
        self.lease.world.check()?;
        self.lease.world.escalate(self.team.set_timeout(timeout))?;
        self.timeout.set(timeout);
        Ok(())
    }

    /// The team's own timeout. Without one, `SHMEM_TIMEOUT` holds.
    pub fn timeout(&self) -> Option<Duration> {
        self.timeout.get()
    }

    /// Counts collectives that `world` begins, and describes the last, given its bytes and its destination.
    #[inline(always)]
    pub(crate) fn count_collectives(
        &self,
        world: &World,
        on_stream: bool,
        count: u64,
        (bytes, buffer): (usize, Option<usize>),
    ) -> About {
        // Another world's team is about to be refused.
        let number = match &world.journal {
            Some(journal) if std::ptr::eq(world, &*self.lease.world) => {
                journal.count_collectives(self.slot, on_stream, count)
            }
            _ => 0,
        };
        About::Collective { team: self.key, number, bytes, buffer }
    }

    pub(crate) fn backend(&self) -> &dyn Team {
        &*self.team
    }

    #[inline]
    pub(crate) fn in_world(&self, world: &World) -> Result<&dyn Team> {
        world.check_owns(&self.lease.world, "team")?;
        Ok(self.backend())
    }
}

pub(crate) fn check_timeout(timeout: Duration) -> Result<()> {
    if TIMEOUTS.contains(&timeout) {
        return Ok(());
    }
    let reason = format!("the timeout is {timeout:?}, but must be from 1ms to a year");
    Err(Error::invalid(Operation::TeamOf, reason))
}

type LastMessage = (u64, Arc<dyn Event>);

/// Where the team's last collective and messages were queued, which all its handles share.
pub(crate) struct Turns {
    /// The number of the stream that had the last turn, unless one is being queued.
    pub stream: AtomicU64,
    /// The call that is being queued, or the last one.
    pub site: AtomicPtr<Location<'static>>,
    /// The end of the last turn that the backend does not count by itself.
    pub end: Mutex<Option<Arc<dyn Event>>>,
    /// For each route that has been used: the number of its last message's stream, and that message's end.
    pub routes: Mutex<BTreeMap<Route, LastMessage>>,
}

impl Turns {
    pub fn new() -> Self {
        let site = AtomicPtr::new(std::ptr::from_ref(Location::caller()).cast_mut());
        Self { stream: NO_STREAM.into(), site, end: Mutex::default(), routes: Mutex::default() }
    }
}

impl fmt::Debug for PeTeam {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PeTeam(rank {} of PEs {:?})", self.rank, self.members())
    }
}
