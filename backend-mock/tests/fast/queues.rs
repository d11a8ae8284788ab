//! Streams as queues on the host.

use shmem_api::{Cmp, Error, ReduceOp, SignalOp};

use crate::{assert_has, run, settings};

#[test]
fn a_collective_waits_for_the_teams_last_one_and_for_nothing_behind_it() {
    run(&settings(3), |pe| {
        let (data, gate, me) = (pe.alloc_from(&[1_u64; 100])?, pe.signal()?, pe.rank());
        let (old, new) = (pe.stream()?, pe.stream()?);
        old.wait_until(&gate, Cmp::Ge(1))?;
        old.all_reduce(pe.world(), &data, &data, ReduceOp::Sum)?;
        old.wait_until(&gate, Cmp::Ge(2))?;
        let behind = old.record()?;
        new.all_reduce(pe.world(), &data, &data, ReduceOp::Sum)?;
        pe.barrier(pe.world())?;
        assert!(!new.record()?.is_done()? && pe.to_vec(&data)? == [1; 100]);
        pe.barrier(pe.world())?;

        pe.send_signal(&gate, SignalOp::Set(1), me)?;
        new.synchronize()?;
        assert!(!behind.is_done()? && pe.to_vec(&data)? == [9; 100]);
        pe.send_signal(&gate, SignalOp::Set(2), me)?;
        behind.synchronize()
    })
    .unwrap();
}

#[test]
fn staged_reductions_and_graphs_keep_their_order_across_streams_that_come_and_go() {
    run(&settings(2), |pe| {
        let (data, streams) = (pe.alloc_local::<u64>(3000)?, [pe.stream()?, pe.stream()?]);
        pe.write(&data, &[1; 3000])?;
        let double = |stream: &shmem_api::PeStream| {
            stream.all_reduce_staged(pe.world(), &data, &data, ReduceOp::Sum)
        };
        let (graph, mut rng) =
            (streams[0].capture(double)?, fastrand::Rng::with_seed(pe.rank() as u64));
        for _ in 0..59 {
            match rng.usize(..5) {
                4 => double(&pe.stream()?),
                choice @ 2.. => streams[choice % 2].replay(&graph),
                choice => double(&streams[choice]),
            }?;
        }
        double(&streams[0]).and(streams[0].synchronize())?;
        assert!(pe.to_vec(&data)? == [1 << 60; 3000]);
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_stream_that_waits_for_its_own_host_refuses_more_than_its_limit() {
    let error = run(&settings(1), |pe| {
        let (never, stream) = (pe.signal()?, pe.stream()?);
        stream.wait_until(&never, Cmp::Ge(1))?;
        (0..30_000_000).try_for_each(|_| stream.fence())
    })
    .unwrap_err();
    assert!(matches!(error, Error::QueueFull { queued: 4_194_304, .. }), "{error}");
    assert_has(&error, "send what it waits for");
}
