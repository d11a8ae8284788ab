//! Sends and receives: one kernel for a batch, whose protocol `messages.cu` has.

use std::sync::Arc;

use bytemuck::{Zeroable, bytes_of, cast};
use shmem_api::Result;
use shmem_api::backend::{Message, Place};
use shmem_api::internal::ENVELOPE_SIZE_BITS;

use crate::device::Context;
use crate::kernels::{KernelTable, defines, shared_structs};
use crate::layout::{INBOUND_BUFFERS, MAILBOX_BYTES, MESSAGE_CHUNK, OUTBOUND_BUFFERS};
use crate::one_sided::OneSided;
use crate::vendor::{RawKernel, RawStream};

/// As many as fit a kernel's argument. A longer batch takes several kernels, which cannot deadlock with its peers'
/// batches, because all members sort their messages alike.
const MOST_MESSAGES: usize = 128;
/// With blocks of this size and an eighth of the multiprocessors for each kernel, all 32 queues can wait at once.
const THREADS: u32 = 256;
const MULTIPROCESSORS_PER_STRIPE: usize = 8;

shared_structs! {
    MessagesArgs {
        control as "Control*", members as "const u64*",
        /// Heap offsets.
        mailboxes, claims, buffers, timeout_offset,
        slot, rank, stripes, count,
        /// The peer's team rank, above a bit for a send, above one for memory in this PE's heap.
        routes: [usize; MOST_MESSAGES],
        addresses: [usize; MOST_MESSAGES], envelopes: [u64; MOST_MESSAGES],
    }
}

/// The linked kernel also serves peers that are not mapped.
pub(crate) fn source(is_linked: bool) -> String {
    let name = if is_linked { "linked_messages" } else { "messages" };
    defines([
        ("REACHES_UNMAPPED", is_linked.into()),
        ("MOST_MESSAGES", MOST_MESSAGES),
        ("MESSAGE_CHUNK", MESSAGE_CHUNK),
        ("OUTBOUND_BUFFERS", OUTBOUND_BUFFERS),
        ("INBOUND_BUFFERS", INBOUND_BUFFERS),
        ("MAILBOX_BYTES", MAILBOX_BYTES),
        ("ENVELOPE_SIZE_BITS", ENVELOPE_SIZE_BITS as usize),
    ]) + &MessagesArgs::cpp()
        + include_str!("messages.cu")
        + &format!("KERNEL anyshmem_{name}(const MessagesArgs a) {{ pass_messages(a); }}\n")
}

pub(crate) struct Messages {
    one_sided: Arc<OneSided>,
    mapped: RawKernel,
    linked: Option<RawKernel>,
}

impl Messages {
    pub fn new(
        one_sided: Arc<OneSided>,
        basic: &KernelTable,
        linked: Option<&KernelTable>,
    ) -> Self {
        let linked = linked.map(|linked| linked.get("linked_messages"));
        Self { one_sided, mapped: basic.get("messages"), linked }
    }

    /// # Safety
    /// As for [`Stream::submit_messages`](shmem_api::Stream::submit_messages), and the stream is live.
    pub unsafe fn submit(&self, slot: usize, batch: &[Message], on: RawStream) -> Result<()> {
        let context: &Context = &self.one_sided.context;
        let team = context.teams.get(slot)?;
        let is_mapped =
            |message: &Message| context.bases[team.members[message.route.peer]].is_some();
        let kernel = match batch.iter().all(is_mapped) {
            true => self.mapped,
            false => self
                .one_sided
                .linked(Message::operation(batch))
                .map(|_| self.linked.expect("it is in that module"))?,
        };
        let room = context.topology().max_blocks / MULTIPROCESSORS_PER_STRIPE;
        let stripes = team.scratch.most_stripes(team.members.len()).min(room).max(1);
        let mut args = MessagesArgs {
            control: context.base,
            members: context.base + team.scratch.members,
            mailboxes: team.scratch.mailboxes.start,
            claims: context.layout.claims.start,
            buffers: context.layout.buffers,
            timeout_offset: team.scratch.timeout(),
            slot,
            rank: team.rank,
            stripes,
            ..MessagesArgs::zeroed()
        };
        for part in batch.chunks(MOST_MESSAGES) {
            args.count = part.len();
            for (index, &Message { route, place, envelope, .. }) in part.iter().enumerate() {
                let is_own = matches!(place, Place::Heap { pe, .. } if pe == context.rank);
                args.routes[index] =
                    route.peer << 2 | usize::from(route.is_send) << 1 | usize::from(is_own);
                (args.addresses[index], args.envelopes[index]) =
                    (context.copy_ends(place, place)?.0, cast(envelope));
            }
            let chunks =
                part.iter().map(|message| message.envelope.bytes().div_ceil(MESSAGE_CHUNK));
            let blocks = chunks.fold(1, usize::max).min(stripes) as u32;
            // SAFETY: the memory is allocated, and a peer's is read only where the peer offers it.
            unsafe { context.driver.launch(kernel, blocks, THREADS, bytes_of(&args), on) }?;
        }
        Ok(())
    }
}
