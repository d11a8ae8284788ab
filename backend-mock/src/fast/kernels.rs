//! Kernels on the fast engine. A launch runs its blocks in order on its stream's thread, and on another
//! thread for each further block that must be resident.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use shmem_api::backend::{Argument, Atomic, Code, Kernel, Module};
use shmem_api::host::Transport;
use shmem_api::internal::{Kernels, Poller, Prepared, Wire, atomic_on};
use shmem_api::{AtomicOp, Error, Grid, Result, Support};

use super::segment::Segment;
use super::{NAME, SharedMemory, racy};
use crate::runner::{
    self, Awaited, Condition, Flavour, Heaps, Host, Launch, Move, Origin, Request, STACK_BYTES,
    Wait,
};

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
        sync_count: &dyn Fn(usize) -> Result<usize>,
    ) -> Result<Arc<dyn Prepared>> {
        let bases = (0..self.n_pes()).map(|pe| self.base(pe).unwrap_or(0)).collect();
        let heaps =
            Heaps::new(self.rank(), self.neighbourhood.host.clone(), bases, self.segment.stride);
        let launch = Launch::new(kernel, grid, arguments, heaps)?;
        let counts = launch.heaps.teams.keys().map(|&slot| Ok((slot, sync_count(slot)?)));
        let sync_counts = counts.collect::<Result<_>>()?;
        Ok(Arc::new(FastLaunch { launch, segment: self.segment.clone(), sync_counts }))
    }
}

struct FastLaunch {
    launch: Launch,
    segment: Arc<Segment>,
    /// By a team's slot: the offset of the word that counts the syncs that a member has entered.
    sync_counts: BTreeMap<usize, usize>,
}

impl Prepared for FastLaunch {
    unsafe fn run(&self, world: &(dyn Wire + Sync)) -> Result<()> {
        let (Self { launch, segment, sync_counts }, failure) = (self, &OnceLock::new());
        let (started, resident) = (&AtomicU64::new(0), launch.resident_blocks());
        let work = move || {
            let (block, stuck_since) = (0, None);
            let mut worker = Worker {
                launch,
                segment,
                sync_counts,
                world,
                failure,
                started,
                block,
                stuck_since,
            };
            // SAFETY: the caller vouches for the kernel, and for its memory until this returns.
            unsafe { launch.run(&mut worker) }
        };
        thread::scope(|scope| {
            let spawned = (1..resident).try_for_each(|_| {
                thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work).map(drop)
            });
            if let Err(error) = spawned {
                let message = format!("{error}; launch fewer blocks than {resident}");
                failure.get_or_init(|| Error::Vendor { call: "starting a block", message });
            }
            work();
        });
        failure.get().cloned().map_or(Ok(()), Err)
    }
}

struct Worker<'a> {
    launch: &'a Launch,
    segment: &'a Segment,
    sync_counts: &'a BTreeMap<usize, usize>,
    world: &'a (dyn Wire + Sync),
    /// The launch's first error, which ends its other workers too.
    failure: &'a OnceLock<Error>,
    /// How many of its blocks the workers have taken.
    started: &'a AtomicU64,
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
        let poller = match self.launch.resident_blocks() > 1 {
            true => Poller::without_spinning(),
            false => self.world.polling().0,
        };
        Ok(poller.until(limit, || self.health(), || Ok(is_over().then_some(())))?.is_some())
    }

    #[cold]
    fn timed_out(&self, Wait { awaited, line, .. }: Wait) -> Error {
        let (what, missing) = match awaited {
            Awaited::Word(is) => (
                format!("the word at heap offset {:#x} becoming {is}", is.offset),
                Vec::from_iter(is.from),
            ),
            Awaited::Members { slot, count } => {
                ("a sync or barrier".into(), self.missing(slot, count).collect())
            }
        };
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

    fn copy(&self, Move { local, pe, offset, bytes, .. }: Move, is_get: bool) {
        let (near, far) =
            (ptr::with_exposed_provenance_mut(local), self.segment.address(pe, offset));
        let (dst, src) = if is_get { (near, far) } else { (far, near) };
        if dst != src {
            // SAFETY: the launch vouches for its side, and the runner has checked that the other lies in
            // a heap, and that they are disjoint.
            unsafe { racy::copy(dst, src, bytes) }
        }
    }

    fn sync_count(&self, slot: usize, pe: usize) -> &AtomicU64 {
        // SAFETY: the PE is a member, and the word lies in the team's slot.
        unsafe { self.segment.word(pe, self.sync_counts[&slot]) }
    }

    fn missing(&self, slot: usize, count: u64) -> impl Iterator<Item = usize> {
        let members = self.launch.heaps.teams[&slot].iter().copied();
        members.filter(move |&pe| self.sync_count(slot, pe).load(Acquire) < count)
    }

    /// The word's value, if it meets the condition.
    fn test(&self, is: Condition) -> Option<u64> {
        let fetch = atomic_on(self.launch.heaps.rank, is.offset, is.width, AtomicOp::Fetch);
        Some(self.atomic(fetch)).filter(|&value| is.holds(value))
    }
}

impl Host for Worker<'_> {
    fn next_block(&mut self) -> Option<u64> {
        self.block =
            Some(self.started.fetch_add(1, Relaxed)).filter(|&next| next < self.launch.blocks())?;
        self.or_stop(self.health().map(|()| self.block))
    }

    fn perform(&mut self, _: u16, request: Request, _: Origin) -> Option<u64> {
        self.or_stop(self.health())?;
        let me = self.launch.heaps.rank;
        match request {
            Request::Put(put, signal) => {
                self.copy(put, false);
                return Some(signal.map_or(0, |signal| self.atomic(signal)));
            }
            Request::Get(get) => self.copy(get, true),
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
            Request::Signal(atomic)
            | Request::ReadySignal(atomic)
            | Request::Atomic(atomic)
            | Request::FetchingAtomic(atomic) => {
                return Some(self.atomic(atomic));
            }
            Request::Fence => fence(Release),
            Request::Quiet => fence(SeqCst),
            Request::Arrive { slot, .. } => {
                return Some(self.sync_count(slot, me).fetch_add(1, SeqCst) + 1);
            }
            Request::Test(condition) => return Some(self.test(condition).is_some().into()),
            Request::Pause => thread::yield_now(),
        }
        Some(0)
    }

    fn wait(&mut self, waits: &mut [Wait], is_idle: bool) -> Option<()> {
        let timeout = self.world.polling().1;
        let left =
            timeout.saturating_sub(self.stuck_since.map_or(Duration::ZERO, |it| it.elapsed()));
        let is_any_over = || {
            for wait in waits.iter_mut() {
                wait.found = match wait.awaited {
                    Awaited::Word(condition) => self.test(condition),
                    Awaited::Members { slot, count } => {
                        self.missing(slot, count).next().is_none().then_some(0)
                    }
                };
            }
            waits.iter().any(|wait| wait.found.is_some())
        };
        if self.or_stop(self.until(if is_idle { left } else { Duration::ZERO }, is_any_over))? {
            self.stuck_since = None;
        } else if is_idle || left.is_zero() {
            return self.or_stop(Err(self.timed_out(waits[0])));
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
