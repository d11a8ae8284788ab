//! The bytes: every PE's heap, and private memory. All of the engine's raw accesses are here.

use std::ops::Range;
use std::ptr;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use rustix::process::{Resource, getrlimit};
use shmem_api::backend::{AnyCollective, Collective, Norm, Parts, Place, Sizes};
use shmem_api::internal::{Normaliser, Places, Room};
use shmem_api::{Error, Result};

/// The alignment of every heap, and a multiple of any page size.
const ALIGN: usize = 2 << 20;

/// Some bytes of a PE's heap or of private memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Span {
    /// `None` for private memory, where `start` is an address.
    pe: Option<usize>,
    start: usize,
    len: usize,
}

impl Span {
    pub fn heap(pe: usize, offset: usize, len: usize) -> Self {
        Self { pe: Some(pe), start: offset, len }
    }

    /// # Safety
    /// Private memory stays valid, and free of other accesses, whenever [`Memory`] is given the span.
    pub unsafe fn at(place: Place, len: usize) -> Self {
        let (pe, start) = locate(place);
        Self { pe, start, len }
    }

    pub fn pe(self) -> Option<usize> {
        self.pe
    }

    pub fn range(self) -> Range<usize> {
        self.start..self.start + self.len
    }

    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(len <= self.len && offset <= self.len - len);
        Self { start: self.start + offset, len, ..self }
    }
}

/// A collective on the memory that one member chose.
pub(super) struct Chosen {
    any: AnyCollective,
    pub dst: Span,
    pub src: Span,
    /// Those that an all-to-all-v sends and receives.
    pub counts: Option<[Span; 2]>,
}

impl Chosen {
    /// # Safety
    /// As for [`Span::at`], of all that `any` names in a team of `size` members.
    pub unsafe fn new(any: &AnyCollective, size: usize) -> Self {
        let (dst, src) = (any.call.dst_range(size).len(), any.call.src_range(size).len());
        let dst = any.norm.map_or(dst, |norm| src / norm.row_bytes() * norm.dst_row_bytes());
        // SAFETY: the caller's promise is the same.
        let span = |place, len| unsafe { Span::at(place, len) };
        let counts = match any.parts {
            Some(Parts::Counted { sent, received }) => {
                Some([sent, received].map(|at| span(at, 8 * size)))
            }
            _ => None,
        };
        Self { any: any.clone(), dst: span(any.dst, dst), src: span(any.src, src), counts }
    }

    pub fn collective(&self) -> Collective {
        self.any.call
    }

    pub fn norm(&self) -> Option<Norm> {
        self.any.norm
    }

    pub fn sizes(&self) -> Option<&Sizes> {
        self.any.sizes()
    }

    pub fn discards(&self) -> bool {
        self.any.discards
    }
}

/// The PE and offset of a place, or `None` and its address.
pub(super) fn locate(place: Place) -> (Option<usize>, usize) {
    match place {
        Place::Heap { pe, offset } => (Some(pe), offset),
        Place::Private { address } => (None, address),
        _ => unreachable!("this crate and shmem-api are released together"),
    }
}

/// One mapping that holds every heap. Only what is written takes any memory.
pub(super) struct Memory {
    mapping: Range<usize>,
    stride: usize,
    n_pes: usize,
    /// What made the heaps smaller than the machine's memory would have.
    pub limit: Option<&'static str>,
}

impl Memory {
    /// Shares most of the machine's memory among the PEs, and gives each `reserved` bytes more.
    pub fn new(n_pes: usize, reserved: usize) -> Result<Self> {
        let ram = crate::fast::total_memory();
        let part_of = |resource| getrlimit(resource).current.map(|bytes| bytes / 8);
        let Room { bytes, limit } = Room { bytes: (ram / 4 * 3) as usize, limit: None }
            .within(part_of(Resource::As), Some("`ulimit -v`"))
            .within(part_of(Resource::Data), Some("`ulimit -d`"));
        let stride = (bytes / n_pes + reserved).next_multiple_of(ALIGN);
        let (len, access) = (stride * n_pes + ALIGN, ProtFlags::READ | ProtFlags::WRITE);
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: it takes fresh addresses.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, access, flags) };
        let start = start.map_err(|error| Error::Launch {
            reason: format!(
                "the checker cannot reserve {len} bytes of addresses within {}: {error}",
                limit.unwrap_or("this machine's memory")
            ),
        })?;
        // SAFETY: it is only a hint. A core dump would otherwise walk through the whole mapping.
        let _ = unsafe { madvise(start, len, Advice::LinuxDontDump) };
        let start = start.expose_provenance();
        Ok(Self { mapping: start..start + len, stride, n_pes, limit })
    }

    /// The size of one heap.
    pub fn capacity(&self) -> usize {
        self.stride
    }

    pub fn base(&self, pe: usize) -> usize {
        self.mapping.start.next_multiple_of(ALIGN) + pe * self.stride
    }

    /// The addresses of all heaps.
    pub fn addresses(&self) -> Range<usize> {
        self.base(0)..self.base(self.n_pes)
    }

    /// The PE and offset of an address, or `None` and the address.
    pub fn locate(&self, address: usize) -> (Option<usize>, usize) {
        let past = self.addresses().contains(&address).then(|| address - self.base(0));
        past.map_or((None, address), |past| (Some(past / self.stride), past % self.stride))
    }

    /// Valid for the span's length: a heap's span is checked here, and a private one was vouched for.
    fn pointer(&self, Span { pe, start, len }: Span) -> *mut u8 {
        let base = pe.map_or(0, |pe| {
            assert!(pe < self.n_pes && len <= self.stride && start <= self.stride - len);
            self.base(pe)
        });
        ptr::with_exposed_provenance_mut(base + start)
    }

    pub fn read(&self, dst: &mut [u8], src: Span) {
        assert_eq!(dst.len(), src.len);
        // SAFETY: both sides are valid for the length, and every write takes `&mut self`.
        unsafe { ptr::copy(self.pointer(src), dst.as_mut_ptr(), src.len) }
    }

    pub fn write(&mut self, dst: Span, src: &[u8]) {
        assert_eq!(dst.len, src.len());
        // SAFETY: both sides are valid for the length, and `&mut self` keeps other accesses out.
        unsafe { ptr::copy(src.as_ptr(), self.pointer(dst), dst.len) }
    }

    pub fn copy(&mut self, dst: Span, src: Span) {
        assert_eq!(dst.len, src.len);
        // SAFETY: as for `write`.
        unsafe { ptr::copy(self.pointer(src), self.pointer(dst), dst.len) }
    }

    pub fn zero(&mut self, span: Span) {
        let (first, Range { start, end }) = (self.pointer(span), span.range());
        let pages = start.next_multiple_of(ALIGN)..end / ALIGN * ALIGN;
        // SAFETY: as for `write`. Whole pages of our anonymous mapping read as zero once given back.
        unsafe {
            let at = |offset: usize| first.add(offset - start);
            if span.pe.is_some()
                && !pages.is_empty()
                && madvise(at(pages.start).cast(), pages.len(), Advice::LinuxDontNeed).is_ok()
            {
                first.write_bytes(0, pages.start - start);
                at(pages.end).write_bytes(0, end - pages.end);
            } else {
                first.write_bytes(0, span.len);
            }
        }
    }

    /// Takes row `index` of a collective's norm, whose sums pass through `scratch` of `pe`'s heap.
    pub fn normalise(
        &mut self,
        normaliser: &mut Normaliser,
        chosen: &Chosen,
        (index, sums): (usize, &[u8]),
        (pe, scratch): (usize, usize),
    ) {
        let norm = chosen.any.norm.expect("it has a norm");
        assert!(sums.len() == norm.row_bytes() && index < chosen.src.len / sums.len());
        self.write(Span::heap(pe, scratch, sums.len()), sums);
        let (norm, dst) = norm.skip_rows(index, chosen.any.dst);
        // SAFETY: this is one of the rows that were vouched for.
        unsafe { normaliser.run(self, &norm, dst, (Place::Heap { pe, offset: scratch }, 1)) }
            .expect("loads and stores cannot fail");
    }

    /// An integer of up to 8 bytes, zero-extended.
    pub fn load(&self, word: Span) -> u64 {
        let mut bytes = [0; 8];
        self.read(&mut bytes[..word.len], word);
        u64::from_le_bytes(bytes)
    }

    pub fn store(&mut self, word: Span, value: u64) {
        self.write(word, &value.to_le_bytes()[..word.len]);
    }
}

impl Places for Memory {
    unsafe fn load(&mut self, dst: &mut [u8], src: Place) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        self.read(dst, unsafe { Span::at(src, dst.len()) });
        Ok(())
    }

    unsafe fn store(&mut self, dst: Place, src: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        self.write(unsafe { Span::at(dst, src.len()) }, src);
        Ok(())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let start = ptr::with_exposed_provenance_mut(self.mapping.start);
        // SAFETY: this is the mapping that `new` made, and every handle into it held the engine.
        let _ = unsafe { munmap(start, self.mapping.len()) };
    }
}
