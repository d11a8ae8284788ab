//! HIP's hardware queues. Streams beyond their number share them, and work that is queued behind another
//! stream's wait cannot end that wait.

use std::collections::HashSet;
use std::sync::{Mutex, Once, PoisonError};

use shmem_api::warnings::warn;
use shmem_gpu::internal::RawStream;

const LIMIT: &str = "GPU_MAX_HW_QUEUES";
const HIPS_LIMIT: usize = 4;

/// For a PE with a GPU of its own. Those that share one would together ask for more queues than it has.
pub const RAISED: (&str, &str) = (LIMIT, "8");

/// Counts the streams of the usual priority. Each priority has its own queues.
pub struct Queues {
    limit: usize,
    streams: Mutex<HashSet<usize>>,
}

impl Queues {
    pub fn new() -> Self {
        let limit = std::env::var(LIMIT).ok().and_then(|text| text.trim().parse().ok());
        Self { limit: limit.unwrap_or(HIPS_LIMIT), streams: Mutex::default() }
    }

    pub fn add(&self, stream: RawStream) {
        static WARNING: Once = Once::new();
        let mut streams = self.streams.lock().unwrap_or_else(PoisonError::into_inner);
        streams.insert(stream.0);
        // HIP's default stream takes a queue too.
        let (limit, needed) = (self.limit, streams.len() + 1);
        if needed > limit {
            WARNING.call_once(|| {
                warn(format_args!(
                    "{needed} streams, with HIP's own, share {limit} hardware queues, so one that waits \
                     can hold up another; use fewer, or raise {LIMIT} before the program starts"
                ));
            });
        }
    }

    pub fn remove(&self, stream: RawStream) {
        self.streams.lock().unwrap_or_else(PoisonError::into_inner).remove(&stream.0);
    }
}
