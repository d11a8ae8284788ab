//! The library's one life in this process, and the thread that keeps it.
//!
//! Over TCP, a PE serves its peers' gets and atomics only while it is inside the library. So the keeper
//! thread calls in whenever nobody else does. It also starts and finishes the library, because those
//! calls wait for all PEs with no deadline, and only a caller on another thread can give up on them.

use std::ffi::{c_int, c_long, c_void};
use std::fmt::Display;
use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{io, process, ptr, thread};

use parking_lot::Mutex;
use shmem_api::backend::Join;
use shmem_api::{Error, Result, Settings, internal};

use crate::heap::{Heap, Plan};
use crate::library::Library;
use crate::sys::{self, Api};
use crate::{environment, unavailable};

/// How often the keeper calls in, if some PE is not mapped and if all are.
const SERVE_EVERY: Duration = Duration::from_micros(100);
const SERVE_MAPPED_EVERY: Duration = Duration::from_millis(2);

/// How long a process that exits without a finish waits for the others to do the same.
const LINGER: Duration = Duration::from_secs(1);
/// The library's own start and finish take this long on a busy host, whatever `SHMEM_TIMEOUT` says.
const LEAST_TIMEOUT: Duration = Duration::from_secs(10);

const EVERY_PE: usize = usize::MAX;

static SESSION: OnceLock<Session> = OnceLock::new();

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    fn fflush(stream: *mut c_void) -> c_int;
    safe fn _exit(status: c_int) -> !;
}

/// The answer says whether the library was shut down.
enum Request {
    /// All PEs are known to be finishing.
    Finish,
    /// This process is exiting.
    Leave,
}

pub(crate) struct Session {
    library: &'static Library,
    pub rank: usize,
    pub n_pes: usize,
    pub heap: Heap,
    /// Held during every call, which is all that `SHMEM_THREAD_SERIALIZED` asks.
    is_open: Mutex<bool>,
    /// The PE that the latest call was for.
    target: AtomicUsize,
    all_mapped: bool,
    timeout: Duration,
    process: u32,
    requests: Sender<(Request, Sender<bool>)>,
}

impl Session {
    pub fn start(
        library: &'static Library,
        join: &Join,
        settings: &Settings,
    ) -> Result<&'static Self> {
        static WAS_STARTED: Mutex<bool> = Mutex::new(false);
        let mut was_started = WAS_STARTED.lock();
        if *was_started {
            return Err(unavailable(
                "OpenSHMEM has one PE per process, and this one has already started a world; keep \
                 using that one, or start another process",
            ));
        }
        let plan = Plan::new(settings, join.local.map_or(1, |(_, size)| size))?;
        environment::prepare(library, join, plan.library_bytes())?;
        *was_started = true;

        let (timeout, (started, news)) = (settings.timeout.max(LEAST_TIMEOUT), mpsc::channel());
        let keep = move || {
            let (requests, inbox) = mpsc::channel();
            // SAFETY: this runs once, and nobody else can reach the library yet.
            let opened = unsafe { Self::open(library, plan, timeout, requests) };
            let opened = opened.map(|session| SESSION.get_or_init(|| session));
            let _ = started.send(opened.clone());
            opened.inspect(|session| session.keep(&inbox)).ok();
        };
        let keeper = thread::Builder::new().name("openshmem".into()).stack_size(16 << 20);
        keeper.spawn(keep).map_err(|error| Error::Launch {
            reason: format!("no thread can be made for OpenSHMEM: {error}"),
        })?;
        news.recv_timeout(timeout).map_err(|_| {
            let waiting_for = format!(
                "all {} PEs to join OpenSHMEM's start-up (with SHMEM_RENDEZVOUS set to a folder that \
                 all hosts share, absent PEs are named)",
                join.n_pes
            );
            internal::timeout(join.rank, waiting_for, timeout)
        })?
    }

    /// # Safety
    /// The library has not been started, and no other thread calls it.
    unsafe fn open(
        library: &'static Library,
        plan: Plan,
        timeout: Duration,
        requests: Sender<(Request, Sender<bool>)>,
    ) -> Result<Self> {
        let (api, wanted, mut provided) = (&library.api, sys::SHMEM_THREAD_SERIALIZED as c_int, 0);
        // SAFETY: the caller's promise.
        let status = unsafe { (api.shmem_init_thread)(wanted, &mut provided) };
        if status != 0 || provided < wanted {
            let message = format!(
                "it gave status {status} and thread level {provided}; level {wanted} \
                 (SHMEM_THREAD_SERIALIZED) is needed"
            );
            return Err(Error::Vendor { call: "shmem_init_thread", message });
        }
        // SAFETY: it has started.
        let (rank, n_pes) = unsafe { ((api.shmem_my_pe)() as usize, (api.shmem_n_pes)() as usize) };
        // SAFETY: as above.
        let heap = unsafe { Heap::allocate(api, plan, n_pes) }?;
        // Handlers run in reverse order, so this one runs while the library is still whole.
        // SAFETY: it ignores its argument.
        unsafe { on_exit(leave_at_exit, ptr::null_mut()) };
        Ok(Self {
            library,
            rank,
            n_pes,
            all_mapped: heap.mapped.iter().all(Option::is_some),
            heap,
            is_open: Mutex::new(true),
            target: AtomicUsize::new(rank),
            timeout,
            process: process::id(),
            requests,
        })
    }

    /// Gives `work` the library to itself, for calls that concern `pe`.
    #[inline]
    pub fn call<T>(&self, pe: usize, work: impl FnOnce(&Api, c_int) -> T) -> Result<T> {
        let is_open = self.is_open.lock();
        self.target.store(pe, Relaxed);
        if *is_open { Ok(work(&self.library.api, pe as c_int)) } else { Err(Error::Finished) }
    }

    /// The same, for calls that concern no one PE.
    #[inline]
    pub fn call_all(&self, work: impl FnOnce(&Api)) -> Result<()> {
        self.call(EVERY_PE, |api, _| work(api))
    }

    /// Serves the peers, unless they help themselves.
    ///
    /// # Safety
    /// It is called within [`call`](Self::call).
    #[inline]
    pub unsafe fn serve_unmapped_peers(&self) {
        if !self.all_mapped {
            // SAFETY: the caller's promise is the same.
            unsafe { self.serve() }
        }
    }

    /// # Safety
    /// The lock is held, and the library is open.
    unsafe fn serve(&self) {
        let never = (self.departures(), sys::SHMEM_CMP_EQ as c_int, -1);
        // SAFETY: the caller's promise, and the word is symmetric.
        unsafe {
            match self.library.progress {
                Some(progress) => progress(),
                None => _ = (self.library.api.shmem_long_test)(never.0, never.1, never.2),
            }
        }
    }

    fn departures(&self) -> *mut c_long {
        ptr::with_exposed_provenance_mut(self.heap.departures)
    }

    /// Shuts the library down. Collective.
    pub fn finish(&self) -> Result<()> {
        match self.ask(Request::Finish, self.timeout) {
            Err(RecvTimeoutError::Timeout) => {
                Err(internal::timeout(self.rank, "shmem_finalize".into(), self.timeout))
            }
            done => done.map(drop).map_err(|_| Error::Finished),
        }
    }

    fn ask(&self, request: Request, limit: Duration) -> Result<bool, RecvTimeoutError> {
        let (done, news) = mpsc::channel();
        drop(self.requests.send((request, done)));
        news.recv_timeout(limit)
    }

    fn keep(&self, inbox: &Receiver<(Request, Sender<bool>)>) {
        let pause = if self.all_mapped { SERVE_MAPPED_EVERY } else { SERVE_EVERY };
        loop {
            let request = inbox.recv_timeout(pause).ok();
            // In two halves, so that a job that was merely paused for that long goes on.
            let lock = || self.is_open.try_lock_for(self.timeout / 2);
            let Some(mut is_open) = lock().or_else(lock) else { self.give_up() };
            // SAFETY: the lock is held, and only this loop's end closes the library.
            unsafe {
                let Some((request, done)) = request else {
                    self.serve();
                    continue;
                };
                *is_open = false;
                let is_collective = matches!(request, Request::Finish) || self.all_are_leaving();
                if is_collective {
                    (self.library.api.shmem_finalize)();
                }
                let _ = done.send(is_collective);
            }
            return;
        }
    }

    /// After a failure the PEs exit at about the same time. Until they all do, this one's heap is still
    /// being read; and if they all do, a proper finish lets the launcher show their own errors.
    ///
    /// # Safety
    /// As for [`serve`](Self::serve).
    unsafe fn all_are_leaving(&self) -> bool {
        // SAFETY: the caller's promise, and the word is symmetric.
        let add =
            |n| unsafe { (self.library.api.shmem_long_atomic_fetch_add)(self.departures(), n, 0) };
        let start = Instant::now();
        add(1);
        while add(0) < self.n_pes as c_long {
            if start.elapsed() > LINGER {
                return false;
            }
            // SAFETY: the caller's promise is the same.
            unsafe { self.serve() };
            thread::sleep(SERVE_EVERY);
        }
        true
    }

    /// A call is stuck inside the library, and nothing can make it return an error.
    fn give_up(&self) -> ! {
        let peer = match self.target.load(Relaxed) {
            EVERY_PE => "another PE".into(),
            pe => format!("PE {pe}"),
        };
        let waiting_for = format!("{peer} to answer, inside the OpenSHMEM library");
        die(internal::timeout(self.rank, waiting_for, self.timeout))
    }
}

/// Stops the keeper before the library's own handler runs. That one would wait for all PEs for ever,
/// so it is skipped if the library is still open.
extern "C" fn leave_at_exit(status: c_int, _: *mut c_void) {
    let Some(session) = SESSION.get() else { return };
    // A forked child has no keeper, and is no PE.
    let is_pe = session.process == process::id();
    let is_closed = || match session.ask(Request::Leave, LEAST_TIMEOUT) {
        Ok(is_closed) => is_closed,
        Err(error) => error == RecvTimeoutError::Disconnected,
    };
    if is_pe && is_closed() {
        return;
    }
    // SAFETY: null stands for all of C's streams.
    unsafe { fflush(ptr::null_mut()) };
    if is_pe && status == 0 {
        die(format_args!("PE {} exited while the other PEs still needed it", session.rank));
    }
    _exit(status)
}

fn die(why: impl Display) -> ! {
    let _ = io::stderr().write_all(format!("anyshmem: {why}\n").as_bytes());
    _exit(1)
}
