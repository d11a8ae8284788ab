//! Updating signals, and waiting for them on a stream and on the host.

use std::time::Duration;

use shmem_api::Operation::Copy;
use shmem_api::{Cmp, Error, Result, Shmem, SignalOp, Signals};

use crate::case::cases;
use crate::tester::{Tester, refused};

cases! {
    set_and_add_change_only_their_word,
    adds_from_all_pes_are_all_counted,
    the_host_tests_every_comparison,
    a_stream_waits_for_every_comparison,
    wait_any_names_the_signal_that_was_set,
    wait_all_holds_until_the_last,
    a_missed_deadline_leaves_the_world_usable,
    a_signal_can_lie_beside_its_payload,
    a_payload_goes_round_a_ring: needs([Copy]),
}

const FOREVER: Duration = Duration::MAX;
const HIGH: u64 = 1 << 63;

/// A comparison, a value that fails it, and one that meets it. Some would come out the other way
/// if the words were taken as signed, or as 32 bits wide.
const COMPARISONS: [(Cmp, u64, u64); 14] = [
    (Cmp::Eq(5), 4, 5),
    (Cmp::Eq(5), 5 + (1 << 32), 5),
    (Cmp::Ne(5), 5, 4),
    (Cmp::Ne(5), 5, 5 + (1 << 32)),
    (Cmp::Gt(5), 5, 6),
    (Cmp::Gt(5), 4, u64::MAX),
    (Cmp::Ge(5), 4, 5),
    (Cmp::Ge(5), 0, 6),
    (Cmp::Ge(HIGH), HIGH - 1, HIGH + 1),
    (Cmp::Lt(5), 5, 4),
    (Cmp::Lt(HIGH), u64::MAX, 1),
    (Cmp::Le(5), 6, 5),
    (Cmp::Le(5), HIGH, 4),
    (Cmp::Le(0), 1, 0),
];

fn set_and_add_change_only_their_word(pe: &Tester<impl Shmem>) -> Result<()> {
    let ops = [SignalOp::Set(HIGH + 9), SignalOp::Add(1 << 32), SignalOp::Add(u64::MAX)];
    let (signals, stream) = (Signals::from(pe.alloc_from(&[7_u64; 19])?), pe.stream()?);
    let (src, dst) = (pe.alloc::<u8>(1)?, pe.alloc::<u8>(3)?);
    for (index, op) in ops.into_iter().enumerate() {
        pe.send_signal(&signals.get(2 * index + 1)?, op, pe.right())?;
        stream.send_signal(&signals.get(2 * index + 7)?, op, pe.right())?;
        let (dst, signal) = (dst.slice(index..=index)?, signals.get(2 * index + 13)?);
        stream.put_signal(&dst, &src, &signal, op, pe.right())?;
    }
    pe.land(&stream)?;
    let expected = |at: usize| [7, HIGH + 9, 7, 7 + (1 << 32), 7, 6][at % 6];
    let what = "signals from the host, a stream and a put";
    pe.check_each(what, &pe.to_vec(signals.as_buffer())?, expected);
    pe.check_eq("a fetched signal", pe.fetch_signal(&signals.get(1)?)?, HIGH + 9);
    Ok(())
}

fn adds_from_all_pes_are_all_counted(pe: &Tester<impl Shmem>) -> Result<()> {
    let (signal, stream, empty) = (pe.signal()?, pe.stream()?, pe.alloc::<u8>(0)?);
    for _ in 0..20 {
        stream.send_signal(&signal, SignalOp::Add(1), 0)?;
        stream.put_signal(&empty, &empty, &signal, SignalOp::Add(1 << 20), 0)?;
        pe.send_signal(&signal, SignalOp::Add(1 << 40), 0)?;
    }
    pe.land(&stream)?;
    let total = 20 * pe.n_pes() as u64 * (1 + (1 << 20) + (1 << 40));
    pe.check_eq("the sum", pe.fetch_signal(&signal)?, if pe.rank() == 0 { total } else { 0 });
    Ok(())
}

fn the_host_tests_every_comparison(pe: &Tester<impl Shmem>) -> Result<()> {
    let signals = Signals::from(pe.alloc_from(&COMPARISONS.map(|(_, fails, _)| fails))?);
    for (index, (cmp, fails, meets)) in COMPARISONS.into_iter().enumerate() {
        let signal = signals.get(index)?;
        pe.check_eq(format_args!("{fails} {cmp}"), pe.test(&signal, cmp)?, false);
        pe.world_barrier()?;
        pe.send_signal(&signal, SignalOp::Set(meets), pe.right())?;
        let value = pe.wait_until(&signal, cmp, FOREVER)?;
        pe.check_eq(format_args!("the value that ended a wait for {cmp}"), value, meets);
        pe.check_eq(format_args!("{meets} {cmp}"), pe.test(&signal, cmp)?, true);
    }
    Ok(())
}

fn a_stream_waits_for_every_comparison(pe: &Tester<impl Shmem>) -> Result<()> {
    let signals = Signals::from(pe.alloc_from(&COMPARISONS.map(|(_, fails, _)| fails))?);
    let stream = pe.stream()?;
    for (index, (cmp, fails, meets)) in COMPARISONS.into_iter().enumerate() {
        let signal = signals.get(index)?;
        stream.wait_until(&signal, cmp)?;
        let passed = stream.record()?;
        pe.delay();
        pe.check(!passed.is_done()?, format_args!("a wait for {cmp} ended at {fails}"));
        pe.world_barrier()?;
        pe.send_signal(&signal, SignalOp::Set(meets), pe.right())?;
        stream.synchronize()?;
    }
    Ok(())
}

fn wait_any_names_the_signal_that_was_set(pe: &Tester<impl Shmem>) -> Result<()> {
    let stream = pe.stream()?;
    for (len, chosen) in [(1, 0), (5, 0), (5, 4), (70, 33), (1100, 1099)] {
        let (all, index) = (pe.signals(len + 2)?, pe.alloc_from(&[u64::MAX; 3])?);
        let signals = all.slice(1..=len)?;
        for outside in [0, len + 1] {
            pe.send_signal(&all.get(outside)?, SignalOp::Set(1), pe.rank())?;
        }
        stream.wait_any(&index.slice(1..2)?, &signals, Cmp::Ne(0))?;
        pe.world_barrier()?;
        pe.send_signal(&signals.get(chosen)?, SignalOp::Add(1), pe.right())?;
        let on_host = pe.wait_any(&signals, Cmp::Ne(0), FOREVER)?;
        stream.synchronize()?;
        pe.check_eq(format_args!("the host's index among {len}"), on_host, chosen);
        let expected = vec![u64::MAX, chosen as u64, u64::MAX];
        pe.check_eq(format_args!("the stream's index among {len}"), pe.to_vec(&index)?, expected);
    }
    Ok(())
}

fn wait_all_holds_until_the_last(pe: &Tester<impl Shmem>) -> Result<()> {
    let stream = pe.stream()?;
    for (len, late) in [(2, 0), (5, 2), (70, 69), (1100, 1050)] {
        let words: Vec<_> = (0..len).map(|index| u64::from(index != late)).collect();
        let signals = Signals::from(pe.alloc_from(&words)?);
        stream.wait_all(&signals, Cmp::Ge(1))?;
        let passed = stream.record()?;
        refused!(
            pe,
            pe.wait_all(&signals, Cmp::Ge(1), Duration::from_millis(3)),
            Error::Deadline { .. }
        );
        pe.check(!passed.is_done()?, format_args!("a wait for {len} ended without signal {late}"));
        pe.world_barrier()?;
        pe.send_signal(&signals.get(late)?, SignalOp::Add(1), pe.right())?;
        pe.wait_all(&signals, Cmp::Ge(1), FOREVER)?;
        stream.synchronize()?;
    }
    let none = pe.signals(0)?;
    stream.wait_all(&none, Cmp::Eq(1))?;
    pe.wait_all(&none, Cmp::Eq(1), Duration::ZERO)?;
    stream.synchronize()
}

fn a_missed_deadline_leaves_the_world_usable(pe: &Tester<impl Shmem>) -> Result<()> {
    let signals = pe.signals(3)?;
    let signal = signals.get(1)?;
    for deadline in [Duration::ZERO, Duration::from_millis(10)] {
        refused!(
            pe,
            pe.wait_until(&signal, Cmp::Ge(41), deadline),
            Error::Deadline { after, .. } if after == deadline,
            ">= 41"
        );
        refused!(pe, pe.wait_any(&signals, Cmp::Ne(0), deadline), Error::Deadline { .. });
    }
    pe.world_barrier()?;
    pe.send_signal(&signal, SignalOp::Set(41), pe.right())?;
    pe.check_eq("the signal", pe.wait_until(&signal, Cmp::Ge(41), FOREVER)?, 41);
    Ok(())
}

fn a_signal_can_lie_beside_its_payload(pe: &Tester<impl Shmem>) -> Result<()> {
    let (src, inbox, stream) = (pe.alloc_from(&[8_u64; 7])?, pe.alloc::<u64>(9)?, pe.stream()?);
    let signal = Signals::from(inbox.slice(7..8)?).get(0)?;
    stream.put_signal(&inbox.slice(..7)?, &src, &signal, SignalOp::Add(1), pe.right())?;
    pe.wait_until(&signal, Cmp::Eq(1), FOREVER)?;
    pe.check_each("the payload", &pe.to_vec(&inbox.slice(..7)?)?, |_| 8);
    pe.land(&stream)?;
    pe.check_eq("the signal and its neighbour", pe.to_vec(&inbox.slice(7..)?)?, vec![1, 0]);
    Ok(())
}

/// One inbox is used again and again, and only signals keep the sender and the reader apart.
fn a_payload_goes_round_a_ring(pe: &Tester<impl Shmem>) -> Result<()> {
    let stream = pe.stream()?;
    for (len, rounds) in [(5, 100), (30_001, 10)] {
        let value = |pe: usize, at: usize| (pe << 24 | at) as u32;
        let values: Vec<_> = (0..len + rounds).map(|at| value(pe.rank(), at)).collect();
        let (src, inbox, log) = (pe.alloc_from(&values)?, pe.alloc(len)?, pe.alloc(len * rounds)?);
        let (arrived, consumed) = (pe.signal()?, pe.signal()?);
        for round in 0..rounds {
            let payload = src.slice(round..round + len)?;
            stream.wait_until(&consumed, Cmp::Ge(round as u64))?;
            stream.put_signal(&inbox, &payload, &arrived, SignalOp::Add(1), pe.right())?;
            stream.wait_until(&arrived, Cmp::Gt(round as u64))?;
            stream.copy(&log.slice(round * len..(round + 1) * len)?, &inbox)?;
            stream.send_signal(&consumed, SignalOp::Add(1), pe.left())?;
        }
        stream.synchronize()?;
        let what = format_args!("{rounds} payloads of {len}");
        pe.check_each(what, &pe.to_vec(&log)?, |at| value(pe.left(), at / len + at % len));
    }
    Ok(())
}
