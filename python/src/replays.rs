//! The calls in a graph of PyTorch's, for `_replays.py`.

use std::sync::Arc;

use anyshmem::dynamic::ForeignGraph;
use anyshmem::{Operation, PeStream, Result, Shmem};
use pyo3::prelude::*;

use crate::errors::{exception, invalid};
use crate::teams::GraphCalls;
use crate::world::World;

#[pyclass(frozen, module = "anyshmem._native")]
pub struct CapturedCalls {
    world: World,
    calls: Arc<GraphCalls>,
}

#[pyfunction]
pub fn begin_capture(py: Python<'_>, world: &World, raw: usize) -> PyResult<Option<u64>> {
    let begin = || {
        // SAFETY: PyTorch is using the stream, and the handle does not outlive this call.
        let capture = unsafe { world.0.backend.adopt_stream(raw as _) }?.owners_capture();
        let captures = world.0.capture()?;
        Ok(capture.inspect(|&capture| captures.begin(capture)))
    };
    py.detach(begin).map_err(exception)
}

#[pyfunction]
pub fn end_capture(py: Python<'_>, world: &World, capture: u64) -> PyResult<Option<CapturedCalls>> {
    let graph = py.detach(|| world.0.capture().map(|all| all.end(capture))).map_err(exception)?;
    let calls = world.call(py, |local| Ok(graph.map(|graph| local.teams.add_graph(graph))))?;
    Ok(calls.map(|calls| CapturedCalls { world: World(world.0.clone()), calls }))
}

impl CapturedCalls {
    fn submit(
        &self,
        py: Python<'_>,
        operation: Operation,
        raw: usize,
        step: fn(&ForeignGraph, &PeStream) -> Result<()>,
    ) -> PyResult<()> {
        self.world.submit(py, operation, raw, |_, stream| match &*self.calls.lock() {
            Some(graph) => step(graph, stream),
            None => Err(invalid(
                Operation::Graph,
                "a team of this graph has been destroyed; capture another",
            )),
        })
    }
}

#[pymethods]
impl CapturedCalls {
    #[getter]
    fn device(&self) -> &str {
        &self.world.0.device
    }

    fn before_replay(&self, py: Python<'_>, raw: usize) -> PyResult<()> {
        self.submit(py, Operation::Graph, raw, ForeignGraph::before_replay)
    }

    fn after_replay(&self, py: Python<'_>, raw: usize) -> PyResult<()> {
        self.submit(py, Operation::Event, raw, ForeignGraph::after_replay)
    }
}
