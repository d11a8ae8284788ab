//! Collectives in terms of a transport.
//!
//! A small source travels with the members' first meeting, which is then the only one. Otherwise the
//! members work on each other's buffers between two meetings.
//!
//! # Safety
//! For every unsafe function here: the typed layer has checked the collective, and keeps its buffers
//! and team allocated. The first meeting shows that the other members' arguments are the same.

use std::ops::Range;
use std::sync::Arc;

use super::engine::Engine;
use super::{BOUNCE, Transport};
use crate::backend::{Collective, CollectiveKind as Kind, Signature};
use crate::reduce::Reducer;
use crate::support::{Board, Wire};
use crate::{Error, ReduceOp, Result};

/// Up to this many bytes from all members together, each member does a whole all-reduce itself.
const REDUNDANT_REDUCTION: usize = 32 << 10;

/// What one team's collectives run on.
pub(super) struct Channel {
    board: Board,
    members: Arc<[usize]>,
    rank: usize,
    reducer: Reducer,
    /// Where each member's heap is mapped, if all are plain memory.
    bases: Option<Vec<usize>>,
    /// The largest source that travels with the first meeting.
    small: usize,
    /// A collective that has entered its first meeting and has yet to run, with its payload's place.
    arrival: Option<(Signature, Option<usize>)>,
}

impl Channel {
    pub fn new(
        transport: &impl Transport,
        board: Board,
        members: Arc<[usize]>,
        rank: usize,
    ) -> Self {
        let is_plain = transport.is_plain_memory();
        let bases = members.iter().map(|&pe| transport.base(pe).filter(|_| is_plain)).collect();
        // On plain memory a few PEs meet again sooner than the copies in their records change caches.
        let small = if is_plain { 64 * members.len().pow(2) } else { usize::MAX };
        let small = small.min(Board::CAPACITY);
        Self { board, members, rank, reducer: Reducer::default(), bases, small, arrival: None }
    }

    /// Each member's team rank and PE, starting with this one, so that they do not all queue at one peer.
    fn staggered(&self) -> impl Iterator<Item = (usize, usize)> {
        (self.rank..self.members.len()).chain(0..self.rank).map(|rank| (rank, self.members[rank]))
    }
}

/// Part `index` of `bytes` cut into `parts`, at cache lines.
fn share(bytes: usize, parts: usize, index: usize) -> Range<usize> {
    let each = bytes.div_ceil(parts).next_multiple_of(64);
    (index * each).min(bytes)..((index + 1) * each).min(bytes)
}

#[cold]
fn unordered(pe: usize, entered: &Signature, call: &Collective) -> Error {
    let calls = format!(
        "PE {pe} entered {entered} and {} at once; order a team's streams with an event",
        call.signature
    );
    Error::Mismatch { calls }
}

impl<T: Transport> Engine<T> {
    /// Lets the members know of a collective that is next on its stream, so that the news travels while
    /// it waits for a thread to run it. A small one that finds them all there needs no thread: it is then
    /// over, and this returns true. Errors surface as those of queued work do.
    #[inline]
    pub unsafe fn begin_collective(&self, call: &Collective) -> bool {
        let mut channel = self.channels[call.team].try_lock();
        let Some(Some(channel)) = channel.as_deref_mut() else { return false };
        if channel.bases.is_none() || channel.arrival.is_some() {
            return false;
        }
        // SAFETY: the caller's promise is the same.
        let is_over = unsafe { self.arrive(channel, call) }.and_then(|payload| {
            if payload.is_some() && channel.board.fills_at_once(self, &channel.members) {
                // SAFETY: the caller's promise is the same.
                return unsafe { self.complete(channel, call, payload) }.map(|()| true);
            }
            channel.arrival = Some((call.signature, payload));
            Ok(false)
        });
        is_over.unwrap_or_else(|error| {
            self.fail(&error);
            true
        })
    }

    /// Enters the first meeting, and gives the place of the sources that travel with it, if they do.
    #[inline]
    unsafe fn arrive(&self, channel: &mut Channel, call: &Collective) -> Result<Option<usize>> {
        let (size, source) = (channel.members.len(), call.src_range(channel.members.len()));
        let is_small = source.len() <= channel.small
            && match call.kind {
                Kind::AllToAllV { .. } => false,
                Kind::AllReduce(_) => source.len() * size <= REDUNDANT_REDUCTION,
                _ => true,
            };
        let payload = is_small.then(|| channel.board.next_payload());
        let sends = !source.is_empty()
            && !matches!(call.kind, Kind::Broadcast(root) if root != channel.rank);
        if call.kind == Kind::Barrier {
            self.transport.quiet()?;
        } else if let Some(payload) = payload.filter(|_| sends) {
            // SAFETY: the source fits in the board's record.
            unsafe {
                self.transport.copy((self.rank, payload), (self.rank, source.start), source.len())
            }?;
        }
        channel.board.arrive(self, size, &call.signature).map(|()| payload)
    }

    pub unsafe fn collective(&self, call: &Collective) -> Result<()> {
        let mut channel = self.channels[call.team].lock();
        let channel = channel.as_mut().ok_or(Error::Finished)?;
        let payload = match channel.arrival.take() {
            Some((signature, payload)) if signature == call.signature => payload,
            Some((signature, _)) => return Err(unordered(self.rank, &signature, call)),
            // SAFETY: the caller's promise is the same.
            None => unsafe { self.arrive(channel, call) }?,
        };
        // SAFETY: the caller's promise is the same.
        unsafe { self.complete(channel, call, payload) }
    }

    /// All that follows this member's arrival.
    unsafe fn complete(
        &self,
        channel: &mut Channel,
        call: &Collective,
        payload: Option<usize>,
    ) -> Result<()> {
        channel.board.await_members(self, &channel.members, &call.signature)?;
        if payload.is_some() && call.piece() == 0 {
            return Ok(());
        }

        // SAFETY: every member has arrived with these arguments.
        unsafe { self.move_data(channel, call, payload) }?;
        // On plain memory, whoever sees a later meeting or signal sees the stores before it.
        if channel.bases.is_none() {
            self.transport.quiet()?;
        }
        if payload.is_some() {
            return Ok(());
        }
        channel.board.meet(self, &channel.members, &call.signature)
    }

    /// `payload` is where every member has put a copy of its source, if it has.
    unsafe fn move_data(
        &self,
        channel: &mut Channel,
        call: &Collective,
        payload: Option<usize>,
    ) -> Result<()> {
        let (rank, piece) = (channel.rank, call.piece());
        // A peer's read can take this PE's own copy out of its cache, so it uses the original.
        let src = |from| payload.filter(|_| from != rank).unwrap_or(call.src);
        // SAFETY: only pieces of the members' sources and of this PE's destination are passed.
        let pull =
            |dst, pe, src| unsafe { self.transport.copy((self.rank, dst), (pe, src), piece) };
        let is_moved = |from| !(call.in_place && from == rank);
        match call.kind {
            Kind::Barrier | Kind::Sync => Ok(()),
            Kind::Broadcast(root) if is_moved(root) => {
                pull(call.dst, channel.members[root], src(root))
            }
            Kind::Broadcast(_) => Ok(()),
            Kind::AllGather => channel
                .staggered()
                .filter(|&(from, _)| is_moved(from))
                .try_for_each(|(from, pe)| {
                    let dst = call.dst + from * piece;
                    pull(dst, pe, if call.in_place { payload.unwrap_or(dst) } else { src(from) })
                }),
            // SAFETY: the caller's promise is the same.
            Kind::AllToAll if call.in_place && payload.is_none() => unsafe {
                self.swap_pieces(channel, call)
            },
            Kind::AllToAll => channel.staggered().filter(|&(from, _)| is_moved(from)).try_for_each(
                |(from, pe)| pull(call.dst + from * piece, pe, src(from) + rank * piece),
            ),
            // SAFETY: the caller's promise is the same.
            Kind::AllToAllV { send_counts, recv_counts, capacity } => unsafe {
                self.exchange_uneven(channel, call, [send_counts, recv_counts, capacity])
            },
            // SAFETY: this member's piece lies in each source, and is as long as the destination.
            Kind::ReduceScatter(op) => unsafe {
                self.reduce(channel, call, op, |from| src(from) + rank * piece, 0..piece, false)
            },
            Kind::AllReduce(op) => {
                let part = if payload.is_some() {
                    0..piece
                } else {
                    share(piece, channel.members.len(), rank)
                };
                // SAFETY: the part lies in each source and each destination.
                unsafe { self.reduce(channel, call, op, src, part, payload.is_none()) }
            }
        }
    }

    /// Reduces `part` of each member's source, at `src`, into that part of this PE's destination, or of everyone's.
    unsafe fn reduce(
        &self,
        channel: &mut Channel,
        call: &Collective,
        op: ReduceOp,
        src: impl Fn(usize) -> usize,
        part: Range<usize>,
        to_all: bool,
    ) -> Result<()> {
        let Channel { members, reducer, rank, bases, .. } = channel;
        let dtype = call.dtype.expect("a reduction has an element type");
        let targets = if to_all { 0..members.len() } else { *rank..*rank + 1 };
        let part = match bases {
            #[cfg(target_arch = "x86_64")]
            Some(bases) if op == ReduceOp::Sum => {
                let (targets, source) = (&bases[targets.clone()], |from| bases[from] + src(from));
                let sum =
                    super::sums::Sum { sources: bases.len(), source, targets, dst: call.dst, part };
                // SAFETY: the part lies in each member's buffers, which are plain memory.
                unsafe { sum.run(dtype) }
            }
            _ => part,
        };
        for at in part.clone().step_by(Reducer::CHUNK) {
            // SAFETY: the chunk lies in the part.
            let load = |from: usize, input: &mut [u8]| unsafe {
                self.transport.get(members[from], src(from) + at, input)
            };
            let total = reducer.reduce(
                dtype,
                op,
                members.len(),
                Reducer::CHUNK.min(part.end - at),
                load,
            )?;
            for &pe in &members[targets.clone()] {
                // SAFETY: the chunk lies in the part.
                unsafe { self.transport.put(pe, call.dst + at, total) }?;
            }
        }
        Ok(())
    }

    /// An all-to-all in place: each pair of members swaps two pieces, and each of them does half.
    unsafe fn swap_pieces(&self, channel: &Channel, call: &Collective) -> Result<()> {
        let (rank, piece) = (channel.rank, call.piece());
        let mut bounce = [0; BOUNCE];
        for (other, pe) in channel.staggered().skip(1) {
            let half = share(piece, 2, usize::from(rank > other));
            for at in half.clone().step_by(BOUNCE) {
                let theirs = &mut bounce[..BOUNCE.min(half.end - at)];
                let (here, there) = (call.dst + other * piece + at, call.dst + rank * piece + at);
                // SAFETY: the chunk lies in a piece of both members' buffers.
                unsafe {
                    self.transport.get(pe, there, theirs)?;
                    self.transport.copy((pe, there), (self.rank, here), theirs.len())?;
                    self.transport.put(self.rank, here, theirs)?;
                }
            }
        }
        Ok(())
    }

    unsafe fn exchange_uneven(
        &self,
        channel: &Channel,
        call: &Collective,
        [send_counts, recv_counts, capacity]: [usize; 3],
    ) -> Result<()> {
        let (members, rank) = (&channel.members, channel.rank);
        let check = |pe, operand, total: u64, capacity: usize| match capacity as u64 {
            capacity if total > capacity => Err(Error::Counts { pe, operand, total, capacity }),
            _ => Ok(()),
        };
        // Every member checks every count, so that all give the same error before anything is written.
        let (mut counts, mut inbound) = (vec![0_u64; members.len()], vec![0_u64; members.len()]);
        let (mut starts, mut received) = (Vec::new(), Vec::new());
        for &pe in members.iter() {
            // SAFETY: there is a count for each member.
            unsafe { self.transport.get(pe, send_counts, bytemuck::cast_slice_mut(&mut counts)) }?;
            check(pe, "source", counts.iter().copied().fold(0, u64::saturating_add), call.count)?;
            inbound
                .iter_mut()
                .zip(&counts)
                .for_each(|(total, &count)| *total = total.saturating_add(count));
            starts.push(counts[..rank].iter().sum::<u64>() as usize);
            received.push(counts[rank]);
        }
        members
            .iter()
            .zip(inbound)
            .try_for_each(|(&pe, total)| check(pe, "destination", total, capacity))?;

        let mut dst = call.dst;
        for ((&pe, start), &count) in members.iter().zip(starts).zip(&received) {
            let bytes = count as usize * call.width;
            // SAFETY: our private copy of the counts was checked against both buffers.
            unsafe {
                self.transport.copy((self.rank, dst), (pe, call.src + start * call.width), bytes)
            }?;
            dst += bytes;
        }
        // SAFETY: there is a count for each member.
        unsafe { self.post(recv_counts, bytemuck::cast_slice(&received)) }
    }
}
