//! One PE, and how a call from Python reaches it.
//!
//! No lock is taken, and nothing waits, on a thread that holds the GIL.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyshmem::platform::Launch;
use anyshmem::{AnyShmem, Device, Error, Pe, PeStream, PeTeam, Result, Shmem};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use pyo3::prelude::*;
use shmem_api::support::backend_of;
use shmem_platform::Membership;

use crate::errors::{ShmemError, exception};
use crate::memory::Allocations;
use crate::{exit, watchdog};

const CHECK_SIGNALS_EVERY: Duration = Duration::from_millis(50);
/// A call on the CPU that takes longer than this is worth a thread to wait on.
const BRIEF: Duration = Duration::from_millis(1);

/// What only one thread at a time may use.
pub struct Local {
    pub pe: Pe,
    pub allocations: Allocations,
    /// By the number that Python knows each by, which is never reused.
    pub teams: Vec<Option<PeTeam>>,
}

#[derive(Default)]
struct Streams {
    /// On a GPU, by their raw handles.
    adopted: HashMap<usize, PeStream>,
    /// On the CPU each call has one to itself, so that one thread's wait holds up no other.
    idle: Vec<PeStream>,
}

pub struct Shared {
    pub backend: Arc<AnyShmem>,
    pub launch: Option<Launch>,
    /// As PyTorch writes it.
    pub device: String,
    /// Whether the program has been told of the world's end, and so decides what happens next.
    pub is_reported: AtomicBool,
    state: Mutex<Option<(Local, Streams)>>,
    membership: Mutex<Option<Membership>>,
}

impl Shared {
    fn state(&self) -> Result<MappedMutexGuard<'_, (Local, Streams)>> {
        MutexGuard::try_map(self.state.lock(), Option::as_mut).map_err(|_| Error::Finished)
    }

    /// Ends the world for a cause that the program knows.
    pub fn fail(&self, error: &Error) {
        self.spread(error);
        self.backend.note_reported();
    }

    /// Ends the world, and lets the launcher know whom to name.
    pub fn spread(&self, error: &Error) {
        if let Some(launch) = &self.launch {
            launch.blame(error);
        }
        self.backend.fail(error);
    }

    /// Collective.
    pub fn finish(&self) -> Result<()> {
        let (local, _streams) = self.state.lock().take().ok_or(Error::Finished)?;
        let finished = local.pe.finish();
        if let (Err(error), Some(launch)) = (&finished, &self.launch) {
            launch.blame(error);
        }
        self.membership.lock().take();
        finished
    }

    /// Waits for a stream on the CPU, and keeps it for another call.
    fn drain(&self, stream: PeStream) -> Result<()> {
        stream.synchronize()?;
        self.state()?.1.idle.push(stream);
        Ok(())
    }

    fn report(&self, error: Error) -> PyErr {
        if error.is_fatal() && !self.is_reported.swap(true, Relaxed) {
            self.fail(&error);
        }
        exception(error)
    }
}

/// Runs `work` on another thread, because only an idle main thread can run Python's signal handlers.
/// If one raises, `work` is left to end by itself.
pub fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    let (sender, outcome) = mpsc::channel();
    thread::Builder::new().name("anyshmem call".into()).spawn(move || drop(sender.send(work())))?;
    let outcome = Mutex::new(outcome);
    loop {
        match py.detach(|| outcome.lock().recv_timeout(CHECK_SIGNALS_EVERY)) {
            Ok(value) => return Ok(value),
            Err(mpsc::RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(_) => return Err(ShmemError::new_err("anyshmem panicked; see the message above")),
        }
    }
}

#[pyclass(frozen, module = "anyshmem._native")]
pub struct World(pub Arc<Shared>);

impl World {
    pub fn new(pe: Pe, launch: Option<Launch>, has_watchdog: bool) -> Result<Self> {
        let backend = backend_of(&pe);
        let device = match pe.device() {
            Device::Cuda(ordinal) | Device::Hip(ordinal) => format!("cuda:{ordinal}"),
            _ => "cpu".into(),
        };
        let teams = [pe.world(), pe.node(), pe.shared()].map(|team| Some(team.clone())).into();
        let local = Local { allocations: Allocations::new(&pe)?, pe, teams };
        let shared = Arc::new(Shared {
            backend,
            device,
            is_reported: AtomicBool::new(false),
            state: Mutex::new(Some((local, Streams::default()))),
            membership: Mutex::new(launch.as_ref().map(Launch::enter)),
            launch,
        });
        watchdog::start(shared.clone(), has_watchdog)?;
        Ok(Self(shared))
    }

    /// Makes a call that waits for no peer.
    pub fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut Local) -> Result<T> + Send,
    ) -> PyResult<T> {
        let outcome = || call(&mut self.0.state()?.0);
        py.detach(|| outcome().map_err(|error| self.0.report(error)))
    }

    /// Makes a host collective.
    pub fn call_together<T: Send + 'static>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut Local) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        self.wait(py, |shared| call(&mut shared.state()?.0))
    }

    /// An interrupted call cannot be resumed, so the interruption ends the world.
    fn wait<T: Send + 'static>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&Shared) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let shared = self.0.clone();
        interruptibly(py, move || call(&shared).map_err(|error| shared.report(error)))
            .inspect_err(|cause| self.abort(py, format!("a call was interrupted by {cause}")))?
    }

    /// Queues work on the GPU's stream `raw`. On the CPU it runs the work to its end.
    pub fn submit(
        &self,
        py: Python<'_>,
        raw: usize,
        queue: impl FnOnce(&Local, &PeStream) -> Result<()> + Send,
    ) -> PyResult<()> {
        if self.0.backend.device() != Device::Cpu {
            let queued = || {
                let (local, streams) = &mut *self.0.state()?;
                queue(local, streams.adopt(&local.pe, raw)?)
            };
            return py.detach(|| queued().map_err(|error| self.0.report(error)));
        }
        let mut queued = Ok(());
        let started = || {
            let mut state = self.0.state()?;
            let stream = state.1.idle.pop().map_or_else(|| state.0.pe.stream(), Ok)?;
            // A refused collective is queued too, to tell the other members.
            queued = queue(&state.0, &stream).map_err(|error| self.0.report(error));
            drop(state);
            let (end, start) = (stream.record()?, Instant::now());
            while !end.is_done()? {
                if start.elapsed() > BRIEF {
                    return Ok(Some(stream));
                }
                thread::yield_now();
            }
            self.0.drain(stream).map(|()| None)
        };
        let ended = match py.detach(|| started().map_err(|error| self.0.report(error))) {
            Ok(Some(busy)) => self.wait(py, |shared| shared.drain(busy)),
            other => other.map(drop),
        };
        // A refusal says more than the mismatch that it may have caused.
        queued.and(ended)
    }
}

impl Streams {
    fn adopt(&mut self, pe: &Pe, raw: usize) -> Result<&PeStream> {
        Ok(match self.adopted.entry(raw) {
            Entry::Occupied(known) => known.into_mut(),
            // SAFETY: it is the default stream or PyTorch's, on this device, and PyTorch destroys none.
            Entry::Vacant(new) => new.insert(unsafe { pe.adopt_stream(raw as _) }?),
        })
    }
}

#[pymethods]
impl World {
    #[getter]
    fn rank(&self) -> usize {
        self.0.backend.rank()
    }

    #[getter]
    fn n_pes(&self) -> usize {
        self.0.backend.n_pes()
    }

    #[getter]
    fn backend(&self) -> &'static str {
        self.0.backend.name()
    }

    #[getter]
    fn device(&self) -> &str {
        &self.0.device
    }

    #[getter]
    fn is_reported(&self) -> bool {
        self.0.is_reported.load(Relaxed)
    }

    fn synchronize(&self, py: Python<'_>, raw: usize) -> PyResult<()> {
        self.wait(py, move |shared| {
            if shared.backend.device() == Device::Cpu {
                return shared.backend.status();
            }
            // A second handle, so that other threads can queue work meanwhile.
            // SAFETY: as in `Streams::adopt`.
            let stream = unsafe { shared.state()?.0.pe.adopt_stream(raw as _) }?;
            stream.synchronize()
        })
    }

    /// Makes the vendor's device calls work in a module that Triton has loaded, and that stays loaded.
    fn register_module(&self, py: Python<'_>, raw: usize) -> PyResult<()> {
        // SAFETY: the caller keeps the module, which it linked with this library's own bitcode.
        self.call(py, |local| unsafe { local.pe.register_module(raw as _) }.map(drop))
    }

    fn abort(&self, py: Python<'_>, message: String) {
        self.0.is_reported.store(true, Relaxed);
        py.detach(|| self.0.fail(&Error::other(message)));
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        self.wait(py, Shared::finish)
    }

    /// Leaves the end of the world to the process's exit. `kept` then outlives the interpreter.
    fn end_at_exit(&self, uncaught: Option<String>, kept: Py<PyAny>) -> PyResult<()> {
        std::mem::forget(kept);
        exit::arrange(self.0.clone(), uncaught).map_err(exception)
    }
}
