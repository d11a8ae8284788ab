//! The package's functions for the uncommon cases of a collective, and how to run Python from here.

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PySet;

use crate::daemons::guarded;
use crate::errors::ShmemError;

static HOOKS: PyOnceLock<Hooks> = PyOnceLock::new();

/// `_native.pyi` has their types.
pub struct Hooks {
    pub raw_stream: Py<PyAny>,
    pub describe: Py<PyAny>,
    pub note_written: Py<PyAny>,
    pub collide: Py<PyAny>,
    pub place_of: Py<PyAny>,
    pub pooled_streams: Py<PySet>,
}

impl Hooks {
    pub fn get(py: Python<'_>) -> PyResult<&Self> {
        HOOKS.get(py).ok_or_else(|| ShmemError::new_err("import anyshmem, and not only _native"))
    }

    /// Whether the stream is known to be the default one or PyTorch's own, which are never destroyed.
    pub fn stream_lasts(&self, py: Python<'_>, raw: usize) -> PyResult<bool> {
        Ok(raw == 0 || self.pooled_streams.bind(py).contains(raw)?)
    }
}

#[pyfunction]
pub fn set_hooks(
    py: Python<'_>,
    raw_stream: Py<PyAny>,
    describe: Py<PyAny>,
    note_written: Py<PyAny>,
    collide: Py<PyAny>,
    place_of: Py<PyAny>,
    pooled_streams: Py<PySet>,
) {
    HOOKS.get_or_init(py, || Hooks {
        raw_stream,
        describe,
        note_written,
        collide,
        place_of,
        pooled_streams,
    });
}

/// Calls a function that is written in Python.
pub fn run<'py>(
    py: Python<'py>,
    function: &Py<PyAny>,
    arguments: impl PyCallArgs<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    guarded(|| function.bind(py).call1(arguments))
}
