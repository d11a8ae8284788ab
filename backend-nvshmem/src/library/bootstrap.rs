//! Starting NVSHMEM by unique id. Its other bootstraps depend on the launcher, and can make every
//! process PE 0 of 1 without a word.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use shmem_api::backend::Join;
use shmem_api::{Error, Result};
use shmem_gpu::internal::Driver;
use shmem_gpu::internal::bootstrap::{Claim, Gate, check_place};

use super::device_state::DeviceState;
use super::exits::{self, check};
use super::loaded::Loaded;
use super::started::Started;
use super::variables::is_on;
use super::warm_up::{WORD, run_each_kernel};
use crate::cuda::gpu::Gpu;
use crate::sys::nvshmem::*;

const INIT: &str = "nvshmemx_hostlib_init_attr";

/// NVSHMEM's structs begin with their version and size.
const fn version_of<T>() -> c_int {
    (1 << 16) + size_of::<T>() as c_int
}

fn launch_error(reason: impl Into<String>) -> Error {
    Error::Launch { reason: reason.into() }
}

/// The sole right to call NVSHMEM before a world owns it.
fn claim(found: &Loaded) -> Result<Claim> {
    static GATE: Gate = Gate::new("NVSHMEM");
    // SAFETY: it reads a flag, and works at any time.
    let status = || unsafe { (found.api.nvshmemx_init_status)() };
    let claim = GATE.claim(|| status() != NVSHMEM_STATUS_NOT_INITIALIZED as c_int)?;
    found.preload_bootstrap();
    Ok(claim)
}

/// The address at which one process waits for all the PEs of a world.
pub struct Id(nvshmemx_uniqueid_t);

impl Id {
    /// Makes an id, and starts the thread of this process that listens there.
    pub fn new(found: &Loaded) -> Result<Self> {
        let _claim = claim(found)?;
        let mut id = nvshmemx_uniqueid_t { version: version_of::<Self>(), internal: [0; _] };
        // SAFETY: the output is valid, and no other thread is in the library.
        check("nvshmemx_get_uniqueid", unsafe { (found.api.nvshmemx_get_uniqueid)(&mut id) })?;
        Ok(Self(id))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let internal = self.0.internal.map(|byte| byte.to_ne_bytes()[0]);
        [&self.0.version.to_ne_bytes()[..], &internal].concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let parts = bytes.split_first_chunk().and_then(|(version, rest)| {
            let internal = <[u8; _]>::try_from(rest).ok()?.map(|byte| byte as _);
            Some(nvshmemx_uniqueid_t { version: c_int::from_ne_bytes(*version), internal })
        });
        // Later releases may raise the version in the upper half. The lower half is the size.
        let id = parts.filter(|id| id.version as u16 as usize == size_of::<Self>());
        id.map(Self).ok_or_else(|| {
            launch_error(format!(
                "these {} bytes are not an NVSHMEM unique id, which has {} and begins with its \
                 size; pass the id unchanged",
                bytes.len(),
                size_of::<Self>()
            ))
        })
    }
}

/// Joins the world. Collective.
pub fn join(
    found: &'static Loaded,
    gpu: Arc<Gpu>,
    id: Id,
    join: &Join,
    timeout: Duration,
) -> Result<Started> {
    let place = (join.rank, join.n_pes);
    claim(found)?.join(join, timeout, move || {
        exits::explain_from_now_on();
        // SAFETY: the gate keeps every other caller out.
        exits::inside("its start-up", || unsafe { start(found, gpu, &id, place) })
    })
}

/// # Safety
/// Nothing else has started or is calling NVSHMEM.
unsafe fn start(
    found: &'static Loaded,
    gpu: Arc<Gpu>,
    id: &Id,
    (rank, n_pes): (usize, usize),
) -> Result<Started> {
    let api = &found.api;
    let uid_args = nvshmemx_uniqueid_args_t {
        version: version_of::<nvshmemx_uniqueid_args_t>(),
        id: null_mut(),
        myrank: -1,
        nranks: -1,
    };
    let version = version_of::<nvshmemx_init_args_t>();
    let mut attributes = nvshmemx_init_attr_t {
        version: version_of::<nvshmemx_init_attr_t>(),
        mpi_comm: null_mut(),
        args: nvshmemx_init_args_t { version, uid_args, content: [0; _] },
    };
    // NVSHMEM keeps a pointer to the id, and may write through it.
    let id = Box::leak(Box::new(id.0));
    // It takes whichever device is current.
    let _current = gpu.enter()?;
    let _transports = found.preload_transports();

    // SAFETY: the structs are valid, and the caller keeps other threads out.
    let reported = unsafe {
        let status =
            (api.nvshmemx_set_attr_uniqueid_args)(rank as _, n_pes as _, id, &mut attributes);
        check("nvshmemx_set_attr_uniqueid_args", status)?;
        let flags = NVSHMEMX_INIT_WITH_UNIQUEID as _;
        check(INIT, (api.nvshmemx_hostlib_init_attr)(flags, &mut attributes))?;
        // 3.4 reports success even if only the sockets came up, and later calls would then exit.
        if (api.nvshmemx_init_status)() < NVSHMEM_STATUS_IS_INITIALIZED as c_int {
            let message = format!(
                "the GPU could not be set up; GPUs with no peer access to each other need an RDMA \
                 adapter and NVSHMEM_REMOTE_TRANSPORT=ibrc; {}",
                exits::advice()
            );
            return Err(Error::Vendor { call: INIT, message });
        }
        ((api.nvshmem_my_pe)(), (api.nvshmem_n_pes)())
    };
    check_place("NVSHMEM", (rank, n_pes), reported, "the NVSHMEM_BOOTSTRAP* variables")?;

    // SAFETY: NVSHMEM is started, with this rank and size.
    unsafe {
        check_multicast(found, &gpu, n_pes)?;
        check_placement(api, rank, n_pes)?;
    }

    let half = n_pes * WORD;
    // SAFETY: NVSHMEM was started just now, with this rank and size.
    let (library, scratch) = unsafe { Started::new(found, gpu.clone(), (rank, n_pes), 2 * half) }?;
    let stream = gpu.create_stream(false)?;
    // SAFETY: the stream is live, and each half of the scratch holds a word for every PE.
    unsafe {
        run_each_kernel(&library, &gpu, scratch, scratch + half, stream)?;
        gpu.synchronize(stream)?;
        gpu.destroy_stream(stream)?;
    }
    Ok(library)
}

/// GPUs claim multicast even where it cannot be set up. NVSHMEM then frees its teams, reports a
/// successful start, and crashes in the next call that needs one.
///
/// # Safety
/// NVSHMEM is started with this size, and no other thread calls it.
unsafe fn check_multicast(found: &Loaded, gpu: &Gpu, n_pes: usize) -> Result<()> {
    let was_tried = n_pes > 1 && !is_on("NVSHMEM_DISABLE_NVLS") && gpu.has_multicast();
    // SAFETY: by the caller's promise.
    let state = was_tried.then(|| unsafe { DeviceState::read(found, gpu) });
    // A state that cannot be read is no sign of a failure.
    if !matches!(state, Some(Ok(state)) if state.has_lost_teams(gpu)) {
        return Ok(());
    }
    let message = "NVLink multicast (NVLS) could not be set up, though the GPU offers it, which leaves \
                   NVSHMEM without teams; start every PE with NVSHMEM_DISABLE_NVLS=1, or check the \
                   host's fabric manager";
    Err(Error::Vendor { call: INIT, message: message.into() })
}

/// NVSHMEM's team split takes a rank divided by the PEs per host for the host. With ranks placed in
/// any other way, the members of a host wait for each other in different rounds, for ever.
///
/// # Safety
/// NVSHMEM is started with this rank and size, and no other thread calls it.
unsafe fn check_placement(api: &Nvshmem, rank: usize, n_pes: usize) -> Result<()> {
    // SAFETY: by the caller's promise.
    let here = unsafe { (api.nvshmem_team_n_pes)(NVSHMEMX_TEAM_NODE) };
    if here <= 1 || here as usize == n_pes {
        return Ok(());
    }
    // SAFETY: as above. A member that the team lacks gives some other rank, or -1.
    let member =
        |at| unsafe { (api.nvshmem_team_translate_pe)(NVSHMEMX_TEAM_NODE, at, NVSHMEM_TEAM_WORLD) };
    let first = rank as c_int / here * here;
    if [member(0), member(here - 1)] == [first, first + here - 1] {
        return Ok(());
    }
    Err(launch_error(format!(
        "NVSHMEM needs consecutive ranks on each host, but the {here} PEs on PE {rank}'s host are not \
         PEs {first} to {}; use block placement, such as `srun --distribution=block` or \
         `mpirun --map-by ppr:{here}:node`",
        first + here - 1
    )))
}
