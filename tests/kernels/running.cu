// The kernels of running.rs.
#include <anyshmem.cuh>
using namespace anyshmem;

#define KERNEL(name, ...) extern "C" __global__ void __launch_bounds__(1024) name(__VA_ARGS__)

// Each block keeps its shared memory while the others run.
KERNEL(sum_blocks, uint32_t* sums, uint64_t* arrived) {
  __shared__ uint32_t partial[1024];
  extern __shared__ uint32_t spare[];
  partial[threadIdx.x] = blockIdx.x * threadIdx.x;
  if (threadIdx.x == 0) spare[0] = blockIdx.x, signal_add(arrived, 1, my_pe());
  wait_until_block(arrived, Cmp::Eq, gridDim.x);
  for (uint32_t half = blockDim.x / 2; half > 0; half /= 2) {
    if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
    __syncthreads();
  }
  if (threadIdx.x == 0) sums[blockIdx.x] = partial[0] + dynamic_shared<uint32_t>()[0];
}

// Each thread waits for the next, in two ways, and keeps large locals meanwhile.
KERNEL(relay, uint64_t* turn, uint32_t* order) {
  volatile uint32_t locals[5000];
  for (int i = 0; i < 5000; i++) locals[i] = threadIdx.x;
  uint32_t mine = blockDim.x - 1 - threadIdx.x;
  if (threadIdx.x % 2) wait_until(turn, Cmp::Eq, mine);
  else while (atomic_fetch(turn, my_pe()) != mine) {}
  order[mine] = (locals[0] + locals[4999]) / 2;
  signal_add(turn, 1, my_pe());
}

KERNEL(vote, int* results) {
  if (threadIdx.x >= 6) return;
  int votes[] = {__syncthreads_count(threadIdx.x % 2), __syncthreads_and(threadIdx.x < 6),
                 __syncthreads_and(threadIdx.x < 5), __syncthreads_or(threadIdx.x == 5), __syncthreads_or(0)};
  if (threadIdx.x < 5) results[threadIdx.x] = votes[threadIdx.x];
}

KERNEL(update, int* ints, unsigned long long* longs, float* floats) {
  int id = blockIdx.x * blockDim.x + threadIdx.x;
  atomicAdd(&ints[0], id), atomicSub(&ints[1], 2), atomicMin(&ints[2], -id), atomicMax(&ints[3], id - 5);
  atomicOr(&ints[4], 1 << id % 8), atomicXor(&ints[5], id + 1), atomicAnd(&ints[6], ~(1 << id % 8));
  atomicInc((unsigned*)&ints[7], 9), atomicDec((unsigned*)&ints[8], 9), atomicExch(&ints[9], 4);
  for (unsigned long long old = 0, seen; (seen = atomicCAS(longs, old, old + (1ull << 33))) != old;) old = seen;
  atomicAdd(floats, 0.5f);
}

KERNEL(calculate, float x, double* results) {
  float4 vector = make_float4(x, 2 * x, 3 * x, 4 * x);
  double all[] = {sqrtf(x), rsqrtf(x), exp2(x), log2f(x), pow(x, 3), fmaxf(x, 7), floor(x / 3), fmaf(x, x, 1),
                  (double)min(-1, 2), (double)max(1u, 2), (double)__popc(0xf0f), (double)__clz(1),
                  (double)__ffs(8), (double)__float_as_uint(x), __ldg(&vector).w, sqrt(9)};
  memcpy(results, all, sizeof all);
}

KERNEL(convert, const f16* halves, const float* floats, float* widened, f16* narrowed, size_t len) {
  for (size_t i = 0; i < len; i++) widened[i] = halves[i], narrowed[i] = f16(floats[i]);
}

__device__ uint32_t launches;

KERNEL(count_launches, uint32_t* count) { *count = ++launches; }

KERNEL(put_to_shared, uint32_t* cells) {
  __shared__ uint32_t staged[4];
  put_block(staged, cells, 4, 0);  // here
}

KERNEL(put_by_one_thread, uint32_t* cells) {
  if (threadIdx.x == 0) put_block(cells, cells + 4, 4, 0);  // here
}

KERNEL(put_by_half_a_warp, uint32_t* cells) {
  if (threadIdx.x == 0) put(Scope::Warp, cells, cells + 4, 4, 0);  // here
}

KERNEL(put_to_different_places, uint32_t* cells) {
  put_block(cells + threadIdx.x, cells + 4, 1, 0);  // here
}

KERNEL(put_onto_itself, uint32_t* cells) {
  put_block(cells + 1, cells, 4, my_pe());  // here
}

KERNEL(add_to_a_misaligned_word, uint32_t* cells) {
  atomic_add((uint64_t*)(cells + 1), 1, 0);  // here
}

KERNEL(wait_for_a_local, uint32_t* cells) {
  uint32_t local = 0;
  wait_until(&local, Cmp::Eq, 1);  // here
}

KERNEL(assert_too_much, uint32_t* cells) {
  assert(cells[0] == 1);  // here
}

// Only the world's failure can end these blocks.
KERNEL(hang, uint64_t* signals) {
  signal_add(signals + 1, 1, 0);
  if (blockIdx.x == 0) wait_until_block(signals, Cmp::Eq, 1);
  if (blockIdx.x == 1) barrier_block();
  while (atomic_fetch(signals, my_pe()) == 0) {}
}

KERNEL(hand_down_volatile_flags, uint32_t* cell) {
  __shared__ volatile unsigned turn;
  if (threadIdx.x == 0) turn = blockDim.x - 1;
  __syncthreads();
  while (turn != threadIdx.x) {}
  __threadfence_block();
  *cell = *cell * 10 + threadIdx.x;
  __threadfence_block();
  turn = threadIdx.x - 1;
}

KERNEL(hand_down_compilers_atomics, uint32_t* cell) {
  __shared__ unsigned char turn;
  __shared__ unsigned long long lock;
  if (threadIdx.x == 0) turn = blockDim.x - 1, lock = 0;
  __syncthreads();
  while (__atomic_load_n(&turn, __ATOMIC_ACQUIRE) != threadIdx.x) {}
  *cell = *cell * 10 + threadIdx.x;
  __atomic_fetch_sub(&turn, 1, __ATOMIC_RELEASE);
  while (!__sync_bool_compare_and_swap(&lock, blockDim.x - 1 - threadIdx.x, 100)) {}
  __atomic_store_n(&lock, blockDim.x - threadIdx.x, __ATOMIC_RELAXED);
}

KERNEL(wait_beside_a_spin, uint64_t* signals) {
  if (threadIdx.x == 0) wait_until(signals, Cmp::Eq, 1);  // here
  while (atomic_fetch(signals, my_pe()) == 0) {}
}

extern "C" __global__ void start_early(uint32_t* cell, int mistake) {
  __shared__ uint32_t own[2];
  own[threadIdx.x] = 1;
  if (mistake == 1) fence();
  if (mistake == 2) admit_next_kernel();
  if (mistake == 3 && threadIdx.x) return;
  if (mistake == 4) own[threadIdx.x] = *cell;
  await_previous_kernel();
  atomicAdd(cell, own[threadIdx.x]);
}
