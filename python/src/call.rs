//! What differs between the collectives that take tensors.

use anyshmem::{Operation, PeStream, PeTeam, Result};
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::operand::Operand;
use crate::world::Local;

/// A collective with its options, which takes `N` tensors.
pub trait Call<const N: usize>: Sync {
    fn parameters(&self) -> [Parameter; N];

    /// Whether the package must first convert the tensors.
    fn reduces_fp8(&self, _: &[Option<Operand>; N]) -> bool {
        false
    }

    /// Checks the tensors and queues the call, or takes part in it as refused. It gives false if this
    /// member writes none of them after all.
    fn queue(
        &self,
        local: &Local,
        stream: &PeStream,
        team: &PeTeam,
        operands: &mut [Option<Operand>; N],
    ) -> Result<bool>;
}

/// One that takes a tensor.
#[derive(Clone, Copy)]
pub struct Parameter {
    pub name: &'static str,
    pub is_written: bool,
    /// Otherwise its operand is never `None`.
    pub is_optional: bool,
}

/// The option at `index`, with an error that names it and says what it must be.
pub fn option<'a, 'py, T: FromPyObject<'a, 'py>>(
    operation: Operation,
    options: &'a Bound<'py, PyTuple>,
    index: usize,
    (name, expected): (&str, &str),
) -> PyResult<T> {
    let value = options.get_borrowed_item(index)?;
    value.extract::<T>().map_err(|error| {
        let (error, value): (PyErr, _) = (error.into(), &*value);
        if error.is_instance_of::<PyOverflowError>(value.py()) {
            let reason = format!("{operation}: {name} is {value}, which does not fit 64 bits");
            return PyValueError::new_err(reason);
        }
        PyTypeError::new_err(format!("{operation}: {name} must be {expected}, not {value:?}"))
    })
}
