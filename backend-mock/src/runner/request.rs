//! What a block asks of its engine, and the checks that a call must pass first.

use std::ops::Range;

use shmem_api::backend::{Atomic, Transfer};
use shmem_api::internal::{atomic_on, comparison};
use shmem_api::{AtomicOp, Cmp};

use super::Heaps;
use super::abi::{Call, Kind, Origin};

/// A call that needs no other thread of its block. Its PE exists, its bytes lie in the heap, and its
/// words are aligned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Request {
    /// Only with a signal can the transfer be empty.
    Put(Transfer, Option<Atomic>),
    /// The source is the low bytes of the value.
    PutValue(Transfer, u64),
    Get(Transfer),
    GetNbi(Transfer),
    /// The destination is the result.
    GetValue(Transfer),
    Signal(Atomic),
    Atomic(Atomic),
    FetchingAtomic(Atomic),
    Fence,
    Quiet,
    Sync,
    /// A thread has run for long, or may be spinning.
    Pause,
}

/// One thread's wait for a word of its PE.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct WordWait {
    pub offset: usize,
    pub width: usize,
    pub cmp: Cmp,
    pub line: Origin,
    /// The value that ended it.
    pub found: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u32)]
#[expect(dead_code, reason = "only C++ makes these")]
pub(crate) enum AccessKind {
    Load,
    Store,
    /// CUDA's `atomicAdd` or one of its kin.
    DeviceAtomic,
}

/// An access that is no SHMEM call.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Access {
    pub addresses: Range<usize>,
    pub kind: AccessKind,
    /// The offset of its instruction in the module.
    pub code: u32,
}

/// An `Err` says what the kernel did wrong.
impl Heaps {
    fn pe(&self, call: &Call) -> Result<usize, String> {
        let n_pes = self.bases.len();
        usize::try_from(call.pe).ok().filter(|&pe| pe < n_pes).ok_or_else(|| {
            format!("there is no rank {} among {n_pes} PEs; use a rank in 0..{n_pes}", call.pe)
        })
    }

    fn offset(&self, what: &str, address: usize, bytes: usize) -> Result<usize, String> {
        let offset = address.wrapping_sub(self.bases[self.rank]);
        if offset <= self.capacity && bytes <= self.capacity - offset {
            return Ok(offset);
        }
        Err(format!(
            "the {what}, of {bytes} bytes, is not in this PE's symmetric memory; pass a pointer into \
             a buffer from `Pe::alloc`, not local or shared memory or the result of `peer_ptr`"
        ))
    }

    fn word(&self, &Call { word, width, .. }: &Call) -> Result<usize, String> {
        match word % width {
            0 => self.offset("word", word, width),
            past => Err(format!("the word of {width} bytes is misaligned by {past}; align it")),
        }
    }

    fn transfer(&self, call: &Call) -> Result<Transfer, String> {
        let (pe, bytes) = (self.pe(call)?, call.bytes);
        if bytes == 0 {
            return Ok(Transfer::contiguous(pe, 0, 0, 0));
        }
        let dst = self.offset("destination", call.dst, bytes)?;
        let src = self.offset("source", call.src, bytes)?;
        if pe == self.rank && dst != src && dst.abs_diff(src) < bytes {
            return Err(format!(
                "the source and the destination, of {bytes} bytes on this PE, overlap; use separate ranges"
            ));
        }
        Ok(Transfer::contiguous(pe, dst, src, bytes))
    }

    /// Gives `None` for a call that does nothing.
    pub(super) fn request(&self, call: &Call) -> Result<Option<Request>, String> {
        let Call { value, expected, width, .. } = *call;
        let on_word = |op| Ok::<_, String>(atomic_on(self.pe(call)?, self.word(call)?, width, op));
        let signal =
            || on_word(if call.op == 0 { AtomicOp::Set(value) } else { AtomicOp::Add(value) });
        let atomic = || {
            on_word(match call.op {
                0 => AtomicOp::Fetch,
                1 => AtomicOp::Set(value),
                2 => AtomicOp::CompareSwap { expected, new: value },
                3 => AtomicOp::Add(value),
                4 => AtomicOp::And(value),
                5 => AtomicOp::Or(value),
                _ => AtomicOp::Xor(value),
            })
        };
        let single = || {
            on_word(AtomicOp::Fetch)
                .map(|it| Transfer::contiguous(it.pe, it.offset, it.offset, width))
        };
        Ok(Some(match call.kind {
            Kind::Put | Kind::Get | Kind::GetNbi if call.bytes == 0 => {
                return self.pe(call).map(|_| None);
            }
            Kind::Put => Request::Put(self.transfer(call)?, None),
            Kind::PutSignal => Request::Put(self.transfer(call)?, Some(signal()?)),
            Kind::PutValue => Request::PutValue(single()?, value),
            Kind::Get => Request::Get(self.transfer(call)?),
            Kind::GetNbi => Request::GetNbi(self.transfer(call)?),
            Kind::GetValue => Request::GetValue(single()?),
            Kind::Signal => Request::Signal(signal()?),
            Kind::Atomic => Request::Atomic(atomic()?),
            Kind::FetchingAtomic => Request::FetchingAtomic(atomic()?),
            Kind::Fence => Request::Fence,
            Kind::Quiet => Request::Quiet,
            Kind::Sync => Request::Sync,
            Kind::Pause | Kind::Wait => Request::Pause,
            Kind::Diverged => {
                return Err("the block's threads disagree on a `_block` call; all of them must \
                            make it, with the same arguments"
                    .into());
            }
            Kind::WarpDiverged => {
                return Err(
                    "a warp's lanes disagree on a call; its mask must name the caller, and \
                            every lane that it names must make it, with the same mask"
                        .into(),
                );
            }
            Kind::Trap => return Err("an assertion failed, or the kernel trapped".into()),
            Kind::NoMemory => return Err("the host has no memory for a block's threads".into()),
        }))
    }

    pub(super) fn wait(&self, call: &Call) -> Result<WordWait, String> {
        let cmp = comparison(call.op, call.value);
        let (offset, Call { width, line, .. }) = (self.word(call)?, call);
        Ok(WordWait { offset, width: *width, cmp, line: *line, found: None })
    }
}
