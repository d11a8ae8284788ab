//! The contract that a backend fulfils: byte-level, dyn-compatible, and unsafe to implement.
//!
//! The typed layer checks bounds, ranks, overflow, overlap and ownership before a backend sees a
//! call, so a backend checks none of them. A backend over host memory need not implement these
//! traits itself: see [`host`](crate::host).
//!
//! Memory is named by *heap offset*. An offset names the same object on every PE, and where a PE is
//! mapped, the object's address is that PE's [`base`](SymmetricAlloc::base) plus the offset.

mod any_memory;
mod heap;
mod kernel;
pub(crate) mod message;
mod op;
pub(crate) mod provider;
mod shmem;
pub(crate) mod signature;
mod stream;
mod team;

pub use crate::atomic_op::Arithmetic;
pub use crate::settings::Neighbourhood;
pub use any_memory::{AnyCollective, Norm, Parts, Scaling, Sizes};
pub use heap::{PrivateMemory, SymmetricAlloc};
pub(crate) use kernel::no_kernels;
pub use kernel::{Argument, Code, Kernel, Module};
pub use message::{Envelope, Message, Route};
pub use op::{Atomic, Collective, CollectiveKind, Op, Place, SignalUpdate, Transfer, Turn, Wait};
pub use provider::{Join, Provider, UniqueId, registered};
pub use shmem::Shmem;
pub use signature::Signature;
pub use stream::{Event, Graph, Progress, Stream, Timestamp};
pub use team::{Scope, Team};

/// The line of the user's program that made a call.
pub type Site = &'static std::panic::Location<'static>;
