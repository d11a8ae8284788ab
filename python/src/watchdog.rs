//! A thread that notices a failure of which the program would never hear.
//!
//! A stream whose work has failed is held until the program has the error. One that only uses
//! PyTorch's own synchronization never asks.

use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyshmem::dynamic::Watchdog;
use anyshmem::{Error, Result, Shmem, warnings};
use pyo3::Python;

use crate::world::Shared;

const WAIT_FOR_GIL: Duration = Duration::from_millis(50);
/// Time for kernels to leave their spins, and for a call in progress to raise the error itself. It is
/// within the 0.7 s that `anyshmem run` gives a failing job.
const GRACE: Duration = Duration::from_millis(300);

/// Time for held kernels to end. Under MPS, one that outlives its process harms the GPU's other users.
pub const LAST_KERNELS: Duration = Duration::from_millis(50);

/// The thread ends with the world, and then ends the process too if it `may_exit`.
pub fn start(shared: Arc<Shared>, may_exit: bool) -> Result<()> {
    let (backend, launch) = (shared.backend.clone(), shared.launch.clone());
    let is_healthy =
        move || shared.status().map_err(|error| end(&shared, &error, may_exit)).is_ok();
    Watchdog::start(backend, launch, is_healthy).map(std::mem::forget)
}

fn end(shared: &Shared, error: &Error, may_exit: bool) {
    if *error == Error::Finished {
        return;
    }
    shared.spread(error);
    thread::sleep(GRACE);
    if shared.is_reported.load(Relaxed) {
        return;
    }
    let rank = shared.backend.rank();
    if !may_exit {
        return warnings::warn(format_args!("no call has raised this on PE {rank}: {error}"));
    }
    let line = format!("anyshmem: the watchdog ends PE {rank}: {error}\n");
    let _ = std::io::stderr().write_all(line.as_bytes());
    stop_python();
    shared.backend.note_reported();
    thread::sleep(LAST_KERNELS);
    // SAFETY: it has no precondition. Exit handlers could wait for the device or for the GIL.
    unsafe { libc::_exit(1) }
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
    let _ = has_been_taken.recv_timeout(WAIT_FOR_GIL);
}
