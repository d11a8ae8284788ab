//! NVSHMEM, started: each call translated, and kept from the cases that it gets wrong.

use std::ffi::c_int;
use std::ptr::null;
use std::sync::Arc;

use shmem_api::{DType, Error, Operation, ReduceOp, Result};
use shmem_gpu::internal::{
    Atomics, CollectiveLimits, Driver, Library, LibraryFacts, Loader, RawModule, RawSignal,
    RawStream, RawTeam, Strided,
};

use super::device_state::DeviceState;
use super::exits::{self, check};
use super::heap::{self, Heap};
use super::loaded::Loaded;
use super::signals::Signals;
use super::{network, reductions, variables};
use crate::cuda::gpu::Gpu;
use crate::sys::nvshmem::*;

/// NVSHMEM's collective kernels keep offsets and counts in an `int`.
const LARGEST_COLLECTIVE: usize = 1 << 30;
/// The default of `NVSHMEM_FCOLLECT_LL_THRESHOLD`.
const LL_THRESHOLD: usize = 2 << 10;

pub struct Started {
    found: &'static Loaded,
    gpu: Arc<Gpu>,
    rank: usize,
    n_pes: usize,
    is_time_sliced: bool,
    signals: Signals,
    heap: Heap,
    /// Allocation, splitting and the host barrier all synchronize through NVSHMEM's world team, at
    /// once and on a stream of its own. Queued collectives would share counters with them, so
    /// those use this copy of it.
    world: nvshmem_team_t,
    live_teams: usize,
    /// Up to these bytes, NVSHMEM reduces an even count on any team of all PEs in its node team's
    /// scratch. Two such teams on two streams would get each other's sums.
    ll_threshold: usize,
    /// Those whose copy of its state NVSHMEM keeps up to date.
    modules: Vec<RawModule>,
}

/// Calls NVSHMEM with the device current.
macro_rules! call {
    ($self:ident.$function:ident($($argument:expr),* $(,)?)) => {{
        let _current = $self.gpu.enter()?;
        // SAFETY: the library is started, one thread is in it, and the callers of `Library`'s
        // unsafe methods vouch for the ranks, handles and addresses.
        exits::inside(stringify!($function), || unsafe { ($self.found.api.$function)($($argument),*) })
    }};
}

/// Calls one of NVSHMEM's team functions, which gives a status.
macro_rules! team_call {
    ($self:ident.$function:ident($($argument:expr),* $(,)?)) => {{
        $self.refuse_time_slicing(stringify!($function))?;
        check(stringify!($function), call!($self.$function($($argument),*)))
    }};
}

impl Started {
    /// Takes over a library that has just been started, and gives it with `scratch` symmetric
    /// bytes. Collective.
    ///
    /// # Safety
    /// NVSHMEM is started on this GPU with this rank and size, and nothing else uses it.
    pub unsafe fn new(
        found: &'static Loaded,
        gpu: Arc<Gpu>,
        (rank, n_pes): (usize, usize),
        scratch: usize,
    ) -> Result<(Self, usize)> {
        let api = &found.api;
        let _current = gpu.enter()?;
        // SAFETY: by the caller's promise.
        let (status, first) =
            unsafe { ((api.nvshmemx_init_status)(), (api.nvshmem_align)(256, scratch) as usize) };
        if first == 0 {
            let message = "the heap is full from the start; raise NVSHMEM_SYMMETRIC_SIZE".into();
            return Err(Error::Vendor { call: "nvshmem_align", message });
        }
        // SAFETY: it only compares the address with the heap's bounds.
        let in_heap = |at: usize| !unsafe { (api.nvshmem_ptr)(at as _, rank as c_int) }.is_null();
        let mut library = Self {
            found,
            rank,
            n_pes,
            is_time_sliced: status == NVSHMEM_STATUS_LIMITED_MPG as c_int,
            signals: Signals::new(gpu.has_stream_writes()?),
            heap: Heap::around(first..first + scratch, heap::granule(), in_heap),
            world: NVSHMEM_TEAM_WORLD,
            live_teams: 0,
            ll_threshold: variables::size_setting("NVSHMEM_FCOLLECT_LL_THRESHOLD")
                .unwrap_or(LL_THRESHOLD),
            modules: Vec::new(),
            gpu,
        };
        if !library.is_time_sliced {
            let everyone = Strided { start: 0, stride: 1, size: n_pes };
            // SAFETY: the world has these ranks.
            let copy = unsafe { library.split(library.world(), everyone) }?;
            library.world = copy.map_or(NVSHMEM_TEAM_WORLD, |team| team.0 as _);
            library.live_teams = 0;
        }
        Ok((library, first))
    }

    fn has_network(&self) -> Result<bool> {
        // SAFETY: the address is symmetric, and the PE exists.
        let is_remote = |pe| unsafe { self.peer_address(self.heap.start(), pe) }.is_none();
        // NVSHMEM does not start with a PE to which it has no path.
        if (0..self.n_pes).any(is_remote) {
            return Ok(true);
        }
        if variables::transport() == "none" && !variables::has_ibgda() {
            return Ok(false);
        }
        // SAFETY: the library is started, and one thread is in it.
        Ok(unsafe { DeviceState::read(self.found, &self.gpu) }?.has_transport())
    }

    fn refuse_time_slicing(&self, call: &'static str) -> Result<()> {
        if !self.is_time_sliced {
            return Ok(());
        }
        let message = "NVSHMEM has no team calls while PEs share a GPU without MPS; \
                       start the job with `anyshmem run`";
        Err(Error::Vendor { call, message: message.into() })
    }
}

impl Library for Started {
    fn facts(&self) -> LibraryFacts {
        let Self { rank, n_pes, is_time_sliced, .. } = *self;
        let (name, version) = (crate::error::NAME, self.found.release());
        LibraryFacts { name, version, rank, n_pes, is_time_sliced, has_fixed_heap: false }
    }

    fn headroom(&self, free: usize) -> usize {
        self.heap.headroom(free)
    }

    fn malloc(&mut self, bytes: usize, align: usize) -> Result<Option<usize>> {
        if !align.is_power_of_two() || align > heap::MAX_ALIGN {
            let message =
                format!("alignment {align} is not a power of two up to {}", heap::MAX_ALIGN);
            return Err(Error::Vendor { call: "nvshmem_align", message });
        }
        // NVSHMEM asserts that the alignment is at least a pointer's.
        let align = align.max(size_of::<usize>());
        let address = call!(self.nvshmem_align(align, bytes)) as usize;
        if address == 0 {
            return Ok(None);
        }
        self.heap.record(address, bytes, align);
        Ok(Some(address))
    }

    unsafe fn peer_address(&self, address: usize, pe: usize) -> Option<usize> {
        // SAFETY: the caller vouches for the rank. This is arithmetic, and needs no device.
        let mapped = unsafe { (self.found.api.nvshmem_ptr)(address as _, pe as _) };
        (!mapped.is_null()).then_some(mapped as usize)
    }

    fn host_barrier(&self) -> Result<()> {
        call!(self.nvshmem_barrier_all());
        Ok(())
    }

    fn world(&self) -> RawTeam {
        RawTeam(self.world as isize)
    }

    fn limits(&self, _: usize) -> CollectiveLimits {
        let most = LARGEST_COLLECTIVE;
        CollectiveLimits { all_gather: most, all_to_all: most, reduces: true }
    }

    unsafe fn split(&mut self, parent: RawTeam, ranks: Strided) -> Result<Option<RawTeam>> {
        self.refuse_time_slicing("nvshmem_team_split_strided")?;
        let parent = if parent == self.world() { NVSHMEM_TEAM_WORLD } else { parent.0 as _ };
        let (start, stride, size) = (ranks.start as _, ranks.stride as _, ranks.size as _);
        let mut team = NVSHMEM_TEAM_INVALID;
        // The arguments are valid, and a full pool of teams has no status of its own.
        if call!(self.nvshmem_team_split_strided(parent, start, stride, size, null(), 0, &mut team))
            != 0
        {
            return Err(Error::TeamLimit { limit: self.live_teams, setting: "NVSHMEM_MAX_TEAMS" });
        }
        if team == NVSHMEM_TEAM_INVALID {
            return Ok(None);
        }
        self.live_teams += 1;
        Ok(Some(RawTeam(team as isize)))
    }

    unsafe fn put(
        &self,
        dst: usize,
        src: usize,
        bytes: usize,
        pe: usize,
        on: RawStream,
    ) -> Result<()> {
        call!(self.nvshmemx_putmem_on_stream(dst as _, src as _, bytes, pe as _, on.0 as _));
        Ok(())
    }

    unsafe fn get(
        &self,
        dst: usize,
        src: usize,
        bytes: usize,
        pe: usize,
        on: RawStream,
    ) -> Result<()> {
        call!(self.nvshmemx_getmem_on_stream(dst as _, src as _, bytes, pe as _, on.0 as _));
        Ok(())
    }

    unsafe fn signal(&self, signal: RawSignal, on: RawStream) -> Result<()> {
        let RawSignal { word, op, pe, put } = signal;
        // SAFETY: by the caller's promise. Copies to a mapped peer land in the stream's order.
        unsafe {
            if let Some(source) = self.signals.source_for_graph(op, || self.gpu.is_capturing(on))?
                && let Some(target) = self.peer_address(word, pe)
            {
                put.map_or(Ok(()), |(dst, src, bytes)| self.put(dst, src, bytes, pe, on))?;
                return self.gpu.copy(target, source, size_of::<u64>(), on);
            }
        }
        let ((value, op), word, pe, on) = (self.signals.encode(op)?, word as _, pe as _, on.0 as _);
        if let Some((dst, src, bytes)) = put {
            let (dst, src) = (dst as _, src as _);
            call!(self.nvshmemx_putmem_signal_on_stream(dst, src, bytes, word, value, op, pe, on));
        } else {
            call!(self.nvshmemx_signal_op_on_stream(word, value, op, pe, on));
        }
        Ok(())
    }

    unsafe fn quiet(&self, on: RawStream) -> Result<()> {
        call!(self.nvshmemx_quiet_on_stream(on.0 as _));
        Ok(())
    }

    unsafe fn barrier(&self, team: RawTeam, on: RawStream) -> Result<()> {
        team_call!(self.nvshmemx_barrier_on_stream(team.0 as _, on.0 as _))
    }

    unsafe fn broadcast(
        &self,
        team: RawTeam,
        dst: usize,
        src: usize,
        bytes: usize,
        root: usize,
        on: RawStream,
    ) -> Result<()> {
        let (team, dst, src, root, on) = (team.0 as _, dst as _, src as _, root as _, on.0 as _);
        team_call!(self.nvshmemx_broadcastmem_on_stream(team, dst, src, bytes, root, on))
    }

    unsafe fn all_gather(
        &self,
        team: RawTeam,
        dst: usize,
        src: usize,
        bytes: usize,
        on: RawStream,
    ) -> Result<()> {
        let (team, dst, src, on) = (team.0 as _, dst as _, src as _, on.0 as _);
        team_call!(self.nvshmemx_fcollectmem_on_stream(team, dst, src, bytes, on))
    }

    unsafe fn all_to_all(
        &self,
        team: RawTeam,
        dst: usize,
        src: usize,
        bytes: usize,
        on: RawStream,
    ) -> Result<()> {
        let (team, dst, src, on) = (team.0 as _, dst as _, src as _, on.0 as _);
        team_call!(self.nvshmemx_alltoallmem_on_stream(team, dst, src, bytes, on))
    }

    unsafe fn all_reduce(
        &self,
        team: RawTeam,
        dst: usize,
        src: usize,
        count: usize,
        (dtype, op): (DType, ReduceOp),
        on: RawStream,
    ) -> Result<()> {
        const CALL: &str = "NVSHMEM's reduction";
        self.refuse_time_slicing(CALL)?;
        let _current = self.gpu.enter()?;
        // SAFETY: these elements lie within the caller's buffers.
        let reduce = |at: usize, count| unsafe {
            let buffers = (dst + at, src + at);
            check(CALL, reductions::queue(self.found, team, buffers, count, (dtype, op), on)?)
        };
        let (width, most) = (dtype.size(), LARGEST_COLLECTIVE / dtype.size());
        let has_all_pes = call!(self.nvshmem_team_n_pes(team.0 as _)) as usize == self.n_pes;
        (0..count).step_by(most).try_for_each(|at| {
            let count = most.min(count - at);
            if has_all_pes && count.is_multiple_of(2) && count * width <= self.ll_threshold {
                // Odd counts use the team's own scratch.
                reduce(at * width, count - 1)?;
                return reduce((at + count - 1) * width, 1);
            }
            reduce(at * width, count)
        })
    }

    fn network_atomics(&mut self) -> Atomics {
        // An add that is refused does less harm than one that is lost.
        let atomics = match self.has_network() {
            Ok(true) => network::atomics(network::has_adapter("/dev".as_ref())),
            _ => Atomics::None,
        };
        self.signals.has_adds = atomics != Atomics::None;
        atomics
    }

    unsafe fn init_module(&mut self, module: RawModule, _: RawStream) -> Result<()> {
        // SAFETY: the caller vouches for the module.
        if unsafe { self.gpu.variable(module, c"nvshmemi_device_state_d") }?.is_none() {
            return Ok(());
        }
        let status = call!(self.nvshmemx_cumodule_init(module.0 as _));
        check("nvshmemx_cumodule_init", status).map_err(|error| Error::Invalid {
            operation: Operation::Kernel,
            reason: format!("{error}; build the module with NVSHMEM {}", self.found.version),
        })?;
        self.modules.push(module);
        Ok(())
    }

    fn finalize(&mut self) -> Result<()> {
        // A module that it has no record of cannot stand in the way of the shutdown.
        for module in std::mem::take(&mut self.modules) {
            call!(self.nvshmemx_cumodule_finalize(module.0 as _));
        }
        call!(self.nvshmemx_hostlib_finalize());
        Ok(())
    }
}
