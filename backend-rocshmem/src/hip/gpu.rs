//! One GPU, through the HIP runtime that rocSHMEM and PyTorch use.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::time::Duration;

use shmem_api::{Device, Error, Result};
use shmem_gpu::internal::{DeviceFacts, Driver, Loader, RawEvent, RawGraph, RawKernel, RawStream};

use super::queues::Queues;
use super::runtime::{Runtime, call};
use crate::sys::hip::*;

pub struct Gpu {
    pub hip: &'static Runtime,
    pub device: c_int,
    facts: DeviceFacts,
    queues: Queues,
}

/// While this lives, the GPU is this thread's device.
#[must_use]
pub struct Current {
    hip: &'static Runtime,
    displaced: Option<c_int>,
}

impl Drop for Current {
    #[inline]
    fn drop(&mut self) {
        if let Some(device) = self.displaced {
            // SAFETY: it takes any number.
            unsafe { (self.hip.api.hipSetDevice)(device) };
        }
    }
}

/// Makes one HIP call on the GPU. With `unless`, that status gives false, and success gives true.
/// With `status`, it gives that and not a result.
macro_rules! on {
    ($gpu:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $gpu.hip.check(stringify!($function), on!($gpu, status $function($($argument),*)))
    };
    ($gpu:expr, $function:ident($($argument:expr),*), unless $expected:ident) => {{
        let status = on!($gpu, status $function($($argument),*));
        // The check also clears HIP's record of the failure.
        let checked = $gpu.hip.check(stringify!($function), status);
        if status == $expected { Ok(false) } else { checked.map(|()| true) }
    }};
    ($gpu:expr, status $function:ident($($argument:expr),*)) => {{
        let _current = $gpu.enter()?;
        // SAFETY: outputs are locals, and the callers of `Driver`'s unsafe methods vouch for the
        // handles and addresses.
        unsafe { ($gpu.hip.api.$function)($($argument),*) }
    }};
}
pub(crate) use on;

impl Gpu {
    pub fn open(hip: &'static Runtime, ordinal: usize) -> Result<Self> {
        let (device, mut id) = (ordinal as c_int, [0_u8; 16]);
        let positive = |attribute| {
            let mut value = 0;
            // SAFETY: the output is valid.
            unsafe { call!(hip, hipDeviceGetAttribute(&mut value, attribute, device)) }?;
            usize::try_from(value).ok().filter(|&value| value > 0).ok_or_else(|| Error::Vendor {
                call: "hipDeviceGetAttribute",
                message: format!("attribute {attribute} of GPU {ordinal} is {value}"),
            })
        };
        // SAFETY: `id` has the length that is passed.
        unsafe { call!(hip, hipDeviceGetPCIBusId(id.as_mut_ptr().cast(), id.len() as _, device)) }?;
        let facts = DeviceFacts {
            device: Device::Hip(ordinal),
            multiprocessors: positive(hipDeviceAttributeMultiprocessorCount)?,
            // Kernels read `wall_clock64`, whose rate HIP gives in kHz.
            clock_hz: positive(hipDeviceAttributeWallClockRate)? as u64 * 1000,
            id,
        };
        Ok(Self { hip, device, facts, queues: Queues::new() })
    }

    #[inline]
    pub fn enter(&self) -> Result<Current> {
        let (hip, current) = (self.hip, self.hip.current_device()? as c_int);
        if current != self.device {
            // SAFETY: it takes any number.
            unsafe { call!(hip, hipSetDevice(self.device)) }?;
        }
        Ok(Current { hip, displaced: (current != self.device).then_some(current) })
    }

    /// Otherwise a query of an event would ruin a capture that any thread has begun in the global mode.
    fn beside_captures<T>(&self, query: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = hipStreamCaptureModeRelaxed;
        on!(self, hipThreadExchangeStreamCaptureMode(&mut mode))?;
        let answer = query();
        on!(self, hipThreadExchangeStreamCaptureMode(&mut mode)).and(answer)
    }

    fn is_ready(&self, call: &'static str, status: hipError_t) -> Result<bool> {
        Ok(status != hipErrorNotReady && self.hip.check(call, status).map(|()| true)?)
    }

    /// # Safety
    /// `host` is pinned and mapped.
    unsafe fn device_address(&self, host: *mut c_void) -> Result<usize> {
        let mut device = null_mut();
        on!(self, hipHostGetDevicePointer(&mut device, host, 0)).map(|()| device as usize)
    }
}

impl Driver for Gpu {
    fn facts(&self) -> &DeviceFacts {
        &self.facts
    }

    fn has_atomics_to(&self, id: &[u8; 16]) -> bool {
        let ask = |id: &CStr| {
            let (mut peer, mut native, atomics) = (0, 0, hipDevP2PAttrNativeAtomicSupported);
            on!(self, hipDeviceGetByPCIBusId(&mut peer, id.as_ptr()))?;
            on!(self, hipDeviceGetP2PAttribute(&mut native, atomics, self.device, peer))?;
            Ok::<_, Error>(native != 0)
        };
        *id == self.facts.id || CStr::from_bytes_until_nul(id).is_ok_and(|id| ask(id) == Ok(true))
    }

    fn while_current(&self, work: &mut dyn FnMut()) -> Result<()> {
        self.enter().map(|_current| work())
    }

    fn synchronize_device(&self) -> Result<()> {
        on!(self, hipDeviceSynchronize())
    }

    fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        on!(self, hipMemGetInfo(&mut free, &mut total)).map(|()| free)
    }

    fn alloc(&self, bytes: usize) -> Result<Option<usize>> {
        let mut address = null_mut();
        let fits = on!(self, hipMalloc(&mut address, bytes.max(1)), unless hipErrorOutOfMemory)?;
        Ok(fits.then_some(address as usize))
    }

    unsafe fn free(&self, address: usize) -> Result<()> {
        on!(self, hipFree(address as _))
    }

    fn alloc_mapped(&self, bytes: usize) -> Result<(NonNull<u8>, usize)> {
        let mut host = null_mut();
        let flags = hipHostMallocPortable | hipHostMallocMapped | hipHostMallocCoherent;
        self.beside_captures(|| on!(self, hipHostMalloc(&mut host, bytes.max(1), flags)))?;
        let null = || Error::Vendor { call: "hipHostMalloc", message: "it gave null".into() };
        // SAFETY: it was pinned and mapped just now.
        Ok((NonNull::new(host.cast()).ok_or_else(null)?, unsafe { self.device_address(host) }?))
    }

    unsafe fn register(&self, host: usize, bytes: usize) -> Result<usize> {
        let flags = hipHostRegisterPortable | hipHostRegisterMapped;
        on!(self, hipHostRegister(host as _, bytes, flags))?;
        // SAFETY: it was pinned and mapped just now.
        unsafe {
            self.device_address(host as _).or_else(|error| self.unregister(host).and(Err(error)))
        }
    }

    unsafe fn unregister(&self, host: usize) -> Result<()> {
        on!(self, hipHostUnregister(host as _))
    }

    fn create_stream(&self, high_priority: bool) -> Result<RawStream> {
        let (mut stream, mut least, mut greatest) = (null_mut(), 0, 0);
        on!(self, hipDeviceGetStreamPriorityRange(&mut least, &mut greatest))?;
        // HIP's least priority is below the usual one, which is 0.
        let priority = if high_priority { greatest } else { 0 };
        on!(self, hipStreamCreateWithPriority(&mut stream, hipStreamNonBlocking, priority))?;
        let stream = RawStream(stream as usize);
        if !high_priority {
            self.queues.add(stream);
        }
        Ok(stream)
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        self.queues.remove(stream);
        on!(self, hipStreamDestroy(stream.0 as _))
    }

    unsafe fn is_idle(&self, stream: RawStream) -> Result<bool> {
        self.is_ready("hipStreamQuery", on!(self, status hipStreamQuery(stream.0 as _)))
    }

    unsafe fn capture_id(&self, stream: RawStream) -> Result<Option<u64>> {
        let (mut status, mut id) = (hipStreamCaptureStatusNone, 0);
        on!(self, hipStreamGetCaptureInfo(stream.0 as _, &mut status, &mut id))?;
        Ok((status != hipStreamCaptureStatusNone).then_some(id))
    }

    unsafe fn copy(&self, dst: usize, src: usize, bytes: usize, stream: RawStream) -> Result<()> {
        on!(self, hipMemcpyAsync(dst as _, src as _, bytes, hipMemcpyDefault, stream.0 as _))
    }

    fn create_event(&self) -> Result<RawEvent> {
        let mut event = null_mut();
        on!(self, hipEventCreate(&mut event)).map(|()| RawEvent(event as usize))
    }

    unsafe fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        on!(self, hipEventRecord(event.0 as _, stream.0 as _))
    }

    unsafe fn is_done(&self, event: RawEvent) -> Result<bool> {
        self.beside_captures(|| {
            self.is_ready("hipEventQuery", on!(self, status hipEventQuery(event.0 as _)))
        })
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        on!(self, hipStreamWaitEvent(stream.0 as _, event.0 as _, 0))
    }

    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration> {
        let mut millis = 0.0;
        self.beside_captures(|| {
            on!(self, hipEventElapsedTime(&mut millis, start.0 as _, end.0 as _))
        })?;
        Ok(Duration::try_from_secs_f64(f64::from(millis) / 1e3).unwrap_or_default())
    }

    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()> {
        on!(self, hipStreamBeginCapture(stream.0 as _, hipStreamCaptureModeRelaxed))
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        let (mut graph, mut executable) = (null_mut(), null_mut());
        on!(self, hipStreamEndCapture(stream.0 as _, &mut graph))?;
        let made = on!(self, hipGraphInstantiateWithFlags(&mut executable, graph, 0));
        made.and(on!(self, hipGraphDestroy(graph))).map(|()| RawGraph(executable as usize))
    }

    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> Result<()> {
        on!(self, hipGraphLaunch(graph.0 as _, stream.0 as _))
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        on!(self, hipGraphExecDestroy(graph.0 as _))
    }

    unsafe fn load(&self, image: &[u8], kernels: &[&CStr]) -> Result<Vec<RawKernel>> {
        // SAFETY: the caller vouches for the image.
        let module = unsafe { self.load_module(image) }?.0 as hipModule_t;
        let find = |name: &&CStr| {
            let mut kernel = null_mut();
            on!(self, hipModuleGetFunction(&mut kernel, module, name.as_ptr()))?;
            Ok(RawKernel(kernel as usize))
        };
        kernels.iter().map(find).collect()
    }

    unsafe fn launch(
        &self,
        kernel: RawKernel,
        blocks: u32,
        threads: u32,
        parameters: [&[u8]; 2],
        stream: RawStream,
    ) -> Result<()> {
        let mut list = parameters.map(|it| it.as_ptr().cast_mut().cast());
        let (kernel, stream, list) = (kernel.0 as _, stream.0 as _, list.as_mut_ptr());
        on!(
            self,
            hipModuleLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, list, null_mut())
        )
    }
}
