//! Ending a run with a report before its history exhausts the process's memory.

use shmem_api::internal::Room;

use super::streams::Queued;
use super::{Call, Checked, World};

/// The system is asked how much is left each time that the model may have grown by this much.
const ASK_EVERY: usize = Room::RESERVE / 4;

/// About the most that one access or queued operation adds.
pub const PER_RECORD: usize = 1 << 10;

/// What an atomic update adds to its word's list and to its cell's.
const PER_UPDATE: usize = 160;

#[derive(Default)]
pub(super) struct Footprint {
    since_asking: usize,
    pub updates: usize,
}

impl World {
    /// Notes that `call` is about to take up to `bytes` more.
    #[inline]
    pub fn afford(&mut self, bytes: usize, call: Call) -> Checked {
        self.footprint.since_asking += bytes;
        if self.footprint.since_asking < ASK_EVERY { Ok(()) } else { self.check_room(bytes, call) }
    }

    #[cold]
    fn check_room(&mut self, bytes: usize, call: Call) -> Checked {
        self.footprint.since_asking = 0;
        let streams = self.streams.iter().map(|stream| {
            stream.queue.len() * size_of::<Queued>() + size_of_val(&stream.unsettled[..])
        });
        // PEs keep pace with each other, so all these lists can double at once.
        let lists = streams.sum::<usize>()
            + size_of_val(&self.streams[..])
            + self.order.list_bytes()
            + self.footprint.updates * PER_UPDATE;
        let (room, needed) = (Room::for_malloc(), Room::RESERVE + lists + bytes);
        if room.bytes < needed {
            Err(self.out_of_memory(call, room, needed).into())
        } else {
            Ok(())
        }
    }
}
