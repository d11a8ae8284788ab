//! The operations of atomics, and their arithmetic.

use crate::element::to_bits;
use crate::{AtomicElement, DType, Error, Operation, ReduceOp, Result};

/// An atomic operation on one number. A float can be fetched, set, swapped and added to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AtomicOp<T> {
    /// Changes nothing.
    Fetch,
    /// Replaces the value. In a fetching call this is a swap.
    Set(T),
    /// Replaces the value by `new` if it has the bits of `expected`.
    CompareSwap {
        /// The value that must be there.
        expected: T,
        /// The value that then replaces it.
        new: T,
    },
    /// Adds. Integers wrap.
    Add(T),
    /// Bitwise and.
    And(T),
    /// Bitwise or.
    Or(T),
    /// Bitwise exclusive or.
    Xor(T),
    /// Keeps the lesser integer.
    Min(T),
    /// Keeps the greater integer.
    Max(T),
    /// What a backend gets for an operation that depends on more than the bits: a sum of floats, or the
    /// least or greatest of signed integers.
    #[non_exhaustive]
    Typed {
        /// The operator.
        op: Arithmetic,
        /// The operand.
        value: T,
    },
}

/// The operator of an [`AtomicOp::Typed`], and the type that it works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it")]
pub enum Arithmetic {
    AddF32,
    AddF64,
    MinI32,
    MinI64,
    MaxI32,
    MaxI64,
}

impl<T: AtomicElement> AtomicOp<T> {
    #[inline]
    pub(crate) fn on_bits(self) -> Result<AtomicOp<u64>> {
        let (op, value) = match self {
            Self::Fetch => return Ok(AtomicOp::Fetch),
            Self::Set(value) => return Ok(AtomicOp::Set(to_bits(value))),
            Self::CompareSwap { expected, new } => {
                return Ok(AtomicOp::CompareSwap {
                    expected: to_bits(expected),
                    new: to_bits(new),
                });
            }
            Self::Typed { op, value } => return Ok(AtomicOp::Typed { op, value: to_bits(value) }),
            Self::Add(value) => (ReduceOp::Sum, value),
            Self::And(value) => (ReduceOp::And, value),
            Self::Or(value) => (ReduceOp::Or, value),
            Self::Xor(value) => (ReduceOp::Xor, value),
            Self::Min(value) => (ReduceOp::Min, value),
            Self::Max(value) => (ReduceOp::Max, value),
        };
        combining(op, T::DTYPE, to_bits(value)).ok_or_else(|| {
            let reason = format!("an {} has no atomic {op}; use an integer", T::DTYPE);
            Error::invalid(Operation::Atomic, reason)
        })
    }
}

/// The atomic that combines a `dtype` with `value` by `op`, if there is one.
#[inline]
pub fn combining(op: ReduceOp, dtype: DType, value: u64) -> Option<AtomicOp<u64>> {
    let typed = |op| AtomicOp::Typed { op, value };
    Some(match (op, dtype) {
        (ReduceOp::Sum, DType::F32) => typed(Arithmetic::AddF32),
        (ReduceOp::Sum, DType::F64) => typed(Arithmetic::AddF64),
        _ if dtype.is_float() => return None,
        (ReduceOp::Min, DType::I32) => typed(Arithmetic::MinI32),
        (ReduceOp::Min, DType::I64) => typed(Arithmetic::MinI64),
        (ReduceOp::Max, DType::I32) => typed(Arithmetic::MaxI32),
        (ReduceOp::Max, DType::I64) => typed(Arithmetic::MaxI64),
        (ReduceOp::Sum, _) => AtomicOp::Add(value),
        (ReduceOp::And, _) => AtomicOp::And(value),
        (ReduceOp::Or, _) => AtomicOp::Or(value),
        (ReduceOp::Xor, _) => AtomicOp::Xor(value),
        (ReduceOp::Min, _) => AtomicOp::Min(value),
        (ReduceOp::Max, _) => AtomicOp::Max(value),
        _ => return None,
    })
}

impl AtomicOp<u64> {
    /// The value that this operation leaves where `old` was. Both are zero-extended.
    #[inline]
    pub fn apply(self, old: u64) -> u64 {
        match self {
            Self::Fetch => old,
            Self::Set(value) => value,
            Self::CompareSwap { expected, new } if old == expected => new,
            Self::CompareSwap { .. } => old,
            Self::Add(value) => old.wrapping_add(value),
            Self::And(value) => old & value,
            Self::Or(value) => old | value,
            Self::Xor(value) => old ^ value,
            Self::Min(value) => old.min(value),
            Self::Max(value) => old.max(value),
            Self::Typed { op, value } => match op {
                Arithmetic::AddF32 => {
                    to_bits(f32::from_bits(old as u32) + f32::from_bits(value as u32))
                }
                Arithmetic::AddF64 => to_bits(f64::from_bits(old) + f64::from_bits(value)),
                Arithmetic::MinI32 => to_bits((old as i32).min(value as i32)),
                Arithmetic::MinI64 => to_bits((old as i64).min(value as i64)),
                Arithmetic::MaxI32 => to_bits((old as i32).max(value as i32)),
                Arithmetic::MaxI64 => to_bits((old as i64).max(value as i64)),
            },
        }
    }
}
