//! Vendor-neutral traits and a safe typed layer for symmetric-memory (SHMEM) programs.
//!
//! - A library takes a [`Pe<impl Shmem>`](Pe), queues work on a [`PeStream`], and names no vendor.
//! - A program starts its PEs through the `anyshmem` crate, which picks a backend at run time.
//! - A binding to another language also needs [`dynamic`], for element types known only at run time.
//! - A backend implements the traits of [`backend`], or only [`host::Transport`].

mod atomic_op;
pub mod backend;
pub mod dynamic;
mod element;
mod error;
mod grid;
pub mod host;
#[doc(hidden)]
pub mod internal;
pub mod platform;
mod reduce;
mod reduce_op;
mod settings;
mod typed;
mod vocabulary;
pub mod warnings;
#[doc(hidden)]
pub mod watch;

pub use atomic_op::AtomicOp;
pub use backend::{Scaling, Shmem, Stream, SymmetricAlloc, Team, UniqueId};
pub use bytemuck::{self, Pod, Zeroable};
pub use element::{AtomicElement, DType, Element};
pub use error::{Error, OtherError, Result};
pub use grid::Grid;
pub use half::{bf16, f16};
pub use reduce_op::{Factor, ReduceOp};
pub use settings::{Collectives, PretendHosts, Settings};
pub use typed::heap::HeapUsage;
pub use typed::kernel::{Kernel, KernelArg, Module};
#[cfg(feature = "dlpack")]
pub use typed::memory::DlPack;
pub use typed::memory::{
    Addressable, Buffer, Counts, GetTarget, Numeric, Reducible, Signal, Signals, SourceFor,
    Symmetric, Tensor, TensorView, View,
};
pub use typed::pe::Pe;
pub use typed::pe::lock::{Lock, LockGuard};
pub use typed::pe::run::run;
pub use typed::stream::graph::Graph;
pub use typed::stream::messages::Message;
pub use typed::stream::norm::RmsNorm;
pub use typed::stream::strided::Strides;
pub use typed::stream::{Event, PeStream};
pub use typed::team::{PeTeam, TeamRank};
pub use vocabulary::{Cmp, Device, Operation, SignalOp, Support};
