//! Stream operations as plain data. Offsets and sizes are in bytes, and PEs are world ranks.

use std::fmt;
use std::ops::Range;

use crate::{AtomicOp, Cmp, DType, Operation, ReduceOp, SignalOp};

/// One operation on a stream. A backend answers a variant that it does not know with
/// [`Error::Unsupported`](crate::Error::Unsupported).
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Op {
    /// Copies from this PE's heap to another's, and then updates a signal there if one is given.
    /// Only with a signal can the transfer be empty.
    Put(Transfer, Option<SignalUpdate>),
    /// Copies from another PE's heap to this one's. It is never empty.
    Get(Transfer),
    /// Updates a signal.
    Signal(SignalUpdate),
    /// Performs an atomic, and stores the old value at an offset of this PE if one is given.
    Atomic(Atomic, Option<usize>),
    /// Waits for signals, and stores the index of one that ended the wait, as a `u64`, at an offset
    /// of this PE if one is given.
    Wait(Wait, Option<usize>),
    /// Orders this stream's earlier puts, signals and atomics to each PE before its later ones.
    Fence,
    /// Waits until this stream's earlier puts, signals and atomics have landed.
    Quiet,
    /// Copies between mapped places that do not overlap. It is complete when the stream moves on.
    #[non_exhaustive]
    Copy {
        /// Where to.
        dst: Place,
        /// Where from.
        src: Place,
        /// How much; never zero.
        bytes: usize,
    },
    /// Repeats one element over this PE's heap.
    #[non_exhaustive]
    Fill {
        /// The offset, a multiple of `width`.
        dst: usize,
        /// How many elements; never zero.
        count: usize,
        /// The element's size: 1, 2, 4 or 8.
        width: usize,
        /// The element, zero-extended.
        bits: u64,
    },
    /// A collective.
    Collective(Collective),
    /// A put whose source is at this place, outside this PE's heap. It is one run, which is never empty,
    /// and its `src` is zero.
    PutFrom(Place, Transfer, Option<SignalUpdate>),
    /// The same for a get and its destination.
    GetInto(Place, Transfer),
}

impl Op {
    /// What kind of operation this is.
    #[inline]
    pub fn operation(&self) -> Operation {
        match self {
            Self::Put(_, Some(_)) | Self::PutFrom(.., Some(_)) => Operation::PutSignal,
            Self::Put(transfer, None) if transfer.rows > 1 => Operation::PutStrided,
            Self::Put(..) | Self::PutFrom(..) => Operation::Put,
            Self::Get(transfer) if transfer.rows > 1 => Operation::GetStrided,
            Self::Get(_) | Self::GetInto(..) => Operation::Get,
            Self::Signal(_) => Operation::Signal,
            Self::Atomic(..) => Operation::Atomic,
            Self::Wait(..) => Operation::Wait,
            Self::Fence => Operation::Fence,
            Self::Quiet => Operation::Quiet,
            Self::Copy { .. } => Operation::Copy,
            Self::Fill { .. } => Operation::Fill,
            Self::Collective(collective) => collective.kind.operation(),
        }
    }
}

/// The first byte of some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields' names say it all")]
#[non_exhaustive]
pub enum Place {
    /// In a PE's symmetric heap.
    Heap { pe: usize, offset: usize },
    /// In memory of this PE's device that is not symmetric.
    Private { address: usize },
}

impl Place {
    /// The place that lies `bytes` further on.
    #[inline]
    pub fn advanced(self, bytes: usize) -> Self {
        match self {
            Self::Heap { pe, offset } => Self::Heap { pe, offset: offset + bytes },
            Self::Private { address } => Self::Private { address: address + bytes },
        }
    }
}

/// The shape of a put or get: `rows` runs of `bytes` each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transfer {
    /// The other PE, which may be this one.
    pub pe: usize,
    /// The destination's offset.
    pub dst: usize,
    /// The source's offset.
    pub src: usize,
    /// The size of one run.
    pub bytes: usize,
    /// How many runs; at least 1.
    pub rows: usize,
    /// From the start of one run to the next in the destination; at least `bytes`.
    pub dst_stride: usize,
    /// The same in the source, where runs may overlap.
    pub src_stride: usize,
}

impl Transfer {
    /// A transfer of one run.
    #[inline]
    pub fn contiguous(pe: usize, dst: usize, src: usize, bytes: usize) -> Self {
        Self { pe, dst, src, bytes, rows: 1, dst_stride: bytes, src_stride: bytes }
    }

    /// The destination and source offsets of each run.
    #[inline]
    pub fn runs(&self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.rows)
            .map(|row| (self.dst + row * self.dst_stride, self.src + row * self.src_stride))
    }
}

/// A change to a 64-bit signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SignalUpdate {
    /// Whose signal.
    pub pe: usize,
    /// The signal's offset.
    pub offset: usize,
    /// The change.
    pub op: SignalOp,
}

impl SignalUpdate {
    /// The atomic that makes this change.
    #[inline]
    pub fn as_atomic(&self) -> Atomic {
        Atomic { pe: self.pe, offset: self.offset, width: 8, op: self.op.into() }
    }
}

/// An atomic on one number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Atomic {
    /// Whose number.
    pub pe: usize,
    /// Its offset, a multiple of `width`.
    pub offset: usize,
    /// Its size: 4 or 8.
    pub width: usize,
    /// The operation, with zero-extended operands.
    pub op: AtomicOp<u64>,
}

/// A wait for consecutive signals of this PE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Wait {
    /// The first signal's offset.
    pub offset: usize,
    /// How many signals; at least 1.
    pub count: usize,
    /// The condition.
    pub cmp: Cmp,
    /// Whether one signal is enough. Otherwise each must meet the condition, one after the other.
    pub any: bool,
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.count, self.any) {
            (1, _) => write!(f, "the signal")?,
            (count, true) => write!(f, "one of the {count} signals")?,
            (count, false) => write!(f, "each of the {count} signals")?,
        }
        write!(f, " at heap offset {:#x} becoming {}", self.offset, self.cmp)
    }
}

/// A collective on a stream.
///
/// Buffers are made of *pieces* of `count` elements. With `n` members:
///
/// | Kind | Pieces in `src` | Pieces in `dst` | In place |
/// |---|---|---|---|
/// | broadcast, all-reduce | 1 | 1 | `dst == src` |
/// | all-gather | 1 | `n` | `src` is this member's piece of `dst` |
/// | reduce-scatter | `n` | 1 | `dst` is this member's piece of `src` |
/// | all-to-all | `n` | `n` | `dst == src` |
///
/// Otherwise the two do not overlap.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Collective {
    /// The team's slot.
    pub team: usize,
    /// Which collective.
    pub kind: CollectiveKind,
    /// This PE's destination offset.
    pub dst: usize,
    /// This PE's source offset.
    pub src: usize,
    /// The elements in one piece, which may be none. For all-to-all-v, those that `src` holds.
    pub count: usize,
    /// The size of one element.
    pub width: usize,
    /// The element type; always given for a reduction.
    pub dtype: Option<DType>,
    /// Whether the buffers overlap as the table says.
    pub in_place: bool,
    /// What the members compare.
    pub signature: super::Signature,
}

impl Collective {
    /// The size of one piece.
    #[inline]
    pub fn piece(&self) -> usize {
        self.count * self.width
    }

    /// The offsets that the source covers, in a team of `size` members.
    #[inline]
    pub fn src_range(&self, size: usize) -> Range<usize> {
        use CollectiveKind::*;
        let pieces = match self.kind {
            AllToAll | ReduceScatter(_) => size,
            Barrier | Sync | Broadcast(_) | AllGather | AllToAllV { .. } | AllReduce(_) => 1,
        };
        self.src..self.src + self.piece() * pieces
    }

    /// The offsets that the destination covers, in a team of `size` members.
    #[inline]
    pub fn dst_range(&self, size: usize) -> Range<usize> {
        use CollectiveKind::*;
        let bytes = match self.kind {
            AllGather | AllToAll => self.piece() * size,
            AllToAllV { capacity, .. } => capacity * self.width,
            Barrier | Sync | Broadcast(_) | ReduceScatter(_) | AllReduce(_) => self.piece(),
        };
        self.dst..self.dst + bytes
    }
}

/// Where an operation stands in a *turn* at a team: the operations of one collective call, which are a
/// [`Collective`], or several between copies to and from the team's staging memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Turn {
    /// The team's slot.
    pub team: usize,
    /// Whether the operation is the first.
    pub opens: bool,
    /// Whether it is the last. One that fails is the last too.
    pub closes: bool,
    /// Whether it goes into a graph, ours or the stream's owner's.
    pub is_captured: bool,
}

/// Which collective a [`Collective`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CollectiveKind {
    /// A quiet, then a sync.
    Barrier,
    /// Waits until every member's stream has arrived. It also stands in for a collective that this
    /// PE refused, under a signature that says so, so that the other members do not wait in vain.
    Sync,
    /// Every member gets the source of the member with this team rank.
    Broadcast(usize),
    /// Piece `i` of every destination is member `i`'s source.
    AllGather,
    /// Piece `i` of member `j`'s destination is piece `j` of member `i`'s source.
    AllToAll,
    /// All-to-all with packed pieces of uneven size. Counts that exceed a buffer fail the world with
    /// [`Error::Counts`](crate::Error::Counts).
    #[non_exhaustive]
    AllToAllV {
        /// The offset of one `u64` per member: the elements to send to it.
        send_counts: usize,
        /// The offset of one `u64` per member, which is set to the elements received from it.
        recv_counts: usize,
        /// The elements that the destination holds.
        capacity: usize,
    },
    /// Member `j`'s destination is the reduction of piece `j` of every source.
    ReduceScatter(ReduceOp),
    /// Every destination is the reduction of every source.
    AllReduce(ReduceOp),
}

impl CollectiveKind {
    /// What kind of operation this is.
    #[inline]
    pub fn operation(self) -> Operation {
        match self {
            Self::Barrier => Operation::Barrier,
            Self::Sync => Operation::Sync,
            Self::Broadcast(_) => Operation::Broadcast,
            Self::AllGather => Operation::AllGather,
            Self::AllToAll => Operation::AllToAll,
            Self::AllToAllV { .. } => Operation::AllToAllV,
            Self::ReduceScatter(_) => Operation::ReduceScatter,
            Self::AllReduce(_) => Operation::AllReduce,
        }
    }
}
