//! The constants and structs that the host and the kernels share. Each is defined once, in Rust, and the
//! kernels' source is given its C++ form.

use shmem_api::backend::Signature;

/// The largest block.
pub(crate) const THREADS: usize = 512;
/// The largest grid.
pub(crate) const MAX_BLOCKS: usize = 320;
pub(crate) const SIGNATURE_WORDS: usize = size_of::<Signature>() / 8;
/// A stamp has the clock above this many bits, which number the launch within its call, from 1.
pub(crate) const STAMP_LAUNCH_BITS: usize = 16;

/// An enum whose values the kernels know by these names.
macro_rules! codes {
    ($name:ident { $($variant:ident = $define:literal),* $(,)? }) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(crate) enum $name { $($variant),* }

        impl $name {
            pub fn cpp() -> String {
                $crate::kernels::defines([$(($define, Self::$variant as usize)),*])
            }
        }
    };
}

/// Structs without padding. A field is a `usize` unless it has a type. Kernels see it as the C++ type after
/// `as`, or else as a `u32`, a `u64` or an array of those.
macro_rules! shared_structs {
    (@type) => { usize };
    (@type $ty:ty) => { $ty };
    ($(
        $(#[$doc:meta])*
        $name:ident { $($(#[$field_doc:meta])* $field:ident $(: $ty:ty)? $(as $cpp:literal)?),* $(,)? }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        pub(crate) struct $name { $($(#[$field_doc])* pub $field: shared_structs!(@type $($ty)?)),* }

        impl $name {
            pub fn cpp() -> String {
                $crate::kernels::cpp_struct(stringify!($name), &[$(
                    (stringify!($field), size_of::<shared_structs!(@type $($ty)?)>(), concat!($($cpp)?))
                ),*])
            }
        }
    )*};
}
pub(crate) use {codes, shared_structs};

/// Each field has a name, a size, and a C++ type unless it is plain words.
pub(crate) fn cpp_struct(name: &str, fields: &[(&str, usize, &str)]) -> String {
    let declare = |&(field, size, cpp): &(&str, usize, &str)| match (cpp, size) {
        ("", 4) => format!("u32 {field}; "),
        ("", 8) => format!("u64 {field}; "),
        ("", _) => format!("u64 {field}[{}]; ", size / 8),
        _ => format!("{cpp} {field}; static_assert(sizeof({cpp}) == {size}, \"{field}\"); "),
    };
    format!("struct {name} {{ {}}};\n", fields.iter().map(declare).collect::<String>())
}

/// `x * reciprocal(d) >> 31` is `x / d`, while `x * d` is below 2^31.
pub(crate) fn reciprocal(divisor: usize) -> u32 {
    (1 << 31) / divisor as u32 + 1
}

pub(crate) fn defines(values: impl IntoIterator<Item = (impl AsRef<str>, usize)>) -> String {
    let lines = values.into_iter().map(|(name, value)| (name.as_ref().to_uppercase(), value));
    lines.map(|(name, value)| format!("#define {name} {value}\n")).collect()
}

// In the order of the device header's `AtomicOp`, after its `Fetch`.
codes!(AtomicCode {
    Set = "ATOMIC_SET",
    CompareSwap = "ATOMIC_COMPARE_SWAP",
    Add = "ATOMIC_ADD",
    And = "ATOMIC_AND",
    Or = "ATOMIC_OR",
    Xor = "ATOMIC_XOR",
    Min = "ATOMIC_MIN",
    Max = "ATOMIC_MAX",
    SignedMin = "ATOMIC_SIGNED_MIN",
    SignedMax = "ATOMIC_SIGNED_MAX",
    FloatAdd = "ATOMIC_FLOAT_ADD",
});

codes!(ErrorCode {
    None = "ERROR_NONE",
    WaitTimeout = "ERROR_WAIT_TIMEOUT",
    TeamTimeout = "ERROR_TEAM_TIMEOUT",
    Mismatch = "ERROR_MISMATCH",
    SourceCounts = "ERROR_SOURCE_COUNTS",
    DestinationCounts = "ERROR_DESTINATION_COUNTS",
    Sizes = "ERROR_SIZES",
    Overlap = "ERROR_OVERLAP",
    MessageTimeout = "ERROR_MESSAGE_TIMEOUT",
    MessageMismatch = "ERROR_MESSAGE_MISMATCH",
    MessageOverlap = "ERROR_MESSAGE_OVERLAP",
    KernelWait = "ERROR_KERNEL_WAIT",
    KernelSync = "ERROR_KERNEL_SYNC",
    KernelRank = "ERROR_KERNEL_RANK",
    KernelAtomic = "ERROR_KERNEL_ATOMIC",
    KernelAdd = "ERROR_KERNEL_ADD",
    KernelText = "ERROR_KERNEL_TEXT",
});

// What becomes of a stream whose work has failed. It only ever moves down this list.
codes!(Hold {
    Never = "HOLD_NEVER",
    UntilReported = "HOLD_UNTIL_REPORTED",
    Released = "HOLD_RELEASED",
});

shared_structs! {
    /// What a failure's message needs to know. Its meaning depends on the [`ErrorCode`].
    Details { words: [u64; 4] }
    /// The first failure of this PE, in host memory. Each member's signature follows.
    ErrorPage {
        /// Set by the host to release every spin.
        abort,
        /// The rank, plus one, of a peer whose failure a kernel has seen.
        culprit,
        /// Changes in each of the vendor's collectives, for the host's watchdog.
        progress,
        /// An [`ErrorCode`], written last.
        code,
        details: [u64; 4],
        /// A [`Hold`].
        hold,
        /// What a kernel of the program's has to say.
        text: [u64; 32],
    }
    /// The start of every heap. Each PE's control block, or null, follows at `CONTROL_BASES`.
    Control {
        /// The rank, plus one, of the PE that failed; written by that PE.
        culprit,
        is_reported,
        /// The launch that last held its stream.
        holder,
        page as "ErrorPage*", timeout: u64, longest_hold: u64, rank, n_pes,
        /// How far past this block all memory is symmetric.
        heap_bytes,
        has_text,
    }
    /// One for each team, in whole launches.
    Turns {
        /// It leaves out graphs, whose replays the host may not see.
        counted,
        /// These leave out turns that are one direct collective, which watches for an overlap by itself.
        begun, ended,
        /// The last counted turn is over only once all of these have reached that value.
        flags as "const u64*", flag_count, flag_value,
    }
    /// The second parameter of a traced job's kernels. It is zero unless the launch is timed.
    Stamp {
        /// Null after a call's first launch.
        started as "u64*",
        ended as "u64*", control as "Control*", blocks_done as "u32*", launch,
    }
    /// What a module of the program's knows of its PE.
    ModuleContext { control as "Control*", rank, n_pes, atomics, world }
    /// What the program's kernels know of a team. Its heap offset is their handle to it.
    KernelTeam {
        rank, size, members as "const u64*",
        /// How many syncs they have entered, and a signal for each round of one.
        epoch, rounds: [u64; 28],
    }
}

const _: () = assert!(size_of::<Turns>() == crate::layout::TURNS_BYTES);
const _: () = assert!(size_of::<KernelTeam>() == crate::layout::KERNEL_TEAM_BYTES);
