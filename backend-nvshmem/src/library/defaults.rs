//! The values that NVSHMEM's variables should have, where the user has given them none.

use std::env;
use std::path::Path;

use shmem_api::{Collectives, Settings};
use shmem_platform::internal::search;

use super::network;
use crate::cuda::nvml;

pub type Variable = (&'static str, &'static str);

/// Otherwise NVSHMEM listens on an outward interface.
pub const LOOPBACK: Variable = ("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo");

/// Otherwise a job with no network keeps a core spinning, only in case a kernel calls `nvshmem_global_exit`.
const NO_IDLE_PROXY: Variable = ("NVSHMEM_DISABLE_LOCAL_ONLY_PROXY", "1");

/// Where multicast cannot be set up, the start fails. Only NVSHMEM's own collectives gain from it.
const NO_MULTICAST: Variable = ("NVSHMEM_DISABLE_NVLS", "1");

/// Otherwise each of its teams gets a communicator, and its start hangs if only some hosts have NCCL.
const NO_NCCL: Variable = ("NVSHMEM_DISABLE_NCCL", "1");

/// CUDA's most. Its default is 8, and a stream that waits for a peer holds up the others of its queue.
const ALL_QUEUES: Variable = ("CUDA_DEVICE_MAX_CONNECTIONS", "32");

pub fn any_job(settings: &Settings) -> Vec<Variable> {
    let mut variables = vec![NO_IDLE_PROXY];
    if settings.collectives != Collectives::Vendor {
        variables.extend([NO_MULTICAST, NO_NCCL]);
    }
    // PEs that share a GPU would together ask for more queues than it has.
    variables.extend((!settings.share_gpu).then_some(ALL_QUEUES));
    variables
}

/// A one-host job has no use for a network, unless an adapter can do the atomics that its GPUs'
/// links lack. `devices` is `/dev`.
pub fn no_network(devices: &Path) -> Option<Variable> {
    const NAME: &str = "NVSHMEM_REMOTE_TRANSPORT";
    let is_gpu = |file: &Path| file.to_string_lossy().ends_with(|last: char| last.is_ascii_digit());
    // NVML is slow to start, so it is asked last, and not at all once the choice is made.
    let is_of_use = env::var_os(NAME).is_none_or(|chosen| chosen.is_empty())
        && network::has_adapter(devices)
        && search::expand(devices, "nvidia*").iter().filter(|file| is_gpu(file)).count() > 1
        && nvml::some_lack_atomics();
    (!is_of_use).then_some((NAME, "none"))
}

pub fn one_host() -> Vec<Variable> {
    [LOOPBACK].into_iter().chain(no_network(Path::new("/dev"))).collect()
}
