//! Capturing operations, and replaying them.

use shmem_api::Operation::{self, Atomic, Copy, Fill, Graph, PutStrided};
use shmem_api::{
    AtomicOp, Cmp, DType, Error, ReduceOp, Result, Shmem, SignalOp, Strides, TeamRank,
};

use super::COLLECTIVES;
use crate::batch::{Batch, Call, Kind, Placing};
use crate::case::cases;
use crate::tester::{Tester, refused};

cases! {
    a_captured_put_runs_at_each_replay_and_not_before: needs([Graph]),
    collectives_replay_with_new_data: needs([Graph]) needs(COLLECTIVES),
    replays_mix_with_plain_collectives: needs([Graph, Operation::AllReduce]),
    put_with_signal_and_waits_replay: needs([Graph, Copy]),
    the_other_operations_replay: needs([Graph, Atomic, Fill, PutStrided]),
    what_cannot_be_captured_is_refused: needs([Graph]),
    a_failed_capture_records_nothing: needs([Graph]),
}

fn a_captured_put_runs_at_each_replay_and_not_before(pe: &Tester<impl Shmem>) -> Result<()> {
    let (src, inbox) = (pe.alloc_from(&[99_u32; 50])?, pe.alloc::<u32>(50)?);
    let streams = [pe.stream()?, pe.stream()?];
    let graph = streams[0].capture(|stream| stream.put(&inbox, &src, pe.right()))?;
    streams[0].replay(&streams[0].capture(|_| Ok(()))?)?;
    pe.land(&streams[0])?;
    pe.check_each("before any replay", &pe.to_vec(&inbox)?, |_| 0);
    for round in 1..=3 {
        let stream = &streams[round as usize % 2];
        pe.write(&src, &[round; 50])?;
        pe.world_barrier()?;
        stream.replay(&graph)?;
        pe.land(stream)?;
        pe.check_each(format_args!("replay {round}"), &pe.to_vec(&inbox)?, |_| round);
    }
    Ok(())
}

fn collectives_replay_with_new_data(pe: &Tester<impl Shmem>) -> Result<()> {
    let mut calls = Call::grid(&Kind::EACH, &[7], &[Placing::SKEWED]);
    calls.extend(Call::grid(&Kind::EACH, &[(257 << 10) / 2 / pe.n_pes()], &[Placing::IN_PLACE]));
    // An odd number in all, so that a replay does not start on the same side of a double buffer.
    calls.push(Call::new(Kind::Staged(ReduceOp::Sum), 1001, Placing::SKEWED));
    let (_, column) = pe.split_2d(pe.world(), 2)?;
    for team in [pe.world(), &column] {
        Batch::new(pe, Some(team), DType::Bf16, &calls)?.replay(pe)?;
    }
    Ok(())
}

fn replays_mix_with_plain_collectives(pe: &Tester<impl Shmem>) -> Result<()> {
    let stream = pe.stream()?;
    for len in [3, 40_000] {
        let values = pe.alloc_from(&vec![pe.rank() as u64 + 1; len])?;
        let sum =
            |stream: &_| Kind::AllReduce(ReduceOp::Sum).queue(stream, pe.world(), &values, &values);
        let graph = stream.capture(sum)?;
        for round in 0..16 {
            if pe.is_last() && round == 5 {
                pe.delay();
            }
            // A replay on one PE may pair with the same call made plainly on another.
            if (round + pe.rank()).is_multiple_of(3) {
                sum(&stream)
            } else {
                stream.replay(&graph)
            }?;
        }
        // Dropping a graph cancels no replay.
        drop(graph);
        stream.synchronize()?;
        let n = pe.n_pes() as u64;
        let expected = (n * (n + 1) / 2).wrapping_mul(n.wrapping_pow(15));
        pe.check_each("16 sums in a row", &pe.to_vec(&values)?, |_| expected);
    }
    Ok(())
}

/// Each replay passes the data one step round the ring, and leaves the signal as it found it.
fn put_with_signal_and_waits_replay(pe: &Tester<impl Shmem>) -> Result<()> {
    const REPLAYS: usize = 11;
    let (data, inbox) = (pe.alloc_from(&[pe.rank(); 3000])?, pe.alloc::<usize>(3000)?);
    let (arrived, stream) = (pe.signal()?, pe.stream()?);
    let graph = stream.capture(|stream| {
        stream.put_signal(&inbox, &data, &arrived, SignalOp::Add(1), pe.right())?;
        stream.wait_until(&arrived, Cmp::Eq(1))?;
        stream.copy(&data, &inbox)?;
        stream.send_signal(&arrived, SignalOp::Set(0), pe.rank())?;
        stream.barrier(pe.world())
    })?;
    (0..REPLAYS).try_for_each(|_| stream.replay(&graph))?;
    stream.synchronize()?;
    let origin = (pe.rank() + REPLAYS * (pe.n_pes() - 1)) % pe.n_pes();
    pe.check_each("the PE that the data came from", &pe.to_vec(&data)?, |_| origin);
    Ok(())
}

fn the_other_operations_replay(pe: &Tester<impl Shmem>) -> Result<()> {
    let [filled, spread, got, counter, old] = [4, 8, 8, 2, 1].map(|len| pe.alloc::<u64>(len));
    let (filled, spread, got, counter, old) = (filled?, spread?, got?, counter?, old?);
    let (signals, index) = (shmem_api::Signals::from(pe.alloc_from(&[0, 0, 1])?), pe.alloc(1)?);
    let stream = pe.stream()?;
    let graph = stream.capture(|stream| {
        stream.fill(&filled, 6)?;
        stream.put_strided(&spread, &filled, Strides::new(4, 1).dst(2), pe.right())?;
        stream.fence()?;
        stream.atomic(&counter, 0, AtomicOp::Add(10), pe.right())?;
        stream.fetch_atomic(&old, &counter, 1, AtomicOp::Add(1), pe.right())?;
        stream.quiet()?;
        stream.get(&got, &spread, pe.right())?;
        stream.wait_any(&index, &signals, Cmp::Eq(1))?;
        stream.sync(pe.world())
    })?;
    (0..4).try_for_each(|_| stream.replay(&graph))?;
    pe.land(&stream)?;
    pe.check_each("filled, put and got", &pe.to_vec(&got)?, |at| [6, 0][at % 2]);
    pe.check_eq("the counters", pe.to_vec(&counter)?, vec![40, 4]);
    pe.check_eq("the last fetch and index", [pe.to_vec(&old)?[0], pe.to_vec(&index)?[0]], [3, 2]);
    Ok(())
}

fn what_cannot_be_captured_is_refused(pe: &Tester<impl Shmem>) -> Result<()> {
    let (src, inbox, stream) = (pe.alloc::<u8>(9)?, pe.alloc::<u8>(9)?, pe.stream()?);
    let (event, empty) = (stream.record()?, stream.capture(|_| Ok(()))?);
    let doomed = (pe.alloc::<u8>(9)?, pe.alloc_local::<u8>(9)?, pe.stream()?);
    let graph = stream.capture(|stream| {
        refused!(pe, pe.alloc::<u8>(1), Error::Capturing { operation: Operation::Alloc }, "before");
        refused!(pe, pe.signal(), Error::Capturing { .. });
        refused!(pe, pe.alloc_local::<u8>(1), Error::Capturing { .. });
        refused!(pe, pe.split_strided(pe.world(), TeamRank(0), 1, 1), Error::Capturing { .. });
        refused!(pe, stream.synchronize(), Error::Capturing { .. });
        refused!(pe, stream.record(), Error::Capturing { .. });
        refused!(pe, stream.wait_event(&event), Error::Capturing { .. });
        refused!(pe, stream.replay(&empty), Error::Capturing { .. });
        refused!(pe, stream.capture(|_| Ok(())), Error::Capturing { .. });
        // Neither a drop nor a host call may break the capture.
        drop(doomed);
        pe.write(&src, &[3; 9])?;
        pe.world_barrier()?;
        stream.put(&inbox, &src, pe.right())
    })?;
    stream.replay(&graph)?;
    pe.land(&stream)?;
    pe.check_each("the put that was captured", &pe.to_vec(&inbox)?, |_| 3);
    Ok(())
}

fn a_failed_capture_records_nothing(pe: &Tester<impl Shmem>) -> Result<()> {
    let (signal, stream) = (pe.signal()?, pe.stream()?);
    let captured = stream.capture(|stream| {
        stream.send_signal(&signal, SignalOp::Add(100), pe.right())?;
        stream.barrier(pe.world())?;
        stream.send_signal(&signal, SignalOp::Add(100), pe.n_pes())
    });
    refused!(pe, captured, Error::NoSuchPe { .. });
    stream.send_signal(&signal, SignalOp::Add(1), pe.right())?;
    stream.barrier(pe.world())?;
    stream.synchronize()?;
    pe.check_eq("the signal", pe.fetch_signal(&signal)?, 1);
    pe.alloc::<u8>(1).map(drop)
}
