//! A PE's connection to its world, which hands out all the rest.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use super::{Atomic, Code, Module, Place, Scope, Site, Stream, SymmetricAlloc, Team, Wait};
use crate::{Device, Error, Operation, Result, Support};

fn only_strided_teams(backend: &'static str) -> Error {
    let reason = "it has no teams of any members; use `Pe::split_strided`".into();
    Error::Unsupported { backend, operation: Operation::TeamOf, reason }
}

/// One PE's connection to its world.
///
/// Programs name this trait only as a bound, in `Pe<impl Shmem>`, and call [`Pe`](crate::Pe).
///
/// # Safety
/// The typed layer is sound only if the backend keeps these promises, as do the heap, teams and
/// streams that it hands out:
/// - A call touches only the memory that its arguments name, and host slices only until it returns.
/// - Accesses that race give stale bytes, never undefined behaviour.
/// - Every method stays safe to call from any thread, even during and after [`finish`](Self::finish).
pub unsafe trait Shmem: Send + Sync + 'static {
    /// The name that `SHMEM_BACKEND` selects.
    fn name(&self) -> &'static str;

    /// This PE's rank in the world.
    fn rank(&self) -> usize;

    /// How many PEs the world has.
    fn n_pes(&self) -> usize;

    /// Where the symmetric heap lives.
    fn device(&self) -> Device;

    /// Whether a scheduler runs the job, as under the checker. Its times mean nothing and it explains its own
    /// hangs, so `anyshmem status` and the typed layer's trace leave it out.
    fn is_simulated(&self) -> bool {
        false
    }

    /// How `operation` is provided for the world team. Equal on all PEs, but for peer access.
    fn supports(&self, operation: Operation) -> Support;

    /// On a GPU, how many blocks of a kernel that something else has loaded are sure to run at once, given how many
    /// fit a multiprocessor.
    fn resident_blocks(&self, per_multiprocessor: usize) -> Option<usize> {
        let _ = per_multiprocessor;
        None
    }

    /// The symmetric heap.
    fn heap(&self) -> &dyn SymmetricAlloc;

    /// A team that exists from the start, in slot `scope as usize`. Asking for the world is the first
    /// call on the PE's own thread, and is collective, so the rest of start-up can happen there.
    ///
    /// # Errors
    /// A fatal error.
    fn team(&self, scope: Scope) -> Result<Arc<dyn Team>>;

    /// Gathers `mine` from the hosts of `members`, which need not be a team, into `all`. Only they call it.
    /// Any two PEs make the calls that name both of them in the same order.
    ///
    /// # Safety
    /// The members exist, differ, and include this PE. `mine` has at most 1 KiB, and `all` as much for each.
    ///
    /// # Errors
    /// [`Error::Unsupported`], [`Error::Mismatch`] if a member names other members, or another fatal error.
    unsafe fn rendezvous(
        &self,
        members: &[usize],
        mine: &[u8],
        all: &mut [u8],
        timeout: Duration,
        site: Site,
    ) -> Result<()> {
        let _ = (members, mine, all, timeout, site);
        Err(only_strided_teams(self.name()))
    }

    /// Makes this PE's part of the team of `members` in `slot`, and waits neither for peers nor for streams.
    /// All members have done so before the team is used.
    ///
    /// # Safety
    /// The members exist, differ, and include this PE. The slot is free on all of them.
    ///
    /// # Errors
    /// [`Error::Unsupported`], [`Error::TeamLimit`] if the backend has no such slot, or a fatal error.
    unsafe fn make_team(&self, members: &[usize], slot: usize) -> Result<Arc<dyn Team>> {
        let _ = (members, slot);
        Err(only_strided_teams(self.name()))
    }

    /// Makes a stream.
    ///
    /// # Errors
    /// The driver or the system has none to give.
    fn stream(&self) -> Result<Arc<dyn Stream>>;

    /// Wraps a vendor's stream that the caller keeps owning.
    ///
    /// # Safety
    /// `raw` is a stream of this PE's device. It stays valid until the finish, or until it is idle and
    /// [disowned](Stream::disown).
    ///
    /// # Errors
    /// [`Error::Unsupported`] if the backend has no raw streams.
    unsafe fn adopt_stream(&self, raw: *mut c_void) -> Result<Arc<dyn Stream>> {
        let _ = raw;
        Err(Error::Unsupported {
            backend: self.name(),
            operation: Operation::AdoptStream,
            reason: "it has no vendor streams; make one with `Pe::stream`".into(),
        })
    }

    /// Compiles or loads kernels, and makes their SHMEM calls work. Not collective.
    ///
    /// # Safety
    /// As for [`Pe::compile`](crate::Pe::compile), [`Pe::load_module`](crate::Pe::load_module) or
    /// [`Pe::register_module`](crate::Pe::register_module).
    ///
    /// # Errors
    /// [`Error::Compile`], [`Error::Invalid`], [`Error::Unsupported`], or a fatal error.
    unsafe fn load(&self, code: &Code, site: Site) -> Result<Arc<dyn Module>> {
        let _ = (code, site);
        Err(super::no_kernels(self.name()))
    }

    /// Copies host bytes to `dst`, and returns once they are there.
    ///
    /// # Safety
    /// `dst` names `src.len()` allocated bytes, and that is not zero.
    ///
    /// # Errors
    /// A fatal error.
    unsafe fn write(&self, dst: Place, src: &[u8], site: Site) -> Result<()>;

    /// Copies the bytes at `src` to the host.
    ///
    /// # Safety
    /// `src` names `dst.len()` allocated bytes, and that is not zero.
    ///
    /// # Errors
    /// A fatal error.
    unsafe fn read(&self, dst: &mut [u8], src: Place, site: Site) -> Result<()>;

    /// Performs an atomic from the host, and returns the old value once it has landed.
    ///
    /// # Safety
    /// The word is allocated and aligned.
    ///
    /// # Errors
    /// [`Error::Unsupported`], or a fatal error.
    unsafe fn atomic(&self, atomic: &Atomic, site: Site) -> Result<u64>;

    /// Updates a signal from the host. A backend that has signals but no atomics overrides this.
    ///
    /// # Safety
    /// As for [`atomic`](Self::atomic).
    ///
    /// # Errors
    /// A fatal error.
    unsafe fn signal(&self, update: &super::SignalUpdate, site: Site) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.atomic(&update.as_atomic(), site) }.map(drop)
    }

    /// Blocks the host until `wait` is over, and gives the index and value of a signal that ended
    /// it. Gives `None` once `deadline` has passed; a zero deadline tests once. The
    /// deadline is at most `SHMEM_TIMEOUT`; once that has passed, an [`Error::Timeout`] can say more.
    ///
    /// # Safety
    /// The signals are allocated, and there is at least one.
    ///
    /// # Errors
    /// A fatal error.
    unsafe fn wait(
        &self,
        wait: &Wait,
        deadline: Duration,
        site: Site,
    ) -> Result<Option<(usize, u64)>>;

    /// Asked before every call, so it must be cheap.
    ///
    /// # Errors
    /// The fatal error that ended this world, if one has.
    fn status(&self) -> Result<()>;

    /// Ends the world because of `error`: releases this PE's waits and tells the other PEs. Only
    /// the first failure counts. If `error` is not fatal, this PE too then gets [`Error::PeerFailed`].
    fn fail(&self, error: &Error);

    /// Notes that the program knows of the world's failure. Until then a backend may keep a failed stream
    /// from ending, since a program that waits for it by other means would take its output for a result.
    fn note_reported(&self) {}

    /// Ends the world for this PE alone, because its `Pe` is being dropped or its launcher is ending
    /// the job: releases its waits, which return `error`. It must neither communicate nor call a driver.
    fn abandon(&self, error: &Error);

    /// Shuts down. Collective; every PE's streams are idle.
    ///
    /// # Safety
    /// No pointer into a heap is used afterwards, unless [`SymmetricAlloc::outlive_finish`] agreed.
    ///
    /// # Errors
    /// A fatal error.
    unsafe fn finish(&self) -> Result<()>;
}
