//! Starting rocSHMEM by unique id, which serves all three transports. Only RO then needs MPI.

use std::sync::Arc;

use shmem_api::backend::Join;
use shmem_api::internal::digest;
use shmem_api::{Error, Result, Settings};
use shmem_gpu::internal::Driver;
use shmem_gpu::internal::bootstrap::{Claim, Gate, check_place};
use shmem_platform::internal::environment::warn_if_unset;

use super::loaded::Loaded;
use super::started::{Started, check};
use super::transport;
use super::variables::BOOTSTRAP_TIMEOUT;
use crate::hip::gpu::Gpu;
use crate::sys::rocshmem::*;

/// The sole right to call rocSHMEM before a world owns it.
fn claim(found: &Loaded) -> Result<Claim> {
    static GATE: Gate = Gate::new("rocSHMEM");
    // SAFETY: the gate asks only while no thread of ours is starting the library.
    GATE.claim(|| !unsafe { found.world() }.is_null())
}

/// The address at which one process waits for all the PEs of a world, and then that process's host.
pub struct Id([u8; ADDRESS + size_of::<u64>()]);

const ADDRESS: usize = size_of::<rocshmem_uniqueid_t>();

fn this_host() -> [u8; 8] {
    digest(std::fs::read("/proc/sys/kernel/random/boot_id").ok()).to_le_bytes()
}

impl Id {
    pub fn new(found: &Loaded) -> Result<Self> {
        let (_claim, mut id) = (claim(found)?, Self([0; _]));
        id.0[ADDRESS..].copy_from_slice(&this_host());
        // SAFETY: an id is plain bytes, and no other thread is in the library.
        let status = unsafe { (found.api.rocshmem_get_uniqueid)(id.0.as_mut_ptr().cast()) };
        check("rocshmem_get_uniqueid", status).map(|()| id)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.into()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let id = bytes.try_into().ok().map(Self).filter(|id| id.0.iter().any(|&byte| byte != 0));
        id.ok_or_else(|| Error::Launch {
            reason: format!(
                "these {} bytes are not a rocSHMEM unique id, which has {} that are not all zero; \
                 pass the id unchanged",
                bytes.len(),
                size_of::<Self>()
            ),
        })
    }
}

/// Joins the world. Collective.
pub fn join(
    found: &'static Loaded,
    gpu: Arc<Gpu>,
    id: Id,
    join: &Join,
    settings: &Settings,
) -> Result<Started> {
    let (claim, place) = (claim(found)?, (join.rank, join.n_pes));
    found.limits.check(settings, join.n_pes, gpu.free_memory()?)?;
    transport::check(join.n_pes, id.0[ADDRESS..] != this_host())?;
    if join.rank == 0 && join.n_pes > 1 {
        warn_if_unset("so that rocSHMEM waits over 5 s for a late PE", &[BOOTSTRAP_TIMEOUT]);
    }
    // SAFETY: the gate keeps every other caller out.
    claim.join(join, settings.timeout, move || unsafe { start(found, gpu, id, place) })
}

/// # Safety
/// Nothing else has started or is calling rocSHMEM.
unsafe fn start(
    found: &'static Loaded,
    gpu: Arc<Gpu>,
    mut id: Id,
    (rank, n_pes): (usize, usize),
) -> Result<Started> {
    let (api, id) = (&found.api, id.0.as_mut_ptr().cast());
    // It takes whichever device is current.
    let _current = gpu.enter()?;
    // SAFETY: the attributes are plain data, and the caller keeps other threads out.
    unsafe {
        let mut attributes: rocshmem_init_attr_t = std::mem::zeroed();
        let status =
            (api.rocshmem_set_attr_uniqueid_args)(rank as _, n_pes as _, id, &mut attributes);
        check("rocshmem_set_attr_uniqueid_args", status)?;
        let status = (api.rocshmem_init_attr)(ROCSHMEM_INIT_WITH_UNIQUEID, &mut attributes);
        check("rocshmem_init_attr", status)?;
        let reported = ((api.rocshmem_my_pe)(), (api.rocshmem_n_pes)());
        check_place("rocSHMEM", (rank, n_pes), reported, "that MPI ranks its processes alike")?;
        Started::new(found, gpu, (rank, n_pes))
    }
}
