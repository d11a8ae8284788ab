//! Which atomics NVSHMEM's network transport has. It has no query for that, and answers a missing one
//! by ending the process, or by a GPU atomic over a link that has none.

use std::ffi::{c_int, c_void};
use std::path::Path;

use shmem_gpu::internal::Atomics;
use shmem_platform::internal::search;

use super::variables::{is_on, transport};

/// Whether this process can open an RDMA adapter. `devices` is `/dev`.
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
        let library = search::load(&path).ok()?;
        let open = library.get::<unsafe extern "C" fn() -> *mut c_void>("gdr_open").ok()?;
        let close = library.get::<unsafe extern "C" fn(*mut c_void) -> c_int>("gdr_close").ok()?;
        let handle = open();
        Some(!handle.is_null() && close(handle) == 0)
    };
    !is_on("NVSHMEM_DISABLE_GDRCOPY") && opens() == Some(true)
}
