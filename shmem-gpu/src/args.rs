//! Kernels' arguments. Each struct mirrors the one of the same name in `kernels/`; a `usize` is an
//! address or a size, and has 64 bits wherever there is a GPU.

use bytemuck::{Pod, Zeroable};
use shmem_api::backend::Signature;

/// The largest block.
pub(crate) const THREADS: usize = 512;
/// The largest team that direct collectives serve: an NVLink rack.
pub(crate) const MAX_MEMBERS: usize = 72;
/// The largest grid.
pub(crate) const MAX_BLOCKS: usize = 320;
/// What the blocks of one launch add to a counter between them.
pub(crate) const WHOLE_LAUNCH: usize = 1 << 16;
/// What one block gets at a time in an all-to-all-v by gets.
pub(crate) const FETCH_BYTES: usize = 64 << 10;
pub(crate) const SIGNATURE_WORDS: usize = size_of::<Signature>() / 8;

/// An enum whose values the kernels know by these names.
macro_rules! codes {
    ($name:ident { $($variant:ident = $define:literal),* $(,)? }) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(crate) enum $name { $($variant),* }

        impl $name {
            pub const NAMES: &[(&str, usize)] = &[$(($define, Self::$variant as usize)),*];
        }
    };
}

codes!(Kind {
    Meet = "KIND_MEET",
    Broadcast = "KIND_BROADCAST",
    AllGather = "KIND_ALL_GATHER",
    AllToAll = "KIND_ALL_TO_ALL",
    ReduceScatter = "KIND_REDUCE_SCATTER",
    AllReduce = "KIND_ALL_REDUCE",
});

codes!(AtomicCode {
    Add = "ATOMIC_ADD",
    Set = "ATOMIC_SET",
    CompareSwap = "ATOMIC_COMPARE_SWAP",
    And = "ATOMIC_AND",
    Or = "ATOMIC_OR",
    Xor = "ATOMIC_XOR",
});

codes!(ReportCode {
    None = "REPORT_NONE",
    WaitTimeout = "REPORT_WAIT_TIMEOUT",
    TeamTimeout = "REPORT_TEAM_TIMEOUT",
    Mismatch = "REPORT_MISMATCH",
    SourceCounts = "REPORT_SOURCE_COUNTS",
    DestinationCounts = "REPORT_DESTINATION_COUNTS",
    Overlap = "REPORT_OVERLAP",
    KernelWait = "REPORT_KERNEL_WAIT",
    KernelSync = "REPORT_KERNEL_SYNC",
    KernelRank = "REPORT_KERNEL_RANK",
    KernelAtomic = "REPORT_KERNEL_ATOMIC",
    KernelAdd = "REPORT_KERNEL_ADD",
});

// What becomes of a stream whose work has failed. It only ever moves down this list.
codes!(Hold {
    Never = "HOLD_NEVER",
    UntilReported = "HOLD_UNTIL_REPORTED",
    Released = "HOLD_RELEASED",
});

macro_rules! arguments {
    ($($(#[$doc:meta])* $name:ident { $($word:ident),* $(; $($field:ident: $ty:ty),*)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(C)]
        pub(crate) struct $name { $(pub $word: usize,)* $($(pub $field: $ty,)*)? }
    )*};
}

arguments! {
    CopyArgs { dst, src, bytes, rows, dst_stride, src_stride }
    FillArgs { dst, bytes; pattern: u64 }
    UpdateArgs { control, dst, src, bytes, word, width, op; operand: u64, expected: u64, result: usize, is_for_host: usize }
    WaitArgs { control, signals, count; low: u64, span: u64, inside: usize, any: usize, index: usize, details: [u64; 4] }
    /// `Turn` in the kernels.
    TurnArgs { turns, slot, opens, closes, is_counted }
    TurnCopyArgs { control, dst, src, bytes; turn: TurnArgs }
    AwaitTurnsArgs { control, turns, count }
    MeetArgs { control, epoch, rows, slot, rank, size; signature: Signature, turn: TurnArgs }
    AnnounceArgs { control, row, members, rank, size }
    AtomicArgs { control, word, width, op; operand: u64, expected: u64, result: usize, is_for_host: usize, pe: usize }
    TransferArgs { dst, src, bytes, rows, dst_stride, src_stride, is_get, pe }
    UnevenArgs {
        control, plans, members, slot, rank, size, dst, src, width,
        send_counts, recv_counts, src_capacity, dst_capacity
    }
    FoldArgs { dst, own, rows, stride, rank, size, count, dtype, op }
    /// What a module of the program's knows of its PE.
    Context { control, rank, n_pes, atomics }
    ConvertArgs { elements, wide, count, dtype, op }
    /// `Call` in the kernels.
    CollectiveArgs {
        channel, inbox, inbox_lines, rank, size, kind,
        op, root, dst, src, piece, in_place, is_shared_out, tile, counted_in, own_base;
        signature: Signature, bases: [usize; MAX_MEMBERS], slot: usize, keepers: usize, linger: u64,
        send_counts: usize, recv_counts: usize, width: usize, src_capacity: usize, dst_capacity: usize
    }
    /// The start of `Control` in the kernels.
    ControlBlock { culprit, is_reported, holder, report; timeout: u64, longest_hold: u64, rank: usize, n_pes: usize }
}
