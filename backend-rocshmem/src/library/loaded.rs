//! Loading rocSHMEM, and refusing what will not do.

use std::ffi::c_int;
use std::path::{Path, PathBuf};

use shmem_api::{Error, Result, Settings};
use shmem_platform::internal::search;

use super::coherence;
use super::relinked::Relinked;
use super::variables::{self, Limits};
use crate::locate::{self, ARCHIVE, SHARED_OBJECT};
use crate::sys::optional::Optional;
use crate::sys::rocshmem::{Rocshmem, rocshmem_team_t};

/// rocSHMEM, loaded and not started.
pub struct Loaded {
    pub api: Rocshmem,
    pub optional: Optional,
    pub path: PathBuf,
    pub version: String,
    pub minor: c_int,
    pub limits: Limits,
    world: *const rocshmem_team_t,
}

// SAFETY: its pointers name variables of a library that is never unloaded, which only the start writes.
unsafe impl Send for Loaded {}
// SAFETY: as above.
unsafe impl Sync for Loaded {}

impl Loaded {
    pub fn find(settings: &Settings) -> Result<Self> {
        // A second copy would fight the first over the GPU.
        let path = match search::loaded(SHARED_OBJECT) {
            Some(path) => coherence::check_build(&path).map(|()| path)?,
            None => {
                let mut path = locate::rocshmem(&[SHARED_OBJECT, "librocshmem.so.3", ARCHIVE])?;
                coherence::check_build(&path)?;
                if path.ends_with(ARCHIVE) {
                    path = Relinked::of(&path)?.existing()?;
                }
                variables::set_for_loading(settings);
                path
            }
        };
        coherence::check_allocator()?;
        // SAFETY: these names belong to rocSHMEM.
        unsafe { Self::open(&path) }
    }

    /// # Safety
    /// The file is rocSHMEM.
    pub unsafe fn open(path: &Path) -> Result<Self> {
        const WANTED: &str = "3.5 or a later 3.x is needed";
        let unusable = |why: String| Error::Vendor {
            call: "loading rocSHMEM",
            message: format!(
                "{} {why}; install ROCm 7.14 or later, or set ROCSHMEM_HOME to an installation",
                path.display()
            ),
        };
        let limits = Limits::read()?;
        // SAFETY: the caller vouches for the file.
        let optional = unsafe { search::open(path, Optional::from_library) }
            .map_err(|why| unusable(format!("cannot be used ({why})")))?;
        let Ok(get_version) = &optional.rocshmem_vendor_get_version_info else {
            return Err(unusable(format!(
                "tells no version, so it is older than 3.4, but {WANTED}"
            )));
        };
        let (mut major, mut minor, mut patch) = (0, 0, 0);
        // SAFETY: the outputs are valid, and it works before the start.
        unsafe { get_version(&mut major, &mut minor, &mut patch) };
        let version = format!("{major}.{minor}.{patch}");
        if major != 3 || minor < 5 {
            return Err(unusable(format!("is version {version}, but {WANTED}")));
        }

        let lacking = |why| unusable(format!("is version {version}, but is incomplete ({why})"));
        // SAFETY: a C++ name spells out its parameters, so a changed prototype would not be found.
        let api = unsafe { search::open(path, Rocshmem::from_library) }.map_err(lacking)?;
        let world = optional.host_ROCSHMEM_TEAM_WORLD.as_ref();
        let world = *world
            .or_else(|error| optional.ROCSHMEM_TEAM_WORLD.as_ref().or(Err(error)))
            .map_err(|error| lacking(search::root_cause(error)))?;
        Ok(Self { api, optional, path: path.into(), version, minor, limits, world })
    }

    pub fn release(&self) -> String {
        format!("rocSHMEM {}", self.version)
    }

    /// The team of all PEs, which is null until rocSHMEM has been started.
    ///
    /// # Safety
    /// No other thread is starting rocSHMEM.
    pub unsafe fn world(&self) -> rocshmem_team_t {
        // SAFETY: by the caller's promise.
        unsafe { self.world.read() }
    }
}
