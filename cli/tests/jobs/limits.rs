//! Jobs on the mock that are large, long, or short of memory.

use libtest_mimic::Trial;

use crate::job::run;

pub fn trials() -> Vec<Trial> {
    Vec::from(crate::trials! {
        two_hundred_and_fifty_six_processes_reduce,
        most_pes_of_a_large_job_map_few_of_their_peers,
        a_queue_that_memory_limits_names_the_limit,
        a_stream_that_moves_holds_a_fast_host_back,
        a_checked_run_that_outgrows_its_memory_gets_a_report,
        eight_thousand_live_streams_are_checked_in_little_memory,
        a_hundred_thousand_allocations_hold_steady_memory,
        an_idle_pe_holds_under_1_mib_whatever_the_heaps_limit,
        an_allocation_that_a_resource_limit_refuses_names_it,
        more_than_the_machine_has_is_an_error_at_allocation,
        an_exit_with_no_finish_keeps_its_status,
    })
}

fn two_hundred_and_fifty_six_processes_reduce() {
    run("anyshmem run -n 256 -- $PE sum").succeeded("summed on mock with 256 PEs", 256);
}

fn most_pes_of_a_large_job_map_few_of_their_peers() {
    run("anyshmem run -n 160 -- $PE heavy page-tables").succeeded("few page tables", 160 - 32);
}

fn a_queue_that_memory_limits_names_the_limit() {
    run("ulimit -v 600000; SHMEM_PES=1 $PE heavy behind-a-wait")
        .failed(&["operations, which is all that `ulimit -v` allows"]);
    run("ulimit -v 600000; SHMEM_PES=1 $PE heavy long-capture")
        .failed(&["the capture holds", "`ulimit -v`"]);
}

fn a_stream_that_moves_holds_a_fast_host_back() {
    run("ulimit -v 600000; SHMEM_PES=1 $PE heavy far-ahead").succeeded("all ran", 1);
}

fn a_checked_run_that_outgrows_its_memory_gets_a_report() {
    for program in ["many-puts", "behind-a-wait", "long-capture"] {
        run(&format!("ulimit -v 1000000; SHMEM_BACKEND=check SHMEM_PES=2 $PE heavy {program}"))
            .failed(&["the checker is out of memory: `ulimit -v` leaves", "heavy.rs"]);
    }
}

fn eight_thousand_live_streams_are_checked_in_little_memory() {
    run("SHMEM_BACKEND=check SHMEM_PES=2 $PE heavy live-streams").succeeded("checked", 2);
}

fn a_hundred_thousand_allocations_hold_steady_memory() {
    run("anyshmem run -n 2 -- $PE churn").succeeded("steady", 2);
}

fn an_idle_pe_holds_under_1_mib_whatever_the_heaps_limit() {
    run("SHMEM_SYMMETRIC_SIZE=64G anyshmem run -n 2 -- $PE idle").succeeded("small", 2);
}

fn an_allocation_that_a_resource_limit_refuses_names_it() {
    for (flag, limit) in [("-v", 1_000_000), ("-f", 200_000)] {
        run(&format!("ulimit {flag} {limit}; anyshmem run -n 2 -- $PE exhaust"))
            .succeeded(&format!("by `ulimit {flag}`, which you can raise"), 2);
    }
    run("ulimit -v 1000000; SHMEM_BACKEND=check SHMEM_PES=2 $PE exhaust")
        .succeeded("by `ulimit -v`, which you can raise", 2);
    for limit in ["-v", "-d"] {
        run(&format!("ulimit {limit} 1000000; SHMEM_PES=1 $PE heavy local-gibibyte"))
            .failed(&[&format!("no room for 1073741824 bytes within `ulimit {limit}`")]);
    }
    run("ulimit -f 100; anyshmem run -n 2 -- $PE sum").failed(&["ulimit -f"]);
}

/// Each PE's share of the address space would hold it, so only free memory can refuse it.
fn more_than_the_machine_has_is_an_error_at_allocation() {
    let script =
        "anyshmem run -n 2 -- $PE refused $(awk '/MemTotal/ { print $2 \"000\" }' /proc/meminfo)";
    run(script).succeeded("by free memory", 2);
}

fn an_exit_with_no_finish_keeps_its_status() {
    run("SHMEM_PES=1 $PE exit-together").succeeded("summed", 1);
}
