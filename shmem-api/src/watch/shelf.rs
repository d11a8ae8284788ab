//! Where journals are kept: in one file with no name for each process, which others reach through `/proc`.
//!
//! So only the same user can read them, they need no folder, and they go with the process however it ends.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::{ops, process};

use parking_lot::Mutex;
use rustix::fs::{
    FallocateFlags, MemfdFlags, Mode, SealFlags, fallocate, fchmod, fcntl_add_seals,
    fcntl_get_seals, memfd_create,
};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use rustix::process::{Resource, getrlimit};

use super::pages::Pages;

const NAME: &str = "shmem-journals";
const LINK: &str = "/memfd:shmem-journals (deleted)";

/// A multiple of the largest page, so that each journal can be mapped by itself.
const STRIDE: usize = size_of::<Pages>().next_multiple_of(64 << 10);

/// Threads can be a thousand PEs, which is as many files as a process may usually have open.
struct Shelf {
    process: u32,
    file: File,
    is_taken: Vec<bool>,
}

static SHELF: Mutex<Option<Shelf>> = Mutex::new(None);

impl Shelf {
    fn new() -> io::Result<Self> {
        let file = File::from(memfd_create(NAME, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        fchmod(&file, Mode::RUSR | Mode::WUSR)?;
        fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Ok(Self { process: process::id(), file, is_taken: Vec::new() })
    }

    fn take_place(&mut self) -> io::Result<Mapping> {
        let place = self.is_taken.iter().position(|taken| !taken).unwrap_or(self.is_taken.len());
        if place == self.is_taken.len() {
            let len = ((place + 1) * STRIDE) as u64;
            // Passing that limit would raise `SIGXFSZ`.
            if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len) {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            self.file.set_len(len)?;
            self.is_taken.push(false);
        }
        let mut mapping = Mapping::of(&self.file, place)?;
        (mapping.place, self.is_taken[place]) = (Some((self.process, place)), true);
        Ok(mapping)
    }
}

/// One journal's memory.
pub(super) struct Mapping {
    pages: NonNull<Pages>,
    /// The process whose shelf has lent it, and where on that.
    place: Option<(u32, usize)>,
}

// SAFETY: it only gives out shared references to atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

impl Mapping {
    /// An empty journal. Where the system refuses the file, it is one that no other process finds.
    pub fn new() -> io::Result<Self> {
        let mut shelf = SHELF.lock();
        if shelf.as_ref().is_none_or(|shelf| shelf.process != process::id()) {
            *shelf = Shelf::new().ok();
        }
        if let Some(Ok(mapping)) = shelf.as_mut().map(Shelf::take_place) {
            return Ok(mapping);
        }
        // SAFETY: the system chooses the address.
        Self::at(unsafe { mmap_anonymous(ptr::null_mut(), STRIDE, ACCESS, MapFlags::PRIVATE) }?)
    }

    /// The file must reach that far, and be unable to shrink.
    fn of(file: &File, place: usize) -> io::Result<Self> {
        let offset = (place * STRIDE) as u64;
        // SAFETY: the system chooses the address.
        Self::at(unsafe { mmap(ptr::null_mut(), STRIDE, ACCESS, MapFlags::SHARED, file, offset) }?)
    }

    fn at(address: *mut std::ffi::c_void) -> io::Result<Self> {
        let pages = NonNull::new(address.cast()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Self { pages, place: None })
    }
}

impl ops::Deref for Mapping {
    type Target = Pages;

    #[inline(always)]
    fn deref(&self) -> &Pages {
        // SAFETY: the memory stays mapped and backed while this lives, and any bits are valid atomics.
        unsafe { self.pages.as_ref() }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the pages any more.
        let _ = unsafe { munmap(self.pages.as_ptr().cast(), STRIDE) };
        // A fork has only a copy of the handle.
        let Some((_, place)) = self.place.filter(|&(owner, _)| owner == process::id()) else {
            return;
        };
        SHELF.lock().take_if(|Shelf { file, is_taken, .. }| {
            let wipe = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            is_taken[place] =
                fallocate(file, wipe, (place * STRIDE) as u64, STRIDE as u64).is_err();
            !is_taken.contains(&true)
        });
    }
}

/// Calls `visit` with every journal on this host that this user may read, and the processes that have its file.
/// Those are its own, and the forks of that.
pub(super) fn visit_all(mut visit: impl FnMut(&Pages, &[u32])) {
    let number = |entry: fs::DirEntry| entry.file_name().to_str()?.parse::<u32>().ok();
    let entries = |folder: &str| fs::read_dir(folder).into_iter().flatten().flatten();
    let mut files = BTreeMap::new();
    for process in entries("/proc").filter_map(number) {
        let paths = entries(&format!("/proc/{process}/fd")).map(|entry| entry.path());
        for path in paths.filter(|path| fs::read_link(path).is_ok_and(|it| it == Path::new(LINK))) {
            if let Ok(about) = fs::metadata(&path) {
                files.entry(about.ino()).or_insert((path, Vec::new())).1.push(process);
            }
        }
    }
    for (path, holders) in files.values() {
        let Ok(file) = File::options().read(true).write(true).open(path) else { continue };
        if fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            let places = file.metadata().map_or(0, |about| about.len() as usize / STRIDE);
            for mapping in (0..places).filter_map(|place| Mapping::of(&file, place).ok()) {
                visit(&mapping, holders);
            }
        }
    }
}
