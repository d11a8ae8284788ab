//! One GPU, through its primary context, which is the one that CUDA's runtime and PyTorch use.

use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};
use std::time::Duration;

use shmem_api::{Device, Error, Grid, Result};
use shmem_gpu::internal::{DeviceFacts, Driver, Loader, RawEvent, RawGraph, RawKernel, RawStream};

use super::driver::{CudaDriver, call};
use super::modules::{early_start, launch_config};
use super::nvml;
use crate::sys::cuda::*;

pub struct Gpu {
    pub cuda: &'static CudaDriver,
    /// The compute capability, such as 90.
    pub arch: i32,
    device: CUdevice,
    /// Retained for good, so that handles stay valid however late they are dropped.
    context: usize,
    facts: DeviceFacts,
}

/// While this lives, the GPU's context is current on this thread.
#[must_use]
pub struct Current {
    cuda: &'static CudaDriver,
    displaced: Option<CUcontext>,
}

impl Drop for Current {
    #[inline]
    fn drop(&mut self) {
        if let Some(context) = self.displaced {
            // SAFETY: it is null, or the context that this thread had a moment ago.
            unsafe { (self.cuda.api.cuCtxSetCurrent)(context) };
        }
    }
}

/// Makes one driver call with the context current. With `unless`, that status gives false, and
/// success gives true.
macro_rules! within {
    ($gpu:expr, $function:ident($($argument:expr),* $(,)?) $(, unless $expected:ident)?) => {{
        let _current = $gpu.enter()?;
        // SAFETY: outputs are locals, and the callers of `Driver`'s unsafe methods vouch for the
        // handles and addresses.
        let status = unsafe { ($gpu.cuda.api.$function)($($argument),*) };
        let check = || $gpu.cuda.check(stringify!($function), status);
        $(let check = || if status == $expected { Ok(false) } else { check().map(|()| true) };)?
        check()
    }};
}
pub(crate) use within;

impl Gpu {
    pub fn open(cuda: &'static CudaDriver, ordinal: usize) -> Result<Self> {
        let (mut device, mut context, mut id) = (0, null_mut(), [0_u8; 16]);
        // SAFETY: the outputs are valid, and `id` has the length that is passed.
        unsafe {
            call!(cuda, cuDeviceGet(&mut device, ordinal as i32))?;
            call!(cuda, cuDeviceGetPCIBusId(id.as_mut_ptr().cast(), id.len() as i32, device))?;
            call!(cuda, cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        // Kernels read %globaltimer, which counts nanoseconds.
        let clock_hz = 1_000_000_000;
        let facts = DeviceFacts { device: Device::Cuda(ordinal), multiprocessors: 0, clock_hz, id };
        let mut gpu = Self { cuda, arch: 0, device, context: context as usize, facts };
        gpu.arch = gpu.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
            + gpu.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if gpu.arch < 70 {
            let reason =
                format!("NVSHMEM needs sm_70 or later, and GPU {ordinal} is sm_{}", gpu.arch);
            return Err(Error::Launch { reason });
        }
        gpu.facts.multiprocessors = gpu.usable_multiprocessors()?;
        Ok(gpu)
    }

    pub fn attribute(&self, attribute: CUdevice_attribute) -> Result<i32> {
        let mut value = 0;
        within!(self, cuDeviceGetAttribute(&mut value, attribute, self.device)).map(|()| value)
    }

    /// Otherwise a query of an event, or an allocation, would ruin a capture that any thread has begun in the global mode.
    fn beside_captures<T>(&self, query: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        within!(self, cuThreadExchangeStreamCaptureMode(&mut mode))?;
        let answer = query();
        within!(self, cuThreadExchangeStreamCaptureMode(&mut mode)).and(answer)
    }

    /// An MPS client's share shows in its context's affinity, a query that fails without MPS.
    fn usable_multiprocessors(&self) -> Result<usize> {
        let all = self.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let _current = self.enter()?;
        // SAFETY: the struct is plain integers, and the count is its union's only member.
        let (status, share) = unsafe {
            let mut affinity: CUexecAffinityParam = std::mem::zeroed();
            let kind = CU_EXEC_AFFINITY_TYPE_SM_COUNT;
            let status = (self.cuda.api.cuCtxGetExecAffinity)(&mut affinity, kind);
            (status, affinity.param.smCount.val as usize)
        };
        Ok(if status == CUDA_SUCCESS && share > 0 { share.min(all) } else { all })
    }

    /// Whether NVSHMEM sets a mapped signal with `cuStreamWriteValue64`, which fails on its heap's
    /// kind of memory before CUDA 12.5.
    pub fn has_stream_writes(&self) -> Result<bool> {
        Ok(self.cuda.version >= 12050
            && self.attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS)? != 0)
    }

    /// Whether it claims NVLink multicast. A driver before CUDA 12.1 refuses the question.
    pub fn has_multicast(&self) -> bool {
        self.attribute(CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED).is_ok_and(|claim| claim != 0)
    }

    /// Whether the driver knows of memory at this address.
    pub fn is_allocated(&self, address: usize) -> Result<bool> {
        let (mut answer, kind) = (0_u32, CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
        let (answer, address) = ((&raw mut answer).cast(), address as _);
        within!(self, cuPointerGetAttribute(answer, kind, address), unless CUDA_ERROR_INVALID_VALUE)
    }

    /// Blocks until the stream is idle.
    ///
    /// # Safety
    /// The stream is live.
    pub unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        within!(self, cuStreamSynchronize(stream.0 as _))
    }

    #[inline]
    pub fn enter(&self) -> Result<Current> {
        let (cuda, ours, mut current) = (self.cuda, self.context as CUcontext, null_mut());
        // SAFETY: the output is valid.
        unsafe { call!(cuda, cuCtxGetCurrent(&mut current)) }?;
        if current != ours {
            // SAFETY: our context is never released.
            unsafe { call!(cuda, cuCtxSetCurrent(ours)) }?;
        }
        Ok(Current { cuda, displaced: (current != ours).then_some(current) })
    }
}

impl Driver for Gpu {
    fn facts(&self) -> &DeviceFacts {
        &self.facts
    }

    fn has_atomics_to(&self, id: &[u8; 16]) -> bool {
        if *id == self.facts.id {
            return true;
        }
        let [Ok(own), Ok(id)] = [&self.facts.id, id].map(|id| CStr::from_bytes_until_nul(id))
        else {
            return false;
        };
        let (api, mut peer, mut native) = (&self.cuda.api, 0, 0);
        let attribute = CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
        // SAFETY: the outputs and the string are valid.
        unsafe {
            // A launcher may show each PE only its own GPU.
            if (api.cuDeviceGetByPCIBusId)(&mut peer, id.as_ptr()) != CUDA_SUCCESS {
                return nvml::has_atomics_between(&own.to_string_lossy(), &id.to_string_lossy());
            }
            (api.cuDeviceGetP2PAttribute)(&mut native, attribute, self.device, peer) == CUDA_SUCCESS
                && native != 0
        }
    }

    fn while_current(&self, work: &mut dyn FnMut()) -> Result<()> {
        self.enter().map(|_current| work())
    }

    fn synchronize_device(&self) -> Result<()> {
        within!(self, cuCtxSynchronize())
    }

    fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        within!(self, cuMemGetInfo_v2(&mut free, &mut total)).map(|()| free)
    }

    fn alloc(&self, bytes: usize) -> Result<Option<usize>> {
        let (mut address, bytes) = (0, bytes.max(1));
        let fits =
            within!(self, cuMemAlloc_v2(&mut address, bytes), unless CUDA_ERROR_OUT_OF_MEMORY)?;
        Ok(fits.then_some(address as usize))
    }

    unsafe fn free(&self, address: usize) -> Result<()> {
        within!(self, cuMemFree_v2(address as _))
    }

    fn alloc_mapped(&self, bytes: usize) -> Result<(NonNull<u8>, usize)> {
        let (mut host, mut device) = (null_mut(), 0);
        let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        self.beside_captures(|| {
            within!(self, cuMemHostAlloc(&mut host, bytes.max(1), flags))?;
            within!(self, cuMemHostGetDevicePointer_v2(&mut device, host, 0))
        })?;
        let null = || Error::Vendor { call: "cuMemHostAlloc", message: "it gave null".into() };
        Ok((NonNull::new(host.cast()).ok_or_else(null)?, device as usize))
    }

    unsafe fn register(&self, host: usize, bytes: usize) -> Result<usize> {
        let (mut device, flags) = (0, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
        within!(self, cuMemHostRegister_v2(host as _, bytes, flags))?;
        let mapped = within!(self, cuMemHostGetDevicePointer_v2(&mut device, host as _, 0));
        if mapped.is_err() {
            within!(self, cuMemHostUnregister(host as _))?;
        }
        mapped.map(|()| device as usize)
    }

    unsafe fn unregister(&self, host: usize) -> Result<()> {
        within!(self, cuMemHostUnregister(host as _))
    }

    fn create_stream(&self, high_priority: bool) -> Result<RawStream> {
        let (mut stream, mut least, mut greatest) = (null_mut(), 0, 0);
        within!(self, cuCtxGetStreamPriorityRange(&mut least, &mut greatest))?;
        let priority = if high_priority { greatest } else { least };
        within!(self, cuStreamCreateWithPriority(&mut stream, CU_STREAM_NON_BLOCKING, priority))?;
        Ok(RawStream(stream as usize))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        within!(self, cuStreamDestroy_v2(stream.0 as _))
    }

    unsafe fn is_idle(&self, stream: RawStream) -> Result<bool> {
        within!(self, cuStreamQuery(stream.0 as _), unless CUDA_ERROR_NOT_READY)
    }

    unsafe fn capture_id(&self, stream: RawStream) -> Result<Option<u64>> {
        let (stream, mut status, mut id) = (stream.0 as _, CU_STREAM_CAPTURE_STATUS_NONE, 0);
        let (graph, nodes, count) = (null_mut(), null_mut(), null_mut());
        within!(
            self,
            cuStreamGetCaptureInfo_v2(stream, &mut status, &mut id, graph, nodes, count)
        )?;
        Ok((status != CU_STREAM_CAPTURE_STATUS_NONE).then_some(id))
    }

    unsafe fn copy(&self, dst: usize, src: usize, bytes: usize, stream: RawStream) -> Result<()> {
        within!(self, cuMemcpyAsync(dst as _, src as _, bytes, stream.0 as _))
    }

    fn create_event(&self) -> Result<RawEvent> {
        let mut event = null_mut();
        within!(self, cuEventCreate(&mut event, CU_EVENT_DEFAULT))
            .map(|()| RawEvent(event as usize))
    }

    unsafe fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        within!(self, cuEventRecord(event.0 as _, stream.0 as _))
    }

    unsafe fn is_done(&self, event: RawEvent) -> Result<bool> {
        self.beside_captures(
            || within!(self, cuEventQuery(event.0 as _), unless CUDA_ERROR_NOT_READY),
        )
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        within!(self, cuStreamWaitEvent(stream.0 as _, event.0 as _, 0))
    }

    fn can_hold(&self) -> Result<bool> {
        self.has_stream_writes()
    }

    unsafe fn hold_until(&self, address: usize, value: u64, stream: RawStream) -> Result<()> {
        if !self.can_hold()? {
            return Ok(());
        }
        let at_least = CU_STREAM_WAIT_VALUE_GEQ;
        within!(self, cuStreamWaitValue64_v2(stream.0 as _, address as _, value, at_least))
    }

    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration> {
        let mut millis = 0.0;
        self.beside_captures(|| {
            within!(self, cuEventElapsedTime(&mut millis, start.0 as _, end.0 as _))
        })?;
        Ok(Duration::try_from_secs_f64(f64::from(millis) / 1e3).unwrap_or_default())
    }

    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()> {
        within!(self, cuStreamBeginCapture_v2(stream.0 as _, CU_STREAM_CAPTURE_MODE_RELAXED))
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        let (mut graph, mut executable) = (null_mut(), null_mut());
        within!(self, cuStreamEndCapture(stream.0 as _, &mut graph))?;
        let made = within!(self, cuGraphInstantiateWithFlags(&mut executable, graph, 0));
        let destroyed = within!(self, cuGraphDestroy(graph));
        made.and(destroyed).map(|()| RawGraph(executable as usize))
    }

    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> Result<()> {
        within!(self, cuGraphLaunch(graph.0 as _, stream.0 as _))
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        within!(self, cuGraphExecDestroy(graph.0 as _))
    }

    unsafe fn load(&self, image: &[u8], kernels: &[&CStr]) -> Result<Vec<RawKernel>> {
        // SAFETY: the caller vouches for the image.
        let module = unsafe { self.load_module(image) }?.0 as CUmodule;
        let load_kernel = |name: &&CStr| {
            let (mut kernel, mut registers) = (null_mut(), 0);
            within!(self, cuModuleGetFunction(&mut kernel, module, name.as_ptr()))?;
            // Under lazy loading, asking about a kernel's code brings that code to the device.
            within!(self, cuFuncGetAttribute(&mut registers, CU_FUNC_ATTRIBUTE_NUM_REGS, kernel))?;
            Ok(RawKernel(kernel as usize))
        };
        kernels.iter().map(load_kernel).collect()
    }

    fn fences_between_launches(&self) -> bool {
        true
    }

    unsafe fn launch_overlapping(
        &self,
        kernel: RawKernel,
        blocks: u32,
        threads: u32,
        parameters: [&[u8]; 2],
        stream: RawStream,
    ) -> Result<()> {
        if !self.can_start_early() {
            // SAFETY: the caller's promise is the same.
            return unsafe { self.launch(kernel, blocks, threads, parameters, stream) };
        }
        let (grid, mut early) = (Grid::new(blocks as usize, threads as usize), early_start());
        let config = launch_config(&grid, &mut early, stream);
        let mut arguments = parameters.map(|it| it.as_ptr() as *mut c_void);
        within!(self, cuLaunchKernelEx(&config, kernel.0 as _, arguments.as_mut_ptr(), null_mut()))
    }

    unsafe fn launch(
        &self,
        kernel: RawKernel,
        blocks: u32,
        threads: u32,
        parameters: [&[u8]; 2],
        stream: RawStream,
    ) -> Result<()> {
        let mut arguments = parameters.map(|it| it.as_ptr() as *mut c_void);
        let (kernel, stream, arguments) = (kernel.0 as _, stream.0 as _, arguments.as_mut_ptr());
        within!(
            self,
            cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, null_mut())
        )
    }
}
