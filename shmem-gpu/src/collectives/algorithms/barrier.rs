//! The barrier and the sync: a handshake and no data.

use crate::collectives::algorithm::{Algorithm, Entry, Kind, Method, kernel_file};
use crate::kernels::THREADS;

pub(super) const BARRIER: Algorithm = Algorithm {
    name: "barrier",
    kinds: &[Kind::Barrier],
    can_run: |call| !call.team.fences,
    method: by("barrier"),
};

/// It first completes what earlier kernels stored to another GPU.
pub(super) const FENCED_BARRIER: Algorithm = Algorithm {
    name: "fenced-barrier",
    kinds: &[Kind::Barrier],
    can_run: |_| true,
    method: by("fenced_barrier"),
};

const fn by(kernel: &'static str) -> Method {
    let sources = &[kernel_file!("barrier.cu")];
    Method::Direct {
        sources,
        entry: Entry::Kernel(kernel),
        max_threads: THREADS,
        grid: |_, _| (1, 1),
    }
}
