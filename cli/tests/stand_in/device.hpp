// What HIP has beyond the mock's built-ins. The stand-in for hiprtc puts this before every source.
#pragma once

#include "anyshmem_builtins.h"

#define __HIPCC_RTC__
#undef ANYSHMEM_CALL
// Inlining all that the kernels ask for would triple the time to compile them.
#define always_inline unused

extern "C" unsigned long long wall_clock64();

namespace stand_in {

using namespace anyshmem::cpu;

inline unsigned thread() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
extern "C" bool stand_in_is_first_thread() { return thread() == 0; }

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
#define __builtin_amdgcn_endpgm stand_in::end_thread
#define __builtin_amdgcn_s_sleep(cycles) anyshmem::cpu::poll()
#define __builtin_amdgcn_dispatch_ptr() anyshmem::cpu::launch->arguments
#define __hip_atomic_load(at, order, scope) (anyshmem::cpu::poll(), __atomic_load_n(at, order))
#define __hip_atomic_store(at, value, order, scope) __atomic_store_n(at, value, order)

constexpr int warpSize = 64;

// All threads of the warp must call it, or those that do wait for ever. A lane that does not exist gives
// the caller's own value.
template <class T> T __shfl(T value, int lane, int width = warpSize) {
  static thread_local T values[2][1024];
  static thread_local unsigned arrived[1024 / warpSize], rounds[1024 / warpSize];
  const unsigned me = stand_in::thread(), warp = me / warpSize, round = rounds[warp];
  const unsigned threads = blockDim.x * blockDim.y * blockDim.z, from = me / width * width + (lane & (width - 1));
  values[round % 2][me] = value;
  if (++arrived[warp] == min(threads - warp * warpSize, warpSize)) arrived[warp] = 0, rounds[warp]++;
  while (rounds[warp] == round) stand_in::give_way();
  return from < threads ? values[round % 2][from] : value;
}

template <class T> T __shfl_xor(T value, int mask, int width = warpSize) { return __shfl(value, stand_in::thread() ^ mask, width); }

template <class T> T __shfl_down(T value, unsigned delta, int width = warpSize) {
  const unsigned lane = stand_in::thread() % width;
  return __shfl(value, lane + delta < width ? lane + delta : lane, width);
}
