//! Order between a block's threads, at each scope, and by a kernel's own flags. Each fault has a corrected twin.

use anyshmem::Grid;
use anyshmem::mock::ReportKind::*;

use crate::twins::{BLOCK, PAIR, THREAD, twins};

const SOURCE: (&str, &str) = ("threads.cu", include_str!("threads.cu"));
const WARPS: Grid = Grid::new(1, 64).with_shared_bytes(256);

twins! {
    SOURCE;
    a_fence_covers_other_threads_only_after_a_barrier: "last_thread_signals" on BLOCK => Race "only across a `__syncthreads`";
    a_quiet_covers_other_threads_only_after_a_barrier: "one_thread_quiets" on BLOCK => Race "has not completed";
    a_wait_counts_for_other_threads_only_after_a_barrier: "one_thread_waits" on BLOCK => Race "only across a `__syncthreads`";
    threads_race_in_a_buffer: "neighbours_in_a_buffer" on BLOCK => Race "thread 0 " "thread 1 " "put `__syncthreads` between";
    a_shuffle_orders_no_memory: "neighbours_in_shared_memory" on WARPS => Race "4 bytes of a block's shared memory";
    a_warps_barrier_orders_no_other_warp: "warps_in_dynamic_memory" on WARPS => Race "shared memory";
    threads_that_run_for_long_are_not_ordered: "long_threads" on BLOCK => Race "threads of a block";
    a_warps_put_waits_for_no_other_warp: "warp_puts_anothers_stores" on WARPS => Race "thread 40 writes";
    a_put_nbi_reads_until_it_lands: "reuse_a_source" on THREAD => Race "before reusing the source";
    a_put_signal_nbi_reads_until_it_lands: "reuse_a_shared_source" on BLOCK => Race "shared memory" "before reusing the source";
    a_get_nbi_writes_shared_memory_until_a_quiet: "get_into_shared_memory" on BLOCK => Race "shared memory" "`quiet`";
    a_get_into_a_variable_reads_its_source: "get_beside_a_store" on THREAD => Race "`get` reads";
    a_strided_put_touches_only_its_runs: "strided_put" on BLOCK => Race "element 4 of";
    a_strided_get_touches_only_its_runs: "strided_get" on BLOCK => Race "element 5 of";
    only_a_teams_barrier_completes_puts: "sync_or_barrier" on BLOCK => Race "has not completed";
    a_broadcast_waits_for_no_other_warp: "broadcast_early" on WARPS => Race;
    an_all_gather_waits_for_no_other_warp: "all_gather_early" on WARPS => Race;
    an_all_to_all_waits_for_no_other_warp: "all_to_all_early" on WARPS => Race;
    a_reduce_scatter_waits_for_no_other_warp: "reduce_scatter_early" on WARPS => Race;
    an_all_reduce_waits_for_no_other_warp: "all_reduce_early" on WARPS => Race;
    members_must_agree_on_a_collective: "different_counts" on BLOCK => Mismatch "different collectives";
    a_thread_in_a_sync_holds_up_no_other: "sync_beside_a_signal" on WARPS => Deadlock "barrier for PE";
    a_failed_test_vouches_for_nothing: "ignore_a_test" on THREAD => Race;
    an_endless_loop_of_tests_is_reported: "test_for_ever" on THREAD => Endless "polls";
    a_wait_for_any_vouches_for_one: "any_is_not_all" on THREAD => Race;
    a_wait_for_all_vouches_only_for_its_words: "all_but_one" on THREAD => Race "element 1 of";
    a_deadlock_shows_signed_numbers: "wait_for_a_negative" on THREAD => Deadlock "to become <= -2; it is 0";
    a_ready_signal_covers_earlier_kernels_only: "ready_after_a_store" on THREAD => Race;
    only_the_last_block_sees_the_others: "read_another_block" on PAIR => Race;
    a_release_covers_earlier_stores_only: "store_after_release" on THREAD => Race;
    a_release_covers_a_put_only_after_a_quiet: "release_covers_no_put" on THREAD => Race "has not completed";
    polling_a_signal_needs_a_fence: "poll_a_signal" on THREAD => Race;
    a_volatile_flag_needs_a_release_that_reaches_its_reader: "volatile_without_release" on THREAD => Race "a volatile flag needs";
    a_volatile_flag_needs_an_acquire: "volatile_without_acquire" on THREAD => Race "a volatile flag needs";
    a_blocks_fence_serves_its_warps: "volatile_between_warps" on WARPS => Race "thread 40 writes";
    fences_and_an_atomic_order_blocks: "last_block" on Grid::new(3, 8) => Race "blocks of a launch";
    a_relaxed_atomic_releases_nothing: "relaxed_reference" on THREAD => Race;
    only_a_fetching_min_has_landed: "least_then_load" on THREAD => Race "has not completed";
    a_max_races_with_a_store: "greatest_beside_a_store" on THREAD => Race "not with plain accesses";
    a_float_add_races_with_a_load: "float_sum_beside_a_load" on THREAD => Race "not with plain accesses";
}

#[test]
fn a_hosts_lock_covers_only_what_was_complete() {
    let run = |is_fixed| {
        anyshmem::mock::Checker::new(3).seeds(0..8).try_run(|pe| {
            let (mut lock, stream) = (pe.lock()?, pe.stream()?);
            let (shared, own) = (pe.alloc::<u32>(1)?, pe.alloc::<u32>(1)?);
            let held = lock.acquire(pe)?;
            stream.put(&shared, &own, 0)?;
            if is_fixed {
                stream.synchronize()?;
            }
            held.release()?;
            stream.synchronize()
        })
    };
    assert!(run(true).is_ok());
    assert_eq!(run(false).map_err(|report| report.kind()).err(), Some(Race));
}
