//! The small values that calls take: operators, comparisons and the names of operations.

use std::fmt;

use crate::AtomicOp;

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
