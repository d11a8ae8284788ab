//! Kernels on the fast engine. A launch runs its blocks in order on its stream's thread, or, if it is
//! cooperative, each on a thread of its own.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::fence;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use shmem_api::backend::{Argument, Atomic, Code, Kernel, Module, Transfer};
use shmem_api::host::Transport;
use shmem_api::internal::{Kernels, Poller, Prepared, Wire, atomic_on};
use shmem_api::{AtomicOp, Error, Grid, Result, Support};

use super::segment::Segment;
use super::{NAME, SharedMemory, racy};
use crate::runner::{self, Flavour, Heaps, Host, Launch, Origin, Request, STACK_BYTES, WordWait};

impl Kernels for SharedMemory {
    fn support(&self) -> Support {
        runner::support()
    }

    unsafe fn load(&self, code: &Code) -> Result<Arc<dyn Module>> {
        // SAFETY: the caller's promise is the same.
        unsafe { runner::load(NAME, Flavour::Fast, &self.cache, code) }
    }

    fn prepare(
        &self,
        kernel: &Arc<dyn Kernel>,
        grid: &Grid,
        arguments: &[Argument],
    ) -> Result<Arc<dyn Prepared>> {
        let bases = (0..self.n_pes()).map(|pe| self.base(pe).unwrap_or(0)).collect();
        let heaps = Heaps { rank: self.rank(), bases, capacity: self.segment.stride };
        let launch = Launch::new(kernel, grid, arguments, heaps)?;
        Ok(Arc::new(FastLaunch { launch, segment: self.segment.clone() }))
    }
}

struct FastLaunch {
    launch: Launch,
    segment: Arc<Segment>,
}

impl Prepared for FastLaunch {
    unsafe fn run(&self, world: &(dyn Wire + Sync)) -> Result<()> {
        let (Self { launch, segment }, failure) = (self, &OnceLock::new());
        let work = move |blocks| {
            let mut worker =
                Worker { launch, segment, world, failure, blocks, block: 0, stuck_since: None };
            // SAFETY: the caller vouches for the kernel, and for its memory until this returns.
            unsafe { launch.run(&mut worker) }
        };
        if launch.grid.is_cooperative() {
            thread::scope(|scope| {
                let spawned = (1..launch.blocks()).try_for_each(|block| {
                    let builder = thread::Builder::new().stack_size(STACK_BYTES);
                    builder.spawn_scoped(scope, move || work(block..block + 1)).map(drop)
                });
                if let Err(error) = spawned {
                    let message = format!("{error}; launch fewer blocks than {}", launch.blocks());
                    failure.get_or_init(|| Error::Vendor { call: "starting a block", message });
                }
                work(0..1);
            });
        } else {
            work(0..launch.blocks());
        }
        failure.get().cloned().map_or(Ok(()), Err)
    }
}

struct Worker<'a> {
    launch: &'a Launch,
    segment: &'a Segment,
    world: &'a (dyn Wire + Sync),
    /// The launch's first error, which ends its other workers too.
    failure: &'a OnceLock<Error>,
    blocks: Range<u64>,
    block: u64,
    /// Since when some of the block's threads have been waiting, with none getting on.
    stuck_since: Option<Instant>,
}

impl Worker<'_> {
    fn health(&self) -> Result<()> {
        self.failure.get().map_or_else(|| self.world.health(), |error| Err(error.clone()))
    }

    fn or_stop<T>(&self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.failure.set(error)).ok()
    }

    fn until(&self, limit: Duration, mut is_over: impl FnMut() -> bool) -> Result<bool> {
        // Many blocks share each core.
        let poller = match self.launch.grid.is_cooperative() {
            true => Poller::without_spinning(),
            false => self.world.polling().0,
        };
        Ok(poller.until(limit, || self.health(), || Ok(is_over().then_some(())))?.is_some())
    }

    #[cold]
    fn timed_out(&self, what: String, line: Origin, missing: Vec<usize>) -> Error {
        let line = Some(self.launch.kernel.line(line));
        let waiting_for = format!("{what}, in {}", self.launch.name_place(self.block, line));
        self.world.explain_timeout(self.segment.n_pes, waiting_for, missing)
    }

    /// Works on whole words, as every other access to the heap does.
    fn atomic(&self, Atomic { pe, offset, width, op, .. }: Atomic) -> u64 {
        // SAFETY: the runner has checked the PE and the offset, and a heap is made of whole words.
        let word = unsafe { self.segment.word(pe, offset / 8 * 8) };
        let (shift, mask) = (offset % 8 * 8, u64::MAX >> (64 - 8 * width));
        let change =
            |old: u64| old & !(mask << shift) | (op.apply(old >> shift & mask) & mask) << shift;
        let (Ok(old) | Err(old)) =
            word.fetch_update(SeqCst, SeqCst, |old| (op != AtomicOp::Fetch).then(|| change(old)));
        old >> shift & mask
    }

    fn copy(&self, to: usize, from: usize, Transfer { dst, src, bytes, .. }: Transfer) {
        if (to, dst) != (from, src) {
            let (dst, src) = (self.segment.address(to, dst), self.segment.address(from, src));
            // SAFETY: the runner has checked that both sides lie in heaps, and are equal or disjoint.
            unsafe { racy::copy(dst, src, bytes) }
        }
    }

    fn sync(&self, line: Origin) -> Result<()> {
        let entered = self.segment.kernel_syncs(self.world.rank()).fetch_add(1, SeqCst) + 1;
        let mut missing = Vec::from_iter(0..self.segment.n_pes);
        let have_arrived = || {
            missing.retain(|&pe| self.segment.kernel_syncs(pe).load(Acquire) < entered);
            missing.is_empty()
        };
        match self.until(self.world.polling().1, have_arrived)? {
            true => Ok(()),
            false => Err(self.timed_out("a sync or barrier".into(), line, missing)),
        }
    }
}

impl Host for Worker<'_> {
    fn next_block(&mut self) -> Option<u64> {
        self.block = self.blocks.next()?;
        self.or_stop(self.health().map(|()| self.block))
    }

    fn perform(&mut self, request: Request, line: Origin) -> Option<u64> {
        self.or_stop(self.health())?;
        let me = self.launch.heaps.rank;
        match request {
            Request::Put(put, signal) => {
                self.copy(put.pe, me, put);
                return Some(signal.map_or(0, |signal| self.atomic(signal)));
            }
            Request::Get(get) | Request::GetNbi(get) => self.copy(me, get.pe, get),
            Request::PutValue(put, value) => {
                let dst = self.segment.address(put.pe, put.dst);
                // SAFETY: the runner has checked that the value lies in a heap.
                unsafe { racy::store(dst, &value.to_le_bytes()[..put.bytes]) }
            }
            Request::GetValue(get) => {
                let mut value = [0; 8];
                // SAFETY: the runner has checked that the value lies in a heap.
                unsafe {
                    racy::load(&mut value[..get.bytes], self.segment.address(get.pe, get.src))
                }
                return Some(u64::from_le_bytes(value));
            }
            Request::Signal(atomic) | Request::Atomic(atomic) | Request::FetchingAtomic(atomic) => {
                return Some(self.atomic(atomic));
            }
            Request::Fence => fence(Release),
            Request::Quiet => fence(SeqCst),
            Request::Sync => self.or_stop(self.sync(line))?,
            Request::Pause => thread::yield_now(),
        }
        Some(0)
    }

    fn wait(&mut self, waits: &mut [WordWait], is_idle: bool) -> Option<()> {
        let (me, timeout) = (self.launch.heaps.rank, self.world.polling().1);
        let left =
            timeout.saturating_sub(self.stuck_since.map_or(Duration::ZERO, |it| it.elapsed()));
        let is_any_over = || {
            for wait in waits.iter_mut() {
                let fetch = atomic_on(me, wait.offset, wait.width, AtomicOp::Fetch);
                wait.found = Some(self.atomic(fetch)).filter(|&value| wait.cmp.holds(value));
            }
            waits.iter().any(|wait| wait.found.is_some())
        };
        if self.or_stop(self.until(if is_idle { left } else { Duration::ZERO }, is_any_over))? {
            self.stuck_since = None;
        } else if is_idle || left.is_zero() {
            let WordWait { offset, cmp, line, .. } = waits[0];
            let what = format!("the word at heap offset {offset:#x} becoming {cmp}");
            return self.or_stop(Err(self.timed_out(what, line, Vec::new())));
        } else {
            self.stuck_since.get_or_insert_with(Instant::now);
        }
        Some(())
    }

    fn refuse(&mut self, mistake: String, line: Origin) {
        let line = Some(self.launch.kernel.line(line));
        self.failure.get_or_init(|| self.launch.refusal(self.block, line, &mistake));
    }
}
