//! From a stream's operation to the algorithm that the plan names.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use shmem_api::Result;
use shmem_api::backend::{self, Collective, CollectiveKind, Op};

use super::algorithm::{Kind, Method, Request};
use super::algorithms::{PLAN, plan};
use super::direct::Direct;
use super::exchange::Exchange;
use super::turns::{Turn, TurnOrder};
use crate::device::{Context, TeamState};
use crate::kernels::KernelTable;
use crate::one_sided::OneSided;
use crate::vendor::RawStream;

pub(crate) struct Collectives {
    context: Arc<Context>,
    one_sided: Arc<OneSided>,
    pub turns: TurnOrder,
    basic: KernelTable,
    direct: Option<Direct>,
    linked: Option<KernelTable>,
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
            forced,
            has_run_forced: false.into(),
        }
    }

    /// The name of the forced algorithm, if no collective suited it.
    pub fn unused_algorithm(&self) -> Option<&'static str> {
        self.forced.filter(|_| !self.has_run_forced.load(Relaxed)).map(|row| PLAN[row].0.name)
    }

    #[inline]
    pub fn request(&self, team: &TeamState, kind: Kind, piece: usize, in_place: bool) -> Request {
        Request {
            kind,
            piece,
            in_place,
            size: team.members.len(),
            is_direct: team.bases.is_some(),
            scratch: team.scratch.work.len(),
            fences: self.context.topology().maps_other_gpus,
            is_linked: self.linked.is_some(),
            vendor: team.vendor.map(|vendor| vendor.limits),
        }
    }

    pub unsafe fn submit_in_turn(&self, op: &Op, turn: backend::Turn, on: RawStream) -> Result<()> {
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
                self.turns.follow_in_capture(turn.team, on)?;
            }
            let queued = match *op {
                Op::Collective(ref call) => self.collective(&team, call, args, on),
                Op::Copy { dst, src, bytes, .. } => self
                    .context
                    .copy_ends(dst, src)
                    .and_then(|(dst, src)| self.turns.copy(dst, src, bytes, args, on)),
                _ => Err(self.context.unsupported(op.operation(), "it is no part of a collective")),
            };
            // A turn that stayed open would make the next one look like an overlap.
            if queued.is_err() {
                self.turns.mark(Turn { closes: 1, ..args.end() }, on)?;
            }
            match (turn.closes || queued.is_err(), turn.is_captured) {
                (true, true) => self.turns.note_captured(turn.team, on)?,
                (true, false) => team.turns.store(team.turns.load(Relaxed) + 1, Relaxed),
                (false, _) => {}
            }
            queued
        }
    }

    /// If it fails, it has opened the turn if it was to, and has not closed it.
    unsafe fn collective(
        &self,
        team: &TeamState,
        call: &Collective,
        turn: Turn,
        on: RawStream,
    ) -> Result<()> {
        let (context, operation) = (&*self.context, call.kind.operation());
        let request =
            Kind::of(call.kind).map(|kind| self.request(team, kind, call.piece(), call.in_place));
        let planned = request.and_then(|request| Some((request, plan(&request, self.forced)?)));
        // SAFETY: the caller's promise is the same.
        unsafe {
            let open = || self.turns.mark(turn.start(), on);
            let Some((ref request, row)) = planned else {
                open()?;
                request.map(|_| self.one_sided.linked(operation)).transpose()?;
                return Err(context.unsupported(operation, "it has no algorithm for it"));
            };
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
                    let launch = |counted_in| {
                        direct.launch(context, team, (call, request, row), counted_in, on)
                    };
                    if turn.opens != 0 && turn.closes != 0 {
                        return launch(turn.turns * turn.is_counted)
                            .or_else(|error| open().and(Err(error)));
                    }
                    open().and_then(|()| launch(0))?;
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
                        signature: call.signature,
                        turn: turn.start(),
                        handshakes: Cell::new(0),
                    };
                    queue(&exchange, call)?;
                }
            }
            self.turns.mark(turn.end(), on)
        }
    }
}
