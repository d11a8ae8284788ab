//! When a stream ran each call, by its own events.

use std::collections::VecDeque;
use std::panic::Location;
use std::sync::Arc;

use super::Phase;
use super::tracer::Record;
use crate::backend::Event;

pub(super) struct Queued {
    /// Its times are the host's, until the stream's replace them.
    pub record: Record,
    /// Taken once it has been passed.
    pub before: Option<Arc<dyn Event>>,
    pub after: Arc<dyn Event>,
}

/// Events tell only how far apart they are. But none is passed before the host begins its call, or after the host sees
/// it done. Keeping each within those bounds ties the device's clock to the host's, with no wait.
#[derive(Default)]
pub(super) struct StreamClock {
    pub queued: VecDeque<Queued>,
    last: Option<(Arc<dyn Event>, u64)>,
}

impl StreamClock {
    /// The time of the stream's next event, if it was passed before any failure.
    fn time_of(
        last: &mut Option<(Arc<dyn Event>, u64)>,
        event: &Arc<dyn Event>,
        earliest: u64,
        latest: &mut impl FnMut(u64) -> u64,
    ) -> Option<u64> {
        event.is_done(Location::caller()).ok().filter(|&is_done| is_done)?;
        let time = match last {
            Some((earlier, then)) => {
                let time = *then + event.since(&**earlier).ok()?.as_nanos() as u64;
                latest(time).max(earliest).max(*then)
            }
            None => earliest,
        };
        *last = Some((event.clone(), time));
        Some(time)
    }

    /// Gives `done` the calls that have ended.
    pub fn settle(&mut self, now: impl Fn() -> u64, mut done: impl FnMut(Record)) {
        let (Self { queued, last }, mut seen) = (self, 0);
        // Reading the clock costs as much as all the rest, and most times lie before its last reading.
        let mut latest = |time: u64| {
            if time > seen {
                seen = now();
            }
            time.min(seen)
        };
        while let Some(Queued { record, before, after }) = queued.front_mut() {
            if let Some(event) = before {
                let Some(start) = Self::time_of(last, event, record.start, &mut latest) else {
                    return;
                };
                (record.start, *before) = (start, None);
            }
            let Some(end) = Self::time_of(last, after, record.start, &mut latest) else { return };
            done(record.ended(end));
            queued.pop_front();
        }
    }

    /// The call that the stream was in when it last settled, unless the trace has its beginning.
    pub fn running(&mut self) -> Option<&mut Record> {
        let first = self.queued.front_mut().filter(|first| first.before.is_none())?;
        Some(&mut first.record).filter(|record| record.phase == Phase::Whole)
    }
}
