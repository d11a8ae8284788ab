//! One PE's GPU and its heap: launching, copying, and the host's access to device memory.

mod clock;
mod context;
mod host;
mod memory;
mod stamps;
mod teams;

pub(crate) use context::Context;
pub(crate) use host::HostAccess;
pub(crate) use memory::{CopyArgs, DRIVER_COPY_FROM, MemoryKernels, source};
pub(crate) use stamps::Stamps;
pub(crate) use teams::{Rail, Spread, TeamState, Teams, VendorTeam};
