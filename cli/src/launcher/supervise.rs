//! One job, from the start of its first PE to the end of its last process.

use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{self, Pid, Signal};
use shmem_platform::internal::JobFolder;
use signal_hook::consts::{SIGKILL, SIGTSTP, SIGUSR1, SIGUSR2};

use super::guard::Guard;
use super::outcome::{self, Exit, Outcome};
use super::output::{Forwarder, Source};
use super::placement::Plan;
use super::processes::{self, Family};
use super::signals::Signals;
use super::{Job, spawn};

/// How long PEs have to leave their kernels and exit by themselves, once a job is ending. Killing
/// a PE inside a spinning kernel can leave MPS unable to start the next job.
const GRACE: Duration = Duration::from_millis(700);
/// How much longer a PE has whose own failure ended the job, since the job's status is to be its status.
/// Tearing down a context on a busy GPU takes seconds.
const CULPRIT_GRACE: Duration = Duration::from_secs(5);
/// How long a process has between SIGTERM and SIGKILL.
const TERM_WAIT: Duration = Duration::from_millis(400);
/// How long the PEs' children, such as a `tee`, may outlive a job that succeeded.
const STRAGGLER_WAIT: Duration = Duration::from_millis(300);

pub(super) fn run(
    job: &Job,
    plan: &Plan,
    folder: &Path,
    guard: &mut Guard,
    signals: &Signals,
) -> Result<Outcome> {
    let mut pes = Pes {
        notes: JobFolder::new(folder.into()),
        family: Family::marked_by(JobFolder::VARIABLE, folder),
        guard,
        signals,
        running: HashMap::new(),
        statuses: vec![None; job.n_pes],
        first_failure: None,
    };
    let mut sources = Vec::new();
    let refusal = pes.start(job, plan, &mut sources).err();
    let forwarder = Forwarder::start(sources);
    let outcome = match refusal {
        Some(outcome) => pes.stop(outcome),
        None if forwarder.is_err() => pes.stop(Outcome::Succeeded),
        None => pes.watch(),
    };
    pes.family.groups.iter().for_each(|&group| pes.guard.forget(group));

    let forwarded = forwarder.context("cannot forward the PEs' output")?.finish(signals);
    let forwarded = forwarded.context("cannot write the PEs' output");
    if outcome != Outcome::Succeeded {
        forwarded.unwrap_or_else(|error| crate::say(format_args!("{error:#}")));
        return Ok(outcome);
    }
    forwarded?;
    Ok(signals.stop_request().map_or(outcome, Outcome::interrupted))
}

struct Pes<'a> {
    notes: JobFolder,
    family: Family,
    guard: &'a mut Guard,
    signals: &'a Signals,
    /// The rank of each PE that has not exited.
    running: HashMap<Pid, usize>,
    statuses: Vec<Option<ExitStatus>>,
    first_failure: Option<Exit>,
}

impl Pes<'_> {
    /// Starts all PEs, unless the job has to end first.
    fn start(&mut self, job: &Job, plan: &Plan, sources: &mut Vec<Source>) -> Result<(), Outcome> {
        spawn::make_room_for(job.n_pes);
        let start = Instant::now();
        for rank in 0..job.n_pes {
            self.wait(Duration::ZERO);
            // Otherwise it would be a matter of luck which PEs of a small, failing job ever ran.
            let is_taking_long = start.elapsed() > GRACE;
            if self.signals.stop_request().is_some() || (self.must_end() && is_taking_long) {
                break;
            }
            let mut child = spawn::start(job, plan, &self.notes, rank)
                .map_err(|error| spawn::failure(job, rank, &error))?;
            let pid = Pid::from_child(&child);
            self.guard.watch(pid);
            self.family.groups.insert(pid);
            self.running.insert(pid, rank);
            sources.extend(Source::of(&mut child));
        }
        Ok(())
    }

    fn must_end(&self) -> bool {
        self.first_failure.is_some() || self.signals.stop_request().is_some()
    }

    fn watch(&mut self) -> Outcome {
        while !self.running.is_empty() && !self.must_end() {
            self.wait(Duration::MAX);
        }
        match (self.first_failure, self.signals.stop_request()) {
            (Some(first), _) => self.fail(first),
            (None, Some(signal)) => self.stop(Outcome::interrupted(signal)),
            (None, None) => {
                self.family.end(STRAGGLER_WAIT, TERM_WAIT);
                Outcome::Succeeded
            }
        }
    }

    /// A PE that only saw its peer fail may have exited before that peer.
    fn culprit(&self, first: Exit) -> usize {
        self.notes.culprit().filter(|&rank| rank < self.statuses.len()).unwrap_or(first.rank)
    }

    fn fail(&mut self, first: Exit) -> Outcome {
        let (is_reported, culprit) = (self.notes.culprit().is_some(), self.culprit(first));
        let why = self.statuses[culprit].map_or("the job is ending".into(), |status| {
            format!("it {}", outcome::describe(status))
        });
        self.notes.announce_end(Some(culprit), &why);
        if self.notes.has_failed(culprit) {
            self.wait_while(CULPRIT_GRACE, |pes| {
                pes.statuses[culprit].is_none() && pes.signals.stop_request().is_none()
            });
        }
        self.end_all();
        // No peer's failure causes SIGKILL. On a GPU, though, the peers of a killed PE fault on its
        // memory, blame themselves, and can be gone before it is.
        let was_killed =
            |&rank: &usize| self.statuses[rank].and_then(|status| status.signal()) == Some(SIGKILL);
        // The PE that was named may have passed the blame on since.
        let culprit = if is_reported { self.culprit(first) } else { culprit };
        let culprit =
            [culprit].into_iter().chain(0..self.statuses.len()).find(was_killed).unwrap_or(culprit);
        Outcome::blame(first, culprit, self.statuses[culprit])
    }

    fn stop(&mut self, outcome: Outcome) -> Outcome {
        let why = match &outcome {
            Outcome::Failed { message, .. } | Outcome::Interrupted { message, .. } => message,
            Outcome::Succeeded => "the launcher cannot pass its output on",
        };
        self.notes.announce_end(None, why);
        self.end_all();
        outcome
    }

    /// Only the statuses of PEs that exit within the grace are recorded.
    fn end_all(&mut self) {
        self.wait_while(GRACE, |pes| !pes.running.is_empty());
        self.family.end(Duration::ZERO, TERM_WAIT);
    }

    fn wait_while(&mut self, limit: Duration, holds: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        while holds(self) && start.elapsed() < limit {
            self.wait(limit.saturating_sub(start.elapsed()));
        }
    }

    /// Handles the next signal, if one comes in time, and records the PEs that have exited.
    fn wait(&mut self, timeout: Duration) {
        match self.signals.wait(timeout) {
            Some(SIGTSTP) => {
                self.family.signal(Signal::STOP);
                let _ = signal_hook::low_level::emulate_default_handler(SIGTSTP);
                self.family.signal(Signal::CONT);
            }
            Some(SIGUSR1) => self.pass_on(Signal::USR1),
            Some(SIGUSR2) => self.pass_on(Signal::USR2),
            _ => {}
        }
        let mut failures = Vec::new();
        while let Some((pid, status)) = processes::reap() {
            let Some(rank) = self.running.remove(&pid) else { continue };
            self.statuses[rank] = Some(status);
            if !status.success() || self.notes.is_needed(rank) {
                failures.push(Exit { rank, status });
            } else {
                self.notes.announce_exit(rank);
            }
            // The number of an empty group can be given to somebody else's process.
            if process::test_kill_process_group(pid).is_err() {
                self.family.groups.remove(&pid);
                self.guard.forget(pid);
            }
        }
        // Of exits seen together, a crash is more likely the cause than the effect.
        let first = failures.into_iter().min_by_key(|exit| exit.status.signal().is_none());
        self.first_failure = self.first_failure.or(first);
    }

    fn pass_on(&self, signal: Signal) {
        for &pid in self.running.keys() {
            let _ = process::kill_process(pid, signal);
        }
    }
}
