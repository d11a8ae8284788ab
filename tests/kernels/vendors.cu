// The kernels of vendors.rs. Each is right if `fixed`, and otherwise its report must name the marked lines.
#include <nvshmem.h>
#include <nvshmemx.h>
#include <rocshmem/rocshmem.hpp>
using namespace rocshmem;

#define KERNEL(name) extern "C" __global__ void name(uint32_t* a, uint32_t* b, uint64_t* signals, int fixed)

__device__ inline int right() { return (nvshmem_my_pe() + 1) % nvshmem_n_pes(); }

KERNEL(store_then_signal) {
  *(uint32_t*)nvshmem_ptr(a, right()) = 1;  // here
  if (fixed) nvshmem_fence();
  nvshmemx_signal_op(signals, 1, NVSHMEM_SIGNAL_SET, right());
  nvshmem_signal_wait_until(signals, NVSHMEM_CMP_EQ, 1);
  *b = *a;  // here
}

// An answer that follows only loads needs no fence.
KERNEL(load_then_answer) {
  const uint32_t seen = nvshmem_uint32_g(a, right());  // here
  if (fixed) nvshmem_uint64_atomic_inc(signals, right()), nvshmem_uint64_wait_until(signals, NVSHMEM_CMP_GE, 1);
  *a = seen;  // here
}

KERNEL(put_as_a_flag) {
  if (fixed) nvshmem_uint_atomic_set(a, 1, right());
  else nvshmem_uint_p(a, 1, right());  // here
  nvshmem_uint_wait_until(a, NVSHMEM_CMP_EQ, 1);  // here
}

KERNEL(reuse_a_source) {
  nvshmemx_uint_put_nbi_warp(a, b, 8, right());  // here
  fixed ? nvshmem_quiet() : nvshmem_fence();
  b[threadIdx.x] = 1;  // here
}

KERNEL(destination_not_ready) {
  a[threadIdx.x] = 0;  // here
  if (fixed) nvshmemx_sync_all_block();
  nvshmemx_uint_fcollect_block(NVSHMEM_TEAM_WORLD, a, b, 2);  // here
}

KERNEL(workgroup_puts_early) {
  b[threadIdx.x] = 1;  // here
  if (fixed) __syncthreads();
  rocshmem_putmem_wg(a, b, 32, right());  // here
}

KERNEL(some_words) {
  int status[] = {1, 0};
  for (int i = 0; i < 2; i++) rocshmem_uint_put_signal(a + i, b, 1, signals + i, 1, ROCSHMEM_SIGNAL_ADD, right());  // here
  size_t index = 0;
  if (nvshmem_uint64_wait_until_some(signals, 2, &index, status, NVSHMEM_CMP_EQ, 1) != 1 || index != 1) __trap();
  b[1] = a[fixed];  // here
}

// These are combined on the host.
KERNEL(put) {
  nvshmem_uint32_put_nbi(a, b, 8, right());  // here
}

KERNEL(notify_and_load) {
  if (fixed) nvshmem_quiet();
  nvshmemx_signal_op(signals, 1, NVSHMEM_SIGNAL_ADD, right());
  nvshmem_uint64_wait_until_all(signals, 1, NULL, NVSHMEM_CMP_GE, 1);
  signals[1] = a[0];  // here
}

KERNEL(get) {
  nvshmem_getmem_nbi(b, a, 32, right());  // here
}

KERNEL(load) {
  signals[1] = b[0];  // here
}

KERNEL(put_from_a_variable) {
  const uint32_t own = 1;
  nvshmem_uint_put(a, &own, 1, right());  // here
}
