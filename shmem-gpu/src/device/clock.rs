//! The host's time for a stamp of the device's clock.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::kernels::STAMP_LAUNCH_BITS as LAUNCH_BITS;

pub(super) struct DeviceClock {
    nanos_per_tick: f64,
    origin: Instant,
    /// What turns the device's nanoseconds into those since `origin`: the greatest of its lower bounds.
    offset: AtomicI64,
    /// A stamp lacks the clock's high bits, so it stands for the time that is nearest to the last one.
    last_ticks: AtomicI64,
}

impl DeviceClock {
    pub fn new(hz: u64) -> Self {
        let (nanos_per_tick, origin) = (1e9 / hz as f64, Instant::now());
        Self { nanos_per_tick, origin, offset: i64::MIN.into(), last_ticks: 0.into() }
    }

    fn nanos(&self, stamp: u64) -> i64 {
        let last = self.last_ticks.load(Relaxed);
        let ticks = last + (((stamp >> LAUNCH_BITS) as i64 - last) << LAUNCH_BITS >> LAUNCH_BITS);
        self.last_ticks.store(ticks, Relaxed);
        (ticks as f64 * self.nanos_per_tick) as i64
    }

    /// Sets the clock by a stamp that was not yet written at `time`.
    pub fn came_after(&self, stamp: u64, time: Instant) {
        let offset = (time - self.origin).as_nanos() as i64 - self.nanos(stamp);
        self.offset.fetch_max(offset, Relaxed);
    }

    pub fn time_of(&self, stamp: u64) -> Instant {
        let nanos = self.nanos(stamp).saturating_add(self.offset.load(Relaxed));
        self.origin + Duration::from_nanos(nanos.max(0) as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_closest_reading_sets_the_clock_which_outlasts_the_stamps_range() {
        let (clock, micros) = (DeviceClock::new(100_000_000), Duration::from_micros);
        let stamp_at = |micros: u64| (u64::MAX / 3 + 100 * micros) << LAUNCH_BITS | 1;
        for (written, missed) in [(5000, 10), (5100, 5099), (9000, 6000)] {
            clock.came_after(stamp_at(written), clock.origin + micros(missed));
        }
        let week = 7 * 24 * 3600 * 1_000_000;
        for time in (0..10).flat_map(|weeks| [weeks * week + 9900, weeks * week + 9500]) {
            assert_eq!(clock.time_of(stamp_at(time)) - clock.origin, micros(time - 1));
        }
    }
}
