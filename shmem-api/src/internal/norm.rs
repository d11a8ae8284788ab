//! The residual and RMS norm on the CPU, to the bits that [`Norm`] defines.

use bytemuck::{cast_slice, cast_slice_mut};

use crate::backend::{Norm, Place};
use crate::reduce::{narrow, widen, zip};
use crate::{DType, Result};

/// The largest finite value of FP8 (E4M3).
const FP8_MAX: f32 = 448.0;

/// How many sums of 16 bytes make one tree.
const TREE: usize = 32;

/// The memory in which a norm's operands lie.
///
/// # Safety
/// For both methods: the bytes are allocated.
#[allow(
    clippy::missing_safety_doc,
    clippy::missing_errors_doc,
    reason = "stated once; all errors are fatal"
)]
pub trait Places {
    /// Reads the bytes at `src`.
    unsafe fn load(&mut self, dst: &mut [u8], src: Place) -> Result<()>;
    /// Writes the bytes at `dst`.
    unsafe fn store(&mut self, dst: Place, src: &[u8]) -> Result<()>;
}

/// Normalises a row at a time, in private buffers.
#[derive(Debug, Default)]
pub struct Normaliser {
    weight: Vec<f32>,
    row: Vec<f32>,
    residual: Vec<f32>,
    scales: Vec<f32>,
    /// A row in its own type.
    packed: Vec<u32>,
}

impl Normaliser {
    /// Takes `rows` rows of `sums` through `norm` into `dst`.
    ///
    /// # Safety
    /// Each of the places holds what that many rows need.
    ///
    /// # Errors
    /// Those of `memory`.
    pub unsafe fn run(
        &mut self,
        memory: &mut impl Places,
        norm: &Norm,
        dst: Place,
        (sums, rows): (Place, usize),
    ) -> Result<()> {
        let (Self { weight, row, residual, scales, packed }, dtype) = (self, norm.dtype);
        [&mut *weight, row, residual].into_iter().for_each(|wide| wide.resize(norm.row, 0.0));
        packed.resize(norm.row, 0);
        let packed = &mut cast_slice_mut::<_, u8>(packed)[..norm.row_bytes()];

        // SAFETY: the weight is one row.
        unsafe { memory.load(packed, norm.weight) }?;
        widen(dtype, weight, packed);
        if norm.adds_one {
            weight.iter_mut().for_each(|weight| *weight += 1.0);
        }
        for index in 0..rows {
            let (norm, dst) = norm.skip_rows(index, dst);
            for (wide, src) in
                [(&mut *row, sums.advanced(index * packed.len())), (residual, norm.residual)]
            {
                // SAFETY: this is one of the rows.
                unsafe { memory.load(packed, src) }?;
                widen(dtype, wide, packed);
            }
            zip(row, residual, |sum, residual| sum + residual);
            narrow(dtype, packed, row);
            // SAFETY: this is one of the rows.
            unsafe { memory.store(norm.residual, packed) }?;
            widen(dtype, row, packed);

            let squares =
                if dtype == DType::F32 { sum_squares::<4>(row) } else { sum_squares::<8>(row) };
            let inverse = 1.0 / (squares / norm.row as f32 + norm.eps).sqrt();
            zip(row, weight, |x, weight| x * inverse * weight);
            narrow(dtype, packed, row);

            if let Some((scaling, place)) = norm.fp8 {
                widen(dtype, row, packed);
                let group = scaling.group(norm.row);
                scales.resize(group.map_or(1, |group| norm.row / group), 0.0);
                if let Some(group) = group {
                    scales.iter_mut().zip(row.chunks(group)).for_each(|(it, y)| *it = scale_of(y));
                    // SAFETY: these are this row's scales.
                    unsafe { memory.store(place, cast_slice(scales)) }?;
                } else {
                    // SAFETY: there is one static scale.
                    unsafe { memory.load(cast_slice_mut(scales), place) }?;
                }
                let group = group.unwrap_or(norm.row);
                for ((codes, y), scale) in
                    packed.chunks_mut(group).zip(row.chunks(group)).zip(&*scales)
                {
                    let inverse = 1.0 / scale;
                    zip(codes, y, |_, y| fp8_from_f32(y * inverse));
                }
            }
            // SAFETY: this is one of the rows.
            unsafe { memory.store(dst, &packed[..norm.dst_row_bytes()]) }?;
        }
        Ok(())
    }
}

/// `RUN` elements make 16 bytes.
fn sum_squares<const RUN: usize>(row: &[f32]) -> f32 {
    let in_order = |run: &[f32]| run.iter().fold(0.0, |sum, x| sum + x * x);
    let tree = |elements: &[f32]| {
        let (mut sums, runs) = ([0.0; TREE], elements.chunks_exact(RUN));
        if !runs.remainder().is_empty() {
            sums[runs.len()] = in_order(runs.remainder());
        }
        sums.iter_mut().zip(runs).for_each(|(sum, run)| *sum = in_order(run));
        for level in 1..=TREE.ilog2() {
            (0..TREE >> level).for_each(|at| sums[at] = sums[2 * at] + sums[2 * at + 1]);
        }
        sums[0]
    };
    row.chunks(TREE * RUN).fold(0.0, |total, elements| total + tree(elements))
}

fn scale_of(values: &[f32]) -> f32 {
    // As integers, magnitudes keep their order, and NaNs lie above them all.
    let largest = values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest));
    let scale = f32::from_bits(largest) / FP8_MAX;
    if scale.is_nan() { f32::NAN } else { scale.max(f32::MIN_POSITIVE) }
}

/// Rounds to the nearest even, and saturates.
#[inline]
fn fp8_from_f32(value: f32) -> u8 {
    const LEAST_NORMAL: f32 = 1.0 / 64.0;
    /// Adding it leaves a count of the least subnormal, 2^-9, in the lowest bits.
    const SUBNORMAL_SHIFT: f32 = 16384.0;
    let magnitude = value.abs().min(FP8_MAX);
    let bits = magnitude.to_bits();
    let normal = ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20).wrapping_sub((127 - 7) << 3);
    let subnormal = (magnitude + SUBNORMAL_SHIFT).to_bits();
    let code = if magnitude < LEAST_NORMAL { subnormal } else { normal } as u8;
    if value.is_nan() { 0x7f } else { code | (value.to_bits() >> 24) as u8 & 0x80 }
}
