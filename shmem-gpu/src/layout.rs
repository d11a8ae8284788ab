//! Where our own data lies in the first segment of the heap. All numbers are heap offsets.

use std::ops::Range;

use shmem_api::backend::{Scope, Signature};
use shmem_api::internal::{Rendezvous, SyncArea};

/// A failed peer's last words.
pub(crate) const MESSAGE: usize = 256;
/// What this PE's host last waited in.
pub(crate) const LAST_CALL: usize = 1536;
/// A lock for each of the slots through which streams move ordinary memory to and from unmapped PEs.
pub(crate) const RELAY_LOCKS: usize = CONTROL_BASES - 8 * RELAY_SLOTS;
pub(crate) const RELAY_SLOTS: usize = 8;
pub(crate) const RELAY_SLOT_BYTES: usize = 64 << 10;
/// A table of where each PE's heap is mapped, for kernels that report a failure.
pub(crate) const CONTROL_BASES: usize = 2048;
pub(crate) const CHANNEL_BYTES: usize = 256 << 10;
/// What precedes the blocks' progress in a channel.
pub(crate) const CHANNEL_HEAD: usize = 12 << 10;
pub(crate) const TURNS_BYTES: usize = 48;
pub(crate) const KERNEL_TEAM_BYTES: usize = 256;
/// What a message passes at a time. All teams share the buffers for those that are not in the heap.
pub(crate) const MESSAGE_CHUNK: usize = 64 << 10;
pub(crate) const OUTBOUND_BUFFERS: usize = 48;
/// Only messages from PEs that are not mapped need these.
pub(crate) const INBOUND_BUFFERS: usize = 16;
/// A team has one for each member and each stripe of a message.
pub(crate) const MAILBOX_BYTES: usize = 56;
const MOST_STRIPES: usize = 16;
/// The slots whose teams can cross between hosts by NCCL: the world's, and the four largest others.
pub(crate) const NCCL_SLOTS: [usize; 5] =
    [Scope::World as usize, Scope::SLOTS, Scope::SLOTS + 1, Scope::SLOTS + 2, Scope::SLOTS + 3];

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// What the typed layer stages through on a team that has a ring. It holds the longest row of a norm.
const BESIDE_RING: usize = 64 << 10;
/// What a member takes of a slot's tables: a row in each inbox, its world rank, and at least one mailbox.
const TABLES_PER_MEMBER: usize = 2 * size_of::<Signature>() + 8 + MAILBOX_BYTES;
/// The counts beside the tables, and their padding.
const TABLES_OVERHEAD: usize = 2 * KIB;
/// An all-to-all-v made of gets keeps this much for each member at the start of the work area.
pub(crate) const WORK_PER_MEMBER: usize = 64;
/// The shortest step of a two-level collective needs at most this much more.
const STEP_PER_MEMBER: usize = 192;

/// The sizes of a slot's parts. Teams take the first free slot, so the first few get the most.
struct Tier {
    sync_capacity: usize,
    channel: usize,
    work: usize,
    ring: usize,
    tables: usize,
    arrivals: usize,
}

impl Tier {
    const LARGEST: Self = Self { work: 14 * MIB, ring: 17 * MIB, ..Self::LARGE };
    const LARGE: Self = Self {
        sync_capacity: SyncArea::CAPACITY,
        channel: CHANNEL_BYTES,
        work: 2 * MIB,
        ring: 4 * MIB,
        tables: 96 * KIB,
        arrivals: 16 * KIB,
    };
    const MEDIUM: Self = Self { work: MIB, ring: MIB, ..Self::SMALL };
    const SMALL: Self = Self {
        sync_capacity: SyncArea::LEAST_CAPACITY,
        channel: CHANNEL_HEAD + 16 * KIB,
        work: 32 * KIB,
        ring: 64 * KIB,
        tables: 24 * KIB,
        arrivals: KIB,
    };

    fn of(slot: usize) -> Self {
        match slot.checked_sub(Scope::SLOTS) {
            None if slot == Scope::World as usize => Self::LARGEST,
            Some(..2) => Self::LARGEST,
            None | Some(2..4) => Self::LARGE,
            Some(4..24) => Self::MEDIUM,
            Some(24..) => Self::SMALL,
        }
    }
}

/// One team's scratch memory.
#[derive(Clone, Debug)]
pub(crate) struct Slot {
    /// For the host's collectives, and its capacity.
    pub sync_area: (usize, usize),
    /// For direct collectives. A short one ends within the blocks' progress.
    pub channel: Range<usize>,
    /// The team's `KernelTeam`.
    pub kernel_team: usize,
    /// The count of the other collectives' handshakes, and their two inboxes of a signature from each member.
    pub epoch: usize,
    pub inboxes: usize,
    /// The team's `Turns`.
    pub turns: usize,
    /// The world rank of each member, as words.
    pub members: usize,
    /// The rest of the tables' room.
    pub mailboxes: Range<usize>,
    /// The words of `Hosts::starts` and `Hosts::ranks`, and then how far from this PE's heap each neighbour's is mapped.
    pub hosts: usize,
    /// Two words from each host, for those handshakes.
    pub digests: usize,
    /// The barriers of a two-level collective's blocks.
    pub arrivals: Range<usize>,
    /// The inboxes of direct collectives, or room for the others to work in. `staging` follows it.
    pub work: Range<usize>,
    /// What the typed layer stages through. Direct collectives take most of it as their ring.
    pub staging: Range<usize>,
}

impl Slot {
    /// Lays out a team of `size` members from `start` on. Its end depends only on `index` and `n_pes`.
    fn new(start: usize, index: usize, size: usize, n_pes: usize) -> Self {
        let (tier, mut heap) = (Tier::of(index), Cursor(start));
        let sync_area = (heap.take(SyncArea::bytes(tier.sync_capacity)).start, tier.sync_capacity);
        // For the timeout.
        heap.take(8);
        let channel = heap.take(tier.channel);
        let tables = heap.take(tier.tables.max(TABLES_OVERHEAD + TABLES_PER_MEMBER * n_pes));
        let mut free = Cursor(tables.start);
        let mut take = |bytes| free.take(bytes).start;
        Self {
            sync_area,
            channel,
            kernel_team: take(KERNEL_TEAM_BYTES),
            epoch: take(8),
            inboxes: take(2 * size * size_of::<Signature>()),
            turns: take(TURNS_BYTES),
            members: take(8 * size),
            mailboxes: free.0..tables.end,
            hosts: heap.take(16 * (n_pes + 1)).start,
            digests: heap.take(16 * n_pes).start,
            arrivals: heap.take(tier.arrivals.max(8 * (n_pes + 1))),
            work: heap.take(tier.work.max((WORK_PER_MEMBER + STEP_PER_MEMBER) * n_pes)),
            staging: heap.take(tier.ring.max(16 * n_pes).next_multiple_of(256) + BESIDE_RING),
        }
    }

    /// The word that says how many ticks a kernel may wait for a member. Kernels find it from the channel.
    pub fn timeout(&self) -> usize {
        self.channel.start - 8
    }

    pub fn ring(&self) -> Range<usize> {
        self.staging.start..self.staging.end - BESIDE_RING
    }

    /// How many mailboxes there is room for, for each of `size` members.
    pub fn most_stripes(&self, size: usize) -> usize {
        (self.mailboxes.len() / (MAILBOX_BYTES * size)).min(MOST_STRIPES)
    }

    /// The largest grid whose progress the channel holds, among `size` members.
    pub fn most_blocks(&self, size: usize) -> usize {
        ((self.channel.len() - CHANNEL_HEAD) / (8 * size)).max(1)
    }
}

/// The end of what has been laid out.
struct Cursor(usize);

impl Cursor {
    fn take(&mut self, bytes: usize) -> Range<usize> {
        let start = self.0;
        self.0 += bytes.next_multiple_of(256);
        start..start + bytes
    }
}

/// The offsets of the world's slot depend on no setting, so PEs that disagree can still find that out.
#[derive(Debug)]
pub(crate) struct Layout {
    n_pes: usize,
    pub rendezvous: usize,
    /// What the host's transfers to unmapped PEs pass through.
    pub relay: Range<usize>,
    /// The first of the streams' `RELAY_SLOTS`.
    pub relay_slots: usize,
    /// A word for each of the messages' buffers, which is set while that is held, and the first buffer.
    pub claims: Range<usize>,
    pub buffers: usize,
    /// Where each slot starts.
    pub slots: Vec<usize>,
    pub bytes: usize,
}

/// How much of the symmetric heap a PE takes for itself at the start.
pub fn scratch_bytes(n_pes: usize, max_teams: usize) -> usize {
    Layout::new(n_pes, max_teams).bytes
}

impl Layout {
    pub fn new(n_pes: usize, max_teams: usize) -> Self {
        let mut heap = Cursor(0);
        heap.take(CONTROL_BASES + 8 * n_pes);
        let (rendezvous, relay) = (heap.take(Rendezvous::bytes(n_pes)).start, heap.take(MIB / 2));
        let relay_slots = heap.take(RELAY_SLOTS * RELAY_SLOT_BYTES).start;
        let count = OUTBOUND_BUFFERS + INBOUND_BUFFERS;
        let (claims, buffers) = (heap.take(8 * count), heap.take(MESSAGE_CHUNK * count).start);
        let slot = |index| heap.take(Slot::new(0, index, n_pes, n_pes).staging.end).start;
        let slots = (0..Scope::SLOTS + max_teams).map(slot).collect();
        Self { n_pes, rendezvous, relay, relay_slots, claims, buffers, slots, bytes: heap.0 }
    }

    pub fn slot(&self, index: usize, size: usize) -> Slot {
        Slot::new(self.slots[index], index, size, self.n_pes)
    }
}

#[cfg(test)]
mod tests {
    use shmem_api::Settings;

    use super::*;

    #[test]
    fn the_default_teams_fit_220_mib() {
        for n_pes in [1, 8, 128] {
            let bytes = scratch_bytes(n_pes, Settings::default().max_teams);
            assert!(bytes <= 220 * MIB, "{n_pes} PEs take {} KiB", bytes / KIB);
        }
    }

    #[test]
    fn a_teams_parts_stay_apart_and_inside_its_slot() {
        for (n_pes, size) in [(1, 1), (8, 3), (72, 72), (128, 128), (4096, 2), (4096, 4096)] {
            let layout = Layout::new(n_pes, 20);
            for (index, &start) in layout.slots.iter().enumerate() {
                let slot = layout.slot(index, size);
                let ends = [
                    start,
                    slot.sync_area.0 + SyncArea::bytes(slot.sync_area.1),
                    slot.timeout(),
                    slot.channel.end,
                    slot.kernel_team,
                    slot.inboxes + 2 * size * size_of::<Signature>(),
                    slot.members + 8 * size,
                    slot.mailboxes.start,
                    slot.mailboxes.start + MAILBOX_BYTES * size * slot.most_stripes(size).max(1),
                    slot.hosts,
                    slot.hosts + 16 * (size + 1),
                    slot.digests,
                    slot.digests + 16 * size,
                    slot.arrivals.start,
                    slot.arrivals.start + 8 * (size + 1),
                    slot.work.start,
                    slot.work.start + (WORK_PER_MEMBER + STEP_PER_MEMBER) * size,
                    slot.staging.start,
                    slot.staging.end,
                    layout.slots.get(index + 1).copied().unwrap_or(layout.bytes),
                ];
                assert!(ends.is_sorted(), "{size} of {n_pes} PEs in slot {index}: {slot:?}");
            }
        }
    }
}
