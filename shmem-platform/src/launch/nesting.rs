//! Which launcher counts, when the variables of several are set or those of none that we can join.

use shmem_api::Result;

use super::environment::Environment;
use super::launch_error;
use super::launchers::{
    ANYSHMEM, DEEPSPEED, FLUX, JSRUN, Launcher, MPICH, OPEN_MPI, PALS, Place, SRUN, TORCHRUN,
};

/// Lists the launchers around `anyshmem run`, so that they can be told from one inside it.
pub(super) const OUTER: &str = "ANYSHMEM_OUTER";

/// Other launchers, innermost first. On Cray's machines, Flux and `srun` set PALS's variables too.
static OTHERS: [&Launcher; 8] =
    [&TORCHRUN, &DEEPSPEED, &OPEN_MPI, &MPICH, &FLUX, &JSRUN, &SRUN, &PALS];

/// Those that start a site's jobs, whose tasks may be launchers or trainers in turn.
static SCHEDULERS: [&Launcher; 4] = [&FLUX, &JSRUN, &SRUN, &PALS];

/// Variables that show a process to be one of several, but not how to find the others: who sets them,
/// the rank, and the size if there is one.
const STRANGERS: [(&str, &str, Option<&str>); 9] = [
    ("Horovod", "HOROVOD_RANK", Some("HOROVOD_SIZE")),
    ("MVAPICH", "MV2_COMM_WORLD_RANK", Some("MV2_COMM_WORLD_SIZE")),
    ("mpirun_rsh", "MPIRUN_RANK", Some("MPIRUN_NPROCS")),
    ("Platform MPI", "MPI_RANKID", Some("MPI_NRANKS")),
    ("IBM's poe", "MP_CHILD", Some("MP_PROCS")),
    ("MPICH with -pmi-port", "PMI_ID", None),
    ("PALS", "PALS_RANKID", None),
    ("aprun", "ALPS_APP_PE", None),
    ("a PMIx launcher", "PMIX_RANK", None),
];

/// The value of [`OUTER`] for a job that starts in `env`.
pub(super) fn fingerprint(env: Environment) -> String {
    let seen = OTHERS.iter().filter(|launcher| launcher.is_seen(env));
    seen.map(|launcher| launcher.show(env)).collect::<Vec<_>>().join(";")
}

/// The launcher that started this very process, and the place that it gave.
pub(super) fn innermost(env: Environment) -> Result<Option<(&'static Launcher, Place)>> {
    let Some(launcher) = choose(env)? else {
        // Open MPI gives a rank to a process that starts it alone, and Slurm may to an allocation's shell.
        let is_alone = env.text("OMPI_MCA_ess").is_some_and(|start| start == "singleton")
            || env.text("PMIX_NAMESPACE").is_some_and(|name| name.starts_with("slurm."));
        return refuse_strangers(env, is_alone).map(|()| None);
    };
    let place = launcher.place(env)?;
    // A job of one task is often a shell, in which any launcher may have been run.
    if place.n_pes == 1 && SCHEDULERS.contains(&launcher) && !env.has(TORCHRUN.world[0]) {
        refuse_strangers(env, true)?;
    }
    Ok(Some((launcher, place)))
}

/// `is_alone` says what to make of a rank 0 that comes with no size.
fn refuse_strangers(env: Environment, is_alone: bool) -> Result<()> {
    for (name, rank, size) in STRANGERS {
        let Some(value) = env.text(rank) else { continue };
        if value == "0" && size.and_then(|size| env.text(size)).map_or(is_alone, |it| it == "1") {
            continue;
        }
        return Err(launch_error(format!(
            "{rank}={value} shows that {name} started this process, whose job anyshmem cannot join \
             unaided; give each process RANK=${rank}, WORLD_SIZE, LOCAL_RANK and the same \
             SHMEM_JOB_ID, or set RANK=0 and WORLD_SIZE=1 to run it alone"
        )));
    }
    Ok(())
}

fn choose(env: Environment) -> Result<Option<&'static Launcher>> {
    let outer = env.text(OUTER).unwrap_or_default();
    let is_outer = |launcher: &Launcher| outer.split(';').any(|entry| entry == launcher.show(env));
    let mut seen: Vec<_> = OTHERS.into_iter().filter(|l| l.is_seen(env)).collect();
    if ANYSHMEM.is_seen(env) {
        // It sets torchrun's rank and size itself.
        let is_copy = TORCHRUN.repeats(&ANYSHMEM, env) && !env.has("TORCHELASTIC_RUN_ID");
        seen.retain(|&launcher| !(is_outer(launcher) || is_copy && launcher == &TORCHRUN));
        seen.push(&ANYSHMEM);
    }

    // Schedulers set an MPI's variables as well as their own, as `srun --mpi=pmi2` does. Only jsrun
    // adds the local rank.
    let is_imitated = |mpi: &Launcher| {
        let mut copied = SCHEDULERS.iter().filter(|it| it.is_seen(env) && mpi.repeats(it, env));
        copied.any(|&scheduler| scheduler == &JSRUN || !env.has(mpi.local[0]))
    };
    seen.retain(|launcher| ![&OPEN_MPI, &MPICH].contains(launcher) || !is_imitated(launcher));

    let conflict = |a: &Launcher, b: &Launcher| {
        let [a, b] = [a, b].map(|launcher| format!("{} ({})", launcher.name, launcher.show(env)));
        Err(launch_error(format!(
            "the variables of {a} and of {b} disagree; unset those that are left over"
        )))
    };
    // Scripts set RANK and WORLD_SIZE by hand, usually as a copy of the real launcher's.
    if let [first, second, ..] = seen[..]
        && first == &TORCHRUN
        && !env.has("TORCHELASTIC_RUN_ID")
    {
        if first.repeats(second, env) {
            seen.remove(0);
        } else if !SCHEDULERS.contains(&second) || !first.world.iter().all(|name| env.has(name)) {
            return conflict(first, second);
        }
    }
    // Either of these can be started from the other, and nothing tells which was. Flux's job of one
    // task is taken to be a script.
    if let [first, second, ..] = seen[..]
        && first == &OPEN_MPI
        && (second == &MPICH || second == &FLUX && env.number(FLUX.world[1])? != Some(1))
        && !second.repeats(first, env)
    {
        return conflict(first, second);
    }
    Ok(seen.first().copied())
}
