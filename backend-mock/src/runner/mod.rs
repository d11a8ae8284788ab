//! Runs the program's kernels on the CPU, for both engines.
//!
//! The host's C++ compiler builds the source, with `cpp/`, into a shared object. A thread of the system
//! runs one block at a time, and passes the block's SHMEM calls, checked, to an engine's [`Host`].

mod abi;
mod compiler;
mod headers;
mod interpreted;
mod launch;
mod line;
mod module;
mod request;
mod symbols;

pub(crate) use abi::{ACQUIRES, Event, Origin, RELEASES, Rules};
pub(crate) use compiler::support;
pub use interpreted::{
    Block, DeviceCall, DeviceSignal, Interpreter, Reach, Stopped, Touch, interpreted,
};
pub(crate) use launch::{Heaps, Host, Launch, Team};
pub use line::{LineId, SourceLine};
pub(crate) use module::{Flavour, Line, load};
pub(crate) use request::{Access, AccessKind, Awaited, Condition, Move, Request, Wait};

/// The most blocks in a cooperative launch, each of which takes a thread of the system.
pub(crate) const RESIDENT_BLOCKS: usize = 160;

/// The stack of a thread that runs blocks. A block's threads take turns on it.
pub(crate) const STACK_BYTES: usize = 8 << 20;

/// The most dynamic shared memory in a block: what an H100 gives.
const SHARED_BYTES: usize = 227 << 10;
