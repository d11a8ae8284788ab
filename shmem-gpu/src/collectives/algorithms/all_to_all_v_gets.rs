//! All-to-all-v on a team that is not all mapped. No vendor has one, so it is made of gets.

use bytemuck::Zeroable;
use shmem_api::Result;
use shmem_api::backend::{Collective, CollectiveKind};

use crate::collectives::algorithm::{Algorithm, Kind, Method, kernel_file};
use crate::collectives::exchange::{Exchange, TeamArgs};
use crate::collectives::sizes::SizesArgs;
use crate::collectives::turns::Turn;
use crate::kernels::{THREADS, defines, shared_structs};
use crate::layout::WORK_PER_MEMBER;
use crate::topology::MAX_MEMBERS;

/// What one block gets at a time.
const FETCH_BYTES: usize = 64 << 10;

pub(super) const ALL_TO_ALL_V_GETS: Algorithm = Algorithm {
    name: "all-to-all-v-gets",
    kinds: &[Kind::AllToAllV],
    can_run: |_| true,
    method: Method::Exchange {
        source: |is_linked| {
            if !is_linked {
                return String::new();
            }
            defines([("FETCH_BYTES", FETCH_BYTES), ("WORK_PER_MEMBER", WORK_PER_MEMBER)])
                + &UnevenArgs::cpp()
                + &SizesArgs::cpp()
                + &NoteSizesArgs::cpp()
                + kernel_file!("all_to_all_v_gets.cu")
        },
        is_linked: true,
        queue,
    },
};

shared_structs! {
    UnevenArgs {
        team: TeamArgs as "TeamArgs", parts as "struct Part*", dst, src,
        width, send_counts as "const u64*", recv_counts as "u64*", src_capacity, dst_capacity,
        are_known, is_shared,
        /// The ring's address, and the size of a block's two slots there.
        ring, relayed,
    }
    NoteSizesArgs { parts as "struct Part*", first, count, sizes: SizesArgs as "SizesArgs" }
}

unsafe fn queue(exchange: &Exchange, call: &Collective) -> Result<()> {
    let Exchange { context, team, resolved, .. } = *exchange;
    let CollectiveKind::AllToAllV { capacity, .. } = call.kind else {
        return Err(context.unsupported(call.kind.operation(), "it is no all-to-all-v"));
    };
    let (base, size) = (context.base, team.members.len());
    let ring = team.scratch.ring();
    let relays = (ring.len() / (2 * FETCH_BYTES)).clamp(1, size);
    let args = UnevenArgs {
        team: exchange.team_args(),
        parts: base + team.scratch.work.start,
        dst: resolved.dst,
        src: resolved.src,
        width: call.width,
        send_counts: resolved.counts.0,
        recv_counts: resolved.counts.1,
        src_capacity: call.count,
        dst_capacity: capacity,
        are_known: resolved.sizes.is_some().into(),
        is_shared: resolved.sizes.is_some_and(|sizes| sizes.is_shared).into(),
        ring: base + ring.start,
        relayed: ring.len() / (2 * relays) / 256 * 256,
    };
    let blocks = (capacity * call.width).div_ceil(FETCH_BYTES).max(size);
    // SAFETY: the work area holds a `Part` for each member, and the kernels check the counts against
    // the capacities. The last handshake keeps the source in place until all have fetched from it.
    unsafe {
        let noted = resolved.sizes.map_or(Ok(()), |sizes| {
            (0..size).step_by(MAX_MEMBERS).try_for_each(|first| {
                let (count, sizes) = (MAX_MEMBERS.min(size - first), SizesArgs::new(sizes, first));
                exchange.launch(
                    "note_sizes",
                    count,
                    &NoteSizesArgs { parts: args.parts, first, count, sizes },
                )
            })
        });
        noted
            .and_then(|()| exchange.launch("plan_sends", 1, &args))
            .and(exchange.begin(Turn::zeroed()))?;
        exchange.launch("plan_receives", size.min(THREADS), &args)?;
        if resolved.request.mixes {
            // It shows that all counts fit. A relay waits for its readers itself.
            exchange.handshake()?;
            return exchange.launch("relay_parts", relays * THREADS, &args);
        }
        exchange.launch("fetch_parts", blocks * THREADS, &args)?;
        exchange.last_handshake()
    }
}
