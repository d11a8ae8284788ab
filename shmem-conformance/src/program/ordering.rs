//! What the memory model orders, and so where a program needs barriers to be free of races.

use std::collections::BTreeSet;

use super::model::{Plan, Span};
use super::{Action, STREAMS, Step, Streams, WORLD};

/// Something on one PE whose work runs in order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Queue {
    Stream { pe: usize, index: usize },
    Team { pe: usize, team: usize },
}

fn stream(pe: usize, streams: Streams) -> Queue {
    Queue::Stream { pe, index: streams.of(pe) }
}

#[derive(Clone)]
pub(super) struct Access {
    /// Whose memory.
    pub pe: usize,
    pub span: Span,
    pub writes: bool,
    /// The PE on which it starts, on one of `streams`.
    issuer: usize,
    streams: Streams,
    /// The queues whose later work is ordered after it.
    precedes: BTreeSet<Queue>,
}

impl Access {
    /// Whether it races with an `earlier` one, if it is part of a collective on `team`.
    fn races(&self, team: Option<usize>, earlier: &Self) -> bool {
        let follows = |queue| earlier.precedes.contains(&queue);
        (self.writes || earlier.writes)
            && self.pe == earlier.pe
            && self.span.overlaps(&earlier.span)
            && !follows(stream(self.issuer, self.streams))
            && !team.is_some_and(|team| follows(Queue::Team { pe: self.issuer, team }))
    }
}

pub(super) fn accesses(&Step { action, streams, .. }: &Step, plan: &Plan) -> Vec<Access> {
    let Plan { ref actors, peer, ref dst, ref src, .. } = *plan;
    let of_one_actor = |&issuer: &usize| {
        let here = Some(issuer);
        let write = |pe, span: &Span, done_on: Option<usize>| {
            let precedes = done_on.map(|pe| stream(pe, streams)).into_iter().collect();
            Access { pe, span: span.clone(), writes: true, issuer, streams, precedes }
        };
        let read = |pe| Access { writes: false, ..write(pe, src, here) };
        match action {
            Action::Put | Action::PutStrided => vec![read(issuer), write(peer, dst, None)],
            Action::PutSignal => vec![read(issuer), write(peer, dst, Some(peer))],
            Action::Get => vec![read(peer), write(issuer, dst, here)],
            Action::Copy | Action::Collective { .. } => {
                vec![read(issuer), write(issuer, dst, here)]
            }
            Action::Fill(_) => vec![write(issuer, dst, here)],
            Action::Atomic(_) | Action::HostPut(_) => vec![write(peer, dst, None)],
            Action::FetchAtomic(_) => vec![write(peer, dst, here), write(issuer, src, here)],
            Action::Quiet | Action::Event | Action::Barrier { .. } | Action::Replace => Vec::new(),
        }
    };
    actors.iter().flat_map(of_one_actor).collect()
}

pub(super) struct Ordering {
    world: Vec<usize>,
    /// Since the host last waited for all streams.
    accesses: Vec<Access>,
}

impl Ordering {
    pub fn new(n_pes: usize) -> Self {
        Self { world: (0..n_pes).collect(), accesses: Vec::new() }
    }

    pub fn forget(&mut self, buffer: usize) {
        self.accesses.retain(|access| access.span.buffer != buffer);
    }

    /// Adds a step, after the barriers of the world that keep it from racing, which it gives.
    pub fn admit(&mut self, step: &Step, actors: &[usize], accesses: &[Access]) -> Vec<Streams> {
        let Step { action, streams, .. } = *step;
        if let Action::HostPut(_) = action {
            self.accesses.clear();
            return Vec::new();
        }
        let mut barriers = Vec::new();
        let races = |old: &&Access| accesses.iter().any(|new| new.races(action.team(), old));
        while let Some(old) = self.accesses.iter().find(races) {
            // A barrier on its own streams completes it. Only the team's order then leads to this step's.
            let is_complete = |&pe: &usize| old.precedes.contains(&Queue::Team { pe, team: WORLD });
            let on = if self.world.iter().all(is_complete) { streams } else { old.streams };
            self.barrier(WORLD, &self.world.clone(), on);
            barriers.push(on);
        }
        self.accesses.extend_from_slice(accesses);
        let (pe, here) = (actors[0], stream(actors[0], streams));
        match action {
            Action::Quiet => self.quiet(here),
            Action::Event => {
                self.link(&[here], &[Queue::Stream { pe, index: (streams.of(pe) + 1) % STREAMS }]);
            }
            Action::Barrier { team } => self.barrier(team, actors, streams),
            Action::Collective { team, .. } => actors.iter().for_each(|&pe| {
                let both = [stream(pe, streams), Queue::Team { pe, team }];
                self.link(&both, &both);
            }),
            _ => {}
        }
        barriers
    }

    /// Orders later work on each of `later` after what precedes any of `earlier`.
    fn link(&mut self, earlier: &[Queue], later: &[Queue]) {
        for Access { precedes, .. } in &mut self.accesses {
            if earlier.iter().any(|queue| precedes.contains(queue)) {
                precedes.extend(later);
            }
        }
    }

    fn quiet(&mut self, on: Queue) {
        for access in self.accesses.iter_mut().filter(|it| stream(it.issuer, it.streams) == on) {
            access.precedes.insert(on);
        }
    }

    fn barrier(&mut self, team: usize, members: &[usize], streams: Streams) {
        members.iter().for_each(|&pe| self.quiet(stream(pe, streams)));
        let queues = |&pe: &usize| [stream(pe, streams), Queue::Team { pe, team }];
        let all: Vec<_> = members.iter().flat_map(queues).collect();
        self.link(&all, &all);
    }
}
