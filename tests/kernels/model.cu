// The kernels of model.rs. Each is right if `fixed`, and otherwise its report must name the marked lines.
#include <anyshmem.cuh>
using namespace anyshmem;

#define KERNEL(name) extern "C" __global__ void name(uint32_t* a, uint32_t* b, uint64_t* signals, int fixed)

__device__ inline int right() { return (my_pe() + 1) % n_pes(); }

KERNEL(store_then_signal) {
  if (!fixed) signal_set(signals, 1, right());
  *peer_ptr(a, right()) = 1;  // here
  if (fixed) signal_set(signals, 1, right());
  wait_until(signals, Cmp::Eq, 1);
  *b = *a;  // here
}

KERNEL(put_then_signal) {
  put_block(a, b, 8, right());  // here
  if (fixed) fence();
  signal_set(signals, 1, right());
  wait_until(signals, Cmp::Eq, 1);
  b[0] = a[7];  // here
}

KERNEL(value_then_atomic) {
  put_value(a, 5, right());  // here
  if (fixed) quiet();
  atomic_add(b, 1, right());
  wait_until(b, Cmp::Eq, 1);
  b[1] = get_value(a, my_pe());  // here
}

KERNEL(two_puts) {
  put_value(a, 1, right());  // here
  if (fixed) fence();
  put_value(a, 2, right());  // here
}

KERNEL(fence_for_a_third_pe) {
  if (my_pe() == 0) {
    put_value(a, 1, 1);  // here
    fixed ? quiet() : fence();
    signal_set(signals, 1, 2);
  } else if (my_pe() == 2) {
    wait_until(signals, Cmp::Eq, 1);
    get_block(b, a, 1, 1);  // here
  }
}

KERNEL(get_then_load) {
  get_nbi_block(b, a, 8, right());  // here
  fixed ? quiet_block() : fence_block();
  signals[0] = b[3];  // here
  quiet_block();
}

KERNEL(get_then_release) {
  if (fixed) get_block(b, a, 8, right());
  else get_nbi_block(b, a, 8, right());  // here
  signal_set(signals, 1, right());
  wait_until(signals, Cmp::Eq, 1);
  *a = 1;  // here
  quiet_block();
}

KERNEL(get_then_end) {
  get_nbi_block(b, a, 8, right());  // here
  if (fixed) quiet_block();
}

// The fault shows only where the second lands first, so a random schedule gets several chances.
KERNEL(two_payloads) {
  for (int round = 0; round < 4; round++) {
    put_signal_block(a + 2 * round, b, 1, signals, SignalOp::Add, 1, right());  // here
    put_signal_block(a + 2 * round + 1, b, 1, signals, SignalOp::Add, 1, right());
    wait_until_block(signals, Cmp::Ge, 2 * round + (fixed ? 2 : 1));
    if (threadIdx.x == 0) b[1] = a[2 * round];  // here
    barrier_block();
  }
}

// Threads that wait one by one must not learn of the second payload just because they are slow.
KERNEL(many_waiters) {
  put_signal_block(a, b, 1, signals, SignalOp::Add, 1, right());
  fence_block();
  put_signal_block(a + 1, b, 1, signals, SignalOp::Add, 1, right());  // here
  wait_until(signals, Cmp::Ge, fixed ? 2 : 1);
  b[threadIdx.x] = a[1];  // here
}

KERNEL(atomic_then_load) {
  if (fixed) atomic_fetch_add(a, 1, my_pe());
  else atomic_add(a, 1, my_pe());  // here
  *b = *a;  // here
}

KERNEL(put_then_sync) {
  put_block(a, b, 8, right());  // here
  fixed ? barrier_block() : sync_block();
  b[threadIdx.x] = a[threadIdx.x];  // here
}

KERNEL(store_then_sync) {
  a[threadIdx.x] = 1;  // here
  if (fixed) sync_block();
  get_block(b, a, 8, right());  // here
}

KERNEL(lock) {
  while (atomic_compare_swap(signals, 0, 1, 0) != 0) {}
  put_value(a, get_value(a, 0) + 1, 0);  // here
  if (fixed) fence();
  atomic_set(signals, 0, 0);
}

KERNEL(fence_in_another_block) {
  if (blockIdx.x == 0) {
    put_value(a, 1, right());  // here
    if (fixed) quiet();
    signal_set(signals, 1, my_pe());
  } else {
    wait_until(signals, Cmp::Eq, 1);
    fence(), quiet(), signal_set(signals + 1, 1, right());
    wait_until(signals + 1, Cmp::Eq, 1);
    *b = *a;  // here
  }
}

KERNEL(count_blocks) {
  if (fixed) atomicAdd(a, 1);
  else *a += 1;  // here
}

KERNEL(first_and_last_block) {
  if (blockIdx.x % (gridDim.x - 1) == 0) a[fixed && blockIdx.x] = 1;
}

KERNEL(last_block_reads) {
  a[blockIdx.x] = 1;  // here
  __threadfence();
  uint32_t before = fixed ? atomic_fetch_add(b, 1, my_pe()) : atomicAdd(b, 1);
  if (before == 1) b[1] = a[1 - blockIdx.x];  // here
}

KERNEL(two_kinds_of_atomic) {
  atomic_add(a, 1, right());  // here
  if (fixed) atomic_add(a, 1, my_pe());
  else atomicAdd(a, 1);  // here
}

KERNEL(store_to_a_signal) {
  if (fixed) signal_set(signals, 1, right());
  else *peer_ptr(signals, right()) = 1;  // here
  wait_until(signals, Cmp::Eq, 1);  // here
}

KERNEL(bulk_accesses) {
  if (blockIdx.x == 0) memset(a, 1, 8);  // here
  else memcpy(b, a + 1 + fixed, 4);  // here
}

KERNEL(halves) {
  if (blockIdx.x == 0) ((bf16*)a)[fixed] = bf16(1.5f);  // here
  else *b = ((bf16*)a)[0] * 2;  // here
}

struct Wide { uint32_t words[6]; };
__device__ Wide make_wide() { return {}; }
__device__ uint32_t first_of(Wide wide) { return wide.words[0]; }

KERNEL(structs_in_calls) {
  if (blockIdx.x == 0) *(Wide*)(fixed ? b : a) = make_wide();  // here
  else *signals = first_of(*(Wide*)a);  // here
}

KERNEL(blocks_sync) {
  if (!fixed || blockIdx.x == 0) sync_block();  // here
}

KERNEL(wait_for_too_much) {
  signal_add(signals, 1, right());
  wait_until(signals, Cmp::Ge, fixed ? 1 : 2);  // here
}

KERNEL(miss_a_barrier) {
  if (fixed || my_pe() != 1) barrier_block();  // here
}

KERNEL(meet_blocks) {
  signal_add(signals, 1, my_pe());
  wait_until(signals, Cmp::Eq, gridDim.x);  // here
}

KERNEL(poll_an_atomic) {
  if (fixed) signal_set(signals, 1, right());
  while (atomic_fetch(signals, my_pe()) == 0) {}  // here
}

KERNEL(poll_by_loads) {
  if (fixed) *a = 1;
  while (*(volatile uint32_t*)a == 0) {}  // here
}

KERNEL(count_forever) {
  while (!fixed) ++*a;  // here
}

KERNEL(store_past_the_end) {
  a[threadIdx.x + !fixed] = 1;  // here
}

KERNEL(put_past_the_end) {
  put_block(a + !fixed, b, 8, right());  // here
}

// These are combined on the host.
KERNEL(put) {
  put_block(a, b, 8, right());  // here
}

KERNEL(store_to_a_peer) {
  *peer_ptr(a, right()) = 1;  // here
  *b = 1;
}

KERNEL(ready) {
  if (fixed) __threadfence_system();
  signal_ready(signals, 1, right());
}

KERNEL(notify) {
  fence(), quiet();
  signal_set(signals, 1, right());
}

KERNEL(load) {
  b[threadIdx.x] = a[threadIdx.x];  // here
}
