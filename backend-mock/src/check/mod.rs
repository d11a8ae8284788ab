//! The checking engine: it runs a program under a seeded scheduler, and reports what could go wrong on
//! a real network. `docs/testing.md` states its rules.

mod backend;
pub mod binding;
mod builder;
mod control;
mod engine;
mod memory;
#[forbid(unsafe_code)]
mod model;
#[forbid(unsafe_code)]
mod report;
mod source;
mod stream;
mod threads;
mod trace;
mod worker;

use std::time::Duration;

use shmem_api::backend::Provider;
use shmem_api::{Operation, Result, Settings, Support};

pub use self::backend::CheckShmem;
pub use self::builder::{Builder, Checker, run};
use self::engine::Engine;
pub use self::report::{Report, ReportKind};
use crate::support::support;

const NAME: &str = "check";

/// What a run needs beyond its settings and its seed.
#[derive(Clone, Debug)]
struct Options {
    poll_limit: u64,
    call_limit: u64,
    wall_limit: Duration,
    failed_allocations: Vec<u64>,
    /// A PE, and the number of the call that it does not live to make.
    kills: Vec<(usize, u64)>,
    /// Whether to print what explains a PE's own error, because nobody will ask for the report.
    prints_causes: bool,
    /// Whether to look for the program's threads from the start, and not only once one has called.
    expects_threads: bool,
    /// Whether a binding runs the PEs. It names their threads and their private memory, and can leave a thread behind.
    is_bound: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            poll_limit: 100_000,
            call_limit: 2_000_000,
            wall_limit: Duration::from_secs(60),
            failed_allocations: Vec::new(),
            kills: Vec::new(),
            prints_causes: false,
            expects_threads: false,
            is_bound: false,
        }
    }
}

/// Starts the checking engine for an ordinary program, on the one schedule of `SHMEM_SEED` (0 if
/// unset). A report ends the world, and is the text of the error that every call then returns.
/// Detection never picks it.
#[derive(Clone, Copy, Debug)]
pub struct Check;

impl Provider for Check {
    type Backend = CheckShmem;

    fn name(&self) -> &'static str {
        NAME
    }

    fn supports(&self, operation: Operation, all_mapped: bool) -> Option<Support> {
        Some(support(operation, all_mapped))
    }

    fn probe(&self, settings: &Settings) -> Result<String> {
        Ok(format!("the checking engine on the CPU, with seed {}", settings.seed.unwrap_or(0)))
    }

    fn start(&self, settings: &Settings) -> Result<Vec<CheckShmem>> {
        let defaults = Options::default();
        let wall_limit = defaults.wall_limit.max(settings.timeout);
        let options = Options { call_limit: u64::MAX, wall_limit, prints_causes: true, ..defaults };
        Ok(CheckShmem::all(&Engine::start(settings, options, settings.seed.unwrap_or(0))?))
    }
}
