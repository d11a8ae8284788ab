//! Sums that go from the members' heaps to their heaps in one pass, through vector registers.
//!
//! A faulty program can write those bytes meanwhile, so they are loaded and stored by assembly: the
//! compiler assumes nothing about it, and x86 never invents a byte that nobody stored.

use std::arch::asm;
use std::arch::x86_64::*;
use std::ops::Range;

use crate::reduce_op::{Scale, arithmetic};
use crate::{DType, ReduceOp};

/// Four vectors, so that the loop over members costs little for each.
type Block = [__m256i; 4];
const BLOCK: usize = size_of::<Block>();

/// Results this large leave the caches anyway, so their old contents are not worth fetching.
const STREAM_FROM: usize = 8 << 20;

/// Sums `part` of the buffers whose addresses `source` gives, in order, into that part at `dst` past each
/// of `targets`.
pub(super) struct Sum<'a, F> {
    pub sources: usize,
    pub source: F,
    pub targets: &'a [usize],
    pub dst: usize,
    pub part: Range<usize>,
}

impl<F: Fn(usize) -> usize> Sum<'_, F> {
    /// Does as much as it can on this CPU and for this type and operator, and gives where the rest starts.
    ///
    /// # Safety
    /// There is a source, and all those bytes are mapped, with no Rust reference to them.
    pub unsafe fn run(&self, dtype: DType, op: ReduceOp) -> usize {
        let (op, scale) = arithmetic(op, dtype, self.sources);
        if op != ReduceOp::Sum || self.part.len() < BLOCK || !is_x86_feature_detected!("avx2") {
            return self.part.start;
        }
        // SAFETY: the CPU has the feature, and the caller vouches for the memory.
        unsafe { self.with_avx2(dtype, scale) }
    }

    /// Intrinsics, because the compiler's own vector code for this loop spills in some instantiations.
    #[target_feature(enable = "avx2")]
    unsafe fn with_avx2(&self, dtype: DType, scale: Scale) -> usize {
        let same = |vector| vector;
        // SAFETY: the caller vouches for the memory.
        unsafe {
            match dtype {
                // Asking for the scale inside the loop would cost a plain sum a fifteenth.
                DType::F32 | DType::Bf16 => match scale {
                    Scale::One => self.singles(dtype, |total| total),
                    Scale::Times(factor) => self.singles(dtype, |total| {
                        _mm256_mul_ps(total, _mm256_set1_ps(factor as f32))
                    }),
                    Scale::Over(members) => self.singles(dtype, |total| {
                        _mm256_div_ps(total, _mm256_set1_ps(members as f32))
                    }),
                },
                _ if scale != Scale::One => self.part.start,
                DType::F64 => self.blocks(
                    |vector| _mm256_castsi256_pd(vector),
                    |a, b| _mm256_add_pd(a, b),
                    |total| _mm256_castpd_si256(total),
                ),
                DType::I32 | DType::U32 => self.blocks(same, |a, b| _mm256_add_epi32(a, b), same),
                DType::I64 | DType::U64 => self.blocks(same, |a, b| _mm256_add_epi64(a, b), same),
                _ => self.part.start,
            }
        }
    }

    /// For the two types that are summed in `f32`.
    #[target_feature(enable = "avx2")]
    unsafe fn singles(&self, dtype: DType, scaled: impl Fn(__m256) -> __m256) -> usize {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            match dtype {
                DType::F32 => self.blocks(
                    |vector| _mm256_castsi256_ps(vector),
                    |a, b| _mm256_add_ps(a, b),
                    |total| _mm256_castps_si256(scaled(total)),
                ),
                _ => self.blocks(
                    |vector| widen_bf16(vector),
                    |a, b| [_mm256_add_ps(a[0], b[0]), _mm256_add_ps(a[1], b[1])],
                    |[even, odd]| narrow_bf16([scaled(even), scaled(odd)]),
                ),
            }
        }
    }

    /// Gives the end of the last whole block.
    #[target_feature(enable = "avx2")]
    unsafe fn blocks<Total: Copy>(
        &self,
        widen: impl Fn(__m256i) -> Total,
        add: impl Fn(Total, Total) -> Total,
        narrow: impl Fn(Total) -> __m256i,
    ) -> usize {
        let Self { sources, ref source, targets, dst, ref part } = *self;
        let end = part.end - part.len() % BLOCK;
        let is_aligned = |base: &usize| (base + dst + part.start).is_multiple_of(32);
        let streams = part.len() >= STREAM_FROM && targets.iter().all(is_aligned);
        for at in (part.start..end).step_by(BLOCK) {
            // SAFETY: the block lies in the part.
            let [a, b, c, d] = unsafe { load(source(0) + at) };
            let mut totals = [widen(a), widen(b), widen(c), widen(d)];
            for from in 1..sources {
                // SAFETY: the block lies in the part.
                let input = unsafe { load(source(from) + at) };
                for (total, vector) in totals.iter_mut().zip(input) {
                    *total = add(*total, widen(vector));
                }
            }
            let [a, b, c, d] = totals;
            let result = [narrow(a), narrow(b), narrow(c), narrow(d)];
            for base in targets {
                // SAFETY: the block lies in the part, and is aligned if it streams.
                unsafe { store(base + dst + at, result, streams) };
            }
        }
        if streams {
            // SAFETY: it only orders the streaming stores before whatever announces them.
            unsafe { asm!("sfence", options(nostack, preserves_flags)) };
        }
        end
    }
}

/// The even elements and the odd ones, each as f32.
#[inline]
#[target_feature(enable = "avx2")]
fn widen_bf16(vector: __m256i) -> [__m256; 2] {
    let odd = _mm256_and_si256(vector, _mm256_set1_epi32(!0xffff));
    [_mm256_castsi256_ps(_mm256_slli_epi32::<16>(vector)), _mm256_castsi256_ps(odd)]
}

/// Rounds as [`crate::reduce`] does: to the nearest even, and a NaN to a quiet one.
#[inline]
#[target_feature(enable = "avx2")]
fn narrow_bf16([even, odd]: [__m256; 2]) -> __m256i {
    let round = |value: __m256| {
        let bits = _mm256_castps_si256(value);
        let is_odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
        let nearest = _mm256_add_epi32(bits, _mm256_add_epi32(is_odd, _mm256_set1_epi32(0x7fff)));
        let quiet = _mm256_or_si256(bits, _mm256_set1_epi32(0x40_0000));
        let is_nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(value, value));
        _mm256_blendv_epi8(nearest, quiet, is_nan)
    };
    _mm256_blend_epi16::<0b1010_1010>(_mm256_srli_epi32::<16>(round(even)), round(odd))
}

#[inline]
#[target_feature(enable = "avx2")]
unsafe fn load(address: usize) -> Block {
    let (a, b, c, d);
    // SAFETY: the caller vouches for a block there.
    unsafe {
        asm!(
            "vmovups {}, [{at}]", "vmovups {}, [{at} + 32]", "vmovups {}, [{at} + 64]", "vmovups {}, [{at} + 96]",
            out(ymm_reg) a, out(ymm_reg) b, out(ymm_reg) c, out(ymm_reg) d, at = in(reg) address,
            options(nostack, preserves_flags, readonly),
        );
    }
    [a, b, c, d]
}

#[inline]
#[target_feature(enable = "avx2")]
unsafe fn store(address: usize, [a, b, c, d]: Block, streams: bool) {
    macro_rules! by {
        ($mov:literal) => {
            asm!(
                concat!($mov, " [{at}], {}"), concat!($mov, " [{at} + 32], {}"),
                concat!($mov, " [{at} + 64], {}"), concat!($mov, " [{at} + 96], {}"),
                in(ymm_reg) a, in(ymm_reg) b, in(ymm_reg) c, in(ymm_reg) d, at = in(reg) address,
                options(nostack, preserves_flags),
            )
        };
    }
    // SAFETY: the caller vouches for a block there, aligned to 32 if it streams.
    unsafe { if streams { by!("vmovntps") } else { by!("vmovups") } }
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    #[test]
    fn every_bf16_sums_as_the_half_crate_does() {
        let all: Vec<u16> = (0..=u16::MAX).collect();
        for addend in [0x0000, 0x0001, 0x3f80, 0x3f81, 0xc2f7, 0x7f7f, 0xff80_u16] {
            let addends = vec![addend; all.len()];
            let mut sums = vec![0_u16; all.len()];
            let sources = [all.as_ptr(), addends.as_ptr()].map(<*const u16>::expose_provenance);
            let sum = Sum {
                sources: 2,
                source: |from: usize| sources[from],
                targets: &[sums.as_mut_ptr().expose_provenance()],
                dst: 0,
                part: 0..2 * all.len(),
            };
            // SAFETY: the three vectors hold the part, and nothing borrows them meanwhile.
            let rest = unsafe { sum.run(DType::Bf16, ReduceOp::Sum) };
            assert_eq!(rest == sum.part.end, is_x86_feature_detected!("avx2"));
            for (&value, &sum) in all.iter().zip(&sums).take(rest / 2) {
                let [a, b] = [value, addend].map(|bits| bf16::from_bits(bits).to_f32());
                assert_eq!(sum, bf16::from_f32(a + b).to_bits(), "{value:#x} + {addend:#x}");
            }
        }
    }
}
