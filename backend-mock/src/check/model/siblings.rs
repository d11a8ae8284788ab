//! The threads of one PE's host.
//!
//! Each is an actor. The engine sees none of their locks, channels, spawns or joins, and needs to see none: each
//! call waits at a gate, and is taken to follow all that its siblings had done when it came there. That covers
//! any real order, so no report is false. Two calls that stand at the gate together are certainly not ordered.
//!
//! Odd seeds bring that about. A younger thread runs first, up to its nth different line, and is held there
//! while the older ones run for as long as they can.

use std::mem;

use super::hosts::Want;
use super::order::Clock;
use super::{Call, World};
use crate::check::source::Source;

/// A thread that has been passed over this often, or for this many polls, is what the others wait for.
const MOST_PASSES: u64 = 512;
const MOST_POLLS: u64 = 8;

/// One thread, as a caller on one PE.
pub struct Sibling {
    pe: usize,
    /// Zero for the PE's own thread. The others are numbered by their first calls.
    pub number: u32,
    /// The different lines that it has come to, up to the one at which it is held.
    lines: Vec<Source>,
}

struct Waiter {
    caller: usize,
    /// The least goes first.
    priority: (bool, isize),
    passes: u64,
}

#[derive(Default)]
pub struct Gate {
    /// By caller.
    pub threads: Vec<Option<Sibling>>,
    /// In the order of their coming.
    waiters: Vec<Waiter>,
    /// Which of each thread's lines this seed holds.
    held_line: Option<usize>,
}

impl Gate {
    pub(super) fn new(n_pes: usize, seed: u64) -> Self {
        let threads = (0..n_pes).map(|pe| Some(Sibling { pe, number: 0, lines: Vec::new() }));
        let held_line = (seed % 2 == 1).then_some((seed / 2) as usize);
        Self { threads: threads.collect(), waiters: Vec::new(), held_line }
    }
}

impl World {
    pub(super) fn host_actor(&self, call: Call) -> u32 {
        self.hosts[call.pe].actors[call.thread as usize]
    }

    /// Takes in the calls that have come to the gate. `callers` has all that live, oldest first.
    pub fn admit(&mut self, callers: &[usize]) {
        for (age, &caller) in callers.iter().enumerate() {
            let Some(Some((call, Want::Gate))) = self.callers.parked.get(caller) else { continue };
            let (mut call, threads) = (*call, &mut self.gate.threads);
            threads.resize_with(threads.len().max(caller + 1), || None);
            let (host, order) = (&mut self.hosts[call.pe], &mut self.order);
            let me = threads[caller].get_or_insert_with(|| {
                host.actors.push(order.add_actor());
                Sibling { pe: call.pe, number: host.actors.len() as u32 - 1, lines: Vec::new() }
            });
            call.thread = me.number;
            let held_line = self.gate.held_line.filter(|_| host.actors.len() > 1);
            let is_held = held_line.is_some_and(|nth| {
                if me.lines.len() <= nth && !me.lines.contains(&call.site) {
                    me.lines.push(call.site);
                }
                me.number > 0 && me.lines.get(nth) == Some(&call.site)
            });

            let mut known = host.of_ended_threads.clone();
            let siblings = threads.iter().flatten().filter(|it| it.pe == call.pe);
            siblings.for_each(|it| known.join(order.clock(host.actors[it.number as usize])));
            order.join(host.actors[call.thread as usize], &known);
            if held_line.is_some() {
                let priority = (is_held, if is_held { age as isize } else { -(age as isize) });
                self.gate.waiters.push(Waiter { caller, priority, passes: 0 });
                self.park(caller, call, Want::Held);
            } else {
                self.park(caller, call, Want::Turn);
            }
        }
    }

    /// Lets one call through the gate, if any is held there. Nothing else can step.
    pub fn open_gate(&mut self) -> bool {
        let waiters = &mut self.gate.waiters;
        let Some(first) = waiters.first() else { return false };
        let is_awaited = first.passes > MOST_PASSES || self.callers.fruitless > MOST_POLLS;
        let best = (0..waiters.len()).min_by_key(|&index| waiters[index].priority);
        let Waiter { caller, .. } = waiters.remove(best.filter(|_| !is_awaited).unwrap_or(0));
        waiters.iter_mut().for_each(|waiter| waiter.passes += 1);
        if let Some((call, _)) = self.callers.parked[caller] {
            self.park(caller, call, Want::Turn);
        }
        true
    }

    /// Frees the number of a caller whose thread has ended.
    pub fn retire(&mut self, caller: usize) {
        if let Some(Sibling { pe, number, .. }) =
            self.gate.threads.get_mut(caller).and_then(Option::take)
        {
            let host = &mut self.hosts[pe];
            let mut known: Clock = mem::take(&mut host.of_ended_threads);
            known.join(self.order.clock(host.actors[number as usize]));
            host.of_ended_threads = known;
        }
    }
}
