//! The whole conformance suite, with our real kernels running on the CPU.

use crate::machine::*;

/// rocSHMEM's heap is fixed, HIP does not tell a kernel's parameters, and the stand-in has no headers.
const SKIPS: [&str; 4] = [
    "drops::nothing_that_was_dropped_holds_up_an_allocation_behind_a_wait",
    "streams::the_heap_grows_while_a_stream_waits",
    "kernels::arguments_that_do_not_fit_are_refused",
    "scoped_kernels::the_vendors_own_names_work",
];

fn selftest(machine: &mut Machine, n_pes: usize, filters: &[&str], heading: &str) -> String {
    // Other tests share the cores, and the first PE to start compiles the kernels.
    machine.set("SHMEM_TIMEOUT", "120").conforms(n_pes, filters, heading, &SKIPS)
}

#[test]
#[ignore = "needs g++"]
fn mapped_peers_pass_with_our_collectives() {
    selftest(&mut Machine::with("usual"), 3, &[], "collectives native, peer access native");
}

#[test]
#[ignore = "needs g++"]
fn collectives_pass_with_blocks_that_run_at_once() {
    let mut machine = Machine::with("usual");
    machine.set("STAND_IN_RESIDENT_BLOCKS", "1").set("STAND_IN_MULTIPROCESSORS", "5");
    selftest(&mut machine, 3, &["collectives::", "ordinary::", "norm::"], "collectives native");
}

#[test]
#[ignore = "needs g++"]
fn nothing_that_is_given_up_behind_a_wait_hangs_and_traced_kernels_pass() {
    let mut machine = Machine::with("usual");
    machine.set_path("SHMEM_TRACE", "trace.json");
    let filters = [
        "--full",
        "return_behind_a_wait",
        "no_other_behind_a_wait",
        "shares_it",
        "messages::",
        "graphs::",
    ];
    selftest(&mut machine, 2, &filters, "collectives native");
}

#[test]
#[ignore = "needs g++"]
fn eight_pes_scatter_at_every_size() {
    let filters = ["reduce_scatter_works_at", "all_to_all_works_at"];
    selftest(&mut Machine::with("usual"), 8, &filters, "collectives native");
}

#[test]
#[ignore = "needs g++"]
fn unmapped_peers_pass_by_the_librarys_puts() {
    let mut machine = Machine::with("usual");
    machine.set("ROCSHMEM_BACKEND", "gda");
    selftest(&mut machine, 3, &[], "collectives emulated, peer access missing");
}

#[test]
#[ignore = "needs g++"]
fn uneven_pretend_hosts_pass_with_rccl() {
    selftest(&mut Machine::among_hosts("1+2", true), 3, &[], "peer access missing");
}

#[test]
#[ignore = "needs g++"]
fn two_rails_among_three_uneven_hosts_pass_without_rccl() {
    let filters = ["_works_at", "short_lengths_work", "stay_in_their_rows"];
    let output = selftest(&mut Machine::among_hosts("2+3+2", false), 7, &filters, "emulated");
    assert_eq!(output.matches("RCCL was not found; install").count(), 1);
}

#[test]
#[ignore = "needs g++"]
fn teams_pass_on_two_islands_without_a_team_barrier() {
    let mut machine = Machine::with("lean");
    machine.set("ROCSHMEM_BACKEND", "gda").set("STAND_IN_MAPPED_GROUP", "2");
    machine.set("SHMEM_COLLECTIVES", "vendor");
    selftest(&mut machine, 4, &["teams::", "signals::"], "peer access missing");
}

#[test]
#[ignore = "needs g++"]
fn the_librarys_collectives_pass_in_a_release_whose_reductions_are_right() {
    let mut machine = Machine::with("usual");
    machine.set("ROCSHMEM_BACKEND", "gda").set("STAND_IN_VERSION", "30700");
    machine.set("SHMEM_COLLECTIVES", "vendor");
    selftest(
        &mut machine,
        4,
        &["reduc", "broadcast_works_at", "all_to_all_works_at"],
        "collectives emulated",
    );
}
