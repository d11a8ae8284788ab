//! Launching a collective that is one kernel over peer pointers.

use std::time::Duration;

use bytemuck::Zeroable;
use shmem_api::backend::{Collective, CollectiveKind};
use shmem_api::{DType, ReduceOp, Result};

use super::algorithm::{CallArgs, Kind, Method, Request};
use super::algorithms::PLAN;
use super::source::{TUNED_SUMS, instances};
use crate::device::{Context, TeamState};
use crate::kernels::{KernelTable, SIGNATURE_WORDS, THREADS};
use crate::vendor::{RawKernel, RawStream};

/// Beyond this many bytes, one block makes a handshake first, whose 2 µs no longer count. The grid then
/// starts only when all members are there.
const HANDSHAKE_FIRST_BEYOND: usize = 128 << 20;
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

/// One algorithm's kernels.
#[derive(Default)]
struct Kernels {
    moves: Option<RawKernel>,
    /// In the order of [`instances`].
    reduces: Vec<RawKernel>,
}

pub(super) struct Direct {
    /// By the row of the plan.
    rows: Vec<Kernels>,
    handshake: RawKernel,
}

impl Direct {
    pub fn find(table: &KernelTable) -> Self {
        let rows = PLAN.iter().map(|(algorithm, _)| match algorithm.method {
            Method::Direct { moves, reduces, .. } => Kernels {
                moves: moves.map(|name| table.get(name)),
                reduces: reduces
                    .into_iter()
                    .flat_map(instances)
                    .map(|(name, _)| table.get(&name))
                    .collect(),
            },
            Method::Exchange { .. } => Kernels::default(),
        });
        Self { rows: rows.collect(), handshake: table.get("barrier") }
    }

    fn kernel(&self, row: usize, reduction: Option<(DType, ReduceOp)>) -> Option<RawKernel> {
        let Some((dtype, op)) = reduction else { return self.rows[row].moves };
        let tuned = TUNED_SUMS.iter().position(|&tuned| tuned == dtype && op == ReduceOp::Sum);
        self.rows[row]
            .reduces
            .get(tuned.map_or(dtype as usize, |index| DType::ALL.len() + index))
            .copied()
    }

    /// `counted_in` is the address of the team's `Turns`, or zero.
    pub unsafe fn launch(
        &self,
        context: &Context,
        team: &TeamState,
        (call, request, row): (&Collective, &Request, usize),
        counted_in: usize,
        on: RawStream,
    ) -> Result<()> {
        let (size, max_blocks) = (request.size, context.topology().max_blocks);
        let mut args = CallArgs {
            channel: team.scratch.channel,
            inbox: team.scratch.work.start,
            inbox_lines: request.inbox_lines(),
            rank: team.rank,
            size,
            own_base: context.base,
            signature: call.signature,
            bases: team.bases.expect("the plan has seen that the members are mapped"),
            slot: team.slot,
            keepers: (max_blocks / BLOCKS_PER_KEEPER).max(1),
            ..CallArgs::zeroed()
        };
        let mut bytes = call.src_range(size).len().max(call.dst_range(size).len());
        let mut reduction = None;
        if let CollectiveKind::AllToAllV { send_counts, recv_counts, capacity, .. } = call.kind {
            (args.send_counts, args.recv_counts, args.width) =
                (send_counts, recv_counts, call.width);
            // Its buffers may hold far more than is sent.
            (args.src_capacity, args.dst_capacity, bytes) = (call.count, capacity, request.piece);
        } else if bytes > HANDSHAKE_FIRST_BEYOND {
            args.kind = Kind::Barrier as usize;
            // SAFETY: it touches only the team's channel.
            unsafe { start(context, self.handshake, (1, 1), 0, &mut args, on) }?;
        }
        if let CollectiveKind::Broadcast(root) = call.kind {
            args.root = root;
        } else if let CollectiveKind::AllReduce(op) | CollectiveKind::ReduceScatter(op) = call.kind
        {
            (args.op, reduction) = (op as usize, call.dtype.zip(Some(op)));
        }
        (args.kind, args.dst, args.src) = (request.kind as usize, call.dst, call.src);
        (args.piece, args.in_place, args.counted_in) =
            (request.piece, call.in_place.into(), counted_in);

        let algorithm = &PLAN[row].0;
        let (&Method::Direct { grid, .. }, Some(kernel)) =
            (&algorithm.method, self.kernel(row, reduction))
        else {
            let reason = format!("{} has no kernel for it", algorithm.name);
            return Err(context.unsupported(call.kind.operation(), reason));
        };
        let grid = grid(request, max_blocks, &mut args);
        // SAFETY: a kernel touches a peer's buffers only once it has seen the same signature there, and an
        // all-to-all-v checks the counts against the capacities.
        unsafe { start(context, kernel, grid, bytes, &mut args, on) }
    }
}

unsafe fn start(
    context: &Context,
    kernel: RawKernel,
    (blocks, threads): (usize, usize),
    bytes: usize,
    args: &mut CallArgs,
    on: RawStream,
) -> Result<()> {
    let blocks = blocks.clamp(1, context.topology().max_blocks);
    args.linger = context.ticks(linger(bytes, blocks, args.keepers));
    let blocks = blocks as u32;
    let threads =
        threads.max(args.size * SIGNATURE_WORDS + 1).min(THREADS).next_multiple_of(64) as u32;
    // SAFETY: the caller vouches for the argument, and these kernels wait for the one before them.
    unsafe {
        context.driver.launch_overlapping(kernel, blocks, threads, bytemuck::bytes_of(args), on)
    }
}
