//! `Shmem`, `SymmetricAlloc`, `Team` and `Stream`, and the objects that they hand out.

use std::any::Any;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::{
    AnyCollective, Argument, Atomic, Code, Kernel, Module, Norm, Op, Place, Signature, Site, Turn,
    Wait,
};
use crate::reduce::Reducer;
use crate::{DType, Device, Error, Grid, Operation, ReduceOp, Result, Support};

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

    /// How `operation` is provided for the world team. Equal on all PEs, but for peer access.
    fn supports(&self, operation: Operation) -> Support;

    /// The symmetric heap.
    fn heap(&self) -> &dyn SymmetricAlloc;

    /// A team that exists from the start, in slot `scope as usize`. Asking for the world is the first
    /// call on the PE's own thread, and is collective, so the rest of start-up can happen there.
    ///
    /// # Errors
    /// A fatal error.
    fn team(&self, scope: Scope) -> Result<Arc<dyn Team>>;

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

/// The source of symmetric memory. The typed layer takes a few large segments from it, and
/// sub-allocates them in the same way on every PE.
///
/// # Safety
/// Segments are disjoint, stay valid until the finish, and have the same offset on every PE. Offsets
/// and bases are multiples of 256. Two segments that touch can be used as one.
pub unsafe trait SymmetricAlloc: Send + Sync {
    /// Adds a segment of `bytes`, and gives its offset. Collective, with equal arguments. `None`
    /// means that there is no room, and must be the answer on every PE.
    ///
    /// # Safety
    /// Every PE makes the same call, for no more than any of them has as [`headroom`](Self::headroom).
    ///
    /// # Errors
    /// A fatal error.
    unsafe fn grow(&self, bytes: usize) -> Result<Option<usize>>;

    /// The most that [`grow`](Self::grow) may safely be asked for now, as far as this PE can tell.
    fn headroom(&self) -> usize;

    /// The limit that caps [`headroom`](Self::headroom), such as `ulimit -v`, unless free memory does.
    fn headroom_limit(&self) -> Option<&'static str> {
        None
    }

    /// The size that segments are a multiple of, where there is room.
    fn granularity(&self) -> usize;

    /// Whether the heap's size was settled at the start, so that its first
    /// [`headroom`](Self::headroom) is all there will ever be. Equal on all PEs.
    fn is_fixed(&self) -> bool {
        false
    }

    /// Whether each segment begins where the last one ended.
    fn is_contiguous(&self) -> bool {
        false
    }

    /// The address at which this PE sees offset 0 of `pe`'s heap, if it is mapped. It never changes.
    fn base(&self, pe: usize) -> Option<usize>;

    /// Zeroes this PE's copy of a block that has just been allocated at `site`.
    ///
    /// # Safety
    /// The block lies in the heap's segments.
    ///
    /// # Errors
    /// A fatal error, or [`Error::OutOfMemory`] if the block cannot be backed after all.
    unsafe fn prepare(&self, block: Range<usize>, site: Site) -> Result<()>;

    /// Notes, for diagnostics, that the program allocated or adopted `count` elements of `width` bytes
    /// at `site`. `label` names their type. Neither number is zero.
    fn annotate(&self, first: Place, count: usize, width: usize, label: &str, site: Site) {
        let _ = (first, count, width, label, site);
    }

    /// Notes that every PE is done with a block.
    fn release(&self, block: Range<usize>) {
        let _ = block;
    }

    /// Gives an event that is done once all the work now queued on this PE's device has run and landed,
    /// other libraries' too, or `None` if it has. It is asked before exported memory is reused, and must
    /// not block: a stream may be waiting for a peer. A backend on the CPU has nothing to wait for.
    ///
    /// # Errors
    /// A fatal error.
    fn begin_await_device(&self) -> Result<Option<Arc<dyn Event>>> {
        Ok(None)
    }

    /// Asks, on every PE, that the heaps stay mapped after the finish for as long as the backend lives,
    /// because of an export. Gives whether they will.
    fn outlive_finish(&self) -> bool {
        false
    }

    /// Allocates zeroed memory of this PE's device that is not symmetric.
    ///
    /// # Errors
    /// [`Error::Invalid`] if there is no room, or a fatal error.
    fn alloc_private(&self, bytes: usize) -> Result<Arc<dyn PrivateMemory>>;

    /// Lets this PE's GPU reach host memory, and keeps `owner` until it no longer can. A backend on
    /// the CPU is never asked.
    ///
    /// # Safety
    /// The addresses, of which there are some, can be read and written while `owner` lives.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the driver refuses, or a fatal error.
    unsafe fn register_host(
        &self,
        host: Range<usize>,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Result<Arc<dyn PrivateMemory>> {
        let _ = (host, owner);
        Err(Error::invalid(Operation::Alloc, "this backend cannot register host memory"))
    }
}

/// Memory from [`SymmetricAlloc::alloc_private`]. Dropping it must not call a driver.
pub trait PrivateMemory: Any + Send + Sync {
    /// The device's address of its first byte; a multiple of 8 if the backend allocated it.
    fn address(&self) -> usize;
}

/// The teams that exist from the start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// Every PE.
    World,
    /// The PEs on this host.
    Node,
    /// The PEs that all have each other's heaps mapped.
    Shared,
}

impl Scope {
    /// How many slots come before those of split teams.
    pub const SLOTS: usize = 3;
}

/// An ordered group of PEs, as one of them sees it.
///
/// A team occupies a *slot*, which is the same on all its members and names it in a
/// [`Collective`](super::Collective). There are [`Scope::SLOTS`] plus `SHMEM_MAX_TEAMS` of them.
///
/// # Safety
/// See [`Shmem`].
pub unsafe trait Team: Send + Sync {
    /// The world rank of each member, by team rank.
    fn members(&self) -> &[usize];

    /// Translates a world rank into a team rank.
    fn rank_of(&self, pe: usize) -> Option<usize> {
        self.members().iter().position(|&member| member == pe)
    }

    /// Heap offsets that the typed layer may use as this team's buffer: at least 256 bytes, aligned
    /// to 256, and equal on all members.
    fn staging(&self) -> Range<usize>;

    /// Whether [`Stream::submit_any`] serves it, which is the same on all members. If so, the backend may
    /// use [`staging`](Self::staging) for that. If not, the typed layer copies through there.
    fn takes_any_memory(&self) -> bool {
        false
    }

    /// Gathers `mine` from every member's host into `all`, in rank order. Collective. It is ordered
    /// with the team's other exchanges, and with no stream.
    ///
    /// # Safety
    /// `all` holds as much as `mine` for each member. `mine` is what `call` says, because the members
    /// lay out their heaps by it.
    ///
    /// # Errors
    /// [`Error::Mismatch`] if the members' signatures differ, or another fatal error.
    unsafe fn exchange(
        &self,
        call: &Signature,
        mine: &[u8],
        all: &mut [u8],
        site: Site,
    ) -> Result<()>;

    /// Replaces `values` by their reduction over the members' hosts, in rank order. Collective, and
    /// ordered as an [`exchange`](Self::exchange) is. By default every member reads all the others' values.
    ///
    /// # Safety
    /// `call` describes this reduction, which `dtype` admits, of at least one whole element.
    ///
    /// # Errors
    /// As for `exchange`.
    unsafe fn all_reduce(
        &self,
        call: &Signature,
        values: &mut [u8],
        dtype: DType,
        op: ReduceOp,
        site: Site,
    ) -> Result<()> {
        let (size, mut reducer, mut all) = (self.members().len(), Reducer::default(), Vec::new());
        for chunk in values.chunks_mut(Reducer::CHUNK) {
            let bytes = chunk.len();
            all.resize(bytes * size, 0);
            // SAFETY: there is a slot for each member, and the signature is the program's own call.
            unsafe { self.exchange(call, chunk, &mut all, site) }?;
            chunk.copy_from_slice(reducer.reduce(dtype, op, size, bytes, |rank, input| {
                input.copy_from_slice(&all[rank * bytes..][..bytes]);
                Ok(())
            })?);
        }
        Ok(())
    }

    /// Makes the team of ranks `start`, `start + stride`, ... in `slot`; gives `None` to the others.
    /// Collective over this team, with equal arguments. An exchange follows before the team is used.
    ///
    /// # Safety
    /// The `size` ranks exist, and the slot is free on the new team's members.
    ///
    /// # Errors
    /// [`Error::TeamLimit`] if the backend has no such slot or the vendor no more teams, or a fatal error.
    unsafe fn split(
        &self,
        start: usize,
        stride: usize,
        size: usize,
        slot: usize,
    ) -> Result<Option<Arc<dyn Team>>>;

    /// Frees the team's slot.
    ///
    /// # Safety
    /// No member uses the team any more.
    unsafe fn destroy(&self) {}
}

/// A queue of operations that run in order, beside the host. Dropping it cancels nothing, and must
/// not call a driver.
///
/// # Safety
/// See [`Shmem`]. Also, an event counts as done only when no earlier operation can still touch
/// private memory, even after a failure: the memory's owner is dropped then.
pub unsafe trait Stream: Send + Sync {
    /// Queues `op`, without waiting for any peer.
    ///
    /// # Safety
    /// The memory and team that `op` names stay allocated until it has run and landed.
    ///
    /// # Errors
    /// [`Error::Unsupported`], or a fatal error.
    unsafe fn submit(&self, op: &Op, site: Site) -> Result<()>;

    /// Queues an operation of a collective call. At the end of a turn that is not captured, it gives the
    /// event that a next turn on another stream must wait for. A backend that can count turns at less
    /// cost gives none, and overrides [`await_turns`](Self::await_turns).
    ///
    /// # Safety
    /// As for [`submit`](Self::submit).
    ///
    /// # Errors
    /// As for `submit`.
    unsafe fn submit_in_turn(
        &self,
        op: &Op,
        turn: Turn,
        site: Site,
    ) -> Result<Option<Arc<dyn Event>>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.submit(op, site) }?;
        (turn.closes && !turn.is_captured).then(|| self.record_turn(site)).transpose()
    }

    /// Like [`submit_in_turn`](Self::submit_in_turn), for a collective that is a whole turn.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit), and the team [takes any memory](Team::takes_any_memory).
    ///
    /// # Errors
    /// As for `submit`. After [`Error::Unsupported`], which all members must get, the typed layer stages it.
    unsafe fn submit_any(
        &self,
        call: &AnyCollective,
        turn: Turn,
        site: Site,
    ) -> Result<Option<Arc<dyn Event>>> {
        let (_, reason) = ((turn, site), "it takes only symmetric memory".into());
        Err(Error::Unsupported { backend: "this backend", operation: call.operation(), reason })
    }

    /// Like [`submit_in_turn`](Self::submit_in_turn), for the norm of `rows` rows of `sums` into `dst`,
    /// which is not collective. It serves teams that do not [take any memory](Team::takes_any_memory).
    ///
    /// # Safety
    /// As for [`submit`](Self::submit).
    ///
    /// # Errors
    /// As for `submit`.
    unsafe fn submit_norm(
        &self,
        norm: &Norm,
        dst: Place,
        (sums, rows): (Place, usize),
        turn: Turn,
        site: Site,
    ) -> Result<Option<Arc<dyn Event>>> {
        let (_, reason) = ((norm, dst, sums, rows, turn, site), "it has no norm".into());
        Err(Error::Unsupported {
            backend: "this backend",
            operation: Operation::AllReduceRmsNorm,
            reason,
        })
    }

    /// Like [`record`](Self::record), for the end of a turn. The program never sees this event.
    ///
    /// # Errors
    /// As for `record`.
    fn record_turn(&self, site: Site) -> Result<Arc<dyn Event>> {
        self.record(site)
    }

    /// Makes later operations wait for the turns that this PE has queued, and the backend has counted,
    /// at the team in slot `team`. They wait for nothing else on those turns' streams.
    ///
    /// # Safety
    /// The team lives until the wait is over.
    ///
    /// # Errors
    /// A fatal error.
    unsafe fn await_turns(&self, team: usize, site: Site) -> Result<()> {
        let _ = (team, site);
        Ok(())
    }

    /// Queues a kernel of this PE, without waiting for any peer. The grid fits the kernel, and the
    /// arguments have the sizes that it states.
    ///
    /// # Safety
    /// The kernel is sound with these arguments, whose memory stays allocated until it has run and
    /// its work has landed.
    ///
    /// # Errors
    /// [`Error::Unsupported`], [`Error::Invalid`], or a fatal error.
    unsafe fn launch(
        &self,
        kernel: &Arc<dyn Kernel>,
        grid: &Grid,
        arguments: &[Argument],
        site: Site,
    ) -> Result<()> {
        let _ = (kernel, grid, arguments, site);
        Err(Error::Unsupported {
            backend: "selected",
            operation: Operation::Kernel,
            reason: "its streams run no kernels".into(),
        })
    }

    /// Blocks until everything queued has run and landed.
    ///
    /// # Errors
    /// A fatal error.
    fn synchronize(&self, site: Site) -> Result<()>;

    /// Queues an event.
    ///
    /// # Errors
    /// A fatal error.
    fn record(&self, site: Site) -> Result<Arc<dyn Event>>;

    /// Queues an event that is done once everything before it has landed. The typed layer asks, from
    /// any thread, to learn when memory can be reused; the program can rely on no ordering from it.
    ///
    /// # Errors
    /// A fatal error.
    fn record_landing(&self, site: Site) -> Result<Arc<dyn Event>> {
        // SAFETY: a quiet names no memory.
        unsafe { self.submit(&Op::Quiet, site) }?;
        self.record(site)
    }

    /// Makes later operations wait for an event of this PE.
    ///
    /// # Errors
    /// A fatal error.
    fn wait_event(&self, event: &Arc<dyn Event>, site: Site) -> Result<()>;

    /// From now on, records submitted operations instead of running them.
    ///
    /// # Errors
    /// [`Error::Unsupported`], or a fatal error.
    fn begin_capture(&self) -> Result<()>;

    /// Ends the capture.
    ///
    /// # Errors
    /// The driver rejected what was captured.
    fn end_capture(&self) -> Result<Arc<dyn Graph>>;

    /// Queues the operations of a graph of this PE.
    ///
    /// # Safety
    /// As for submitting each of them.
    ///
    /// # Errors
    /// A fatal error.
    unsafe fn replay(&self, graph: &Arc<dyn Graph>, site: Site) -> Result<()>;

    /// Whether the program is capturing the stream through the vendor's handle.
    fn is_captured_by_owner(&self) -> bool {
        false
    }

    /// Notes that the program has dropped its handle. The owner of an adopted stream that was
    /// synchronized may destroy it from now on. It must not call a driver.
    fn disown(&self) {}

    /// Notes that the program is being given the [`raw`](Self::raw) handle.
    fn note_shared(&self) {}

    /// The vendor's handle, if there is one.
    fn raw(&self) -> Option<*mut c_void> {
        None
    }
}

/// A point in a stream. Dropping it must not call a driver.
pub trait Event: Any + Send + Sync {
    /// Whether the stream has passed it.
    ///
    /// # Errors
    /// A fatal error.
    fn is_done(&self, site: Site) -> Result<bool>;

    /// Blocks until the stream has passed it.
    ///
    /// # Errors
    /// A fatal error.
    fn synchronize(&self, site: Site) -> Result<()>;

    /// The time since `earlier`, or zero if that came later. Both are done, and of one PE.
    ///
    /// # Errors
    /// A fatal error.
    fn since(&self, earlier: &dyn Event) -> Result<Duration>;
}

/// Captured operations. Dropping it cancels no replay, and must not call a driver.
pub trait Graph: Any + Send + Sync {}
