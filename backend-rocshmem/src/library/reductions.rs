//! rocSHMEM's reductions, which have a function for each type and operator.

use std::ffi::c_int;

use shmem_api::{DType, Operation, ReduceOp, Result};
use shmem_gpu::internal::{RawStream, RawTeam};
use shmem_platform::internal::search::root_cause;

use super::loaded::Loaded;
use crate::error::unsupported;

/// Before 3.7, a reduction of 512 bytes or more over three or more PEs lacks fences, and gives partial
/// results. Over IPC, the fix is known to pass only where the size is a power of two. Whatever the team,
/// it ends by clearing two of its 256 flags for each PE of the world.
pub fn are_right(minor: c_int, size: usize, n_pes: usize) -> bool {
    n_pes <= 128 && (size <= 2 || minor >= 7 && size.is_power_of_two())
}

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
    let refuse = |why| unsupported(Operation::AllReduce, format!("rocSHMEM {why}"));
    let lacking = |why| refuse(format!("{} lacks it ({})", found.version, root_cause(why)));
    let context = found.optional.ROCSHMEM_HOST_CTX_DEFAULT.as_ref().map_err(|why| lacking(why))?;
    // SAFETY: the variable is written only by the start.
    let context = unsafe { context.read() };
    macro_rules! dispatch {
        ($($dtype:ident $op:ident $function:ident)*) => {
            match (dtype, op) {
                $((DType::$dtype, ReduceOp::$op) => {
                    let reduce = found.optional.$function.as_ref().map_err(|why| lacking(why))?;
                    // SAFETY: by the caller's promise.
                    Ok(unsafe { reduce(context, team.0 as _, dst as _, src as _, count as _, on.0 as _) })
                })*
                _ => Err(refuse(format!("is not used for {op} of {dtype}"))),
            }
        };
    }
    dispatch! {
        I32 Sum rocshmem_ctx_int_sum_reduce_on_stream
        I32 Product rocshmem_ctx_int_prod_reduce_on_stream
        I32 Min rocshmem_ctx_int_min_reduce_on_stream
        I32 Max rocshmem_ctx_int_max_reduce_on_stream
        I32 And rocshmem_ctx_int_and_reduce_on_stream
        I32 Or rocshmem_ctx_int_or_reduce_on_stream
        I32 Xor rocshmem_ctx_int_xor_reduce_on_stream
        I64 Sum rocshmem_ctx_long_sum_reduce_on_stream
        I64 Product rocshmem_ctx_long_prod_reduce_on_stream
        I64 Min rocshmem_ctx_long_min_reduce_on_stream
        I64 Max rocshmem_ctx_long_max_reduce_on_stream
        I64 And rocshmem_ctx_long_and_reduce_on_stream
        I64 Or rocshmem_ctx_long_or_reduce_on_stream
        I64 Xor rocshmem_ctx_long_xor_reduce_on_stream
        F32 Sum rocshmem_ctx_float_sum_reduce_on_stream
        F32 Product rocshmem_ctx_float_prod_reduce_on_stream
        F64 Sum rocshmem_ctx_double_sum_reduce_on_stream
        F64 Product rocshmem_ctx_double_prod_reduce_on_stream
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_team_of_a_world_that_would_overrun_the_flags_is_reduced_by_rocshmem() {
        assert_eq!([128, 130].map(|n_pes| super::are_right(7, 2, n_pes)), [true, false]);
    }
}
