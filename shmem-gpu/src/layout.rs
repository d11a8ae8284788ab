//! Where our own data lies in the first segment of the heap. All numbers are heap offsets.

use std::ops::Range;

use shmem_api::backend::{Scope, Signature};
use shmem_api::internal::SyncArea;

/// A failed peer's last words.
pub(crate) const MESSAGE: usize = 256;
/// The epoch of the barrier that kernels call, and a signal for each of up to 31 rounds.
pub(crate) const KERNEL_SYNC: usize = 1280;
/// What this PE's host last waited in.
pub(crate) const LAST_CALL: usize = 1536;
/// A table of where each PE's heap is mapped, for kernels that report a failure.
pub(crate) const CONTROL_BASES: usize = 2048;
pub(crate) const CHANNEL_BYTES: usize = 256 << 10;
pub(crate) const TURNS_BYTES: usize = 48;

const MIB: usize = 1 << 20;
/// A backend that wraps ours may stage on a team that has a ring. This holds the longest row of a norm.
const BESIDE_RING: usize = 64 << 10;

/// One team's scratch memory.
#[derive(Clone, Debug)]
pub(crate) struct Slot {
    /// For the host's collectives.
    pub sync_area: usize,
    /// For direct collectives; `work` follows it.
    pub channel: usize,
    /// The inboxes of direct collectives, or room to convert and pack for the vendor's.
    pub work: Range<usize>,
    /// For handshakes by puts; they follow `work`.
    pub inboxes: [Inbox; 2],
    /// The team's `Turns`; it follows the inboxes.
    pub turns: usize,
    /// The world rank of each member, as words; it comes next.
    pub members: usize,
    /// What the typed layer stages through. Direct collectives take most of it as their ring.
    pub staging: Range<usize>,
}

impl Slot {
    pub fn ring(&self) -> Range<usize> {
        self.staging.start..self.staging.end - BESIDE_RING
    }
}

/// A count of the handshakes made here, and a signature from each member.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Inbox {
    pub epoch: usize,
    pub rows: usize,
}

/// The offsets of the world's slot depend on no setting, so PEs that disagree can still find that out.
#[derive(Debug)]
pub(crate) struct Layout {
    /// What the host's transfers to unmapped PEs pass through.
    pub relay: Range<usize>,
    pub slots: Vec<Slot>,
    pub bytes: usize,
}

/// How much of the symmetric heap a PE takes for itself at the start.
pub fn scratch_bytes(n_pes: usize, max_teams: usize) -> usize {
    Layout::new(n_pes, max_teams).bytes
}

impl Layout {
    pub fn new(n_pes: usize, max_teams: usize) -> Self {
        let mut end = 0;
        let mut take = |bytes: usize| {
            let start = end;
            end += bytes.next_multiple_of(256);
            start..start + bytes
        };
        take(CONTROL_BASES + 8 * n_pes);
        let relay = take(MIB);
        let mut slot = |index| {
            let (work, staging) = if index == Scope::World as usize {
                (14 * MIB, 17 * MIB)
            } else {
                (2 * MIB, 4 * MIB)
            };
            Slot {
                sync_area: take(SyncArea::BYTES).start,
                channel: take(CHANNEL_BYTES).start,
                work: take(work),
                inboxes: [(); 2].map(|()| Inbox {
                    epoch: take(8).start,
                    rows: take(n_pes * size_of::<Signature>()).start,
                }),
                turns: take(TURNS_BYTES).start,
                members: take(8 * n_pes).start,
                staging: take(staging + BESIDE_RING),
            }
        };
        let slots = (0..Scope::SLOTS + max_teams).map(&mut slot).collect();
        Self { relay, slots, bytes: end }
    }
}
