//! One host's GPUs and the links between them.

use std::collections::BTreeSet;

use super::{Arch, Feature, Fp8Flavour, Generation, Vendor};
use crate::vocabulary::named_enum;

/// One GPU. What could not be found out is `None` or empty.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Gpu {
    /// The product's name.
    pub name: String,
    /// Its architecture.
    pub arch: Arch,
    /// Its memory, in bytes.
    pub memory_bytes: u64,
    /// Its memory's peak bandwidth in bytes per second, from the clock and the bus width.
    pub memory_bandwidth: Option<u64>,
    /// How many multiprocessors it has: NVIDIA's SMs, or AMD's CUs.
    pub sm_count: Option<usize>,
    /// How many threads can be resident on one multiprocessor.
    pub threads_per_sm: Option<usize>,
    /// The bytes of shared memory (AMD's LDS) in one multiprocessor.
    pub shared_memory_per_sm: Option<usize>,
    /// The name by which a visible-device variable can choose it, such as `GPU-8932f937-…`.
    pub uuid: Option<String>,
    /// Its PCI address, such as `0000:1b:00.0`.
    pub pci_address: Option<String>,
    /// The CPUs of its NUMA node.
    #[cfg_attr(feature = "serde", serde(default))]
    pub cpus: Vec<usize>,
}

impl Gpu {
    /// A GPU of which nothing else is known.
    pub fn new(name: impl Into<String>, arch: Arch, memory_bytes: u64) -> Self {
        Self {
            name: name.into(),
            arch,
            memory_bytes,
            memory_bandwidth: None,
            sm_count: None,
            threads_per_sm: None,
            shared_memory_per_sm: None,
            uuid: None,
            pci_address: None,
            cpus: Vec::new(),
        }
    }
}

named_enum! {
    /// How the visible GPUs of one host are joined.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
    #[cfg_attr(feature = "serde", serde(rename_all = "snake_case"))]
    #[non_exhaustive]
    pub enum Interconnect {
        /// There is no GPU.
        #[default]
        NoGpu = "no GPU",
        /// There is one GPU.
        SingleGpu = "single GPU",
        /// By PCIe alone.
        Pcie = "PCIe",
        /// Some pairs by NVLink, and the rest by PCIe.
        #[cfg_attr(feature = "serde", serde(rename = "nvlink_pairs"))]
        NvLinkPairs = "NVLink pairs",
        /// Every pair by a direct NVLink.
        #[cfg_attr(feature = "serde", serde(rename = "nvlink_full"))]
        NvLinkFull = "full NVLink",
        /// Every pair by NVLink, through switches.
        #[cfg_attr(feature = "serde", serde(rename = "nvswitch"))]
        NvSwitch = "NVSwitch",
        /// Some pairs by xGMI, and the rest by PCIe.
        XgmiPairs = "xGMI pairs",
        /// Every pair by xGMI.
        XgmiFull = "full xGMI",
        /// There are several GPUs, and their links could not be read.
        Unknown = "unknown",
    }
}

/// The visible GPUs of one vendor on one host. The default has none.
///
/// Where the GPUs differ, a query holds only if it holds for each of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct Platform {
    /// The GPUs, by device ordinal.
    pub gpus: Vec<Gpu>,
    /// How they are joined.
    pub interconnect: Interconnect,
    /// The features that the driver was found to give. [`has`](Self::has) knows the others too.
    pub driver_features: BTreeSet<Feature>,
    /// Why parts of this description are absent, such as a management library that failed.
    pub problems: Vec<String>,
}

impl Platform {
    /// A platform with no driver features.
    pub fn new(gpus: Vec<Gpu>, interconnect: Interconnect) -> Self {
        Self { gpus, interconnect, ..Self::default() }
    }

    /// Who made the GPUs, if there are any.
    pub fn vendor(&self) -> Option<Vendor> {
        self.arch().map(Arch::vendor)
    }

    /// The oldest of the GPUs' architectures.
    pub fn arch(&self) -> Option<Arch> {
        self.gpus.iter().map(|gpu| gpu.arch).min_by_key(|arch| arch.version())
    }

    /// Whether there are GPUs, all of `generation`.
    pub fn is(&self, generation: Generation) -> bool {
        self.all(|arch| arch.is(generation))
    }

    /// Whether there are GPUs, all of `generation` or a successor.
    pub fn is_at_least(&self, generation: Generation) -> bool {
        self.all(|arch| arch.is_at_least(generation))
    }

    /// Whether the architecture, the interconnect or the driver gives `feature`.
    pub fn has(&self, feature: Feature) -> bool {
        use Interconnect::{NvLinkFull, NvLinkPairs, NvSwitch};
        match feature {
            Feature::NvLink => matches!(self.interconnect, NvLinkPairs | NvLinkFull | NvSwitch),
            Feature::FullNvLink => matches!(self.interconnect, NvLinkFull | NvSwitch),
            _ => self.all(|arch| arch.has(feature) || self.driver_features.contains(&feature)),
        }
    }

    /// Every feature that it [`has`](Self::has).
    pub fn features(&self) -> Vec<Feature> {
        Feature::VARIANTS.iter().copied().filter(|&feature| self.has(feature)).collect()
    }

    /// The E4M3 format of [`arch`](Self::arch), or `Fn` with no GPU.
    pub fn fp8_flavour(&self) -> Fp8Flavour {
        self.arch().map_or(Fp8Flavour::Fn, Arch::fp8_flavour)
    }

    fn all(&self, holds: impl Fn(Arch) -> bool) -> bool {
        !self.gpus.is_empty() && self.gpus.iter().all(|gpu| holds(gpu.arch))
    }
}
