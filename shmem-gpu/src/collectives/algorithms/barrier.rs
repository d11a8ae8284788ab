//! The barrier and the sync: a handshake and no data.

use crate::collectives::algorithm::{Algorithm, Kind, Method, kernel_file};

pub(super) const BARRIER: Algorithm = Algorithm {
    name: "barrier",
    kinds: &[Kind::Barrier],
    can_run: |call| !call.fences,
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
    let source = kernel_file!("barrier.cu");
    Method::Direct { source, moves: Some(kernel), reduces: None, grid: |_, _, _| (1, 1) }
}
