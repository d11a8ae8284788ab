//! The protocol by which all PEs allocate the same block, and agree on which blocks to reuse.

mod free_list;
pub(crate) mod reclaim;

use std::collections::HashSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};

use crate::backend::Place;
use crate::internal::{Room, digest};
use crate::typed::world::Round;
use crate::typed::world::dropped::spells;
use crate::typed::world::lease::Lease;
use crate::{Error, Operation, Result};
use free_list::FreeList;
use reclaim::{Reclaimer, Wait};

/// Every block starts at a multiple of this, and is a multiple of it long.
pub(crate) const GRAIN: usize = 256;

/// The pause between two looks at a device that is about to let go of a block.
const POLL: Duration = Duration::from_micros(100);

/// How much symmetric memory each PE has and uses, in bytes. It is the same on all PEs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeapUsage {
    /// Allocated, in blocks of 256 bytes. A dropped buffer counts until the next allocation after
    /// every PE has dropped it, or on a GPU, if it was exported, until its memory is needed.
    pub in_use: usize,
    /// Taken from the backend, and kept until the finish.
    pub reserved: usize,
    /// The limit that `SHMEM_SYMMETRIC_SIZE` sets, or else the size of a heap that cannot grow.
    /// `None` means unknown: the heap grows on demand.
    pub capacity: Option<usize>,
}

/// What one PE wants to allocate.
pub(crate) struct Request<'a> {
    pub count: usize,
    pub width: usize,
    pub align: usize,
    /// The element type, and the shape if there is one.
    pub label: &'a str,
    /// Whether the counts may differ, and the largest wins.
    pub largest: bool,
}

/// What the PEs agreed on.
pub(crate) struct Grant {
    pub block: Range<usize>,
    pub count: usize,
    /// Whether any PE has values to write, which all must then wait for.
    pub is_to_be_filled: bool,
}

/// A request as it travels.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Bid {
    count: u64,
    /// Covers everything but the count; zero if this PE refused its own request.
    kind: u64,
    align: u64,
    largest: u64,
    has_values: u64,
    /// How many retired blocks it has to announce.
    news: u64,
    label: [u8; 48],
}

impl Bid {
    fn describe(&self, with_alignment: bool) -> String {
        let label = String::from_utf8_lossy(&self.label);
        let label = label.trim_end_matches('\0');
        let or_more = if self.largest == 0 { "" } else { " or the largest of any PE" };
        let request = format!("asked for {} x {label}{or_more}", self.count);
        match self.kind {
            0 => "made a request that was refused".into(),
            _ if with_alignment => format!("{request}, aligned to {}", self.align),
            _ => request,
        }
    }
}

/// How far the backend can grow the heap of every PE.
fn agree_on_headroom(round: Round) -> Result<Room> {
    let heap = round.world.backend.heap();
    let (bytes, limit) = (heap.headroom() as u64, heap.headroom_limit());
    let mine = [bytes, limit.map_or(0, |name| digest(name) | 1)];
    let [bytes, cause] = round.gather(&[mine])?.into_iter().fold(mine, Ord::min);
    let limit = match cause {
        0 => None,
        _ if cause == mine[1] => limit,
        _ => Some("a limit on another PE"),
    };
    Ok(Room { bytes: bytes as usize / GRAIN * GRAIN, limit })
}

pub(crate) struct Allocator {
    free: FreeList,
    reclaimer: Reclaimer,
    /// The starts of the blocks that `free` has taken out of `in_use`, and a device may still be using.
    freed: HashSet<usize>,
    usage: HeapUsage,
    /// What the backend has given, with neighbours joined.
    segments: Vec<Range<usize>>,
    /// The largest alignment that the heap's base has on every PE.
    max_align: usize,
}

impl Allocator {
    pub fn new(limit: Option<usize>, max_align: usize) -> Self {
        let capacity = limit.map(|limit| limit.min(isize::MAX as usize).next_multiple_of(GRAIN));
        let usage = HeapUsage { in_use: 0, reserved: 0, capacity };
        let (free, reclaimer, freed, segments) = Default::default();
        Self { free, reclaimer, freed, usage, segments, max_align }
    }

    pub fn usage(&self) -> HeapUsage {
        self.usage
    }

    /// Gives a zeroed block. A PE that refuses its own request still takes part, so that the others get
    /// an error and not a wait.
    pub fn alloc(
        &mut self,
        round: Round,
        request: Result<Request>,
        has_values: bool,
    ) -> Result<Grant> {
        let request = request.and_then(|request| self.admit(round, request));
        // A refusal may be for a capture, which any question to the driver could ruin.
        if request.is_ok() {
            self.reclaimer.glance(round)?;
        }
        let mut mine = Bid { news: self.reclaimer.news() as u64, ..Bid::zeroed() };
        if let Ok(request) = &request {
            let shown = &request.label.as_bytes()[request.label.len().saturating_sub(48)..];
            mine.label[..shown.len()].copy_from_slice(shown);
            mine.kind = digest((request.label, request.width, request.align, request.largest)) | 1;
            (mine.count, mine.align) = (request.count as u64, request.align as u64);
            (mine.largest, mine.has_values) = (request.largest.into(), has_values.into());
        }
        let bids = round.gather(&[mine])?;
        let request = request?;
        let differs = |bid: &Bid| bid.count != mine.count && !request.largest;
        if bids.iter().any(|bid| bid.kind != mine.kind || differs(bid)) {
            let in_alignment = bids.iter().any(|bid| bid.kind != 0 && bid.align != mine.align);
            let calls = bids.iter().map(|bid| bid.describe(in_alignment));
            return Err(round.disagreement(calls));
        }
        self.reclaim(round, bids.iter().map(|bid| bid.news as usize))?;

        let count = bids.iter().fold(0, |count, bid| bid.count.max(count)) as usize;
        if count == 0 {
            return Ok(Grant { block: 0..0, count, is_to_be_filled: false });
        }
        let asked = count * request.width;
        let block = self.place(round, asked, request.align.max(GRAIN))?;
        self.zero(round, block.clone(), asked)?;
        let first = Place::Heap { pe: round.world.rank, offset: block.start };
        round.world.backend.heap().annotate(first, count, request.width, request.label, round.site);
        Ok(Grant { block, count, is_to_be_filled: bids.iter().any(|bid| bid.has_values != 0) })
    }

    fn admit<'a>(&self, round: Round, request: Request<'a>) -> Result<Request<'a>> {
        let Request { count, width, align, .. } = request;
        round.world.check_not_capturing(Operation::Alloc)?;
        if width == 0 {
            let reason = format!("{} has no size; use a type that has bytes", request.label);
            return Err(Error::invalid(Operation::Alloc, reason));
        }
        if !align.is_power_of_two() || align > self.max_align {
            let reason =
                format!("alignment {align} is not a power of two up to {}", self.max_align);
            return Err(Error::invalid(Operation::Alloc, reason));
        }
        byte_len(count, width).map(|_| request)
    }

    /// A stream may be waiting for what the host does after this call, so it is waited for only when
    /// the heap cannot grow, and dropped blocks could make the room. Even that wait has a bound.
    fn place(&mut self, round: Round, asked: usize, align: usize) -> Result<Range<usize>> {
        let bytes = asked.next_multiple_of(GRAIN);
        if let Some(block) = self.take(bytes, align) {
            return Ok(block);
        }
        let growth = bytes.max(round.world.backend.heap().granularity());
        let after = round.world.reclaim_timeout;
        let briefly = &mut std::iter::repeat(Wait::Briefly { since: Instant::now(), growth });
        let patiently: &mut dyn Iterator<Item = Wait> = &mut spells(after).map(Wait::Spell);
        for waits in [briefly, patiently] {
            if let Some(block) = self.reuse(round, waits, bytes, align)? {
                return Ok(block);
            }
            let mut headroom = agree_on_headroom(round)?;
            headroom.bytes = self.grow(round, bytes + (align - GRAIN), headroom.bytes)?;
            if let Some(block) = self.take(bytes, align) {
                return Ok(block);
            }
            if !self.fits_without_dropped(round, bytes, align, headroom)? {
                let (limit, setting) = self.limit(headroom);
                return Err(Error::OutOfMemory {
                    asked,
                    in_use: self.usage.in_use,
                    limit,
                    setting,
                });
            }
        }
        Err(Error::StillBusy { wanted: format!("{asked} bytes of symmetric memory"), after })
    }

    /// Whether a gap would open if only the blocks that some PE has a handle on were in use.
    fn fits_without_dropped(
        &self,
        round: Round,
        bytes: usize,
        align: usize,
        headroom: Room,
    ) -> Result<bool> {
        let limit = self.limit(headroom).0;
        if bytes > limit {
            return Ok(false);
        }
        let (mut free, dropped) = (self.free.clone(), self.reclaimer.dropped_everywhere(round)?);
        if dropped.is_empty() {
            return Ok(false);
        }
        dropped.into_iter().for_each(|block| free.give(block));
        if let Some(last) = self.segments.last()
            && round.world.backend.heap().is_contiguous()
        {
            free.give(last.end..last.end.saturating_add(limit - self.usage.reserved));
        }
        Ok(free.take(bytes, align).is_some())
    }

    fn take(&mut self, bytes: usize, align: usize) -> Option<Range<usize>> {
        self.free.take(bytes, align).inspect(|_| self.usage.in_use += bytes)
    }

    /// Looks for a gap among the dropped blocks, for as long as `waits` allow on any PE.
    fn reuse(
        &mut self,
        round: Round,
        waits: impl Iterator<Item = Wait>,
        bytes: usize,
        align: usize,
    ) -> Result<Option<Range<usize>>> {
        for wait in waits {
            let tries_again = self.reclaimer.search(round, wait)?;
            let all = round.gather(&[[self.reclaimer.news(), tries_again.into()]])?;
            self.reclaim(round, all.iter().map(|&[news, _]| news))?;
            let block = self.take(bytes, align);
            if block.is_some() || all.iter().all(|&[_, tries_again]| tries_again == 0) {
                return Ok(block);
            }
            std::thread::sleep(POLL);
        }
        Ok(None)
    }

    /// The most that the heap can hold, and the setting that says so.
    fn limit(&self, headroom: Room) -> (usize, Option<&'static str>) {
        let by_backend = self.usage.reserved.saturating_add(headroom.bytes);
        match self.usage.capacity {
            Some(capacity) if capacity <= by_backend => (capacity, Some("SHMEM_SYMMETRIC_SIZE")),
            _ => (by_backend, headroom.limit),
        }
    }

    /// Tries to make a gap of `bytes`. Gives back `headroom`, or zero if that has proved untrue.
    fn grow(&mut self, round: Round, bytes: usize, headroom: usize) -> Result<usize> {
        let heap = round.world.backend.heap();
        let allowed = self.usage.capacity.map(|capacity| capacity - self.usage.reserved);
        let last = self.segments.last().filter(|_| heap.is_contiguous());
        let tail = last.map_or(0, |last| self.free.length_before(last.end));
        let needed = bytes.saturating_sub(tail);
        let most = allowed.map_or(headroom, |allowed| allowed.min(headroom));
        if needed > most {
            return Ok(headroom);
        }
        let wanted = match allowed {
            // Separate segments could not serve one allocation of the whole capacity.
            Some(allowed) if !heap.is_contiguous() && allowed == most => allowed,
            _ => needed.next_multiple_of(heap.granularity().next_multiple_of(GRAIN)).min(most),
        };
        // SAFETY: every PE works `wanted` out from the same agreed numbers.
        let Some(start) = round.world.escalate(unsafe { heap.grow(wanted) })? else { return Ok(0) };
        match self.segments.last_mut() {
            Some(last) if last.end == start => last.end += wanted,
            _ => self.segments.push(start..start + wanted),
        }
        self.usage.reserved += wanted;
        self.free.give(start..start + wanted);
        Ok(headroom)
    }

    /// Returns only once every PE has zeroed its copy, so that no early put is wiped.
    fn zero(&mut self, round: Round, block: Range<usize>, asked: usize) -> Result<()> {
        // SAFETY: the block came from the free list, which holds only the heap's segments.
        let prepared = unsafe { round.world.backend.heap().prepare(block.clone(), round.site) };
        let backed = match round.world.escalate(prepared) {
            Err(Error::OutOfMemory { .. }) => 0,
            other => other.map(|()| 1)?,
        };
        if round.least(backed)? == 0 {
            self.release(round, block);
            // The heap had room but no memory behind it, so only what is in use is known to fit.
            let in_use = self.usage.in_use;
            return Err(Error::OutOfMemory { asked, in_use, limit: in_use, setting: None });
        }
        Ok(())
    }

    /// Frees `block`, if every PE has its `last_handle`.
    pub fn free(
        &mut self,
        round: Round,
        block: Option<Range<usize>>,
        last_handle: Option<Lease>,
    ) -> Result<()> {
        let held = last_handle.is_none();
        if let Some(lease) = last_handle.filter(|_| block.is_some()) {
            match lease.drain(round.site)? {
                None => self.reclaimer.await_exports(round)?,
                retired => self.reclaimer.note_retired(retired),
            }
        }
        round.agree_to_release("buffer", block.as_ref().map(|block| block.start), held)?;
        if let Some(block) = block {
            self.usage.in_use -= block.len();
            self.freed.insert(block.start);
        }
        let news = round.gather(&[self.reclaimer.news()])?;
        self.reclaim(round, news.into_iter())
    }

    /// Frees the blocks that every PE has now retired, given how many each has to announce.
    fn reclaim(&mut self, round: Round, news: impl Iterator<Item = usize>) -> Result<()> {
        for block in self.reclaimer.announce(round, news)? {
            self.release(round, block);
        }
        Ok(())
    }

    fn release(&mut self, round: Round, block: Range<usize>) {
        round.world.backend.heap().release(block.clone());
        if !self.freed.remove(&block.start) {
            self.usage.in_use -= block.len();
        }
        self.free.give(block);
    }
}

/// The bytes in `count` elements of `size`, if one allocation can have that many.
pub(crate) fn byte_len(count: usize, size: usize) -> Result<usize> {
    let bytes = count.checked_mul(size).filter(|&bytes| bytes <= isize::MAX as usize);
    bytes.ok_or(Error::Overflow { count, size })
}
