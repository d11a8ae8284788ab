//! Pulls: each member reads the others' sources, or copies of them in their scratch.

use shmem_api::backend::Norm;

use crate::collectives::algorithm::{
    Algorithm, CallArgs, Entry, Kind, Method, Request, kernel_file,
};
use crate::collectives::tiling::{LINE_UNITS, Tiling};
use crate::kernels::THREADS;

/// A tile is what a block takes at a time.
const SMALLEST_TILE: usize = 4 << 10;
const LARGEST_REDUCED_TILE: usize = 32 << 10;
const LARGEST_MOVED_TILE: usize = 64 << 10;
/// A block's tiles in the ring: one being written, two being read, and one that a peer may be late with.
pub(in crate::collectives) const RING_SLOTS: usize = 4;
const LARGEST_SLOT: usize = 64 << 10;
/// From here on the data would push the rings out of the cache, and is too long to stay there for its next reader.
const STREAMED_FROM: usize = 8 << 20;

/// Each member reads all that its own destination needs, and writes to no peer.
pub(super) const ONE_SHOT_PULL: Algorithm = Algorithm {
    name: "one-shot-pull",
    kinds: Kind::EVEN,
    can_run: |call| call.mixes || !overwrites_source(call),
    method: by(|call, args| match call.kind {
        _ if overwrites_source(call) => pipeline(call, args),
        Kind::AllGather | Kind::AllToAll => {
            pull(call, (1, call.team.size), LARGEST_MOVED_TILE, args)
        }
        Kind::Broadcast => pull(call, (1, 1), LARGEST_MOVED_TILE, args),
        _ => pull(call, (1, 1), LARGEST_REDUCED_TILE, args),
    }),
};

/// Each member reduces its share, and writes the result to all.
pub(super) const TWO_SHOT_PULL: Algorithm = Algorithm {
    name: "two-shot-pull",
    kinds: &[Kind::AllReduce],
    can_run: |_| true,
    method: by(|call, args| {
        args.is_two_shot_pull = 1;
        pull(call, (call.team.size, 1), LARGEST_REDUCED_TILE, args)
    }),
};

/// The pulls become this if some member's memory does not suit them, so that all three work together.
pub(super) const PIPELINE: Algorithm = Algorithm {
    name: "pipeline",
    kinds: &[
        Kind::Broadcast,
        Kind::AllGather,
        Kind::AllToAll,
        Kind::ReduceScatter,
        Kind::AllReduce,
        Kind::Norm,
    ],
    // A tile of whole rows can be as long as the longest row. In a shorter ring the typed layer stages the norm.
    can_run: |call| {
        let tile_units = Norm::LONGEST_ROW * size_of::<f32>() / 16 + LINE_UNITS * call.team.size;
        call.kind != Kind::Norm || RING_SLOTS * tile_units <= call.team.ring_units
    },
    method: by(pipeline),
};

const fn by(grid: fn(&Request, &mut CallArgs) -> (usize, usize)) -> Method {
    let sources = &[kernel_file!("pipeline.cu"), kernel_file!("pull.cu")];
    Method::Direct { sources, entry: Entry::Template("pull"), max_threads: THREADS, grid }
}

fn overwrites_source(call: &Request) -> bool {
    call.in_place && call.kind == Kind::AllReduce
}

/// The piece is divided among `workers`, each of which reads it from `senders` in turn.
fn pull(
    call: &Request,
    (workers, senders): (usize, usize),
    largest: usize,
    args: &mut CallArgs,
) -> (usize, usize) {
    if !call.is_symmetric {
        return pipeline(call, args);
    }
    let work = call.piece.div_ceil(workers) * senders;
    let blocks = call.mixes.then(|| pipeline(call, args).0);
    let tile = work
        .div_ceil(blocks.unwrap_or(call.team.max_blocks))
        .next_multiple_of(1024)
        .clamp(SMALLEST_TILE, largest);
    let worker = args.rank as usize % workers;
    let tiles = (call.piece.div_ceil(tile) + workers - 1 - worker) / workers * senders;
    (args.pull_tile, args.pull_tiles, args.is_symmetric) = (tile as u32, tiles as u32, 1);
    (blocks.unwrap_or(work.div_ceil(tile)), tile / 16)
}

fn pipeline(call: &Request, args: &mut CallArgs) -> (usize, usize) {
    let team = &call.team;
    let is_two_shot = match call.kind {
        // With two members one shot moves no more between them, and it is sooner over while it is one step.
        Kind::AllReduce | Kind::Norm => {
            team.size > 2 || team.size == 2 && call.piece > team.max_blocks * LARGEST_REDUCED_TILE
        }
        // The members pass the root's data on, so that it crosses the root's link about twice.
        Kind::Broadcast => team.has_links && team.size > 2,
        _ => false,
    };
    let slot = (16 * team.ring_units / (RING_SLOTS * team.max_blocks)).min(LARGEST_SLOT);
    // Tiles and shares are rounded up to lines.
    let lines = if is_two_shot || call.scatters() { team.size } else { 1 };
    let slot = (slot / (128 * lines)).max(1) * 128 * lines;
    let parts = if call.scatters() { team.size } else { 1 };
    let smallest = SMALLEST_TILE / if call.kind == Kind::AllGather { team.size } else { parts };
    let tile = call.piece.div_ceil(team.max_blocks).max(smallest).min(slot / parts);
    let tiling = Tiling::new(call, tile, is_two_shot);
    tiling.describe(args);
    args.is_streamed = (call.piece >= STREAMED_FROM).into();
    let room = team.ring_units / (RING_SLOTS * lines * tiling.share);
    (tiling.tiles.min(team.max_blocks).min(room).max(1), THREADS)
}
