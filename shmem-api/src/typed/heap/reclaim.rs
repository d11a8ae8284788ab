//! A dropped block's way back to the free list. It *retires* on a PE once nothing there can touch it,
//! that PE announces it once, and it is free when every PE has.

use std::collections::HashMap;
use std::mem::take;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::Result;
use crate::backend::Event;
use crate::internal::Poller;
use crate::typed::world::Round;
use crate::typed::world::lease::Resource;

/// How long the device gets to let go of exported blocks before the heap grows instead, for each time
/// that they cover the growth. A host that ran ahead of a busy device unchecked would fill its memory.
const GRACE: Duration = Duration::from_millis(100);
/// The wait has a bound, because the device may be waiting for this very host.
const MOST_GRACES: f64 = 10.0;

/// What an allocation that has found no gap may wait for.
#[derive(Clone, Copy)]
pub(crate) enum Wait {
    /// The device, for the [`GRACE`] that saving a growth of this many bytes is worth.
    Briefly { since: Instant, growth: usize },
    /// The device and the streams, for this long.
    Spell(Duration),
}

#[derive(Default)]
pub(crate) struct Reclaimer {
    /// Exported blocks, which any work that was on the device at their drop may use.
    marked: Vec<Range<usize>>,
    /// Done once that work is. It can cost a thread, so there is one at a time, for want of a gap
    /// or for a `free`.
    mark: Option<(Arc<dyn Event>, Instant)>,
    /// Exported blocks that were dropped after the mark.
    unmarked: Vec<Range<usize>>,
    /// The size of the marked and the unmarked.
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

    /// Retires all that it can, and says whether another try is allowed and could find more.
    pub fn search(&mut self, round: Round, wait: Wait) -> Result<bool> {
        let spell = if let Wait::Spell(spell) = wait { spell } else { Duration::ZERO };
        self.follow_device(round, spell)?;
        let left = if self.mark.is_some() { Duration::ZERO } else { spell };
        self.note_retired(round.world.dropped_blocks.retire(|_| true, left, round.site)?);
        let Wait::Briefly { since, growth } = wait else {
            return Ok(self.mark.is_some() || !round.world.dropped_blocks.is_empty());
        };
        let graces = self.bytes_behind_device as f64 / growth as f64;
        Ok(since.elapsed() < GRACE.mul_f64(graces.min(MOST_GRACES)))
    }

    /// Retires the exported blocks, unless the device stays busy for longer than it is waited for.
    pub fn await_exports(&mut self, round: Round) -> Result<()> {
        let is_over = || {
            self.follow_device(round, Duration::ZERO)?;
            let is_late = |(_, since): &(_, Instant)| since.elapsed() > GRACE.mul_f64(MOST_GRACES);
            Ok(self.mark.as_ref().is_none_or(is_late).then_some(()))
        };
        Poller::without_spinning().until(Duration::MAX, || Ok(()), is_over).map(drop)
    }

    pub fn note_retired(&mut self, resources: impl IntoIterator<Item = Resource>) {
        let blocks = resources.into_iter().filter_map(|resource| resource.block());
        self.unannounced.extend(blocks.map(|block| [block.start, block.end]));
    }

    /// Marks the device for the exported blocks that have been dropped, as soon as the last mark is done.
    /// It waits for a mark for at most `limit`.
    fn follow_device(&mut self, round: Round, limit: Duration) -> Result<()> {
        // They are taken first, because one that is dropped after a mark may be used after it too.
        let dropped = take(&mut round.world.exports.lock().dropped);
        self.bytes_behind_device += dropped.iter().map(Range::len).sum::<usize>();
        self.unmarked.extend(dropped);
        loop {
            if let Some((mark, _)) = self.mark.as_ref().filter(|_| !limit.is_zero()) {
                round.world.escalate(mark.synchronize_within(limit, round.site))?;
            }
            self.poll_device(round)?;
            if self.mark.is_some() || self.unmarked.is_empty() {
                return Ok(());
            }
            let mark = round.world.escalate(round.world.backend.heap().begin_await_device())?;
            self.mark = mark.map(|mark| (mark, Instant::now()));
            self.marked = take(&mut self.unmarked);
        }
    }

    fn poll_device(&mut self, round: Round) -> Result<()> {
        if let Some((mark, _)) = &self.mark
            && !round.world.escalate(mark.is_done(round.site))?
        {
            return Ok(());
        }
        self.mark = None;
        for block in self.marked.drain(..) {
            self.bytes_behind_device -= block.len();
            self.unannounced.push([block.start, block.end]);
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
        vote(round, &mut self.votes, take(&mut self.unannounced), most)
    }

    /// The blocks that are not free yet, though no PE has a handle on them. Collective.
    pub fn dropped_everywhere(&self, round: Round) -> Result<Vec<Range<usize>>> {
        let mut blocks = round.world.dropped_blocks.list(Resource::block);
        blocks.extend_from_slice(&round.world.exports.lock().dropped);
        let blocks = blocks.iter().chain(&self.marked).chain(&self.unmarked);
        let mut mine = self.unannounced.clone();
        mine.extend(blocks.map(|block| [block.start, block.end]));
        let most = round.gather(&[mine.len()])?.into_iter().fold(1, Ord::max);
        vote(round, &mut self.votes.clone(), mine, most)
    }
}

/// Adds each PE's blocks, of which none has more than `most`, to `votes`. Takes out those that every
/// PE has now named.
fn vote(
    round: Round,
    votes: &mut HashMap<usize, usize>,
    mut mine: Vec<[usize; 2]>,
    most: usize,
) -> Result<Vec<Range<usize>>> {
    mine.resize(most, [0, 0]);
    let mut unanimous = Vec::new();
    for [start, end] in round.gather(&mine)?.into_iter().filter(|&[_, end]| end > 0) {
        let count = votes.entry(start).or_default();
        *count += 1;
        if *count == round.world.n_pes {
            votes.remove(&start);
            unanimous.push(start..end);
        }
    }
    Ok(unanimous)
}
