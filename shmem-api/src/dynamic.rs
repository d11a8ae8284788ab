//! What a binding to another language needs: element types that are known only at run time, and a PE
//! that several threads use.
//!
//! A binding holds all memory as bytes. Puts, gets and copies take those as they are.
//!
//! | To | Use |
//! |---|---|
//! | allocate elements of any type | [`alloc`] |
//! | lend them to a framework | [`Export`], and `DlPack::of` |
//! | borrow a framework's own memory | [`Pe::adopt_memory`], or [`Memory::foreign`] for a collective, a [`put`] or a [`get`] |
//! | queue a collective, or take part in one whose arguments were bad | [`collective`], [`uneven`], [`all_to_all_v`], [`all_reduce_rms_norm`], [`refuse`] |
//! | send and receive | [`message`] |
//! | order a framework's graphs among a team's calls | [`ForeignCapture`] |
//! | use a stream that its owner may destroy | [`visit`] |
//! | use memory as signals | [`signals_in`] |
//! | share a PE among threads | [`second_handle`], [`backend_of`], [`finish_or_abandon`] |
//! | reach the mock's calls for bindings | [`backend_stream`], [`kernel`] |
//! | let Ctrl-C end a wait | [`with_wait_hook`] |
//! | have a status, a trace or a timeout name its program's lines | [`on_behalf_of`], [`explainer`] |
//! | have a status show a wait of its own for a team's members | [`team_waiter`] |
//!
//! On its way to the stream, a collective takes no lock, and allocates only a list of uneven sizes. A queue on the CPU
//! then keeps a copy of the call.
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

use std::panic::Location;
use std::sync::Arc;

use bytemuck::Pod;

use crate::backend::{self, Place, Site};
pub use crate::backend::{CollectiveKind, Route};
pub use crate::internal::wait_hook::with_wait_hook;
use crate::typed::memory::operand::{Operand, Region};
use crate::typed::memory::tensor::count_of;
pub use crate::typed::pe::{finish_or_abandon, second_handle};
pub use crate::typed::stream::foreign_graph::{ForeignCapture, ForeignGraph};
use crate::typed::stream::norm::Arguments;
pub use crate::typed::stream::sized::Uneven;
pub use crate::typed::stream::visit;
pub use crate::typed::world::export::Export;
use crate::typed::world::lease::Lease;
#[doc(inline)]
pub use crate::watch::{OnBehalfOf, on_behalf_of};
use crate::{
    Addressable, Buffer, DType, Error, Kernel, Message, Operation, Pe, PeStream, PeTeam, Result,
    Scaling, Shmem, Signal, SignalOp, Signals, Stream, Symmetric, View,
};

/// What the bytes of a collective hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ElementType {
    /// Numbers, which can be reduced.
    Number(DType),
    /// Elements of this many bytes, a power of two up to 16, which can only be moved.
    Opaque(usize),
}

/// An argument of a collective, which each member chooses for itself, or this PE's side of a transfer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Memory<'a> {
    /// A part of the heap, which is fastest if every member passes the same parts.
    Symmetric(&'a Buffer<u8>),
    /// Any memory that this PE's device can address.
    Local(&'a View<u8>),
    /// From [`Memory::foreign`].
    Foreign(Foreign),
}

/// The address and size of memory that a framework keeps alive.
#[derive(Clone, Copy, Debug)]
pub struct Foreign {
    address: usize,
    bytes: usize,
}

impl<'a> Memory<'a> {
    /// A framework's own memory, with no handle to make or keep.
    ///
    /// # Safety
    /// For each call that is given it or its view, the bytes are as [`Pe::adopt_memory`] asks, and stay so until that call
    /// and every replay of it have run, or the stream has stopped after a failure. Memory that the call only
    /// reads need not be writable.
    #[inline]
    pub unsafe fn foreign(address: usize, bytes: usize) -> Self {
        Self::Foreign(Foreign { address, bytes })
    }

    /// A handle for kernels, and for other calls that take no `Memory`. A view of foreign memory keeps only
    /// `team` alive.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a null pointer.
    #[track_caller]
    pub fn to_view(self, team: &'a PeTeam) -> Result<View<u8>> {
        self.region((&team.lease, Operation::Kernel, Location::caller()), "memory", 1)
            .map(View::new)
    }

    /// Its elements of `width` bytes. Foreign memory has no lease, so `lease` stands in.
    #[inline]
    fn region(
        self,
        (lease, operation, site): (&'a Arc<Lease>, Operation, Site),
        name: &str,
        width: usize,
    ) -> Result<Region<'a>> {
        let region = match self {
            Self::Symmetric(buffer) => buffer.region(),
            Self::Local(view) => view.region(),
            Self::Foreign(Foreign { address, bytes }) => {
                let place = Place::Private { address };
                if bytes > 0 {
                    // The address may have had another owner since the last call.
                    lease.world.backend.heap().annotate(place, bytes, 1, "u8", site);
                }
                Region { lease, place, len: bytes }
            }
        };
        let (Place::Heap { offset: start, .. } | Place::Private { address: start }) = region.place;
        if region.place == (Place::Private { address: 0 }) && region.len > 0 {
            return Err(Error::invalid(operation, format!("the {name} is a null pointer")));
        }
        if start & (width.min(8) - 1) != 0 || region.len & (width - 1) != 0 {
            let reason = format!(
                "the {name} is not aligned for elements of {width} bytes; pass whole, aligned elements"
            );
            return Err(Error::invalid(operation, reason));
        }
        Ok(Region { len: region.len >> width.trailing_zeros(), ..region })
    }
}

impl ElementType {
    /// The width and type, if `kind` can work on them.
    fn for_kind(self, kind: CollectiveKind) -> Result<(usize, Option<DType>)> {
        use CollectiveKind::*;
        match kind {
            AllReduce(_) | ReduceScatter(_) => self.checked(kind.operation(), true),
            Broadcast(_) | AllGather | AllToAll => self.checked(kind.operation(), false),
            Barrier | Sync | AllToAllV { .. } => {
                let reason = "it moves no equal parts; use the stream's own call";
                Err(Error::invalid(kind.operation(), reason))
            }
        }
    }

    #[inline]
    fn checked(self, operation: Operation, reduces: bool) -> Result<(usize, Option<DType>)> {
        let (width, dtype) = match self {
            Self::Number(dtype) => (dtype.size(), Some(dtype)),
            Self::Opaque(width) => (width, None),
        };
        if reduces && dtype.is_none() || !width.is_power_of_two() || width > 16 {
            let reason = format!("it cannot work on elements of {width} bytes and type {dtype:?}");
            return Err(Error::invalid(operation, reason));
        }
        Ok((width, dtype))
    }
}

/// Queues a broadcast, all-gather, all-to-all, reduce-scatter or all-reduce. Collective.
///
/// It is the typed call on [`View`]s: each member chooses its own memory, and whether to work in place.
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
    let operation = kind.operation();
    let call = (&team.lease, operation, Location::caller());
    let sides = element.for_kind(kind).and_then(|element @ (width, _)| {
        let dst = dst.region(call, "destination", width)?;
        Ok((element, dst, src.region(call, "source", width)?))
    });
    let (element, dst, src) = stream.or_refuse(team, operation, sides)?;
    stream.collective_on_any(team, kind, element, dst, src)
}

/// Queues a reduce, scatter or gather, or an all-gather or all-to-all of uneven parts. Collective.
///
/// # Errors
/// Those of the typed call, or [`Error::Invalid`] if `element` does not suit `kind` or the memory.
#[track_caller]
pub fn uneven(
    stream: &PeStream,
    team: &PeTeam,
    kind: Uneven,
    element: ElementType,
    dst: Option<Memory>,
    src: Option<Memory>,
) -> Result<()> {
    let (operation, reduces) = (kind.operation(), matches!(kind, Uneven::Reduce(..)));
    let call = (&team.lease, operation, Location::caller());
    let sides = element.checked(operation, reduces).and_then(|element @ (width, _)| {
        let dst = dst.map(|dst| dst.region(call, "destination", width)).transpose()?;
        Ok((element, [dst, src.map(|src| src.region(call, "source", width)).transpose()?]))
    });
    let (element, sides) = stream.or_refuse(team, operation, sides)?;
    stream.uneven(team, kind, element, sides)
}

/// Queues a [`PeStream::all_to_all_v`] of rows of `row` elements. Each side is its data and its counts, which
/// are 64-bit words. Collective.
///
/// # Errors
/// Those of the typed call, or [`Error::Invalid`] if some memory is not whole, aligned rows or words.
#[track_caller]
pub fn all_to_all_v(
    stream: &PeStream,
    team: &PeTeam,
    (element, row): (ElementType, usize),
    (dst, recv_counts): (Memory, Memory),
    (src, send_counts): (Memory, Memory),
) -> Result<()> {
    let operation = Operation::AllToAllV;
    let call = (&team.lease, operation, Location::caller());
    let regions = element.checked(operation, false).and_then(|element @ (width, _)| {
        let sides = [dst.region(call, "destination", width)?, src.region(call, "source", width)?];
        if row == 0 || sides.iter().any(|side| side.len % row != 0) {
            let reason = format!("both sides must be whole rows of {row} elements, and at least 1");
            return Err(Error::invalid(operation, reason));
        }
        let received = recv_counts.region(call, "receive counts buffer", 8)?;
        Ok((element, sides, [received, send_counts.region(call, "send counts buffer", 8)?]))
    });
    let (element, sides, counts) = stream.or_refuse(team, operation, regions)?;
    let shapes = sides.map(|side| [side.len / row, row]);
    let sides = [0, 1]
        .map(|at| (Operand { shape: Some(&shapes[at]), ..sides[at].operand(element) }, sides[at]));
    stream.exchange_counted(team, sides, counts, false)
}

/// The fields of an [`RmsNorm`](crate::RmsNorm), for [`all_reduce_rms_norm`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RmsNorm<'a> {
    /// As many elements as the source.
    pub residual: Memory<'a>,
    /// One row.
    pub weight: Memory<'a>,
    /// What is added to a row's mean square.
    pub eps: f32,
    /// Whether rows are multiplied by 1 plus the weight.
    pub adds_one: bool,
    /// For a destination of FP8 (E4M3): the scaling, and its `f32` scales.
    pub fp8: Option<(Scaling, Memory<'a>)>,
}

impl<'a> RmsNorm<'a> {
    /// The plain form: the weight as it is, and no FP8.
    #[inline]
    pub fn new(residual: Memory<'a>, weight: Memory<'a>, eps: f32) -> Self {
        Self { residual, weight, eps, adds_one: false, fp8: None }
    }
}

/// Queues a [`PeStream::all_reduce_rms_norm`] of elements of `dtype`. Collective.
///
/// # Errors
/// Those of the typed call, or [`Error::Invalid`] if some memory is not whole, aligned elements.
#[track_caller]
pub fn all_reduce_rms_norm(
    stream: &PeStream,
    team: &PeTeam,
    dtype: DType,
    dst: Memory,
    src: Memory,
    &RmsNorm { residual, weight, eps, adds_one, fp8 }: &RmsNorm,
) -> Result<()> {
    let (operation, width) = (Operation::AllReduceRmsNorm, dtype.size());
    let call = (&team.lease, operation, Location::caller());
    let regions = src.region(call, "source", width).and_then(|src| {
        let dst = dst.region(call, "destination", if fp8.is_some() { 1 } else { width })?;
        let residual = residual.region(call, "residual", width)?;
        let weight = weight.region(call, "weight", width)?;
        let fp8 = match fp8 {
            Some((scaling, scales)) => {
                Some((scaling, scales.region(call, "buffer of scales", size_of::<f32>())?))
            }
            None => None,
        };
        Ok((dst, src, Arguments { residual, weight, eps, adds_one, fp8 }))
    });
    let (dst, src, arguments) = stream.or_refuse(team, operation, regions)?;
    stream.reduce_and_normalise(team, dtype, dst, src, &arguments)
}

/// A send or a receive of `memory`, for [`PeStream::send_recv`] on `team`.
///
/// # Errors
/// [`Error::Invalid`] if `element` does not suit the memory.
#[track_caller]
pub fn message<'a>(
    team: &'a PeTeam,
    route: Route,
    element: ElementType,
    memory: Memory<'a>,
) -> Result<Message<'a>> {
    let (operation, name) =
        (route.operation(), if route.is_send { "source" } else { "destination" });
    let element @ (width, _) = element.checked(operation, false)?;
    let region = memory.region((&team.lease, operation, Location::caller()), name, width)?;
    Ok(Message { route, region, element })
}

/// Queues a [`PeStream::put`], or with a `signal` a [`PeStream::put_signal`]. Not collective.
///
/// # Errors
/// Those of the typed call.
#[track_caller]
pub fn put(
    stream: &PeStream,
    dst: &Buffer<u8>,
    src: Memory,
    signal: Option<(&Signal, SignalOp)>,
    pe: usize,
) -> Result<()> {
    let src = src.region((&dst.lease, Operation::Put, Location::caller()), "source", 1)?;
    stream.put_from(&dst.operand(), src, signal, pe)
}

/// Queues a [`PeStream::get`]. Not collective.
///
/// # Errors
/// Those of the typed call.
#[track_caller]
pub fn get(stream: &PeStream, dst: Memory, src: &Buffer<u8>, pe: usize) -> Result<()> {
    let dst = dst.region((&src.lease, Operation::Get, Location::caller()), "destination", 1)?;
    stream.get_into(dst, &src.operand(), pe)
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

/// Adds the lines that made its memory to an error that came straight from the [backend](backend_of). The PE's own
/// calls do that by themselves.
pub fn explainer<B: Shmem>(pe: &Pe<B>) -> impl Fn(Error) -> Error + Send + Sync + use<B> {
    let journal = pe.world.journal.clone();
    move |error| crate::typed::world::span::explain(journal.as_ref(), error)
}

/// Gives a function that runs a binding's own wait for the `members` of a new team, which a status and a trace then
/// show as a [`Pe::team_of`].
#[track_caller]
pub fn team_waiter<B: Shmem>(
    pe: &Pe<B>,
    members: &[usize],
) -> impl FnOnce(&mut dyn FnMut()) + Send + use<B> {
    let (world, site) = (pe.world.clone(), Location::caller());
    let about = world.about_new_team(members);
    move |wait| {
        let lane = world.lane(None);
        let _span = world.noted_span(lane.as_ref(), Operation::TeamOf, site, about, || None);
        wait();
    }
}

/// The backend's own side of a stream.
pub fn backend_stream(stream: &PeStream) -> Arc<dyn Stream> {
    stream.stream.clone()
}

/// A handle for a kernel that `pe`'s backend has made in a way of its own.
pub fn kernel(pe: &Pe<impl Shmem>, name: &str, kernel: Arc<dyn backend::Kernel>) -> Kernel {
    Kernel::new(&pe.world, kernel, name)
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
