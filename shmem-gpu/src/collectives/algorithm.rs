//! What an algorithm is, and what it is asked to do.

use shmem_api::Result;
use shmem_api::backend::{Collective, CollectiveKind, Signature};

use super::exchange::Exchange;
use crate::kernels::{codes, shared_structs};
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
        /// It follows `handshake.cuh`, `tiles.cuh` and `reduce.cuh`.
        source: &'static str,
        /// The name after `anyshmem_` of the `KERNEL` for the kinds that do not reduce.
        moves: Option<&'static str>,
        /// The name of a `template <class T, bool TUNED> void(const Call&, u32 op)` for those that do.
        reduces: Option<&'static str>,
        /// Given the most blocks, gives the blocks and threads wanted, and sets any arguments of its own.
        /// The launch keeps both within their limits.
        grid: fn(&Request, usize, &mut CallArgs) -> (usize, usize),
    },
    /// Calls of the vendor's library and kernels, between handshakes.
    Exchange {
        /// Its kernels, for [`Exchange::launch`].
        source: fn() -> String,
        /// Whether they make the vendor's device calls.
        is_linked: bool,
        queue: unsafe fn(&Exchange, &Collective) -> Result<()>,
    },
}

codes!(Kind {
    Barrier = "KIND_BARRIER",
    Broadcast = "KIND_BROADCAST",
    AllGather = "KIND_ALL_GATHER",
    AllToAll = "KIND_ALL_TO_ALL",
    AllToAllV = "KIND_ALL_TO_ALL_V",
    ReduceScatter = "KIND_REDUCE_SCATTER",
    AllReduce = "KIND_ALL_REDUCE",
});

impl Kind {
    /// Those whose pieces are all of one size.
    pub const EVEN: &[Self] =
        &[Self::Broadcast, Self::AllGather, Self::AllToAll, Self::ReduceScatter, Self::AllReduce];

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

/// All that the choice of an algorithm depends on. Members must choose alike, so it holds nothing that
/// differs between them, apart from `fences`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub kind: Kind,
    /// The bytes that one member has for, or gets from, one other.
    pub piece: usize,
    pub in_place: bool,
    /// The team's.
    pub size: usize,
    /// Whether the members are all mapped, and have our kernels.
    pub is_direct: bool,
    /// The size of the team's work area.
    pub scratch: usize,
    /// Whether this PE's earlier kernels may have stored to another GPU.
    pub fences: bool,
    /// Whether the vendor's device calls are linked.
    pub is_linked: bool,
    /// What the vendor's collectives can do, if they are the ones to use.
    pub vendor: Option<CollectiveLimits>,
}

impl Request {
    /// The lines, of 8 bytes of data and 8 of flags, in each of the two inboxes for each sender. It is a
    /// power of two, so that the kernels need no division.
    pub fn inbox_lines(&self) -> usize {
        1 << (self.scratch / (2 * self.size * 16)).clamp(1, 32 << 10).ilog2()
    }
}

shared_structs! {
    /// The argument of a direct collective. Memory is named by heap offset. Each 64 bytes that a kernel
    /// reads of this cost it a cache miss, so what few need comes last.
    CallArgs {
        channel, inbox, inbox_lines, rank, size, kind, op, root,
        /// As in [`Collective`]. A member's destination is at `bases[member] + dst`.
        dst, src, piece, in_place,
        /// An algorithm's `grid` sets these if its kernel reads them.
        is_two_shot, tile,
        /// If it is a whole turn outside a graph.
        counted_in as "Turns*",
        own_base, signature: Signature, bases: [usize; MAX_MEMBERS], slot, keepers, linger: u64,
        send_counts, recv_counts, width, src_capacity, dst_capacity,
    }
}
