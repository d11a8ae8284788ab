//! rocSHMEM's variables. It reads them once, as it is loaded, and ends the process over what they
//! cannot give.

use std::env;

use shmem_api::backend::Scope;
use shmem_api::{Error, Result, Settings};
use shmem_platform::Launch;
use shmem_platform::internal::environment;

use crate::hip::queues;

const HEAP_SIZE: &str = "ROCSHMEM_HEAP_SIZE";
const MAX_TEAMS: &str = "ROCSHMEM_MAX_NUM_TEAMS";
const DEFAULT_HEAP: usize = 1 << 30;
const DEFAULT_TEAMS: usize = 40;
/// Each PE tests the limit alone, and the others then wait for it for ever. So it must be above our built-in
/// teams and rocSHMEM's two.
const TEAMS_NEEDED: usize = Scope::SLOTS + 2;
/// What a program that names no size gets, however much the teams' scratch takes.
const DEFAULT_CAPACITY: usize = 960 << 20;

/// Otherwise rocSHMEM listens on an outward interface.
pub const LOOPBACK: (&str, &str) = ("ROCSHMEM_BOOTSTRAP_SOCKET_IFNAME", "lo");

/// rocSHMEM gives up on a late PE after 5 s. With a year, `SHMEM_TIMEOUT` always comes first.
pub const BOOTSTRAP_TIMEOUT: (&str, &str) = ("ROCSHMEM_BOOTSTRAP_TIMEOUT", "31622400");

/// The part of the heap that is left for rocSHMEM's own use, and for padding.
pub const RESERVE: usize = 8 << 20;

/// The heap is sized before the PEs meet, so it is sized for this many unless a launcher says more.
const PLANNED_PES: usize = 512;

fn heap_planned(settings: &Settings, capacity: usize) -> usize {
    let launched = Launch::detect().ok().flatten().map_or(0, |launch| launch.n_pes());
    heap_needed(settings, capacity, launched.max(PLANNED_PES))
}

fn heap_needed(settings: &Settings, capacity: usize, n_pes: usize) -> usize {
    let scratch = shmem_gpu::internal::scratch_bytes(n_pes, settings.max_teams);
    let needed = capacity.saturating_add(scratch + 2 * RESERVE);
    needed.checked_next_multiple_of(2 << 20).unwrap_or(needed)
}

pub fn for_any_job(settings: &Settings) -> Vec<(&'static str, String)> {
    let heap = heap_planned(settings, settings.symmetric_size.unwrap_or(DEFAULT_CAPACITY));
    let fixed =
        [BOOTSTRAP_TIMEOUT].into_iter().chain((!settings.share_gpu).then_some(queues::RAISED));
    fixed.map(|(name, value)| (name, value.into())).chain([(HEAP_SIZE, heap.to_string())]).collect()
}

/// Sets what is still unset. The program's own size replaces the one that a launcher gave for want of any.
pub fn set_for_loading(settings: &Settings) {
    let for_want_of_any = heap_planned(settings, DEFAULT_CAPACITY).to_string();
    if let Some(capacity) = settings.symmetric_size
        && env::var(HEAP_SIZE).is_ok_and(|size| size == for_want_of_any)
    {
        environment::set(&[(HEAP_SIZE, &heap_planned(settings, capacity).to_string())]);
    }
    environment::set_defaults(&for_any_job(settings));
}

/// What rocSHMEM found in the environment.
#[derive(Clone, Copy)]
pub struct Limits {
    pub heap: usize,
    teams: usize,
}

impl Limits {
    pub fn read() -> Result<Self> {
        let number = |name, default| {
            let Some(value) = env::var_os(name) else { return Ok(default) };
            let (value, expected) =
                (value.display().to_string(), "a whole number, with no unit".into());
            value.trim().parse().map_err(|_| Error::Setting { name, value, expected })
        };
        let heap = number(HEAP_SIZE, DEFAULT_HEAP)?;
        Ok(Self { heap, teams: number(MAX_TEAMS, DEFAULT_TEAMS)? })
    }

    /// Refuses a job that these limits, or the GPU's `free` memory, cannot hold.
    pub fn check(self, settings: &Settings, n_pes: usize, free: usize) -> Result<()> {
        let heap = heap_needed(settings, settings.symmetric_size.unwrap_or(0), n_pes);
        let needs = [
            (HEAP_SIZE, self.heap, heap, "SHMEM_SYMMETRIC_SIZE and our scratch"),
            (MAX_TEAMS, self.teams, TEAMS_NEEDED, "the built-in teams"),
        ];
        if let Some((name, value, needed, what)) = needs.into_iter().find(|need| need.1 < need.2) {
            let expected = format!(
                "at least {needed}, for {what}; set that before the program starts, because \
                 rocSHMEM reads it as it is loaded"
            );
            return Err(Error::Setting { name, value: value.to_string(), expected });
        }
        if self.heap > free {
            let reason = format!(
                "rocSHMEM takes its whole heap of {} bytes at the start, but the GPU has {free} \
                 free; lower SHMEM_SYMMETRIC_SIZE, or {HEAP_SIZE} if you set it",
                self.heap
            );
            return Err(Error::Launch { reason });
        }
        Ok(())
    }
}
