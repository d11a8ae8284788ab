//! The safe layer that programs call. It checks every argument before a backend sees it.

mod alloc;
mod allocator;
mod buffer;
mod collectives;
#[cfg(feature = "dlpack")]
mod dlpack;
mod dropped;
pub(crate) mod export;
mod free_list;
mod graph;
mod host_calls;
mod kernel;
mod kernel_arg;
mod lease;
mod liveness;
mod operand;
pub(crate) mod pe;
mod reclaim;
mod signal;
mod split;
mod stream;
mod team;
mod tensor;
mod timeline;
mod timelines;
mod transfers;
mod turns;
pub(crate) mod untyped;
mod view;
mod world;

pub use allocator::HeapUsage;
pub use buffer::Buffer;
#[cfg(feature = "dlpack")]
pub use dlpack::DlPack;
pub use graph::Graph;
pub use kernel::{Kernel, Module};
pub use kernel_arg::KernelArg;
pub use operand::{Addressable, Reducible, Symmetric};
pub use pe::Pe;
pub use signal::{Signal, Signals};
pub use stream::{Event, PeStream};
pub use team::{PeTeam, TeamRank};
pub use tensor::{Tensor, TensorView};
pub use transfers::Strides;
pub use view::View;
