//! The host's own access to device memory: short kernels on a private stream, through pinned memory.
//!
//! A copy engine's queue can be stuck behind a user's copy that follows a waiting kernel, so this uses
//! none. Each call leaves the stream idle.
//!
//! # Safety
//! For every unsafe function here: the memory that it names is allocated.

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use shmem_api::backend::Place;
use shmem_api::internal::{Poller, timeout};
use shmem_api::{Error, Operation, Result};

use super::{Context, CopyArgs};
use crate::vendor::RawStream;

const BOUNCE: usize = 4 << 20;

pub(crate) struct HostAccess {
    context: Arc<Context>,
    stream: Mutex<HostStream>,
    /// How long the stream's work may take, and whether to wait again after that.
    limit: Box<dyn Fn() -> (Duration, bool) + Send + Sync>,
}

struct HostStream {
    raw: RawStream,
    bounce: NonNull<u8>,
    /// Where kernels see the bounce buffer.
    address: usize,
    /// Set for good if a kernel may still be using the bounce buffer.
    broken: Option<Error>,
}

// SAFETY: the bounce buffer is this stream's alone, and is never freed.
unsafe impl Send for HostStream {}

impl HostAccess {
    pub fn new(
        context: Arc<Context>,
        limit: impl Fn() -> (Duration, bool) + Send + Sync + 'static,
    ) -> Result<Self> {
        // The spare bytes let a transfer have the same alignment on both sides.
        let (bounce, address) = context.driver.alloc_mapped(BOUNCE + 16)?;
        let raw = context.driver.create_stream(true)?;
        let stream = Mutex::new(HostStream { raw, bounce, address, broken: None });
        Ok(Self { context, stream, limit: Box::new(limit) })
    }

    /// Runs `work`, which queues on the host's stream, and waits for it.
    pub fn run(&self, work: impl FnOnce(RawStream) -> Result<()>) -> Result<()> {
        self.with_bounce(0, &[], &mut [], |stream, _| work(stream))
    }

    /// The same, with `input` placed in the bounce buffer at `skew` before, and `output` taken from there
    /// after. `work` also gets that address.
    pub fn with_bounce(
        &self,
        skew: usize,
        input: &[u8],
        output: &mut [u8],
        work: impl FnOnce(RawStream, usize) -> Result<()>,
    ) -> Result<()> {
        assert!(skew < 16 && input.len().max(output.len()) <= BOUNCE);
        let _open = self.context.open()?;
        let mut stream = self.stream.lock();
        stream.broken.clone().map_or(Ok(()), Err)?;
        let bounce = stream.bounce.as_ptr().wrapping_add(skew);
        // SAFETY: it fits, and the stream is idle, so no kernel is using the buffer.
        unsafe { bounce.copy_from_nonoverlapping(input.as_ptr(), input.len()) };

        let queued = work(stream.raw, stream.address + skew);
        // SAFETY: the stream is never destroyed.
        let is_idle = || Ok(unsafe { self.context.driver.is_idle(stream.raw) }?.then_some(()));
        let idle = loop {
            let (after, may_take_longer) = (self.limit)();
            match Poller::without_spinning().until(after, || Ok(()), is_idle) {
                Ok(None) if may_take_longer => {}
                Ok(None) => {
                    let waiting_for = "the GPU to run a transfer for the host".into();
                    break Err(timeout(self.context.rank, waiting_for, after));
                }
                idle => break idle.map(drop),
            }
        };
        stream.broken = idle.clone().err();
        queued.and(idle)?;
        // SAFETY: it fits, and the stream is idle again.
        unsafe { bounce.copy_to_nonoverlapping(output.as_mut_ptr(), output.len()) };
        Ok(())
    }

    /// The address that the host's transfers use for `place`, and the PE to relay to if it is unmapped.
    fn route(&self, place: Place) -> Result<(usize, Option<usize>)> {
        let unknown = || format!("it does not know {place:?}");
        match (self.context.address(place), place) {
            (Some(address), _) => Ok((address, None)),
            (None, Place::Heap { pe, offset }) => Ok((self.context.base + offset, Some(pe))),
            (None, _) => Err(self.context.unsupported(Operation::Copy, unknown())),
        }
    }

    fn chunk_len(&self, relay_to: Option<usize>) -> usize {
        if relay_to.is_some() { self.context.layout.relay.len() } else { BOUNCE }
    }

    pub unsafe fn clear(&self, address: usize, bytes: usize) -> Result<()> {
        // SAFETY: the bytes are allocated.
        self.run(|stream| unsafe { self.context.fill(address, bytes, 0, stream) })
    }

    pub unsafe fn write(&self, dst: Place, src: &[u8]) -> Result<()> {
        let (mut dst, relay_to) = self.route(dst)?;
        let relay = self.context.base + self.context.layout.relay.start;
        for chunk in src.chunks(self.chunk_len(relay_to)) {
            let near = if relay_to.is_some() { relay } else { dst };
            // SAFETY: the chunk fits the bounce buffer and the relay, and lies within the destination.
            self.with_bounce(near % 16, chunk, &mut [], |stream, bounce| unsafe {
                self.context.copy_rows(&CopyArgs::row(near, bounce, chunk.len()), stream)?;
                let Some(pe) = relay_to else { return Ok(()) };
                let library = self.context.library()?;
                library.put(dst, relay, chunk.len(), pe, stream)?;
                library.quiet(stream)
            })?;
            dst += chunk.len();
        }
        Ok(())
    }

    pub unsafe fn read(&self, dst: &mut [u8], src: Place) -> Result<()> {
        let (mut src, relay_to) = self.route(src)?;
        let relay = self.context.base + self.context.layout.relay.start;
        for chunk in dst.chunks_mut(self.chunk_len(relay_to)) {
            let (near, bytes) = (if relay_to.is_some() { relay } else { src }, chunk.len());
            // SAFETY: the chunk fits the bounce buffer and the relay, and lies within the source.
            self.with_bounce(near % 16, &[], chunk, |stream, bounce| unsafe {
                if let Some(pe) = relay_to {
                    self.context.library()?.get(relay, src, bytes, pe, stream)?;
                }
                self.context.copy_rows(&CopyArgs::row(bounce, near, bytes), stream)
            })?;
            src += bytes;
        }
        Ok(())
    }
}
