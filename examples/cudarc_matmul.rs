//! A row-parallel matrix product: each PE multiplies its share with cuBLAS, and the products are
//! all-reduced on the same stream. It needs an NVIDIA GPU.
//!
//! ```sh
//! cargo build --example cudarc_matmul --features cudarc,cudarc/cublas
//! anyshmem run -n 2 -- target/debug/examples/cudarc_matmul
//! ```

use std::sync::Arc;

use anyshmem::{CudarcStream, Device, Error, Pe, ReduceOp, Result};
use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{CudaContext, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::compile_ptx;

/// Every matrix is square, with this side.
const SIDE: usize = 128;

const HALVE: &str = r#"extern "C" __global__ void halve(float* x) {
    x[blockIdx.x * blockDim.x + threadIdx.x] /= 2;
}"#;

type Failure = Box<dyn std::error::Error + Send + Sync>;

fn main() -> Result<()> {
    anyshmem::run(|pe| {
        let Device::Cuda(ordinal) = pe.device() else {
            let backend = pe.backend_name();
            return Err(Error::other(format!("cuBLAS needs an NVIDIA GPU, but this is {backend}")));
        };
        let cuda = CudaContext::new(ordinal).and_then(|context| context.new_stream());
        multiply(pe, &cuda.map_err(Error::other)?).map_err(Error::other)
    })
}

/// Small integers, so that every sum is exact.
fn matrix(seed: usize) -> Vec<f32> {
    (0..SIDE * SIDE)
        .map(|index| ((index * 7 + index / SIDE + seed * 3) % 11) as f32 - 5.0)
        .collect()
}

fn multiply(pe: &Pe, cuda: &Arc<CudaStream>) -> Result<(), Failure> {
    // SAFETY: nothing captures the stream.
    let stream = unsafe { CudarcStream::adopt(pe, cuda) }?;
    let blas = CudaBlas::new(cuda.clone())?;
    let halve = cuda.context().load_module(compile_ptx(HALVE)?)?.load_function("halve")?;
    let a = cuda.clone_htod(&matrix(2 * pe.rank()))?;
    let b = cuda.clone_htod(&matrix(2 * pe.rank() + 1))?;
    let side = SIDE as i32;
    let shape = GemmConfig {
        transa: CUBLAS_OP_N,
        transb: CUBLAS_OP_N,
        m: side,
        n: side,
        k: side,
        alpha: 1.0,
        lda: side,
        ldb: side,
        beta: 0.0,
        ldc: side,
    };

    // Straight into symmetric memory, which needs no copy.
    let product = pe.alloc::<f32>(SIDE * SIDE)?;
    let mut lent = stream.lend(&product)?;
    // SAFETY: all three matrices have that shape.
    unsafe { blas.gemm(shape, &a, &b, &mut lent) }?;
    stream.all_reduce(pe.world(), &product, &product, ReduceOp::Sum)?;
    let grid = LaunchConfig {
        grid_dim: (SIDE as _, 1, 1),
        block_dim: (SIDE as _, 1, 1),
        shared_mem_bytes: 0,
    };
    // SAFETY: the kernel takes one pointer, and there is an element for each thread.
    unsafe { cuda.launch_builder(&halve).arg(&mut lent).launch(grid) }?;

    // Into cudarc's own memory.
    let mut ordinary = cuda.alloc_zeros::<f32>(SIDE * SIDE)?;
    // SAFETY: all three matrices have that shape.
    unsafe { blas.gemm(shape, &a, &b, &mut ordinary) }?;
    stream.all_reduce_slice(pe, pe.world(), &mut ordinary.as_view_mut(), ReduceOp::Sum)?;
    stream.synchronize()?;

    let expected = sum_of_products(pe.n_pes());
    let doubled: Vec<_> = pe.to_vec(&product)?.iter().map(|half| 2.0 * half).collect();
    for (name, found) in [("symmetric", doubled), ("ordinary", cuda.clone_dtoh(&ordinary)?)] {
        if let Some(at) = (0..expected.len()).find(|&at| found[at] != expected[at]) {
            let (found, expected) = (found[at], expected[at]);
            return Err(format!("{name} element {at} is {found}, but should be {expected}").into());
        }
    }
    println!("PE {} of {}: both {SIDE} x {SIDE} products are correct", pe.rank(), pe.n_pes());
    Ok(())
}

/// Column-major, as cuBLAS has it.
fn sum_of_products(n_pes: usize) -> Vec<f32> {
    let mut sum = vec![0.0; SIDE * SIDE];
    for (a, b) in (0..n_pes).map(|pe| (matrix(2 * pe), matrix(2 * pe + 1))) {
        for (at, element) in sum.iter_mut().enumerate() {
            let (row, column) = (at % SIDE, at / SIDE);
            *element += (0..SIDE).map(|k| a[k * SIDE + row] * b[column * SIDE + k]).sum::<f32>();
        }
    }
    sum
}
