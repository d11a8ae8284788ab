//! Fits PEs to this host's GPUs: sharing, MPS, CPU binding and the vendors' variables.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, ensure};
use rustix::thread::CpuSet;
use shmem_api::Settings;
use shmem_api::internal::variables::is_chosen;
use shmem_backend_nvshmem::Nvshmem;
use shmem_backend_rocshmem::Rocshmem;
use shmem_platform::Vendor;

use super::{MAX_PES, Options, mps, pytorch};
use crate::say;

/// Under MPS a process gets 2 work queues by default, so a waiting stream can block another. The
/// GPU's queues suffice for 8 each while at most 8 PEs share it.
const WORK_QUEUES: &str = "8";
const MOST_PES_WITH_MORE_QUEUES: usize = 8;

/// Between pretend hosts NCCL then uses sockets, and nothing leaves the machine.
const NCCL_OVER_LOOPBACK: [(&str, &str); 4] = [
    ("NCCL_NET", "Socket"),
    ("NCCL_SOCKET_IFNAME", "lo"),
    ("NCCL_IB_DISABLE", "1"),
    ("NCCL_RAS_ENABLE", "0"),
];

/// What one job's PEs are started with.
#[derive(Debug, Default)]
pub(super) struct Plan {
    /// A variable with no value is removed.
    pub env: Vec<(&'static str, Option<OsString>)>,
    pub pytorch: Option<pytorch::Variables>,
    /// By rank, the first PE of its pretend host, if there are several.
    hosts: Vec<usize>,
    /// The CPUs for the PEs of each GPU. PE `r` uses GPU `r` modulo their number.
    cpus: Vec<Option<CpuSet>>,
}

impl Plan {
    pub fn cpus(&self, rank: usize) -> Option<CpuSet> {
        self.cpus[rank.checked_rem(self.cpus.len())?]
    }

    /// NCCL tells hosts apart by this.
    pub fn host_id(&self, rank: usize) -> Option<(&'static str, String)> {
        self.hosts.get(rank).map(|first| ("NCCL_HOSTID", format!("pretend-host-of-pe-{first}")))
    }

    fn set(&mut self, name: &'static str, value: impl Into<OsString>) {
        self.env.push((name, Some(value.into())));
    }

    fn suggest(&mut self, name: &'static str, value: impl Into<OsString>) {
        if !is_set(name) {
            self.set(name, value);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Sharing {
    OwnDaemon,
    UsersDaemon,
    Unaided,
}

#[derive(Debug)]
pub(super) struct Placement {
    options: Options,
    /// The CPUs next to each GPU that the backend will use; empty where they are unknown.
    gpus: Vec<Vec<usize>>,
    is_nvidia: bool,
    may_share: bool,
    settings: Settings,
    /// Settled by the first job that has more PEs than there are GPUs.
    sharing: Option<Sharing>,
}

impl Placement {
    pub fn new(options: Options, settings: &Settings) -> Self {
        let named = options.backend.as_ref().map(|name| name.trim().to_lowercase());
        let backend = named.or(settings.backend.clone()).filter(|n| !matches!(&**n, "" | "auto"));
        let vendor = match backend.as_deref() {
            Some("nvshmem") => Some(Vendor::Nvidia),
            Some("rocshmem") => Some(Vendor::Amd),
            Some(_) => None,
            None => Some(shmem_platform::gpus_present().first().copied().unwrap_or(Vendor::Nvidia)),
        };
        let gpus = vendor.map_or(Vec::new(), |vendor| match options.assume_gpus {
            Some(count) => vec![Vec::new(); count.get().min(MAX_PES)],
            None => cpus_by_gpu(vendor),
        });
        let is_nvidia = vendor == Some(Vendor::Nvidia);
        let may_share = settings.share_gpu || !is_chosen("SHMEM_SHARE_GPU");
        Self { options, gpus, is_nvidia, may_share, settings: settings.clone(), sharing: None }
    }

    /// Starts an MPS daemon in `folder` if this is the first job to need one.
    pub fn plan(&mut self, n_pes: usize, folder: &Path) -> Result<Plan> {
        let pytorch = pytorch::Variables::plan(n_pes, self.gpus.len());
        let mut plan = Plan { pytorch, ..Plan::default() };
        for (name, value) in self.options.variables() {
            plan.set(name, value);
        }
        let mut settings = self.options.over(self.settings.clone());
        // Each PE would refuse it too, but all at once.
        if settings.neighbourhood(0, n_pes)?.host.len() < n_pes {
            let first = |rank| settings.neighbourhood(rank, n_pes).map(|around| around.host.start);
            plan.hosts = (0..n_pes).map(first).collect::<Result<_, _>>()?;
            NCCL_OVER_LOOPBACK.into_iter().for_each(|(name, value)| plan.suggest(name, value));
        }
        if !self.gpus.is_empty() {
            settings.share_gpu = n_pes > self.gpus.len();
        }
        // The vendors' libraries read these, and a program with threads cannot set them itself.
        let vendors = [Nvshmem::variables, Rocshmem::variables];
        for (name, value) in vendors.into_iter().flat_map(|variables| variables(&settings, true)) {
            plan.suggest(name, value);
        }
        if self.gpus.is_empty() {
            return Ok(plan);
        }
        if !self.options.no_bind
            && let Ok(allowed) = rustix::thread::sched_getaffinity(None)
        {
            plan.cpus = bindings(&self.gpus, n_pes, &allowed);
        }

        let per_gpu = n_pes.div_ceil(self.gpus.len());
        if per_gpu > 1 {
            let gpus = self.gpus.len();
            let crowd = format!("{n_pes} PEs share {gpus} GPU{}", if gpus == 1 { "" } else { "s" });
            ensure!(self.may_share, "{crowd}, but SHMEM_SHARE_GPU is off; unset it, or lower -n");
            plan.set("SHMEM_SHARE_GPU", "on");
            if self.sharing.is_none() {
                let (sharing, how) = self.start_sharing(folder);
                say(format_args!("{crowd}{how}"));
                self.sharing = Some(sharing);
            }
        }
        if self.sharing == Some(Sharing::OwnDaemon) {
            mps::variables(folder).into_iter().for_each(|(name, path)| plan.set(name, path));
            // The daemon has applied this already, and its clients number only the GPUs it kept.
            plan.env.push(("CUDA_VISIBLE_DEVICES", None));
        }
        if matches!(self.sharing, Some(Sharing::OwnDaemon | Sharing::UsersDaemon)) {
            // NVSHMEM allows collectives on a shared GPU only if the shares add up to at most 100.
            plan.suggest("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", (100 / per_gpu).max(1).to_string());
            if per_gpu <= MOST_PES_WITH_MORE_QUEUES {
                plan.suggest("CUDA_DEVICE_MAX_CONNECTIONS", WORK_QUEUES);
            }
        }
        Ok(plan)
    }

    fn start_sharing(&self, folder: &Path) -> (Sharing, String) {
        // The backend warns that this is slow, under any launcher.
        let unaided = |why| (Sharing::Unaided, format!(" by turns: {why}"));
        if !self.is_nvidia {
            (Sharing::Unaided, String::new())
        } else if is_set(mps::PIPE_VARIABLE) {
            (Sharing::UsersDaemon, format!(" through the MPS daemon in {}", mps::PIPE_VARIABLE))
        } else if self.options.no_mps {
            unaided("--no-mps was given".into())
        } else {
            match mps::start(folder) {
                Ok(()) => (Sharing::OwnDaemon, " through a private MPS daemon".into()),
                Err(error) => unaided(format!("there is no MPS, because {error:#}")),
            }
        }
    }
}

fn cpus_by_gpu(vendor: Vendor) -> Vec<Vec<usize>> {
    let gpus = &shmem_platform::detect_topology(vendor).gpus;
    // CUDA puts the fastest model first, so PCI order tells a PE's GPU only if all are alike.
    let is_ordered = gpus.iter().all(|gpu| gpu.name == gpus[0].name)
        || std::env::var("CUDA_DEVICE_ORDER").is_ok_and(|order| order == "PCI_BUS_ID");
    gpus.iter().map(|gpu| if is_ordered { gpu.cpus.clone() } else { Vec::new() }).collect()
}

/// For each GPU, the `allowed` CPUs next to it, unless they are too few for the PEs that would
/// share them: waiting PEs spin, so a distant CPU is better than half of a near one.
fn bindings(gpus: &[Vec<usize>], n_pes: usize, allowed: &CpuSet) -> Vec<Option<CpuSet>> {
    let binding = |near: &Vec<usize>| {
        let mut set = CpuSet::new();
        for &cpu in near.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU && allowed.is_set(cpu)) {
            set.set(cpu);
        }
        let sharers = gpus.iter().cycle().take(n_pes).filter(|other| *other == near).count();
        (set.count() as usize >= sharers.max(1)).then_some(set)
    };
    gpus.iter().map(binding).collect()
}

pub(super) fn is_set(name: &str) -> bool {
    std::env::var_os(name).is_some_and(|value| !value.to_string_lossy().trim().is_empty())
}

#[cfg(test)]
mod tests {
    use shmem_platform::internal::JobFolder;
    use shmem_platform::{Arch, Gpu, Interconnect, Platform, with_platform};

    use super::*;
    use crate::launcher::{Job, spawn};

    fn set(cpus: impl IntoIterator<Item = usize>) -> CpuSet {
        let mut set = CpuSet::new();
        cpus.into_iter().for_each(|cpu| set.set(cpu));
        set
    }

    #[test]
    fn pes_are_bound_only_to_allowed_cpus_and_only_where_there_are_enough() {
        let gpus = [vec![0, 1, 2, 99_999], vec![0, 1, 2, 99_999], vec![4, 5], vec![]];
        let (first, second) = (Some(set([1, 2])), Some(set([4, 5])));
        assert_eq!(bindings(&gpus, 4, &set(1..8)), [first, first, second, None]);
        assert_eq!(bindings(&gpus, 5, &set(1..8)), [None, None, second, None]);
    }

    #[test]
    fn a_pe_runs_on_the_cpus_next_to_its_gpu() {
        let allowed = rustix::thread::sched_getaffinity(None).unwrap();
        let cpu = (0..CpuSet::MAX_CPU).rfind(|&cpu| allowed.is_set(cpu)).unwrap();
        let mut gpus = vec![Gpu::new("MI300X", Arch::amd(9, 4, 2), 1 << 30); 2];
        gpus[1].cpus = vec![cpu];
        let platform = Platform::new(gpus, Interconnect::XgmiFull);
        let folder = tempfile::tempdir().unwrap();
        let plan = |no_bind| {
            let options = Options { no_bind, ..Options::default() };
            let place = || Placement::new(options, &Settings::default());
            with_platform(platform.clone(), place).plan(2, folder.path()).unwrap()
        };
        assert_eq!((plan(true).cpus(1), plan(false).cpus(0)), (None, None));

        let args = vec!["Cpus_allowed_list".into(), "/proc/self/status".into()];
        let job = Job { program: "grep".into(), args, env: Vec::new(), n_pes: 2 };
        let pe = spawn::start(&job, &plan(false), &JobFolder::new(folder.path().into()), 1);
        let output = pe.unwrap().wait_with_output().unwrap().stdout;
        assert_eq!(String::from_utf8(output).unwrap(), format!("Cpus_allowed_list:\t{cpu}\n"));
    }
}
