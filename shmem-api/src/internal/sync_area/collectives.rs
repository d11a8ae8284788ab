//! An all-gather and an all-reduce of host memory, through a sync area's records. Members are combined
//! in rank order.

use super::{SyncArea, Wire};
use crate::backend::Signature;
use crate::reduce::Reducer;
use crate::{DType, ReduceOp, Result};

/// Up to this many bytes from all members together, each member reduces everything for itself.
const ONE_SHOT: usize = 32 << 10;

/// A smaller share costs more to fetch than to reduce.
const LEAST_SHARE: usize = 1 << 10;

impl SyncArea {
    /// Does what [`Team::exchange`](crate::Team::exchange) promises.
    ///
    /// # Errors
    /// As for [`barrier`](Self::barrier).
    #[inline]
    pub fn exchange(
        &mut self,
        wire: &impl Wire,
        members: &[usize],
        call: &Signature,
        mine: &[u8],
        all: &mut [u8],
    ) -> Result<()> {
        if mine.is_empty() {
            return self.barrier(wire, members, call);
        }
        if Self::is_large(members.len()) && mine.len() <= self.group_capacity() / 2 {
            return self.exchange_in_groups(wire, members, call, mine, all);
        }
        for (index, chunk) in mine.chunks(self.capacity).enumerate() {
            let payload = self.next_payload();
            // SAFETY: a chunk fits in a record.
            unsafe { wire.post(payload, chunk) }?;
            match index {
                0 => self.barrier(wire, members, call)?,
                _ => self.barrier_again(wire, members, call)?,
            }
            for (&pe, theirs) in members.iter().zip(all.chunks_exact_mut(mine.len())) {
                // SAFETY: a chunk fits in a record.
                unsafe {
                    wire.fetch(pe, payload, &mut theirs[index * self.capacity..][..chunk.len()])
                }?;
            }
        }
        Ok(())
    }

    fn group_capacity(&self) -> usize {
        self.capacity.min(Self::CAPACITY)
    }

    /// The first member of each group gathers as many parts as fill a record, and all read those.
    #[inline(never)]
    fn exchange_in_groups(
        &mut self,
        wire: &impl Wire,
        members: &[usize],
        call: &Signature,
        mine: &[u8],
        all: &mut [u8],
    ) -> Result<()> {
        let (size, parts) = (self.group_capacity() / mine.len(), self.next_payload());
        // SAFETY: a part fits in a record.
        unsafe { wire.post(parts, mine) }?;
        self.barrier(wire, members, call)?;

        let gathered = self.next_payload();
        let mut groups = members.chunks(size).zip(all.chunks_mut(size * mine.len()));
        if let Some((group, bytes)) = groups.find(|(group, _)| group[0] == wire.rank()) {
            for (&pe, part) in group.iter().zip(bytes.chunks_exact_mut(mine.len())) {
                // SAFETY: a part fits in a record.
                unsafe { wire.fetch(pe, parts, part) }?;
            }
            // SAFETY: a group's parts fit in a record.
            unsafe { wire.post(gathered, bytes) }?;
        }
        self.barrier_again(wire, members, call)?;
        for (group, bytes) in members.chunks(size).zip(all.chunks_mut(size * mine.len())) {
            // SAFETY: a group's parts fit in a record.
            unsafe { wire.fetch(group[0], gathered, bytes) }?;
        }
        Ok(())
    }

    /// Replaces `values`, which are not empty, by their reduction over the members' hosts.
    ///
    /// # Errors
    /// As for [`barrier`](Self::barrier).
    pub fn all_reduce(
        &mut self,
        wire: &impl Wire,
        members: &[usize],
        call: &Signature,
        values: &mut [u8],
        dtype: DType,
        op: ReduceOp,
    ) -> Result<()> {
        let (size, mut reducer) = (members.len(), Reducer::default());
        // SAFETY: here and below, only ranges of a record's payload are passed.
        let fetch =
            |rank: usize, at, bytes: &mut [u8]| unsafe { wire.fetch(members[rank], at, bytes) };
        // SAFETY: as above.
        let post = |at, bytes: &[u8]| unsafe { wire.post(at, bytes) };

        let one_shot = Reducer::CHUNK.min(ONE_SHOT / size).min(self.capacity);
        if !Self::is_large(size) && values.len() <= one_shot {
            let payload = self.next_payload();
            post(payload, values)?;
            self.barrier(wire, members, call)?;
            let load = |rank, input: &mut [u8]| fetch(rank, payload, input);
            values.copy_from_slice(reducer.reduce(dtype, op, size, values.len(), load)?);
            return Ok(());
        }

        // The first few members each reduce a share of a chunk. A record holds its member's next chunk
        // and its reduced share of the last, so that a chunk takes one barrier.
        let owners = size.min(Self::WORKERS).min(self.capacity / LEAST_SHARE - 1);
        let share = self.capacity / (owners + 1) / 64 * 64;
        let (chunk, owned) =
            (owners * share, members[..owners].iter().position(|&pe| pe == wire.rank()));
        let mut unfinished: &mut [u8] = &mut [];
        for (index, values) in values.chunks_mut(chunk).chain([Default::default()]).enumerate() {
            let payload = self.next_payload();
            if !values.is_empty() {
                post(payload, values)?;
            }
            match index {
                0 => self.barrier(wire, members, call)?,
                _ => self.barrier_again(wire, members, call)?,
            }
            for (owner, reduced) in unfinished.chunks_mut(share).enumerate() {
                fetch(owner, payload + chunk, reduced)?;
            }
            if let Some(start) =
                owned.map(|rank| rank * share).filter(|&start| start < values.len())
            {
                let load = |rank, input: &mut [u8]| fetch(rank, payload + start, input);
                let reduced =
                    reducer.reduce(dtype, op, size, share.min(values.len() - start), load)?;
                post(self.next_payload() + chunk, reduced)?;
            }
            unfinished = values;
        }
        Ok(())
    }
}
