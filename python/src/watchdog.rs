//! A thread that notices a failure of which the program would never hear.
//!
//! A stream whose work has failed is held until the program has the error. One that only uses
//! PyTorch's own synchronization never asks.

use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyshmem::{Error, Result, Shmem};
use pyo3::Python;

use crate::world::Shared;

const WATCH_EVERY: Duration = Duration::from_millis(50);
/// Time for kernels to leave their spins, and for a call in progress to raise the error itself. It is
/// within the 0.7 s that `anyshmem run` gives a failing job.
const GRACE: Duration = Duration::from_millis(300);

/// Time for held kernels to end. Under MPS, one that outlives its process harms the GPU's other users.
pub const LAST_KERNELS: Duration = Duration::from_millis(50);

/// Passes on the launcher's news and a stream's failure, and then ends the process if it `may_exit`.
pub fn start(shared: Arc<Shared>, may_exit: bool) -> Result<()> {
    let watch = move || {
        let error = next_failure(&shared);
        if error == Error::Finished {
            return;
        }
        shared.spread(&error);
        thread::sleep(GRACE);
        if shared.is_reported.load(Relaxed) {
            return;
        }
        let what = if may_exit { "the watchdog ends" } else { "no call has raised this on" };
        let line = format!("anyshmem: {what} PE {}: {error}\n", shared.backend.rank());
        let _ = std::io::stderr().write_all(line.as_bytes());
        if may_exit {
            stop_python();
            shared.backend.note_reported();
            thread::sleep(LAST_KERNELS);
            // SAFETY: it has no precondition. Exit handlers could wait for the device or for the GIL.
            unsafe { libc::_exit(1) }
        }
    };
    thread::Builder::new().name("anyshmem watchdog".into()).spawn(watch)?;
    Ok(())
}

/// Takes the GIL for good, so that the program cannot act on what its released streams leave. A thread
/// that keeps the GIL while it waits for one must give it up before its next statement.
fn stop_python() {
    let (taken, has_been_taken) = mpsc::channel();
    let keep = move |_: Python<'_>| -> ! {
        let _ = taken.send(());
        loop {
            thread::park();
        }
    };
    let _ = thread::Builder::new().spawn(move || Python::try_attach(keep).is_some());
    let _ = has_been_taken.recv_timeout(WATCH_EVERY);
}

/// In a healthy world this calls no driver, and so cannot disturb a graph capture.
fn next_failure(shared: &Shared) -> Error {
    loop {
        if let Err(error) = shared.backend.status() {
            return error;
        }
        match shared.launch.as_ref().map_or(Ok(()), |launch| launch.check()) {
            Ok(()) => thread::sleep(WATCH_EVERY),
            Err(error) => {
                shared.backend.abandon(&error);
                return error;
            }
        }
    }
}
