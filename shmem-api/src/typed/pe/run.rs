//! Running one closure on the PEs that this process holds.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::thread;

use parking_lot::Mutex;

use crate::error::text_of;
use crate::{Error, Pe, Result, Settings, Shmem};

/// As much as a main thread usually has, so that a PE behaves alike as a thread and as a process.
const STACK: usize = 8 << 20;

/// Runs `program` on each of `backends`, as threads if there are several, and gives the results in
/// the same order. Programs usually leave this to `anyshmem::run`.
///
/// PEs that return `Ok` finish together.
///
/// # Errors
/// An error or panic on one PE ends all of them. That first error is returned, and not the
/// [`Error::PeerFailed`] that it causes elsewhere in this process.
#[track_caller]
pub fn run<B: Shmem, T: Send>(
    backends: Vec<B>,
    settings: &Settings,
    program: impl Fn(&Pe<B>) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let errors = Mutex::new(Vec::new());
    let run_pe = |backend| {
        let noted = |error: &Error| errors.lock().push(error.clone());
        let pe = Pe::start(backend, settings).inspect_err(noted).ok()?;
        let outcome = catch_unwind(AssertUnwindSafe(|| program(&pe))).unwrap_or_else(|panic| {
            Err(Error::Panicked { pe: pe.rank(), message: text_of(&*panic) })
        });
        let value = outcome.inspect_err(noted).inspect_err(|error| pe.abort(error)).ok()?;
        pe.finish().inspect_err(noted).ok().map(|()| value)
    };
    let results = if backends.len() == 1 {
        backends.into_iter().map(run_pe).collect()
    } else {
        on_threads(backends, run_pe)?
    };

    let errors = errors.into_inner();
    match errors.iter().find(|error| !matches!(error, Error::PeerFailed { .. })).or(errors.first())
    {
        Some(error) => Err(error.clone()),
        None => Ok(results.into_iter().flatten().collect()),
    }
}

fn on_threads<B: Shmem, T: Send>(
    backends: Vec<B>,
    run_pe: impl Fn(B) -> Option<T> + Sync,
) -> Result<Vec<Option<T>>> {
    // No PE starts until all have a thread, or it could wait for one that never will.
    let all_spawned = OnceLock::new();
    let (count, all_spawned, run_pe) = (backends.len(), &all_spawned, &run_pe);
    thread::scope(|scope| {
        let spawn = |backend: B| {
            let builder =
                thread::Builder::new().name(format!("PE {}", backend.rank())).stack_size(STACK);
            builder.spawn_scoped(
                scope,
                move || if *all_spawned.wait() { run_pe(backend) } else { None },
            )
        };
        let threads: std::io::Result<Vec<_>> = backends.into_iter().map(spawn).collect();
        all_spawned.get_or_init(|| threads.is_ok());
        let threads = threads.map_err(|error| Error::Launch {
            reason: format!("the system has no threads for {count} PEs ({error}); lower SHMEM_PES"),
        })?;
        let join = |thread: thread::ScopedJoinHandle<_>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        Ok(threads.into_iter().map(join).collect())
    })
}
