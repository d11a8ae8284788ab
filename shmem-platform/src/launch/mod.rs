//! A process's place in a job that a launcher started.

mod identity;
mod job_folder;
mod launchers;
mod mailbox;
mod rendezvous;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

pub use job_folder::{JobFolder, Membership};
use launchers::{Environment, Launcher, Place};
use shmem_api::{Error, Result};

/// This process's place in a job that a launcher started.
///
/// ```
/// # fn main() -> shmem_api::Result<()> {
/// if let Some(launch) = shmem_platform::Launch::detect()? {
///     println!("{} started rank {} of {}", launch.launcher(), launch.rank(), launch.n_pes());
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Launch {
    launcher: &'static Launcher,
    place: Place,
    /// What the launcher or the user calls the job, if either has a name for it.
    job_name: Option<String>,
    /// Present under `anyshmem run`.
    job_folder: Option<JobFolder>,
    shared_folder: Option<PathBuf>,
    temp_folder: PathBuf,
}

impl Launch {
    /// Reads the variables of `anyshmem run`, torchrun, Open MPI, MPICH and `srun`. When launchers
    /// are nested it describes the innermost. `None` means that the program was started plainly.
    ///
    /// # Errors
    /// [`Error::Launch`] names variables that are malformed, incomplete or in conflict.
    pub fn detect() -> Result<Option<Self>> {
        Self::detect_with(|name| std::env::var_os(name))
    }

    /// Like [`detect`](Self::detect), with `lookup` in place of the process's environment.
    ///
    /// # Errors
    /// As for [`detect`](Self::detect).
    #[doc(hidden)]
    pub fn detect_with(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Option<Self>> {
        let env = Environment(&lookup);
        let Some((launcher, place)) = launchers::innermost(env)? else { return Ok(None) };
        Ok(Some(Self {
            launcher,
            place,
            job_name: env.text("SHMEM_JOB_ID").or_else(|| launcher.job_name(env)),
            job_folder: launcher.job_folder(env)?.map(JobFolder::new),
            shared_folder: env.path("SHMEM_RENDEZVOUS"),
            temp_folder: env.path("TMPDIR").unwrap_or_else(|| "/tmp".into()),
        }))
    }

    /// The launcher's name: `anyshmem run`, `torchrun`, `Open MPI`, `MPICH` or `srun`.
    pub fn launcher(&self) -> &'static str {
        self.launcher.name
    }

    /// This process's rank in the job.
    pub fn rank(&self) -> usize {
        self.place.rank
    }

    /// How many processes the job has.
    pub fn n_pes(&self) -> usize {
        self.place.n_pes
    }

    /// This process's rank among those of its host, and their number, if the launcher says.
    pub fn local(&self) -> Option<(usize, usize)> {
        self.place.local
    }

    /// Whether the whole job is known to be on this host.
    pub fn is_one_host(&self) -> bool {
        self.local().map_or(1, |(_, size)| size) == self.n_pes()
    }

    /// Says why the job is not [known to be on one host](Self::is_one_host), for an error.
    #[doc(hidden)]
    pub fn spread(&self) -> String {
        let (launcher, n_pes, [rank, size]) = (self.launcher(), self.n_pes(), self.launcher.local);
        match self.local() {
            Some((_, here)) => format!(
                "{launcher} spread {n_pes} PEs over several hosts, with only {here} on this one"
            ),
            None => format!(
                "this job has {n_pes} PEs, and nothing says how many are on this host (if all are, \
                 set {rank} and {size})"
            ),
        }
    }

    /// Whether there is a folder for a [`rendezvous`](Self::rendezvous) that all ranks can reach.
    #[doc(hidden)]
    pub fn can_meet(&self) -> bool {
        self.is_one_host() || self.shared_folder.is_some()
    }

    /// Gives every rank the bytes that `make_id` makes on rank 0. Collective: it returns only once
    /// all ranks have checked in, and may be called any number of times.
    ///
    /// The bytes travel through a private folder that is named for the job and removed afterwards.
    /// A job on several hosts needs `SHMEM_RENDEZVOUS` to name a folder that they share.
    ///
    /// # Errors
    /// - [`Error::Timeout`] names the ranks that did not arrive.
    /// - If `make_id` fails, rank 0 gets its error and the others get its message in
    ///   [`Error::PeerFailed`]. So do all when `anyshmem run` sees a PE exit without joining.
    /// - [`Error::Launch`] if there is no usable folder, or the ranks contradict each other.
    #[doc(hidden)]
    pub fn rendezvous(
        &self,
        timeout: Duration,
        make_id: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        if self.n_pes() == 1 {
            return make_id();
        }
        rendezvous::meet(self, identity::meeting_folder(self)?, timeout, make_id)
    }

    /// Tells `anyshmem run` which PE failed first, so that it names that PE and exits with its
    /// status even if another PE exits sooner. The first report wins, until the next rendezvous.
    /// It does not end the job, and does nothing under other launchers.
    #[doc(hidden)]
    pub fn report_failure(&self, culprit: usize) {
        if let Some(folder) = &self.job_folder {
            folder.blame(culprit);
        }
    }

    /// [Reports](Self::report_failure) the PE that `error` points to, which may be this one.
    #[doc(hidden)]
    pub fn blame(&self, error: &Error) {
        self.report_failure(match error {
            Error::PeerFailed { pe, .. } => *pe,
            Error::Timeout { missing, .. } if !missing.is_empty() => missing[0],
            _ => self.rank(),
        });
    }

    /// Asks whether `anyshmem run` is ending the job, which it announces a moment before it sends
    /// any signal. A watchdog polls this to release spinning kernels. It costs one system call.
    ///
    /// # Errors
    /// [`Error::PeerFailed`] if a PE failed, and [`Error::Vendor`] if the launcher was stopped.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        self.job_folder.as_ref().and_then(JobFolder::ending).map_or(Ok(()), Err)
    }

    /// Marks this PE as needed by the others until the result is dropped. If the process exits
    /// before that, `anyshmem run` fails the job even though the status is 0.
    #[doc(hidden)]
    pub fn enter(&self) -> Membership {
        Membership::new(self.job_folder.as_ref(), self.rank())
    }
}

fn launch_error(reason: impl Into<String>) -> Error {
    Error::Launch { reason: reason.into() }
}
