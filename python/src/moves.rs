//! The collectives that move or reduce a source into a destination.

use anyshmem::dynamic::{self, CollectiveKind as Kind, ElementType, refuse};
use anyshmem::{Operation, PeStream, PeTeam, ReduceOp, Result};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::call::{Call, Parameter, option};
use crate::errors::{invalid, root_of, with_names};
use crate::operand::{Held, Operand};
use crate::reduction::Reduction;
use crate::world::Local;

pub struct Move<'a> {
    operation: Operation,
    reduction: Reduction<'a>,
    root: i64,
}

impl<'a> Move<'a> {
    pub fn new(operation: Operation, options: &'a Bound<'_, PyTuple>) -> PyResult<Self> {
        let reduction = Reduction::new(operation, options)?;
        Ok(Self {
            operation,
            reduction,
            root: option(operation, options, 2, ("root", "an integer"))?,
        })
    }

    fn kind(&self, src: &Operand, team: &PeTeam) -> Result<(Kind, ElementType)> {
        let (operation, rows, size) = (self.operation, src.rows(), team.size());
        let reduced = |kind: fn(ReduceOp) -> Kind| {
            self.reduction.of(src).map(|(op, element)| (kind(op), element))
        };
        let kind = match operation {
            Operation::Broadcast => Kind::Broadcast(root_of(operation, self.root, team)?),
            Operation::AllGather => Kind::AllGather,
            Operation::AllToAll if rows % size != 0 => {
                let reason = format!(
                    "{}'s {rows} rows do not divide among {size} members; pad them, or give sizes",
                    src.role
                );
                return Err(invalid(operation, reason));
            }
            Operation::AllToAll => Kind::AllToAll,
            Operation::ReduceScatter => return reduced(Kind::ReduceScatter),
            Operation::AllReduce => return reduced(Kind::AllReduce),
            _ => return Err(invalid(operation, "this is not a collective that moves data")),
        };
        Ok((kind, src.element()))
    }
}

impl Call<2> for Move<'_> {
    fn parameters(&self) -> [Parameter; 2] {
        [
            Parameter { name: "dst", is_written: true, is_optional: false },
            Parameter { name: "src", is_written: false, is_optional: true },
        ]
    }

    fn reduces_fp8(&self, operands: &[Option<Operand>; 2]) -> bool {
        self.reduction.is_of_fp8(operands)
    }

    fn queue(
        &self,
        local: &Local,
        stream: &PeStream,
        team: &PeTeam,
        [dst, src]: &mut [Option<Operand>; 2],
    ) -> Result<bool> {
        let dst = dst.as_mut().expect("it is not optional");
        let mut admitted = || {
            src.iter().try_for_each(|src| dst.check_same_dtype(src))?;
            let kind = self.kind(src.as_ref().unwrap_or(dst), team)?;
            Ok((kind, dst.hold(local)?, src.as_mut().map(|src| src.hold(local)).transpose()?))
        };
        let ((kind, element), to, from) =
            admitted().or_else(|error| refuse(stream, team, self.operation, error))?;
        let from = from.as_ref().map_or(to.memory(), Held::memory);
        dynamic::collective(stream, team, kind, element, to.memory(), from)
            .map_err(|error| with_names(self.operation, error))?;
        let is_in_place = src.as_ref().is_none_or(|src| src.address() == dst.address());
        Ok(!(is_in_place && kind == Kind::Broadcast(team.rank().0)))
    }
}
