//! The types that symmetric memory holds.

use std::any::TypeId;
use std::fmt;

use bytemuck::Pod;
use half::{bf16, f16};

mod sealed {
    pub trait Sealed {}
}

/// A number that can be reduced: the 8- to 64-bit integers, `f16`, `bf16`, `f32` and `f64`.
///
/// Transfers need less: any [`Pod`] type will do.
pub trait Element: Pod + PartialEq + fmt::Debug + Send + Sync + sealed::Sealed {
    /// This type as a value.
    const DTYPE: DType;
}

/// A number that atomics work on: `i32`, `u32`, `i64`, `u64`, `f32` or `f64`.
pub trait AtomicElement: Element {}

impl AtomicElement for i32 {}
impl AtomicElement for u32 {}
impl AtomicElement for i64 {}
impl AtomicElement for u64 {}
impl AtomicElement for f32 {}
impl AtomicElement for f64 {}

macro_rules! elements {
    ($($variant:ident $ty:ident),*) => {
        /// An [`Element`] type as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($ty), "`")] $variant),*
        }

        impl DType {
            /// Every element type.
            pub const ALL: &[DType] = &[$(Self::$variant),*];

            /// The size of one element in bytes.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => size_of::<$ty>()),* }
            }

            /// The name of the Rust type.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => stringify!($ty)),* }
            }

            /// `None` for a user's own plain-data type.
            #[inline]
            pub(crate) fn of<T: Pod>() -> Option<Self> {
                $(if TypeId::of::<T>() == TypeId::of::<$ty>() { return Some(Self::$variant); })*
                None
            }
        }

        $(
            impl sealed::Sealed for $ty {}
            impl Element for $ty {
                const DTYPE: DType = DType::$variant;
            }
        )*
    };
}

elements!(I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64, F16 f16, Bf16 bf16, F32 f32, F64 f64);

impl DType {
    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// An element's bits, zero-extended.
#[inline]
pub(crate) fn to_bits<T: Element>(value: T) -> u64 {
    let mut bytes = [0; 8];
    bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
    u64::from_le_bytes(bytes)
}

#[inline]
pub(crate) fn from_bits<T: Element>(bits: u64) -> T {
    bytemuck::pod_read_unaligned(&bits.to_le_bytes()[..size_of::<T>()])
}
