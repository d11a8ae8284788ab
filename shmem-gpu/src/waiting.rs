//! How the host waits for the device.

use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use shmem_api::backend::{Event, Place, Site};
use shmem_api::internal::{Poller, Wire};
use shmem_api::{Error, Operation, Result};

use crate::gpu::Gpu;
use crate::vendor::deadline::GRACE;

impl Gpu {
    /// Blocks until the device `is_done` with something on a user's stream.
    ///
    /// Our kernels bound their own spins. A vendor's do not, so there the host keeps the deadline. The
    /// program's own computation has none.
    pub fn await_device(&self, is_done: impl Fn() -> Result<bool>) -> Result<()> {
        let (mut progress, mut since) = (self.report.progress(), Instant::now());
        let mut failed_at = None;
        let waited = Poller::without_spinning().until(
            Duration::MAX,
            || Ok(()),
            || {
                if is_done()? {
                    return Ok(Some(()));
                }
                // After a failure the kernels leave by themselves, and one may yet report something more precise.
                if self.has_failed() {
                    self.report.release_streams();
                    let has_waited = failed_at.get_or_insert_with(Instant::now).elapsed() > GRACE;
                    return Ok(has_waited.then_some(()));
                }
                if self.routes().uses_vendor && since.elapsed() > GRACE / 10 {
                    let is_overdue =
                        self.health().is_ok() && since.elapsed() > self.timeout + GRACE;
                    let is_stuck = is_overdue && self.is_inside_vendor();
                    if is_stuck && self.report.progress() == progress {
                        return Err(self.stuck_in_vendor());
                    }
                    if is_overdue || self.report.progress() != progress {
                        (progress, since) = (self.report.progress(), Instant::now());
                    }
                }
                Ok(None)
            },
        );
        // A stream that was held for too long has ended in the driver's error, which says less.
        self.status().and(waited.map(drop))
    }

    /// Whether a stream can be inside a vendor's call that waits for another PE: one of its collectives
    /// is under way, or some PE does not answer.
    fn is_inside_vendor(&self) -> bool {
        let teams = self.teams.iter().filter_map(|team| team.read_recursive().clone());
        let is_in_collective = teams.filter(|team| team.vendor.is_some()).any(|team| {
            let mut begun_and_ended = [0_u64; 2];
            let words = bytemuck::bytes_of_mut(&mut begun_and_ended);
            // SAFETY: `Turns` has these words after its first.
            let read = unsafe { self.fetch(self.rank, team.scratch.turns + 8, words) };
            read.is_err() || begun_and_ended[0] != begun_and_ended[1]
        });
        // SAFETY: every heap starts with its control block.
        let is_silent =
            |pe| unsafe { self.read(&mut [0; 8], Place::Heap { pe, offset: 0 }) }.is_err();
        is_in_collective
            || (0..self.bases.len()).filter(|&pe| self.bases[pe].is_none()).any(is_silent)
    }

    fn stuck_in_vendor(&self) -> Error {
        Error::Timeout {
            pe: self.rank,
            waiting_for: format!("a stream that is inside a call of {}", self.name),
            missing: Vec::new(),
            last_calls: self.describe_last_calls(&[], &self.everyone()),
            after: self.timeout,
        }
    }
}

/// Done once all that was queued on the device before it has run and landed. The only way that both
/// drivers have to learn that is to block, so a thread of its own does.
pub(crate) struct DeviceDrain {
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
            theirs.outcome.get_or_init(|| theirs.gpu.driver.synchronize_device());
        })?;
        let _ = has_started.recv();
        let is_over = || Ok(drain.outcome.get().map(drop));
        Poller::without_spinning().until(Self::HEAD_START, || Ok(()), is_over)?;
        Ok(drain)
    }

    fn has_run(&self) -> Result<bool> {
        self.outcome.get().cloned().transpose().map(|outcome| outcome.is_some())
    }

    fn land(&self) -> Result<()> {
        // SAFETY: the lane's stream is live.
        self.gpu.on_lane(|stream| unsafe { self.gpu.quiet(stream) })?;
        self.gpu.status()
    }
}

impl Event for DeviceDrain {
    fn is_done(&self, _: Site) -> Result<bool> {
        if self.has_run()? { self.land().map(|()| true) } else { self.gpu.status().map(|()| false) }
    }

    fn synchronize(&self, _: Site) -> Result<()> {
        self.gpu.await_device(|| self.has_run())?;
        self.land()
    }

    fn since(&self, _: &dyn Event) -> Result<Duration> {
        Err(self.gpu.unsupported(Operation::Event, "a wait for the whole device keeps no time"))
    }
}
