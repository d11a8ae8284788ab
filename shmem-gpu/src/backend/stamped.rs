//! The start and the end of a traced call, as events that a kernel's stamp completes.

use std::sync::Arc;
use std::time::Duration;

use shmem_api::Result;
use shmem_api::backend::{Event, Site};

use super::Gpu;
use super::stream::own;
use crate::failure::await_device;
use crate::kernels::STAMP_LAUNCH_BITS as LAUNCH_BITS;

pub(super) struct Stamped {
    pub gpu: Arc<Gpu>,
    pub slot: usize,
    /// Only an end has it. That owns the slot.
    pub last_launch: Option<u16>,
}

impl Stamped {
    fn stamp(&self) -> Option<u64> {
        self.gpu.context.stamps.as_ref()?.read(self.slot, self.last_launch)
    }
}

impl Event for Stamped {
    fn is_done(&self, _: Site) -> Result<bool> {
        // No stamp is written after a failure, and describing that would call the driver.
        Ok(self.stamp().is_some())
    }

    fn synchronize(&self, _: Site) -> Result<()> {
        await_device(&self.gpu.health, || Ok(self.stamp().is_some()))
    }

    fn since(&self, earlier: &dyn Event) -> Result<Duration> {
        let earlier = own(earlier, &self.gpu, |event: &Self| &event.gpu, "event")?;
        let [now, then] = [self, earlier].map(|it| it.stamp().unwrap_or(0) >> LAUNCH_BITS);
        // The shifts extend the sign, since the clock's high bits are lost.
        let ticks = (now.wrapping_sub(then) << LAUNCH_BITS) as i64 >> LAUNCH_BITS;
        let nanos_per_tick = 1e9 / self.gpu.driver().facts().clock_hz as f64;
        Ok(Duration::from_nanos((ticks as f64 * nanos_per_tick) as u64))
    }
}

impl Drop for Stamped {
    fn drop(&mut self) {
        if let (Some(stamps), Some(_)) = (&self.gpu.context.stamps, self.last_launch) {
            stamps.release(self.slot);
        }
    }
}
