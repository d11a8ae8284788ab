//! How much NVSHMEM's heap can still give.
//!
//! When growing the heap fails, NVSHMEM unmaps all of it and the process dies, so the answer must
//! be known before asking. NVSHMEM has no query for it. But it grows in a known way: a request that
//! does not fit adds its whole size, rounded up to a granule, to the end of the mapped part.

use std::env;
use std::ops::Range;

use super::variables::{is_on, size_setting};

/// The largest alignment that [`Heap::headroom`] leaves room for.
pub const MAX_ALIGN: usize = 2 << 20;
/// NVSHMEM takes a whole alignment more than is asked, so this covers a request and the last one.
const PADDING: usize = 3 * MAX_ALIGN;
/// Free memory that is left for page tables, modules and graphs.
const RESERVE: usize = 256 << 20;

/// A model of a heap in which nothing is ever freed.
#[derive(Debug)]
pub struct Heap {
    /// Its addresses, mapped or not.
    range: Range<usize>,
    /// The step by which it grows, or `None` if it was mapped whole at the start.
    granule: Option<usize>,
    /// The end of the highest allocation.
    top: usize,
    /// The most that can be mapped beyond `top`.
    slack: usize,
}

impl Heap {
    /// Measures the heap around its newest allocation. That gives the effect of
    /// `NVSHMEM_MAX_MEMORY_PER_GPU` or `NVSHMEM_SYMMETRIC_SIZE`, whose defaults vary by release.
    pub fn around(
        newest: Range<usize>,
        granule: Option<usize>,
        contains: impl Fn(usize) -> bool,
    ) -> Self {
        let farthest = |step: fn(usize, usize) -> Option<usize>| {
            let bits = (0..usize::BITS).rev();
            bits.fold(newest.start, |at, bit| {
                step(at, 1 << bit).filter(|&to| contains(to)).unwrap_or(at)
            })
        };
        let range = farthest(usize::checked_sub)..farthest(usize::checked_add) + 1;
        // NVSHMEM's own allocations may each have grown it by more than they needed.
        let slack = granule.map_or(0, |granule| granule + (newest.end - range.start));
        Self { range, granule, top: newest.end, slack }
    }

    pub fn start(&self) -> usize {
        self.range.start
    }

    /// The largest request that is sure not to fail, given this much free device memory.
    pub fn headroom(&self, free: usize) -> usize {
        let unused = self.range.end - self.top;
        let Some(granule) = self.granule else { return unused.saturating_sub(PADDING) };
        let used = self.top - self.range.start;
        let surely_mapped = (used.next_multiple_of(granule) - used).min(unused);
        let growth = free.saturating_sub(RESERVE).min(unused.saturating_sub(self.slack));
        surely_mapped.max(growth / granule * granule).saturating_sub(PADDING)
    }

    pub fn record(&mut self, address: usize, bytes: usize, align: usize) {
        self.top = self.top.max(address + bytes);
        // It grows only if less than the request was left, and then by under a granule too much.
        let after_growth = self.slack.min(bytes + align) + align + self.granule.unwrap_or(0);
        self.slack = self.slack.max(after_growth);
    }
}

/// The step by which the heap grows under this process's settings, if it grows.
pub fn granule() -> Option<usize> {
    let in_host_memory =
        env::var("NVSHMEM_HEAP_KIND").is_ok_and(|k| k.eq_ignore_ascii_case("sysmem"));
    if in_host_memory || is_on("NVSHMEM_DISABLE_CUDA_VMM") {
        return None;
    }
    let chosen = size_setting("NVSHMEM_CUMEM_GRANULARITY");
    Some(chosen.unwrap_or(512 << 20).clamp(2 << 20, 2 << 30))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;
    const GIB: usize = 1 << 30;
    const BASE: usize = 0x7f12_3420_0000;

    fn heap(size: usize, granule: Option<usize>) -> Heap {
        Heap::around(BASE + 90 * MIB..BASE + 100 * MIB, granule, |at| {
            (BASE..BASE + size).contains(&at)
        })
    }

    #[test]
    fn a_static_heap_ignores_free_memory() {
        let heap = heap(3 * GIB, None);
        assert_eq!(heap.range, BASE..BASE + 3 * GIB);
        assert_eq!([heap.headroom(0), heap.headroom(80 * GIB)], [3 * GIB - 106 * MIB; 2]);
    }

    #[test]
    fn growth_never_exceeds_memory_or_addresses_and_uses_most_of_them() {
        let granule = 512 * MIB;
        for (memory, addresses) in
            [(80 * GIB, 128 * GIB), (140 * GIB, 128 * GIB), (9 * GIB, 128 * GIB)]
        {
            for wanted in [64 * MIB, 511 * MIB, 512 * MIB, 700 * MIB, GIB, usize::MAX] {
                let mut heap = heap(addresses, Some(granule));
                let (mut used, mut mapped) = (100 * MIB, granule);
                while let bytes @ 1.. = heap.headroom(memory - mapped).min(wanted) {
                    let start = used.next_multiple_of(MAX_ALIGN);
                    if used + bytes + MAX_ALIGN > mapped {
                        mapped += (bytes + MAX_ALIGN).next_multiple_of(granule);
                    }
                    used = start + bytes;
                    assert!(used <= mapped && mapped <= memory.min(addresses), "{heap:?}");
                    heap.record(BASE + start, bytes, MAX_ALIGN);
                }
                assert!(used + 2 * GIB >= memory.min(addresses), "{wanted}: {heap:?}");
            }
        }
    }
}
