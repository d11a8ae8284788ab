//! Python runs its signal handlers only on the main thread, which must therefore look for them while it waits.

use std::cell::{Cell, OnceCell};
use std::ops::ControlFlow;
use std::rc::Rc;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyshmem::dynamic::with_wait_hook;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::ShmemError;

const CHECK_SIGNALS_EVERY: Duration = Duration::from_millis(50);

thread_local! {
    // SAFETY: neither has a precondition. A thread that forks has no use for the world afterwards.
    static IS_MAIN: bool = unsafe { libc::gettid() == libc::getpid() };
    /// Whether a handler is running in the middle of [`run_here`].
    static HOLDS_UP_A_CALL: Cell<bool> = const { Cell::new(false) };
}

/// For a call that can wait for another stream.
pub fn check_no_call_is_held_up() -> PyResult<()> {
    if HOLDS_UP_A_CALL.get() {
        return Err(ShmemError::new_err(
            "a signal handler has interrupted a call, which this one could wait for; let the handler \
             raise or set a flag, and make this call afterwards",
        ));
    }
    Ok(())
}

/// Runs `work` on another thread. If a handler raises, `work` is left to end by itself.
pub fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    let (sender, outcome) = mpsc::channel();
    thread::Builder::new().name("anyshmem call".into()).spawn(move || drop(sender.send(work())))?;
    let outcome = Mutex::new(outcome);
    loop {
        match py.detach(|| outcome.lock().recv_timeout(CHECK_SIGNALS_EVERY)) {
            Ok(value) => return Ok(value),
            Err(mpsc::RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(_) => return Err(ShmemError::new_err("anyshmem panicked; see the message above")),
        }
    }
}

/// Runs `work` on this thread, which must not hold the GIL. If a handler raises, `stop` must end any wait
/// for a stream.
pub fn run_here<T>(work: impl FnOnce() -> T, stop: impl Fn(&PyErr) + 'static) -> PyResult<T> {
    if !IS_MAIN.with(|&is_main| is_main) {
        return Ok(work());
    }
    let (raised, mut last_check) = (Rc::new(OnceCell::new()), None);
    let noted = raised.clone();
    let hook = move || {
        if last_check.get_or_insert_with(Instant::now).elapsed() >= CHECK_SIGNALS_EVERY {
            let was_holding = HOLDS_UP_A_CALL.replace(true);
            let handled = Python::attach(|py| py.check_signals());
            HOLDS_UP_A_CALL.set(was_holding);
            last_check = None;
            if let Err(error) = handled {
                stop(noted.get_or_init(|| error));
            }
        }
        noted.get().map_or(ControlFlow::Continue(()), |_| ControlFlow::Break(()))
    };
    let outcome = with_wait_hook(hook, work);
    Rc::into_inner(raised).and_then(OnceCell::into_inner).map_or(Ok(outcome), Err)
}
