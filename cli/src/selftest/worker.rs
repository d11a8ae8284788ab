//! One PE of a selftest. It sends lines to its parent through a pipe.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use anyshmem::{Operation, Pe};
use shmem_conformance::Job;

/// Starts the line that says what is being tested.
pub(super) const HEADING: &str = "heading: ";
/// Starts the line that says why a PE gave up. Any other line is a record of the suite.
pub(super) const ERROR: &str = "error: ";

/// A pipe takes this much in one piece, whatever else is written to it.
const LONGEST_LINE: usize = 4000;

/// How many times `SHMEM_TIMEOUT` a case may last. That setting ends waits for a peer, but not a
/// call that is stuck in a driver.
pub(super) const TIMEOUTS_PER_CASE: u32 = 6;
const TIMEOUTS_PER_FULL_CASE: u32 = 60;

/// How long a PE may send nothing before its parent kills it.
pub(super) fn longest_silence(job: &Job) -> Result<Duration> {
    let timeouts = if job.options().full { TIMEOUTS_PER_FULL_CASE } else { TIMEOUTS_PER_CASE };
    Ok(super::settings()?.timeout * timeouts)
}

pub(super) fn stuck(silence: Duration) -> String {
    format!("stuck for {silence:?}; if the machine is only slow, raise SHMEM_TIMEOUT")
}

pub fn work(pipe: &Path, job: &Job) -> Result<ExitCode> {
    let opened = File::options().write(true).open(pipe);
    let pipe = opened.with_context(|| format!("cannot open {}", pipe.display()))?;
    let ended = job.run(
        &super::settings()?,
        |settings, main| {
            let main = |pe: &Pe| {
                send(&pipe, &format!("{HEADING}{}", describe(pe, job)));
                main(pe)
            };
            anyshmem::run_with(settings, main).map(drop)
        },
        &|record| send(&pipe, &record.to_string()),
    );
    if let Err(error) = &ended {
        send(&pipe, &format!("{ERROR}{error}"));
    }
    Ok(if ended.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn describe(pe: &Pe, job: &Job) -> String {
    format!(
        "testing {} on {} with -n {} --seed {} (collectives {}, peer access {})",
        pe.backend_name(),
        // Without its number, which differs between the PEs.
        format!("{:?}", pe.device()).split('(').next().unwrap_or_default(),
        pe.n_pes(),
        job.options().seed,
        pe.supports(Operation::AllReduce),
        pe.supports(Operation::PeerAccess),
    )
}

/// If the parent has gone, the launcher's death signal ends this process anyway.
fn send(mut pipe: &File, line: &str) {
    let line = String::from_utf8_lossy(&line.as_bytes()[..line.len().min(LONGEST_LINE)]);
    let _ = pipe.write_all(format!("{}\n", line.replace('\n', "\t")).as_bytes());
}
