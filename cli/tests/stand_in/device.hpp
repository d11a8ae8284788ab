// HIP's built-ins for the host's compiler. The stand-in hiprtc puts this before every source.
#pragma once

namespace stand_in {

template <unsigned...> struct Indices {};
struct Index { unsigned x, y, z; };
struct Place { Index thread, block, threads, blocks; };

// It is constant in one thread of a kernel, however often others run in between.
__attribute__((const)) Place place();
// Lets the block's other threads run, now and then.
void poll();
// Gives the number of threads that voted yes.
int barrier(int vote);
[[noreturn]] void end_thread();
unsigned long long clock();
const void* launch();

struct Entry {
  // The size of each parameter, and then zero.
  unsigned long sizes[17];
  void (*run)(void* const* arguments);
};

template <auto kernel, class... Parameter, unsigned... index> void call(void* const* arguments, Indices<index...>) {
  kernel(*(const Parameter*)arguments[index]...);
}

template <auto kernel, class... Parameter> constexpr Entry entry_of(void (*)(Parameter...)) {
  return {{sizeof(Parameter)...}, [](void* const* arguments) {
            call<kernel, Parameter...>(arguments, Indices<__integer_pack(sizeof...(Parameter))...>());
          }};
}
template <auto kernel> constexpr Entry entry = entry_of<kernel>(kernel);

}  // namespace stand_in

#ifdef __HIPCC_RTC__

#define __device__
// hiprtc.cpp finds the kernels by this.
#define __global__ __attribute__((used))
#define __launch_bounds__(...)
// A block has its stream's thread to itself.
#define __shared__ static thread_local

#define threadIdx (stand_in::place().thread)
#define blockIdx (stand_in::place().block)
#define blockDim (stand_in::place().threads)
#define gridDim (stand_in::place().blocks)
typedef unsigned long size_t;

inline void __syncthreads() { stand_in::barrier(0); }
inline int __syncthreads_or(int vote) { return stand_in::barrier(vote) != 0; }
inline int __syncthreads_count(int vote) { return stand_in::barrier(vote); }
#define __threadfence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define __builtin_amdgcn_fence(order, scope) __atomic_thread_fence(order)
#define wall_clock64 stand_in::clock
#define memcpy __builtin_memcpy
#define __builtin_amdgcn_endpgm stand_in::end_thread
#define __builtin_amdgcn_s_sleep(cycles) stand_in::poll()
#define __builtin_amdgcn_dispatch_ptr stand_in::launch
#define __clzll __builtin_clzll

#define __hip_atomic_load(at, order, scope) (stand_in::poll(), __atomic_load_n(at, order))
#define __hip_atomic_store(at, value, order, scope) __atomic_store_n(at, value, order)

#define STAND_IN_ATOMIC(name, builtin)                                                          \
  template <class T> T name(T* at, T operand) { return builtin(at, operand, __ATOMIC_RELAXED); } \
  template <class T> T name##_system(T* at, T operand) { return name(at, operand); }
STAND_IN_ATOMIC(atomicAdd, __atomic_fetch_add)
STAND_IN_ATOMIC(atomicAnd, __atomic_fetch_and)
STAND_IN_ATOMIC(atomicOr, __atomic_fetch_or)
STAND_IN_ATOMIC(atomicXor, __atomic_fetch_xor)
STAND_IN_ATOMIC(atomicExch, __atomic_exchange_n)

template <class T> T atomicCAS_system(T* at, T expected, T desired) {
  __atomic_compare_exchange_n(at, &expected, desired, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}

template <class T> T atomicMin(T* at, T value) {
  for (T old = *at;; old = *at) {
    if (old <= value || atomicCAS_system(at, old, value) == old) return old;
  }
}

template <class T> T atomicMax(T* at, T value) {
  for (T old = *at;; old = *at) {
    if (old >= value || atomicCAS_system(at, old, value) == old) return old;
  }
}

#endif
