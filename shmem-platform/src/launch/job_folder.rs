//! What `anyshmem run` and its PEs tell each other.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;

use shmem_api::Error;

use super::environment::Environment;
use super::launchers::{self, ANYSHMEM};
use super::nesting;

const CULPRIT: &str = "culprit";
const ENDING: &str = "ending";
const FIRST_EXIT: &str = "first-exit";

/// The launcher's side of [`Launch`](super::Launch): a private folder of notes about one job.
///
/// Notes only improve messages and promptness, so failing to write one is not an error.
#[derive(Clone, Debug)]
pub struct JobFolder(PathBuf);

impl JobFolder {
    /// The variable that holds the folder's path.
    pub const VARIABLE: &str = launchers::JOB_FOLDER;

    /// Uses an existing folder, which the caller has made private and will remove.
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    /// The variables that give a child of this process its place in the job.
    pub fn variables(&self, rank: usize, n_pes: usize) -> [(&'static str, OsString); 4] {
        let outer = nesting::fingerprint(Environment(&|name| std::env::var_os(name)));
        [
            (ANYSHMEM.world[0], rank.to_string().into()),
            (ANYSHMEM.world[1], n_pes.to_string().into()),
            (launchers::JOB_FOLDER, self.0.clone().into()),
            (nesting::OUTER, outer.into()),
        ]
    }

    /// The PE that was first reported to have failed, or the one that its error points to.
    pub fn culprit(&self) -> Option<usize> {
        let first = self.read(CULPRIT)?;
        self.read(&accusation(&first)).unwrap_or(first).parse().ok()
    }

    /// Whether the first report was of `rank`'s own failure. A PE that is only accused may just hang.
    pub fn has_failed(&self, rank: usize) -> bool {
        self.read(CULPRIT) == Some(rank.to_string())
    }

    /// Whether `rank` holds a [`Membership`].
    pub fn is_needed(&self, rank: usize) -> bool {
        self.read(&membership(rank)).is_some()
    }

    /// Says that `rank` is gone, so that no rendezvous waits for it.
    pub fn announce_exit(&self, rank: usize) {
        self.write(FIRST_EXIT, &rank.to_string());
    }

    /// Says that the job is being ended, because of `culprit` or else of the launcher itself.
    pub fn announce_end(&self, culprit: Option<usize>, why: &str) {
        let culprit = culprit.map_or(String::new(), |pe| pe.to_string());
        self.write(ENDING, &format!("{culprit}:{why}"));
    }

    pub(super) fn rendezvous_folder(&self) -> PathBuf {
        self.0.join("rendezvous")
    }

    pub(super) fn blame(&self, culprit: usize) {
        self.write(CULPRIT, &culprit.to_string());
    }

    pub(super) fn pass_blame(&self, witness: usize, accused: usize) {
        self.write(&accusation(witness), &accused.to_string());
    }

    pub(super) fn forgive(&self, n_pes: usize) {
        if fs::remove_file(self.0.join(CULPRIT)).is_ok() {
            (0..n_pes).for_each(|rank| drop(fs::remove_file(self.0.join(accusation(rank)))));
        }
    }

    pub(super) fn first_exit(&self) -> Option<usize> {
        self.read(FIRST_EXIT)?.parse().ok()
    }

    pub(super) fn ending(&self) -> Option<Error> {
        let note = self.read(ENDING)?;
        let (culprit, why) = note.split_once(':')?;
        Some(match culprit.parse() {
            Ok(pe) => Error::PeerFailed { pe, message: why.into() },
            Err(_) => Error::Vendor { call: "the job", message: why.into() },
        })
    }

    /// A note is the target of a symbolic link: it appears whole, and the first writer wins.
    fn write(&self, name: &str, note: &str) {
        let _ = std::os::unix::fs::symlink(note, self.0.join(name));
    }

    fn read(&self, name: &str) -> Option<String> {
        fs::read_link(self.0.join(name)).ok()?.into_os_string().into_string().ok()
    }
}

fn accusation(witness: impl std::fmt::Display) -> String {
    format!("accused-by.{witness}")
}

fn membership(rank: usize) -> String {
    format!("needed.{rank}")
}

/// Marks a PE as needed by the others while it lives; see [`Launch::enter`](super::Launch::enter).
#[derive(Debug)]
#[must_use = "the mark is removed when this is dropped"]
pub struct Membership(Option<PathBuf>);

impl Membership {
    pub(super) fn new(folder: Option<&JobFolder>, rank: usize) -> Self {
        Self(folder.map(|folder| {
            folder.write(&membership(rank), "yes");
            folder.0.join(membership(rank))
        }))
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if let Some(path) = &self.0 {
            let _ = fs::remove_file(path);
        }
    }
}
