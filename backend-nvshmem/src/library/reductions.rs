//! NVSHMEM's reductions, which have a function for each type and operator.

use std::ffi::c_int;

use shmem_api::{DType, Operation, ReduceOp, Result};
use shmem_gpu::internal::{RawStream, RawTeam};
use shmem_platform::internal::search::root_cause;

use super::loaded::Loaded;
use crate::error::unsupported;

/// Queues one reduction, and gives its status.
///
/// # Safety
/// As for `Library::all_reduce`, with the device current and a count that one call can take.
pub unsafe fn queue(
    found: &Loaded,
    team: RawTeam,
    (dst, src): (usize, usize),
    count: usize,
    (dtype, op): (DType, ReduceOp),
    on: RawStream,
) -> Result<c_int> {
    let refuse = |why| unsupported(Operation::AllReduce, format!("NVSHMEM {why}"));
    let lacking = |why| refuse(format!("{} lacks it ({})", found.version, root_cause(why)));
    macro_rules! dispatch {
        ($($dtype:ident $op:ident $function:ident)*) => {
            match (dtype, op) {
                $((DType::$dtype, ReduceOp::$op) => {
                    let reduce = found.optional.$function.as_ref().map_err(|why| lacking(why))?;
                    // SAFETY: by the caller's promise.
                    Ok(unsafe { reduce(team.0 as _, dst as _, src as _, count, on.0 as _) })
                })*
                _ => Err(refuse(format!("is not used for {op} of {dtype}"))),
            }
        };
    }
    dispatch! {
        I32 Sum nvshmemx_int32_sum_reduce_on_stream
        I32 Product nvshmemx_int32_prod_reduce_on_stream
        I32 Min nvshmemx_int32_min_reduce_on_stream
        I32 Max nvshmemx_int32_max_reduce_on_stream
        I32 And nvshmemx_int32_and_reduce_on_stream
        I32 Or nvshmemx_int32_or_reduce_on_stream
        I32 Xor nvshmemx_int32_xor_reduce_on_stream
        I64 Sum nvshmemx_int64_sum_reduce_on_stream
        I64 Product nvshmemx_int64_prod_reduce_on_stream
        I64 Min nvshmemx_int64_min_reduce_on_stream
        I64 Max nvshmemx_int64_max_reduce_on_stream
        I64 And nvshmemx_int64_and_reduce_on_stream
        I64 Or nvshmemx_int64_or_reduce_on_stream
        I64 Xor nvshmemx_int64_xor_reduce_on_stream
        F32 Sum nvshmemx_float_sum_reduce_on_stream
        F32 Product nvshmemx_float_prod_reduce_on_stream
        F64 Sum nvshmemx_double_sum_reduce_on_stream
        F64 Product nvshmemx_double_prod_reduce_on_stream
    }
}
