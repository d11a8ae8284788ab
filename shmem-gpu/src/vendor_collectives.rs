//! Collectives through the vendor, made to mean what ours do.
//!
//! The members first meet, which shows a mismatch or a missing member, and that all have arrived. A
//! barrier follows the data, so that nobody's buffers are touched after its stream has moved on.
//!
//! A vendor's collective that is queued behind a failed meeting spins until the process ends. Where that
//! would do harm, or the vendor has no such team, puts, gets and more meetings take its place.
//!
//! # Safety
//! For every unsafe function here: as for [`Gpu::submit`].

use shmem_api::backend::{Collective, CollectiveKind};
use shmem_api::{DType, ReduceOp, Result};

use crate::args::{ConvertArgs, CopyArgs, FoldArgs, TurnArgs};
use crate::gpu::Gpu;
use crate::meeting::Meetings;
use crate::team::TeamState;
use crate::{Library, RawKernel, RawStream, RawTeam};

/// What a vendor is asked to reduce in place of `dtype`, and whether the bits are the same.
/// `vendor_support.cu` has the conversions.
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

/// One team's way to the vendor, on one stream.
struct Calls<'a> {
    gpu: &'a Gpu,
    library: &'a dyn Library,
    state: &'a TeamState,
    /// `None` if the collective is made of puts.
    team: Option<RawTeam>,
    on: RawStream,
    meetings: &'a Meetings<'a>,
}

impl Gpu {
    pub unsafe fn vendor_collective(
        &self,
        state: &TeamState,
        call: &Collective,
        turn: TurnArgs,
        on: RawStream,
    ) -> Result<()> {
        let library = &*self.library()?;
        let meetings = &Meetings::new(self, library, state, call.signature, on);
        let team = state.vendor;
        let calls = Calls { gpu: self, library, state, team, on, meetings };
        // SAFETY: the caller's promise is the same.
        unsafe {
            meetings.meet_in(turn)?;
            let moved = if call.piece() > 0 { calls.move_data(call) } else { Ok(()) };
            // Even after a call that the library lacks, or the next meeting could overtake this one.
            moved.and(team.map_or_else(|| meetings.leave(), |team| library.barrier(team, on)))
        }
    }
}

impl Calls<'_> {
    /// Our puts need no more than a meeting, because a quiet follows each batch of them.
    unsafe fn barrier(&self) -> Result<()> {
        // SAFETY: the team and the stream are live.
        unsafe {
            self.team
                .map_or_else(|| self.meetings.meet(), |team| self.library.barrier(team, self.on))
        }
    }

    unsafe fn move_data(&self, call: &Collective) -> Result<()> {
        let Self { gpu, library, state, on, .. } = *self;
        let (dst, src, piece) = (gpu.base + call.dst, gpu.base + call.src, call.piece());
        let (rank, size) = (state.rank, state.members.len());
        // Vendors promise nothing for overlapping buffers, so in-place moves are made of puts.
        let (team, own_piece) = (self.team.filter(|_| !call.in_place), dst + rank * piece);
        let reducer = self.team.filter(|_| library.has_reductions_for(size));
        // SAFETY: each call covers the pieces that the collective's kind has.
        unsafe {
            match (call.kind, call.dtype, team) {
                (CollectiveKind::Broadcast(root), _, Some(team)) => {
                    library.broadcast(team, dst, src, piece, root, on)
                }
                (CollectiveKind::Broadcast(root), ..) if root == rank => {
                    self.put_to_all(dst, |_| (src, piece))
                }
                (CollectiveKind::Broadcast(_), ..) => Ok(()),
                (CollectiveKind::AllGather, _, Some(team)) => {
                    library.all_gather(team, dst, src, piece, on)
                }
                (CollectiveKind::AllGather, ..) => self.put_to_all(own_piece, |_| (src, piece)),
                (CollectiveKind::AllToAll, _, Some(team)) => {
                    library.all_to_all(team, dst, src, piece, on)
                }
                (CollectiveKind::AllToAll, ..) if call.in_place => {
                    self.all_to_all_in_place(dst, piece)
                }
                (CollectiveKind::AllToAll, ..) => {
                    self.put_to_all(own_piece, |member| (src + member * piece, piece))
                }
                (CollectiveKind::AllReduce(op), Some(dtype), _) => {
                    match (stand_in(dtype, op), reducer) {
                        ((wide, true), Some(team)) if !call.in_place => {
                            library.all_reduce(team, dst, src, call.count, (wide, op), on)
                        }
                        (_, Some(team)) => self.reduce_in_chunks(team, call, (dtype, op), 1, 0),
                        (_, None) => {
                            let share = piece.div_ceil(size).next_multiple_of(16);
                            let start = piece.min(rank * share);
                            let (dst, bytes) = (dst + start, share.min(piece - start));
                            self.reduce_by_gets(dst, src + start, bytes, (dtype, op))?;
                            self.put_to_all(dst, |_| (dst, bytes))
                        }
                    }
                }
                (CollectiveKind::ReduceScatter(op), Some(dtype), _) => match reducer {
                    Some(team) => self.reduce_in_chunks(team, call, (dtype, op), size, rank),
                    None => self.reduce_by_gets(dst, src + rank * piece, piece, (dtype, op)),
                },
                _ => Err(gpu.unsupported(call.kind.operation(), "this version does not know it")),
            }
        }
    }

    /// Puts to `dst` of each member what `part_for` gives as its address and size, and waits for all to land.
    unsafe fn put_to_all(
        &self,
        dst: usize,
        part_for: impl Fn(usize) -> (usize, usize),
    ) -> Result<()> {
        let Self { gpu, library, state, on, .. } = *self;
        // SAFETY: the caller names a piece on both sides, and the stream is live.
        unsafe {
            for member in state.others().chain([state.rank]) {
                match part_for(member) {
                    (_, 0) => {}
                    (src, bytes) if member != state.rank => {
                        library.put(dst, src, bytes, state.members[member], on)?
                    }
                    (src, bytes) if src != dst => gpu.copy(dst, src, bytes, on)?,
                    _ => {}
                }
            }
            library.quiet(on)
        }
    }

    /// Reduces the `bytes` that all members have at `src` into this one's `dst`. No other member touches
    /// those, so it needs no meeting of its own.
    unsafe fn reduce_by_gets(
        &self,
        dst: usize,
        src: usize,
        bytes: usize,
        (dtype, op): (DType, ReduceOp),
    ) -> Result<()> {
        let Self { gpu, library, state, on, .. } = *self;
        let (rank, size, work) = (state.rank, state.members.len(), &state.scratch.work);
        let (rows, stride) = (gpu.base + work.start, work.len() / (size - 1).max(1) / 16 * 16);
        for done in (0..bytes).step_by(stride) {
            let (dst, own, bytes) = (dst + done, src + done, stride.min(bytes - done));
            let (count, dtype, op) = (bytes / dtype.size(), dtype as usize, op as usize);
            let fold = FoldArgs { dst, own, rows, stride, rank, size, count, dtype, op };
            // SAFETY: the caller names both sides, and each other member's row fits the work area.
            unsafe {
                for member in state.others() {
                    let row = rows + (member - usize::from(member > rank)) * stride;
                    library.get(row, own, bytes, state.members[member], on)?;
                }
                gpu.launch(gpu.basic.fold, count, &fold, on)?;
            }
        }
        Ok(())
    }

    unsafe fn all_to_all_in_place(&self, buffer: usize, piece: usize) -> Result<()> {
        let (size, work) = (self.state.members.len(), &self.state.scratch.work);
        let (packed, most) = (self.gpu.base + work.start, (work.len() / size / 16 * 16).max(1));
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
                self.gpu.copy_rows(&pack, self.on)?;
                self.barrier()?;
                let own_piece = buffer + self.state.rank * piece + done;
                self.put_to_all(own_piece, |member| (packed + member * most, bytes))?;
            }
        }
        Ok(())
    }

    /// Has the vendor reduce a source of `pieces` pieces in the work area, and keeps piece `kept`.
    unsafe fn reduce_in_chunks(
        &self,
        team: RawTeam,
        call: &Collective,
        (dtype, op): (DType, ReduceOp),
        pieces: usize,
        kept: usize,
    ) -> Result<()> {
        let Self { gpu, library, state, on, .. } = *self;
        let (wide, work) = (stand_in(dtype, op).0, &state.scratch.work);
        let area = work.len() / 2;
        let (input, most) = (gpu.base + work.start, area / wide.size());
        let (total, kept) = (pieces * call.count, kept * call.count..(kept + 1) * call.count);
        let convert = |kernel: RawKernel, elements, wide, count| {
            let args = ConvertArgs {
                elements: gpu.base + elements,
                wide,
                count,
                dtype: dtype as usize,
                op: op as usize,
            };
            // SAFETY: only chunks of the call's buffers and of the work area are passed.
            unsafe { gpu.launch(kernel, count, &args, on) }
        };
        for first in (0..total).step_by(most) {
            let end = total.min(first + most);
            convert(gpu.basic.to_wide, call.src + first * call.width, input, end - first)?;
            // SAFETY: a chunk fits each area. The barriers keep the members on one chunk.
            unsafe {
                library.barrier(team, on)?;
                library.all_reduce(team, input + area, input, end - first, (wide, op), on)?;
                library.barrier(team, on)?;
            }
            let ours = first.max(kept.start)..end.min(kept.end);
            if !ours.is_empty() {
                let result = input + area + (ours.start - first) * wide.size();
                convert(
                    gpu.basic.from_wide,
                    call.dst + (ours.start - kept.start) * call.width,
                    result,
                    ours.len(),
                )?;
            }
        }
        Ok(())
    }
}
