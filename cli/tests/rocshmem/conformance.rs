//! The whole conformance suite, with our real kernels running on the CPU.

use std::os::unix::fs::symlink;

use crate::machine::*;

/// rocSHMEM's heap is fixed, and HIP does not tell a kernel's parameters.
const SKIPS: [&str; 3] = [
    "drops::nothing_that_was_dropped_holds_up_an_allocation_behind_a_wait",
    "streams::the_heap_grows_while_a_stream_waits",
    "kernels::arguments_that_do_not_fit_are_refused",
];

fn selftest(
    machine: &mut Machine,
    n_pes: &str,
    filters: &[&str],
    heading: &str,
    may_skip: &[&str],
) {
    // Other tests share the cores, and the first PE to start compiles the kernels.
    machine.set("SHMEM_TIMEOUT", "120");
    // The stand-in for the device bitcode is the library itself.
    let library = machine.path("rocm/lib/librocshmem.so");
    symlink(library, machine.path("rocm/lib/librocshmem_device_gfx942.bc")).unwrap();
    let output = expect_success(machine.run(&[&["selftest", "-n", n_pes], filters].concat()));
    println!("{output}");
    assert_mentions(&output, &["testing rocshmem on Hip ", heading, " 0 failed"]);
    for line in output.lines().filter(|line| line.starts_with("skip")) {
        assert!(SKIPS.iter().chain(may_skip).any(|it| line.contains(it)), "{line}");
    }
}

#[test]
#[ignore = "needs g++"]
fn mapped_peers_pass_with_our_collectives() {
    selftest(&mut Machine::with("usual"), "3", &[], "collectives native, peer access native", &[]);
}

/// Only blocks that run at the same time can be dismissed while a member is late.
#[test]
#[ignore = "needs g++"]
fn collectives_pass_when_a_few_blocks_do_the_shares_of_all() {
    let mut machine = Machine::with("usual");
    machine.set("STAND_IN_RESIDENT_BLOCKS", "1");
    selftest(&mut machine, "3", &["collectives::"], "collectives native", &[]);
}

#[test]
#[ignore = "needs g++"]
fn unmapped_peers_pass_through_the_library() {
    let mut machine = Machine::with("usual");
    machine.set("ROCSHMEM_BACKEND", "gda");
    selftest(&mut machine, "3", &[], "collectives emulated, peer access missing", &[]);
}

#[test]
#[ignore = "needs g++"]
fn teams_pass_on_two_islands_without_a_team_barrier() {
    let mut machine = Machine::with("lean");
    machine.set("ROCSHMEM_BACKEND", "gda").set("STAND_IN_MAPPED_GROUP", "2");
    selftest(&mut machine, "4", &["teams::", "signals::"], "peer access missing", &[]);
}

/// The other teams here have sizes that rocSHMEM does not reduce for.
#[test]
#[ignore = "needs g++"]
fn reductions_pass_through_a_release_that_gets_them_right() {
    let mut machine = Machine::with("usual");
    machine.set("ROCSHMEM_BACKEND", "gda").set("STAND_IN_VERSION", "30700");
    selftest(&mut machine, "4", &["reduc"], "collectives emulated", &[]);
}
