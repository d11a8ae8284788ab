//! Collectives whose members give or get different amounts, which their hosts know.
//!
//! To a backend, a reduce is an all-reduce whose result only the root keeps. The others are all-to-all-v's.

use std::panic::Location;
use std::sync::Arc;

use bytemuck::Pod;

use super::PeStream;
use super::collectives::{check_reduction, without_data};
use crate::backend::{AnyCollective, Collective, CollectiveKind as Kind, Parts, Signature, Sizes};
use crate::typed::memory::Addressable;
use crate::typed::memory::operand::{Operand, Region, check_disjoint, check_len};
use crate::typed::team::{PeTeam, TeamRank};
use crate::{DType, Element, Error, Operation, ReduceOp, Result};

/// A collective whose members give or get different amounts. Roots are team ranks, and sizes are in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Uneven<'a> {
    /// [`PeStream::reduce`], with its root.
    Reduce(ReduceOp, usize),
    /// [`PeStream::scatter`], with its root.
    Scatter(usize),
    /// [`PeStream::gather`], with its root.
    Gather(usize),
    /// [`PeStream::all_gather_uneven`], with its sizes.
    AllGather(&'a [usize]),
    /// [`PeStream::all_to_all_uneven`], with the sizes in the destination and in the source.
    AllToAll(&'a [usize], &'a [usize]),
}

impl Uneven<'_> {
    /// What kind of operation this is.
    pub fn operation(self) -> Operation {
        match self {
            Self::Reduce(..) => Operation::Reduce,
            Self::Scatter(_) => Operation::Scatter,
            Self::Gather(_) => Operation::Gather,
            Self::AllGather(_) => Operation::AllGatherUneven,
            Self::AllToAll(..) => Operation::AllToAllUneven,
        }
    }

    fn root(self) -> Option<usize> {
        match self {
            Self::Reduce(_, root) | Self::Scatter(root) | Self::Gather(root) => Some(root),
            Self::AllGather(_) | Self::AllToAll(..) => None,
        }
    }
}

/// Collectives with a root, or with parts of uneven size. Each member chooses its own memory, symmetric or
/// not, and whether to work in place. A side that only the root has is ignored on the others.
///
/// Members that disagree on a size fail with [`Error::Mismatch`], and nothing is written.
impl PeStream {
    /// Reduces every member's `src` into `root`'s `dst`, with the bits that an [`all_reduce`](Self::all_reduce)
    /// gives. Nothing of another member's is written. In place, `dst` is `src`.
    ///
    /// Collective over the team. On return it is only queued; locally complete, this member's `dst`
    /// is filled and its `src` can be reused.
    ///
    /// ```
    /// # use anyshmem::{ReduceOp, TeamRank};
    /// anyshmem::mock::run(3, |pe| {
    ///     let (loss, stream) = (pe.alloc_from(&[pe.rank() as f32])?, pe.stream()?);
    ///     stream.reduce(pe.world(), Some(&loss), &loss, ReduceOp::Avg, TeamRank(0))?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&loss)?, [[1.0], [1.0], [2.0]][pe.rank()]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// As for `all_reduce`, and [`Error::Invalid`] if the root has no `dst`.
    #[doc(alias = "ncclReduce")]
    #[track_caller]
    pub fn reduce<T: Element>(
        &self,
        team: &PeTeam,
        dst: Option<&impl Addressable<T>>,
        src: &impl Addressable<T>,
        op: ReduceOp,
        root: TeamRank,
    ) -> Result<()> {
        self.uneven_of(team, Uneven::Reduce(op, root.0), dst, Some(src))
    }

    /// Cuts `root`'s `src` into equal parts, and gives part `i` to member `i`. In place, the root's `dst` is its
    /// own part of `src`.
    ///
    /// Collective over the team. On return it is only queued; locally complete, this member's `dst`
    /// is filled and its `src` can be reused.
    ///
    /// ```
    /// # use anyshmem::TeamRank;
    /// anyshmem::mock::run(2, |pe| {
    ///     let (batch, mine) = (pe.alloc_from(b"abcd")?, pe.alloc_local::<u8>(2)?);
    ///     let stream = pe.stream()?;
    ///     stream.scatter(pe.world(), &mine, (pe.rank() == 1).then_some(&batch), TeamRank(1))?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&mine)?, [b"ab", b"cd"][pe.rank()]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::NoSuchPe`], [`Error::Length`], [`Error::Overlap`], [`Error::OtherWorld`],
    /// [`Error::Unsupported`], or [`Error::Invalid`] if the root lacks its side.
    #[doc(alias = "ncclScatter")]
    #[track_caller]
    pub fn scatter<T: Pod>(
        &self,
        team: &PeTeam,
        dst: &impl Addressable<T>,
        src: Option<&impl Addressable<T>>,
        root: TeamRank,
    ) -> Result<()> {
        self.uneven_of(team, Uneven::Scatter(root.0), Some(dst), src)
    }

    /// Fills `root`'s `dst` with every member's `src`, in rank order. In place, the root's `src` is its own part
    /// of `dst`.
    ///
    /// Collective over the team. On return it is only queued; locally complete, this member's `dst`
    /// is filled and its `src` can be reused.
    ///
    /// ```
    /// # use anyshmem::TeamRank;
    /// anyshmem::mock::run(3, |pe| {
    ///     let (all, mine) = (pe.alloc_local::<usize>(3)?, pe.alloc_from(&[10 + pe.rank()])?);
    ///     let stream = pe.stream()?;
    ///     stream.gather(pe.world(), Some(&all), &mine, TeamRank(0))?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&all)?, if pe.rank() == 0 { [10, 11, 12] } else { [0; 3] });
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// As for [`scatter`](Self::scatter).
    #[doc(alias = "ncclGather")]
    #[track_caller]
    pub fn gather<T: Pod>(
        &self,
        team: &PeTeam,
        dst: Option<&impl Addressable<T>>,
        src: &impl Addressable<T>,
        root: TeamRank,
    ) -> Result<()> {
        self.uneven_of(team, Uneven::Gather(root.0), dst, Some(src))
    }

    /// Fills `dst` with every member's `src`, in rank order, where member `i` has `sizes[i]` elements
    /// (`shmem_collect`). In place, `src` is this member's part of `dst`.
    ///
    /// Collective over the team. On return it is only queued; locally complete, this member's `dst`
    /// is filled and its `src` can be reused.
    ///
    /// ```
    /// anyshmem::mock::run(3, |pe| {
    ///     let (all, mine) = (pe.alloc_local::<usize>(3)?, pe.alloc_local(pe.rank())?);
    ///     pe.write(&mine, &vec![pe.rank(); pe.rank()])?;
    ///     let stream = pe.stream()?;
    ///     stream.all_gather_uneven(pe.world(), &all, &mine, &[0, 1, 2])?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&all)?, [1, 2, 2]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::Length`] unless there is a size for each member and they fill the sides, [`Error::Overlap`],
    /// [`Error::OtherWorld`] or [`Error::Unsupported`].
    #[doc(alias("shmem_collect", "MPI_Allgatherv"))]
    #[track_caller]
    pub fn all_gather_uneven<T: Pod>(
        &self,
        team: &PeTeam,
        dst: &impl Addressable<T>,
        src: &impl Addressable<T>,
        sizes: &[usize],
    ) -> Result<()> {
        self.uneven_of(team, Uneven::AllGather(sizes), Some(dst), Some(src))
    }

    /// Cuts `src` into parts of `src_sizes` elements and sends part `i` to member `i`; `dst` gets the parts
    /// received, of `dst_sizes`, in rank order. For sizes that only the device knows, see
    /// [`all_to_all_v`](Self::all_to_all_v).
    ///
    /// Collective over the team. On return it is only queued; locally complete, this member's `dst`
    /// is filled and its `src` can be reused.
    ///
    /// ```
    /// anyshmem::mock::run(2, |pe| {
    ///     // PE 0 keeps `a` and sends `bc`. PE 1 keeps all of `xyz`.
    ///     let (me, stream) = (pe.rank(), pe.stream()?);
    ///     let (src, dst) = (pe.alloc_from([b"abc", b"xyz"][me])?, pe.alloc_local([1, 5][me])?);
    ///     let (received, sent) = ([[1, 0], [2, 3]][me], [[1, 2], [0, 3]][me]);
    ///     stream.all_to_all_uneven(pe.world(), &dst, &received, &src, &sent)?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&dst)?, ["a", "bcxyz"][me].as_bytes());
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// As for [`all_gather_uneven`](Self::all_gather_uneven).
    #[doc(alias = "MPI_Alltoallv")]
    #[track_caller]
    pub fn all_to_all_uneven<T: Pod>(
        &self,
        team: &PeTeam,
        dst: &impl Addressable<T>,
        dst_sizes: &[usize],
        src: &impl Addressable<T>,
        src_sizes: &[usize],
    ) -> Result<()> {
        self.uneven_of(team, Uneven::AllToAll(dst_sizes, src_sizes), Some(dst), Some(src))
    }

    #[track_caller]
    fn uneven_of<T: Pod>(
        &self,
        team: &PeTeam,
        kind: Uneven,
        dst: Option<&impl Addressable<T>>,
        src: Option<&impl Addressable<T>>,
    ) -> Result<()> {
        let sides = [dst.map(Addressable::region), src.map(Addressable::region)];
        self.uneven(team, kind, (size_of::<T>(), DType::of::<T>()), sides)
    }

    /// The sides are the destination and the source. A reduce's elements have a type.
    #[track_caller]
    pub(crate) fn uneven(
        &self,
        team: &PeTeam,
        kind: Uneven,
        element: (usize, Option<DType>),
        sides: [Option<Region>; 2],
    ) -> Result<()> {
        team.in_world(&self.world)?;
        let described = sides_used(team, kind, sides).and_then(|sides| {
            let [to, from] = sides.map(|side| side.operand(element));
            Operand::check_pair(&self.world, &to, &from)?;
            Ok((describe(team, kind, sides, [to, from])?, sides))
        });
        let (call, [dst, src]) = self.or_refuse(team, kind.operation(), described)?;
        let leases = [&team.lease, dst.lease, src.lease];
        // SAFETY: the description was checked against both sides and the team.
        unsafe {
            match call.parts {
                Some(_) => self.take_turn_for(team, &call, &leases, Location::caller(), |turn| {
                    turn.submit_any(&call)
                }),
                None if src.len == 0 => self.handshake(team, Kind::Sync, call.call.signature),
                None => self.submit_on_any(team, &call, &leases),
            }
        }
    }
}

/// Where a member has only one side, that stands in for the other: all of it in a reduce, and else none of it.
fn sides_used<'a>(
    team: &PeTeam,
    kind: Uneven,
    [dst, src]: [Option<Region<'a>>; 2],
) -> Result<[Region<'a>; 2]> {
    let root = kind.root().map(|root| team.world_rank(TeamRank(root)).map(|_| root)).transpose()?;
    let is_root = root == Some(team.rank().0);
    let given = |side: Option<Region<'a>>, name| {
        let whose = if is_root { "the root" } else { "every member" };
        side.ok_or_else(|| Error::invalid(kind.operation(), format!("{whose} must pass a {name}")))
    };
    Ok(match kind {
        Uneven::Reduce(..) if !is_root => [given(src, "source")?; 2],
        Uneven::Scatter(_) if !is_root => {
            given(dst, "destination").map(|dst| [dst, Region { len: 0, ..dst }])?
        }
        Uneven::Gather(_) if !is_root => {
            given(src, "source").map(|src| [Region { len: 0, ..src }, src])?
        }
        _ => [given(dst, "destination")?, given(src, "source")?],
    })
}

fn describe(
    team: &PeTeam,
    kind: Uneven,
    places: [Region; 2],
    [dst, src]: [Operand; 2],
) -> Result<AnyCollective> {
    let (operation, me, size) = (kind.operation(), team.rank().0, team.size());
    let Operand { width, dtype, .. } = dst;
    let call = |kind_of_call, piece, in_place: bool| -> Result<_> {
        if !in_place {
            check_disjoint(operation, dst.bytes(), src.bytes())?;
        }
        let mut signature = Signature::new(operation).elements(piece, width, dtype);
        if let Kind::AllReduce(op) = kind_of_call {
            signature = signature.reduction(op);
        }
        let plain =
            without_data(team, kind_of_call, signature.extra(kind.root().unwrap_or(0) as u64));
        let call = Collective { count: src.len, width, dtype, in_place, ..plain };
        Ok(AnyCollective::new(call, places[0].place, places[1].place))
    };

    let to_all = |count: usize| vec![count as u64; size];
    let to_one =
        |root, count| Vec::from_iter((0..size).map(|to| if to == root { count as u64 } else { 0 }));
    let listed = |name, sizes: &[usize]| {
        check_len(operation, name, sizes.len(), size)
            .map(|()| Vec::from_iter(sizes.iter().map(|&count| count as u64)))
    };
    let (piece, expected, sent) = match kind {
        Uneven::Reduce(op, root) => {
            check_reduction(op, dtype.expect("a reduction has an element type"))?;
            check_len(operation, "source", src.len, dst.len)?;
            let call = call(Kind::AllReduce(op), src.len, dst.offset == src.offset)?;
            return Ok(AnyCollective { discards: me != root, ..call });
        }
        Uneven::Scatter(root) => {
            (dst.len, to_one(root, dst.len), to_all(if me == root { dst.len } else { 0 }))
        }
        Uneven::Gather(root) => {
            (src.len, to_all(if me == root { src.len } else { 0 }), to_one(root, src.len))
        }
        Uneven::AllGather(sizes) => (0, listed("list of sizes", sizes)?, to_all(sizes[me])),
        Uneven::AllToAll(received, sent) => (
            0,
            listed("destination's list of sizes", received)?,
            listed("source's list of sizes", sent)?,
        ),
    };

    let is_shared = matches!(kind, Uneven::AllGather(_));
    let sum = |sizes: &[u64]| sizes.iter().copied().fold(0, u64::saturating_add) as usize;
    let (kept, sent_before) = (sent[me] as usize, if is_shared { 0 } else { sum(&sent[..me]) });
    check_len(operation, "destination", dst.len, sum(&expected))?;
    check_len(operation, "source", src.len, if is_shared { kept } else { sum(&sent) })?;
    let in_place = (kept == dst.len || kept == src.len)
        && sent[me] == expected[me]
        && dst.offset + sum(&expected[..me]) * width == src.offset + sent_before * width;
    let exchange = Kind::AllToAllV { send_counts: 0, recv_counts: 0, capacity: dst.len };
    let parts = Some(Parts::Known(Arc::new(Sizes { sent, expected, is_shared })));
    Ok(AnyCollective { parts, ..call(exchange, piece, in_place)? })
}
