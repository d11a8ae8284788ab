//! What a block asks of its engine, and the checks that a call must pass first.

use std::ops::Range;
use std::{fmt, ptr, slice};

use shmem_api::backend::{Atomic, Transfer};
use shmem_api::internal::{atomic_on, combining, comparison, kernel_message};
use shmem_api::{AtomicOp, DType, ReduceOp};

use super::Heaps;
use super::abi::{Call, Kind, Origin, Rules};

/// Between an address of this PE's and an offset of a PE's heap. The two are equal or disjoint.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Move {
    pub local: usize,
    pub pe: usize,
    pub offset: usize,
    pub bytes: usize,
    pub is_blocking: bool,
}

/// A call that needs no other thread of its block. Its PE and its team exist, its offsets lie in the heap,
/// and its words are aligned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Request {
    /// Only with a signal can it be empty.
    Put(Move, Option<Atomic>),
    /// The source is the low bytes of the value.
    PutValue(Transfer, u64),
    Get(Move),
    /// The destination is the result.
    GetValue(Transfer),
    Signal(Atomic),
    /// It vouches only for what came before the block.
    ReadySignal(Atomic),
    Atomic(Atomic),
    FetchingAtomic(Atomic),
    Fence,
    Quiet,
    /// Enters a sync of the team in this slot, and gives the count that [`Awaited::Members`] then has.
    Arrive {
        slot: usize,
        signature: u64,
    },
    Test(Condition),
    /// A thread has run for long, or may be spinning.
    Pause,
}

/// On a word of this PE.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Condition {
    pub offset: usize,
    pub width: usize,
    /// The PE that is to update it, if the kernel says.
    pub from: Option<usize>,
    /// The sign bit of a signed word. With that flipped, unsigned order holds.
    sign: u64,
    /// The number of a `Cmp`, and its operand.
    relation: u16,
    bound: u64,
}

impl Condition {
    pub fn holds(&self, value: u64) -> bool {
        comparison(self.relation.into(), self.bound ^ self.sign).holds(value ^ self.sign)
    }

    /// A value of the word, as a number.
    pub fn number(&self, value: u64) -> i128 {
        i128::from(value ^ self.sign) - i128::from(self.sign)
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let relation = ["==", "!=", ">", ">=", "<", "<="][usize::from(self.relation) % 6];
        write!(f, "{relation} {}", self.number(self.bound))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Awaited {
    Word(Condition),
    /// The arrival of all members of the team in a slot.
    Members {
        slot: usize,
        count: u64,
    },
}

/// A thread that has several goes on after any one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Wait {
    pub thread: u16,
    pub awaited: Awaited,
    pub line: Origin,
    /// The value that ended it.
    pub found: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
#[expect(dead_code, reason = "only C++ makes these")]
pub(crate) enum AccessKind {
    Load,
    Store,
    /// CUDA's `atomicAdd` or one of its kin.
    DeviceAtomic,
    /// Their `_system` forms.
    SystemAtomic,
    /// These two are volatile or relaxed.
    FlagLoad,
    FlagStore,
    /// An interpreted kernel's atomic, which is atomic with every other kind.
    FlagUpdate,
}

impl AccessKind {
    pub fn is_plain(self) -> bool {
        matches!(self, Self::Load | Self::Store)
    }

    pub fn writes(self) -> bool {
        !matches!(self, Self::Load | Self::FlagLoad)
    }
}

/// An access that is no SHMEM call.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Access {
    pub addresses: Range<usize>,
    pub kind: AccessKind,
    /// The offset of its instruction in the module.
    pub code: u32,
    /// [`SEVERAL`](Self::SEVERAL) if it stands for those of more than one.
    pub thread: u16,
}

impl Access {
    pub const SEVERAL: u16 = u16::MAX;
}

/// An `Err` says what the kernel did wrong.
impl Heaps {
    fn pe(&self, pe: i32) -> Result<usize, String> {
        let n_pes = self.bases.len();
        usize::try_from(pe).ok().filter(|&pe| pe < n_pes).ok_or_else(|| {
            format!("there is no rank {pe} among {n_pes} PEs; use a rank in 0..{n_pes}")
        })
    }

    fn offset(&self, what: &str, address: usize, bytes: usize) -> Result<usize, String> {
        let offset = address.wrapping_sub(self.bases[self.rank]);
        if offset <= self.capacity && bytes <= self.capacity - offset {
            return Ok(offset);
        }
        Err(format!(
            "the {what}, of {bytes} bytes, is not in this PE's symmetric memory; pass a pointer into \
             a symmetric buffer, not local or shared memory or the result of `peer_ptr`"
        ))
    }

    pub(super) fn peer_address(&self, address: usize, pe: i32) -> Result<usize, String> {
        let (base, offset) = (self.bases[self.pe(pe)?], self.offset("target", address, 1)?);
        Ok(if base == 0 { 0 } else { base + offset })
    }

    /// Whether an address is of anything but a peer's heap.
    pub(super) fn is_own(&self, address: usize) -> bool {
        let holds = |&base: &usize| base != 0 && address.wrapping_sub(base) < self.capacity;
        self.bases.iter().position(holds).is_none_or(|pe| pe == self.rank)
    }

    fn word(&self, &Call { word, width, .. }: &Call) -> Result<usize, String> {
        match word % width {
            0 => self.offset("word", word, width),
            past => Err(format!("the word of {width} bytes is misaligned by {past}; align it")),
        }
    }

    fn moving(&self, call: &Call, is_get: bool) -> Result<Move, String> {
        let (pe, bytes) = (self.pe(call.pe)?, call.bytes);
        let is_blocking = matches!(call.kind, Kind::Put | Kind::Get);
        let [(near, local), (far, remote)] = match is_get {
            true => [("destination", call.dst), ("source", call.src)],
            false => [("source", call.src), ("destination", call.dst)],
        };
        if bytes == 0 {
            return Ok(Move { local, pe, offset: 0, bytes, is_blocking });
        }
        let offset = self.offset(far, remote, bytes)?;
        // A vendor's network reaches only symmetric memory.
        let by_network = call.line.rules != Rules::Ours && self.bases[pe] == 0;
        if by_network || self.offset(near, local, 1).is_ok() {
            self.offset(near, local, bytes)?;
        }
        if self.bases[pe] != 0 && (1..bytes).contains(&local.abs_diff(self.bases[pe] + offset)) {
            return Err(format!(
                "the source and the destination, of {bytes} bytes on this PE, overlap; use separate ranges"
            ));
        }
        Ok(Move { local, pe, offset, bytes, is_blocking })
    }

    fn condition(&self, call: &Call) -> Result<Condition, String> {
        let (width, sign) = (call.width, u64::from(call.is_signed) << (8 * call.width - 1));
        Ok(Condition {
            offset: self.word(call)?,
            width,
            from: call.pe.try_into().ok(),
            sign,
            relation: call.op,
            bound: call.value,
        })
    }

    fn slot(&self, call: &Call) -> Result<usize, String> {
        let slot = usize::try_from(call.pe).ok().filter(|slot| self.teams.contains_key(slot));
        slot.ok_or_else(|| format!("{} is no team; pass a `PeTeam` as an argument", call.pe))
    }

    /// Gives `None` for a call that does nothing.
    pub(super) fn request(&self, call: &Call) -> Result<Option<Request>, String> {
        let Call { value, expected, width, .. } = *call;
        let on_word =
            |op| Ok::<_, String>(atomic_on(self.pe(call.pe)?, self.word(call)?, width, op));
        let signal =
            || on_word(if call.op == 0 { AtomicOp::Set(value) } else { AtomicOp::Add(value) });
        let typed = |op, [narrow, wide]: [DType; 2]| {
            combining(op, if width == 4 { narrow } else { wide }, value).expect("each has one")
        };
        let atomic = || {
            on_word(match call.op {
                0 => AtomicOp::Fetch,
                1 => AtomicOp::Set(value),
                2 => AtomicOp::CompareSwap { expected, new: value },
                3 => AtomicOp::Add(value),
                4 => AtomicOp::And(value),
                5 => AtomicOp::Or(value),
                6 => AtomicOp::Xor(value),
                7 => AtomicOp::Min(value),
                8 => AtomicOp::Max(value),
                9 => typed(ReduceOp::Min, [DType::I32, DType::I64]),
                10 => typed(ReduceOp::Max, [DType::I32, DType::I64]),
                _ => typed(ReduceOp::Sum, [DType::F32, DType::F64]),
            })
        };
        let single = || {
            on_word(AtomicOp::Fetch)
                .map(|it| Transfer::contiguous(it.pe, it.offset, it.offset, width))
        };
        Ok(Some(match call.kind {
            Kind::Put | Kind::PutNbi | Kind::Get | Kind::GetNbi
                if call.bytes == 0 && width == 0 =>
            {
                return self.pe(call.pe).map(|_| None);
            }
            Kind::Put | Kind::PutNbi => {
                Request::Put(self.moving(call, false)?, (width > 0).then(signal).transpose()?)
            }
            Kind::PutValue => Request::PutValue(single()?, value),
            Kind::Get | Kind::GetNbi => Request::Get(self.moving(call, true)?),
            Kind::GetValue => Request::GetValue(single()?),
            Kind::Signal => Request::Signal(signal()?),
            Kind::ReadySignal => Request::ReadySignal(signal()?),
            Kind::Atomic => Request::Atomic(atomic()?),
            Kind::FetchingAtomic => Request::FetchingAtomic(atomic()?),
            Kind::Fence => Request::Fence,
            Kind::Quiet => Request::Quiet,
            Kind::Arrive => Request::Arrive { slot: self.slot(call)?, signature: value },
            Kind::Test => Request::Test(self.condition(call)?),
            Kind::Pause | Kind::Wait | Kind::Sync => Request::Pause,
            Kind::Diverged => {
                return Err(
                    "the threads disagree on a call of a block or a warp; all of them must \
                            make it, with the same arguments"
                        .into(),
                );
            }
            Kind::WarpDiverged => {
                return Err(
                    "a warp's lanes disagree on a call; its mask must name the caller, and \
                            every lane that it names must make it, with the same mask"
                        .into(),
                );
            }
            Kind::TooEarly => {
                return Err(
                    "a thread of an early launch touches global memory, makes a call or ends before \
                     `await_previous_kernel`; call that first in every thread"
                        .into(),
                );
            }
            Kind::Trap => return Err("an assertion failed, or the kernel trapped".into()),
            Kind::Fail => {
                // SAFETY: the header passes an array of the kernel's, with its size.
                let text = unsafe {
                    slice::from_raw_parts(ptr::with_exposed_provenance(call.src), call.bytes)
                };
                return Err(kernel_message(text, [width as u64, value, expected]));
            }
            Kind::NoMemory => return Err("the host has no memory for a block's threads".into()),
        }))
    }

    pub(super) fn wait(&self, thread: u16, call: &Call) -> Result<Wait, String> {
        let awaited = match call.kind {
            Kind::Sync => Awaited::Members { slot: self.slot(call)?, count: call.value },
            _ => Awaited::Word(self.condition(call)?),
        };
        Ok(Wait { thread, awaited, line: call.line, found: None })
    }
}
