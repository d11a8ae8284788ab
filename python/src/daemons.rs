//! Threads that outlive the interpreter.
//!
//! Before 3.14, an interpreter that exits ends such a thread with `pthread_exit`, wherever it next asks
//! for the GIL. Unwinding our frames or PyTorch's then aborts the process. So the thread sleeps instead,
//! as it does in later releases.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use pyo3::prelude::*;

/// Room for glibc's `_pthread_cleanup_buffer`.
type Cleanup = MaybeUninit<[usize; 4]>;

unsafe extern "C" {
    fn _pthread_cleanup_push(
        cleanup: *mut Cleanup,
        routine: extern "C" fn(*mut c_void),
        argument: *mut c_void,
    );
    fn _pthread_cleanup_pop(cleanup: *mut Cleanup, execute: c_int);
}

/// While it lives, `pthread_exit` puts this thread to sleep.
struct SleepIfEnded(*mut Cleanup);

impl SleepIfEnded {
    fn new() -> Self {
        extern "C" fn sleep(_: *mut c_void) {
            loop {
                std::thread::park();
            }
        }
        // glibc runs a cleanup that is off the thread's stack before it unwinds any frame. A destructor
        // would come after PyTorch's frames.
        let cleanup = Box::into_raw(Box::new(Cleanup::uninit()));
        // SAFETY: the room is large enough, and stays until it is popped.
        unsafe { _pthread_cleanup_push(cleanup, sleep, ptr::null_mut()) };
        Self(cleanup)
    }
}

impl Drop for SleepIfEnded {
    fn drop(&mut self) {
        // SAFETY: `new` made and pushed it on this thread, and those pushed since have been popped.
        unsafe {
            _pthread_cleanup_pop(self.0, 0);
            drop(Box::from_raw(self.0));
        }
    }
}

/// Does work that runs Python, on a thread that may be a daemon.
pub fn guarded<T>(work: impl FnOnce() -> T) -> T {
    let _guard = SleepIfEnded::new();
    work()
}

/// The first call of each thread that the package starts as a daemon.
#[pyfunction]
pub fn sleep_if_ended() {
    thread_local!(static FOR_LIFE: SleepIfEnded = SleepIfEnded::new());
    FOR_LIFE.with(|_| ());
}
