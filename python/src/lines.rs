//! The program's line that makes a call, for `anyshmem status`, traces and timeouts. Every call asks, so Python code
//! runs only the first time that an instruction does.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::{ffi, intern};

use crate::hooks::run;

/// A program that keeps generating code starts afresh after so many functions, and gets no more lines than that.
const MOST: usize = 1 << 16;

struct Code {
    /// So that no other gets its address.
    _object: Py<PyAny>,
    /// By instruction. A library's function has `None`.
    lines: Option<BTreeMap<isize, &'static str>>,
}

struct Known {
    codes: BTreeMap<usize, Code>,
    lines: BTreeSet<&'static str>,
}

/// It is locked only under the GIL, and never while Python code runs.
static KNOWN: Mutex<Known> = Mutex::new(Known { codes: BTreeMap::new(), lines: BTreeSet::new() });

thread_local! {
    /// The line of the [`Caller`] whose task this thread is running.
    static ON_BEHALF_OF: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// The line that makes an asynchronous call, which runs later and maybe on another thread.
#[pyclass(frozen, module = "anyshmem._native")]
pub struct Caller(&'static str);

#[pymethods]
impl Caller {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        program_line(py).map(Self)
    }

    fn __enter__(&self) {
        ON_BEHALF_OF.set(Some(self.0));
    }

    fn __exit__(&self, _kind: Py<PyAny>, _error: Py<PyAny>, _traceback: Py<PyAny>) {
        ON_BEHALF_OF.set(None);
    }
}

/// That of this thread's innermost frame that is the program's own, as in `train.py:12`. It is empty if there is none.
pub fn program_line(py: Python<'_>) -> PyResult<&'static str> {
    if let Some(line) = ON_BEHALF_OF.get() {
        return Ok(line);
    }
    // SAFETY: we hold the GIL, and the result is null or a borrowed frame.
    let innermost = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) };
    let Some(mut frame) = innermost else { return Ok("") };
    while !frame.is_none() {
        // SAFETY: it is a frame, and the result is a new reference to its code.
        let code = unsafe {
            Bound::from_owned_ptr(py, ffi::PyFrame_GetCode(frame.as_ptr().cast()).cast())
        };
        let instruction = || frame.getattr(intern!(py, "f_lasti"))?.extract::<isize>();
        let known = match KNOWN.lock().codes.get(&code.as_ptr().addr()) {
            Some(Code { lines: Some(lines), .. }) => {
                lines.get(&instruction()?).map(|&line| Some(line))
            }
            library => library.map(|_| None),
        };
        if let Some(line) = known.map_or_else(|| learn(&frame, code, instruction()?), Ok)? {
            return Ok(line);
        }
        frame = frame.getattr(intern!(py, "f_back"))?;
    }
    Ok("")
}

#[cold]
fn learn(
    frame: &Bound<'_, PyAny>,
    code: Bound<'_, PyAny>,
    instruction: isize,
) -> PyResult<Option<&'static str>> {
    let hook = &crate::hooks::Hooks::get(frame.py())?.place_of;
    let text: Option<String> = run(frame.py(), hook, (frame,))?.extract()?;
    let mut known = KNOWN.lock();
    let Known { codes, lines } = &mut *known;
    let line = text.map(|text| match lines.get(&*text) {
        Some(&line) => line,
        None if lines.len() >= MOST => "",
        None => {
            let line = &*text.leak();
            lines.insert(line);
            line
        }
    });
    let forgotten = (codes.len() >= MOST).then(|| std::mem::take(codes));
    let new = || Code { _object: code.clone().unbind(), lines: line.map(|_| BTreeMap::new()) };
    if let Some(known) = &mut codes.entry(code.as_ptr().addr()).or_insert_with(new).lines {
        known.extend(line.map(|line| (instruction, line)));
    }
    // Dropping an object can run Python code.
    drop((known, forgotten));
    Ok(line)
}
