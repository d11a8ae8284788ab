//! The host's own atomics, signals and waits, which are complete on return.
//!
//! # Safety
//! For every unsafe function here: the memory that it names is allocated.

use std::time::{Duration, Instant};

use shmem_api::Result;
use shmem_api::backend::{Atomic, Place, SignalUpdate, Wait};
use shmem_api::internal::{LastCall, Poller, scan_signals};

use super::queue::{Fetch, OneSided};
use crate::failure::Health;

/// Noting a wait costs a kernel, so a shorter one goes without.
const NOTEWORTHY: Duration = Duration::from_millis(1);

pub(crate) unsafe fn atomic_now(health: &Health, queue: &OneSided, atomic: &Atomic) -> Result<u64> {
    let mut old = [0; 8];
    // SAFETY: the word is allocated, and the result fits the bounce buffer.
    health.host.with_bounce(0, &[], &mut old[..atomic.width], |stream, bounce| unsafe {
        queue.atomic(atomic, Fetch::ForHost(bounce), stream)
    })?;
    // The kernel does nothing in a world that has failed.
    health.status().map(|()| u64::from_le_bytes(old))
}

pub(crate) unsafe fn signal_now(
    health: &Health,
    queue: &OneSided,
    update: &SignalUpdate,
) -> Result<()> {
    // SAFETY: the signal is allocated.
    let send = |stream| unsafe { queue.signal(update, stream).and_then(|()| queue.quiet(stream)) };
    health.host.run(send)?;
    health.status()
}

pub(crate) unsafe fn wait_now(
    health: &Health,
    queue: &OneSided,
    wait: &Wait,
    limit: Duration,
) -> Result<Option<(usize, u64)>> {
    let (mut values, mut first_unmet) = (vec![0_u64; wait.count], 0);
    let signals = Place::Heap { pe: health.context.rank, offset: wait.offset };
    let start = Instant::now();
    let note = || match start.elapsed() > NOTEWORTHY {
        true => health.last_calls.note(&LastCall::wait(wait)),
        false => Ok(()),
    };
    let woken = Poller::without_spinning().until(
        limit,
        || health.check().and_then(|()| note()),
        || {
            // SAFETY: the signals are allocated.
            unsafe { health.host.read(bytemuck::cast_slice_mut(&mut values), signals) }?;
            scan_signals(wait, &mut first_unmet, |index| Ok(values[index]))
        },
    )?;
    if woken.is_none() && limit >= health.timeout {
        return Err(health.timed_out(wait.to_string(), limit));
    }
    if woken.is_some() && health.context.topology().has_remote_gpus {
        // SAFETY: the host's stream is live.
        health.host.run(|stream| unsafe { queue.acquire_from_network(stream) })?;
    }
    // A program that polls with `test` must hear of a failure too.
    if woken.is_none() { health.check().map(|()| None) } else { Ok(woken) }
}
