//! Collectives whose members each choose their own memory.
//!
//! A member that passes its own heap runs the symmetric collective, and its signature says where. That is
//! enough if the source is eager, or if all say the same. Otherwise no member touches another's buffers:
//! a chunk at a time, each *offers* in its scratch what the others need, and *takes* what they offer.
//!
//! # Safety
//! As for [`collectives`](super::collectives).

use std::ops::Range;

use super::Transport;
use super::collectives::{Channel, Steps, share};
use super::engine::Engine;
use crate::backend::signature::with_placement;
use crate::backend::{AnyCollective, Collective, CollectiveKind as Kind, Place};
use crate::reduce::Reducer;
use crate::{ReduceOp, Result};

/// The symmetric collective, if both sides lie in the heap of `pe`.
#[inline]
pub(super) fn on_own_heap(any: &AnyCollective, pe: usize) -> Option<Collective> {
    let offset = |place| match place {
        Place::Heap { pe: owner, offset } if owner == pe => Some(offset),
        _ => None,
    };
    let (dst, src) = (offset(any.dst)?, offset(any.src)?);
    // In place, only the larger side starts at the same offset on all. Zero stands for other memory.
    let placement = if any.call.in_place { [dst.min(src) + 1, 0] } else { [dst + 1, src + 1] };
    let signature = with_placement(any.call.signature, placement.map(|word| word as u64));
    (any.norm.is_none() && any.parts.is_none() && !any.discards).then_some(Collective {
        dst,
        src,
        signature,
        ..any.call
    })
}

/// The same bytes of every piece.
#[derive(Clone, Copy)]
struct Chunk {
    start: usize,
    len: usize,
    /// The heap offset of what each member offers, and the distance between its pieces there.
    offered: usize,
    stride: usize,
}

impl Chunk {
    fn at(channel: &Channel, any: &AnyCollective, start: usize) -> Self {
        let (room, size) = (channel.scratch.len(), channel.members.len());
        let stride = match (any.norm, any.call.kind) {
            (Some(norm), _) => room - room % norm.row_bytes(),
            (None, Kind::AllToAll | Kind::ReduceScatter(_)) => room / size / 64 * 64,
            // Only the root offers, so it fills one half while the others empty the other.
            (None, Kind::Broadcast(_)) => room / 2,
            (None, _) => room,
        };
        let in_turn = if matches!(any.call.kind, Kind::Broadcast(_)) { start % room } else { 0 };
        let len = stride.min(any.call.piece() - start);
        Self {
            start,
            len,
            offered: channel.scratch.start + in_turn,
            stride: len.next_multiple_of(64),
        }
    }

    /// The parts of an all-reduce that the members other than this one do.
    fn others_shares(self, channel: &Channel) -> impl Iterator<Item = Range<usize>> {
        let mine = share(self.len, channel.members.len(), channel.rank);
        [0..mine.start, mine.end..self.len].into_iter().filter(|part| !part.is_empty())
    }
}

impl Steps for AnyCollective {
    #[inline]
    fn call(&self) -> &Collective {
        &self.call
    }

    unsafe fn arrive<T: Transport>(
        &self,
        engine: &Engine<T>,
        channel: &mut Channel,
    ) -> Result<Option<usize>> {
        let (call, size) = (&self.call, channel.members.len());
        let is_eager = self.norm.is_none() && channel.is_eager(call);
        let payload = is_eager.then(|| channel.sync.next_payload());
        // SAFETY: an eager source fits in the sync area's record, and a chunk in the scratch.
        unsafe {
            match payload {
                Some(_) if !channel.sends(call) => {}
                Some(payload) => {
                    engine.start_copy(engine.own(payload), self.src, call.src_range(size).len())?
                }
                None if self.parts.is_some() => engine.offer_counts(channel, self)?,
                None => engine.offer(channel, self, Chunk::at(channel, self, 0))?,
            }
        }
        engine.land(channel)?;
        channel.sync.arrive(engine, size, &call.signature).map(|()| payload)
    }

    unsafe fn complete<T: Transport>(
        &self,
        engine: &Engine<T>,
        channel: &mut Channel,
        payload: Option<usize>,
        all_alike: bool,
    ) -> Result<()> {
        if let Some(offered) = payload {
            let len = self.call.piece();
            let whole = Chunk { start: 0, len, offered, stride: len };
            // SAFETY: every member has put its whole source there.
            unsafe { engine.take(channel, self, whole) }?;
            return engine.land(channel);
        }
        if self.parts.is_some() {
            // SAFETY: every member has offered its counts.
            return unsafe { engine.pass_windows(channel, self) };
        }
        if !all_alike {
            // Members that passed their heaps make their first offer only now.
            engine.meet_again(channel, &self.call)?;
        }
        // SAFETY: every member has offered the first chunk.
        unsafe { engine.pass_chunks(channel, self) }
    }
}

impl<T: Transport> Engine<T> {
    /// Carries on a collective on this PE's heap, whose first barrier showed that the members' memory differs.
    #[inline(never)]
    pub(super) unsafe fn complete_apart(
        &self,
        channel: &mut Channel,
        call: &Collective,
    ) -> Result<()> {
        let any = AnyCollective::new(*call, self.own(call.dst), self.own(call.src));
        // SAFETY: the caller's promise is the same, and this is the offer that the others wait for.
        unsafe {
            self.offer(channel, &any, Chunk::at(channel, &any, 0))?;
            any.complete(self, channel, None, false)
        }
    }

    pub(super) fn own(&self, offset: usize) -> Place {
        Place::Heap { pe: self.rank, offset }
    }

    pub(super) fn meet_again(&self, channel: &mut Channel, call: &Collective) -> Result<()> {
        self.land(channel)?;
        channel.sync.barrier_again(self, &channel.members, &call.signature)
    }

    /// Every member has offered the first chunk.
    unsafe fn pass_chunks(&self, channel: &mut Channel, any: &AnyCollective) -> Result<()> {
        let mut chunk = Chunk::at(channel, any, 0);
        loop {
            let end = chunk.start + chunk.len;
            let next = (end < any.call.piece()).then(|| Chunk::at(channel, any, end));
            let early = next.filter(|next| next.offered != chunk.offered);
            // SAFETY: the chunks lie in every piece, and the barriers keep the members in step.
            unsafe {
                early.map_or(Ok(()), |next| self.offer(channel, any, next))?;
                if let Kind::AllReduce(op) = any.call.kind {
                    self.all_reduce_in_shares(channel, any, op, chunk)?;
                } else {
                    self.take(channel, any, chunk)?;
                    self.meet_again(channel, &any.call)?;
                }
                let Some(next) = next else { return self.land(channel) };
                if early.is_none() {
                    self.offer(channel, any, next)?;
                    self.meet_again(channel, &any.call)?;
                }
                chunk = next;
            }
        }
    }

    unsafe fn offer(&self, channel: &Channel, any: &AnyCollective, chunk: Chunk) -> Result<()> {
        // SAFETY: only parts of the chunk are passed, in the source and in the scratch.
        let copy = |to, from, len| unsafe {
            self.start_copy(self.own(chunk.offered + to), any.src.advanced(chunk.start + from), len)
        };
        match any.call.kind {
            Kind::AllReduce(_) => chunk
                .others_shares(channel)
                .try_for_each(|part| copy(part.start, part.start, part.len())),
            Kind::AllToAll | Kind::ReduceScatter(_) => (channel.staggered(channel.rank).skip(1))
                .try_for_each(|(to, _)| copy(to * chunk.stride, to * any.call.piece(), chunk.len)),
            _ if channel.sends(&any.call) => copy(0, 0, chunk.len),
            _ => Ok(()),
        }
    }

    /// Fills this chunk of the destination, from the offers and from this member's own source.
    unsafe fn take(&self, channel: &mut Channel, any: &AnyCollective, chunk: Chunk) -> Result<()> {
        let (call, rank, piece) = (&any.call, channel.rank, any.call.piece());
        let wanted =
            if matches!(call.kind, Kind::AllToAll | Kind::ReduceScatter(_)) { rank } else { 0 };
        let (own, dst) =
            (any.src.advanced(wanted * piece + chunk.start), any.dst.advanced(chunk.start));
        let offered = chunk.offered + wanted * chunk.stride;
        // SAFETY: only this chunk of the destination's pieces is passed.
        let copy = |dst, (from, pe)| unsafe {
            match from == rank {
                true if call.in_place => Ok(()),
                true => self.start_copy(dst, own, chunk.len),
                false => self.start_copy(dst, Place::Heap { pe, offset: offered }, chunk.len),
            }
        };
        match call.kind {
            _ if any.discards => Ok(()),
            Kind::Broadcast(root) => copy(dst, (root, channel.members[root])),
            Kind::AllGather | Kind::AllToAll => (channel.staggered(rank))
                .try_for_each(|member @ (from, _)| copy(dst.advanced(from * piece), member)),
            // SAFETY: the chunk lies in each of them.
            Kind::ReduceScatter(op) | Kind::AllReduce(op) => unsafe {
                self.reduce_offers(channel, call, op, (dst, own, offered), 0..chunk.len, false)
            },
            Kind::Barrier | Kind::Sync | Kind::AllToAllV { .. } => {
                unreachable!("it has no equal parts")
            }
        }
    }

    /// Each member reduces its share, and replaces the others' offers by the result.
    unsafe fn all_reduce_in_shares(
        &self,
        channel: &mut Channel,
        any: &AnyCollective,
        op: ReduceOp,
        chunk: Chunk,
    ) -> Result<()> {
        let (scratch, own) = (self.own(chunk.offered), any.src.advanced(chunk.start));
        let dst = if any.norm.is_some() || any.discards {
            scratch
        } else {
            any.dst.advanced(chunk.start)
        };
        let mine = share(chunk.len, channel.members.len(), channel.rank);
        // SAFETY: the shares lie in the chunk, which for a norm is whole rows.
        unsafe {
            self.reduce_offers(channel, &any.call, op, (dst, own, chunk.offered), mine, true)?;
            self.meet_again(channel, &any.call)?;
            if let Some(norm) = any.norm {
                let (norm, dst) = norm.skip_rows(chunk.start / norm.row_bytes(), any.dst);
                let sums = (scratch, chunk.len / norm.row_bytes());
                return channel.normaliser.run(&mut &*self, &norm, dst, sums);
            }
            chunk.others_shares(channel).filter(|_| !any.discards).try_for_each(|part| {
                self.start_copy(dst.advanced(part.start), scratch.advanced(part.start), part.len())
            })
        }
    }

    /// Reduces `part` of this member's source at `own` and of the others' heaps at `offered`, into that part
    /// of `dst`. With `replies`, the result replaces their offers too.
    unsafe fn reduce_offers(
        &self,
        channel: &mut Channel,
        call: &Collective,
        op: ReduceOp,
        (dst, own, offered): (Place, Place, usize),
        part: Range<usize>,
        replies: bool,
    ) -> Result<()> {
        let (rank, size) = (channel.rank, channel.members.len());
        let Channel { members, reducer, .. } = channel;
        let dtype = call.dtype.expect("a reduction has an element type");
        let targets = if replies { 0..size } else { rank..rank + 1 };
        let place = |of: usize, own| match of == rank {
            true => own,
            false => Place::Heap { pe: members[of], offset: offered },
        };
        #[cfg(target_arch = "x86_64")]
        let part = if channel.bases.is_some() {
            let address = |place| match place {
                Place::Heap { pe, offset } => {
                    self.transport.base(pe).expect("plain memory is mapped") + offset
                }
                Place::Private { address } => address,
            };
            let places = (0..size).map(|from| place(from, own));
            channel.addresses.clear();
            channel
                .addresses
                .extend(places.chain(targets.clone().map(|to| place(to, dst))).map(address));
            let (sources, targets) = channel.addresses.split_at(size);
            let source = |from: usize| sources[from];
            let sum = super::sums::Sum { sources: size, source, targets, dst: 0, part };
            let _exclusive = self.private_memory.lock();
            // SAFETY: the part lies at each address, and the lock keeps references to private memory away.
            unsafe { sum.run(dtype, op)..sum.part.end }
        } else {
            part
        };
        for at in part.clone().step_by(Reducer::CHUNK) {
            // SAFETY: these bytes lie in the part.
            let load =
                |from, input: &mut [u8]| unsafe { self.read(input, place(from, own).advanced(at)) };
            let total = reducer.reduce(dtype, op, size, Reducer::CHUNK.min(part.end - at), load)?;
            for to in targets.clone() {
                // SAFETY: these bytes lie in the part.
                unsafe { self.start_write(place(to, dst).advanced(at), total) }?;
            }
        }
        Ok(())
    }
}
