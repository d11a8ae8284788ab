//! The calls that make and free memory.

use std::any::type_name;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;

use bytemuck::Pod;

use super::Pe;
use crate::backend::Place;
use crate::typed::heap::{Grant, HeapUsage, Request, byte_len};
use crate::typed::memory::operand::Region;
use crate::typed::memory::{Buffer, Signal, Signals, Symmetric, Tensor, TensorView, View};
use crate::typed::world::lease::{Lease, Resource};
use crate::watch::About;
use crate::{DType, Device, Error, Operation, Result, Shmem};

/// Symmetric memory. Allocating and freeing are host collectives of the world.
impl<B: Shmem> Pe<B> {
    /// Allocates `len` zeroed elements on every PE, aligned to 256 bytes (`shmem_calloc`).
    ///
    /// Collective. On return every PE's copy is zeroed, so a peer's can be written at once.
    ///
    /// ```
    /// anyshmem::mock::run(2, |pe| {
    ///     let counts = pe.alloc::<u32>(3)?;
    ///     let mut theirs = [9; 3];
    ///     pe.get(&mut theirs, &counts, 1 - pe.rank())?; // no barrier is needed first
    ///     assert_eq!(theirs, [0; 3]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::Disagreement`] if the PEs ask for different types or lengths, [`Error::OutOfMemory`],
    /// [`Error::StillBusy`], [`Error::Overflow`], or [`Error::Capturing`]. All PEs then fail, and the world stays usable.
    #[doc(alias = "shmem_calloc")]
    #[track_caller]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.alloc_aligned(len, 1)
    }

    /// Like [`alloc`](Self::alloc), at an address that is a multiple of `align` (`shmem_align`).
    ///
    /// Collective.
    ///
    /// # Errors
    /// As for `alloc`, and [`Error::Invalid`] unless `align` is a power of two that the heap can
    /// give: up to 2 MiB on the built-in backends.
    #[doc(alias = "shmem_align")]
    #[track_caller]
    pub fn alloc_aligned<T: Pod>(&self, len: usize, align: usize) -> Result<Buffer<T>> {
        self.alloc_block(Ok(request_for::<T>(len, align, false)), None)
    }

    /// Like [`alloc`](Self::alloc), but the PEs may ask for different lengths, and all get the largest.
    ///
    /// Collective.
    ///
    /// ```
    /// anyshmem::mock::run(3, |pe| {
    ///     let my_tokens = 10 * (pe.rank() + 1);
    ///     assert_eq!(pe.alloc_max::<f32>(my_tokens)?.len(), 30);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// As for `alloc`.
    #[track_caller]
    pub fn alloc_max<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.alloc_block(Ok(request_for::<T>(len, 1, true)), None)
    }

    /// Like [`alloc`](Self::alloc), holding this PE's `values`. On return every PE's copy is filled.
    /// Other PEs may call `alloc` for as many elements instead.
    ///
    /// Collective.
    ///
    /// ```
    /// anyshmem::mock::run(2, |pe| {
    ///     let name = pe.alloc_from([b"zero", b"one!"][pe.rank()])?;
    ///     let mut first = [0; 4];
    ///     pe.get(&mut first, &name, 0)?;
    ///     assert_eq!(&first, b"zero");
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// As for `alloc`.
    #[track_caller]
    pub fn alloc_from<T: Pod>(&self, values: &[T]) -> Result<Buffer<T>> {
        self.alloc_block(Ok(request_for::<T>(values.len(), 1, false)), Some(values))
    }

    /// Allocates a signal that is zero on every PE. Collective.
    ///
    /// # Errors
    /// As for [`alloc`](Self::alloc).
    #[track_caller]
    pub fn signal(&self) -> Result<Signal> {
        self.signals(1)?.get(0)
    }

    /// Allocates `len` signals that are zero on every PE. Collective.
    ///
    /// # Errors
    /// As for [`alloc`](Self::alloc).
    #[track_caller]
    pub fn signals(&self, len: usize) -> Result<Signals> {
        let request = Request { count: len, width: 8, align: 8, label: "signal", largest: false };
        self.alloc_block(Ok(request), None).map(Signals::from)
    }

    /// Allocates a zeroed, row-major tensor on every PE. Collective.
    ///
    /// # Errors
    /// As for [`alloc`](Self::alloc); the PEs must agree on the shape too.
    #[track_caller]
    pub fn tensor(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let count = crate::typed::memory::tensor::volume(shape, dtype);
        let bytes = self.alloc_shaped(shape, dtype.name(), dtype.size(), count)?;
        Ok(Tensor::new(bytes.lease, bytes.offset, shape, dtype))
    }

    /// The bytes of `count` elements, on whose shape and type's name the PEs must agree.
    #[track_caller]
    pub(crate) fn alloc_shaped(
        &self,
        shape: &[usize],
        name: &str,
        width: usize,
        count: Result<usize>,
    ) -> Result<Buffer<u8>> {
        let label = &format!("{name} of shape {shape:?}");
        let request = count.map(|count| Request { count, width, align: 1, label, largest: false });
        let block = self.alloc_block::<u8>(request, None)?;
        Ok(Buffer::new(block.lease, block.offset, block.len * width))
    }

    #[track_caller]
    fn alloc_block<T: Pod>(
        &self,
        request: Result<Request>,
        values: Option<&[T]>,
    ) -> Result<Buffer<T>> {
        let site = Location::caller();
        let _span = self.collective_span(Operation::Alloc, site, self.world(), 0);
        self.check()?;
        let round = self.round(Operation::Alloc, site);
        let width = request.as_ref().map_or(1, |request| request.width);
        let Grant { block, count, is_to_be_filled } =
            self.allocator.borrow_mut().alloc(round, request, values.is_some())?;
        let offset = block.start;
        if let Some(journal) = self.world.journal.as_ref().filter(|_| !block.is_empty()) {
            journal.add_buffer(offset, count * width, width, site);
        }
        let resource = if block.is_empty() { Resource::Nothing } else { Resource::Block(block) };
        let buffer = Buffer::new(Lease::new(&self.world, resource), offset, count);
        if let Some(values) = values {
            self.write(&buffer, values)?;
        }
        if is_to_be_filled {
            round.gather::<u8>(&[])?;
        }
        Ok(buffer)
    }

    /// Gives an allocation back now (`shmem_free`), where a drop leaves that to a later `alloc`.
    ///
    /// Collective, and ordered with no stream. The streams that have used the allocation get a second to let
    /// go of it, and so does the rest of the device if it was exported. After that a later `alloc` takes it back.
    ///
    /// ```
    /// anyshmem::mock::run(2, |pe| {
    ///     let before = pe.heap_usage().in_use;
    ///     let scratch = pe.alloc::<u8>(4096)?;
    ///     assert_eq!(pe.heap_usage().in_use, before + 4096);
    ///     pe.free(scratch)?;
    ///     assert_eq!(pe.heap_usage().in_use, before);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::StillHeld`] if any PE has another handle to it, and [`Error::Disagreement`] if the PEs
    /// name different allocations. The handle is then just dropped, and the world stays usable.
    #[doc(alias = "shmem_free")]
    #[track_caller]
    pub fn free(&self, allocation: impl Symmetric) -> Result<()> {
        let site = Location::caller();
        let _span = self.collective_span(Operation::Free, site, self.world(), 0);
        self.check()?;
        let lease = allocation.operand().lease.clone();
        drop(allocation);
        let admitted = (self.world.check_owns(&lease.world, "buffer"))
            .and_then(|()| self.world.check_not_capturing(Operation::Free));
        let block = lease.resource.block().filter(|_| admitted.is_ok());
        let round = self.round(Operation::Free, site);
        let freed = self.allocator.borrow_mut().free(round, block, Arc::into_inner(lease));
        admitted.and(freed)
    }

    /// How much symmetric memory is in use, and how much there may be. Not collective.
    pub fn heap_usage(&self) -> HeapUsage {
        self.allocator.borrow().usage()
    }
}

/// Memory that this PE can address directly.
impl<B: Shmem> Pe<B> {
    /// Allocates `len` zeroed elements of ordinary, not symmetric, memory on this PE's device.
    ///
    /// Not collective.
    ///
    /// # Errors
    /// [`Error::Overflow`], [`Error::Capturing`], or [`Error::Invalid`] or [`Error::StillBusy`] if there is no room.
    #[track_caller]
    pub fn alloc_local<T: Pod>(&self, len: usize) -> Result<View<T>> {
        let _span = self.noted_span(Operation::Alloc, Location::caller(), About::Nothing);
        self.check()?;
        self.world.check_not_capturing(Operation::Alloc)?;
        self.world.collect_private(Location::caller())?;
        // A backend aligns only to 8.
        let bytes = byte_len(len, size_of::<T>())? + align_of::<T>().saturating_sub(8);
        let memory = self.world.escalate(self.backend.heap().alloc_private(bytes))?;
        Ok(self.private_view(memory.address().next_multiple_of(align_of::<T>()), len, memory))
    }

    /// Makes a handle for memory that something else allocated on this PE's device, such as a
    /// framework's tensor. `owner` is dropped once the handle is, and every stream has passed its
    /// last use.
    ///
    /// Not collective.
    ///
    /// # Safety
    /// `len` elements at `ptr` can be read and written by this PE's device for as long as `owner`
    /// lives. Nothing else touches them during a call that uses the handle, or while one is queued.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a null or misaligned pointer, or [`Error::Overflow`].
    #[track_caller]
    pub unsafe fn adopt_memory<T: Pod>(
        &self,
        ptr: *mut T,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<View<T>> {
        let addresses = self.admit_foreign(ptr, len)?;
        Ok(self.private_view(addresses.start, len, owner))
    }

    /// Pins host memory and lets this PE's device reach it, so that streams can copy to and from it
    /// and kernels can use it. The handle's [`as_ptr`](View::as_ptr) is the device's address for it,
    /// which on AMD GPUs is not `ptr`. On a CPU backend it is `ptr`.
    ///
    /// Once the handle is dropped and every stream has passed its last use, a later registration or the
    /// finish drops `owner`. Unpinning waits for the whole device, so a registration leaves that to the next if
    /// the device stays busy for a second. Memory that lies within a pinned range shares that, and keeps its owner too.
    ///
    /// Not collective.
    ///
    /// # Safety
    /// `len` elements at `ptr` are host memory that can be read and written for as long as `owner`
    /// lives. Nothing else touches them during a call that uses the handle, or while one is queued.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a null or misaligned pointer, if the driver refuses, or if only part of the memory
    /// is registered already. If that registration is dropped, [`Error::StillBusy`] should the device stay too busy
    /// to end it. [`Error::Overflow`], or [`Error::Capturing`].
    #[track_caller]
    pub unsafe fn register_host_memory<T: Pod>(
        &self,
        ptr: *mut T,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<View<T>> {
        let _span = self.noted_span(Operation::Alloc, Location::caller(), About::Nothing);
        self.world.check_not_capturing(Operation::Alloc)?;
        let host = self.admit_foreign(ptr, len)?;
        if host.is_empty() || self.device() == Device::Cpu {
            return Ok(self.private_view(host.start, len, owner));
        }
        // SAFETY: the caller's promise is the same, and the range is not empty.
        let memory = unsafe { self.backend.heap().register_host(host, Box::new(owner)) };
        let memory = self.world.escalate(memory)?;
        Ok(self.private_view(memory.address(), len, memory))
    }

    /// The addresses of memory that something else allocated.
    #[track_caller]
    fn admit_foreign<T: Pod>(&self, ptr: *mut T, len: usize) -> Result<Range<usize>> {
        self.check()?;
        self.world.collect_private(Location::caller())?;
        if ptr.is_null() && len > 0 || !ptr.is_aligned() {
            let reason = format!("{ptr:p} is null or not aligned for {}", type_name::<T>());
            return Err(Error::invalid(Operation::Alloc, reason));
        }
        let start = ptr.expose_provenance();
        let end = start.checked_add(byte_len(len, size_of::<T>())?);
        Ok(start..end.ok_or(Error::Overflow { count: len, size: size_of::<T>() })?)
    }

    #[track_caller]
    fn private_view<T: Pod>(
        &self,
        address: usize,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> View<T> {
        let lease = Lease::new(&self.world, private(owner));
        let (place, width) = (Place::Private { address }, size_of::<T>());
        if len > 0 && width > 0 {
            self.backend.heap().annotate(place, len, width, type_name::<T>(), Location::caller());
        }
        View::new(Region { lease: &lease, place, len })
    }

    /// The address at which this PE's device sees `pe`'s copy of `buffer` (`shmem_ptr`), or `None` if
    /// that PE is not mapped. It is valid while a handle to the buffer lives, until the finish.
    ///
    /// Not collective.
    ///
    /// # Errors
    /// [`Error::NoSuchPe`] or [`Error::OtherWorld`].
    #[doc(alias = "shmem_ptr")]
    pub fn peer_ptr<T: Pod>(&self, buffer: &Buffer<T>, pe: usize) -> Result<Option<*mut T>> {
        Ok(self.peer_view(buffer, pe)?.and_then(|view| view.as_ptr()))
    }

    /// A handle to `pe`'s copy of `buffer`, or `None` if that PE is not mapped; use `get` there.
    /// A PE always has a view of its own copy.
    ///
    /// Not collective.
    ///
    /// ```
    /// anyshmem::mock::run(2, |pe| {
    ///     let mine = pe.alloc_from(&[pe.rank(); 2])?;
    ///     let (copy, stream) = (pe.alloc::<usize>(2)?, pe.stream()?);
    ///     match pe.peer_view(&mine, 1)? {
    ///         Some(theirs) => stream.copy(&copy, &theirs)?, // loads, as over NVLink
    ///         None => stream.get(&copy, &mine, 1)?,         // as between hosts
    ///     }
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&copy)?, [1, 1]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::NoSuchPe`] or [`Error::OtherWorld`].
    pub fn peer_view<T: Pod>(&self, buffer: &Buffer<T>, pe: usize) -> Result<Option<View<T>>> {
        let Buffer { lease, offset, len, .. } = buffer;
        let place = self.peer_place(lease, *offset, pe)?;
        Ok(place.map(|place| View::new(Region { lease, place, len: *len })))
    }

    /// Like [`peer_view`](Self::peer_view), for a tensor.
    ///
    /// Not collective.
    ///
    /// # Errors
    /// [`Error::NoSuchPe`] or [`Error::OtherWorld`].
    pub fn peer_tensor(&self, tensor: &Tensor, pe: usize) -> Result<Option<TensorView>> {
        let operand = tensor.operand();
        Ok(self.peer_place(operand.lease, operand.offset, pe)?.map(|place| tensor.view_at(place)))
    }

    fn peer_place(&self, lease: &Lease, offset: usize, pe: usize) -> Result<Option<Place>> {
        self.check()?;
        self.world.check_owns(&lease.world, "buffer")?;
        self.world.check_pe(pe)?;
        let mapped = pe == self.rank() || self.backend.heap().base(pe).is_some();
        Ok(mapped.then_some(Place::Heap { pe, offset }))
    }

    /// A table in device memory of the address at which this PE sees each PE's heap, with zero for a
    /// PE that is not mapped. A kernel finds PE `p`'s copy of `ptr` at `ptr - table[rank] + table[p]`.
    ///
    /// Not collective.
    ///
    /// # Errors
    /// As for [`alloc_local`](Self::alloc_local).
    #[track_caller]
    pub fn heap_bases(&self) -> Result<View<u64>> {
        let heap = self.backend.heap();
        let bases: Vec<_> = (0..self.n_pes()).map(|pe| heap.base(pe).unwrap_or(0) as u64).collect();
        let table = self.alloc_local(bases.len())?;
        self.write(&table, &bases)?;
        Ok(table)
    }
}

/// An owner with nothing to drop needs no events to learn when the streams have passed.
fn private<Owner: Send + Sync + 'static>(owner: Owner) -> Resource {
    match std::mem::needs_drop::<Owner>() {
        true => Resource::Private(ManuallyDrop::new(Box::new(owner))),
        false => Resource::Nothing,
    }
}

fn request_for<T: Pod>(count: usize, align: usize, largest: bool) -> Request<'static> {
    let label = DType::of::<T>().map_or(type_name::<T>(), DType::name);
    let align = if align.is_power_of_two() { align.max(align_of::<T>()) } else { align };
    Request { count, width: size_of::<T>(), align, label, largest }
}
