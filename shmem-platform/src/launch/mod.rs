//! A process's place in a job that a launcher started.

mod absence;
mod ancestry;
mod blame;
mod environment;
mod folder_office;
mod identity;
mod job_folder;
mod launchers;
mod mailbox;
mod nesting;
mod rendezvous;
mod store;
mod store_office;
mod watchdog;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::net::{IpAddr, UdpSocket};
use std::path::PathBuf;
use std::time::Duration;

use ancestry::Origin;
use environment::Environment;
use identity::AgentStore;
pub use job_folder::{JobFolder, Membership};
use launchers::{Launcher, Place, SRUN, TORCHRUN};
use shmem_api::internal::variables::expanded;
use shmem_api::{Error, Result};
pub use watchdog::Watchdog;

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
    /// The variables that gave the rank and the size, as `A=1, B=2`.
    variables: String,
    origin: Origin,
    /// The local rank, if it came with no local size. Trainers take it for a GPU's number.
    gpu: Option<usize>,
    /// Whether the job is taken to be on one host, though no variable says so.
    is_host_presumed: bool,
    /// What the launcher or the user calls the job, if either has a name for it.
    job_name: Option<String>,
    /// Present under `anyshmem run`.
    job_folder: Option<JobFolder>,
    /// Where a job on several hosts bootstraps, if it can.
    store: Option<AgentStore>,
    shared_folder: Option<PathBuf>,
    temp_folder: PathBuf,
}

impl Launch {
    /// Reads the variables of `anyshmem run`, torchrun, DeepSpeed, Open MPI, MPICH, Flux, jsrun, `srun`
    /// and PALS. When launchers are nested it describes the innermost. `None` means that the program
    /// was started plainly.
    ///
    /// # Errors
    /// [`Error::Launch`] names variables that are malformed, incomplete or in conflict, or that
    /// belong to an interactive shell or to another launcher.
    pub fn detect() -> Result<Option<Self>> {
        Self::detect_with(|name| std::env::var_os(name))
    }

    /// Like [`detect`](Self::detect), with `lookup` in place of the process's environment.
    ///
    /// # Errors
    /// As for [`detect`](Self::detect).
    pub fn detect_with(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Option<Self>> {
        let env = Environment(&lookup);
        let Some((launcher, place)) = nesting::innermost(env)? else { return Ok(None) };
        let mut launch = Self {
            launcher,
            place,
            variables: launcher.show(env),
            origin: Origin::find(launcher, place.rank),
            gpu: if place.local.is_none() { env.number(launcher.local[0])? } else { None },
            is_host_presumed: false,
            job_name: env.text("SHMEM_JOB_ID").or_else(|| launcher.job_name(env)),
            job_folder: launcher.job_folder(env)?.map(JobFolder::new),
            store: None,
            shared_folder: env.path("SHMEM_RENDEZVOUS").as_deref().map(expanded),
            temp_folder: env.path("TMPDIR").unwrap_or_else(|| "/tmp".into()),
        };
        if launcher == &TORCHRUN && place.local.is_some() && !launch.is_one_host() {
            launch.store = AgentStore::offered(env);
        }
        // A rendezvous in this host's own folder proves it, since no PE of another host can attend.
        if launcher == &TORCHRUN && place.local.is_none() && launch.may_be_on_one_host(env) {
            (launch.place.local, launch.is_host_presumed) = (Some((place.rank, place.n_pes)), true);
        }
        if launcher == &SRUN && env.has("SLURM_PTY_PORT") {
            launch.refuse_slurms_shell()?;
        }
        Ok(Some(launch))
    }

    /// A rank and a size with nothing else, or those of a shell, are more likely left over.
    fn may_be_on_one_host(&self, env: Environment) -> bool {
        let is_meant = (self.gpu.is_some() || self.job_name.is_some()) && !self.origin.is_shells;
        let master = env.text("MASTER_ADDR").and_then(|text| text.parse::<IpAddr>().ok());
        let is_elsewhere = |address| {
            UdpSocket::bind((address, 0)).is_err_and(|it| it.kind() == ErrorKind::AddrNotAvailable)
        };
        is_meant && self.shared_folder.is_none() && !master.is_some_and(is_elsewhere)
    }

    /// `srun --pty` gives task 0 alone a terminal, so no other task runs what is typed there.
    fn refuse_slurms_shell(&self) -> Result<()> {
        let is_hidden = self.origin.starter.is_none() && !self.origin.is_shells;
        if self.n_pes() == 1 || self.rank() != 0 || is_hidden || self.is_started_by_launcher() {
            return Ok(());
        }
        Err(launch_error(format!(
            "{} belong to the interactive shell of `srun --pty`, whose other tasks do not run this \
             program; start it with `anyshmem run -n {1}` or `srun --overlap -n {1}`, or set \
             SLURM_STEP_NUM_TASKS=1 to run it alone",
            self.variables,
            self.n_pes()
        )))
    }

    fn is_started_by_launcher(&self) -> bool {
        self.job_folder.is_some()
            || self.origin.parent_of_ranks(self.launcher).is_some() && !self.origin.is_shells
    }

    /// What a rendezvous waits for and, unless a launcher is known to be at work, why.
    fn describe_start(&self) -> String {
        // The address tells apart the jobs that share a folder, and so cannot be left out of the name.
        let is_addressed = self.job_name.as_ref().is_some_and(|name| name.contains("MASTER_ADDR="));
        let spelling = match is_addressed && self.shared_folder.is_some() && !self.is_one_host() {
            true => "; hosts that spell MASTER_ADDR differently need one SHMEM_JOB_ID",
            false => "",
        };
        if self.is_started_by_launcher() {
            return format!("the start of the job under {}{spelling}", self.launcher());
        }
        let mut advice = format!("unset them to run alone{spelling}");
        if self.is_host_presumed {
            advice += "; PEs on several hosts need SHMEM_RENDEZVOUS";
        }
        if self.job_name.is_none() {
            advice += "; PEs with different parents need one SHMEM_JOB_ID";
        }
        format!("the start of the job that {} describe ({advice})", self.variables)
    }

    /// The launcher's name: `anyshmem run`, `torchrun`, `DeepSpeed`, `Open MPI`, `MPICH`, `Flux`,
    /// `jsrun`, `srun` or `PALS`.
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

    /// This process's rank among those of its host, and their number, if the variables tell.
    pub fn local(&self) -> Option<(usize, usize)> {
        self.place.local
    }

    /// The GPU that the variables name for this process, where its [`local`](Self::local) rank does not.
    pub fn gpu(&self) -> Option<usize> {
        self.gpu
    }

    /// Whether the whole job is known to be on this host.
    pub fn is_one_host(&self) -> bool {
        self.local().map_or(1, |(_, size)| size) == self.n_pes()
    }

    /// Says why the job is not [known to be on one host](Self::is_one_host), for an error.
    pub fn spread(&self) -> String {
        let (launcher, n_pes, [rank, size]) = (self.launcher(), self.n_pes(), self.launcher.local);
        match self.local() {
            Some((_, here)) => format!(
                "{launcher} spread {n_pes} PEs over several hosts, with only {here} on this one"
            ),
            None => format!(
                "{} make this process one of {n_pes} PEs (unset them to run alone), and nothing says \
                 how many are on this host (if all are, set {rank} and {size})",
                self.variables
            ),
        }
    }

    /// Whether there is a place for a [`rendezvous`](Self::rendezvous) that all ranks can reach.
    pub fn can_rendezvous(&self) -> bool {
        self.is_one_host() || self.store.is_some() || self.shared_folder.is_some()
    }

    /// Gives every rank the bytes that `make_id` makes on rank 0. Collective: it returns only once
    /// all ranks have checked in, and may be called any number of times.
    ///
    /// The bytes travel through a private folder that is named for the job and removed afterwards.
    /// A job on several hosts uses torchrun's store, or else needs `SHMEM_RENDEZVOUS` to name a folder
    /// that they share.
    ///
    /// # Errors
    /// - [`Error::Timeout`] names the ranks that did not arrive.
    /// - If `make_id` fails, rank 0 gets its error and the others get its message in
    ///   [`Error::PeerFailed`]. So do all when `anyshmem run` sees a PE exit without joining.
    /// - [`Error::Launch`] if there is no usable place, or the ranks contradict each other or differ in
    ///   their `software`.
    pub fn rendezvous(
        &self,
        software: &str,
        timeout: Duration,
        make_id: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        if self.n_pes() == 1 {
            return make_id();
        }
        rendezvous::exchange_id(self, software, timeout, make_id)
    }

    /// Tells `anyshmem run` which PE `error` points to, so that it names that PE and exits with its
    /// status even if another PE exits sooner. The first report wins, until the next rendezvous.
    /// It does not end the job, and does nothing under other launchers.
    pub fn blame(&self, error: &Error) {
        let Some(folder) = &self.job_folder else { return };
        // A peer that has told us of its failure may know of an earlier cause.
        if let Error::PeerFailed { pe, .. } = error {
            return folder.blame(*pe);
        }
        if let Some(accused) = blame::accused(error) {
            folder.pass_blame(self.rank(), accused);
        }
        folder.blame(self.rank());
    }

    /// Asks whether `anyshmem run` is ending the job, which it announces a moment before it sends
    /// any signal. A [`Watchdog`] polls this. It costs one system call.
    ///
    /// # Errors
    /// [`Error::PeerFailed`] if a PE failed, and [`Error::Vendor`] if the launcher was stopped.
    pub fn check(&self) -> Result<()> {
        self.job_folder.as_ref().and_then(JobFolder::ending).map_or(Ok(()), Err)
    }

    /// Marks this PE as needed by the others until the result is dropped. If the process exits
    /// before that, `anyshmem run` fails the job even though the status is 0.
    pub fn enter(&self) -> Membership {
        Membership::new(self.job_folder.as_ref(), self.rank())
    }
}

fn launch_error(reason: impl Into<String>) -> Error {
    Error::Launch { reason: reason.into() }
}
