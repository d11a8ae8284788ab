//! Resources with no handle left, each waiting for its last uses to land.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::lease::Resource;
use super::timeline::Timeline;
use super::timelines::{GLANCE, retain_in_turn};
use crate::backend::Site;
use crate::{Error, Result};

/// How long a `free` or a `destroy` waits for a stream.
pub(crate) const BRIEFLY: Duration = Duration::from_secs(1);

/// Cuts a wait for dropped resources into short spells. After each the PEs see whether they have enough, so a
/// stream that is stuck hides no other that has let go, and no PE keeps its peers waiting until they time out.
pub(crate) fn spells(limit: Duration) -> impl Iterator<Item = Duration> {
    let mut spent = Duration::ZERO;
    std::iter::from_fn(move || {
        let spell = spent.max(Duration::from_millis(1)).min(limit / 256).min(limit - spent);
        spent += spell;
        (!spell.is_zero()).then_some(spell)
    })
}

/// A stream, and the number of its last operation that names a resource.
pub(crate) type Use = (Arc<Timeline>, u64);

pub(crate) struct Dropped {
    pub resource: Resource,
    pub uses: Vec<Use>,
}

impl Dropped {
    /// Waits for each use but those on a stream under capture. It is false once one has outlasted `limit`.
    pub fn wait(&self, limit: Duration, site: Site) -> Result<bool> {
        for (timeline, last) in &self.uses {
            match timeline.wait(*last, Some(limit), site) {
                Ok(true) | Err(Error::Capturing { .. }) => {}
                waited => return waited,
            }
        }
        Ok(true)
    }
}

/// Dropped resources of one kind. An error loses some, which then leak: it has ended the world.
#[derive(Default)]
pub(crate) struct DropList {
    /// It has its own lock, so that a drop never waits for a thread that is asking a stream.
    fresh: Mutex<Vec<Dropped>>,
    waiting: Mutex<Waiting>,
}

/// Each resource is queued behind one of its uses. A stream's work lands in order, so only the head of
/// its queue need be asked about.
#[derive(Default)]
struct Waiting {
    /// By the timeline's id, then by the operation's number.
    queues: BTreeMap<u64, BTreeMap<u64, Vec<Dropped>>>,
    /// The timelines that have a queue, with the one that was asked longest ago first.
    timelines: VecDeque<Arc<Timeline>>,
}

impl Waiting {
    fn iter(&self) -> impl Iterator<Item = &Dropped> {
        self.queues.values().flat_map(BTreeMap::values).flatten()
    }

    fn add(&mut self, dropped: Dropped, (timeline, last): Use) {
        let queue = self.queues.entry(timeline.id());
        if matches!(queue, Entry::Vacant(_)) {
            self.timelines.push_back(timeline);
        }
        queue.or_default().entry(last).or_default().push(dropped);
    }

    /// Takes the resources whose use has landed. It stops after `most_busy` streams that hold some back.
    fn take_passed(&mut self, most_busy: usize, site: Site) -> Result<Vec<Dropped>> {
        let mut passed = Vec::new();
        retain_in_turn(&mut self.timelines, most_busy, |timeline| {
            let Entry::Occupied(mut queue) = self.queues.entry(timeline.id()) else {
                return Ok(false);
            };
            while let Some(head) = queue.get_mut().first_entry() {
                if !has_landed(timeline, *head.key(), site)? {
                    return Ok(true);
                }
                passed.extend(head.remove());
            }
            queue.remove();
            Ok::<_, Error>(false)
        })?;
        Ok(passed)
    }
}

/// A stream under capture cannot be asked now, which is no failure.
fn has_landed(timeline: &Timeline, number: u64, site: Site) -> Result<bool> {
    match timeline.poll(number, site) {
        Err(Error::Capturing { .. }) => Ok(false),
        answer => answer,
    }
}

impl DropList {
    pub(crate) fn push(&self, dropped: Dropped) {
        self.fresh.lock().push(dropped);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.waiting.lock().timelines.is_empty() && self.fresh.lock().is_empty()
    }

    pub(crate) fn list<T>(&self, name: fn(&Resource) -> Option<T>) -> Vec<T> {
        let (waiting, fresh) = (self.waiting.lock(), self.fresh.lock());
        waiting.iter().chain(&*fresh).filter_map(|dropped| name(&dropped.resource)).collect()
    }

    /// Takes resources whose uses have all landed, in a time that does not grow with those that stay.
    /// Where many streams are busy, some are left for later calls.
    pub(crate) fn glance(&self, site: Site) -> Result<Vec<Resource>> {
        self.take_landed(GLANCE, site)
    }

    fn take_landed(&self, most_busy: usize, site: Site) -> Result<Vec<Resource>> {
        let mut waiting = self.waiting.lock();
        let mut moving = waiting.take_passed(most_busy, site)?;
        let fresh = mem::take(&mut *self.fresh.lock());
        // Asking marks a stream, and the sooner that is, the less later work lies before the mark.
        for (timeline, last) in fresh.iter().flat_map(|dropped| dropped.uses.iter().rev().skip(1)) {
            has_landed(timeline, *last, site)?;
        }
        moving.extend(fresh);

        let mut retired = Vec::new();
        for mut dropped in moving {
            while let Some((timeline, last)) = dropped.uses.last()
                && has_landed(timeline, *last, site)?
            {
                dropped.uses.pop();
            }
            match dropped.uses.last().cloned() {
                Some(next) => waiting.add(dropped, next),
                None => retired.push(dropped.resource),
            }
        }
        Ok(retired)
    }

    /// Takes every resource whose uses have all landed, after waiting for the `awaited` ones until one outlasts `limit`.
    pub(crate) fn retire(
        &self,
        awaited: impl Fn(&Resource) -> bool,
        limit: Duration,
        site: Site,
    ) -> Result<Vec<Resource>> {
        let mut retired = self.take_landed(usize::MAX, site)?;
        if !limit.is_zero() {
            for dropped in self.waiting.lock().iter().filter(|it| awaited(&it.resource)) {
                if !dropped.wait(limit, site)? {
                    break;
                }
            }
            retired.extend(self.take_landed(usize::MAX, site)?);
        }
        Ok(retired)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spells_are_short_and_add_up_to_the_limit() {
        for limit in [1, 300, 30_000, 3_600_001].map(Duration::from_millis) {
            assert_eq!(spells(limit).sum::<Duration>(), limit);
            assert!(spells(limit).all(|spell| spell <= limit / 256) && spells(limit).count() < 300);
        }
    }
}
