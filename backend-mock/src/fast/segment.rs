//! One mapping that holds a header and every PE's heap.

use std::fmt::Display;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};
use rustix::process::{Resource, getrlimit};
use shmem_api::{Error, Result};

pub(super) const FILE_NAME: &str = "anyshmem";
pub(super) const NONCE_OFFSET: u64 = 0;
/// The header's byte that says which of [`LIMITS`] set the file's size, counting from 1.
const LIMIT_OFFSET: u64 = 8;
const MAX_PES: usize = 1024;

/// The size of the header, and the alignment of every heap.
const ALIGN: usize = 2 << 20;

/// The limits on a process that can make the file smaller, and the part of each that it takes.
const LIMITS: [(Resource, u64, &str); 2] =
    [(Resource::As, 4, "`ulimit -v`"), (Resource::Fsize, 1, "`ulimit -f`")];

// The header's cache lines, after the nonce's.
const SIZE_LINE: usize = 1;
const FIRST_PE_LINE: usize = 2;

pub(super) fn system_error(error: impl Display) -> Error {
    Error::Launch { reason: format!("the mock cannot set up its shared memory: {error}") }
}

fn name_limit(number: u8) -> Option<&'static str> {
    LIMITS.get(usize::from(number).checked_sub(1)?).map(|&(.., name)| name)
}

fn too_small(bytes: u64, n_pes: usize, limit: u8) -> Error {
    let (needed, limit) =
        ((n_pes + 1) * ALIGN, name_limit(limit).unwrap_or("this machine's memory"));
    system_error(format!("it needs at least {needed} bytes, and {limit} allows {bytes}"))
}

pub(crate) fn total_memory() -> u64 {
    let info = rustix::system::sysinfo();
    #[allow(clippy::useless_conversion, reason = "the type depends on the target")]
    let units = u64::from(info.totalram);
    units * u64::from(info.mem_unit)
}

#[derive(Debug)]
pub(super) struct Segment {
    start: NonNull<u8>,
    len: usize,
    first_heap: NonNull<u8>,
    /// From one PE's heap to the next, and so the most that a heap can grow to.
    pub stride: usize,
    pub n_pes: usize,
    /// The limit on its maker that set its size, if one did.
    pub limit: Option<&'static str>,
}

// SAFETY: the mapping is only ever touched by atomics and by the `racy` module.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    /// Makes the file. It is larger than the machine's memory, but only what is written takes any.
    pub fn create() -> Result<File> {
        let sizes = LIMITS.iter().zip(1..).filter_map(|(&(resource, divisor, _), number)| {
            Some((getrlimit(resource).current? / divisor, number))
        });
        let (bytes, limit) = sizes.fold((4 * total_memory(), 0), Ord::min);
        // Writing the header would raise `SIGXFSZ`.
        if bytes < ALIGN as u64 {
            return Err(too_small(bytes, 1, limit));
        }
        let file = File::from(
            memfd_create(FILE_NAME, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
                .map_err(system_error)?,
        );
        file.set_len(bytes).map_err(system_error)?;
        file.write_all_at(&[limit], LIMIT_OFFSET).map_err(system_error)?;
        // A mapped file that shrinks would fault.
        fcntl_add_seals(&file, SealFlags::SHRINK).map_err(system_error)?;
        Ok(file)
    }

    pub fn map(file: &File, n_pes: usize) -> Result<Self> {
        if !(1..=MAX_PES).contains(&n_pes) {
            return Err(Error::Launch {
                reason: format!("the mock runs 1 to {MAX_PES} PEs, not {n_pes}"),
            });
        }
        let file_len = file.metadata().map_err(system_error)?.len() as usize;
        let stride = file_len.saturating_sub(ALIGN) / n_pes / ALIGN * ALIGN;
        let mut limit = [0];
        file.read_exact_at(&mut limit, LIMIT_OFFSET).map_err(system_error)?;
        if stride == 0 {
            return Err(too_small(file_len as u64, n_pes, limit[0]));
        }
        let limit = name_limit(limit[0]);
        let no_addresses = |error| {
            system_error(format!("{error}; `ulimit -v` must leave room for {file_len} bytes"))
        };
        // Offsets in the file must be equal in all processes, so alignment comes from where it is mapped.
        let (len, access) = (file_len + ALIGN, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the first call takes fresh addresses, and the second replaces only some of those.
        let segment = unsafe {
            let reserved = MapFlags::PRIVATE | MapFlags::NORESERVE;
            let start = mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), reserved)
                .map_err(no_addresses)?;
            let start = NonNull::new_unchecked(start.cast::<u8>());
            let header = start.add(start.align_offset(ALIGN));
            let segment = Self { start, len, first_heap: header.add(ALIGN), stride, n_pes, limit };
            let shared = MapFlags::SHARED | MapFlags::FIXED;
            mmap(header.as_ptr().cast(), file_len, access, shared, file, 0)
                .map_err(system_error)?;
            // Only a hint: a core dump would otherwise walk through the whole sparse file.
            let _ = madvise(header.as_ptr().cast(), file_len, Advice::LinuxDontDump);
            segment
        };
        match segment.line(SIZE_LINE).compare_exchange(0, n_pes as u64, AcqRel, Acquire) {
            Err(theirs) if theirs != n_pes as u64 => Err(Error::Launch {
                reason: format!(
                    "this process joins as one of {n_pes} PEs, but another joined as one of {theirs}"
                ),
            }),
            _ => Ok(segment),
        }
    }

    /// Whether all the PEs of the world in `file` have mapped it.
    pub fn has_gathered(file: &File) -> bool {
        let line = |index: usize| {
            let mut word = [0; 8];
            file.read_exact_at(&mut word, 64 * index as u64)
                .map_or(0, |()| u64::from_ne_bytes(word))
        };
        let n_pes = (line(SIZE_LINE) as usize).min(MAX_PES);
        n_pes > 0 && (0..n_pes).all(|pe| line(FIRST_PE_LINE + pe) > 0)
    }

    fn line(&self, index: usize) -> &AtomicU64 {
        assert!(index < FIRST_PE_LINE + self.n_pes);
        // SAFETY: that many cache lines fit in the header, where these words are only used as atomics.
        unsafe { self.first_heap.sub(ALIGN).add(64 * index).cast().as_ref() }
    }

    /// Zero until `pe` has joined, then one more than the barriers that it has entered.
    pub fn progress(&self, pe: usize) -> &AtomicU64 {
        self.line(FIRST_PE_LINE + pe)
    }

    /// # Safety
    /// The PE exists, and the word is aligned and lies in its heap.
    #[inline]
    pub unsafe fn word(&self, pe: usize, offset: usize) -> &AtomicU64 {
        // SAFETY: it is mapped for as long as `self` lives, and `racy` states why copies may race with it.
        unsafe { AtomicU64::from_ptr(self.address(pe, offset).cast()) }
    }

    /// The address of a byte in `pe`'s heap.
    #[inline]
    pub fn address(&self, pe: usize, offset: usize) -> *mut u8 {
        self.first_heap.as_ptr().wrapping_add(pe * self.stride + offset)
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and every handle into it held this segment.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}
