//! All-to-all-v on a mapped team: each member reads the others' counts, and then its parts.

use crate::collectives::algorithm::{Algorithm, Entry, Kind, Method, kernel_file};
use crate::kernels::THREADS;

pub(super) const ALL_TO_ALL_V: Algorithm = Algorithm {
    name: "all-to-all-v",
    kinds: &[Kind::AllToAllV],
    can_run: |_| true,
    method: Method::Direct {
        sources: &[kernel_file!("all_to_all_v.cu")],
        entry: Entry::Kernel("all_to_all_v"),
        max_threads: THREADS,
        grid: |call, _| ((call.piece / call.team.size).div_ceil(16 * THREADS), THREADS),
    },
};
