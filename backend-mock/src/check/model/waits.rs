//! Reading and updating signals and atomic words.

use shmem_api::AtomicOp;
use shmem_api::backend::{Atomic, Wait};

use super::order::{Clock, Order, Point};
use super::shadow::Mode;
use super::word::Word;
use super::{Call, Checked, Span, World};

/// A wait in progress.
#[derive(Clone, Copy, Debug)]
pub struct Waiting {
    pub wait: Wait,
    /// How many signals a wait for all has passed.
    pub passed: usize,
}

impl Waiting {
    pub fn signal(&self, pe: usize, index: usize) -> Span {
        Span::heap(pe, self.wait.offset + 8 * index, 8)
    }
}

pub(super) fn mode_of(atomic: &Atomic) -> Mode {
    let width = atomic.width as u8;
    if atomic.op == AtomicOp::Fetch { Mode::AtomicRead(width) } else { Mode::AtomicWrite(width) }
}

pub(super) fn span_of(atomic: &Atomic) -> Span {
    Span::heap(atomic.pe, atomic.offset, atomic.width)
}

impl World {
    fn word(&mut self, pe: usize, offset: usize, width: usize) -> (&mut Word, &mut Order) {
        let value = self.memory.load(Span::heap(pe, offset, width));
        let word = self.spaces[pe].words.entry(offset).or_insert_with(|| Word::new(width, value));
        // An atomic of another width, or a raw pointer, wrote it.
        if word.width != width || word.value(word.newest()) != value {
            *word = Word::new(width, value);
        }
        (word, &mut self.order)
    }

    /// Performs an atomic whose sender knew `clock`, and gives the old value. If `fetcher` is given,
    /// its actor learns that value.
    pub(super) fn apply(
        &mut self,
        atomic: &Atomic,
        point: Point,
        clock: Clock,
        fetcher: Option<Call>,
    ) -> u64 {
        let (word, order) = self.word(atomic.pe, atomic.offset, atomic.width);
        let (newest, actor) = (word.newest(), point.epoch.actor);
        let old = word.value(newest);
        let new = atomic.op.apply(old) & u64::MAX >> (64 - 8 * atomic.width);
        let is_news = fetcher.is_some() && {
            order.witness(point, point.epoch);
            word.read(newest, actor, order)
        };
        match atomic.op {
            AtomicOp::Fetch => {}
            AtomicOp::CompareSwap { expected, .. } if expected != old => {}
            op => word.update(new, matches!(op, AtomicOp::Set(_)), point, clock),
        }
        self.footprint.updates += usize::from(word.newest() != newest);
        if new != old {
            self.memory.store(span_of(atomic), new);
            self.wake_readers(atomic.pe, atomic.offset);
        } else if let Some(call) = fetcher.filter(|_| !is_news) {
            self.note_fruitless(call, atomic.pe);
        }
        if let Some(call) = fetcher {
            self.acquire_flag((atomic.pe, atomic.offset), call.pe, actor);
        }
        old
    }

    pub(super) fn wake_readers(&mut self, pe: usize, offset: usize) {
        self.callers.fruitless = 0;
        self.wake(pe);
        self.wake_waiters(pe, offset / 8 * 8);
        self.wake_pollers(pe);
    }

    /// A wait reads its signals from now until it ends.
    pub(super) fn begin_wait(&mut self, wait: Wait, call: Call, actor: u32) -> Checked<Waiting> {
        let (signals, epoch) =
            (Span::heap(call.pe, wait.offset, 8 * wait.count), self.order.tick(actor));
        self.touch(signals, Mode::AtomicRead(8), call, epoch)?;
        Ok(Waiting { wait, passed: 0 })
    }

    /// Gives the index and value of the signal that ends the wait, if one does.
    pub(super) fn try_wait(
        &mut self,
        waiting: &mut Waiting,
        call: Call,
        actor: u32,
    ) -> Option<(usize, u64)> {
        let (start, Wait { count, cmp, any, .. }) = (*waiting, waiting.wait);
        let is_met =
            |world: &Self, index| cmp.holds(world.memory.load(start.signal(call.pe, index)));
        if any {
            let first = self.schedule.rng().usize(..count);
            let index = (first..count).chain(0..first).find(|&index| is_met(self, index))?;
            return Some((index, self.observe_signal(&start, index, call, actor)));
        }
        while is_met(self, waiting.passed) {
            let value = self.observe_signal(&start, waiting.passed, call, actor);
            if waiting.passed + 1 == count {
                return Some((waiting.passed, value));
            }
            waiting.passed += 1;
        }
        None
    }

    fn observe_signal(
        &mut self,
        Waiting { wait, .. }: &Waiting,
        index: usize,
        call: Call,
        actor: u32,
    ) -> u64 {
        let offset = wait.offset + 8 * index;
        let (word, _) = self.word(call.pe, offset, 8);
        let last = word.value(word.last_read(actor).unwrap_or(0));
        let asks_again = call.stream.is_none() && wait.cmp.holds(last);
        self.observe((offset, 8), |value| wait.cmp.holds(value), asks_again, call, actor)
    }

    /// Ends a wait for a word for which a condition `holds`. A host or a thread gets the value, so one that
    /// `asks_again` must see it move on.
    pub(super) fn observe(
        &mut self,
        (offset, width): (usize, usize),
        holds: impl Fn(u64) -> bool,
        asks_again: bool,
        call: Call,
        actor: u32,
    ) -> u64 {
        let (word, order) = self.word(call.pe, offset, width);
        let update =
            if asks_again { word.newest() } else { word.earliest_to_satisfy(holds, actor, order) };
        let (value, is_news) = (word.value(update), word.read(update, actor, order));
        if asks_again && !is_news {
            self.note_fruitless(call, call.pe);
        }
        self.acquire_flag((call.pe, offset), call.pe, actor);
        value
    }
}
