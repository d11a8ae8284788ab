//! What every part of a PE needs: the driver, the library, and where the heaps are.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytemuck::{Pod, bytes_of};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard, RwLock, RwLockReadGuard};
use shmem_api::backend::Place;
use shmem_api::{Error, Operation, Result};

use super::{MemoryKernels, Stamps, Teams};
use crate::kernels::THREADS;
use crate::layout::Layout;
use crate::topology::Topology;
use crate::vendor::deadline::Slot;
use crate::vendor::{Driver, Library, RawKernel, RawStream};

pub(crate) struct Context {
    /// The backend's name.
    pub name: &'static str,
    pub rank: usize,
    pub driver: Arc<dyn Driver>,
    pub library: Mutex<Slot>,
    /// Held for reading while work is being queued; true after the finish, when the heap is gone.
    pub closed: RwLock<bool>,
    /// The address of offset 0 of this PE's heap, where its control block is.
    pub base: usize,
    /// The same for each PE, if it is mapped.
    pub bases: Vec<Option<usize>>,
    pub layout: Layout,
    pub teams: Teams,
    pub kernels: MemoryKernels,
    /// Only in a job that is traced.
    pub stamps: Option<Stamps>,
    /// Set once the PEs have compared what they see, for which they need all the rest.
    pub topology: OnceLock<Topology>,
}

impl Context {
    /// For calls that return by themselves. The others go through `Health::wait_in_library`.
    pub fn library(&self) -> Result<MappedMutexGuard<'_, dyn Library>> {
        MutexGuard::try_map(self.library.lock(), |slot| slot.as_deref_mut().ok())
            .map_err(|slot| slot.as_ref().err().cloned().unwrap_or(Error::Finished))
    }

    /// Keeps the heap in place while the result lives.
    #[inline]
    pub fn open(&self) -> Result<RwLockReadGuard<'_, bool>> {
        Some(self.closed.read_recursive()).filter(|closed| !**closed).ok_or(Error::Finished)
    }

    /// `duration` on the clock that kernels read.
    pub fn ticks(&self, duration: Duration) -> u64 {
        (duration.as_secs_f64() * self.driver.facts().clock_hz as f64) as u64
    }

    pub fn topology(&self) -> &Topology {
        self.topology.get().expect("the start sets the topology before it hands out the backend")
    }

    /// Where this PE's device sees `place`, if it does.
    #[inline]
    pub fn address(&self, place: Place) -> Option<usize> {
        match place {
            Place::Heap { pe, offset } => Some(self.bases[pe]? + offset),
            Place::Private { address } => Some(address),
            _ => None,
        }
    }

    pub fn everyone(&self) -> Vec<usize> {
        (0..self.bases.len()).collect()
    }

    pub fn unsupported(&self, operation: Operation, reason: impl Into<String>) -> Error {
        Error::Unsupported { backend: self.name, operation, reason: reason.into() }
    }

    /// Launches about `threads` threads, or as many as this PE's multiprocessors hold at one block each.
    ///
    /// # Safety
    /// `args` is the kernel's argument, and names live memory.
    #[inline]
    pub unsafe fn launch(
        &self,
        kernel: RawKernel,
        threads: usize,
        args: &impl Pod,
        on: RawStream,
    ) -> Result<()> {
        let max_blocks = self.topology.get().map_or(1, |topology| topology.max_blocks);
        let blocks = threads.div_ceil(THREADS).clamp(1, max_blocks);
        let threads = threads.div_ceil(blocks).clamp(1, THREADS).next_multiple_of(64);
        let stamp = self.stamp(on);
        let parameters = [bytes_of(args), bytes_of(&stamp)];
        // SAFETY: the caller vouches for the argument, and every kernel copes with any grid.
        unsafe { self.driver.launch(kernel, blocks as u32, threads as u32, parameters, on) }
    }
}
