//! Dispatch and combine, on the current stream. `anyshmem/moe.py` has checked the shapes and dtypes.

use anyshmem::moe::{self, Answer, Config, Payload};
use anyshmem::{DType, Error, Operation, PeStream, Result, View, bf16, f16};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::call::Parameter;
use crate::collectives::Request;
use crate::errors::invalid;
use crate::memory::Array;
use crate::operand::Operand;
use crate::torch::Torch;
use crate::world::{Local, World};

#[pyclass(frozen, module = "anyshmem._native")]
pub struct Exchange {
    world: World,
    exchange: Mutex<moe::Exchange>,
}

/// A tensor, with its name and whether the call writes it.
type Argument<'a, 'py> = (&'static str, bool, &'a Bound<'py, PyAny>);

impl Exchange {
    fn request<'py>(&self, py: Python<'py>) -> PyResult<Request<'_, 'py>> {
        let (world, torch, operation) = (&self.world, Torch::get(py), Operation::Kernel);
        let request = Request { py, world, torch, operation, team: 0, raw: 0 };
        Ok(Request { raw: request.raw_stream(py.None().bind(py))?, ..request })
    }

    fn submit<'py>(
        &self,
        py: Python<'py>,
        arguments: &[Argument<'_, 'py>],
        queue: impl FnOnce(&mut moe::Exchange, &PeStream, &[Operand], &[View<u8>]) -> Result<()> + Send,
    ) -> PyResult<()> {
        let (request, current) = (self.request(py)?, py.None().into_bound(py));
        let mut operands = Vec::with_capacity(arguments.len());
        for &(name, is_written, tensor) in arguments {
            let (parameter, mut operand) =
                (Parameter { name, is_written, is_optional: false }, [None]);
            let read =
                request.read([parameter], &PyTuple::new(py, [tensor])?, &current, &mut operand);
            // Only a receive half reads no tensor, and no member waits for that.
            if read.is_err() && arguments.iter().any(|(_, is_written, _)| !is_written) {
                self.refuse(py)?;
            }
            read?;
            operands.extend(operand.into_iter().flatten());
        }
        self.world.submit(py, Operation::Kernel, request.raw, |local: &Local, stream| {
            let view =
                |operand: &mut Operand| operand.hold(local)?.memory().to_view(local.pe.world());
            let views = operands.iter_mut().map(view);
            let views = views.collect::<Result<Vec<_>>>()?;
            queue(&mut self.exchange.lock(), stream, &operands, &views)
        })?;
        let mut written = arguments.iter().filter(|(_, is_written, _)| *is_written);
        written.try_for_each(|(.., tensor)| request.note_written(tensor))
    }

    fn lend(
        &self,
        py: Python<'_>,
        part: impl FnOnce(&moe::Exchange) -> Result<anyshmem::Buffer<u8>> + Send,
    ) -> PyResult<Array> {
        self.world
            .call(py, |local| Array::lend(&self.world.0, &local.pe, part(&self.exchange.lock())?))
    }
}

fn combine<T: Answer>(
    exchange: &mut moe::Exchange,
    stream: &PeStream,
    out: Option<&View<u8>>,
    answers: Option<&View<u8>>,
) -> Result<()> {
    match (out.map(View::cast::<T>).transpose()?, answers.map(View::cast::<T>).transpose()?) {
        (Some(out), Some(answers)) => exchange.combine(stream, &out, &answers),
        (None, Some(answers)) => exchange.combine_send(stream, &answers),
        (Some(out), None) => exchange.combine_receive(stream, &out),
        (None, None) => exchange.skip_combine(stream),
    }
}

#[pymethods]
impl Exchange {
    #[new]
    fn new(py: Python<'_>, world: &World, team: usize, sizes: [usize; 4]) -> PyResult<Self> {
        let [experts, top_k, max_tokens, token_bytes] = sizes;
        let exchange = world.call_on_host(py, move |pe, shared| {
            let team = shared.local()?.teams.get(Operation::Alloc, team)?.clone();
            moe::Exchange::new(pe, &team, Config { experts, top_k, max_tokens, token_bytes })
        })?;
        Ok(Self { world: World(world.0.clone()), exchange: Mutex::new(exchange) })
    }

    /// Its first local expert, the one after its last, and its bytes.
    fn sizes(&self, py: Python<'_>) -> (usize, usize, usize) {
        py.detach(|| {
            let exchange = self.exchange.lock();
            (exchange.local_experts().start, exchange.local_experts().end, exchange.bytes())
        })
    }

    fn dispatch(
        &self,
        ids: &Bound<'_, PyAny>,
        payloads: Vec<Bound<'_, PyAny>>,
        receives: bool,
    ) -> PyResult<()> {
        let payloads = payloads.iter().map(|payload| ("a payload", false, payload));
        let arguments = Vec::from_iter([("ids", false, ids)].into_iter().chain(payloads));
        self.submit(ids.py(), &arguments, |exchange, stream, operands, views| {
            let rows = operands.iter().zip(views).skip(1);
            let payloads =
                Vec::from_iter(rows.map(|(it, view)| Payload::new(view, it.row_bytes())));
            let ids = views[0].cast()?;
            match receives {
                true => exchange.dispatch(stream, &ids, &payloads),
                false => exchange.dispatch_send(stream, &ids, &payloads),
            }
        })
    }

    fn dispatch_receive(&self, py: Python<'_>) -> PyResult<()> {
        self.submit(py, &[], |exchange, stream, _, _| exchange.dispatch_receive(stream))
    }

    /// With one of the two it makes that half, and with neither it skips the combine.
    fn combine<'py>(
        &self,
        py: Python<'py>,
        out: Option<Bound<'py, PyAny>>,
        answers: Option<Bound<'py, PyAny>>,
    ) -> PyResult<()> {
        let named = [
            out.as_ref().map(|it| ("out", true, it)),
            answers.as_ref().map(|it| ("answers", false, it)),
        ];
        let (has_out, has_answers) = (out.is_some(), answers.is_some());
        self.submit(
            py,
            &Vec::from_iter(named.into_iter().flatten()),
            |exchange, stream, operands, views| {
                let combine = match operands.first().map_or(Some(DType::F32), Operand::number) {
                    Some(DType::F16) => combine::<f16>,
                    Some(DType::Bf16) => combine::<bf16>,
                    Some(DType::F32) => combine::<f32>,
                    Some(DType::F64) => combine::<f64>,
                    _ => return Err(invalid(Operation::Kernel, "answers must be floats")),
                };
                combine(
                    exchange,
                    stream,
                    views.first().filter(|_| has_out),
                    views.last().filter(|_| has_answers),
                )
            },
        )
    }

    /// Takes part in a call whose arguments the package has refused.
    fn refuse(&self, py: Python<'_>) -> PyResult<()> {
        self.world.submit(py, Operation::Kernel, self.request(py)?.raw, |_, stream| {
            let refused = self.exchange.lock().refuse(stream, Error::other("refused"));
            refused.or_else(|error| if error.is_fatal() { Err(error) } else { Ok(()) })
        })
    }

    fn received_ids(&self, py: Python<'_>) -> PyResult<Array> {
        self.lend(py, |exchange| Ok(exchange.received_ids().as_bytes()))
    }

    fn received(&self, py: Python<'_>, payload: usize) -> PyResult<Array> {
        self.lend(py, |exchange| exchange.received(payload))
    }

    /// Rows of `row_bytes`, which is even.
    fn answers(&self, py: Python<'_>, row_bytes: usize) -> PyResult<Array> {
        self.lend(py, |exchange| Ok(exchange.answers::<f16>(row_bytes / 2)?.as_bytes()))
    }
}
