//! A team's own timeout.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// Clones share it, so that it can be set while another thread waits. It starts unset.
#[derive(Clone, Debug, Default)]
pub struct TeamTimeout(Arc<AtomicU64>);

impl TeamTimeout {
    /// `timeout` is neither zero nor centuries.
    pub fn set(&self, timeout: Duration) {
        self.0.store(timeout.as_nanos() as u64, Relaxed);
    }

    /// The timeout, if one was set.
    #[inline]
    pub fn get(&self) -> Option<Duration> {
        Some(self.0.load(Relaxed)).filter(|&nanos| nanos != 0).map(Duration::from_nanos)
    }
}
