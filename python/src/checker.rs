//! Runs under the checker, for `anyshmem.mock`. Each PE is a thread of Python's.

use std::ops::Range;
use std::time::Duration;

use anyshmem::mock::binding::{self, LineId, Queue, SourceLine};
use anyshmem::mock::{Checker, Report};
use anyshmem::{AnyShmem, Error, Operation, Pe, PretendHosts, Result, Settings};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::exception;
use crate::hooks::run;
use crate::world::World;

/// A line of the program.
#[pyclass(frozen, module = "anyshmem._native")]
pub struct Line(pub LineId);

#[pymethods]
impl Line {
    #[new]
    fn new(
        file: String,
        number: u32,
        text: Option<String>,
        marked: (usize, usize),
        name: Option<String>,
        advice: Option<String>,
    ) -> Self {
        Self(LineId::new(SourceLine { file, number, text, marked, name, advice }))
    }
}

/// The kind, the kind of its cause, the seed and the text.
type Verdict = (String, Option<String>, Option<u64>, String);

fn verdict(report: Report) -> Verdict {
    let cause = report.cause().map(|cause| format!("{cause:?}"));
    (format!("{:?}", report.kind()), cause, report.seed(), report.to_string())
}

fn refusal(report: Report) -> PyErr {
    PyValueError::new_err(report.to_string().trim_start_matches("error: ").to_owned())
}

/// `anyshmem.mock.Options` has checked these.
#[derive(FromPyObject)]
struct Options {
    seed_range: Option<(u64, u64)>,
    peer_access: bool,
    heap_size: Option<usize>,
    max_teams: Option<usize>,
    vary_reduction_order: bool,
    failed_allocations: Vec<u64>,
    kills: Vec<(usize, u64)>,
    poll_limit: Option<u64>,
    call_limit: Option<u64>,
    wall_limit: f64,
    compare_results: bool,
}

impl Options {
    fn checker(&self, n_pes: usize) -> Checker {
        let mut it = Checker::new(n_pes).wall_limit(Duration::from_secs_f64(self.wall_limit));
        it = self.seed_range.into_iter().fold(it, |it, (start, end)| it.seeds(start..end));
        it = if self.peer_access { it } else { it.without_peer_access() };
        it = self.heap_size.into_iter().fold(it, Checker::heap_size);
        it = self.max_teams.into_iter().fold(it, Checker::max_teams);
        it = if self.vary_reduction_order { it.vary_reduction_order() } else { it };
        it = self.failed_allocations.iter().copied().fold(it, Checker::fail_allocation);
        it = self.kills.iter().fold(it, |it, &(pe, calls)| it.kill(pe, calls));
        it = self.poll_limit.into_iter().fold(it, Checker::poll_limit);
        self.call_limit.into_iter().fold(it, Checker::call_limit)
    }
}

/// An iterator of runs, one for each seed.
#[pyclass(frozen, module = "anyshmem._native")]
pub struct Session {
    session: binding::Session,
    seeds: Mutex<Box<dyn Iterator<Item = u64> + Send>>,
}

#[pymethods]
impl Session {
    #[new]
    fn new(n_pes: usize, hosts: &str, options: Options) -> PyResult<Self> {
        let hosts = hosts.parse::<PretendHosts>().map_err(exception)?;
        let checker = options.checker(n_pes).pretend_hosts(hosts);
        let session = binding::Session::new(&checker, options.compare_results);
        let session = session.map_err(refusal)?;
        Ok(Self { seeds: Mutex::new(Box::new(session.seeds())), session })
    }

    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__(&self) -> PyResult<Option<Run>> {
        let Some(seed) = self.seeds.lock().next() else { return Ok(None) };
        let (run, backends) = self.session.start(seed).map_err(refusal)?;
        let backends = backends.into_iter().map(|it| Mutex::new(Some(it.into()))).collect();
        Ok(Some(Run { run, seed, backends, settings: self.session.settings().clone() }))
    }

    #[staticmethod]
    fn unstable(pe: usize, results: [(u64, String); 2]) -> Verdict {
        verdict(binding::Session::unstable(pe, results))
    }
}

#[pyclass(frozen, module = "anyshmem._native")]
pub struct Run {
    run: binding::Run,
    #[pyo3(get)]
    seed: u64,
    backends: Vec<Mutex<Option<AnyShmem>>>,
    settings: Settings,
}

#[pymethods]
impl Run {
    /// Makes this thread a PE's own. Each call then asks `locate` for its line, and ends with `resume`.
    fn enter(
        &self,
        py: Python<'_>,
        rank: usize,
        line: &Line,
        locate: Py<PyAny>,
        resume: Py<PyAny>,
    ) -> PyResult<World> {
        let backend =
            self.backends[rank].lock().take().ok_or(Error::Finished).map_err(exception)?;
        let checked = Checked { run: self.run.clone(), rank, locate, resume };
        let start = || World::checked(Pe::start(backend, &self.settings)?, checked);
        py.detach(|| self.run.call(rank, line.0, start)).map_err(exception)
    }

    fn note_thread(&self, py: Python<'_>, id: i32) {
        py.detach(|| self.run.note_thread(id));
    }

    fn note_allocation(
        &self,
        py: Python<'_>,
        address: usize,
        count: usize,
        width: usize,
        dtype: &str,
        line: &Line,
    ) {
        py.detach(|| self.run.note_allocation(address, count, width, dtype, line.0));
    }

    fn stop(&self, py: Python<'_>, reason: String) {
        py.detach(|| self.run.stop(&Error::other(reason)));
    }

    fn verdict(&self, py: Python<'_>) -> Option<Verdict> {
        py.detach(|| self.run.report().map(verdict))
    }

    /// Ends the threads that a PE which never started, or a block that was cut short, would keep.
    fn close(&self, py: Python<'_>) {
        py.detach(|| {
            self.backends.iter().for_each(|backend| drop(backend.lock().take()));
            self.run.end_blocks();
        });
    }
}

/// One PE's way into the checker.
pub struct Checked {
    run: binding::Run,
    rank: usize,
    locate: Py<PyAny>,
    resume: Py<PyAny>,
}

impl Checked {
    /// Other PEs may run meanwhile.
    pub fn call<T: Send>(
        &self,
        py: Python<'_>,
        line: Option<&Line>,
        work: impl FnOnce() -> Result<T> + Send,
        report: impl FnOnce(Error) -> PyErr + Send,
    ) -> PyResult<T> {
        let line = match line {
            Some(line) => line.0,
            None => run(py, &self.locate, ())?.cast::<Line>()?.get().0,
        };
        let outcome = py.detach(|| self.run.call(self.rank, line, work).map_err(report));
        run(py, &self.resume, ())?;
        outcome
    }
}

fn on_queue<T: Send>(
    world: &Bound<'_, World>,
    raw: usize,
    line: &Line,
    work: impl FnOnce(Queue) -> Result<T> + Send,
) -> PyResult<T> {
    let (py, world) = (world.py(), world.get());
    world.call_checked(py, Some(line), || work(world.0.queue(raw)?))
}

#[pyfunction]
pub fn catch_up(world: &Bound<'_, World>, raw: usize, line: &Line) -> PyResult<bool> {
    on_queue(world, raw, line, |queue| queue.catch_up())
}

#[pyfunction]
pub fn await_stream(world: &Bound<'_, World>, raw: usize, line: &Line) -> PyResult<()> {
    on_queue(world, raw, line, |queue| queue.synchronize())
}

/// An address, the bytes of an element, a size and a stride for each dimension, and whether it is written.
pub type Access = (usize, usize, Vec<(usize, usize)>, bool);

/// The bytes that a view covers, in as few pieces as its strides allow.
pub fn pieces((address, width, mut dimensions, _): Access) -> Vec<Range<usize>> {
    dimensions.retain(|&(size, stride)| size > 1 && stride > 0);
    dimensions.sort_unstable_by_key(|&(_, stride)| stride);
    let (mut len, mut starts) = (1, vec![0]);
    for (size, stride) in dimensions {
        if stride <= len {
            len += (size - 1) * stride;
        } else {
            starts =
                (0..size).flat_map(|at| starts.iter().map(move |it| it + at * stride)).collect();
        }
    }
    starts.into_iter().map(|at| address + at * width..address + (at + len) * width).collect()
}

#[pyfunction]
pub fn note_operator(
    world: &Bound<'_, World>,
    raw: usize,
    accesses: Vec<Access>,
    line: &Line,
) -> PyResult<()> {
    let each =
        |access @ (.., writes): Access| pieces(access).into_iter().map(move |it| (it, writes));
    on_queue(world, raw, line, |queue| queue.note_operator(accesses.into_iter().flat_map(each)))
}

/// A moment of a checked stream.
#[pyclass(frozen, module = "anyshmem._native")]
pub struct Event(anyshmem::Event);

#[pymethods]
impl Event {
    #[new]
    fn record(py: Python<'_>, world: &World, raw: usize) -> PyResult<Self> {
        let mut event = None;
        world.submit(py, Operation::Event, raw, |_, stream| {
            stream.record().map(|it| event = Some(it))
        })?;
        Ok(Self(event.expect("the call has succeeded")))
    }

    fn hold_up(&self, py: Python<'_>, world: &World, raw: usize) -> PyResult<()> {
        world.submit(py, Operation::Event, raw, |_, stream| stream.wait_event(&self.0))
    }

    fn synchronize(&self, py: Python<'_>, world: &World) -> PyResult<()> {
        world.call_checked(py, None, || self.0.synchronize())
    }

    fn is_done(&self, py: Python<'_>, world: &World) -> PyResult<bool> {
        world.call_checked(py, None, || self.0.is_done())
    }

    fn seconds_since(&self, py: Python<'_>, world: &World, earlier: &Self) -> PyResult<f64> {
        world.call_checked(py, None, || Ok(self.0.since(&earlier.0)?.as_secs_f64()))
    }
}
