// The kernels of scoped_kernels.rs.
#include <anyshmem.cuh>
using namespace anyshmem;

// Of every block that has more than one.
constexpr int THREADS = 70;

__device__ inline int right() { return (my_pe() + 1) % n_pes(); }

// Which of the block's threads, warps or whole this thread belongs to, and how many there are.
__device__ inline int group(Scope scope) { return scope == Scope::Thread ? threadIdx.x : scope == Scope::Warp ? threadIdx.x / warpSize : 0; }
__device__ inline int groups(Scope scope) { return scope == Scope::Thread ? THREADS : scope == Scope::Warp ? (THREADS - 1) / warpSize + 1 : 1; }

namespace transfers {

constexpr int PARTS = 3;

// `far` and `near` have rows of `PARTS * count` bytes. Row 0 of each is a source, and each call fills another.
// `near` is the block's shared memory if it is null. `seen` gets what the signals and the quiet vouch for.
template <Scope SCOPE> __global__ void each(uint8_t* far, uint8_t* given, int is_shared, int skew, int count, uint64_t* signals, uint8_t* seen) {
  extern __shared__ uint8_t staged[];
  uint8_t* near = (is_shared ? staged : given) + skew;
  const int row = PARTS * count;
  for (int i = threadIdx.x; i < row; i += THREADS) near[i] = far[i];
  __syncthreads();
  for (int part = group(SCOPE); part < PARTS; part += groups(SCOPE)) {
    uint8_t *there = far + part * count, *here = near + part * count;
    put(SCOPE, there + row, here, count, right());
    put_nbi(SCOPE, there + 2 * row, here, count, right());
    fence(SCOPE);
    put_signal(SCOPE, there + 3 * row, here, count, signals, SignalOp::Add, 1, right());
    put_signal_nbi(SCOPE, there + 4 * row, here, count, signals + 1 + part, SignalOp::Set, 5, right());
    get(SCOPE, here + row, there, count, right());
    get_nbi(SCOPE, here + 2 * row, there, count, right());
    quiet(SCOPE);
  }
  if (group(SCOPE) == 0) wait_until(SCOPE, signals, Cmp::Eq, PARTS), wait_until_all(signals + 1, PARTS, Cmp::Eq, 5);
  __syncthreads();
  for (int i = threadIdx.x; i < 6 * row; i += THREADS) seen[i] = i < 4 * row ? far[row + i] : near[i - 3 * row];
}

// Each of four calls fills a row of `len` elements of `dst`.
template <Scope SCOPE> __global__ void strided(uint16_t* dst, const uint16_t* src, size_t len, Strides strides) {
  if (group(SCOPE) != groups(SCOPE) - 1) return;
  put(SCOPE, dst, src, strides, right());
  put_nbi(SCOPE, dst + len, src, strides, right());
  get(SCOPE, dst + 2 * len, src, strides, right());
  get_nbi(SCOPE, dst + 3 * len, src, strides, right());
  quiet(SCOPE);
}

}  // namespace transfers

namespace teams {

__global__ void ranks(Team team, Team other, int* found) {
  found[0] = team.rank(), found[1] = team.size(), found[2] = Team::world().rank(), found[3] = Team::world().size();
  for (int rank = 0; rank <= team.size(); rank++) found[4 + 2 * rank] = team.world_rank(rank), found[5 + 2 * rank] = team.translate(rank, other);
}

// `src` has `count` elements for each member, and each call fills a row of that length of `dst`.
template <Scope SCOPE> __global__ void collectives(Team team, int* dst, int* src, size_t count) {
  if (group(SCOPE) != groups(SCOPE) - 1) return;
  const size_t row = team.size() * count, own = team.rank() * count;
  const int next = team.world_rank((team.rank() + 1) % team.size());
  broadcast(SCOPE, team, dst, src, row, team.size() - 1);
  all_gather(SCOPE, team, dst + row, src, count);
  all_to_all(SCOPE, team, dst + 2 * row, src, count);
  all_reduce<ReduceOp::Sum>(SCOPE, team, dst + 3 * row, src, row);
  put(SCOPE, dst + 5 * row, src, row, next);
  barrier(SCOPE, team);
  // In place, on what the barrier has brought.
  reduce_scatter<ReduceOp::Max>(SCOPE, team, dst + 4 * row + own, dst + 5 * row, count);
  all_gather(SCOPE, team, dst + 4 * row, dst + 4 * row + own, count);
  all_reduce<ReduceOp::Xor>(SCOPE, team, dst + 5 * row, dst + 5 * row, row);
  sync(SCOPE, team);
}

// Reduces a row of `count` elements in place by each operator.
template <class T> __global__ void reductions(T* rows, size_t count) {
  const Team world = Team::world();
  all_reduce<ReduceOp::Sum>(Scope::Block, world, rows, rows, count), rows += count;
  all_reduce<ReduceOp::Product>(Scope::Block, world, rows, rows, count), rows += count;
  all_reduce<ReduceOp::Min>(Scope::Block, world, rows, rows, count), rows += count;
  all_reduce<ReduceOp::Max>(Scope::Block, world, rows, rows, count), rows += count;
  if constexpr (sizeof(T) == 1) {
    all_reduce<ReduceOp::And>(Scope::Block, world, rows, rows, count), rows += count;
    all_reduce<ReduceOp::Or>(Scope::Block, world, rows, rows, count);
  }
}

}  // namespace teams

// `words` start as zero. The left neighbour takes one of them below that, and later all.
__global__ void several_words(int32_t* words, int* cell, uint64_t* go, int* found) {
  found[0] = test(words + 2, Cmp::Lt, 0), found[1] = test(words + 2, Cmp::Gt, -1);
  sync_block();
  put_value(cell, 7, right()), fence(), atomic_add(words + 2, -3, right());
  found[2] = wait_until_any(words, 4, Cmp::Lt, 0), found[3] = *cell;
  sync_block();
  for (int i = 0; i < 4; i++) atomic_add(words + i, -10, right());
  put_signal_block(cell + 1, cell, 1, go, SignalOp::Set, 1, right());
  wait_until_all(words, 4, Cmp::Le, -10);
  while (!test(go, Cmp::Eq, 1)) {}
  found[4] = cell[1], found[5] = wait_until(words + 2, Cmp::Le, -13);
}

// Passes each thread's word to the right, or to this PE if that one is not mapped, under two flags of the kernel's own.
__global__ void own_flags(int* words, uint32_t* flag, uint64_t* count, int* seen, int pe) {
  peer_ptr(words, pe)[threadIdx.x] = my_pe() + threadIdx.x;
  __syncthreads();
  if (threadIdx.x == 0) store_release(peer_ptr(flag, pe), 1);
  while (load_acquire(flag) != 1) {}
  seen[threadIdx.x] = words[THREADS - 1 - threadIdx.x];
  __syncthreads();
  if (threadIdx.x == 0) store_release(count, load_acquire(count) + (1ull << 40));
}

// Every thread of every PE offers its own number, less 50, to the words of PE 0.
template <class T> __global__ void extremes(T* words, T* old) {
  const T mine = my_pe() * THREADS + threadIdx.x - T(50);
  atomic_min(words, mine, 0), atomic_max(words + 1, mine, 0);
  if (threadIdx.x == 0) old[0] = atomic_fetch_min(words + 2, T(-1), right()), old[1] = atomic_fetch_max(words + 3, T(-1), right());
}

template <class T> __global__ void float_sums(T* words, T* old) {
  atomic_add(words, 0.25, 0);
  if (threadIdx.x == 0) old[0] = atomic_fetch_add(words + 1, -0.5, right()), old[1] = atomic_swap(words + 2, 1e30f, right());
  if (threadIdx.x == 0) atomic_swap(words + 3, 0x1p-140f, right()), atomic_add(words + 3, 0x1p-140f, right());
}

namespace outer::inner {
extern "C" __global__ void unmangled(int* cell) { *cell += 1; }
template <int TERM, class T> __global__ void add(T* cell) { *cell += TERM; }
}  // namespace outer::inner
