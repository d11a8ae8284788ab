//! Finding and loading the library.

use std::ffi::{CStr, c_int, c_void};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use libloading::os::unix::Library as Handle;
use shmem_api::{Error, Result};
use shmem_platform::internal::search;

use crate::sys::{self, Api};
use crate::unavailable;

const VARIABLE: &str = "SHMEM_OPENSHMEM_LIBRARY";
const FILES: [&str; 2] = ["liboshmem.so.40", "liboshmem.so"];
/// The first version with thread levels, and with the `atomic_` names.
const OLDEST: (c_int, c_int) = (1, 4);

const LINK_FLAGS: &str = "-Wl,--undefined=_end,--export-dynamic-symbol=_end";

pub(crate) struct Library {
    pub api: Api,
    /// Open MPI's progress engine. Its `quiet` and `test` return without running it.
    pub progress: Option<unsafe extern "C" fn()>,
    path: PathBuf,
    version: (c_int, c_int),
    vendor: String,
}

impl Library {
    /// Loads it, once. It is never unloaded: Open MPI crashes if it is.
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Library>> = OnceLock::new();
        let library = LOADED.get_or_init(Self::find).as_ref().map_err(Error::clone)?;
        if library.is_open_mpi() {
            check_end_is_exported()?;
        }
        Ok(library)
    }

    pub fn is_open_mpi(&self) -> bool {
        self.progress.is_some()
    }

    pub fn release(&self) -> String {
        let vendor = if self.is_open_mpi() { "Open MPI" } else { &self.vendor };
        format!("OpenSHMEM {}.{} of {vendor}", self.version.0, self.version.1)
    }

    fn find() -> Result<Self> {
        let mut tried = String::new();
        for path in candidates() {
            // SAFETY: the file is named as an OpenSHMEM library, whose constructors start nothing.
            match unsafe { search::load(&path) } {
                Ok(handle) => return Self::read(handle, path),
                Err(why) => tried += &format!("\n  {why}"),
            }
        }
        Err(unavailable(format!(
            "no OpenSHMEM library loads. Install Open MPI (on Debian, openmpi-bin), or set \
             {VARIABLE} to a library's path. Tried:{tried}"
        )))
    }

    fn read(handle: Handle, path: PathBuf) -> Result<Self> {
        // SAFETY: that function takes and gives nothing, and the library is never unloaded.
        let progress = unsafe { handle.get("opal_progress") }.ok().map(|symbol| *symbol);
        // SAFETY: the names have the standard's prototypes.
        let api = unsafe { Api::from_library(handle) };
        let (file, oldest) = (path.display(), format!("{}.{}", OLDEST.0, OLDEST.1));
        let api = api.map_err(|error| {
            let why = search::root_cause(&error);
            unavailable(format!(
                "{file} is no OpenSHMEM {oldest} library ({why}); set {VARIABLE} to one"
            ))
        })?;

        let (mut version, mut name) = ((0, 0), [0_u8; sys::SHMEM_MAX_NAME_LEN as usize + 1]);
        // SAFETY: both work before the start, and the name has the room that the standard asks for.
        unsafe {
            (api.shmem_info_get_version)(&mut version.0, &mut version.1);
            (api.shmem_info_get_name)(name.as_mut_ptr().cast());
        }
        if version < OLDEST {
            let (major, minor) = version;
            return Err(unavailable(format!(
                "{file} implements OpenSHMEM {major}.{minor}, but {oldest} or later is needed; set \
                 {VARIABLE} to a newer library"
            )));
        }
        let vendor = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
        Ok(Self { api, progress, path, version, vendor })
    }
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, from {}", self.release(), self.path.display())
    }
}

/// A library works only with its own launcher, so the one beside `oshrun` comes before the system's.
fn candidates() -> Vec<PathBuf> {
    if let Some(path) = search::folder_in(VARIABLE) {
        return vec![path];
    }
    let launcher = search::programs("oshrun").find_map(|file| file.canonicalize().ok());
    let prefix = launcher.as_deref().and_then(Path::parent).and_then(Path::parent);
    let folders = prefix.into_iter().flat_map(|prefix| [prefix.join("lib"), prefix.join("lib64")]);
    folders.chain([PathBuf::new()]).flat_map(|folder| FILES.map(|file| folder.join(file))).collect()
}

/// Open MPI registers all writable memory below `_end` as static data. If the executable does not
/// export that symbol, it uses its own, takes in mappings that differ between PEs, and crashes in
/// about one start in seven.
fn check_end_is_exported() -> Result<()> {
    // SAFETY: the address is only compared.
    let found = unsafe { Handle::this().get::<*const c_void>("_end") }.map(|end| end.addr());
    // Any other `_end` is a shared object's, and those are mapped above the program break.
    if found.is_ok_and(|end| program_break().is_none_or(|start| end <= start)) {
        return Ok(());
    }
    Err(unavailable(format!(
        "Open MPI crashes at random unless the program exports the symbol `_end`; link it with \
         {LINK_FLAGS}, for example by `println!(\"cargo::rustc-link-arg={LINK_FLAGS}\");` in its \
         build.rs"
    )))
}

/// Where the memory that follows the executable's data begins: `start_brk` in proc_pid_stat(5).
fn program_break() -> Option<usize> {
    let stat = std::fs::read("/proc/self/stat").ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let start = stat.rsplit_once(')')?.1.split_whitespace().nth(44)?.parse().ok()?;
    (start != 0).then_some(start)
}
