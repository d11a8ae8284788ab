//! Inputs for reductions, and their results worked out one element at a time. An element is its
//! bits, zero-extended. None of this shares code with any backend.

use fastrand::Rng;
use shmem_api::{DType, ReduceOp, bf16, f16};

use crate::arena::Cycle;
use crate::tester::mix;

/// Inputs repeat after this many elements, which keeps the reference cheap. It is prime, so that no
/// misplaced chunk or piece looks right.
const PERIOD: usize = 509;

/// Calls a function with the Rust type that a [`DType`] stands for.
macro_rules! with_type {
    ($dtype:expr, $($function:ident)::+($($argument:expr),*)) => {{
        use shmem_api::DType;
        match $dtype {
            DType::I8 => $($function)::+::<i8>($($argument),*),
            DType::U8 => $($function)::+::<u8>($($argument),*),
            DType::I16 => $($function)::+::<i16>($($argument),*),
            DType::U16 => $($function)::+::<u16>($($argument),*),
            DType::I32 => $($function)::+::<i32>($($argument),*),
            DType::U32 => $($function)::+::<u32>($($argument),*),
            DType::I64 => $($function)::+::<i64>($($argument),*),
            DType::U64 => $($function)::+::<u64>($($argument),*),
            DType::F16 => $($function)::+::<shmem_api::f16>($($argument),*),
            DType::Bf16 => $($function)::+::<shmem_api::bf16>($($argument),*),
            DType::F32 => $($function)::+::<f32>($($argument),*),
            DType::F64 => $($function)::+::<f64>($($argument),*),
            other => Err(shmem_api::Error::other(format!("the suite does not know {other}"))),
        }
    }};
}
pub(crate) use with_type;

/// Every operator that `dtype` has.
pub(crate) fn operators(dtype: DType) -> impl Iterator<Item = ReduceOp> {
    let all = ReduceOp::ALL.iter().copied().chain([ReduceOp::scaled_sum(-0.3)]);
    all.filter(move |op| op.suits(dtype))
}

pub(crate) fn bits_of(element: &[u8]) -> u64 {
    element.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte))
}

pub(crate) fn to_float(dtype: DType, bits: u64) -> f64 {
    match dtype {
        DType::F16 => f16::from_bits(bits as u16).into(),
        DType::Bf16 => bf16::from_bits(bits as u16).into(),
        DType::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

pub(crate) fn from_float(dtype: DType, value: f64) -> u64 {
    match dtype {
        DType::F16 => f16::from_f32(value as f32).to_bits().into(),
        DType::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
        DType::F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

fn to_integer(dtype: DType, bits: u64) -> i128 {
    let unused = 64 - 8 * dtype.size();
    match dtype {
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
            ((bits << unused) as i64 >> unused).into()
        }
        _ => bits.into(),
    }
}

pub(crate) fn show(dtype: DType, bits: u64) -> String {
    if dtype.is_float() {
        format!("{:?} ({bits:#x})", to_float(dtype, bits))
    } else {
        to_integer(dtype, bits).to_string()
    }
}

/// The distance from 1 to the next float.
pub(crate) fn epsilon(dtype: DType) -> f64 {
    to_float(dtype, from_float(dtype, 1.0) + 1) - 1.0
}

/// What a reduction is given.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Values {
    Random,
    /// NaN, infinities, both zeros and subnormals.
    Special,
    /// Floats with so few digits that their sums are the same in any order.
    Exact,
}

/// A reduction whose inputs every PE can work out from the seed.
#[derive(Clone, Copy)]
pub(crate) struct Reduction {
    pub dtype: DType,
    pub op: ReduceOp,
    pub values: Values,
    pub len: usize,
    pub seed: u64,
    /// Whether the backend may combine floats in another order than that of the ranks.
    pub in_any_order: bool,
}

impl Reduction {
    fn adds(&self) -> bool {
        matches!(self.op, ReduceOp::Sum | ReduceOp::Avg | ReduceOp::ScaledSum(_))
    }

    fn rounds_freely(&self) -> bool {
        let is_arithmetic = self.adds() || self.op == ReduceOp::Product;
        self.in_any_order && self.dtype.is_float() && is_arithmetic
    }

    fn period_of(&self, pe: usize) -> Vec<u64> {
        let mut random = Rng::with_seed(mix(self.seed, pe));
        let mut draw = |index| match self.values {
            Values::Special => self.special(index, &mut random),
            Values::Exact => from_float(self.dtype, f64::from(random.i8(-15..=15)) / 16.0),
            Values::Random => self.ordinary(&mut random),
        };
        let mask = u64::MAX >> (64 - 8 * self.dtype.size());
        (0..self.len.clamp(1, PERIOD)).map(|index| draw(index) & mask).collect()
    }

    /// Biased where plain random bits would make every result 0 or all ones.
    fn ordinary(&self, random: &mut Rng) -> u64 {
        let mut bits = || random.u64(..);
        if self.dtype.is_float() {
            let scale = if self.op == ReduceOp::Product { bits() % 2 + 3 } else { bits() % 9 };
            let magnitude = (1.0 + random.f64()) * f64::from(1 << scale) / 16.0;
            return from_float(self.dtype, if random.bool() { magnitude } else { -magnitude });
        }
        match self.op {
            ReduceOp::Product => bits() | 1,
            ReduceOp::And => bits() | bits() | bits(),
            ReduceOp::Or => bits() & bits() & bits(),
            _ => bits(),
        }
    }

    /// All PEs draw one element from the same few values, so that NaN does not swamp the rest.
    fn special(&self, index: usize, random: &mut Rng) -> u64 {
        let of = |value| from_float(self.dtype, value);
        let (one, infinity, sign) = (of(1.0), of(f64::INFINITY), of(-0.0));
        let least_normal = 1 << infinity.trailing_zeros();
        let magnitudes = match index % 7 {
            0 => return sign,
            1 => [0; 4],
            2 => [of(f64::NAN), 0, one, one],
            3 => [infinity, one, one, of(2.0)],
            4 => [infinity, 0, one, one],
            5 if !self.rounds_freely() => [infinity - 1, infinity - 2, one, 1],
            5 => [one, one, one, least_normal / 2],
            _ => [1, least_normal / 2, least_normal - 1, least_normal],
        };
        magnitudes[random.usize(..4)] | if random.bool() { sign } else { 0 }
    }

    fn pack(&self, elements: impl IntoIterator<Item = u64>) -> Cycle {
        let mut bytes = Vec::new();
        elements
            .into_iter()
            .for_each(|bits| bytes.extend(&bits.to_le_bytes()[..self.dtype.size()]));
        Cycle::new(bytes)
    }

    pub fn input_of(&self, pe: usize) -> Cycle {
        self.pack(self.period_of(pe))
    }

    /// The result, and for each element of its period how far off it may be, if at all. The members of each group
    /// are combined first.
    pub fn result(&self, groups: &[Vec<usize>]) -> (Cycle, Vec<f64>) {
        let inputs: Vec<_> = groups.iter().flatten().map(|&pe| self.period_of(pe)).collect();
        let column = |index: usize| inputs.iter().map(move |input| input[index]);
        let results: Vec<_> = (0..inputs[0].len())
            .map(|index| match self.dtype.is_float() {
                true => self.floats(&mut column(index), groups),
                false => self.integers(&mut column(index)),
            })
            .collect();
        let tolerances = (results.iter().enumerate().filter(|_| self.rounds_freely()))
            .map(|(index, &result)| self.tolerance(result, &column(index).collect::<Vec<_>>()))
            .collect();
        (self.pack(results), tolerances)
    }

    fn integers(&self, inputs: &mut dyn ExactSizeIterator<Item = u64>) -> u64 {
        let step = |a: i128, b: i128| match self.op {
            _ if self.adds() => a + b,
            ReduceOp::Product => a.wrapping_mul(b),
            ReduceOp::Min => a.min(b),
            ReduceOp::Max => a.max(b),
            ReduceOp::And => a & b,
            ReduceOp::Or => a | b,
            _ => a ^ b,
        };
        let divisor = if self.op == ReduceOp::Avg { inputs.len() } else { 1 };
        let total = inputs.map(|bits| to_integer(self.dtype, bits)).reduce(step).unwrap_or(0);
        let wrapped = total as u64 & u64::MAX >> (64 - 8 * self.dtype.size());
        (to_integer(self.dtype, wrapped) / divisor as i128) as u64
    }

    fn floats(&self, inputs: &mut dyn ExactSizeIterator<Item = u64>, groups: &[Vec<usize>]) -> u64 {
        // An f64 has over twice the digits of an f32, so rounding in two steps changes nothing.
        let round = |value: f64| if self.dtype == DType::F64 { value } else { value as f32 as f64 };
        let is_below = |a: f64, b: f64| a < b || a == b && a.is_sign_negative();
        let step = |a: f64, b: f64| match self.op {
            _ if self.adds() => round(a + b),
            ReduceOp::Product => round(a * b),
            _ if a.is_nan() || b.is_nan() => f64::NAN,
            op if is_below(a, b) == (op == ReduceOp::Min) => a,
            _ => b,
        };
        let members = inputs.len() as f64;
        let mut values = inputs.map(|bits| to_float(self.dtype, bits));
        let partials =
            groups.iter().filter_map(|group| values.by_ref().take(group.len()).reduce(step));
        let total = partials.reduce(step).unwrap_or(0.0);
        let scaled = match self.op {
            ReduceOp::Avg => total / members,
            ReduceOp::ScaledSum(factor) => total * round(factor.get()),
            _ => total,
        };
        from_float(self.dtype, scaled)
    }

    /// What `n` roundings of the accumulator in any order, and one of the result, can explain.
    fn tolerance(&self, result: u64, inputs: &[u64]) -> f64 {
        let magnitude = |&bits: &u64| to_float(self.dtype, bits).abs();
        let scale = match self.op {
            _ if self.adds() => inputs.iter().map(magnitude).sum(),
            _ => magnitude(&result),
        };
        let step = epsilon(if self.dtype == DType::F64 { DType::F64 } else { DType::F32 });
        let last = (epsilon(self.dtype) * magnitude(&result)).max(magnitude(&1));
        inputs.len() as f64 * step * scale + last
    }
}

/// Whether a reduction that should give `expected` may give `found`, which has other bits.
pub(crate) fn is_close(dtype: DType, found: u64, expected: u64, tolerance: Option<f64>) -> bool {
    let (found, expected) = (to_float(dtype, found), to_float(dtype, expected));
    let is_near = |tolerance| expected.is_finite() && (found - expected).abs() <= tolerance;
    dtype.is_float() && (found.is_nan() && expected.is_nan() || tolerance.is_some_and(is_near))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reduction(dtype: DType, op: ReduceOp, values: Values) -> Reduction {
        Reduction { dtype, op, values, len: PERIOD, seed: 7, in_any_order: true }
    }

    #[test]
    fn the_reference_gives_known_answers() {
        let floats = |dtype, op, inputs: &[f64]| {
            let members = Vec::from_iter(0..inputs.len());
            let mut inputs = inputs.iter().map(|&value| from_float(dtype, value));
            to_float(dtype, reduction(dtype, op, Values::Random).floats(&mut inputs, &[members]))
        };
        assert_eq!(floats(DType::Bf16, ReduceOp::Sum, &[256.0, 1.0, 1.0, 1.0, 1.0]), 260.0);
        assert_eq!(floats(DType::F32, ReduceOp::Sum, &[1e8, 1.0, -1e8, 1.0]), 1.0);
        assert!(floats(DType::F16, ReduceOp::Min, &[0.0, -0.0, 0.0]).is_sign_negative());
        assert!(floats(DType::F16, ReduceOp::Max, &[-0.0, 0.0, -0.0]).is_sign_positive());
        assert!(floats(DType::F64, ReduceOp::Max, &[1.0, f64::NAN, 2.0]).is_nan());
        let least = |dtype| {
            reduction(dtype, ReduceOp::Min, Values::Random).integers(&mut [1, 0xff].into_iter())
        };
        assert_eq!((least(DType::I8) as i8, least(DType::U8)), (-1, 1));
        assert_eq!(floats(DType::F16, ReduceOp::Avg, &[60_000.0; 3]), 60_000.0);
        let average = reduction(DType::I8, ReduceOp::Avg, Values::Random);
        assert_eq!(average.integers(&mut [100, 100, 0].into_iter()) as i8, -18);
    }

    #[test]
    fn the_tolerance_admits_another_order_but_not_a_lost_input() {
        for dtype in DType::ALL.iter().copied().filter(|dtype| dtype.is_float()) {
            for op in [ReduceOp::Sum, ReduceOp::Product] {
                let outliers = |values, members: &[usize]| {
                    let reduction = reduction(dtype, op, values);
                    let elements = |result: Cycle| -> Vec<u64> {
                        result
                            .to_vec(PERIOD * dtype.size())
                            .chunks(dtype.size())
                            .map(bits_of)
                            .collect()
                    };
                    let (expected, tolerances) = reduction.result(&[Vec::from_iter(0..8)]);
                    let (expected, found) =
                        (elements(expected), elements(reduction.result(&[members.to_vec()]).0));
                    let fits = |i: usize| {
                        found[i] == expected[i]
                            || is_close(dtype, found[i], expected[i], Some(tolerances[i]))
                    };
                    (0..PERIOD).filter(|&index| !fits(index)).count()
                };
                for values in [Values::Random, Values::Special] {
                    assert_eq!(outliers(values, &[5, 2, 7, 0, 3, 6, 1, 4]), 0, "{op} of {dtype}");
                }
                assert!(outliers(Values::Random, &[0, 1, 2, 3, 4, 5, 6]) > PERIOD / 2);
            }
        }
    }
}
