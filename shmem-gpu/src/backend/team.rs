//! Teams. One is only a slot of scratch memory, so making it never waits for the device.

use std::array;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Zeroable;
use parking_lot::Mutex;
use shmem_api::backend::{Scope, Signature, Site};
use shmem_api::internal::{Names, SyncArea, TeamTimeout, Wire, check_slot};
use shmem_api::{DType, ReduceOp, Result, Team};

use super::Gpu;
use crate::device::{Context, Rail, Spread, TeamState, VendorTeam};
use crate::hosts::Hosts;
use crate::kernels::KernelTeam;
use crate::layout::NCCL_SLOTS;
use crate::vendor::{Library, RawTeam, Strided};

pub(super) struct GpuTeam {
    pub gpu: Arc<Gpu>,
    pub state: Arc<TeamState>,
    sync_area: Mutex<SyncArea>,
}

impl GpuTeam {
    /// Makes the world, node and shared teams. Collective; `sync_area` is the world's.
    pub fn builtin(gpu: &Arc<Gpu>, sync_area: SyncArea) -> Result<[Arc<Self>; Scope::SLOTS]> {
        let (topology, everyone) = (gpu.context.topology(), gpu.context.everyone());
        let is_vendors = |members: &[usize]| -> Result<bool> {
            let is_wanted = topology.prefers_vendor && members.len() > 1;
            Ok(is_wanted && gpu.context.library()?.has_collectives_for(members))
        };
        let vendor = is_vendors(&everyone)?.then_some(gpu.context.library()?.world());
        // SAFETY: the world's slot is free, apart from the sync area that we are given.
        let world =
            unsafe { Self::new(gpu, Scope::World as usize, everyone, vendor, Some(sync_area)) }?;

        let make = |scope: Scope, name: fn(Names) -> u64| {
            let names = (0..gpu.context.bases.len()).map(|pe| name(topology.neighbours.names(pe)));
            let (teams, mut mine) = (Hosts::new(names), None);
            // The vendor splits the world once for each such team, with all PEs taking part.
            for members in (0..teams.count()).map(|index| teams.on(index)) {
                let Some((parent, ranks)) = vendor.zip(Strided::of(members)) else { continue };
                if is_vendors(members)? {
                    // SAFETY: those are ranks of the world.
                    let split =
                        move |library: &mut dyn Library| unsafe { library.split(parent, ranks) };
                    mine = gpu.health.wait_in_library("team split", split)?.or(mine);
                }
            }
            let members = teams.on(teams.places[gpu.context.rank].0).into();
            // SAFETY: each scope has a slot of its own.
            unsafe { Self::new(gpu, scope as usize, members, mine, None) }
        };
        let node = make(Scope::Node, |names| names.node)?;
        let shared = make(Scope::Shared, |names| names.mapped)?;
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
        let base_of = |&pe: &usize| context.bases[pe].expect("a neighbour is mapped");
        let bases = (context.topology().can_be_direct(&members))
            .then(|| array::from_fn(|rank| members.get(rank).map_or(0, base_of)));
        let gpus = &context.topology().gpus;
        let has_links = members.iter().any(|&pe| gpus[pe] != gpus[members[0]]);
        let limits = context.library()?.limits(members.len());
        let vendor = vendor.map(|raw| VendorTeam { raw, limits });
        let spread =
            (bases.is_none() || vendor.is_some()).then(|| spread(context, slot, &members, rank));
        if let Some(Spread { hosts, .. }) = &spread {
            let neighbours = hosts.on(hosts.places[rank].0).iter();
            let offsets =
                neighbours.map(|&rank| base_of(&members[rank]).wrapping_sub(context.base));
            let tables = [hosts.starts.clone(), hosts.ranks.clone(), offsets.collect()].concat();
            // SAFETY: the slot has room for them.
            unsafe { health.post(scratch.hosts, bytemuck::cast_slice(&tables)) }?;
        }
        let state = Arc::new(TeamState {
            members,
            rank,
            slot,
            scratch,
            bases,
            has_links,
            vendor,
            spread,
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

fn spread(context: &Context, slot: usize, members: &[usize], rank: usize) -> Spread {
    let (topology, hosts) = (context.topology(), context.topology().hosts_of(members));
    let pes_on = |rail| hosts.rail(rail).map(|rank| members[rank]);
    let is_of_world = |rail| {
        let mut indices = pes_on(rail).map(|pe| topology.hosts.places[pe].1);
        indices.next().is_some_and(|first| indices.all(|index| index == first))
    };
    let is_served = hosts.count() > 1 && (0..hosts.rails).all(is_of_world);
    let communicator = NCCL_SLOTS.iter().position(|&it| it == slot).filter(|_| is_served);
    let ranks = pes_on(hosts.places[rank].1).map(|pe| topology.ranks_on_rails[pe]).collect();
    Spread { rail: communicator.map(|communicator| Rail { communicator, ranks }), hosts }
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
        self.state.vendor.is_none()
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
        if !members.contains(&self.gpu.context.rank) {
            return Ok(None);
        }
        // SAFETY: the caller says that those ranks exist, and that the slot is free.
        Ok(Some(unsafe { Self::new(&self.gpu, slot, members, None, None) }?))
    }
}
