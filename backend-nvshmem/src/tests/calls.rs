//! What a started library passes on to NVSHMEM, as PE 1 of 2.

use std::sync::Arc;
use std::time::Duration;

use shmem_api::{DType, ReduceOp, SignalOp};
use shmem_gpu::internal::{Driver, Library, RawSignal, RawStream, Strided};

use super::*;
use crate::cuda::gpu::Gpu;
use crate::library::bootstrap::{self, Id};
use crate::library::started::Started;

const GIB: usize = 1 << 30;
pub(super) const HEAP: usize = 1 << 40;
pub(super) const ON: RawStream = RawStream(1);

pub(super) fn start() -> (Started, Arc<Gpu>) {
    start_as((1, 2)).unwrap()
}

pub(super) fn start_as(place: (usize, usize)) -> Result<(Started, Arc<Gpu>)> {
    let (cuda, found) = crate::installed().unwrap();
    let (gpu, id) = (Arc::new(Gpu::open(cuda, 0).unwrap()), Id::new(found).unwrap());
    let join = Join::new(id.to_bytes(), place.0, place.1)?;
    let library = bootstrap::join(found, gpu.clone(), id, &join, Duration::from_secs(60))?;
    take_calls();
    Ok((library, gpu))
}

fn update(op: SignalOp) -> RawSignal {
    RawSignal { word: HEAP, op, pe: 0, put: None }
}

fn first(size: usize) -> Strided {
    Strided { start: 0, stride: 1, size }
}

#[test]
fn a_second_world_is_refused_also_after_the_finish() {
    isolated!(|machine| machine.with_nvshmem(), {
        let refusal = || Nvshmem.start(&Settings::default()).err().unwrap();
        let (mut library, _) = start();
        assert_mentions(refusal(), &["one PE per process", "another process"]);
        library.finalize().unwrap();
        assert_mentions(refusal(), &["one PE per process", "another process"]);
    });
}

#[test]
fn calls_work_on_any_device_and_leave_it_current() {
    isolated!(|machine| machine.with_nvshmem().set("STAND_IN_GPUS", "4"), {
        let (library, gpu) = start();
        for context in [0, 1, 4] {
            let mut after = std::ptr::null_mut();
            // SAFETY: the stand-ins touch no memory but the output.
            unsafe {
                (gpu.cuda.api.cuCtxSetCurrent)(context as _);
                library.put(0x10, 0x20, 5 * GIB, 0, ON).unwrap();
                (gpu.cuda.api.cuCtxGetCurrent)(&mut after);
            }
            assert_eq!(after as usize, context);
            assert_eq!(take_calls(), ["put 0x10 0x20 0x140000000 to 0"]);
        }
    });
}

#[test]
fn a_status_that_is_an_answer_is_no_error() {
    use shmem_gpu::internal::{Loader, RawEvent, RawModule};
    const FAULT: usize = 700;
    isolated!(|machine| machine.with_nvshmem(), {
        let (_, gpu) = start();
        let expected = [Some(true), Some(false), None];
        // SAFETY: the stand-in touches no handle.
        unsafe {
            assert_eq!([0, 600, FAULT].map(|status| gpu.is_idle(RawStream(status)).ok()), expected);
            assert_eq!([0, 600, FAULT].map(|status| gpu.is_done(RawEvent(status)).ok()), expected);
            let kernel = |status| gpu.kernel(RawModule(status), c"k").ok().map(|it| it.is_some());
            assert_eq!([0, 500, FAULT].map(kernel), expected);
        }
        assert_eq!([1000, 2].map(|status| gpu.alloc(status)), [Ok(Some(0x1000)), Ok(None)]);
        assert_mentions(gpu.alloc(FAULT).unwrap_err(), &["cuMemAlloc_v2", "700"]);
    });
}

#[test]
fn an_mps_share_limits_the_multiprocessors() {
    for_each(
        &[("0", 132), ("32", 32)],
        |(share, _), machine| _ = machine.with_nvshmem().set("STAND_IN_MPS_SHARE", share),
        |(_, expected)| assert_eq!(start().1.facts().multiprocessors, *expected),
    );
}

#[test]
fn collectives_whose_offsets_would_overflow_are_split() {
    isolated!(|machine| machine.with_nvshmem(), {
        let (library, _) = start();
        let (world, dst, src) = (library.world(), 0x10_0000_0000, 0x20_0000_0000);
        // SAFETY: the stand-in touches no memory.
        unsafe {
            library.all_to_all(world, dst, src, GIB / 2, ON).unwrap();
            library.barrier(world, ON).unwrap();
            library
                .all_reduce(world, dst, src, GIB / 4 + 3, (DType::F32, ReduceOp::Sum), ON)
                .unwrap();
        }
        // Larger ones are left to puts.
        let limits = library.limits(2);
        assert_eq!((limits.all_gather, limits.all_to_all), (GIB, GIB));
        // Team 6 is the copy of the world, which shares no counter with allocation.
        let expected = [
            "alltoall 0x20000000",
            "barrier of team 6",
            "sum 0x1000000000 0x2000000000 0x10000000",
            "sum 0x1040000000 0x2040000000 0x3",
        ];
        assert_eq!(take_calls(), expected);
    });
}

#[test]
fn a_low_latency_reduction_of_all_pes_is_never_given_an_even_count() {
    isolated!(|machine| machine.with_nvshmem(), {
        let (library, _) = start();
        for count in [10, 11, 512, 514] {
            let sum = (DType::F32, ReduceOp::Sum);
            // SAFETY: the stand-in touches no memory.
            unsafe { library.all_reduce(library.world(), 0x1000, 0x2000, count, sum, ON) }.unwrap();
        }
        let expected = [
            "sum 0x1000 0x2000 0x9",
            "sum 0x1024 0x2024 0x1",
            "sum 0x1000 0x2000 0xb",
            "sum 0x1000 0x2000 0x1ff",
            "sum 0x17fc 0x27fc 0x1",
            "sum 0x1000 0x2000 0x202",
        ];
        assert_eq!(take_calls(), expected);
    });
}

#[test]
fn an_old_driver_gets_a_lasting_source_for_a_captured_signal() {
    let by_nvshmem = "signal 0x10000000000 op 9 value 42 to 0";
    for_each(
        &[("12040", "copy 0x20000000000 = 42"), ("12050", by_nvshmem)],
        |(version, _), machine| _ = machine.with_nvshmem().set("STAND_IN_CUDA", version),
        |&(_, captured)| {
            let (library, gpu) = start();
            // SAFETY: the stand-ins read only the copy's source.
            unsafe {
                library.signal(update(SignalOp::Set(42)), ON).unwrap();
                gpu.begin_capture(ON).unwrap();
                library.signal(update(SignalOp::Set(42)), ON).unwrap();
                library.signal(update(SignalOp::Add(7)), ON).unwrap();
            }
            assert_eq!(
                take_calls(),
                [by_nvshmem, captured, "signal 0x10000000000 op 10 value 7 to 0"]
            );
        },
    );
}

#[test]
fn a_missing_optional_symbol_fails_only_its_own_call() {
    const MISSING: &str = "nvshmemx_int64_xor_reduce_on_stream";
    isolated!(|machine| machine.install_without("driver", MISSING), {
        let (library, _) = start();
        // SAFETY: the stand-in touches no memory.
        let reduce =
            |op| unsafe { library.all_reduce(library.world(), 0, 8, 1, (DType::I64, op), ON) };
        reduce(ReduceOp::Or).unwrap();
        let error = reduce(ReduceOp::Xor).unwrap_err();
        assert!(matches!(error, Error::Unsupported { .. }));
        assert_mentions(error, &[MISSING, "3.4.5", &here("driver")]);
    });
}

#[test]
fn team_calls_fail_without_exiting_when_pes_take_turns() {
    isolated!(|machine| machine.with_nvshmem().set("STAND_IN_STATUS", "3"), {
        let (mut library, _) = start();
        assert!(library.facts().is_time_sliced);
        // SAFETY: the world has these ranks.
        unsafe {
            assert_mentions(library.barrier(library.world(), ON).unwrap_err(), &["without MPS"]);
            assert_mentions(
                library.split(library.world(), first(1)).unwrap_err(),
                &["without MPS"],
            );
        }
    });
}

#[test]
fn the_vendors_team_limit_names_its_setting() {
    isolated!(|machine| machine.with_nvshmem(), {
        let (mut library, _) = start();
        // SAFETY: the world has these ranks.
        let error = (0..32).find_map(|_| unsafe { library.split(library.world(), first(2)) }.err());
        assert_eq!(error, Some(Error::TeamLimit { limit: 25, setting: "NVSHMEM_MAX_TEAMS" }));
    });
}

#[test]
fn allocating_all_the_headroom_stays_within_the_heap() {
    isolated!(|machine| machine.with_nvshmem(), {
        let (mut library, _) = start();
        let mut total = 0;
        while let bytes @ 1.. = library.headroom(1000 * GIB) {
            library.malloc(bytes, 4096).unwrap().unwrap();
            total += bytes;
        }
        assert!((126 * GIB..128 * GIB).contains(&total), "{total}");
    });
}
