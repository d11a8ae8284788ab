//! The memory model of docs/kernels.md. Each fault has a corrected twin.

use std::time::Duration;

use anyshmem::mock::{Checker, ReportKind::*};
use anyshmem::{Cmp, Grid, Pe, Result};

use crate::twins::{BLOCK, PAIR, Scene, THREAD, caught, twins};
use crate::{assert_has, compiler, kernel, launch, marked_lines};

const SOURCE: (&str, &str) = ("model.cu", include_str!("model.cu"));

twins! {
    SOURCE;
    a_signal_covers_earlier_stores_only: "store_then_signal" on THREAD => Race "`: writes" "`: reads";
    a_signal_covers_a_put_only_after_a_fence: "put_then_signal" on THREAD => Race "element 7 of";
    an_atomic_covers_a_put_only_after_a_quiet: "value_then_atomic" on THREAD => Race "`put` writes";
    puts_land_in_any_order_without_a_fence: "two_puts" on THREAD => Race "add a `fence` between";
    a_fence_orders_only_what_goes_to_one_pe: "fence_for_a_third_pe" on THREAD => Race "`quiet`";
    a_get_nbi_fills_nothing_before_a_quiet: "get_then_load" on THREAD => Race "`quiet_block`";
    a_signal_covers_only_a_blocking_get: "get_then_release" on THREAD => Race "`get` reads";
    a_block_must_complete_its_gets: "get_then_end" on BLOCK => InFlight "`quiet_block`";
    two_put_signals_land_in_either_order: "two_payloads" on BLOCK => Race "`put_signal` writes";
    a_slow_waiter_learns_no_more_than_a_quick_one: "many_waiters" on BLOCK => Race "element 1 of";
    only_a_fetching_atomic_has_landed: "atomic_then_load" on THREAD => Race "has not completed";
    a_sync_completes_no_put: "put_then_sync" on BLOCK => Race "elements 0..8";
    a_sync_orders_plain_accesses: "store_then_sync" on BLOCK => Race "8 x u32, allocated at tests/kernels";
    a_lock_covers_only_fenced_puts: "lock" on PAIR.cooperative() => Race "PE 0's copy";
    a_fence_and_a_quiet_cover_no_other_block: "fence_in_another_block" on PAIR.cooperative() => Race "only that block";
    blocks_are_not_ordered: "count_blocks" on Grid::new(300, 1) => Race "blocks of a launch are not ordered";
    cudas_atomics_order_nothing_without_both_fences: "last_block_reads" on PAIR => Race "block 0 of" "block 1 of";
    cudas_atomics_are_not_atomic_with_ours: "two_kinds_of_atomic" on THREAD => Race "`atomicAdd` and its kin";
    a_store_must_not_end_a_wait: "store_to_a_signal" on THREAD => Race "not with plain accesses";
    memset_and_memcpy_are_seen: "bulk_accesses" on PAIR => Race "element 1 of";
    an_access_inside_the_header_has_the_callers_line: "halves" on PAIR => Race "bf16(1.5f)";
    structs_that_pass_through_calls_are_seen: "structs_in_calls" on PAIR => Race "elements 0..6";
    one_block_at_a_time_may_sync: "blocks_sync" on PAIR => UnorderedCollectives "two blocks";
    a_deadlock_names_the_wait: "wait_for_too_much" on THREAD => Deadlock "to become >= 2; it is 1";
    a_deadlock_names_who_misses_a_barrier: "miss_a_barrier" on BLOCK => Deadlock "barrier for PE 1";
    endless_polling_is_reported: "poll_an_atomic" on THREAD => Endless "polls";
    an_endless_loop_of_loads_is_reported: "poll_by_loads" on THREAD => Endless "polls";
    a_store_must_stay_in_its_buffer: "store_past_the_end" on BLOCK => Failed "element 8 of 8 x u32";
    a_put_must_stay_in_its_buffer: "put_past_the_end" on BLOCK => Failed "element 8 of 8 x u32";
}

impl Scene<'_> {
    fn right(&self) -> usize {
        (self.pe.rank() + 1) % self.pe.n_pes()
    }

    fn load_when_signalled(&self) -> Result<()> {
        self.stream.wait_until(&self.signals.get(0)?, Cmp::Eq(1))?;
        self.launch("load", BLOCK)
    }
}

/// Under any one seed, blocks at one of these distances share an actor.
#[test]
fn no_distance_between_blocks_hides_a_race_from_two_seeds() {
    if compiler::is_missing() {
        return;
    }
    for (distance, fixed) in [(251, false), (241, false), (251, true)] {
        let outcome = Checker::new(1).seeds(0..2).try_run(|pe| {
            let scene = Scene::new(pe, SOURCE, fixed)?;
            scene.launch("first_and_last_block", Grid::new(distance + 1, 1))?;
            scene.stream.synchronize()
        });
        assert_eq!(outcome.err().map(|report| report.kind()), (!fixed).then_some(Race));
    }
}

#[test]
fn blocks_wait_for_each_other_only_in_a_cooperative_launch() {
    caught(SOURCE, Deadlock, &["meet_blocks"], &["`Grid::cooperative`"], |scene| {
        scene.launch("meet_blocks", if scene.fixed { PAIR.cooperative() } else { PAIR })
    });
}

#[test]
fn a_store_to_a_peer_needs_a_fence_before_a_ready_signal_or_a_collective_with_data() {
    for is_signalled in [true, false] {
        caught(SOURCE, Race, &["store_to_a_peer", "load"], &["only after a `fence`"], |scene| {
            let Scene { pe, stream, b, .. } = scene;
            scene.launch("store_to_a_peer", THREAD)?;
            if is_signalled {
                return scene.launch("ready", THREAD).and_then(|()| scene.load_when_signalled());
            }
            if scene.fixed {
                stream.fence()?;
            }
            stream.all_reduce(pe.world(), b, b, anyshmem::ReduceOp::Sum)?;
            scene.launch("load", BLOCK)
        });
    }
}

#[test]
fn an_unfenced_store_to_a_peer_hides_no_other_work() {
    if compiler::is_missing() {
        return;
    }
    Checker::new(3).seeds(0..4).run(|pe| {
        let scene = Scene::new(pe, SOURCE, false)?;
        let (stream, sum) = (&scene.stream, pe.alloc::<u32>(8)?);
        scene.launch("store_to_a_peer", THREAD)?;
        stream.all_reduce(pe.world(), &sum, &sum, anyshmem::ReduceOp::Sum)?;
        stream.get(&sum, &scene.b, scene.right())?;
        stream.synchronize()?;
        assert_eq!(pe.to_vec(&sum)?[0], 1);
        Ok(())
    });
}

#[test]
fn a_block_sees_only_what_its_stream_has_completed() {
    caught(SOURCE, Race, &["load"], &["add a `quiet`"], |scene| {
        scene.stream.put(&scene.a, &scene.b, scene.pe.rank())?;
        if scene.fixed {
            scene.stream.quiet()?;
        }
        scene.launch("load", BLOCK)
    });
}

#[test]
fn a_kernels_end_completes_no_put() {
    caught(SOURCE, Race, &["put", "load"], &["nor a kernel's end"], |scene| {
        scene.launch("put", BLOCK)?;
        let (stream, world) = (&scene.stream, scene.pe.world());
        if scene.fixed { stream.barrier(world) } else { stream.sync(world) }?;
        scene.launch("load", BLOCK)
    });
}

#[test]
fn only_the_streams_fence_covers_an_earlier_kernel() {
    caught(SOURCE, Race, &["put", "load"], &["only that block"], |scene| {
        scene.launch("put", BLOCK)?;
        if scene.fixed {
            scene.stream.fence()?;
        }
        scene.launch("notify", THREAD)?;
        scene.load_when_signalled()
    });
}

#[test]
fn only_the_streams_fence_covers_a_stream_call() {
    caught(SOURCE, Race, &["load"], &["`put` writes"], |scene| {
        scene.stream.put(&scene.a, &scene.b, scene.right())?;
        if scene.fixed {
            scene.stream.fence()?;
        }
        scene.launch("notify", THREAD)?;
        scene.load_when_signalled()
    });
}

#[test]
fn the_host_must_wait_before_it_reuses_local_memory() {
    caught(SOURCE, Race, &["load"], &["local memory", "`launch` is reused too early"], |scene| {
        let Scene { pe, stream, b, signals, .. } = scene;
        let local = pe.alloc_local::<u32>(8)?;
        launch(stream, &kernel(pe, SOURCE, "load")?, BLOCK, &[&local, b, signals, &0])?;
        if scene.fixed {
            stream.synchronize()?;
        }
        pe.write(&local, &[1; 8])
    });
}

#[test]
fn a_replayed_kernel_is_checked_too() {
    caught(SOURCE, Race, &["put"], &["replayed at tests/kernels", "different launches"], |scene| {
        let Scene { pe, stream, a, b, signals, fixed, .. } = scene;
        let put = kernel(pe, SOURCE, "put")?;
        let graph = stream.capture(|stream| {
            launch(stream, &put, BLOCK, &[a, b, signals, &0])?;
            if *fixed { stream.fence() } else { Ok(()) }
        })?;
        stream.replay(&graph).and_then(|()| stream.replay(&graph))
    });
}

#[test]
fn a_kernels_puts_must_land_before_the_finish() {
    if compiler::is_missing() {
        return;
    }
    let report = Checker::new(2).try_run(|pe| {
        let scene = Scene::new(pe, SOURCE, false)?;
        scene.launch("put", BLOCK)?;
        scene.stream.record()?.synchronize()
    });
    assert_eq!(report.as_ref().map_err(|report| report.kind()), Err(InFlight));
    assert_has(report.unwrap_err(), marked_lines(SOURCE, "put"));
}

#[test]
fn a_block_that_never_ends_meets_the_wall_clock_limit() {
    if compiler::is_missing() {
        return;
    }
    // A first compilation must not count against the limit.
    let run = |pe: &Pe, fixed| {
        let scene = Scene::new(pe, SOURCE, fixed)?;
        scene.launch("count_forever", THREAD).and_then(|()| scene.stream.synchronize())
    };
    Checker::new(1).seeds(0..1).run(|pe| run(pe, true));
    let report = Checker::new(1).wall_limit(Duration::from_secs(1)).try_run(|pe| run(pe, false));
    assert_eq!(report.as_ref().map_err(|report| report.kind()), Err(Endless));
    assert_has(report.unwrap_err(), marked_lines(SOURCE, "count_forever"));
}
