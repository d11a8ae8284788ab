//! Launching the collectives of `kernels/direct.cu`.

use std::time::Duration;

use bytemuck::Zeroable;
use shmem_api::Result;
use shmem_api::backend::{Collective, CollectiveKind};

use crate::args::{CollectiveArgs, Kind, SIGNATURE_WORDS, THREADS};
use crate::gpu::Gpu;
use crate::kernels::{BySize, Direct};
use crate::team::TeamState;
use crate::{RawKernel, RawStream};

/// Up to this many bytes pushed by one member, doubling them with tags costs less than a second meeting.
const SMALL_UP_TO: usize = 192 << 10;
/// Lines that one block takes in a small collective: fewer spread it over more multiprocessors.
const LINES_PER_BLOCK: usize = 256;
/// Up to this product of an all-reduce's bytes and the square of its team's size, each member reduces it
/// all. That reads more, but writes to no peer, and so ends without waiting for such writes to land.
const REDUNDANT_UP_TO: usize = 16 << 20;
/// A tile is what a block takes at a time in a bulk collective.
const SMALLEST_TILE: usize = 4 << 10;
const LARGEST_REDUCED_TILE: usize = 32 << 10;
const LARGEST_MOVED_TILE: usize = 64 << 10;
/// A line carries 8 bytes of data.
const LINE_BYTES: usize = 16;
/// Beyond this many bytes, one block holds a meeting first, whose 2 µs no longer count. The grid then
/// starts only when all members are there.
const MEETS_FIRST_BEYOND: usize = 128 << 20;
/// One block in this many stays for a late member. That leaves room for the 32 queues that CUDA can have.
const BLOCKS_PER_KEEPER: usize = 32;

/// How long a whole grid waits for a late member: eight times what its keepers would need to do all the
/// work, so that dismissing the others adds at most an eighth to the wait.
fn linger(bytes: usize, blocks: usize, keepers: usize) -> Duration {
    const NANOS_PER_BLOCK: usize = 2000;
    const BYTES_PER_NANO: usize = 32;
    let alone = (blocks * NANOS_PER_BLOCK + bytes / BYTES_PER_NANO) / keepers;
    Duration::from_nanos(8 * alone as u64).min(Duration::from_millis(10))
}

impl Gpu {
    /// The part of the argument that is the same for all of a team's collectives.
    pub fn direct_args(&self, team: &TeamState) -> CollectiveArgs {
        let size = team.members.len();
        let lines_that_fit = team.scratch.work.len() / (2 * size * LINE_BYTES);
        let mut args = CollectiveArgs {
            channel: team.scratch.channel,
            inbox: team.scratch.work.start,
            // A power of two, so that the kernels need no division.
            inbox_lines: 1 << lines_that_fit.min(SMALL_UP_TO.next_power_of_two() / 8).ilog2(),
            slot: team.slot,
            rank: team.rank,
            size,
            keepers: (self.routes().max_blocks / BLOCKS_PER_KEEPER).max(1),
            own_base: self.base,
            ..CollectiveArgs::zeroed()
        };
        for (base, &pe) in args.bases.iter_mut().zip(&team.members) {
            *base = self.bases[pe].expect("a direct team's members are mapped");
        }
        args
    }

    /// `counted_in` is the address of the team's `Turns`, or zero.
    ///
    /// # Safety
    /// As for [`Gpu::submit`]; `team` came from [`direct_args`](Self::direct_args).
    pub unsafe fn direct_collective(
        &self,
        kernels: &Direct,
        team: &CollectiveArgs,
        call: &Collective,
        counted_in: usize,
        on: RawStream,
    ) -> Result<()> {
        let (size, piece) = (team.size, call.piece());
        let mut args = CollectiveArgs {
            dst: call.dst,
            src: call.src,
            piece,
            in_place: call.in_place.into(),
            signature: call.signature,
            counted_in,
            ..*team
        };
        let (kind, by_size) = match (call.kind, call.dtype) {
            (CollectiveKind::Barrier | CollectiveKind::Sync, _) => {
                let fences = self.routes().maps_other_gpus;
                let small = if fences { kernels.fenced_meeting } else { kernels.moves.small };
                (Kind::Meet, BySize { small, ..kernels.moves })
            }
            (CollectiveKind::AllGather, _) => (Kind::AllGather, kernels.moves),
            (CollectiveKind::AllToAll, _) => (Kind::AllToAll, kernels.moves),
            (CollectiveKind::Broadcast(root), _) => {
                args.root = root;
                (Kind::Broadcast, kernels.moves)
            }
            (CollectiveKind::ReduceScatter(op), Some(dtype)) => {
                args.op = op as usize;
                (Kind::ReduceScatter, kernels.reduction(dtype, op))
            }
            (CollectiveKind::AllReduce(op), Some(dtype)) => {
                args.op = op as usize;
                args.is_shared_out =
                    (call.in_place || piece * size * size > REDUNDANT_UP_TO).into();
                (Kind::AllReduce, kernels.reduction(dtype, op))
            }
            (CollectiveKind::AllToAllV { send_counts, recv_counts, capacity, .. }, _) => {
                (args.send_counts, args.recv_counts, args.width) =
                    (send_counts, recv_counts, call.width);
                (args.src_capacity, args.dst_capacity) = (call.count, capacity);
                let blocks = (piece / size).div_ceil(16 * THREADS);
                // SAFETY: the kernel checks the counts against the capacities.
                return unsafe {
                    self.start(kernels.all_to_all_v, blocks, THREADS, piece, &mut args, on)
                };
            }
            _ => {
                return Err(
                    self.unsupported(call.kind.operation(), "this version does not know it")
                );
            }
        };
        args.kind = kind as usize;

        // Every member must choose alike, so what follows depends on nothing that differs between them.
        let (lines, max_blocks) = (piece.div_ceil(8), self.routes().max_blocks);
        let (kernel, blocks, threads) = if lines <= team.inbox_lines
            && piece * (size - 1) <= SMALL_UP_TO
        {
            let blocks = lines.div_ceil(LINES_PER_BLOCK).clamp(1, max_blocks);
            (by_size.small, blocks, lines.div_ceil(blocks))
        } else {
            let (work, largest_tile) = match kind {
                Kind::AllGather | Kind::AllToAll => (piece * size, LARGEST_MOVED_TILE),
                Kind::Broadcast => (piece, LARGEST_MOVED_TILE),
                _ if args.is_shared_out != 0 => (piece.div_ceil(size), LARGEST_REDUCED_TILE),
                _ => (piece, LARGEST_REDUCED_TILE),
            };
            args.tile =
                work.div_ceil(max_blocks).next_multiple_of(1024).clamp(SMALLEST_TILE, largest_tile);
            (by_size.bulk, work.div_ceil(args.tile), args.tile / 16)
        };
        let bytes = call.src_range(size).len().max(call.dst_range(size).len());
        // SAFETY: a kernel touches a peer's buffers only once it has seen the same signature there.
        unsafe {
            if bytes > MEETS_FIRST_BEYOND {
                let (kind, signature) = (Kind::Meet as usize, call.signature);
                let mut meeting = CollectiveArgs { kind, signature, ..*team };
                self.start(kernels.moves.small, 1, 0, 0, &mut meeting, on)?;
            }
            self.start(kernel, blocks, threads, bytes, &mut args, on)
        }
    }

    /// # Safety
    /// `args` describes a checked collective, for this kernel.
    unsafe fn start(
        &self,
        kernel: RawKernel,
        blocks: usize,
        threads: usize,
        bytes: usize,
        args: &mut CollectiveArgs,
        on: RawStream,
    ) -> Result<()> {
        let blocks = blocks.clamp(1, self.routes().max_blocks);
        args.linger = self.ticks(linger(bytes, blocks, args.keepers));
        let blocks = blocks as u32;
        let threads =
            threads.max(args.size * SIGNATURE_WORDS + 1).min(THREADS).next_multiple_of(64) as u32;
        // SAFETY: the caller vouches for the argument, and these kernels wait for the one before them.
        unsafe {
            self.driver.launch_overlapping(kernel, blocks, threads, bytemuck::bytes_of(args), on)
        }
    }
}
