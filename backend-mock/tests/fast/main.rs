//! The fast engine, where it differs from other backends: its queues, and teams of many PEs.

mod host_collectives;
mod large_teams;
mod pairs;
mod queues;

use std::sync::Mutex;
use std::time::Duration;

use shmem_api::backend::Provider;
use shmem_api::{Error, Result, Settings};
use shmem_backend_mock::{Mock, MockShmem};

type Pe = shmem_api::Pe<MockShmem>;

fn settings(pes: usize) -> Settings {
    let mut settings = Settings::default();
    (settings.pes, settings.timeout) = (pes, Duration::from_secs(60));
    settings
}

fn run(settings: &Settings, program: impl Fn(&Pe) -> Result<()> + Sync) -> Result<()> {
    shmem_api::run(Mock.start(settings)?, settings, program).map(drop)
}

/// What every PE's program returns, none of which may be a success.
fn errors(settings: &Settings, program: impl Fn(&Pe) -> Result<()> + Sync) -> Vec<Error> {
    let errors = Mutex::new(Vec::new());
    let keep = |error: &Error| errors.lock().unwrap().push(error.clone());
    run(settings, |pe| program(pe).inspect_err(keep)).unwrap_err();
    errors.into_inner().unwrap()
}

#[track_caller]
fn assert_has(error: &Error, phrase: &str) {
    assert!(error.to_string().contains(phrase), "{phrase:?} is not in: {error}");
}
