//! Collectives of several launches, for a team whose members are not all mapped.
//!
//! In a handshake each member puts its signature, tagged with an epoch, into a row of every other's inbox,
//! and a kernel of ours waits for all the rows. So the wait has a deadline, and shows who is missing or differs.
//!
//! A graph replays its puts to the same addresses, so the host picks the inbox: a collective's handshakes
//! take the two in turn, and it ends with the second or with a vendor's barrier. No member can then
//! overwrite a row that another has yet to read.

use std::cell::Cell;

use bytemuck::{Pod, Zeroable};
use shmem_api::Result;
use shmem_api::backend::{Collective, Signature};

use super::algorithm::Kind;
use super::direct::Resolved;
use super::turns::Turn;
use crate::device::{Context, TeamState};
use crate::kernels::{KernelTable, SIGNATURE_WORDS, THREADS, shared_structs};
use crate::layout::Inbox;
use crate::one_sided::OneSided;
use crate::vendor::{Library, RawStream};

shared_structs! {
    HandshakeArgs {
        control as "Control*", epoch as "u64*", rows as "u64*", slot, rank, size, signature: Signature,
        turn: Turn as "Turn", timeout_offset,
    }
    AnnounceArgs { control as "Control*", row as "u64*", members as "const u64*", rank, size }
}

/// One collective, on one stream.
pub(crate) struct Exchange<'a> {
    pub context: &'a Context,
    pub one_sided: &'a OneSided,
    pub library: &'a dyn Library,
    pub team: &'a TeamState,
    pub on: RawStream,
    pub(super) basic: &'a KernelTable,
    pub(super) linked: Option<&'a KernelTable>,
    pub(super) resolved: &'a Resolved<'a>,
    /// The first handshake opens it, if it says so.
    pub(super) turn: Turn,
    pub(super) handshakes: Cell<usize>,
}

impl Exchange<'_> {
    /// The kinds that [`between_barriers`](Self::between_barriers) suits.
    pub const KINDS: &'static [Kind] = &[
        Kind::Barrier,
        Kind::Broadcast,
        Kind::AllGather,
        Kind::AllToAll,
        Kind::ReduceScatter,
        Kind::AllReduce,
    ];

    /// Queues a kernel of the algorithm's source, by its name after `anyshmem_`.
    pub unsafe fn launch(&self, kernel: &str, threads: usize, args: &impl Pod) -> Result<()> {
        let table = self.linked.filter(|linked| linked.has(kernel)).unwrap_or(self.basic);
        // SAFETY: the caller's promise is the same.
        unsafe { self.context.launch(table.get(kernel), threads, args, self.on) }
    }

    /// The handshake shows that all have arrived. The barrier after the data keeps anybody's buffers from
    /// being touched once its stream has moved on.
    pub unsafe fn between_barriers(
        &self,
        call: &Collective,
        move_data: unsafe fn(&Self, &Collective) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            let is_barrier = Kind::of(call.kind) == Some(Kind::Barrier);
            let fenced = if is_barrier { self.one_sided.system_fence(self.on) } else { Ok(()) };
            // Even after a failure, since it opens the turn.
            fenced.and(self.handshake())?;
            let moved = if call.piece() > 0 { move_data(self, call) } else { Ok(()) };
            // Even after a call that the library lacks, or the next handshake could overtake this one.
            moved.and(if self.team.vendor.is_some() {
                self.barrier()
            } else {
                self.last_handshakes()
            })
        }
    }

    /// Our puts need no more than a handshake, because a quiet follows each batch of them.
    pub unsafe fn barrier(&self) -> Result<()> {
        // SAFETY: the team and the stream are live.
        unsafe {
            self.team
                .vendor
                .map_or_else(|| self.handshake(), |team| self.library.barrier(team.raw, self.on))
        }
    }

    /// It completes no put.
    pub unsafe fn handshake(&self) -> Result<()> {
        let Self { context, library, team, on, .. } = *self;
        let signature = self.resolved.call.signature;
        let TeamState { rank, slot, ref members, ref scratch, .. } = *team;
        let earlier = self.handshakes.replace(self.handshakes.get() + 1);
        let turn = if earlier == 0 { self.turn } else { Turn::zeroed() };
        let Inbox { epoch, rows } = scratch.inboxes[earlier % 2];
        let (control, size, bytes) = (context.base, members.len(), size_of::<Signature>());
        let (epoch, rows) = (control + epoch, control + rows);
        let timeout_offset = scratch.timeout();
        let args = HandshakeArgs {
            control,
            epoch,
            rows,
            slot,
            rank,
            size,
            signature,
            turn,
            timeout_offset,
        };
        let (row, words) = (rows + rank * bytes, size * SIGNATURE_WORDS);
        // SAFETY: the inbox has a row for each member, and the slot lists them.
        unsafe {
            self.launch("sign", 1, &args)?;
            if self.linked.is_some() {
                let members = control + scratch.members;
                self.launch(
                    "announce",
                    words,
                    &AnnounceArgs { control, row, members, rank, size },
                )?;
            } else {
                team.others()
                    .try_for_each(|other| library.put(row, row, bytes, members[other], on))?;
            }
            self.launch("verify", words.min(THREADS), &args)
        }
    }

    /// Queues the one or two that end the collective.
    pub unsafe fn last_handshakes(&self) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            (0..2 - self.handshakes.get() % 2).try_for_each(|_| self.handshake())?;
            self.one_sided.acquire_from_network(self.on)
        }
    }
}
