//! The vendor's own collectives, made to mean what ours do.

use bytemuck::Zeroable;
use shmem_api::backend::{Collective, CollectiveKind};
use shmem_api::internal::{Scale, arithmetic};
use shmem_api::{DType, ReduceOp, Result};

use crate::collectives::algorithm::{Algorithm, Kind, Method, Request, kernel_file};
use crate::collectives::exchange::Exchange;
use crate::collectives::operator::Operator;
use crate::collectives::turns::Turn;
use crate::kernels::shared_structs;
use crate::vendor::RawTeam;

pub(super) const VENDOR: Algorithm = Algorithm {
    name: "vendor",
    kinds: Kind::FIXED,
    can_run,
    method: Method::Exchange {
        source: |is_linked| {
            if is_linked { String::new() } else { ConvertArgs::cpp() + kernel_file!("vendor.cu") }
        },
        is_linked: false,
        queue,
    },
};

shared_structs!(ConvertArgs { elements, wide, count, reduces: Operator as "Operator" });

/// Vendors promise nothing for overlapping buffers. Reductions pass through scratch where they overlap.
fn can_run(call: &Request) -> bool {
    call.team.vendor.is_some_and(|limits| match call.kind {
        Kind::Barrier => true,
        Kind::Broadcast => !call.in_place,
        Kind::AllGather => !call.in_place && call.piece * call.team.size <= limits.all_gather,
        Kind::AllToAll => !call.in_place && call.piece * call.team.size <= limits.all_to_all,
        Kind::ReduceScatter | Kind::AllReduce => limits.reduces,
        Kind::AllToAllV | Kind::Norm => false,
    })
}

/// What a vendor is asked to reduce in place of `dtype`, and whether the bits are the same.
/// `vendor.cu` has the conversions.
fn stand_in(dtype: DType, op: ReduceOp) -> (DType, bool) {
    let orders = matches!(op, ReduceOp::Min | ReduceOp::Max);
    let wide = match (dtype.is_float() && !orders, dtype.size() == 8) {
        (true, false) => DType::F32,
        (true, true) => DType::F64,
        (false, false) => DType::I32,
        (false, true) => DType::I64,
    };
    (wide, wide == dtype || !orders && wide.size() == dtype.size())
}

/// The barrier after the data keeps anybody's buffers from being touched once its stream has moved on.
unsafe fn queue(exchange: &Exchange, call: &Collective) -> Result<()> {
    let raw = exchange.team.vendor.expect("the plan has seen the vendor's team").raw;
    // SAFETY: the caller's promise is the same.
    unsafe {
        exchange.begin(Turn::zeroed())?;
        let moved = if call.piece() > 0 { move_data(exchange, raw, call) } else { Ok(()) };
        moved.and(exchange.library.barrier(raw, exchange.on))
    }
}

unsafe fn move_data(exchange: &Exchange, raw: RawTeam, call: &Collective) -> Result<()> {
    let Exchange { context, library, team, on, .. } = *exchange;
    let (dst, src, piece) = (context.base + call.dst, context.base + call.src, call.piece());
    // SAFETY: each call covers the pieces that the collective's kind has.
    unsafe {
        match (call.kind, call.dtype) {
            (CollectiveKind::Broadcast(root), _) => {
                library.broadcast(raw, dst, src, piece, root, on)
            }
            (CollectiveKind::AllGather, _) => library.all_gather(raw, dst, src, piece, on),
            (CollectiveKind::AllToAll, _) => library.all_to_all(raw, dst, src, piece, on),
            (CollectiveKind::AllReduce(op), Some(dtype)) => match stand_in(dtype, op) {
                (wide, true) if !call.in_place && arithmetic(op, dtype, 1).1 == Scale::One => {
                    library.all_reduce(raw, dst, src, call.count, (wide, op), on)
                }
                _ => reduce_in_chunks(exchange, raw, call, (dtype, op), 1, 0),
            },
            (CollectiveKind::ReduceScatter(op), Some(dtype)) => {
                reduce_in_chunks(exchange, raw, call, (dtype, op), team.members.len(), team.rank)
            }
            _ => Err(context.unsupported(call.kind.operation(), "the vendor has none")),
        }
    }
}

/// Has the vendor reduce a source of `pieces` pieces in the work area, and keeps piece `kept`.
unsafe fn reduce_in_chunks(
    exchange: &Exchange,
    raw: RawTeam,
    call: &Collective,
    (dtype, op): (DType, ReduceOp),
    pieces: usize,
    kept: usize,
) -> Result<()> {
    let Exchange { context, library, team, on, .. } = *exchange;
    let (wide, work) = (stand_in(dtype, op).0, &team.scratch.work);
    let area = work.len() / 2;
    let (input, most) = (context.base + work.start, area / wide.size());
    let (total, kept) = (pieces * call.count, kept * call.count..(kept + 1) * call.count);
    let size = team.members.len();
    let (reduces, (op, _)) = (Operator::new(dtype, op, size), arithmetic(op, dtype, size));
    let convert = |kernel, elements, wide, count| {
        let args = ConvertArgs { elements: context.base + elements, wide, count, reduces };
        // SAFETY: only chunks of the call's buffers and of the work area are passed.
        unsafe { exchange.launch(kernel, count, &args) }
    };
    for first in (0..total).step_by(most) {
        let end = total.min(first + most);
        convert("to_wide", call.src + first * call.width, input, end - first)?;
        // SAFETY: a chunk fits each area. The barriers keep the members on one chunk.
        unsafe {
            library.barrier(raw, on)?;
            library.all_reduce(raw, input + area, input, end - first, (wide, op), on)?;
            library.barrier(raw, on)?;
        }
        let ours = first.max(kept.start)..end.min(kept.end);
        if !ours.is_empty() {
            let result = input + area + (ours.start - first) * wide.size();
            convert(
                "from_wide",
                call.dst + (ours.start - kept.start) * call.width,
                result,
                ours.len(),
            )?;
        }
    }
    Ok(())
}
