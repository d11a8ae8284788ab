//! Whether the links between this host's GPUs have atomics, by NVML. It sees the GPUs that are hidden
//! from CUDA, and starts no driver. NVSHMEM asks it the same.

use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus};
use nvml_wrapper::{Device, Nvml};

fn nvml() -> Option<Nvml> {
    Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init().ok()
}

fn has_atomics(from: &Device, to: &Device) -> bool {
    matches!(from.p2p_status(to, P2pCapabilitiesIndex::Atomics), Ok(P2pStatus::Ok))
}

/// Whether the link between the GPUs at these PCI addresses is known to have atomics.
pub fn has_atomics_between(from: &str, to: &str) -> bool {
    let Some(nvml) = nvml() else { return false };
    let [from, to] = [from, to].map(|address| nvml.device_by_pci_bus_id(address).ok());
    from.zip(to).is_some_and(|(from, to)| has_atomics(&from, &to))
}

/// Whether two of the GPUs that this process may use are known to have no atomics between them.
pub fn some_lack_atomics() -> bool {
    let Some(nvml) = nvml() else { return false };
    let indices = 0..nvml.device_count().unwrap_or(0);
    let gpus: Vec<_> = indices.flat_map(|index| nvml.device_by_index(index)).collect();
    gpus.iter().enumerate().any(|(at, from)| gpus[..at].iter().any(|to| !has_atomics(from, to)))
}
