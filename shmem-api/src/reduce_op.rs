//! The operators of reductions, and their arithmetic.

use std::fmt;

use crate::DType;

/// How a reduction combines elements.
///
/// Integers wrap. `f16` and `bf16` accumulate in `f32` and round once, after any division or factor. `Min`
/// and `Max` give NaN if any input is NaN, and order -0.0 below 0.0.
///
/// ```
/// # use anyshmem::ReduceOp;
/// anyshmem::mock::run(4, |pe| {
///     let (mut whole, mut loss) = ([-(pe.rank() as i32)], [pe.rank() as f32]);
///     pe.all_reduce(pe.world(), &mut whole, ReduceOp::Avg)?;
///     pe.all_reduce(pe.world(), &mut loss, ReduceOp::scaled_sum(0.125))?;
///     assert_eq!((whole, loss), ([-1], [0.75]));
///     Ok(())
/// });
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum.
    Sum,
    /// The product.
    Product,
    /// The least value.
    Min,
    /// The greatest value.
    Max,
    /// Bitwise and, for integers.
    And,
    /// Bitwise or, for integers.
    Or,
    /// Bitwise exclusive or, for integers.
    Xor,
    /// The sum divided by the number of members. An integer's sum wraps first, and the quotient is
    /// rounded toward zero.
    #[doc(alias("ncclAvg", "mean"))]
    Avg,
    /// The sum times a factor, for floats; from [`scaled_sum`](Self::scaled_sum).
    ScaledSum(Factor),
}

/// The factor of a [`ReduceOp::ScaledSum`]. Two are equal if their bits are.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Factor(u64);

impl Factor {
    /// Its value.
    pub const fn get(self) -> f64 {
        f64::from_bits(self.0)
    }
}

impl fmt::Debug for Factor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

impl ReduceOp {
    /// Every operator that has no argument.
    pub const ALL: &[ReduceOp] = &[
        Self::Sum,
        Self::Product,
        Self::Min,
        Self::Max,
        Self::And,
        Self::Or,
        Self::Xor,
        Self::Avg,
    ];

    /// The sum times `factor`, which must be the same on every member. It is rounded to `f32` unless the
    /// elements are `f64`.
    #[doc(alias("ncclRedOpCreatePreMulSum", "premul_sum"))]
    pub const fn scaled_sum(factor: f64) -> Self {
        Self::ScaledSum(Factor(factor.to_bits()))
    }

    /// Whether only integers have this operator.
    pub const fn is_bitwise(self) -> bool {
        matches!(self, Self::And | Self::Or | Self::Xor)
    }

    /// Whether `dtype` has this operator.
    #[inline]
    pub const fn suits(self, dtype: DType) -> bool {
        if dtype.is_float() { !self.is_bitwise() } else { !matches!(self, Self::ScaledSum(_)) }
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
            Self::And => "and",
            Self::Or => "or",
            Self::Xor => "xor",
            Self::Avg => "avg",
            Self::ScaledSum(factor) => return f.pad(&format!("sum times {factor:?}")),
        })
    }
}

/// What becomes of a total, in the type that it accumulates in, before it is rounded to the elements' type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scale {
    /// Nothing.
    One,
    /// An IEEE multiplication by this, which is first rounded to that type. Only floats have it.
    Times(f64),
    /// An IEEE division, or for integers one that rounds toward zero.
    Over(usize),
}

/// How `op` reduces the `dtype`s of `members` members: an operator that combines two, and then a scale.
#[inline]
pub fn arithmetic(op: ReduceOp, dtype: DType, members: usize) -> (ReduceOp, Scale) {
    let scale = match op {
        // This reciprocal is exact, so the product has the quotient's bits and costs less.
        ReduceOp::Avg if dtype.is_float() && members.is_power_of_two() => {
            Scale::Times(1.0 / members as f64)
        }
        ReduceOp::Avg => Scale::Over(members),
        ReduceOp::ScaledSum(factor) => Scale::Times(factor.get()),
        _ => return (op, Scale::One),
    };
    (ReduceOp::Sum, scale)
}

/// A small number for each operator, whatever its factor: its place in [`ReduceOp::ALL`], or the next.
#[inline]
pub fn code_of(op: ReduceOp) -> usize {
    match op {
        ReduceOp::Sum => 0,
        ReduceOp::Product => 1,
        ReduceOp::Min => 2,
        ReduceOp::Max => 3,
        ReduceOp::And => 4,
        ReduceOp::Or => 5,
        ReduceOp::Xor => 6,
        ReduceOp::Avg => 7,
        ReduceOp::ScaledSum(_) => 8,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_operators_code_is_its_place() {
        let all = ReduceOp::ALL.iter().copied().chain([ReduceOp::scaled_sum(2.0)]);
        assert!(all.map(code_of).eq(0..=ReduceOp::ALL.len()));
    }
}
