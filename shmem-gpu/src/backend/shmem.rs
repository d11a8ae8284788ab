//! The backend that a driver and a vendor's library become.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use shmem_api::backend::{Atomic, Code, Module, Place, Scope, SignalUpdate, Site, Wait};
use shmem_api::{Device, Error, Operation, Result, Shmem, Stream, Support, SymmetricAlloc, Team};

use super::heap::Heap;
use super::stream::GpuStream;
use super::support::support;
use super::team::GpuTeam;
use super::{Gpu, kernel};
use crate::one_sided::{atomic_now, signal_now, wait_now};
use crate::vendor::RawStream;

/// One PE on a GPU.
pub struct GpuShmem {
    pub(super) gpu: Arc<Gpu>,
    pub(super) heap: Heap,
    pub(super) teams: [Arc<GpuTeam>; Scope::SLOTS],
}

impl fmt::Debug for GpuShmem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GpuShmem({}, PE {})", self.name(), self.rank())
    }
}

// SAFETY: the host touches device memory only through a pinned buffer, so a race can only give
// stale bytes, and nothing reaches the heap or the library after the finish.
unsafe impl Shmem for GpuShmem {
    fn name(&self) -> &'static str {
        self.gpu.context.name
    }

    fn rank(&self) -> usize {
        self.gpu.context.rank
    }

    fn n_pes(&self) -> usize {
        self.gpu.context.bases.len()
    }

    fn device(&self) -> Device {
        self.gpu.context.driver.facts().device
    }

    fn supports(&self, operation: Operation) -> Support {
        support(&self.gpu, operation)
    }

    fn heap(&self) -> &dyn SymmetricAlloc {
        &self.heap
    }

    fn team(&self, scope: Scope) -> Result<Arc<dyn Team>> {
        Ok(self.teams[scope as usize].clone())
    }

    fn stream(&self) -> Result<Arc<dyn Stream>> {
        Ok(Arc::new(GpuStream::create(&self.gpu)?))
    }

    unsafe fn adopt_stream(&self, raw: *mut c_void) -> Result<Arc<dyn Stream>> {
        // SAFETY: the caller's promise is the same.
        Ok(Arc::new(unsafe { GpuStream::adopt(&self.gpu, RawStream(raw.expose_provenance())) }))
    }

    unsafe fn load(&self, code: &Code, _: Site) -> Result<Arc<dyn Module>> {
        // SAFETY: the caller's promise is the same.
        unsafe { kernel::load(&self.gpu, code) }
    }

    unsafe fn write(&self, dst: Place, src: &[u8], _: Site) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.gpu.health.host.write(dst, src) }
    }

    unsafe fn read(&self, dst: &mut [u8], src: Place, _: Site) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.gpu.health.host.read(dst, src) }
    }

    unsafe fn atomic(&self, atomic: &Atomic, _: Site) -> Result<u64> {
        // SAFETY: the caller's promise is the same.
        unsafe { atomic_now(&self.gpu.health, &self.gpu.one_sided, atomic) }
    }

    unsafe fn signal(&self, update: &SignalUpdate, _: Site) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { signal_now(&self.gpu.health, &self.gpu.one_sided, update) }
    }

    unsafe fn wait(
        &self,
        wait: &Wait,
        deadline: Duration,
        _: Site,
    ) -> Result<Option<(usize, u64)>> {
        // SAFETY: the caller's promise is the same.
        unsafe { wait_now(&self.gpu.health, &self.gpu.one_sided, wait, deadline) }
    }

    #[inline]
    fn status(&self) -> Result<()> {
        self.gpu.health.status()
    }

    fn fail(&self, error: &Error) {
        self.gpu.health.fail(error);
    }

    fn note_reported(&self) {
        self.gpu.health.first.release_streams();
    }

    fn abandon(&self, error: &Error) {
        self.gpu.health.first.on_host.abandon(error);
        self.gpu.health.first.abort();
        if *error == Error::Finished {
            self.gpu.health.first.release_streams();
        }
    }

    unsafe fn finish(&self) -> Result<()> {
        let gpu = &*self.gpu;
        // A slower PE may still be reading our record of the last exchange.
        gpu.health.host_barrier()?;
        self.abandon(&Error::Finished);
        *gpu.context.closed.write() = true;
        // Another thread of any PE may have queued work since its streams were found idle.
        gpu.context.driver.synchronize_device()?;
        gpu.health.host_barrier()?;
        gpu.recycler.destroy_streams_and_graphs(&*gpu.context.driver)?;
        gpu.recycler.free_memory(&*gpu.context.driver)?;
        gpu.registered.end_all(&*gpu.context.driver)?;
        if !gpu.keeps_heap.load(std::sync::atomic::Ordering::Relaxed) {
            gpu.health.wait_in_library("shutdown", |library| library.finalize())?;
        }
        *gpu.context.library.lock() = Err(Error::Finished);
        Ok(())
    }
}
