//! What the conformance suite cannot reach from inside one world: starting, embedding, other
//! worlds, threads and resources. All of it runs on the mock.

#![cfg(feature = "mock")]

mod any_memory;
mod dlpack;
mod embedding;
mod faults;
mod handles;
mod process;
mod reclaiming;
mod resources;
mod starting;
mod tracing;

use std::sync::RwLock;
use std::time::Duration;

use anyshmem::{Pe, Result, Settings};

/// The test that swamps the machine writes, and those that have short timeouts read.
static CORES: RwLock<()> = RwLock::new(());

fn mock(pes: usize) -> Settings {
    let mut settings = Settings::default();
    (settings.backend, settings.pes) = (Some("mock".into()), pes);
    settings.timeout = Duration::from_secs(60);
    settings
}

#[track_caller]
fn run<T: Send>(pes: usize, program: impl Fn(&Pe) -> Result<T> + Sync) -> Vec<T> {
    anyshmem::run_with(&mock(pes), program).unwrap()
}

/// Checks that a result is an error that matches a pattern, and whose message has these words.
macro_rules! assert_error {
    ($result:expr, $pattern:pat $(if $guard:expr)? $(, $word:expr)*) => {{
        let Err(error) = $result else { panic!("{} succeeded", stringify!($result)) };
        assert!(matches!(error, $pattern $(if $guard)?), "{error}");
        $(assert!(error.to_string().contains($word), "{error}");)*
    }};
}
use assert_error;
