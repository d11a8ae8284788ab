// The kernels of kernels.rs.
#include <anyshmem.cuh>
using namespace anyshmem;

#define KERNEL extern "C" __global__ void

__device__ inline int right() { return (my_pe() + 1) % n_pes(); }
__device__ inline int left() { return (my_pe() + n_pes() - 1) % n_pes(); }

struct Token { uint32_t id; float weight; uint16_t experts[2]; };

// Each thread notes its place, after passing it to the thread opposite through dynamic shared memory.
KERNEL places(uint8_t small, Token token, uint32_t* cells, double wide, double* echo) {
  uint32_t threads = blockDim.x * blockDim.y * blockDim.z;
  uint32_t thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  uint32_t block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  dynamic_shared<uint32_t>()[threads - 1 - thread] = block * threads + thread;
  __syncthreads();
  cells[block * threads + thread] = dynamic_shared<uint32_t>()[thread];
  if (block != 0 || thread != 0) return;
  echo[0] = my_pe(), echo[1] = n_pes(), echo[2] = small, echo[3] = wide;
  echo[4] = token.id, echo[5] = token.weight, echo[6] = token.experts[1];
}

KERNEL transfer(uint8_t* put, uint8_t* got, uint8_t* got_later, const uint8_t* src, size_t count) {
  put_block(put, src, count, right());
  get_block(got, src, count, right());
  get_nbi_block(got_later, src, count, left());
  quiet_block();
}

template <class T> __device__ inline void pass_values(T* words, T first) {
  put_value(words + 1, get_value(words, left()) + first, right());
}

KERNEL values(uint8_t* bytes, int16_t* shorts, float* floats, uint64_t* longs) {
  pass_values<uint8_t>(bytes, 100);
  pass_values<int16_t>(shorts, -300);
  pass_values<float>(floats, 0.5f);
  pass_values<uint64_t>(longs, 1ull << 40);
}

// Sends a part to the right in each of four ways that vouch for it, and copies what came from the left.
KERNEL vouch(Token* inbox, Token* seen, const Token* outbox, size_t count, uint64_t* signals, uint32_t* word) {
  put_signal_block(inbox, outbox, count, &signals[0], SignalOp::Set, 7, right());
  put_signal_block(inbox + count, outbox, count, &signals[1], SignalOp::Add, 2, right());
  put_signal_block(inbox, outbox, 0, &signals[4], SignalOp::Add, 1, right());
  put_block(inbox + 2 * count, outbox, count, right());
  if (threadIdx.x == 0) fence(), signal_set(&signals[2], 9, right());
  put_block(inbox + 3 * count, outbox, count, right());
  if (threadIdx.x == 0) quiet(), atomic_add(word, 3, right());
  fence_block();
  if (threadIdx.x == 0) signal_add(&signals[3], 4, right());

  auto copy = [&](size_t part) {
    for (size_t i = threadIdx.x; i < count; i += blockDim.x) seen[part * count + i] = inbox[part * count + i];
  };
  wait_until_block(&signals[0], Cmp::Eq, 7), copy(0);
  wait_until_block(&signals[1], Cmp::Eq, 12), copy(1);
  wait_until(&signals[2], Cmp::Eq, 9), copy(2);
  wait_until_block(word, Cmp::Eq, 3), copy(3);
}

// Word `i` waits under comparison `i`, and each must give the value that ended its wait.
KERNEL compare(const uint64_t* signals, const uint32_t* words, uint64_t* found) {
  for (int i = 0; i < 6; i++) {
    uint64_t signal = wait_until_block(&signals[i], (Cmp)i, 1ull << 63);
    if (threadIdx.x == 1) found[i] = signal, found[6 + i] = wait_until(&words[i], (Cmp)i, 1u << 31);
  }
}

// `words` start as 0b1100 with their top bit set, and `old` gets what each fetching call gives.
template <class T> __device__ inline void each_atomic(T* words, T* old) {
  int pe = right();
  old[0] = atomic_fetch(&words[0], pe);
  old[1] = atomic_swap(&words[1], 10, pe);
  old[2] = atomic_fetch_add(&words[2], (T)-1, pe);
  old[3] = atomic_fetch_and(&words[3], 10, pe);
  old[4] = atomic_fetch_or(&words[4], 10, pe);
  old[5] = atomic_fetch_xor(&words[5], 10, pe);
  old[6] = atomic_compare_swap(&words[6], old[0], 10, pe);
  old[7] = atomic_compare_swap(&words[7], 12, 10, pe);
  atomic_set(&words[8], 10, pe);
  atomic_add(&words[9], (T)-1, pe);
  atomic_and(&words[10], 10, pe);
  atomic_or(&words[11], 10, pe);
  atomic_xor(&words[12], 10, pe);
}

KERNEL atomics_i32(int32_t* words, int32_t* old) { each_atomic(words, old); }
KERNEL atomics_u32(uint32_t* words, uint32_t* old) { each_atomic(words, old); }
KERNEL atomics_i64(int64_t* words, int64_t* old) { each_atomic(words, old); }
KERNEL atomics_u64(uint64_t* words, uint64_t* old) { each_atomic(words, old); }

KERNEL take_tickets(uint64_t* next, uint64_t* tickets) {
  tickets[blockIdx.x * blockDim.x + threadIdx.x] = atomic_fetch_add(next, 1, n_pes() - 1);
}

// Moves each PE's value one PE to the right. The barrier lands it, and the sync guards its reuse.
KERNEL rotate(uint32_t* value, uint32_t* inbox) {
  put_block(inbox, value, 1, right());
  barrier_block();
  if (threadIdx.x == 0) *value = *inbox;
  sync_block();
}

KERNEL store_to_peers(uint32_t* cells, uint8_t* is_mapped) {
  for (int pe = 0; pe < n_pes(); pe++) {
    uint32_t* theirs = peer_ptr(cells, pe);
    is_mapped[pe] = theirs != nullptr;
    if (theirs) theirs[my_pe()] = 1;
    else put_value(&cells[my_pe()], 1, pe);
  }
}

KERNEL round_halves(const float* values, f16* halves, bf16* brains, float* sums) {
  int i = threadIdx.x;
  halves[i] = f16(values[i]), brains[i] = bf16(values[i]);
  sums[i] = halves[i] + brains[i];
}

// Each block waits for all the others, and then reads what the next one wrote.
KERNEL sync_blocks(uint64_t* arrived, uint32_t* written, uint32_t* read) {
  if (threadIdx.x == 0) written[blockIdx.x] = blockIdx.x + 1, signal_add(arrived, 1, my_pe());
  wait_until_block(arrived, Cmp::Eq, gridDim.x);
  if (threadIdx.x == 0) read[blockIdx.x] = written[(blockIdx.x + 1) % gridDim.x];
}

KERNEL store_when_told(uint32_t* cell, const uint64_t* go, uint32_t value) {
  wait_until(go, Cmp::Ge, 77);
  *cell = value;
}

// The last block adds up what all have stored, on top of what the kernel before left.
KERNEL sum_in_last_block(uint32_t* terms, uint32_t* counter, uint32_t* total) {
  await_previous_kernel();
  admit_next_kernel();
  terms[blockIdx.x * blockDim.x + threadIdx.x] = *total % 7 + blockIdx.x;
  if (!is_last_block(counter) || threadIdx.x) return;
  for (unsigned i = 0; i < gridDim.x * blockDim.x; i++) *total += terms[i];
}

KERNEL fetch_when_ready(const uint32_t* total, uint32_t* fetched, uint64_t* ready) {
  await_previous_kernel();
  signal_ready(ready, 1, (my_pe() + n_pes() - 1) % n_pes());
  wait_for_pe((my_pe() + 1) % n_pes(), ready, Cmp::Eq, 1);
  *fetched = get_value(total, (my_pe() + 1) % n_pes());
}

KERNEL await_last_pe(const uint64_t* word) { wait_for_pe(n_pes() - 1, word, Cmp::Ne, 0); }

KERNEL complain(int value) { fail_world("{} is not {}, by {} ms", value, 1ll << 40, 7); }

KERNEL signal_pe(uint64_t* signal, int pe) { signal_set(signal, 1, pe); }

KERNEL sync_all_blocks(uint64_t* arrived, uint64_t total) {
  for (int pe = 0; threadIdx.x == 0 && pe < n_pes(); pe++) signal_add(arrived, 1, pe);
  wait_until_block(arrived, Cmp::Ge, total);
}
