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
    /// Volatile and relaxed accesses, which are atomic with both kinds.
    FlagRead(u8),
    FlagWrite(u8),
}

impl Mode {
    pub fn writes(self) -> bool {
        !matches!(self, Self::Read | Self::AtomicRead(_) | Self::FlagRead(_))
    }

    /// One bit, for its kind of atomic and its width. A plain access has every bit.
    fn bit(self) -> u16 {
        match self {
            Self::Read | Self::Write => u16::MAX,
            Self::AtomicRead(width) | Self::AtomicWrite(width) => u16::from(width),
            Self::DeviceAtomic(width) => u16::from(width) << 4,
            Self::FlagRead(width) | Self::FlagWrite(width) => u16::from(width) << 8,
        }
    }

    pub fn is_atomic(self) -> bool {
        self.bit() != u16::MAX
    }

    /// Whether it is atomic together with each of the modes that have these bits.
    fn is_atomic_with(self, bits: u16) -> bool {
        let partners = match self {
            Self::Read | Self::Write => 0,
            Self::AtomicRead(width) | Self::AtomicWrite(width) => u16::from(width) * 0x101,
            Self::DeviceAtomic(width) => u16::from(width) * 0x110,
            Self::FlagRead(width) | Self::FlagWrite(width) => u16::from(width) * 0x111,
        };
        bits & !partners == 0
    }

    fn conflicts_with(self, other: Self) -> bool {
        (self.writes() || other.writes()) && !self.is_atomic_with(other.bit())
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
    /// Whether it is a stream's plain store, where `owner` has the memory.
    pub fn stores_to_a_peer(&self, owner: Option<usize>) -> bool {
        let is_store = self.mode == Mode::Write && self.point.landing.is_none();
        is_store && self.call.stream.is_some() && owner.is_some_and(|pe| pe != self.call.pe)
    }

    /// A read that lasts until a landing outlives the actor's later ones.
    fn reader(&self) -> (u32, Mode, bool) {
        (self.point.epoch.actor, self.mode, self.point.landing.is_some())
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
    later_reads: BTreeMap<(u32, Mode, bool), usize>,
    /// The bits of the modes of `reads`.
    read_bits: u16,
    /// Atomic writes, oldest first. Those of one actor need not be ordered, so there can be many.
    updates: Vec<Access>,
    /// The bits of the modes of `updates`.
    update_bits: u16,
    prune_at: usize,
}

impl Cell {
    fn own_read(&self, access: &Access) -> Option<usize> {
        let mut first = self.reads.iter().take(FEW_READS);
        let found = first.position(|read| read.reader() == access.reader());
        found.or_else(|| self.later_reads.get(&access.reader()).copied())
    }

    fn conflict(&self, access: &Access, order: &Order) -> Option<Access> {
        let may_race = access.mode.writes() && !access.mode.is_atomic_with(self.read_bits);
        let reads = if may_race { &self.reads[..] } else { &[] };
        let updates = if access.mode.is_atomic_with(self.update_bits) {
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
        self.read_bits |= access.mode.bit();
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
            Mode::Read | Mode::AtomicRead(_) | Mode::FlagRead(_) => self.add_read(access),
            Mode::AtomicWrite(_) | Mode::DeviceAtomic(_) | Mode::FlagWrite(_) => {
                if self.updates.len() >= self.prune_at {
                    // Whatever races with an update that precedes this one races with this one too.
                    self.updates.retain(|earlier| {
                        earlier.mode != access.mode || !order.precedes(earlier.point, access.point)
                    });
                    self.prune_at = 2 * self.updates.len() + 4;
                }
                self.updates.push(*access);
                self.update_bits |= access.mode.bit();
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
