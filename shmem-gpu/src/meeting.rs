//! How the members of a team meet where they are not all mapped.
//!
//! Each puts its signature, tagged with an epoch, into a row of every other's inbox, and a kernel of ours
//! waits for all the rows. So the wait has a deadline, and shows who is missing or differs.
//!
//! A graph replays its puts to the same addresses, so the host picks the inbox: a collective's meetings
//! take the two in turn, and it ends with the second or with a vendor's barrier. No member can then
//! overwrite a row that another has yet to read.

use std::cell::Cell;

use bytemuck::Zeroable;
use shmem_api::Result;
use shmem_api::backend::Signature;

use crate::args::{AnnounceArgs, MeetArgs, SIGNATURE_WORDS, THREADS, TurnArgs};
use crate::gpu::Gpu;
use crate::layout::Inbox;
use crate::team::TeamState;
use crate::{Library, RawStream};

/// The meetings of one collective, on one stream.
pub(crate) struct Meetings<'a> {
    gpu: &'a Gpu,
    library: &'a dyn Library,
    state: &'a TeamState,
    on: RawStream,
    signature: Signature,
    held: Cell<usize>,
}

impl<'a> Meetings<'a> {
    pub fn new(
        gpu: &'a Gpu,
        library: &'a dyn Library,
        state: &'a TeamState,
        signature: Signature,
        on: RawStream,
    ) -> Self {
        Self { gpu, library, state, on, signature, held: Cell::new(0) }
    }

    /// Queues a meeting. It completes no put.
    ///
    /// # Safety
    /// The stream and the team are live.
    pub unsafe fn meet(&self) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.meet_in(TurnArgs::zeroed()) }
    }

    /// The same, which also opens `turn` if that says so.
    ///
    /// # Safety
    /// As for [`meet`](Self::meet).
    pub unsafe fn meet_in(&self, turn: TurnArgs) -> Result<()> {
        let Self { gpu, library, state, on, signature, .. } = *self;
        let TeamState { rank, slot, ref members, ref scratch, .. } = *state;
        let Inbox { epoch, rows } = scratch.inboxes[self.held.replace(self.held.get() + 1) % 2];
        let (control, size, bytes) = (gpu.base, members.len(), size_of::<Signature>());
        let (epoch, rows) = (control + epoch, control + rows);
        let args = MeetArgs { control, epoch, rows, slot, rank, size, signature, turn };
        let (row, words) = (rows + rank * bytes, size * SIGNATURE_WORDS);
        // SAFETY: the inbox has a row for each member, and the slot lists them.
        unsafe {
            gpu.launch(gpu.basic.sign, 1, &args, on)?;
            if let Some(linked) = gpu.linked_if_any() {
                let members = control + scratch.members;
                let args = AnnounceArgs { control, row, members, rank, size };
                gpu.launch(linked.announce, words, &args, on)?;
            } else {
                state
                    .others()
                    .try_for_each(|other| library.put(row, row, bytes, members[other], on))?;
            }
            gpu.launch(gpu.basic.verify, words.min(THREADS), &args, on)
        }
    }

    /// Queues the one or two meetings that end the collective.
    ///
    /// # Safety
    /// As for [`meet`](Self::meet).
    pub unsafe fn leave(&self) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            (0..2 - self.held.get() % 2).try_for_each(|_| self.meet())?;
            self.gpu.acquire_from_network(self.on)
        }
    }
}
