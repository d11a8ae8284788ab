//! Deciding who runs next, and when the world is over.
//!
//! One PE runs at a time. When its thread blocks in a call, that thread steps the model until some PE
//! can go on, and wakes it. Once the program has threads of its own, a thread can also block where the
//! engine cannot see. The watchdog then does the stepping, each time that all threads stand still.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Write, stderr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Condvar;
use shmem_api::internal::{as_fatal, last_words, peer_failed};
use shmem_api::{Error, Result};

use super::Options;
use super::model::World;
use super::model::hosts::{Answer, Want};
use super::report::{Finding, Report, ReportKind};
use super::threads::{Census, Search, Tag};

/// How much virtual time one poll takes.
const POLL_TIME: Duration = Duration::from_micros(100);

/// How far the others run on after a PE has failed, in case a race with it comes to light.
const AFTERMATH_STEPS: u64 = 200_000;
const AFTERMATH_POLLS: u64 = 2_000;

/// How often others may rest and go on, while a host waits only to catch up with its stream.
const CATCH_UP_RESTS: u64 = 64;

/// How many polls follow a [`LastChance`], to see what came of it.
const LAST_POLLS: u64 = 1_000;

/// A program must reckon with a shorter one passing before a pool's thread gets to run.
const LONG_DEADLINE: Duration = Duration::from_millis(500);

/// Where one thread waits inside a call.
#[derive(Default)]
pub(super) struct Seat {
    pub wake: Arc<Condvar>,
    pub answer: Option<Answer>,
}

/// A PE's own thread.
pub(super) struct Owner {
    /// The kernel's.
    pub id: i32,
    pub old_tag: Option<Tag>,
}

/// A pool that no PE of this world has started may hold a job that makes a call. So before the world
/// counts as stuck, or skips to a long deadline, the watchdog lets all the process's threads get on.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum LastChance {
    Open,
    Due,
    Missed,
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
    /// The callers of all other threads, by the kernel's id and the PE.
    pub helpers: BTreeMap<(i32, usize), usize>,
    vacant_seats: Vec<usize>,
    /// Threads that a binding has named.
    pub named_threads: BTreeSet<i32>,
    pub tag: Tag,
    /// Whether the program is known to have threads of its own.
    pub has_threads: bool,
    /// Then, whether any was outside the engine at the last look.
    saw_outsider: bool,
    rests: u64,
    /// How many PEs have neither arrived nor left. Nothing steps before all have.
    pub awaited: usize,
    /// How many PEs' own threads are not blocked in the engine, and have not left.
    pub running: usize,
    /// Nothing can step, unless a thread outside the engine makes a call.
    pub is_stalled: bool,
    pub last_chance: LastChance,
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
            has_threads: options.expects_threads,
            options,
            seed,
            seats: (0..n_pes).map(|_| Seat::default()).collect(),
            owners: (0..n_pes).map(|_| None).collect(),
            helpers: BTreeMap::new(),
            vacant_seats: Vec::new(),
            named_threads: BTreeSet::new(),
            saw_outsider: false,
            rests: 0,
            tag: Tag::new(),
            awaited: n_pes,
            running: n_pes,
            is_stalled: false,
            last_chance: LastChance::Open,
            polling_since: None,
            at_deadline: None,
            failure: None,
            verdict: None,
        }
    }

    pub fn report(&self) -> Option<&Report> {
        self.verdict.as_ref().map(|(report, _)| report)
    }

    pub fn is_deserted(&self) -> bool {
        self.world.hosts.iter().all(|host| host.has_left)
    }

    pub fn is_failing(&self) -> bool {
        self.failure.is_some()
    }

    pub fn status(&self, pe: usize) -> Result<()> {
        let host = &self.world.hosts[pe];
        let error = host.failure.as_ref().or(self.verdict.as_ref().map(|(_, error)| error));
        error.map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Steps the model until a thread has been woken, or nothing more can be done here.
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
                if self.has_threads {
                    return;
                } else if self.world.hosts.get(caller).is_some_and(|host| !host.has_left) {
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
        if self.world.open_gate() {
            return;
        }
        let has_resting = self.world.has_resting();
        if let Some(caller) = self.options.is_bound.then(|| self.world.catching_up()).flatten() {
            self.rests += 1;
            if has_resting && self.rests < CATCH_UP_RESTS {
                return self.world.resume_resting(POLL_TIME);
            }
            self.rests = 0;
            return self.world.give_up(caller);
        }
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
        if !self.has_threads && Census::default().has_outsider(&self.search(true)) {
            (self.has_threads, self.is_stalled) = (true, true);
            return;
        }
        let is_alone = if self.has_threads { !self.saw_outsider } else { self.running == 0 };
        if polls >= limit {
            let since = *self.polling_since.get_or_insert_with(Instant::now);
            if since.elapsed() > self.options.wall_limit || is_alone && !self.gives_last_chance() {
                return self.conclude(self.world.endless_polling(polls));
            } else if is_alone {
                self.world.callers.fruitless = limit - LAST_POLLS.min(limit.div_ceil(2));
                return;
            }
            self.world.callers.fruitless = limit / 2;
        }
        let overdue =
            || self.world.deadlines().find(|(_, deadline)| deadline.real_time <= Instant::now());
        match if is_alone { due } else { overdue() } {
            Some((_, deadline))
                if deadline.real_time > Instant::now() + LONG_DEADLINE
                    && self.gives_last_chance() => {}
            Some((caller, deadline)) => {
                self.at_deadline =
                    Some(self.world.standstill(ReportKind::Deadlock, "nothing else could step"));
                // Looking for outsiders is slow, so a loop of deadlines gets fewer turns than one of tests.
                self.world.callers.fruitless += 9;
                self.world.expire(caller, deadline);
            }
            None if has_resting => self.world.resume_resting(POLL_TIME),
            None if is_alone && !self.gives_last_chance() => self.conclude(self.world.deadlock()),
            None => self.is_stalled = true,
        }
    }

    /// Stalls the world for that, if it has not had one. A binding names all its threads, and needs none.
    fn gives_last_chance(&mut self) -> bool {
        let gives = !self.options.is_bound && self.last_chance != LastChance::Missed;
        if gives {
            (self.last_chance, self.is_stalled) = (LastChance::Due, true);
        }
        gives
    }

    /// The living threads that have made calls, each with its caller.
    fn callers(&self) -> impl Iterator<Item = (i32, usize)> {
        let owners = self.owners.iter().zip(0..).filter(|&(_, pe)| !self.world.hosts[pe].has_left);
        let owners = owners.filter_map(|(owner, pe)| Some((owner.as_ref()?.id, pe)));
        owners.chain(self.helpers.iter().map(|(&(id, _), &caller)| (id, caller)))
    }

    fn is_parked(&self, caller: usize) -> bool {
        self.world.callers.parked.get(caller).is_some_and(Option::is_some)
    }

    pub fn search(&self, skips_callers: bool) -> Search {
        let known = self.callers().map(|(id, _)| id).chain(self.named_threads.iter().copied());
        let parked = self.callers().filter(|&(_, caller)| skips_callers || self.is_parked(caller));
        Search {
            tag: Some(self.tag),
            known: known.collect(),
            parked: parked.map(|(id, _)| id).collect(),
        }
    }

    /// The caller that stands for a thread on a PE.
    pub fn caller_of(&mut self, thread: i32, pe: usize) -> usize {
        if self.owners[pe].as_ref().is_some_and(|owner| owner.id == thread) {
            return pe;
        }
        self.has_threads = true;
        *self.helpers.entry((thread, pe)).or_insert_with(|| {
            self.last_chance = LastChance::Open;
            self.vacant_seats.pop().unwrap_or_else(|| {
                self.seats.push(Seat::default());
                self.seats.len() - 1
            })
        })
    }

    /// Takes in what the threads have done since `search` was made. `living` has the oldest first.
    pub fn note_stillness(&mut self, search: &Search, living: &[i32]) {
        let ages: BTreeMap<_, _> = living.iter().copied().zip(0..).collect();
        let has_ended = |id: &i32| search.known.contains(id) && !ages.contains_key(id);
        self.named_threads.retain(|id| !has_ended(id));
        let mut callers = Vec::from_iter(self.callers());
        callers.sort_by_key(|(id, _)| ages.get(id).copied().unwrap_or(usize::MAX));
        let inside = callers.iter().filter(|&&(_, caller)| self.is_parked(caller));
        let inside = BTreeSet::from_iter(inside.map(|&(id, _)| id));
        self.saw_outsider = living.iter().any(|id| !inside.contains(id));
        if self.saw_outsider {
            self.last_chance = LastChance::Open;
        }
        self.helpers.retain(|(id, _), &mut caller| {
            let is_gone = has_ended(id) && !inside.contains(id);
            if is_gone {
                self.world.retire(caller);
                self.vacant_seats.push(caller);
            }
            !is_gone
        });
        self.world.admit(&Vec::from_iter(callers.into_iter().map(|(_, caller)| caller)));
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
        // A binding shows the exception itself, so its report leads with the reason.
        let finding = if self.options.is_bound { finding.behind_its_race() } else { finding };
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

    fn publish(&mut self, mut verdict: (Report, Error)) {
        if let Some(path) = self.world.log.path() {
            let written = self.world.write_trace(path, &verdict.0.to_string());
            verdict.0.note_trace(written.map(|()| path));
        }
        self.verdict = Some(verdict);
        self.wake_all();
    }

    pub fn wake_all(&self) {
        for seat in &self.seats {
            seat.wake.notify_one();
        }
    }
}
