//! Refuses a job that no transport can serve, over which rocSHMEM would end the process.

use std::{env, fs};

use shmem_api::{Error, Result};
use shmem_platform::internal::search::{folder_in, loaded};

use super::coherence::ALLOCATOR;

/// `is_remote` says that PE 0 is on another host.
pub fn check(n_pes: usize, is_remote: bool) -> Result<()> {
    let value = |name| env::var(name).unwrap_or_default();
    let (transport, allocator) = (value("ROCSHMEM_BACKEND"), value(ALLOCATOR).to_lowercase());
    // rocSHMEM looks for these words anywhere in the value, in this order.
    let chosen =
        ["gda", "ro", "ipc"].into_iter().find(|word| transport.to_lowercase().contains(word));
    let has_mpi =
        || value("OMPI_COMM_WORLD_SIZE").parse() == Ok(n_pes) || loaded("libmpi.so").is_some();
    let needs_mpi = match chosen {
        Some("ro") => Some(format!("ROCSHMEM_BACKEND={transport}")),
        _ => (value("ROCSHMEM_UNIQUEID_WITH_MPI") == "1")
            .then(|| "ROCSHMEM_UNIQUEID_WITH_MPI=1".into()),
    };
    let is_beyond_ipc = is_remote && allocator != "vmm_fabric";
    let fabric = format!("if the hosts' GPUs share a fabric, set {ALLOCATOR}=vmm_fabric");
    let reason = match (chosen, needs_mpi) {
        (_, Some(cause)) if !has_mpi() => {
            format!("{cause} needs Open MPI; start the {n_pes} PEs with its mpirun, or unset that")
        }
        (_, Some(cause)) if allocator == "vmm_posix" => {
            format!(
                "{cause} starts rocSHMEM through MPI, which {ALLOCATOR}=vmm_posix rules out; unset one"
            )
        }
        (Some("gda"), _) if !has_rdma_device() => format!(
            "ROCSHMEM_BACKEND={transport} needs an RDMA device, and this host has none in \
             /sys/class/infiniband; unset that, or load the network card's driver"
        ),
        (Some("ipc"), _) if is_beyond_ipc => format!(
            "ROCSHMEM_BACKEND={transport} serves one host, but PE 0 is on another; unset that, or, {fabric}"
        ),
        (None, _) if is_beyond_ipc && !has_rdma_device() && !has_mpi() => format!(
            "PE 0 is on another host, and this one has no RDMA device in /sys/class/infiniband, so \
             rocSHMEM needs Open MPI; start the {n_pes} PEs with its mpirun, or, {fabric}"
        ),
        _ => return Ok(()),
    };
    Err(Error::Launch { reason })
}

/// It looks where libibverbs does.
fn has_rdma_device() -> bool {
    let devices = folder_in("SYSFS_PATH").unwrap_or("/sys".into()).join("class/infiniband");
    fs::read_dir(devices).is_ok_and(|mut devices| devices.next().is_some())
}
