//! Host memory that the device can reach.
//!
//! A drop may not call the driver, so a registration outlives its handle until a later call ends it.

use std::any::Any;
use std::mem::{ManuallyDrop, forget, take};
use std::ops::Range;
use std::panic::Location;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use shmem_api::backend::{Event, PrivateMemory};
use shmem_api::{Error, Operation, Result};

use super::Gpu;
use super::drain::DeviceDrain;
use crate::failure::Health;
use crate::vendor::Driver;
use crate::vendor::deadline::OWN_WORK;

/// How long the device gets to become idle, before dropped registrations are left for a later one to end.
const PATIENCE: Duration = Duration::from_secs(1);

type Owner = Box<dyn Any + Send + Sync>;

struct Registration {
    host: Range<usize>,
    device: usize,
    _owner: Owner,
}

impl PrivateMemory for Registration {
    fn address(&self) -> usize {
        self.device
    }
}

/// Memory within a registration. That one's owner keeps it, so the addresses still mean the pinned pages.
struct Part {
    whole: Arc<Registration>,
    offset: usize,
    _owner: Owner,
}

impl PrivateMemory for Part {
    fn address(&self) -> usize {
        self.whole.device + self.offset
    }
}

#[derive(Default)]
pub(super) struct Registered {
    all: Mutex<Vec<Arc<Registration>>>,
    /// One that outlasted the patience. Its thread owns it, and with it the GPU, until it is done.
    drain: Mutex<Weak<DeviceDrain>>,
}

impl Registered {
    /// # Safety
    /// The addresses are host memory that is live while `owner` is.
    pub unsafe fn add(
        &self,
        gpu: &Arc<Gpu>,
        host: Range<usize>,
        owner: Owner,
    ) -> Result<Arc<dyn PrivateMemory>> {
        let health = &*gpu.health;
        // Unpinning waits for the whole device, which may be waiting for this host. So it is put off if it can be.
        let overlaps =
            |other: &Registration| other.host.start < host.end && host.start < other.host.end;
        let is_dropped = |registration: &Arc<Registration>| Arc::strong_count(registration) == 1;
        let covers = |other: &&Arc<Registration>| {
            other.host.start <= host.start && host.end <= other.host.end
        };
        let has_dropped = self.all.lock().iter().any(is_dropped);
        if has_dropped && self.is_idle_soon(gpu)? {
            self.end(health, is_dropped)?;
        }
        if let Some(whole) = self.all.lock().iter().find(covers).cloned() {
            let offset = host.start - whole.host.start;
            return Ok(Arc::new(Part { whole, offset, _owner: owner }));
        }
        if self.all.lock().iter().any(|other| overlaps(other) && is_dropped(other)) {
            DeviceDrain::make_way(gpu, format!("a registration of the host memory at {host:#x?}"))?;
            self.end(health, is_dropped)?;
        }
        let refuse = |why: String| Error::Invalid {
            operation: Operation::Alloc,
            reason: format!("cannot register the host memory at {host:#x?}: {why}"),
        };
        let mut all = self.all.lock();
        // HIP would accept this, and then end both registrations with the first.
        if let Some(other) = all.iter().find(|other| overlaps(other)) {
            return Err(refuse(format!(
                "{:#x?} is registered already; drop that and synchronize its streams, or register a range \
                 that holds both beforehand",
                other.host
            )));
        }
        // A driver that is given up on may yet pin the memory, which must then stay.
        let (start, bytes, owner) = (host.start, host.len(), ManuallyDrop::new(owner));
        // SAFETY: the owner is kept unless the driver has refused.
        let pin = move |driver: &dyn Driver| Ok(unsafe { driver.register(start, bytes) });
        let pinned = health.wait_in_driver("pinning host memory", OWN_WORK, pin)?;
        let _owner = ManuallyDrop::into_inner(owner);
        let device = pinned.map_err(|error| refuse(error.to_string()))?;
        let registration = Arc::new(Registration { host, device, _owner });
        all.push(registration.clone());
        Ok(registration)
    }

    /// Whether the device runs all that it has within the patience, which is spent only once on the same work.
    fn is_idle_soon(&self, gpu: &Arc<Gpu>) -> Result<bool> {
        let mut last = self.drain.lock();
        if last.strong_count() > 0 {
            return Ok(false);
        }
        let drain = DeviceDrain::begin(gpu)?;
        let is_idle = drain.synchronize_within(PATIENCE, Location::caller())?;
        if !is_idle {
            *last = Arc::downgrade(&drain);
        }
        Ok(is_idle)
    }

    /// For the finish, when every stream is idle for good.
    pub fn end_all(&self, health: &Health) -> Result<()> {
        self.end(health, |_| true)
    }

    fn end(&self, health: &Health, is_over: impl Fn(&Arc<Registration>) -> bool) -> Result<()> {
        // Owners are the program's code, so they are dropped without the lock.
        let over: Vec<_> = self.all.lock().extract_if(.., |entry| is_over(entry)).collect();
        let starts: Vec<_> = over.iter().map(|entry| entry.host.start).collect();
        let ended = health.wait_in_driver("unpinning host memory", OWN_WORK, |driver| {
            // SAFETY: each was registered, and no stream needs it any more.
            starts.into_iter().try_for_each(|start| unsafe { driver.unregister(start) })
        });
        if ended.is_err() {
            forget(over);
        }
        ended
    }
}

/// Without a finish the memory stays pinned, so it must not go back to its allocator.
impl Drop for Registered {
    fn drop(&mut self) {
        take(self.all.get_mut()).into_iter().for_each(forget);
    }
}
