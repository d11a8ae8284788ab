//! The libraries' warnings, as records of Python's logger `anyshmem`.

use std::io::Write;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use pyo3::prelude::*;

use crate::daemons::guarded;

/// After this, the GIL's holder may be waiting for the call that warns.
const WAIT_FOR_GIL: Duration = Duration::from_millis(500);

/// Logs on another thread, because this one may hold a lock that Python's handlers or finalizers need.
pub fn log(text: &str) {
    let (line, (done, logged)) = (format!("anyshmem: {text}"), mpsc::channel());
    let record = line.clone();
    let emit = move |py: Python<'_>| -> PyResult<()> {
        let logger = py.import("logging")?.call_method1("getLogger", ("anyshmem",))?;
        logger.call_method1("warning", (record,))?;
        let _ = done.send(());
        Ok(())
    };
    let _ = thread::Builder::new().spawn(move || guarded(|| Python::try_attach(emit).is_some()));
    if logged.recv_timeout(WAIT_FOR_GIL).is_err() {
        // The interpreter is gone or stuck, and the warning may be all that says why.
        let _ = std::io::stderr().write_all((line + "\n").as_bytes());
    }
}
