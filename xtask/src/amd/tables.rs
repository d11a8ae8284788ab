//! What the rocSHMEM backend uses of AMD's libraries.

use crate::bindings::Table;

pub const HIP: Table = Table {
    file: "backend-rocshmem/src/sys/hip.rs",
    name: "Hip",
    origin: "the headers of HIP 6.2",
    headers: &["hip/hip_runtime_api.h"],
    functions: "
        hipRuntimeGetVersion hipGetErrorName hipGetErrorString hipGetLastError
        hipGetDeviceCount hipGetDevice hipSetDevice hipGetDevicePropertiesR0600 hipDeviceSynchronize
        hipDeviceGetAttribute hipDeviceGetP2PAttribute hipDeviceGetPCIBusId hipDeviceGetByPCIBusId
        hipDeviceGetStreamPriorityRange
        hipMemGetInfo hipMalloc hipFree hipHostMalloc hipHostGetDevicePointer
        hipHostRegister hipHostUnregister hipMemcpyAsync
        hipStreamCreateWithPriority hipStreamDestroy hipStreamQuery hipStreamWaitEvent
        hipStreamGetCaptureInfo hipStreamBeginCapture hipStreamEndCapture
        hipEventCreate hipEventRecord hipEventQuery hipEventElapsedTime
        hipThreadExchangeStreamCaptureMode
        hipGraphInstantiateWithFlags hipGraphDestroy hipGraphLaunch hipGraphExecDestroy
        hipModuleLoadData hipModuleGetFunction hipModuleLaunchKernel
        hipModuleGetGlobal hipFuncGetAttribute hipModuleOccupancyMaxActiveBlocksPerMultiprocessor
        hipModuleLaunchCooperativeKernel",
    constants: "
        hipSuccess hipErrorOutOfMemory hipErrorNoDevice hipErrorNotReady
        hipDeviceAttributeMultiprocessorCount hipDeviceAttributeWallClockRate
        hipDevP2PAttrNativeAtomicSupported hipMemcpyDefault
        hipHostMallocPortable hipHostMallocMapped hipHostMallocCoherent
        hipHostRegisterPortable hipHostRegisterMapped hipStreamNonBlocking
        hipStreamCaptureStatusNone hipStreamCaptureModeRelaxed
        hipErrorNotFound hipDeviceAttributeMaxSharedMemoryPerBlock
        HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES",
    enums: "",
    optional: false,
};

pub const HIPRTC: Table = Table {
    file: "backend-rocshmem/src/sys/hiprtc.rs",
    name: "Hiprtc",
    headers: &["hip/hiprtc.h"],
    functions: "
        hiprtcGetErrorString hiprtcCreateProgram hiprtcDestroyProgram hiprtcCompileProgram
        hiprtcGetProgramLogSize hiprtcGetProgramLog hiprtcGetCodeSize hiprtcGetCode
        hiprtcAddNameExpression hiprtcGetLoweredName",
    constants: "",
    ..HIP
};

pub const ROCSHMEM: Table = Table {
    file: "backend-rocshmem/src/sys/rocshmem.rs",
    name: "Rocshmem",
    origin: "the prototypes in backend-rocshmem/abi",
    headers: &["rocshmem_subset.hpp"],
    functions: "
        rocshmem_get_uniqueid rocshmem_set_attr_uniqueid_args rocshmem_init_attr rocshmem_finalize
        rocshmem_my_pe rocshmem_n_pes rocshmem_align rocshmem_ptr rocshmem_barrier_all
        rocshmem_team_split_strided
        rocshmem_putmem_on_stream rocshmem_getmem_on_stream rocshmem_putmem_signal_on_stream
        rocshmem_quiet_on_stream rocshmem_barrier_all_on_stream
        rocshmem_broadcastmem_on_stream rocshmem_alltoallmem_on_stream",
    constants: "ROCSHMEM_INIT_WITH_UNIQUEID ROCSHMEM_SIGNAL_SET ROCSHMEM_SIGNAL_ADD",
    enums: "ROCSHMEM_SIGNAL_OPS",
    optional: false,
};

/// What a release may lack, or spell in one of two ways.
pub const OPTIONAL: Table = Table {
    file: "backend-rocshmem/src/sys/optional.rs",
    name: "Optional",
    functions: "
        rocshmem_vendor_get_version_info rocshmem_barrier_on_stream rocshmem_hipmodule_init
        ROCSHMEM_TEAM_WORLD host::ROCSHMEM_TEAM_WORLD ROCSHMEM_HOST_CTX_DEFAULT
        rocshmem_ctx_int_sum_reduce_on_stream rocshmem_ctx_int_prod_reduce_on_stream
        rocshmem_ctx_int_min_reduce_on_stream rocshmem_ctx_int_max_reduce_on_stream
        rocshmem_ctx_int_and_reduce_on_stream rocshmem_ctx_int_or_reduce_on_stream
        rocshmem_ctx_int_xor_reduce_on_stream
        rocshmem_ctx_long_sum_reduce_on_stream rocshmem_ctx_long_prod_reduce_on_stream
        rocshmem_ctx_long_min_reduce_on_stream rocshmem_ctx_long_max_reduce_on_stream
        rocshmem_ctx_long_and_reduce_on_stream rocshmem_ctx_long_or_reduce_on_stream
        rocshmem_ctx_long_xor_reduce_on_stream
        rocshmem_ctx_float_sum_reduce_on_stream rocshmem_ctx_float_prod_reduce_on_stream
        rocshmem_ctx_double_sum_reduce_on_stream rocshmem_ctx_double_prod_reduce_on_stream",
    constants: "",
    enums: "",
    optional: true,
    ..ROCSHMEM
};
