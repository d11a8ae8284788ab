//! One safe API for symmetric-memory (SHMEM) programs, on whichever backend the machine has.
//!
//! A job is a *world* of processing elements (PEs) that run one program. Each has a copy of every
//! symmetric [`Buffer`], and can write or read another's copy without that PE taking part.
//!
//! ```
//! use anyshmem::ReduceOp;
//!
//! anyshmem::run(|pe| {
//!     let values = pe.alloc_from(&[1.0_f32; 4])?; // every PE allocates together
//!     let stream = pe.stream()?;
//!     stream.all_reduce(pe.world(), &values, &values, ReduceOp::Sum)?;
//!     stream.synchronize()?;
//!     assert_eq!(pe.to_vec(&values)?, [pe.n_pes() as f32; 4]);
//!     Ok(())
//! })?;
//! # Ok::<(), anyshmem::Error>(())
//! ```
//!
//! | To | See |
//! |---|---|
//! | learn the words, and what is complete when | the [glossary](manual::glossary), the [memory model](manual::memory_model) |
//! | start PEs | [`run`]; [`join`] if your program starts its own processes |
//! | allocate, split teams, and make calls that block | [`Pe`](shmem_api::Pe) |
//! | queue transfers, signals, collectives and kernels | [`PeStream`] |
//! | send tokens to a mixture of experts | [`moe`], and [its guide](manual::experts) |
//! | find races and deadlocks in a test | `mock::run`, and [its guide](manual::testing) |
//! | choose a backend, a heap size or a timeout | [`Settings`] |
//! | redirect or silence warnings | [`warnings`] |
//! | bind another language | [`dynamic`] |
//! | ask about the machine | [`platform`], [`backends`] |
//!
//! The features `mock`, `nvshmem` and `rocshmem` are backends, and are on by default. `openshmem` is one
//! for CPU clusters. `dlpack` and `cudarc` lend symmetric memory to other libraries. None needs an SDK
//! to build.

#[cfg(feature = "cudarc")]
mod cuda_stream;
mod dispatch;
#[cfg(any(doc, test))]
pub mod manual;
#[cfg(feature = "mock")]
pub mod mock;
mod select;
mod start;
mod survey;

#[cfg(feature = "cudarc")]
pub use cuda_stream::{CudarcSlice, CudarcStream};
pub use dispatch::AnyShmem;
pub use select::{Selection, select};
#[cfg(feature = "dlpack")]
#[doc(inline)]
pub use shmem_api::DlPack;
#[doc(inline)]
pub use shmem_api::{
    Addressable, AtomicElement, AtomicOp, Buffer, Cmp, Collectives, Counts, DType, Device, Element,
    Error, Event, Factor, Graph, Grid, HeapUsage, Kernel, KernelArg, Lock, LockGuard, Message,
    Module, Numeric, Operation, OtherError, PeStream, PeTeam, Pod, PretendHosts, ReduceOp,
    Reducible, Result, RmsNorm, Scaling, Settings, Shmem, Signal, SignalOp, Signals, SourceFor,
    Stream, Strides, Support, Symmetric, SymmetricAlloc, Team, TeamRank, Tensor, TensorView,
    UniqueId, View, Zeroable, bf16, bytemuck, f16, warnings,
};
#[doc(inline)]
pub use shmem_moe as moe;
pub use start::{join, run, run_with, unique_id};
pub use survey::{BackendInfo, backends};

/// What a binding to another language needs. [`shmem_api::dynamic`] has a guide and an example.
pub mod dynamic {
    #[doc(inline)]
    pub use shmem_api::dynamic::*;
    #[doc(inline)]
    pub use shmem_platform::{Membership, Watchdog};

    pub use crate::start::join_launched;
}

/// This machine's GPUs and launcher, and what a program can require of them.
pub mod platform {
    #[doc(inline)]
    pub use shmem_api::platform::*;
    #[doc(inline)]
    pub use shmem_platform::{Launch, detect, detect_vendor, with_platform};
}

/// One processing element; [`shmem_api::Pe`] documents its calls. Plain `Pe` is what [`run`] hands
/// out, and `Pe<impl Shmem>` accepts any backend.
pub type Pe<B = AnyShmem> = shmem_api::Pe<B>;

/// Compiles and runs the Rust code of the manual's other pages as tests.
#[cfg(all(doctest, feature = "mock"))]
mod other_pages {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/backends.md")]
    struct Backends;
    #[doc = include_str!("../docs/interop.md")]
    struct Interop;
    #[doc = include_str!("../docs/openshmem.md")]
    struct OpenShmem;
    #[doc = include_str!("../docs/operations.md")]
    struct Operations;
    #[doc = include_str!("../docs/platform.md")]
    struct Platform;
    #[doc = include_str!("../docs/tutorial/put.md")]
    struct FirstPut;
    #[doc = include_str!("../docs/tutorial/signal.md")]
    struct Signal;
    #[doc = include_str!("../docs/tutorial/race.md")]
    struct Race;
    #[doc = include_str!("../docs/tutorial/collective.md")]
    struct Collective;
    #[doc = include_str!("../docs/tutorial/kernel.md")]
    struct Kernel;
}
