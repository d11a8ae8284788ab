//! The operations, and how those that move at most a word are measured.

use std::fmt;
use std::time::Duration;

use anyshmem::{
    AtomicOp, Buffer, Cmp, Error, Operation, Pe, Result, SignalOp, Support, View, bf16,
};
use clap::ValueEnum;

use super::bulk::{self, ROW_BYTES};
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
    /// With a residual and the norm, on rows of 7,168 bf16, or on one shorter row
    AllReduceRmsNorm,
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
            Self::AllReduceRmsNorm => {
                asked.iter().map(|&bytes| bytes - bytes % bytes.min(ROW_BYTES)).collect()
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

pub struct Bench<'a> {
    pe: &'a Pe,
    timer: Timer<'a>,
    is_ordinary: bool,
}

impl<'a> Bench<'a> {
    pub fn new(pe: &'a Pe, graph: bool, is_ordinary: bool) -> Result<Self> {
        Ok(Self { pe, timer: Timer { pe, stream: pe.stream()?, graph }, is_ordinary })
    }

    /// Why `op` cannot be measured in this job, if it cannot.
    pub fn obstacle(&self, op: Op) -> Option<&'static str> {
        match op {
            _ if self.is_ordinary && (op == Op::PutBw || !op.has_bandwidth()) => {
                Some("it takes no ordinary memory")
            }
            Op::PutQuiet | Op::Get | Op::FetchAdd | Op::PingpongRtt | Op::PutBw
                if self.pe.n_pes() < 2 =>
            {
                Some("it needs 2 PEs")
            }
            Op::FetchAdd if self.pe.supports(Operation::Atomic) == Support::Missing => {
                Some("this job has no atomics")
            }
            Op::AllReduceRmsNorm
                if self.pe.supports(Operation::AllReduceRmsNorm) == Support::Missing =>
            {
                Some("this job has no fused norm")
            }
            Op::AllocFree if self.timer.graph => Some("a graph cannot allocate"),
            _ => None,
        }
    }

    /// The nanoseconds of one call. One-sided operations go from PE 0 to PE 1.
    pub fn measure(&self, op: Op, bytes: usize) -> Result<f64> {
        macro_rules! on_memory {
            ($measure:ident::<$element:ty>) => {
                if self.is_ordinary {
                    bulk::$measure::<View<$element>>(&self.timer, bytes)
                } else {
                    bulk::$measure::<Buffer<$element>>(&self.timer, bytes)
                }
            };
        }
        let (pe, world) = (self.pe, self.pe.world());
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
            Op::PutBw => bulk::put(&self.timer, bytes),
            Op::Copy => on_memory!(copy::<f32>),
            Op::AllReduceF32 => on_memory!(all_reduce::<f32>),
            Op::AllReduceBf16 => on_memory!(all_reduce::<bf16>),
            Op::AllReduceRmsNorm => on_memory!(all_reduce_rms_norm::<bf16>),
            Op::AllToAll => on_memory!(all_to_all::<f32>),
            Op::AllGather => on_memory!(all_gather::<f32>),
            Op::ReduceScatter => on_memory!(reduce_scatter::<f32>),
            Op::Broadcast => on_memory!(broadcast::<f32>),
        };
        measured.map_err(|error| match error {
            Error::Other(wrong) => Error::other(format!("{op} of {bytes} bytes: {wrong}")),
            error => error,
        })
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
