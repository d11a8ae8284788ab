//! Which thread is in a collective on each team.
//!
//! A second one ends the world. A lock would let each PE pick its own order, and so pair one thread's
//! data with another's.

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::hooks::{Hooks, run};
use crate::streams::{ThreadId, this_thread};

/// Something that tells a process's PEs apart. Then a team's number, or `None` for allocations and splits,
/// which have an order of their own.
type Order = (usize, Option<usize>);

/// With the call's name. It is locked only under the GIL, and so never waited for.
static CALLERS: Mutex<Vec<(Order, ThreadId, Py<PyString>)>> = Mutex::new(Vec::new());

/// While this lives, the thread is the team's caller.
pub struct Claim(Order);

impl Claim {
    /// A thread that comes second gets an error, or on a team of one member `None`.
    pub fn new(team: Order, name: &Bound<'_, PyString>) -> PyResult<Option<Self>> {
        let (py, mut callers) = (name.py(), CALLERS.lock());
        let Some((_, thread, call)) = callers.iter().find(|(taken, ..)| *taken == team) else {
            callers.push((team, this_thread(), name.clone().unbind()));
            return Ok(Some(Self(team)));
        };
        let first = (*thread, call.clone_ref(py));
        drop(callers);
        run(py, &Hooks::get(py)?.collide, (team.1, first, (this_thread(), name))).map(|_| None)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        CALLERS.lock().retain(|(taken, ..)| *taken != self.0);
    }
}

/// Makes a call that allocates, frees or splits.
#[pyfunction]
pub fn host_collective<'py>(
    pe: usize,
    name: &Bound<'py, PyString>,
    call: Py<PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let _claim = Claim::new((pe, None), name)?;
    run(name.py(), &call, ())
}
