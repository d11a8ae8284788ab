//! Whole jobs, with this program as the PEs. It has its own `main` so that a PE starts with one thread.
//!
//! The ignored tests need root, Open MPI, MPICH and torchrun; `.ci/clusters` runs them.

mod by_hand;
mod clusters;
#[path = "../../../tests/kernels/compiler.rs"]
mod compiler;
mod failures;
mod heavy;
mod job;
mod limits;
mod programs;
mod watching;
mod wrong_size;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

/// Lists a module's tests.
macro_rules! trials {
    ($($test:ident,)*) => {
        [$(
            libtest_mimic::Trial::test(stringify!($test), || Ok($test()))
        ),*]
    };
}
use trials;

fn main() -> ExitCode {
    let words: Vec<_> = std::env::args().skip(1).collect();
    if let [first, program @ ..] = &words[..]
        && first == "pe"
    {
        return programs::main(&program.iter().map(String::as_str).collect::<Vec<_>>());
    }
    let needs_cluster =
        |trial: Trial| trial.with_ignored_flag(true).with_kind("needs root and MPI");
    let mut trials = [
        by_hand::trials(),
        failures::trials(),
        limits::trials(),
        watching::trials(),
        wrong_size::trials(),
    ]
    .into_iter()
    .flatten()
    .collect::<Vec<_>>();
    trials.extend(clusters::trials().into_iter().map(needs_cluster));

    // Some tests hold a job to a deadline, which their neighbours' PEs must not make it miss.
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(1);
    libtest_mimic::run(&arguments, trials).exit_code()
}
