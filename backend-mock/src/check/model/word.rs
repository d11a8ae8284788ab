//! The history of a word that signals or atomics update, which says what a reader of it learns.

use std::collections::BTreeMap;

use super::order::{Clock, Epoch, Order, Point};

/// How many updates a wait may look back over. The bound keeps a long pipeline linear in time.
const LOOKBACK: usize = 64;

/// A reader learns of this many updates one by one, and of more through a [`Tally`].
const FEW_UPDATES: usize = 16;

struct Update {
    value: u64,
    /// `None` for the value that the history began with.
    point: Option<Point>,
    /// The oldest update that this value is built on: the last one that overwrote the word.
    basis: usize,
    /// What the senders of those updates knew. Emptied once no wait can look back this far.
    clock: Clock,
}

struct Reader {
    index: usize,
    changes: u64,
}

/// An actor that witnesses the updates from `basis` on, one in each of its moments. Thousands of readers
/// of one count then learn one moment each.
#[derive(Clone, Copy)]
struct Tally {
    basis: usize,
    actor: u32,
}

pub struct Word {
    pub width: usize,
    /// In the order of landing; never empty.
    updates: Vec<Update>,
    /// By actor.
    readers: BTreeMap<u32, Reader>,
    tally: Option<Tally>,
    /// An actor that reads for the volatile loads of kernels, which learn nothing until a fence.
    proxy: Option<u32>,
    /// How many updates altered the value.
    changes: u64,
}

impl Word {
    pub fn new(width: usize, value: u64) -> Self {
        let first = Update { value, point: None, basis: 0, clock: Clock::default() };
        let (readers, tally, proxy, changes) = Default::default();
        Self { width, updates: vec![first], readers, tally, proxy, changes }
    }

    pub fn newest(&self) -> usize {
        self.updates.len() - 1
    }

    pub fn value(&self, index: usize) -> u64 {
        self.updates[index].value
    }

    /// Appends an update whose sender knew `clock`.
    pub fn update(&mut self, value: u64, overwrites: bool, point: Point, mut clock: Clock) {
        let (index, last) = (self.updates.len(), &self.updates[self.newest()]);
        if !overwrites {
            clock.join(&last.clock);
        }
        self.changes += u64::from(value != last.value);
        let basis = if overwrites { index } else { last.basis };
        self.updates.push(Update { value, point: Some(point), basis, clock });
        if let Some(old) = index.checked_sub(LOOKBACK + 1) {
            self.updates[old].clock = Clock::default();
        }
    }

    /// The update that `actor` read last.
    pub fn last_read(&self, actor: u32) -> Option<usize> {
        self.readers.get(&actor).map(|reader| reader.index)
    }

    /// The earliest update that could have ended a wait that the newest one ends. A waiter that
    /// happened to be slow must not learn more than a quick one would have.
    pub fn earliest_to_satisfy(
        &self,
        holds: impl Fn(u64) -> bool,
        actor: u32,
        order: &Order,
    ) -> usize {
        let floor = self.newest().saturating_sub(LOOKBACK).max(self.last_read(actor).unwrap_or(0));
        let is_known = |index: usize| {
            self.updates[index].point.is_some_and(|point| order.is_known(point, order.clock(actor)))
        };
        let mut index = self.newest();
        while index > floor && holds(self.value(index - 1)) && !is_known(index) {
            index -= 1;
        }
        index
    }

    /// The moment at which a tally knew of update `index`, and of all that it is built on.
    fn tally_up_to(&mut self, index: usize, order: &mut Order) -> Epoch {
        let basis = self.updates[index].basis;
        let tally = self.tally.filter(|tally| tally.basis == basis);
        let Tally { actor, .. } =
            *self.tally.insert(tally.unwrap_or_else(|| Tally { basis, actor: order.add_actor() }));
        for update in self.updates[basis..=index].iter().skip(order.now(actor).time as usize) {
            let now = order.tick(actor);
            update.point.into_iter().for_each(|point| order.witness(point, now));
        }
        Epoch { actor, time: (index - basis + 1) as u32 }
    }

    /// What a reader of the newest update would learn.
    pub fn knowledge(&mut self, order: &mut Order) -> Clock {
        let proxy = *self.proxy.get_or_insert_with(|| order.add_actor());
        self.read(self.newest(), proxy, order);
        order.clock(proxy).clone()
    }

    /// `actor` reads update `index`, and learns of every update that the value is built on. Gives
    /// whether the word is news to it.
    pub fn read(&mut self, index: usize, actor: u32, order: &mut Order) -> bool {
        let unread = self.last_read(actor).map_or(0, |last| last + 1);
        if index >= unread {
            order.join(actor, &self.updates[index].clock);
            let now = order.tick(actor);
            let learned = &self.updates[unread.max(self.updates[index].basis)..=index];
            if learned.len() > FEW_UPDATES {
                let tallied = self.tally_up_to(index, order);
                order.learn(actor, tallied);
            } else {
                let points = learned.iter().filter_map(|update| update.point);
                points.for_each(|point| order.witness(point, now));
            }
        }
        let before = self.readers.insert(actor, Reader { index, changes: self.changes });
        before.is_none_or(|before| before.changes != self.changes)
    }
}
