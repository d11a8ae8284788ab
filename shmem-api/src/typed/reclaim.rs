//! A dropped block's way back to the free list. It *retires* on a PE once nothing there can touch it,
//! that PE announces it once, and it is free when every PE has.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::allocator::Round;
use super::dropped::{Patience, retire};
use super::lease::Resource;
use crate::Result;
use crate::backend::Event;

/// How long the device gets to let go of exported blocks before the heap grows instead, for each time
/// that they cover the growth. A host that ran ahead of a busy device unchecked would fill its memory.
const GRACE: Duration = Duration::from_millis(100);
/// The wait has a bound, because the device may be waiting for this very host.
const MOST_GRACES: usize = 10;

/// What an allocation that has found no gap may wait for.
#[derive(Clone, Copy)]
pub(super) enum Wait {
    /// The device, for the [`GRACE`] that saving a growth of this many bytes is worth.
    Briefly {
        since: Instant,
        growth: usize,
    },
    Streams,
    Device,
}

/// Exported blocks, which any work that was on the device at their drop may use.
struct Lent {
    passed: Arc<dyn Event>,
    blocks: Vec<Range<usize>>,
}

#[derive(Default)]
pub(super) struct Reclaimer {
    /// Oldest first.
    behind_device: VecDeque<Lent>,
    bytes_behind_device: usize,
    /// The start and end of each block that has retired since the last announcement.
    unannounced: Vec<[usize; 2]>,
    /// By a block's start, how many PEs have announced it.
    votes: HashMap<usize, usize>,
}

impl Reclaimer {
    /// How many blocks this PE has to announce.
    pub fn news(&self) -> usize {
        self.unannounced.len()
    }

    /// Retires what it can at little cost, and without waiting.
    pub fn glance(&mut self, round: Round) -> Result<()> {
        self.poll_device(round)?;
        self.note_retired(round.world.dropped_blocks.glance(round.site)?);
        Ok(())
    }

    /// Retires all that it can, and says whether `wait` allows another try.
    pub fn search(&mut self, round: Round, wait: Wait) -> Result<bool> {
        self.mark_device(round)?;
        if let (Wait::Device, Some(newest)) = (wait, self.behind_device.back()) {
            round.world.escalate(newest.passed.synchronize(round.site))?;
        }
        self.poll_device(round)?;
        let patience = if matches!(wait, Wait::Streams) { Patience::Wait } else { Patience::Skip };
        self.note_retired(retire(&round.world.dropped_blocks, |_| true, patience, round.site)?);
        let Wait::Briefly { since, growth } = wait else { return Ok(false) };
        Ok(since.elapsed() < GRACE * (self.bytes_behind_device / growth).min(MOST_GRACES) as u32)
    }

    pub fn note_retired(&mut self, resources: impl IntoIterator<Item = Resource>) {
        let blocks = resources.into_iter().filter_map(|resource| resource.block());
        self.unannounced.extend(blocks.map(|block| [block.start, block.end]));
    }

    /// Puts the exported blocks that were dropped since the last call behind the device's present work.
    pub fn mark_device(&mut self, round: Round) -> Result<()> {
        // They are taken first, because one that is dropped after the mark may be used after it too.
        let dropped = round.world.take_dropped_exports();
        if dropped.is_empty() {
            return Ok(());
        }
        match round.world.escalate(round.world.backend.heap().begin_await_device())? {
            Some(passed) => {
                let blocks: Vec<_> = dropped.iter().filter_map(|it| it.resource.block()).collect();
                self.bytes_behind_device += blocks.iter().map(Range::len).sum::<usize>();
                self.behind_device.push_back(Lent { passed, blocks });
            }
            None => dropped.into_iter().for_each(|it| round.world.dropped_blocks.push(it)),
        }
        Ok(())
    }

    fn poll_device(&mut self, round: Round) -> Result<()> {
        self.mark_device(round)?;
        while let Some(Lent { passed, blocks }) = self.behind_device.front()
            && round.world.escalate(passed.is_done(round.site))?
        {
            self.unannounced.extend(blocks.iter().map(|block| [block.start, block.end]));
            self.bytes_behind_device -= blocks.iter().map(Range::len).sum::<usize>();
            self.behind_device.pop_front();
        }
        Ok(())
    }

    /// Announces this PE's retired blocks, and gives those that every PE has now announced. Collective;
    /// `news` is what [`news`](Self::news) gave on each PE.
    pub fn announce(
        &mut self,
        round: Round,
        news: impl Iterator<Item = usize>,
    ) -> Result<Vec<Range<usize>>> {
        let Some(most @ 1..) = news.max() else { return Ok(Vec::new()) };
        let mut mine = std::mem::take(&mut self.unannounced);
        mine.resize(most, [0, 0]);
        let mut free = Vec::new();
        for [start, end] in round.gather(&mine)?.into_iter().filter(|&[_, end]| end > 0) {
            let votes = self.votes.entry(start).or_default();
            *votes += 1;
            if *votes == round.world.n_pes {
                self.votes.remove(&start);
                free.push(start..end);
            }
        }
        Ok(free)
    }
}
