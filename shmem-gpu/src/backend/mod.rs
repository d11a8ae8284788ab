//! The four traits, over the parts below.

mod drain;
mod heap;
mod kernel;
mod rails;
mod recycler;
mod registered;
mod shmem;
pub mod source;
mod stamped;
mod start;
mod stream;
mod support;
mod survey;
mod team;
mod toolchain;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

pub use shmem::GpuShmem;
pub use start::start;
pub use support::expected_support;
pub use toolchain::Toolchain;

use crate::collectives::Collectives;
use crate::device::Context;
use crate::failure::Health;
use crate::messages::Messages;
use crate::modules::Modules;
use crate::one_sided::OneSided;
use crate::vendor::Driver;

/// The parts of one PE, which all its handles share.
struct Gpu {
    context: Arc<Context>,
    health: Arc<Health>,
    modules: Modules,
    one_sided: Arc<OneSided>,
    messages: Messages,
    collectives: Collectives,
    recycler: recycler::Recycler,
    registered: registered::Registered,
    reclaim_timeout: Duration,
    /// Whether the finish must leave the library running, because its heap is exported.
    keeps_heap: AtomicBool,
    /// The complement of the last launch's stream, or zero if a collective has been queued since.
    may_start_early_on: AtomicUsize,
    /// Whether the driver can make a stream wait for a turn with no kernel.
    can_hold: bool,
    /// Whether the program has launched a cooperative kernel, or has a stream's handle to launch one on.
    may_run_cooperative: AtomicBool,
}

impl Gpu {
    fn driver(&self) -> &dyn Driver {
        &*self.context.driver
    }
}
