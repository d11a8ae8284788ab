//! Pulls: between the handshake and a barrier, each member reads the others' sources.

use crate::collectives::algorithm::{Algorithm, CallArgs, Kind, Method, kernel_file};

/// A tile is what a block takes at a time.
const SMALLEST_TILE: usize = 4 << 10;
const LARGEST_REDUCED_TILE: usize = 32 << 10;
const LARGEST_MOVED_TILE: usize = 64 << 10;

/// Each member reads all that its own destination needs, and writes to no peer.
pub(super) const ONE_SHOT_PULL: Algorithm = Algorithm {
    name: "one-shot-pull",
    kinds: Kind::EVEN,
    can_run: |call| !(call.in_place && call.kind == Kind::AllReduce),
    method: Method::Direct {
        source: kernel_file!("pull.cu"),
        moves: Some("pull_move"),
        reduces: Some("pull_reduce"),
        grid: |call, max_blocks, args| {
            let gathers = matches!(call.kind, Kind::AllGather | Kind::AllToAll);
            let moves = gathers || call.kind == Kind::Broadcast;
            let work = if gathers { call.piece * call.size } else { call.piece };
            tile(
                work,
                if moves { LARGEST_MOVED_TILE } else { LARGEST_REDUCED_TILE },
                max_blocks,
                args,
            )
        },
    },
};

/// Each member reduces its share, and writes the result to all.
pub(super) const TWO_SHOT_PULL: Algorithm = Algorithm {
    name: "two-shot-pull",
    kinds: &[Kind::AllReduce],
    can_run: |_| true,
    method: Method::Direct {
        source: kernel_file!("pull.cu"),
        moves: None,
        reduces: Some("pull_reduce"),
        grid: |call, max_blocks, args| {
            args.is_two_shot = 1;
            tile(call.piece.div_ceil(call.size), LARGEST_REDUCED_TILE, max_blocks, args)
        },
    },
};

fn tile(work: usize, largest: usize, max_blocks: usize, args: &mut CallArgs) -> (usize, usize) {
    args.tile = work.div_ceil(max_blocks).next_multiple_of(1024).clamp(SMALLEST_TILE, largest);
    (work.div_ceil(args.tile), args.tile / 16)
}
