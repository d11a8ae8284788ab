//! Collectives through the vendor, made to mean what ours do.
//!
//! The members first meet, which shows a mismatch or a missing member, and that all have arrived. A
//! barrier follows the data, so that nobody's buffers are touched after its stream has moved on.
//!
//! A vendor's collective that is queued behind a failed meeting spins until the process ends. Where that
//! would do harm, or the vendor has no such team, puts and more meetings take its place.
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
        // Vendors promise nothing for overlapping buffers, so in-place moves are made of puts.
        let (team, own_piece) = (self.team.filter(|_| !call.in_place), dst + state.rank * piece);
        // SAFETY: each call covers the pieces that the collective's kind has.
        unsafe {
            match (call.kind, call.dtype, team) {
                (CollectiveKind::Broadcast(root), _, Some(team)) => {
                    library.broadcast(team, dst, src, piece, root, on)
                }
                (CollectiveKind::Broadcast(root), ..) if root == state.rank => {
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
                    match (stand_in(dtype, op), team) {
                        ((wide, true), Some(team)) => {
                            library.all_reduce(team, dst, src, call.count, (wide, op), on)
                        }
                        _ => self.reduce_in_chunks(call, (dtype, op), 1, 0),
                    }
                }
                (CollectiveKind::ReduceScatter(op), Some(dtype), _) => {
                    self.reduce_in_chunks(call, (dtype, op), state.members.len(), state.rank)
                }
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

    /// Reduces `count` elements at `input` into `output`, for all members. `spare` has room for `count`
    /// elements, and one more for each member.
    unsafe fn reduce_chunk(
        &self,
        [output, input, spare]: [usize; 3],
        count: usize,
        (wide, op): (DType, ReduceOp),
    ) -> Result<()> {
        let Self { gpu, library, state, on, .. } = *self;
        if let Some(team) = self.team {
            // SAFETY: the caller names both chunks. The barriers keep the members on one chunk.
            return unsafe {
                self.barrier()?;
                library.all_reduce(team, output, input, count, (wide, op), on)?;
                self.barrier()
            };
        }
        // Each member collects its share of every input, folds them in rank order, and hands that round.
        let (size, width) = (state.members.len(), wide.size());
        let stride = count.div_ceil(size) * width;
        let bytes_of = |member: usize| (count * width).saturating_sub(member * stride).min(stride);
        let (own, bytes) = (state.rank * stride, bytes_of(state.rank));
        let (dtype, op) = (wide as usize, op as usize);
        let fold = FoldArgs {
            dst: output + own,
            rows: spare,
            stride,
            size,
            count: bytes / width,
            dtype,
            op,
        };
        // SAFETY: the shares lie within the chunks. A member is past its use of each area by the meeting
        // that precedes the next puts into it.
        unsafe {
            self.put_to_all(spare + own, |member| (input + member * stride, bytes_of(member)))?;
            self.barrier()?;
            gpu.launch(gpu.basic.fold, fold.count, &fold, on)?;
            self.put_to_all(fold.dst, |_| (fold.dst, bytes))?;
            self.barrier()
        }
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

    /// Reduces a source of `pieces` pieces through the work area, and keeps piece `kept`.
    unsafe fn reduce_in_chunks(
        &self,
        call: &Collective,
        (dtype, op): (DType, ReduceOp),
        pieces: usize,
        kept: usize,
    ) -> Result<()> {
        let Self { gpu, state, on, .. } = *self;
        let (wide, work) = (stand_in(dtype, op).0, &state.scratch.work);
        let (areas, slack) = if self.team.is_some() { (2, 0) } else { (3, state.members.len()) };
        let area = work.len() / areas / 256 * 256;
        let (input, most) = (gpu.base + work.start, area / wide.size() - slack);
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
            // SAFETY: a chunk fits each area.
            unsafe {
                self.reduce_chunk([input + area, input, input + 2 * area], end - first, (wide, op))
            }?;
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
