// The kernels of threads.rs. Each is right if `fixed`, and otherwise its report must name the marked lines.
#include <anyshmem.cuh>
#include <cuda/atomic>
using namespace anyshmem;

#define KERNEL(name) extern "C" __global__ void name(uint32_t* a, uint32_t* b, uint64_t* signals, int fixed)

__device__ inline int right() { return (my_pe() + 1) % n_pes(); }

KERNEL(last_thread_signals) {
  put_value(a + threadIdx.x, 1, right());  // here
  if (fixed) __syncthreads();
  if (threadIdx.x == 7) fence(), signal_set(signals, 1, right());
  wait_until_block(signals, Cmp::Eq, 1);
  b[threadIdx.x] = a[threadIdx.x];  // here
}

KERNEL(one_thread_quiets) {
  put_value(a + threadIdx.x, 1, right());  // here
  if (fixed) __syncwarp();
  if (threadIdx.x == 7) quiet();
  sync_block();
  b[threadIdx.x] = a[threadIdx.x];  // here
}

KERNEL(one_thread_waits) {
  put_signal_block(a, b, 8, signals, SignalOp::Set, 1, right());  // here
  if (threadIdx.x == 0) wait_until(signals, Cmp::Eq, 1);
  if (fixed) __syncthreads();
  b[threadIdx.x] = a[threadIdx.x];  // here
}

KERNEL(neighbours_in_a_buffer) {
  a[threadIdx.x] = 1;  // here
  if (fixed) __syncthreads();
  b[threadIdx.x] = a[threadIdx.x ^ 1];  // here
}

KERNEL(neighbours_in_shared_memory) {
  __shared__ uint32_t cells[64];
  cells[threadIdx.x] = 1;  // here
  fixed ? __syncwarp() : (void)__shfl_xor_sync(~0u, 0, 1);
  if (cells[threadIdx.x ^ 1] == 7) __trap();  // here
}

KERNEL(warps_in_dynamic_memory) {
  dynamic_shared<uint32_t>()[threadIdx.x] = 1;  // here
  fixed ? __syncthreads() : __syncwarp();
  if (dynamic_shared<uint32_t>()[threadIdx.x ^ 32] == 7) __trap();  // here
}

// The slices into which a long run is cut must not order its threads.
KERNEL(long_threads) {
  for (int i = 0; i < 20000; i++) b[threadIdx.x] += i;
  if (!fixed || threadIdx.x == 3) a[0] = 1;  // here
}

KERNEL(warp_puts_anothers_stores) {
  if (threadIdx.x == 40) b[0] = 1;  // here
  if (fixed) __syncthreads();
  if (threadIdx.x < 32) put(Scope::Warp, a, b, 8, right());  // here
}

KERNEL(reuse_a_source) {
  put_nbi(Scope::Thread, a, b, 8, right());  // here
  fixed ? quiet() : fence();
  b[2] = 1;  // here
}

KERNEL(reuse_a_shared_source) {
  __shared__ uint32_t staged[8];
  staged[threadIdx.x] = 1;
  put_signal_nbi(Scope::Warp, a, staged, 8, signals, SignalOp::Set, 1, right());  // here
  if (fixed) quiet(Scope::Warp);
  staged[threadIdx.x] = 2;  // here
}

KERNEL(get_into_shared_memory) {
  __shared__ uint32_t staged[8];
  get_nbi(Scope::Warp, staged, a, 8, right());  // here
  if (fixed) quiet(Scope::Warp);
  b[threadIdx.x] = staged[threadIdx.x];  // here
  quiet(Scope::Warp);
}

KERNEL(get_beside_a_store) {
  a[1] = 1;  // here
  if (fixed) sync(Scope::Thread, Team::world());
  uint32_t own[2];
  get(Scope::Thread, own, a, 2, right());  // here
}

KERNEL(strided_put) {
  put(Scope::Block, a, b, Strides{4, 1, 2, 1}, right());  // here
  if (threadIdx.x == 0) a[4 + fixed] = 1;  // here
}

KERNEL(strided_get) {
  get_nbi(Scope::Block, b, a, Strides{2, 2, 4, 2}, right());  // here
  if (threadIdx.x == 0) b[5 + fixed] = 1;  // here
  quiet(Scope::Block);
}

KERNEL(sync_or_barrier) {
  put(Scope::Warp, a, b, 8, right());  // here
  fixed ? barrier(Scope::Warp, Team::world()) : sync(Scope::Warp, Team::world());
  b[threadIdx.x] = a[threadIdx.x];  // here
}

// Another warp stores to a collective's source.
#define COLLECTIVE(call)                 \
  if (threadIdx.x == 40) a[1] = a[0] = 1; \
  if (fixed) __syncthreads();            \
  if (threadIdx.x < 32) call

KERNEL(broadcast_early) {
  COLLECTIVE(broadcast(Scope::Warp, Team::world(), b, a, 8, 1));  // here
}

KERNEL(all_gather_early) {
  COLLECTIVE(all_gather(Scope::Warp, Team::world(), b, a, 2));  // here
}

KERNEL(all_to_all_early) {
  COLLECTIVE(all_to_all(Scope::Warp, Team::world(), b, a, 2));  // here
}

KERNEL(reduce_scatter_early) {
  COLLECTIVE(reduce_scatter<ReduceOp::Min>(Scope::Warp, Team::world(), b, a, 2));  // here
}

KERNEL(all_reduce_early) {
  COLLECTIVE(all_reduce<ReduceOp::Sum>(Scope::Warp, Team::world(), b, a, 8));  // here
}

KERNEL(different_counts) {
  all_reduce<ReduceOp::Sum>(Scope::Block, Team::world(), b, a, fixed || my_pe() ? 8 : 7);  // here
}

// The second warp lets the next PE come to the sync in which the first waits.
KERNEL(sync_beside_a_signal) {
  if (threadIdx.x == 0 && my_pe() > 0) wait_until(signals, Cmp::Eq, 1);
  if (threadIdx.x == 0) sync(Scope::Thread, Team::world());  // here
  if (threadIdx.x == 40 && fixed) signal_set(signals, 1, right());
}

KERNEL(ignore_a_test) {
  put_signal(Scope::Thread, a, b, 1, signals, SignalOp::Set, 1, right());  // here
  while (!test(signals + !fixed, Cmp::Eq, 1) && fixed) {}
  b[1] = a[0];  // here
}

KERNEL(test_for_ever) {
  while (!test(signals, Cmp::Eq, !fixed)) {}  // here
}

KERNEL(any_is_not_all) {
  for (int i = 0; i < 2; i++) put_signal(Scope::Thread, a + i, b, 1, signals + i, SignalOp::Set, 1, right());  // here
  const size_t index = wait_until_any(signals, 2, Cmp::Eq, 1);
  b[1] = a[fixed ? index : 1 - index];  // here
}

KERNEL(all_but_one) {
  for (int i = 0; i < 2; i++) put_signal(Scope::Thread, a + i, b, 1, signals + i, SignalOp::Set, 1, right());  // here
  wait_until_all(signals, 1 + fixed, Cmp::Eq, 1);
  b[1] = a[1];  // here
}

KERNEL(wait_for_a_negative) {
  wait_until((int*)a, Cmp::Le, fixed ? 0 : -2);  // here
}

KERNEL(store_after_release) {
  if (!fixed) store_release(peer_ptr(signals, right()), 1);
  *peer_ptr(a, right()) = 1;  // here
  if (fixed) store_release(peer_ptr(signals, right()), 1);
  while (load_acquire(signals) != 1) {}
  *b = *a;  // here
}

KERNEL(release_covers_no_put) {
  put_value(a, 1, right());  // here
  if (fixed) quiet();
  store_release(peer_ptr(signals, right()), 1);
  wait_until(signals, Cmp::Eq, 1);
  *b = *a;  // here
}

KERNEL(poll_a_signal) {
  put_signal(Scope::Thread, a, b, 1, signals, SignalOp::Set, 1, right());  // here
  while (*(volatile uint64_t*)signals != 1) {}
  if (fixed) __threadfence_system();
  b[1] = *a;  // here
}

KERNEL(volatile_without_release) {
  *peer_ptr(a, right()) = 1;  // here
  fixed ? __threadfence_system() : __threadfence();
  *(volatile uint32_t*)peer_ptr(b, right()) = 1;
  while (*(volatile uint32_t*)b != 1) {}
  __threadfence_system();
  b[1] = *a;  // here
}

KERNEL(volatile_without_acquire) {
  *peer_ptr(a, right()) = 1;  // here
  __threadfence_system();
  *(volatile uint32_t*)peer_ptr(b, right()) = 1;
  while (*(volatile uint32_t*)b != 1) {}
  if (fixed) __threadfence_system();
  b[1] = *a;  // here
}

KERNEL(volatile_between_warps) {
  __shared__ volatile int flag;
  if (threadIdx.x == 0) flag = 0;
  __syncthreads();
  if (threadIdx.x == 40) a[0] = 1;  // here
  if (threadIdx.x == 40 && fixed) __threadfence_block();
  if (threadIdx.x == 40) flag = 1;
  if (threadIdx.x != 0) return;
  while (!flag) {}
  __threadfence_block();
  *b = *a;  // here
}

// CUDA's own way to let the last block finish a reduction.
KERNEL(last_block) {
  __shared__ bool is_last;
  if (threadIdx.x == 1) a[blockIdx.x] = 1;  // here
  fixed ? __threadfence() : __threadfence_block();
  __syncthreads();
  if (threadIdx.x == 0) is_last = atomicAdd(b, 1) == gridDim.x - 1;
  __syncthreads();
  __threadfence();
  if (is_last && threadIdx.x < gridDim.x) b[1 + threadIdx.x] = a[threadIdx.x];  // here
}

KERNEL(relaxed_reference) {
  *peer_ptr(a, right()) = 1;  // here
  cuda::atomic_ref<uint32_t>(*peer_ptr(b, right())).fetch_add(1, fixed ? cuda::memory_order_release : cuda::memory_order_relaxed);
  cuda::atomic_ref<uint32_t>(*b).wait(0, cuda::std::memory_order_acquire);
  b[1] = *a;  // here
}

KERNEL(least_then_load) {
  if (fixed) atomic_fetch_min(a, 1, my_pe()), atomic_fetch_max(a, 1, my_pe());
  else atomic_min(a, 1, my_pe());  // here
  *b = *a;  // here
}

KERNEL(greatest_beside_a_store) {
  atomic_max(a, 1, right());  // here
  if (fixed) barrier_block();
  *a = 0;  // here
}

KERNEL(float_sum_beside_a_load) {
  atomic_add((float*)a, 0.5f, right());  // here
  if (fixed) barrier_block();
  *b = *a;  // here
}

KERNEL(ready_after_a_store) {
  a[0] = 1;  // here
  fixed ? signal_set(signals, 1, right()) : signal_ready(signals, 1, right());
  wait_until(signals, Cmp::Eq, 1);
  b[0] = get_value(a, (my_pe() + n_pes() - 1) % n_pes());  // here
}

KERNEL(read_another_block) {
  a[blockIdx.x] = 1;  // here
  if (is_last_block(b) == (bool)fixed) b[1] = a[1 - blockIdx.x];  // here
}
