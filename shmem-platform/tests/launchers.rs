//! Reading each launcher's variables.

use shmem_api::{Error, Result};
use shmem_platform::Launch;

const OURS: &str = "ANYSHMEM_RANK=2 ANYSHMEM_N_PES=3 ANYSHMEM_JOB_FOLDER=/nowhere";
const TORCHRUN: &str =
    "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 TORCHELASTIC_RUN_ID=none";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 \
                        OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2";
const MPICH: &str = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
const SRUN: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=11 \
                    SLURM_NTASKS=64 SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=4(x2),3";
const BATCH: &str = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=64 SLURM_LOCALID=0";

/// Later assignments win.
fn detect(parts: &[&str]) -> Result<Option<Launch>> {
    Launch::detect_with(|name| {
        let mut pairs = parts.iter().flat_map(|part| part.split_whitespace()).rev();
        pairs.find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')).map(Into::into)
    })
}

fn place(parts: &[&str]) -> (&'static str, usize, usize, Option<(usize, usize)>) {
    let launch = detect(parts).unwrap().unwrap();
    (launch.launcher(), launch.rank(), launch.n_pes(), launch.local())
}

#[track_caller]
fn assert_refused(parts: &[&str], mentions: &[&str]) {
    let Err(Error::Launch { reason }) = detect(parts) else { panic!("{parts:?} was accepted") };
    for mention in mentions {
        assert!(reason.contains(mention), "{mention:?} is not in {reason:?}");
    }
}

#[test]
fn each_launcher_gives_the_place() {
    assert_eq!(place(&[OURS]), ("anyshmem run", 2, 3, Some((2, 3))));
    assert_eq!(place(&[TORCHRUN]), ("torchrun", 5, 8, Some((1, 4))));
    assert_eq!(place(&[OPEN_MPI]), ("Open MPI", 1, 2, Some((1, 2))));
    assert_eq!(place(&[MPICH]), ("MPICH", 3, 4, Some((1, 2))));
    assert_eq!(place(&[SRUN]), ("srun", 9, 11, Some((1, 3))));
    assert_eq!(place(&[SRUN, "SLURM_NODEID=1"]).3, Some((1, 4)));
}

#[test]
fn a_job_is_on_one_host_only_when_that_is_known() {
    let one_host = |part| detect(&[part]).unwrap().unwrap().is_one_host();
    assert!(one_host(OURS) && one_host(OPEN_MPI) && one_host("PMI_RANK=0 PMI_SIZE=1"));
    assert!(!one_host(TORCHRUN) && !one_host("PMI_RANK=0 PMI_SIZE=2"));
}

#[test]
fn a_plain_start_or_a_batch_script_is_no_launch() {
    let interactive = [BATCH, "SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=1"];
    for parts in [&[][..], &["RANK= WORLD_SIZE="], &[BATCH], &interactive] {
        assert!(detect(parts).unwrap().is_none(), "{parts:?}");
    }
}

#[test]
fn the_innermost_launcher_counts() {
    assert_eq!(place(&[BATCH, OPEN_MPI]), place(&[OPEN_MPI]));
    assert_eq!(place(&[SRUN, TORCHRUN]), place(&[TORCHRUN]));
    assert_eq!(place(&[SRUN, MPICH]), place(&[MPICH]));
    assert_eq!(place(&[SRUN, OPEN_MPI, TORCHRUN]), place(&[TORCHRUN]));
    assert_eq!(place(&[SRUN, "PMI_RANK=9 PMI_SIZE=11", OPEN_MPI]), place(&[OPEN_MPI]));
    assert_eq!(place(&[OURS, TORCHRUN]), place(&[TORCHRUN]));
}

#[test]
fn copies_of_the_real_launchers_variables_are_ignored() {
    assert_eq!(place(&[SRUN, "PMI_RANK=9 PMI_SIZE=11"]), place(&[SRUN]));
    assert_eq!(place(&[SRUN, "WORLD_SIZE=11"]), place(&[SRUN]));
    assert_eq!(place(&[OPEN_MPI, "RANK=1 WORLD_SIZE=2"]), place(&[OPEN_MPI]));
    assert_eq!(place(&[OURS, "RANK=2 WORLD_SIZE=3"]), place(&[OURS]));
}

#[test]
fn malformed_variables_are_named_with_their_values() {
    assert_refused(&[TORCHRUN, "RANK=five"], &["RANK=\"five\""]);
    assert_refused(&[MPICH, "PMI_SIZE=-4"], &["PMI_SIZE=\"-4\""]);
    assert_refused(&[MPICH, "PMI_RANK=4"], &["PMI_RANK=4", "PMI_SIZE=4"]);
    assert_refused(&["RANK=0 WORLD_SIZE=0"], &["WORLD_SIZE=0"]);
    assert_refused(&[TORCHRUN, "LOCAL_WORLD_SIZE=9"], &["LOCAL_WORLD_SIZE=9", "WORLD_SIZE=8"]);
    assert_refused(&[SRUN, "SLURM_NODEID=3"], &["4(x2),3", "SLURM_NODEID=3"]);
    assert_refused(&[SRUN, "SLURM_STEP_TASKS_PER_NODE=4(x"], &["PER_NODE=4(x"]);
    assert_refused(&[SRUN, "SLURM_LOCALID=3"], &["SLURM_LOCALID=3"]);
}

#[test]
fn incomplete_variables_name_the_absent_one() {
    assert_refused(&["RANK=1"], &["RANK=1", "WORLD_SIZE is not"]);
    assert_refused(&["OMPI_COMM_WORLD_SIZE=2"], &["SIZE=2", "OMPI_COMM_WORLD_RANK is not"]);
    assert_refused(&[TORCHRUN, "LOCAL_RANK="], &["LOCAL_WORLD_SIZE=4", "LOCAL_RANK is not"]);
    assert_refused(&[OURS, "ANYSHMEM_JOB_FOLDER="], &["ANYSHMEM_JOB_FOLDER is not"]);
    assert_refused(&["SLURM_PROCID=1"], &["SLURM_PROCID=1"]);
}

#[test]
fn conflicting_launchers_are_both_named() {
    assert_refused(&[OPEN_MPI, MPICH], &["OMPI_COMM_WORLD_SIZE=2", "PMI_SIZE=4"]);
    assert_refused(&[OPEN_MPI, "RANK=0 WORLD_SIZE=3"], &["WORLD_SIZE=3", "OMPI_COMM_WORLD_SIZE=2"]);
    assert_refused(&[SRUN, "WORLD_SIZE=3"], &["WORLD_SIZE=3", "SLURM_STEP_NUM_TASKS=11"]);
}

#[test]
fn a_trainer_with_no_local_size_is_on_one_host_unless_something_says_otherwise() {
    let host_and_gpu = |part| {
        let launch = detect(&["RANK=3 WORLD_SIZE=4", part]).unwrap().unwrap();
        (launch.is_one_host(), launch.gpu())
    };
    assert_eq!(host_and_gpu("LOCAL_RANK=0"), (true, Some(0)));
    assert_eq!(host_and_gpu("LOCAL_RANK=7 MASTER_ADDR=127.0.0.1"), (true, Some(7)));
    assert_eq!(host_and_gpu("MASTER_PORT=1"), (true, None));
    assert_eq!(host_and_gpu("LOCAL_WORLD_SIZE=4"), (true, None));
    assert_eq!(host_and_gpu("LOCAL_RANK=1 SHMEM_RENDEZVOUS=/shared"), (false, Some(1)));
    // An address that is set aside for documentation, and so is no host's.
    assert_eq!(host_and_gpu("LOCAL_RANK=1 MASTER_ADDR=203.0.113.9"), (false, Some(1)));
}

#[test]
fn the_shell_of_srun_pty_is_refused_unless_it_is_the_only_task() {
    let shell = "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_PTY_PORT=40000";
    assert_refused(&[shell, "SLURM_STEP_NUM_TASKS=4"], &["SLURM_STEP_NUM_TASKS=4", "srun --pty"]);
    assert_eq!(place(&[shell, "SLURM_STEP_NUM_TASKS=1"]), ("srun", 0, 1, None));
}
