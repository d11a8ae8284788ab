//! Transfers, signals and their order. `pe` is a world rank, and `stream` a raw handle.

use anyshmem::{Cmp, Error, Operation, Result, Signal, SignalOp, dynamic};
use pyo3::prelude::*;

use crate::errors::{invalid, natural};
use crate::operand::{Description, Operand};
use crate::world::{Local, World};

fn pair(
    operation: Operation,
    world: &World,
    dst: Description,
    src: Description,
) -> Result<(Operand, Operand)> {
    let dst = Operand::new(operation, "dst", dst, &world.0.device)?;
    let src = Operand::new(operation, "src", src, &world.0.device)?;
    dst.check_same_dtype(&src)?;
    let (found, expected) = (src.len(), dst.len());
    if found != expected {
        return Err(Error::Length { operation, operand: "source", found, expected });
    }
    Ok((dst, src))
}

fn one_signal(
    operation: Operation,
    world: &World,
    local: &Local,
    signal: Description,
) -> Result<Signal> {
    let signals = Operand::new(operation, "signal", signal, &world.0.device)?.signals(local)?;
    match signals.len() {
        1 => signals.get(0),
        found => Err(Error::Length { operation, operand: "signal", found, expected: 1 }),
    }
}

fn word(operation: Operation, value: i128) -> Result<u64> {
    let refusal = || format!("the value is {value}, but signals hold 0 to 2**64 - 1");
    u64::try_from(value).map_err(|_| invalid(operation, refusal()))
}

fn update(operation: Operation, (op, value): (&str, i128)) -> Result<SignalOp> {
    match op {
        "set" => word(operation, value).map(SignalOp::Set),
        "add" => word(operation, value).map(SignalOp::Add),
        _ => Err(invalid(operation, format!("op is {op:?}, but must be \"set\" or \"add\""))),
    }
}

#[pyfunction]
pub fn put(
    py: Python<'_>,
    world: &World,
    stream: usize,
    dst: Description,
    src: Description,
    pe: i64,
) -> PyResult<()> {
    world.submit(py, Operation::Put, stream, |local, stream| {
        let (dst, mut src) = pair(Operation::Put, world, dst, src)?;
        let (dst, src) = (dst.symmetric(local)?, src.hold(local)?);
        dynamic::put(stream, &dst, src.memory(), None, natural(Operation::Put, "pe", pe)?)
    })
}

#[pyfunction]
pub fn get(
    py: Python<'_>,
    world: &World,
    stream: usize,
    dst: Description,
    src: Description,
    pe: i64,
) -> PyResult<()> {
    world.submit(py, Operation::Get, stream, |local, stream| {
        let (mut dst, src) = pair(Operation::Get, world, dst, src)?;
        let (src, dst) = (src.symmetric(local)?, dst.hold(local)?);
        dynamic::get(stream, dst.memory(), &src, natural(Operation::Get, "pe", pe)?)
    })
}

#[pyfunction]
pub fn put_signal(
    world: &Bound<'_, World>,
    stream: usize,
    dst: Description,
    src: Description,
    signal: Description,
    op: (String, i128),
    pe: i64,
) -> PyResult<()> {
    let (py, world, operation) = (world.py(), world.get(), Operation::PutSignal);
    world.submit(py, operation, stream, |local, stream| {
        let (dst, mut src) = pair(operation, world, dst, src)?;
        let (dst, src) = (dst.symmetric(local)?, src.hold(local)?);
        let signal = one_signal(operation, world, local, signal)?;
        let op = update(operation, (&op.0, op.1))?;
        dynamic::put(stream, &dst, src.memory(), Some((&signal, op)), natural(operation, "pe", pe)?)
    })
}

#[pyfunction]
pub fn send_signal(
    py: Python<'_>,
    world: &World,
    stream: usize,
    signal: Description,
    op: (String, i128),
    pe: i64,
) -> PyResult<()> {
    let operation = Operation::Signal;
    world.submit(py, operation, stream, |local, stream| {
        let signal = one_signal(operation, world, local, signal)?;
        stream.send_signal(
            &signal,
            update(operation, (&op.0, op.1))?,
            natural(operation, "pe", pe)?,
        )
    })
}

#[pyfunction]
pub fn wait_until(
    py: Python<'_>,
    world: &World,
    stream: usize,
    signals: Description,
    cmp: &str,
    value: i128,
) -> PyResult<()> {
    let operation = Operation::Wait;
    world.submit(py, operation, stream, |local, stream| {
        let signals =
            Operand::new(operation, "signal", signals, &world.0.device)?.signals(local)?;
        let cmp = match cmp {
            "==" => Cmp::Eq,
            "!=" => Cmp::Ne,
            ">" => Cmp::Gt,
            ">=" => Cmp::Ge,
            "<" => Cmp::Lt,
            "<=" => Cmp::Le,
            _ => {
                let reason = format!("cmp is {cmp:?}, but must be one of == != > >= < <=");
                return Err(invalid(operation, reason));
            }
        };
        stream.wait_all(&signals, cmp(word(operation, value)?))
    })
}

#[pyfunction]
pub fn fence(py: Python<'_>, world: &World, stream: usize) -> PyResult<()> {
    world.submit(py, Operation::Fence, stream, |_, stream| stream.fence())
}

#[pyfunction]
pub fn quiet(py: Python<'_>, world: &World, stream: usize) -> PyResult<()> {
    world.submit(py, Operation::Quiet, stream, |_, stream| stream.quiet())
}
