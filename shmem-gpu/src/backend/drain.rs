//! Waiting for the whole device without blocking the caller.

use std::panic::Location;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use shmem_api::backend::{Event, Site};
use shmem_api::internal::Poller;
use shmem_api::{Error, Operation, Result};

use super::Gpu;
use crate::failure::await_device;

/// Done once all that was queued on the device before it has run and landed. The only way that both
/// drivers have to learn that is to block, so a thread of its own does.
pub(super) struct DeviceDrain {
    gpu: Arc<Gpu>,
    outcome: OnceLock<Result<()>>,
}

impl DeviceDrain {
    /// The driver refuses that call during any capture, so the thread gets this long to be inside it
    /// before the program can begin one.
    const HEAD_START: Duration = Duration::from_micros(500);

    pub fn begin(gpu: &Arc<Gpu>) -> Result<Arc<Self>> {
        let drain = Arc::new(Self { gpu: gpu.clone(), outcome: OnceLock::new() });
        let (theirs, (started, has_started)) = (drain.clone(), std::sync::mpsc::channel());
        thread::Builder::new().name("anyshmem drain".into()).spawn(move || {
            let _ = started.send(());
            theirs.outcome.get_or_init(|| theirs.gpu.driver().synchronize_device());
        })?;
        let _ = has_started.recv();
        let is_over = || Ok(drain.outcome.get().map(drop));
        Poller::without_spinning().until(Self::HEAD_START, || Ok(()), is_over)?;
        Ok(drain)
    }

    /// Comes before a call that makes room for `wanted` by freeing or unpinning. The driver would wait there with no
    /// bound, for a device that may be waiting for this host.
    pub fn make_way(gpu: &Arc<Gpu>, wanted: String) -> Result<()> {
        let after = gpu.reclaim_timeout;
        let is_idle = Self::begin(gpu)?.synchronize_within(after, Location::caller())?;
        is_idle.then_some(()).ok_or(Error::StillBusy { wanted, after })
    }

    fn has_run(&self) -> Result<bool> {
        self.outcome.get().cloned().transpose().map(|outcome| outcome.is_some())
    }

    fn land(&self) -> Result<()> {
        // SAFETY: the host's stream is live.
        self.gpu.health.host.run(|stream| unsafe { self.gpu.one_sided.quiet(stream) })?;
        self.gpu.health.status()
    }
}

impl Event for DeviceDrain {
    fn is_done(&self, _: Site) -> Result<bool> {
        let has_run = self.has_run()?;
        let outcome = if has_run { self.land() } else { self.gpu.health.status() };
        outcome.map(|()| has_run)
    }

    fn synchronize(&self, _: Site) -> Result<()> {
        await_device(&self.gpu.health, || self.has_run())?;
        self.land()
    }

    fn since(&self, _: &dyn Event) -> Result<Duration> {
        let reason = "a wait for the whole device keeps no time";
        Err(self.gpu.context.unsupported(Operation::Event, reason))
    }
}
