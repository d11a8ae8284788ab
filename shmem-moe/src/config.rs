//! An exchange's sizes, and the memory that follows from them.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use shmem_api::{Pe, PeTeam, Result, Shmem};

use crate::Refusal;
use crate::kernels::{Layout, MOST_PAYLOADS, Member, State};

/// Each part of the memory, and each payload, starts on a cache line.
pub(crate) const ALIGNMENT: usize = 128;

/// The sizes of an [`Exchange`](crate::Exchange), which are the same on all members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Config {
    /// How many there are on all members together.
    pub experts: usize,
    /// How many ids a token has.
    pub top_k: usize,
    /// The most tokens that one member dispatches in a round.
    pub max_tokens: usize,
    /// The most bytes in one token's payloads together, and in one answer.
    pub token_bytes: usize,
}

impl Config {
    /// The experts of a member. They are consecutive, and if they do not divide evenly, the first members
    /// have one more.
    ///
    /// # Panics
    /// If `ranks` is zero.
    pub fn experts_of(&self, rank: usize, ranks: usize) -> Range<usize> {
        let start = |rank: usize| rank * (self.experts / ranks) + rank.min(self.experts % ranks);
        start(rank)..start(rank + 1)
    }

    /// The limits keep the kernels' indexes within 32 bits, and their shared memory small.
    fn check(&self, pe: usize, ranks: usize) -> Result<(), Refusal> {
        let Self { experts, top_k, max_tokens, token_bytes } = *self;
        let limits = [
            ("number of members", ranks, 1024),
            ("experts", experts, 1 << 20),
            ("top_k", top_k, 64),
            ("max_tokens", max_tokens, (1 << 23) / ranks),
            ("token_bytes", token_bytes, ((1 << 34) / max_tokens.max(1)).min(1 << 24)),
        ];
        match limits.into_iter().find(|(_, found, most)| !(1..=*most).contains(found)) {
            Some((what, found, most)) => Err(Refusal::Size { pe, what, found, most }),
            None => Ok(()),
        }
    }

    /// Every PE judges every team's request, so that all fail together or none does.
    pub(crate) fn agree(&self, pe: &Pe<impl Shmem>, team: &PeTeam) -> Result<()> {
        let configs = pe.all_gather(pe.world(), &[*self])?;
        let members = team.members();
        let digest = members.iter().fold(0_usize, |hash, &pe| hash.wrapping_mul(1_000_003) ^ pe);
        let teams = pe.all_gather(pe.world(), &[[members.len(), digest]])?;
        let stranger = members.iter().find(|&&member| teams[member] != teams[pe.rank()]);
        let views = pe.all_gather(pe.world(), &[[members[0], *stranger.unwrap_or(&pe.rank())]])?;
        for (pe, &[first, member]) in views.iter().enumerate() {
            configs[pe].check(pe, teams[pe][0])?;
            if member != pe {
                return Err(Refusal::Teams { pe, member }.into());
            }
            if configs[first] != configs[pe] {
                let pes = [first, pe];
                return Err(
                    Refusal::Configs { pes, configs: pes.map(|pe| configs[pe]).into() }.into()
                );
            }
        }
        Ok(())
    }

    /// With the bytes of the whole.
    pub(crate) fn layout(&self, rank: usize, ranks: usize, has_unmapped: bool) -> (Layout, usize) {
        let slots = ranks * self.max_tokens;
        let (ids, rows) = (slots * self.top_k * size_of::<i32>(), slots * self.token_bytes);
        let inbox = rows + MOST_PAYLOADS * ALIGNMENT;
        let mut end = 0;
        let mut take = |bytes: usize| {
            let start = end;
            end += bytes.next_multiple_of(ALIGNMENT);
            start as u64
        };
        let layout = Layout {
            members: take(ranks * size_of::<Member>()),
            state: take(size_of::<State>()),
            signals: take(2 * ranks * size_of::<u64>()),
            routes: take(ids),
            ids: take(ids),
            inbox: take(inbox),
            answers: take(rows),
            staging: take(if has_unmapped { inbox } else { 0 }),
            rank: rank as u64,
            experts: self.experts as u64,
            max_tokens: self.max_tokens as u64,
        };
        (layout, end)
    }
}
