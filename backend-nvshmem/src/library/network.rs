//! Which atomics NVSHMEM's network transport has. It has no query for that, and answers a missing one
//! by ending the process, or by a GPU atomic over a link that has none.

use std::env;
use std::ffi::{c_int, c_void};
use std::path::Path;

use libloading::Library;
use shmem_api::Result;
use shmem_gpu::internal::{Atomics, Driver, Loader, RawModule};
use shmem_platform::internal::search;

use crate::cuda::gpu::Gpu;
use crate::library::heap::is_on;

/// Where `job_connectivity` lies in the device state, whose layout is part of NVSHMEM's ABI.
const CONNECTIVITY: usize = 32;
/// `NVSHMEMI_JOB_GPU_LDST`. Up to this, a signal add is a GPU atomic whatever the link.
const ONLY_LINKS: c_int = 2;

/// The name of the transport that NVSHMEM tries.
pub fn transport() -> String {
    env::var("NVSHMEM_REMOTE_TRANSPORT").map_or("ibrc".into(), |name| name.to_lowercase())
}

/// Whether kernels drive the adapter themselves, beside or without that transport.
pub fn has_ibgda() -> bool {
    is_on("NVSHMEM_IB_ENABLE_IBGDA")
}

/// Whether this process can reach an RDMA adapter. `devices` is `/dev`.
pub fn has_adapter(devices: &Path) -> bool {
    !search::expand(devices, "infiniband/uverbs*").is_empty()
}

/// The atomics of a transport that is running. With GDRCopy, the target's CPU does them.
pub fn atomics(has_adapter: bool) -> Atomics {
    // NVSHMEM unloads an IBGDA that fails to start, and goes on without it.
    let runs_ibgda = search::loaded("nvshmem_transport_ibgda.so").is_some();
    match &*transport() {
        _ if runs_ibgda || uses_gdrcopy() => Atomics::All,
        "ibrc" => Atomics::Adds,
        "ucx" if !has_adapter => Atomics::None,
        _ => Atomics::All,
    }
}

/// NVSHMEM unloads a GDRCopy that it cannot use. Other code may have loaded one, so it is tried too.
fn uses_gdrcopy() -> bool {
    let Some(path) = search::loaded("libgdrapi.so.2") else { return false };
    // SAFETY: the library is loaded already, and these are its prototypes.
    let opens = || unsafe {
        let library = Library::new(&path)?;
        let open = library.get::<unsafe extern "C" fn() -> *mut c_void>("gdr_open")?;
        let close = library.get::<unsafe extern "C" fn(*mut c_void) -> c_int>("gdr_close")?;
        let handle = open();
        Ok::<_, libloading::Error>(!handle.is_null() && close(handle) == 0)
    };
    !is_on("NVSHMEM_DISABLE_GDRCOPY") && opens().unwrap_or(false)
}

/// Loads a module with nothing but room for the state that NVSHMEM gives to device code.
pub fn load_state_module(gpu: &Gpu, version: &str) -> Result<RawModule> {
    let ptx = format!(
        ".version 7.0\n.target sm_70\n.address_size 64\n\
         .visible .const .align 8 .b8 nvshmemi_device_state_d[8192];\n\
         .visible .const .align 4 .u32 nvshmemi_device_lib_version_d[3] = {{{}}};\n",
        version.replace('.', ", ")
    );
    // SAFETY: it is whole PTX.
    unsafe { gpu.load_module(ptx.as_bytes()) }
}

/// Whether atomics go through a transport. One that finds no adapter fails without a word.
///
/// # Safety
/// The module is from [`load_state_module`], and NVSHMEM has initialised it.
pub unsafe fn is_running(gpu: &Gpu, module: RawModule) -> Result<bool> {
    let mut connectivity: c_int = 0;
    // SAFETY: the state is longer than that, and the copy is over before the local goes.
    unsafe {
        let Some((state, _)) = gpu.variable(module, c"nvshmemi_device_state_d")? else {
            return Ok(false);
        };
        let (stream, host) =
            (gpu.create_stream(false)?, (&raw mut connectivity).expose_provenance());
        gpu.copy(host, state + CONNECTIVITY, size_of::<c_int>(), stream)?;
        gpu.synchronize(stream)?;
        gpu.destroy_stream(stream)?;
    }
    Ok(connectivity > ONLY_LINKS)
}
