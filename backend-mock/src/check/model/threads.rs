//! What each thread of a block knows.
//!
//! After the block's barrier all know the same. A thread becomes an actor only once it does something, and
//! gives that actor back at the next barrier.

use std::collections::BTreeMap;

use super::order::{Clock, Epoch, Order};
use crate::runner::{ACQUIRES, RELEASES};

/// Whom a fence is for: the block, the PE's device, or the whole system. Each includes those before it.
pub const REACHES: usize = 3;
pub const SYSTEM: usize = REACHES - 1;

#[derive(Clone, Default)]
pub struct Knowledge {
    /// Once the thread is an actor, that actor's clock takes over.
    pub clock: Clock,
    /// The puts, signals and atomics that a SHMEM fence has put before the thread's later ones.
    pub fenced: Clock,
    /// By reach: what its last release knew, which its stores to flags pass on.
    pub released: [Clock; REACHES],
    /// By reach: what the flags that it has read would pass on, after an acquire.
    pub acquirable: [Clock; REACHES],
}

impl Knowledge {
    pub fn join(&mut self, other: &Self) {
        self.clock.join(&other.clock);
        self.fenced.join(&other.fenced);
        for reach in 0..REACHES {
            self.released[reach].join(&other.released[reach]);
            self.acquirable[reach].join(&other.acquirable[reach]);
        }
    }
}

struct Thread {
    actor: Option<u32>,
    knows: Knowledge,
}

pub struct Threads {
    /// As of the last barrier.
    pub common: Knowledge,
    /// The threads that may know more.
    apart: BTreeMap<u16, Thread>,
    /// The first `taken` belong to threads.
    pub actors: Vec<u32>,
    taken: usize,
    /// By actor: when it first stored to a heap since a fence for the system last covered it.
    unfenced: BTreeMap<u32, u32>,
}

impl Threads {
    pub fn new(common: Knowledge, actors: Vec<u32>) -> Self {
        Self { common, apart: BTreeMap::new(), actors, taken: 0, unfenced: BTreeMap::new() }
    }

    /// The thread's actor, and the rest of what it knows.
    pub fn get(&mut self, thread: u16, order: &mut Order) -> (u32, &mut Knowledge) {
        let Self { common, apart, actors, taken, .. } = self;
        let Thread { actor, knows } =
            apart.entry(thread).or_insert_with(|| Thread { actor: None, knows: common.clone() });
        let actor = *actor.get_or_insert_with(|| {
            if *taken == actors.len() {
                actors.push(order.add_actor());
            }
            *taken += 1;
            order.join(actors[*taken - 1], &knows.clock);
            actors[*taken - 1]
        });
        (actor, knows)
    }

    fn pooled<'a>(&self, threads: impl Iterator<Item = &'a Thread>, order: &Order) -> Knowledge {
        let mut all = self.common.clone();
        for Thread { actor, knows } in threads {
            all.join(knows);
            actor.iter().for_each(|&actor| all.clock.join(order.clock(actor)));
        }
        all
    }

    pub fn meet_all(&mut self, order: &Order) {
        self.common = self.pooled(self.apart.values(), order);
        self.apart.clear();
        self.taken = 0;
    }

    pub fn meet(&mut self, threads: impl Iterator<Item = u16> + Clone, order: &mut Order) {
        let all = self.pooled(threads.clone().filter_map(|thread| self.apart.get(&thread)), order);
        for thread in threads {
            let actor = self.apart.get(&thread).and_then(|it| it.actor);
            actor.into_iter().for_each(|actor| order.join(actor, &all.clock));
            self.apart.insert(thread, Thread { actor, knows: all.clone() });
        }
    }

    /// `bits` has a reach, and whether it acquires and releases.
    pub fn fence(&mut self, thread: u16, bits: u8, order: &mut Order) {
        let ((actor, knows), reach) = (self.get(thread, order), usize::from(bits % ACQUIRES));
        if bits & ACQUIRES != 0 {
            knows.acquirable[..=reach].iter().for_each(|clock| order.join(actor, clock));
        }
        if bits & RELEASES != 0 {
            let clock = order.clock(actor);
            knows.released[..=reach].fill(clock.clone());
            self.unfenced.retain(|&actor, time| reach < SYSTEM || clock.time(actor) < *time);
        }
    }

    pub fn note_store(&mut self, actor: u32, order: &Order) {
        self.unfenced.entry(actor).or_insert(order.now(actor).time);
    }

    /// What an actor knows, up to each store that no fence has covered.
    pub fn without_unfenced(&self, actor: u32, order: &Order) -> Clock {
        order.clock(actor).before(self.unfenced.iter().map(|(&actor, &time)| Epoch { actor, time }))
    }
}
