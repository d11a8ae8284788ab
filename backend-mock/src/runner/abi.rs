//! The mirror of `cpp/abi.h`.

use std::ffi::c_void;

pub type Run = unsafe extern "C" fn(*const Launch);
pub type Invoke = unsafe extern "C" fn(*const *const c_void);

#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
#[expect(dead_code, reason = "only C++ makes these")]
pub enum Kind {
    Put,
    PutNbi,
    PutValue,
    Get,
    GetNbi,
    GetValue,
    Signal,
    Atomic,
    FetchingAtomic,
    Fence,
    Quiet,
    Arrive,
    Test,
    Wait,
    Sync,
    Pause,
    Diverged,
    WarpDiverged,
    Trap,
    NoMemory,
    Fail,
    ReadySignal,
    TooEarly,
}

/// What a checked module says of its threads. Each has a subject, which is a thread unless it says otherwise,
/// and may have a detail.
#[derive(Clone, Copy)]
#[repr(u8)]
#[expect(dead_code, reason = "only C++ makes these")]
pub enum Event {
    /// Its address and its size.
    SharedMemory,
    /// It stops for other threads, and neither learns from them nor tells them anything.
    Holds,
    /// It stops to wait, or to let the others run.
    StepsOut,
    /// It has come to the block's barrier, or to its end.
    Settles,
    BlockMeets,
    /// The warp's first thread, and the mask of the lanes that meet.
    WarpMeets,
    /// The detail has `FenceBits`.
    Fences,
}

/// Two of the `FenceBits`. Those below them say whom the fence is for.
pub const ACQUIRES: u8 = 4;
pub const RELEASES: u8 = 8;

/// Whose name a call was made by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[expect(dead_code, reason = "only C++ makes these")]
pub enum Rules {
    Ours,
    Nvshmem,
    Rocshmem,
}

/// The line that made a call. All zero is none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Origin {
    pub number: u32,
    /// How far its file's name lies from the module's [`Run`]. In an interpreted kernel, the line's id.
    pub(super) file: i32,
    pub rules: Rules,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Call {
    pub kind: Kind,
    pub line: Origin,
    pub pe: i32,
    pub op: u16,
    pub is_signed: u16,
    pub dst: usize,
    pub src: usize,
    pub bytes: usize,
    /// The runtime passes one row at a time.
    pub(super) rows_and_strides: [usize; 3],
    pub word: usize,
    pub width: usize,
    pub value: u64,
    pub expected: u64,
}

impl Call {
    pub fn new(kind: Kind, line: Origin, pe: i32) -> Self {
        let (op, is_signed, dst, src, bytes, rows_and_strides, word, width, value, expected) =
            Default::default();
        Self {
            kind,
            line,
            pe,
            op,
            is_signed,
            dst,
            src,
            bytes,
            rows_and_strides,
            word,
            width,
            value,
            expected,
        }
    }
}

#[repr(C)]
pub struct Waiter {
    pub call: Call,
    pub found: u64,
    pub thread: u32,
    pub is_met: bool,
}

#[repr(C)]
pub struct Team {
    pub handle: u32,
    pub rank: i32,
    pub size: i32,
    pub members: *const usize,
}

#[repr(C)]
pub struct Entry {
    pub invoke: Invoke,
    pub parameters: usize,
    pub sizes: *const usize,
}

#[repr(C)]
pub struct Launch {
    pub host: *mut c_void,
    pub next_block: unsafe extern "C" fn(*mut c_void, *mut u64) -> bool,
    pub call: unsafe extern "C" fn(*mut c_void, u32, &Call, *mut u64) -> bool,
    pub wait: unsafe extern "C" fn(*mut c_void, *mut Waiter, usize, bool) -> bool,
    pub access: unsafe extern "C" fn(*mut c_void, usize, usize, super::AccessKind, usize) -> bool,
    pub event: unsafe extern "C" fn(*mut c_void, Event, u64, u64),
    pub invoke: Invoke,
    pub arguments: *const *const c_void,
    pub bases: *const usize,
    pub teams: *const Team,
    pub blocks: [u32; 3],
    pub threads: [u32; 3],
    pub rank: i32,
    pub n_pes: i32,
    pub n_teams: i32,
    pub is_early: bool,
}
