// What HIP has beyond the mock's built-ins. The stand-in for hiprtc puts this before every source.
#pragma once

#define ANYSHMEM_WARP_SIZE 64
#include "anyshmem_warp.h"

#define __HIPCC_RTC__
#undef ANYSHMEM_CALL
// Inlining all that the kernels ask for would triple the time to compile them.
#define always_inline unused

extern "C" unsigned long long wall_clock64();

namespace stand_in {

using namespace anyshmem::cpu;

extern "C" unsigned stand_in_thread_in_block() { return thread_in_block(); }

// Older compilers have no `_Float16`.
struct Half {
  unsigned short bits;
  Half() = default;
  explicit Half(float value) : bits(float_to_f16(value)) {}
  operator float() const { return f16_to_float(bits); }
};

}  // namespace stand_in

#define _Float16 stand_in::Half
#define __builtin_amdgcn_fence(order, scope) __atomic_thread_fence(order)
#define __builtin_amdgcn_wave_barrier __syncwarp
#define __builtin_amdgcn_workitem_id_x() threadIdx.x
#define __builtin_amdgcn_workitem_id_y() threadIdx.y
#define __builtin_amdgcn_workitem_id_z() threadIdx.z
#define __builtin_amdgcn_workgroup_size_x() blockDim.x
#define __builtin_amdgcn_workgroup_size_y() blockDim.y
#define __builtin_amdgcn_workgroup_size_z() blockDim.z
#define __builtin_amdgcn_endpgm stand_in::end_thread
#define __builtin_amdgcn_s_sleep(cycles) anyshmem::cpu::poll()
#define __builtin_amdgcn_dispatch_ptr() anyshmem::cpu::launch->arguments
#define __hip_atomic_load(at, order, scope) (anyshmem::cpu::poll(), __atomic_load_n(at, order))
#define __hip_atomic_store(at, value, order, scope) __atomic_store_n(at, value, order)
