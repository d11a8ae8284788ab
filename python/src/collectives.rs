//! The way of every collective from Python's objects to a stream.

use anyshmem::dynamic::refuse;
use anyshmem::{Device, Operation, PeStream, PeTeam, Result, Shmem};
use pyo3::exceptions::{PyException, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};

use crate::call::{Call, Parameter};
use crate::callers::Claim;
use crate::errors::{exception, invalid};
use crate::hooks::{Hooks, run};
use crate::moves::Move;
use crate::norm::Norm;
use crate::operand::Operand;
use crate::torch::Torch;
use crate::uneven::{Counted, Uneven};
use crate::world::{Local, World};

/// Queues the collective `name`, whose [`Call`] says what `tensors` and `options` hold. It gives true,
/// and queues nothing, for a reduction of FP8.
#[pyfunction]
#[pyo3(signature = (world, name, tensors, options, team, stream, /))]
pub fn collective<'py>(
    world: &World,
    name: &Bound<'py, PyString>,
    tensors: &Bound<'py, PyTuple>,
    options: &Bound<'py, PyTuple>,
    team: usize,
    stream: &Bound<'py, PyAny>,
) -> PyResult<bool> {
    use Operation::*;
    let (py, text) = (name.py(), name.to_str()?);
    let all = [
        AllReduce,
        AllReduceRmsNorm,
        AllGather,
        ReduceScatter,
        AllToAll,
        Broadcast,
        Barrier,
        Sync,
        Reduce,
        Scatter,
        Gather,
        AllGatherUneven,
        AllToAllUneven,
        AllToAllV,
    ];
    let operation = (all.into_iter().find(|operation| operation.name() == text))
        .ok_or_else(|| PyValueError::new_err(format!("there is no collective called {text:?}")))?;

    let _claim = Claim::new((std::ptr::from_ref(world).addr(), Some(team)), name)?;
    let mut request = Request { py, world, torch: Torch::get(py), operation, team, raw: 0 };
    request.raw = request.raw_stream(stream).or_else(|error| {
        request.raw = request.raw_stream(py.None().bind(py))?;
        Err(request.refuse(error))
    })?;
    match operation {
        Barrier => request.submit(|_, stream, team| stream.barrier(team)).map(|()| false),
        Sync => request.submit(|_, stream, team| stream.sync(team)).map(|()| false),
        AllReduceRmsNorm => request.make(Norm::new(tensors, options), tensors, stream),
        Reduce | Scatter | Gather | AllGatherUneven | AllToAllUneven => {
            request.make(Uneven::new(operation, options), tensors, stream)
        }
        AllToAllV => request.make(Ok(Counted), tensors, stream),
        _ => request.make(Move::new(operation, options), tensors, stream),
    }
}

pub struct Request<'a, 'py> {
    pub py: Python<'py>,
    pub world: &'a World,
    pub torch: Option<&'static Torch>,
    pub operation: Operation,
    pub team: usize,
    /// The stream's handle.
    pub raw: usize,
}

impl Request<'_, '_> {
    fn make<const N: usize>(
        &self,
        call: PyResult<impl Call<N>>,
        tensors: &Bound<'_, PyTuple>,
        stream: &Bound<'_, PyAny>,
    ) -> PyResult<bool> {
        let mut operands = [const { None }; N];
        let call = call
            .and_then(|call| {
                self.read(call.parameters(), tensors, stream, &mut operands).map(|()| call)
            })
            .map_err(|error| self.refuse(error))?;
        if call.reduces_fp8(&operands) {
            return Ok(true);
        }
        let mut has_written = false;
        self.submit(|local, stream, team| {
            call.queue(local, stream, team, &mut operands).map(|written| has_written = written)
        })?;
        for (tensor, parameter) in tensors.iter_borrowed().zip(call.parameters()) {
            if has_written && parameter.is_written && !tensor.is_none() {
                self.note_written(&tensor)?;
            }
        }
        Ok(false)
    }

    pub fn submit(
        &self,
        queue: impl FnOnce(&Local, &PeStream, &PeTeam) -> Result<()> + Send,
    ) -> PyResult<()> {
        let Self { operation, team, .. } = *self;
        self.world.submit(self.py, operation, self.raw, |local, stream| {
            queue(local, stream, local.teams.get(operation, team)?)
        })
    }

    /// A PE that only raised would pair its next call with the others' current one, and get wrong data.
    #[cold]
    fn refuse(&self, error: PyErr) -> PyErr {
        if !error.is_instance_of::<PyException>(self.py) {
            return error;
        }
        let operation = self.operation;
        let refusal = invalid(operation, "refused");
        match self.submit(|_, stream, team| refuse(stream, team, operation, refusal)) {
            Err(ended) if !ended.is_instance_of::<PyValueError>(self.py) => ended,
            _ => error,
        }
    }

    pub fn raw_stream(&self, stream: &Bound<'_, PyAny>) -> PyResult<usize> {
        let plain = match (self.world.0.backend.device(), self.torch) {
            (Device::Cuda(ordinal) | Device::Hip(ordinal), Some(torch)) => {
                let (raw, hooks) = (torch.raw_stream(stream, ordinal)?, Hooks::get(self.py)?);
                if let Some(raw) = raw
                    && !hooks.stream_lasts(self.py, raw)?
                    && torch.stream_id(stream, ordinal)? != raw as i64
                {
                    hooks.pooled_streams.bind(self.py).add(raw)?;
                }
                raw
            }
            (Device::Cpu, _) if stream.is_none() && self.world.0.checked.is_none() => Some(0),
            _ => None,
        };
        match plain {
            Some(raw) => Ok(raw),
            None => {
                let hook = &Hooks::get(self.py)?.raw_stream;
                run(self.py, hook, (stream, &self.world.0.device))?.extract()
            }
        }
    }

    pub fn read<const N: usize>(
        &self,
        parameters: [Parameter; N],
        tensors: &Bound<'_, PyTuple>,
        stream: &Bound<'_, PyAny>,
        operands: &mut [Option<Operand>; N],
    ) -> PyResult<()> {
        let Self { py, operation, .. } = *self;
        let device = self.world.0.backend.device();
        // The checker hears of a tensor when the package describes it.
        let torch = self.torch.filter(|_| self.world.0.checked.is_none());
        // The reader has PyTorch's allocator use a given stream later on.
        let can_record = stream.is_none() || Hooks::get(py)?.stream_lasts(py, self.raw)?;
        let torch = torch.filter(|_| can_record);
        let reader = torch.map(|torch| torch.reader(py)).transpose()?.flatten();
        for ((tensor, parameter), operand) in tensors.iter_borrowed().zip(parameters).zip(operands)
        {
            let Parameter { name, is_written, is_optional } = parameter;
            if is_optional && tensor.is_none() {
                continue;
            }
            let plain = reader.as_ref().map(|reader| reader.read(&tensor, device, stream));
            if let Some(contents) = plain.transpose()?.flatten() {
                *operand = Some(Operand::plain(operation, name, contents));
                continue;
            }
            let describe = &Hooks::get(py)?.describe;
            let described = run(py, describe, (tensor, stream, self.raw, !is_written));
            let described = described.map_err(|error| match error.get_type(py) {
                kind if kind.is(py.get_type::<PyTypeError>()) => {
                    PyTypeError::new_err(format!("{operation}: {name}: {}", error.value(py)))
                }
                _ => error,
            })?;
            let checked = Operand::new(operation, name, described.extract()?, &self.world.0.device);
            *operand = Some(checked.map_err(exception)?);
        }
        Ok(())
    }

    pub fn note_written(&self, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        if !self.torch.map_or(Ok(false), |torch| torch.note_written(tensor))? {
            run(self.py, &Hooks::get(self.py)?.note_written, (tensor,))?;
        }
        Ok(())
    }
}
