//! Calls as ranges in PyTorch's profiler.

use anyshmem::Operation;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use pyo3::{ffi, intern};

/// It ends when it is dropped.
pub struct Range<'py>(Bound<'py, PyAny>);

impl<'py> Range<'py> {
    /// `None` unless the profiler is on. A release of PyTorch that lacks these names shows no ranges.
    pub fn enter(py: Python<'py>, operation: Operation) -> Option<Self> {
        static PROFILER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let find = || {
            // SAFETY: the interpreter always has its modules, and we hold the GIL.
            let modules = unsafe { Borrowed::from_ptr(py, ffi::PyImport_GetModuleDict()) };
            modules.cast::<PyDict>().ok()?.get_item(intern!(py, "torch.autograd.profiler")).ok()?
        };
        let profiler = PROFILER.get_or_try_init(py, || find().map(Bound::unbind).ok_or(())).ok()?;
        let is_on = profiler.bind(py).getattr(intern!(py, "_is_profiler_enabled")).ok()?;
        is_on.is_truthy().ok()?.then(|| Self::begin(profiler.bind(py), operation).ok())?
    }

    #[cold]
    fn begin(profiler: &Bound<'py, PyAny>, operation: Operation) -> PyResult<Self> {
        let native = profiler.getattr("torch")?.getattr("_C")?.getattr("_profiler")?;
        let range =
            native.call_method1("_RecordFunctionFast", (format!("anyshmem::{operation}"),))?;
        range.call_method0("__enter__")?;
        Ok(Self(range))
    }
}

impl Drop for Range<'_> {
    fn drop(&mut self) {
        // The call's own outcome matters more than the profiler's.
        let _ = self.0.call_method1("__exit__", (None::<bool>, None::<bool>, None::<bool>));
    }
}
