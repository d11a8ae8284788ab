//! Runs the suite as one rank of a job that another launcher started.
//!
//! Some cases end their world, and a vendor's library starts once in a process. So each rank runs each
//! of the suite's jobs in a child, which inherits its place. A second child then gathers all ranks'
//! records through a world of its own, so that they reach the same verdicts with no shared folder.
//!
//! Open MPI's library is the exception: about one in thirty further starts in a job hangs. With it, only
//! the first world runs, and each rank judges by its own records.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use anyshmem::platform::Launch;
use anyshmem::{AnyShmem, Pe};
use rustix::process::{Signal, set_parent_process_death_signal};
use shmem_conformance::{Job, JobEnd, Record, Report, Suite};

use super::print;
use super::worker::{ERROR, HEADING, TIMEOUTS_PER_CASE, longest_silence, stuck};
use crate::launcher::Options;

pub(super) fn run(suite: &Suite<AnyShmem>, launch: &Launch, options: &Options) -> Report {
    let (rank, heading) = (Rank { launch, options, has_finalized: false.into() }, Once::new());
    suite.run_jobs(
        |job, report| {
            let end = rank.run(job, &heading, report);
            end.unwrap_or_else(|error| JobEnd::Stopped(format!("{error:#}")))
        },
        |outcome| rank.print(outcome),
    )
}

struct Rank<'a> {
    launch: &'a Launch,
    options: &'a Options,
    /// Whether this job can start no other world.
    has_finalized: AtomicBool,
}

impl Rank<'_> {
    fn print(&self, line: impl std::fmt::Display) {
        if self.launch.rank() == 0 {
            print(line);
        }
    }

    fn run(&self, job: &Job, heading: &Once, report: &dyn Fn(Record)) -> Result<JobEnd> {
        if self.has_finalized.load(Relaxed) {
            job.skip("OpenSHMEM starts one world in a job; run this case by its name")
                .for_each(report);
            return Ok(JobEnd::Clean);
        }
        let mine = self.child("selftest-pe", &[job.to_string()], "", longest_silence(job)?)?;
        let Some(title) = mine.lines().find_map(|line| line.strip_prefix(HEADING)) else {
            let why = first_error(&mine).unwrap_or_else(|| "the world did not start".into());
            return Ok(JobEnd::Stopped(why));
        };
        heading.call_once(|| self.print(format_args!("{title} under {}", self.launch.launcher())));
        if title.starts_with("testing openshmem ") {
            self.has_finalized.store(true, Relaxed);
            mine.lines().flat_map(str::parse).map(Record::alone).for_each(report);
            return Ok(first_error(&mine).map_or(JobEnd::Clean, JobEnd::Stopped));
        }

        let all = self.child("selftest-gather", &[], &mine, Duration::MAX)?;
        let was_gathered = all.starts_with(HEADING);
        let lines = if was_gathered { all } else { mine + &all };
        lines.lines().flat_map(str::parse).for_each(report);
        Ok(match first_error(&lines) {
            None => JobEnd::Clean,
            Some(why) if was_gathered => JobEnd::Failed(why),
            // The ranks may no longer agree on the next job.
            Some(why) => JobEnd::Stopped(why),
        })
    }

    /// Gives the lines that a child wrote, and one more if it failed. They go through a file with no
    /// name, because libraries print to stdout.
    fn child(
        &self,
        subcommand: &str,
        arguments: &[String],
        input: &str,
        silence: Duration,
    ) -> Result<String> {
        let scratch = || tempfile::tempfile().context("cannot make a file; check TMPDIR");
        let (mut stdin, mut output) = (scratch()?, scratch()?);
        stdin.write_all(input.as_bytes()).and_then(|()| stdin.rewind())?;
        let mut command = Command::new(std::env::current_exe()?);
        let path = format!("/proc/{}/fd/{}", std::process::id(), output.as_raw_fd());
        command.arg(subcommand).arg(path);
        command.args(arguments).stdin(Stdio::from(stdin));
        command.envs(self.options.variables());
        // SAFETY: between fork and exec the closure only makes a system call.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let mut child = command.spawn().context("cannot start a PE")?;
        let was_stuck = falls_silent(&mut child, &output, silence)?;
        if was_stuck {
            child.kill()?;
        }
        let status = child.wait()?;

        let mut lines = String::new();
        output.read_to_string(&mut lines)?;
        if was_stuck {
            lines += &format!("{ERROR}PE {} was {}\n", self.launch.rank(), stuck(silence));
        } else if !status.success() {
            lines += &format!("{ERROR}PE {} ended with {status}\n", self.launch.rank());
        }
        Ok(lines)
    }
}

/// Waits until `child` exits, or its `output` has not grown for `limit`.
fn falls_silent(child: &mut Child, output: &File, limit: Duration) -> io::Result<bool> {
    let (mut written, mut since) = (0, Instant::now());
    while child.try_wait()?.is_none() {
        let length = output.metadata()?.len();
        if length > written {
            (written, since) = (length, Instant::now());
        } else if since.elapsed() > limit {
            return Ok(true);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(false)
}

fn first_error(lines: &str) -> Option<String> {
    lines.lines().find_map(|line| line.strip_prefix(ERROR)).map(|text| text.replace('\t', "\n"))
}

/// Writes what all ranks have on their stdin, in rank order.
pub fn gather(output: &Path) -> Result<ExitCode> {
    let mine = io::read_to_string(io::stdin())?.into_bytes();
    let mut settings = super::settings()?;
    // A rank that crashed is here long before one that waits for it.
    settings.timeout *= TIMEOUTS_PER_CASE + 1;
    match anyshmem::run_with(&settings, |pe| concatenate(pe, &mine)) {
        Ok(all) => append(output, &all.concat()).map(|()| ExitCode::SUCCESS),
        Err(error) => {
            let why = error.to_string().replace('\n', "\t");
            let line = format!("{ERROR}cannot gather the PEs' verdicts: {why}\n");
            append(output, line.as_bytes()).map(|()| ExitCode::FAILURE)
        }
    }
}

fn concatenate(pe: &Pe, mine: &[u8]) -> anyshmem::Result<Vec<u8>> {
    let longest = pe.all_gather(pe.world(), &[mine.len()])?.into_iter().max().unwrap_or(0);
    let mut padded = mine.to_vec();
    padded.resize(longest, b'\n');
    pe.all_gather(pe.world(), &padded)
}

fn append(path: &Path, bytes: &[u8]) -> Result<()> {
    let written = File::options().append(true).open(path).and_then(|mut it| it.write_all(bytes));
    written.with_context(|| format!("cannot write {}", path.display()))
}
