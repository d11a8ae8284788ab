//! Deciding who runs next, and when the world is over.
//!
//! One PE runs at a time. When its thread blocks in a call, that thread steps the model until some PE
//! can go on, and wakes it. Threads that a closure starts are *helpers*: their calls work the same way,
//! but they run beside everything else, so waking one does not end the stepping.

use std::ffi::CString;
use std::io::{Write, stderr};
use std::sync::Arc;
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use parking_lot::Condvar;
use shmem_api::internal::{as_fatal, last_words, peer_failed};
use shmem_api::{Error, Result};

use super::Options;
use super::model::World;
use super::model::hosts::{Answer, Want};
use super::report::{Finding, Report, ReportKind};
use super::threads::Tag;

/// How much virtual time one poll takes.
const POLL_TIME: Duration = Duration::from_micros(100);

/// How far the others run on after a PE has failed, in case a race with it comes to light.
const AFTERMATH_STEPS: u64 = 200_000;
const AFTERMATH_POLLS: u64 = 2_000;

/// Where one thread waits inside a call.
#[derive(Default)]
pub(super) struct Seat {
    pub wake: Arc<Condvar>,
    pub answer: Option<Answer>,
    /// The kernel's id of the thread that sits here, if one does.
    pub thread: Option<i32>,
}

/// A PE's own thread.
pub(super) struct Owner {
    pub id: ThreadId,
    pub old_name: Option<CString>,
}

/// The first PE to fail, while the others run on.
struct Failure {
    pe: usize,
    finding: Finding,
    steps: u64,
    polls: u64,
}

pub(super) struct Control {
    pub world: World,
    pub options: Options,
    pub seed: u64,
    /// By caller.
    pub seats: Vec<Seat>,
    pub owners: Vec<Option<Owner>>,
    /// The kernel's ids of helpers that have made a call.
    pub helpers: Vec<i32>,
    pub tag: Tag,
    /// How many PEs have neither arrived nor left. Nothing steps before all have.
    pub awaited: usize,
    /// How many PEs' own threads are not blocked in the engine, and have not left.
    pub running: usize,
    /// Nothing can step, unless a thread outside the engine makes a call.
    pub is_stalled: bool,
    /// Since when only a thread outside the engine could have ended a polling loop.
    polling_since: Option<Instant>,
    /// What everyone was waiting for when a deadline last passed.
    at_deadline: Option<Finding>,
    failure: Option<Failure>,
    /// How the world ended: the report, and the error that each later call gives.
    verdict: Option<(Report, Error)>,
}

impl Control {
    pub fn new(world: World, options: Options, seed: u64) -> Self {
        let n_pes = world.hosts.len();
        Self {
            world,
            options,
            seed,
            seats: (0..n_pes).map(|_| Seat::default()).collect(),
            owners: (0..n_pes).map(|_| None).collect(),
            helpers: Vec::new(),
            tag: Tag::new(),
            awaited: n_pes,
            running: n_pes,
            is_stalled: false,
            polling_since: None,
            at_deadline: None,
            failure: None,
            verdict: None,
        }
    }

    pub fn report(&self) -> Option<&Report> {
        self.verdict.as_ref().map(|(report, _)| report)
    }

    pub fn is_failing(&self) -> bool {
        self.failure.is_some()
    }

    pub fn status(&self, pe: usize) -> Result<()> {
        let host = &self.world.hosts[pe];
        let error = host.failure.as_ref().or(self.verdict.as_ref().map(|(_, error)| error));
        error.map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Steps the model until a PE's own thread has been woken, or nothing more can be done here.
    pub fn drive(&mut self) {
        self.is_stalled = false;
        while self.verdict.is_none() && self.awaited == 0 {
            if self.failure.as_ref().is_some_and(|it| self.world.steps > it.steps + AFTERMATH_STEPS)
            {
                return self.end_failure();
            }
            match self.world.step() {
                Some(Ok(())) => {}
                Some(Err(finding)) => return self.conclude(*finding),
                None => self.resolve_lull(),
            }
            if let Some((caller, answer)) = self.world.callers.answered.pop() {
                let seat = &mut self.seats[caller];
                seat.answer = Some(answer);
                seat.wake.notify_one();
                if self.world.hosts.get(caller).is_some_and(|host| !host.has_left) {
                    self.running += 1;
                    return;
                }
            } else if self.is_stalled {
                return;
            }
        }
    }

    /// Nothing is ready to step: lets a deadline pass, resumes a poller, or finds the world stuck.
    fn resolve_lull(&mut self) {
        let has_resting = self.world.has_resting();
        if let Some(failure) = &mut self.failure {
            failure.polls += 1;
            return if has_resting && failure.polls < AFTERMATH_POLLS {
                self.world.resume_resting(POLL_TIME);
            } else {
                self.end_failure();
            };
        }
        let (polls, limit) = (self.world.callers.fruitless, self.options.poll_limit);
        let due = self.world.deadlines().min_by_key(|(_, deadline)| deadline.virtual_time);
        // Pollers must not use up their limit while a deadline that would free them is still to come.
        let due = due.filter(|(_, it)| {
            !has_resting || it.virtual_time <= self.world.time() || polls > limit / 2
        });
        if has_resting && due.is_none() && polls < limit {
            self.polling_since = self.polling_since.filter(|_| polls > 0);
            return self.world.resume_resting(POLL_TIME);
        }

        if let Some(mismatch) = self.world.counted_mismatch() {
            return self.conclude(mismatch);
        }
        let is_alone = !self.has_outsider();
        if polls >= limit {
            let since = *self.polling_since.get_or_insert_with(Instant::now);
            if is_alone || since.elapsed() > self.options.wall_limit {
                return self.conclude(self.world.endless_polling(polls));
            }
            self.world.callers.fruitless = limit / 2;
        }
        let overdue =
            || self.world.deadlines().find(|(_, deadline)| deadline.real_time <= Instant::now());
        match if is_alone { due } else { overdue() } {
            Some((caller, deadline)) => {
                self.at_deadline =
                    Some(self.world.standstill(ReportKind::Deadlock, "nothing else could step"));
                // Looking for outsiders is slow, so a loop of deadlines gets fewer turns than one of tests.
                self.world.callers.fruitless += 9;
                self.world.expire(caller, deadline);
            }
            None if has_resting => self.world.resume_resting(POLL_TIME),
            None if is_alone => self.conclude(self.world.deadlock()),
            None => self.is_stalled = true,
        }
    }

    /// Whether a thread of the program is not blocked in the engine, and so may yet make a call.
    fn has_outsider(&self) -> bool {
        let is_parked = |thread| {
            let mut seats = self.seats.iter().zip(&self.world.callers.parked);
            seats.any(|(seat, parked)| seat.thread == Some(thread) && parked.is_some())
        };
        self.running > 0 || self.tag.has_thread(&self.helpers, is_parked)
    }

    /// The last PE to arrive puts all in the schedule, in an order that does not depend on the system.
    pub fn count_arrival(&mut self) {
        self.awaited -= 1;
        if self.awaited == 0 {
            for pe in 0..self.owners.len() {
                if let Some((call, _)) = self.world.callers.parked[pe] {
                    self.world.park(pe, call, Want::Turn);
                }
            }
        }
    }

    /// Notes that `pe` has failed. The others hear of it when [`Self::end_failure`] is called.
    pub fn begin_failure(&mut self, pe: usize, error: &Error) {
        if self.status(pe).is_err() {
            return;
        }
        self.world.hosts[pe].failure = Some(as_fatal(pe, error));
        if self.failure.is_none() {
            let mut finding = self.world.failure(pe, error, &self.options);
            if matches!(error, Error::Deadline { .. }) {
                finding.cause = self.at_deadline.take().map(Box::new);
            }
            self.failure = Some(Failure { pe, finding, steps: self.world.steps, polls: 0 });
        }
    }

    pub fn end_failure(&mut self) {
        let cause = self.world.counted_mismatch();
        self.end_failure_with(cause);
    }

    fn end_failure_with(&mut self, cause: Option<Finding>) {
        let Some(Failure { pe, mut finding, .. }) = self.failure.take() else { return };
        finding.cause = cause.map(Box::new).or(finding.cause);
        let error = peer_failed(pe, &finding.error.as_ref().map_or([0; _], last_words));
        let report = Report::new(finding, self.seed);
        if self.options.prints_causes && report.cause().is_some() {
            // With no stream to print on there is nobody to tell.
            let _ = writeln!(stderr(), "{report}");
        }
        self.publish((report, error));
    }

    /// Ends the world with `finding`, unless a PE has failed first.
    pub fn conclude(&mut self, finding: Finding) {
        if self.failure.is_some() {
            self.end_failure_with(Some(finding));
        } else if self.verdict.is_none() {
            self.publish(finding.publish(self.seed));
        }
    }

    fn publish(&mut self, verdict: (Report, Error)) {
        self.verdict = Some(verdict);
        self.wake_all();
    }

    pub fn wake_all(&self) {
        for seat in &self.seats {
            seat.wake.notify_one();
        }
    }
}
