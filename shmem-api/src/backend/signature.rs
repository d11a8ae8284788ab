//! The arguments of a collective, packed so that members can compare them.

use std::fmt;

use crate::error::who_did_what;
use crate::reduce_op::code_of;
use crate::{DType, Error, Operation, ReduceOp};

/// What the members of a team must agree on in a collective, as a few words that can travel beside
/// its flags. It prints as a description of the call.
///
/// The top 16 bits of each word are zero, so that a GPU can tag it and still store it indivisibly.
#[derive(Clone, Copy, Debug, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Signature([u64; 6]);

impl PartialEq for Signature {
    /// A derived one calls `memcmp`, inside every barrier.
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0).fold(0, |differences, (a, b)| differences | a ^ b) == 0
    }
}

const CODES: usize = 0;
const COUNT: usize = 1;
/// The width of elements that have no type. Those that have one leave it to the low bits of a factor.
const WIDTH: usize = 2;
const DST: usize = 3;
const SRC: usize = 4;
const EXTRA: usize = 5;

// The bytes of the codes word. A type or operator is stored plus one, so that zero means none.
const OPERATION: u32 = 0;
const DTYPE: u32 = 8;
const REDUCE_OP: u32 = 16;
const REFUSED: u64 = 1 << 24;
const IN_PLACE: u64 = 1 << 25;
const ON_HEAP: u64 = 1 << 26;
const FACTOR_TOP: u32 = 32;

const WORD_MASK: u64 = (1 << 48) - 1;

impl Signature {
    /// The signature of a collective that has no arguments.
    #[inline]
    pub fn new(operation: Operation) -> Self {
        Self([(operation as u64) << OPERATION, 0, 0, 0, 0, 0])
    }

    /// The error for members, given by world rank, whose signatures are not all equal.
    #[cold]
    pub fn mismatch(calls: impl IntoIterator<Item = (usize, Signature)>) -> Error {
        let calls = calls.into_iter().map(|(pe, call)| (pe, format!("entered {call}")));
        Error::Mismatch { calls: who_did_what(calls) }
    }

    #[inline]
    fn with(mut self, word: usize, bits: u64) -> Self {
        self.0[word] |= bits & WORD_MASK;
        self
    }

    pub(crate) fn refused(self) -> Self {
        self.with(CODES, REFUSED)
    }

    #[inline]
    pub(crate) fn elements(self, count: usize, width: usize, dtype: Option<DType>) -> Self {
        let (width, dtype) = dtype.map_or((width as u64, 0), |dtype| (0, dtype as u64 + 1));
        self.with(COUNT, count as u64).with(WIDTH, width).with(CODES, dtype << DTYPE)
    }

    /// As a call it would pass the words through memory, where a wider load stalls on them.
    #[inline(always)]
    pub(crate) fn reduction(self, op: ReduceOp) -> Self {
        let factor = if let ReduceOp::ScaledSum(factor) = op { factor.get().to_bits() } else { 0 };
        let codes = (code_of(op) as u64 + 1) << REDUCE_OP | factor >> 48 << FACTOR_TOP;
        self.with(CODES, codes).with(WIDTH, factor)
    }

    fn reduce_op(&self) -> Option<ReduceOp> {
        let factor = f64::from_bits(self.0[CODES] >> FACTOR_TOP << 48 | self.0[WIDTH]);
        let known = ReduceOp::ALL.get(self.code(REDUCE_OP).checked_sub(1)?);
        Some(known.copied().unwrap_or(ReduceOp::scaled_sum(factor)))
    }

    #[inline]
    pub(crate) fn buffers(self, dst: usize, src: usize) -> Self {
        self.with(CODES, ON_HEAP).with(DST, dst as u64).with(SRC, src as u64)
    }

    #[inline]
    pub(crate) fn in_place(self, buffer: usize) -> Self {
        self.with(CODES, ON_HEAP | IN_PLACE).with(DST, buffer as u64)
    }

    /// Whether they differ in nothing but their placements.
    #[inline]
    pub(crate) fn agrees_with(&self, other: &Self) -> bool {
        self == other
            || self.0[CODES] & ON_HEAP == 0
                && with_placement(*self, [0; 2]) == with_placement(*other, [0; 2])
    }

    /// The same call on any memory.
    #[inline]
    pub(crate) fn anywhere(mut self) -> Self {
        self.0[CODES] &= !(ON_HEAP | IN_PLACE);
        with_placement(self, [0; 2])
    }

    /// A root, a norm's row length, or a digest of an all-to-all-v's other arguments.
    #[inline]
    pub(crate) fn extra(self, value: u64) -> Self {
        self.with(EXTRA, value)
    }

    /// The call that this describes, even where a sync stands in for it.
    #[inline]
    pub fn operation(&self) -> Option<Operation> {
        Operation::ALL.get(self.code(OPERATION)).copied()
    }

    /// The team rank of the root, if the call has one.
    pub fn root(&self) -> Option<usize> {
        use Operation::*;
        matches!(self.operation()?, Broadcast | Reduce | Scatter | Gather)
            .then_some(self.0[EXTRA] as usize)
    }

    #[inline]
    fn code(&self, shift: u32) -> usize {
        usize::from((self.0[CODES] >> shift) as u8)
    }
}

/// Bit `i` is set if word `i` of a [`Signature`] holds a placement.
pub const PLACEMENT_WORDS: u32 = 1 << DST | 1 << SRC;

/// Puts two 48-bit values, which say where a member's memory is, into the signature of a call on any
/// memory. They replace any earlier ones, which are zero at first. They are compared, but never printed.
#[inline]
pub fn with_placement(mut call: Signature, [dst, src]: [u64; 2]) -> Signature {
    (call.0[DST], call.0[SRC]) = (dst & WORD_MASK, src & WORD_MASK);
    call
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = &self.0;
        let Some(operation) = self.operation() else {
            return write!(f, "an unknown collective {words:x?}");
        };
        write!(f, "{operation}")?;
        if words[CODES] & REFUSED != 0 {
            return write!(f, " with arguments that were refused");
        }
        if let Some(op) = self.reduce_op() {
            write!(f, " ({op})")?;
        }
        let has_own_lengths = words[CODES] & ON_HEAP == 0
            && matches!(
                operation,
                Operation::AllToAllV | Operation::AllToAllUneven | Operation::AllGatherUneven
            );
        let count = if has_own_lengths { "any number".into() } else { words[COUNT].to_string() };
        match DType::ALL.get(self.code(DTYPE).wrapping_sub(1)) {
            Some(dtype) => write!(f, " of {count} x {dtype}")?,
            None if words[WIDTH] != 0 => write!(f, " of {count} x {} bytes", words[WIDTH])?,
            None => {}
        }
        if words[CODES] & IN_PLACE != 0 {
            write!(f, " in place at heap offset {:#x}", words[DST])?;
        } else if words[CODES] & ON_HEAP != 0 {
            write!(f, " from heap offset {:#x} to {:#x}", words[SRC], words[DST])?;
        }
        match operation {
            _ if self.root().is_some() => write!(f, " with root {}", words[EXTRA]),
            Operation::AllReduceRmsNorm => write!(f, " in rows of {}", words[EXTRA]),
            Operation::AllToAllV if has_own_lengths => write!(f, " with views"),
            Operation::AllToAllV => {
                write!(f, " with count buffers and capacity that hash to {:#x}", words[EXTRA])
            }
            _ => Ok(()),
        }
    }
}
