//! All-to-all-v in terms of a transport.
//!
//! Members that choose their own memory offer their counts in their scratch, and then their sources, a
//! *window* at a time. Each takes what the others' windows hold of its parts.
//!
//! # Safety
//! As for [`collectives`](super::collectives).

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::Transport;
use super::collectives::Channel;
use super::engine::Engine;
use crate::backend::{AnyCollective, Collective, CollectiveKind, Parts, Place, Sizes};
use crate::{Error, Result};

fn check(pe: usize, operand: &'static str, total: u64, capacity: usize) -> Result<()> {
    match capacity as u64 {
        capacity if total > capacity => Err(Error::Counts { pe, operand, total, capacity }),
        _ => Ok(()),
    }
}

fn is_shared(any: &AnyCollective) -> bool {
    any.sizes().is_some_and(|sizes| sizes.is_shared)
}

/// One member's source, in bytes, as this member sees it.
struct Source {
    total: usize,
    /// Where its part for itself ends. Its first window lies there, so that not all serve one peer at once.
    pivot: usize,
    /// Its part for this member, and the place of that in the destination.
    part: Range<usize>,
    dst: usize,
}

impl Source {
    fn window(&self, round: usize, room: usize) -> Range<usize> {
        let windows = self.total.div_ceil(room);
        if round >= windows {
            return 0..0;
        }
        let start = (round + self.pivot / room) % windows * room;
        start..self.total.min(start + room)
    }
}

impl<T: Transport> Engine<T> {
    /// On symmetric memory, between two barriers.
    pub(super) unsafe fn exchange_uneven(
        &self,
        channel: &Channel,
        call: &Collective,
        [send_counts, recv_counts, capacity]: [usize; 3],
    ) -> Result<()> {
        let members = &channel.members;
        // For each rank served: where its part starts in each source, and its count.
        let mut plans: Vec<_> =
            channel.served().map(|rank| (rank, Vec::new(), Vec::new())).collect();
        if plans.is_empty() {
            return Ok(());
        }
        // Every worker checks every count, so that all give the same error before anything is written.
        let (mut counts, mut inbound) = (vec![0_u64; members.len()], vec![0_u64; members.len()]);
        for &pe in members.iter() {
            // SAFETY: there is a count for each member.
            unsafe { self.transport.get(pe, send_counts, bytemuck::cast_slice_mut(&mut counts)) }?;
            check(pe, "source", counts.iter().copied().fold(0, u64::saturating_add), call.count)?;
            inbound
                .iter_mut()
                .zip(&counts)
                .for_each(|(total, &count)| *total = total.saturating_add(count));
            let (mut start, mut summed) = (0, 0);
            for (rank, starts, received) in &mut plans {
                start += counts[summed..*rank].iter().sum::<u64>() as usize;
                summed = *rank;
                starts.push(start);
                received.push(counts[*rank]);
            }
        }
        members
            .iter()
            .zip(inbound)
            .try_for_each(|(&pe, total)| check(pe, "destination", total, capacity))?;

        for (rank, starts, received) in plans {
            let (to, mut dst) = (members[rank], call.dst);
            for ((&pe, start), &count) in members.iter().zip(starts).zip(&received) {
                let (src, bytes) = (call.src + start * call.width, count as usize * call.width);
                // SAFETY: our private copy of the counts was checked against both buffers.
                unsafe { self.transport.copy((to, dst), (pe, src), bytes) }?;
                dst += bytes;
            }
            // SAFETY: there is a count for each member.
            unsafe { self.transport.put(to, recv_counts, bytemuck::cast_slice(&received)) }?;
        }
        Ok(())
    }

    /// Offers the source's capacity, a zero, and where each part ends.
    pub(super) unsafe fn offer_counts(&self, channel: &Channel, any: &AnyCollective) -> Result<()> {
        let mut words = vec![0_u64; 2 + channel.members.len()];
        if size_of_val(&words[..]) > channel.scratch.len() {
            let most = channel.scratch.len() / 8 - 2;
            let reason =
                format!("a team can have {most} members, unless it is an all_to_all_v of buffers");
            return Err(Error::invalid(any.operation(), reason));
        }
        match any.parts.as_ref().expect("it is an all-to-all-v") {
            Parts::Counted { sent, .. } => {
                // SAFETY: there is a count for each member.
                unsafe { self.read(cast_slice_mut(&mut words[2..]), *sent) }?
            }
            Parts::Known(sizes) => words[2..].copy_from_slice(&sizes.sent),
        }
        if !is_shared(any) {
            (2..words.len()).for_each(|at| words[at] = words[at].saturating_add(words[at - 1]));
        }
        words[0] = any.call.count as u64;
        // SAFETY: they fit in the scratch.
        unsafe { self.start_write(self.own(channel.scratch.start), cast_slice(&words)) }
    }

    /// Every member checks every total, so that all give the same error before anything is written. Gives
    /// the sources, and the counts that this member receives.
    unsafe fn take_counts(
        &self,
        channel: &mut Channel,
        any: &AnyCollective,
    ) -> Result<(Vec<Source>, Vec<u64>)> {
        let call = &any.call;
        let CollectiveKind::AllToAllV { capacity, .. } = call.kind else {
            unreachable!("no other has counts")
        };
        let two_words = |pe, offset| {
            let mut words = [0_u64; 2];
            // SAFETY: only words that the members have offered are passed.
            unsafe { self.transport.get(pe, offset, cast_slice_mut(&mut words)) }.map(|()| words)
        };
        let bytes = |count: u64| (count as usize).wrapping_mul(call.width);
        let (mut sources, mut counts, mut received) = (Vec::new(), Vec::new(), 0_u64);
        for (member, &pe) in channel.members.iter().enumerate() {
            let part = |of: usize| two_words(pe, channel.scratch.start + 8 * (1 + of));
            let [room, _] = two_words(pe, channel.scratch.start)?;
            let ([start, end], [_, pivot]) = (part(channel.rank)?, part(member)?);
            let [start, pivot] = if is_shared(any) { [0, 0] } else { [start, pivot] };
            let [_, total] = part(channel.members.len() - 1)?;
            check(pe, "source", total, if pe == self.rank { call.count } else { room as usize })?;
            let [total, pivot, dst] = [total, pivot, received].map(bytes);
            sources.push(Source { total, pivot, part: bytes(start)..bytes(end), dst });
            counts.push(end - start);
            received = received.saturating_add(end - start);
        }
        // The first member whose part is not what this one expects, if any, and both sizes.
        let expected = any.sizes().map_or(&counts, |sizes| &sizes.expected);
        let odd =
            counts.iter().zip(expected).position(|(sent, expected)| sent != expected).unwrap_or(0);
        let verdict = [odd as u64, counts[odd], expected[odd], received, capacity as u64];
        let payload = channel.sync.next_payload();
        // SAFETY: they fit in the sync area's record.
        unsafe { self.start_write(self.own(payload), cast_slice(&verdict)) }?;
        self.meet_again(channel, call)?;
        for &pe in channel.members.iter() {
            let mut verdict = [0_u64; 5];
            // SAFETY: every member has written those.
            unsafe { self.transport.get(pe, payload, cast_slice_mut(&mut verdict)) }?;
            let [odd, sent, expected, total, capacity] = verdict;
            if sent != expected {
                return Err(Sizes::mismatch((channel.members[odd as usize], sent), (pe, expected)));
            }
            check(pe, "destination", total, capacity as usize)?;
        }
        Ok((sources, counts))
    }

    /// Every member has offered its counts.
    pub(super) unsafe fn pass_windows(
        &self,
        channel: &mut Channel,
        any: &AnyCollective,
    ) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        let (sources, counts) = unsafe { self.take_counts(channel, any) }?;
        // A member offers in one half while the others take from the other.
        let (own, scratch, room) =
            (&sources[channel.rank], channel.scratch.start, channel.scratch.len() / 2);
        // SAFETY: only parts and windows are passed, whose totals were checked against the buffers.
        let copy = |dst, src, bytes: Range<usize>| unsafe {
            if bytes.is_empty() { Ok(()) } else { self.start_copy(dst, src, bytes.len()) }
        };
        let offered =
            |pe, round: usize, at| Place::Heap { pe, offset: scratch + round % 2 * room + at };
        if !any.call.in_place {
            copy(any.dst.advanced(own.dst), any.src.advanced(own.part.start), own.part.clone())?;
        }
        let kept = if is_shared(any) { 0..0 } else { own.part.clone() };
        let offer = |round| {
            let Range { start, end } = own.window(round, room);
            [start..end.min(kept.start), start.max(kept.end)..end].into_iter().try_for_each(
                |bytes| {
                    let to = offered(self.rank, round, bytes.start - start);
                    copy(to, any.src.advanced(bytes.start), bytes)
                },
            )
        };
        let rounds = sources.iter().map(|source| source.total.div_ceil(room)).fold(0, usize::max);
        if rounds > 0 {
            offer(0).and_then(|()| self.meet_again(channel, &any.call))?;
        }
        for round in 0..rounds {
            offer(round + 1)?;
            for (member, pe) in channel.staggered(channel.rank).skip(1) {
                let source @ Source { part, .. } = &sources[member];
                let window = source.window(round, room);
                let bytes = window.start.max(part.start)..window.end.min(part.end);
                let dst = any.dst.advanced(source.dst + (bytes.start - part.start));
                copy(dst, offered(pe, round, bytes.start - window.start), bytes)?;
            }
            self.meet_again(channel, &any.call)?;
        }
        if let Some(Parts::Counted { received, .. }) = any.parts {
            // SAFETY: there is a count for each member.
            unsafe { self.start_write(received, cast_slice(&counts)) }?;
        }
        self.land(channel)
    }
}
