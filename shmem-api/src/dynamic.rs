//! Collectives for bindings to other languages, whose element types are known only at run time.

use std::panic::Location;

use crate::backend::{Collective, CollectiveKind as Kind, Op, Place, Signature};
use crate::typed::memory::operand::{Addressable, Operand, Region};
use crate::typed::memory::tensor::count_of;
use crate::typed::memory::{Buffer, Signals, View};
use crate::typed::pe::Pe;
use crate::typed::stream::PeStream;
use crate::typed::stream::collectives::without_data;
use crate::typed::stream::turns::InTurn;
use crate::typed::team::PeTeam;
use crate::{DType, Error, Operation, Result, Shmem};

/// Bytes that hold elements.
#[derive(Debug)]
pub struct Untyped<M> {
    /// A `Buffer<u8>` or a `View<u8>`.
    pub memory: M,
    /// The size of an element: a power of two up to 16.
    pub width: usize,
    /// `None` if the elements cannot be reduced.
    pub dtype: Option<DType>,
}

impl<M: Addressable<u8>> Untyped<M> {
    /// For private memory the offset is an address, which serves to find overlaps.
    fn operand(&self, kind: Kind) -> Result<Operand<'_>> {
        let Self { width, dtype, .. } = *self;
        let Region { lease, place, len } = self.memory.region();
        let (Place::Heap { offset, .. } | Place::Private { address: offset }) = place;
        let is_typed = match kind {
            Kind::AllReduce(_) | Kind::ReduceScatter(_) => dtype.is_some(),
            Kind::Broadcast(_) | Kind::AllGather | Kind::AllToAll => true,
            _ => false,
        };
        let is_sized = width.is_power_of_two() && width <= 16;
        if !(is_typed && is_sized && dtype.is_none_or(|dtype| dtype.size() == width)) {
            let reason = format!("it cannot work on elements of {width} bytes and type {dtype:?}");
            return Err(Error::invalid(kind.operation(), reason));
        }
        if offset % width.min(8) != 0 || len % width != 0 {
            let reason = format!("the memory is not aligned for elements of {width} bytes");
            return Err(Error::invalid(kind.operation(), reason));
        }
        Ok(Operand { lease, offset, len: len / width, width, dtype, shape: None })
    }
}

fn operands<'a, M: Addressable<u8>>(
    kind: Kind,
    dst: &'a Untyped<M>,
    src: &'a Untyped<M>,
) -> Result<(Operand<'a>, Operand<'a>)> {
    if (dst.width, dst.dtype) != (src.width, src.dtype) {
        return Err(Error::invalid(kind.operation(), "the two sides hold different types"));
    }
    Ok((dst.operand(kind)?, src.operand(kind)?))
}

/// Like [`Pe::tensor`], for elements of `width` bytes that the PEs know by `name`. The shape may be empty.
///
/// # Errors
/// As for `Pe::tensor`.
#[track_caller]
pub fn alloc_elements(
    pe: &Pe<impl Shmem>,
    shape: &[usize],
    name: &str,
    width: usize,
) -> Result<Buffer<u8>> {
    pe.alloc_shaped(shape, name, width, count_of(shape, width))
}

/// The number of elements.
pub fn len_of<T: bytemuck::Pod>(memory: &impl Addressable<T>) -> usize {
    memory.region().len
}

/// The words of `bytes`, as signals.
///
/// # Errors
/// [`Error::Invalid`] unless they are whole and aligned.
pub fn signals_in(bytes: &Buffer<u8>) -> Result<Signals> {
    if !bytes.offset.is_multiple_of(8) || !bytes.len.is_multiple_of(8) {
        return Err(Error::invalid(Operation::Signal, "a signal must be an aligned 64-bit word"));
    }
    Ok(Buffer::new(bytes.lease.clone(), bytes.offset, bytes.len / 8).into())
}

/// Takes part in a collective whose arguments the binding has refused, so that no member waits for it.
///
/// # Errors
/// Always: `error`, unless the world has ended.
#[track_caller]
pub fn refuse<T>(
    stream: &PeStream,
    team: &PeTeam,
    operation: Operation,
    error: Error,
) -> Result<T> {
    stream.or_refuse(team, operation, Err(error))
}

/// Queues a collective that moves equal parts of symmetric memory.
///
/// # Errors
/// Those of the typed call.
#[track_caller]
pub fn symmetric_collective(
    stream: &PeStream,
    team: &PeTeam,
    kind: Kind,
    dst: &Untyped<Buffer<u8>>,
    src: &Untyped<Buffer<u8>>,
) -> Result<()> {
    let (dst, src) = stream.or_refuse(team, kind.operation(), operands(kind, dst, src))?;
    stream.collective(team, kind, dst, src)
}

/// The same for this PE's private memory, through the team's scratch.
///
/// # Errors
/// Those of the typed call.
#[track_caller]
pub fn staged_collective(
    stream: &PeStream,
    team: &PeTeam,
    kind: Kind,
    dst: &Untyped<View<u8>>,
    src: &Untyped<View<u8>>,
) -> Result<()> {
    let described = operands(kind, dst, src).and_then(|(dst, src)| {
        let Collective { count, width, dtype, .. } = stream.describe(team, kind, &dst, &src)?;
        Ok(Staged { kind, count, width, dtype, src_len: src.len })
    });
    let staged = stream.or_refuse(team, kind.operation(), described)?;
    // SAFETY: the description was checked against both sides.
    unsafe { stream.stage(team, &staged, &dst.memory.region(), &src.memory.region()) }
}

/// A collective whose memory need not be symmetric.
pub(crate) struct Staged {
    pub kind: Kind,
    /// The elements of one part, as in [`Collective`].
    pub count: usize,
    pub width: usize,
    pub dtype: Option<DType>,
    pub src_len: usize,
}

impl PeStream {
    /// Runs the collective in place in the team's scratch, on a piece of every part at a time.
    ///
    /// # Safety
    /// The regions are this world's, and have the sizes that `staged` implies.
    #[track_caller]
    pub(crate) unsafe fn stage(
        &self,
        team: &PeTeam,
        &Staged { kind, count, width, dtype, src_len }: &Staged,
        dst: &Region,
        src: &Region,
    ) -> Result<()> {
        let (staging, me) = (team.in_world(&self.world)?.staging(), team.rank().0);
        // Each piece carries the whole length, so that unequal lengths already differ in the first.
        let signature = Signature::new(kind.operation()).elements(src_len, width, dtype);
        let (all, mine, only) = (0..team.size(), me..me + 1, 0..1);
        // Which places of the scratch are filled before, and read after.
        let (signature, before, after) = match kind {
            Kind::AllReduce(op) => (signature.reduction(op), only.clone(), only),
            Kind::ReduceScatter(op) => (signature.reduction(op), all, mine),
            Kind::Broadcast(root) => {
                (signature.extra(root as u64), 0..usize::from(me == root), only)
            }
            Kind::AllGather => (signature, mine, all),
            _ => (signature, all.clone(), all),
        };
        if count == 0 {
            return self.meet(team, Kind::Sync, signature);
        }
        let places = before.len().max(after.len());
        let (part, piece) = (count * width, staging.len() / places / 16 * 16);
        if piece == 0 {
            let reason = "the team's scratch is too small for its size; use symmetric memory";
            return refuse(self, team, kind.operation(), Error::invalid(kind.operation(), reason));
        }
        let queue = |turn: &mut InTurn| {
            for done in (0..part).step_by(piece) {
                let bytes = piece.min(part - done);
                let offset = |place| staging.start + place * bytes;
                // Whole parts lie as they do in the scratch, and so take one copy.
                let copies = |places: &std::ops::Range<usize>| {
                    let (first, step) =
                        (places.start, if bytes == part { places.len().max(1) } else { 1 });
                    places.clone().step_by(step).map(move |place| {
                        let scratch = Place::Heap { pe: self.world.rank, offset: offset(place) };
                        (scratch, (place - first) * part + done, bytes * step)
                    })
                };
                for (scratch, at, bytes) in copies(&before) {
                    let copy = Op::Copy { dst: scratch, src: src.place.advanced(at), bytes };
                    turn.submit(&copy, false)?;
                }
                let collective = Collective {
                    dst: offset(after.start),
                    src: offset(before.start),
                    count: bytes / width,
                    width,
                    dtype,
                    in_place: true,
                    ..without_data(team, kind, signature)
                };
                turn.submit(&Op::Collective(collective), false)?;
                for (scratch, at, bytes) in copies(&after) {
                    let copy = Op::Copy { dst: dst.place.advanced(at), src: scratch, bytes };
                    turn.submit(&copy, at + bytes == after.len() * part)?;
                }
            }
            Ok(())
        };
        let leases = [&team.lease, dst.lease, src.lease];
        // SAFETY: each piece lies within its part of a region, and within the team's scratch.
        unsafe { self.take_turn(team, &leases, Location::caller(), queue) }
    }
}
