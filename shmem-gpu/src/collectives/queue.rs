//! From a stream's operation to the algorithm that the plan names.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytemuck::Zeroable;
use shmem_api::Result;
use shmem_api::backend::{self, AnyCollective, Collective, CollectiveKind, Norm, Op, Parts, Place};

use super::algorithm::{Kind, Method, Request, TeamFacts};
use super::algorithms::{PLAN, plan};
use super::direct::{Direct, Resolved};
use super::exchange::Exchange;
use super::nccl::Communicators;
use super::norm::{NormAloneArgs, NormArgs};
use super::turns::{Turn, TurnOrder};
use crate::device::{Context, TeamState};
use crate::kernels::KernelTable;
use crate::layout::CHANNEL_BYTES;
use crate::one_sided::OneSided;
use crate::vendor::RawStream;

pub(crate) struct Collectives {
    context: Arc<Context>,
    one_sided: Arc<OneSided>,
    pub turns: TurnOrder,
    basic: KernelTable,
    direct: Option<Direct>,
    linked: Option<KernelTable>,
    nccl: Option<Arc<Communicators>>,
    /// The row of the plan that `SHMEM_ALGORITHM` names.
    forced: Option<usize>,
    has_run_forced: AtomicBool,
}

impl Collectives {
    pub fn new(
        one_sided: Arc<OneSided>,
        basic: KernelTable,
        direct: Option<KernelTable>,
        linked: Option<KernelTable>,
        nccl: Option<Arc<Communicators>>,
        forced: Option<usize>,
    ) -> Self {
        let context = one_sided.context.clone();
        let (turns, direct) =
            (TurnOrder::new(context.clone(), &basic), direct.as_ref().map(Direct::find));
        Self {
            context,
            one_sided,
            turns,
            basic,
            direct,
            linked,
            nccl,
            forced,
            has_run_forced: false.into(),
        }
    }

    /// Releases NCCL, once the world has ended.
    pub fn close(&self) {
        self.nccl.iter().for_each(|nccl| nccl.close());
    }

    /// The name of the forced algorithm, if no collective suited it.
    pub fn unused_algorithm(&self) -> Option<&'static str> {
        self.forced.filter(|_| !self.has_run_forced.load(Relaxed)).map(|row| PLAN[row].0.name)
    }

    #[inline]
    pub fn facts(&self, team: &TeamState) -> TeamFacts {
        let topology = self.context.topology();
        TeamFacts {
            size: team.members.len(),
            is_direct: team.bases.is_some(),
            has_links: team.has_links,
            fences: topology.maps_other_gpus,
            is_linked: self.linked.is_some(),
            vendor: team.vendor.map(|vendor| vendor.limits),
            max_blocks: topology.max_blocks.min(team.scratch.most_blocks(team.members.len())),
            has_short_channel: team.scratch.channel.len() < CHANNEL_BYTES,
            // Each unit has two more bytes on the side.
            inbox_units: team.scratch.work.len() / (2 * (16 + 2)) / 8 * 8,
            ring_units: team.scratch.ring().len() / 16,
        }
    }

    pub unsafe fn submit_in_turn(&self, op: &Op, turn: backend::Turn, on: RawStream) -> Result<()> {
        let context = &*self.context;
        // SAFETY: the caller's promise is the same.
        unsafe {
            self.in_turn(turn, on, |team, turn| match *op {
                Op::Collective(ref call) => {
                    let resolved =
                        self.resolve(team, call, context.base + call.dst, context.base + call.src);
                    self.collective(team, &resolved, turn, on)
                }
                Op::Copy { dst, src, bytes, .. } => context
                    .copy_ends(dst, src)
                    .and_then(|(dst, src)| self.turns.copy(dst, src, bytes, turn, on)),
                _ => Err(context.unsupported(op.operation(), "it is no part of a collective")),
            })
        }
    }

    pub unsafe fn submit_any(
        &self,
        any: &AnyCollective,
        turn: backend::Turn,
        on: RawStream,
    ) -> Result<()> {
        let context = &*self.context;
        let resolve = |team: &TeamState| {
            let (dst, src) = context.copy_ends(any.dst, any.src)?;
            let mut resolved =
                self.resolve(team, &any.call, if any.discards { 0 } else { dst }, src)?;
            let is_own = |place| matches!(place, Place::Heap { pe, .. } if pe == context.rank);
            (resolved.request.is_symmetric, resolved.request.mixes) =
                (is_own(any.dst) && is_own(any.src) && !any.discards, true);
            resolved.sizes = any.sizes();
            if let Some(Parts::Counted { sent, received }) = any.parts {
                resolved.counts = context.copy_ends(sent, received)?;
            }
            if let Some(norm) = &any.norm {
                (resolved.norm, resolved.rows) = (NormArgs::new(context, norm)?, Some(norm));
                (resolved.request.kind, resolved.request.row) =
                    (Kind::Norm, resolved.norm.row as usize);
            }
            Ok(resolved)
        };
        // SAFETY: the caller's promise is the same.
        unsafe {
            self.in_turn(turn, on, |team, turn| self.collective(team, &resolve(team), turn, on))
        }
    }

    pub unsafe fn submit_norm(
        &self,
        norm: &Norm,
        dst: Place,
        sums: (Place, usize),
        turn: backend::Turn,
        on: RawStream,
    ) -> Result<()> {
        let context = &*self.context;
        // SAFETY: the caller's promise is the same, and the kernel copes with any grid.
        unsafe {
            self.in_turn(turn, on, |_, turn| {
                self.turns.mark(turn.start(), on)?;
                let args = NormAloneArgs::new(context, norm, dst, sums)?;
                context.launch(self.basic.get("norm"), args.threads(), &args, on)?;
                self.turns.mark(turn.end(), on)
            })
        }
    }

    #[inline(always)]
    fn resolve<'a>(
        &self,
        team: &TeamState,
        call: &'a Collective,
        dst: usize,
        src: usize,
    ) -> Result<Resolved<'a>> {
        let unknown =
            || self.context.unsupported(call.kind.operation(), "this version does not know it");
        let request =
            Request::new(Kind::of(call.kind).ok_or_else(unknown)?, call.piece(), self.facts(team));
        let request = Request { in_place: call.in_place, ..request };
        let counts = match call.kind {
            CollectiveKind::AllToAllV { send_counts, recv_counts, .. } => {
                (self.context.base + send_counts, self.context.base + recv_counts)
            }
            _ => (0, 0),
        };
        Ok(Resolved {
            call,
            request,
            dst,
            src,
            norm: NormArgs::zeroed(),
            rows: None,
            counts,
            sizes: None,
        })
    }

    /// If `queue` fails, it must have opened the turn if it was to, and not have closed it.
    #[inline(always)]
    unsafe fn in_turn(
        &self,
        turn: backend::Turn,
        on: RawStream,
        queue: impl FnOnce(&TeamState, Turn) -> Result<()>,
    ) -> Result<()> {
        let team = self.context.teams.get(turn.team)?;
        let args = Turn {
            turns: self.context.base + team.scratch.turns,
            slot: turn.team,
            opens: turn.opens.into(),
            closes: turn.closes.into(),
            is_counted: (!turn.is_captured).into(),
        };
        // SAFETY: the caller's promise is the same.
        unsafe {
            if turn.is_captured && turn.opens {
                self.turns.follow_in_capture((turn.team, None), on)?;
            }
            let close = || {
                if turn.is_captured {
                    return self.turns.note_captured((turn.team, None), on);
                }
                team.turns.store(team.turns.load(Relaxed) + 1, Relaxed);
                Ok(())
            };
            if let Err(error) = queue(&team, args) {
                // A turn that stayed open would make the next one look like an overlap.
                self.turns.mark(Turn { closes: 1, ..args.end() }, on)?;
                return close().and(Err(error));
            }
            if turn.closes { close() } else { Ok(()) }
        }
    }

    #[inline(always)]
    unsafe fn collective(
        &self,
        team: &TeamState,
        resolved: &Result<Resolved>,
        turn: Turn,
        on: RawStream,
    ) -> Result<()> {
        let context = &*self.context;
        // SAFETY: the caller's promise is the same.
        unsafe {
            let open = || self.turns.mark(turn.start(), on);
            let resolved @ Resolved { call, .. } = match resolved {
                Ok(resolved) => resolved,
                Err(error) => return open().and(Err(error.clone())),
            };
            let Some(row) = plan(&resolved.request, self.forced) else {
                let operation = call.signature.operation().unwrap_or(call.kind.operation());
                open()?;
                self.one_sided.linked(operation)?;
                return Err(context.unsupported(operation, "it has no algorithm for it"));
            };
            shmem_api::watch::trace::note_algorithm(PLAN[row].0.name);
            if self.forced == Some(row) {
                self.has_run_forced.store(true, Relaxed);
            }
            if call.kind == CollectiveKind::Barrier {
                self.one_sided.quiet(on)?;
            }
            match PLAN[row].0.method {
                Method::Direct { .. } => {
                    let direct =
                        self.direct.as_ref().expect("a direct team's members have the kernels");
                    let launch =
                        |counted_in| direct.launch(context, team, (resolved, row), counted_in, on);
                    if turn.opens != 0 && turn.closes != 0 {
                        if let Err(error) = launch(turn.turns * turn.is_counted) {
                            return open().and(Err(error));
                        }
                        return Ok(());
                    }
                    open().and_then(|()| launch(0))?;
                    self.turns.mark(turn.end(), on)
                }
                Method::Exchange { queue, .. } => {
                    let exchange = Exchange {
                        context,
                        one_sided: &self.one_sided,
                        library: &*context.library()?,
                        team,
                        on,
                        basic: &self.basic,
                        linked: self.linked.as_ref(),
                        nccl: self.nccl.as_deref(),
                        resolved,
                        turn: Cell::new(turn),
                        handshakes: Cell::new(0),
                    };
                    queue(&exchange, call).and(exchange.end())?;
                    self.turns.mark(exchange.turn.get().end(), on)
                }
            }
        }
    }
}
