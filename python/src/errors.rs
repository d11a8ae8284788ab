//! Which Python exception each error becomes.

use anyshmem::moe::Refusal;
use anyshmem::{Error, Operation, PeTeam, TeamRank};
use pyo3::PyErr;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};

pyo3::create_exception!(
    anyshmem,
    ShmemError,
    PyRuntimeError,
    "The job could not start, has failed, or cannot do this now."
);

pub fn invalid(operation: Operation, reason: impl Into<String>) -> Error {
    Error::Invalid { operation, reason: reason.into() }
}

pub fn exception(error: Error) -> PyErr {
    use Error::*;
    let message = error.to_string();
    match error {
        OutOfBounds { .. }
        | NoSuchPe { .. }
        | Length { .. }
        | Shape { .. }
        | ElementType { .. }
        | Reduction { .. }
        | Overflow { .. }
        | Overlap { .. }
        | OtherWorld { .. }
        | Invalid { .. }
        | Disagreement { .. }
        | Setting { .. } => PyValueError::new_err(message),
        _ if Refusal::of(&error).is_some() => PyValueError::new_err(message),
        OutOfMemory { .. } => PyMemoryError::new_err(message),
        _ => ShmemError::new_err(message),
    }
}

/// Python's integers can be negative, and the overflow error of a conversion would name nothing.
pub fn natural(operation: Operation, what: &str, value: i64) -> anyshmem::Result<usize> {
    usize::try_from(value)
        .map_err(|_| invalid(operation, format!("{what} is {value}, but must not be negative")))
}

pub fn root_of(operation: Operation, root: i64, team: &PeTeam) -> anyshmem::Result<usize> {
    let root = natural(operation, "root", root)?;
    let known = team.world_rank(TeamRank(root));
    known.map(|_| root).map_err(|error| invalid(operation, format!("root: {error}")))
}

/// An overlap's addresses mean nothing to a Python program.
pub fn with_names(operation: Operation, error: Error) -> Error {
    use Operation::*;
    let Error::Overlap { .. } = error else { return error };
    let in_place = match operation {
        AllGather | AllGatherUneven | Gather => "this member's part of dst as src",
        ReduceScatter | Scatter => "this member's part of src as dst",
        AllReduce | AllToAll | Broadcast | Reduce => "dst alone",
        _ => return invalid(operation, "its tensors overlap; give each its own memory"),
    };
    let reason = format!(
        "dst and src overlap; give each its own memory, or to work in place pass {in_place}"
    );
    invalid(operation, reason)
}
