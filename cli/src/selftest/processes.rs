//! Runs the suite's jobs with copies of this program as the PEs.

use std::io::{BufRead, BufReader, PipeReader, Write};
use std::os::fd::AsRawFd;
use std::sync::Once;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use anyshmem::AnyShmem;
use rustix::process::{Pid, Signal, kill_process};
use shmem_conformance::{JobEnd, Record, Report, Suite};

use super::print;
use super::worker::{ERROR, HEADING, longest_silence, stuck};
use crate::launcher::{Job, Launcher, Options, Outcome};

/// Ends the PEs' lines. A process that has escaped the job could hold the pipe open for ever.
const END: &str = "end";

struct Supervisor {
    launcher: Launcher,
    n_pes: usize,
    heading: Once,
}

pub(super) fn run(suite: &Suite<AnyShmem>, n_pes: usize, options: Options) -> Result<Report> {
    let launcher = Launcher::new(options)?;
    let mut supervisor = Supervisor { launcher, n_pes, heading: Once::new() };
    let stopped = |error| JobEnd::Stopped(format!("{error:#}"));
    Ok(suite.run_jobs(
        |job, report| supervisor.launch(job, report).unwrap_or_else(stopped),
        |outcome| print(outcome),
    ))
}

impl Supervisor {
    fn launch(
        &mut self,
        job: &shmem_conformance::Job,
        report: &(dyn Fn(Record) + Sync),
    ) -> Result<JobEnd> {
        let (reader, mut writer) = std::io::pipe().context("cannot make a pipe for the PEs")?;
        // The PEs open the pipe through this process's entry, so there is no file to leave behind.
        let pipe = format!("/proc/{}/fd/{}", std::process::id(), writer.as_raw_fd());
        let limit = longest_silence(job)?;
        let job = Job {
            program: std::env::current_exe().context("cannot find this program's file")?.into(),
            args: vec!["selftest-pe".into(), pipe.clone().into(), job.to_string().into()],
            env: Vec::new(),
            n_pes: self.n_pes,
        };
        let (outcome, first_error, was_stuck) = thread::scope(|scope| {
            let ((progress, news), heading, pipe) = (mpsc::channel(), &self.heading, &pipe);
            let listener = scope.spawn(move || listen(reader, heading, report, &progress));
            let watchdog = scope.spawn(move || end_if_silent(&news, limit, pipe));
            let outcome = self.launcher.run(&job);
            // It can only fail if the listener has ended already.
            let _ = writer.write_all(format!("{END}\n").as_bytes());
            (outcome, joined(listener), joined(watchdog))
        });
        Ok(match (outcome?, first_error) {
            (Outcome::Interrupted { message, .. }, _) => JobEnd::Stopped(message),
            _ if was_stuck => JobEnd::Failed(stuck(limit)),
            (Outcome::Succeeded, error) => error.map_or(JobEnd::Clean, JobEnd::Failed),
            (Outcome::Failed { message, .. }, None) => JobEnd::Failed(message),
            (Outcome::Failed { message, .. }, Some(error)) => {
                JobEnd::Failed(format!("{message} ({error})"))
            }
        })
    }
}

pub(super) fn joined<T>(thread: thread::ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Passes the PEs' records on, and gives the first error that any of them gave up with.
fn listen(
    pipe: PipeReader,
    heading: &Once,
    report: &(dyn Fn(Record) + Sync),
    progress: &Sender<()>,
) -> Option<String> {
    let mut first_error = None;
    let lines = BufReader::new(pipe).lines().map_while(Result::ok);
    for line in lines.take_while(|line| line != END) {
        let _ = progress.send(());
        if let Some(text) = line.strip_prefix(HEADING) {
            heading.call_once(|| print(text));
        } else if let Some(text) = line.strip_prefix(ERROR) {
            first_error.get_or_insert_with(|| text.replace('\t', "\n"));
        } else if let Err(error) = line.parse().map(report) {
            first_error.get_or_insert_with(|| error.to_string());
        }
    }
    first_error
}

/// Kills the PEs, which are the processes that were given `pipe`, if `news` pauses for `limit`.
fn end_if_silent(news: &Receiver<()>, limit: Duration, pipe: &str) -> bool {
    loop {
        match news.recv_timeout(limit) {
            Ok(()) => {}
            Err(RecvTimeoutError::Disconnected) => return false,
            Err(RecvTimeoutError::Timeout) => break,
        }
    }
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let command = fs::read_to_string(entry.path().join("cmdline")).unwrap_or_default();
        let pid = entry.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?));
        if let Some(pid) = pid
            && command.split('\0').skip(1).take(2).eq(["selftest-pe", pipe])
        {
            let _ = kill_process(pid, Signal::KILL);
        }
    }
    true
}
