//! Every way in which a call can fail.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::{DType, Operation, ReduceOp};

/// A result whose error defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The message names the values and, where there is one, the fix.
///
/// Most errors refuse one call and leave the world usable. Those for which [`Error::is_fatal`] is
/// true end it: every later call returns them.
///
/// Backends build these too, so a variant's fields are fixed, and only new variants are added.
#[derive(Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message shows what its fields mean")]
pub enum Error {
    /// A range or index reaches past the end.
    #[error("range {start}..{end} does not lie within 0..{len}")]
    OutOfBounds { start: usize, end: usize, len: usize },

    /// A rank names no PE of the world, or no member of a team.
    #[error("there is no rank {rank} among {size} PEs; use a rank in 0..{size}")]
    NoSuchPe { rank: usize, size: usize },

    /// An operand has the wrong number of elements.
    #[error("{operation}: the {operand} has {found} elements, but must have {expected}")]
    Length { operation: Operation, operand: &'static str, found: usize, expected: usize },

    /// A tensor has the wrong shape.
    #[error("{operation}: a source of shape {src:?} does not fit a destination of shape {dst:?}")]
    Shape { operation: Operation, dst: Vec<usize>, src: Vec<usize> },

    /// A tensor has the wrong element type.
    #[error("the tensor holds {found}, but {expected} is needed here")]
    ElementType { found: DType, expected: DType },

    /// A bitwise reduction of floating-point elements, or a scaled sum of integers.
    #[error(
        "{op} is not defined for {dtype}; use sum, avg, product, min or max, or {} type",
        if .dtype.is_float() { "an integer" } else { "a floating-point" }
    )]
    Reduction { op: ReduceOp, dtype: DType },

    /// A size does not fit in memory's address range.
    #[error("{count} elements of {size} bytes overflow the address range; ask for fewer")]
    Overflow { count: usize, size: usize },

    /// Two operands share bytes in a way that is not one of the in-place forms.
    #[error(
        "{operation}: bytes {first:#x?} and {second:#x?} overlap; \
         use separate ranges, or the operation's in-place form if it has one"
    )]
    Overlap { operation: Operation, first: std::ops::Range<usize>, second: std::ops::Range<usize> },

    /// A handle was made by another `Pe`.
    #[error("this {what} belongs to another world or PE; use it with the `Pe` that made it")]
    OtherWorld { what: &'static str },

    /// An argument that no other variant describes.
    #[error("{operation}: {reason}")]
    Invalid { operation: Operation, reason: String },

    /// The PEs made the same host collective with different arguments. All of them get this error.
    #[error("{operation} needs the same arguments on every PE, but {calls}")]
    Disagreement { operation: Operation, calls: String },

    /// The symmetric heap cannot hold an allocation. All PEs get this error. `setting` is the variable
    /// that sets the limit, or `None` if free memory does.
    #[error(
        "cannot allocate {asked} bytes of symmetric memory: {in_use} are in use, {}and the heap is \
         limited to {limit} by {}; {}ask for less",
        if *.in_use > 0 && *.asked <= .limit.saturating_sub(*.in_use) { "no gap is long enough, " }
        else { "" },
        limited_by(*.setting),
        if *.in_use > 0 { "drop buffers on every PE, or " } else { "" }
    )]
    OutOfMemory { asked: usize, in_use: usize, limit: usize, setting: Option<&'static str> },

    /// There is no room for another team. All members of the parent get this error.
    #[error("all {limit} teams are in use; destroy one on all its members, or raise {setting}")]
    TeamLimit { limit: usize, setting: &'static str },

    /// A call needs what was dropped, and a stream that may still use that has not come to its end. All PEs
    /// that take part get this error.
    #[error(
        "there is no room for {wanted} until streams let go of what was dropped, and they have not in \
         {after:?}; if one waits for a later call of the host, make that call first, and if they are \
         only slow, synchronize them first or raise SHMEM_RECLAIM_TIMEOUT"
    )]
    StillBusy { wanted: String, after: Duration },

    /// Something cannot be freed while it has other handles. All PEs get this error.
    #[error("cannot free this {what}: PEs {pes:?} still hold a clone, sub-range, view or graph")]
    StillHeld { what: &'static str, pes: Vec<usize> },

    /// A call that cannot be part of a graph was made during a capture.
    #[error("{operation} cannot run while a stream is being captured; do it before the capture")]
    Capturing { operation: Operation },

    /// The backend lacks this operation here.
    #[error("the {backend} backend cannot do {operation} here: {reason}")]
    Unsupported { backend: &'static str, operation: Operation, reason: String },

    /// A kernel's source does not compile or link.
    #[error("{name} does not compile:\n{log}")]
    Compile { name: String, log: String },

    /// A host wait reached the deadline that the caller gave it.
    #[error("{waiting_for} did not happen within the deadline of {after:?}")]
    Deadline { waiting_for: String, after: Duration },

    /// A setting has a value that cannot be read or used.
    #[error("{name}={value:?} is not valid: expected {expected}")]
    Setting { name: &'static str, value: String, expected: String },

    /// No backend has this name.
    #[error(
        "there is no backend called {name:?}; this program has: {}. If it comes from another \
         crate, add `use that_crate as _;` so that the linker keeps it",
        known.join(", ")
    )]
    UnknownBackend { name: String, known: Vec<&'static str> },

    /// A backend cannot be used on this machine or in this build.
    #[error("the {backend} backend is not usable: {reason}")]
    Unavailable { backend: &'static str, reason: String },

    /// The job could not be started or joined.
    #[error("cannot start the job: {reason}")]
    Launch { reason: String },

    /// The members of a team entered different collectives. Fatal.
    #[error("the members of a team entered different collectives: {calls}")]
    Mismatch { calls: String },

    /// The counts of an all-to-all-v do not fit its buffers. Fatal.
    #[error(
        "all_to_all_v: the counts add up to {total} for the {operand} of PE {pe}, \
         which holds {capacity}"
    )]
    Counts { pe: usize, operand: &'static str, total: u64, capacity: u64 },

    /// A wait lasted longer than `SHMEM_TIMEOUT`, or than its team's timeout. Fatal. `last_calls` says where each PE last entered a collective or
    /// waited for others, and is empty if that is unknown.
    #[error(
        "PE {pe} waited {after:?} for {waiting_for}{}; if the job is only slow, raise \
         SHMEM_TIMEOUT, or the team's timeout if it has one{}{last_calls}",
        absentees(missing),
        if last_calls.is_empty() { "" } else { ". Last calls: " }
    )]
    Timeout {
        pe: usize,
        waiting_for: String,
        missing: Vec<usize>,
        last_calls: String,
        after: Duration,
    },

    /// A stream on the CPU can hold no more operations, and has stopped running them. Fatal.
    #[error(
        "a stream of PE {pe} holds {queued} operations, which is all that {limit} allows, and has \
         finished none in {after:?}; send what it waits for before queueing so much behind it, or \
         synchronize it now and then"
    )]
    QueueFull { pe: usize, queued: usize, limit: &'static str, after: Duration },

    /// Another PE failed first, or this one [aborted](crate::Pe::abort). Fatal.
    #[error("PE {pe} failed: {message}")]
    PeerFailed { pe: usize, message: String },

    /// This PE's closure panicked. Fatal.
    #[error("PE {pe} panicked: {message}")]
    Panicked { pe: usize, message: String },

    /// A driver or vendor library reported a failure. Fatal.
    #[error("{call} failed: {message}")]
    Vendor { call: &'static str, message: String },

    /// The world has finished, or its `Pe` was dropped. Fatal.
    #[error("this world has finished; its buffers, streams and teams can no longer be used")]
    Finished,

    /// The program's own error; see [`Error::other`].
    #[error(transparent)]
    Other(OtherError),
}

impl Error {
    /// Wraps the program's own error or message, so that a PE's closure can return it.
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other(OtherError(error.into().into()))
    }

    /// Whether the world is unusable after this error.
    pub fn is_fatal(&self) -> bool {
        matches!(
            self,
            Self::Mismatch { .. }
                | Self::Counts { .. }
                | Self::Timeout { .. }
                | Self::QueueFull { .. }
                | Self::PeerFailed { .. }
                | Self::Panicked { .. }
                | Self::Vendor { .. }
                | Self::Finished
        )
    }

    #[cold]
    pub(crate) fn invalid(operation: Operation, reason: impl Into<String>) -> Self {
        Self::Invalid { operation, reason: reason.into() }
    }
}

/// Shows the message, because that is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::other(error)
    }
}

fn limited_by(setting: Option<&str>) -> String {
    match setting {
        Some(setting) => format!("{setting}, which you can raise"),
        None => "free memory (SHMEM_SYMMETRIC_SIZE sets no lower limit)".into(),
    }
}

fn absentees(missing: &[usize]) -> String {
    if missing.is_empty() {
        String::new()
    } else {
        format!(", which {} never reached", pes(missing))
    }
}

/// Names ranks for a message, cutting a long list short.
pub(crate) fn pes(ranks: &[usize]) -> String {
    const SHOWN: usize = 8;
    let listed: Vec<_> = ranks.iter().take(SHOWN).map(usize::to_string).collect();
    match ranks.len() {
        1 => format!("PE {}", listed[0]),
        ..=SHOWN => format!("PEs {}", listed.join(", ")),
        all => format!("PEs {} and {} more", listed.join(", "), all - SHOWN),
    }
}

pub(crate) fn text_of(panic: &(dyn std::any::Any + Send)) -> String {
    let text = panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(panic.downcast_ref::<&str>().copied());
    text.unwrap_or("with a value that is not text").to_owned()
}

/// Says which PEs made which call, naming each distinct call once.
pub(crate) fn who_did_what(calls: impl IntoIterator<Item = (usize, String)>) -> String {
    let mut groups: Vec<(String, Vec<usize>)> = Vec::new();
    for (pe, call) in calls {
        match groups.iter_mut().find(|(known, _)| *known == call) {
            Some((_, ranks)) => ranks.push(pe),
            None => groups.push((call, vec![pe])),
        }
    }
    let parts: Vec<_> =
        groups.iter().map(|(call, ranks)| format!("{} {call}", pes(ranks))).collect();
    parts.join("; ")
}

/// The program's own error, inside [`Error::Other`].
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct OtherError(Arc<dyn std::error::Error + Send + Sync>);

impl OtherError {
    /// The wrapped error, if it is an `E`.
    pub fn downcast_ref<E: std::error::Error + 'static>(&self) -> Option<&E> {
        self.0.downcast_ref()
    }
}

impl PartialEq for OtherError {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
