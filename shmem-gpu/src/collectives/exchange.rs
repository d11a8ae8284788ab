//! Collectives of several launches, for a team that has no direct ones.
//!
//! In a handshake each member writes its signature, tagged with an epoch, into a row of every other's inbox,
//! and waits for all the rows. So the wait has a deadline, and shows who is missing or differs. The two inboxes
//! take turns, so no member can overwrite a row that another has yet to read. While all is well, rows stay within
//! their host, and only a digest crosses to the others.
//!
//! Without the vendor's device calls the host queues the puts, which a graph replays to the same addresses. Each
//! collective then makes an even number of handshakes, so that the host knows whose turn it is.

use std::cell::Cell;

use bytemuck::{Pod, Zeroable, bytes_of};
use shmem_api::Result;
use shmem_api::backend::{CollectiveKind, Signature};
use shmem_api::internal::digest;

use super::direct::Resolved;
use super::nccl::Communicators;
use super::turns::Turn;
use crate::device::{Context, Spread, TeamState};
use crate::kernels::{KernelTable, SIGNATURE_WORDS, THREADS, shared_structs};
use crate::one_sided::OneSided;
use crate::vendor::{Library, RawStream};

shared_structs! {
    /// What a kernel needs to wait for a member.
    TeamArgs {
        control as "Control*", members as "const u64*", epoch as "u64*", inboxes as "u64*", slot, rank, size,
        timeout_offset,
        /// As in `Hosts`, and this member's place among them.
        starts as "const u64*", ranks as "const u64*", hosts, rails, host, local,
    }
    HandshakeArgs {
        team: TeamArgs as "TeamArgs", signature: Signature, turn: Turn as "Turn", signs, verifies, acquires,
        /// The signature in 48 bits, never zero.
        digest: u64, digests as "u64*",
    }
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
    pub(super) nccl: Option<&'a Communicators>,
    pub(super) resolved: &'a Resolved<'a>,
    /// What is left to do of it. The first handshake opens it.
    pub(super) turn: Cell<Turn>,
    pub(super) handshakes: Cell<usize>,
}

impl Exchange<'_> {
    pub fn spread(&self) -> &Spread {
        self.team.spread.as_ref().expect("a team has that or direct collectives")
    }

    /// Whether kernels reach every member by themselves.
    pub fn reaches_all(&self) -> bool {
        self.linked.is_some() || self.spread().hosts.count() == 1
    }

    pub fn team_args(&self) -> TeamArgs {
        let (control, TeamState { rank, slot, members, scratch, .. }) =
            (self.context.base, self.team);
        let (hosts, starts) = (&self.spread().hosts, control + scratch.hosts);
        let (host, local) = hosts.places[*rank];
        TeamArgs {
            control,
            members: control + scratch.members,
            epoch: control + scratch.epoch,
            inboxes: control + scratch.inboxes,
            slot: *slot,
            rank: *rank,
            size: members.len(),
            timeout_offset: scratch.timeout(),
            starts,
            ranks: starts + 8 * hosts.starts.len(),
            hosts: hosts.count(),
            rails: hosts.rails,
            host,
            local,
        }
    }

    /// Queues a kernel of the algorithm's source, by its name after `anyshmem_`.
    pub unsafe fn launch(&self, kernel: &str, threads: usize, args: &impl Pod) -> Result<()> {
        let table = self.linked.filter(|linked| linked.has(kernel)).unwrap_or(self.basic);
        // SAFETY: the caller's promise is the same.
        unsafe { self.context.launch(table.get(kernel), threads, args, self.on) }
    }

    /// Gives the collective's last launch the end of the turn, which saves a launch of its own.
    pub fn closing(&self, launch: impl FnOnce(Turn) -> Result<()>) -> Result<()> {
        if !self.reaches_all() {
            return launch(Turn::zeroed());
        }
        launch(self.turn.get().end())?;
        self.turn.set(self.turn.get().start());
        Ok(())
    }

    /// The first handshake, which shows that all have arrived and are done with their scratch.
    pub unsafe fn begin(&self, closing: Turn) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            let fenced = match self.resolved.call.kind {
                CollectiveKind::Barrier | CollectiveKind::Sync => {
                    self.one_sided.system_fence(self.on)
                }
                _ => Ok(()),
            };
            // Even after a failure, since it opens the turn.
            let closes = if fenced.is_ok() { closing.closes } else { 0 };
            fenced.and(self.shake_hands(Turn { closes, ..self.turn.get() }))
        }
    }

    /// A later one. It completes no put.
    pub unsafe fn handshake(&self) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.shake_hands(Turn::zeroed()) }
    }

    /// One that is the collective's last launch.
    pub unsafe fn last_handshake(&self) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        self.closing(|turn| unsafe { self.shake_hands(turn) })
    }

    /// Follows the algorithm, even one that failed.
    pub(super) unsafe fn end(&self) -> Result<()> {
        let is_even = self.reaches_all() || self.handshakes.get().is_multiple_of(2);
        // SAFETY: the caller's promise is the same.
        if is_even { Ok(()) } else { unsafe { self.handshake() } }
    }

    unsafe fn shake_hands(&self, turn: Turn) -> Result<()> {
        let Self { context, library, team, on, .. } = *self;
        let earlier = self.handshakes.replace(self.handshakes.get() + 1);
        let signature = self.resolved.call.signature;
        let args = HandshakeArgs {
            team: self.team_args(),
            signature,
            digest: digest(bytes_of(&signature)) >> 16 | 1,
            digests: context.base + team.scratch.digests,
            turn,
            signs: 1,
            verifies: 1,
            acquires: context.topology().has_remote_gpus.into(),
        };
        let (size, bytes) = (team.members.len(), size_of::<Signature>());
        let threads = THREADS.min(size * SIGNATURE_WORDS);
        // SAFETY: each inbox has a row for each member, and the slot lists them.
        unsafe {
            if self.reaches_all() {
                return self.launch("handshake", threads, &args);
            }
            self.launch("handshake", threads, &HandshakeArgs { verifies: 0, ..args })?;
            let row = args.team.inboxes + (earlier % 2 * size + team.rank) * bytes;
            let others = team.others().map(|other| team.members[other]);
            (others.filter(|&pe| context.bases[pe].is_none()))
                .try_for_each(|pe| library.put(row, row, bytes, pe, on))?;
            let turn = Turn::zeroed();
            self.launch("handshake", threads, &HandshakeArgs { signs: 0, turn, ..args })
        }
    }
}
