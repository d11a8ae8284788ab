//! The way in for the program's threads, and the watchdog for those that never come back.

use std::io::{Write, stderr};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;
use std::{process, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};
use shmem_api::backend::Neighbourhood;
use shmem_api::internal::is_bookkeeping;
use shmem_api::{Error, Operation, Result, Settings};

use super::Options;
use super::control::{Control, LastChance, Owner};
use super::model::hosts::{Answer, Want};
use super::model::{Call, Checked, World};
use super::source::BoundCall;
use super::threads::{self, Census, ENGINE_PREFIX, Search};

/// How often the watchdog looks, while only a thread outside the engine can get things moving.
const STALLED_TICK: Duration = Duration::from_millis(2);
const LONGEST_TICK: Duration = Duration::from_millis(100);

/// How long a failure is kept from the other PEs because one of them makes no call.
const AFTERMATH_TIME: Duration = Duration::from_secs(1);

/// How long a thread may sleep or compute before its siblings go on without it. An interpreter is slower.
const PATIENCE: Duration = Duration::from_millis(200);
const BOUND_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Engine {
    control: Mutex<Control>,
    watchdog: Condvar,
    pub settings: Settings,
    /// By PE.
    pub neighbourhoods: Vec<Neighbourhood>,
}

impl Engine {
    pub fn start(settings: &Settings, options: Options, seed: u64) -> Result<Arc<Self>> {
        settings.validate()?;
        let neighbourhoods = (0..settings.pes)
            .map(|pe| settings.neighbourhood(pe, settings.pes))
            .collect::<Result<Vec<_>>>()?;
        let control =
            Mutex::new(Control::new(World::new(settings, &neighbourhoods, seed)?, options, seed));
        let engine = Arc::new(Self {
            control,
            watchdog: Condvar::new(),
            settings: settings.clone(),
            neighbourhoods,
        });
        let watched = engine.clone();
        let spawned = thread::Builder::new()
            .name(format!("{ENGINE_PREFIX}watchdog"))
            .spawn(move || watched.watch());
        spawned.map(|_| engine).map_err(|error| Error::Launch {
            reason: format!("the system has no thread for the checker's watchdog: {error}"),
        })
    }

    /// For what takes no step and never blocks. The typed layer may hold its own locks meanwhile.
    pub fn lock(&self) -> MutexGuard<'_, Control> {
        self.control.lock()
    }

    /// The address at which `viewer` sees `pe`'s heap, if it is mapped.
    pub fn base(&self, viewer: usize, pe: usize) -> Option<usize> {
        let is_mapped = self.neighbourhoods[viewer].mapped.contains(&pe);
        is_mapped.then(|| self.lock().world.memory.base(pe))
    }

    /// Makes the calling thread its PE's own, and waits for its first turn.
    pub fn arrive(&self, call: Call) -> Result<()> {
        let mut control = self.lock();
        control.status(call.pe)?;
        if control.owners[call.pe].is_some() {
            return Ok(());
        }
        // A binding's runtime starts pools of threads that never make a call.
        let old_tag = (!control.options.is_bound).then(|| control.tag.wear());
        control.owners[call.pe] = Some(Owner { id: threads::current(), old_tag });
        let mut turn = self.seat(control, call);
        turn.control.world.park(call.pe, call, Want::Verdict);
        turn.control.count_arrival();
        turn.wait().map(drop)
    }

    /// Begins a call of the program.
    pub fn enter(&self, call: Call) -> Result<Turn<'_>> {
        let mut turn = self.enter_uncounted(call)?;
        let call = turn.call;
        turn.log.begin_on_host(call);
        if !call.site.is_internal() && call.operation != Operation::Finish {
            turn.hosts[call.pe].last_call = Some(call);
        }
        if is_bookkeeping(call.operation) {
            return Ok(turn);
        }
        let (made, control) = (turn.hosts[call.pe].calls, &mut *turn.control);
        if control.options.kills.contains(&(call.pe, made)) {
            let message = format!("`Checker::kill` ended the PE after {made} calls");
            control.begin_failure(call.pe, &Error::Vendor { call: "a call", message });
            control.end_failure();
            control.status(call.pe)?;
        }
        if made >= control.options.call_limit {
            let finding = control.world.too_many_calls(call);
            turn.check::<()>(Err(finding.into()))?;
        }
        if let Some(rest) = turn.count_call(call) {
            turn.block(rest)?;
        }
        Ok(turn)
    }

    /// Begins a call that the typed layer makes for its own ends.
    pub fn enter_uncounted(&self, call: Call) -> Result<Turn<'_>> {
        let control = self.lock();
        control.status(call.pe)?;
        let mut turn = self.seat(control, call);
        let is_known = turn.gate.threads.get(turn.caller).is_some_and(Option::is_some);
        if turn.control.has_threads && !(is_known && BoundCall::is_in_progress()) {
            turn.block(Want::Gate)?;
        }
        turn.call.thread = turn.gate.threads[turn.caller].as_ref().map_or(0, |it| it.number);
        Ok(turn)
    }

    fn seat<'a>(&'a self, mut control: MutexGuard<'a, Control>, call: Call) -> Turn<'a> {
        // Threads come to the gate in no fixed order, which must not show in the time.
        control.world.steps += u64::from(!control.has_threads);
        let caller = control.caller_of(threads::current(), call.pe);
        Turn { engine: self, control, caller, call }
    }

    /// Ends the world because `call`'s PE has failed, and returns once the other PEs can know.
    pub fn fail(&self, call: Call, error: &Error) {
        let Ok(mut turn) = self.enter_uncounted(call) else { return };
        turn.control.begin_failure(call.pe, error);
        turn.control.wake_all();
        turn.control.world.park(turn.caller, turn.call, Want::Verdict);
        turn.give_way();
        let wake = turn.control.seats[turn.caller].wake.clone();
        while turn.control.report().is_none() {
            wake.wait(&mut turn.control);
        }
    }

    /// `pe` takes no further part, and its calls return `error`.
    pub fn leave(&self, pe: usize, error: &Error) {
        let mut control = self.lock();
        if std::mem::replace(&mut control.world.hosts[pe].has_left, true) {
            return;
        }
        match &control.owners[pe] {
            Some(Owner { id, old_tag: Some(tag) }) if *id == threads::current() => _ = tag.wear(),
            Some(_) => {}
            None => control.count_arrival(),
        }
        control.world.hosts[pe].failure.get_or_insert_with(|| error.clone());
        let is_parked = control.world.callers.parked[pe].is_some();
        if is_parked || !control.helpers.is_empty() {
            control.wake_all();
        }
        control.world.steps += 1;
        if control.is_deserted() {
            self.watchdog.notify_one();
        } else if control.report().is_none() {
            control.running = control.running.saturating_sub(usize::from(!is_parked));
            self.drive(&mut control);
        }
    }

    fn drive(&self, control: &mut Control) {
        if !control.has_threads {
            control.drive();
        }
        if control.has_threads || control.is_stalled {
            self.watchdog.notify_one();
        }
    }

    /// From now on the watchdog steps, and knows of the thread that has this id.
    pub fn note_thread(&self, id: i32) {
        let mut control = self.lock();
        control.named_threads.insert(id);
        control.has_threads = true;
        self.watchdog.notify_one();
    }

    fn watch(&self) {
        let mut control = self.lock();
        let (limit, n_pes) = (control.options.wall_limit, control.owners.len());
        // Ticks are added up, so that time spent stopped in a debugger does not count.
        let (mut idle, mut census) = (Duration::ZERO, Census::default());
        let patience = if control.options.is_bound { BOUND_PATIENCE } else { PATIENCE };
        while !control.is_deserted() {
            let steps = control.world.steps;
            if control.has_threads && control.awaited == 0 && control.report().is_none() {
                let search = control.search(false);
                MutexGuard::unlocked(&mut control, || census.await_stillness(&search, patience));
                // A thread that the search did not know of may have been running.
                if control.is_deserted() || !control.search(false).known.is_subset(&search.known) {
                    continue;
                }
                control.note_stillness(&search, &census.living);
                control.drive();
                if !control.is_stalled {
                    idle = Duration::ZERO;
                    continue;
                }
            }
            let tick = if control.is_stalled { STALLED_TICK } else { LONGEST_TICK.min(limit / 4) };
            let timed_out = self.watchdog.wait_for(&mut control, tick).timed_out();
            if control.last_chance == LastChance::Due {
                control.last_chance = LastChance::Missed;
                let search = Search { tag: None, ..control.search(false) };
                let await_all = || Census::default().await_stillness(&search, patience);
                MutexGuard::unlocked(&mut control, await_all);
            }
            if control.is_stalled && !control.has_threads {
                control.drive();
            }
            if control.world.steps != steps || control.awaited == n_pes {
                idle = Duration::ZERO;
            } else if timed_out {
                idle += tick;
            }

            if control.is_failing() && idle >= AFTERMATH_TIME.min(limit) {
                control.end_failure();
                idle = Duration::ZERO;
            } else if idle >= limit {
                let Some(report) = control.report() else {
                    // Failing the others' calls frees it, if it is waiting for one of them.
                    let finding = control.world.blocked_outside(limit);
                    control.conclude(finding);
                    idle = limit.saturating_sub(AFTERMATH_TIME * 5);
                    continue;
                };
                if control.options.is_bound {
                    return;
                }
                // Straight to the stream: the test harness would never show what it had captured.
                let _ = writeln!(
                    stderr(),
                    "{report}\nanyshmem: aborting, because a PE has not returned and a thread cannot be stopped"
                );
                process::abort();
            }
        }
    }
}

/// One call in progress. It holds the engine's lock, except while it is blocked.
pub(super) struct Turn<'a> {
    engine: &'a Engine,
    control: MutexGuard<'a, Control>,
    pub caller: usize,
    /// With its thread's number.
    pub call: Call,
}

impl Turn<'_> {
    /// Ends the world if a step has uncovered a fault.
    pub fn check<T>(&mut self, checked: Checked<T>) -> Result<T> {
        checked.map_err(|finding| {
            self.control.conclude(*finding);
            self.control.status(self.call.pe).expect_err("the world has just ended")
        })
    }

    /// Lets others run until this call has what it wants.
    pub fn block(&mut self, want: Want) -> Result<Answer> {
        self.control.world.park(self.caller, self.call, want);
        self.wait()
    }

    /// The same, for a caller that has been parked.
    pub fn wait(&mut self) -> Result<Answer> {
        self.give_way();
        loop {
            if let Some(answer) = self.control.seats[self.caller].answer.take() {
                // The world may have ended while this thread was waking.
                return self.control.status(self.call.pe).map(|()| answer);
            }
            self.control.status(self.call.pe)?;
            self.control.seats[self.caller].wake.clone().wait(&mut self.control);
        }
    }

    fn give_way(&mut self) {
        self.control.running = self.control.running.saturating_sub(1);
        self.engine.drive(&mut self.control);
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.control.world.log.end_on_host(self.call);
    }
}

impl Deref for Turn<'_> {
    type Target = World;

    fn deref(&self) -> &World {
        &self.control.world
    }
}

impl DerefMut for Turn<'_> {
    fn deref_mut(&mut self) -> &mut World {
        &mut self.control.world
    }
}
