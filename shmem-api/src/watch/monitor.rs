//! One thread for all of a process's PEs. It does what needs a clock or a file, which calls have no time for.

use std::collections::HashSet;
use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{process, thread};

use super::file_lock::Locked;
use super::snapshot::{LaneSnapshot, now_in_millis};
use super::{Watch, status};
use crate::warnings::warn;

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// This much of its trace is what a killed job loses.
const WRITE_EVERY: Duration = Duration::from_millis(100);

struct Watched {
    /// The process that has the thread, if any has. A fork does not.
    process: Option<u32>,
    pes: Vec<(Arc<Watch>, Arc<Mutex<Told>>)>,
}

// Not parking_lot's, whose queue of sleepers would still hold this thread in a fork.
static WATCHED: Mutex<Watched> = Mutex::new(Watched { process: None, pes: Vec::new() });
static WAKE: Condvar = Condvar::new();

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What a PE has done about its long waits.
#[derive(Default)]
struct Told {
    /// When the last of those that it has looked into began.
    handled: u64,
    /// A line that always waits long is reported only the first time.
    lines: HashSet<u64>,
    /// While a PE holds this lock, the others leave the report to it. It does so until it gets further.
    turn: Option<Locked>,
}

pub(super) fn add(watch: &Arc<Watch>) {
    let mut watched = lock(&WATCHED);
    if watched.process != Some(process::id()) {
        watched.pes.retain(|(other, _)| other.journal.is_own());
        // The checker knows this prefix for no thread of the program's.
        let builder = thread::Builder::new().name("SHMEM monitor".into()).stack_size(256 << 10);
        watched.process = builder.spawn(run).ok().map(|_| process::id());
    }
    watched.pes.push((watch.clone(), Arc::default()));
    if watch.tracer.is_some() {
        wake();
    }
}

pub(super) fn remove(watch: &Arc<Watch>) {
    let mut watched = lock(&WATCHED);
    watched.pes.retain(|(other, _)| !Arc::ptr_eq(other, watch));
    if watched.pes.is_empty() {
        wake();
    }
}

pub(super) fn wake() {
    WAKE.notify_one();
}

fn run() {
    let mut watched = lock(&WATCHED);
    while !watched.pes.is_empty() {
        let is_tracing = watched.pes.iter().any(|(watch, _)| watch.tracer.is_some());
        let woken = WAKE.wait_timeout(watched, if is_tracing { WRITE_EVERY } else { LOOK_EVERY });
        let pes = woken.unwrap_or_else(PoisonError::into_inner).0.pes.clone();
        for (watch, told) in pes {
            watch.tracer.iter().for_each(super::trace::Tracer::flush);
            look(&watch, &mut lock(&told));
        }
        watched = lock(&WATCHED);
    }
    watched.process = None;
}

/// Notes since when each lane has stood still, and reports a wait that has lasted too long.
fn look(watch: &Watch, told: &mut Told) {
    let (pages, now) = (&*watch.journal.pages, now_in_millis());
    let (mut lines, handled) = (Vec::new(), told.handled);
    for lane in pages.lanes() {
        let ([seen, since], position) = (&lane.seen, lane.position());
        if seen.load(Relaxed) != position || since.load(Relaxed) == 0 {
            since.store(now, Relaxed);
            seen.store(position, Relaxed);
            told.turn = None;
        }
        let since = since.load(Relaxed);
        let is_old = Duration::from_millis(now.saturating_sub(since)) >= watch.patience;
        if !is_old || since <= handled {
            continue;
        }
        let LaneSnapshot { is_live, open, pending, .. } = LaneSnapshot::of(lane);
        let calls = open.iter().chain(pending.first()).filter(|_| is_live);
        lines.extend(calls.map(|call| call.line).filter(|line| !told.lines.contains(line)));
        told.handled = told.handled.max(since);
    }
    if !lines.is_empty() && report(watch, told) {
        told.lines.extend(lines);
    }
}

/// Whether this PE or another has printed the status.
fn report(watch: &Watch, told: &mut Told) -> bool {
    // Any file would do that all of this host's PEs know, and that no other user can lock.
    let file = File::open(format!("/proc/{}/fd", watch.first_process)).ok();
    let Ok(turn) = file.map(|file| Locked::within(Duration::ZERO, file)).transpose() else {
        return true;
    };
    let id = watch.journal.pages.job.load(Relaxed);
    let mut jobs = status::jobs().into_iter();
    let Some(job) = jobs.find(|job| job.id() == id && job.longest_wait() >= watch.patience) else {
        return false;
    };
    warn(format_args!(
        "{job}\nThis is `anyshmem status`, printed after SHMEM_STATUS_AFTER. The job goes on."
    ));
    told.turn = turn;
    true
}
