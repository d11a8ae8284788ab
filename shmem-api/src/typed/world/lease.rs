//! The drop rule: dropping the last handle only marks a resource, which retires once its last use
//! has landed.

use std::any::Any;
use std::collections::BTreeMap;
use std::mem::{self, ManuallyDrop};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::World;
use super::dropped::{BRIEFLY, Dropped, Use};
use super::timeline::Timeline;
use crate::backend::Site;
use crate::{Operation, Result};

#[derive(Default)]
pub(crate) enum Resource {
    /// An empty buffer, or a team that lasts as long as the world.
    #[default]
    Nothing,
    Block(Range<usize>),
    Team(usize),
    /// The owner of private memory. It leaks unless every use is known to have landed.
    Private(ManuallyDrop<Box<dyn Any + Send + Sync>>),
}

impl Resource {
    pub(crate) fn block(&self) -> Option<Range<usize>> {
        if let Self::Block(block) = self { Some(block.clone()) } else { None }
    }

    pub(crate) fn slot(&self) -> Option<usize> {
        if let Self::Team(slot) = self { Some(*slot) } else { None }
    }
}

/// A resource's uses on streams other than its first.
#[derive(Default)]
struct OtherUses {
    /// By the timeline's id.
    last: BTreeMap<u64, Use>,
    /// The size at which those that have landed are next forgotten. Doubling it keeps that cheap.
    prune_at: usize,
}

/// What all handles to one resource share.
pub struct Lease {
    pub(crate) world: Arc<World>,
    pub(crate) resource: Resource,
    /// Most resources see one stream only, and noting a use there takes no lock.
    first: OnceLock<Arc<Timeline>>,
    last_on_first: AtomicU64,
    others: Mutex<OtherUses>,
    /// Whether the memory was exported, so that any stream of the device may be using it.
    has_unseen_uses: AtomicBool,
}

impl Lease {
    pub(crate) fn new(world: &Arc<World>, resource: Resource) -> Arc<Self> {
        Arc::new(Self {
            world: world.clone(),
            resource,
            first: OnceLock::new(),
            last_on_first: AtomicU64::new(0),
            others: Mutex::default(),
            has_unseen_uses: AtomicBool::new(false),
        })
    }

    pub(crate) fn note_unseen_use(&self) {
        self.has_unseen_uses.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn note_use(&self, timeline: &Arc<Timeline>, number: u64) {
        if Arc::ptr_eq(self.first.get_or_init(|| timeline.clone()), timeline) {
            self.last_on_first.store(number, Relaxed);
        } else {
            self.note_other_use(timeline, number);
        }
    }

    fn note_other_use(&self, timeline: &Arc<Timeline>, number: u64) {
        let OtherUses { last, prune_at } = &mut *self.others.lock();
        if let Some((_, known)) = last.get_mut(&timeline.id()) {
            *known = number;
            return;
        }
        if last.len() >= *prune_at {
            last.retain(|_, (timeline, last)| !timeline.is_known_landed(*last));
            *prune_at = 2 * last.len();
        }
        last.insert(timeline.id(), (timeline.clone(), number));
    }

    fn take(&mut self) -> Dropped {
        let first = self.first.take().map(|timeline| (timeline, *self.last_on_first.get_mut()));
        let uses = mem::take(&mut self.others.get_mut().last).into_values().chain(first);
        let uses = uses.filter(|(timeline, last)| !timeline.is_known_landed(*last)).collect();
        Dropped { resource: mem::take(&mut self.resource), uses }
    }

    /// Waits briefly for the uses that we saw, and gives the resource unless it may still have any.
    pub(crate) fn drain(mut self, site: Site) -> Result<Option<Resource>> {
        let dropped = self.take();
        dropped.wait(BRIEFLY, site)?;
        let is_in_use = dropped.uses.iter().any(|(stream, last)| !stream.is_known_landed(*last));
        if is_in_use || *self.has_unseen_uses.get_mut() {
            self.file(dropped);
            return Ok(None);
        }
        Ok(Some(dropped.resource))
    }

    fn file(&self, dropped: Dropped) {
        let world = &self.world;
        match dropped.resource {
            Resource::Nothing => {}
            // A wait for the whole device covers the uses that we saw too.
            Resource::Block(block) if self.has_unseen_uses.load(Relaxed) => {
                world.exports.lock().dropped.push(block);
            }
            Resource::Block(_) => world.dropped_blocks.push(dropped),
            Resource::Team(_) => world.dropped.push(dropped),
            Resource::Private(owner) if dropped.uses.is_empty() => {
                drop(ManuallyDrop::into_inner(owner));
            }
            Resource::Private(_) => {
                world.dropped_private.push(dropped);
                world.has_dropped_private.store(true, Relaxed);
            }
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let dropped = self.take();
        self.file(dropped);
    }
}

impl World {
    /// Drops owners of private memory that no stream needs any more.
    pub(crate) fn collect_private(&self, site: Site) -> Result<()> {
        // Asking any stream how far it has come would ruin a capture in CUDA's global mode.
        if !self.has_dropped_private.load(Relaxed)
            || self.check_not_capturing(Operation::Alloc).is_err()
        {
            return Ok(());
        }
        for resource in self.dropped_private.glance(site)? {
            if let Resource::Private(owner) = resource {
                drop(ManuallyDrop::into_inner(owner));
            }
        }
        // In this order, so that a drop on another thread is never missed.
        self.has_dropped_private.store(false, Relaxed);
        if !self.dropped_private.is_empty() {
            self.has_dropped_private.store(true, Relaxed);
        }
        Ok(())
    }
}
