//! `anyshmem selftest`.

mod checked;
mod joined;
mod processes;
mod worker;

use std::fmt::Display;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use anyshmem::{AnyShmem, Settings};
use shmem_api::internal::variables::is_chosen;
use shmem_conformance::Suite;

use crate::arguments;
use crate::launcher::{Options, check_size, job_to_join};
pub use joined::gather;
pub use worker::work;

/// Nothing in the suite waits long for a peer, so a hang need not last the usual ten minutes.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    size: arguments::JobSize,

    /// Also run the long and large cases; with --backend check, under 100 schedules
    #[arg(long)]
    full: bool,

    /// The seed of all random data
    #[arg(long, default_value_t = shmem_conformance::Options::default().seed, value_parser = seed)]
    seed: u64,

    /// Print the cases' names, and run nothing
    #[arg(long)]
    list: bool,

    #[command(flatten)]
    options: Options,

    /// Run only the cases whose names contain one of these
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
}

fn seed(text: &str) -> Result<u64, &'static str> {
    shmem_api::internal::parse_number(text).ok_or("expected a whole number")
}

pub fn main(Args { size, full, seed, list, options, filters }: Args) -> Result<ExitCode> {
    let mut wanted = shmem_conformance::Options::default();
    (wanted.full, wanted.seed) = (full, seed);
    wanted.short_timeout = short_timeout(settings()?.timeout);
    let suite = Suite::<AnyShmem>::new(wanted);
    for filter in &filters {
        let is_known = suite.names().any(|name| name.contains(filter));
        ensure!(is_known, "no case has {filter:?} in its name; --list shows the names");
    }
    let suite = suite.only(|name| filters.is_empty() || filters.iter().any(|it| name.contains(it)));
    if list {
        suite.names().for_each(print);
        return Ok(ExitCode::SUCCESS);
    }

    let launch = job_to_join(size.n_pes)?;
    let n_pes = size.n_pes.or(launch.as_ref().map(|launch| launch.n_pes())).unwrap_or(2);
    let report = if checked::is_wanted(options.backend.as_deref())? {
        checked::run(&suite, n_pes, full, options.over(settings()?))?
    } else if let Some(launch) = launch {
        check_size(&launch, n_pes)?;
        let report = joined::run(&suite, &launch, &options);
        // Rank 0 speaks for all, unless a failure may have kept this rank's news from it.
        if launch.rank() != 0 && report.failed() == 0 {
            return Ok(ExitCode::SUCCESS);
        }
        report
    } else {
        processes::run(&suite, n_pes, options)?
    };
    crate::show(&format!("\n{report}\n")).context("cannot write the report")?;
    ensure!(!report.outcomes.is_empty(), "no case ran, because those that match need --full");
    Ok(if report.failed() == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn settings() -> anyshmem::Result<Settings> {
    let mut settings = Settings::from_env()?;
    if !is_chosen("SHMEM_TIMEOUT") {
        settings.timeout = DEFAULT_TIMEOUT;
    }
    Ok(settings)
}

/// The timeout that some cases wait out. Their worlds must start within it, so on a slow machine it
/// has to grow with `SHMEM_TIMEOUT`.
fn short_timeout(timeout: Duration) -> Duration {
    let least = shmem_conformance::Options::default().short_timeout;
    (timeout / 10).clamp(least, Duration::from_secs(60))
}

/// Writes one line to stdout, in one piece. Unlike `println!`, it survives a closed pipe.
fn print(line: impl Display) {
    let _ = crate::show(&format!("{line}\n"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_longer_timeout_gives_every_world_longer_to_start() {
        let short = |seconds| short_timeout(Duration::from_secs(seconds)).as_secs();
        assert_eq!([20, 200, 86_400].map(short), [5, 20, 60]);
    }
}
