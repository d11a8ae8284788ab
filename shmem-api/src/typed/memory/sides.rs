//! Which handles can be the two sides of a collective, and its counts.

use std::ops::Deref;

use bytemuck::Pod;

use super::operand::{Addressable, Operand, Reducible, Region, Symmetric};
use super::{Buffer, Signals, Tensor, View};
use crate::{DType, Element};

/// What a collective or a put can take as the source for a destination `D`: [`Symmetric`] memory of the same type,
/// or a [`View`] on either side with a `View` or [`Buffer`] of the same elements. A pointer to such a
/// source is one too. This trait is sealed.
#[diagnostic::on_unimplemented(
    message = "a call cannot have the source `{Self}` and the destination `{D}`",
    note = "pass two tensors, or buffers or views of one element type"
)]
pub trait SourceFor<D: ?Sized> {
    #[doc(hidden)]
    fn sides<'a>(&'a self, dst: &'a D) -> Sides<'a>;
}

/// What a get can fill: [`Symmetric`] memory, or a [`View`]. This trait is sealed.
pub trait GetTarget {
    /// What it is filled from: the same type, or for a view a [`Buffer`].
    type Source: Symmetric + SourceFor<Self>;
}

impl<S: Symmetric> GetTarget for S {
    type Source = S;
}

impl<T: Pod> GetTarget for View<T> {
    type Source = Buffer<T>;
}

/// Memory that holds numbers: what is [`Reducible`], and a [`View`] of [`Element`]s.
pub trait Numeric {}

impl<S: Reducible> Numeric for S {}
impl<T: Element> Numeric for View<T> {}

/// A destination and a source. No other crate can name or make this, which is what seals [`SourceFor`].
#[allow(missing_debug_implementations, reason = "it cannot be named")]
pub enum Sides<'a> {
    Symmetric(Operand<'a>, Operand<'a>),
    /// With the elements' width and type.
    Any((usize, Option<DType>), Region<'a>, Region<'a>),
}

impl<'a> Sides<'a> {
    #[inline]
    pub(crate) fn any<T: Pod>(dst: &'a impl Addressable<T>, src: &'a impl Addressable<T>) -> Self {
        Self::Any((size_of::<T>(), DType::of::<T>()), dst.region(), src.region())
    }
}

impl<D, P: Deref<Target: SourceFor<D>>> SourceFor<D> for P {
    #[inline(always)]
    fn sides<'a>(&'a self, dst: &'a D) -> Sides<'a> {
        (**self).sides(dst)
    }
}

macro_rules! symmetric {
    ($(<$($element:ident)?> $memory:ty),*) => {$(
        impl<$($element: Pod)?> SourceFor<Self> for $memory {
            #[inline(always)]
            fn sides<'a>(&'a self, dst: &'a Self) -> Sides<'a> {
                Sides::Symmetric(dst.operand(), self.operand())
            }
        }
    )*};
}

symmetric!(<T> Buffer<T>, <> Tensor, <> Signals);

macro_rules! any_memory {
    ($($src:ident into $dst:ident),*) => {$(
        impl<T: Pod> SourceFor<$dst<T>> for $src<T> {
            #[inline(always)]
            fn sides<'a>(&'a self, dst: &'a $dst<T>) -> Sides<'a> {
                Sides::any(dst, self)
            }
        }
    )*};
}

any_memory!(View into View, View into Buffer, Buffer into View);

/// What an all-to-all-v takes as counts: a [`Buffer`] or [`View`] of `u64`, or a pointer to one. This trait
/// is sealed.
pub trait Counts {
    /// With whether they are symmetric.
    #[doc(hidden)]
    fn counts(&self) -> (Region<'_>, bool);
}

impl Counts for Buffer<u64> {
    fn counts(&self) -> (Region<'_>, bool) {
        (self.region(), true)
    }
}

impl Counts for View<u64> {
    fn counts(&self) -> (Region<'_>, bool) {
        (self.region(), false)
    }
}

impl<P: Deref<Target: Counts>> Counts for P {
    fn counts(&self) -> (Region<'_>, bool) {
        (**self).counts()
    }
}
