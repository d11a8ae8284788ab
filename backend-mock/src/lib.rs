//! anyshmem's CPU backend: SHMEM programs with no GPU.
//!
//! It has two engines. [`Mock`] is the fast one, with real parallelism. The checking one runs a test
//! under many schedules and reports races, deadlocks and mismatched collectives: start with [`run`].
//! A library that depends on `shmem-api` alone needs only this crate as a dev-dependency.

mod check;
mod fast;
mod runner;
mod support;

pub use check::{Builder, Check, CheckShmem, Checker, Report, ReportKind, binding, run};
pub use fast::{Mock, MockShmem, SharedMemory};
