//! The collectives whose members give or get different amounts. Python counts those in rows.

use anyshmem::dynamic::{self, Uneven as Kind, refuse};
use anyshmem::{Operation, PeStream, PeTeam, Result};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::call::{Call, Parameter, option};
use crate::errors::{invalid, natural, root_of, with_names};
use crate::operand::{Held, Operand};
use crate::reduction::Reduction;
use crate::world::Local;

/// One whose sizes the host knows.
pub struct Uneven<'a> {
    operation: Operation,
    reduction: Reduction<'a>,
    root: i64,
    /// Each list has its parameter's name.
    dst_sizes: (&'static str, Option<Vec<i64>>),
    src_sizes: (&'static str, Option<Vec<i64>>),
}

impl<'a> Uneven<'a> {
    pub fn new(operation: Operation, options: &'a Bound<'_, PyTuple>) -> PyResult<Self> {
        let sizes = |index, name| {
            option(operation, options, index, (name, "a sequence of integers")).map(|it| (name, it))
        };
        let gathers = operation == Operation::AllGatherUneven;
        Ok(Self {
            operation,
            reduction: Reduction::new(operation, options)?,
            root: option(operation, options, 2, ("root", "an integer"))?,
            dst_sizes: sizes(3, if gathers { "sizes" } else { "dst_sizes" })?,
            src_sizes: sizes(4, "src_sizes")?,
        })
    }

    /// The elements in each member's part of `tensor`. With no sizes, its rows are shared out equally.
    fn parts(
        &self,
        tensor: &Operand,
        (name, sizes): &(&str, Option<Vec<i64>>),
        members: usize,
    ) -> Result<Vec<usize>> {
        let (operation, role, rows) = (self.operation, tensor.role, tensor.rows());
        let sizes = match sizes {
            Some(sizes) => {
                let one = format!("one of {name}");
                sizes.iter().map(|&size| natural(operation, &one, size)).collect::<Result<_>>()?
            }
            None => vec![rows / members; members],
        };
        if sizes.len() != members || sizes.iter().copied().fold(0, usize::saturating_add) != rows {
            let reason = format!(
                "{name} is {sizes:?}, but must share the {rows} rows of {role} among {members} members"
            );
            return Err(invalid(operation, reason));
        }
        Ok(sizes.iter().map(|size| size * tensor.row_len()).collect())
    }
}

impl Call<2> for Uneven<'_> {
    fn parameters(&self) -> [Parameter; 2] {
        let is_among = |others: [Operation; 2]| others.contains(&self.operation);
        let lacks_dst = is_among([Operation::Reduce, Operation::Gather]);
        let lacks_src = is_among([Operation::Reduce, Operation::Scatter]);
        [
            Parameter { name: "dst", is_written: true, is_optional: lacks_dst },
            Parameter { name: "src", is_written: false, is_optional: lacks_src },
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
        let (operation, mut parts) = (self.operation, [Vec::new(), Vec::new()]);
        let [received, sent] = &mut parts;
        let admitted = move || {
            let (to, from) = (dst.as_ref().or(src.as_ref()), src.as_ref().or(dst.as_ref()));
            let (to, from) = (to.zip(from))
                .ok_or_else(|| invalid(operation, "dst and src are both None; pass a tensor"))?;
            to.check_same_dtype(from)?;
            let (root, mut element) = (root_of(operation, self.root, team)?, from.element());
            let (received, sent) = (received, sent);
            let kind = match operation {
                Operation::Reduce => {
                    let op;
                    (op, element) = self.reduction.of(from)?;
                    Kind::Reduce(op, root)
                }
                Operation::Scatter => Kind::Scatter(root),
                Operation::Gather => Kind::Gather(root),
                Operation::AllGatherUneven => {
                    *received = self.parts(to, &self.dst_sizes, team.size())?;
                    Kind::AllGather(received)
                }
                _ => {
                    *received = self.parts(to, &self.dst_sizes, team.size())?;
                    *sent = self.parts(from, &self.src_sizes, team.size())?;
                    Kind::AllToAll(received, sent)
                }
            };
            let [to, from] = [dst, src].map(|it| it.as_mut().map(|it| it.hold(local)).transpose());
            Ok((kind, element, to?, from?))
        };
        let (kind, element, to, from) =
            admitted().or_else(|error| refuse(stream, team, operation, error))?;
        let [to, from] = [&to, &from].map(|held| held.as_ref().map(Held::memory));
        let from = from.or(to.filter(|_| operation == Operation::Reduce));
        dynamic::uneven(stream, team, kind, element, to, from)
            .map_err(|error| with_names(operation, error))?;
        Ok(!matches!(kind, Kind::Reduce(_, root) | Kind::Gather(root) if root != team.rank().0))
    }
}

/// `all_to_all_v`, whose sizes are in tensors.
pub struct Counted;

impl Call<4> for Counted {
    fn parameters(&self) -> [Parameter; 4] {
        [("dst", true), ("recv_counts", true), ("src", false), ("send_counts", false)]
            .map(|(name, is_written)| Parameter { name, is_written, is_optional: false })
    }

    fn queue(
        &self,
        local: &Local,
        stream: &PeStream,
        team: &PeTeam,
        operands: &mut [Option<Operand>; 4],
    ) -> Result<bool> {
        let [Some(dst), Some(received), Some(src), Some(sent)] = operands else {
            unreachable!("they are not optional")
        };
        let (operation, rows) = (Operation::AllToAllV, (src.element(), src.row_len()));
        let mut admitted = || {
            dst.check_same_dtype(src)?;
            let shape = [&[dst.rows()], src.shape().get(1..).unwrap_or_default()].concat();
            dst.check_shape(&shape, "for rows like those of src")?;
            received.check_words().and(sent.check_words())?;
            Ok([dst.hold(local)?, received.hold(local)?, src.hold(local)?, sent.hold(local)?])
        };
        let held = admitted().or_else(|error| refuse(stream, team, operation, error))?;
        let [dst, received, src, sent] = held.each_ref().map(Held::memory);
        dynamic::all_to_all_v(stream, team, rows, (dst, received), (src, sent))
            .map(|()| true)
            .map_err(|error| with_names(operation, error))
    }
}
