//! Built-ins, mistakes and failures, on both engines.

use std::fmt::Debug;
use std::time::{Duration, Instant};

use anyshmem::{Cmp, Error, Grid, KernelArg, Pe, Result, f16, run_with};

use crate::{ENGINES, assert_has, compiler, kernel, launch, marked_lines, settings};

const SOURCE: (&str, &str) = ("running.cu", include_str!("running.cu"));

fn run(pe: &Pe, name: &str, grid: Grid, arguments: &[&dyn KernelArg]) -> Result<()> {
    let stream = pe.stream()?;
    launch(&stream, &kernel(pe, SOURCE, name)?, grid, arguments)?;
    stream.synchronize()
}

#[track_caller]
fn gives<T: Debug + PartialEq + Send>(expected: T, program: impl Fn(&Pe) -> Result<T> + Sync) {
    if compiler::is_missing() {
        return;
    }
    for engine in ENGINES {
        for found in run_with(&settings(engine, 2), &program).unwrap() {
            assert_eq!(found, expected, "on {engine}");
        }
    }
}

#[test]
fn the_manuals_kernel_shifts_to_the_right() {
    let manual = include_str!("../../docs/kernels.md");
    let source = manual.split("```").find_map(|part| part.strip_prefix("cpp")).unwrap();
    gives(true, |pe| {
        let (inbox, outbox) = (pe.alloc::<f32>(5)?, pe.alloc_from(&[pe.rank() as f32 + 1.0; 5])?);
        let (shift, arrived, stream) =
            (kernel(pe, ("shift.cu", source), "shift")?, pe.signal()?, pe.stream()?);
        launch(&stream, &shift, Grid::new(1, 256), &[&inbox, &outbox, &inbox.len(), &arrived])?;
        stream.synchronize()?;
        Ok(pe.to_vec(&inbox)? == [2.0 - pe.rank() as f32; 5])
    });
}

#[test]
fn a_thread_that_spins_on_a_volatile_or_atomic_word_lets_the_others_run() {
    gives(vec![3210; 2], |pe| {
        let cells = pe.alloc::<u32>(2)?;
        run(pe, "hand_down_volatile_flags", Grid::new(1, 4), &[&cells])?;
        run(pe, "hand_down_compilers_atomics", Grid::new(1, 4), &[&cells.slice(1..)?])?;
        pe.to_vec(&cells)
    });
}

#[test]
fn each_block_has_its_own_shared_memory() {
    gives(Vec::from_iter((0..5).map(|block| block * (1023 * 1024 / 2 + 1))), |pe| {
        let (sums, arrived) = (pe.alloc::<u32>(5)?, pe.signal()?);
        let grid = Grid::new(5, 1024).with_shared_bytes(4).cooperative();
        run(pe, "sum_blocks", grid, &[&sums, &arrived])?;
        pe.to_vec(&sums)
    });
}

#[test]
fn the_largest_cooperative_launch_runs() {
    gives(true, |pe| {
        let blocks = kernel(pe, SOURCE, "sum_blocks")?.resident_blocks(2, 4)?;
        let (sums, arrived) = (pe.alloc::<u32>(blocks)?, pe.signal()?);
        let grid = Grid::new(blocks, 2).with_shared_bytes(4).cooperative();
        run(pe, "sum_blocks", grid, &[&sums, &arrived])?;
        Ok(pe.to_vec(&sums)?.into_iter().eq((0..blocks as u32).map(|block| 2 * block)))
    });
}

#[test]
fn threads_of_one_block_can_wait_for_each_other() {
    gives(vec![5, 4, 3, 2, 1, 0], |pe| {
        let (turn, order) = (pe.signal()?, pe.alloc::<u32>(6)?);
        run(pe, "relay", Grid::new(1, 6), &[&turn, &order])?;
        pe.to_vec(&order)
    });
}

#[test]
fn a_barrier_counts_the_threads_that_have_not_ended() {
    gives(vec![3, 1, 0, 1, 0], |pe| {
        let results = pe.alloc::<i32>(5)?;
        run(pe, "vote", Grid::new(1, 9), &[&results])?;
        pe.to_vec(&results)
    });
}

#[test]
fn cudas_atomics_lose_no_update() {
    let ints = vec![255 * 128, -512, -255, 250, 255, 256, -256, 6, 4, 4];
    gives((ints, vec![256 << 33], vec![128.0]), |pe| {
        let ints = pe.alloc_from(&[0, 0, 0, 0, 0, 0, -1, 0, 0, 0])?;
        let (longs, floats) = (pe.alloc::<u64>(1)?, pe.alloc_local::<f32>(1)?);
        run(pe, "update", Grid::new(4, 64).cooperative(), &[&ints, &longs, &floats])?;
        Ok((pe.to_vec(&ints)?, pe.to_vec(&longs)?, pe.to_vec(&floats)?))
    });
}

#[test]
fn common_math_is_built_in() {
    let bits = f64::from(4.0_f32.to_bits());
    let expected =
        [2.0, 0.5, 16.0, 2.0, 64.0, 7.0, 1.0, 17.0, -1.0, 2.0, 8.0, 31.0, 4.0, bits, 16.0, 3.0];
    gives(expected.to_vec(), |pe| {
        let results = pe.alloc::<f64>(16)?;
        run(pe, "calculate", Grid::new(1, 1), &[&4.0_f32, &results])?;
        pe.to_vec(&results)
    });
}

#[test]
fn every_f16_widens_and_every_tie_rounds_as_in_rust() {
    let halves = Vec::from_iter((0..=u16::MAX).map(f16::from_bits).filter(|half| !half.is_nan()));
    let next = |half: &f16| f16::from_bits(half.to_bits() + 1).to_f32();
    let ties = halves.iter().map(|half| (half.to_f32() + next(half)) / 2.0);
    let ties = Vec::from_iter(ties.map(|tie| if tie.is_nan() { 1e9 } else { tie }));
    gives((None, None), |pe| {
        let (widened, narrowed) = (pe.alloc::<f32>(ties.len())?, pe.alloc::<f16>(ties.len())?);
        let (first, second) = (pe.alloc_from(&halves)?, pe.alloc_from(&ties)?);
        run(pe, "convert", Grid::new(1, 1), &[&first, &second, &widened, &narrowed, &ties.len()])?;
        let mut widened = halves.iter().zip(pe.to_vec(&widened)?);
        let mut narrowed = ties.iter().zip(pe.to_vec(&narrowed)?);
        Ok((
            widened.find(|(half, found)| half.to_f32().to_bits() != found.to_bits()),
            narrowed.find(|(tie, found)| f16::from_f32(**tie).to_bits() != found.to_bits()),
        ))
    });
}

#[test]
fn each_pe_and_each_module_has_its_own_device_variables() {
    gives([2, 2], |pe| {
        let (count, stream) = (pe.alloc::<u32>(1)?, pe.stream()?);
        let count_twice = || {
            let kernel = kernel(pe, SOURCE, "count_launches")?;
            for _ in 0..2 {
                launch(&stream, &kernel, Grid::new(1, 1), &[&count])?;
                stream.barrier(pe.world())?;
            }
            stream.synchronize()?;
            Ok::<_, Error>((pe.to_vec(&count)?[0], kernel))
        };
        let (first, _still_loaded) = count_twice()?;
        Ok([first, count_twice()?.0])
    });
}

#[test]
fn a_mistake_fails_the_world_and_names_its_line() {
    if compiler::is_missing() {
        return;
    }
    for (name, words) in [
        ("put_to_shared", "the destination, of 16 bytes, is not in this PE's symmetric memory"),
        ("put_by_one_thread", "threads disagree"),
        ("put_by_half_a_warp", "threads disagree"),
        ("put_to_different_places", "threads disagree"),
        ("put_onto_itself", "overlap"),
        ("add_to_a_misaligned_word", "misaligned by 4"),
        ("wait_for_a_local", "the word, of 4 bytes, is not in"),
        ("assert_too_much", "an assertion failed"),
    ] {
        for engine in ENGINES {
            let program = |pe: &Pe| run(pe, name, Grid::new(1, 2), &[&pe.alloc::<u32>(8)?]);
            let error = run_with(&settings(engine, 1), program).unwrap_err();
            assert!(error.is_fatal(), "{error}");
            assert_has(error, [words, name, &marked_lines(SOURCE, name)[0]]);
        }
    }
}

#[test]
fn an_early_launch_may_do_nothing_before_it_awaits_the_previous_kernel() {
    if compiler::is_missing() {
        return;
    }
    for engine in ENGINES {
        let early = |mistake: i32| {
            run_with(&settings(engine, 1), |pe| {
                let cell = pe.alloc_local::<u32>(1)?;
                run(pe, "start_early", Grid::new(1, 2).early(), &[&cell, &mistake])?;
                pe.to_vec(&cell)
            })
        };
        assert_eq!(early(0).unwrap(), [[2]]);
        // Only the checker sees a plain load.
        for mistake in 1..=if engine == "check" { 4 } else { 3 } {
            assert_has(early(mistake).unwrap_err(), ["before `await_previous_kernel`"]);
        }
    }
}

#[test]
fn a_failed_world_ends_waits_barriers_and_spins() {
    if compiler::is_missing() {
        return;
    }
    for engine in ENGINES {
        let (settings, start) = (settings(engine, 2), Instant::now());
        let ended = run_with(&settings, |pe| {
            let signals = pe.signals(2)?;
            if pe.rank() == 1 {
                return run(pe, "hang", Grid::new(3, 2).cooperative(), &[&signals]);
            }
            pe.wait_until(&signals.get(1)?, Cmp::Eq(6), Duration::MAX)?;
            Err(Error::other("PE 0 gives up"))
        });
        assert_has(ended.unwrap_err(), ["PE 0 gives up"]);
        assert!(start.elapsed() < settings.timeout, "on {engine}");
    }
}

#[test]
fn a_wait_times_out_although_another_thread_spins() {
    if compiler::is_missing() {
        return;
    }
    let mut settings = settings("mock", 1);
    settings.timeout = Duration::from_millis(200);
    let program = |pe: &Pe| run(pe, "wait_beside_a_spin", Grid::new(1, 2), &[&pe.signal()?]);
    let error = run_with(&settings, program).unwrap_err();
    assert!(matches!(error, Error::Timeout { .. }), "{error}");
    assert_has(error, marked_lines(SOURCE, "wait_beside_a_spin"));
}

#[test]
fn a_kernel_may_outlast_the_timeout_while_nobody_waits_for_a_peer() {
    const SPIN: &str = r#"#include <anyshmem.cuh>
        extern "C" __global__ void spin(uint64_t* stop, uint32_t* done) {
          while (!anyshmem::atomic_fetch(stop, 0)) {}
          *done = 1;
        }"#;
    if compiler::is_missing() {
        return;
    }
    let mut settings = settings("mock", 1);
    let timeout = Duration::from_millis(100);
    settings.timeout = timeout;
    let done = run_with(&settings, |pe| {
        let (stop, done) = (pe.signal()?, pe.alloc::<u32>(1)?);
        let (busy, behind, stopper) = (pe.stream()?, pe.stream()?, pe.stream()?);
        let spin = kernel(pe, ("spin.cu", SPIN), "spin")?;
        launch(&busy, &spin, Grid::new(1, 1), &[&stop, &done])?;
        busy.sync(pe.world())?;
        behind.sync(pe.world())?;
        let stopping = std::thread::spawn(move || {
            std::thread::sleep(5 * timeout);
            stopper.send_signal(&stop, anyshmem::SignalOp::Set(1), 0)
        });
        behind.synchronize().and(busy.synchronize()).and(stopping.join().unwrap())?;
        pe.to_vec(&done)
    });
    assert_eq!(done.unwrap(), [[1]]);
}
