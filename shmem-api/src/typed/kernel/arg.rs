//! What can be passed to a kernel.

use std::sync::Arc;

use bytemuck::Pod;

use crate::backend::{Argument, Place};
use crate::typed::memory::operand::{Addressable, Operand, Region, Symmetric};
use crate::typed::memory::{Buffer, Signal, Signals, Tensor, TensorView, View};
use crate::typed::world::lease::Lease;

/// An argument of [`PeStream::launch`](crate::PeStream::launch). This trait is sealed.
///
/// | In Rust | In the kernel |
/// |---|---|
/// | [`Buffer<T>`], [`Tensor`] | `T*`, symmetric |
/// | [`Signal`], [`Signals`] | `uint64_t*`, symmetric |
/// | [`View<T>`], [`TensorView`] | `T*`, for plain loads and stores only |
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

impl<'a> Passed<'a> {
    fn region(Region { lease, place, .. }: Region<'a>) -> Self {
        Self { argument: Argument::Pointer(place), lease: Some(lease) }
    }

    fn symmetric(Operand { lease, offset, len, .. }: Operand<'a>) -> Self {
        Self::region(Region { lease, place: Place::Heap { pe: lease.world.rank, offset }, len })
    }
}

impl<T: Pod> KernelArg for T {
    fn passed(&self) -> Passed<'_> {
        Passed { argument: Argument::Value(bytemuck::bytes_of(self)), lease: None }
    }
}

impl<T: Pod> KernelArg for Buffer<T> {
    fn passed(&self) -> Passed<'_> {
        Passed::region(self.region())
    }
}

impl<T: Pod> KernelArg for View<T> {
    fn passed(&self) -> Passed<'_> {
        Passed::region(self.region())
    }
}

impl KernelArg for Tensor {
    fn passed(&self) -> Passed<'_> {
        Passed::symmetric(self.operand())
    }
}

impl KernelArg for TensorView {
    fn passed(&self) -> Passed<'_> {
        Passed::region(self.region())
    }
}

impl KernelArg for Signal {
    fn passed(&self) -> Passed<'_> {
        self.as_buffer().passed()
    }
}

impl KernelArg for Signals {
    fn passed(&self) -> Passed<'_> {
        self.as_buffer().passed()
    }
}
