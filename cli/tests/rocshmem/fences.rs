//! Which system fences and other kernels for ordering a stream runs. The audit of the compiled kernels shows what is in them.

use std::time::Duration;

use anyshmem::{Cmp, Pe, Result, SignalOp};

use crate::machine::*;

fn traced(variable: &str, value: &str) -> Machine {
    let mut machine = Machine::with("usual");
    machine.set("STAND_IN_TRACE_KERNELS", "1").set("SHMEM_SHARE_GPU", "on");
    machine.set("SHMEM_TIMEOUT", "120").set(variable, value);
    machine
}

fn replay_each_ordering_call(pe: &Pe) -> Result<()> {
    let (src, dst, signal) = (pe.alloc_from(&[7_u32])?, pe.alloc::<u32>(1)?, pe.signal()?);
    let (stream, next) = (pe.stream()?, (pe.rank() + 1) % pe.n_pes());
    let graph = stream.capture(|stream| {
        stream.put(&dst, &src, next)?;
        stream.fence()?;
        stream.send_signal(&signal, SignalOp::Set(1), next)?;
        stream.wait_until(&signal, Cmp::Eq(1))?;
        stream.quiet()?;
        stream.sync(pe.world())?;
        stream.barrier(pe.world())
    })?;
    stream.replay(&graph)?;
    stream.synchronize()?;
    pe.wait_until(&signal, Cmp::Eq(1), Duration::ZERO)?;
    assert_eq!(pe.to_vec(&dst)?, [7]);
    Ok(())
}

/// How often PE 0 ran each of the kernels that only order memory.
fn fences(output: &str) -> [usize; 3] {
    assert_mentions(output, &["PE 0 runs anyshmem_copy_rows."]);
    ["fence", "fenced_barrier", "acquire"]
        .map(|kernel| output.matches(&format!("PE 0 runs anyshmem_{kernel}.")).count())
}

#[test]
#[ignore = "needs g++"]
fn fence_quiet_sync_and_barrier_each_fence_once_between_gpus() {
    on_pes(
        2,
        || traced("STAND_IN_GPUS", "2"),
        || anyshmem::run(replay_each_ordering_call).unwrap(),
        |output| assert_eq!(fences(output), [2, 2, 0], "{output}"),
    );
}

#[test]
#[ignore = "needs g++"]
fn none_fences_on_one_gpu() {
    on_pes(
        2,
        || traced("STAND_IN_GPUS", "1"),
        || anyshmem::run(replay_each_ordering_call).unwrap(),
        |output| assert_eq!(fences(output), [0, 0, 0], "{output}"),
    );
}

#[test]
#[ignore = "needs g++"]
fn one_gpu_fences_if_told_to_assume_separate_ones() {
    on_pes(
        2,
        || {
            let mut machine = traced("STAND_IN_GPUS", "1");
            machine.set("SHMEM_ASSUME_SEPARATE_GPUS", "on");
            machine
        },
        || anyshmem::run(replay_each_ordering_call).unwrap(),
        |output| assert_eq!(fences(output), [2, 2, 0], "{output}"),
    );
}

/// The library's quiet fences by itself, which leaves the signal, the sync and the barrier. Our handshake
/// acquires by itself, which leaves the stream's wait and the host's.
#[test]
#[ignore = "needs g++"]
fn an_island_fences_before_signals_and_barriers_and_acquires_after_waits() {
    on_pes(
        4,
        || {
            let mut machine = traced("ROCSHMEM_BACKEND", "gda");
            machine.set("STAND_IN_MAPPED_GROUP", "2");
            machine.link("usual.so", "rocm/lib/librocshmem_device_gfx942.bc");
            machine
        },
        || anyshmem::run(replay_each_ordering_call).unwrap(),
        |output| assert_eq!(fences(output), [3, 0, 2], "{output}"),
    );
}

/// Such a kernel could keep a cooperative one of the program's from starting.
#[test]
#[ignore = "needs g++"]
fn no_kernel_spins_for_a_turn_that_a_shared_stream_has_yet_to_reach() {
    let body = |pe: &Pe| {
        let (gate, old, new) = (pe.signal()?, pe.stream()?, pe.stream()?);
        assert!(old.as_raw().is_some());
        old.wait_until(&gate, Cmp::Eq(1))?;
        old.sync(pe.world())?;
        new.sync(pe.world())?;
        std::thread::sleep(Duration::from_millis(300));
        pe.send_signal(&gate, SignalOp::Set(1), pe.rank())?;
        new.synchronize().and(old.synchronize())
    };
    on_pes(
        2,
        || traced("STAND_IN_GPUS", "1"),
        || anyshmem::run(body).unwrap(),
        |output| {
            let first =
                |kernel| output.find(&format!("PE 0 runs anyshmem_{kernel}.")).expect(output);
            assert!(first("barrier") < first("await_turns"), "{output}");
        },
    );
}
