//! AMD GPUs, from the topology files of their kernel driver, KFD.
//!
//! HIP is not loaded: a process can hold only the copy that rocSHMEM was linked with.

use std::collections::HashMap;
use std::fs::File;

use shmem_api::platform::{Arch, Feature, Generation, Gpu, Interconnect, Platform};

use super::Linked;
use super::host::{CUDA_VISIBLE, HIP_VISIBLE, Host, ROCR_VISIBLE};

const NODES: &str = "sys/devices/virtual/kfd/kfd/topology/nodes";
const XGMI_LINK: u64 = 11;
/// The heap types of a GPU's own memory, public and private.
const DEVICE_HEAPS: [u64; 2] = [1, 2];

/// A file of `key value` lines.
struct Properties(HashMap<String, u64>);

impl Properties {
    fn read(host: &Host, folder: &str) -> Option<Self> {
        let pair = |line: &str| {
            let (key, value) = line.split_once(' ')?;
            Some((key.to_owned(), value.trim().parse().ok()?))
        };
        Some(Self(host.read(&format!("{folder}/properties"))?.lines().filter_map(pair).collect()))
    }

    fn read_each(host: &Host, folder: &str) -> Vec<Self> {
        let numbers = host.numbered(folder, "").into_iter();
        numbers.filter_map(|number| Self::read(host, &format!("{folder}/{number}"))).collect()
    }

    fn get(&self, key: &str) -> Option<u64> {
        self.0.get(key).copied()
    }

    /// The product of some values and `unit`, unless it is unknown or zero.
    fn product(&self, keys: &[&str], unit: u64) -> Option<u64> {
        let product =
            keys.iter().try_fold(unit, |product, key| product.checked_mul(self.get(key)?));
        product.filter(|&product| product > 0)
    }
}

struct Node {
    number: u64,
    gpu: Gpu,
    links: Vec<Properties>,
}

impl Node {
    fn link_to(&self, other: &Self) -> impl Iterator<Item = &Properties> {
        self.links.iter().filter(|link| link.get("node_to") == Some(other.number))
    }
}

pub(super) fn detect(host: &Host) -> Platform {
    if !host.exists("dev/kfd") {
        return Platform::default();
    }
    let nodes = host.numbered(NODES, "").into_iter().filter_map(|n| read_node(host, n)).collect();
    // HIP chooses among the GPUs that the runtime beneath it has left, and obeys CUDA's variable too.
    let uuids = |node: &Node| node.gpu.uuid.iter().cloned().collect();
    let nodes = host.visible(ROCR_VISIBLE, nodes, uuids);
    let variable =
        if host.variables.contains_key(HIP_VISIBLE) { HIP_VISIBLE } else { CUDA_VISIBLE };
    let nodes = host.visible(variable, nodes, uuids);

    let by_xgmi = |a: &Node, b: &Node| a.link_to(b).any(|link| link.get("type") == Some(XGMI_LINK));
    let interconnect = match (nodes.len(), Linked::among(&nodes, by_xgmi)) {
        (0, _) => return Platform::default(),
        (1, _) => Interconnect::SingleGpu,
        (_, Linked::None) => Interconnect::Pcie,
        (_, Linked::Some) => Interconnect::XgmiPairs,
        (_, Linked::All) => Interconnect::XgmiFull,
    };
    let all_are_peers = Linked::among(&nodes, |a, b| a.link_to(b).count() > 0) == Linked::All;

    let mut platform =
        Platform::new(nodes.into_iter().map(|node| node.gpu).collect(), interconnect);
    match File::options().read(true).write(true).open(host.root.join("dev/kfd")) {
        Ok(_) => {
            platform.driver_features.insert(Feature::Graphs);
            platform.driver_features.extend(all_are_peers.then_some(Feature::SymmetricMemory));
        }
        Err(error) => platform.problems.push(format!(
            "cannot open /dev/kfd: {error}; the user usually has to be in the render group"
        )),
    }
    platform
}

/// `None` for a CPU's node, and for a GPU that a container or cgroup withholds.
fn read_node(host: &Host, number: u64) -> Option<Node> {
    let folder = format!("{NODES}/{number}");
    let node = Properties::read(host, &folder)?;
    let simds = node.get("simd_count").filter(|&count| count > 0)?;
    host.exists(&format!("dev/dri/renderD{}", node.get("drm_render_minor")?)).then_some(())?;

    let version = u32::try_from(node.get("gfx_target_version")?).ok()?;
    let arch = Arch::amd(version / 10_000, version / 100 % 100, version % 100);
    let address = node.get("domain").zip(node.get("location_id")).map(|(domain, at)| {
        // The low bits number the partitions of one GPU, which is always PCI function 0.
        format!("{domain:04x}:{:02x}:{:02x}.0", at >> 8 & 0xff, at >> 3 & 0x1f)
    });
    let name = address.as_ref().and_then(|address| host.pci_attribute(address, "product_name"));
    let mut banks = Properties::read_each(host, &format!("{folder}/mem_banks"));
    banks.retain(|bank| bank.get("heap_type").is_some_and(|heap| DEVICE_HEAPS.contains(&heap)));
    let sizes = banks.iter().filter_map(|bank| bank.get("size_in_bytes"));

    let mut gpu =
        Gpu::new(name.unwrap_or(format!("AMD {arch}")), arch, sizes.fold(0, u64::saturating_add));
    let count = |value: Option<u64>| value.map(|value| value as usize);
    gpu.sm_count = count(node.get("simd_per_cu").and_then(|per_cu| simds.checked_div(per_cu)));
    gpu.threads_per_sm =
        count(node.product(&["simd_per_cu", "max_waves_per_simd", "wave_front_size"], 1));
    gpu.shared_memory_per_sm = count(node.product(&["lds_size_in_kb"], 1024));
    gpu.memory_bandwidth = banks.first().and_then(|bank| {
        bank.product(&["mem_clk_max", "width"], transfers_per_clock(arch)? * 1_000_000 / 8)
    });
    gpu.uuid = node.get("unique_id").filter(|&id| id != 0).map(|id| format!("GPU-{id:016x}"));
    gpu.cpus = address.as_ref().map_or(Vec::new(), |address| host.cpus_next_to(address));
    gpu.pci_address = address;

    let links = |kind| Properties::read_each(host, &format!("{folder}/{kind}"));
    let links = ["io_links", "p2p_links"].into_iter().flat_map(links).collect();
    Some(Node { number, gpu, links })
}

/// KFD gives the memory's clock but not its kind, which is known only for CDNA: HBM2e, then HBM3.
fn transfers_per_clock(arch: Arch) -> Option<u64> {
    arch.generation().map(|generation| if generation == Generation::Cdna2 { 2 } else { 4 })
}
