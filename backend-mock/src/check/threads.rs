//! Finding the threads that a PE's closure has started, and what they are doing.
//!
//! Such a thread may be about to send the signal that everyone waits for, so the engine must know of it
//! before it makes its first call. A new thread inherits its parent's mask of signals, whatever it is
//! named. So each PE's thread blocks a set of real-time signals that spells its world's tag.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, mem, process, ptr, thread};

use rustix::thread::gettid;

/// Programs take their real-time signals from either end of the range.
const SIGNALS: Range<i32> = 44..60;

/// The engine's own threads inherit the tag too.
pub(super) const ENGINE_PREFIX: &str = "SHMEM ";

/// How long a thread that has once outlasted the patience may compute before the others go on.
const SHORT_PATIENCE: Duration = Duration::from_millis(2);

/// How long a thread may take to get its tag, on a busy machine.
const LONGEST_START: Duration = Duration::from_secs(1);

/// The kernel's id of the calling thread.
pub(super) fn current() -> i32 {
    thread_local!(static ID: i32 = gettid().as_raw_nonzero().get());
    ID.with(|&id| id)
}

/// One bit for each of the signals.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Tag(u16);

impl Tag {
    /// What a thread has while glibc starts it.
    const ALL: Self = Self(u16::MAX);

    pub fn new() -> Self {
        // A child process inherits a tag, and must not count up to the same one.
        static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| fastrand::u32(..).into());
        Self((NEXT.fetch_add(1, Relaxed) % u32::from(u16::MAX - 1) + 1) as u16)
    }

    /// Gives it to the calling thread, and returns the one that the thread had.
    pub fn wear(self) -> Self {
        // SAFETY: the sets are plain data, and a mask of signals is the thread's own business.
        unsafe {
            let mut mask = mem::zeroed();
            libc::pthread_sigmask(libc::SIG_SETMASK, ptr::null(), &mut mask);
            let mut before = 0;
            for (bit, signal) in SIGNALS.enumerate() {
                before |= u16::from(libc::sigismember(&mask, signal) == 1) << bit;
                match self.0 >> bit & 1 {
                    0 => libc::sigdelset(&mut mask, signal),
                    _ => libc::sigaddset(&mut mask, signal),
                };
            }
            libc::pthread_sigmask(libc::SIG_SETMASK, &mask, ptr::null_mut());
            Self(before)
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Running,
    /// It may wake by itself.
    Asleep,
    /// Only another thread can wake it, through a lock, a channel or its end.
    Blocked,
}

#[derive(PartialEq)]
struct Sighting {
    id: i32,
    state: State,
    tag: Tag,
    /// How often it has gone to sleep.
    naps: u64,
}

/// Which threads to look at.
pub(super) struct Search {
    /// With none, any thread may be the program's, but for the process's first: a test harness keeps that awake.
    pub tag: Option<Tag>,
    /// Those that are the program's, whatever their tag.
    pub known: BTreeSet<i32>,
    /// Those that wait inside the engine.
    pub parked: BTreeSet<i32>,
}

/// What is remembered of the process's threads.
#[derive(Default)]
pub(super) struct Census {
    /// The program's living threads, oldest first.
    pub living: Vec<i32>,
    strangers: BTreeSet<i32>,
    /// Those that have kept the others waiting for too long.
    restless: BTreeSet<i32>,
}

impl Census {
    /// The program's threads that are not parked.
    fn look(&mut self, Search { tag, known, parked }: &Search) -> Vec<Sighting> {
        let tasks = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
        let (mut seen, strangers) = (Vec::new(), mem::take(&mut self.strangers));
        self.living.clear();
        for id in tasks.filter_map(|task| task.file_name().to_str()?.parse().ok()) {
            if parked.contains(&id) {
                self.living.push(id);
            } else if strangers.contains(&id) && !known.contains(&id) {
                self.strangers.insert(id);
            } else if let Some((is_engines, sighting)) = read_status(id) {
                let worn = sighting.tag;
                let is_starting = worn == Tag::ALL && sighting.state == State::Running;
                let fits = tag.map_or(id as u32 != process::id(), |tag| worn == tag);
                if known.contains(&id) || !is_engines && (fits || is_starting) {
                    self.living.push(id);
                    seen.push(sighting);
                } else if worn != Tag::ALL {
                    self.strangers.insert(id);
                }
            }
        }
        seen
    }

    /// Whether a thread of the program is outside the engine, and so may yet make a call.
    pub fn has_outsider(&mut self, search: &Search) -> bool {
        let (start, mut seen) = (Instant::now(), self.look(search));
        let first = Vec::from_iter(seen.iter().map(|it| it.id));
        loop {
            // One that is starting or ending may be a stranger, which must not change the schedule.
            let is_sure = seen.is_empty() || seen.iter().any(|it| it.tag != Tag::ALL);
            if is_sure || start.elapsed() > LONGEST_START {
                return !seen.is_empty();
            }
            thread::sleep(start.elapsed() / 4);
            seen = self.look(search);
            // Strangers may start new threads without end.
            seen.retain(|it| it.tag != Tag::ALL || first.contains(&it.id));
        }
    }

    /// Waits until no thread of the program can get on by itself, but for those that outlast `patience`.
    pub fn await_stillness(&mut self, search: &Search, patience: Duration) {
        let (start, mut before) = (Instant::now(), None);
        loop {
            let (mut seen, waited) = (self.look(search), start.elapsed());
            seen.retain(|it| {
                !self.restless.contains(&it.id)
                    || it.state == State::Running && waited < SHORT_PATIENCE
            });
            let mut moving = seen.iter().filter(|it| it.state != State::Blocked).peekable();
            if waited > patience {
                return self.restless.extend(moving.map(|it| it.id));
            } else if moving.peek().is_some() {
                before = None;
                thread::sleep(waited / 4);
                thread::yield_now();
            } else if before.as_ref() == Some(&seen) {
                return;
            } else {
                // One may have woken another between the looks at the two.
                before = Some(seen);
            }
        }
    }
}

/// Whether a thread is the engine's own, and what it is doing.
fn read_status(id: i32) -> Option<(bool, Sighting)> {
    let status = fs::read(format!("/proc/self/task/{id}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let field = |name| Some(status.split_once(name)?.1.lines().next()?.trim());
    let mask = u64::from_str_radix(field("SigBlk:")?, 16).ok()?;
    let state = match field("State:")?.starts_with('S') {
        true if waits_without_timeout(id) => State::Blocked,
        true => State::Asleep,
        false => State::Running,
    };
    let naps = field("\nvoluntary_ctxt_switches:").and_then(|it| it.parse().ok()).unwrap_or(0);
    let is_engines = field("Name:")?.starts_with(ENGINE_PREFIX);
    let tag = Tag((mask >> (SIGNALS.start - 1)) as u16);
    Some((is_engines, Sighting { id, state, tag, naps }))
}

fn waits_without_timeout(id: i32) -> bool {
    let call = fs::read_to_string(format!("/proc/self/task/{id}/syscall")).unwrap_or_default();
    let mut words = call.split(' ');
    words.next().and_then(|it| it.parse().ok()) == Some(libc::SYS_futex)
        && words.nth(3) == Some("0x0")
}
