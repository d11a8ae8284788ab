//! Copies that may race.
//!
//! A faulty SHMEM program reads memory while a peer writes it. With `memcpy` that is undefined
//! behaviour; here it must only give stale bytes. So every access to a heap is an access to its aligned
//! 64-bit words as relaxed atomics, or assembly that is indistinguishable from such accesses: the
//! compiler can assume nothing about assembly, and x86 never invents a byte that nobody stored.
//!
//! # Safety
//! For every function here: each pointer into a heap is valid for the length, as are the whole words
//! around it, and the two sides do not overlap.

#[cfg(target_arch = "x86_64")]
pub(super) use assembly::{copy, load, store};
#[cfg(not(target_arch = "x86_64"))]
pub(super) use portable::{copy, load, store};

#[cfg(target_arch = "x86_64")]
mod assembly {
    use std::arch::asm;
    use std::arch::x86_64::{__cpuid, _mm256_zeroupper};
    use std::sync::LazyLock;

    /// Below this, `rep movsb` takes longer to start than vector moves take to finish.
    const STRING_FROM: usize = 1024;

    /// Whether vector moves beat `rep movsb` again: within the second-level cache, and on Intel's CPUs
    /// beyond all caches.
    #[inline]
    fn suits_blocks(len: usize) -> bool {
        #[allow(unused_unsafe, reason = "newer compilers call it safe")]
        static IS_INTEL: LazyLock<bool> = LazyLock::new(|| {
            // SAFETY: every x86-64 CPU has this leaf.
            unsafe { __cpuid(0) }.ebx.to_le_bytes() == *b"Genu"
        });
        ((32 << 10..=256 << 10).contains(&len) || len >= 8 << 20 && *IS_INTEL)
            && is_x86_feature_detected!("avx2")
    }

    /// Copies whole blocks, and gives their length. It leaves the last KiB, so that no prefetch takes a
    /// line past the destination from its writer.
    #[target_feature(enable = "avx2")]
    unsafe fn copy_blocks(dst: *mut u8, src: *const u8, len: usize) -> usize {
        let whole = len.saturating_sub(1024) / 128 * 128;
        for at in (0..whole).step_by(128) {
            // SAFETY: the block lies within both sides, and a prefetch is only a hint.
            unsafe {
                asm!(
                    "prefetchw [{dst} + 1024]", "prefetchw [{dst} + 1088]",
                    "vmovups {a}, [{src}]", "vmovups {b}, [{src} + 32]",
                    "vmovups {c}, [{src} + 64]", "vmovups {d}, [{src} + 96]",
                    "vmovups [{dst}], {a}", "vmovups [{dst} + 32], {b}",
                    "vmovups [{dst} + 64], {c}", "vmovups [{dst} + 96], {d}",
                    dst = in(reg) dst.add(at), src = in(reg) src.add(at),
                    a = out(ymm_reg) _, b = out(ymm_reg) _, c = out(ymm_reg) _, d = out(ymm_reg) _,
                    options(nostack, preserves_flags),
                );
            }
        }
        _mm256_zeroupper();
        whole
    }

    #[inline]
    pub unsafe fn copy(mut dst: *mut u8, mut src: *const u8, mut len: usize) {
        macro_rules! copy_each {
            ($width:literal, $mov:literal, $temp:literal, $class:ident) => {
                while len >= $width {
                    asm!(
                        concat!($mov, " ", $temp, ", [{src}]"),
                        concat!($mov, " [{dst}], ", $temp),
                        dst = in(reg) dst, src = in(reg) src, t = out($class) _,
                        options(nostack, preserves_flags),
                    );
                    (dst, src, len) = (dst.add($width), src.add($width), len - $width);
                }
            };
        }
        // SAFETY: each path moves exactly `len` bytes, and the direction flag is clear in Rust code.
        unsafe {
            if len >= STRING_FROM {
                if suits_blocks(len) {
                    let done = copy_blocks(dst, src, len);
                    (dst, src, len) = (dst.add(done), src.add(done), len - done);
                }
                asm!("rep movsb", inout("rdi") dst => _, inout("rsi") src => _, inout("rcx") len => _, options(nostack, preserves_flags));
                return;
            }
            copy_each!(16, "movups", "{t}", xmm_reg);
            copy_each!(8, "mov", "{t}", reg);
            copy_each!(4, "mov", "{t:e}", reg);
            copy_each!(1, "mov", "{t}", reg_byte);
        }
    }

    #[inline]
    pub unsafe fn store(dst: *mut u8, src: &[u8]) {
        // SAFETY: the caller vouches for the heap's side, and the slice for its own.
        unsafe { copy(dst, src.as_ptr(), src.len()) }
    }

    #[inline]
    pub unsafe fn load(dst: &mut [u8], src: *const u8) {
        // SAFETY: the caller vouches for the heap's side, and the slice for its own.
        unsafe { copy(dst.as_mut_ptr(), src, dst.len()) }
    }
}

#[cfg(any(test, not(target_arch = "x86_64")))]
mod portable {
    use std::ops::Range;
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    /// Visits each word that `len` bytes at `start` touch, with which of its bytes those are, and which
    /// of the `len` they are.
    unsafe fn for_words(
        start: *const u8,
        len: usize,
        mut visit: impl FnMut(&AtomicU64, Range<usize>, Range<usize>),
    ) {
        let mut done = 0;
        while done < len {
            let skip = (start.addr() + done) % 8;
            let count = (8 - skip).min(len - done);
            // SAFETY: the whole word is valid and aligned, and is only used atomically.
            let word = unsafe { AtomicU64::from_ptr(start.add(done).sub(skip).cast_mut().cast()) };
            visit(word, skip..skip + count, done..done + count);
            done += count;
        }
    }

    pub unsafe fn store(dst: *mut u8, src: &[u8]) {
        let visit = |word: &AtomicU64, within: Range<usize>, part: Range<usize>| {
            let merge = |old: u64| {
                let mut bytes = old.to_ne_bytes();
                bytes[within.clone()].copy_from_slice(&src[part.clone()]);
                u64::from_ne_bytes(bytes)
            };
            if within.len() == 8 {
                word.store(merge(0), Relaxed);
            } else {
                // The word's other bytes may be another PE's to write.
                let _ = word.fetch_update(Relaxed, Relaxed, |old| Some(merge(old)));
            }
        };
        // SAFETY: the caller's promise is the same.
        unsafe { for_words(dst, src.len(), visit) }
    }

    pub unsafe fn load(dst: &mut [u8], src: *const u8) {
        // SAFETY: the caller's promise is the same.
        unsafe {
            for_words(src, dst.len(), |word, within, part| {
                dst[part].copy_from_slice(&word.load(Relaxed).to_ne_bytes()[within]);
            });
        }
    }

    pub unsafe fn copy(dst: *mut u8, src: *const u8, len: usize) {
        let mut bounce = [0; 512];
        for done in (0..len).step_by(bounce.len()) {
            let chunk = &mut bounce[..(len - done).min(512)];
            // SAFETY: the chunk lies within both sides.
            unsafe {
                load(chunk, src.add(done));
                store(dst.add(done), chunk);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use shmem_api::bytemuck::cast_slice_mut;

    #[test]
    fn both_paths_copy_exactly_the_bytes_asked_for_at_any_alignment() {
        for copy in [super::copy, super::portable::copy] {
            for len in (0..70).chain([511, 513, 1023, 1024, 1500, 32 << 10, 40_001]) {
                for (to, from) in [(0, 0), (1, 0), (0, 3), (5, 7)] {
                    let words = len / 8 + 16;
                    let mut source: Vec<u64> = (0..words).map(|_| fastrand::u64(..)).collect();
                    let mut target = vec![u64::MAX; words];
                    let (source, target) = (
                        cast_slice_mut::<_, u8>(&mut source),
                        cast_slice_mut::<_, u8>(&mut target),
                    );
                    let mut expected = target.to_vec();
                    expected[to..][..len].copy_from_slice(&source[from..][..len]);
                    // SAFETY: both ranges lie well inside separate vectors of words.
                    unsafe {
                        copy(target.as_mut_ptr().add(to), source.as_mut_ptr().add(from), len)
                    };
                    assert_eq!(target, expected, "{len} bytes from {from} to {to}");
                }
            }
        }
    }
}
