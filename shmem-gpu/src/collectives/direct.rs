//! Launching a collective that is one kernel over peer pointers.

use bytemuck::Zeroable;
use shmem_api::Result;
use shmem_api::backend::{Collective, CollectiveKind, Norm, Sizes};
use shmem_api::internal::with_placement;

use super::algorithm::{CallArgs, Entry, Kind, Method, Request};
use super::algorithms::PLAN;
use super::norm::NormArgs;
use super::operator::Operator;
use super::sizes::SizesArgs;
use super::source::Variant;
use crate::device::{Context, TeamState};
use crate::kernels::KernelTable;
use crate::topology::MAX_MEMBERS;
use crate::vendor::{RawKernel, RawStream};

/// Beyond this many bytes, one block makes a handshake first, whose 2 µs no longer count. The grid then
/// starts only when all members are there.
const HANDSHAKE_FIRST_BEYOND: usize = 128 << 20;
/// One block in this many stays for a late member. That leaves room for the 32 queues that CUDA can have.
const BLOCKS_PER_KEEPER: usize = 32;

/// How long a whole grid waits for a late member: eight times what its keepers would need to do all the
/// work, so that dismissing the others adds at most an eighth to the wait.
#[inline]
fn linger_nanos(bytes: usize, blocks: usize, keepers: usize) -> u64 {
    const NANOS_PER_BLOCK: usize = 2000;
    const BYTES_PER_NANO: usize = 32;
    const LONGEST: u64 = 10_000_000;
    let alone = (blocks * NANOS_PER_BLOCK + bytes / BYTES_PER_NANO) / keepers;
    (8 * alone as u64).min(LONGEST)
}

/// A collective whose memory has addresses.
pub(super) struct Resolved<'a> {
    pub call: &'a Collective,
    pub request: Request,
    pub dst: usize,
    pub src: usize,
    pub norm: NormArgs,
    /// What `norm` was made from.
    pub rows: Option<&'a Norm>,
    /// Those that an all-to-all-v sends and receives.
    pub counts: (usize, usize),
    /// These take their place, if the host knows them.
    pub sizes: Option<&'a Sizes>,
}

/// A kernel, and one for each size of team that has its own.
struct Instances {
    variant: Variant,
    general: RawKernel,
    tuned: Vec<(usize, RawKernel)>,
}

pub(super) struct Direct {
    /// By the row of the plan.
    rows: Vec<Vec<Instances>>,
    handshake: RawKernel,
}

impl Direct {
    pub fn find(table: &KernelTable) -> Self {
        let kernel = |entry, variant: Variant| match entry {
            Entry::Kernel(name) => {
                Instances { variant, general: table.get(name), tuned: Vec::new() }
            }
            Entry::Template(template) => {
                let name = |size| variant.instance(template, size).0;
                let tuned = (2..=MAX_MEMBERS).filter(|&size| table.has(&name(Some(size))));
                let tuned = tuned.map(|size| (size, table.get(&name(Some(size))))).collect();
                Instances { variant, general: table.get(&name(None)), tuned }
            }
        };
        let rows = PLAN.iter().map(|(algorithm, _)| match algorithm.method {
            Method::Direct { entry, .. } => {
                Variant::all(algorithm.kinds).map(|variant| kernel(entry, variant)).collect()
            }
            Method::Exchange { .. } => Vec::new(),
        });
        Self { rows: rows.collect(), handshake: table.get("barrier") }
    }

    /// `row` is a direct one. `counted_in` is the address of the team's `Turns`, or zero.
    pub unsafe fn launch(
        &self,
        context: &Context,
        team: &TeamState,
        (&Resolved { call, ref request, dst, src, ref norm, counts, sizes, .. }, row): (
            &Resolved,
            usize,
        ),
        counted_in: usize,
        on: RawStream,
    ) -> Result<()> {
        let Method::Direct { grid, max_threads, .. } = PLAN[row].0.method else {
            unreachable!("the caller has looked")
        };
        let (size, piece) = (request.team.size, request.piece);
        let has_pieces = request.scatters() || request.kind == Kind::AllGather;
        let alignment = dst | src | norm.alignment() | if has_pieces { piece } else { 0 };
        let mut args = CallArgs {
            own_base: context.base,
            src,
            dst,
            piece,
            part: if request.scatters() { piece } else { 0 },
            channel: team.scratch.channel.start as u32,
            inbox: team.scratch.work.start as u32,
            ring: team.scratch.ring().start as u32,
            inbox_units: request.team.inbox_units as u32,
            rank: team.rank as u32,
            size: size as u32,
            kind: request.kind as u32,
            in_place: request.in_place.into(),
            mixes: request.mixes.into(),
            slot: team.slot as u32,
            signature: call.signature,
            keepers: (request.team.max_blocks / BLOCKS_PER_KEEPER).max(1) as u32,
            ..CallArgs::zeroed()
        };
        if request.kind == Kind::Norm {
            args.norm = *norm;
        }
        let bases = team.bases.as_ref().expect("the plan has seen that the members are mapped");
        args.bases[..size].copy_from_slice(&bases[..size]);
        let (bytes, mut reduction) = (if has_pieces { piece * size } else { piece }, None);
        if let CollectiveKind::AllToAllV { capacity, .. } = call.kind {
            ((args.send_counts, args.recv_counts), args.width) = (counts, call.width);
            (args.src_capacity, args.dst_capacity) = (call.count, capacity);
        } else if bytes > HANDSHAKE_FIRST_BEYOND {
            // SAFETY: it touches only the team's channel.
            unsafe {
                start(
                    context,
                    self.handshake,
                    (1, request.team.least_threads()),
                    0,
                    &mut args,
                    None,
                    on,
                )
            }?;
        }
        if let CollectiveKind::Broadcast(root) = call.kind {
            args.origin = root as u32;
        } else if let (
            CollectiveKind::AllReduce(op) | CollectiveKind::ReduceScatter(op),
            Some(dtype),
        ) = (call.kind, call.dtype)
        {
            (args.reduces, reduction) = (Operator::new(dtype, op, size), Some((dtype, op)));
        }
        let (blocks, threads) = grid(request, &mut args);
        let blocks = blocks.clamp(1, request.team.max_blocks);
        let grid = (blocks, threads.max(request.team.least_threads()).min(max_threads));
        if request.mixes && args.is_symmetric != 0 {
            // In place, one of the two lies at another offset on each member.
            let (dst, src) = (dst - context.base, src - context.base);
            let whole = if request.kind == Kind::ReduceScatter { src } else { dst };
            let placement = if request.in_place { [whole, 0] } else { [dst, src] };
            args.signature = with_placement(call.signature, placement.map(|offset| offset as u64));
        }
        args.counted_in = counted_in;
        let variant = Variant::of(reduction, request.kind == Kind::Norm, alignment % 16 == 0);
        let Instances { general, tuned, .. } = (self.rows[row].iter())
            .find(|instances| instances.variant == variant)
            .expect("each variant has one");
        let kernel = tuned.iter().find(|it| it.0 == size).map_or(*general, |it| it.1);
        let sizes = (request.kind == Kind::AllToAllV).then(|| {
            Box::new(sizes.map_or_else(SizesArgs::zeroed, |sizes| SizesArgs::new(sizes, 0)))
        });
        // SAFETY: a kernel touches a peer's buffers only once it has seen the same signature there, and an
        // all-to-all-v checks the counts against the capacities.
        unsafe { start(context, kernel, grid, bytes, &mut args, sizes.as_deref(), on) }
    }
}

/// # Safety
/// `args` describes a checked collective, for this kernel. `sizes` follow them if it is an all-to-all-v.
#[inline(always)]
unsafe fn start(
    context: &Context,
    kernel: RawKernel,
    (blocks, threads): (usize, usize),
    bytes: usize,
    args: &mut CallArgs,
    sizes: Option<&SizesArgs>,
    on: RawStream,
) -> Result<()> {
    let nanos = linger_nanos(bytes, blocks, args.keepers as usize);
    args.linger = nanos * context.driver.facts().clock_hz / 1_000_000_000;
    let blocks = blocks as u32;
    let threads = threads.next_multiple_of(64) as u32;
    let args = bytemuck::bytes_of(args);
    let longer = sizes.map(|sizes| [args, bytemuck::bytes_of(sizes)].concat());
    let stamp = context.stamp(on);
    let parameters = [longer.as_deref().unwrap_or(args), bytemuck::bytes_of(&stamp)];
    // SAFETY: the caller vouches for the argument, and these kernels wait for the one before them.
    unsafe { context.driver.launch_overlapping(kernel, blocks, threads, parameters, on) }
}
