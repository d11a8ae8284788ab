//! Ending the world as the process exits.
//!
//! Python's exit handlers cannot see the exit status, so they cannot tell `sys.exit(1)` from success. A
//! failing PE that entered the collective finish would leave its peers waiting for the whole timeout.
//! glibc's handlers are told the status, and run once the interpreter has gone.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use anyshmem::{Error, Result, Shmem};

use crate::streams::ThreadId;
use crate::world::Shared;

unsafe extern "C" {
    fn on_exit(handler: unsafe extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

struct Ending {
    shared: Arc<Shared>,
    /// The last exception that the interpreter printed.
    uncaught: Option<String>,
    daemons: Vec<ThreadId>,
}

/// Finishes the world if the process exits with status 0, and otherwise fails it.
pub fn arrange(
    shared: Arc<Shared>,
    uncaught: Option<String>,
    daemons: Vec<ThreadId>,
) -> Result<()> {
    let ending = Box::into_raw(Box::new(Ending { shared, uncaught, daemons }));
    // SAFETY: the handler takes the box back, once. Python never unloads an extension.
    match unsafe { on_exit(end, ending.cast()) } {
        0 => Ok(()),
        _ => Err(Error::other("there is no room for an exit handler; call anyshmem.finalize()")),
    }
}

unsafe extern "C" fn end(status: c_int, ending: *mut c_void) {
    // SAFETY: `arrange` gave this box up.
    let Ending { shared, uncaught, daemons } = *unsafe { Box::from_raw(ending.cast::<Ending>()) };
    let rank = shared.backend.rank();
    shared.is_reported.store(true, Relaxed);
    let work = move || match status {
        0 => {
            // No line of the program makes this call.
            let _line = anyshmem::dynamic::on_behalf_of("");
            shared.finish(&daemons)
        }
        _ => {
            let why = uncaught.unwrap_or_else(|| format!("it exited with status {status}"));
            shared.fail(&Error::other(why));
            Ok(())
        }
    };
    // This thread's thread-locals are destroyed already.
    let ended = thread::Builder::new().spawn(work).map_err(Error::from).and_then(|worker| {
        worker.join().unwrap_or_else(|_| Err(Error::other("anyshmem panicked")))
    });
    if let (0, Err(error)) = (status, ended) {
        let line = format!("anyshmem: PE {rank} could not finalize: {error}\n");
        let _ = std::io::stderr().write_all(line.as_bytes());
        // SAFETY: neither has a precondition. Returning would leave the exit status at 0.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(1)
        }
    }
}
