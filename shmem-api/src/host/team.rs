//! Teams in terms of a transport.

use std::ops::Range;
use std::sync::Arc;

use super::collectives::Channel;
use super::engine::{Engine, HOST_CAPACITY, HOST_SYNC, SLOT_BYTES, STAGING, STREAM_SYNC};
use super::{Lock, Transport};
use crate::backend::{Scope, Signature, Site};
use crate::internal::{Neighbours, SyncArea, check_slot};
use crate::{DType, Operation, ReduceOp, Result, Team};

pub(super) struct HostTeam<T> {
    engine: Arc<Engine<T>>,
    members: Arc<[usize]>,
    /// The offset of slot 0.
    slots: usize,
    slot: usize,
    sync: Lock<SyncArea>,
}

fn staging_of(slots: usize, slot: usize) -> Range<usize> {
    let start = slots + slot * SLOT_BYTES;
    start + STAGING..start + SLOT_BYTES
}

impl<T: Transport> HostTeam<T> {
    /// Makes the world, node and shared teams. Collective.
    pub fn builtin(engine: &Arc<Engine<T>>) -> Result<[Arc<dyn Team>; Scope::SLOTS]> {
        let (slots, transport) = (engine.reserve()?, &engine.transport);
        // SAFETY: each scope has a slot of its own, and its members exist.
        let team = |scope: Scope, members: Vec<usize>| unsafe {
            Self::new(engine, slots, scope as usize, members)
        };
        let world = team(Scope::World, (0..transport.n_pes()).collect())?;
        transport.barrier()?;

        let mut sync = world.sync.lock();
        let neighbours = Neighbours::discover(&mut sync, &**engine, &world.members, |pe| {
            transport.base(pe).is_some()
        })?;
        let node = team(Scope::Node, neighbours.node(engine.rank))?;
        let shared = team(Scope::Shared, neighbours.shared(engine.rank))?;
        sync.barrier(&**engine, &world.members, &Signature::new(Operation::Start))?;
        drop(sync);
        Ok([world, node, shared])
    }

    /// # Safety
    /// `slots` came from [`Engine::reserve`], the slot is free, and the members exist.
    unsafe fn new(
        engine: &Arc<Engine<T>>,
        slots: usize,
        slot: usize,
        members: Vec<usize>,
    ) -> Result<Arc<Self>> {
        let rank =
            members.iter().position(|&pe| pe == engine.rank).expect("only members make a team");
        let mut channel = engine.channels[slot].lock();
        // SAFETY: both sync areas lie in the slot, which exists because its channel does.
        let sync = |at, capacity| unsafe {
            SyncArea::with_capacity(&**engine, slots + slot * SLOT_BYTES + at, capacity)
        };
        let members: Arc<[usize]> = members.into();
        *channel = Some(Channel::new(
            &engine.transport,
            sync(STREAM_SYNC, SyncArea::CAPACITY)?.on_stream(),
            members.clone(),
            rank,
            staging_of(slots, slot),
        ));
        Ok(Arc::new(Self {
            engine: engine.clone(),
            members,
            slots,
            slot,
            sync: Lock::new(sync(HOST_SYNC, HOST_CAPACITY)?),
        }))
    }
}

// SAFETY: it touches only its own slot, through a transport that tolerates races.
unsafe impl<T: Transport> Team for HostTeam<T> {
    fn members(&self) -> &[usize] {
        &self.members
    }

    fn rank_of(&self, pe: usize) -> Option<usize> {
        self.members.binary_search(&pe).ok()
    }

    fn staging(&self) -> Range<usize> {
        staging_of(self.slots, self.slot)
    }

    /// In a large team a few members work for all, so the data must be where they can reach it.
    fn takes_any_memory(&self) -> bool {
        !SyncArea::is_large(self.members.len())
    }

    unsafe fn exchange(
        &self,
        call: &Signature,
        mine: &[u8],
        all: &mut [u8],
        _: Site,
    ) -> Result<()> {
        self.sync.lock().exchange(&*self.engine, &self.members, call, mine, all)
    }

    unsafe fn all_reduce(
        &self,
        call: &Signature,
        values: &mut [u8],
        dtype: DType,
        op: ReduceOp,
        _: Site,
    ) -> Result<()> {
        self.sync.lock().all_reduce(&*self.engine, &self.members, call, values, dtype, op)
    }

    unsafe fn split(
        &self,
        start: usize,
        stride: usize,
        size: usize,
        slot: usize,
    ) -> Result<Option<Arc<dyn Team>>> {
        check_slot(slot, self.engine.channels.len())?;
        let members: Vec<_> =
            self.members[start..].iter().copied().step_by(stride).take(size).collect();
        if !members.contains(&self.engine.rank) {
            return Ok(None);
        }
        // SAFETY: the caller says that the slot is free, and the members are some of ours.
        Ok(Some(unsafe { Self::new(&self.engine, self.slots, slot, members) }?))
    }
}
