//! Collectives in terms of a transport.
//!
//! An *eager* source is short, and travels with the members' first barrier, which is then the only one. Otherwise the
//! members work on each other's buffers between two barriers. In a large team on plain memory, a few
//! do that for all.
//!
//! # Safety
//! For every unsafe function here: the typed layer has checked the collective, and keeps its buffers
//! and team allocated. It runs a team's collectives one at a time. The first barrier shows that the other
//! members' arguments are the same.

use std::ops::Range;
use std::sync::Arc;

use super::engine::Engine;
use super::{BOUNCE, Transport};
use crate::backend::{Collective, CollectiveKind as Kind};
use crate::internal::{Normaliser, SyncArea};
use crate::reduce::Reducer;
use crate::{Error, ReduceOp, Result};

/// Up to this many bytes from all members together, each member does a whole all-reduce itself.
const REDUNDANT_REDUCTION: usize = 32 << 10;

/// In a large team, no member takes less of an all-reduce than a page.
const LEAST_SHARE: usize = 4 << 10;

/// What one team's collectives run on.
pub(super) struct Channel {
    pub sync: SyncArea,
    pub members: Arc<[usize]>,
    pub rank: usize,
    pub scratch: Range<usize>,
    pub reducer: Reducer,
    pub normaliser: Normaliser,
    /// Room for those of a sum's sources and targets.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only vector sums use it"))]
    pub addresses: Vec<usize>,
    /// Where each member's heap is mapped, if all are plain memory.
    pub bases: Option<Vec<usize>>,
    /// The largest source that travels with the first barrier.
    eager_limit: usize,
    /// How many of the first members move the data of all.
    workers: usize,
    /// Set while the next collective has entered its first barrier, to its payload's place.
    arrival: Option<Option<usize>>,
}

impl Channel {
    pub fn new(
        transport: &impl Transport,
        sync: SyncArea,
        members: Arc<[usize]>,
        rank: usize,
        scratch: Range<usize>,
    ) -> Self {
        let is_plain = transport.is_plain_memory();
        let bases = members.iter().map(|&pe| transport.base(pe).filter(|_| is_plain)).collect();
        // On plain memory a few PEs pass a second barrier sooner than the copies in their records change caches.
        let eager_limit = if is_plain { 64 * members.len().pow(2) } else { usize::MAX };
        let eager_limit = eager_limit.min(sync.capacity());
        let has_workers = is_plain && SyncArea::is_large(members.len());
        let workers = if has_workers { SyncArea::WORKERS } else { members.len() };
        let (reducer, normaliser, addresses, arrival) = Default::default();
        Self {
            sync,
            members,
            rank,
            scratch,
            reducer,
            normaliser,
            addresses,
            bases,
            eager_limit,
            workers,
            arrival,
        }
    }

    #[inline]
    pub fn is_eager(&self, call: &Collective) -> bool {
        let (size, source) = (self.members.len(), call.src_range(self.members.len()));
        source.len() <= self.eager_limit
            && match call.kind {
                Kind::AllToAllV { .. } => false,
                Kind::Broadcast(_) => true,
                _ if SyncArea::is_large(size) => source.is_empty(),
                Kind::AllReduce(_) => source.len() * size <= REDUNDANT_REDUCTION,
                Kind::Barrier
                | Kind::Sync
                | Kind::AllGather
                | Kind::AllToAll
                | Kind::ReduceScatter(_) => true,
            }
    }

    /// Whether the others need this member's source.
    #[inline]
    pub fn sends(&self, call: &Collective) -> bool {
        call.piece() > 0 && !matches!(call.kind, Kind::Broadcast(root) if root != self.rank)
    }

    /// Each member's team rank and PE, starting with `first`, so that they do not all queue at one peer.
    pub fn staggered(&self, first: usize) -> impl Iterator<Item = (usize, usize)> {
        (first..self.members.len()).chain(0..first).map(|rank| (rank, self.members[rank]))
    }

    /// The ranks whose destinations this member fills.
    #[inline]
    pub fn served(&self) -> impl Iterator<Item = usize> + use<> {
        let (first, workers, size) = (self.rank, self.workers, self.members.len());
        let next = move |rank: &usize| Some(rank + workers).filter(|&next| next < size);
        std::iter::successors(Some(first).filter(|_| first < workers), next)
    }

    /// The part of an all-reduce of `bytes` that this member does.
    fn share_of(&self, bytes: usize) -> Range<usize> {
        let parts = match SyncArea::is_large(self.members.len()) {
            true => self.workers.min(bytes.div_ceil(LEAST_SHARE)),
            false => self.workers,
        };
        share(bytes, parts, self.rank)
    }
}

/// Part `index` of `bytes` cut into `parts`, at cache lines.
pub(super) fn share(bytes: usize, parts: usize, index: usize) -> Range<usize> {
    let each = bytes.div_ceil(parts).next_multiple_of(64);
    (index * each).min(bytes)..((index + 1) * each).min(bytes)
}

/// A collective, on either side of the wait in its first barrier.
pub(super) trait Steps {
    fn call(&self) -> &Collective;

    /// Enters the barrier, and gives the place of the sources that travel with it, if they do.
    unsafe fn arrive<T: Transport>(
        &self,
        engine: &Engine<T>,
        channel: &mut Channel,
    ) -> Result<Option<usize>>;

    /// All that follows it. Without a payload, `all_alike` says whether the members' placements are equal.
    unsafe fn complete<T: Transport>(
        &self,
        engine: &Engine<T>,
        channel: &mut Channel,
        payload: Option<usize>,
        all_alike: bool,
    ) -> Result<()>;
}

impl Steps for Collective {
    #[inline]
    fn call(&self) -> &Collective {
        self
    }

    #[inline]
    unsafe fn arrive<T: Transport>(
        &self,
        engine: &Engine<T>,
        channel: &mut Channel,
    ) -> Result<Option<usize>> {
        let (size, source) = (channel.members.len(), self.src_range(channel.members.len()));
        let payload = channel.is_eager(self).then(|| channel.sync.next_payload());
        if self.kind == Kind::Barrier {
            engine.transport.quiet()?;
        } else if let Some(payload) = payload.filter(|_| channel.sends(self)) {
            // SAFETY: the source fits in the sync area's record.
            unsafe {
                engine.transport.copy(
                    (engine.rank, payload),
                    (engine.rank, source.start),
                    source.len(),
                )
            }?;
        }
        channel.sync.arrive(engine, size, &self.signature).map(|()| payload)
    }

    unsafe fn complete<T: Transport>(
        &self,
        engine: &Engine<T>,
        channel: &mut Channel,
        payload: Option<usize>,
        all_alike: bool,
    ) -> Result<()> {
        if payload.is_some() && self.piece() == 0 {
            return Ok(());
        }
        if payload.is_none() && !all_alike {
            // SAFETY: the caller's promise is the same.
            return unsafe { engine.complete_apart(channel, self) };
        }

        // SAFETY: every member has arrived with these arguments, or has sent its source.
        unsafe { engine.move_data(channel, self, payload) }?;
        engine.land(channel)?;
        if payload.is_some() {
            return Ok(());
        }
        channel.sync.barrier_again(engine, &channel.members, &self.signature)
    }
}

impl<T: Transport> Engine<T> {
    /// Lets the members know of a collective that is next on its stream, so that the news travels while
    /// it waits for a thread to run it. An eager one that finds them all there needs no thread: it is then
    /// over, and this returns true. Errors surface as those of queued work do.
    #[inline]
    pub unsafe fn begin_collective(&self, steps: &impl Steps) -> bool {
        let call = steps.call();
        let mut channel = self.channels[call.team].try_lock();
        let Some(Some(channel)) = channel.as_deref_mut() else { return false };
        if channel.bases.is_none() || channel.arrival.is_some() {
            return false;
        }
        // SAFETY: the caller's promise is the same.
        let is_over = unsafe { steps.arrive(self, channel) }.and_then(|payload| {
            if payload.is_some()
                && channel.sync.fills_at_once(self, &channel.members, &call.signature)
            {
                // SAFETY: the caller's promise is the same.
                return unsafe { steps.complete(self, channel, payload, true) }.map(|()| true);
            }
            channel.arrival = Some(payload);
            Ok(false)
        });
        is_over.unwrap_or_else(|error| {
            self.fail(&error);
            true
        })
    }

    pub unsafe fn collective(&self, steps: &impl Steps) -> Result<()> {
        let call = steps.call();
        let mut channel = self.channels[call.team].lock();
        let channel = channel.as_mut().ok_or(Error::Finished)?;
        let payload = match channel.arrival.take() {
            Some(payload) => payload,
            // SAFETY: the caller's promise is the same.
            None => unsafe { steps.arrive(self, channel) }?,
        };
        let all_alike = channel.sync.await_members(self, &channel.members, &call.signature)?;
        // SAFETY: the caller's promise is the same.
        unsafe { steps.complete(self, channel, payload, all_alike) }
    }

    /// On plain memory, whoever sees a later barrier or signal sees the stores before it.
    #[inline]
    pub(super) fn land(&self, channel: &Channel) -> Result<()> {
        if channel.bases.is_none() { self.transport.quiet() } else { Ok(()) }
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
        let copy = |dst, src| unsafe { self.transport.copy(dst, src, piece) };
        // In place, a member has its own piece already.
        let skipped = usize::from(call.in_place);
        match call.kind {
            Kind::Barrier | Kind::Sync => Ok(()),
            Kind::Broadcast(root) if call.in_place && root == rank => Ok(()),
            Kind::Broadcast(root) => {
                copy((self.rank, call.dst), (channel.members[root], src(root)))
            }
            Kind::AllGather => channel.served().try_for_each(|to| {
                channel.staggered(to).skip(skipped).try_for_each(|(from, pe)| {
                    let dst = call.dst + from * piece;
                    let src = if call.in_place { payload.unwrap_or(dst) } else { src(from) };
                    copy((channel.members[to], dst), (pe, src))
                })
            }),
            Kind::AllToAll if call.in_place && payload.is_none() => {
                // SAFETY: the caller's promise is the same.
                channel.served().try_for_each(|to| unsafe { self.swap_pieces(channel, call, to) })
            }
            Kind::AllToAll => channel.served().try_for_each(|to| {
                channel.staggered(to).skip(skipped).try_for_each(|(from, pe)| {
                    copy(
                        (channel.members[to], call.dst + from * piece),
                        (pe, src(from) + to * piece),
                    )
                })
            }),
            // SAFETY: the caller's promise is the same.
            Kind::AllToAllV { send_counts, recv_counts, capacity } => unsafe {
                self.exchange_uneven(channel, call, [send_counts, recv_counts, capacity])
            },
            Kind::ReduceScatter(op) => channel.served().try_for_each(|to| {
                let dst = if call.in_place { call.src + to * piece } else { call.dst };
                let src = |from| src(from) + to * piece;
                // SAFETY: that member's piece lies in each source, and is as long as its destination.
                unsafe { self.reduce(channel, call, op, src, 0..piece, (to..to + 1, dst)) }
            }),
            Kind::AllReduce(op) => {
                let (part, targets) = match payload {
                    Some(_) => (0..piece, rank..rank + 1),
                    None => (channel.share_of(piece), 0..channel.members.len()),
                };
                // SAFETY: the part lies in each source and each destination.
                unsafe { self.reduce(channel, call, op, src, part, (targets, call.dst)) }
            }
        }
    }

    /// Reduces `part` of each member's source, at `src`, into that part at `dst` of the ranks `targets`.
    unsafe fn reduce(
        &self,
        channel: &mut Channel,
        call: &Collective,
        op: ReduceOp,
        src: impl Fn(usize) -> usize,
        part: Range<usize>,
        (targets, dst): (Range<usize>, usize),
    ) -> Result<()> {
        let Channel { members, reducer, bases, .. } = channel;
        let dtype = call.dtype.expect("a reduction has an element type");
        let end = part.end;
        let start = match bases {
            #[cfg(target_arch = "x86_64")]
            Some(bases) => {
                let (targets, source) = (&bases[targets.clone()], |from| bases[from] + src(from));
                let sum = super::sums::Sum { sources: bases.len(), source, targets, dst, part };
                // SAFETY: the part lies in each member's buffers, which are plain memory.
                unsafe { sum.run(dtype, op) }
            }
            _ => part.start,
        };
        for at in (start..end).step_by(Reducer::CHUNK) {
            // SAFETY: the chunk lies in the part.
            let load = |from: usize, input: &mut [u8]| unsafe {
                self.transport.get(members[from], src(from) + at, input)
            };
            let total =
                reducer.reduce(dtype, op, members.len(), Reducer::CHUNK.min(end - at), load)?;
            for &pe in &members[targets.clone()] {
                // SAFETY: the chunk lies in the part.
                unsafe { self.transport.put(pe, dst + at, total) }?;
            }
        }
        Ok(())
    }

    /// An all-to-all in place: each pair of members swaps two pieces, and each of them does half.
    /// Inlined, its buffer would make every collective probe four pages of stack.
    #[inline(never)]
    unsafe fn swap_pieces(&self, channel: &Channel, call: &Collective, rank: usize) -> Result<()> {
        let (own, piece) = (channel.members[rank], call.piece());
        let mut bounce = [0; BOUNCE];
        for (other, pe) in channel.staggered(rank).skip(1) {
            let half = share(piece, 2, usize::from(rank > other));
            for at in half.clone().step_by(BOUNCE) {
                let theirs = &mut bounce[..BOUNCE.min(half.end - at)];
                let (here, there) = (call.dst + other * piece + at, call.dst + rank * piece + at);
                // SAFETY: the chunk lies in a piece of both members' buffers.
                unsafe {
                    self.transport.get(pe, there, theirs)?;
                    self.transport.copy((pe, there), (own, here), theirs.len())?;
                    self.transport.put(own, here, theirs)?;
                }
            }
        }
        Ok(())
    }
}
