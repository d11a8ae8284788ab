//! What a binding to another language needs: element types that are known only at run time, and a PE
//! that several threads use.
//!
//! A binding holds all memory as bytes. Puts, gets and copies take those as they are.
//!
//! | To | Use |
//! |---|---|
//! | allocate elements of any type | [`alloc`] |
//! | lend them to a framework | [`Export`], and `DlPack::of` |
//! | borrow a framework's own memory | [`Pe::adopt_memory`] |
//! | queue a collective, or take part in one whose arguments were bad | [`collective`], [`refuse`] |
//! | use memory as signals | [`signals_in`] |
//! | share a PE among threads | [`second_handle`], [`backend_of`], [`finish_or_abandon`] |
//!
//! On its way to the stream, a [`collective`] allocates nothing and takes no lock.
//!
//! ```
//! use anyshmem::dynamic::{self, CollectiveKind, ElementType, Memory};
//! use anyshmem::{DType, ReduceOp, bytemuck};
//!
//! anyshmem::mock::run(2, |pe| {
//!     let stream = pe.stream()?;
//!     let (sum, float) = (CollectiveKind::AllReduce(ReduceOp::Sum), ElementType::Number(DType::F32));
//!
//!     // From ordinary memory into symmetric memory.
//!     let (mine, total) = (pe.alloc_local::<u8>(8)?, dynamic::alloc(pe, &[2], "float32", 4)?);
//!     pe.write(&mine, bytemuck::bytes_of(&[1.5_f32, 2.0]))?;
//!     let (dst, src) = (Memory::Symmetric(&total), Memory::Local(&mine));
//!     dynamic::collective(&stream, pe.world(), sum, float, dst, src)?;
//!     stream.synchronize()?;
//!     assert_eq!(pe.to_vec(&total)?, bytemuck::bytes_of(&[3.0_f32, 4.0]));
//!
//!     // A type that has no arithmetic here can be moved, but not reduced.
//!     let (complex, all) = (ElementType::Opaque(8), dynamic::alloc(pe, &[2], "complex64", 8)?);
//!     let gather = CollectiveKind::AllGather;
//!     dynamic::collective(&stream, pe.world(), gather, complex, Memory::Symmetric(&all), dst)?;
//!     assert!(dynamic::collective(&stream, pe.world(), sum, complex, dst, dst).is_err());
//!     stream.synchronize()?;
//!     assert_eq!(pe.to_vec(&all)?, bytemuck::bytes_of(&[3.0_f32, 4.0, 3.0, 4.0]));
//!     Ok(())
//! });
//! ```

use std::sync::Arc;

use bytemuck::Pod;

pub use crate::backend::CollectiveKind;
use crate::backend::{Collective, Place};
use crate::typed::memory::operand::{Operand, Region};
use crate::typed::memory::tensor::count_of;
pub use crate::typed::pe::{finish_or_abandon, second_handle};
use crate::typed::stream::staged::Staged;
pub use crate::typed::world::export::Export;
use crate::{
    Addressable, Buffer, DType, Error, Operation, Pe, PeStream, PeTeam, Result, Shmem, Signals,
    View,
};

/// What the bytes of a collective hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ElementType {
    /// Numbers, which can be reduced.
    Number(DType),
    /// Elements of this many bytes, a power of two up to 16, which can only be moved.
    Opaque(usize),
}

/// One side of a [`collective`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Memory<'a> {
    /// The same part of the heap on every member.
    Symmetric(&'a Buffer<u8>),
    /// Any memory that this PE's device can address.
    Local(&'a View<u8>),
}

impl<'a> Memory<'a> {
    fn region(self) -> Region<'a> {
        match self {
            Self::Symmetric(buffer) => buffer.region(),
            Self::Local(view) => view.region(),
        }
    }

    /// For a staged call the offset is an address, which serves to find overlaps.
    fn operand(
        self,
        kind: CollectiveKind,
        element: ElementType,
        is_staged: bool,
    ) -> Result<Operand<'a>> {
        use CollectiveKind::*;
        let refused = |reason| Err(Error::invalid(kind.operation(), reason));
        let (width, dtype) = match element {
            ElementType::Number(dtype) => (dtype.size(), Some(dtype)),
            ElementType::Opaque(width) => (width, None),
        };
        let is_typed = match kind {
            AllReduce(_) | ReduceScatter(_) => dtype.is_some(),
            Broadcast(_) | AllGather | AllToAll => true,
            Barrier | Sync | AllToAllV { .. } => {
                return refused("it moves no equal parts; use the stream's own call".into());
            }
        };
        if !(is_typed && width.is_power_of_two() && width <= 16) {
            return refused(format!(
                "it cannot work on elements of {width} bytes and type {dtype:?}"
            ));
        }
        let Region { lease, place, len } = self.region();
        let offset = match place {
            Place::Heap { pe, offset } if is_staged => {
                lease.world.backend.heap().base(pe).unwrap_or(0) + offset
            }
            Place::Heap { offset, .. } | Place::Private { address: offset } => offset,
        };
        if offset % width.min(8) != 0 || len % width != 0 {
            return refused(format!("the memory is not aligned for elements of {width} bytes"));
        }
        Ok(Operand { lease, offset, len: len / width, width, dtype, shape: None })
    }
}

/// Queues a broadcast, all-gather, all-to-all, reduce-scatter or all-reduce. Collective.
///
/// If both sides are symmetric it works where they lie, and otherwise through the team's scratch. That
/// choice must be the same on every member.
///
/// # Errors
/// Those of the typed call, or [`Error::Invalid`] if `element` does not suit `kind` or the memory.
#[track_caller]
pub fn collective(
    stream: &PeStream,
    team: &PeTeam,
    kind: CollectiveKind,
    element: ElementType,
    dst: Memory,
    src: Memory,
) -> Result<()> {
    let is_staged = !matches!((dst, src), (Memory::Symmetric(_), Memory::Symmetric(_)));
    let operands = dst
        .operand(kind, element, is_staged)
        .and_then(|to| Ok((to, src.operand(kind, element, is_staged)?)));
    let (to, from) = stream.or_refuse(team, kind.operation(), operands)?;
    if !is_staged {
        return stream.collective(team, kind, to, from);
    }
    let Collective { count, width, dtype, .. } =
        stream.or_refuse(team, kind.operation(), stream.describe(team, kind, &to, &from))?;
    let staged = Staged { kind, count, width, dtype, src_len: from.len };
    // SAFETY: the description was checked against both sides.
    unsafe { stream.stage(team, &staged, &dst.region(), &src.region()) }
}

/// Takes part in a collective whose arguments the binding has refused, so that no member waits for it.
///
/// # Errors
/// Always: `error`, unless the world has ended.
#[track_caller]
pub fn refuse<T>(
    stream: &PeStream,
    team: &PeTeam,
    operation: Operation,
    error: Error,
) -> Result<T> {
    stream.or_refuse(team, operation, Err(error))
}

/// Like [`Pe::tensor`], for elements of `width` bytes that the PEs know by `name`. The shape may be empty.
///
/// # Errors
/// As for `Pe::tensor`.
#[track_caller]
pub fn alloc(pe: &Pe<impl Shmem>, shape: &[usize], name: &str, width: usize) -> Result<Buffer<u8>> {
    pe.alloc_shaped(shape, name, width, count_of(shape, width))
}

/// The number of elements.
pub fn len_of<T: Pod>(memory: &impl Addressable<T>) -> usize {
    memory.region().len
}

/// The words of `bytes`, as signals.
///
/// # Errors
/// [`Error::Invalid`] unless they are whole and aligned.
pub fn signals_in(bytes: &Buffer<u8>) -> Result<Signals> {
    if !bytes.offset.is_multiple_of(8) || !bytes.len.is_multiple_of(8) {
        return Err(Error::invalid(Operation::Signal, "a signal must be an aligned 64-bit word"));
    }
    Ok(Buffer::new(bytes.lease.clone(), bytes.offset, bytes.len / 8).into())
}

/// A PE's backend, through which any thread can ask for the world's health, or end it.
pub fn backend_of<B: Shmem>(pe: &Pe<B>) -> Arc<B> {
    pe.backend.clone()
}

impl Export {
    /// Lends `memory`. Not collective.
    ///
    /// # Errors
    /// [`Error::Invalid`] for memory that is not symmetric or not mapped, or [`Error::Finished`].
    pub fn new<T: Pod>(memory: &impl Addressable<T>) -> Result<Self> {
        let Region { lease, place, .. } = memory.region();
        Self::of(lease, place)
    }
}
