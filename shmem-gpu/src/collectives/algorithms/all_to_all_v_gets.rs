//! All-to-all-v on a team that is not all mapped. No vendor has one, so it is made of gets.

use shmem_api::Result;
use shmem_api::backend::{Collective, CollectiveKind};

use crate::collectives::algorithm::{Algorithm, Kind, Method, kernel_file};
use crate::collectives::exchange::Exchange;
use crate::kernels::{THREADS, defines, shared_structs};

/// What one block gets at a time.
const FETCH_BYTES: usize = 64 << 10;

pub(super) const ALL_TO_ALL_V_GETS: Algorithm = Algorithm {
    name: "all-to-all-v-gets",
    kinds: &[Kind::AllToAllV],
    can_run: |_| true,
    method: Method::Exchange {
        source: || {
            defines([("FETCH_BYTES", FETCH_BYTES)])
                + &UnevenArgs::cpp()
                + kernel_file!("all_to_all_v_gets.cu")
        },
        is_linked: true,
        queue,
    },
};

shared_structs! {
    UnevenArgs {
        control as "Control*", parts as "struct Part*", members as "const u64*", slot, rank, size, dst, src,
        width, send_counts as "const u64*", recv_counts as "u64*", src_capacity, dst_capacity,
    }
}

unsafe fn queue(exchange: &Exchange, call: &Collective) -> Result<()> {
    let Exchange { context, team, .. } = *exchange;
    let CollectiveKind::AllToAllV { send_counts, recv_counts, capacity, .. } = call.kind else {
        return Err(context.unsupported(call.kind.operation(), "it is no all-to-all-v"));
    };
    let (base, size) = (context.base, team.members.len());
    let args = UnevenArgs {
        control: base,
        parts: base + team.scratch.work.start,
        members: base + team.scratch.members,
        slot: team.slot,
        rank: team.rank,
        size,
        dst: base + call.dst,
        src: base + call.src,
        width: call.width,
        send_counts: base + send_counts,
        recv_counts: base + recv_counts,
        src_capacity: call.count,
        dst_capacity: capacity,
    };
    let blocks = (capacity * call.width).div_ceil(FETCH_BYTES).max(size);
    // SAFETY: the work area holds a `Part` for each member, and the kernels check the counts against
    // the capacities. The last handshake keeps the source in place until all have fetched from it.
    unsafe {
        exchange.launch("plan_sends", 1, &args).and(exchange.handshake())?;
        exchange.launch("plan_receives", size.min(THREADS), &args)?;
        exchange.launch("fetch_parts", blocks * THREADS, &args)?;
        exchange.last_handshakes()
    }
}
