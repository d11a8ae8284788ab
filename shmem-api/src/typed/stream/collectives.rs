//! Collectives on a stream.

use std::panic::Location;

use super::PeStream;
use crate::backend::{Collective, CollectiveKind as Kind, Op, Signature};
use crate::typed::memory::operand::{Operand, check_disjoint, check_len};
use crate::typed::memory::sides::Sides;
use crate::typed::memory::{Addressable, Numeric, SourceFor};
use crate::typed::team::{PeTeam, TeamRank};
use crate::{DType, Element, Error, Operation, ReduceOp, Result};

/// Collectives. Every member of the team queues the same one with the same arguments. A team's collectives
/// take effect in the order in which the host queued them, whatever their streams, and that order must be
/// the same on every member.
///
/// | The two sides | The members |
/// |---|---|
/// | both symmetric | pass the same ranges of the same buffers |
/// | a [`View`](crate::View) on either | each choose their own memory, and whether to work in place |
///
/// All members use the same row of that table. [`Buffer::as_view`](crate::Buffer::as_view) takes symmetric memory to the second.
///
/// A collective that moves data touches a PE's buffers only while that PE's stream is inside it, so it
/// needs no barrier before or after. It completes no earlier put.
///
/// If every member's arguments are refused, the world stays usable. Members that enter different
/// collectives, which includes only some being refused, fail with [`Error::Mismatch`], or with an
/// [`Error::PeerFailed`] that quotes it; one that never arrives is named by [`Error::Timeout`]. All are
/// fatal, and come from a later call.
impl PeStream {
    /// A [`quiet`](Self::quiet), then a [`sync`](Self::sync) (`shmem_barrier_all` for the world).
    ///
    /// Collective over the team. On return it is only queued.
    ///
    /// ```
    /// anyshmem::mock::run(3, |pe| {
    ///     let (table, me) = (pe.alloc::<usize>(3)?, pe.rank());
    ///     let (mine, stream) = (pe.alloc_from(&[10 + me])?, pe.stream()?);
    ///     for peer in 0..3 {
    ///         stream.put(&table.slice(me..=me)?, &mine, peer)?;
    ///     }
    ///     stream.barrier(pe.world())?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&table)?, [10, 11, 12]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::OtherWorld`].
    #[doc(alias = "shmem_barrier_all")]
    #[track_caller]
    pub fn barrier(&self, team: &PeTeam) -> Result<()> {
        self.handshake(team, Kind::Barrier, Signature::new(Operation::Barrier))
    }

    /// Holds later work until every member's stream has arrived (`shmem_team_sync`). It completes no put.
    ///
    /// Collective over the team. On return it is only queued.
    ///
    /// ```
    /// anyshmem::mock::run(2, |pe| {
    ///     let (mine, copy, stream) = (pe.alloc::<u32>(1)?, pe.alloc::<u32>(1)?, pe.stream()?);
    ///     stream.fill(&mine, 7)?;
    ///     stream.sync(pe.world())?; // enough, since the peer wrote only its own memory
    ///     stream.get(&copy, &mine, 1 - pe.rank())?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&copy)?, [7]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::OtherWorld`].
    #[doc(alias = "shmem_team_sync")]
    #[track_caller]
    pub fn sync(&self, team: &PeTeam) -> Result<()> {
        self.handshake(team, Kind::Sync, Signature::new(Operation::Sync))
    }

    /// Copies `root`'s `src` into every member's `dst`, the root's too (`shmem_broadcast`). In place,
    /// `dst` is `src`.
    ///
    /// Collective over the team. On return it is only queued; locally complete, this member's `dst`
    /// is filled and its `src` can be reused.
    ///
    /// ```
    /// # use anyshmem::TeamRank;
    /// anyshmem::mock::run(3, |pe| {
    ///     let (seed, stream) = (pe.alloc_from(&[100 + pe.rank()])?, pe.stream()?);
    ///     stream.broadcast(pe.world(), &seed, &seed, TeamRank(2))?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&seed)?, [102]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::NoSuchPe`], [`Error::Length`], [`Error::Overlap`] or [`Error::OtherWorld`]. For tensors,
    /// also [`Error::Shape`] and [`Error::ElementType`].
    #[doc(alias = "shmem_broadcast")]
    #[track_caller]
    pub fn broadcast<D>(
        &self,
        team: &PeTeam,
        dst: &D,
        src: &impl SourceFor<D>,
        root: TeamRank,
    ) -> Result<()> {
        self.collective(team, Kind::Broadcast(root.0), src.sides(dst))
    }

    /// Fills `dst` with every member's `src`, in rank order (`shmem_fcollect`). In place, `src` is this
    /// member's part of `dst`.
    ///
    /// A tensor `dst` has `size` times the rows of `src`, or a new first dimension of `size`.
    ///
    /// Collective over the team. On return it is only queued; locally complete, this member's `dst`
    /// is filled and its `src` can be reused.
    ///
    /// ```
    /// anyshmem::mock::run(3, |pe| {
    ///     let (all, mine) = (pe.alloc::<usize>(6)?, pe.alloc_from(&[pe.rank(); 2])?);
    ///     let stream = pe.stream()?;
    ///     stream.all_gather(pe.world(), &all, &mine)?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&all)?, [0, 0, 1, 1, 2, 2]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// As for [`broadcast`](Self::broadcast).
    #[doc(alias = "shmem_fcollect")]
    #[track_caller]
    pub fn all_gather<D>(&self, team: &PeTeam, dst: &D, src: &impl SourceFor<D>) -> Result<()> {
        self.collective(team, Kind::AllGather, src.sides(dst))
    }

    /// Cuts `src` into equal parts and sends part `i` to member `i`; `dst` gets the parts received, in
    /// rank order (`shmem_alltoall`). In place, `dst` is `src`.
    ///
    /// Collective over the team. On return it is only queued; locally complete, this member's `dst`
    /// is filled and its `src` can be reused.
    ///
    /// ```
    /// anyshmem::mock::run(2, |pe| {
    ///     // A transpose, with a row on each PE.
    ///     let (row, stream) = (pe.alloc_from(&[[1, 2], [3, 4]][pe.rank()])?, pe.stream()?);
    ///     stream.all_to_all(pe.world(), &row, &row)?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&row)?, [[1, 3], [2, 4]][pe.rank()]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// As for [`broadcast`](Self::broadcast), and [`Error::Invalid`] unless the team's size divides the
    /// elements, or a tensor's rows.
    #[doc(alias = "shmem_alltoall")]
    #[track_caller]
    pub fn all_to_all<D>(&self, team: &PeTeam, dst: &D, src: &impl SourceFor<D>) -> Result<()> {
        self.collective(team, Kind::AllToAll, src.sides(dst))
    }

    /// Reduces every member's `src`, and gives part `i` of the result to member `i`. In place, `dst` is
    /// this member's part of `src`, and the other parts keep their values.
    ///
    /// Collective over the team. On return it is only queued; locally complete, this member's `dst`
    /// is filled and its `src` can be reused.
    ///
    /// ```
    /// # use anyshmem::ReduceOp;
    /// anyshmem::mock::run(2, |pe| {
    ///     let gradients = pe.alloc_from(&[[1, 2, 3, 4], [10, 20, 30, 40]][pe.rank()])?;
    ///     let (shard, stream) = (pe.alloc::<i32>(2)?, pe.stream()?);
    ///     stream.reduce_scatter(pe.world(), &shard, &gradients, ReduceOp::Sum)?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&shard)?, [[11, 22], [33, 44]][pe.rank()]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// As for [`all_reduce`](Self::all_reduce).
    #[track_caller]
    pub fn reduce_scatter<D: Numeric>(
        &self,
        team: &PeTeam,
        dst: &D,
        src: &impl SourceFor<D>,
        op: ReduceOp,
    ) -> Result<()> {
        self.collective(team, Kind::ReduceScatter(op), src.sides(dst))
    }

    /// Reduces every member's `src` into every member's `dst` (`shmem_sum_reduce` and the like). In
    /// place, `dst` is `src`.
    ///
    /// Elements are combined in rank order, so all members and all backends get the same bits, apart
    /// from NaN payloads. GPUs on several hosts combine within each host first, and a vendor's reduction, if you
    /// choose it, has its own order. Sums and products of floats may then round differently.
    ///
    /// Collective over the team. On return it is only queued; locally complete, this member's `dst`
    /// is filled and its `src` can be reused.
    ///
    /// ```
    /// # use anyshmem::ReduceOp;
    /// anyshmem::mock::run(4, |pe| {
    ///     let (values, stream) = (pe.alloc_from(&[pe.rank() as f32, 1.0])?, pe.stream()?);
    ///     stream.all_reduce(pe.world(), &values, &values, ReduceOp::Sum)?; // needs no barrier
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&values)?, [6.0, 4.0]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// As for [`broadcast`](Self::broadcast), and [`Error::Reduction`].
    #[doc(alias = "shmem_sum_reduce")]
    #[inline]
    #[track_caller]
    pub fn all_reduce<D: Numeric>(
        &self,
        team: &PeTeam,
        dst: &D,
        src: &impl SourceFor<D>,
        op: ReduceOp,
    ) -> Result<()> {
        self.collective(team, Kind::AllReduce(op), src.sides(dst))
    }

    /// An [`all_reduce`](Self::all_reduce) in which both sides count as views, even if they are buffers.
    ///
    /// Collective over the team. On return it is only queued; locally complete, this member's `dst`
    /// is filled and its `src` can be reused.
    ///
    /// ```
    /// # use anyshmem::ReduceOp;
    /// anyshmem::mock::run(2, |pe| {
    ///     let (output, stream) = (pe.alloc_local::<f32>(2)?, pe.stream()?);
    ///     pe.write(&output, &[1.0, 2.0])?;
    ///     stream.all_reduce_staged(pe.world(), &output, &output, ReduceOp::Sum)?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&output)?, [2.0, 4.0]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// As for `all_reduce`.
    #[track_caller]
    pub fn all_reduce_staged<T: Element>(
        &self,
        team: &PeTeam,
        dst: &impl Addressable<T>,
        src: &impl Addressable<T>,
        op: ReduceOp,
    ) -> Result<()> {
        self.collective(team, Kind::AllReduce(op), Sides::any(dst, src))
    }

    #[track_caller]
    pub(crate) fn handshake(&self, team: &PeTeam, kind: Kind, signature: Signature) -> Result<()> {
        team.in_world(&self.world)?;
        let op = Op::Collective(without_data(team, kind, signature));
        // A sync can stand in for another collective.
        let operation = signature.operation().unwrap_or(kind.operation());
        // SAFETY: it names only the team, which is this world's.
        unsafe {
            self.submit_collective(team, (operation, &op), &[&team.lease], Location::caller())
        }
    }

    /// On a refusal, takes part all the same: the members that did not refuse then get an error, and
    /// not a wait.
    #[inline]
    #[track_caller]
    pub(crate) fn or_refuse<T>(
        &self,
        team: &PeTeam,
        operation: Operation,
        checked: Result<T>,
    ) -> Result<T> {
        if checked.is_err() {
            self.handshake(team, Kind::Sync, Signature::new(operation).refused())?;
        }
        checked
    }

    #[inline(always)]
    #[track_caller]
    fn collective(&self, team: &PeTeam, kind: Kind, sides: Sides) -> Result<()> {
        match sides {
            Sides::Symmetric(dst, src) => self.collective_on_symmetric(team, kind, dst, src),
            Sides::Any(element, dst, src) => self.collective_on_any(team, kind, element, dst, src),
        }
    }

    #[inline]
    #[track_caller]
    fn collective_on_symmetric(
        &self,
        team: &PeTeam,
        kind: Kind,
        dst: Operand,
        src: Operand,
    ) -> Result<()> {
        team.in_world(&self.world)?;
        let op = match self.describe(team, kind, &dst, &src) {
            Ok(collective) => Op::Collective(collective),
            Err(error) => return self.or_refuse(team, kind.operation(), Err(error)),
        };
        let leases = [&team.lease, dst.lease, src.lease];
        // SAFETY: the description was checked against the operands and the team.
        unsafe {
            self.submit_collective(team, (kind.operation(), &op), &leases, Location::caller())
        }
    }

    #[inline(always)]
    pub(crate) fn describe(
        &self,
        team: &PeTeam,
        kind: Kind,
        dst: &Operand,
        src: &Operand,
    ) -> Result<Collective> {
        let (operation, size, width) = (kind.operation(), team.size(), dst.width);
        Operand::check_pair(&self.world, dst, src)?;
        let mut signature = Signature::new(operation);
        match (kind, dst.dtype) {
            (Kind::Broadcast(root), _) => {
                team.world_rank(TeamRank(root))?;
                signature = signature.extra(root as u64);
            }
            (Kind::AllReduce(op) | Kind::ReduceScatter(op), Some(dtype)) => {
                check_reduction(op, dtype)?;
                signature = signature.reduction(op);
            }
            _ => {}
        }

        let (whole, part) =
            if matches!(kind, Kind::ReduceScatter(_)) { (src, dst) } else { (dst, src) };
        let (count, in_place_at) = match kind {
            Kind::AllGather | Kind::ReduceScatter(_) => {
                if !stacks(whole, part, size) {
                    return Err(Operand::shape_error(operation, dst, src));
                }
                let operand = if kind == Kind::AllGather { "destination" } else { "source" };
                check_len(operation, operand, whole.len, part.len.saturating_mul(size))?;
                (part.len, whole.offset + team.rank().0 * part.len * width)
            }
            Kind::Barrier | Kind::Sync | Kind::AllToAllV { .. } => {
                unreachable!("it has no equal parts")
            }
            Kind::Broadcast(_) | Kind::AllToAll | Kind::AllReduce(_) => {
                Operand::check_alike(operation, dst, src)?;
                (if kind == Kind::AllToAll { share(src, size)? } else { src.len }, whole.offset)
            }
        };

        let in_place = part.offset == in_place_at;
        signature = signature.elements(src.len, width, dst.dtype);
        signature = match (count, in_place) {
            // Empty buffers have no place that matters.
            (0, _) => signature,
            (_, true) => signature.in_place(whole.offset),
            (_, false) => {
                check_disjoint(operation, dst.bytes(), src.bytes())?;
                signature.buffers(dst.offset, src.offset)
            }
        };
        let (dst, src, dtype) = (dst.offset, src.offset, dst.dtype);
        Ok(Collective {
            dst,
            src,
            count,
            width,
            dtype,
            in_place,
            ..without_data(team, kind, signature)
        })
    }
}

#[inline]
pub(crate) fn without_data(team: &PeTeam, kind: Kind, signature: Signature) -> Collective {
    Collective {
        team: team.slot,
        kind,
        dst: 0,
        src: 0,
        count: 0,
        width: 1,
        dtype: None,
        in_place: false,
        signature,
    }
}

#[inline]
pub(crate) fn check_reduction(op: ReduceOp, dtype: DType) -> Result<()> {
    if op.suits(dtype) { Ok(()) } else { Err(Error::Reduction { op, dtype }) }
}

/// Whether `size` tensors like `part`, concatenated or stacked, have the shape of `whole`.
fn stacks(whole: &Operand, part: &Operand, size: usize) -> bool {
    let (Some([rows, row @ ..]), Some(part)) = (whole.shape, part.shape) else { return true };
    *rows == size && row == part || Some(*rows) == part[0].checked_mul(size) && *row == part[1..]
}

/// The elements that an all-to-all sends to each member.
fn share(src: &Operand, size: usize) -> Result<usize> {
    let (units, unit) = src.shape.map_or((src.len, "elements"), |shape| (shape[0], "rows"));
    if units % size != 0 {
        let reason = format!(
            "{units} {unit} do not divide among {size} members; pad them, or use all_to_all_v"
        );
        return Err(Error::invalid(Operation::AllToAll, reason));
    }
    Ok(src.len / size)
}
