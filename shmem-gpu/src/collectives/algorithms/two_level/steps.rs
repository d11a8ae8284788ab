//! How a two-level collective is cut into steps that fit the scratch, and what crosses between hosts in each.
//!
//! A step works on *slots* of equal size, in four areas:
//!
//! | Area | What it holds |
//! |---|---|
//! | staged | this member's source, for the others on its host |
//! | partials | what its rail has for each other host |
//! | received | what its rail has from each host, its own included |
//! | results | what the members on its host take for their destinations |

use bytemuck::Zeroable;

use crate::collectives::algorithm::Kind;
use crate::hosts::Hosts;
use crate::kernels::shared_structs;
use crate::layout::NCCL_SLOTS;

const KIB: usize = 1 << 10;
/// Up to here, a second trip between hosts costs more than the bytes that it saves.
const ONE_SHOT_UP_TO: usize = 256 * KIB;
/// A block gets at least this much to do.
const BYTES_PER_BLOCK: usize = 32 * KIB;
/// Blocks that have scratch of their own are few enough to put this much at a time, and put no more than that.
const PUT_BYTES: (usize, usize) = (4 * KIB, 256 * KIB);
/// NCCL's blocks each need a whole multiprocessor, so all teams' waiting grids together must leave it some.
const LEFT_TO_NCCL: usize = 4;
const NO_HOST: usize = usize::MAX;

/// What moves the bytes between hosts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Carrier {
    /// Sends and receives, between launches.
    Nccl,
    /// The vendor's device calls, in one launch. Each block takes whole steps, so some cross while others fold.
    Kernel,
    /// The vendor's puts on the stream, between launches.
    Puts,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Work<'a> {
    pub kind: Kind,
    pub piece: usize,
    /// Whether it reduces a half type.
    pub is_half: bool,
    /// The host of a broadcast's root.
    pub root: usize,
    pub hosts: &'a Hosts,
    /// The bytes of scratch, and the most blocks.
    pub room: usize,
    pub blocks: usize,
}

shared_structs! {
    /// What each member of a rail sends to each other. It lies `stride` bytes further on for each host, by which
    /// is meant the receiver's or else the sender's.
    Crossing { src, dst, stride, is_src_by_receiver, is_dst_by_receiver, bytes, only_from, not_to }
    /// Offsets count from the start of the scratch, where the staged slots are.
    Steps {
        kind, rails, hosts, widest,
        /// The bytes of a slot, and how many times the slots must be filled.
        slot, chunks,
        /// Each chunk takes a step for each layer of senders with each layer of receivers.
        sending_layers, receiving_layers,
        /// Into how many shares a rail cuts its part of a step: one for each host, or one for all.
        shares,
        /// The slots of each partial. A half type's partial sums are `f32`, and take two.
        width,
        partials, received, results,
        /// How much further those three lie in every other step. A put lands without asking, so it needs that.
        alternate,
        /// If each block has scratch of its own, how much.
        own_room,
        blocks, threads,
        /// The second, or both, may have no bytes.
        first: Crossing as "Crossing", second: Crossing as "Crossing",
    }
}

impl Steps {
    pub(super) fn new(work: &Work, carrier: Carrier) -> Self {
        let Work { kind, piece, hosts, .. } = *work;
        let (count, rails, size) = (hosts.count(), hosts.rails, hosts.ranks.len());
        // Alone on its host a member has nothing to add, and sends its elements as they are.
        let is_wide = work.is_half && hosts.widest > 1;
        let is_one_shot = match kind {
            // Among more hosts an element would cross more often than in a ring.
            Kind::AllReduce => count == 2 && (!is_wide || piece <= ONE_SHOT_UP_TO),
            Kind::Broadcast => count == 2 || piece <= ONE_SHOT_UP_TO,
            _ => false,
        };
        let shares = if is_one_shot { 1 } else { count };
        let width = if kind == Kind::AllToAll { rails } else { 1 + usize::from(is_wide) };
        let from_all = count * width;
        let [staged, partials, received, results] = match kind {
            Kind::AllReduce if is_one_shot => [rails, 0, from_all, 1],
            Kind::AllReduce => [rails * shares, from_all, from_all, shares],
            Kind::Broadcast => [rails * shares, 0, 0, shares],
            Kind::AllGather => [1, 0, 0, count],
            _ => [size, from_all, from_all, 1],
        };
        let alternating = partials + received + results;
        let slots = staged + alternating * if carrier == Carrier::Nccl { 1 } else { 2 };
        let is_shared_out = matches!(kind, Kind::AllReduce | Kind::Broadcast);
        let length = if is_shared_out { piece.div_ceil(staged) } else { piece };
        let moved = staged.max(rails * results);

        let most_blocks = match carrier {
            Carrier::Nccl => (work.blocks.saturating_sub(LEFT_TO_NCCL) / NCCL_SLOTS.len()).max(1),
            Carrier::Kernel | Carrier::Puts => work.blocks,
        };
        let blocks_for = |bytes: usize| (bytes * moved).div_ceil(BYTES_PER_BLOCK).min(most_blocks);
        let (owners, longest) = match carrier {
            Carrier::Kernel => {
                (blocks_for(length).min(work.room / (slots * PUT_BYTES.0)).max(1), PUT_BYTES.1)
            }
            Carrier::Nccl | Carrier::Puts => (1, usize::MAX),
        };
        let longest = longest.min(work.room / (owners * slots)) / 16 * 16;
        // Equal chunks, since whole slots cross.
        let slot = length.div_ceil(length.div_ceil(longest).next_multiple_of(owners));
        let slot = slot.next_multiple_of(if slot >= KIB { 128 } else { 16 }).min(longest);
        let chunks = length.div_ceil(slot);
        let layers_if = |is_layered: bool| if is_layered { hosts.layers() } else { 1 };
        let mut steps = Self {
            kind: kind as usize,
            rails,
            hosts: count,
            widest: hosts.widest,
            slot,
            chunks,
            sending_layers: layers_if(matches!(kind, Kind::AllGather | Kind::AllToAll)),
            receiving_layers: layers_if(matches!(kind, Kind::ReduceScatter | Kind::AllToAll)),
            shares,
            width,
            partials: staged * slot,
            received: (staged + partials) * slot,
            results: (staged + partials + received) * slot,
            alternate: if carrier == Carrier::Nccl { 0 } else { alternating * slot },
            own_room: if carrier == Carrier::Kernel { slots * slot } else { 0 },
            blocks: if carrier == Carrier::Kernel { owners.min(chunks) } else { blocks_for(slot) },
            threads: moved * slot / 16,
            ..Self::zeroed()
        };
        if count > 1 {
            (steps.first, steps.second) = steps.crossings_for(work, is_one_shot);
        }
        steps
    }

    fn crossings_for(&self, work: &Work, is_one_shot: bool) -> (Crossing, Crossing) {
        let (only_from, not_to, none) = (NO_HOST, NO_HOST, Crossing::zeroed());
        let to_all = |at, bytes| Crossing {
            src: at,
            dst: at,
            stride: bytes,
            bytes,
            only_from,
            not_to,
            ..none
        };
        let (gather, of_one) = (to_all(self.results, self.slot), self.width * self.slot);
        let scatter =
            Crossing { src: self.partials, is_src_by_receiver: 1, ..to_all(self.received, of_one) };
        let from_root = Crossing { only_from: work.root, ..gather };
        match work.kind {
            Kind::AllReduce if is_one_shot => (to_all(self.received, of_one), none),
            Kind::AllReduce => (scatter, gather),
            Kind::Broadcast if is_one_shot => (Crossing { stride: 0, ..from_root }, none),
            Kind::Broadcast => (
                Crossing { is_src_by_receiver: 1, is_dst_by_receiver: 1, ..from_root },
                Crossing { not_to: work.root, ..gather },
            ),
            Kind::AllGather => (gather, none),
            Kind::AllToAll => (Crossing { bytes: self.slot, ..scatter }, none),
            _ => (scatter, none),
        }
    }

    pub fn count(&self) -> usize {
        self.chunks * self.sending_layers * self.receiving_layers
    }

    /// Those that each step makes.
    pub fn crossings(&self) -> impl Iterator<Item = &Crossing> {
        [&self.first, &self.second].into_iter().filter(|crossing| crossing.bytes > 0)
    }

    /// The source, the destination and the size of what crosses on a rail. `cross` in `two_level.cu` does the same.
    pub fn transfer(
        &self,
        (step, crossing): (usize, &Crossing),
        hosts: &Hosts,
        rail: usize,
        (from, to): (usize, usize),
    ) -> Option<(usize, usize, usize)> {
        let layer = step % (self.sending_layers * self.receiving_layers);
        let left = |host, layer: usize| hosts.on(host).len().saturating_sub(layer * self.rails);
        let senders = left(from, layer % self.sending_layers).min(self.rails);
        let slots = match self.kind == Kind::AllToAll as usize {
            true => senders,
            false => (rail < senders).into(),
        };
        let is_wanted = rail < left(to, layer / self.sending_layers) && to != crossing.not_to;
        let at = |start, is_by_receiver| {
            let host = if is_by_receiver != 0 { to } else { from };
            start + step % 2 * self.alternate + host * crossing.stride
        };
        let src = at(crossing.src, crossing.is_src_by_receiver);
        let dst = at(crossing.dst, crossing.is_dst_by_receiver);
        (from != to && slots > 0 && is_wanted && [NO_HOST, from].contains(&crossing.only_from))
            .then_some((src, dst, slots * crossing.bytes))
    }
}
