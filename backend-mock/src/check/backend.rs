//! The backend contract for a PE, its heap and its teams, as calls into the engine.

use std::fmt;
use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use shmem_api::backend::{
    Atomic, Code, Module, Place, PrivateMemory, Scope, SignalUpdate, Signature, Site, Wait,
};
use shmem_api::internal::{Cache, alloc_on_host, check_slot, is_bookkeeping};
use shmem_api::watch::About;
use shmem_api::{
    DType, Device, Error, Operation, ReduceOp, Result, Shmem, Stream, Support, SymmetricAlloc, Team,
};

use super::engine::Engine;
use super::memory::{Span, locate};
use super::model::hosts::{Answer, Want};
use super::model::teams::{Arrival, Entry};
use super::model::{Block, Call, STAGING};
use super::source::Source;
use super::stream::CheckStream;
use super::{NAME, support};
use crate::runner::{self, Flavour};

/// One PE of the checking engine.
pub struct CheckShmem {
    engine: Arc<Engine>,
    rank: usize,
}

impl CheckShmem {
    pub(super) fn all(engine: &Arc<Engine>) -> Vec<Self> {
        (0..engine.settings.pes).map(|rank| Self { engine: engine.clone(), rank }).collect()
    }

    fn call(&self, operation: Operation, site: Site) -> Call {
        Call::host(self.rank, operation, site)
    }

    fn is_remote(&self, span: Span) -> bool {
        span.pe().is_some_and(|pe| pe != self.rank)
    }

    fn update(&self, atomic: &Atomic, call: Call, about: About) -> Result<u64> {
        let mut turn = self.engine.enter(call)?;
        let call = turn.call;
        turn.log.describe_on_host(call, about);
        let call = turn.call;
        turn.block(Want::Turn)?;
        let old = turn.atomic(atomic, call.operation == Operation::Atomic, call);
        turn.check(old)
    }
}

impl fmt::Debug for CheckShmem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CheckShmem(PE {})", self.rank)
    }
}

impl Drop for CheckShmem {
    fn drop(&mut self) {
        self.engine.leave(self.rank, &Error::Finished);
    }
}

// SAFETY: all memory is touched under the engine's one lock, and heaps stay mapped while it lives.
unsafe impl Shmem for CheckShmem {
    fn name(&self) -> &'static str {
        NAME
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn n_pes(&self) -> usize {
        self.engine.settings.pes
    }

    fn device(&self) -> Device {
        Device::Cpu
    }

    fn is_simulated(&self) -> bool {
        true
    }

    fn supports(&self, operation: Operation) -> Support {
        support(operation, self.engine.neighbourhoods[self.rank].mapped.len() == self.n_pes())
    }

    fn heap(&self) -> &dyn SymmetricAlloc {
        self
    }

    fn team(&self, scope: Scope) -> Result<Arc<dyn Team>> {
        self.engine.arrive(self.call(Operation::Start, Location::caller()))?;
        Ok(CheckTeam::in_slot(&self.engine, self.rank, scope as usize))
    }

    unsafe fn rendezvous(
        &self,
        members: &[usize],
        mine: &[u8],
        all: &mut [u8],
        _: Duration,
        site: Site,
    ) -> Result<()> {
        let id = self.engine.lock().world.rendezvous_of(members);
        let pes = CheckTeam {
            engine: self.engine.clone(),
            pe: self.rank,
            id,
            slot: 0,
            members: members.into(),
        };
        // SAFETY: the caller's promise is the same.
        unsafe { pes.exchange(&Signature::new(Operation::TeamOf), mine, all, site) }
    }

    unsafe fn make_team(&self, members: &[usize], slot: usize) -> Result<Arc<dyn Team>> {
        CheckTeam::make(&self.engine, self.rank, members, slot)
    }

    fn stream(&self) -> Result<Arc<dyn Stream>> {
        Ok(Arc::new(CheckStream::new(&self.engine, self.rank)))
    }

    unsafe fn load(&self, code: &Code, _: Site) -> Result<Arc<dyn Module>> {
        // SAFETY: the caller's promise is the same.
        unsafe { runner::load(NAME, Flavour::Checked, &Cache::new(&self.engine.settings), code) }
    }

    unsafe fn write(&self, dst: Place, src: &[u8], site: Site) -> Result<()> {
        // SAFETY: the caller keeps the bytes allocated during this call.
        let dst = unsafe { Span::at(dst, src.len()) };
        let call =
            self.call(if self.is_remote(dst) { Operation::Put } else { Operation::Write }, site);
        let mut turn = self.engine.enter(call)?;
        let call = turn.call;
        turn.log.describe_on_host(call, About::Data { bytes: src.len(), pe: dst.pe() });
        let written = turn.write(dst, src, call);
        turn.check(written)
    }

    unsafe fn read(&self, dst: &mut [u8], src: Place, site: Site) -> Result<()> {
        // SAFETY: the caller keeps the bytes allocated during this call.
        let src = unsafe { Span::at(src, dst.len()) };
        let call =
            self.call(if self.is_remote(src) { Operation::Get } else { Operation::Read }, site);
        let mut turn = self.engine.enter(call)?;
        let call = turn.call;
        turn.log.describe_on_host(call, About::Data { bytes: dst.len(), pe: src.pe() });
        let read = turn.read(dst, src, call);
        turn.check(read)
    }

    unsafe fn atomic(&self, atomic: &Atomic, site: Site) -> Result<u64> {
        let about = About::Data { bytes: atomic.width, pe: Some(atomic.pe) };
        self.update(atomic, self.call(Operation::Atomic, site), about)
    }

    unsafe fn signal(&self, update: &SignalUpdate, site: Site) -> Result<()> {
        let about = About::Signal { update: *update, bytes: 0 };
        self.update(&update.as_atomic(), self.call(Operation::Signal, site), about).map(drop)
    }

    unsafe fn wait(
        &self,
        wait: &Wait,
        deadline: Duration,
        site: Site,
    ) -> Result<Option<(usize, u64)>> {
        let call = self.call(Operation::Wait, site);
        let mut turn = self.engine.enter(call)?;
        let call = turn.call;
        turn.log.describe_on_host(call, About::Wait(*wait));
        if deadline.is_zero() {
            turn.block(Want::Turn)?;
            let found = turn.test(*wait, call);
            return turn.check(found);
        }
        let waiting = turn.begin_host_wait(*wait, call);
        let waiting = turn.check(waiting)?;
        // Reaching `SHMEM_TIMEOUT` would be fatal, so such a wait is as good as endless.
        let deadline =
            (deadline < self.engine.settings.timeout).then(|| turn.deadline_after(deadline));
        Ok(match turn.block(Want::Signals(waiting, deadline))? {
            Answer::Signal(index, value) => Some((index, value)),
            _ => None,
        })
    }

    fn status(&self) -> Result<()> {
        self.engine.lock().status(self.rank)
    }

    fn fail(&self, error: &Error) {
        self.engine.fail(self.call(Operation::Finish, Location::caller()), error);
    }

    fn abandon(&self, error: &Error) {
        self.engine.leave(self.rank, error);
    }

    unsafe fn finish(&self) -> Result<()> {
        let status = self.status();
        self.engine.leave(self.rank, &Error::Finished);
        status
    }
}

// SAFETY: segments follow each other within a heap that is mapped while the engine lives, and every
// PE grows by the same amounts from the same start.
unsafe impl SymmetricAlloc for CheckShmem {
    unsafe fn grow(&self, bytes: usize) -> Result<Option<usize>> {
        let world = &mut self.engine.lock().world;
        let start = world.hosts[self.rank].grown;
        let end = start.checked_add(bytes).and_then(|end| end.checked_next_multiple_of(256));
        Ok(end.filter(|&end| end <= world.memory.capacity()).map(|end| {
            world.hosts[self.rank].grown = end;
            start
        }))
    }

    fn headroom(&self) -> usize {
        let world = &self.engine.lock().world;
        world.memory.capacity() - world.hosts[self.rank].grown
    }

    fn headroom_limit(&self) -> Option<&'static str> {
        self.engine.lock().world.memory.limit
    }

    fn granularity(&self) -> usize {
        1 << 20
    }

    fn is_contiguous(&self) -> bool {
        true
    }

    /// An export keeps the engine, and so the heaps.
    fn outlive_finish(&self) -> bool {
        self.engine.lock().options.is_bound
    }

    fn base(&self, pe: usize) -> Option<usize> {
        self.engine.base(self.rank, pe)
    }

    unsafe fn prepare(&self, block: Range<usize>, _: Site) -> Result<()> {
        let control = &mut *self.engine.lock();
        let host = &mut control.world.hosts[self.rank];
        host.allocations += 1;
        if control.options.failed_allocations.contains(&(host.allocations - 1)) {
            // The typed layer fills in the true figures.
            return Err(Error::OutOfMemory {
                asked: block.len(),
                in_use: 0,
                limit: 0,
                setting: None,
            });
        }
        // An allocation ends in a host collective, so no access can race with this.
        control.world.memory.zero(Span::heap(self.rank, block.start, block.len()));
        Ok(())
    }

    fn annotate(&self, first: Place, count: usize, width: usize, label: &str, site: Site) {
        let ((pe, start), label) = (locate(first), label.into());
        let (mut control, site) = (self.engine.lock(), Source::of(site));
        // A binding lends the same private memory again and again, and says itself when that is new.
        if pe.is_some() || !control.options.is_bound {
            control.world.add_block(pe, start, Block { count, width, label, site });
        }
    }

    fn release(&self, block: Range<usize>) {
        self.engine.lock().world.forget(Some(self.rank), block);
    }

    fn alloc_private(&self, bytes: usize) -> Result<Arc<dyn PrivateMemory>> {
        alloc_on_host(bytes)
    }
}

struct CheckTeam {
    engine: Arc<Engine>,
    pe: usize,
    id: usize,
    slot: usize,
    members: Arc<[usize]>,
}

impl CheckTeam {
    fn in_slot(engine: &Arc<Engine>, pe: usize, slot: usize) -> Arc<dyn Team> {
        let world = &engine.lock().world;
        let id = world.hosts[pe].teams[&slot];
        let members = world.teams[id].members.clone();
        Arc::new(Self { engine: engine.clone(), pe, id, slot, members })
    }

    fn make(
        engine: &Arc<Engine>,
        pe: usize,
        members: &[usize],
        slot: usize,
    ) -> Result<Arc<dyn Team>> {
        check_slot(slot, engine.lock().world.slots)?;
        engine.lock().world.make_team(pe, members, slot);
        Ok(Self::in_slot(engine, pe, slot))
    }

    fn host_collective(
        &self,
        signature: &Signature,
        mine: &[u8],
        reduction: Option<(DType, ReduceOp)>,
        site: Site,
    ) -> Result<Arc<[u8]>> {
        let call = Call::host(self.pe, signature.operation().unwrap_or(Operation::Sync), site);
        let mut turn = self.engine.enter(call)?;
        let call = turn.call;
        if !is_bookkeeping(call.operation) {
            turn.hosts[self.pe].count_collective(self.id, false);
        }
        let afforded = turn.afford(3 * mine.len(), call);
        turn.check(afforded)?;
        let caller = turn.caller;
        turn.park(caller, call, Want::Exchange);
        let entry = Entry::Host { caller, bytes: mine.to_vec(), reduction };
        let entered = turn.enter_exchange(self.id, Arrival { call, signature: *signature, entry });
        turn.check(entered)?;
        match turn.wait()? {
            Answer::Gathered(bytes) => Ok(bytes),
            _ => unreachable!("only the last member's arrival ends an exchange"),
        }
    }
}

// SAFETY: it touches no memory but the slices that it is given, and each slot has scratch of its own.
unsafe impl Team for CheckTeam {
    fn members(&self) -> &[usize] {
        &self.members
    }

    /// A wait that would reach any timeout is reported as a deadlock instead.
    fn set_timeout(&self, _: Duration) -> Result<()> {
        Ok(())
    }

    fn staging(&self) -> Range<usize> {
        self.slot * STAGING..(self.slot + 1) * STAGING
    }

    fn takes_any_memory(&self) -> bool {
        true
    }

    unsafe fn exchange(
        &self,
        signature: &Signature,
        mine: &[u8],
        all: &mut [u8],
        site: Site,
    ) -> Result<()> {
        self.host_collective(signature, mine, None, site)
            .map(|gathered| all.copy_from_slice(&gathered))
    }

    unsafe fn all_reduce(
        &self,
        signature: &Signature,
        values: &mut [u8],
        dtype: DType,
        op: ReduceOp,
        site: Site,
    ) -> Result<()> {
        self.host_collective(signature, values, Some((dtype, op)), site)
            .map(|total| values.copy_from_slice(&total))
    }

    unsafe fn split(
        &self,
        start: usize,
        stride: usize,
        size: usize,
        slot: usize,
    ) -> Result<Option<Arc<dyn Team>>> {
        check_slot(slot, self.engine.lock().world.slots)?;
        let members =
            Vec::from_iter(self.members[start..].iter().copied().step_by(stride).take(size));
        let make = || Self::make(&self.engine, self.pe, &members, slot);
        members.contains(&self.pe).then(make).transpose()
    }
}
