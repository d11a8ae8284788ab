//! What handles may cross: threads yes, worlds and PEs no.

use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use anyshmem::{
    AtomicOp, Buffer, Cmp, DType, Error, Event, Graph, Pe, PeStream, PeTeam, ReduceOp, Result,
    RmsNorm, Settings, Shmem, Signal, SignalOp, Signals, Stream, Strides, SymmetricAlloc, Team,
    TeamRank, Tensor, TensorView, UniqueId, View,
};
use static_assertions::{assert_impl_all, assert_not_impl_any, assert_obj_safe};

use crate::run;

assert_obj_safe!(Shmem, Team, Stream, SymmetricAlloc, shmem_api::host::Transport);
assert_impl_all!(Pe: Send);
assert_impl_all!(PeStream: Send);
assert_not_impl_any!(Pe: Sync, Clone);
assert_not_impl_any!(PeStream: Sync, Clone);

#[derive(Debug)]
struct Handles {
    buffer: Buffer<u64>,
    view: View<u64>,
    signals: Signals,
    signal: Signal,
    tensor: Tensor,
    team: PeTeam,
    event: Event,
    graph: Graph,
}

assert_impl_all!((Handles, TensorView, Error, Settings, UniqueId): Send, Sync, std::any::Any);

impl Handles {
    fn new(pe: &Pe) -> Result<Self> {
        let (stream, signals) = (pe.stream()?, pe.signals(1)?);
        Ok(Self {
            buffer: pe.alloc(1)?,
            view: pe.alloc_local(1)?,
            signal: signals.get(0)?,
            signals,
            tensor: pe.tensor(&[1], DType::U64)?,
            team: pe.split_2d(pe.world(), 1)?.0,
            event: stream.record()?,
            graph: stream.capture(|_| Ok(()))?,
        })
    }
}

/// Tries each of `theirs` in each place that takes one.
fn assert_all_refused(pe: &Pe, ours: &Handles, theirs: &Handles) -> Result<()> {
    let (stream, own, foreign, team) = (pe.stream()?, &ours.buffer, &theirs.buffer, &ours.team);
    let spare = [pe.alloc::<u64>(1)?, pe.alloc::<u64>(1)?, pe.alloc::<u64>(1)?];
    let (add, fetch, sum, one) =
        (SignalOp::Add(1), AtomicOp::Fetch, ReduceOp::Sum, Strides::new(1, 1));
    let (any, now) = (Cmp::Ge(0), Duration::ZERO);
    macro_rules! each {
        ($what:literal: $($call:expr),+ $(,)?) => {$(
            assert_eq!($call.err(), Some(Error::OtherWorld { what: $what }), stringify!($call));
        )+};
    }
    for (dst, src) in [(own, foreign), (foreign, own)] {
        each!("buffer":
            stream.put(dst, src, 0),
            stream.get(dst, src, 0),
            stream.put_signal(dst, src, &ours.signal, add, 0),
            stream.put_strided(dst, src, one, 0),
            stream.get_strided(dst, src, one, 0),
            stream.copy(dst, src),
            stream.fetch_atomic(dst, src, 0, fetch, 0),
            stream.broadcast(team, dst, src, TeamRank(0)),
            stream.all_gather(team, dst, src),
            stream.all_to_all(team, dst, src),
            stream.all_to_all_v(team, dst, &spare[0], src, &spare[1]),
            stream.all_to_all_v(team, &spare[0], dst, &spare[1], src),
            stream.reduce_scatter(team, dst, src, sum),
            stream.all_reduce(team, dst, src, sum),
            stream.all_reduce_staged(team, dst, src, sum),
            stream.all_gather(team, &dst.as_view(), src),
            stream.all_reduce_rms_norm(team, dst, src, RmsNorm::new(own, own)),
            stream.all_reduce_rms_norm(team, own, own, RmsNorm::new(dst, src)),
        );
    }
    each!("buffer":
        pe.write(foreign, &[1]),
        pe.to_vec(&theirs.view),
        pe.put(foreign, &[1], 0),
        pe.get(&mut [1], foreign, 0),
        pe.atomic(foreign, 0, fetch, 0),
        pe.peer_ptr(foreign, 0),
        pe.peer_tensor(&theirs.tensor, 0),
        pe.free(foreign.clone()),
        stream.fill(foreign, 1),
        stream.copy(own, &theirs.view),
        stream.atomic(foreign, 0, fetch, 0),
        stream.put(&ours.tensor, &theirs.tensor, 0),
        stream.wait_any(foreign, &ours.signals, any),
    );
    each!("signal":
        pe.send_signal(&theirs.signal, add, 0),
        pe.test(&theirs.signal, any),
        pe.wait_until(&theirs.signal, any, now),
        pe.wait_all(&theirs.signals, any, now),
        stream.send_signal(&theirs.signal, add, 0),
        stream.put_signal(own, &spare[2], &theirs.signal, add, 0),
        stream.wait_until(&theirs.signal, any),
        stream.wait_any(own, &theirs.signals, any),
    );
    each!("team":
        pe.barrier(&theirs.team),
        pe.all_gather(&theirs.team, &[1_u8]),
        pe.all_reduce(&theirs.team, &mut [1_u8], sum),
        pe.split_2d(&theirs.team, 1),
        pe.destroy(theirs.team.clone()),
        team.translate(TeamRank(0), &theirs.team),
        stream.barrier(&theirs.team),
        stream.all_reduce(&theirs.team, own, own, sum),
    );
    each!("event": stream.wait_event(&theirs.event), ours.event.since(&theirs.event));
    each!("graph": stream.replay(&theirs.graph));
    stream.barrier(pe.world())?;
    stream.synchronize()
}

#[test]
fn a_live_worlds_handles_are_refused_by_another() {
    run(1, |outer| {
        let theirs = Handles::new(outer)?;
        run(2, |pe| assert_all_refused(pe, &Handles::new(pe)?, &theirs));
        assert_eq!(outer.to_vec(&theirs.buffer)?, [0]);
        Ok(())
    });
}

#[test]
fn one_pes_handles_are_refused_by_its_peer() {
    let shared = [OnceLock::new(), OnceLock::new()];
    run(2, |pe| {
        let ours = Handles::new(pe)?;
        let ours = shared[pe.rank()].get_or_init(|| ours);
        assert_all_refused(pe, ours, shared[1 - pe.rank()].wait())
    });
}

#[test]
fn streams_work_on_other_threads_while_the_pe_allocates() {
    run(3, |pe| {
        let (me, right, mut work) = (pe.rank() as u32, (pe.rank() + 1) % 3, Vec::new());
        let log = pe.alloc::<u32>(4 * 50)?;
        for _ in 0..4 {
            let sources = (0..50).map(|_| pe.alloc_from(&[me + 1])).collect::<Result<Vec<_>>>()?;
            work.push((pe.stream()?, pe.split_2d(pe.world(), 3)?.0, sources));
        }
        thread::scope(|scope| {
            for (index, (stream, team, sources)) in work.into_iter().enumerate() {
                let log = &log;
                scope.spawn(move || {
                    for (at, src) in (50 * index..).zip(sources) {
                        stream.sync(&team).unwrap();
                        stream.put(&log.slice(at..=at).unwrap(), &src, right).unwrap();
                    }
                    stream.synchronize().unwrap();
                });
            }
            // A source that was reused too early would be zeroed by one of these.
            (0..300).try_for_each(|_| pe.alloc::<u32>(1).map(drop))
        })?;
        pe.barrier(pe.world())?;
        assert_eq!(pe.to_vec(&log)?, [(me + 2) % 3 + 1; 200]);
        Ok(())
    });
}

/// Adopts a vector, and gives a count that falls to 1 when its owner is dropped.
fn adopt(pe: &Pe, mut values: Vec<u32>) -> Result<(View<u32>, Arc<()>)> {
    let (pointer, len, alive) = (values.as_mut_ptr(), values.len(), Arc::new(()));
    // SAFETY: moving the vector does not move its elements, and nothing else refers to them.
    Ok((unsafe { pe.adopt_memory(pointer, len, (values, alive.clone())) }?, alive))
}

#[test]
fn an_owner_is_dropped_once_every_stream_has_passed() {
    run(1, |pe| {
        let (unused, alive) = adopt(pe, vec![1])?;
        drop(unused);
        assert_eq!(Arc::strong_count(&alive), 1);

        let ((view, alive), gates, dst) = (adopt(pe, vec![5, 6])?, pe.signals(2)?, pe.alloc(2)?);
        let streams = [pe.stream()?, pe.stream()?];
        for (index, stream) in streams.iter().enumerate() {
            stream.wait_until(&gates.get(index)?, Cmp::Eq(1))?;
            stream.copy(&dst.slice(index..=index)?, &view.slice(index..=index)?)?;
        }
        drop(view);
        for (index, stream) in streams.iter().enumerate() {
            assert_eq!(Arc::strong_count(&alive), 2);
            pe.send_signal(&gates.get(index)?, SignalOp::Set(1), 0)?;
            stream.synchronize()?;
        }
        assert_eq!((Arc::strong_count(&alive), pe.to_vec(&dst)?), (1, vec![5, 6]));
        Ok(())
    });
}

#[test]
fn a_graph_holds_an_owner_and_the_finish_lets_it_go() {
    let alive = run(1, |pe| {
        let ((view, alive), dst, stream) =
            (adopt(pe, vec![5; 99_999])?, pe.alloc(99_999)?, pe.stream()?);
        let graph = stream.capture(|stream| stream.copy(&dst, &view))?;
        drop(view);
        stream.synchronize()?;
        assert_eq!(Arc::strong_count(&alive), 2);
        stream.replay(&graph)?;
        Ok(alive)
    });
    assert_eq!(Arc::strong_count(&alive[0]), 1);
}

#[test]
fn an_owner_that_outlives_the_finish_goes_with_its_handle() {
    let (view, alive) = run(1, |pe| {
        let (view, alive) = adopt(pe, vec![5; 99_999])?;
        pe.stream()?.copy(&pe.alloc(99_999)?, &view)?;
        Ok((view, alive))
    })
    .remove(0);
    assert_eq!(Arc::strong_count(&alive), 2);
    drop(view);
    assert_eq!(Arc::strong_count(&alive), 1);
}
