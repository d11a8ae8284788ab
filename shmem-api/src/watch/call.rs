//! What is worth knowing about one call, besides its operation and its line.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::backend::{Collective, CollectiveKind, Op, Place, SignalUpdate, Wait};
use crate::internal::{pack_wait, unpack_wait};
use crate::{Operation, SignalOp};

/// A call's arguments. PEs are world ranks, and a `u64` that names something is a key of the journal's texts.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant says what its fields are")]
pub enum About {
    Nothing,
    /// The bytes that move, and the one other PE, if there is one.
    Data {
        bytes: usize,
        pe: Option<usize>,
    },
    /// A signal, after a put of these bytes.
    Signal {
        update: SignalUpdate,
        bytes: usize,
    },
    Wait(Wait),
    /// The team's collective of this number, among those on hosts or those on streams. `buffer` is the heap offset
    /// of its destination.
    Collective {
        team: u64,
        number: u64,
        bytes: usize,
        buffer: Option<usize>,
    },
    Kernel {
        name: u64,
    },
    /// A team that these members are making alone.
    NewTeam {
        members: u64,
    },
}

impl About {
    /// Describes an operation that is no collective.
    #[inline(always)]
    pub fn of(op: &Op) -> Self {
        match *op {
            Op::Put(put, Some(update)) | Op::PutFrom(_, put, Some(update)) => {
                Self::Signal { update, bytes: put.bytes * put.rows }
            }
            Op::Put(it, _) | Op::PutFrom(_, it, _) | Op::Get(it) | Op::GetInto(_, it) => {
                Self::Data { bytes: it.bytes * it.rows, pe: Some(it.pe) }
            }
            Op::Signal(update) => Self::Signal { update, bytes: 0 },
            Op::Atomic(atomic, _) => Self::Data { bytes: atomic.width, pe: Some(atomic.pe) },
            Op::Wait(wait, _) => Self::Wait(wait),
            Op::Copy { bytes, .. } => Self::Data { bytes, pe: None },
            Op::Fill { count, width, .. } => Self::Data { bytes: count * width, pe: None },
            Op::Fence | Op::Quiet | Op::Collective(_) => Self::Nothing,
        }
    }

    pub(crate) fn transfer(place: Place, bytes: usize) -> Self {
        Self::Data { bytes, pe: if let Place::Heap { pe, .. } = place { Some(pe) } else { None } }
    }

    /// The larger side of a collective among `size` members.
    #[inline(always)]
    pub fn bytes_of(call: &Collective, size: impl FnOnce() -> usize) -> usize {
        use CollectiveKind::*;
        let has_pieces = matches!(call.kind, AllGather | AllToAll | ReduceScatter(_));
        call.piece() * if has_pieces { size() } else { 1 }
    }
}

const DATA: u64 = 1;
const SET: u64 = 2;
const ADD: u64 = 3;
const WAIT: u64 = 4;
const COLLECTIVE: u64 = 5;
const KERNEL: u64 = 6;
const NEW_TEAM: u64 = 7;

/// One call, as a journal holds it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Call {
    pub operation: Operation,
    pub line: u64,
    pub about: About,
}

pub(super) type Words = [AtomicU64; 6];

impl Call {
    /// It leaves the words that it has no use for.
    #[inline(always)]
    pub(super) fn store(self, words: &Words) {
        let store = |tag: u64, values: &[u64]| {
            words[0].store(self.operation as u64 | tag << 8, Relaxed);
            words[1].store(self.line, Relaxed);
            words[2..].iter().zip(values).for_each(|(word, &value)| word.store(value, Relaxed));
        };
        let optional = |value: Option<usize>| value.map_or(u64::MAX, |value| value as u64);
        match self.about {
            About::Nothing => store(0, &[]),
            About::Data { bytes, pe } => store(DATA, &[bytes as u64, optional(pe)]),
            About::Signal { update: SignalUpdate { pe, offset, op }, bytes } => {
                let (SignalOp::Set(value) | SignalOp::Add(value)) = op;
                let tag = if let SignalOp::Set(_) = op { SET } else { ADD };
                store(tag, &[bytes as u64, pe as u64, offset as u64, value]);
            }
            About::Wait(wait) => store(WAIT, &pack_wait(&wait)),
            About::Collective { team, number, bytes, buffer } => {
                store(COLLECTIVE, &[bytes as u64, optional(buffer), team, number]);
            }
            About::Kernel { name } => store(KERNEL, &[name]),
            About::NewTeam { members } => store(NEW_TEAM, &[members]),
        }
    }

    /// Any words give some call, or none.
    pub(super) fn load(words: &Words) -> Option<Self> {
        let [head, line, a, b, c, d] = words.each_ref().map(|word| word.load(Relaxed));
        let (bytes, optional) = (a as usize, (b != u64::MAX).then_some(b as usize));
        let signal = |op| SignalUpdate { pe: b as usize, offset: c as usize, op };
        let about = match head >> 8 {
            DATA => About::Data { bytes, pe: optional },
            SET => About::Signal { update: signal(SignalOp::Set(d)), bytes },
            ADD => About::Signal { update: signal(SignalOp::Add(d)), bytes },
            WAIT => About::Wait(unpack_wait([a, b, c, d])),
            COLLECTIVE => About::Collective { team: c, number: d, bytes, buffer: optional },
            KERNEL => About::Kernel { name: a },
            NEW_TEAM => About::NewTeam { members: a },
            _ => About::Nothing,
        };
        Some(Self { operation: *Operation::ALL.get(usize::from(head as u8))?, line, about })
    }
}
