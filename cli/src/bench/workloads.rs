//! What each operation does, and what it must leave behind.

use std::fmt;
use std::time::Duration;

use anyshmem::{
    AtomicOp, Buffer, Cmp, Element, Error, Operation, Pe, PeStream, ReduceOp, Result, SignalOp,
    Support, TeamRank, bf16,
};
use clap::ValueEnum;

use super::timing::Timer;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Op {
    PutQuiet,
    Get,
    FetchAdd,
    PingpongRtt,
    BarrierAll,
    PutBw,
    /// A local copy on every PE at once: the floor for a collective of that size
    Copy,
    AllReduceF32,
    AllReduceBf16,
    AllToAll,
    AllGather,
    ReduceScatter,
    Broadcast,
    AllocFree,
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().expect("no operation is hidden").get_name())
    }
}

impl Op {
    /// The sizes to measure at, given those that were asked for.
    pub fn sizes(self, asked: &[usize], n_pes: usize) -> Vec<usize> {
        match self {
            Self::PutQuiet | Self::Get | Self::FetchAdd | Self::PingpongRtt => vec![8],
            Self::BarrierAll => vec![0],
            // These cut the source into equal parts of whole f32s.
            Self::AllToAll | Self::ReduceScatter => {
                asked.iter().map(|bytes| bytes - bytes % (4 * n_pes)).collect()
            }
            _ => asked.to_vec(),
        }
    }

    pub fn has_bandwidth(self) -> bool {
        !matches!(
            self,
            Self::PutQuiet
                | Self::Get
                | Self::FetchAdd
                | Self::PingpongRtt
                | Self::BarrierAll
                | Self::AllocFree
        )
    }
}

/// Element `index` of PE `rank`'s source: a scattered whole number from 1 to 16, so that sums are exact
/// in any order and no result is zero.
fn input(rank: usize, index: usize) -> f32 {
    (((index as u32 ^ (rank as u32).wrapping_mul(0x632b_e5ab)).wrapping_mul(0x9e37_79b1) >> 28) + 1)
        as f32
}

pub struct Bench<'a> {
    pe: &'a Pe,
    timer: Timer<'a>,
}

impl<'a> Bench<'a> {
    pub fn new(pe: &'a Pe, graph: bool) -> Result<Self> {
        Ok(Self { pe, timer: Timer { pe, stream: pe.stream()?, graph } })
    }

    /// Why `op` cannot be measured in this job, if it cannot.
    pub fn obstacle(&self, op: Op) -> Option<&'static str> {
        match op {
            Op::PutQuiet | Op::Get | Op::FetchAdd | Op::PingpongRtt | Op::PutBw
                if self.pe.n_pes() < 2 =>
            {
                Some("it needs 2 PEs")
            }
            Op::FetchAdd if self.pe.supports(Operation::Atomic) == Support::Missing => {
                Some("this job has no atomics")
            }
            Op::AllocFree if self.timer.graph => Some("a graph cannot allocate"),
            _ => None,
        }
    }

    /// The nanoseconds of one call. One-sided operations go from PE 0 to PE 1.
    pub fn measure(&self, op: Op, bytes: usize) -> Result<f64> {
        let (pe, world, len) = (self.pe, self.pe.world(), bytes / 4);
        let (rank, n_pes, part) = (pe.rank(), pe.n_pes(), len / pe.n_pes());
        let sum = |index| (0..n_pes).map(|rank| input(rank, index)).sum();
        let exact = |value| value;
        let measured = match op {
            Op::PutQuiet | Op::Get | Op::FetchAdd => self.word(op),
            Op::PingpongRtt => self.ping_pong(),
            Op::BarrierAll if self.timer.blocks() => {
                self.timer.on_host(|| pe.barrier(world)).map(|timed| timed.0)
            }
            Op::BarrierAll => {
                self.timer.on_stream(|stream| stream.barrier(world)).map(|timed| timed.0)
            }
            Op::AllocFree => {
                self.timer.on_host(|| pe.free(pe.alloc::<u8>(bytes)?)).map(|timed| timed.0)
            }
            Op::PutBw => self.bandwidth(
                [len, len],
                exact,
                |stream, dst, src| if rank == 0 { stream.put(dst, src, 1) } else { Ok(()) },
                |index| if rank == 1 { input(0, index) } else { 0.0 },
            ),
            Op::Copy => self.bandwidth(
                [len, len],
                exact,
                |stream, dst, src| stream.copy(dst, src),
                |index| input(rank, index),
            ),
            Op::AllReduceF32 => self.bandwidth(
                [len, len],
                exact,
                |stream, dst, src| stream.all_reduce(world, dst, src, ReduceOp::Sum),
                sum,
            ),
            Op::AllReduceBf16 => self.bandwidth(
                [2 * len; 2],
                bf16::from_f32,
                |stream, dst, src| stream.all_reduce(world, dst, src, ReduceOp::Sum),
                sum,
            ),
            Op::AllToAll => self.bandwidth(
                [len, len],
                exact,
                |stream, dst, src| stream.all_to_all(world, dst, src),
                |index| input(index / part, rank * part + index % part),
            ),
            Op::AllGather => self.bandwidth(
                [len.saturating_mul(n_pes), len],
                exact,
                |stream, dst, src| stream.all_gather(world, dst, src),
                |index| input(index / len, index % len),
            ),
            Op::ReduceScatter => self.bandwidth(
                [part, len],
                exact,
                |stream, dst, src| stream.reduce_scatter(world, dst, src, ReduceOp::Sum),
                |index| sum(rank * part + index),
            ),
            Op::Broadcast => self.bandwidth(
                [len, len],
                exact,
                |stream, dst, src| stream.broadcast(world, dst, src, TeamRank(0)),
                |index| input(0, index),
            ),
        };
        measured.map_err(|error| match error {
            Error::Other(wrong) => Error::other(format!("{op} of {bytes} bytes: {wrong}")),
            error => error,
        })
    }

    /// `lens` are those of the destination and the source.
    fn bandwidth<T: Element>(
        &self,
        lens: [usize; 2],
        round: impl Fn(f32) -> T,
        queue: impl Fn(&PeStream, &Buffer<T>, &Buffer<T>) -> Result<()>,
        expected: impl Fn(usize) -> f32,
    ) -> Result<f64> {
        const CHUNK: usize = 1 << 18;
        let pe = self.pe;
        let (dst, src) = (pe.alloc::<T>(lens[0])?, pe.alloc::<T>(lens[1])?);
        let chunks =
            |len: usize| (0..len).step_by(CHUNK).map(move |start| start..len.min(start + CHUNK));
        for chunk in chunks(src.len()) {
            pe.write(
                &src.slice(chunk.clone())?,
                &chunk.map(|index| round(input(pe.rank(), index))).collect::<Vec<_>>(),
            )?;
        }
        let (nanoseconds, _) = self.timer.on_stream(|stream| queue(stream, &dst, &src))?;
        for chunk in chunks(dst.len()) {
            let mut found = chunk.clone().zip(pe.to_vec(&dst.slice(chunk)?)?);
            if let Some((index, found)) =
                found.find(|&(index, found)| found != round(expected(index)))
            {
                return Err(Error::other(format!(
                    "element {index} is {found:?}, not {}",
                    expected(index)
                )));
            }
        }
        Ok(nanoseconds)
    }

    fn word(&self, op: Op) -> Result<f64> {
        const VALUE: u64 = 0x5eed;
        let (pe, timer) = (self.pe, &self.timer);
        let (source, target, mut fetched) = (pe.alloc_from(&[VALUE])?, pe.alloc::<u64>(1)?, [0]);
        let (nanoseconds, calls) = match (op, timer.blocks()) {
            (_, true) if pe.rank() != 0 => timer.on_host(|| Ok(())),
            (_, false) if pe.rank() != 0 => timer.on_stream(|_| Ok(())),
            (Op::PutQuiet, true) => timer.on_host(|| pe.put(&target, &[VALUE], 1)),
            (Op::PutQuiet, false) => timer
                .on_stream(|stream| stream.put(&target, &source, 1).and_then(|()| stream.quiet())),
            (Op::Get, true) => timer.on_host(|| pe.get(&mut fetched, &source, 1)),
            (Op::Get, false) => timer.on_stream(|stream| stream.get(&target, &source, 1)),
            (_, true) => timer.on_host(|| pe.atomic(&target, 0, AtomicOp::Add(1), 1).map(drop)),
            (_, false) => timer
                .on_stream(|stream| stream.fetch_atomic(&source, &target, 0, AtomicOp::Add(1), 1)),
        }?;
        if pe.rank() == 0 {
            if !(op == Op::Get && timer.blocks()) {
                pe.get(&mut fetched, &target, usize::from(op != Op::Get))?;
            }
            let expected = if op == Op::FetchAdd { calls as u64 } else { VALUE };
            if fetched[0] != expected {
                return Err(Error::other(format!("the word is {}, not {expected}", fetched[0])));
            }
        }
        Ok(nanoseconds)
    }

    /// Each step is two round trips, which leave the signals as they were, so that a graph can repeat it.
    fn ping_pong(&self) -> Result<f64> {
        let (pe, signal) = (self.pe, self.pe.signal()?);
        fn twice(
            rank: usize,
            send: impl Fn(SignalOp) -> Result<()>,
            wait: impl Fn(Cmp) -> Result<()>,
        ) -> Result<()> {
            [1, 0].into_iter().try_for_each(|value| match rank {
                0 => send(SignalOp::Set(value)).and_then(|()| wait(Cmp::Eq(value))),
                1 => wait(Cmp::Eq(value)).and_then(|()| send(SignalOp::Set(value))),
                _ => Ok(()),
            })
        }
        let (rank, other) = (pe.rank(), pe.rank() ^ 1);
        let (nanoseconds, _) = if self.timer.blocks() {
            let wait = |cmp| pe.wait_until(&signal, cmp, Duration::MAX).map(drop);
            self.timer.on_host(|| twice(rank, |op| pe.send_signal(&signal, op, other), wait))
        } else {
            self.timer.on_stream(|stream| {
                twice(
                    rank,
                    |op| stream.send_signal(&signal, op, other),
                    |cmp| stream.wait_until(&signal, cmp),
                )
            })
        }?;
        Ok(nanoseconds / 2.0)
    }
}
