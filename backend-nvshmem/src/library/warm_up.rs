//! CUDA loads each of NVSHMEM's kernels at its first launch, and may wait for the whole device to
//! do so. Behind a kernel that spins until that launch has run, it would wait for ever.

use shmem_api::{DType, Error, ReduceOp, Result, SignalOp};
use shmem_gpu::internal::{Driver, Library, LibraryFacts, RawSignal, RawStream};

use super::started::Started;
use crate::cuda::gpu::Gpu;

pub const WORD: usize = 16;

/// # Safety
/// The stream is live. `dst` and `src` are symmetric scratch, each with a word for every PE.
pub unsafe fn run_each_kernel(
    library: &Started,
    gpu: &Gpu,
    dst: usize,
    src: usize,
    on: RawStream,
) -> Result<()> {
    let (world, LibraryFacts { rank, n_pes, is_time_sliced, .. }) =
        (library.world(), library.facts());
    let add = RawSignal { word: dst, op: SignalOp::Add(0), pe: rank, put: None };
    // SAFETY: by the caller's promise. Nobody reads the results.
    unsafe {
        library.signal(add, on)?;
        if let Some(pe) = (0..n_pes).find(|&pe| library.peer_address(dst, pe).is_none()) {
            library.put(dst, src, WORD, pe, on)?;
            library.signal(RawSignal { pe, put: Some((src, src, WORD)), ..add }, on)?;
        }
        library.quiet(on)?;
        // With no network, a quiet is a kernel only inside a graph.
        gpu.begin_capture(on)?;
        library.quiet(on)?;
        gpu.destroy_graph(gpu.end_capture(on)?)?;
        if is_time_sliced {
            return Ok(());
        }

        library.barrier(world, on)?;
        library.broadcast(world, dst, src, WORD, 0, on)?;
        library.barrier(world, on)?;
        library.all_gather(world, dst, src, WORD, on)?;
        library.barrier(world, on)?;
        library.all_to_all(world, dst, src, WORD, on)?;
        for dtype in [DType::I32, DType::I64, DType::F32, DType::F64] {
            for &op in ReduceOp::ALL {
                library.barrier(world, on)?;
                match library.all_reduce(world, dst, src, WORD / dtype.size(), (dtype, op), on) {
                    Err(Error::Unsupported { .. }) => {}
                    other => other?,
                }
            }
        }
        library.barrier(world, on)
    }
}
