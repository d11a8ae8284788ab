//! Teams: a slot of scratch memory, and the vendor's team where its collectives are needed.

use std::array;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Zeroable;
use parking_lot::Mutex;
use shmem_api::backend::{Scope, Signature, Site};
use shmem_api::internal::{SyncArea, TeamTimeout, Wire, check_slot};
use shmem_api::{DType, ReduceOp, Result, Team};

use super::Gpu;
use crate::device::{TeamState, VendorTeam};
use crate::kernels::KernelTeam;
use crate::layout::VENDOR_TEAMS;
use crate::vendor::RawTeam;

pub(super) struct GpuTeam {
    pub gpu: Arc<Gpu>,
    pub state: Arc<TeamState>,
    sync_area: Mutex<SyncArea>,
}

impl GpuTeam {
    /// Makes the world, node and shared teams. Collective; `sync_area` is the world's.
    pub fn builtin(gpu: &Arc<Gpu>, sync_area: SyncArea) -> Result<[Arc<Self>; Scope::SLOTS]> {
        let (topology, everyone) = (gpu.context.topology(), gpu.context.everyone());
        let has_vendor = topology.needs_vendor(&everyone)
            && !topology.collects_by_puts
            && gpu.context.library()?.has_collectives_for(&everyone);
        let vendor = has_vendor.then_some(gpu.context.library()?.world());
        // SAFETY: the world's slot is free, apart from the sync area that we are given.
        let world =
            unsafe { Self::new(gpu, Scope::World as usize, everyone, vendor, Some(sync_area)) }?;

        let make = |scope: Scope, members_of: &dyn Fn(usize) -> Vec<usize>| {
            let mut mine = None;
            // The vendor splits the world once for each such team, with all PEs taking part.
            for first in (0..gpu.context.bases.len()).filter(|&pe| members_of(pe)[0] == pe) {
                let members = members_of(first);
                let stride = members.get(1).map_or(1, |second| second - first);
                if members.iter().enumerate().all(|(rank, &pe)| pe == first + rank * stride) {
                    // SAFETY: those are ranks of the world.
                    mine = unsafe { world.split_vendor(&members, first, stride) }?.or(mine);
                }
            }
            // SAFETY: each scope has a slot of its own.
            unsafe { Self::new(gpu, scope as usize, members_of(gpu.context.rank), mine, None) }
        };
        let node = make(Scope::Node, &|pe| topology.neighbours.node(pe))?;
        let shared = make(Scope::Shared, &|pe| topology.neighbours.shared(pe))?;
        Ok([world, node, shared])
    }

    /// # Safety
    /// The slot is free, and the members exist and include this PE.
    pub unsafe fn new(
        gpu: &Arc<Gpu>,
        slot: usize,
        members: Vec<usize>,
        vendor: Option<RawTeam>,
        sync_area: Option<SyncArea>,
    ) -> Result<Arc<Self>> {
        let Gpu { context, health, .. } = &**gpu;
        let (scratch, timeout) = (context.layout.slot(slot, members.len()), TeamTimeout::default());
        let (channel, (offset, capacity)) = (scratch.channel.start, scratch.sync_area);
        let rank = members.iter().position(|&pe| pe == context.rank).expect("this PE is a member");
        let (size, list) = (members.len(), context.base + scratch.members);
        let for_kernels = KernelTeam { rank, size, members: list, ..Zeroable::zeroed() };
        // SAFETY: all of this lies in the slot.
        let sync_area = unsafe {
            health.host.clear(context.base + channel, scratch.staging.start - channel)?;
            health.publish(scratch.timeout(), context.ticks(health.timeout))?;
            health.post(scratch.members, bytemuck::cast_slice(&members))?;
            health.post(scratch.kernel_team, bytemuck::bytes_of(&for_kernels))?;
            sync_area
                .map_or_else(|| SyncArea::new(&**health, offset, capacity), Ok)?
                .within(&timeout)
        };
        let base_of = |&pe: &usize| context.bases[pe].expect("a direct team's members are mapped");
        let bases = (context.topology().can_be_direct(&members))
            .then(|| array::from_fn(|rank| members.get(rank).map_or(0, base_of)));
        let gpus = &context.topology().gpus;
        let has_links = members.iter().any(|&pe| gpus[pe] != gpus[members[0]]);
        let limits = context.library()?.limits(members.len());
        let vendor = vendor.map(|raw| VendorTeam { raw, limits });
        let state = Arc::new(TeamState {
            members,
            rank,
            slot,
            scratch,
            bases,
            has_links,
            vendor,
            timeout,
            turns: 0.into(),
        });
        context.teams.insert(state.clone());
        Ok(Arc::new(Self { gpu: gpu.clone(), state, sync_area: Mutex::new(sync_area) }))
    }

    pub fn gather(&self, call: &Signature, mine: &[u8], all: &mut [u8]) -> Result<()> {
        self.sync_area.lock().exchange(&*self.gpu.health, self.members(), call, mine, all)
    }
}

// SAFETY: it touches only its own slot.
unsafe impl Team for GpuTeam {
    fn members(&self) -> &[usize] {
        &self.state.members
    }

    fn set_timeout(&self, timeout: Duration) -> Result<()> {
        let Gpu { context, health, .. } = &*self.gpu;
        self.state.timeout.set(timeout);
        // SAFETY: the word lies in the slot.
        unsafe { health.publish(self.state.scratch.timeout(), context.ticks(timeout)) }
    }

    fn staging(&self) -> Range<usize> {
        let scratch = &self.state.scratch;
        let start =
            if self.takes_any_memory() { scratch.ring().end } else { scratch.staging.start };
        start..scratch.staging.end
    }

    fn takes_any_memory(&self) -> bool {
        self.state.bases.is_some() && self.state.vendor.is_none()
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
        self.sync_area.lock().all_reduce(&*self.gpu.health, self.members(), call, values, dtype, op)
    }

    unsafe fn split(
        &self,
        start: usize,
        stride: usize,
        size: usize,
        slot: usize,
    ) -> Result<Option<Arc<dyn Team>>> {
        check_slot(slot, self.gpu.context.layout.slots.len())?;
        let members: Vec<_> =
            self.members()[start..].iter().copied().step_by(stride).take(size).collect();
        // SAFETY: the caller says that those ranks exist, and that the slot is free.
        unsafe {
            let vendor = match slot < Scope::SLOTS + VENDOR_TEAMS {
                true => self.split_vendor(&members, start, stride)?,
                false => None,
            };
            if !members.contains(&self.gpu.context.rank) {
                return Ok(None);
            }
            Ok(Some(Self::new(&self.gpu, slot, members, vendor, None)?))
        }
    }

    unsafe fn destroy(&self) {
        if let Some(vendor) = self.state.vendor {
            self.gpu.vendor_teams.retired.lock().push((vendor.raw, self.state.members.clone()));
        }
    }
}
