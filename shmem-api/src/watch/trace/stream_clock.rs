//! When a PE's streams ran each call, by their own timestamps.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use super::tracer::Record;
use crate::backend::Timestamp;

/// Beyond this many streams, those with nothing queued are forgotten.
const MOST_IDLE_STREAMS: usize = 8;

pub(super) struct Queued {
    /// Its times are the host's, until the stream's replace them.
    pub record: Record,
    /// Taken once it has been passed.
    pub before: Option<Arc<dyn Timestamp>>,
    pub after: Arc<dyn Timestamp>,
}

#[derive(Default)]
struct Timeline {
    queued: VecDeque<Queued>,
    /// No later call comes before this time, however the drift changes.
    reached: u64,
}

/// A device's clock drifts from the host's. But no call runs before the host begins it, or after the host sees it done.
/// Keeping each within those bounds corrects that, with no wait.
#[derive(Default)]
pub(super) struct StreamClock {
    /// In nanoseconds, to add to each timestamp.
    drift: i64,
    streams: BTreeMap<u64, Timeline>,
}

impl StreamClock {
    pub fn push(&mut self, stream: u64, call: Queued) {
        self.streams.entry(stream).or_default().queued.push_back(call);
    }

    /// Gives `done` the calls that have ended, with times in nanoseconds since `origin`.
    pub fn settle(&mut self, origin: Instant, mut done: impl FnMut(Record)) {
        let (Self { drift, streams }, mut seen) = (self, 0);
        let mut time_of = |stamp: &dyn Timestamp, earliest: u64| {
            let stamp = stamp.get()?.duration_since(origin).as_nanos() as i64;
            // Reading the clock costs as much as all the rest, and most times lie before its last reading.
            if stamp + *drift > seen {
                seen = origin.elapsed().as_nanos() as i64;
            }
            *drift = (*drift).min(seen - stamp).max(earliest as i64 - stamp);
            Some((stamp + *drift) as u64)
        };
        for Timeline { queued, reached } in streams.values_mut() {
            while let Some(Queued { record, before, after }) = queued.front_mut() {
                if let Some(stamp) = before {
                    let Some(start) = time_of(&**stamp, record.start) else { break };
                    (record.start, *before) = (start.max(*reached), None);
                }
                let Some(end) = time_of(&**after, 0) else { break };
                *reached = end.max(record.start);
                done(record.ended(*reached));
                queued.pop_front();
            }
        }
        if streams.len() > MOST_IDLE_STREAMS {
            streams.retain(|_, stream| !stream.queued.is_empty());
        }
    }

    /// The calls that the streams were in when they last settled.
    pub fn running(&mut self) -> impl Iterator<Item = &mut Record> {
        let firsts = self.streams.values_mut().filter_map(|stream| stream.queued.front_mut());
        firsts.filter(|first| first.before.is_none()).map(|first| &mut first.record)
    }
}
