//! The threads on which blocks run. One runs only while the model waits for its next question, so a
//! kernel's accesses, like all others, happen under the engine's lock.

use std::io::{self, Write, stderr};
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};
use std::{process, thread};

use shmem_api::backend::Place;

use super::memory::Span;
use super::threads::ENGINE_PREFIX;
use super::trace::{Step, Trace};
use crate::runner::{Access, Event, Host, Launch, Origin, Request, STACK_BYTES, Wait};

/// A block that has made this many accesses lets everything else run, in case it is waiting for that.
const SLICE: u32 = 16 << 10;

/// Ticks are added up, so that time spent stopped in a debugger does not count.
const TICK: Duration = Duration::from_millis(100);

/// How long past the wall-clock limit a block has to ask something, which lets it be stopped.
const GRACE: Duration = Duration::from_secs(5);

/// A launch that may be run.
pub(super) struct Vouched {
    launch: Launch,
    /// The arguments that point to private memory.
    pub private: Vec<usize>,
    /// How long one block may compute.
    pub wall_limit: Duration,
}

impl Vouched {
    /// # Safety
    /// The kernel is sound with its arguments, whose memory is valid whenever a worker is resumed.
    pub unsafe fn new(launch: Launch, private: Vec<usize>, wall_limit: Duration) -> Self {
        Self { launch, private, wall_limit }
    }
}

impl std::ops::Deref for Vouched {
    type Target = Launch;

    fn deref(&self) -> &Launch {
        &self.launch
    }
}

/// Why a block has stopped.
pub(super) enum Question {
    /// It has ended, and the worker wants another, which will have this shared memory.
    Next(Range<usize>),
    Call {
        thread: u16,
        request: Request,
        line: Origin,
        /// Whether accesses to a transfer's local side are checked. Those to a thread's own variables are not.
        is_watched: bool,
    },
    Pause,
    Waits {
        waits: Vec<Wait>,
        is_idle: bool,
    },
    Refused(String, Origin),
}

pub(super) enum Reply {
    /// A call's result, or the next block's number.
    Value(u64),
    Waits(Vec<Wait>),
}

/// Dropping it ends its thread, which touches no more of the program's memory.
pub(super) struct Worker {
    launch: Arc<Vouched>,
    replies: Sender<Reply>,
    questions: Receiver<(Vec<Step>, Question)>,
    /// How long the present block has computed.
    busy: Duration,
    pub shared: Range<usize>,
}

impl Worker {
    /// It waits for its first block's number, and reports the accesses that start in `watched`.
    pub fn start(launch: &Arc<Vouched>, watched: Vec<Range<usize>>) -> io::Result<Self> {
        let ((replies, inbox), (outbox, questions)) = (channel(), channel());
        let trace = Trace::new(watched, launch.grid.threads().iter().product());
        let mut host = Asker { outbox, inbox, trace, count: 0 };
        let (vouched, builder) = (launch.clone(), thread::Builder::new().stack_size(STACK_BYTES));
        // SAFETY: the launch is vouched for, and a block goes on only when it gets a reply.
        let run = move || unsafe { vouched.launch.run(&mut host) };
        // With a name of its own, it does not pass for a thread of the program.
        builder.name(format!("{ENGINE_PREFIX}block")).spawn(run)?;
        match questions.recv() {
            Ok((_, Question::Next(shared))) => Ok(Self {
                launch: launch.clone(),
                replies,
                questions,
                busy: Duration::ZERO,
                shared,
            }),
            _ => Err(io::ErrorKind::OutOfMemory.into()),
        }
    }

    /// Runs the block until it has a question, and gives what its threads did meanwhile.
    pub fn resume(&mut self, reply: Reply) -> (Vec<Step>, Question) {
        self.replies.send(reply).expect("a worker lives until it is dropped");
        let (start, mut silence) = (Instant::now(), Duration::ZERO);
        loop {
            match self.questions.recv_timeout(TICK) {
                Ok(asked) => {
                    self.busy = match asked.1 {
                        Question::Next(_) => Duration::ZERO,
                        _ => self.busy + start.elapsed().min(silence + TICK),
                    };
                    return asked;
                }
                Err(RecvTimeoutError::Timeout) => silence += TICK,
                Err(RecvTimeoutError::Disconnected) => unreachable!("a worker ends when dropped"),
            }
            if silence.saturating_sub(GRACE) > self.launch.wall_limit {
                // Straight to the stream: the test harness would never show what it had captured.
                let _ = writeln!(
                    stderr(),
                    "anyshmem: aborting, because `{}` has looped for {silence:?} without touching \
                     memory, and a thread cannot be stopped",
                    self.launch.kernel.name
                );
                process::abort();
            }
        }
    }

    /// The private memory that its present question names.
    pub fn span(&self, address: usize, bytes: usize) -> Span {
        // SAFETY: the launch vouches for a call's memory, and the block stands still until it gets its reply.
        unsafe { Span::at(Place::Private { address }, bytes) }
    }

    pub fn is_overdue(&self) -> bool {
        self.busy > self.launch.wall_limit
    }
}

/// The worker's own side.
struct Asker {
    outbox: Sender<(Vec<Step>, Question)>,
    inbox: Receiver<Reply>,
    trace: Trace,
    count: u32,
}

impl Asker {
    fn ask(&mut self, question: Question) -> Option<Reply> {
        self.outbox.send((self.trace.take_steps(), question)).ok()?;
        self.inbox.recv().ok()
    }

    fn ask_value(&mut self, question: Question) -> Option<u64> {
        match self.ask(question)? {
            Reply::Value(value) => Some(value),
            Reply::Waits(_) => unreachable!("only waits are answered so"),
        }
    }
}

impl Host for Asker {
    fn next_block(&mut self) -> Option<u64> {
        self.count = 0;
        self.trace.meet_block();
        self.ask_value(Question::Next(self.trace.shared.clone()))
    }

    fn perform(&mut self, thread: u16, request: Request, line: Origin) -> Option<u64> {
        let is_watched = match request {
            Request::Pause => {
                self.trace.report_settled();
                return self.ask_value(Question::Pause);
            }
            Request::Put(moved, _) | Request::Get(moved) => self.trace.is_watched(moved.local),
            _ => true,
        };
        self.trace.step_out(thread);
        self.ask_value(Question::Call { thread, request, line, is_watched })
    }

    fn wait(&mut self, waits: &mut [Wait], is_idle: bool) -> Option<()> {
        self.trace.report_settled();
        if let Reply::Waits(answered) =
            self.ask(Question::Waits { waits: waits.into(), is_idle })?
        {
            waits.copy_from_slice(&answered);
        }
        Some(())
    }

    fn refuse(&mut self, mistake: String, line: Origin) {
        self.ask(Question::Refused(mistake, line));
    }

    fn access(&mut self, access: Access) -> bool {
        self.count += 1;
        if self.count > SLICE {
            self.count = 0;
            return false;
        }
        self.trace.access(access);
        true
    }

    fn is_global(&self, address: usize) -> bool {
        self.trace.is_watched(address) && !self.trace.shared.contains(&address)
    }

    fn event(&mut self, event: Event, subject: u64, detail: u64) {
        self.trace.event(event, subject, detail);
    }
}
