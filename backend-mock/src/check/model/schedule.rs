//! Which step comes next. A seed picks one of a few strategies, and all their random choices.

use std::collections::BinaryHeap;

use fastrand::Rng;

/// Something that may be able to take a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    /// A thread that is inside a call.
    Caller(usize),
    Stream(usize),
    /// A block of a kernel.
    Block(usize),
    /// Something in flight, which can land.
    Packet(usize),
}

#[derive(Clone, Copy)]
enum Strategy {
    /// Nothing lands while anything else can step, and a straggling PE is later still.
    Late { landings: Pick, straggler: Option<usize> },
    /// Every step has a random priority, but hosts may run ahead of all streams, as on a busy GPU.
    Random { hosts_first: bool },
    /// Every host, stream and block keeps one random priority, so that some run far ahead of others.
    Ranked { salt: u64 },
}

#[derive(Clone, Copy)]
enum Pick {
    Newest,
    Oldest,
    Any,
}

pub struct Schedule {
    strategy: Strategy,
    rng: Rng,
    /// By tier, key and age; the greatest goes first.
    ready: BinaryHeap<(u8, u64, u64, Task)>,
    pushed: u64,
}

impl Schedule {
    pub fn new(seed: u64, n_pes: usize) -> Self {
        let (mut rng, round) = (Rng::with_seed(seed), seed / 4);
        let landings = [Pick::Newest, Pick::Any, Pick::Oldest, Pick::Any][(round % 4) as usize];
        let straggler = Some((round % n_pes as u64) as usize);
        let strategy = match seed % 4 {
            0 => Strategy::Late { landings, straggler: None },
            1 => Strategy::Random { hosts_first: round % 2 == 1 },
            2 => Strategy::Late { landings: Pick::Any, straggler },
            _ => Strategy::Ranked { salt: rng.u64(..) },
        };
        Self { strategy, rng, ready: BinaryHeap::new(), pushed: 0 }
    }

    /// Adds a task of `pe`. A packet is its sender's.
    pub fn push(&mut self, task: Task, pe: usize) {
        self.pushed += 1;
        let random = self.rng.u64(..);
        let (tier, key) = match (self.strategy, task) {
            (Strategy::Late { landings, straggler }, _) => {
                let tier = if straggler == Some(pe) { 0 } else { 2 };
                match (task, landings) {
                    (Task::Packet(_), Pick::Newest) => (tier, self.pushed),
                    (Task::Packet(_), Pick::Oldest) => (tier, !self.pushed),
                    (Task::Packet(_), Pick::Any) => (tier, random),
                    _ => (tier + 1, random),
                }
            }
            (Strategy::Ranked { salt }, Task::Caller(_)) => (0, rank(salt, 2 * pe)),
            (Strategy::Ranked { salt }, Task::Stream(id)) => (0, rank(salt, 2 * id + 1)),
            (Strategy::Ranked { salt }, Task::Block(id)) => (0, rank(salt, !id)),
            (Strategy::Random { hosts_first: true }, Task::Caller(_)) => (1, random),
            _ => (0, random),
        };
        self.ready.push((tier, key, !self.pushed, task));
    }

    pub fn pop(&mut self) -> Option<Task> {
        self.ready.pop().map(|(.., task)| task)
    }

    pub fn rng(&mut self) -> &mut Rng {
        &mut self.rng
    }
}

fn rank(salt: u64, id: usize) -> u64 {
    Rng::with_seed(salt ^ Rng::with_seed(id as u64).u64(..)).u64(..)
}
