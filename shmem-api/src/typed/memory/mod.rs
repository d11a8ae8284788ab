//! Handles to memory, and the checks that calls make on them.

mod buffer;
#[cfg(feature = "dlpack")]
mod dlpack;
pub(crate) mod operand;
pub(crate) mod sides;
mod signal;
pub(crate) mod tensor;
mod view;

pub use buffer::Buffer;
#[cfg(feature = "dlpack")]
pub use dlpack::DlPack;
pub use operand::{Addressable, Reducible, Symmetric};
pub use sides::{Counts, GetTarget, Numeric, SourceFor};
pub use signal::{Signal, Signals};
pub use tensor::{Tensor, TensorView};
pub use view::View;
