//! What an algorithm is, and what it is asked to do.

use shmem_api::Result;
use shmem_api::backend::{Collective, CollectiveKind, Signature};

use super::exchange::Exchange;
use super::norm::NormArgs;
use super::operator::Operator;
use crate::kernels::{SIGNATURE_WORDS, codes, shared_structs};
use crate::topology::MAX_MEMBERS;
use crate::vendor::CollectiveLimits;

/// The text of a file of kernels, which a compiler's log then calls by its name.
macro_rules! kernel_file {
    ($file:literal) => {
        concat!("#line 1 \"", $file, "\"\n", include_str!($file))
    };
}
pub(super) use kernel_file;

pub(crate) struct Algorithm {
    /// What `SHMEM_ALGORITHM` calls it.
    pub name: &'static str,
    pub kinds: &'static [Kind],
    /// Whether it is right for a request of one of those kinds, however slow.
    pub can_run: fn(&Request) -> bool,
    pub method: Method,
}

pub(crate) enum Method {
    /// One kernel over peer pointers, for a team whose members are all mapped.
    Direct {
        /// They follow the headers in this folder.
        sources: &'static [&'static str],
        entry: Entry,
        /// The largest block. A smaller one leaves each thread more registers.
        max_threads: usize,
        /// Gives the blocks and threads wanted, and sets the arguments that are its own. The launch keeps
        /// both within their limits.
        grid: fn(&Request, &mut CallArgs) -> (usize, usize),
    },
    /// Calls of the vendor's library and kernels, between handshakes.
    Exchange {
        /// Its kernels for [`Exchange::launch`], in the module that has the vendor's device calls or in the other.
        source: fn(bool) -> String,
        /// Whether it needs those calls.
        is_linked: bool,
        queue: unsafe fn(&Exchange, &Collective) -> Result<()>,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Entry {
    /// The name of a `KERNEL` in the sources.
    Kernel(&'static str),
    /// The name of a `template <class Reduction, class Output> void(const Call&)`, which becomes a kernel
    /// for each [`Variant`](super::source::Variant).
    Template(&'static str),
}

codes!(Kind {
    Barrier = "KIND_BARRIER",
    Broadcast = "KIND_BROADCAST",
    AllGather = "KIND_ALL_GATHER",
    AllToAll = "KIND_ALL_TO_ALL",
    AllToAllV = "KIND_ALL_TO_ALL_V",
    ReduceScatter = "KIND_REDUCE_SCATTER",
    AllReduce = "KIND_ALL_REDUCE",
    Norm = "KIND_NORM",
});

impl Kind {
    /// Those whose pieces are all of one size.
    pub const EVEN: &[Self] =
        &[Self::Broadcast, Self::AllGather, Self::AllToAll, Self::ReduceScatter, Self::AllReduce];

    /// All but the all-to-all-v, whose parts have no fixed size.
    pub const FIXED: &[Self] = &[
        Self::Barrier,
        Self::Broadcast,
        Self::AllGather,
        Self::AllToAll,
        Self::ReduceScatter,
        Self::AllReduce,
        Self::Norm,
    ];

    pub fn of(kind: CollectiveKind) -> Option<Self> {
        Some(match kind {
            CollectiveKind::Barrier | CollectiveKind::Sync => Self::Barrier,
            CollectiveKind::Broadcast(_) => Self::Broadcast,
            CollectiveKind::AllGather => Self::AllGather,
            CollectiveKind::AllToAll => Self::AllToAll,
            CollectiveKind::AllToAllV { .. } => Self::AllToAllV,
            CollectiveKind::ReduceScatter(_) => Self::ReduceScatter,
            CollectiveKind::AllReduce(_) => Self::AllReduce,
            _ => return None,
        })
    }
}

/// All that the choice of an algorithm depends on.
///
/// Members must choose alike. They can differ in `fences`, and if they may `mix`, in `in_place` and
/// `is_symmetric`. Algorithms between which those decide must therefore share a protocol and a grid.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub kind: Kind,
    /// The bytes that one member has for, or gets from, one other.
    pub piece: usize,
    /// The bytes of a row, for a [`Kind::Norm`]: an all-reduce that ends in one.
    pub row: usize,
    pub in_place: bool,
    /// Whether this member's source and destination are in its heap.
    pub is_symmetric: bool,
    /// Whether members choose their memory for themselves.
    pub mixes: bool,
    pub team: TeamFacts,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TeamFacts {
    pub size: usize,
    /// Whether the members are all mapped, and have our kernels.
    pub is_direct: bool,
    /// Whether they are on more than one GPU.
    pub has_links: bool,
    /// Whether this PE's earlier kernels may have stored to another GPU.
    pub fences: bool,
    /// Whether the vendor's device calls are linked.
    pub is_linked: bool,
    /// What the vendor's collectives can do, if they are the ones to use.
    pub vendor: Option<CollectiveLimits>,
    pub max_blocks: usize,
    /// Whether the channel has no room for a norm's chunks.
    pub has_short_channel: bool,
    /// The units of 16 bytes in each of the two inboxes, and in the ring.
    pub inbox_units: usize,
    pub ring_units: usize,
}

impl TeamFacts {
    /// The handshake needs a thread for each word, and one more.
    pub fn least_threads(&self) -> usize {
        self.size * SIGNATURE_WORDS + 1
    }
}

impl Request {
    /// One on symmetric memory that is the same on all members.
    pub fn new(kind: Kind, piece: usize, team: TeamFacts) -> Self {
        Self { kind, piece, row: 0, in_place: false, is_symmetric: true, mixes: false, team }
    }

    pub fn scatters(&self) -> bool {
        matches!(self.kind, Kind::AllToAll | Kind::ReduceScatter)
    }
}

shared_structs! {
    /// The argument of a direct collective. Each 64 bytes that a kernel reads of this cost it a cache
    /// miss, so what few need comes last.
    CallArgs {
        own_base,
        /// Addresses. If they are symmetric, `Call::on` gives a member's. One that discards its result has no `dst`.
        src, dst, piece,
        /// The piece, if the source has one for each member.
        part,
        /// If it is a whole turn outside a graph.
        counted_in as "Turns*",
        reduces: Operator as "Operator",
        /// Heap offsets.
        channel: u32, inbox: u32, ring: u32,
        inbox_units: u32, rank: u32, size: u32, kind: u32,
        /// Where results come from: a broadcast's root, or their first slot in a two-shot push.
        origin: u32,
        /// See [`Tiling`](super::tiling::Tiling).
        tile: u32, tile_units: u32, tiles: u32, share: u32, split: u32, share_reciprocal: u32,
        is_early: u32, is_streamed: u32, in_place: u32,
        /// Whether the algorithm will use the peers' own buffers, if the handshake allows it.
        is_symmetric: u32,
        mixes: u32, pull_tile: u32, pull_tiles: u32, is_two_shot_pull: u32, slot: u32, keepers: u32,
        signature: Signature, bases: [usize; MAX_MEMBERS], norm: NormArgs as "NormArgs", linger: u64,
        send_counts, recv_counts, width, src_capacity, dst_capacity,
    }
}
