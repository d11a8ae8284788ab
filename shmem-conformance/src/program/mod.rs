//! Random programs, and their comparison with a sequential model.

mod model;
mod ordering;
mod run;

use std::fmt;

use proptest::prelude::*;
use shmem_api::{AtomicOp, Operation, ReduceOp};

use crate::batch::Kind;

const BUFFERS: usize = 3;
/// Elements in a buffer. It is enough for a collective to leave a backend's low-latency algorithms.
const LEN: usize = 20_000;
/// Teams are the world, and the rows and columns of a grid this wide.
const ROW_LEN: usize = 2;
const WORLD: usize = 0;
const STREAMS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Put,
    PutStrided,
    /// The peer's stream waits for the signal.
    PutSignal,
    Get,
    Copy,
    Fill(u32),
    Atomic(AtomicOp<u32>),
    FetchAtomic(AtomicOp<u32>),
    Quiet,
    /// The actor's next stream waits for this one.
    Event,
    HostPut(u32),
    /// On the world, or on the actor's row or column.
    Collective {
        kind: Kind,
        team: usize,
    },
    Barrier {
        team: usize,
    },
    /// Drops a buffer with work in flight, on the actor last, and allocates another.
    Replace,
}

/// Which of its streams each PE uses: the first number, plus the second for each PE before it.
#[derive(Clone, Copy, Debug)]
struct Streams(usize, usize);

impl Streams {
    fn of(self, pe: usize) -> usize {
        (self.0 + self.1 * pe) % STREAMS
    }
}

/// Any numbers make a valid step, because they are folded into range. That lets programs shrink.
#[derive(Clone, Copy, Debug)]
struct Step {
    action: Action,
    streams: Streams,
    /// Whether a collective is captured, and queued as a graph.
    is_replayed: bool,
    actor: usize,
    peer: usize,
    /// A buffer, and an element of it.
    dst: (usize, usize),
    src: (usize, usize),
    len: usize,
}

/// A random sequence of operations on several streams and teams, for any number of PEs. It is free of
/// races, because barriers are put in wherever the memory model asks for them, and nowhere else.
#[derive(Clone)]
pub struct Program {
    steps: Vec<Step>,
    /// Whether the streams start only when the host waits for them, and so all have work at once.
    is_held_back: bool,
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a program{}:", if self.is_held_back { " that is held back" } else { "" })?;
        for (index, step) in self.steps.iter().enumerate() {
            let Step { action, streams, is_replayed, actor, peer, dst, src, len } = step;
            let graph = if *is_replayed && action.team().is_some() { " in a graph" } else { "" };
            write!(f, "\n{index}: {action:?}{graph} on {streams:?}, PE {actor} with {peer}, ")?;
            write!(f, "{len} from {src:?} to {dst:?}")?;
        }
        Ok(())
    }
}

fn actions() -> impl Strategy<Value = Action> {
    use prop::sample::select;
    let atomic = || {
        (0..5_usize, any::<u32>()).prop_map(|(which, it)| {
            [AtomicOp::Add, AtomicOp::Set, AtomicOp::And, AtomicOp::Or, AtomicOp::Xor][which](it)
        })
    };
    let kind = (0..6_usize, select(ReduceOp::ALL), 0..8_usize).prop_map(|(which, op, root)| {
        let reductions = [Kind::AllReduce(op), Kind::ReduceScatter(op), Kind::Staged(op)];
        [[Kind::Broadcast(root), Kind::AllGather, Kind::AllToAll], reductions].concat()[which]
    });
    prop_oneof![
        8 => select(&[Action::Put, Action::PutStrided, Action::PutSignal, Action::Get][..]),
        4 => select(&[Action::Copy, Action::Quiet, Action::Event, Action::Replace][..]),
        1 => any::<u32>().prop_map(Action::Fill),
        1 => any::<u32>().prop_map(Action::HostPut),
        1 => atomic().prop_map(Action::Atomic),
        1 => atomic().prop_map(Action::FetchAtomic),
        1 => (0..3_usize).prop_map(|team| Action::Barrier { team }),
        9 => (kind, 0..3_usize).prop_map(|(kind, team)| Action::Collective { kind, team }),
    ]
}

impl Program {
    /// Programs of up to 60 steps.
    pub fn strategy() -> impl Strategy<Value = Self> {
        // Most operands crowd at the start of their buffers, so that steps depend on each other.
        let place = || (0..BUFFERS, prop_oneof![4 => 0..24_usize, 1 => 0..LEN]);
        let len = prop_oneof![4 => 0..40_usize, 1 => 0..LEN];
        let streams = (0..STREAMS, 0..STREAMS).prop_map(|(first, step)| Streams(first, step));
        let how = (actions(), streams, prop::bool::weighted(0.2));
        let step = (how, 0..64_usize, 0..64_usize, place(), place(), len).prop_map(
            |((action, streams, is_replayed), actor, peer, dst, src, len)| Step {
                action,
                streams,
                is_replayed,
                actor,
                peer,
                dst,
                src,
                len,
            },
        );
        (prop::collection::vec(step, 0..=60), prop::bool::weighted(0.7))
            .prop_map(|(steps, is_held_back)| Self { steps, is_held_back })
    }
}

impl Action {
    fn operation(self) -> Operation {
        match self {
            Self::Put | Self::HostPut(_) => Operation::Put,
            Self::PutStrided => Operation::PutStrided,
            Self::PutSignal => Operation::PutSignal,
            Self::Get => Operation::Get,
            Self::Copy => Operation::Copy,
            Self::Fill(_) => Operation::Fill,
            Self::Atomic(_) | Self::FetchAtomic(_) => Operation::Atomic,
            Self::Quiet => Operation::Quiet,
            Self::Event => Operation::Event,
            Self::Collective { kind, .. } => kind.operation(),
            Self::Barrier { .. } => Operation::Barrier,
            Self::Replace => Operation::Alloc,
        }
    }

    fn team(self) -> Option<usize> {
        match self {
            Self::Collective { team, .. } | Self::Barrier { team } => Some(team),
            _ => None,
        }
    }
}
