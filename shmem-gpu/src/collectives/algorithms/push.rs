//! One-shot push: each member writes its data, with flags beside it, into every other's inbox.

use crate::collectives::algorithm::{Algorithm, Kind, Method, kernel_file};

/// Fewer lines to a block spread the collective over more multiprocessors.
const LINES_PER_BLOCK: usize = 256;

pub(super) const ONE_SHOT_PUSH: Algorithm = Algorithm {
    name: "one-shot-push",
    kinds: Kind::EVEN,
    can_run: |call| call.piece.div_ceil(8) <= call.inbox_lines(),
    method: Method::Direct {
        source: kernel_file!("push.cu"),
        moves: Some("push_move"),
        reduces: Some("push_reduce"),
        grid: |call, max_blocks, _| {
            let lines = call.piece.div_ceil(8);
            let blocks = lines.div_ceil(LINES_PER_BLOCK).clamp(1, max_blocks);
            (blocks, lines.div_ceil(blocks))
        },
    },
};
