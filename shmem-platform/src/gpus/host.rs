//! Everything that detection reads from the machine, so that tests can give it another.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

pub(super) const CUDA_VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
pub(super) const HIP_VISIBLE: &str = "HIP_VISIBLE_DEVICES";
pub(super) const ROCR_VISIBLE: &str = "ROCR_VISIBLE_DEVICES";

/// More than Linux can be built for.
const MOST_CPUS: usize = 1 << 14;

pub(super) struct Host {
    pub root: PathBuf,
    pub variables: HashMap<&'static str, String>,
    pub nvml: PathBuf,
    pub cuda: PathBuf,
}

impl Host {
    pub fn this() -> Self {
        let value = |name| Some((name, std::env::var_os(name)?.to_string_lossy().into_owned()));
        let variables =
            [CUDA_VISIBLE, HIP_VISIBLE, ROCR_VISIBLE].into_iter().flat_map(value).collect();
        let (nvml, cuda) = ("libnvidia-ml.so.1".into(), "libcuda.so.1".into());
        Self { root: "/".into(), variables, nvml, cuda }
    }

    pub fn exists(&self, path: &str) -> bool {
        self.root.join(path).exists()
    }

    pub fn read(&self, path: &str) -> Option<String> {
        Some(fs::read_to_string(self.root.join(path)).ok()?.trim().to_owned())
    }

    /// The numbers that follow `prefix` in the names in `folder`, in order.
    pub fn numbered(&self, folder: &str, prefix: &str) -> Vec<u64> {
        let entries = fs::read_dir(self.root.join(folder)).into_iter().flatten().flatten();
        let mut numbers: Vec<_> = entries
            .filter_map(|entry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok())
            .collect();
        numbers.sort_unstable();
        numbers
    }

    pub fn pci_attribute(&self, address: &str, name: &str) -> Option<String> {
        self.read(&format!("sys/bus/pci/devices/{address}/{name}")).filter(|text| !text.is_empty())
    }

    /// The CPUs on the NUMA node of a PCI device, from a list such as `0-47,96-143`.
    pub fn cpus_next_to(&self, address: &str) -> Vec<usize> {
        let list = self.pci_attribute(address, "local_cpulist").unwrap_or_default();
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(MOST_CPUS))
        };
        list.split(',').filter_map(range).flatten().collect()
    }

    /// Applies a visible-device variable as the runtimes do. Each entry is an index or the start of
    /// a UUID, and the list ends at the first that names no further device.
    pub fn visible<T>(
        &self,
        variable: &str,
        devices: Vec<T>,
        uuids: impl Fn(&T) -> Vec<String>,
    ) -> Vec<T> {
        let Some(list) = self.variables.get(variable) else { return devices };
        let uuids: Vec<_> = devices.iter().map(uuids).collect();
        let find = |entry: &str| {
            entry.parse().ok().or_else(|| {
                let entry = entry.to_lowercase();
                let fits = |uuid: &String| uuid.to_lowercase().starts_with(&entry);
                let mut found = (0..uuids.len()).filter(|&index| uuids[index].iter().any(fits));
                found.next().filter(|_| entry.contains('-') && found.next().is_none())
            })
        };
        let mut devices: Vec<_> = devices.into_iter().map(Some).collect();
        list.split(',').map_while(|entry| devices.get_mut(find(entry.trim())?)?.take()).collect()
    }
}
