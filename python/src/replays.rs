//! The calls in a graph of PyTorch's, for `_replays.py`.

use std::sync::Arc;

use anyshmem::Operation;
use anyshmem::dynamic::ForeignGraph;
use pyo3::prelude::*;

use crate::errors::exception;
use crate::world::World;

#[pyclass(frozen, module = "anyshmem._native")]
pub struct CapturedCalls {
    world: World,
    graph: ForeignGraph,
}

#[pyfunction]
pub fn begin_capture(py: Python<'_>, world: &World) -> PyResult<()> {
    py.detach(|| world.0.capture().map(|capture| capture.begin())).map_err(exception)
}

#[pyfunction]
pub fn end_capture(py: Python<'_>, world: &World) -> PyResult<Option<CapturedCalls>> {
    let graph = py.detach(|| world.0.capture().map(|capture| capture.end())).map_err(exception)?;
    Ok(graph.map(|graph| CapturedCalls { world: World(Arc::clone(&world.0)), graph }))
}

#[pymethods]
impl CapturedCalls {
    fn before_replay(&self, py: Python<'_>, raw: usize) -> PyResult<()> {
        self.world.submit(py, Operation::Graph, raw, |_, stream| self.graph.before_replay(stream))
    }

    fn after_replay(&self, py: Python<'_>, raw: usize) -> PyResult<()> {
        self.world.submit(py, Operation::Event, raw, |_, stream| self.graph.after_replay(stream))
    }
}
