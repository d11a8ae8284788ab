//! Waiting for memory to change, without holding a core that the writer needs.

use std::time::{Duration, Instant};
use std::{hint, thread};

use super::wait_hook;
use crate::Result;

const SPINS: u32 = 500;
/// An attempt that enters a library may yield there, and so take milliseconds on a busy host. A failure
/// must be seen before the launcher ends the job.
const SPINS_PER_STATUS: u32 = 64;
/// At most about a microsecond.
const GLANCES: u32 = 16;
const YIELD_FOR: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_millis(10);
/// Beyond this many waiters on a core, they sleep longer: their waking would starve whoever has work.
const WAITERS_PER_CORE: usize = 32;

/// Spins briefly, then yields, then sleeps. Writers wake nobody, so they pay nothing; in return a
/// long wait can end up to a sixteenth late, and a short one on a crowded host a few milliseconds.
#[derive(Clone, Copy, Debug)]
pub struct Poller {
    spins: u32,
    /// How many times [`WAITERS_PER_CORE`] there are.
    crowding: u32,
}

impl Poller {
    /// A poller for one of `waiters` threads or processes on this host.
    pub fn new(waiters: usize) -> Self {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        // A PE that is pinned sees one core, but has it to itself.
        let spins = if waiters <= cores.max(2) { SPINS } else { 0 };
        Self { spins, crowding: (waiters / cores / WAITERS_PER_CORE) as u32 }
    }

    /// Tries `attempt` until it gives a value, or `limit` has passed. `status` is asked now and then.
    ///
    /// # Errors
    /// Either closure's. What was written before a failure still counts: one more attempt comes first.
    #[inline]
    pub fn until<T>(
        self,
        limit: Duration,
        status: impl Fn() -> Result<()>,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if limit.is_zero() {
            return attempt();
        }
        for spin in 1..=self.spins + 1 {
            if spin % SPINS_PER_STATUS == 0
                && let Err(error) = status()
            {
                return attempt()?.ok_or(error).map(Some);
            }
            if let Some(value) = attempt()? {
                return Ok(Some(value));
            }
            hint::spin_loop();
        }
        let start = Instant::now();
        loop {
            let waited = start.elapsed();
            match limit.checked_sub(waited) {
                Some(left) if waited > YIELD_FOR => {
                    let shortest = YIELD_FOR * self.crowding;
                    let longest = LONGEST_SLEEP * self.crowding.max(1);
                    thread::sleep((waited / 16).clamp(shortest, longest).min(left));
                    wait_hook::call();
                }
                _ => thread::yield_now(),
            }
            let status = status();
            if let Some(value) = attempt()? {
                return Ok(Some(value));
            }
            status?;
            if waited >= limit {
                return Ok(None);
            }
        }
    }

    /// Whether `condition` holds now or after a few spins, for a caller that must not wait.
    #[inline]
    pub(crate) fn holds_at_once(self, mut condition: impl FnMut() -> bool) -> bool {
        condition()
            || (0..self.spins.min(GLANCES)).any(|_| {
                hint::spin_loop();
                condition()
            })
    }

    /// For attempts that call a driver, and so are too slow to repeat blindly.
    pub fn without_spinning() -> Self {
        Self { spins: 0, crowding: 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    #[test]
    fn a_failure_cuts_the_spinning_short() {
        let mut attempts = 0;
        let attempt = || {
            attempts += 1;
            Ok(None::<()>)
        };
        let outcome = Poller::new(1).until(Duration::MAX, || Err(Error::Finished), attempt);
        assert_eq!((outcome, attempts), (Err(Error::Finished), SPINS_PER_STATUS));
    }
}
