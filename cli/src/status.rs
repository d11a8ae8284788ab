//! `anyshmem status`.

use std::process::ExitCode;

use anyhow::{Result, bail};
use shmem_api::watch::status::jobs;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A process of the job: a PE, or the launcher [default: all of your jobs on this host]
    #[arg(value_name = "PID")]
    process: Option<u32>,
}

/// A process, its parent, and so on.
fn ancestry(process: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(process), |process| {
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    })
}

pub fn main(Args { process }: Args) -> Result<ExitCode> {
    let mut jobs = jobs();
    if let Some(wanted) = process {
        jobs.retain(|job| job.processes().flat_map(ancestry).any(|process| process == wanted));
    }
    if jobs.is_empty() {
        let below =
            process.map(|process| format!(" in or below process {process}")).unwrap_or_default();
        bail!(
            "this user has no job on this host{below}; a job shows once all its PEs have joined, so ask \
             again then, as its user and on one of its hosts"
        );
    }
    crate::show(&Vec::from_iter(jobs.iter().map(ToString::to_string)).join("\n"))?;
    Ok(ExitCode::SUCCESS)
}
