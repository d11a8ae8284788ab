//! The fast engine: real parallelism over shared memory. PEs are threads, or processes of one host.

mod invitation;
mod kernels;
mod racy;
mod segment;
mod transport;

use std::sync::Arc;

use shmem_api::backend::{Join, Provider};
use shmem_api::host::{Emulated, Transport};
use shmem_api::{Operation, Result, Settings, Support};

use invitation::Invitation;
use segment::Segment;
pub(crate) use segment::total_memory;
pub use transport::SharedMemory;

const NAME: &str = "mock";

/// One PE of the fast engine.
pub type MockShmem = Emulated<SharedMemory>;

/// Starts the fast engine. It is always available, and detection tries it last.
#[derive(Clone, Copy, Debug)]
pub struct Mock;

impl Provider for Mock {
    type Backend = MockShmem;

    fn name(&self) -> &'static str {
        NAME
    }

    fn priority(&self) -> Option<i32> {
        Some(0)
    }

    fn supports(&self, operation: Operation, all_mapped: bool) -> Option<Support> {
        Some(crate::support::support(operation, all_mapped))
    }

    fn probe(&self, _: &Settings) -> Result<String> {
        Ok("shared memory on the CPU".into())
    }

    fn start(&self, settings: &Settings) -> Result<Vec<MockShmem>> {
        settings.validate()?;
        let segment = Arc::new(Segment::map(&Segment::create()?, settings.pes)?);
        let pe =
            |rank| Ok(Emulated::new(SharedMemory::new(segment.clone(), rank, settings)?, settings));
        (0..settings.pes).map(pe).collect()
    }

    fn unique_id(&self, _: &Settings) -> Result<Vec<u8>> {
        Ok(Invitation::issue(Segment::create()?)?.to_bytes())
    }

    fn join(&self, join: &Join, settings: &Settings) -> Result<MockShmem> {
        settings.validate()?;
        let invitation = Invitation::from_bytes(&join.id)?;
        let segment = Arc::new(Segment::map(&invitation.open()?, join.n_pes)?);
        let memory = SharedMemory::new(segment, join.rank, settings)?;
        let all_arrived = memory.barrier();
        invitation.withdraw();
        all_arrived.map(|()| Emulated::new(memory, settings))
    }
}
