//! Working with the cudarc crate: its streams, its libraries and its memory.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;
use std::{fmt, mem};

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg,
    SyncOnDrop,
};
use shmem_api::dynamic::{Export, len_of};

use crate::{
    Addressable, Device, Element, Error, Operation, Pe, PeStream, PeTeam, Pod, ReduceOp, Result,
    Shmem,
};

/// CUDA's handle for whichever thread's default stream.
const PER_THREAD_STREAM: usize = 2;

/// A cudarc stream that also takes every call of [`PeStream`], in one order with cudarc's own work.
#[derive(Debug)]
pub struct CudarcStream {
    ours: PeStream,
    theirs: Arc<CudaStream>,
}

impl CudarcStream {
    /// Adopts `stream`, which then lasts as long as the process. Not collective.
    ///
    /// # Safety
    /// If cudarc captures the stream into a graph, the memory and teams of the captured calls are kept
    /// for as long as that graph can run. If [`PeStream::capture`] does, so is cudarc's and lent memory.
    ///
    /// # Errors
    /// [`Error::Invalid`] unless the stream is of the primary context of this PE's CUDA device.
    #[track_caller]
    pub unsafe fn adopt(pe: &Pe<impl Shmem>, stream: &Arc<CudaStream>) -> Result<Self> {
        let (context, raw) = (stream.context(), stream.cu_stream());
        let (theirs, ours) = (Device::Cuda(context.ordinal()), pe.device());
        let flaw = if theirs != ours {
            format!("the stream is on {theirs:?}, but this PE is on {ours:?}; use `Pe::device`")
        } else if !context.is_primary() {
            "the stream's context is not the primary one; use `CudaContext::new`".into()
        } else if raw.addr() == PER_THREAD_STREAM {
            "the per-thread stream differs between threads; use `new_stream`".into()
        } else {
            // The PE may still ask the stream about queued work after this handle is gone.
            mem::forget(stream.clone());
            // SAFETY: the stream is this device's and is never destroyed. The caller answers for graphs.
            let ours = unsafe { pe.adopt_stream(raw.cast()) }?;
            return Ok(Self { ours, theirs: stream.clone() });
        };
        Err(Error::Invalid { operation: Operation::AdoptStream, reason: flaw })
    }

    /// Lends a buffer, or a view of a peer's copy, to cudarc's kernels and libraries. Not collective.
    ///
    /// # Errors
    /// [`Error::Invalid`] unless the memory is symmetric and on this stream's device.
    pub fn lend<T: Pod>(&self, memory: &impl Addressable<T>) -> Result<CudarcSlice<T>> {
        let export = Export::new(memory)?;
        let (found, expected) = (export.device(), Device::Cuda(self.theirs.context().ordinal()));
        if found != expected {
            let reason = format!("the memory is on {found:?}, but the stream is on {expected:?}");
            return Err(Error::Invalid { operation: Operation::PeerAccess, reason });
        }
        Ok(CudarcSlice {
            address: export.address() as CUdeviceptr,
            len: len_of(memory),
            stream: self.theirs.clone(),
            _export: export,
            element: PhantomData,
        })
    }

    /// An in-place [`all_reduce`](PeStream::all_reduce) of cudarc's own memory, such as
    /// `slice.as_view_mut()`. Collective. cudarc orders it with other streams, as it does a kernel.
    ///
    /// # Errors
    /// As for `all_reduce`, and [`Error::Invalid`] for memory of another context.
    #[track_caller]
    pub fn all_reduce_slice<T: Element>(
        &self,
        pe: &Pe<impl Shmem>,
        team: &PeTeam,
        data: &mut CudaViewMut<'_, T>,
        op: ReduceOp,
    ) -> Result<()> {
        let (found, expected) = (data.stream().context(), self.theirs.context());
        // cudarc orders streams only within one `CudaContext`, even if two wrap the same context.
        if !Arc::ptr_eq(found, expected) {
            let reason = format!(
                "the slice is of another `CudaContext`, on device {}; allocate it on this stream",
                found.ordinal()
            );
            let error = Error::Invalid { operation: Operation::AllReduce, reason };
            return shmem_api::dynamic::refuse(self, team, Operation::AllReduce, error);
        }
        let len = data.len();
        let (address, _records_the_write) = data.device_ptr_mut(&self.theirs);
        // SAFETY: the view has that many elements, and cudarc frees and reuses them only behind the
        // write that it records.
        let view = unsafe { pe.adopt_memory(address as *mut T, len, ()) }?;
        self.all_reduce(team, &view, &view, op)
    }
}

impl Deref for CudarcStream {
    type Target = PeStream;

    fn deref(&self) -> &PeStream {
        &self.ours
    }
}

/// Symmetric memory that cudarc takes where it takes a `CudaSlice`, from [`CudarcStream::lend`].
///
/// It keeps the memory allocated and mapped, even beyond the finish. Peers write the memory too, so
/// cudarc tracks no use of it: order other streams with events.
pub struct CudarcSlice<T> {
    address: CUdeviceptr,
    len: usize,
    stream: Arc<CudaStream>,
    _export: Export,
    element: PhantomData<fn() -> T>,
}

impl<T> DeviceSlice<T> for CudarcSlice<T> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }
}

impl<T> DevicePtr<T> for CudarcSlice<T> {
    fn device_ptr<'a>(&'a self, _: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        (self.address, SyncOnDrop::Record(None))
    }
}

impl<T> DevicePtrMut<T> for CudarcSlice<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.device_ptr(stream)
    }
}

// SAFETY: a kernel's pointer parameter is a device address, which outlives the builder.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b CudarcSlice<T>> for LaunchArgs<'a> {
    fn arg(&mut self, slice: &'b CudarcSlice<T>) -> &mut Self {
        self.arg(&slice.address)
    }
}

// SAFETY: the same, for an output.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut CudarcSlice<T>> for LaunchArgs<'a> {
    fn arg(&mut self, slice: &'b mut CudarcSlice<T>) -> &mut Self {
        self.arg(&slice.address)
    }
}

impl<T> fmt::Debug for CudarcSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let element = std::any::type_name::<T>();
        write!(f, "CudarcSlice({} x {element} at {:#x})", self.len, self.address)
    }
}
