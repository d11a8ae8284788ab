//! Starting NVSHMEM by unique id. Its other bootstraps depend on the launcher, and can make every
//! process PE 0 of 1 without a word.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use shmem_api::{DType, Error, ReduceOp, Result, SignalOp};
use shmem_gpu::internal::bootstrap::{Claim, Gate, check_place};
use shmem_gpu::internal::{Driver, Library, RawStream};

use crate::cuda::gpu::Gpu;
use crate::library::exits;
use crate::library::installation::Installation;
use crate::library::started::{Started, check};
use crate::sys::nvshmem::*;

/// NVSHMEM's structs begin with their version and size.
const fn version_of<T>() -> c_int {
    (1 << 16) + size_of::<T>() as c_int
}

fn launch_error(reason: impl Into<String>) -> Error {
    Error::Launch { reason: reason.into() }
}

/// The sole right to call NVSHMEM before a world owns it.
fn claim(found: &Installation) -> Result<Claim> {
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
    pub fn new(found: &Installation) -> Result<Self> {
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

/// Joins the world as the PE with this rank among `n_pes`. Collective.
pub fn join(
    found: &'static Installation,
    gpu: Arc<Gpu>,
    id: Id,
    place: (usize, usize),
    timeout: Duration,
) -> Result<Started> {
    claim(found)?.join(place, timeout, move || {
        exits::explain_from_now_on();
        // SAFETY: the gate keeps every other caller out.
        exits::inside("its start-up", || unsafe { start(found, gpu, &id, place) })
    })
}

/// # Safety
/// Nothing else has started or is calling NVSHMEM.
unsafe fn start(
    found: &'static Installation,
    gpu: Arc<Gpu>,
    id: &Id,
    (rank, n_pes): (usize, usize),
) -> Result<Started> {
    const INIT: &str = "nvshmemx_hostlib_init_attr";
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
    unsafe { check_placement(api, rank, n_pes) }?;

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

const WORD: usize = 16;

/// CUDA loads each of NVSHMEM's kernels at its first launch, and may wait for the whole device to
/// do so. Behind a kernel that spins until that launch has run, it would wait for ever.
///
/// # Safety
/// The stream is live. `dst` and `src` are symmetric scratch, each with a word for every PE.
unsafe fn run_each_kernel(
    library: &Started,
    gpu: &Gpu,
    dst: usize,
    src: usize,
    on: RawStream,
) -> Result<()> {
    let (world, add) = (library.world(), (dst, SignalOp::Add(0)));
    // SAFETY: by the caller's promise. Nobody reads the results.
    unsafe {
        library.signal(add, dst, library.rank(), on)?;
        if let Some(pe) = (0..library.n_pes()).find(|&pe| library.peer_address(dst, pe).is_none()) {
            library.put(dst, src, WORD, pe, on)?;
            library.put_signal(src, src, WORD, add, pe, on)?;
        }
        library.quiet(on)?;
        // With no network, a quiet is a kernel only inside a graph.
        gpu.begin_capture(on)?;
        library.quiet(on)?;
        gpu.destroy_graph(gpu.end_capture(on)?)?;
        if library.is_time_sliced() {
            return Ok(());
        }

        library.barrier(world, on)?;
        library.broadcast(world, dst, src, WORD, 0, on)?;
        library.barrier(world, on)?;
        library.all_gather(world, dst, src, WORD, on)?;
        library.barrier(world, on)?;
        library.all_to_all(world, dst, src, WORD, on)?;
        for dtype in [DType::I32, DType::I64, DType::F32, DType::F64] {
            for &op in ReduceOp::ALL {
                library.barrier(world, on)?;
                match library.all_reduce(world, dst, src, WORD / dtype.size(), (dtype, op), on) {
                    Err(Error::Unsupported { .. }) => {}
                    other => other?,
                }
            }
        }
        library.barrier(world, on)
    }
}
