//! How the PEs are connected, and so which work goes through our kernels and which through the vendor.

use shmem_api::internal::Neighbours;

use crate::vendor::Atomics;

/// The largest team that direct collectives serve: an NVLink rack.
pub(crate) const MAX_MEMBERS: usize = 72;

/// The PEs agree on it at the start.
pub(crate) struct Topology {
    pub neighbours: Neighbours,
    /// Whether every PE is mapped over a link with atomics. If so, no one-sided work is the vendor's.
    pub has_atomics: bool,
    /// Those that work, if need be by the vendor's device calls.
    pub atomics: Atomics,
    /// Whether collectives that are not direct are made of puts, in place of the vendor's. Those cannot
    /// be left when a member fails, and under MPS a kernel left spinning harms the GPU's other users.
    pub collects_by_puts: bool,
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
    /// The most blocks in one launch. It is the same on all PEs, whose collectives need equal grids.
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

    /// Whether the collectives of such a team are the vendor's.
    pub fn needs_vendor(&self, members: &[usize]) -> bool {
        !self.can_be_direct(members) || self.prefers_vendor && members.len() > 1
    }
}
