//! Jobs on the mock that a trainer or a shell starts, with a launcher's variables.

use libtest_mimic::Trial;

use crate::job::run;

pub fn trials() -> Vec<Trial> {
    Vec::from(crate::trials! {
        a_trainer_that_gives_no_local_size_starts,
        variables_that_a_shell_was_started_with_are_named_at_once,
        a_rank_that_waits_alone_names_the_variables_that_make_it_wait,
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
