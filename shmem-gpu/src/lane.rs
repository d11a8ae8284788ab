//! The host's own access to device memory: short kernels on a private stream, through pinned memory.
//!
//! A copy engine's queue can be stuck behind a user's copy that follows a waiting kernel, so the lane
//! uses none. Each call leaves the lane idle.
//!
//! # Safety
//! For every unsafe function here: the memory that it names is allocated.

use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};

use bytemuck::{Zeroable, bytes_of_mut};
use shmem_api::backend::{Atomic, Place, SignalUpdate, Wait};
use shmem_api::internal::{LastCall, Poller, Wire, scan_signals};
use shmem_api::{Error, Operation, Result};

use crate::gpu::Gpu;
use crate::layout::LAST_CALL;
use crate::one_sided::Fetch;
use crate::{Driver, RawStream};

const BOUNCE: usize = 4 << 20;
/// Noting a wait costs a kernel, so a shorter one goes without.
const NOTEWORTHY: Duration = Duration::from_millis(1);

pub(crate) struct Lane {
    stream: RawStream,
    bounce: NonNull<u8>,
    /// Where kernels see the bounce buffer.
    address: usize,
    /// Set for good if a kernel may still be using the bounce buffer.
    broken: Option<Error>,
}

// SAFETY: the bounce buffer is the lane's alone, and is never freed.
unsafe impl Send for Lane {}

impl Lane {
    pub fn new(driver: &dyn Driver) -> Result<Self> {
        // The spare bytes let a transfer have the same alignment on both sides.
        let (bounce, address) = driver.alloc_mapped(BOUNCE + 16)?;
        Ok(Self { stream: driver.create_stream(true)?, bounce, address, broken: None })
    }
}

impl Gpu {
    /// Runs `work`, which queues on the lane's stream, and waits for it.
    pub fn on_lane(&self, work: impl FnOnce(RawStream) -> Result<()>) -> Result<()> {
        self.with_bounce(0, &[], &mut [], |stream, _| work(stream))
    }

    /// The same, with `input` placed in the bounce buffer at `skew` before, and `output` taken from there
    /// after. `work` also gets that address.
    fn with_bounce(
        &self,
        skew: usize,
        input: &[u8],
        output: &mut [u8],
        work: impl FnOnce(RawStream, usize) -> Result<()>,
    ) -> Result<()> {
        assert!(skew < 16 && input.len().max(output.len()) <= BOUNCE);
        let _open = self.open()?;
        let mut lane = self.lane.lock();
        lane.broken.clone().map_or(Ok(()), Err)?;
        // SAFETY: it fits, and the lane is idle, so no kernel is using the buffer.
        unsafe {
            ptr::copy_nonoverlapping(input.as_ptr(), lane.bounce.as_ptr().add(skew), input.len())
        };

        let queued = work(lane.stream, lane.address + skew);
        // SAFETY: the lane's stream is never destroyed.
        let is_idle = || Ok(unsafe { self.driver.is_idle(lane.stream) }?.then_some(()));
        let idle = loop {
            let (after, is_patient) = self.lane_limit();
            match Poller::without_spinning().until(after, || Ok(()), is_idle) {
                Ok(None) if is_patient => {}
                Ok(None) => {
                    break Err(Error::Timeout {
                        pe: self.rank,
                        waiting_for: "the GPU to run a transfer for the host".into(),
                        missing: Vec::new(),
                        last_calls: String::new(),
                        after,
                    });
                }
                idle => break idle.map(drop),
            }
        };
        lane.broken = idle.clone().err();
        queued.and(idle)?;
        // SAFETY: it fits, and the lane is idle again.
        unsafe {
            ptr::copy_nonoverlapping(
                lane.bounce.as_ptr().add(skew),
                output.as_mut_ptr(),
                output.len(),
            )
        };
        Ok(())
    }

    /// The address that the host's transfers use for `place`, and the PE to relay to if it is unmapped.
    fn route(&self, place: Place) -> Result<(usize, Option<usize>)> {
        match (self.address(place), place) {
            (Some(address), _) => Ok((address, None)),
            (None, Place::Heap { pe, offset }) => Ok((self.base + offset, Some(pe))),
            (None, _) => {
                Err(self.unsupported(Operation::Copy, format!("it does not know {place:?}")))
            }
        }
    }

    fn chunk_len(&self, relay_to: Option<usize>) -> usize {
        if relay_to.is_some() { self.layout.relay.len() } else { BOUNCE }
    }

    pub unsafe fn write(&self, dst: Place, src: &[u8]) -> Result<()> {
        let (mut dst, relay_to) = self.route(dst)?;
        let relay = self.base + self.layout.relay.start;
        for chunk in src.chunks(self.chunk_len(relay_to)) {
            let near = if relay_to.is_some() { relay } else { dst };
            // SAFETY: the chunk fits the bounce buffer and the relay, and lies within the destination.
            self.with_bounce(near % 16, chunk, &mut [], |stream, bounce| unsafe {
                self.copy_by_kernel(near, bounce, chunk.len(), stream)?;
                let Some(pe) = relay_to else { return Ok(()) };
                let library = self.library()?;
                library.put(dst, relay, chunk.len(), pe, stream)?;
                library.quiet(stream)
            })?;
            dst += chunk.len();
        }
        Ok(())
    }

    pub unsafe fn read(&self, dst: &mut [u8], src: Place) -> Result<()> {
        let (mut src, relay_to) = self.route(src)?;
        let relay = self.base + self.layout.relay.start;
        for chunk in dst.chunks_mut(self.chunk_len(relay_to)) {
            let (near, bytes) = (if relay_to.is_some() { relay } else { src }, chunk.len());
            // SAFETY: the chunk fits the bounce buffer and the relay, and lies within the source.
            self.with_bounce(near % 16, &[], chunk, |stream, bounce| unsafe {
                if let Some(pe) = relay_to {
                    self.library()?.get(relay, src, bytes, pe, stream)?;
                }
                self.copy_by_kernel(bounce, near, bytes, stream)
            })?;
            src += bytes;
        }
        Ok(())
    }

    pub unsafe fn atomic_now(&self, atomic: &Atomic) -> Result<u64> {
        let mut old = [0; 8];
        // SAFETY: the word is allocated, and the result fits the bounce buffer.
        self.with_bounce(0, &[], &mut old[..atomic.width], |stream, bounce| unsafe {
            self.atomic(atomic, Fetch::ForHost(bounce), stream)
        })?;
        // The kernel does nothing in a world that has failed.
        self.status().map(|()| u64::from_le_bytes(old))
    }

    pub unsafe fn signal_now(&self, update: &SignalUpdate) -> Result<()> {
        // SAFETY: the signal is allocated.
        self.on_lane(|stream| unsafe {
            self.signal(update, stream).and_then(|()| self.quiet(stream))
        })?;
        self.status()
    }

    pub unsafe fn wait_now(&self, wait: &Wait, limit: Duration) -> Result<Option<(usize, u64)>> {
        let (mut values, mut first_unmet) = (vec![0_u64; wait.count], 0);
        let signals = Place::Heap { pe: self.rank, offset: wait.offset };
        let start = Instant::now();
        let note = || match start.elapsed() > NOTEWORTHY {
            true => self.note_call(&LastCall::wait(wait)),
            false => Ok(()),
        };
        let woken = Poller::without_spinning().until(
            limit,
            || self.health().and_then(|()| note()),
            || {
                // SAFETY: the signals are allocated.
                unsafe { self.read(bytemuck::cast_slice_mut(&mut values), signals) }?;
                scan_signals(wait, &mut first_unmet, |index| Ok(values[index]))
            },
        )?;
        if woken.is_none() && limit >= self.timeout {
            return Err(Error::Timeout {
                pe: self.rank,
                waiting_for: wait.to_string(),
                missing: Vec::new(),
                last_calls: self.describe_last_calls(&[], &self.everyone()),
                after: limit,
            });
        }
        if woken.is_some() && self.routes().has_remote_gpus {
            // SAFETY: the lane's stream is live.
            self.on_lane(|stream| unsafe { self.acquire_from_network(stream) })?;
        }
        // A program that polls with `test` must hear of a failure too.
        if woken.is_none() { self.health().map(|()| None) } else { Ok(woken) }
    }
}

impl Wire for Gpu {
    fn rank(&self) -> usize {
        self.rank
    }

    fn polling(&self) -> (Poller, Duration) {
        (Poller::without_spinning(), self.timeout)
    }

    fn health(&self) -> Result<()> {
        Gpu::health(self).and_then(|()| self.check_nobody_is_left_behind())
    }

    unsafe fn post(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.write(Place::Heap { pe: self.rank, offset }, bytes) }
    }

    unsafe fn publish(&self, offset: usize, word: u64) -> Result<()> {
        // SAFETY: the caller's promise is the same. Earlier posts have landed, and words are not torn.
        unsafe { self.post(offset, &word.to_le_bytes()) }
    }

    unsafe fn peek(&self, pe: usize, offset: usize) -> Result<u64> {
        let mut word = [0; 8];
        // SAFETY: the caller's promise is the same.
        unsafe { self.fetch(pe, offset, &mut word) }.map(|()| u64::from_le_bytes(word))
    }

    unsafe fn fetch(&self, pe: usize, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.read(bytes, Place::Heap { pe, offset }) }
    }

    fn note(&self, call: &LastCall) -> Result<()> {
        self.note_call(call)
    }

    fn last_call(&self, pe: usize) -> Result<LastCall> {
        let mut call = LastCall::zeroed();
        if pe < self.bases.len() {
            // SAFETY: the PE exists, and the note lies in its control block.
            unsafe { self.fetch(pe, LAST_CALL, bytes_of_mut(&mut call)) }?;
        }
        Ok(call)
    }

    fn last_calls(&self, missing: &[usize], pes: &[usize]) -> String {
        self.describe_last_calls(missing, pes)
    }
}
