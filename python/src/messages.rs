//! Sends and receives. Unlike a collective, one that is refused tells no peer, and threads may share a team.

use anyshmem::dynamic::{self, Route};
use anyshmem::{Operation, Result};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::call::Parameter;
use crate::collectives::Request;
use crate::errors::{exception, natural};
use crate::interrupts::check_no_call_is_held_up;
use crate::torch::Torch;
use crate::world::World;

/// Queues a batch of tensors, each with its peer's team rank and whether it is sent.
#[pyfunction]
pub fn send_recv<'py>(
    world: &World,
    batch: Vec<(Bound<'py, PyAny>, i64, bool)>,
    team: usize,
    stream: &Bound<'py, PyAny>,
) -> PyResult<()> {
    let (py, operation) = match batch[..] {
        [(_, _, is_send)] => (stream.py(), Route { peer: 0, is_send }.operation()),
        _ => (stream.py(), Operation::SendRecv),
    };
    // It could follow the interrupted call on its route.
    check_no_call_is_held_up()?;
    let mut request = Request { py, world, torch: Torch::get(py), operation, team, raw: 0 };
    request.raw = request.raw_stream(stream)?;
    let mut operands = Vec::with_capacity(batch.len());
    for &(ref tensor, peer, is_send) in &batch {
        let (name, peers_name) = if is_send { ("src", "to") } else { ("dst", "source") };
        let route =
            Route { peer: natural(operation, peers_name, peer).map_err(exception)?, is_send };
        let (parameter, mut operand) =
            (Parameter { name, is_written: !is_send, is_optional: false }, [None]);
        request.read([parameter], &PyTuple::new(py, [tensor])?, stream, &mut operand)?;
        operands.extend(operand.into_iter().flatten().map(|operand| (route, operand)));
    }
    request.submit(|local, stream, team| {
        let held = operands.iter_mut().map(|(_, operand)| operand.hold(local));
        let held = held.collect::<Result<Vec<_>>>()?;
        let messages = operands.iter().zip(&held).map(|((route, operand), held)| {
            dynamic::message(team, *route, operand.element(), held.memory())
        });
        stream.send_recv(team, &messages.collect::<Result<Vec<_>>>()?)
    })?;
    let mut received = batch.iter().filter(|(.., is_send)| !is_send);
    received.try_for_each(|(tensor, ..)| request.note_written(tensor))
}
