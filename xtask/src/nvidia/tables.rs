//! What the NVSHMEM backend uses of NVIDIA's libraries.

use crate::bindings::Table;

/// CUDA 12's header picks versions of these calls that every later driver keeps. CUDA 13's would
/// pick `cuEventElapsedTime_v2`, which drivers before 12.8 lack.
pub const DRIVER: Table = Table {
    file: "backend-nvshmem/src/sys/cuda.rs",
    name: "Cuda",
    origin: "the headers of the CUDA 12.1 driver",
    headers: &["cuda.h"],
    functions: "
        cuInit cuDriverGetVersion cuGetErrorName cuGetErrorString
        cuDeviceGet cuDeviceGetCount cuDeviceGetAttribute cuDeviceGetP2PAttribute
        cuDeviceGetPCIBusId cuDeviceGetByPCIBusId cuDevicePrimaryCtxRetain
        cuCtxGetCurrent cuCtxSetCurrent cuCtxGetDevice cuCtxGetExecAffinity
        cuCtxGetStreamPriorityRange cuCtxSynchronize
        cuMemGetInfo_v2 cuMemAlloc_v2 cuMemFree_v2 cuMemHostAlloc cuMemHostGetDevicePointer_v2
        cuMemHostRegister_v2 cuMemHostUnregister cuMemcpyAsync
        cuStreamCreateWithPriority cuStreamDestroy_v2 cuStreamQuery cuStreamSynchronize
        cuStreamWaitEvent cuStreamGetCaptureInfo_v2 cuStreamBeginCapture_v2 cuStreamEndCapture
        cuThreadExchangeStreamCaptureMode
        cuStreamWaitValue64_v2 cuEventCreate cuEventRecord cuEventQuery cuEventElapsedTime
        cuGraphInstantiateWithFlags cuGraphDestroy cuGraphLaunch cuGraphExecDestroy
        cuModuleLoadData cuModuleGetFunction cuFuncGetAttribute cuLaunchKernelEx cuLaunchKernel
        cuModuleGetGlobal_v2 cuFuncSetAttribute cuOccupancyMaxActiveBlocksPerMultiprocessor
        cuLaunchCooperativeKernel cuPointerGetAttribute",
    constants: "
        CUDA_SUCCESS CUDA_ERROR_OUT_OF_MEMORY CUDA_ERROR_STUB_LIBRARY CUDA_ERROR_NO_DEVICE
        CUDA_ERROR_INVALID_CONTEXT CUDA_ERROR_NOT_READY CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
        CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS CU_STREAM_WAIT_VALUE_GEQ
        CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED CU_EXEC_AFFINITY_TYPE_SM_COUNT
        CU_MEMHOSTALLOC_PORTABLE CU_MEMHOSTALLOC_DEVICEMAP CU_STREAM_NON_BLOCKING
        CU_STREAM_CAPTURE_STATUS_NONE CU_STREAM_CAPTURE_MODE_RELAXED CU_EVENT_DEFAULT
        CU_MEMHOSTREGISTER_PORTABLE CU_MEMHOSTREGISTER_DEVICEMAP CU_FUNC_ATTRIBUTE_NUM_REGS
        CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        CUDA_ERROR_INVALID_VALUE CUDA_ERROR_NOT_FOUND CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
        CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE",
    enums: "CUstream_flags CUstreamWaitValue_flags CUevent_flags",
    optional: false,
};

/// What drivers before CUDA 12.4 lack.
pub const RECENT_DRIVER: Table = Table {
    file: "backend-nvshmem/src/sys/recent.rs",
    name: "Recent",
    origin: "the headers of the CUDA 13.0 driver",
    functions: "cuFuncGetParamInfo",
    constants: "",
    enums: "",
    optional: true,
    ..DRIVER
};

pub const NVJITLINK: Table = Table {
    file: "backend-nvshmem/src/sys/nvjitlink.rs",
    name: "NvJitLink",
    origin: "the headers of nvJitLink 13.0",
    headers: &["plain_nvjitlink.h"],
    functions: "
        nvJitLinkVersion nvJitLinkCreate nvJitLinkDestroy nvJitLinkAddData nvJitLinkAddFile
        nvJitLinkComplete nvJitLinkGetLinkedCubinSize nvJitLinkGetLinkedCubin
        nvJitLinkGetErrorLogSize nvJitLinkGetErrorLog",
    constants: "NVJITLINK_SUCCESS NVJITLINK_INPUT_CUBIN NVJITLINK_INPUT_LIBRARY",
    enums: "",
    optional: false,
};

pub const NVRTC: Table = Table {
    file: "backend-nvshmem/src/sys/nvrtc.rs",
    name: "Nvrtc",
    origin: "the headers of NVRTC 12.0",
    headers: &["nvrtc.h"],
    functions: "
        nvrtcVersion nvrtcGetErrorString nvrtcGetNumSupportedArchs nvrtcGetSupportedArchs
        nvrtcCreateProgram nvrtcDestroyProgram nvrtcCompileProgram
        nvrtcGetProgramLogSize nvrtcGetProgramLog nvrtcGetCUBINSize nvrtcGetCUBIN
        nvrtcAddNameExpression nvrtcGetLoweredName
        nvrtcGetPTXSize nvrtcGetPTX",
    constants: "",
    enums: "",
    optional: false,
};

pub const NVSHMEM: Table = Table {
    file: "backend-nvshmem/src/sys/nvshmem.rs",
    name: "Nvshmem",
    origin: "the headers of NVSHMEM 3.4.5",
    headers: &["nvshmem_host.h"],
    functions: "
        nvshmemx_get_uniqueid nvshmemx_set_attr_uniqueid_args nvshmemx_hostlib_init_attr
        nvshmemx_init_status nvshmemx_hostlib_finalize nvshmem_my_pe nvshmem_n_pes
        nvshmem_align nvshmem_ptr nvshmem_barrier_all
        nvshmem_team_split_strided nvshmem_team_n_pes
        nvshmem_team_translate_pe
        nvshmemx_putmem_on_stream nvshmemx_getmem_on_stream nvshmemx_putmem_signal_on_stream
        nvshmemx_signal_op_on_stream nvshmemx_quiet_on_stream nvshmemx_barrier_on_stream
        nvshmemx_broadcastmem_on_stream nvshmemx_fcollectmem_on_stream
        nvshmemx_alltoallmem_on_stream nvshmemx_cumodule_init nvshmemx_cumodule_finalize",
    constants: "
        NVSHMEMX_INIT_WITH_UNIQUEID NVSHMEM_STATUS_NOT_INITIALIZED NVSHMEM_STATUS_IS_INITIALIZED
        NVSHMEM_STATUS_LIMITED_MPG NVSHMEM_TEAM_INVALID NVSHMEM_TEAM_WORLD NVSHMEMX_TEAM_NODE
        NVSHMEM_SIGNAL_SET NVSHMEM_SIGNAL_ADD",
    enums: "flags nvshmemx_init_status_t nvshmem_team_id_t nvshmemx_signal_op_t",
    optional: false,
};

/// A library that lacks required functions can still say how old it is. Only the fallback path
/// reduces through NVSHMEM, so it may lack some reductions.
pub const OPTIONAL: Table = Table {
    file: "backend-nvshmem/src/sys/optional.rs",
    name: "Optional",
    functions: "
        nvshmemx_vendor_get_version_info
        nvshmemx_int32_sum_reduce_on_stream nvshmemx_int32_prod_reduce_on_stream
        nvshmemx_int32_min_reduce_on_stream nvshmemx_int32_max_reduce_on_stream
        nvshmemx_int32_and_reduce_on_stream nvshmemx_int32_or_reduce_on_stream
        nvshmemx_int32_xor_reduce_on_stream
        nvshmemx_int64_sum_reduce_on_stream nvshmemx_int64_prod_reduce_on_stream
        nvshmemx_int64_min_reduce_on_stream nvshmemx_int64_max_reduce_on_stream
        nvshmemx_int64_and_reduce_on_stream nvshmemx_int64_or_reduce_on_stream
        nvshmemx_int64_xor_reduce_on_stream
        nvshmemx_float_sum_reduce_on_stream nvshmemx_float_prod_reduce_on_stream
        nvshmemx_double_sum_reduce_on_stream nvshmemx_double_prod_reduce_on_stream",
    constants: "",
    enums: "",
    optional: true,
    ..NVSHMEM
};

/// RCCL has the same interface.
pub const NCCL: Table = Table {
    file: "shmem-gpu/src/vendor/nccl/sys.rs",
    name: "Api",
    origin: "the header of NCCL 2.27",
    headers: &["nccl.h"],
    functions: "
        ncclGetVersion ncclGetErrorString ncclGetLastError ncclGetUniqueId ncclCommInitRank
        ncclCommGetAsyncError ncclCommAbort ncclGroupStart ncclGroupEnd ncclSend ncclRecv",
    constants: "ncclSuccess ncclUint8",
    enums: "",
    optional: false,
};
