// What the device header needs of CUDA's headers. Only what the guards use has a body.
#define __device__ __attribute__((device))
#define __constant__ __attribute__((constant))
#define __shared__ __attribute__((shared))
#include <__clang_cuda_builtin_vars.h>

typedef decltype(sizeof 0) size_t;
#define memcpy __builtin_memcpy

__device__ inline void __threadfence_system() { __nvvm_membar_sys(); }
template <class T> __device__ T __ldg(const T* at) { return *at; }
__device__ inline unsigned long long atomicExch(unsigned long long* at, unsigned long long value) {
  return __nvvm_atom_xchg_gen_ll((long long*)at, value);
}

#define ATOMIC(name) template <class T, class... Operands> __device__ T name(T*, Operands...);
ATOMIC(atomicExch_system) ATOMIC(atomicCAS_system) ATOMIC(atomicAdd_system) ATOMIC(atomicAnd_system)
ATOMIC(atomicOr_system) ATOMIC(atomicXor_system) ATOMIC(atomicMin_system) ATOMIC(atomicMax_system)
__device__ int __clzll(long long);
__device__ int __syncthreads_or(int), __syncthreads_and(int), __syncthreads_count(int), __any_sync(unsigned, int);
__device__ unsigned __activemask();
__device__ void __syncwarp();
template <class T> __device__ T __shfl_sync(unsigned, T, int);
template <class T> __device__ T __shfl_xor_sync(unsigned, T, int);
