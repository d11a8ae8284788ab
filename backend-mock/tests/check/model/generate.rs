//! Programs that are nearly right. Steps drawn at random would almost never synchronize, so a program
//! is a chain of accesses to one cell, each handed to the next by a link that may or may not suffice.

use std::collections::HashMap;

use fastrand::Rng;
use shmem_api::SignalOp;

use super::{Cell, Program, Queued, STREAMS, Step};

// What each PE uses its cells for.
const DATA: usize = 0;
const SPARE: usize = 1;
const SIGNALS: [usize; 2] = [2, 3];
const SOURCE: usize = 4;
const REDUCED: usize = 5;
/// And the next: one for each stream.
const RESULT: usize = 6;

/// A PE, and one of its streams or its host.
type Actor = (usize, Option<usize>);

struct Generator {
    rng: Rng,
    program: Program,
    /// What each signal would hold if all its updates had landed in order.
    counts: HashMap<Cell, u64>,
}

pub fn program(seed: u64) -> Program {
    let mut rng = Rng::with_seed(seed);
    let n_pes = rng.usize(2..=3);
    let mut it = Generator { rng, program: vec![Vec::new(); n_pes], counts: HashMap::new() };
    let contested = (it.pe(), if it.one_in(6) { SIGNALS[0] } else { DATA });
    let mut actor = it.actor();
    let mut signalled = it.access(actor, contested);
    for _ in 0..it.rng.usize(1..=2) {
        // The chain may pass through an actor that touches nothing.
        for _ in 0..1 + usize::from(it.one_in(4)) {
            if it.one_in(4) {
                it.noise(actor, contested.0);
            }
            actor = it.hand_over(actor, signalled.take());
        }
        signalled = it.access(actor, contested);
    }
    it.finish()
}

impl Generator {
    fn one_in(&mut self, cases: u32) -> bool {
        self.rng.u32(..cases) == 0
    }

    fn pe(&mut self) -> usize {
        self.rng.usize(..self.program.len())
    }

    fn actor(&mut self) -> Actor {
        let pe = self.pe();
        self.actor_of(pe)
    }

    fn actor_of(&mut self, pe: usize) -> Actor {
        (pe, [None, Some(0), Some(0), Some(1)][self.rng.usize(..4)])
    }

    fn push(&mut self, (pe, stream): Actor, on_host: Step, queued: Queued) {
        self.program[pe].push(stream.map_or(on_host, |on| Step::On(on, queued)));
    }

    fn queue(&mut self, pe: usize, on: usize, queued: Queued) {
        self.program[pe].push(Step::On(on, queued));
    }

    fn update(&mut self, signal: Cell) -> SignalOp {
        let (overwrites, count) = (self.one_in(4), self.counts.entry(signal).or_default());
        *count += 1;
        if overwrites { SignalOp::Set(*count) } else { SignalOp::Add(1) }
    }

    /// Gives the signal that vouches for the access, if there is one.
    fn access(&mut self, actor @ (pe, stream): Actor, cell: Cell) -> Option<Cell> {
        let result = RESULT + stream.unwrap_or(0);
        match (self.rng.u32(..8), stream) {
            (0 | 1, Some(on)) => {
                let signal =
                    (cell.0, SIGNALS[if cell.1 == DATA { self.rng.usize(..2) } else { 1 }]);
                let op = self.update(signal);
                self.counts.remove(&cell);
                self.queue(
                    pe,
                    on,
                    Queued::Put { dst: cell, src: SOURCE, signal: Some((signal.1, op)) },
                );
                return Some(signal);
            }
            (2, Some(on)) if cell.0 == pe => {
                self.counts.remove(&cell);
                self.queue(pe, on, Queued::Fill(cell.1));
            }
            (3, Some(on)) if cell == (pe, DATA) => {
                let other = (pe + 1) % self.program.len();
                self.queue(pe, on, Queued::Put { dst: (other, SPARE), src: DATA, signal: None });
            }
            (0..=3, _) => {
                self.counts.remove(&cell);
                self.push(
                    actor,
                    Step::Write(cell),
                    Queued::Put { dst: cell, src: SOURCE, signal: None },
                );
            }
            (4, Some(on)) => {
                *self.counts.entry(cell).or_default() += 1;
                self.queue(pe, on, Queued::FetchAdd { old: result, target: cell });
            }
            (4 | 5, _) => {
                let op = self.update(cell);
                self.push(actor, Step::Signal(cell, op), Queued::Signal(cell, op));
            }
            _ => self.push(actor, Step::Read(cell), Queued::Get { dst: result, src: cell }),
        }
        None
    }

    /// Something that can be mistaken for the chain's own signal.
    fn noise(&mut self, actor: Actor, to: usize) {
        let sender = if self.rng.bool() { actor } else { self.actor() };
        let signal = (to, SIGNALS[self.rng.usize(..2)]);
        let op = self.update(signal);
        let put = Queued::Put { dst: (to, SPARE), src: SOURCE, signal: Some((signal.1, op)) };
        let queued = if self.rng.bool() { put } else { Queued::Signal(signal, op) };
        self.push(sender, Step::Signal(signal, op), queued);
    }

    fn wait(&mut self, signal: Cell) -> Actor {
        let (next, count) =
            (self.actor_of(signal.0), self.counts.get(&signal).copied().unwrap_or(0));
        let value = match self.rng.u32(..24) {
            0 => count + 1,
            1..=4 => count.saturating_sub(1).max(1),
            _ => count,
        };
        self.push(next, Step::Wait(signal.1, value), Queued::Wait(signal.1, value));
        next
    }

    /// Links `actor` to the next in the chain, and gives that one.
    fn hand_over(&mut self, actor @ (pe, stream): Actor, signalled: Option<Cell>) -> Actor {
        if let Some(signal) = signalled.filter(|_| !self.one_in(4)) {
            return self.wait(signal);
        }
        if let Some(on) = stream {
            match self.rng.u32(..5) {
                0 => {}
                1 | 2 => self.queue(pe, on, Queued::Fence),
                _ => self.queue(pe, on, Queued::Quiet),
            }
        }
        match (self.rng.u32(..10), stream) {
            (0, _) => actor,
            (1, None) => self.actor_of(pe),
            (1, Some(on)) => {
                self.queue(pe, 1 - on, Queued::AwaitEvent);
                (pe, Some(1 - on))
            }
            (2, Some(on)) => {
                let step =
                    if self.rng.bool() { Step::Synchronize(on) } else { Step::AwaitEvent(on) };
                self.program[pe].push(step);
                (pe, None)
            }
            (2 | 3, _) => {
                if let Some(on) = stream.filter(|_| !self.one_in(3)) {
                    self.program[pe].push(Step::Synchronize(on));
                }
                self.program.iter_mut().for_each(|steps| steps.push(Step::Barrier));
                self.actor()
            }
            (4 | 5, _) => {
                let (root, cell) = (self.pe(), if self.one_in(3) { DATA } else { REDUCED });
                let collectives = [
                    Queued::Sync,
                    Queued::Barrier,
                    Queued::AllReduce { dst: REDUCED, src: cell },
                    Queued::Broadcast { cell, root },
                ];
                let collective = collectives[self.rng.usize(..4)];
                let next = self.pe();
                // A second collective hands the chain on to whichever stream each PE queues it on.
                let collectives = [collective, Queued::Sync];
                let mut last = [0; 3];
                for &collective in &collectives[..1 + usize::from(self.one_in(3))] {
                    for (member, on) in last.iter_mut().enumerate().take(self.program.len()) {
                        *on = usize::from(self.one_in(3));
                        self.queue(member, *on, collective);
                    }
                }
                (next, Some(last[next]))
            }
            (way, _) => {
                let signal = (self.pe(), SIGNALS[self.rng.usize(..2)]);
                if let (6, Some(on)) = (way, stream) {
                    *self.counts.entry(signal).or_default() += 1;
                    self.queue(pe, on, Queued::FetchAdd { old: RESULT + on, target: signal });
                } else {
                    let op = self.update(signal);
                    self.push(actor, Step::Signal(signal, op), Queued::Signal(signal, op));
                }
                self.wait(signal)
            }
        }
    }

    fn finish(mut self) -> Program {
        for pe in 0..self.program.len() {
            for on in 0..STREAMS {
                let is_used = self.program[pe]
                    .iter()
                    .any(|step| matches!(step, Step::On(used, _) if *used == on));
                if is_used && !self.one_in(16) {
                    self.program[pe].push(Step::Synchronize(on));
                }
            }
        }
        self.program
    }
}
