//! Runs a program on a PE, beside the model.

use shmem_api::{
    Buffer, Cmp, Operation, Pe, PeStream, Result, Shmem, SignalOp, Signals, Strides, Support,
};

use super::model::{Model, Span};
use super::{Action, BUFFERS, LEN, Program, ROW_LEN, STREAMS};

/// One PE's streams, which can be held back until the host waits for them.
struct Held {
    streams: Vec<PeStream>,
    gates: Option<Signals>,
    rounds: usize,
}

impl Held {
    fn new(pe: &Pe<impl Shmem>, is_held_back: bool) -> Result<Self> {
        let streams = (0..STREAMS).map(|_| pe.stream()).collect::<Result<_>>()?;
        let gates = is_held_back.then(|| pe.signals(STREAMS)).transpose()?;
        Ok(Self { streams, gates, rounds: 0 })
    }

    fn hold(&mut self) -> Result<()> {
        self.rounds += 1;
        let Some(gates) = &self.gates else { return Ok(()) };
        let opened = Cmp::Eq(self.rounds as u64);
        (0..STREAMS).try_for_each(|it| self.streams[it].wait_until(&gates.get(it)?, opened))
    }

    /// Returns once the work of every PE has landed. Neighbours start their streams in different orders.
    fn settle(&self, pe: &Pe<impl Shmem>) -> Result<()> {
        if let Some(gates) = &self.gates {
            for index in 0..STREAMS {
                let gate = gates.get((index + pe.rank() + self.rounds) % STREAMS)?;
                pe.send_signal(&gate, SignalOp::Set(self.rounds as u64), pe.rank())?;
            }
        }
        self.streams.iter().try_for_each(PeStream::synchronize)?;
        pe.barrier(pe.world())
    }
}

impl Program {
    /// Runs the program, without the operations that the backend lacks, and describes the first element
    /// on this PE that differs from the model's. Collective.
    ///
    /// # Errors
    /// Whatever a call of the program returns.
    pub fn first_difference(&self, pe: &Pe<impl Shmem>) -> Result<Option<String>> {
        let has = |operation| pe.supports(operation) != Support::Missing;
        let steps = self.steps.iter().enumerate().filter(|(_, it)| has(it.action.operation()));
        let (rank, mut model) = (pe.rank(), Model::new(pe.n_pes()));
        let (row, column) = pe.split_2d(pe.world(), ROW_LEN)?;
        let teams = [pe.world().clone(), row, column];
        let signals = pe.signals(self.steps.len())?;
        let buffers = (0..BUFFERS).map(|buffer| pe.alloc_from(model.buffer(rank, buffer)));
        let mut buffers = buffers.collect::<Result<Vec<_>>>()?;
        let mut held = Held::new(pe, self.is_held_back)?;
        held.hold()?;

        for (index, step) in steps.clone() {
            let plan = model.step(step);
            for streams in &plan.barriers {
                held.streams[streams.of(rank)].barrier(pe.world())?;
            }
            let slice = |span: &Span| buffers[span.buffer].slice(span.range.clone());
            let (dst, src) = (slice(&plan.dst)?, slice(&plan.src)?);
            let (stream, acts) =
                (&held.streams[step.streams.of(rank)], plan.actors.contains(&rank));
            match step.action {
                Action::Collective { team, .. } | Action::Barrier { team } if acts => {
                    let queue = |stream: &PeStream| match step.action {
                        Action::Collective { kind, .. } => {
                            kind.queue(stream, &teams[team], &dst, &src)
                        }
                        _ => stream.barrier(&teams[team]),
                    };
                    if step.is_replayed && has(Operation::Graph) {
                        stream.replay(&stream.capture(queue)?)?;
                    } else {
                        queue(stream)?;
                    }
                }
                Action::PutSignal => {
                    let signal = signals.get(index)?;
                    if acts {
                        stream.put_signal(&dst, &src, &signal, SignalOp::Set(1), plan.peer)?;
                    }
                    if plan.peer == rank {
                        stream.wait_until(&signal, Cmp::Eq(1))?;
                    }
                }
                Action::Event if acts => {
                    let next = &held.streams[(step.streams.of(rank) + 1) % STREAMS];
                    next.wait_event(&stream.record()?)?;
                }
                Action::HostPut(value) => {
                    held.settle(pe)?;
                    if acts {
                        pe.put(&dst, &vec![value; dst.len()], plan.peer)?;
                    }
                    pe.barrier(pe.world())?;
                    held.hold()?;
                }
                Action::Replace => {
                    drop((dst, src));
                    let old = Some(buffers.remove(plan.dst.buffer)).filter(|_| acts);
                    let new = pe.alloc_from(model.buffer(rank, plan.dst.buffer))?;
                    buffers.insert(plan.dst.buffer, new);
                    drop(old);
                }
                action if acts => action.queue(stream, &dst, &src, plan.peer)?,
                _ => {}
            }
        }
        held.settle(pe)?;

        for (index, buffer) in buffers.iter().enumerate() {
            let (found, expected) = (pe.to_vec(buffer)?, model.buffer(rank, index));
            if let Some(at) = (0..LEN).find(|&at| found[at] != expected[at]) {
                let (expected, found) = (expected[at], found[at]);
                let writer =
                    model.last_writer(rank, index, at).and_then(|it| steps.clone().nth(it));
                let writer = writer.map_or("no step".into(), |(step, _)| format!("step {step}"));
                return Ok(Some(format!(
                    "buffer {index}, element {at}: expected {expected}, found {found}; \
                     it was last written by {writer}"
                )));
            }
        }
        Ok(None)
    }
}

impl Action {
    /// For the actions that involve only the actor's stream.
    fn queue(self, on: &PeStream, dst: &Buffer<u32>, src: &Buffer<u32>, pe: usize) -> Result<()> {
        match self {
            Self::Put => on.put(dst, src, pe),
            Self::PutStrided => on.put_strided(dst, src, Strides::new(src.len(), 1).dst(2), pe),
            Self::Get => on.get(dst, src, pe),
            Self::Copy => on.copy(dst, src),
            Self::Fill(value) => on.fill(dst, value),
            Self::Atomic(op) => on.atomic(dst, 0, op, pe),
            Self::FetchAtomic(op) => on.fetch_atomic(src, dst, 0, op, pe),
            Self::Quiet => on.quiet(),
            _ => Ok(()),
        }
    }
}
