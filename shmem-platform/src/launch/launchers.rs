//! Each launcher's variables, and which launcher counts when there are several.

use std::ffi::OsString;
use std::path::PathBuf;

use shmem_api::Result;
use shmem_api::support::variables::unquoted;

use super::launch_error;

pub(super) const JOB_FOLDER: &str = "ANYSHMEM_JOB_FOLDER";
/// Lists the launchers around `anyshmem run`, so that they can be told from one inside it.
pub(super) const OUTER: &str = "ANYSHMEM_OUTER";

/// Slurm numbers its batch, interactive and external steps from here up.
const FIRST_SPECIAL_STEP: u64 = 0xffff_fff0;

#[derive(Clone, Copy)]
pub(super) struct Environment<'a>(pub &'a dyn Fn(&str) -> Option<OsString>);

impl Environment<'_> {
    /// The unquoted value, unless it is blank.
    pub fn text(self, name: &str) -> Option<String> {
        Some(unquoted(&self.0(name)?.to_string_lossy()).to_owned()).filter(|text| !text.is_empty())
    }

    pub fn path(self, name: &str) -> Option<PathBuf> {
        self.text(name).and(self.0(name)).map(PathBuf::from)
    }

    pub fn has(self, name: &str) -> bool {
        self.text(name).is_some()
    }

    pub fn number(self, name: &str) -> Result<Option<usize>> {
        let refuse = |text| launch_error(format!("{name}={text:?} is not a whole number"));
        self.text(name).map(|text| text.parse().map_err(|_| refuse(text))).transpose()
    }

    /// `A=1, B=2`, for those of `names` that are set.
    fn show(self, names: &[&str]) -> String {
        let set = names.iter().filter_map(|name| Some(format!("{name}={}", self.text(name)?)));
        set.collect::<Vec<_>>().join(", ")
    }

    /// A rank and the size that it must lie below. Both are set, or neither.
    fn pair(self, [rank, size]: [&str; 2]) -> Result<Option<(usize, usize)>> {
        let shown = self.show(&[rank, size]);
        match (self.number(rank)?, self.number(size)?) {
            (None, None) => Ok(None),
            (Some(rank), Some(size)) if rank < size => Ok(Some((rank, size))),
            (Some(_), Some(_)) => {
                Err(launch_error(format!("{shown}: {rank} must be below {size}")))
            }
            (found, _) => {
                let absent = if found.is_some() { size } else { rank };
                Err(launch_error(format!(
                    "{shown} is set but {absent} is not; set both or neither"
                )))
            }
        }
    }
}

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
    /// What the process is called that starts a host's ranks.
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

static OPEN_MPI: Launcher = Launcher {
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

/// Other launchers, innermost first.
static OTHERS: [&Launcher; 4] = [&TORCHRUN, &OPEN_MPI, &MPICH, &SRUN];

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

    fn is_seen(&self, env: Environment) -> bool {
        if self != &SRUN {
            return self.world.iter().any(|name| env.has(name));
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
        if self == &SRUN && !env.has(self.world[1]) && env.has("SLURM_NTASKS") {
            return [self.world[0], "SLURM_NTASKS"];
        }
        self.world
    }

    pub fn show(&self, env: Environment) -> String {
        env.show(&self.world_names(env))
    }

    /// Whether each of this launcher's rank and size that is set equals `other`'s.
    fn repeats(&self, other: &Self, env: Environment) -> bool {
        let mut names = self.world_names(env).into_iter().zip(other.world_names(env));
        names.all(|(ours, theirs)| !env.has(ours) || env.text(ours) == env.text(theirs))
    }

    fn place(&self, env: Environment) -> Result<Place> {
        let names = self.world_names(env);
        let (rank, n_pes) = env.pair(names)?.ok_or_else(|| {
            launch_error(format!("{} is set but {} is not", env.show(self.job), names[0]))
        })?;
        let local = if self == &SRUN {
            slurm_local(env)?
        } else if self == &TORCHRUN && !env.has(self.local[1]) {
            // Trainers that start their own workers, as on Ray, leave the local size out.
            None
        } else if !env.has(self.local[0]) && env.number(self.local[1])? == Some(n_pes) {
            Some((rank, n_pes))
        } else {
            env.pair(self.local)?
        };
        if local.is_some_and(|(local_rank, size)| local_rank >= size || size > n_pes) {
            return Err(launch_error(format!(
                "{} do not fit a job with {}",
                env.show(&self.local),
                self.show(env)
            )));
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

/// The value of [`OUTER`] for a job that starts in `env`.
pub(super) fn fingerprint(env: Environment) -> String {
    let seen = OTHERS.iter().filter(|launcher| launcher.is_seen(env));
    seen.map(|launcher| launcher.show(env)).collect::<Vec<_>>().join(";")
}

/// The launcher that started this very process, and the place that it gave.
pub(super) fn innermost(env: Environment) -> Result<Option<(&'static Launcher, Place)>> {
    let outer = env.text(OUTER).unwrap_or_default();
    let is_outer = |launcher: &Launcher| outer.split(';').any(|entry| entry == launcher.show(env));
    let mut seen: Vec<_> = OTHERS.into_iter().filter(|l| l.is_seen(env)).collect();
    if ANYSHMEM.is_seen(env) {
        seen.retain(|launcher| !is_outer(launcher));
        seen.push(&ANYSHMEM);
    }

    // `srun --mpi=pmi2` sets PMI's variables as well as its own.
    if SRUN.is_seen(env) && MPICH.repeats(&SRUN, env) && !env.has(MPICH.local[0]) {
        seen.retain(|launcher| *launcher != &MPICH);
    }
    let conflict = |a: &Launcher, b: &Launcher| {
        Err(launch_error(format!(
            "the variables of {} ({}) and of {} ({}) disagree; unset those that are left over",
            a.name,
            a.show(env),
            b.name,
            b.show(env)
        )))
    };
    // Scripts set RANK and WORLD_SIZE by hand, usually as a copy of the real launcher's.
    if let [first, second, ..] = seen[..]
        && first == &TORCHRUN
        && !env.has("TORCHELASTIC_RUN_ID")
    {
        if first.repeats(second, env) {
            seen.remove(0);
        } else if second != &SRUN || !first.world.iter().all(|name| env.has(name)) {
            return conflict(first, second);
        }
    }
    // Either MPI can be started from the other, and nothing tells which was.
    if seen.starts_with(&[&OPEN_MPI, &MPICH]) && !MPICH.repeats(&OPEN_MPI, env) {
        return conflict(&OPEN_MPI, &MPICH);
    }
    seen.first().map(|&launcher| Ok((launcher, launcher.place(env)?))).transpose()
}
