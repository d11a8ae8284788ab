//! What this PE knows of each team that it is in.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};
use shmem_api::internal::TeamTimeout;
use shmem_api::{Error, Result};

use crate::hosts::Hosts;
use crate::layout::Slot;
use crate::topology::MAX_MEMBERS;
use crate::vendor::{CollectiveLimits, RawTeam};

/// What queueing a team's collectives needs.
pub(crate) struct TeamState {
    pub members: Vec<usize>,
    pub rank: usize,
    pub slot: usize,
    pub scratch: Slot,
    /// Each member's heap, if the team can have direct collectives.
    pub bases: Option<[usize; MAX_MEMBERS]>,
    /// Whether the members are on more than one GPU.
    pub has_links: bool,
    /// The vendor's team, if its collectives are the ones to use.
    pub vendor: Option<VendorTeam>,
    /// Where the members are, unless all its collectives are direct.
    pub spread: Option<Spread>,
    /// Kernels read it from the scratch.
    pub timeout: TeamTimeout,
    /// How many turns were queued outside graphs. The typed layer lets one thread queue at a time.
    pub turns: AtomicUsize,
}

impl TeamState {
    /// The other members' team ranks, counting from this one, so that not all of them queue at one peer.
    pub fn others(&self) -> impl Iterator<Item = usize> {
        (self.rank + 1..self.members.len()).chain(0..self.rank)
    }

    /// The world ranks of the others on this PE's rail.
    pub fn across_rail(&self) -> Vec<usize> {
        let hosts = self.spread.iter().map(|spread| &spread.hosts);
        let rail = hosts.flat_map(|hosts| hosts.rail(hosts.places[self.rank].1));
        rail.filter(|&rank| rank != self.rank).map(|rank| self.members[rank]).collect()
    }
}

pub(crate) struct Spread {
    pub hosts: Hosts,
    /// It is there for all members or for none: if their slot has communicators, and those serve every rail.
    pub rail: Option<Rail>,
}

/// What NCCL knows this PE's rail by.
pub(crate) struct Rail {
    /// An index into `NCCL_SLOTS`.
    pub communicator: usize,
    /// By host.
    pub ranks: Vec<usize>,
}

#[derive(Clone, Copy)]
pub(crate) struct VendorTeam {
    pub raw: RawTeam,
    pub limits: CollectiveLimits,
}

/// The team that was last made in each slot.
pub(crate) struct Teams(Box<[RwLock<Option<Arc<TeamState>>>]>);

impl Teams {
    pub fn new(slots: usize) -> Self {
        Self((0..slots).map(|_| RwLock::new(None)).collect())
    }

    pub fn insert(&self, team: Arc<TeamState>) {
        let slot = team.slot;
        *self.0[slot].write() = Some(team);
    }

    #[inline]
    pub fn get(&self, slot: usize) -> Result<MappedRwLockReadGuard<'_, TeamState>> {
        let team = self.0.get(slot).ok_or(Error::Finished)?.read_recursive();
        RwLockReadGuard::try_map(team, Option::as_deref).map_err(|_| Error::Finished)
    }

    pub fn all(&self) -> impl Iterator<Item = Arc<TeamState>> {
        self.0.iter().filter_map(|team| team.read_recursive().clone())
    }
}
