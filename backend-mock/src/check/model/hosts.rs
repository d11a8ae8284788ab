//! Hosts, and the threads that are blocked in their calls.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use shmem_api::Error;
use shmem_api::backend::{Atomic, Wait};

use super::order::Clock;
use super::peer_stores::PeerStores;
use super::schedule::Task;
use super::shadow::Mode;
use super::streams::{Marker, Stream};
use super::waits::{mode_of, span_of};
use super::{Call, Checked, Span, Waiting, World};

/// A host that has made this many calls lets everything else run, in case it is waiting for that.
const SLICE: u64 = 512;

/// A few polls are not yet a loop, and must not bend the schedule.
const FREE_POLLS: u64 = 4;

/// One PE's host.
#[derive(Default)]
pub struct Host {
    /// By thread.
    pub actors: Vec<u32>,
    /// What those that have ended knew.
    pub(super) of_ended_threads: Clock,
    /// Teams by slot.
    pub teams: BTreeMap<usize, usize>,
    /// How many collectives it has called, by team and by whether they were for a stream.
    pub collectives: BTreeMap<(usize, bool), u64>,
    pub(super) peer_stores: PeerStores,
    pub streams_made: usize,
    pub closed_streams: Vec<usize>,
    /// Where its heap ends.
    pub grown: usize,
    pub allocations: u64,
    pub calls: u64,
    pub last_call: Option<Call>,
    /// The last poll in this slice that showed nothing new.
    pub last_poll: Option<Call>,
    pub failure: Option<Error>,
    pub has_left: bool,
    /// How many of its callers wait for a stream to drain.
    pub(super) draining: usize,
    /// The PE whose memory it has just polled in vain.
    watched: Option<usize>,
    last_read: Option<(Span, u64)>,
}

impl Host {
    pub(super) fn new(actor: u32, grown: usize) -> Self {
        Self { actors: vec![actor], grown, ..Self::default() }
    }

    pub fn count_collective(&mut self, team: usize, on_stream: bool) {
        *self.collectives.entry((team, on_stream)).or_default() += 1;
    }
}

/// When a host wait gives up.
#[derive(Clone, Copy)]
pub struct Deadline {
    pub virtual_time: Duration,
    /// It counts only while a thread that the engine does not schedule could still end the wait.
    pub real_time: Instant,
}

/// What a blocked call needs.
pub enum Want {
    /// That all other threads of the program stand still too.
    Gate,
    /// That its siblings have run first.
    Held,
    /// Only to be picked by the scheduler.
    Turn,
    /// To be picked once nothing else can step, or once something changes on the PE that it polls.
    Rest(Option<usize>),
    Signals(Waiting, Option<Deadline>),
    Event(Marker),
    /// That this many of a stream's operations have landed. It orders nothing.
    Drained(usize, u64, Option<Deadline>),
    /// That a stream has run all that it has.
    Idle(usize, Resolve),
    /// The other members of a host collective.
    Exchange,
    Gathered(Arc<[u8]>),
    /// The end of the world.
    Verdict,
}

/// Why a host waits for its stream to become idle.
#[derive(Clone, Copy, PartialEq)]
pub enum Resolve {
    /// To learn what the stream knows.
    Synchronize,
    /// Only to run the stream's next operation itself. It learns nothing, and gives up if nothing else can step.
    CatchUp,
}

pub enum Answer {
    Nothing,
    GaveUp,
    Signal(usize, u64),
    Gathered(Arc<[u8]>),
}

#[derive(Default)]
pub struct Callers {
    /// By caller: what it is blocked in. Caller `n` is PE `n`'s own thread; the rest come and go.
    pub parked: Vec<Option<(Call, Want)>>,
    /// Callers that may go on, for the engine to resume.
    pub answered: Vec<(usize, Answer)>,
    resting: VecDeque<Task>,
    /// Polls that showed nothing new, since the last sign of progress.
    pub fruitless: u64,
    /// Virtual time that passed with no step.
    slept: Duration,
}

impl Callers {
    pub(super) fn new(n_pes: usize) -> Self {
        Self { parked: (0..n_pes).map(|_| None).collect(), ..Self::default() }
    }
}

/// Calls that are complete on return.
impl World {
    pub fn write(&mut self, dst: Span, src: &[u8], call: Call) -> Checked {
        let epoch = self.order.tick(self.host_actor(call));
        self.touch(dst, Mode::Write, call, epoch)?;
        self.overwrite(dst).write(dst, src);
        Ok(())
    }

    pub fn read(&mut self, dst: &mut [u8], src: Span, call: Call) -> Checked {
        let epoch = self.order.tick(self.host_actor(call));
        self.touch(src, Mode::Read, call, epoch)?;
        self.memory.read(dst, src);
        let read = Some((src, self.writes));
        if std::mem::replace(&mut self.hosts[call.pe].last_read, read) == read {
            self.note_fruitless(call, src.pe().unwrap_or(call.pe));
        }
        Ok(())
    }

    pub fn atomic(&mut self, atomic: &Atomic, fetches: bool, call: Call) -> Checked<u64> {
        let epoch = self.order.tick(self.host_actor(call));
        self.touch(span_of(atomic), mode_of(atomic), call, epoch)?;
        let clock = self.order.clock(epoch.actor).clone();
        Ok(self.apply(atomic, epoch.into(), clock, fetches.then_some(call)))
    }

    pub fn begin_host_wait(&mut self, wait: Wait, call: Call) -> Checked<Waiting> {
        self.begin_wait(wait, call, self.host_actor(call))
    }

    pub fn test(&mut self, wait: Wait, call: Call) -> Checked<Option<(usize, u64)>> {
        let mut waiting = self.begin_host_wait(wait, call)?;
        let found = self.try_wait(&mut waiting, call, self.host_actor(call));
        if found.is_none() {
            self.note_fruitless(call, call.pe);
        }
        Ok(found)
    }

    pub fn is_idle(&mut self, stream: usize, resolve: Resolve, call: Call) -> bool {
        let Stream { queue, actor, .. } = &self.streams[stream];
        if queue.is_empty() && resolve == Resolve::Synchronize {
            self.order.join(self.host_actor(call), &self.order.clock(*actor).clone());
        }
        queue.is_empty()
    }

    /// Whether an event is done. If so, the host learns what its stream knew.
    pub fn has_passed(&mut self, marker: &Marker, call: Call) -> bool {
        marker.get().inspect(|(clock, _)| self.order.join(self.host_actor(call), clock)).is_some()
    }
}

/// Blocking and polling.
impl World {
    /// Virtual time: a step takes a microsecond.
    pub fn time(&self) -> Duration {
        Duration::from_micros(self.steps) + self.callers.slept
    }

    pub fn deadline_after(&self, limit: Duration) -> Deadline {
        Deadline { virtual_time: self.time() + limit, real_time: Instant::now() + limit }
    }

    pub fn park(&mut self, caller: usize, call: Call, want: Want) {
        match want {
            Want::Gate | Want::Held | Want::Exchange | Want::Verdict => {}
            Want::Rest(_) => self.rest(Task::Caller(caller)),
            _ => self.schedule.push(Task::Caller(caller), call.pe),
        }
        self.hosts[call.pe].draining +=
            usize::from(matches!(want, Want::Drained(..) | Want::Idle(..)));
        if self.callers.parked.len() <= caller {
            self.callers.parked.resize_with(caller + 1, || None);
        }
        self.callers.parked[caller] = Some((call, want));
    }

    pub(super) fn end_exchange(&mut self, caller: usize, gathered: Arc<[u8]>) {
        if let Some((call, _)) = self.callers.parked[caller] {
            self.park(caller, call, Want::Gathered(gathered));
        }
    }

    pub(super) fn step_caller(&mut self, caller: usize) -> Checked {
        let (call, mut want) =
            self.callers.parked[caller].take().expect("only a parked caller steps");
        let answer = match &mut want {
            Want::Signals(waiting, _) => {
                let found = self.try_wait(waiting, call, self.host_actor(call));
                found.map(|(index, value)| Answer::Signal(index, value))
            }
            Want::Event(marker) => self.has_passed(marker, call).then_some(Answer::Nothing),
            Want::Drained(stream, count, _) => {
                self.streams[*stream].has_landed(*count).then(|| {
                    self.hosts[call.pe].draining -= 1;
                    Answer::Nothing
                })
            }
            &mut Want::Idle(stream, resolve) => self.is_idle(stream, resolve, call).then(|| {
                self.hosts[call.pe].draining -= 1;
                Answer::Nothing
            }),
            Want::Gathered(bytes) => Some(Answer::Gathered(bytes.clone())),
            Want::Turn | Want::Rest(_) => Some(Answer::Nothing),
            Want::Gate | Want::Held | Want::Exchange | Want::Verdict => {
                unreachable!("it is not scheduled")
            }
        };
        match answer {
            Some(answer) => self.callers.answered.push((caller, answer)),
            None => {
                self.callers.parked[caller] = Some((call, want));
                self.blocked[call.pe].push(Task::Caller(caller));
            }
        }
        Ok(())
    }

    /// Counts a call, and says whether its host should let the others run first.
    pub fn count_call(&mut self, call: Call) -> Option<Want> {
        let host = &mut self.hosts[call.pe];
        host.calls += 1;
        let watched = host.watched.take().filter(|_| self.callers.fruitless > FREE_POLLS);
        if !host.calls.is_multiple_of(SLICE) {
            return watched.map(|pe| Want::Rest(Some(pe)));
        }
        // A whole slice with no poll in it was work.
        if watched.is_none() && host.last_poll.take().is_none() {
            self.callers.fruitless = 0;
        }
        Some(Want::Rest(None))
    }

    pub fn note_fruitless(&mut self, poll: Call, watched: usize) {
        self.callers.fruitless += 1;
        if poll.kernel.is_none() {
            let host = &mut self.hosts[poll.pe];
            (host.last_poll, host.watched) = (Some(poll), Some(watched));
        }
    }

    /// Whether a loop has polled in vain since `fruitless` was `before`.
    pub(super) fn has_polled_since(&self, before: u64) -> bool {
        self.callers.fruitless > before.max(FREE_POLLS)
    }

    /// Holds a task back until nothing else can step.
    pub(super) fn rest(&mut self, task: Task) {
        self.callers.resting.push_back(task);
    }

    pub(super) fn wake_pollers(&mut self, pe: usize) {
        let Callers { resting, parked, .. } = &mut self.callers;
        resting.retain(|&task| {
            let Task::Caller(caller) = task else { return true };
            match parked[caller] {
                Some((call, Want::Rest(Some(watched)))) if watched == pe => {
                    self.schedule.push(task, call.pe);
                    false
                }
                _ => true,
            }
        });
    }

    pub fn has_resting(&self) -> bool {
        !self.callers.resting.is_empty()
    }

    /// Resumes the caller or block that has rested longest, after `pause` of virtual time if it is polling.
    pub fn resume_resting(&mut self, pause: Duration) {
        let caller = match self.callers.resting.pop_front() {
            Some(Task::Caller(caller)) => caller,
            Some(task @ Task::Block(id)) => {
                return self.schedule.push(task, self.blocks[&id].call.pe);
            }
            _ => return,
        };
        if let Some((_, Want::Rest(Some(_)))) = self.callers.parked[caller].take() {
            self.callers.slept += pause;
        }
        self.callers.answered.push((caller, Answer::Nothing));
    }

    /// A caller that waits only to catch up with its stream, if there is one.
    pub fn catching_up(&self) -> Option<usize> {
        let mut parked = self.callers.parked.iter();
        parked.position(|it| matches!(it, Some((_, Want::Idle(_, Resolve::CatchUp)))))
    }

    /// Ends that wait. Nothing is ready to step.
    pub fn give_up(&mut self, caller: usize) {
        let Some((call, _)) = self.callers.parked[caller].take() else { return };
        self.blocked[call.pe].retain(|&task| task != Task::Caller(caller));
        self.hosts[call.pe].draining -= 1;
        self.callers.answered.push((caller, Answer::GaveUp));
    }

    /// The host waits that have a deadline.
    pub fn deadlines(&self) -> impl Iterator<Item = (usize, Deadline)> {
        self.callers.parked.iter().enumerate().filter_map(|(caller, parked)| match parked {
            Some((_, Want::Signals(_, deadline) | Want::Drained(.., deadline))) => {
                Some((caller, (*deadline)?))
            }
            _ => None,
        })
    }

    /// Ends a host wait at its deadline. Nothing is ready to step.
    pub fn expire(&mut self, caller: usize, deadline: Deadline) {
        let Some((call, want)) = self.callers.parked[caller].take() else { return };
        self.hosts[call.pe].draining -= usize::from(matches!(want, Want::Drained(..)));
        self.callers.slept += deadline.virtual_time.saturating_sub(self.time());
        self.blocked[call.pe].retain(|&task| task != Task::Caller(caller));
        self.note_fruitless(call, call.pe);
        self.callers.answered.push((caller, Answer::Nothing));
    }
}
