//! An all-gather of host memory, through a sync area's records.

use super::{SyncArea, Wire};
use crate::Result;
use crate::backend::Signature;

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
        if Self::is_large(members.len()) && mine.len() <= Self::CAPACITY / 2 {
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
        let (size, parts) = (Self::CAPACITY / mine.len(), self.next_payload());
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
}
