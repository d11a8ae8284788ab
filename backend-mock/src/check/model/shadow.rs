//! The accesses that a later one could still race with, kept per range and never per byte.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Call;
use super::order::{Order, Point};

/// How memory is touched. An atomic's width matters: those of different widths are not atomic together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Read,
    Write,
    AtomicRead(u8),
    AtomicWrite(u8),
    /// CUDA's `atomicAdd` and its kin, which are atomic only with each other.
    DeviceAtomic(u8),
}

impl Mode {
    pub fn writes(self) -> bool {
        matches!(self, Self::Write | Self::AtomicWrite(_) | Self::DeviceAtomic(_))
    }

    /// One bit, which is equal for accesses that are atomic together.
    pub fn atomic_width(self) -> Option<u8> {
        match self {
            Self::Read | Self::Write => None,
            Self::AtomicRead(width) | Self::AtomicWrite(width) => Some(width),
            Self::DeviceAtomic(width) => Some(width << 4),
        }
    }

    fn conflicts_with(self, other: Self) -> bool {
        let atomic = self.atomic_width().is_some() && self.atomic_width() == other.atomic_width();
        (self.writes() || other.writes()) && !atomic
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub call: Call,
    pub point: Point,
    pub mode: Mode,
    /// Rises with every access that is recorded.
    pub serial: u64,
}

impl Access {
    fn reader(&self) -> (u32, Mode) {
        (self.point.epoch.actor, self.mode)
    }
}

/// This many of a cell's reads are found by looking through them.
const FEW_READS: usize = 16;

/// An earlier access that is not ordered before a new one, and bytes that both touch.
pub struct Conflict {
    pub earlier: Access,
    pub bytes: Range<usize>,
}

/// A range whose bytes all have the same history.
#[derive(Clone, Default)]
struct Cell {
    end: usize,
    /// The last plain write. The rest came after it.
    write: Option<Access>,
    /// Each actor's last read in each mode.
    reads: Vec<Access>,
    /// Where each of those after the first few is.
    later_reads: BTreeMap<(u32, Mode), usize>,
    /// The widths among `reads`, or-ed together. A plain one sets every bit.
    read_widths: u8,
    /// Atomic writes, oldest first. Those of one actor need not be ordered, so there can be many.
    updates: Vec<Access>,
    /// The widths among `updates`, or-ed together.
    widths: u8,
    prune_at: usize,
}

impl Cell {
    fn own_read(&self, access: &Access) -> Option<usize> {
        let mut first = self.reads.iter().take(FEW_READS);
        let found = first.position(|read| read.reader() == access.reader());
        found.or_else(|| self.later_reads.get(&access.reader()).copied())
    }

    fn conflict(&self, access: &Access, order: &Order) -> Option<Access> {
        let may_race = access.mode.writes() && access.mode.atomic_width() != Some(self.read_widths);
        let reads = if may_race { &self.reads[..] } else { &[] };
        let updates = if self.updates.is_empty() || access.mode.atomic_width() == Some(self.widths)
        {
            &[]
        } else {
            // What this actor's last read was checked against needs no second look.
            let checked = self.own_read(access).map_or(0, |index| self.reads[index].serial);
            &self.updates[self.updates.partition_point(|update| update.serial < checked)..]
        };
        let races = |earlier: &&Access| {
            earlier.mode.conflicts_with(access.mode) && !order.precedes(earlier.point, access.point)
        };
        self.write.iter().chain(reads).chain(updates).find(races).copied()
    }

    fn holds(&self, serial: u64) -> bool {
        self.write.iter().chain(&self.reads).chain(&self.updates).any(|held| held.serial == serial)
    }

    fn add_read(&mut self, access: &Access) {
        self.read_widths |= access.mode.atomic_width().unwrap_or(u8::MAX);
        match self.own_read(access) {
            Some(index) => self.reads[index] = *access,
            // Most cells have one reader, and a first push would make room for four.
            None if self.reads.is_empty() => self.reads = vec![*access],
            None => {
                if self.reads.len() >= FEW_READS {
                    self.later_reads.insert(access.reader(), self.reads.len());
                }
                self.reads.push(*access);
            }
        }
    }

    fn add(&mut self, access: &Access, order: &Order) {
        match access.mode {
            Mode::Write => *self = Self { end: self.end, write: Some(*access), ..Self::default() },
            Mode::Read | Mode::AtomicRead(_) => self.add_read(access),
            Mode::AtomicWrite(_) | Mode::DeviceAtomic(_) => {
                if self.updates.len() >= self.prune_at {
                    // Whatever races with an update that precedes this one races with this one too.
                    self.updates.retain(|earlier| {
                        earlier.mode != access.mode || !order.precedes(earlier.point, access.point)
                    });
                    self.prune_at = 2 * self.updates.len() + 4;
                }
                self.updates.push(*access);
                self.widths |= access.mode.atomic_width().unwrap_or(0);
            }
        }
    }
}

/// Disjoint cells, by their starts.
#[derive(Default)]
pub struct Shadow(BTreeMap<usize, Cell>);

impl Shadow {
    /// Checks `access` against the history of `bytes`, and adds it there.
    pub fn record(
        &mut self,
        bytes: Range<usize>,
        access: &Access,
        order: &Order,
    ) -> Option<Conflict> {
        if let Some(cell) = self.0.get_mut(&bytes.start).filter(|cell| cell.end == bytes.end) {
            if let Some(earlier) = cell.conflict(access, order) {
                return Some(Conflict { earlier, bytes });
            }
            cell.add(access, order);
            return None;
        }

        self.split_around(&bytes);
        let mut cells = self.0.range(bytes.clone());
        while let Some((&start, cell)) = cells.next() {
            if let Some(earlier) = cell.conflict(access, order) {
                let mut end = cell.end;
                while let Some((_, next)) =
                    cells.next().filter(|&(&at, next)| at == end && next.holds(earlier.serial))
                {
                    end = next.end;
                }
                return Some(Conflict { earlier, bytes: start..end });
            }
        }

        if access.mode == Mode::Write {
            self.forget(bytes.clone());
        }
        let mut at = bytes.start;
        while at < bytes.end {
            let next = self.0.range(at..bytes.end).next().map_or(bytes.end, |(&start, _)| start);
            let cell = self.0.entry(at).or_insert_with(|| Cell { end: next, ..Cell::default() });
            cell.add(access, order);
            at = cell.end;
        }
        None
    }

    pub fn forget(&mut self, bytes: Range<usize>) {
        self.split_around(&bytes);
        super::remove_range(&mut self.0, bytes);
    }

    fn split_around(&mut self, bytes: &Range<usize>) {
        for at in [bytes.start, bytes.end] {
            if let Some((_, cell)) =
                self.0.range_mut(..at).next_back().filter(|(_, cell)| cell.end > at)
            {
                let rest = cell.clone();
                cell.end = at;
                self.0.insert(at, rest);
            }
        }
    }
}
