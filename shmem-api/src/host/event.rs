//! Events of host streams. One is a count of operations, and takes no place in the queue.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use super::Transport;
use super::queue::Queue;
use crate::backend::{Event, Site, Timestamp};
use crate::internal::wait_hook;
use crate::{Error, Result};

pub(super) struct HostEvent<T> {
    queue: Arc<Queue<T>>,
    /// It has no time if a failure has let the stream skip to it.
    passed: OnceLock<Option<Instant>>,
}

impl<T: Transport> HostEvent<T> {
    #[inline]
    pub fn passed(queue: Arc<Queue<T>>) -> Arc<Self> {
        Arc::new(Self { passed: Self::now(&queue).into(), queue })
    }

    #[inline]
    fn now(queue: &Queue<T>) -> Option<Instant> {
        (!queue.engine.has_failed.load(Relaxed)).then(Instant::now)
    }
}

impl<T: Transport> Timestamp for HostEvent<T> {
    fn get(&self) -> Option<Instant> {
        *self.passed.get()?
    }
}

/// The events that a stream has yet to pass, each with how many operations come before it.
pub(super) struct Pending<T>(VecDeque<(u64, Weak<HostEvent<T>>)>);

impl<T> Default for Pending<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T: Transport> Pending<T> {
    pub fn add(&mut self, queue: Arc<Queue<T>>, after: u64) -> Arc<HostEvent<T>> {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|(_, event)| event.strong_count() > 0);
            // Or the next sweep could come at once.
            self.0.reserve(self.0.len());
        }
        let event = Arc::new(HostEvent { queue, passed: OnceLock::new() });
        let place = self.0.partition_point(|&(other, _)| other <= after);
        self.0.insert(place, (after, Arc::downgrade(&event)));
        event
    }

    #[inline]
    pub fn pass(&mut self, finished: u64) {
        while self.0.front().is_some_and(|&(after, _)| after <= finished) {
            if let Some(event) = self.0.pop_front().and_then(|(_, event)| event.upgrade()) {
                event.passed.get_or_init(|| HostEvent::now(&event.queue));
            }
        }
    }
}

impl<T: Transport> Event for HostEvent<T> {
    fn is_done(&self, _: Site) -> Result<bool> {
        if self.get().is_some() { Ok(true) } else { self.queue.engine.status().map(|()| false) }
    }

    fn synchronize(&self, _: Site) -> Result<()> {
        if self.passed.get().is_none() {
            self.queue.wake_worker();
            while self.passed.get().is_none() && wait_hook::nap() {}
            // Every operation before the event has a deadline.
            self.passed.wait();
        }
        self.queue.engine.status()
    }

    fn since(&self, earlier: &dyn Event) -> Result<Duration> {
        let earlier = (earlier as &dyn Any).downcast_ref::<Self>().and_then(Self::get);
        let (now, earlier) = self.get().zip(earlier).ok_or(Error::OtherWorld { what: "event" })?;
        Ok(now.saturating_duration_since(earlier))
    }
}
