//! All-to-all-v on a stream.

use std::panic::Location;

use super::PeStream;
use super::collectives::without_data;
use crate::backend::{
    AnyCollective, Collective, CollectiveKind as Kind, Op, Parts, Place, Signature,
};
use crate::internal::digest;
use crate::typed::memory::operand::{Operand, Region, check_disjoint, check_len};
use crate::typed::memory::sides::Sides;
use crate::typed::memory::{Counts, SourceFor};
use crate::typed::team::PeTeam;
use crate::{DType, Operation, Result};

impl PeStream {
    /// An all-to-all of uneven parts, whose sizes never visit the host.
    ///
    /// `src` starts with `send_counts[0]` elements for member 0, followed by those for member 1, and so
    /// on. `dst` gets the parts received, packed in rank order, and `recv_counts` their sizes; the rest
    /// of `dst` keeps its values. For tensors, the counts are rows. There is no form in place.
    ///
    /// | The four arguments | The members |
    /// |---|---|
    /// | all symmetric | pass the same ranges of the same buffers |
    /// | a [`View`](crate::View) among them | each choose their own memory, and the lengths of `dst` and `src` |
    ///
    /// All members use the same row of that table.
    ///
    /// Collective over the team. On return it is only queued; locally complete, this member's `dst`
    /// is filled and its `src` can be reused.
    ///
    /// ```
    /// anyshmem::mock::run(2, |pe| {
    ///     // PE 0 keeps `a` and sends `bc`. PE 1 keeps all of `xyz`.
    ///     let src = pe.alloc_from([b"abc", b"xyz"][pe.rank()])?;
    ///     let sent = pe.alloc_from(&[[1, 2], [0, 3]][pe.rank()])?;
    ///     let (dst, received) = (pe.alloc_from(b"......")?, pe.alloc::<u64>(2)?);
    ///     let stream = pe.stream()?;
    ///     stream.all_to_all_v(pe.world(), &dst, &received, &src, &sent)?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&dst)?, [b"a.....", b"bcxyz."][pe.rank()]);
    ///     assert_eq!(pe.to_vec(&received)?, [[1, 0], [2, 3]][pe.rank()]);
    ///
    ///     // The same into ordinary memory, of just the length that each needs.
    ///     let exact = pe.alloc_local::<u8>([1, 5][pe.rank()])?;
    ///     stream.all_to_all_v(pe.world(), &exact, &received, &src, &sent)?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&exact)?, ["a", "bcxyz"][pe.rank()].as_bytes());
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Length`](crate::Error::Length) unless both count buffers have an element per member,
    /// [`Overlap`](crate::Error::Overlap) if any two buffers overlap,
    /// [`Unsupported`](crate::Error::Unsupported), and otherwise as for [`broadcast`](Self::broadcast).
    /// Counts that exceed a buffer fail the stream with [`Counts`](crate::Error::Counts).
    #[track_caller]
    pub fn all_to_all_v<D>(
        &self,
        team: &PeTeam,
        dst: &D,
        recv_counts: &impl Counts,
        src: &impl SourceFor<D>,
        send_counts: &impl Counts,
    ) -> Result<()> {
        let (sides, counts) = (src.sides(dst), [recv_counts.counts(), send_counts.counts()]);
        let is_symmetric =
            matches!((&sides, counts), (Sides::Symmetric(..), [(_, true), (_, true)]));
        let sides = match sides {
            Sides::Symmetric(dst, src) => [dst, src].map(|it| (it, it.region())),
            Sides::Any(element, dst, src) => [dst, src].map(|it| (it.operand(element), it)),
        };
        self.exchange_counted(team, sides, counts.map(|(counts, _)| counts), is_symmetric)
    }

    /// Each pair has what is received first.
    #[track_caller]
    pub(crate) fn exchange_counted(
        &self,
        team: &PeTeam,
        [dst, src]: [(Operand, Region); 2],
        counts: [Region; 2],
        is_symmetric: bool,
    ) -> Result<()> {
        team.in_world(&self.world)?;
        let [received, sent] = counts.map(|it| (it.operand((8, Some(DType::U64))), it));
        let arguments = [dst, src, received, sent];
        let operands = arguments.map(|(operand, region)| match region.place {
            Place::Heap { offset, .. } if is_symmetric => Operand { offset, ..operand },
            _ => Operand { offset: region.position(), ..operand },
        });
        let described = self.describe_uneven(team, &operands, is_symmetric);
        let call = self.or_refuse(team, Operation::AllToAllV, described)?;
        let [dst, src, received, sent]: [Region; 4] = arguments.map(|(_, region)| region);
        let leases = [&team.lease, dst.lease, src.lease, received.lease, sent.lease];
        let site = Location::caller();
        // SAFETY: the description was checked against the operands; the backend checks the counts.
        unsafe {
            if is_symmetric {
                return self.submit_collective(
                    team,
                    (Operation::AllToAllV, &Op::Collective(call)),
                    &leases,
                    site,
                );
            }
            let parts = Some(Parts::Counted { sent: sent.place, received: received.place });
            let any = AnyCollective { parts, ..AnyCollective::new(call, dst.place, src.place) };
            self.take_turn_for(team, &any, &leases, site, |turn| turn.submit_any(&any))
        }
    }

    fn describe_uneven(
        &self,
        team: &PeTeam,
        operands: &[Operand; 4],
        is_symmetric: bool,
    ) -> Result<Collective> {
        let (operation, [dst, src, recv_counts, send_counts]) = (Operation::AllToAllV, operands);
        Operand::check_pair(&self.world, dst, src)?;
        Operand::check_pair(&self.world, recv_counts, send_counts)?;
        check_len(operation, "send counts buffer", send_counts.len, team.size())?;
        check_len(operation, "receive counts buffer", recv_counts.len, team.size())?;
        for (index, first) in operands.iter().enumerate() {
            operands[..index]
                .iter()
                .try_for_each(|second| check_disjoint(operation, first.bytes(), second.bytes()))?;
        }
        let (capacity, count, width) = match (dst.shape, src.shape) {
            (Some([capacity, row @ ..]), Some([count, src_row @ ..])) if row == src_row => {
                (*capacity, *count, row.iter().product::<usize>() * dst.width)
            }
            (None, None) => (dst.len, src.len, dst.width),
            _ => return Err(Operand::shape_error(operation, dst, src)),
        };
        let (dtype, is_one_element) = (dst.dtype, width == dst.width);
        let [dst, src, recv_counts, send_counts] =
            operands.map(|operand| if is_symmetric { operand.offset } else { 0 });
        let of = |count| {
            Signature::new(operation).elements(count, width, dtype.filter(|_| is_one_element))
        };
        let signature = match is_symmetric {
            true => of(count).buffers(dst, src).extra(digest((
                send_counts,
                recv_counts,
                capacity,
                dtype,
            ))),
            false => of(0),
        };
        let kind = Kind::AllToAllV { send_counts, recv_counts, capacity };
        Ok(Collective { dst, src, count, width, ..without_data(team, kind, signature) })
    }
}
