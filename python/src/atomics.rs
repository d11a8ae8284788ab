//! Atomics on one integer of a symmetric tensor.

use anyshmem::{AtomicElement, AtomicOp, DType, Error, Operation, PeStream, Result};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::errors::{invalid, natural};
use crate::operand::{Description, Operand};
use crate::world::{Local, World};

const OPERATION: Operation = Operation::Atomic;

/// The operator's name, its value, and what a compare-and-swap expects.
type Update = (PyBackedStr, i128, Option<i128>);

#[pyfunction]
pub fn atomic(
    py: Python<'_>,
    world: &World,
    stream: usize,
    target: Description,
    update: Update,
    pe: i64,
) -> PyResult<()> {
    world
        .submit(py, stream, |local, stream| queue(world, (local, stream), None, target, update, pe))
}

#[pyfunction]
pub fn fetch_atomic(
    py: Python<'_>,
    world: &World,
    stream: usize,
    old: Description,
    target: Description,
    update: Update,
    pe: i64,
) -> PyResult<()> {
    world.submit(py, stream, |local, stream| {
        queue(world, (local, stream), Some(old), target, update, pe)
    })
}

fn queue(
    world: &World,
    on: (&Local, &PeStream),
    old: Option<Description>,
    target: Description,
    update: Update,
    pe: i64,
) -> Result<()> {
    let element = |operand, tensor| {
        let tensor = Operand::new(OPERATION, operand, tensor, &world.0.device)?;
        match tensor.len() {
            1 => Ok(tensor),
            found => Err(Error::Length { operation: OPERATION, operand, found, expected: 1 }),
        }
    };
    let (target, old) =
        (element("target", target)?, old.map(|old| element("old", old)).transpose()?);
    old.iter().try_for_each(|old| old.check_same_dtype(&target))?;
    let queue = match target.number() {
        Some(DType::I32) => queue_as::<i32>,
        Some(DType::U32) => queue_as::<u32>,
        Some(DType::I64) => queue_as::<i64>,
        Some(DType::U64) => queue_as::<u64>,
        _ => {
            let found = target.dtype();
            let reason =
                format!("target has dtype {found}, but must be int32, uint32, int64 or uint64");
            return Err(invalid(OPERATION, reason));
        }
    };
    queue(on, old, target, update, natural(OPERATION, "pe", pe)?)
}

fn queue_as<T: AtomicElement + TryFrom<i128>>(
    (local, stream): (&Local, &PeStream),
    old: Option<Operand>,
    target: Operand,
    (op, value, expected): Update,
    pe: usize,
) -> Result<()> {
    let refusal = |reason| invalid(OPERATION, reason);
    let narrow = |name, value| {
        T::try_from(value).map_err(|_| {
            refusal(format!("{name} is {value}, which does not fit {}", target.dtype()))
        })
    };
    let value = narrow("value", value)?;
    let op = match (&*op, expected) {
        ("set", Some(expected)) => {
            AtomicOp::CompareSwap { expected: narrow("expected", expected)?, new: value }
        }
        (op, Some(_)) => return Err(refusal(format!("op is {op:?}, but expected needs \"set\""))),
        ("set", _) => AtomicOp::Set(value),
        ("add", _) => AtomicOp::Add(value),
        ("and", _) => AtomicOp::And(value),
        ("or", _) => AtomicOp::Or(value),
        ("xor", _) => AtomicOp::Xor(value),
        (op, _) => {
            return Err(refusal(format!("op is {op:?}, but must be set, add, and, or or xor")));
        }
    };
    let target = target.symmetric(local)?.cast::<T>()?;
    match old {
        Some(old) => stream.fetch_atomic(&old.symmetric(local)?.cast()?, &target, 0, op, pe),
        None => stream.atomic(&target, 0, op, pe),
    }
}
