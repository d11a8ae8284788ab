//! Collectives made of the vendor's puts and gets.
//!
//! They serve where the vendor has no such team or collective. They also serve where PEs share a GPU: a
//! vendor's collective that is queued behind a failed handshake spins until the process ends.

use shmem_api::backend::{Collective, CollectiveKind};
use shmem_api::{DType, ReduceOp, Result};

use crate::collectives::algorithm::{Algorithm, Method, kernel_file};
use crate::collectives::exchange::Exchange;
use crate::collectives::operator::Operator;
use crate::device::CopyArgs;
use crate::kernels::shared_structs;

pub(super) const PUTS: Algorithm = Algorithm {
    name: "puts",
    kinds: Exchange::KINDS,
    can_run: |_| true,
    method: Method::Exchange {
        source: || FoldArgs::cpp() + kernel_file!("puts.cu"),
        is_linked: false,
        // SAFETY: the caller's promise is the same.
        queue: |exchange, call| unsafe { exchange.between_barriers(call, move_data) },
    },
};

shared_structs!(FoldArgs { dst, own, rows, stride, rank, size, bytes, reduces: Operator as "Operator" });

unsafe fn move_data(exchange: &Exchange, call: &Collective) -> Result<()> {
    let Exchange { context, team, .. } = *exchange;
    let (dst, src, piece) = (context.base + call.dst, context.base + call.src, call.piece());
    let (rank, own_piece) = (team.rank, dst + team.rank * piece);
    // SAFETY: each call covers the pieces that the collective's kind has.
    unsafe {
        match (call.kind, call.dtype) {
            (CollectiveKind::Broadcast(root), _) if root == rank => {
                put_to_all(exchange, dst, |_| (src, piece))
            }
            (CollectiveKind::Broadcast(_), _) => Ok(()),
            (CollectiveKind::AllGather, _) => put_to_all(exchange, own_piece, |_| (src, piece)),
            (CollectiveKind::AllToAll, _) if call.in_place => {
                all_to_all_in_place(exchange, dst, piece)
            }
            (CollectiveKind::AllToAll, _) => {
                put_to_all(exchange, own_piece, |member| (src + member * piece, piece))
            }
            (CollectiveKind::AllReduce(op), Some(dtype)) => {
                let share = piece.div_ceil(team.members.len()).next_multiple_of(16);
                let start = piece.min(rank * share);
                let (dst, bytes) = (dst + start, share.min(piece - start));
                reduce_by_gets(exchange, dst, src + start, bytes, (dtype, op))?;
                put_to_all(exchange, dst, |_| (dst, bytes))
            }
            (CollectiveKind::ReduceScatter(op), Some(dtype)) => {
                reduce_by_gets(exchange, dst, src + rank * piece, piece, (dtype, op))
            }
            _ => Err(context.unsupported(call.kind.operation(), "it cannot be made of puts")),
        }
    }
}

/// Puts to `dst` of each member what `part_for` gives as its address and size, and waits for all to land.
unsafe fn put_to_all(
    exchange: &Exchange,
    dst: usize,
    part_for: impl Fn(usize) -> (usize, usize),
) -> Result<()> {
    let Exchange { context, library, team, on, .. } = *exchange;
    // SAFETY: the caller names a piece on both sides, and the stream is live.
    unsafe {
        for member in team.others().chain([team.rank]) {
            match part_for(member) {
                (_, 0) => {}
                (src, bytes) if member != team.rank => {
                    library.put(dst, src, bytes, team.members[member], on)?
                }
                (src, bytes) if src != dst => context.copy(dst, src, bytes, on)?,
                _ => {}
            }
        }
        library.quiet(on)
    }
}

/// Reduces the `bytes` that all members have at `src` into this one's `dst`. No other member touches
/// those, so it needs no handshake of its own.
unsafe fn reduce_by_gets(
    exchange: &Exchange,
    dst: usize,
    src: usize,
    bytes: usize,
    (dtype, op): (DType, ReduceOp),
) -> Result<()> {
    let Exchange { context, library, team, on, .. } = *exchange;
    let (rank, size, work) = (team.rank, team.members.len(), &team.scratch.work);
    let (rows, stride) = (context.base + work.start, work.len() / (size - 1).max(1) / 16 * 16);
    for done in (0..bytes).step_by(stride) {
        let (dst, own, bytes) = (dst + done, src + done, stride.min(bytes - done));
        let reduces = Operator::new(dtype, op, size);
        let fold = FoldArgs { dst, own, rows, stride, rank, size, bytes, reduces };
        // SAFETY: the caller names both sides, and each other member's row fits the work area.
        unsafe {
            for member in team.others() {
                let row = rows + (member - usize::from(member > rank)) * stride;
                library.get(row, own, bytes, team.members[member], on)?;
            }
            exchange.launch("fold", bytes.div_ceil(16), &fold)?;
        }
    }
    Ok(())
}

unsafe fn all_to_all_in_place(exchange: &Exchange, buffer: usize, piece: usize) -> Result<()> {
    let (size, work) = (exchange.team.members.len(), &exchange.team.scratch.work);
    let (packed, most) = (exchange.context.base + work.start, (work.len() / size / 16 * 16).max(1));
    for done in (0..piece).step_by(most) {
        let bytes = most.min(piece - done);
        let pack = CopyArgs {
            dst: packed,
            src: buffer + done,
            bytes,
            rows: size,
            dst_stride: most,
            src_stride: piece,
        };
        // SAFETY: a chunk of every piece fits the work area, and all have saved theirs by the barrier.
        unsafe {
            exchange.context.copy_rows(&pack, exchange.on)?;
            exchange.barrier()?;
            let own_piece = buffer + exchange.team.rank * piece + done;
            put_to_all(exchange, own_piece, |member| (packed + member * most, bytes))?;
        }
    }
    Ok(())
}
