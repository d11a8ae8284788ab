//! The options `op` and `factor`, and what they mean for each dtype.

use anyshmem::dynamic::ElementType;
use anyshmem::{DType, Operation, ReduceOp, Result};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::call::option;
use crate::errors::invalid;
use crate::operand::Operand;

pub struct Reduction<'a> {
    operation: Operation,
    op: &'a str,
    factor: Option<f64>,
}

impl<'a> Reduction<'a> {
    /// They are the first two options.
    pub fn new(operation: Operation, options: &'a Bound<'_, PyTuple>) -> PyResult<Self> {
        let op = option(operation, options, 0, ("op", r#"a name such as "sum" or "max""#))?;
        let factor = option(operation, options, 1, ("factor", "a number or None"))?;
        Ok(Self { operation, op, factor })
    }

    /// Whether this reduces tensors that all have one FP8 type.
    pub fn is_of_fp8(&self, [dst, src]: &[Option<Operand>; 2]) -> bool {
        use Operation::{AllReduce, Reduce, ReduceScatter};
        let Some(any) = src.as_ref().or(dst.as_ref()).filter(|it| it.number().is_none()) else {
            return false;
        };
        matches!(self.operation, AllReduce | ReduceScatter | Reduce)
            && ["float8_e4m3", "float8_e5m2"].iter().any(|family| any.dtype().starts_with(family))
            && dst.iter().all(|dst| dst.dtype() == any.dtype())
    }

    /// The operator, and the numbers that it takes `tensor` for.
    pub fn of(&self, tensor: &Operand) -> Result<(ReduceOp, ElementType)> {
        use ReduceOp::*;
        let op = self.operator()?;
        let adds = matches!(op, Sum | Avg | ScaledSum(_));
        let (op, dtype) = match (tensor.number(), tensor.dtype(), op) {
            (Some(dtype), ..) => (op, dtype),
            (_, "bool", Sum | Max | Or) => (Or, DType::U8),
            (_, "bool", Product | Min | And) => (And, DType::U8),
            (_, "bool", Xor) => (Xor, DType::U8),
            (_, "complex32", _) if adds => (op, DType::F16),
            (_, "complex64", _) if adds => (op, DType::F32),
            (_, "complex128", _) if adds => (op, DType::F64),
            (_, dtype, _) => {
                let fix = match dtype.starts_with("complex") {
                    true => "use sum or avg, or view_as_real()",
                    false => "convert to an integer type, float16, bfloat16, float32 or float64",
                };
                let reason = format!("dtype {dtype} cannot be reduced by {op}; {fix}");
                return Err(invalid(self.operation, reason));
            }
        };
        Ok((op, ElementType::Number(dtype)))
    }

    fn operator(&self) -> Result<ReduceOp> {
        let refused = |reason| Err(invalid(self.operation, reason));
        Ok(match (self.op, self.factor) {
            ("sum", None) => ReduceOp::Sum,
            ("sum", Some(factor)) => ReduceOp::scaled_sum(factor),
            (op, Some(_)) => return refused(format!("op is {op:?}, but a factor needs \"sum\"")),
            ("avg", _) => ReduceOp::Avg,
            ("product", _) => ReduceOp::Product,
            ("min", _) => ReduceOp::Min,
            ("max", _) => ReduceOp::Max,
            ("and", _) => ReduceOp::And,
            ("or", _) => ReduceOp::Or,
            ("xor", _) => ReduceOp::Xor,
            (op, _) => {
                return refused(format!(
                    "op is {op:?}, but must be sum, avg, product, min, max, and, or or xor"
                ));
            }
        })
    }
}
