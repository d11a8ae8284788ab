//! Atomics on one number of a symmetric tensor.

use std::fmt;

use anyshmem::{AtomicElement, AtomicOp, DType, Error, Operation, PeStream, Result};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::errors::{invalid, natural};
use crate::operand::{Description, Operand};
use crate::world::{Local, World};

const OPERATION: Operation = Operation::Atomic;

/// The operator's name, its value, and what a compare-and-swap expects.
type Update = (PyBackedStr, Number, Option<Number>);

#[derive(Clone, Copy, FromPyObject)]
pub enum Number {
    #[pyo3(annotation = "int")]
    Integer(i128),
    #[pyo3(annotation = "float")]
    Float(f64),
}

impl Number {
    fn integer<T: TryFrom<i128>>(self) -> Option<T> {
        let Self::Integer(value) = self else { return None };
        value.try_into().ok()
    }

    fn float(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}

#[pyfunction]
pub fn atomic(
    py: Python<'_>,
    world: &World,
    stream: usize,
    target: Description,
    update: Update,
    pe: i64,
) -> PyResult<()> {
    world.submit(py, Operation::Atomic, stream, |local, stream| {
        queue(world, (local, stream), None, target, update, pe)
    })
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
    world.submit(py, Operation::Atomic, stream, |local, stream| {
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
    let pe = natural(OPERATION, "pe", pe)?;
    match target.number() {
        Some(DType::I32) => queue_as::<i32>(on, old, target, update, pe, Number::integer),
        Some(DType::U32) => queue_as::<u32>(on, old, target, update, pe, Number::integer),
        Some(DType::I64) => queue_as::<i64>(on, old, target, update, pe, Number::integer),
        Some(DType::U64) => queue_as::<u64>(on, old, target, update, pe, Number::integer),
        Some(DType::F32) => queue_as(on, old, target, update, pe, |it| Some(it.float() as f32)),
        Some(DType::F64) => queue_as(on, old, target, update, pe, |it| Some(it.float())),
        _ => {
            let found = target.dtype();
            let reason = format!(
                "target has dtype {found}, but must be an integer or float of 32 or 64 bits"
            );
            Err(invalid(OPERATION, reason))
        }
    }
}

fn queue_as<T: AtomicElement>(
    (local, stream): (&Local, &PeStream),
    old: Option<Operand>,
    target: Operand,
    (op, value, expected): Update,
    pe: usize,
    convert: fn(Number) -> Option<T>,
) -> Result<()> {
    let refusal = |reason| invalid(OPERATION, reason);
    let narrow = |name, value| {
        convert(value).ok_or_else(|| {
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
        ("min", _) => AtomicOp::Min(value),
        ("max", _) => AtomicOp::Max(value),
        (op, _) => {
            let known = "set, add, min, max, and, or or xor";
            return Err(refusal(format!("op is {op:?}, but must be {known}")));
        }
    };
    let target = target.symmetric(local)?.cast::<T>()?;
    match old {
        Some(old) => stream.fetch_atomic(&old.symmetric(local)?.cast()?, &target, 0, op, pe),
        None => stream.atomic(&target, 0, op, pe),
    }
}
