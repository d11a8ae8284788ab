//! How the host waits for the device.

use std::time::{Duration, Instant};

use bytemuck::{Zeroable, bytes_of_mut};
use shmem_api::Result;
use shmem_api::internal::{Poller, Wire};

use super::Health;
use crate::device::Context;
use crate::kernels::Turns;
use crate::vendor::deadline::GRACE;

/// Blocks until the device `is_done` with something on a user's stream.
///
/// Our kernels bound their own spins. A vendor's do not, so there the host keeps the deadline. The
/// program's own computation has none.
pub(crate) fn await_device(health: &Health, is_done: impl Fn() -> Result<bool>) -> Result<()> {
    let (mut progress, mut since) = (health.first.progress(), Instant::now());
    let mut failed_at = None;
    let is_over = || {
        if is_done()? {
            return Ok(Some(()));
        }
        // After a failure the kernels leave by themselves, and one may yet report something more precise.
        if health.first.has_happened() {
            health.first.release_streams();
            let has_waited = failed_at.get_or_insert_with(Instant::now).elapsed() > GRACE;
            return Ok(has_waited.then_some(()));
        }
        if health.context.topology().uses_vendor && since.elapsed() > GRACE / 10 {
            let timeout = vendor_timeout(health);
            let is_overdue = health.check().is_ok() && since.elapsed() > timeout + GRACE;
            let is_stuck = is_overdue && is_inside_vendor(health);
            if is_stuck && health.first.progress() == progress {
                let call = format!("a stream that is inside a call of {}", health.context.name);
                return Err(health.timed_out(call, timeout));
            }
            if is_overdue || health.first.progress() != progress {
                (progress, since) = (health.first.progress(), Instant::now());
            }
        }
        Ok(None)
    };
    let waited = Poller::without_spinning().until(Duration::MAX, || Ok(()), is_over);
    // A stream that was held for too long has ended in the driver's error, which says less.
    health.status().and(waited.map(drop))
}

/// The host cannot tell which team a stream waits on, so it allows the longest of their timeouts.
fn vendor_timeout(health: &Health) -> Duration {
    let teams = health.context.teams.all().filter_map(|team| team.timeout.get());
    teams.fold(health.timeout, Duration::max)
}

/// Whether a stream can be inside a vendor's call that waits for another PE: one of its collectives
/// is under way, or some PE does not answer.
fn is_inside_vendor(health: &Health) -> bool {
    let Context { rank, ref teams, ref bases, .. } = *health.context;
    let is_in_collective = teams.all().filter(|team| team.vendor.is_some()).any(|team| {
        let mut turns = Turns::zeroed();
        // SAFETY: the slot has them there.
        let read = unsafe { health.fetch(rank, team.scratch.turns, bytes_of_mut(&mut turns)) };
        read.is_err() || turns.begun != turns.ended
    });
    // SAFETY: every heap starts with its control block.
    let is_silent = |pe| unsafe { health.peek(pe, 0) }.is_err();
    is_in_collective || (0..bases.len()).filter(|&pe| bases[pe].is_none()).any(is_silent)
}
