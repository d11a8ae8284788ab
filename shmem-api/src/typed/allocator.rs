//! The protocol by which all PEs allocate the same block, and agree on which blocks to reuse.

use std::collections::BTreeMap;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::free_list::FreeList;
use super::lease::{Patience, Resource, retire};
use super::world::{World, disagreement};
use crate::backend::{Place, Site};
use crate::support::digest;
use crate::{Error, Operation, Result, Team};

/// Every block starts at a multiple of this, and is a multiple of it long.
pub(crate) const GRAIN: usize = 256;

/// How much symmetric memory each PE has and uses, in bytes. It is the same on all PEs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeapUsage {
    /// Allocated, in blocks of 256 bytes. A dropped buffer counts until the next allocation after
    /// every PE has dropped it.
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
    retired: u64,
    /// Whether a dropped block would retire once the whole device has been idle.
    unsettled: u64,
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

/// One host collective on the world, which is all that the protocol needs.
#[derive(Clone, Copy)]
pub(crate) struct Round<'a> {
    pub world: &'a World,
    pub team: &'a dyn Team,
    pub operation: Operation,
    pub site: Site,
}

impl Round<'_> {
    pub fn gather<T: Pod>(&self, mine: &[T]) -> Result<Vec<T>> {
        self.world.gather(self.team, self.operation, mine, self.site)
    }

    pub fn least(&self, mine: usize) -> Result<usize> {
        Ok(self.gather(&[mine])?.into_iter().fold(mine, usize::min))
    }

    /// Agrees that every member gave up the last handle to the same thing, which `id` names.
    pub fn agree_to_release(
        &self,
        what: &'static str,
        id: Option<usize>,
        held: bool,
    ) -> Result<()> {
        let all = self.gather(&[[id.map_or(0, |id| id + 1), usize::from(held)]])?;
        if all.iter().any(|other| other[0] != all[0][0]) {
            let calls = all.iter().map(|&[id, _]| match id {
                0 => format!("gave an empty or refused {what}"),
                id => format!("gave the {what} at {:#x}", id - 1),
            });
            return Err(disagreement(self.operation, self.team, calls));
        }
        let holders = self.team.members().iter().zip(&all).filter(|(_, [_, held])| *held != 0);
        let pes: Vec<_> = holders.map(|(&pe, _)| pe).collect();
        if pes.is_empty() { Ok(()) } else { Err(Error::StillHeld { what, pes }) }
    }
}

pub(crate) struct Allocator {
    free: FreeList,
    /// Blocks that this PE is done with, and others perhaps not: their ends by their starts.
    retired: BTreeMap<usize, usize>,
    usage: HeapUsage,
    /// Where the last segment ends.
    end: usize,
    /// The largest alignment that the heap's base has on every PE.
    max_align: usize,
}

impl Allocator {
    pub fn new(limit: Option<usize>, max_align: usize) -> Self {
        let capacity = limit.map(|limit| limit.min(isize::MAX as usize).next_multiple_of(GRAIN));
        let usage = HeapUsage { in_use: 0, reserved: 0, capacity };
        Self { free: FreeList::default(), retired: BTreeMap::new(), usage, end: 0, max_align }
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
        self.retire(round, Patience::Skip)?;
        let mut mine = Bid { retired: self.retired.len() as u64, ..Bid::zeroed() };
        mine.unsettled = round.world.has_unsettled_exports().into();
        if let Ok(request) = &request {
            let shown = &request.label.as_bytes()[request.label.len().saturating_sub(48)..];
            mine.label[..shown.len()].copy_from_slice(shown);
            mine.kind = digest((request.label, request.width, request.align, request.largest)) | 1;
            (mine.count, mine.align) = (request.count as u64, request.align as u64);
            (mine.largest, mine.has_values) = (request.largest.into(), has_values.into());
        }
        let bids = round.gather(&[mine])?;
        let request = request?;
        if bids
            .iter()
            .any(|bid| bid.kind != mine.kind || bid.count != mine.count && !request.largest)
        {
            let in_alignment = bids.iter().any(|bid| bid.kind != 0 && bid.align != mine.align);
            let calls = bids.iter().map(|bid| bid.describe(in_alignment));
            return Err(disagreement(Operation::Alloc, round.team, calls));
        }
        self.reclaim(round, bids.iter().map(|bid| bid.retired as usize))?;

        let count = bids.iter().fold(0, |count, bid| bid.count.max(count)) as usize;
        if count == 0 {
            return Ok(Grant { block: 0..0, count, is_to_be_filled: false });
        }
        let is_unsettled = bids.iter().any(|bid| bid.unsettled != 0);
        let asked = count * request.width;
        let block = self.place(round, asked, request.align.max(GRAIN), is_unsettled)?;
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
        match count.checked_mul(width) {
            Some(bytes) if bytes <= isize::MAX as usize => Ok(request),
            _ => Err(Error::Overflow { count, size: width }),
        }
    }

    fn place(
        &mut self,
        round: Round,
        asked: usize,
        align: usize,
        is_unsettled: bool,
    ) -> Result<Range<usize>> {
        let bytes = asked.next_multiple_of(GRAIN);
        let mut headroom = 0;
        for last_try in [false, true] {
            if last_try {
                self.retire(round, Patience::Wait)?;
                self.agree_on_retired(round)?;
            }
            let mut block = self.free.take(bytes, align);
            // Waiting for the whole device is put off until the alternative, growing, may do so too.
            if block.is_none() && is_unsettled && !last_try {
                round.world.settle_exports()?;
                self.retire(round, Patience::Skip)?;
                self.agree_on_retired(round)?;
                block = self.free.take(bytes, align);
            }
            if block.is_none() {
                headroom = round.least(round.world.backend.heap().headroom())? / GRAIN * GRAIN;
                headroom = self.grow(round, bytes + (align - GRAIN), headroom)?;
                block = self.free.take(bytes, align);
            }
            if let Some(block) = block {
                self.usage.in_use += bytes;
                return Ok(block);
            }
        }
        Err(self.out_of_memory(asked, headroom))
    }

    fn out_of_memory(&self, asked: usize, headroom: usize) -> Error {
        let HeapUsage { in_use, reserved, capacity } = self.usage;
        let by_memory = reserved.saturating_add(headroom);
        let by_setting = capacity.filter(|&capacity| capacity <= by_memory);
        let limit = by_setting.unwrap_or(by_memory);
        let setting = by_setting.map(|_| "SHMEM_SYMMETRIC_SIZE");
        Error::OutOfMemory { asked, in_use, limit, setting }
    }

    /// Tries to make a gap of `bytes`. Gives back `headroom`, or zero if that has proved untrue.
    fn grow(&mut self, round: Round, bytes: usize, headroom: usize) -> Result<usize> {
        let heap = round.world.backend.heap();
        let allowed = self.usage.capacity.map(|capacity| capacity - self.usage.reserved);
        let tail = if heap.is_contiguous() { self.free.length_before(self.end) } else { 0 };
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
        self.end = start + wanted;
        self.usage.reserved += wanted;
        self.free.give(start..self.end);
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

    /// Frees the block that this PE has just let go of, if every PE has.
    pub fn free(&mut self, round: Round, start: Option<usize>, held: bool) -> Result<()> {
        let this_block = |resource: &Resource| matches!(resource, Resource::Block(block) if Some(block.start) == start);
        if start.is_some() {
            round.world.settle_exports()?;
        }
        self.note_retired(retire(&round.world.dropped, this_block, Patience::Wait, round.site)?);
        round.agree_to_release("buffer", start, held)?;
        self.agree_on_retired(round)
    }

    fn retire(&mut self, round: Round, patience: Patience) -> Result<()> {
        let is_block = |resource: &Resource| matches!(resource, Resource::Block(_));
        self.note_retired(retire(&round.world.dropped, is_block, patience, round.site)?);
        Ok(())
    }

    fn note_retired(&mut self, resources: Vec<Resource>) {
        for resource in resources {
            if let Resource::Block(block) = resource {
                self.retired.insert(block.start, block.end);
            }
        }
    }

    fn agree_on_retired(&mut self, round: Round) -> Result<()> {
        let counts = round.gather(&[self.retired.len()])?;
        self.reclaim(round, counts.into_iter())
    }

    /// Frees the blocks that every PE has retired, given how many each has.
    fn reclaim(&mut self, round: Round, counts: impl Iterator<Item = usize> + Clone) -> Result<()> {
        let (Some(1..), Some(longest)) = (counts.clone().min(), counts.max()) else {
            return Ok(());
        };
        let mut mine: Vec<usize> = self.retired.keys().copied().collect();
        mine.resize(longest, usize::MAX);
        let all = round.gather(&mine)?;
        for start in mine {
            if all.chunks(longest).all(|theirs| theirs.binary_search(&start).is_ok())
                && let Some(end) = self.retired.remove(&start)
            {
                self.release(round, start..end);
            }
        }
        Ok(())
    }

    fn release(&mut self, round: Round, block: Range<usize>) {
        round.world.backend.heap().release(block.clone());
        self.usage.in_use -= block.len();
        self.free.give(block);
    }
}
