//! One suite of cases that gives every backend the same meaning.
//!
//! A backend whose PEs can be threads runs it in a test:
//!
//! ```
//! use shmem_api::{Settings, backend::Provider};
//! use shmem_backend_mock::Mock as MyProvider;
//! use shmem_conformance::{Options, Suite};
//!
//! let suite = Suite::new(Options::default()).only(|name| name.starts_with("atomics::"));
//! let report = suite.run(
//!     &Settings::default(),
//!     |settings, main| shmem_api::run(MyProvider.start(settings)?, settings, main).map(drop),
//!     |outcome| println!("{outcome}"),
//! );
//! assert!(report.passed() > 0 && report.failed() == 0, "{report}");
//! ```
//!
//! One whose PEs are processes uses [`Suite::run_jobs`] in the parent and [`Job::run`] in each PE.

mod arena;
mod batch;
mod case;
mod cases;
#[cfg(doctest)]
mod compile_fail;
mod job;
mod norm;
mod numbers;
mod program;
mod record;
mod report;
mod suite;
mod tester;

pub use job::{Job, Options, PeMain};
pub use program::Program;
pub use record::Record;
pub use report::{Outcome, Report, Verdict};
pub use suite::{JobEnd, Suite};
