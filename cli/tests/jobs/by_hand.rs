//! Jobs on the mock that a trainer or a shell starts, with a launcher's variables.

use libtest_mimic::Trial;

use crate::compiler;
use crate::failures::PROMPTLY;
use crate::job::{Ended, run};

pub fn trials() -> Vec<Trial> {
    Vec::from(crate::trials! {
        a_trainer_that_gives_no_local_size_starts,
        the_variables_of_each_sites_launcher_make_one_world,
        variables_that_a_shell_was_started_with_are_named_at_once,
        a_rank_that_waits_alone_names_the_variables_that_make_it_wait,
        a_pe_that_leaves_is_named_promptly_by_waiting_hosts_and_streams,
        a_pe_that_leaves_is_named_promptly_by_a_waiting_kernel,
        pes_that_are_finishing_are_not_missed,
        pes_on_different_backends_all_fail_naming_both,
        a_home_folder_that_no_shell_has_expanded_is_used,
    })
}

fn a_trainer_that_gives_no_local_size_starts() {
    let master = "MASTER_ADDR=127.0.0.1 MASTER_PORT=29500";
    for variables in [
        "LOCAL_RANK=$r",
        "LOCAL_RANK=0",
        &format!("LOCAL_RANK=0 {master}"),
        master,
        &format!("LOCAL_RANK=$r {master} SHMEM_RENDEZVOUS=$TMPDIR"),
    ] {
        run(&format!("for r in 0 1 2; do RANK=$r WORLD_SIZE=3 {variables} $PE sum & done; wait"))
            .succeeded("with 3 PEs, 3 here", 3);
    }
}

fn the_variables_of_each_sites_launcher_make_one_world() {
    for variables in [
        "RANK=$r WORLD_SIZE=3 LOCAL_RANK=$r LOCAL_SIZE=3 CROSS_SIZE=1 MASTER_PORT=29500",
        "FLUX_TASK_RANK=$r FLUX_JOB_SIZE=3 FLUX_TASK_LOCAL_ID=$r FLUX_JOB_NNODES=1 FLUX_JOB_ID=f2 \
         PMI_RANK=$r PMI_SIZE=3",
        "PALS_RANKID=$r PALS_LOCAL_RANKID=$r PALS_LOCAL_SIZE=3 PALS_APID=a WORLD_SIZE=3",
        "JSM_NAMESPACE_RANK=$r JSM_NAMESPACE_SIZE=3 JSM_NAMESPACE_LOCAL_RANK=$r \
         JSM_NAMESPACE_LOCAL_SIZE=3",
    ] {
        run(&format!("for r in 0 1 2; do {variables} $PE sum & done; wait"))
            .succeeded("with 3 PEs, 3 here", 3);
    }
}

fn variables_that_a_shell_was_started_with_are_named_at_once() {
    let typed = |variables| run(&format!("echo '$PE sum' | {variables} sh -i"));
    typed("RANK=0 WORLD_SIZE=2 LOCAL_RANK=0").failed(&["RANK=0, WORLD_SIZE=2", "unset them"]);
    typed("SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=40000").failed(&[
        "SLURM_STEP_NUM_TASKS=4",
        "interactive shell",
        "anyshmem run -n 4",
    ]);
}

fn a_rank_that_waits_alone_names_the_variables_that_make_it_wait() {
    let ended = run("export WORLD_SIZE=2 LOCAL_RANK=0; RANK=0 $PE sum 2> said &
        until grep WORLD_SIZE said; do sleep 0.1; done; RANK=1 $PE sum; wait");
    ended.succeeded("waiting for the start of the job that RANK=0, WORLD_SIZE=2 describe", 1);
    ended.succeeded("with 2 PEs", 2);
}

/// Starts each rank from a shell that outlives it, as torchrun and mpirun do.
fn by_hand(n_pes: usize, command: &str) -> Ended {
    run(&format!(
        "export WORLD_SIZE={n_pes} LOCAL_RANK=0 SHMEM_JOB_ID=1
         for r in $(seq 0 {}); do RANK=$r {command} & done; wait",
        n_pes - 1
    ))
}

fn assert_all_name(victim: usize, how: &str, n_pes: usize) {
    let ended = by_hand(n_pes, &format!("$PE leave {how} {victim}"));
    let named = format!("Error: PE {victim} failed: it exited, was killed");
    assert_eq!(ended.stderr.matches(&named).count(), n_pes - 1, "{ended}");
    assert!(ended.since_fault() < PROMPTLY, "{how}: {:?}", ended.since_fault());
}

fn a_pe_that_leaves_is_named_promptly_by_waiting_hosts_and_streams() {
    for (victim, how) in [(0, "exit-0"), (4, "kill"), (2, "fork-and-exit")] {
        assert_all_name(victim, how, 5);
    }
}

fn a_pe_that_leaves_is_named_promptly_by_a_waiting_kernel() {
    if !compiler::is_missing() {
        assert_all_name(3, "kill", 6);
    }
}

fn pes_that_are_finishing_are_not_missed() {
    let ended = by_hand(3, "$PE linger 1");
    ended.succeeded("read [7]", 1);
    assert_eq!(ended.stderr, "");
}

fn pes_on_different_backends_all_fail_naming_both() {
    let ended = by_hand(3, "SHMEM_BACKEND=$([ $r = 2 ] && echo deaf || echo mock) $PE sum");
    assert_eq!(ended.stderr.matches("on mock, but PE 2 runs anyshmem").count(), 3, "{ended}");
    assert_eq!(ended.stderr.matches("on deaf;").count(), 3, "{ended}");
}

fn a_home_folder_that_no_shell_has_expanded_is_used() {
    let job = "for r in 0 1; do RANK=$r WORLD_SIZE='\"2\"' $PE sum & done; wait";
    run(&format!("mkdir meet; export SHMEM_RENDEZVOUS='~/meet' SHMEM_JOB_ID=1; {job}"))
        .succeeded("with 2 PEs", 2);
}
