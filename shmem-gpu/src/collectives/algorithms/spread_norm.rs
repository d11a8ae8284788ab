//! One-shot push for a norm of few rows, with a thread for each 16 bytes.

use crate::collectives::algorithm::{Algorithm, Entry, Kind, Method, Request, kernel_file};
use crate::collectives::norm::SHARED_CHUNKS;

/// With 64 registers a thread, what it keeps across its waits would go to memory.
const THREADS: usize = 256;

pub(super) const SPREAD_NORM: Algorithm = Algorithm {
    name: "spread-norm",
    kinds: &[Kind::Norm],
    can_run: |call| {
        let threads = threads(call);
        threads <= (32 * SHARED_CHUNKS).min(call.team.max_blocks * THREADS)
            && threads * call.team.size <= call.team.inbox_units
            && !call.team.has_short_channel
            && call.team.least_threads() <= THREADS
    },
    method: Method::Direct {
        sources: &[kernel_file!("inbox.cuh"), kernel_file!("spread_norm.cu")],
        entry: Entry::Template("spread_norm"),
        max_threads: THREADS,
        grid: |call, args| {
            // The kernel sees all rows as one tile, and takes `tiles` for their number.
            (args.tile, args.tiles, args.is_early) =
                (call.piece as u32, (call.piece / call.row) as u32, 1);
            let block = threads(call)
                .div_ceil(call.team.max_blocks)
                .max(call.team.least_threads())
                .next_multiple_of(64);
            (threads(call).div_ceil(block), block)
        },
    },
};

fn threads(call: &Request) -> usize {
    call.piece / call.row * call.row.div_ceil(16).next_multiple_of(32)
}
