//! The small values that calls take: operators, comparisons and the names of operations.

use std::fmt;

/// Declares an enum whose variants each stand beside the name that they display as.
macro_rules! named_enum {
    ($(#[$meta:meta])* pub enum $ty:ident { $($(#[$doc:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$meta])*
        pub enum $ty {
            $($(#[$doc])* $variant),*
        }

        impl $ty {
            #[allow(dead_code, reason = "only some enums are ever listed")]
            pub(crate) const VARIANTS: &[Self] = &[$(Self::$variant),*];
        }

        impl std::fmt::Display for $ty {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self { $(Self::$variant => $name),* })
            }
        }
    };
}
pub(crate) use named_enum;

/// How a signal is updated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SignalOp {
    /// Replaces the value.
    Set(u64),
    /// Adds to the value, atomically and wrapping.
    Add(u64),
}

impl From<SignalOp> for AtomicOp<u64> {
    #[inline]
    fn from(op: SignalOp) -> Self {
        match op {
            SignalOp::Set(value) => Self::Set(value),
            SignalOp::Add(value) => Self::Add(value),
        }
    }
}

/// A condition on a signal's value, compared as unsigned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cmp {
    /// Equal to this.
    Eq(u64),
    /// Not equal to this.
    Ne(u64),
    /// Greater than this.
    Gt(u64),
    /// At least this.
    Ge(u64),
    /// Less than this.
    Lt(u64),
    /// At most this.
    Le(u64),
}

impl Cmp {
    /// Whether a signal with this value meets the condition.
    #[inline]
    pub fn holds(self, signal: u64) -> bool {
        match self {
            Self::Eq(value) => signal == value,
            Self::Ne(value) => signal != value,
            Self::Gt(value) => signal > value,
            Self::Ge(value) => signal >= value,
            Self::Lt(value) => signal < value,
            Self::Le(value) => signal <= value,
        }
    }
}

impl fmt::Display for Cmp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Eq(value) => write!(f, "== {value}"),
            Self::Ne(value) => write!(f, "!= {value}"),
            Self::Gt(value) => write!(f, "> {value}"),
            Self::Ge(value) => write!(f, ">= {value}"),
            Self::Lt(value) => write!(f, "< {value}"),
            Self::Le(value) => write!(f, "<= {value}"),
        }
    }
}

/// An atomic operation on one integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AtomicOp<T> {
    /// Changes nothing.
    Fetch,
    /// Replaces the value. In a fetching call this is a swap.
    Set(T),
    /// Replaces the value by `new` if it equals `expected`.
    CompareSwap {
        /// The value that must be there.
        expected: T,
        /// The value that then replaces it.
        new: T,
    },
    /// Adds, wrapping.
    Add(T),
    /// Bitwise and.
    And(T),
    /// Bitwise or.
    Or(T),
    /// Bitwise exclusive or.
    Xor(T),
}

impl<T> AtomicOp<T> {
    #[inline]
    pub(crate) fn map<U>(self, convert: impl Fn(T) -> U) -> AtomicOp<U> {
        match self {
            Self::Fetch => AtomicOp::Fetch,
            Self::Set(value) => AtomicOp::Set(convert(value)),
            Self::CompareSwap { expected, new } => {
                AtomicOp::CompareSwap { expected: convert(expected), new: convert(new) }
            }
            Self::Add(value) => AtomicOp::Add(convert(value)),
            Self::And(value) => AtomicOp::And(convert(value)),
            Self::Or(value) => AtomicOp::Or(convert(value)),
            Self::Xor(value) => AtomicOp::Xor(convert(value)),
        }
    }
}

impl AtomicOp<u64> {
    /// The value that this operation leaves where `old` was.
    #[inline]
    pub fn apply(self, old: u64) -> u64 {
        match self {
            Self::Fetch => old,
            Self::Set(value) => value,
            Self::CompareSwap { expected, new } if old == expected => new,
            Self::CompareSwap { .. } => old,
            Self::Add(value) => old.wrapping_add(value),
            Self::And(value) => old & value,
            Self::Or(value) => old | value,
            Self::Xor(value) => old ^ value,
        }
    }
}

named_enum! {
    /// How a backend provides an [`Operation`].
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    #[non_exhaustive]
    pub enum Support {
        /// By the hardware or library, or by code tuned for it.
        Native = "native",
        /// Out of simpler operations: the same meaning, but slower.
        Emulated = "emulated",
        /// Not at all: the call returns [`Error::Unsupported`](crate::Error::Unsupported).
        Missing = "missing",
    }
}

/// Where a PE's symmetric memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// In host memory.
    Cpu,
    /// On the CUDA device with this ordinal.
    Cuda(usize),
    /// On the HIP device with this ordinal.
    Hip(usize),
}

macro_rules! operations {
    ($($variant:ident $name:literal),* $(,)?) => {
        /// A kind of call, as errors, traces and [`Pe::supports`](crate::Pe::supports) name it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Operation {
            $(#[doc = concat!("`", $name, "`")] $variant),*
        }

        impl Operation {
            /// Every operation.
            pub const ALL: &[Operation] = &[$(Self::$variant),*];

            /// The operation's name.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }
        }
    };
}

operations!(
    Start "start", Finish "finish", Alloc "alloc", Free "free", PeerAccess "peer_access",
    Read "read", Write "write", Fill "fill", Copy "copy",
    Put "put", Get "get", PutStrided "put_strided", GetStrided "get_strided",
    PutSignal "put_signal", Signal "signal", Wait "wait", Atomic "atomic", Fence "fence", Quiet "quiet",
    Split "split", Destroy "destroy", Barrier "barrier", Sync "sync", Broadcast "broadcast",
    AllGather "all_gather", AllToAll "all_to_all", AllToAllV "all_to_all_v",
    ReduceScatter "reduce_scatter", AllReduce "all_reduce",
    Event "event", Synchronize "synchronize", Graph "graph", AdoptStream "adopt_stream",
    Kernel "kernel", AllReduceRmsNorm "all_reduce_rms_norm",
    TeamOf "team_of", Send "send", Recv "recv", SendRecv "send_recv",
    Reduce "reduce", Scatter "scatter", Gather "gather",
    AllGatherUneven "all_gather_uneven", AllToAllUneven "all_to_all_uneven", Cast "cast",
);

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
