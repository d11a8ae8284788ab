//! A backend that does not hear its launcher, and so makes every process PE 0 of 1.

use libtest_mimic::Trial;
use shmem_api::backend::{Join, Provider};
use shmem_api::{Result, Settings, register_backend};
use shmem_backend_mock::{Mock, MockShmem};

use crate::job::run;

struct Deaf;

register_backend!(Deaf);

impl Provider for Deaf {
    type Backend = MockShmem;

    fn name(&self) -> &'static str {
        "deaf"
    }

    fn probe(&self, _: &Settings) -> Result<String> {
        Ok("a stand-in".into())
    }

    fn start(&self, settings: &Settings) -> Result<Vec<MockShmem>> {
        let mut alone = settings.clone();
        alone.pes = 1;
        Mock.start(&alone)
    }

    fn needs_unique_id(&self) -> bool {
        false
    }

    fn join(&self, _: &Join, settings: &Settings) -> Result<MockShmem> {
        Ok(self.start(settings)?.remove(0))
    }
}

pub fn trials() -> Vec<Trial> {
    Vec::from(crate::trials! {
        a_world_of_one_under_any_launcher_gives_both_sizes,
        launchers_that_contradict_each_other_start_nothing,
        the_mock_refuses_several_hosts_and_names_the_backend_for_them,
    })
}

const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3";

fn a_world_of_one_under_any_launcher_gives_both_sizes() {
    let both = "rank 2 of 3, but mock made it PE 0 of 1";
    for launcher in [
        OPEN_MPI,
        "PMI_RANK=2 PMI_SIZE=3",
        "RANK=2 WORLD_SIZE=3 TORCHELASTIC_RUN_ID=none",
        "SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=3 SLURM_JOB_ID=7 SLURM_STEP_ID=0",
        "RANK=2 WORLD_SIZE=3 TORCHELASTIC_RUN_ID=none SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1",
        "anyshmem run -n 3 --",
    ] {
        run(&format!("SHMEM_BACKEND=deaf {launcher} $PE sum")).failed(&[both]);
    }
}

fn launchers_that_contradict_each_other_start_nothing() {
    let ended = run(&format!("{OPEN_MPI} PMI_RANK=0 PMI_SIZE=1 $PE sum"));
    ended.failed(&["OMPI_COMM_WORLD_SIZE=3", "PMI_SIZE=1", "disagree"]);
}

fn the_mock_refuses_several_hosts_and_names_the_backend_for_them() {
    let local = "OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=1";
    run(&format!("{OPEN_MPI} {local} $PE sum"))
        .failed(&["3 PEs over several hosts", "SHMEM_BACKEND=openshmem"]);
    run("RANK=0 WORLD_SIZE=2 $PE sum").failed(&["set LOCAL_RANK and LOCAL_WORLD_SIZE"]);
}
