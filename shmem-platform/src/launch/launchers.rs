//! Each launcher's variables.

use std::path::PathBuf;

use shmem_api::Result;

use super::environment::Environment;
use super::launch_error;

pub(super) const JOB_FOLDER: &str = "ANYSHMEM_JOB_FOLDER";

/// Slurm numbers its batch, interactive and external steps from here up.
const FIRST_SPECIAL_STEP: u64 = 0xffff_fff0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub rank: usize,
    pub n_pes: usize,
    pub local: Option<(usize, usize)>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Launcher {
    pub name: &'static str,
    /// The variables that hold the rank and the size.
    pub world: [&'static str; 2],
    /// The same, among the processes of one host.
    pub local: [&'static str; 2],
    /// Variables that are equal on all ranks and together differ between running jobs. The first
    /// is required.
    job: &'static [&'static str],
    /// What the process is called that starts a host's ranks, where one is known to start them all.
    pub programs: &'static [&'static str],
}

pub(super) static ANYSHMEM: Launcher = Launcher {
    name: "anyshmem run",
    world: ["ANYSHMEM_RANK", "ANYSHMEM_N_PES"],
    local: ["ANYSHMEM_RANK", "ANYSHMEM_N_PES"],
    job: &[],
    programs: &[],
};

pub(super) static TORCHRUN: Launcher = Launcher {
    name: "torchrun",
    world: ["RANK", "WORLD_SIZE"],
    local: ["LOCAL_RANK", "LOCAL_WORLD_SIZE"],
    job: &["MASTER_PORT", "MASTER_ADDR", "TORCHELASTIC_RUN_ID"],
    programs: &["torchrun", "pt_elastic", "torch.distributed.run", "torch.distributed.launch"],
};

pub(super) static DEEPSPEED: Launcher = Launcher {
    name: "DeepSpeed",
    world: TORCHRUN.world,
    local: ["LOCAL_RANK", "LOCAL_SIZE"],
    job: &["MASTER_PORT", "MASTER_ADDR"],
    programs: &["deepspeed.launcher.launch"],
};

pub(super) static OPEN_MPI: Launcher = Launcher {
    name: "Open MPI",
    world: ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    local: ["OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    // Version 4's namespace is a short hash that two jobs can share; the second is a random key.
    job: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
    programs: &["mpirun", "mpiexec", "oshrun", "orterun", "orted", "prterun", "prted"],
};

pub(super) static MPICH: Launcher = Launcher {
    name: "MPICH",
    world: ["PMI_RANK", "PMI_SIZE"],
    local: ["MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    // Hydra names no job, and a `PMI_JOBID` may be that of a Slurm step around it.
    job: &[],
    programs: &["hydra_pmi_proxy"],
};

pub(super) static SRUN: Launcher = Launcher {
    name: "srun",
    world: ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
    local: ["SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"],
    job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    programs: &["slurmstepd"],
};

pub(super) static FLUX: Launcher = Launcher {
    name: "Flux",
    world: ["FLUX_TASK_RANK", "FLUX_JOB_SIZE"],
    // It has no variable for the local size, which its users often work out for PyTorch.
    local: ["FLUX_TASK_LOCAL_ID", "LOCAL_WORLD_SIZE"],
    // An id is unique only within its instance of Flux.
    job: &["FLUX_JOB_ID", "FLUX_JOB_ID_PATH"],
    programs: &["flux-shell"],
};

pub(super) static JSRUN: Launcher = Launcher {
    name: "jsrun",
    world: ["JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"],
    local: ["JSM_NAMESPACE_LOCAL_RANK", "JSM_NAMESPACE_LOCAL_SIZE"],
    job: &["PMIX_NAMESPACE", "LSB_JOBID"],
    programs: &[],
};

pub(super) static PALS: Launcher = Launcher {
    name: "PALS",
    // It has no size of its own, and sets this one for Cray's PMI but not for PMIx.
    world: ["PALS_RANKID", "PMI_SIZE"],
    local: ["PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"],
    job: &["PALS_APID"],
    programs: &[],
};

impl Launcher {
    pub fn job_name(&self, env: Environment) -> Option<String> {
        env.has(self.job.first()?).then(|| env.show(self.job))
    }

    pub fn job_folder(&self, env: Environment) -> Result<Option<PathBuf>> {
        if self != &ANYSHMEM {
            return Ok(None);
        }
        env.path(JOB_FOLDER).map(Some).ok_or_else(|| {
            launch_error(format!(
                "{} are set but {JOB_FOLDER} is not; leave these to `anyshmem run`",
                env.show(&self.world)
            ))
        })
    }

    pub fn is_seen(&self, env: Environment) -> bool {
        if self == &TORCHRUN || self == &DEEPSPEED {
            let is_deepspeed =
                env.has("CROSS_SIZE") && env.has("LOCAL_SIZE") && !env.has(TORCHRUN.local[1]);
            if is_deepspeed != (self == &DEEPSPEED) {
                return false;
            }
        }
        if self != &SRUN {
            return env.has(self.world[0]) || self != &PALS && env.has(self.world[1]);
        }
        // A batch script has SLURM_PROCID=0 and the allocation's size, but no ordinary step.
        match env.text("SLURM_STEP_ID").map(|step| step.parse::<i64>()) {
            Some(Ok(step)) => (0..FIRST_SPECIAL_STEP as i64).contains(&step),
            Some(Err(_)) => env.has("SLURM_PROCID"),
            None => {
                env.has("SLURM_STEP_NUM_TASKS")
                    || env.text("SLURM_PROCID").is_some_and(|rank| rank != "0")
            }
        }
    }

    fn world_names(&self, env: Environment) -> [&'static str; 2] {
        let [rank, size] = self.world;
        let spares = [(&SRUN, "SLURM_NTASKS"), (&PALS, "WORLD_SIZE")];
        let spare = spares.into_iter().find(|&(owner, name)| owner == self && env.has(name));
        [rank, spare.filter(|_| !env.has(size)).map_or(size, |(_, name)| name)]
    }

    pub fn show(&self, env: Environment) -> String {
        env.show(&self.world_names(env))
    }

    /// Whether each of this launcher's rank and size that is set equals `other`'s.
    pub fn repeats(&self, other: &Self, env: Environment) -> bool {
        let mut names = self.world_names(env).into_iter().zip(other.world_names(env));
        names.all(|(ours, theirs)| !env.has(ours) || env.text(ours) == env.text(theirs))
    }

    pub fn place(&self, env: Environment) -> Result<Place> {
        let names = self.world_names(env);
        if self == &PALS && !env.has(names[1]) {
            return Err(launch_error(format!(
                "PALS started this process ({}) but does not say how many others; give it the \
                 number, as in `mpiexec -n 8 --env WORLD_SIZE=8`",
                self.show(env)
            )));
        }
        let (rank, n_pes) = env.pair(names)?.ok_or_else(|| {
            launch_error(format!("{} is set but {} is not", env.show(self.job), names[0]))
        })?;
        let local = if self == &SRUN {
            slurm_local(env)?
        } else if self == &FLUX && env.number("FLUX_JOB_NNODES")? == Some(1) {
            Some((rank, n_pes))
        } else if self == &FLUX && env.number("FLUX_JOB_NNODES")? == Some(n_pes) {
            Some((0, 1))
        } else if !env.has(self.local[1]) && [&TORCHRUN, &FLUX, &JSRUN, &PALS].contains(&self) {
            // These may give a local rank alone, as do trainers that start their own workers on Ray.
            None
        } else if !env.has(self.local[0]) && env.number(self.local[1])? == Some(n_pes) {
            Some((rank, n_pes))
        } else {
            env.pair(self.local)?
        };
        if local.is_some_and(|(local_rank, size)| local_rank >= size || size > n_pes) {
            let (local, world) = (env.show(&self.local), self.show(env));
            return Err(launch_error(format!("{local} do not fit a job with {world}")));
        }
        Ok(Place { rank, n_pes, local })
    }
}

fn slurm_local(env: Environment) -> Result<Option<(usize, usize)>> {
    let [rank, counts] = SRUN.local;
    let (Some(rank), Some(list)) = (env.number(rank)?, env.text(counts)) else { return Ok(None) };
    let node = env.number("SLURM_NODEID")?.or(list.parse::<usize>().is_ok().then_some(0));
    match node.and_then(|node| tasks_on_node(&list, node)) {
        Some(size) => Ok(Some((rank, size))),
        None => Err(launch_error(format!(
            "{}: expected a list such as 4(x2),3 with an entry for SLURM_NODEID",
            env.show(&[counts, "SLURM_NODEID"])
        ))),
    }
}

/// Indexes a list such as `4(x2),3`, which stands for 4, 4, 3.
fn tasks_on_node(list: &str, mut node: usize) -> Option<usize> {
    for entry in list.split(',') {
        let (tasks, nodes) = match entry.split_once("(x") {
            Some((tasks, nodes)) => (tasks, nodes.strip_suffix(')')?.parse().ok()?),
            None => (entry, 1),
        };
        match node.checked_sub(nodes) {
            Some(rest) => node = rest,
            None => return tasks.parse().ok(),
        }
    }
    None
}
