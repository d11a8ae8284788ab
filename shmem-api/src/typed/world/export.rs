//! Lending symmetric memory to code whose uses of it we cannot see, such as a framework's kernels.

use std::mem::take;
use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;

use super::World;
use super::lease::Lease;
use crate::backend::Place;
use crate::{Device, Error, Operation, Result};

/// One PE's exports.
#[derive(Default)]
pub(crate) struct Exports {
    live: usize,
    was_any_made: bool,
    is_finishing: bool,
    /// Blocks that were exported on a GPU, and have no handle left.
    pub dropped: Vec<Range<usize>>,
}

/// Keeps an address of the symmetric heap valid, even beyond the finish. On a GPU, the block is then
/// reused only after the device has run all the work that it had when the last handle was dropped.
pub struct Export {
    lease: Arc<Lease>,
    address: usize,
}

impl Export {
    pub(crate) fn of(lease: &Arc<Lease>, place: Place) -> Result<Self> {
        let world = &lease.world;
        let address = match place {
            Place::Heap { pe, offset } => world.backend.heap().base(pe).map(|base| base + offset),
            Place::Private { .. } => None,
        };
        let reason = "only symmetric memory that is mapped here can be lent; copy it instead";
        let address = address.ok_or_else(|| Error::invalid(Operation::PeerAccess, reason))?;
        let mut exports = world.exports.lock();
        world.check_unfinished()?;
        if exports.is_finishing {
            return Err(Error::Finished);
        }
        (exports.live, exports.was_any_made) = (exports.live + 1, true);
        if world.backend.device() != Device::Cpu {
            lease.note_unseen_use();
        }
        Ok(Self { lease: lease.clone(), address })
    }

    /// Where this PE's device sees the first byte.
    pub fn address(&self) -> usize {
        self.address
    }

    /// This PE's device.
    pub fn device(&self) -> Device {
        self.lease.world.backend.device()
    }
}

impl AsRef<Self> for Export {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        self.lease.world.exports.lock().live -= 1;
    }
}

impl std::fmt::Debug for Export {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Export(at {:#x})", self.address)
    }
}

impl World {
    /// Refuses further exports, waits for the work of earlier ones, and says whether any still lives.
    #[track_caller]
    pub(crate) fn close_exports(&self) -> Result<bool> {
        let (is_any_live, was_any_made) = {
            let mut exports = self.exports.lock();
            exports.is_finishing = true;
            (exports.live > 0, take(&mut exports.was_any_made))
        };
        if was_any_made && let Some(passed) = self.backend.heap().begin_await_device()? {
            passed.synchronize(Location::caller())?;
        }
        Ok(is_any_live)
    }
}
