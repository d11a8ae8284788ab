//! Where a shared object that was relinked from AMD's archive is kept.

use std::fs;
use std::path::{Path, PathBuf};

use shmem_api::internal::digest;
use shmem_api::{Error, Result};
use shmem_platform::internal::search::folder_in;

use super::coherence;
use crate::error::unavailable;
use crate::locate::{self, ARCHIVE, SHARED_OBJECT};

/// The folder for one archive's shared object. It is named after the archive's path, size and time,
/// so that an upgrade of ROCm cannot leave a stale one in use.
#[derive(Debug)]
pub struct Relinked {
    /// The archive.
    pub archive: PathBuf,
    /// The folder, which need not exist.
    pub folder: PathBuf,
}

impl Relinked {
    /// For the first archive in the places that the backend searches.
    ///
    /// # Errors
    /// There is none, its heap is coarse-grained, or the user has no folder for data.
    pub fn find() -> Result<Self> {
        let archive = locate::rocshmem(&[ARCHIVE])?;
        coherence::check_build(&archive)?;
        Self::of(&archive)
    }

    pub(crate) fn of(archive: &Path) -> Result<Self> {
        let data =
            folder_in("XDG_DATA_HOME").or_else(|| Some(folder_in("HOME")?.join(".local/share")));
        let data = data.ok_or_else(|| {
            unavailable(format!(
                "{} must be relinked by `anyshmem setup rocshmem`, into XDG_DATA_HOME or HOME; set one",
                archive.display()
            ))
        })?;
        let (archive, file) = (archive.canonicalize()?, fs::metadata(archive)?);
        let (bytes, time) = (file.len(), std::os::unix::fs::MetadataExt::mtime(&file));
        let name = digest(format!("{} {bytes} {time}", archive.display()));
        Ok(Self { folder: data.join(format!("anyshmem/rocshmem/{name:016x}")), archive })
    }

    /// The shared object.
    pub fn library(&self) -> PathBuf {
        self.folder.join(SHARED_OBJECT)
    }

    /// The file that lists the targets that it has kernels for, one to a line.
    pub fn targets_file(library: &Path) -> PathBuf {
        library.with_extension("targets")
    }

    pub(crate) fn existing(&self) -> Result<PathBuf> {
        Some(self.library()).filter(|library| library.is_file()).ok_or_else(|| {
            unavailable(format!(
                "{} is a static archive, which cannot be loaded; run `anyshmem setup rocshmem` to \
                 relink it",
                self.archive.display()
            ))
        })
    }
}

/// Refuses a relinked library that has no kernels for this GPU, where rocSHMEM would abort.
pub(crate) fn check_target(library: &Path, gpu: &str) -> Result<()> {
    let Ok(targets) = fs::read_to_string(Relinked::targets_file(library)) else { return Ok(()) };
    if targets.lines().any(|target| runs_on(target, gpu)) {
        return Ok(());
    }
    let (library, targets) = (library.display(), Vec::from_iter(targets.lines()).join(" and "));
    let message = format!(
        "{library} was linked for {targets}, but the GPU is {gpu}; run `anyshmem setup rocshmem` again, \
         with an --arch for each kind of GPU"
    );
    Err(Error::Vendor { call: "loading rocSHMEM", message })
}

/// Whether code for one target runs on another: `gfx942:xnack-` does on `gfx942:sramecc+:xnack-`.
pub fn runs_on(code: &str, gpu: &str) -> bool {
    code.split(':').all(|part| gpu.split(':').any(|other| other == part))
}
