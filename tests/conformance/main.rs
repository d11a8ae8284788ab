//! The conformance suite on the mock and on an outside backend, and the suite's own ability to fail.

#![cfg(feature = "mock")]

mod altered;
mod broken;
#[path = "../kernels/compiler.rs"]
mod compiler;
mod mock;
mod outsider;
mod programs;

use std::time::Duration;

use anyshmem::{AnyShmem, Settings};
use shmem_conformance::{Options, Report, Suite, Verdict};

fn settings(backend: &str, pes: usize) -> Settings {
    let mut settings = Settings::default();
    (settings.backend, settings.pes) = (Some(backend.into()), pes);
    settings.timeout = Duration::from_secs(60);
    settings
}

fn run(settings: &Settings, full: bool, is_wanted: impl Fn(&str) -> bool) -> Report {
    let mut options = Options::default();
    (options.full, options.short_timeout) = (full, Duration::from_secs(1));
    options.seed = settings.pes as u64;
    Suite::<AnyShmem>::new(options).only(is_wanted).run(
        settings,
        |settings, main| anyshmem::run_with(settings, main).map(drop),
        |outcome| println!("{outcome}"),
    )
}

/// Nothing failed, and nothing was skipped but for want of PEs or of a way to run kernels.
#[track_caller]
fn assert_clean(report: &Report, n_pes: usize) {
    assert!(report.failed() == 0 && report.passed() > 0, "at {n_pes} PEs:\n{report}");
    for outcome in &report.outcomes {
        if let Verdict::Skipped(reason) = &outcome.verdict {
            let wants_more_pes =
                (n_pes + 1..=3).any(|least| *reason == format!("needs {least} PEs"));
            let wants_kernels = reason == "the backend says that kernel is missing";
            assert!(wants_more_pes || wants_kernels, "{outcome}");
        }
    }
}
