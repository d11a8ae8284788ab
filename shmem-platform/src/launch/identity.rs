//! Names the place in which one job, and no other, bootstraps.

use std::fs;
use std::path::PathBuf;

use shmem_api::Result;

use super::environment::Environment;
use super::launchers::MPICH;
use super::{Launch, launch_error};

/// The store that torchrun's agent offers its workers.
#[derive(Clone, Debug)]
pub(super) struct AgentStore {
    pub host: String,
    pub port: u16,
    /// It leaves the address out, which each host may spell in its own way.
    pub job: String,
}

impl AgentStore {
    pub fn offered(env: Environment) -> Option<Self> {
        env.text("TORCHELASTIC_USE_AGENT_STORE").filter(|value| value == "True")?;
        Some(Self {
            host: env.text("MASTER_ADDR")?,
            port: env.text("MASTER_PORT")?.parse().ok()?,
            job: env.show(&["TORCHELASTIC_RUN_ID", "SHMEM_JOB_ID"]),
        })
    }
}

pub(super) fn rendezvous_folder(launch: &Launch) -> Result<PathBuf> {
    if let Some(folder) = &launch.job_folder {
        return Ok(folder.rendezvous_folder());
    }
    let launcher = launch.launcher();
    let parent = match &launch.shared_folder {
        Some(shared) => shared,
        None if launch.is_one_host() => &launch.temp_folder,
        None => {
            let fix = "set SHMEM_RENDEZVOUS to a folder that all hosts share";
            return Err(launch_error(format!("{}; {fix}", launch.spread())));
        }
    };
    let job = launch.job_name.clone().or_else(|| name_from_ancestors(launch)).ok_or_else(|| {
        launch_error(format!(
            "{launcher} gave this job no name that tells it from others; \
             set SHMEM_JOB_ID to a value that is new for each job and the same on all its PEs"
        ))
    })?;
    // Jobs on different hosts may both be called `localhost:29500`, and share the parent.
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id");
    let host = boot.ok().filter(|_| launch.is_one_host()).unwrap_or_default();
    let user = rustix::process::geteuid().as_raw();
    Ok(parent.join(format!("anyshmem-{user}-{:016x}", fnv(&format!("{launcher} {job} {host}")))))
}

fn name_from_ancestors(launch: &Launch) -> Option<String> {
    let starter = launch.origin.starter.as_ref()?;
    // MPICH's proxies on all hosts are told the address of the one `mpirun`.
    if starter.is_among(MPICH.programs) {
        return starter.arguments().into_iter().skip_while(|word| word != "--control-port").nth(1);
    }
    launch.is_one_host().then(|| format!("{} {}", starter.pid, starter.start_time))
}

/// FNV-1a. The standard library's hash may differ between the builds of a job's programs.
fn fnv(text: &str) -> u64 {
    text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}
