//! Collectives on memory that need not be symmetric.

use std::sync::Arc;

use super::{Collective, Place};
use crate::{DType, Error, Operation};

/// A collective that moves data, whose members each choose their own memory, symmetric or not, and whether
/// to work in place.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AnyCollective {
    /// Its `dst` and `src` are zero. Its `in_place` is this member's, and its signature says nothing of
    /// that or of memory. Its `count` is not zero, except in an all-to-all-v.
    pub call: Collective,
    /// The destination, which this PE's device can address.
    pub dst: Place,
    /// The source, likewise.
    pub src: Place,
    /// With one, the call is a sum over whole rows, and `dst` gets what the norm makes of the sums.
    pub norm: Option<Norm>,
    /// In an all-to-all-v, these take the place of the offsets in `call`. Its `count` and capacity are then
    /// this member's own.
    pub parts: Option<Parts>,
    /// Whether this member drops the result of an all-reduce, as all but the root of a reduce do. Its `dst`
    /// is then its `src`, and must not be written.
    pub discards: bool,
}

impl AnyCollective {
    #[inline]
    pub(crate) fn new(call: Collective, dst: Place, src: Place) -> Self {
        Self { call, dst, src, norm: None, parts: None, discards: false }
    }

    /// The call that the program made.
    #[inline]
    pub fn operation(&self) -> Operation {
        self.call.signature.operation().unwrap_or(self.call.kind.operation())
    }

    /// The sizes of its parts, if the host knows them.
    #[inline]
    pub fn sizes(&self) -> Option<&Sizes> {
        if let Some(Parts::Known(sizes)) = &self.parts { Some(sizes) } else { None }
    }
}

/// How long the parts of an all-to-all-v are. All members pass the same variant.
#[derive(Clone, Debug, PartialEq)]
pub enum Parts {
    /// Memory has a `u64` for each member.
    Counted {
        /// The elements to send, which are read when the call runs.
        sent: Place,
        /// These are set to the elements received.
        received: Place,
    },
    /// The host knows. Scatters, gathers and the uneven collectives are all this.
    Known(Arc<Sizes>),
}

/// The elements that a member trades with each, by team rank. They fill its source and its destination.
///
/// If any member expects other than it is sent, all fail with [`Sizes::mismatch`] before anything is written.
/// If the call is `in_place`, this member's part for itself is already where it belongs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sizes {
    /// The parts of the source.
    pub sent: Vec<u64>,
    /// The parts of the destination.
    pub expected: Vec<u64>,
    /// Whether each part that is sent is the whole source. It is the same on all members.
    pub is_shared: bool,
}

impl Sizes {
    /// The error for a part on whose size its sender and its receiver, given by world rank, disagree.
    #[cold]
    pub fn mismatch((from, sent): (usize, u64), (to, expected): (usize, u64)) -> Error {
        let calls = format!(
            "PE {from} sends {sent} elements to PE {to}, which expects {expected}; \
             give both the same size for that part"
        );
        Error::Mismatch { calls }
    }
}

/// Adding a residual to rows of sums, and their RMS norm. Each step is an IEEE operation on `f32`, none
/// is fused, and *round* is to the nearest value of `dtype`:
///
/// 1. `x = round(sum + residual)`, which replaces the residual.
/// 2. The squares of each 16 bytes of a row are added in order. Each 32 such sums are added as a tree,
///    neighbours first, and those trees' sums in order. What the row lacks counts as zero.
/// 3. `y = round(x * (1 / sqrt(squares / row + eps)) * w)`, where `w` is the weight, or 1 plus it.
/// 4. The destination gets `y`, or for FP8 the nearest E4M3 value to `y * (1 / scale)`, kept within ±448.
///    A scale that is not given is `max(largest |y| / 448, 2^-126)`, or NaN if any `y` is.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Norm {
    /// `F16`, `Bf16` or `F32`.
    pub dtype: DType,
    /// The elements in a row, from 1 to 16,384.
    pub row: usize,
    /// As many elements as the source. It overlaps nothing else.
    pub residual: Place,
    /// One row.
    pub weight: Place,
    /// Added to the mean square.
    pub eps: f32,
    /// Whether the weight is an offset from 1.
    pub adds_one: bool,
    /// If the destination has a byte for each element: which elements share a scale, and the `f32` scales
    /// in the order of their elements.
    pub fp8: Option<(Scaling, Place)>,
}

impl Norm {
    /// The most elements in a row.
    pub const LONGEST_ROW: usize = 16_384;

    /// The size of a row of the source.
    #[inline]
    pub fn row_bytes(&self) -> usize {
        self.row * self.dtype.size()
    }

    /// The size of a row of the destination.
    #[inline]
    pub fn dst_row_bytes(&self) -> usize {
        if self.fp8.is_some() { self.row } else { self.row_bytes() }
    }

    /// The size of the scales that are written for each row.
    #[inline]
    pub fn scale_row_bytes(&self) -> usize {
        let group = self.fp8.and_then(|(scaling, _)| scaling.group(self.row));
        group.map_or(0, |group| self.row / group * size_of::<f32>())
    }

    /// The norm and the destination of what follows the first `rows` rows.
    pub fn skip_rows(&self, rows: usize, dst: Place) -> (Self, Place) {
        let residual = self.residual.advanced(rows * self.row_bytes());
        let skipped = rows * self.scale_row_bytes();
        let fp8 = self.fp8.map(|(scaling, scales)| (scaling, scales.advanced(skipped)));
        (Self { residual, fp8, ..*self }, dst.advanced(rows * self.dst_row_bytes()))
    }
}

/// Which elements of FP8 output share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scaling {
    /// All. The scale is read, where the others are written.
    Static,
    /// Those of a row.
    PerRow,
    /// This many neighbours: a power of two from 8 to 128 that divides the row.
    PerGroup(usize),
}

impl Scaling {
    /// How many neighbours in rows of `row` elements get a scale of their own, unless it is static.
    #[inline]
    pub fn group(self, row: usize) -> Option<usize> {
        match self {
            Self::Static => None,
            Self::PerRow => Some(row),
            Self::PerGroup(group) => Some(group),
        }
    }
}
