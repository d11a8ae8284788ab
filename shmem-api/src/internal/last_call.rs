//! The last call in which each PE synchronized with others, which a timeout shows.

use std::fmt;

use bytemuck::{Pod, Zeroable, cast};

use crate::backend::{Signature, Wait};
use crate::error::who_did_what;
use crate::{Cmp, Operation};

/// With more distinct calls than this, a message names only the first.
const MOST_CALLS: usize = 6;

const ON_HOST: u32 = 1;
const ON_STREAM: u32 = 2;
const WAIT: u32 = 3;

const COMPARISONS: [fn(u64) -> Cmp; 6] = [Cmp::Eq, Cmp::Ne, Cmp::Gt, Cmp::Ge, Cmp::Lt, Cmp::Le];

/// The comparison that has this number in `anyshmem.cuh`.
pub fn comparison(number: u64, value: u64) -> Cmp {
    COMPARISONS[number as usize % COMPARISONS.len()](value)
}

/// Undoes [`comparison`].
#[inline]
pub fn comparison_number(cmp: Cmp) -> (u64, u64) {
    match cmp {
        Cmp::Eq(value) => (0, value),
        Cmp::Ne(value) => (1, value),
        Cmp::Gt(value) => (2, value),
        Cmp::Ge(value) => (3, value),
        Cmp::Lt(value) => (4, value),
        Cmp::Le(value) => (5, value),
    }
}

/// A wait as words, to leave where the error for its timeout is made.
#[inline]
pub fn pack_wait(&Wait { offset, count, cmp, any }: &Wait) -> [u64; 4] {
    let (number, value) = comparison_number(cmp);
    [offset as u64, count as u64, value, number << 1 | u64::from(any)]
}

/// Undoes [`pack_wait`]. Any words give some wait.
pub fn unpack_wait([offset, count, value, flags]: [u64; 4]) -> Wait {
    let (cmp, any) = (comparison(flags >> 1, value), flags & 1 == 1);
    Wait { offset: offset as usize, count: count as usize, cmp, any }
}

/// One cache line that a PE keeps in its own heap. Zeros mean no call. Reads race with its owner's
/// writes, so any bits print as something.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct LastCall {
    kind: u32,
    team_size: u32,
    /// How many barriers the team has passed on that host or stream, or zero if that is unknown.
    epoch: u64,
    arguments: [u64; 6],
}

impl LastCall {
    /// A collective, at its team's barrier of that `epoch`.
    #[inline]
    pub fn collective(call: &Signature, on_stream: bool, team_size: usize, epoch: u64) -> Self {
        let kind = if on_stream { ON_STREAM } else { ON_HOST };
        Self { kind, team_size: team_size as u32, epoch, arguments: cast(*call) }
    }

    /// A wait for signals.
    pub fn wait(wait: &Wait) -> Self {
        let [offset, count, value, flags] = pack_wait(wait);
        Self { kind: WAIT, arguments: [offset, count, value, flags, 0, 0], ..Self::zeroed() }
    }

    /// The same call, equal to its own repetitions.
    #[must_use]
    pub fn uncounted(self) -> Self {
        Self { epoch: 0, ..self }
    }

    /// Whether its PE has drained its streams, and will make no other call.
    pub fn is_finish(&self) -> bool {
        self.kind == ON_HOST
            && self.arguments == cast::<_, [u64; 6]>(Signature::new(Operation::Finish))
    }
}

impl fmt::Display for LastCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = match self.kind {
            _ if self.is_finish() => return write!(f, "entered the finish"),
            ON_HOST => "the host",
            ON_STREAM => "a stream",
            WAIT => {
                let [words @ .., _, _] = self.arguments;
                return write!(f, "waited for {}", unpack_wait(words));
            }
            _ => return write!(f, "made no call"),
        };
        write!(f, "entered {} on {place} (", cast::<_, Signature>(self.arguments))?;
        if self.epoch != 0 {
            write!(f, "barrier {} of ", self.epoch)?;
        }
        write!(f, "a team of {})", self.team_size)
    }
}

/// Says which PEs made which last call, with the `missing` ones first.
pub fn last_calls(
    missing: &[usize],
    all: impl IntoIterator<Item = usize>,
    describe: impl Fn(usize) -> String,
) -> String {
    let others = all.into_iter().filter(|pe| !missing.contains(pe));
    let mut distinct = Vec::new();
    who_did_what(missing.iter().copied().chain(others).map(|pe| {
        let call = describe(pe);
        if !distinct.contains(&call) && distinct.len() < MOST_CALLS {
            distinct.push(call.clone());
        }
        (pe, if distinct.contains(&call) { call } else { "made other calls".into() })
    }))
}
