//! What can be passed to a kernel.

use std::sync::Arc;

use bytemuck::Pod;

use crate::backend::Argument;
use crate::typed::memory::operand::{Addressable, Region};
use crate::typed::memory::{Buffer, Signal, Signals, Tensor, TensorView, View};
use crate::typed::team::PeTeam;
use crate::typed::world::lease::Lease;

/// An argument of [`PeStream::launch`](crate::PeStream::launch). This trait is sealed.
///
/// | In Rust | In the kernel |
/// |---|---|
/// | [`Buffer<T>`], [`Tensor`] | `T*`, symmetric |
/// | [`Signal`], [`Signals`] | `uint64_t*`, symmetric |
/// | [`View<T>`], [`TensorView`] | `T*`, ordinary |
/// | [`PeTeam`] | `anyshmem::Team`, or the vendor's handle in a module that does not include our header |
/// | a number, or any other [`Pod`] | the type of the same layout, by value |
pub trait KernelArg {
    #[doc(hidden)]
    fn passed(&self) -> Passed<'_>;
}

/// No other crate can name or make this, which is what seals [`KernelArg`].
#[allow(missing_debug_implementations, reason = "it cannot be named")]
pub struct Passed<'a> {
    pub(crate) argument: Argument<'a>,
    pub(crate) lease: Option<&'a Arc<Lease>>,
}

impl<T: Pod> KernelArg for T {
    fn passed(&self) -> Passed<'_> {
        Passed { argument: Argument::Value(bytemuck::bytes_of(self)), lease: None }
    }
}

impl KernelArg for PeTeam {
    fn passed(&self) -> Passed<'_> {
        let argument = Argument::Team { slot: self.slot, members: self.members() };
        Passed { argument, lease: Some(&self.lease) }
    }
}

/// Makes each handle an argument that points to its memory.
macro_rules! pointers {
    ($($handle:ident $(<$element:ident>)?: |$this:ident| $region:expr;)*) => {$(
        impl$(<$element: Pod>)? KernelArg for $handle$(<$element>)? {
            fn passed(&$this) -> Passed<'_> {
                let Region { lease, place, .. } = $region;
                Passed { argument: Argument::Pointer(place), lease: Some(lease) }
            }
        }
    )*};
}

pointers! {
    Buffer<T>: |self| self.region();
    View<T>: |self| self.region();
    Tensor: |self| self.region();
    TensorView: |self| self.region();
    Signal: |self| self.as_buffer().region();
    Signals: |self| self.as_buffer().region();
}
