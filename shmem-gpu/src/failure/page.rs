//! The error page: host memory through which kernels report a failure, and the host releases their spins.

use std::mem::offset_of;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use bytemuck::{cast, cast_slice};
use shmem_api::backend::{Envelope, Route, Signature, Sizes};
use shmem_api::internal::{OwnFailure, comparison, kernel_message, timeout, unpack_wait};
use shmem_api::{Error, Result};

use crate::kernels::{ErrorCode, ErrorPage, Hold, SIGNATURE_WORDS};
use crate::vendor::{Atomics, Driver};

const ABORT: usize = offset_of!(ErrorPage, abort) / 8;
const CULPRIT: usize = offset_of!(ErrorPage, culprit) / 8;
const PROGRESS: usize = offset_of!(ErrorPage, progress) / 8;
const CODE: usize = offset_of!(ErrorPage, code) / 8;
const DETAILS: usize = offset_of!(ErrorPage, details) / 8;
const HOLD: usize = offset_of!(ErrorPage, hold) / 8;
const TEXT: usize = offset_of!(ErrorPage, text) / 8;
const SIGNATURES: usize = size_of::<ErrorPage>() / 8;

/// What is known without asking the device.
pub(crate) struct FirstFailure {
    words: &'static [AtomicU64],
    /// Where kernels see the [`ErrorPage`].
    pub address: usize,
    /// The error with which the host ended the world.
    pub on_host: OwnFailure,
}

/// The failure of a call in one of the program's own kernels, if `code` is such.
fn kernel_failure(pe: usize, after: Duration, code: u64, details: [u64; 4]) -> Option<Error> {
    let ([line, subject, more, value], is) = (details, |other: ErrorCode| code == other as u64);
    let (line, from) = (line as u32, (line >> 32).checked_sub(1));
    let missing = Vec::from_iter(from.map(|pe| pe as usize));
    let timeout =
        |waiting_for| Error::Timeout { pe, waiting_for, missing, last_calls: String::new(), after };
    // A Triton kernel does not know its line.
    let [who, at] = match line {
        0 => ["a call".into(), "in a kernel".into()],
        _ => [format!("line {line}"), format!("at line {line} of a kernel")],
    };
    let refusal = |why| Error::Vendor { call: "a kernel", message: format!("{who} {why}") };
    Some(if is(ErrorCode::KernelWait) {
        let cmp = comparison(more, value);
        timeout(format!("the word at heap offset {subject:#x} becoming {cmp}, {at}"))
    } else if is(ErrorCode::KernelSync) {
        timeout(format!("word from PE {subject} in the sync or barrier {at}"))
    } else if is(ErrorCode::KernelRank) {
        let rank = subject as i64;
        refusal(format!("names PE {rank}, but there are {more}; use a rank in 0..{more}"))
    } else if is(ErrorCode::KernelAtomic) {
        refusal(format!("has an atomic on PE {subject}, but {}", Atomics::Adds.shortfall()))
    } else if is(ErrorCode::KernelAdd) {
        let why = Atomics::None.shortfall();
        refusal(format!("has an atomic or a signal add on PE {subject}, but {why}"))
    } else {
        return None;
    })
}

/// The failure of a send or receive between this PE and its peer, if `code` is such.
fn message_failure(
    [pe, peer]: [usize; 2],
    after: Duration,
    code: u64,
    details: [u64; 4],
) -> Option<Error> {
    let ([_, route, own, wanted], is) = (details, |other: ErrorCode| code == other as u64);
    let route = Route { peer: route as usize / 2, is_send: route % 2 == 1 };
    if is(ErrorCode::MessageTimeout) {
        let (waiting_for, last_calls) = (route.describe(cast(own), peer), String::new());
        Some(Error::Timeout { pe, waiting_for, missing: vec![peer], last_calls, after })
    } else if is(ErrorCode::MessageMismatch) {
        Some(Envelope::mismatch((pe, cast(own)), (peer, cast(wanted))))
    } else {
        is(ErrorCode::MessageOverlap).then(|| route.overlap(pe, peer))
    }
}

impl FirstFailure {
    pub fn new(driver: &dyn Driver, n_pes: usize) -> Result<Self> {
        let len = SIGNATURES + n_pes * SIGNATURE_WORDS;
        let (host, address) = driver.alloc_mapped(8 * len)?;
        // SAFETY: the memory is that long, aligned to a page, never freed, and the host only uses atomics on it.
        let words = unsafe {
            host.write_bytes(0, 8 * len);
            NonNull::slice_from_raw_parts(host.cast(), len).as_ref()
        };
        Ok(Self { words, address, on_host: OwnFailure::default() })
    }

    pub fn abort(&self) {
        self.words[ABORT].store(1, Release);
    }

    /// Notes that the program can wait for a stream without us: see `hold_stream` in `failure.cuh`.
    pub fn hold_failed_streams(&self) {
        self.words[HOLD].fetch_max(Hold::UntilReported as u64, Release);
    }

    /// Notes that the program has been told of the failure, or has no more use for its streams.
    pub fn release_streams(&self) {
        self.words[HOLD].store(Hold::Released as u64, Release);
    }

    /// Changes whenever a vendor collective begins, and when its handshake is over.
    pub fn progress(&self) -> u64 {
        self.words[PROGRESS].load(Relaxed)
    }

    /// The PE whose failure this PE has seen.
    #[inline]
    pub fn culprit(&self) -> Option<usize> {
        (self.words[CULPRIT].load(Acquire) as usize).checked_sub(1)
    }

    pub fn note_culprit(&self, pe: usize) {
        self.words[CULPRIT].store(pe as u64 + 1, Release);
    }

    #[inline]
    pub fn has_happened(&self) -> bool {
        self.on_host.get().is_some() || self.is_in_kernel() || self.culprit().is_some()
    }

    #[inline]
    pub fn is_in_kernel(&self) -> bool {
        self.words[CODE].load(Acquire) != ErrorCode::None as u64
    }

    /// The failure that a kernel of PE `pe` has reported. `team` gives the members and the timeout of the
    /// team in a slot.
    pub fn in_kernel(
        &self,
        pe: usize,
        after: Duration,
        team: impl Fn(usize) -> (Vec<usize>, Option<Duration>),
    ) -> Error {
        let word = |index: usize| self.words[index].load(Relaxed);
        let (code, details) = (word(CODE), [0, 1, 2, 3].map(|index| word(DETAILS + index)));
        if code == ErrorCode::WaitTimeout as u64 {
            return timeout(pe, unpack_wait(details).to_string(), after);
        }

        if code == ErrorCode::KernelText as u64 {
            let (text, [line, values @ ..]) =
                (Vec::from_iter((TEXT..SIGNATURES).map(word)), details);
            let message = format!("line {line}: {}", kernel_message(cast_slice(&text), values));
            return Error::Vendor { call: "a kernel", message };
        }
        if let Some(error) = kernel_failure(pe, after, code, details) {
            return error;
        }

        let (members, own_timeout) = team(details[0] as usize);
        let after = own_timeout.unwrap_or(after);
        let member = |rank: u64| members.get(rank as usize).copied().unwrap_or(pe);
        if let Some(error) = message_failure([pe, member(details[1] / 2)], after, code, details) {
            return error;
        }
        let header = |rank: usize| -> [u64; SIGNATURE_WORDS] {
            std::array::from_fn(|at| word(SIGNATURES + rank * SIGNATURE_WORDS + at))
        };
        let signature = |rank| cast::<_, Signature>(header(rank).map(|word| word << 16 >> 16));
        if code == ErrorCode::Mismatch as u64 {
            Signature::mismatch(members.iter().enumerate().map(|(rank, &pe)| (pe, signature(rank))))
        } else if code == ErrorCode::Sizes as u64 {
            let [_, ranks, sent, expected] = details;
            Sizes::mismatch((member(ranks >> 32), sent), (member(ranks & 0xffff_ffff), expected))
        } else if code == ErrorCode::Overlap as u64 {
            let calls = format!(
                "PE {pe} began a collective on the team of PEs {members:?} during another. The order of \
                 graphs that the program replays itself is not known here; replay them on the stream of \
                 the team's other collectives, order the streams with an event, or use separate teams"
            );
            Error::Mismatch { calls }
        } else if code == ErrorCode::TeamTimeout as u64 {
            let [_, epoch, awaited, is_the_only_one] = details;
            let is_stale = |rank| {
                is_the_only_one == 0 && header(rank).iter().any(|word| word >> 48 != epoch & 0xffff)
            };
            let missing = (0..members.len()).filter(|&at| at as u64 == awaited || is_stale(at));
            let missing = missing.map(|rank| members[rank]).collect();
            let own = members.iter().position(|&member| member == pe).unwrap_or(0);
            let waiting_for = signature(own).to_string();
            Error::Timeout { pe, waiting_for, missing, last_calls: String::new(), after }
        } else {
            let operand =
                if code == ErrorCode::SourceCounts as u64 { "source" } else { "destination" };
            let [_, rank, total, capacity] = details;
            Error::Counts { pe: member(rank), operand, total, capacity }
        }
    }
}
