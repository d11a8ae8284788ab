//! A reduction's operator, as kernels take it.

use shmem_api::internal::{Scale, arithmetic, code_of};
use shmem_api::{DType, ReduceOp};

use crate::kernels::shared_structs;

shared_structs! {
    /// `OP_SCALED_SUM` multiplies a sum by the operand, and `OP_AVG` divides it. That has the type in which
    /// the sum accumulates, and is 1 for any other operator.
    Operator { operand: u64, dtype: u32, op: u32 }
}

impl Operator {
    #[inline]
    pub fn new(dtype: DType, op: ReduceOp, members: usize) -> Self {
        let (op, operand) = match arithmetic(op, dtype, members) {
            (op, Scale::One) => (op, 1.0),
            (_, Scale::Times(factor)) => (ReduceOp::scaled_sum(factor), factor),
            (_, Scale::Over(divisor)) => (ReduceOp::Avg, divisor as f64),
        };
        let operand = match dtype {
            DType::F64 => operand.to_bits(),
            _ if dtype.is_float() => (operand as f32).to_bits().into(),
            _ => operand as u64,
        };
        Self { operand, dtype: dtype as u32, op: code_of(op) as u32 }
    }
}
