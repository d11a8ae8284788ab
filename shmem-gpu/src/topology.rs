//! How the PEs are connected, and so which work goes through our kernels and which through the vendor.

use shmem_api::internal::Neighbours;

use crate::hosts::Hosts;
use crate::vendor::Atomics;

/// The largest team that direct collectives serve: an NVLink rack.
pub(crate) const MAX_MEMBERS: usize = 72;

/// The PEs agree on it at the start.
pub(crate) struct Topology {
    pub neighbours: Neighbours,
    /// The world's.
    pub hosts: Hosts,
    /// For each PE, how many come before it on its rail.
    pub ranks_on_rails: Vec<usize>,
    /// Whether every PE is mapped over a link with atomics. If so, no one-sided work is the vendor's.
    pub has_atomics: bool,
    /// Those that work, if need be by the vendor's device calls.
    pub atomics: Atomics,
    /// Whether any work on a stream may be the vendor's.
    pub uses_vendor: bool,
    /// Whether this PE can store to a GPU other than its own.
    pub maps_other_gpus: bool,
    /// Whether some PE on another GPU is not mapped, and so may write to this one by a network.
    pub has_remote_gpus: bool,
    /// For each PE, the first one that uses the same GPU.
    pub gpus: Vec<usize>,
    /// How many PEs use this PE's GPU.
    pub sharers: usize,
    /// The fewest that any PE has to itself.
    pub multiprocessors: usize,
    /// The most blocks in one launch of ours. It is the same on all PEs, whose collectives need equal grids.
    pub max_blocks: usize,
    /// Whether every PE has a compiler.
    pub has_direct_kernels: bool,
    pub prefers_vendor: bool,
}

impl Topology {
    /// Whether our kernels can serve a team of these members.
    pub fn can_be_direct(&self, members: &[usize]) -> bool {
        self.has_direct_kernels
            && members.len() <= MAX_MEMBERS
            && self.neighbours.are_mapped(members)
    }

    /// MPS limits how many multiprocessors a PE may use, but not which. At worst all get the same.
    pub fn resident_blocks(&self, per_multiprocessor: usize) -> usize {
        (per_multiprocessor * self.multiprocessors).div_ceil(self.sharers)
    }

    pub fn hosts_of(&self, members: &[usize]) -> Hosts {
        Hosts::new(members.iter().map(|&pe| self.hosts.places[pe].0 as u64))
    }

    /// Whether the PEs map all on their own machine or pretend host, and not all others.
    pub fn has_network(&self) -> bool {
        let nodes = Hosts::new((0..self.gpus.len()).map(|pe| self.neighbours.names(pe).node));
        self.hosts.count() > 1
            && (0..nodes.count()).all(|node| self.neighbours.are_mapped(nodes.on(node)))
    }
}
