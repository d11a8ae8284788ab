//! Collectives, of symmetric tensors where they lie and of others through the team's scratch.

use anyshmem::dynamic::{self, CollectiveKind as Kind, Memory, refuse};
use anyshmem::{Operation, PeTeam, ReduceOp, Result};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::{invalid, natural};
use crate::operand::{Description, Operand};
use crate::world::World;

#[pyfunction]
pub fn barrier(
    py: Python<'_>,
    world: &World,
    stream: usize,
    team: usize,
    quiets: bool,
) -> PyResult<()> {
    world.submit(py, stream, |local, stream| match quiets {
        true => stream.barrier(local.teams.get(Operation::Barrier, team)?),
        false => stream.sync(local.teams.get(Operation::Sync, team)?),
    })
}

/// Takes part in a collective whose arguments Python has refused. It always raises.
#[pyfunction(name = "refuse")]
pub fn refuse_named(
    py: Python<'_>,
    world: &World,
    stream: usize,
    team: usize,
    name: &str,
) -> PyResult<()> {
    let operation = named(name)?;
    world.submit(py, stream, |local, stream| {
        refuse(stream, local.teams.get(operation, team)?, operation, invalid(operation, "refused"))
    })
}

fn named(name: &str) -> PyResult<Operation> {
    (Operation::ALL.iter().copied().find(|operation| operation.name() == name))
        .ok_or_else(|| PyValueError::new_err(format!("there is no collective called {name:?}")))
}

/// `call` is the collective's name, its reduction's, and its root. It says whether `dst` is written, which
/// the root's is not in a broadcast in place.
#[pyfunction]
pub fn collective(
    py: Python<'_>,
    world: &World,
    stream: usize,
    dst: Description,
    src: Description,
    team: usize,
    call: (String, String, i64),
) -> PyResult<bool> {
    let (name, op, root) = call;
    let (is_in_place, mut is_written) = (dst.0 == src.0, true);
    let operation = named(&name)?;
    world.submit(py, stream, |local, stream| {
        let team = local.teams.get(operation, team)?;
        let admitted = || {
            let dst = Operand::new(operation, "dst", dst, &world.0.device)?;
            let src = Operand::new(operation, "src", src, &world.0.device)?;
            dst.check_same_dtype(&src)?;
            Ok((kind(operation, &op, root, &src, team)?, dst, src))
        };
        let (kind, dst, src) =
            admitted().or_else(|error| refuse(stream, team, operation, error))?;
        is_written = !(is_in_place && kind == Kind::Broadcast(team.rank().0));
        let element = src.element();
        let queue =
            |dst: Memory, src: Memory| dynamic::collective(stream, team, kind, element, dst, src);
        if let (Some(to), Some(from)) = (dst.if_symmetric(local), src.if_symmetric(local)) {
            return queue(Memory::Symmetric(&to), Memory::Symmetric(&from));
        }
        let adopted = dst.into_ordinary(local).and_then(|dst| Ok((dst, src.into_ordinary(local)?)));
        let (dst, src) = adopted.or_else(|error| refuse(stream, team, operation, error))?;
        queue(Memory::Local(&dst), Memory::Local(&src))
    })?;
    Ok(is_written)
}

fn kind(operation: Operation, op: &str, root: i64, src: &Operand, team: &PeTeam) -> Result<Kind> {
    let (rows, size) = (src.shape.first().copied().unwrap_or(1), team.size());
    match operation {
        Operation::Broadcast => natural(operation, "root", root).map(Kind::Broadcast),
        Operation::AllGather => Ok(Kind::AllGather),
        Operation::AllToAll if rows % size != 0 => {
            let reason = format!("{rows} rows do not divide among {size} members; pad them");
            Err(invalid(operation, reason))
        }
        Operation::AllToAll => Ok(Kind::AllToAll),
        Operation::ReduceScatter => reduction(operation, op, src).map(Kind::ReduceScatter),
        Operation::AllReduce => reduction(operation, op, src).map(Kind::AllReduce),
        _ => Err(invalid(operation, "this is not a collective that moves data")),
    }
}

fn reduction(operation: Operation, op: &str, src: &Operand) -> Result<ReduceOp> {
    if src.number().is_none() {
        let reason = format!(
            "dtype {} cannot be reduced; convert to an integer type, float16, bfloat16, float32 or \
             float64",
            src.dtype
        );
        return Err(invalid(operation, reason));
    }
    Ok(match op {
        "sum" => ReduceOp::Sum,
        "product" => ReduceOp::Product,
        "min" => ReduceOp::Min,
        "max" => ReduceOp::Max,
        "and" => ReduceOp::And,
        "or" => ReduceOp::Or,
        "xor" => ReduceOp::Xor,
        _ => {
            let reason =
                format!("op is {op:?}, but must be sum, product, min, max, and, or or xor");
            return Err(invalid(operation, reason));
        }
    })
}
