//! Streams as timelines: events, and what must go on while a stream is waiting.

use std::time::{Duration, Instant};

use shmem_api::Operation::{AdoptStream, AllReduce, Fill};
use shmem_api::{Cmp, DType, Error, PeStream, ReduceOp, Result, Shmem, Signal, SignalOp, Support};

use crate::batch::{Batch, Call, Kind, Placing};
use crate::case::cases;
use crate::tester::{Tester, refused};

cases! {
    a_first_collective_runs_while_another_stream_waits: needs(super::COLLECTIVES),
    the_heap_grows_while_a_stream_waits,
    the_heap_grows_by_256_mib_while_a_stream_waits: full(),
    queueing_never_waits_for_a_peer: pes(2) needs([AllReduce]),
    a_stream_can_release_another,
    an_event_orders_two_streams: needs([Fill]),
    an_event_hands_a_team_to_another_stream: needs([AllReduce]),
    events_measure_the_time_between_them,
    dropping_a_stream_cancels_nothing,
    a_raw_stream_can_be_adopted_or_is_refused,
}

/// A stream whose work is held back until the host says so.
pub(super) struct Gated {
    pub stream: PeStream,
    pub gate: Signal,
}

impl Gated {
    /// Collective.
    pub fn new(pe: &Tester<impl Shmem>) -> Result<Self> {
        let (stream, gate) = (pe.stream()?, pe.signal()?);
        stream.wait_until(&gate, Cmp::Eq(1))?;
        Ok(Self { stream, gate })
    }

    pub fn open(&self, pe: &Tester<impl Shmem>) -> Result<()> {
        pe.send_signal(&self.gate, SignalOp::Set(1), pe.rank())
    }

    /// Opens the gate, and returns once the stream's work has landed on all PEs.
    pub fn drain(&self, pe: &Tester<impl Shmem>) -> Result<()> {
        self.open(pe)?;
        pe.land(&self.stream)
    }
}

/// Loading a kernel or making a team's scratch can synchronize a GPU, and so wait for the gate. This
/// is the first case to use each collective.
fn a_first_collective_runs_while_another_stream_waits(pe: &Tester<impl Shmem>) -> Result<()> {
    let calls = Call::grid(&Kind::EACH, &[5, 20_000], &[Placing::ALIGNED]);
    let gated = Gated::new(pe)?;
    Batch::check(pe, Some(pe.world()), DType::Bf16, &calls)?;
    let (row, _) = pe.split_2d(pe.world(), 2)?;
    Batch::check(pe, Some(&row), DType::I32, &calls)?;
    gated.drain(pe)
}

fn grow_while_waiting(pe: &Tester<impl Shmem>, growth: usize) -> Result<()> {
    let gated = Gated::new(pe)?;
    let before = pe.heap_usage().reserved;
    let buffer = match pe.alloc::<u8>(before + growth) {
        Err(error @ Error::OutOfMemory { .. }) => return gated.drain(pe).and(pe.skip(error)),
        other => other?,
    };
    let (after, local) = (pe.heap_usage().reserved, pe.alloc_local::<u8>(1 << 20)?);
    pe.check(after >= before + growth, format_args!("the heap went from {before} to {after}"));
    let end = buffer.slice(buffer.len() - 100..)?;
    gated.stream.put(&end, &pe.alloc_from(&[7; 100])?, pe.right())?;
    pe.check_each("new ordinary memory", &pe.to_vec(&local.slice(..100)?)?, |_| 0);
    gated.drain(pe)?;
    pe.check_each("the end of the new memory", &pe.to_vec(&end)?, |_| 7);
    Ok(())
}

fn the_heap_grows_while_a_stream_waits(pe: &Tester<impl Shmem>) -> Result<()> {
    grow_while_waiting(pe, 4 << 20)
}

fn the_heap_grows_by_256_mib_while_a_stream_waits(pe: &Tester<impl Shmem>) -> Result<()> {
    grow_while_waiting(pe, 256 << 20)
}

/// The others queue nothing until PE 0's calls have all returned.
fn queueing_never_waits_for_a_peer(pe: &Tester<impl Shmem>) -> Result<()> {
    let (small, large) = (pe.alloc_from(&[1_u32; 4])?, pe.alloc_from(&vec![1_u32; 100_000])?);
    let stream = pe.stream()?;
    if pe.rank() != 0 {
        pe.world_barrier()?;
    }
    stream.barrier(pe.world())?;
    let passed = stream.record()?;
    stream.all_reduce(pe.world(), &small, &small, ReduceOp::Sum)?;
    stream.all_reduce(pe.world(), &large, &large, ReduceOp::Sum)?;
    if pe.rank() == 0 {
        pe.delay();
        pe.check(!passed.is_done()?, "a barrier ended before the other PEs had queued it");
        pe.world_barrier()?;
    }
    stream.synchronize()?;
    pe.check_each("the small sum", &pe.to_vec(&small)?, |_| pe.n_pes() as u32);
    pe.check_each("the large sum", &pe.to_vec(&large)?, |_| pe.n_pes() as u32);
    Ok(())
}

fn a_stream_can_release_another(pe: &Tester<impl Shmem>) -> Result<()> {
    let (first, second, signals) = (pe.stream()?, pe.stream()?, pe.signals(2)?);
    first.wait_until(&signals.get(0)?, Cmp::Eq(1))?;
    first.send_signal(&signals.get(1)?, SignalOp::Set(2), pe.right())?;
    second.send_signal(&signals.get(0)?, SignalOp::Set(1), pe.right())?;
    second.wait_until(&signals.get(1)?, Cmp::Eq(2))?;
    second.synchronize()?;
    pe.land(&first)?;
    pe.check_eq("the signals", pe.to_vec(signals.as_buffer())?, vec![1, 2]);
    Ok(())
}

fn an_event_orders_two_streams(pe: &Tester<impl Shmem>) -> Result<()> {
    let (src, inbox) = (pe.alloc::<u32>(1000)?, pe.alloc::<u32>(1000)?);
    let (producer, consumer) = (Gated::new(pe)?, pe.stream()?);
    producer.stream.fill(&src, 5)?;
    let filled = producer.stream.record()?;
    consumer.wait_event(&filled)?;
    consumer.put(&inbox, &src, pe.right())?;
    let sent = consumer.record()?;
    pe.delay();
    pe.check_eq("the events behind a wait", [filled.is_done()?, sent.is_done()?], [false; 2]);
    producer.open(pe)?;
    sent.synchronize()?;
    pe.check_eq("the events afterwards", [filled.is_done()?, sent.is_done()?], [true; 2]);
    consumer.wait_event(&filled)?;
    producer.stream.synchronize()?;
    pe.land(&consumer)?;
    pe.check_each("a put behind an event", &pe.to_vec(&inbox)?, |_| 5);
    Ok(())
}

fn an_event_hands_a_team_to_another_stream(pe: &Tester<impl Shmem>) -> Result<()> {
    let (values, streams) = (pe.alloc_from(&[3_u64; 100])?, [pe.stream()?, pe.stream()?]);
    for round in 0..10 {
        let (this, next) = (&streams[round % 2], &streams[1 - round % 2]);
        this.all_reduce(pe.world(), &values, &values, ReduceOp::Sum)?;
        next.wait_event(&this.record()?)?;
    }
    streams.iter().try_for_each(PeStream::synchronize)?;
    let expected = (pe.n_pes() as u64).wrapping_pow(10).wrapping_mul(3);
    pe.check_each("ten sums on two streams", &pe.to_vec(&values)?, |_| expected);
    Ok(())
}

fn events_measure_the_time_between_them(pe: &Tester<impl Shmem>) -> Result<()> {
    const PAUSE: Duration = Duration::from_millis(20);
    let (stream, clock) = (pe.stream()?, Instant::now());
    let start = stream.record()?;
    start.synchronize()?;
    std::thread::sleep(PAUSE);
    let end = stream.record()?;
    let (time, bound) = (end.since(&start)?, clock.elapsed());
    // A device has a clock of its own.
    let is_plausible = (PAUSE / 2..=bound * 2).contains(&time);
    pe.check(is_plausible, format_args!("{time:?} for a pause of {PAUSE:?} within {bound:?}"));
    pe.check_eq("the time since a later event", start.since(&end)?, Duration::ZERO);
    stream.synchronize()
}

fn dropping_a_stream_cancels_nothing(pe: &Tester<impl Shmem>) -> Result<()> {
    let (src, inbox, arrived) = (pe.alloc_from(&[4_u8; 99])?, pe.alloc(99)?, pe.signals(1)?);
    let Gated { stream, gate } = Gated::new(pe)?;
    stream.put_signal(&inbox, &src, &arrived.get(0)?, SignalOp::Set(1), pe.right())?;
    drop(stream);
    // Making a stream is when the dropped ones are cleared away.
    drop(pe.stream()?);
    pe.send_signal(&gate, SignalOp::Set(1), pe.rank())?;
    pe.wait_all(&arrived, Cmp::Eq(1), Duration::MAX)?;
    pe.check_each("the put of a dropped stream", &pe.to_vec(&inbox)?, |_| 4);
    // With no handle to synchronize, only a free can wait for the stream.
    pe.free(src)
}

fn a_raw_stream_can_be_adopted_or_is_refused(pe: &Tester<impl Shmem>) -> Result<()> {
    if pe.supports(AdoptStream) == Support::Missing {
        // SAFETY: a backend with no raw streams does not look at it.
        let adopted = unsafe { pe.adopt_stream(std::ptr::null_mut()) };
        refused!(pe, adopted, Error::Unsupported { operation: AdoptStream, .. });
        return Ok(());
    }
    let (src, inbox, owner) = (pe.alloc_from(&[6_u8; 99])?, pe.alloc(99)?, Gated::new(pe)?);
    let raw = owner.stream.as_raw().ok_or(Error::other("a stream has no raw handle"))?;
    // SAFETY: `owner` keeps the stream until the adopted handle is synchronized and dropped.
    let adopted = unsafe { pe.adopt_stream(raw) }?;
    pe.check_eq("the adopted stream's handle", adopted.as_raw(), Some(raw));
    adopted.put(&inbox, &src, pe.right())?;
    let sent = adopted.record()?;
    pe.delay();
    pe.check(!sent.is_done()?, "work on an adopted stream overtook its owner's");
    owner.open(pe)?;
    adopted.synchronize()?;
    drop(adopted);
    pe.land(&owner.stream)?;
    pe.check_each("a put on an adopted stream", &pe.to_vec(&inbox)?, |_| 6);
    Ok(())
}
