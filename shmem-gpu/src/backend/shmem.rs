//! The backend that a driver and a vendor's library become.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::cast_slice_mut;
use parking_lot::Mutex;
use shmem_api::backend::{Atomic, Code, Module, Place, Scope, SignalUpdate, Site, Wait};
use shmem_api::internal::{LastCall, Poller, Rendezvous, Wire, check_slot, scan_signals};
use shmem_api::warnings::warn;
use shmem_api::{Device, Error, Operation, Result, Shmem, Stream, Support, SymmetricAlloc, Team};

use super::heap::Heap;
use super::stream::GpuStream;
use super::support::support;
use super::team::GpuTeam;
use super::{Gpu, kernel};
use crate::one_sided::Fetch;
use crate::vendor::RawStream;
use crate::vendor::deadline::OWN_WORK;

/// Noting a wait costs a kernel, so a shorter one goes without.
const NOTEWORTHY: Duration = Duration::from_millis(1);

/// One PE on a GPU.
pub struct GpuShmem {
    pub(super) gpu: Arc<Gpu>,
    pub(super) heap: Heap,
    pub(super) teams: [Arc<GpuTeam>; Scope::SLOTS],
    pub(super) rendezvous: Mutex<Rendezvous>,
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
        self.gpu.driver().facts().device
    }

    fn supports(&self, operation: Operation) -> Support {
        support(&self.gpu, operation)
    }

    fn resident_blocks(&self, per_multiprocessor: usize) -> Option<usize> {
        Some(self.gpu.context.topology().resident_blocks(per_multiprocessor))
    }

    fn heap(&self) -> &dyn SymmetricAlloc {
        &self.heap
    }

    fn team(&self, scope: Scope) -> Result<Arc<dyn Team>> {
        Ok(self.teams[scope as usize].clone())
    }

    unsafe fn rendezvous(
        &self,
        members: &[usize],
        mine: &[u8],
        all: &mut [u8],
        timeout: Duration,
        _: Site,
    ) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.rendezvous.lock().gather(&*self.gpu.health, members, mine, all, timeout) }
    }

    unsafe fn make_team(&self, members: &[usize], slot: usize) -> Result<Arc<dyn Team>> {
        check_slot(slot, self.gpu.context.layout.slots.len())?;
        // SAFETY: the caller's promise is the same.
        Ok(unsafe { GpuTeam::new(&self.gpu, slot, members.into(), None, None) }?)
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
        let (Gpu { health, one_sided, .. }, mut old) = (&*self.gpu, [0; 8]);
        // SAFETY: the word is allocated, and the result fits the bounce buffer.
        health.host.with_bounce(0, &[], &mut old[..atomic.width], |stream, bounce| unsafe {
            one_sided.atomic(atomic, Fetch::ForHost(bounce), stream)
        })?;
        // The kernel does nothing in a world that has failed.
        health.status().map(|()| u64::from_le_bytes(old))
    }

    unsafe fn signal(&self, update: &SignalUpdate, _: Site) -> Result<()> {
        let Gpu { health, one_sided, .. } = &*self.gpu;
        // SAFETY: the signal is allocated.
        let send = |on| unsafe { one_sided.signal(update, on).and_then(|()| one_sided.quiet(on)) };
        health.host.run(send).and_then(|()| health.status())
    }

    unsafe fn wait(&self, wait: &Wait, limit: Duration, _: Site) -> Result<Option<(usize, u64)>> {
        let Gpu { context, health, one_sided, .. } = &*self.gpu;
        let (mut values, mut first_unmet, start) = (vec![0_u64; wait.count], 0, Instant::now());
        let note = || match start.elapsed() > NOTEWORTHY {
            true => health.last_calls.note(&LastCall::wait(wait)),
            false => Ok(()),
        };
        let check = || health.check().and_then(|()| note());
        let woken = Poller::without_spinning().until(limit, check, || {
            // SAFETY: the signals are allocated.
            unsafe { health.fetch(context.rank, wait.offset, cast_slice_mut(&mut values)) }?;
            scan_signals(wait, &mut first_unmet, |index| Ok(values[index]))
        })?;
        if woken.is_none() && limit >= health.timeout {
            return Err(health.timed_out(wait.to_string(), limit));
        }
        if woken.is_some() && context.topology().has_remote_gpus {
            // SAFETY: the host's stream is live.
            health.host.run(|stream| unsafe { one_sided.acquire_from_network(stream) })?;
        }
        // A program that polls with `test` must hear of a failure too.
        if woken.is_none() { health.check().map(|()| None) } else { Ok(woken) }
    }

    /// Inlined, it would make the dispatch too long to inline for the mock, whose put takes nanoseconds.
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
        } else {
            self.gpu.collectives.close();
        }
    }

    unsafe fn finish(&self) -> Result<()> {
        let gpu = &*self.gpu;
        if let Some(name) = gpu.collectives.unused_algorithm().filter(|_| self.rank() == 0) {
            warn(format_args!(
                "SHMEM_ALGORITHM is {name}, which could run none of this job's collectives"
            ));
        }
        // A slower PE may still be reading our record of the last exchange.
        gpu.health.host_barrier()?;
        self.abandon(&Error::Finished);
        *gpu.context.closed.write() = true;
        // Another thread of any PE may have queued work since its streams were found idle.
        gpu.health.wait_in_driver("the finish", OWN_WORK, |driver| driver.synchronize_device())?;
        gpu.health.host_barrier()?;
        gpu.recycler.destroy_streams_and_graphs(gpu.driver())?;
        gpu.collectives.close();
        gpu.recycler.free_memory(&gpu.health)?;
        gpu.registered.end_all(&gpu.health)?;
        if !gpu.keeps_heap.load(std::sync::atomic::Ordering::Relaxed) {
            gpu.health.wait_in_library("shutdown", |library| library.finalize())?;
        }
        *gpu.context.library.lock() = Err(Error::Finished);
        Ok(())
    }
}
