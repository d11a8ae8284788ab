//! Kernels that Python interprets, on either engine of the mock.

use std::ops::Range;

use anyshmem::mock::binding::{
    Block, DeviceCall, DeviceSignal, Interpreter, LineId, Reach, SourceLine, Stopped, Touch,
    interpreted,
};
use anyshmem::{Cmp, Grid, KernelArg, Operation, dynamic};
use pyo3::exceptions::{PyBaseException, PyValueError};
use pyo3::prelude::*;

use crate::checker::{Access, Line, pieces};
use crate::hooks::run;
use crate::world::World;

/// An address this close to a tensor, or to null, is probably an offset from it.
const NEAR: usize = 1 << 20;

pyo3::create_exception!(anyshmem._native, Ended, PyBaseException, "The kernel must not go on.");

fn ended(_: Stopped) -> PyErr {
    Ended::new_err(())
}

struct Kernel {
    body: Py<PyAny>,
    /// The arguments' memory, and the heaps.
    regions: Vec<Range<usize>>,
}

impl Interpreter for Kernel {
    fn run(&self, block: &mut Block<'_>) {
        let lent = Lent { block: std::ptr::from_mut(block).cast(), regions: &*self.regions };
        let outcome = Python::try_attach(|py| {
            let program = Bound::new(py, Program { lent: Some(lent), makes_pointers: false })?;
            let outcome = run(py, &self.body, (&program,)).map(drop);
            program.borrow_mut().lent = None;
            outcome.or_else(
                |error| if error.is_instance_of::<Ended>(py) { Ok(()) } else { Err(error) },
            )
        });
        match outcome {
            Some(Ok(())) => {}
            Some(Err(error)) => {
                _ = block.refuse(error.to_string(), LineId::new(SourceLine::default()))
            }
            None => _ = block.refuse("Python has ended".into(), LineId::new(SourceLine::default())),
        }
    }
}

/// Valid until the kernel's body returns.
struct Lent {
    block: *mut Block<'static>,
    regions: *const [Range<usize>],
}

// SAFETY: the package uses a program only on the thread that runs it.
unsafe impl Send for Lent {}
// SAFETY: likewise.
unsafe impl Sync for Lent {}

/// One block of a launch.
#[pyclass(module = "anyshmem._native")]
pub struct Program {
    lent: Option<Lent>,
    /// Then it may reach memory that is none of its arguments.
    #[pyo3(set)]
    makes_pointers: bool,
}

impl Program {
    /// The block may wait for others, which need the GIL.
    fn with_block<T: Send>(
        &mut self,
        py: Python<'_>,
        work: impl FnOnce(&mut Block<'_>) -> Result<T, Stopped> + Send,
    ) -> PyResult<T> {
        let lent = self.lent.as_mut().ok_or(Stopped).map_err(ended)?;
        // SAFETY: the body has not returned, and nothing else uses the block meanwhile.
        py.detach(move || work(unsafe { &mut *{ lent }.block })).map_err(ended)
    }

    fn check_bounds(&mut self, py: Python<'_>, bytes: &Range<usize>, line: &Line) -> PyResult<()> {
        // SAFETY: the body has not returned.
        let regions = self.lent.as_ref().map_or(&[][..], |lent| unsafe { &*lent.regions });
        if bytes.is_empty()
            || regions.iter().any(|it| it.start <= bytes.start && bytes.end <= it.end)
            || self.makes_pointers && [bytes.start, bytes.end - 1].into_iter().all(is_readable)
        {
            return Ok(());
        }
        let nearest = regions.iter().map(|it| match bytes.start < it.start {
            true => (it.start - bytes.start, "before the start"),
            false => (bytes.end - it.end, "past the end"),
        });
        let mistake = match nearest.min().filter(|&(distance, _)| distance < NEAR) {
            Some((distance, side)) => format!("it reaches {distance} bytes {side} of a tensor; check its mask and its offsets"),
            None if bytes.start < NEAR => "it uses a null pointer, as `peer_ptr` gives for a PE that is not mapped; use `put` or `get` there".into(),
            None => format!("it reaches address {:#x}, which is in no tensor that it was given", bytes.start),
        };
        self.refuse(py, mistake, line)
    }
}

fn is_readable(address: usize) -> bool {
    let mut byte = 0_u8;
    let [local, remote] = [(&raw mut byte).cast(), std::ptr::without_provenance_mut(address)]
        .map(|iov_base| libc::iovec { iov_base, iov_len: 1 });
    // SAFETY: the kernel checks the address, and writes only our byte.
    unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) == 1 }
}

/// Triton's names.
fn reach_of(scope: &str) -> Reach {
    match scope {
        "CTA" => Reach::Block,
        "GPU" => Reach::Device,
        _ => Reach::System,
    }
}

/// Each address is 8 bytes of `addresses`. Neighbours become one range if they `merge`.
fn ranges(addresses: &[u8], width: usize, merge: bool) -> Vec<Range<usize>> {
    let mut starts =
        Vec::from_iter(addresses.as_chunks().0.iter().map(|&it| usize::from_ne_bytes(it)));
    starts.sort_unstable();
    let runs = starts.chunk_by(|a, b| a == b || merge && b - a <= width);
    runs.map(|run| run[0]..run[run.len() - 1].saturating_add(width)).collect()
}

#[pymethods]
impl Program {
    #[getter]
    fn number(&mut self, py: Python<'_>) -> PyResult<u64> {
        self.with_block(py, |block| Ok(block.number()))
    }

    /// It always raises.
    fn refuse(&mut self, py: Python<'_>, mistake: String, line: &Line) -> PyResult<()> {
        self.with_block(py, |block| Err(block.refuse(mistake, line.0)))
    }

    fn pause(&mut self, py: Python<'_>, line: &Line) -> PyResult<()> {
        self.with_block(py, |block| block.pause(line.0))
    }

    /// Refuses addresses that the kernel must not touch.
    fn admit(
        &mut self,
        py: Python<'_>,
        addresses: &[u8],
        width: usize,
        line: &Line,
    ) -> PyResult<()> {
        ranges(addresses, width, true).iter().try_for_each(|it| self.check_bounds(py, it, line))
    }

    /// `how` is a kind of load or store, or else the scope of an atomic that changes the words.
    fn touch(
        &mut self,
        py: Python<'_>,
        addresses: &[u8],
        width: usize,
        how: &str,
        line: &Line,
    ) -> PyResult<()> {
        let touch = match how {
            "load" => Touch::Load,
            "store" => Touch::Store,
            "flag load" => Touch::FlagLoad,
            "flag store" => Touch::FlagStore,
            scope => Touch::Update(reach_of(scope)),
        };
        let all = ranges(addresses, width, matches!(touch, Touch::Load | Touch::Store));
        self.with_block(py, |block| {
            all.into_iter().for_each(|it| block.touch(it, touch, line.0));
            Ok(())
        })
    }

    fn touch_views(&mut self, py: Python<'_>, accesses: Vec<Access>, line: &Line) -> PyResult<()> {
        self.with_block(py, |block| {
            for access @ (.., writes) in accesses {
                let touch = if writes { Touch::Store } else { Touch::Load };
                pieces(access).into_iter().for_each(|it| block.touch(it, touch, line.0));
            }
            Ok(())
        })
    }

    fn fence(&mut self, py: Python<'_>, releases: bool, scope: &str) -> PyResult<()> {
        self.with_block(py, |block| {
            if releases {
                block.release(reach_of(scope))
            } else {
                block.acquire(reach_of(scope))
            }
            Ok(())
        })
    }

    /// One of the functions of the shims in `anyshmem/triton`, with its arguments.
    fn call(
        &mut self,
        py: Python<'_>,
        name: &str,
        words: Vec<i64>,
        line: &Line,
    ) -> PyResult<usize> {
        let at = |index: usize| words[index] as usize;
        let rank = || words[words.len() - 1].clamp(i32::MIN.into(), i32::MAX.into()) as i32;
        let signal = |first| DeviceSignal {
            address: at(first),
            adds: at(first + 1) != 0,
            value: at(first + 2) as u64,
        };
        let call = match (name, words.len()) {
            ("my_pe", 0) => return self.with_block(py, |block| Ok(block.rank())),
            ("n_pes", 0) => return self.with_block(py, |block| Ok(block.n_pes())),
            ("peer_ptr", 2) => {
                let (address, pe) = (at(0), rank());
                return self.with_block(py, |block| block.peer_address(address, pe, line.0));
            }
            ("put", 4) | ("put_signal", 7) => {
                let signal = (name != "put").then(|| signal(3));
                DeviceCall::Put { dst: at(0), src: at(1), bytes: at(2), signal, pe: rank() }
            }
            ("get" | "get_nbi", 4) => {
                let is_blocking = name == "get";
                DeviceCall::Get { dst: at(0), src: at(1), bytes: at(2), is_blocking, pe: rank() }
            }
            ("signal", 4) => DeviceCall::Signal { signal: signal(0), pe: rank() },
            ("wait", 4) => {
                let width = if at(1) == 4 { 4 } else { 8 };
                let relation = [Cmp::Eq, Cmp::Ne, Cmp::Gt, Cmp::Ge, Cmp::Lt, Cmp::Le][at(2) % 6];
                let cmp = relation(at(3) as u64 & u64::MAX >> (64 - 8 * width));
                DeviceCall::Wait { word: at(0), width, cmp }
            }
            ("fence", 0) => DeviceCall::Fence,
            ("quiet", 0) => DeviceCall::Quiet,
            ("sync", 0) => DeviceCall::Sync,
            _ => return Err(PyValueError::new_err(format!("there is no device call {name:?}"))),
        };
        if let DeviceCall::Put { src: local, bytes, .. }
        | DeviceCall::Get { dst: local, bytes, .. } = call
        {
            self.check_bounds(py, &(local..local.saturating_add(bytes)), line)?;
        }
        // SAFETY: this PE's side has just been checked.
        self.with_block(py, |block| unsafe { block.call(call, line.0) }).map(|()| 0)
    }
}

/// Queues `body`, which is called with each block. It keeps the `storages`, each an address and a size.
#[pyfunction]
pub fn launch_interpreted(
    world: &Bound<'_, World>,
    stream: usize,
    name: &str,
    blocks: [usize; 3],
    storages: Vec<(usize, usize)>,
    body: Py<PyAny>,
) -> PyResult<()> {
    let (py, world) = (world.py(), world.get());
    world.submit(py, Operation::Kernel, stream, |local, stream| {
        let regions = storages.iter().map(|&(address, bytes)| address..address + bytes);
        let regions = regions.chain(world.0.heaps.in_use()).collect();
        let kernel = dynamic::kernel(&local.pe, name, interpreted(name, Kernel { body, regions }));
        let symmetric =
            storages.iter().filter_map(|&(at, bytes)| local.allocations.buffer(at, bytes));
        let symmetric = Vec::from_iter(symmetric);
        let arguments = Vec::from_iter(symmetric.iter().map(|it| it as &dyn KernelArg));
        // SAFETY: the body keeps its memory, and admits each address before it touches it.
        unsafe { stream.launch(&kernel, Grid::new_3d(blocks, [1; 3]), &arguments) }
    })
}
