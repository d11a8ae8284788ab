//! Collectives in two levels: our kernel within each host, and along the rails between hosts.
//!
//! Whatever carries the bytes, the kernel does all arithmetic: in rank order within a host, and then host by host.
//! So the bits depend on neither the carrier nor the size.

mod steps;
#[cfg(test)]
mod tests;

use std::ops::Range;

use bytemuck::Zeroable;
use shmem_api::backend::{Collective, CollectiveKind, Norm, Place};
use shmem_api::{DType, Result};

use self::steps::{Carrier, Crossing, Steps, Work};
use crate::collectives::algorithm::{Algorithm, Kind, Method, kernel_file};
use crate::collectives::exchange::{Exchange, TeamArgs};
use crate::collectives::norm::NormAloneArgs;
use crate::collectives::operator::Operator;
use crate::collectives::turns::Turn;
use crate::device::Spread;
use crate::hosts::Hosts;
use crate::kernels::{THREADS, shared_structs};
use crate::layout::{Slot, WORK_PER_MEMBER};
use crate::vendor::nccl::Transfer;

/// A driver queues about a thousand launches, and then blocks the host.
const MOST_LAUNCHES: usize = 256;
/// Before, between and after a step's crossings.
const PHASES: usize = 3;

pub(super) const TWO_LEVEL: Algorithm = Algorithm {
    name: "two-level",
    kinds: Kind::FIXED,
    can_run: |_| true,
    method: Method::Exchange {
        source: |_| {
            Crossing::cpp() + &Steps::cpp() + &TwoLevelArgs::cpp() + kernel_file!("two_level.cu")
        },
        is_linked: false,
        queue,
    },
};

shared_structs!(TwoLevelArgs {
    team: TeamArgs as "TeamArgs", src, dst, piece, scratch,
    /// The phases to run, counted through all steps.
    first_phase, end_phase,
    /// Where a broadcast's root is.
    root_host, root_local,
    /// From this member's heap to each neighbour's.
    offsets as "const u64*", arrivals as "u64*",
    /// A word of host memory that is to say when NCCL's turn began.
    handed_over as "u64*",
    reduces: Operator as "Operator", turn: Turn as "Turn", steps: Steps as "Steps",
});

/// How many launches a collective takes, with its handshakes.
fn launches(steps: &Steps, carrier: Carrier) -> usize {
    match carrier {
        Carrier::Kernel => 2,
        Carrier::Nccl | Carrier::Puts => 3 + 2 * steps.count() * steps.crossings().count(),
    }
}

/// `parts` such pieces of work make one call.
fn plan(work: &Work, parts: usize, has_nccl: bool, reaches_all: bool) -> (Steps, Carrier) {
    let by = |carrier| (Steps::new(work, carrier), carrier);
    let fits = |(steps, carrier): &(Steps, Carrier)| {
        !reaches_all || parts * launches(steps, *carrier) <= MOST_LAUNCHES
    };
    (has_nccl.then(|| by(Carrier::Nccl)).filter(fits))
        .unwrap_or_else(|| by(if reaches_all { Carrier::Kernel } else { Carrier::Puts }))
}

/// The scratch for steps, up to `limit`, and the most blocks.
fn room_in(scratch: &Slot, hosts: &Hosts, limit: usize) -> (Range<usize>, usize) {
    // An all-to-all-v writes to the start of the work area before its handshake.
    let start = scratch.work.start + (WORK_PER_MEMBER * hosts.ranks.len()).next_multiple_of(128);
    (start..limit, scratch.arrivals.len() / (8 * (hosts.widest + hosts.count())))
}

/// An all-reduce, or the like, within a call.
struct Part {
    dst: usize,
    src: usize,
    piece: usize,
    /// The end of the scratch that it may use.
    limit: usize,
    /// How many the call has.
    among: usize,
    is_last_launch: bool,
}

unsafe fn queue(exchange: &Exchange, call: &Collective) -> Result<()> {
    let Exchange { team, resolved, .. } = *exchange;
    // On the vendor's teams the typed layer stages through the ring.
    let limit = if team.vendor.is_some() { team.scratch.work.end } else { team.scratch.ring().end };
    let (dst, src, piece) = (resolved.dst, resolved.src, call.piece());
    let whole = Part { dst, src, piece, limit, among: 1, is_last_launch: true };
    // SAFETY: the caller's promise is the same.
    unsafe {
        if piece == 0 {
            return exchange.closing(|turn| exchange.begin(turn));
        }
        exchange.begin(Turn::zeroed())?;
        match resolved.rows {
            Some(norm) => normalise(exchange, norm, Part { is_last_launch: false, ..whole }),
            None => run(exchange, &whole),
        }
    }
}

/// The sums wait in the destination. One of FP8 is too short, so they pass through the ring.
unsafe fn normalise(exchange: &Exchange, norm: &Norm, whole: Part) -> Result<()> {
    let Exchange { context, team, .. } = *exchange;
    let (ring, row) = (team.scratch.ring(), norm.row_bytes());
    let (sums, most, limit) = match norm.fp8 {
        Some(_) => (context.base + ring.start, ring.len() / row * row, ring.start),
        None => (whole.dst, whole.piece, whole.limit),
    };
    for done in (0..whole.piece).step_by(most) {
        let (piece, among) = (most.min(whole.piece - done), whole.piece.div_ceil(most));
        let (norm, dst) = norm.skip_rows(done / row, Place::Private { address: whole.dst });
        let sums_there = (Place::Private { address: sums }, piece / row);
        let args = NormAloneArgs::new(context, &norm, dst, sums_there)?;
        // SAFETY: the rows lie within the call's buffers, and their sums fit where they go.
        unsafe {
            if done > 0 {
                exchange.handshake()?;
            }
            run(
                exchange,
                &Part { dst: sums, src: whole.src + done, piece, limit, among, ..whole },
            )?;
            exchange.launch("norm", args.threads(), &args)?;
        }
    }
    Ok(())
}

/// A handshake has shown that every member's scratch is free.
unsafe fn run(exchange: &Exchange, part: &Part) -> Result<()> {
    let Exchange { context, team, resolved, .. } = *exchange;
    let (call, Spread { hosts, rail }) = (resolved.call, exchange.spread());
    let (size, (host, local)) = (team.members.len(), hosts.places[team.rank]);
    let ((root_host, root_local), reduces) = match (call.kind, call.dtype) {
        (CollectiveKind::Broadcast(root), _) => (hosts.places[root], None),
        (CollectiveKind::AllReduce(op) | CollectiveKind::ReduceScatter(op), Some(dtype)) => {
            ((0, 0), Some(Operator::new(dtype, op, size)))
        }
        _ => ((0, 0), None),
    };
    let (room, most_blocks) = room_in(&team.scratch, hosts, part.limit);
    let work = Work {
        kind: Kind::of(call.kind).expect("the plan has seen it"),
        piece: part.piece,
        is_half: reduces.is_some() && matches!(call.dtype, Some(DType::F16 | DType::Bf16)),
        root: root_host,
        hosts,
        room: room.len(),
        blocks: context.topology().max_blocks.min(most_blocks),
    };
    let nccl = exchange.nccl.zip(rail.as_ref());
    let (steps, carrier) = plan(&work, part.among, nccl.is_some(), exchange.reaches_all());
    let nccl = nccl.filter(|_| carrier == Carrier::Nccl && local < hosts.rails);
    let mut args = TwoLevelArgs {
        team: exchange.team_args(),
        src: part.src,
        dst: part.dst,
        piece: part.piece,
        scratch: context.base + room.start,
        root_host,
        root_local,
        offsets: context.base + team.scratch.hosts + 8 * (hosts.starts.len() + size),
        arrivals: context.base + team.scratch.arrivals.start,
        handed_over: nccl.map_or(0, |(nccl, rail)| nccl.clock_of(rail)),
        reduces: reduces.unwrap_or(Operator::zeroed()),
        steps,
        ..TwoLevelArgs::zeroed()
    };
    let threads =
        if steps.blocks == 1 { steps.threads.min(THREADS) } else { steps.blocks * THREADS };
    let scratch = args.scratch;
    let mut launch_until = |end_phase, turn| {
        (args.first_phase, args.end_phase, args.turn) = (args.end_phase, end_phase, turn);
        // SAFETY: the steps fit the scratch, and the kernel stays within each side's pieces.
        unsafe { exchange.launch("two_level", threads, &args) }
    };
    for step in (0..steps.count()).take_while(|_| carrier != Carrier::Kernel) {
        for (phase, crossing) in steps.crossings().enumerate() {
            launch_until(PHASES * step + phase + 1, Turn::zeroed())?;
            let between = |ends| steps.transfer((step, crossing), hosts, local, ends);
            let others = (host + 1..hosts.count()).chain(0..host).filter(|_| local < hosts.rails);
            let sent = others.clone().filter_map(|to| Some((to, between((host, to))?)));
            // SAFETY: each transfer lies within the scratch, on both members.
            unsafe {
                if carrier == Carrier::Puts {
                    for (to, (src, dst, bytes)) in sent {
                        let pe = team.members[hosts.on(to)[local]];
                        exchange.library.put(
                            scratch + dst,
                            scratch + src,
                            bytes,
                            pe,
                            exchange.on,
                        )?;
                    }
                    exchange.library.quiet(exchange.on)?;
                    exchange.handshake()?;
                } else if let Some((nccl, rail)) = nccl {
                    let transfer = |is_send, host: usize, at, bytes| Transfer {
                        is_send,
                        peer: rail.ranks[host],
                        address: scratch + at,
                        bytes,
                    };
                    let sends = sent.map(|(to, (src, _, bytes))| transfer(true, to, src, bytes));
                    let receives = others.filter_map(|from| {
                        between((from, host))
                            .map(|(_, dst, bytes)| transfer(false, from, dst, bytes))
                    });
                    nccl.carry(rail, sends.chain(receives), exchange.on)?;
                }
            }
        }
    }
    let mut last_launch = |turn| launch_until(PHASES * steps.count(), turn);
    match (carrier, part.is_last_launch) {
        (Carrier::Kernel | Carrier::Puts, true) => exchange.closing(last_launch),
        (Carrier::Kernel | Carrier::Puts, false) => last_launch(Turn::zeroed()),
        // NCCL sends a failed member's stale scratch all the same. Such a member then misses this handshake.
        // SAFETY: the caller's promise is the same.
        (Carrier::Nccl, is_last) => last_launch(Turn::zeroed()).and_then(|()| unsafe {
            if is_last { exchange.last_handshake() } else { exchange.handshake() }
        }),
    }
}
