//! What a block's threads have done since the model last looked, in as few steps as will do.
//!
//! One step for each thread would make a range of memory into as many pieces. But threads that know the same, and
//! that go on to the same barrier, can stand for each other: nobody can learn of one's accesses and not of the rest.
//! So theirs are merged, once a look has shown that they do not race among themselves.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;

use crate::runner::{Access, AccessKind, Event};

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    /// The thread made these, or stands for those that did.
    Accesses(u16, Vec<Access>),
    /// It has `FenceBits`.
    Fence(u16, u8),
    /// A warp's first thread, and the mask of its lanes that meet.
    WarpMeets(u16, u64),
    BlockMeets,
}

pub(super) struct Trace {
    /// The heaps, and the private memory that the launch was given.
    watched: Vec<Range<usize>>,
    pub shared: Range<usize>,
    /// Those of the thread that is running.
    running: Vec<Access>,
    /// By thread: those that it made before it last stopped.
    held: Vec<Vec<Access>>,
    /// By thread. It is equal for those that know the same, and zero after the block's barrier.
    kin: Vec<u64>,
    last_kin: u64,
    /// By kin: those of the threads that have come to the barrier or ended.
    settled: BTreeMap<u64, Vec<Access>>,
    /// Others may see a flag at any time, so the model must hear of it first.
    has_settled_flags: bool,
    steps: Vec<Step>,
    has_steps_since_barrier: bool,
}

fn has_flags(accesses: &[Access]) -> bool {
    accesses.iter().any(|access| !access.kind.is_plain())
}

impl Trace {
    pub fn new(watched: Vec<Range<usize>>, threads: usize) -> Self {
        let (shared, running, last_kin, settled, steps) = Default::default();
        Self {
            watched,
            shared,
            running,
            held: vec![Vec::new(); threads],
            kin: vec![0; threads],
            last_kin,
            settled,
            has_settled_flags: false,
            steps,
            has_steps_since_barrier: false,
        }
    }

    pub fn is_watched(&self, address: usize) -> bool {
        self.shared.contains(&address) || self.watched.iter().any(|range| range.contains(&address))
    }

    pub fn access(&mut self, access: Access) {
        if self.is_watched(access.addresses.start) {
            self.running.push(access);
        }
    }

    pub fn event(&mut self, event: Event, subject: u64, detail: u64) {
        let thread = subject as u16;
        match event {
            Event::SharedMemory => self.shared = subject as usize..(subject + detail) as usize,
            Event::Holds if !has_flags(&self.running) => self.hold(thread),
            Event::Holds | Event::StepsOut => self.step_out(thread),
            Event::Settles => {
                self.has_settled_flags |= has_flags(&self.running);
                self.hold(thread);
                let held = &mut self.held[usize::from(thread)];
                if !held.is_empty() {
                    self.settled.entry(self.kin[usize::from(thread)]).or_default().append(held);
                }
            }
            Event::BlockMeets => self.meet_block(),
            Event::WarpMeets => self.meet_warp(thread, detail),
            Event::Fences => {
                self.step_out(thread);
                self.steps.push(Step::Fence(thread, detail as u8));
            }
        }
    }

    fn hold(&mut self, thread: u16) {
        let own = self.running.drain(..).map(|access| Access { thread, ..access });
        self.held[usize::from(thread)].extend(own);
    }

    /// The running thread is about to learn or to tell something, which makes it unlike all others.
    pub fn step_out(&mut self, thread: u16) {
        self.report_flags();
        self.hold(thread);
        let own = mem::take(&mut self.held[usize::from(thread)]);
        self.report(own);
        self.kin[usize::from(thread)] = self.new_kin();
    }

    fn new_kin(&mut self) -> u64 {
        self.has_steps_since_barrier = true;
        self.last_kin += 1;
        self.last_kin
    }

    fn meet_warp(&mut self, first: u16, lanes: u64) {
        self.report_flags();
        let (kin, mut by_kin) = (self.new_kin(), BTreeMap::<_, Vec<_>>::new());
        for thread in threads_of(first, lanes).map(usize::from) {
            let was = mem::replace(&mut self.kin[thread], kin);
            by_kin.entry(was).or_default().append(&mut self.held[thread]);
        }
        by_kin.into_values().for_each(|accesses| self.report(accesses));
        self.steps.push(Step::WarpMeets(first, lanes));
    }

    pub fn meet_block(&mut self) {
        self.report_settled();
        if mem::take(&mut self.has_steps_since_barrier) {
            self.kin.fill(0);
            self.steps.push(Step::BlockMeets);
        }
    }

    fn report_flags(&mut self) {
        if self.has_settled_flags {
            self.report_settled();
        }
    }

    pub fn report_settled(&mut self) {
        self.has_settled_flags = false;
        mem::take(&mut self.settled).into_values().for_each(|accesses| self.report(accesses));
    }

    /// `accesses` are those of threads that can stand for each other.
    fn report(&mut self, mut accesses: Vec<Access>) {
        let Some(first) = accesses.first().map(|access| access.thread) else { return };
        self.has_steps_since_barrier = true;
        accesses.sort_unstable_by_key(|access| access.addresses.start);
        if !has_race(&accesses) {
            return self.steps.push(Step::Accesses(first, merged(&accesses)));
        }
        // The model then finds the race, and knows its threads.
        accesses.sort_by_key(|access| access.thread);
        let each = accesses.chunk_by(|one, other| one.thread == other.thread);
        self.steps.extend(each.map(|own| Step::Accesses(own[0].thread, merged(own))));
    }

    pub fn take_steps(&mut self) -> Vec<Step> {
        mem::take(&mut self.steps)
    }
}

pub(super) fn threads_of(first: u16, lanes: u64) -> impl Iterator<Item = u16> + Clone {
    (0..64).filter(move |lane| lanes >> lane & 1 == 1).map(move |lane| first + lane)
}

/// Whether two threads' accesses conflict. They are sorted by their starts.
fn has_race(accesses: &[Access]) -> bool {
    /// By class: plain loads and stores, and a flag's loads and updates.
    const CONFLICTS: [&[usize]; 4] = [&[1, 3], &[0, 1, 2, 3], &[1], &[0, 1]];
    // For each class, the furthest end and its thread, and the furthest end of any other thread.
    let mut reach = [(0, Access::SEVERAL, 0); 4];
    accesses.iter().any(|&Access { addresses: Range { start, end }, kind, thread, .. }| {
        let class = 2 * usize::from(!kind.is_plain()) + usize::from(kind.writes());
        let races = CONFLICTS[class].iter().any(|&other| {
            let (furthest, its_thread, of_others) = reach[other];
            start < if its_thread == thread { of_others } else { furthest }
        });
        let (furthest, its_thread, of_others) = &mut reach[class];
        if *its_thread != thread {
            *of_others = end.min(*furthest).max(*of_others);
        }
        if end > *furthest {
            (*furthest, *its_thread) = (end, thread);
        }
        races
    })
}

/// Makes the accesses of each instruction into ranges. They are sorted by their starts.
fn merged(accesses: &[Access]) -> Vec<Access> {
    // Where each instruction's last range is. Two that share an entry only merge less.
    let (mut last, mut ranges) = ([usize::MAX; 251], Vec::<Access>::new());
    for next in accesses {
        let index = &mut last[(2 * next.code as usize + usize::from(next.kind.writes())) % 251];
        // An atomic's width must be kept.
        let touches = |kept: &Access| match next.kind {
            AccessKind::Load | AccessKind::Store => next.addresses.start <= kept.addresses.end,
            _ => next.addresses == kept.addresses,
        };
        match ranges.get_mut(*index) {
            Some(kept) if (kept.code, kept.kind) == (next.code, next.kind) && touches(kept) => {
                kept.addresses.end = kept.addresses.end.max(next.addresses.end);
                if kept.thread != next.thread {
                    kept.thread = Access::SEVERAL;
                }
            }
            _ => {
                *index = ranges.len();
                ranges.push(next.clone());
            }
        }
    }
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sweep_finds_a_race_exactly_where_some_pair_has_one() {
        use AccessKind::*;
        let (mut rng, mut racy) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let access = |_| {
                let (start, kind) =
                    (rng.usize(..40), [Load, Store, FlagLoad, FlagStore][rng.usize(..4)]);
                Access {
                    addresses: start..start + rng.usize(1..12),
                    kind,
                    code: 0,
                    thread: rng.u16(..3),
                }
            };
            let mut all = Vec::from_iter((0..6).map(access));
            all.sort_by_key(|access| access.addresses.start);
            let races = |one: &Access, other: &Access| {
                one.thread != other.thread
                    && one.addresses.contains(&other.addresses.start)
                    && (one.kind.writes() || other.kind.writes())
                    && (one.kind.is_plain() || other.kind.is_plain())
            };
            let expected = all.iter().any(|one| all.iter().any(|other| races(one, other)));
            assert_eq!(has_race(&all), expected, "{all:?}");
            racy += usize::from(expected);
        }
        assert!((2000..18_000).contains(&racy));
    }
}
