//! Accesses that nothing orders.

use shmem_api::{
    AtomicOp, Buffer, Cmp, PeStream, ReduceOp, Result, Signal, SignalOp, Strides, TeamRank,
};
use shmem_backend_mock::ReportKind::Race;

use crate::{FOREVER, Pe, caught};

struct Kit {
    inbox: Buffer<u32>,
    outbox: Buffer<u32>,
    signal: Signal,
    stream: PeStream,
}

fn kit(pe: &Pe) -> Result<Kit> {
    let (inbox, outbox) = (pe.alloc(8)?, pe.alloc_from(&[7; 8])?);
    Ok(Kit { inbox, outbox, signal: pe.signal()?, stream: pe.stream()? })
}

#[test]
fn chunks_counted_on_one_signal_can_overtake_each_other() {
    let phrases = [
        "elements 0..4 of PE 1",
        "8 x u32, allocated at",
        "a signal of its own",
        "stream.put_signal(",
        "races.rs:",
    ];
    let report = caught(2, Race, &phrases, |pe, fixed| {
        let (Kit { inbox, outbox, stream, .. }, signals) = (kit(pe)?, pe.signals(2)?);
        for chunk in 0..2 {
            let range = 4 * chunk..4 * chunk + 4;
            let (signal, count) =
                if fixed { (signals.get(chunk)?, 1) } else { (signals.get(0)?, chunk as u64 + 1) };
            let (dst, src) = (inbox.slice(range.clone())?, outbox.slice(range)?);
            if pe.rank() == 0 {
                stream.put_signal(&dst, &src, &signal, SignalOp::Add(1), 1)?;
            } else {
                stream.wait_until(&signal, Cmp::Ge(count))?;
                stream.copy(&src, &dst)?;
            }
        }
        stream.synchronize()
    });
    assert_eq!(report.seed(), Some(0), "SHMEM_BACKEND=check runs this seed alone");
}

#[test]
fn zeroing_a_new_signal_races_with_a_fast_peer() {
    let program = |pe: &Pe, zero: bool, barrier: bool| {
        let signal = pe.signal()?;
        if zero {
            pe.write(signal.as_buffer(), &[0])?;
        }
        if barrier {
            pe.barrier(pe.world())?;
        }
        pe.send_signal(&signal, SignalOp::Add(1), 1 - pe.rank())?;
        pe.wait_until(&signal, Cmp::Ge(1), FOREVER).map(drop)
    };
    caught(2, Race, &["1 x signal", "already zero"], |pe, fixed| program(pe, true, fixed));
    caught(2, Race, &[], |pe, fixed| program(pe, !fixed, false));
}

#[test]
fn an_add_in_flight_lands_after_the_next_rounds_clearing() {
    caught(
        2,
        Race,
        &["has not completed", "add a `quiet`", "not with plain accesses"],
        |pe, fixed| {
            let Kit { inbox, stream, .. } = kit(pe)?;
            if pe.rank() == 0 {
                stream.atomic(&inbox, 3, AtomicOp::Add(1), 1)?;
            }
            if fixed {
                stream.quiet()?;
            }
            stream.sync(pe.world())?;
            stream.fill(&inbox, 0)?;
            stream.synchronize()
        },
    );
}

#[test]
fn a_flag_vouches_for_a_put_only_after_a_fence() {
    caught(2, Race, &["add a `fence`", "only for its own payload"], |pe, fixed| {
        let Kit { inbox, outbox, signal, stream } = kit(pe)?;
        if pe.rank() == 1 {
            pe.wait_until(&signal, Cmp::Eq(1), FOREVER)?;
            assert_eq!(pe.to_vec(&inbox)?, [7; 8]);
            return Ok(());
        }
        stream.put(&inbox, &outbox, 1)?;
        if fixed {
            stream.fence()?;
        }
        stream.send_signal(&signal, SignalOp::Set(1), 1)?;
        stream.synchronize()
    });
}

#[test]
fn a_signal_vouches_only_for_its_own_payload() {
    caught(2, Race, &["elements 4..8"], |pe, fixed| {
        let Kit { inbox, outbox, signal, stream } = kit(pe)?;
        if pe.rank() == 0 {
            stream.put(&inbox.slice(4..)?, &outbox.slice(4..)?, 1)?;
            stream.put_signal(
                &inbox.slice(..4)?,
                &outbox.slice(..4)?,
                &signal,
                SignalOp::Set(1),
                1,
            )?;
            return stream.synchronize();
        }
        pe.wait_until(&signal, Cmp::Eq(1), FOREVER)?;
        assert_eq!(pe.to_vec(&inbox.slice(..if fixed { 4 } else { 8 })?)?[..4], [7; 4]);
        Ok(())
    });
}

#[test]
fn fence_is_not_quiet() {
    caught(3, Race, &["is not a quiet", "add a `quiet`"], |pe, fixed| {
        let Kit { inbox, outbox, signal, stream } = kit(pe)?;
        if pe.rank() == 0 {
            stream.put(&inbox, &outbox, 1)?;
            if fixed { stream.quiet() } else { stream.fence() }?;
            stream.send_signal(&signal, SignalOp::Set(1), 2)?;
        } else if pe.rank() == 2 {
            stream.wait_until(&signal, Cmp::Eq(1))?;
            stream.get(&outbox, &inbox, 1)?;
        }
        stream.synchronize()
    });
}

#[test]
fn sync_is_not_barrier() {
    caught(4, Race, &["is not a barrier"], |pe, fixed| {
        let Kit { inbox, outbox, stream, .. } = kit(pe)?;
        stream.put(&inbox, &outbox, (pe.rank() + 1) % 4)?;
        if fixed { stream.barrier(pe.world()) } else { stream.sync(pe.world()) }?;
        stream.copy(&outbox, &inbox)?;
        stream.synchronize()
    });
}

#[test]
fn a_reduction_completes_no_earlier_put() {
    caught(2, Race, &["completes no earlier put"], |pe, fixed| {
        let (Kit { inbox, outbox, stream, .. }, sum) = (kit(pe)?, pe.alloc::<f32>(1)?);
        stream.put(&inbox, &outbox, 1 - pe.rank())?;
        if fixed {
            stream.quiet()?;
        }
        stream.all_reduce(pe.world(), &sum, &sum, ReduceOp::Sum)?;
        stream.copy(&outbox, &inbox)?;
        stream.synchronize()
    });
}

#[test]
fn a_peer_may_still_be_inside_a_collective_that_this_pe_has_left() {
    caught(2, Race, &["`all_reduce` reads"], |pe, fixed| {
        let Kit { inbox, outbox, stream, .. } = kit(pe)?;
        stream.all_reduce(pe.world(), &inbox, &outbox, ReduceOp::Sum)?;
        if fixed {
            stream.sync(pe.world())?;
        }
        stream.put(&outbox, &inbox, 1 - pe.rank())?;
        stream.synchronize()
    });
}

#[test]
fn a_broadcast_tells_its_root_nothing() {
    caught(2, Race, &[], |pe, fixed| {
        let Kit { inbox, outbox, stream, .. } = kit(pe)?;
        if pe.rank() == 1 {
            stream.fill(&inbox, 1)?;
        }
        stream.broadcast(pe.world(), &outbox, &outbox, TeamRank(usize::from(fixed)))?;
        if pe.rank() == 0 {
            stream.put(&inbox, &outbox, 1)?;
        }
        stream.synchronize()
    });
}

#[test]
fn two_pes_put_to_the_same_elements() {
    caught(
        3,
        Race,
        &["element 3 of PE 2", "PE 0, stream 0: `put`", "PE 1, stream 0: `put`"],
        |pe, fixed| {
            let Kit { inbox, outbox, stream, .. } = kit(pe)?;
            if let Some(range) = [0..4, if fixed { 4..8 } else { 3..7 }].get(pe.rank()) {
                stream.put(&inbox.slice(range.clone())?, &outbox.slice(..4)?, 2)?;
            }
            stream.synchronize()
        },
    );
}

#[test]
fn two_puts_of_one_stream_can_land_in_either_order() {
    caught(2, Race, &["add a `fence` between the two"], |pe, fixed| {
        let Kit { inbox, outbox, stream, .. } = kit(pe)?;
        stream.put(&inbox, &outbox, 1 - pe.rank())?;
        if fixed {
            stream.fence()?;
        }
        stream.put(&inbox, &outbox, 1 - pe.rank())?;
        stream.synchronize()
    });
}

#[test]
fn a_fence_does_not_order_a_get() {
    caught(2, Race, &["`get` reads"], |pe, fixed| {
        let Kit { inbox, outbox, stream, .. } = kit(pe)?;
        stream.put(&inbox, &outbox, 1 - pe.rank())?;
        if fixed { stream.quiet() } else { stream.fence() }?;
        stream.get(&outbox, &inbox, 1 - pe.rank())?;
        stream.synchronize()
    });
}

#[test]
fn the_host_reuses_a_source_too_early() {
    caught(2, Race, &["source of the `put` is reused too early", "host: `write`"], |pe, fixed| {
        let Kit { inbox, outbox, stream, .. } = kit(pe)?;
        stream.put(&inbox, &outbox, 1 - pe.rank())?;
        if fixed {
            stream.record()?.synchronize()?;
        }
        pe.write(&outbox, &[0; 8])?;
        stream.synchronize()
    });
}

#[test]
fn the_host_reads_a_result_too_early() {
    caught(2, Race, &["result of the `get` is read too early", "`synchronize`"], |pe, fixed| {
        let Kit { inbox, outbox, stream, .. } = kit(pe)?;
        stream.get(&inbox, &outbox, 1 - pe.rank())?;
        let event = stream.record()?;
        while fixed && !event.is_done()? {}
        pe.to_vec(&inbox)?;
        stream.synchronize()
    });
}

#[test]
fn a_host_barrier_waits_for_no_stream() {
    caught(2, Race, &["a host collective waits for no stream"], |pe, fixed| {
        let Kit { inbox, outbox, stream, .. } = kit(pe)?;
        stream.put(&inbox, &outbox, 1 - pe.rank())?;
        if fixed {
            stream.synchronize()?;
        }
        pe.barrier(pe.world())?;
        pe.to_vec(&inbox)?;
        stream.synchronize()
    });
}

#[test]
fn an_event_is_no_quiet() {
    caught(2, Race, &["waits only for local completion"], |pe, fixed| {
        let Kit { inbox, outbox, stream, .. } = kit(pe)?;
        stream.put(&inbox, &outbox, 1 - pe.rank())?;
        if fixed {
            stream.quiet()?;
        }
        stream.record()?.synchronize()?;
        pe.barrier(pe.world())?;
        pe.to_vec(&inbox)?;
        stream.synchronize()
    });
}

#[test]
fn two_streams_race_on_local_memory() {
    caught(1, Race, &["PE 0's local memory", "stream 1", "`wait_event`"], |pe, fixed| {
        let (Kit { inbox, outbox, stream, .. }, other) = (kit(pe)?, pe.stream()?);
        let local = pe.alloc_local::<u32>(8)?;
        stream.copy(&local, &outbox)?;
        if fixed {
            other.wait_event(&stream.record()?)?;
        }
        other.copy(&inbox, &local)?;
        stream.synchronize().and(other.synchronize())
    });
}

#[test]
fn a_plain_read_races_with_an_atomic() {
    caught(2, Race, &["updates atomically", "not with plain accesses"], |pe, fixed| {
        let counter = pe.alloc::<u64>(1)?;
        pe.atomic(&counter, 0, AtomicOp::Add(1), 0)?;
        if fixed {
            pe.atomic(&counter, 0, AtomicOp::Fetch, 0).map(drop)
        } else {
            pe.get(&mut [0], &counter, 0)
        }
    });
}

#[test]
fn a_plain_put_is_no_signal() {
    caught(2, Race, &["`wait` reads atomically"], |pe, fixed| {
        let signal = pe.signal()?;
        match pe.rank() {
            0 if fixed => pe.send_signal(&signal, SignalOp::Set(1), 1),
            0 => pe.put(signal.as_buffer(), &[1], 1),
            _ => pe.wait_until(&signal, Cmp::Eq(1), FOREVER).map(drop),
        }
    });
}

#[test]
fn an_overwritten_signal_vouches_for_nothing() {
    caught(2, Race, &["elements 0..4"], |pe, fixed| {
        let Kit { inbox, outbox, signal, stream } = kit(pe)?;
        if pe.rank() == 1 {
            pe.wait_until(&signal, Cmp::Ge(2), FOREVER)?;
            return pe.to_vec(&inbox).map(drop);
        }
        for (step, range) in [(1, 0..4), (2, 4..8)] {
            let op = if fixed { SignalOp::Add(1) } else { SignalOp::Set(step) };
            stream.put_signal(
                &inbox.slice(range.clone())?,
                &outbox.slice(range)?,
                &signal,
                op,
                1,
            )?;
        }
        stream.synchronize()
    });
}

#[test]
fn a_wait_for_one_too_few_adds_misses_whichever_pe_is_slow() {
    for slow in 1..8 {
        caught(8, Race, &[&format!("element {slow} of PE 0")], |pe, fixed| {
            let Kit { inbox, outbox, signal, stream } = kit(pe)?;
            let mine = pe.rank()..=pe.rank();
            stream.put_signal(
                &inbox.slice(mine.clone())?,
                &outbox.slice(mine)?,
                &signal,
                SignalOp::Add(1),
                0,
            )?;
            if pe.rank() == 0 {
                stream.wait_until(&signal, Cmp::Ge(if fixed { 8 } else { 7 }))?;
                stream.copy(&outbox.slice(7..)?, &inbox.slice(slow..=slow)?)?;
            }
            stream.synchronize()
        });
    }
}

#[test]
fn a_buffer_is_sent_again_before_it_is_acknowledged() {
    caught(2, Race, &["acknowledge"], |pe, fixed| {
        let Kit { inbox, outbox, signal, stream } = kit(pe)?;
        for round in 1..=3 {
            if pe.rank() == 0 {
                stream.put_signal(&inbox, &outbox, &signal, SignalOp::Set(round), 1)?;
                if fixed { stream.wait_until(&signal, Cmp::Ge(round)) } else { stream.quiet() }?;
            } else {
                stream.wait_until(&signal, Cmp::Ge(round))?;
                stream.copy(&outbox, &inbox)?;
                stream.send_signal(&signal, SignalOp::Add(1), 0)?;
            }
        }
        stream.synchronize()
    });
}

#[test]
fn strided_puts_race_only_where_their_runs_meet() {
    caught(2, Race, &["element 2 of PE 0"], |pe, fixed| {
        let Kit { inbox, outbox, stream, .. } = kit(pe)?;
        let start = pe.rank() * if fixed { 1 } else { 2 };
        stream.put_strided(&inbox.slice(start..)?, &outbox, Strides::new(3, 1).dst(2), 0)?;
        stream.synchronize()
    });
}

#[test]
fn a_race_in_a_graph_names_the_capture_and_the_replay() {
    caught(2, Race, &["replayed at", "stream.put("], |pe, fixed| {
        let Kit { inbox, outbox, stream, .. } = kit(pe)?;
        let graph = stream.capture(|stream| {
            stream.put(&inbox, &outbox, 1 - pe.rank())?;
            if fixed { stream.fence() } else { Ok(()) }
        })?;
        (0..3).try_for_each(|_| stream.replay(&graph))?;
        stream.synchronize()
    });
}

#[test]
fn freeing_another_buffer_does_not_complete_a_put() {
    caught(2, Race, &[], |pe, fixed| {
        let (Kit { inbox, outbox, stream, .. }, other) = (kit(pe)?, pe.alloc::<u8>(1)?);
        stream.put(&inbox, &outbox, 1 - pe.rank())?;
        stream.fill(&other, 1)?;
        if fixed {
            stream.synchronize()?;
        }
        pe.free(other)?;
        pe.to_vec(&inbox)?;
        stream.synchronize()
    });
}

#[test]
fn a_long_count_vouches_for_as_many_payloads_as_a_wait_asks_for() {
    caught(2, Race, &["sender.put_signal(", "reader.copy("], |pe, fixed| {
        let (inbox, outbox, arrived) = (pe.alloc::<u8>(50)?, pe.alloc::<u8>(1)?, pe.signal()?);
        let (sender, used) = (pe.stream()?, pe.alloc::<u8>(2)?);
        for at in 0..50 {
            let slot = inbox.slice(at..=at)?;
            sender.put_signal(&slot, &outbox, &arrived, SignalOp::Add(1), 1 - pe.rank())?;
            sender.fence()?;
        }
        // The first reader learns of all 50, which must not help the second.
        let readers = [pe.stream()?, pe.stream()?];
        for (index, count) in [(0, 50), (1, if fixed { 41 } else { 40 })] {
            let reader = &readers[index];
            reader.wait_until(&arrived, Cmp::Ge(count))?;
            reader.copy(&used.slice(index..=index)?, &inbox.slice(40..41)?)?;
        }
        readers.iter().chain([&sender]).try_for_each(|stream| stream.synchronize())
    });
}
