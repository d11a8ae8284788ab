//! NVSHMEM answers many failures by calling `exit`, so no error can carry our advice.

use std::cell::Cell;
use std::ffi::c_int;
use std::io::Write;

use shmem_api::{Error, Result};

use super::variables::is_on;

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
}

thread_local! {
    /// Exit handlers run on the thread that exits. With no destructor, this is still there for them.
    static CALL: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// Makes an exit from [`inside`] a call say so.
pub fn explain_from_now_on() {
    extern "C" fn explain() {
        if let Some(call) = CALL.get() {
            let line = format!("anyshmem: NVSHMEM ended the process in {call}; {}\n", advice());
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }
    atexit(explain);
}

#[inline]
pub fn inside<T>(call: &'static str, work: impl FnOnce() -> T) -> T {
    let outer = CALL.replace(Some(call));
    let result = work();
    CALL.set(outer);
    result
}

/// Turns the status of a call that did return into a result.
pub fn check(call: &'static str, status: c_int) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    Err(Error::Vendor { call, message: format!("status {status}; {}", advice()) })
}

/// GPUs claim multicast even where the fabric manager, or a virtual machine, cannot set it up.
pub fn advice() -> &'static str {
    match is_on("NVSHMEM_DISABLE_NVLS") {
        true => "NVSHMEM_DEBUG=INFO shows more",
        false => {
            "if NVSHMEM's own message mentions multicast or NVLS, set NVSHMEM_DISABLE_NVLS=1; \
             NVSHMEM_DEBUG=INFO shows more"
        }
    }
}
