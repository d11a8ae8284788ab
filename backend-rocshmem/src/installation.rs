//! Loading rocSHMEM and its HIP runtime, and refusing what will not do.

use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use shmem_api::{Error, Result, Settings};
use shmem_platform::internal::{environment, search};

use crate::compiler::Hiprtc;
use crate::hip::runtime::Runtime;
use crate::library::coherence;
use crate::library::variables::{self, Limits};
use crate::locate::{self, ARCHIVE, SHARED_OBJECT};
use crate::setup::{self, Relinked};
use crate::sys::optional::Optional;
use crate::sys::rocshmem::{Rocshmem, rocshmem_team_t};
use crate::unavailable;

/// rocSHMEM, and the very copy of HIP that it uses.
pub struct Installation {
    pub library: Loaded,
    pub hip: Runtime,
}

impl Installation {
    /// A failure is not remembered, so that a notebook can install what was missing and try again.
    pub fn get(settings: &Settings) -> Result<&'static Self> {
        static INSTALLED: OnceLock<Installation> = OnceLock::new();
        if let Some(installed) = INSTALLED.get() {
            return Ok(installed);
        }
        let library = Loaded::find(settings).map_err(explain)?;
        // A handle also finds the symbols of the libraries that it links to.
        let hip = Runtime::start(&library.path)?;
        Ok(INSTALLED.get_or_init(|| Self { library, hip }))
    }

    /// The compiler for a GPU's target, if rocSHMEM can run there too.
    pub fn compiler_for(&self, target: &str) -> Result<Hiprtc> {
        setup::check_target(&self.library.path, target)?;
        // SAFETY: this name belongs to hiprtc.
        let mut hiprtc = unsafe { Hiprtc::open(&locate::hiprtc()?, self.hip.version, target) }?;
        if let Ok(arch) = target.parse() {
            hiprtc.bitcode = locate::bitcode(arch);
        }
        Ok(hiprtc)
    }
}

/// With no GPU, that is the better reason than what is wrong with rocSHMEM, and it ends no detection.
fn explain(error: Error) -> Error {
    let runtime = match locate::hip() {
        Ok(file) => Runtime::start(&file),
        // A login node may have the archive alone, and its user needs to hear of the next step.
        Err(absent) if locate::rocshmem(&[ARCHIVE]).is_ok() => {
            return unavailable(format!("{}. Also, {}", reason(error), reason(absent)));
        }
        Err(absent) => return absent,
    };
    match (runtime, error) {
        (Ok(_), error) => error,
        (Err(broken @ Error::Unavailable { .. }), error)
        | (Err(broken), error @ Error::Unavailable { .. }) => {
            unavailable(format!("{}. Also, {}", reason(broken), reason(error)))
        }
        (Err(_), error) => error,
    }
}

fn reason(error: Error) -> String {
    match error {
        Error::Unavailable { reason, .. } => reason,
        _ => error.to_string(),
    }
}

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
    fn find(settings: &Settings) -> Result<Self> {
        // A second copy would fight the first over the GPU.
        let path = match search::loaded(SHARED_OBJECT) {
            Some(path) => coherence::admit_build(&path).map(|()| path)?,
            None => {
                let mut path = locate::rocshmem(&[SHARED_OBJECT, "librocshmem.so.3", ARCHIVE])?;
                coherence::admit_build(&path)?;
                if path.ends_with(ARCHIVE) {
                    path = Relinked::of(&path)?.existing()?;
                }
                environment::set_defaults(&variables::for_any_job(settings));
                path
            }
        };
        coherence::admit_allocator()?;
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
