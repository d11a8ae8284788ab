//! Reductions on the CPU, with vector instructions.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::reduce_op::{Scale, arithmetic};
use crate::{DType, ReduceOp, Result};

/// Reduces chunks in private buffers that fit the first-level cache.
#[derive(Debug, Default)]
pub struct Reducer {
    total: Vec<u64>,
    input: Vec<u64>,
    /// The same two for half types, widened.
    wide_total: Vec<f32>,
    wide_input: Vec<f32>,
}

impl Reducer {
    /// The most bytes that one call should take.
    pub const CHUNK: usize = 8 << 10;

    /// Combines `sources` inputs of `bytes` each, in order. `load` fills in the input that it is asked for.
    ///
    /// # Errors
    /// Those of `load`.
    pub fn reduce(
        &mut self,
        dtype: DType,
        op: ReduceOp,
        sources: usize,
        bytes: usize,
        mut load: impl FnMut(usize, &mut [u8]) -> Result<()>,
    ) -> Result<&[u8]> {
        let total = &mut cast_slice_mut(room(&mut self.total, bytes.div_ceil(8)))[..bytes];
        let input = &mut cast_slice_mut(room(&mut self.input, bytes.div_ceil(8)))[..bytes];
        let (op, by) = arithmetic(op, dtype, sources);
        load(0, total)?;
        if matches!(dtype, DType::F16 | DType::Bf16) {
            let wide_total = room(&mut self.wide_total, bytes / 2);
            let wide_input = room(&mut self.wide_input, bytes / 2);
            widen(dtype, wide_total, total);
            for source in 1..sources {
                load(source, input)?;
                widen(dtype, wide_input, input);
                combine(DType::F32, op, cast_slice_mut(wide_total), cast_slice(wide_input));
            }
            scale(DType::F32, by, cast_slice_mut(wide_total));
            narrow(dtype, total, wide_total);
        } else {
            for source in 1..sources {
                load(source, input)?;
                combine(dtype, op, total, input);
            }
            scale(dtype, by, total);
        }
        Ok(total)
    }
}

fn room<T: Pod>(buffer: &mut Vec<T>, len: usize) -> &mut [T] {
    if buffer.len() < len {
        buffer.resize(len, T::zeroed());
    }
    &mut buffer[..len]
}

/// For `f16`, `bf16` and `f32`.
pub(crate) fn widen(dtype: DType, wide: &mut [f32], packed: &[u8]) {
    match dtype {
        DType::F16 => cast_slice::<u8, f16>(packed).convert_to_f32_slice(wide),
        DType::Bf16 => zip(wide, cast_slice(packed), |_, half| bf16_to_f32(half)),
        _ => wide.copy_from_slice(cast_slice(packed)),
    }
}

pub(crate) fn narrow(dtype: DType, packed: &mut [u8], wide: &[f32]) {
    match dtype {
        DType::F16 => cast_slice_mut::<u8, f16>(packed).convert_from_f32_slice(wide),
        DType::Bf16 => zip(cast_slice_mut(packed), wide, |_, value| bf16_from_f32(value)),
        _ => packed.copy_from_slice(cast_slice(wide)),
    }
}

#[inline]
fn bf16_to_f32(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// `half` rounds the same way, but with branches that do not vectorize.
#[inline]
fn bf16_from_f32(value: f32) -> u16 {
    let bits = value.to_bits();
    let nearest_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    ((if value.is_nan() { bits | 0x40_0000 } else { nearest_even }) >> 16) as u16
}

fn combine(dtype: DType, op: ReduceOp, total: &mut [u8], input: &[u8]) {
    macro_rules! integers {
        ($ty:ty) => {{
            let (total, input) = (cast_slice_mut::<u8, $ty>(total), cast_slice::<u8, $ty>(input));
            match op {
                ReduceOp::Sum => zip(total, input, <$ty>::wrapping_add),
                ReduceOp::Product => zip(total, input, <$ty>::wrapping_mul),
                ReduceOp::Min => zip(total, input, <$ty>::min),
                ReduceOp::Max => zip(total, input, <$ty>::max),
                ReduceOp::And => zip(total, input, |a, b| a & b),
                ReduceOp::Or => zip(total, input, |a, b| a | b),
                ReduceOp::Xor => zip(total, input, |a, b| a ^ b),
                ReduceOp::Avg | ReduceOp::ScaledSum(_) => unreachable!("{op} combines as a sum"),
            }
        }};
    }
    macro_rules! floats {
        ($ty:ty) => {{
            let (total, input) = (cast_slice_mut::<u8, $ty>(total), cast_slice::<u8, $ty>(input));
            // The total order puts -0.0 below 0.0.
            let keep_unless = |a: $ty, b: $ty, b_wins: bool| {
                if !a.is_nan() && (b.is_nan() || b_wins) { b } else { a }
            };
            match op {
                ReduceOp::Sum => zip(total, input, |a, b| a + b),
                ReduceOp::Product => zip(total, input, |a, b| a * b),
                ReduceOp::Min => {
                    zip(total, input, |a, b| keep_unless(a, b, b.total_cmp(&a).is_lt()))
                }
                ReduceOp::Max => {
                    zip(total, input, |a, b| keep_unless(a, b, b.total_cmp(&a).is_gt()))
                }
                ReduceOp::And | ReduceOp::Or | ReduceOp::Xor => {
                    unreachable!("the typed layer refuses {op} of floats")
                }
                ReduceOp::Avg | ReduceOp::ScaledSum(_) => unreachable!("{op} combines as a sum"),
            }
        }};
    }
    match dtype {
        DType::I8 => integers!(i8),
        DType::U8 => integers!(u8),
        DType::I16 => integers!(i16),
        DType::U16 => integers!(u16),
        DType::I32 => integers!(i32),
        DType::U32 => integers!(u32),
        DType::I64 => integers!(i64),
        DType::U64 => integers!(u64),
        DType::F32 => floats!(f32),
        DType::F64 => floats!(f64),
        DType::F16 | DType::Bf16 => unreachable!("half types are widened first"),
    }
}

fn scale(dtype: DType, by: Scale, total: &mut [u8]) {
    fn each<T: Pod>(total: &mut [u8], step: impl Fn(T) -> T) {
        let total = cast_slice_mut(total);
        zip(total, &vec![(); total.len()], |value, ()| step(value));
    }
    macro_rules! divide {
        ($ty:ty, $wide:ty, $divisor:expr) => {
            each(total, |value: $ty| (<$wide>::from(value) / $divisor as $wide) as $ty)
        };
    }
    match (by, dtype) {
        (Scale::One, _) => {}
        (Scale::Times(factor), DType::F64) => each(total, |value: f64| value * factor),
        (Scale::Times(factor), _) => each(total, |value: f32| value * factor as f32),
        (Scale::Over(members), DType::I8) => divide!(i8, i32, members),
        (Scale::Over(members), DType::U8) => divide!(u8, u32, members),
        (Scale::Over(members), DType::I16) => divide!(i16, i32, members),
        (Scale::Over(members), DType::U16) => divide!(u16, u32, members),
        (Scale::Over(members), DType::I32) => divide!(i32, i32, members),
        (Scale::Over(members), DType::U32) => divide!(u32, u32, members),
        (Scale::Over(members), DType::I64) => divide!(i64, i64, members),
        (Scale::Over(members), DType::U64) => divide!(u64, u64, members),
        (Scale::Over(members), DType::F32) => divide!(f32, f32, members),
        (Scale::Over(members), DType::F64) => divide!(f64, f64, members),
        (_, DType::F16 | DType::Bf16) => unreachable!("half types are widened first"),
    }
}

/// Sets each `total[i]` to `step(total[i], input[i])`. The one loop is also compiled for AVX2.
/// Not for AVX-512: one such instruction lowers a Xeon's clock for the milliseconds that follow.
#[inline]
pub(crate) fn zip<T: Copy, U: Copy>(total: &mut [T], input: &[U], step: impl Fn(T, U) -> T) {
    #[inline(always)]
    fn plain<T: Copy, U: Copy>(total: &mut [T], input: &[U], step: impl Fn(T, U) -> T) {
        for (total, input) in total.iter_mut().zip(input) {
            *total = step(*total, *input);
        }
    }

    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2")]
        fn avx2<T: Copy, U: Copy>(total: &mut [T], input: &[U], step: impl Fn(T, U) -> T) {
            plain(total, input, step);
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has the feature.
            return unsafe { avx2(total, input, step) };
        }
    }
    plain(total, input, step);
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    #[test]
    fn bf16_rounds_as_half_does_around_every_value() {
        let lows = [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff];
        let wide: Vec<f32> = (0..=0xffff)
            .flat_map(|high| lows.map(|low| f32::from_bits(high << 16 | low)))
            .collect();
        let mut halves = vec![0_u16; wide.len()];
        narrow(DType::Bf16, cast_slice_mut(&mut halves), &wide);
        for (value, half) in wide.iter().zip(halves) {
            assert_eq!(half, bf16::from_f32(*value).to_bits(), "{:#x}", value.to_bits());
        }
    }
}
