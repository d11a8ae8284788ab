//! Teams in terms of a transport.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::collectives::Channel;
use super::engine::Engine;
use super::messages::{MAILBOX_BYTES, Mailboxes};
use super::{Lock, Transport};
use crate::backend::{Scope, Signature, Site};
use crate::internal::{Neighbours, Rendezvous, SyncArea, TeamTimeout, check_slot};
use crate::{DType, Operation, ReduceOp, Result, Team};

pub(super) struct HostTeam<T> {
    engine: Arc<Engine<T>>,
    members: Arc<[usize]>,
    staging: Range<usize>,
    timeout: TeamTimeout,
    sync: Lock<SyncArea>,
}

/// What the start makes.
pub(super) struct Started {
    pub teams: [Arc<dyn Team>; Scope::SLOTS],
    pub rendezvous: Lock<Rendezvous>,
}

impl<T: Transport> HostTeam<T> {
    /// Makes the world, node and shared teams. Collective.
    pub fn builtin(engine: &Arc<Engine<T>>) -> Result<Started> {
        let host = engine.pretend_host.clone()?;
        let (rendezvous, transport) = (Lock::new(engine.reserve()?), &engine.transport);
        // SAFETY: each scope has a slot of its own, and its members exist.
        let team = |scope: Scope, members: Vec<usize>| unsafe {
            Self::new(engine, scope as usize, &members)
        };
        let world = team(Scope::World, (0..transport.n_pes()).collect())?;
        transport.barrier()?;

        let mut sync = world.sync.lock();
        let neighbours = Neighbours::discover(&mut sync, &**engine, &world.members, &host, |pe| {
            transport.base(pe).is_some()
        })?;
        let node = team(Scope::Node, neighbours.node(engine.rank))?;
        let shared = team(Scope::Shared, neighbours.shared(engine.rank))?;
        sync.barrier(&**engine, &world.members, &Signature::new(Operation::Start))?;
        drop(sync);
        Ok(Started { teams: [world, node, shared], rendezvous })
    }

    /// # Safety
    /// The slot is free, and the members exist.
    pub unsafe fn new(
        engine: &Arc<Engine<T>>,
        index: usize,
        members: &[usize],
    ) -> Result<Arc<Self>> {
        let rank =
            members.iter().position(|&pe| pe == engine.rank).expect("only members make a team");
        let (slot, timeout) = (engine.slot(index)?, TeamTimeout::default());
        let sync = |(offset, capacity)| {
            // SAFETY: both sync areas lie in the slot.
            unsafe { SyncArea::new(&**engine, offset, capacity) }.map(|sync| sync.within(&timeout))
        };
        let members: Arc<[usize]> = members.into();
        *engine.channels[index].lock() = Some(Channel::new(
            &engine.transport,
            sync(slot.stream_sync)?.on_stream(),
            members.clone(),
            rank,
            slot.staging.clone(),
        ));
        // SAFETY: the slot has that word, and a mailbox for each PE.
        unsafe {
            engine.fill(slot.kernel_syncs, 8, &[0])?;
            engine.fill(slot.mailboxes, members.len() * MAILBOX_BYTES, &[0])?;
        }
        *engine.mailboxes[index].lock() = Some(Arc::new(Mailboxes {
            offset: slot.mailboxes,
            members: members.clone(),
            rank,
            timeout: timeout.clone(),
            busy: Lock::default(),
        }));
        let sync = Lock::new(sync(slot.host_sync)?);
        Ok(Arc::new(Self { engine: engine.clone(), members, staging: slot.staging, timeout, sync }))
    }
}

// SAFETY: it touches only its own slot, through a transport that tolerates races.
unsafe impl<T: Transport> Team for HostTeam<T> {
    fn members(&self) -> &[usize] {
        &self.members
    }

    fn set_timeout(&self, timeout: Duration) -> Result<()> {
        self.timeout.set(timeout);
        Ok(())
    }

    fn staging(&self) -> Range<usize> {
        self.staging.clone()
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
        Ok(Some(unsafe { Self::new(&self.engine, slot, &members) }?))
    }
}
