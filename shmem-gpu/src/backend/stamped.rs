//! The start and the end of a traced call, which a kernel's stamp gives.

use std::sync::Arc;
use std::time::Instant;

use shmem_api::backend::Timestamp;

use super::Gpu;

pub(super) struct Stamped {
    pub gpu: Arc<Gpu>,
    pub slot: usize,
    /// Only an end has it. That owns the slot.
    pub last_launch: Option<u16>,
}

impl Timestamp for Stamped {
    fn get(&self) -> Option<Instant> {
        self.gpu.context.stamps.as_ref()?.time(self.slot, self.last_launch)
    }
}

impl Drop for Stamped {
    fn drop(&mut self) {
        if let (Some(stamps), Some(_)) = (&self.gpu.context.stamps, self.last_launch) {
            stamps.release(self.slot);
        }
    }
}
