//! The mirror of `cpp/abi.h`.

use std::ffi::c_void;

pub type Run = unsafe extern "C" fn(*const Launch);
pub type Invoke = unsafe extern "C" fn(*const *const c_void);

#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
#[expect(dead_code, reason = "only C++ makes these")]
pub enum Kind {
    Put,
    PutSignal,
    PutValue,
    Get,
    GetNbi,
    GetValue,
    Signal,
    Atomic,
    FetchingAtomic,
    Fence,
    Quiet,
    Sync,
    Wait,
    Pause,
    Diverged,
    WarpDiverged,
    Trap,
    NoMemory,
}

/// The line that made a call. All zero is none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Origin {
    pub number: u32,
    /// How far its file's name lies from the module's [`Run`].
    pub(super) file: i32,
}

#[repr(C)]
pub struct Call {
    pub kind: Kind,
    pub line: Origin,
    pub pe: i32,
    pub op: u64,
    pub dst: usize,
    pub src: usize,
    pub bytes: usize,
    pub word: usize,
    pub width: usize,
    pub value: u64,
    pub expected: u64,
}

#[repr(C)]
pub struct Waiter {
    pub call: Call,
    pub found: u64,
    thread: u32,
    pub is_met: bool,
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
    pub call: unsafe extern "C" fn(*mut c_void, &Call, *mut u64) -> bool,
    pub wait: unsafe extern "C" fn(*mut c_void, *mut Waiter, usize, bool) -> bool,
    pub access: unsafe extern "C" fn(*mut c_void, usize, usize, super::AccessKind, usize) -> bool,
    pub invoke: Invoke,
    pub arguments: *const *const c_void,
    pub bases: *const usize,
    pub blocks: [u32; 3],
    pub threads: [u32; 3],
    pub rank: i32,
    pub n_pes: i32,
}
