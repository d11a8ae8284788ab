//! The backend that a transport becomes.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::Transport;
use super::engine::Engine;
use super::queue::HostStream;
use super::team::{HostTeam, Started};
use crate::backend::{Atomic, Code, Module, Place, PrivateMemory, Scope, SignalUpdate, Site, Wait};
use crate::internal::alloc_on_host;
use crate::{
    Device, Error, Operation, Result, Settings, Shmem, Stream, Support, SymmetricAlloc, Team,
};

/// The whole [`Shmem`] contract, over a [`Transport`].
pub struct Emulated<T> {
    engine: Arc<Engine<T>>,
    started: OnceLock<Result<Started>>,
}

impl<T: Transport> Emulated<T> {
    /// Wraps one PE's transport. It does not communicate, so one thread can make all of a world's PEs.
    pub fn new(transport: T, settings: &Settings) -> Self {
        Self { engine: Arc::new(Engine::new(transport, settings)), started: OnceLock::new() }
    }

    fn started(&self) -> Result<&Started> {
        self.started.get_or_init(|| HostTeam::builtin(&self.engine)).as_ref().map_err(Error::clone)
    }
}

impl<T: Transport> fmt::Debug for Emulated<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Emulated({}, PE {})", self.name(), self.rank())
    }
}

// SAFETY: heap accesses go through the transport, which makes the same promises, and accesses to
// private memory take a lock.
unsafe impl<T: Transport> Shmem for Emulated<T> {
    fn name(&self) -> &'static str {
        self.engine.transport.name()
    }

    fn rank(&self) -> usize {
        self.engine.rank
    }

    fn n_pes(&self) -> usize {
        self.engine.transport.n_pes()
    }

    fn device(&self) -> Device {
        Device::Cpu
    }

    fn supports(&self, operation: Operation) -> Support {
        use Operation::*;
        match operation {
            AdoptStream => Support::Missing,
            Cast => Support::Native,
            Kernel => self.engine.kernels().map_or(Support::Missing, |it| it.support()),
            PeerAccess if (0..self.n_pes()).all(|pe| self.base(pe).is_some()) => Support::Native,
            PeerAccess => Support::Missing,
            Start | Finish | Alloc | Free | Read | Write | Fill | Copy | Put | Get | PutStrided
            | GetStrided | PutSignal | Signal | Wait | Atomic | Fence | Quiet | Split | Destroy
            | Barrier | Sync | Broadcast | AllGather | AllToAll | AllToAllV | ReduceScatter
            | AllReduce | AllReduceRmsNorm | Reduce | Scatter | Gather | AllGatherUneven
            | AllToAllUneven | Event | Synchronize | Graph | TeamOf | Send | Recv | SendRecv => {
                self.engine.transport.supports(operation)
            }
        }
    }

    fn heap(&self) -> &dyn SymmetricAlloc {
        self
    }

    fn team(&self, scope: Scope) -> Result<Arc<dyn Team>> {
        Ok(self.started()?.teams[scope as usize].clone())
    }

    unsafe fn rendezvous(
        &self,
        members: &[usize],
        mine: &[u8],
        all: &mut [u8],
        timeout: Duration,
        _: Site,
    ) -> Result<()> {
        let mut rendezvous = self.started()?.rendezvous.lock();
        // SAFETY: the caller's promise is the same.
        unsafe { rendezvous.gather(&*self.engine, members, mine, all, timeout) }
    }

    unsafe fn make_team(&self, members: &[usize], slot: usize) -> Result<Arc<dyn Team>> {
        // SAFETY: the caller's promise is the same.
        Ok(unsafe { HostTeam::new(&self.engine, slot, members) }?)
    }

    fn stream(&self) -> Result<Arc<dyn Stream>> {
        Ok(Arc::new(HostStream::new(self.engine.clone())))
    }

    unsafe fn load(&self, code: &Code, _: Site) -> Result<Arc<dyn Module>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.engine.kernels()?.load(code) }
    }

    #[inline]
    unsafe fn write(&self, dst: Place, src: &[u8], _: Site) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.engine.write(dst, src) }
    }

    #[inline]
    unsafe fn read(&self, dst: &mut [u8], src: Place, _: Site) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.engine.read(dst, src) }
    }

    #[inline]
    unsafe fn atomic(&self, atomic: &Atomic, _: Site) -> Result<u64> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.engine.atomic(atomic) }
    }

    #[inline]
    unsafe fn signal(&self, update: &SignalUpdate, _: Site) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.engine.atomic(&update.as_atomic()) }.map(drop)
    }

    #[inline]
    unsafe fn wait(
        &self,
        wait: &Wait,
        deadline: Duration,
        _: Site,
    ) -> Result<Option<(usize, u64)>> {
        // SAFETY: the caller's promise is the same.
        match unsafe { self.engine.wait(wait, deadline) }? {
            None if deadline >= self.engine.timeout => Err(self.engine.timed_out(wait)),
            woken => Ok(woken),
        }
    }

    #[inline]
    fn status(&self) -> Result<()> {
        self.engine.status()
    }

    fn fail(&self, error: &Error) {
        self.engine.fail(error);
    }

    fn abandon(&self, error: &Error) {
        self.engine.own_error.abandon(error);
    }

    unsafe fn finish(&self) -> Result<()> {
        // A slower PE may still be reading our record of the last exchange.
        self.engine.transport.barrier()?;
        self.engine.own_error.abandon(&Error::Finished);
        self.engine.transport.finish()
    }
}

// SAFETY: the transport makes the same promises about segments and bases.
unsafe impl<T: Transport> SymmetricAlloc for Emulated<T> {
    unsafe fn grow(&self, bytes: usize) -> Result<Option<usize>> {
        self.engine.transport.grow(bytes)
    }

    fn headroom(&self) -> usize {
        self.engine.transport.headroom()
    }

    fn headroom_limit(&self) -> Option<&'static str> {
        self.engine.transport.headroom_limit()
    }

    fn granularity(&self) -> usize {
        if self.is_contiguous() { 1 << 20 } else { 16 << 20 }
    }

    fn outlive_finish(&self) -> bool {
        self.engine.transport.outlives_finish()
    }

    fn is_fixed(&self) -> bool {
        self.engine.transport.is_fixed()
    }

    fn is_contiguous(&self) -> bool {
        self.engine.transport.is_contiguous()
    }

    fn base(&self, pe: usize) -> Option<usize> {
        self.engine.transport.base(pe)
    }

    unsafe fn prepare(&self, block: Range<usize>, _: Site) -> Result<()> {
        // SAFETY: the block lies in the heap.
        unsafe { self.engine.fill(block.start, block.len(), &[0]) }
    }

    fn alloc_private(&self, bytes: usize) -> Result<Arc<dyn PrivateMemory>> {
        alloc_on_host(bytes)
    }
}
