//! One PE, and how a call from Python reaches it.
//!
//! No lock is taken, and nothing waits, on a thread that holds the GIL.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use anyshmem::dynamic::{
    ForeignCapture, Membership, backend_of, explainer, finish_or_abandon, on_behalf_of,
    second_handle, team_waiter,
};
use anyshmem::mock::binding::Queue;
use anyshmem::platform::Launch;
use anyshmem::{AnyShmem, Device, Error, Operation, Pe, PeStream, Result, Shmem, Support};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use pyo3::prelude::*;

use crate::checker::{Checked, Line};
use crate::daemons::guarded;
use crate::errors::exception;
use crate::hooks::Hooks;
use crate::interrupts::{check_no_call_is_held_up, interruptibly, run_here};
use crate::lines::program_line;
use crate::memory::{Allocations, Heaps};
use crate::profiler::Range;
use crate::streams::{Streams, ThreadId};
use crate::teams::Teams;
use crate::{exit, watchdog};

/// What one thread at a time may use, and only for calls that wait for no peer.
pub struct Local {
    /// A second handle, which makes no collective call.
    pub pe: Pe,
    pub allocations: Allocations,
    pub teams: Teams,
}

pub struct Shared {
    pub backend: Arc<AnyShmem>,
    pub launch: Option<Launch>,
    /// As PyTorch writes it.
    pub device: String,
    /// Whether the program has been told of the world's end, and so decides what happens next.
    pub is_reported: AtomicBool,
    pub heaps: Heaps,
    explain: Box<dyn Fn(Error) -> Error + Send + Sync>,
    /// Then calls are queued as on a GPU, and wait on the caller's own thread.
    pub checked: Option<Checked>,
    /// For host collectives. It is locked before `state`.
    pe: Mutex<Option<Pe>>,
    state: Mutex<Option<(Local, Streams)>>,
    membership: Mutex<Option<Membership>>,
}

impl Shared {
    fn state(&self) -> Result<MappedMutexGuard<'_, (Local, Streams)>> {
        MutexGuard::try_map(self.state.lock(), Option::as_mut).map_err(|_| Error::Finished)
    }

    pub fn local(&self) -> Result<MappedMutexGuard<'_, Local>> {
        self.state().map(|state| MappedMutexGuard::map(state, |state| &mut state.0))
    }

    pub fn capture(&self) -> Result<ForeignCapture> {
        Ok(self.state()?.1.capture.clone())
    }

    /// A checked stream, on which a thread can wait without holding up the others.
    pub fn queue(&self, raw: usize) -> Result<Queue> {
        let (local, streams) = &mut *self.state()?;
        Queue::of(streams.adopt(&local.pe, raw)?).ok_or_else(not_checked)
    }

    fn pe(&self) -> Result<MappedMutexGuard<'_, Pe>> {
        MutexGuard::try_map(self.pe.lock(), Option::as_mut).map_err(|_| Error::Finished)
    }

    /// The error that has ended the world, if one has.
    pub fn status(&self) -> Result<()> {
        self.backend.status().map_err(&self.explain)
    }

    /// Ends the world for a cause that the program knows.
    pub fn fail(&self, error: &Error) {
        self.spread(error);
        self.backend.note_reported();
    }

    fn abort(&self, message: String) {
        self.is_reported.store(true, Relaxed);
        self.fail(&Error::other(message));
    }

    /// An interrupted call cannot be resumed, so the interruption ends the world.
    fn interrupt(&self, cause: &PyErr) {
        self.abort(format!("a call was interrupted by {cause}"));
    }

    /// Ends the world, and lets the launcher know whom to name.
    pub fn spread(&self, error: &Error) {
        if let Some(launch) = &self.launch {
            launch.blame(error);
        }
        self.backend.fail(error);
    }

    /// Collective. It does not wait for the work of `daemons`.
    pub fn finish(&self, daemons: &[ThreadId]) -> Result<()> {
        let pe = self.pe.lock().take().ok_or(Error::Finished)?;
        let (_local, streams) = self.state.lock().take().ok_or(Error::Finished)?;
        if self.checked.is_some() {
            // As on a GPU, the finish waits for the device.
            streams.synchronize_all()?;
        }
        let finished = streams.are_stuck(daemons).and_then(|is_stuck| {
            finish_or_abandon(pe, is_stuck)?;
            if is_stuck {
                thread::sleep(watchdog::LAST_KERNELS);
            }
            Ok(())
        });
        if let (Err(error), Some(launch)) = (&finished, &self.launch) {
            launch.blame(error);
        }
        self.membership.lock().take();
        finished
    }

    /// Waits for a stream on the CPU, and keeps it for another call.
    fn drain(&self, stream: PeStream, call: u64) -> Result<()> {
        stream.synchronize()?;
        if let Some((_, streams)) = &mut *self.state.lock() {
            streams.end_call(call, stream);
        }
        Ok(())
    }

    fn report(&self, error: Error) -> PyErr {
        if error.is_fatal() && !self.is_reported.swap(true, Relaxed) {
            self.fail(&error);
        }
        exception(error)
    }
}

fn not_checked() -> Error {
    Error::other("this needs the checker")
}

#[pyclass(frozen, module = "anyshmem._native")]
pub struct World(pub Arc<Shared>);

impl World {
    pub fn new(pe: Pe, launch: Option<Launch>, has_watchdog: bool) -> Result<Self> {
        let world = Self::assemble(pe, launch, None)?;
        watchdog::start(world.0.clone(), has_watchdog)?;
        Ok(world)
    }

    pub fn checked(pe: Pe, checked: Checked) -> Result<Self> {
        Self::assemble(pe, None, Some(checked))
    }

    fn assemble(pe: Pe, launch: Option<Launch>, checked: Option<Checked>) -> Result<Self> {
        let _line = on_behalf_of("");
        let backend = backend_of(&pe);
        let device = match pe.device() {
            Device::Cuda(ordinal) | Device::Hip(ordinal) => format!("cuda:{ordinal}"),
            _ => "cpu".into(),
        };
        let (allocations, teams) = (Allocations::new(&pe)?, Teams::new(&pe));
        // SAFETY: only `Shared::pe` makes collective calls, and a finish first takes the state away.
        let local = Local { pe: unsafe { second_handle(&pe) }, allocations, teams };
        Ok(Self(Arc::new(Shared {
            checked,
            explain: Box::new(explainer(&pe)),
            heaps: Heaps::new(&*backend),
            backend,
            device,
            is_reported: AtomicBool::new(false),
            pe: Mutex::new(Some(pe)),
            state: Mutex::new(Some((local, Streams::default()))),
            membership: Mutex::new(launch.as_ref().map(Launch::enter)),
            launch,
        })))
    }

    /// Makes a call under the checker, at `line` or else at the program's own.
    pub fn call_checked<T: Send>(
        &self,
        py: Python<'_>,
        line: Option<&Line>,
        call: impl FnOnce() -> Result<T> + Send,
    ) -> PyResult<T> {
        let checked = self.0.checked.as_ref().ok_or_else(|| exception(not_checked()))?;
        checked.call(py, line, call, |error| self.0.report(error))
    }

    /// Makes a call that waits for no peer.
    pub fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut Local) -> Result<T> + Send,
    ) -> PyResult<T> {
        let outcome = || call(&mut *self.0.local()?);
        py.detach(|| outcome().map_err(|error| self.0.report(error)))
    }

    /// Makes a call that may wait for peers or the device, and holds up only others of its kind.
    pub fn call_on_host<T: Send + 'static>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&Pe, &Shared) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        self.wait(py, |shared| call(&*shared.pe()?, shared))
    }

    /// The same on this thread, which may be the only one to have the call's context.
    pub fn call_on_host_here<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&Pe) -> Result<T> + Send,
    ) -> PyResult<T> {
        let _line = on_behalf_of(program_line(py)?);
        let outcome = || call(&*self.0.pe()?);
        py.detach(|| outcome().map_err(|error| self.0.report(error)))
    }

    fn wait<T: Send + 'static>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&Shared) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        if self.0.checked.is_some() {
            return self.call_checked(py, None, || call(&self.0));
        }
        check_no_call_is_held_up()?;
        let (shared, line) = (self.0.clone(), program_line(py)?);
        let work = move || {
            let _line = on_behalf_of(line);
            call(&shared).map_err(|error| shared.report(error))
        };
        interruptibly(py, work).inspect_err(|cause| py.detach(|| self.0.interrupt(cause)))?
    }

    /// Queues work on the GPU's stream `raw`. On the CPU, but for the checker, it runs the work to its end.
    pub fn submit(
        &self,
        py: Python<'_>,
        operation: Operation,
        raw: usize,
        queue: impl FnOnce(&Local, &PeStream) -> Result<()> + Send,
    ) -> PyResult<()> {
        // The checker finds the line by itself.
        let _line = on_behalf_of(if self.0.checked.is_some() { "" } else { program_line(py)? });
        let _range = Range::enter(py, operation);
        if self.0.backend.device() != Device::Cpu || self.0.checked.is_some() {
            let lasts = self.0.checked.is_some() || Hooks::get(py)?.stream_lasts(py, raw)?;
            let queued = || {
                let (local, streams) = &mut *self.0.state()?;
                streams.queue(&local.pe, (raw, lasts), |stream| queue(local, stream))
            };
            if self.0.checked.is_some() {
                return self.call_checked(py, None, queued);
            }
            return py.detach(|| queued().map_err(|error| self.0.report(error)));
        }
        let mut queued = Ok(());
        let start = || {
            let (local, streams) = &mut *self.0.state()?;
            let stream = streams.take_idle().map_or_else(|| local.pe.stream(), Ok)?;
            // A refused collective is queued too, to tell the other members.
            queued = queue(local, &stream).map_err(|error| self.0.report(error));
            Ok((streams.begin_call(stream.record()?), stream))
        };
        let shared = self.0.clone();
        let ended = py.detach(|| {
            let work = || start().and_then(|(call, stream)| self.0.drain(stream, call));
            run_here(work, move |cause| shared.interrupt(cause))?
                .map_err(|error| self.0.report(error))
        });
        // A refusal says more than the mismatch that it may have caused.
        queued.and(ended)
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
    fn has_atomics(&self) -> bool {
        self.0.backend.supports(Operation::Atomic) != Support::Missing
    }

    fn resident_blocks(&self, per_multiprocessor: usize) -> usize {
        self.0.backend.resident_blocks(per_multiprocessor).unwrap_or(per_multiprocessor)
    }

    #[getter]
    fn is_reported(&self) -> bool {
        self.0.is_reported.load(Relaxed)
    }

    /// Raises the error that has ended the world, if one has.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.status().map_err(|error| self.0.report(error)))
    }

    fn synchronize(&self, py: Python<'_>, raw: usize) -> PyResult<()> {
        if self.0.checked.is_some() {
            self.submit(py, Operation::Quiet, raw, |_, stream| stream.quiet())?;
            return self.call_checked(py, None, || self.0.queue(raw)?.synchronize());
        }
        if self.0.backend.device() == Device::Cpu {
            return self.check(py);
        }
        let _range = Range::enter(py, Operation::Synchronize);
        self.wait(py, move |shared| {
            // A second handle, so that other threads can queue work meanwhile.
            // SAFETY: the caller is using the stream, and the handle does not outlive this call.
            let stream = unsafe { shared.state()?.0.pe.adopt_stream(raw as _) }?;
            stream.synchronize()
        })
    }

    /// Calls `wait`, which a status shows as a wait for a new team's members.
    fn await_team<'py>(
        &self,
        members: Vec<usize>,
        wait: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, mut outcome) = (wait.py(), None);
        let _line = on_behalf_of(program_line(py)?);
        let waiter = self.call(py, |local| Ok(team_waiter(&local.pe, &members)))?;
        waiter(&mut || outcome = Some(guarded(|| wait.call0())));
        outcome.expect("the waiter calls it")
    }

    /// The finish will not wait for this stream, unless it is used again.
    fn disown_stream(&self, py: Python<'_>, raw: usize) {
        py.detach(|| drop(self.0.state().map(|mut state| state.1.disown(raw))));
    }

    /// Makes the vendor's device calls work in a module that Triton has loaded, and that stays loaded.
    fn register_module(&self, py: Python<'_>, raw: usize) -> PyResult<()> {
        // SAFETY: the caller keeps the module, which it linked with this library's own bitcode.
        self.call_on_host_here(py, |pe| unsafe { pe.register_module(raw as _) }.map(drop))
    }

    fn abort(&self, py: Python<'_>, message: String) {
        py.detach(|| self.0.abort(message));
    }

    /// Ends the world because of collectives whose order the members cannot agree on. It always raises.
    fn mismatch(&self, py: Python<'_>, calls: String) -> PyResult<()> {
        Err(py.detach(|| self.0.report(Error::Mismatch { calls })))
    }

    fn finish(&self, py: Python<'_>, daemons: Vec<ThreadId>) -> PyResult<()> {
        self.wait(py, move |shared| shared.finish(&daemons))
    }

    /// Leaves the end of the world to the process's exit. `kept` then outlives the interpreter.
    fn end_at_exit(
        &self,
        uncaught: Option<String>,
        daemons: Vec<ThreadId>,
        kept: Py<PyAny>,
    ) -> PyResult<()> {
        std::mem::forget(kept);
        exit::arrange(self.0.clone(), uncaught, daemons).map_err(exception)
    }
}
