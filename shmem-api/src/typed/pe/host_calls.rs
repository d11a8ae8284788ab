//! Calls that borrow host memory, and so block until they are complete.

use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;

use super::Pe;
use crate::backend::{Place, Signature, Site, Wait};
use crate::element::from_bits;
use crate::internal::{Room, timeout};
use crate::typed::memory::operand::{Region, check_len};
use crate::typed::memory::{Addressable, Buffer, Signal, Signals};
use crate::typed::stream::atomics::atomic_on;
use crate::typed::stream::collectives::check_reduction;
use crate::typed::team::{PeTeam, TeamRank};
use crate::typed::world::lease::{Lease, Resource};
use crate::watch::About;
use crate::{
    AtomicElement, AtomicOp, Cmp, DType, Element, Error, Operation, ReduceOp, Result, Shmem,
    SignalOp, Team,
};

/// A transfer that timed out on a GPU may still run, so its private memory must never go back.
#[cold]
fn failed_transfer(lease: &Arc<Lease>, error: Error) -> Error {
    if let Resource::Private(_) = lease.resource {
        std::mem::forget(lease.clone());
    }
    lease.world.raise(error)
}

#[cold]
fn no_room(operation: Operation, len: usize, advice: &str) -> Error {
    let limit = Room::for_malloc().cause();
    let reason = format!("the host has no room for {len} elements within {limit}; {advice}");
    Error::invalid(operation, reason)
}

/// One-sided host calls.
impl<B: Shmem> Pe<B> {
    /// Copies `values` into this PE's copy of a buffer, or into a view.
    ///
    /// Not collective. On return it has landed.
    ///
    /// ```
    /// anyshmem::mock::run(1, |pe| {
    ///     let buffer = pe.alloc::<u8>(4)?;
    ///     pe.write(&buffer.slice(2..)?, &[7, 8])?;
    ///     let mut values = [0; 4];
    ///     pe.read(&mut values, &buffer)?;
    ///     assert_eq!(values, [0, 0, 7, 8]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::Length`] or [`Error::OtherWorld`].
    #[inline]
    #[track_caller]
    pub fn write<T: Pod>(&self, dst: &impl Addressable<T>, values: &[T]) -> Result<()> {
        self.store(Operation::Write, dst.region(), values, Location::caller())
    }

    /// Copies this PE's copy of a buffer, or a view, into `values`.
    ///
    /// Not collective. On return `values` is filled.
    ///
    /// # Errors
    /// [`Error::Length`] or [`Error::OtherWorld`].
    #[inline]
    #[track_caller]
    pub fn read<T: Pod>(&self, values: &mut [T], src: &impl Addressable<T>) -> Result<()> {
        self.load(Operation::Read, values, src.region(), Location::caller())
    }

    /// Like [`read`](Self::read), into a new vector.
    ///
    /// Not collective.
    ///
    /// # Errors
    /// [`Error::OtherWorld`], or [`Error::Invalid`] if the host has no room for it.
    #[track_caller]
    pub fn to_vec<T: Pod>(&self, src: &impl Addressable<T>) -> Result<Vec<T>> {
        let len = src.region().len;
        let mut values = bytemuck::try_zeroed_vec(len)
            .map_err(|()| no_room(Operation::Read, len, "read a slice"))?;
        self.read(&mut values, src)?;
        Ok(values)
    }

    /// Copies `values` into `pe`'s copy of `dst` (`shmem_put` and `shmem_quiet`).
    ///
    /// Not collective. On return it has landed.
    ///
    /// ```
    /// anyshmem::mock::run(3, |pe| {
    ///     // Each PE fills its own element of PE 0's table.
    ///     let (table, me) = (pe.alloc::<usize>(3)?, pe.rank());
    ///     pe.put(&table.slice(me..=me)?, &[10 + me], 0)?;
    ///     pe.barrier(pe.world())?; // tells PE 0 that the others have done so
    ///     assert_eq!(pe.to_vec(&table)?, if me == 0 { [10, 11, 12] } else { [0; 3] });
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::Length`], [`Error::NoSuchPe`] or [`Error::OtherWorld`].
    #[doc(alias("shmem_put", "shmem_quiet"))]
    #[inline]
    #[track_caller]
    pub fn put<T: Pod>(&self, dst: &Buffer<T>, values: &[T], pe: usize) -> Result<()> {
        self.store(Operation::Put, self.on(dst, pe)?, values, Location::caller())
    }

    /// Copies `pe`'s copy of `src` into `values` (`shmem_get`).
    ///
    /// Not collective. On return `values` is filled.
    ///
    /// ```
    /// anyshmem::mock::run(2, |pe| {
    ///     let square = pe.alloc::<usize>(1)?;
    ///     pe.write(&square, &[(pe.rank() + 2).pow(2)])?;
    ///     pe.barrier(pe.world())?; // without it, the get would race with the write
    ///     let mut last = [0];
    ///     pe.get(&mut last, &square, 1)?;
    ///     assert_eq!(last, [9]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::Length`], [`Error::NoSuchPe`] or [`Error::OtherWorld`].
    #[doc(alias = "shmem_get")]
    #[inline]
    #[track_caller]
    pub fn get<T: Pod>(&self, values: &mut [T], src: &Buffer<T>, pe: usize) -> Result<()> {
        self.load(Operation::Get, values, self.on(src, pe)?, Location::caller())
    }

    #[inline]
    fn on<'a, T: Pod>(&self, buffer: &'a Buffer<T>, pe: usize) -> Result<Region<'a>> {
        self.world.check_pe(pe)?;
        Ok(Region { place: Place::Heap { pe, offset: buffer.offset }, ..buffer.region() })
    }

    #[inline]
    fn store<T: Pod>(
        &self,
        operation: Operation,
        dst: Region,
        values: &[T],
        site: Site,
    ) -> Result<()> {
        let about = || (About::transfer(dst.place, size_of_val(values)), None);
        let _span = self.world.span(operation, site, about);
        self.check()?;
        self.world.check_owns(&dst.lease.world, "buffer")?;
        check_len(operation, "host slice", values.len(), dst.len)?;
        if size_of_val(values) == 0 {
            return Ok(());
        }
        // SAFETY: the borrowed lease keeps the region allocated, and it is as long as `values`.
        unsafe { self.backend.write(dst.place, bytemuck::cast_slice(values), site) }
            .map_err(|error| failed_transfer(dst.lease, error))
    }

    #[inline]
    fn load<T: Pod>(
        &self,
        operation: Operation,
        values: &mut [T],
        src: Region,
        site: Site,
    ) -> Result<()> {
        let about = || (About::transfer(src.place, size_of_val(values)), None);
        let _span = self.world.span(operation, site, about);
        self.check()?;
        self.world.check_owns(&src.lease.world, "buffer")?;
        check_len(operation, "host slice", values.len(), src.len)?;
        if size_of_val(values) == 0 {
            return Ok(());
        }
        // SAFETY: the borrowed lease keeps the region allocated, and it is as long as `values`.
        unsafe { self.backend.read(bytemuck::cast_slice_mut(values), src.place, site) }
            .map_err(|error| failed_transfer(src.lease, error))
    }

    /// Applies `op` to element `index` of `pe`'s copy of `target`, and returns the value that was
    /// there (`shmem_atomic_fetch_*`).
    ///
    /// Not collective. On return it has landed.
    ///
    /// ```
    /// # use anyshmem::AtomicOp;
    /// anyshmem::mock::run(4, |pe| {
    ///     // A counter on PE 0 hands out each job once.
    ///     let next_job = pe.alloc::<u64>(1)?;
    ///     let mine = pe.atomic(&next_job, 0, AtomicOp::Add(1), 0)?;
    ///
    ///     let mut taken = pe.all_gather(pe.world(), &[mine])?;
    ///     taken.sort();
    ///     assert_eq!(taken, [0, 1, 2, 3]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::OutOfBounds`], [`Error::NoSuchPe`], [`Error::OtherWorld`] or [`Error::Unsupported`].
    #[inline]
    #[track_caller]
    pub fn atomic<T: AtomicElement>(
        &self,
        target: &Buffer<T>,
        index: usize,
        op: AtomicOp<T>,
        pe: usize,
    ) -> Result<T> {
        let site = Location::caller();
        let about = || (About::Data { bytes: size_of::<T>(), pe: Some(pe) }, None);
        let _span = self.world.span(Operation::Atomic, site, about);
        self.check()?;
        let atomic = atomic_on(&self.world, target, index, op, pe)?;
        // SAFETY: the element lies in the borrowed buffer, whose elements are aligned.
        self.world.escalate(unsafe { self.backend.atomic(&atomic, site) }).map(from_bits)
    }

    /// Updates `pe`'s copy of `signal` (`shmem_signal_set`, `shmem_signal_add`).
    ///
    /// Not collective. On return it has landed.
    ///
    /// # Errors
    /// [`Error::NoSuchPe`] or [`Error::OtherWorld`].
    #[doc(alias("shmem_signal_set", "shmem_signal_add"))]
    #[inline]
    #[track_caller]
    pub fn send_signal(&self, signal: &Signal, op: SignalOp, pe: usize) -> Result<()> {
        let site = Location::caller();
        self.check()?;
        let update = signal.update(&self.world, op, pe)?;
        let about = About::Signal { update, bytes: 0 };
        let _span = self.world.span(Operation::Signal, site, move || (about, None));
        // SAFETY: the borrowed signal is an allocated, aligned word.
        self.world.escalate(unsafe { self.backend.signal(&update, site) })?;
        // Only now, while the signal travels.
        if let Some(lane) = &self.lane {
            lane.enter(Operation::Signal, site, about);
        }
        Ok(())
    }
}

/// Waits on the host for this PE's copy of signals. A wait that reaches its `deadline` returns
/// [`Error::Deadline`] and leaves the world usable. With a deadline of `SHMEM_TIMEOUT` or more, such as
/// `Duration::MAX`, that setting applies, and reaching it is fatal.
impl<B: Shmem> Pe<B> {
    /// Waits until `signal` meets `cmp`, and returns its value (`shmem_signal_wait_until`).
    ///
    /// Not collective. On return, the payloads of the updates that ended the wait are here.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use anyshmem::{Cmp, Error, SignalOp};
    /// anyshmem::mock::run(2, |pe| {
    ///     let (ready, second) = (pe.signal()?, Duration::from_secs(1));
    ///     pe.send_signal(&ready, SignalOp::Set(5), 1 - pe.rank())?;
    ///     assert_eq!(pe.wait_until(&ready, Cmp::Ne(0), second)?, 5);
    ///
    ///     // A missed deadline leaves the world usable.
    ///     let missed = pe.wait_until(&ready, Cmp::Ge(6), second);
    ///     assert!(matches!(missed, Err(Error::Deadline { .. })));
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::Deadline`] or [`Error::OtherWorld`].
    #[doc(alias = "shmem_signal_wait_until")]
    #[inline]
    #[track_caller]
    pub fn wait_until(&self, signal: &Signal, cmp: Cmp, deadline: Duration) -> Result<u64> {
        self.wait(&signal.0, cmp, true, deadline).map(|(_, value)| value)
    }

    /// Waits until one of `signals` meets `cmp`, and returns its index (`shmem_wait_until_any`).
    ///
    /// Not collective. On return, the payloads of the updates that ended the wait are here.
    ///
    /// # Errors
    /// [`Error::Deadline`], [`Error::OtherWorld`], or [`Error::Invalid`] if there are none.
    #[doc(alias = "shmem_wait_until_any")]
    #[track_caller]
    pub fn wait_any(&self, signals: &Signals, cmp: Cmp, deadline: Duration) -> Result<usize> {
        self.wait(signals, cmp, true, deadline).map(|(index, _)| index)
    }

    /// Waits until each of `signals` has met `cmp` (`shmem_wait_until_all`).
    ///
    /// Not collective. On return, the payloads of the updates that ended the wait are here.
    ///
    /// # Errors
    /// [`Error::Deadline`] or [`Error::OtherWorld`].
    #[doc(alias = "shmem_wait_until_all")]
    #[track_caller]
    pub fn wait_all(&self, signals: &Signals, cmp: Cmp, deadline: Duration) -> Result<()> {
        self.wait(signals, cmp, false, deadline).map(drop)
    }

    /// Whether `signal` meets `cmp` now (`shmem_test`). True promises as much as a wait does.
    ///
    /// Not collective.
    ///
    /// # Errors
    /// [`Error::OtherWorld`].
    #[doc(alias = "shmem_test")]
    #[track_caller]
    pub fn test(&self, signal: &Signal, cmp: Cmp) -> Result<bool> {
        let wait = signal.0.wait(&self.world, cmp, true)?;
        Ok(self.poll(wait, Duration::ZERO, Location::caller())?.is_some())
    }

    /// The value of `signal` now (`shmem_signal_fetch`). It promises as much as a wait for that value.
    ///
    /// Not collective.
    ///
    /// # Errors
    /// [`Error::OtherWorld`].
    #[doc(alias = "shmem_signal_fetch")]
    #[track_caller]
    pub fn fetch_signal(&self, signal: &Signal) -> Result<u64> {
        self.wait_until(signal, Cmp::Ge(0), Duration::ZERO)
    }

    #[inline]
    #[track_caller]
    fn wait(
        &self,
        signals: &Signals,
        cmp: Cmp,
        any: bool,
        deadline: Duration,
    ) -> Result<(usize, u64)> {
        let wait = signals.wait(&self.world, cmp, any)?;
        let after = deadline.min(self.timeout);
        let woken = self.poll(wait, after, Location::caller())?.ok_or_else(|| {
            let waiting_for = wait.map(|wait| wait.to_string()).unwrap_or_default();
            if deadline < self.timeout {
                Error::Deadline { waiting_for, after }
            } else {
                timeout(self.rank(), waiting_for, after)
            }
        });
        self.world.escalate(woken)
    }

    #[inline]
    fn poll(
        &self,
        wait: Option<Wait>,
        deadline: Duration,
        site: Site,
    ) -> Result<Option<(usize, u64)>> {
        self.check()?;
        let Some(wait) = wait else { return Ok(Some((0, 0))) };
        let _span = self.noted_span(Operation::Wait, site, About::Wait(wait));
        // SAFETY: the caller borrows the signals, and there is at least one.
        self.world.escalate(unsafe { self.backend.wait(&wait, deadline, site) })
    }
}

/// Host collectives. On one team they are ordered with each other and with splits, and on the world
/// with allocations too. They are independent of the team's collectives on streams.
impl<B: Shmem> Pe<B> {
    /// Returns once every member's host has called it (`shmem_team_sync`). It waits for no stream, so
    /// synchronize first if queued work must have landed.
    ///
    /// Collective over the team.
    ///
    /// ```
    /// anyshmem::mock::run(2, |pe| {
    ///     let (inbox, outbox) = (pe.alloc::<u32>(1)?, pe.alloc_from(&[7_u32])?);
    ///     let stream = pe.stream()?;
    ///     stream.put(&inbox, &outbox, 1 - pe.rank())?;
    ///     stream.synchronize()?; // this PE's put has landed
    ///     pe.barrier(pe.world())?; // and so has the other's
    ///     assert_eq!(pe.to_vec(&inbox)?, [7]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::OtherWorld`], or a fatal [`Error::Mismatch`] or [`Error::Timeout`].
    #[doc(alias = "shmem_team_sync")]
    #[inline]
    #[track_caller]
    pub fn barrier(&self, team: &PeTeam) -> Result<()> {
        let site = Location::caller();
        let _span = self.collective_span(Operation::Barrier, site, team, 0);
        self.check()?;
        let team = team.in_world(&self.world)?;
        self.handshake(team, &Signature::new(Operation::Barrier), site)
    }

    #[inline]
    fn handshake(&self, team: &dyn Team, call: &Signature, site: Site) -> Result<()> {
        // SAFETY: it carries no data.
        self.world.escalate(unsafe { team.exchange(call, &[], &mut [], site) })
    }

    /// Every member's `values`, one after the other in rank order. All pass the same number.
    ///
    /// Collective over the team. On return this member has the result.
    ///
    /// ```
    /// anyshmem::mock::run(3, |pe| {
    ///     let batch_size = 8 << pe.rank();
    ///     assert_eq!(pe.all_gather(pe.world(), &[batch_size])?, [8, 16, 32]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::OtherWorld`], [`Error::Invalid`] if the hosts have no room for the result, or a fatal
    /// [`Error::Mismatch`] or [`Error::Timeout`].
    #[track_caller]
    pub fn all_gather<T: Pod>(&self, team: &PeTeam, values: &[T]) -> Result<Vec<T>> {
        let site = Location::caller();
        let bytes = size_of_val(values).saturating_mul(team.size());
        let _span = self.collective_span(Operation::AllGather, site, team, bytes);
        self.check()?;
        let team = team.in_world(&self.world)?;
        let call = signature_of(Operation::AllGather, values);
        let len = values.len().saturating_mul(team.members().len());
        let Ok(mut all) = bytemuck::try_zeroed_vec(len) else {
            self.handshake(team, &call.refused(), site)?;
            return Err(no_room(Operation::AllGather, len, "gather fewer at a time"));
        };
        let (mine, slots) = (bytemuck::cast_slice(values), bytemuck::cast_slice_mut(&mut all));
        // SAFETY: there is a slot for each member, and the signature is the program's own call.
        self.world.escalate(unsafe { team.exchange(&call, mine, slots, site) })?;
        Ok(all)
    }

    /// Replaces `values` by those of `root`. All pass the same number.
    ///
    /// Collective over the team. On return this member has the result.
    ///
    /// ```
    /// # use anyshmem::TeamRank;
    /// anyshmem::mock::run(3, |pe| {
    ///     let mut seed = [100 + pe.rank()];
    ///     pe.broadcast(pe.world(), &mut seed, TeamRank(2))?;
    ///     assert_eq!(seed, [102]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::NoSuchPe`], [`Error::OtherWorld`], or a fatal [`Error::Mismatch`] or [`Error::Timeout`].
    #[track_caller]
    pub fn broadcast<T: Pod>(&self, team: &PeTeam, values: &mut [T], root: TeamRank) -> Result<()> {
        let site = Location::caller();
        let _span = self.collective_span(Operation::Broadcast, site, team, size_of_val(values));
        self.check()?;
        let (members, call) =
            (team.in_world(&self.world)?, signature_of(Operation::Broadcast, values));
        if let Err(error) = team.world_rank(root) {
            return self.handshake(members, &call.refused(), site).and(Err(error));
        }
        let call = call.extra(root.0 as u64);
        if size_of_val(values) == 0 {
            return self.handshake(members, &call, site);
        }
        // The others add nothing to a bitwise or, whose work the members share.
        let bytes = bytemuck::cast_slice_mut(values);
        if team.rank() != root {
            bytes.fill(0);
        }
        // SAFETY: the signature fixes the number of bytes, and there is at least one.
        self.world
            .escalate(unsafe { members.all_reduce(&call, bytes, DType::U8, ReduceOp::Or, site) })
    }

    /// Replaces `values` by their reduction over the team, in rank order, so that every member gets
    /// the same bits.
    ///
    /// Collective over the team. On return this member has the result.
    ///
    /// ```
    /// # use anyshmem::ReduceOp;
    /// anyshmem::mock::run(3, |pe| {
    ///     let mut residual = [0.25 * pe.rank() as f64];
    ///     pe.all_reduce(pe.world(), &mut residual, ReduceOp::Max)?;
    ///     assert_eq!(residual, [0.5]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::Reduction`], [`Error::OtherWorld`], or a fatal [`Error::Mismatch`] or [`Error::Timeout`].
    #[track_caller]
    pub fn all_reduce<T: Element>(
        &self,
        team: &PeTeam,
        values: &mut [T],
        op: ReduceOp,
    ) -> Result<()> {
        let site = Location::caller();
        let _span = self.collective_span(Operation::AllReduce, site, team, size_of_val(values));
        self.check()?;
        let team = team.in_world(&self.world)?;
        let call = signature_of(Operation::AllReduce, values).reduction(op);
        let admitted = check_reduction(op, T::DTYPE);
        if admitted.is_err() || values.is_empty() {
            return admitted.and(self.handshake(team, &call, site));
        }
        let values = bytemuck::cast_slice_mut(values);
        // SAFETY: the signature is the program's own call, which was just checked.
        self.world.escalate(unsafe { team.all_reduce(&call, values, T::DTYPE, op, site) })
    }
}

#[inline]
fn signature_of<T: Pod>(operation: Operation, values: &[T]) -> Signature {
    Signature::new(operation).elements(values.len(), size_of::<T>(), DType::of::<T>())
}
