//! Explains ranks that have not come to the rendezvous, long before the timeout does.

use std::time::{Duration, Instant};

use shmem_api::{Error, Result};

use super::{Launch, launch_error};

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// A launcher that has started no process for this long has started them all.
const SETTLED: Duration = Duration::from_secs(1);
/// How long a rank that was started by hand waits before it says why: alone, and in company.
const QUIET_ALONE: Duration = Duration::from_secs(1);
const QUIET_IN_COMPANY: Duration = Duration::from_secs(10);

pub(super) struct Lookout<'a> {
    launch: &'a Launch,
    start: Instant,
    next_look: Instant,
    /// The local ranks that have no process, and since when.
    absent: Option<(Vec<usize>, Instant)>,
    has_explained: bool,
}

impl<'a> Lookout<'a> {
    pub fn new(launch: &'a Launch) -> Self {
        let start = Instant::now();
        Self { launch, start, next_look: start + LOOK_EVERY, absent: None, has_explained: false }
    }

    /// Fails if a rank is known to have exited. It is cheap, except a few times a second.
    pub fn check(&mut self, is_alone: impl FnOnce() -> bool) -> Result<()> {
        let (launch, now) = (self.launch, Instant::now());
        if let Some(folder) = &launch.job_folder {
            return folder.ending().or(folder.first_exit().map(never_joined)).map_or(Ok(()), Err);
        }
        if now < self.next_look {
            return Ok(());
        }
        let outcome = self.find_exit();
        self.explain(is_alone);
        // All of a host's ranks read the list of processes, and together take half a core at most.
        let neighbours = launch.local().map_or(1, |(_, size)| size.min(1 << 16)) as u32;
        self.next_look = now + LOOK_EVERY.max(now.elapsed() * 2 * neighbours);
        outcome
    }

    /// Launchers end a job when a rank fails, but not when it exits with 0.
    fn find_exit(&mut self) -> Result<()> {
        let (launch, before) = (self.launch, self.absent.take());
        let parent = launch.origin.parent_of_ranks(launch.launcher);
        let Some((parent, (own, size))) = parent.zip(launch.local()) else { return Ok(()) };
        let running = parent.numbers_of_children(launch.launcher.local[0]);
        let Some(running) = running.filter(|all| all.len() < size && all.contains(&own)) else {
            return Ok(());
        };
        let absent: Vec<_> = (0..size).filter(|rank| !running.contains(rank)).collect();
        let since = before.filter(|(same, _)| *same == absent).map_or(Instant::now(), |it| it.1);
        if since.elapsed() < SETTLED {
            self.absent = Some((absent, since));
            return Ok(());
        }
        Err(match launch.is_one_host() {
            true => never_joined(absent[0]),
            false => launch_error(format!(
                "this host's PE with {}={} exited without joining the job",
                launch.launcher.local[0], absent[0]
            )),
        })
    }

    /// Variables that were left over look just like those of a job whose other ranks are late.
    fn explain(&mut self, is_alone: impl FnOnce() -> bool) {
        let launch = self.launch;
        if self.has_explained || launch.is_started_by_launcher() {
            return;
        }
        let waited = self.start.elapsed();
        self.has_explained = waited >= QUIET_IN_COMPANY || waited >= QUIET_ALONE && is_alone();
        if self.has_explained {
            shmem_api::warnings::warn(format_args!("waiting for {}", launch.describe_start()));
        }
    }
}

fn never_joined(pe: usize) -> Error {
    Error::PeerFailed { pe, message: "it exited without joining the job".into() }
}
