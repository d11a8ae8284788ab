//! The checking engine, as its users meet it. Each fault has a program and a corrected twin.

mod any_memory;
mod collectives;
mod failures;
mod idioms;
mod messages;
mod model;
mod options;
mod progress;
mod races;
mod sized;
mod threads;

use std::time::Duration;

use shmem_api::Result;
use shmem_backend_mock::{CheckShmem, Checker, Report, ReportKind};

type Pe = shmem_api::Pe<CheckShmem>;

const FOREVER: Duration = Duration::MAX;

/// Runs `program` with `fixed` true, which must pass, and false, which must give a report of `kind`
/// that has all of `phrases` and that its seed replays.
#[track_caller]
fn caught(
    n_pes: usize,
    kind: ReportKind,
    phrases: &[&str],
    program: impl Fn(&Pe, bool) -> Result<()> + Sync,
) -> Report {
    let checker = || Checker::new(n_pes).poll_limit(2_000);
    checker().run(|pe| program(pe, true));
    let report = checker().try_run(|pe| program(pe, false)).expect_err("the fault was missed");
    println!("{report}\n");
    assert_eq!(report.kind(), kind);
    let (text, seed) = (report.to_string(), report.seed().unwrap());
    for phrase in phrases.iter().copied().chain([&*format!("SHMEM_SEED={seed}")]) {
        assert!(text.contains(phrase), "the report lacks {phrase:?}");
    }
    assert!(!text.contains("/src/"), "the report shows a line that is not the user's");
    let replayed = checker().seeds(seed..seed + 1).try_run(|pe| program(pe, false));
    assert_eq!(replayed.unwrap_err().to_string(), text);
    report
}
