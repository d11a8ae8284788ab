//! The shape of a launch.

use crate::{Error, Operation, Result};

// The limits that every GPU of both vendors has, so that a launch that passes on the CPU fits them all.
const MAX_THREADS: usize = 1024;
const MAX_THREADS_ALONG: [usize; 3] = [1024, 1024, 64];
const MAX_BLOCKS_ALONG: [usize; 3] = [(1 << 31) - 1, 65_535, 65_535];

/// The blocks and threads of a launch.
///
/// ```
/// # use shmem_api::Grid;
/// let grid = Grid::new_3d([8, 4, 1], [32, 8, 1]).with_shared_bytes(4096).cooperative();
/// assert_eq!(grid.blocks(), [8, 4, 1]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Grid {
    blocks: [usize; 3],
    threads: [usize; 3],
    shared_bytes: usize,
    is_cooperative: bool,
    is_early: bool,
}

impl Grid {
    /// A row of `blocks` blocks, each a row of `threads` threads.
    pub const fn new(blocks: usize, threads: usize) -> Self {
        Self::new_3d([blocks, 1, 1], [threads, 1, 1])
    }

    /// `gridDim` and `blockDim` as x, y and z.
    pub const fn new_3d(blocks: [usize; 3], threads: [usize; 3]) -> Self {
        Self { blocks, threads, shared_bytes: 0, is_cooperative: false, is_early: false }
    }

    /// Gives each block dynamic shared memory, which it finds by `anyshmem::dynamic_shared`.
    pub const fn with_shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Runs all blocks at once. A kernel needs this if a block waits, even through another PE, for
    /// something that another block of the same launch does.
    pub const fn cooperative(self) -> Self {
        Self { is_cooperative: true, ..self }
    }

    /// Lets the GPU start the blocks while the stream's previous kernel still runs, which from Hopper on saves
    /// about a microsecond. Each thread must begin with `anyshmem::await_previous_kernel`. A cooperative launch
    /// never starts early.
    #[doc(alias("pdl", "programmatic_dependent_launch"))]
    pub const fn early(self) -> Self {
        Self { is_early: true, ..self }
    }

    /// Undoes [`early`](Self::early).
    pub const fn in_turn(self) -> Self {
        Self { is_early: false, ..self }
    }

    /// Whether it may start during the kernel before it.
    pub const fn is_early(&self) -> bool {
        self.is_early && !self.is_cooperative
    }

    /// `gridDim`.
    pub const fn blocks(&self) -> [usize; 3] {
        self.blocks
    }

    /// `blockDim`.
    pub const fn threads(&self) -> [usize; 3] {
        self.threads
    }

    /// Each block's dynamic shared memory.
    pub const fn shared_bytes(&self) -> usize {
        self.shared_bytes
    }

    /// Whether all blocks must run at once.
    pub const fn is_cooperative(&self) -> bool {
        self.is_cooperative
    }

    /// Gives the number of blocks, and of threads in each.
    pub(crate) fn check(&self) -> Result<(usize, usize)> {
        let fits = |sizes: [usize; 3], most: [usize; 3]| {
            sizes.iter().zip(most).all(|(size, most)| (1..=most).contains(size))
        };
        let Self { blocks, threads, .. } = *self;
        let reason = if !fits(blocks, MAX_BLOCKS_ALONG) {
            format!(
                "a grid of {blocks:?} blocks must lie between [1, 1, 1] and {MAX_BLOCKS_ALONG:?}"
            )
        } else if !fits(threads, MAX_THREADS_ALONG) {
            format!(
                "a block of {threads:?} threads must lie between [1, 1, 1] and {MAX_THREADS_ALONG:?}"
            )
        } else if u32::try_from(blocks[0].saturating_mul(threads[0])).is_err() {
            format!(
                "{} blocks of {} threads along x make 2^32 threads or more; let each do more work",
                blocks[0], threads[0]
            )
        } else {
            let all = blocks.into_iter().fold(1, usize::saturating_mul);
            return Ok((all, check_threads(threads.iter().product())?));
        };
        Err(Error::invalid(Operation::Kernel, reason))
    }
}

pub(crate) fn check_threads(threads: usize) -> Result<usize> {
    if (1..=MAX_THREADS).contains(&threads) {
        return Ok(threads);
    }
    let reason = format!("a block has 1 to {MAX_THREADS} threads, not {threads}");
    Err(Error::invalid(Operation::Kernel, reason))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grid_counts_its_blocks_and_threads() {
        assert_eq!(Grid::new_3d([5, 3, 2], [16, 8, 8]).check(), Ok((30, 1024)));
    }

    #[test]
    fn a_shape_that_some_gpu_lacks_is_refused_with_its_numbers() {
        for (grid, words) in [
            (Grid::new(0, 32), "[0, 1, 1] blocks"),
            (Grid::new(1, 0), "[0, 1, 1] threads"),
            (Grid::new(usize::MAX, usize::MAX), "blocks must lie"),
            (Grid::new_3d([1, 65_536, 1], [1; 3]), "[1, 65536, 1] blocks"),
            (Grid::new_3d([1; 3], [1, 1, 65]), "[1, 1, 65] threads"),
            (Grid::new_3d([1; 3], [64, 32, 1]), "not 2048"),
            (Grid::new(1 << 22, 1024), "2^32 threads"),
        ] {
            let error = grid.check().unwrap_err();
            assert!(!error.is_fatal() && error.to_string().contains(words), "{error}");
        }
    }
}
