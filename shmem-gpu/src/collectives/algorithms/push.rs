//! Pushes: each member writes its data into the others' inboxes, where it shows its own arrival.

use crate::collectives::algorithm::{
    Algorithm, CallArgs, Entry, Kind, Method, Request, kernel_file,
};
use crate::collectives::tiling::Tiling;
use crate::kernels::THREADS;

/// What the upper half of each 8 bytes is XORed with in an inbox. This value and the next take a slower
/// way. In floats of any width they are NaNs that no hardware makes.
pub(in crate::collectives) const INBOX_MASK: usize = 0x7ff9_a5c2;
/// Short tiles spread a collective over more multiprocessors. This is for the whole team.
const SMALLEST_TILES: usize = 1024;
const LARGEST_TILE: usize = 32 << 10;

/// Each member gets all that it needs at once.
pub(super) const ONE_SHOT_PUSH: Algorithm = Algorithm {
    name: "one-shot-push",
    kinds: Kind::EVEN,
    can_run: |call| fits(call, false),
    method: by("one_shot_push", |call, args| grid(call, false, args)),
};

/// Each member gets its share, reduces it, and pushes the result.
pub(super) const TWO_SHOT_PUSH: Algorithm = Algorithm {
    name: "two-shot-push",
    kinds: &[Kind::AllReduce, Kind::Norm],
    can_run: |call| fits(call, true),
    method: by("two_shot_push", |call, args| grid(call, true, args)),
};

const fn by(template: &'static str, grid: fn(&Request, &mut CallArgs) -> (usize, usize)) -> Method {
    Method::Direct {
        sources: &[kernel_file!("inbox.cuh"), kernel_file!("push.cu")],
        entry: Entry::Template(template),
        max_threads: THREADS,
        grid,
    }
}

fn tiling(call: &Request, is_two_shot: bool) -> Tiling {
    let spread = call
        .piece
        .div_ceil(call.team.max_blocks)
        .clamp(SMALLEST_TILES / call.team.size, LARGEST_TILE);
    Tiling::new(call, spread.min(call.piece), is_two_shot)
}

fn slots_of_shares(call: &Request, tiling: &Tiling) -> usize {
    (tiling.tiles * tiling.share).next_multiple_of(32) * call.team.size
}

fn fits(call: &Request, is_two_shot: bool) -> bool {
    let tiling = tiling(call, is_two_shot);
    let results = if is_two_shot { tiling.tiles * tiling.units } else { 0 };
    slots_of_shares(call, &tiling) + results <= call.team.inbox_units
}

fn grid(call: &Request, is_two_shot: bool, args: &mut CallArgs) -> (usize, usize) {
    // Without data from every member, only a late signature shows that its inbox is free again.
    args.is_early = (call.kind != Kind::Broadcast && call.piece > 0).into();
    if matches!(call.kind, Kind::Broadcast | Kind::AllGather | Kind::AllToAll) {
        args.share = call.piece.div_ceil(16).max(1) as u32;
        let errands = call.team.size * call.piece.div_ceil(16);
        let run = errands.div_ceil(call.team.max_blocks).max(call.team.least_threads());
        let run = run.next_multiple_of(64);
        // The kernel takes `tiles` for the number of errands, and `tile_units` for a block's.
        (args.tiles, args.tile_units) = (errands as u32, run as u32);
        return (errands.div_ceil(run), run);
    }
    let tiling = tiling(call, is_two_shot);
    tiling.describe(args);
    args.origin = slots_of_shares(call, &tiling) as u32;
    (tiling.tiles, tiling.units)
}
