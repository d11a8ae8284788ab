//! When a stream ran each call of a trace. Our kernels write the device's clock to host memory, which costs the host
//! no call of the driver. Work that is not ours gets an empty kernel of ours before and after it.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use parking_lot::Mutex;
use shmem_api::internal::Poller;
use shmem_api::{Error, Result};

use super::clock::DeviceClock;
use super::{Context, HostAccess};
use crate::kernels::Stamp;
use crate::vendor::{Driver, RawStream};

/// More than the calls that a trace lets wait for their times.
const SLOTS: usize = 1 << 15;
/// How often the start reads the device's clock. A host that loses its core spoils a reading.
const READINGS: usize = 16;
/// How long it watches for each. A shared GPU can take some time slices.
const WATCH_FOR: Duration = Duration::from_millis(50);

/// The call that a thread is queueing.
#[derive(Clone, Copy)]
struct TimedCall {
    on: RawStream,
    slot: usize,
    launches: u16,
    ends_in_foreign_work: bool,
}

thread_local!(static CALL: Cell<Option<TimedCall>> = const { Cell::new(None) });

pub(crate) struct Stamps {
    /// For each slot, a call's start and end.
    words: &'static [[AtomicU64; 2]],
    /// Where the device sees those, and a counter for each slot, which every launch leaves at zero.
    address: usize,
    counters: usize,
    free: Mutex<Vec<usize>>,
    clock: DeviceClock,
}

impl Stamps {
    /// Their memory is never freed, so no kernel can outlive it.
    pub fn new(driver: &dyn Driver, rank: usize) -> Result<Self> {
        let (words, address) = driver.alloc_mapped_words(2 * SLOTS)?;
        let reason =
            format!("the GPU of PE {rank} has no room for a trace; free some of its memory");
        let counters = driver.alloc(SLOTS * size_of::<u32>())?.ok_or(Error::Launch { reason })?;
        let (words, clock) = (words.as_chunks().0, DeviceClock::new(driver.facts().clock_hz));
        Ok(Self { words, address, counters, free: Mutex::new((0..SLOTS).collect()), clock })
    }

    /// Zeroes the counters and sets the clock, once the control block is written. No call can do the latter: it may
    /// wait behind any amount of work that we do not see.
    pub fn prepare(&self, context: &Context, host: &HostAccess) -> Result<()> {
        // SAFETY: they have that size, and the stream is live.
        host.run(|on| unsafe { context.fill(self.counters, SLOTS * size_of::<u32>(), 0, on) })?;
        for _ in 0..READINGS {
            let (mut slot, mut missed_at) = (0, Instant::now());
            host.run(|on| {
                slot = self.begin(on, false).expect("no call has taken a slot yet");
                // SAFETY: the stream is live.
                let launched = unsafe { context.launch_nothing(on) };
                CALL.take();
                launched?;
                let look = || {
                    let (now, stamp) = (Instant::now(), self.read(slot, None));
                    missed_at = stamp.map_or(now, |_| missed_at);
                    Ok(stamp)
                };
                Poller::without_spinning().until(WATCH_FOR, || Ok(()), look).map(drop)
            })?;
            self.read(slot, None).inspect(|&stamp| self.clock.came_after(stamp, missed_at));
            self.release(slot);
        }
        Ok(())
    }

    /// Stamps this thread's launches on the stream in the slot that it gives, until [`end`](Self::end). A call
    /// that queues nothing has no stamps, unless it `is_foreign`.
    pub fn begin(&self, on: RawStream, is_foreign: bool) -> Option<usize> {
        let slot = self.free.lock().pop()?;
        self.words[slot].iter().for_each(|word| word.store(0, Relaxed));
        CALL.set(Some(TimedCall { on, slot, launches: 0, ends_in_foreign_work: is_foreign }));
        Some(slot)
    }

    /// The slot, which the caller must [`release`](Self::release), and the number of the last launch.
    ///
    /// # Safety
    /// The stream is live.
    pub unsafe fn end(&self, context: &Context, on: RawStream) -> Option<(usize, u16)> {
        let is_open = CALL.get().filter(|call| call.on == on)?.ends_in_foreign_work;
        // SAFETY: the caller's promise is the same.
        let is_closed = !is_open || unsafe { context.launch_nothing(on) }.is_ok();
        let TimedCall { slot, launches, .. } = CALL.take()?;
        if is_closed && launches > 0 {
            return Some((slot, launches));
        }
        self.release(slot);
        None
    }

    pub fn release(&self, slot: usize) {
        self.free.lock().push(slot);
    }

    /// The slot's start or, given the number of its last launch, its end, once that is written.
    pub fn time(&self, slot: usize, last_launch: Option<u16>) -> Option<Instant> {
        Some(self.clock.time_of(self.read(slot, last_launch)?))
    }

    fn read(&self, slot: usize, last_launch: Option<u16>) -> Option<u64> {
        let word = self.words[slot][usize::from(last_launch.is_some())].load(Relaxed);
        (word as u16 == last_launch.unwrap_or(1)).then_some(word)
    }

    fn next(&self, control: usize, on: RawStream) -> Option<Stamp> {
        let call = CALL.get().filter(|call| call.on == on)?;
        // Only the first launch may have the number 1.
        let launches = call.launches.checked_add(1).unwrap_or(2);
        CALL.set(Some(TimedCall { launches, ends_in_foreign_work: false, ..call }));
        let words = self.address + call.slot * size_of::<[u64; 2]>();
        Some(Stamp {
            started: if launches == 1 { words } else { 0 },
            ended: words + size_of::<u64>(),
            control,
            blocks_done: self.counters + call.slot * size_of::<u32>(),
            launch: launches.into(),
        })
    }
}

impl Context {
    /// For the kernel that is launched next.
    #[inline]
    pub fn stamp(&self, on: RawStream) -> Stamp {
        self.stamps
            .as_ref()
            .and_then(|stamps| stamps.next(self.base, on))
            .unwrap_or_else(Stamp::zeroed)
    }

    /// Comes before work that is no kernel of ours, unless such kernels begin and end its call.
    ///
    /// # Safety
    /// The stream is live.
    #[inline]
    pub unsafe fn before_foreign_work(&self, on: RawStream) -> Result<()> {
        let call = || self.stamps.as_ref().and_then(|_| CALL.get()).filter(|call| call.on == on);
        if call().is_some_and(|call| call.launches == 0) {
            // SAFETY: the caller's promise is the same.
            unsafe { self.launch_nothing(on) }?;
        }
        if let Some(call) = call() {
            CALL.set(Some(TimedCall { ends_in_foreign_work: true, ..call }));
        }
        Ok(())
    }

    unsafe fn launch_nothing(&self, on: RawStream) -> Result<()> {
        let _open = self.open()?;
        // SAFETY: the stream is live, and only the stamp reads the heap.
        unsafe { self.fill(0, 0, 0, on) }
    }
}
