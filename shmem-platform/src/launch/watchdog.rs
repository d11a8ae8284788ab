//! Passing the launcher's news on to a backend.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use shmem_api::{Result, Shmem};

use super::Launch;

/// Well within the grace that `anyshmem run` gives between announcing the end and sending signals.
const WATCH_EVERY: Duration = Duration::from_millis(50);

/// A thread that ends a PE's waits once its launcher is ending the job. A PE that crashed told nobody,
/// and its peers' kernels must not be killed while they spin.
///
/// In a healthy world it calls no driver, and so cannot disturb a graph capture.
#[derive(Debug)]
#[must_use = "dropping it ends the thread"]
pub struct Watchdog(Sender<()>, Option<JoinHandle<()>>);

impl Watchdog {
    /// Starts the thread. After each look it calls `goes_on`, and ends if that gives false.
    ///
    /// # Errors
    /// The system has no thread to give.
    pub fn start(
        backend: Arc<impl Shmem>,
        launch: Option<Launch>,
        mut goes_on: impl FnMut() -> bool + Send + 'static,
    ) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let watch = move || {
            while stopped.recv_timeout(WATCH_EVERY) == Err(RecvTimeoutError::Timeout) {
                if let Some(Err(error)) = launch.as_ref().map(Launch::check)
                    && backend.status().is_ok()
                {
                    backend.abandon(&error);
                }
                if !goes_on() {
                    return;
                }
            }
        };
        Ok(Self(stop, Some(thread::Builder::new().name("anyshmem watchdog".into()).spawn(watch)?)))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = self.0.send(());
        let _ = self.1.take().map(JoinHandle::join);
    }
}
