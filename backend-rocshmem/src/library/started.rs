//! rocSHMEM, started: each call translated, and kept from the cases that it gets wrong.
//!
//! Its host-side transfers, atomics and collectives abort or never return on some transport, so data
//! moves only through the calls that queue a kernel on a stream.

use std::ffi::c_int;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use shmem_api::{DType, Error, Operation, ReduceOp, Result, SignalOp};
use shmem_gpu::internal::{
    CollectiveLimits, Driver, Library, LibraryFacts, Loader, RawModule, RawSignal, RawStream,
    RawTeam, Strided,
};
use shmem_platform::internal::search::root_cause;

use super::loaded::Loaded;
use super::reductions;
use super::variables::RESERVE;
use crate::error::unsupported;
use crate::hip::gpu::Gpu;
use crate::sys::rocshmem::*;

/// A stream call takes its block size from its bytes as an `int`, so 0 and 2 GiB launch nothing.
const LARGEST: usize = 1 << 30;
const WORD: usize = size_of::<u64>();

pub struct Started {
    found: &'static Loaded,
    gpu: Arc<Gpu>,
    rank: usize,
    n_pes: usize,
    world: RawTeam,
    /// The most of the heap that our allocations and their padding can have taken.
    used: usize,
    /// Two symmetric words for each PE, which nobody reads.
    scratch: usize,
}

/// Calls rocSHMEM with the device current.
macro_rules! call {
    ($self:ident.$function:ident($($argument:expr),* $(,)?)) => {{
        let _current = $self.gpu.enter()?;
        // SAFETY: the library is started, one thread is in it, and the callers of `Library`'s
        // unsafe methods vouch for the ranks, handles and addresses.
        unsafe { ($self.found.api.$function)($($argument),*) }
    }};
}

/// Makes a call that launches a kernel.
macro_rules! queue {
    ($self:ident.$function:ident($($argument:expr),* $(,)?)) => {
        $self.launch(stringify!($function), || {
            // SAFETY: as for `call!`.
            unsafe { ($self.found.api.$function)($($argument as _),*) }
        })
    };
}

pub fn check(call: &'static str, status: c_int) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    let message = format!("status {status}; ROCSHMEM_DEBUG_LEVEL=info shows more");
    Err(Error::Vendor { call, message })
}

/// Calls `each` with the offset and length of every piece that one stream call can take.
fn in_pieces(bytes: usize, each: impl Fn(usize, usize) -> Result<()>) -> Result<()> {
    (0..bytes).step_by(LARGEST).try_for_each(|at| each(at, LARGEST.min(bytes - at)))
}

impl Started {
    /// Takes over a library that has just been started. Collective.
    ///
    /// # Safety
    /// rocSHMEM is started on this GPU with this rank and size, and nothing else uses it.
    pub unsafe fn new(
        found: &'static Loaded,
        gpu: Arc<Gpu>,
        (rank, n_pes): (usize, usize),
    ) -> Result<Self> {
        // SAFETY: the start is over.
        let world = RawTeam(unsafe { found.world() } as isize);
        let mut library = Self { found, gpu, rank, n_pes, world, used: 0, scratch: 0 };
        library.scratch = library.malloc(2 * n_pes * WORD, WORD)?.ok_or_else(|| Error::Vendor {
            call: "rocshmem_align",
            message: "the heap is full from the start; raise SHMEM_SYMMETRIC_SIZE".into(),
        })?;
        Ok(library)
    }

    /// rocSHMEM does not check its launches, but HIP remembers how the thread's last one went.
    fn launch<T>(&self, call: &'static str, queue: impl FnOnce() -> T) -> Result<T> {
        let (_current, hip) = (self.gpu.enter()?, self.gpu.hip);
        // SAFETY: it reads and clears a status of this thread.
        let take_status = || unsafe { (hip.api.hipGetLastError)() };
        take_status();
        let result = queue();
        hip.check(call, take_status()).map(|()| result)
    }
}

impl Library for Started {
    fn facts(&self) -> LibraryFacts {
        let Self { rank, n_pes, .. } = *self;
        let (name, version) = (crate::error::NAME, self.found.release());
        LibraryFacts { name, version, rank, n_pes, is_time_sliced: false, has_fixed_heap: true }
    }

    fn headroom(&self, _free: usize) -> usize {
        self.found.limits.heap.saturating_sub(self.used + RESERVE)
    }

    fn malloc(&mut self, bytes: usize, align: usize) -> Result<Option<usize>> {
        // It refuses an alignment below a pointer's.
        let align = align.max(WORD);
        let address = call!(self.rocshmem_align(align, bytes)) as usize;
        if address != 0 {
            self.used += bytes + align;
        }
        Ok((address != 0).then_some(address))
    }

    unsafe fn peer_address(&self, address: usize, pe: usize) -> Option<usize> {
        // RO and GDA give null for a PE's own heap too, when they do not use IPC.
        if pe == self.rank {
            return Some(address);
        }
        let _current = self.gpu.enter().ok()?;
        // SAFETY: the caller vouches for the address and the rank.
        let mapped = unsafe { (self.found.api.rocshmem_ptr)(address as _, pe as _) };
        (!mapped.is_null()).then_some(mapped as usize)
    }

    fn host_barrier(&self) -> Result<()> {
        call!(self.rocshmem_barrier_all());
        Ok(())
    }

    fn world(&self) -> RawTeam {
        self.world
    }

    /// Its all-to-all and its reductions take world ranks for team ranks, and then hang or overrun
    /// their scratch. In a larger team a reduction fails, and the stream call hides that.
    fn has_collectives_for(&self, members: &[usize]) -> bool {
        members.len() <= 128 && members.iter().copied().eq(0..members.len())
    }

    fn limits(&self, size: usize) -> CollectiveLimits {
        let reduces = reductions::are_right(self.found.minor, size, self.n_pes);
        CollectiveLimits { all_gather: 0, all_to_all: LARGEST, reduces }
    }

    unsafe fn split(&mut self, parent: RawTeam, ranks: Strided) -> Result<Option<RawTeam>> {
        let Strided { start, stride, size } = ranks;
        let mut team = null_mut();
        let (parent, start, stride, size) = (parent.0 as _, start as _, stride as _, size as _);
        let (config, made) = (null(), &mut team);
        let status =
            call!(self.rocshmem_team_split_strided(parent, start, stride, size, config, 0, made));
        // The start raised the limit on teams above ours. Other PEs may not fail, so this is fatal.
        check("rocshmem_team_split_strided", status)?;
        Ok((!team.is_null()).then_some(RawTeam(team as isize)))
    }

    unsafe fn put(
        &self,
        dst: usize,
        src: usize,
        bytes: usize,
        pe: usize,
        on: RawStream,
    ) -> Result<()> {
        in_pieces(bytes, |at, bytes| {
            queue!(self.rocshmem_putmem_on_stream(dst + at, src + at, bytes, pe, on.0))
        })
    }

    unsafe fn get(
        &self,
        dst: usize,
        src: usize,
        bytes: usize,
        pe: usize,
        on: RawStream,
    ) -> Result<()> {
        in_pieces(bytes, |at, bytes| {
            queue!(self.rocshmem_getmem_on_stream(dst + at, src + at, bytes, pe, on.0))
        })
    }

    unsafe fn signal(&self, signal: RawSignal, on: RawStream) -> Result<()> {
        let RawSignal { word, op, pe, put } = signal;
        // Over GDA, its own put-with-signal to a PE of this host copies only one thread's share.
        if let Some((dst, src, bytes)) = put {
            // SAFETY: the caller's promise is the same.
            unsafe { self.put(dst, src, bytes, pe, on).and_then(|()| self.quiet(on)) }?;
        }
        let (value, op) = match op {
            SignalOp::Set(value) => (value, ROCSHMEM_SIGNAL_SET),
            SignalOp::Add(value) => (value, ROCSHMEM_SIGNAL_ADD),
            _ => {
                let message = format!("rocSHMEM has no {op:?}");
                return Err(Error::Vendor { call: "signalling", message });
            }
        };
        // It has no signal without a put.
        let (dst, src) = (self.scratch, self.scratch + WORD);
        queue!(self.rocshmem_putmem_signal_on_stream(dst, src, WORD, word, value, op, pe, on.0))
    }

    unsafe fn quiet(&self, on: RawStream) -> Result<()> {
        queue!(self.rocshmem_quiet_on_stream(on.0))
    }

    unsafe fn barrier(&self, team: RawTeam, on: RawStream) -> Result<()> {
        if team == self.world {
            return queue!(self.rocshmem_barrier_all_on_stream(on.0));
        }
        // SAFETY: the caller vouches for the handles, and each half of the scratch has a word for every PE.
        unsafe {
            if let Ok(barrier) = &self.found.optional.rocshmem_barrier_on_stream {
                return self
                    .launch("rocshmem_barrier_on_stream", || barrier(team.0 as _, on.0 as _));
            }
            // No member leaves an all-to-all before every other has entered it.
            self.quiet(on)?;
            self.all_to_all(team, self.scratch, self.scratch + self.n_pes * WORD, WORD, on)
        }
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
        in_pieces(bytes, |at, bytes| {
            let (dst, src) = (dst + at, src + at);
            queue!(self.rocshmem_broadcastmem_on_stream(team.0, dst, src, bytes, root, on.0))
        })?;
        // Some releases leave the root's own destination alone.
        // Its teams start at PE 0, so their ranks are the world's.
        if root == self.rank {
            // SAFETY: these are the caller's buffers.
            unsafe { self.gpu.copy(dst, src, bytes, on) }?;
        }
        Ok(())
    }

    unsafe fn all_to_all(
        &self,
        team: RawTeam,
        dst: usize,
        src: usize,
        bytes: usize,
        on: RawStream,
    ) -> Result<()> {
        queue!(self.rocshmem_alltoallmem_on_stream(team.0, dst, src, bytes, on.0))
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
        const CALL: &str = "rocSHMEM's reduction";
        in_pieces(count * dtype.size(), |at, bytes| {
            let (buffers, count) = ((dst + at, src + at), bytes / dtype.size());
            // SAFETY: these elements lie within the caller's buffers.
            let queue =
                || unsafe { reductions::queue(self.found, team, buffers, count, (dtype, op), on) };
            check(CALL, self.launch(CALL, queue)??)
        })
    }

    unsafe fn init_module(&mut self, module: RawModule, on: RawStream) -> Result<()> {
        // SAFETY: the caller vouches for the module.
        if unsafe { self.gpu.variable(module, c"ROCSHMEM_CTX_DEFAULT") }?.is_none() {
            return Ok(());
        }
        let (operation, version) = (Operation::Kernel, &self.found.version);
        let init = self.found.optional.rocshmem_hipmodule_init.as_ref().map_err(|why| {
            let reason = format!("rocSHMEM {version} takes no modules ({})", root_cause(why));
            unsupported(operation, reason)
        })?;
        let _current = self.gpu.enter()?;
        // SAFETY: the library is started, and the caller vouches for the handles.
        let status = unsafe { init(module.0 as _, on.0 as _) };
        check("rocshmem_hipmodule_init", status).map_err(|error| Error::Invalid {
            operation,
            reason: format!("{error}; build the module with the bitcode of rocSHMEM {version}"),
        })
    }

    fn finalize(&mut self) -> Result<()> {
        call!(self.rocshmem_finalize());
        Ok(())
    }
}
