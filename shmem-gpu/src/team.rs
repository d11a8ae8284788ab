//! Teams: a slot of scratch memory, and the vendor's team where its collectives are needed.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use parking_lot::Mutex;
use shmem_api::backend::{Collective, CollectiveKind, Scope, Signature, Site};
use shmem_api::internal::{SyncArea, Wire, check_slot};
use shmem_api::{DType, ReduceOp, Result, Team};

use crate::args::{CollectiveArgs, TurnArgs};
use crate::gpu::Gpu;
use crate::layout::Slot;
use crate::{RawStream, RawTeam};

/// What queueing a team's collectives needs.
pub(crate) struct TeamState {
    pub members: Vec<usize>,
    pub rank: usize,
    pub slot: usize,
    pub scratch: Slot,
    /// The part of a direct collective's argument that never changes, if the team can have them.
    pub direct: Option<CollectiveArgs>,
    /// The vendor's team, if its collectives are the ones to use.
    pub vendor: Option<RawTeam>,
    /// How many turns were queued outside graphs. The typed layer lets one thread queue at a time.
    pub turns: AtomicUsize,
}

impl TeamState {
    /// The other members' team ranks, counting from this one, so that not all of them queue at one peer.
    pub fn others(&self) -> impl Iterator<Item = usize> {
        (self.rank + 1..self.members.len()).chain(0..self.rank)
    }
}

impl Gpu {
    /// If it fails, it has opened the turn if it was to, and has not closed it.
    ///
    /// # Safety
    /// As for [`Gpu::submit`].
    pub unsafe fn collective(
        &self,
        team: &TeamState,
        call: &Collective,
        turn: TurnArgs,
        on: RawStream,
    ) -> Result<()> {
        // No vendor has an all-to-all-v.
        let is_uneven = matches!(call.kind, CollectiveKind::AllToAllV { .. });
        // SAFETY: the caller's promise is the same.
        unsafe {
            if call.kind == CollectiveKind::Barrier {
                self.quiet(on)?;
            }
            match (&team.direct, &self.direct) {
                (Some(args), Ok(kernels)) if is_uneven || team.vendor.is_none() => {
                    if turn.opens != 0 && turn.closes != 0 {
                        return self
                            .direct_collective(
                                kernels,
                                args,
                                call,
                                turn.turns * turn.is_counted,
                                on,
                            )
                            .or_else(|error| self.mark_turn(turn.start(), on).and(Err(error)));
                    }
                    self.mark_turn(turn.start(), on)?;
                    self.direct_collective(kernels, args, call, 0, on)?;
                }
                _ if is_uneven => {
                    self.mark_turn(turn.start(), on)?;
                    self.all_to_all_v_by_gets(team, call, on)?;
                }
                _ => {
                    let fenced = match call.kind {
                        CollectiveKind::Barrier | CollectiveKind::Sync => self.system_fence(on),
                        _ => Ok(()),
                    };
                    fenced.and(self.vendor_collective(team, call, turn.start(), on))?
                }
            }
            self.mark_turn(turn.end(), on)
        }
    }
}

pub(crate) struct GpuTeam {
    gpu: Arc<Gpu>,
    state: Arc<TeamState>,
    board: Mutex<SyncArea>,
}

impl GpuTeam {
    /// Makes the world, node and shared teams. Collective; `board` is the world's.
    pub fn builtin(gpu: &Arc<Gpu>, board: SyncArea) -> Result<[Arc<Self>; Scope::SLOTS]> {
        let (routes, everyone) = (gpu.routes(), (0..gpu.bases.len()).collect::<Vec<_>>());
        let has_vendor = routes.needs_vendor(&everyone)
            && !routes.collects_by_puts
            && gpu.library()?.has_collectives_for(&everyone);
        let vendor = has_vendor.then_some(gpu.library()?.world());
        // SAFETY: the world's slot is free, apart from the board that we are given.
        let world =
            unsafe { Self::new(gpu, Scope::World as usize, everyone, vendor, Some(board)) }?;

        let make = |scope: Scope, members_of: &dyn Fn(usize) -> Vec<usize>| {
            let mut mine = None;
            // The vendor splits the world once for each such team, with all PEs taking part.
            for (first, members) in (0..gpu.bases.len())
                .map(|pe| (pe, members_of(pe)))
                .filter(|(pe, members)| members[0] == *pe)
            {
                let stride = members.get(1).map_or(1, |second| second - first);
                if members.iter().enumerate().all(|(rank, &pe)| pe == first + rank * stride) {
                    // SAFETY: those are ranks of the world.
                    mine = unsafe { world.split_vendor(&members, first, stride) }?.or(mine);
                }
            }
            // SAFETY: each scope has a slot of its own.
            unsafe { Self::new(gpu, scope as usize, members_of(gpu.rank), mine, None) }
        };
        let node = make(Scope::Node, &|pe| routes.neighbours.node(pe))?;
        let shared = make(Scope::Shared, &|pe| routes.neighbours.shared(pe))?;
        Ok([world, node, shared])
    }

    /// # Safety
    /// The slot is free, and the members exist and include this PE.
    unsafe fn new(
        gpu: &Arc<Gpu>,
        slot: usize,
        members: Vec<usize>,
        vendor: Option<RawTeam>,
        board: Option<SyncArea>,
    ) -> Result<Arc<Self>> {
        let scratch = gpu.layout.slots[slot].clone();
        // SAFETY: all of this lies in the slot.
        let board = unsafe {
            gpu.on_lane(|stream| {
                gpu.fill(gpu.base + scratch.channel, scratch.members - scratch.channel, 0, stream)
            })?;
            gpu.post(scratch.members, bytemuck::cast_slice(&members))?;
            board.map_or_else(|| SyncArea::new(&**gpu, scratch.board), Ok)?
        };
        let rank = members.iter().position(|&pe| pe == gpu.rank).expect("only members make a team");
        let mut state =
            TeamState { members, rank, slot, scratch, direct: None, vendor, turns: 0.into() };
        state.direct = gpu.routes().can_be_direct(&state.members).then(|| gpu.direct_args(&state));
        let state = Arc::new(state);
        *gpu.teams[slot].write() = Some(state.clone());
        Ok(Arc::new(Self { gpu: gpu.clone(), state, board: Mutex::new(board) }))
    }

    pub fn gather(&self, call: &Signature, mine: &[u8], all: &mut [u8]) -> Result<()> {
        self.board.lock().exchange(&*self.gpu, self.members(), call, mine, all)
    }

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    pub fn state(&self) -> &TeamState {
        &self.state
    }
}

// SAFETY: it touches only its own slot.
unsafe impl Team for GpuTeam {
    fn members(&self) -> &[usize] {
        &self.state.members
    }

    fn staging(&self) -> Range<usize> {
        self.state.scratch.staging.clone()
    }

    unsafe fn exchange(
        &self,
        call: &Signature,
        mine: &[u8],
        all: &mut [u8],
        _: Site,
    ) -> Result<()> {
        self.gather(call, mine, all)
    }

    unsafe fn all_reduce(
        &self,
        call: &Signature,
        values: &mut [u8],
        dtype: DType,
        op: ReduceOp,
        _: Site,
    ) -> Result<()> {
        self.board.lock().all_reduce(&*self.gpu, &self.state.members, call, values, dtype, op)
    }

    unsafe fn split(
        &self,
        start: usize,
        stride: usize,
        size: usize,
        slot: usize,
    ) -> Result<Option<Arc<dyn Team>>> {
        check_slot(slot, self.gpu.teams.len())?;
        let members: Vec<_> =
            self.members()[start..].iter().copied().step_by(stride).take(size).collect();
        // SAFETY: the caller says that those ranks exist, and that the slot is free.
        unsafe {
            let vendor = self.split_vendor(&members, start, stride)?;
            if !members.contains(&self.gpu.rank) {
                return Ok(None);
            }
            Ok(Some(Self::new(&self.gpu, slot, members, vendor, None)?))
        }
    }

    unsafe fn destroy(&self) {
        if let Some(vendor) = self.state.vendor {
            self.gpu.vendor_teams.retired.lock().push((vendor, self.state.members.clone()));
        }
    }
}
