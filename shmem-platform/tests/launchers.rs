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
const DEEPSPEED: &str = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_SIZE=4 CROSS_RANK=1 CROSS_SIZE=2";
const FLUX: &str = "FLUX_JOB_ID=f2 FLUX_TASK_RANK=4 FLUX_JOB_SIZE=6 FLUX_TASK_LOCAL_ID=4 \
                    FLUX_JOB_NNODES=1 PMI_RANK=4 PMI_SIZE=6";
const JSRUN: &str = "JSM_NAMESPACE_RANK=7 JSM_NAMESPACE_SIZE=12 \
                     JSM_NAMESPACE_LOCAL_RANK=1 JSM_NAMESPACE_LOCAL_SIZE=6";
const PALS: &str = "PALS_APID=a PALS_RANKID=13 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=12";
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
    assert_eq!(place(&[DEEPSPEED]), ("DeepSpeed", 5, 8, Some((1, 4))));
    assert_eq!(place(&[FLUX]), ("Flux", 4, 6, Some((4, 6))));
    assert_eq!(place(&[JSRUN]), ("jsrun", 7, 12, Some((1, 6))));
    for size in ["PMI_RANK=13 PMI_SIZE=24", "WORLD_SIZE=24", "RANK=13 WORLD_SIZE=24"] {
        assert_eq!(place(&[PALS, size]), ("PALS", 13, 24, Some((1, 12))));
    }
    assert_refused(&[PALS, "PMIX_RANK=13"], &["PALS_RANKID=13", "--env WORLD_SIZE="]);
}

#[test]
fn flux_on_several_hosts_gives_the_gpu_where_the_local_size_is_unknown() {
    let local_and_gpu = |part| {
        let launch = detect(&[FLUX, part]).unwrap().unwrap();
        (launch.local(), launch.gpu())
    };
    assert_eq!(local_and_gpu("FLUX_JOB_NNODES=2 FLUX_TASK_LOCAL_ID=1"), (None, Some(1)));
    assert_eq!(local_and_gpu("FLUX_JOB_NNODES=6 FLUX_TASK_LOCAL_ID=0"), (Some((0, 1)), None));
    let told = "FLUX_JOB_NNODES=2 FLUX_TASK_LOCAL_ID=1 LOCAL_WORLD_SIZE=3";
    assert_eq!(local_and_gpu(told), (Some((1, 3)), None));
}

#[test]
fn no_other_launchers_job_becomes_worlds_of_one() {
    let shell = "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1";
    for (rank, size) in [
        ("HOROVOD_RANK", "HOROVOD_SIZE"),
        ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
        ("MPIRUN_RANK", "MPIRUN_NPROCS"),
        ("MPI_RANKID", "MPI_NRANKS"),
        ("MP_CHILD", "MP_PROCS"),
        ("PMI_ID", ""),
        ("PALS_RANKID", ""),
        ("ALPS_APP_PE", ""),
        ("PMIX_RANK", ""),
    ] {
        let [first, second] = [0, 1].map(|value| format!("{rank}={value} {size}=2"));
        assert_refused(&[&first], &[&format!("{rank}=0"), "WORLD_SIZE"]);
        assert_refused(&[&second], &[&format!("{rank}=1"), "WORLD_SIZE"]);
        assert_refused(&[shell, &second], &[&format!("{rank}=1"), "WORLD_SIZE"]);
        for (advised, expected) in
            [("RANK=1 WORLD_SIZE=2", (1, 2)), ("RANK=0 WORLD_SIZE=1", (0, 1))]
        {
            for around in ["", shell] {
                let (_, rank, n_pes, _) = place(&[around, &second, advised]);
                assert_eq!((rank, n_pes), expected, "{around} {second}");
            }
        }
    }
}

#[test]
fn a_rank_that_is_known_to_be_alone_is_no_launch() {
    for part in [
        "HOROVOD_RANK=0 HOROVOD_SIZE=1",
        "PMIX_RANK=0 OMPI_MCA_ess=singleton",
        "PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.4294967290 SLURM_STEP_ID=4294967290",
    ] {
        assert!(detect(&[part]).unwrap().is_none(), "{part}");
    }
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
    let for_pytorch = "RANK=2 WORLD_SIZE=3 LOCAL_RANK=2";
    assert_eq!(place(&[OURS, for_pytorch]), place(&[OURS]));
    assert_eq!(place(&[OURS, for_pytorch, OPEN_MPI]), place(&[OPEN_MPI]));
    for scheduler in [SRUN, FLUX, JSRUN, PALS] {
        assert_eq!(place(&[scheduler, TORCHRUN]), place(&[TORCHRUN]));
        assert_eq!(place(&[scheduler, DEEPSPEED]), place(&[DEEPSPEED]));
        assert_eq!(place(&[scheduler, "RANK=0 WORLD_SIZE=3"]).2, 3);
    }
    assert_eq!(place(&[DEEPSPEED, TORCHRUN]), place(&[TORCHRUN]));
    assert_eq!(place(&[SRUN, FLUX]), place(&[FLUX]));
    let script = "FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1 PMI_RANK=0 PMI_SIZE=1";
    assert_eq!(place(&[script, OPEN_MPI]), place(&[OPEN_MPI]));
}

#[test]
fn copies_of_the_real_launchers_variables_are_ignored() {
    assert_eq!(place(&[SRUN, "PMI_RANK=9 PMI_SIZE=11"]), place(&[SRUN]));
    assert_eq!(place(&[SRUN, "PALS_RANKID=9 PMI_RANK=9 PMI_SIZE=11"]), place(&[SRUN]));
    assert_eq!(place(&[FLUX, "PALS_RANKID=4 OMPI_COMM_WORLD_RANK=4"]), place(&[FLUX]));
    let spectrum = "OMPI_COMM_WORLD_RANK=7 OMPI_COMM_WORLD_SIZE=12 OMPI_COMM_WORLD_LOCAL_RANK=1";
    assert_eq!(place(&[JSRUN, spectrum]), place(&[JSRUN]));
    assert_eq!(place(&[JSRUN, spectrum, FLUX]), place(&[FLUX]));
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
    assert_refused(&[OPEN_MPI, FLUX], &["OMPI_COMM_WORLD_SIZE=2", "FLUX_JOB_SIZE=6"]);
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
