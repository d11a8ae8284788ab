//! Runs the suite under the checking engine, whose PEs are threads of this process.

use std::thread;

use anyhow::Result;
use anyshmem::{AnyShmem, Settings};
use shmem_conformance::{Outcome, Report, Suite};

use super::print;
use super::processes::joined;

const NAME: &str = "check";

/// One schedule of each of the engine's strategies.
const SEEDS: u64 = 4;
const FULL_SEEDS: u64 = 100;

/// Each schedule has heaps of its own, and the large cases fill them.
const MOST_AT_ONCE: usize = 4;

/// Whether `--backend`, or else `SHMEM_BACKEND`, names the checking engine.
pub(super) fn is_wanted(backend: Option<&str>) -> Result<bool> {
    let name = backend.map(String::from).or(Settings::from_env()?.backend);
    Ok(name.is_some_and(|name| name.trim().eq_ignore_ascii_case(NAME)))
}

/// Gives the report of the first schedule that has a failure, or else of the last.
pub(super) fn run(
    suite: &Suite<AnyShmem>,
    n_pes: usize,
    full: bool,
    mut settings: Settings,
) -> Result<Report> {
    (settings.backend, settings.pes) = (Some(NAME.into()), n_pes);
    anyshmem::select(&settings)?;
    let seeds: Vec<_> = match settings.seed {
        Some(seed) => vec![seed],
        None => (0..if full { FULL_SEEDS } else { SEEDS }).collect(),
    };
    print(format_args!("testing {NAME} with -n {n_pes}, under {} schedules", seeds.len()));

    let run_seed = |seed| {
        let mut settings = settings.clone();
        settings.seed = Some(seed);
        let log = |outcome: &Outcome| {
            if seed == seeds[0] {
                print(outcome);
            }
        };
        suite.run(&settings, |settings, main| anyshmem::run_with(settings, main).map(drop), log)
    };
    // A checked world keeps only one core busy.
    let cores = thread::available_parallelism().map_or(1, usize::from).min(MOST_AT_ONCE);
    let mut last = Report::default();
    for batch in seeds.chunks(cores) {
        let reports: Vec<_> = thread::scope(|scope| {
            let runs: Vec<_> =
                batch.iter().map(|&seed| scope.spawn(move || run_seed(seed))).collect();
            runs.into_iter().map(joined).collect()
        });
        for (seed, report) in batch.iter().zip(reports) {
            let (passed, failed) = (report.passed(), report.failed());
            print(format_args!("SHMEM_SEED={seed}: {passed} passed, {failed} failed"));
            if failed > 0 {
                return Ok(report);
            }
            last = report;
        }
    }
    Ok(last)
}
