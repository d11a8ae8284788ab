//! Where the teams' scratch lies in the heap.

use std::ops::Range;

use super::messages::MAILBOX_BYTES;
use crate::backend::Scope;
use crate::internal::SyncArea;

/// The built-in teams and the first few others have room to move data at full speed.
const ROOMY_SLOTS: usize = Scope::SLOTS + 8;

/// One team's scratch.
#[derive(Clone)]
pub(super) struct Slot {
    /// The offset and capacity of the hosts' sync area, through which their data passes.
    pub host_sync: (usize, usize),
    pub stream_sync: (usize, usize),
    /// It holds at least the longest row of a norm.
    pub staging: Range<usize>,
    pub mailboxes: usize,
    /// A word that counts the syncs that kernels have entered.
    pub kernel_syncs: usize,
}

/// `count` slots, one after the other from `start`, each with its end.
pub(super) fn slots(
    start: usize,
    count: usize,
    n_pes: usize,
) -> impl Iterator<Item = (Slot, usize)> {
    (0..count).scan(start, move |end, index| {
        let mut take = |bytes: usize| std::mem::replace(end, *end + bytes.next_multiple_of(256));
        let (on_host, on_stream, staging) = match index < ROOMY_SLOTS {
            true => (64 << 10, SyncArea::CAPACITY, 256 << 10),
            false => (SyncArea::LEAST_CAPACITY, SyncArea::LEAST_CAPACITY, 64 << 10),
        };
        let [host_sync, stream_sync] =
            [on_host, on_stream].map(|capacity| (take(SyncArea::bytes(capacity)), capacity));
        let (start, mailboxes) = (take(staging), take(n_pes * MAILBOX_BYTES));
        let (staging, kernel_syncs) = (start..start + staging, take(8));
        Some((Slot { host_sync, stream_sync, staging, mailboxes, kernel_syncs }, *end))
    })
}
