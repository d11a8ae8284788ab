//! Runs jobs on this host, and leaves nothing behind however they end.

mod guard;
mod mps;
mod outcome;
mod output;
mod placement;
mod processes;
mod pytorch;
mod signals;
mod spawn;
mod supervise;

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::num::NonZeroUsize;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use guard::Guard;
pub use guard::guard;
pub use outcome::Outcome;
use placement::Placement;
use shmem_api::{PretendHosts, Settings};
use shmem_platform::Launch;
use signals::Signals;

pub const MAX_PES: usize = 1024;

const FOLDER_PREFIX: &str = "anyshmem-run-";
/// The folder holds MPS's Unix sockets, whose whole path must fit in 107 bytes.
const LONGEST_TEMP_FOLDER: usize = 48;

/// What all of a launcher's jobs have in common.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Options {
    /// The backend, such as mock or nvshmem [default: SHMEM_BACKEND, or else detected]
    #[arg(long, value_name = "NAME")]
    pub backend: Option<String>,

    /// Cut the job into this many hosts, or hosts of sizes such as 3+5, which do not map each other
    #[arg(long, value_name = "HOSTS")]
    pub pretend_hosts: Option<PretendHosts>,

    /// Start no MPS daemon when PEs share an NVIDIA GPU; they then take turns on it
    #[arg(long)]
    pub no_mps: bool,

    /// Do not bind each PE to the CPUs next to its GPU
    #[arg(long)]
    pub no_bind: bool,

    /// Plan for this many GPUs instead of detecting them
    #[arg(long, value_name = "COUNT")]
    pub assume_gpus: Option<NonZeroUsize>,
}

impl Options {
    /// Those of them that are settings, for PEs in this process.
    pub fn over(&self, mut settings: Settings) -> Settings {
        settings.backend = self.backend.clone().or(settings.backend);
        settings.pretend_hosts = self.pretend_hosts.clone().unwrap_or(settings.pretend_hosts);
        settings
    }

    /// The same, for PEs in other processes.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, String)> {
        let hosts = self.pretend_hosts.as_ref().map(PretendHosts::to_string);
        let all = [("SHMEM_BACKEND", self.backend.clone()), ("SHMEM_PRETEND_HOSTS", hosts)];
        all.into_iter().filter_map(|(name, value)| Some((name, value?)))
    }
}

/// `n_pes` copies of one command.
#[derive(Clone, Debug)]
pub struct Job {
    pub program: OsString,
    pub args: Vec<OsString>,
    /// Variables to set besides the launcher's own.
    pub env: Vec<(OsString, OsString)>,
    pub n_pes: usize,
}

/// Runs jobs one after another, under one MPS daemon if they need it. Dropping it cleans up.
///
/// It takes over this process's signals and reaps all its children, so make only one.
#[derive(Debug)]
pub struct Launcher {
    folder: PathBuf,
    guard: Guard,
    signals: Signals,
    placement: Placement,
}

impl Launcher {
    pub fn new(options: Options) -> Result<Self> {
        let placement = Placement::new(options, &Settings::from_env()?);
        let signals = Signals::catch().context("cannot catch signals")?;
        // Adopting orphans lets us reap them where the first process of a container would not.
        let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));

        let parent = Some(std::env::temp_dir())
            .filter(|path| path.is_absolute() && path.as_os_str().len() <= LONGEST_TEMP_FOLDER)
            .unwrap_or_else(|| "/tmp".into());
        let folder = tempfile::Builder::new()
            .prefix(FOLDER_PREFIX)
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(&parent)
            .with_context(|| {
                format!(
                    "cannot make a folder in {}; set TMPDIR to a writable one",
                    parent.display()
                )
            })?;
        let guard = Guard::start(folder.path()).context("cannot start the clean-up process")?;
        Ok(Self { folder: folder.keep(), guard, signals, placement })
    }

    /// Runs a job to its end, forwarding its output. If it fails, one line on stderr says why.
    pub fn run(&mut self, job: &Job) -> Result<Outcome> {
        let n_pes = job.n_pes;
        ensure!((1..=MAX_PES).contains(&n_pes), "cannot start {n_pes} PEs; use 1 to {MAX_PES}");
        let plan = self.placement.plan(n_pes, &self.folder)?;
        let notes = job_folder(&self.folder);
        fs::create_dir(&notes).with_context(|| format!("cannot make {}", notes.display()))?;
        let outcome = supervise::run(job, &plan, &notes, &mut self.guard, &self.signals);
        let _ = fs::remove_dir_all(&notes);
        let outcome = outcome?;
        if let Outcome::Failed { message, .. } | Outcome::Interrupted { message, .. } = &outcome {
            output::say_unless_stalled(message, &self.signals);
        }
        Ok(outcome)
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        guard::clean_up(&self.folder);
    }
}

/// The job that this command is a rank of. A job of one, such as `srun` makes of any command, starts
/// the PEs that `-n` asks for.
pub fn job_to_join(n_pes: Option<usize>) -> Result<Option<Launch>> {
    let wants_more = n_pes.is_some_and(|n_pes| n_pes > 1);
    Ok(Launch::detect()?.filter(|launch| launch.n_pes() > 1 || !wants_more))
}

pub fn check_size(launch: &Launch, n_pes: usize) -> Result<()> {
    let (launcher, size) = (launch.launcher(), launch.n_pes());
    ensure!(n_pes == size, "-n is {n_pes}, but {launcher} started {size} PEs; leave -n out");
    Ok(())
}

fn job_folder(launcher_folder: &std::path::Path) -> PathBuf {
    launcher_folder.join("job")
}
