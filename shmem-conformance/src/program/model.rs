//! Runs a program one step at a time on vectors.

use std::ops::Range;

use fastrand::Rng;
use shmem_api::{AtomicOp, ReduceOp};

use super::ordering::{Access, Ordering, accesses};
use super::{Action, BUFFERS, LEN, ROW_LEN, Step, Streams, WORLD};
use crate::batch::Kind;

#[derive(Clone)]
pub(super) struct Span {
    pub buffer: usize,
    pub range: Range<usize>,
}

impl Span {
    fn new(buffer: usize, start: usize, len: usize) -> Self {
        let start = start.min(LEN - len);
        Self { buffer, range: start..start + len }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.buffer == other.buffer
            && self.range.start.max(other.range.start) < self.range.end.min(other.range.end)
    }
}

/// A step, with its numbers folded into range.
pub(super) struct Plan {
    /// One PE, or a team's members.
    pub actors: Vec<usize>,
    pub peer: usize,
    pub dst: Span,
    pub src: Span,
    /// The barriers of the world that must come first.
    pub barriers: Vec<Streams>,
}

pub(super) struct Model {
    /// By PE and buffer.
    memory: Vec<Vec<Vec<u32>>>,
    random: Rng,
    ordering: Ordering,
    /// By step.
    history: Vec<Vec<Access>>,
}

impl Model {
    pub fn new(n_pes: usize) -> Self {
        let mut model = Self {
            memory: vec![vec![vec![0; LEN]; BUFFERS]; n_pes],
            random: Rng::with_seed(0),
            ordering: Ordering::new(n_pes),
            history: Vec::new(),
        };
        (0..BUFFERS).for_each(|buffer| model.renew(buffer));
        model
    }

    fn renew(&mut self, buffer: usize) {
        for buffers in &mut self.memory {
            self.random.fill(shmem_api::bytemuck::cast_slice_mut(&mut buffers[buffer]));
        }
        self.ordering.forget(buffer);
    }

    pub fn buffer(&self, pe: usize, buffer: usize) -> &[u32] {
        &self.memory[pe][buffer]
    }

    pub fn last_writer(&self, pe: usize, buffer: usize, at: usize) -> Option<usize> {
        let element = Span::new(buffer, at, 1);
        let wrote = |it: &Access| it.writes && it.pe == pe && it.span.overlaps(&element);
        self.history.iter().rposition(|accesses| accesses.iter().any(wrote))
    }

    pub fn step(&mut self, step: &Step) -> Plan {
        let mut plan = self.plan(step);
        let accesses = accesses(step, &plan);
        plan.barriers = self.ordering.admit(step, &plan.actors, &accesses);
        self.history.push(accesses);
        self.apply(step.action, &plan);
        plan
    }

    fn plan(&self, step: &Step) -> Plan {
        let n_pes = self.memory.len();
        let (actor, peer) = (step.actor % n_pes, step.peer % n_pes);
        let is_actor = |&pe: &usize| match step.action.team() {
            Some(WORLD) => true,
            Some(1) => pe / ROW_LEN == actor / ROW_LEN,
            Some(_) => pe % ROW_LEN == actor % ROW_LEN,
            None => pe == actor,
        };
        let actors: Vec<_> = (0..n_pes).filter(is_actor).collect();
        let (len, (dst_pieces, src_pieces)) = match step.action {
            Action::Atomic(_) | Action::FetchAtomic(_) => (1, (1, 1)),
            Action::PutStrided => (step.len, (2, 1)),
            Action::Collective { kind, .. } => (step.len, kind.pieces(actors.len())),
            _ => (step.len, (1, 1)),
        };
        let len = len.min(LEN / dst_pieces.max(src_pieces));
        let dst = Span::new(step.dst.0, step.dst.1, len * dst_pieces);
        let mut src = Span::new(step.src.0, step.src.1, len * src_pieces);
        if src.overlaps(&dst) {
            match step.action {
                Action::Collective { .. } if dst_pieces == src_pieces => src = dst.clone(),
                _ => src.buffer = (src.buffer + 1) % BUFFERS,
            }
        }
        Plan { actors, peer, dst, src, barriers: Vec::new() }
    }

    fn read(&self, pe: usize, span: &Span) -> Vec<u32> {
        self.memory[pe][span.buffer][span.range.clone()].to_vec()
    }

    fn at(&mut self, pe: usize, span: &Span) -> &mut [u32] {
        &mut self.memory[pe][span.buffer][span.range.clone()]
    }

    fn apply(&mut self, action: Action, plan: &Plan) {
        let Plan { ref actors, peer, ref dst, ref src, .. } = *plan;
        let actor = actors[0];
        let source = self.read(if action == Action::Get { peer } else { actor }, src);
        match action {
            Action::Put | Action::PutSignal => self.at(peer, dst).copy_from_slice(&source),
            Action::PutStrided => {
                let slots = self.at(peer, dst).iter_mut().step_by(2);
                slots.zip(source).for_each(|(slot, value)| *slot = value);
            }
            Action::Get | Action::Copy => self.at(actor, dst).copy_from_slice(&source),
            Action::Fill(value) => self.at(actor, dst).fill(value),
            Action::HostPut(value) => self.at(peer, dst).fill(value),
            Action::Atomic(op) | Action::FetchAtomic(op) => {
                let old = self.at(peer, dst)[0];
                self.at(peer, dst)[0] = match op {
                    AtomicOp::Add(value) => old.wrapping_add(value),
                    AtomicOp::Set(value) => value,
                    AtomicOp::And(value) => old & value,
                    AtomicOp::Or(value) => old | value,
                    AtomicOp::Xor(value) => old ^ value,
                    _ => old,
                };
                if matches!(action, Action::FetchAtomic(_)) {
                    self.at(actor, src)[0] = old;
                }
            }
            Action::Quiet | Action::Event | Action::Barrier { .. } => {}
            Action::Collective { kind, .. } => {
                let sources: Vec<_> = actors.iter().map(|&pe| self.read(pe, src)).collect();
                for (&pe, result) in actors.iter().zip(collective(kind, &sources)) {
                    self.at(pe, dst).copy_from_slice(&result);
                }
            }
            Action::Replace => self.renew(dst.buffer),
        }
    }
}

/// Each member's destination.
fn collective(kind: Kind, sources: &[Vec<u32>]) -> Vec<Vec<u32>> {
    let size = sources.len();
    let piece = |all: &[u32], rank| all[rank * all.len() / size..][..all.len() / size].to_vec();
    let reduce = |op| {
        let mut total = sources[0].clone();
        for source in &sources[1..] {
            total
                .iter_mut()
                .zip(source)
                .for_each(|(total, &value)| *total = combine(op, *total, value));
        }
        if op == ReduceOp::Avg {
            total.iter_mut().for_each(|total| *total /= size as u32);
        }
        total
    };
    match kind {
        Kind::Broadcast(root) => vec![sources[root % size].clone(); size],
        Kind::AllGather => vec![sources.concat(); size],
        Kind::AllToAll => {
            (0..size).map(|rank| sources.iter().flat_map(|it| piece(it, rank)).collect()).collect()
        }
        Kind::ReduceScatter(op) => {
            let total = reduce(op);
            (0..size).map(|rank| piece(&total, rank)).collect()
        }
        Kind::AllReduce(op) | Kind::Staged(op) => vec![reduce(op); size],
    }
}

fn combine(op: ReduceOp, a: u32, b: u32) -> u32 {
    match op {
        ReduceOp::Sum | ReduceOp::Avg => a.wrapping_add(b),
        ReduceOp::Product => a.wrapping_mul(b),
        ReduceOp::Min => a.min(b),
        ReduceOp::Max => a.max(b),
        ReduceOp::And => a & b,
        ReduceOp::Or => a | b,
        _ => a ^ b,
    }
}
