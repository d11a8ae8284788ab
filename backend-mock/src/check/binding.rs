//! What a binding to another language needs from the mock.
//!
//! | To | Use |
//! |---|---|
//! | run PEs under the checker on threads of its own | [`Session`], and a [`Run`] for each seed |
//! | have reports show its program's lines | [`SourceLine`], [`Run::call`] |
//! | tell the checker what a framework's operators touch | [`Queue`], [`Run::note_allocation`] |
//! | run kernels that it interprets, on either engine | [`interpreted`] |

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;

use shmem_api::dynamic::backend_stream;
use shmem_api::{Error, Operation, PeStream, Result, Settings, Shmem};

use super::builder::Plan;
use super::engine::Engine;
use super::model::hosts::{Answer, Resolve, Want};
use super::model::shadow::Mode;
use super::model::{self, Call};
use super::source::{BoundCall, Source};
use super::stream::CheckStream;
use super::{Builder, CheckShmem, Options, Report};
pub use crate::runner::{
    Block, DeviceCall, DeviceSignal, Interpreter, LineId, Reach, SourceLine, Stopped, Touch,
    interpreted,
};

/// The checked runs of one program.
#[derive(Debug)]
pub struct Session(Plan);

impl Session {
    /// Takes a builder's options. A session that `compares` results replays a seed after the first.
    ///
    /// # Errors
    /// A report that says which option or variable is not valid.
    pub fn new<B: Shmem + From<CheckShmem>>(
        checker: &Builder<B>,
        compares: bool,
    ) -> Result<Self, Report> {
        checker.plan(compares).map(Self)
    }

    /// Those to run, in order.
    pub fn seeds(&self) -> impl Iterator<Item = u64> + Send + use<> {
        self.0.seeds.clone().into_iter().flatten()
    }

    /// What each PE is to start with.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// Begins a seed. Each PE must then start on a thread of its own.
    ///
    /// # Errors
    /// A report, if the system has no room for the run.
    pub fn start(&self, seed: u64) -> Result<(Run, Vec<CheckShmem>), Report> {
        let options = Options { is_bound: true, ..self.0.options.clone() };
        let engine = Engine::start(self.settings(), options, seed).map_err(Report::of_setup)?;
        Ok((Run(engine.clone()), CheckShmem::all(&engine)))
    }

    /// The report for a PE whose result differs. Each of `results` is a seed, and its result as text.
    pub fn unstable(pe: usize, results: [(u64, String); 2]) -> Report {
        Report::of_results(pe, results)
    }
}

/// One seed's world. A PE that never returns is left behind, and does not abort the process.
#[derive(Clone)]
pub struct Run(Arc<Engine>);

impl Run {
    /// Makes `work` one call of `pe`'s program, at `line`.
    ///
    /// # Errors
    /// Those of `work`.
    ///
    /// # Panics
    /// If there is no such PE.
    pub fn call<T>(&self, pe: usize, line: LineId, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // A call that is held must not hold the binding's own locks. If the world has ended, `work` says so.
        if self.0.lock().has_threads {
            let call = Call::host(pe, Operation::Kernel, Location::caller());
            drop(self.0.enter_uncounted(Call { site: Source::Bound(line), ..call }));
        }
        let _call = BoundCall::at(line);
        work()
    }

    /// Says that the program has started the thread that the kernel knows by `id`.
    pub fn note_thread(&self, id: i32) {
        self.0.note_thread(id);
    }

    /// Says that private memory is new, and so has no history. Reports describe it by the rest.
    pub fn note_allocation(
        &self,
        address: usize,
        count: usize,
        width: usize,
        label: &str,
        line: LineId,
    ) {
        let world = &mut self.0.lock().world;
        if count * width > 0 && world.memory.locate(address).0.is_none() {
            let block =
                model::Block { count, width, label: label.into(), site: Source::Bound(line) };
            world.add_block(None, address, block);
        }
    }

    /// Ends the world from outside, as an interrupt does.
    pub fn stop(&self, error: &Error) {
        let mut control = self.0.lock();
        control.begin_failure(0, error);
        control.end_failure();
    }

    /// What has ended the world, if anything has.
    pub fn report(&self) -> Option<Report> {
        self.0.lock().report().cloned()
    }

    /// Once the run is over, ends the threads of the blocks that a report has cut short.
    pub fn end_blocks(&self) {
        let mut control = self.0.lock();
        if control.report().is_some() {
            control.world.blocks.clear();
        }
    }
}

/// A checked stream, on which a framework queues operators that in truth run on the host.
#[derive(Clone)]
pub struct Queue {
    run: Run,
    pe: usize,
    id: usize,
}

impl Queue {
    /// `None` for another backend's stream.
    pub fn of(stream: &PeStream) -> Option<Self> {
        let stream: Arc<dyn Any + Send + Sync> = backend_stream(stream);
        let CheckStream { engine, pe, id, .. } = stream.downcast_ref()?;
        Some(Self { run: Run(engine.clone()), pe: *pe, id: *id })
    }

    /// Waits until the stream has run all that it has, so that an operator finds the right values. That orders
    /// nothing. It gives false if the stream needs something that the host has yet to do; queue a kernel then.
    ///
    /// # Errors
    /// The one that has ended the world.
    pub fn catch_up(&self) -> Result<bool> {
        self.await_idle(Resolve::CatchUp)
    }

    /// Waits as `cudaStreamSynchronize` does, which lands no put.
    ///
    /// # Errors
    /// The one that has ended the world.
    pub fn synchronize(&self) -> Result<()> {
        self.await_idle(Resolve::Synchronize).map(drop)
    }

    fn call(&self, operation: Operation) -> Call {
        Call { stream: Some(self.id), ..Call::host(self.pe, operation, Location::caller()) }
    }

    fn await_idle(&self, resolve: Resolve) -> Result<bool> {
        let mut turn = self.run.0.enter_uncounted(self.call(Operation::Synchronize))?;
        let call = turn.call;
        Ok(turn.is_idle(self.id, resolve, call)
            || !matches!(turn.block(Want::Idle(self.id, resolve))?, Answer::GaveUp))
    }

    /// Counts an operator that the host has run since it caught up. Each access is some addresses, and whether
    /// they were written.
    ///
    /// # Errors
    /// The one that has ended the world, as a race among these does.
    pub fn note_operator(
        &self,
        accesses: impl IntoIterator<Item = (Range<usize>, bool)>,
    ) -> Result<()> {
        let mode = |writes| if writes { Mode::Write } else { Mode::Read };
        let accesses = Vec::from_iter(accesses.into_iter().map(|(at, writes)| (at, mode(writes))));
        let mut turn = self.run.0.enter(self.call(Operation::Kernel))?;
        let call = turn.call;
        let checked = turn.run_on_host(self.id, &accesses, call);
        turn.check(checked)
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Run(of {} PEs)", self.0.settings.pes)
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Queue(of PE {})", self.pe)
    }
}
