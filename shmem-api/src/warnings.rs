//! What the libraries have to say when a call succeeds, but not as well as it could.
//!
//! By default each warning is a line on standard error. What a process says as it is ended is no
//! warning, and always goes there.
//!
//! ```
//! use shmem_api::warnings;
//!
//! let (sender, received) = std::sync::mpsc::channel();
//! warnings::set_handler(move |text| drop(sender.send(text.to_owned())));
//! warnings::warn("PEs share a GPU");
//! assert_eq!(received.try_recv().as_deref(), Ok("PEs share a GPU"));
//!
//! warnings::set_handler(|_| {}); // silence
//! warnings::warn("PEs share a GPU");
//! assert!(received.try_recv().is_err());
//! ```

use std::fmt::Display;
use std::io::{Write, stderr};
use std::sync::Arc;

use parking_lot::Mutex;

type Handler = Arc<dyn Fn(&str) + Send + Sync>;

static HANDLER: Mutex<Option<Handler>> = Mutex::new(None);

/// Gives this process's later warnings to `handler`. It runs inside the call that warns, on any thread,
/// so it must make no SHMEM call.
pub fn set_handler(handler: impl Fn(&str) + Send + Sync + 'static) {
    // The old one is dropped outside the lock, because what it owns may warn as it goes.
    let _old = HANDLER.lock().replace(Arc::new(handler));
}

/// Warns the program. The text should name the cause and the fix.
pub fn warn(text: impl Display) {
    let handler = HANDLER.lock().clone();
    match handler {
        Some(handler) => handler(&text.to_string()),
        // One write, so that the lines of several PEs do not mix.
        None => drop(stderr().write_all(format!("anyshmem: {text}\n").as_bytes())),
    }
}
