//! Sends and receives: one kernel for a batch, whose protocol `messages.cu` has.

mod tables;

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
use tables::Tables;

/// As many as fit a kernel's argument. A longer batch is read from host memory.
const INLINE_MESSAGES: usize = 128;
/// A thread serves one route, so a batch with more gets further blocks.
const ROUTES_PER_BLOCK: usize = THREADS;
/// With blocks of this size and an eighth of the multiprocessors for each kernel, all 32 queues can wait at once.
const THREADS: usize = 256;
const MULTIPROCESSORS_PER_STRIPE: usize = 8;

/// A message's link, address and envelope. From the lowest bit, a link says whether the memory is in this PE's heap,
/// whether it is a send, and the peer's team rank. Its high half is the index of the route's next entry, or zero.
type Entry = [u64; 3];

shared_structs! {
    MessagesArgs {
        control as "Control*", members as "const u64*",
        /// Heap offsets.
        mailboxes, claims, buffers, timeout_offset,
        slot, rank, stripes, routes,
        /// If it is not null, it takes the place of `entries`.
        table as "u64*",
        entries: [Entry; INLINE_MESSAGES],
    }
}

/// The linked kernel also serves peers that are not mapped.
pub(crate) fn source(is_linked: bool) -> String {
    let name = if is_linked { "linked_messages" } else { "messages" };
    defines([
        ("REACHES_UNMAPPED", is_linked.into()),
        ("ROUTES_PER_BLOCK", ROUTES_PER_BLOCK),
        ("MESSAGE_CHUNK", MESSAGE_CHUNK),
        ("OUTBOUND_BUFFERS", OUTBOUND_BUFFERS),
        ("INBOUND_BUFFERS", INBOUND_BUFFERS),
        ("MAILBOX_BYTES", MAILBOX_BYTES),
        ("ENVELOPE_SIZE_BITS", ENVELOPE_SIZE_BITS as usize),
    ]) + &MessagesArgs::cpp()
        + include_str!("messages.cu")
        + &format!("KERNEL({name}, MessagesArgs, a) {{ pass_messages(a), return_table(a); }}\n")
}

pub(crate) struct Messages {
    one_sided: Arc<OneSided>,
    mapped: RawKernel,
    linked: Option<RawKernel>,
    tables: Tables,
}

impl Messages {
    pub fn new(
        one_sided: Arc<OneSided>,
        basic: &KernelTable,
        linked: Option<&KernelTable>,
    ) -> Self {
        let linked = linked.map(|linked| linked.get("linked_messages"));
        Self { one_sided, mapped: basic.get("messages"), linked, tables: Tables::default() }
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
        let chunks = batch.iter().map(|message| message.envelope.bytes().div_ceil(MESSAGE_CHUNK));
        let busy_stripes = chunks.fold(1, usize::max).min(stripes);
        let mut long = Vec::new();
        args.routes = match batch.len() <= INLINE_MESSAGES {
            true => link(context, batch, &mut args.entries)?,
            false => {
                long.resize(batch.len(), Entry::default());
                link(context, batch, &mut long)?
            }
        };
        let blocks = busy_stripes * args.routes.div_ceil(ROUTES_PER_BLOCK);
        let mut launch = |table| {
            args.table = table;
            let stamp = context.stamp(on);
            let parameters = [bytes_of(&args), bytes_of(&stamp)];
            // SAFETY: the memory is allocated, and a peer's is read only where the peer offers it.
            unsafe { context.driver.launch(kernel, blocks as u32, THREADS as u32, parameters, on) }
        };
        if long.is_empty() {
            return launch(0);
        }
        // SAFETY: the stream is live, and the grid has that size.
        unsafe { self.tables.lend(&*context.driver, (blocks, long.as_flattened()), on, launch) }
    }
}

/// Writes the entries, with each route's first before all others, and counts the routes.
fn link(context: &Context, batch: &[Message], entries: &mut [Entry]) -> Result<usize> {
    let routes = || batch.chunk_by(|one, next| one.route == next.route);
    let count = routes().count();
    let mut spare = count..;
    for (mut index, messages) in routes().enumerate() {
        for (later, &Message { route, place, envelope, .. }) in
            (0..messages.len()).rev().zip(messages)
        {
            let is_own = matches!(place, Place::Heap { pe, .. } if pe == context.rank);
            let next = if later > 0 { spare.next().unwrap_or(0) } else { 0 };
            let link = next << 32
                | route.peer << 2
                | usize::from(route.is_send) << 1
                | usize::from(is_own);
            entries[index] =
                [link as u64, context.copy_ends(place, place)?.0 as u64, cast(envelope)];
            index = next;
        }
    }
    Ok(count)
}
