//! Operations that have yet to run, and the limit on their number.

use std::collections::VecDeque;
use std::ops::Deref;

use crate::internal::Room;

/// The most that a stream or a graph holds: about 512 MiB of plain operations.
const MOST: usize = 1 << 22;

/// The system is asked for its free memory once for each this many.
const STEP: usize = 1 << 14;

/// A queue that grows only as far as [`MOST`] and the process's memory allow.
pub(super) struct Backlog<T> {
    items: VecDeque<T>,
    allowed: usize,
}

impl<T> Default for Backlog<T> {
    fn default() -> Self {
        Self { items: VecDeque::new(), allowed: STEP }
    }
}

impl<T> Backlog<T> {
    #[inline]
    pub fn is_full(&self) -> bool {
        self.items.len() >= self.allowed
    }

    /// Makes room in a full backlog, or names the limit that forbids it.
    #[cold]
    pub fn extend(&mut self) -> Result<(), &'static str> {
        if self.allowed >= MOST {
            return Err("a queue's fixed limit");
        }
        let (room, capacity) = (Room::for_malloc(), self.items.capacity());
        let doubling = if capacity > self.allowed { 0 } else { capacity * size_of::<T>() };
        // Another thread may take the same room first.
        if room.bytes < Room::RESERVE + doubling || self.items.try_reserve(STEP).is_err() {
            return Err(room.cause());
        }
        self.allowed += STEP;
        Ok(())
    }

    #[inline]
    pub fn push(&mut self, item: T) {
        self.items.push_back(item);
    }

    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        self.items.pop_front()
    }
}

impl<T> Deref for Backlog<T> {
    type Target = VecDeque<T>;

    #[inline]
    fn deref(&self) -> &VecDeque<T> {
        &self.items
    }
}
