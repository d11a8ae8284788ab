// The kernels of warps.rs. Each thread checks its own results, and counts itself.
#include <anyshmem.cuh>
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
using namespace anyshmem;
namespace cg = cooperative_groups;

#define KERNEL(name, ...) extern "C" __global__ void name(__VA_ARGS__)

typedef decltype(__activemask()) Mask;
constexpr Mask ALL = -1, EVEN = ALL / 3;
__device__ int thread() { return threadIdx.y * blockDim.x + threadIdx.x; }

KERNEL(shuffle, uint32_t* passed) {
  const int me = thread(), lane = me % warpSize, first = me - lane;
  assert(__shfl_sync(ALL, me, 3) == first + 3);
  assert(__shfl_sync(ALL, me + 0.25, -1, 8) == me / 8 * 8 + 7.25);
  assert(__shfl_up_sync(ALL, me, 2) == (lane < 2 ? me : me - 2));
  assert(__shfl_down_sync(ALL, me, 5, 16) == (lane % 16 < 11 ? me + 5 : me));
  assert(__shfl_xor_sync(ALL, (long long)me << 32, 6) >> 32 == (me ^ 6));
  // A part may read an earlier one, but not a later one.
  assert(__shfl_xor_sync(ALL, me, 4, 4) == (me & ~4));
  assert(__shfl_xor(me, 1) == (me ^ 1));
  atomicAdd(passed, 1);
}

KERNEL(vote, uint32_t* passed) {
  const int me = thread(), lane = me % warpSize;
  assert(__ballot_sync(ALL, lane % 2 == 0) == EVEN && __ballot(lane < 3) == 7);
  assert(__any_sync(ALL, me == 1) == (me < warpSize) && __all_sync(ALL, me != 1) == (me >= warpSize));
  assert(__match_any_sync(ALL, lane / 4) == Mask(15) << lane / 4 * 4);
  int are_equal;
  assert(__match_all_sync(ALL, me / warpSize, &are_equal) == ALL && are_equal);
  assert(__match_all_sync(ALL, me, &are_equal) == 0 && !are_equal);
  assert(__reduce_add_sync(ALL, lane) == warpSize * (warpSize - 1) / 2 && __reduce_min_sync(ALL, -lane) == 1 - warpSize);
  atomicAdd(passed, 1);
}

KERNEL(part_and_meet, uint32_t* passed) {
  const int me = thread(), lane = me % warpSize;
  __shared__ int cells[128];
  if (lane % 2) assert(__activemask() == ~EVEN && __shfl_sync(~EVEN, lane, 3) == 3);
  else assert(__reduce_max_sync(EVEN, lane) == warpSize - 2);
  // One lane lags far behind.
  for (int turn = 0; lane == 5 && turn < 200; turn++) __nanosleep(1);
  cells[me] = me;
  __syncwarp();
  assert(cells[me - lane + 5] == me - lane + 5);
  for (int turn = 0; lane == 1 && turn < 200; turn++) __nanosleep(1);
  if (lane < 4) assert(__ballot(1) == 15);
  assert(__ballot(1) == ALL);
  atomicAdd(passed, 1);
  if (lane >= 8) return;
  assert(__ballot_sync(ALL, 1) == 255 && isnan(__shfl_sync(ALL, 1.0f, 8)));
}

KERNEL(wait_in_one_lane, uint32_t* passed, uint64_t* words) {
  const int warp = thread() / warpSize, lane = thread() % warpSize;
  if (warp == 1) {
    for (int turn = 0; turn < 3; turn++) __syncwarp();
    if (lane == 0) signal_set(words, 7, (my_pe() + 1) % n_pes());
  }
  const int found = warp == 0 && lane == 2 ? wait_until(words, Cmp::Ne, 0) : 0;
  assert(__shfl_sync(ALL, found, 2) == (warp == 0 ? 7 : 0));
  atomicAdd(passed, 1);
}

KERNEL(in_groups, uint32_t* passed) {
  const cg::thread_block block = cg::this_thread_block();
  const cg::thread_block_tile<16> tile = cg::tiled_partition<16>(block);
  const auto quad = cg::tiled_partition<4>(tile);
  const int me = thread(), rank = me % 16;
  assert(cg::this_grid().thread_rank() == blockIdx.x * 128 + me && cg::this_grid().size() == 256);
  assert(tile.thread_rank() == rank && tile.meta_group_rank() == me / 16 && tile.meta_group_size() == 8);
  assert(quad.meta_group_rank() == rank / 4 && quad.shfl_xor(me, 1) == (me ^ 1) && quad.ballot(me % 2) == 10);
  assert(tile.shfl(me, 17) == me - rank + 1 && tile.shfl_down(me, 3) == (rank < 13 ? me + 3 : me));
  assert(cg::reduce(tile, rank, cg::plus<int>()) == 120 && cg::reduce(quad, me, cg::greater<int>()) == (me | 3));
  assert(cg::inclusive_scan(tile, rank) == rank * (rank + 1) / 2 && cg::exclusive_scan(tile, 2) == 2 * rank);
  cg::sync(block);
  if (me % 8 == 1) {
    const cg::coalesced_group some = cg::coalesced_threads();
    assert(some.size() == warpSize / 8 && some.shfl_up(me, 1) == (some.thread_rank() ? me - 8 : me));
  }
  atomicAdd(passed, 1);
}

KERNEL(skip_a_shuffle, uint32_t*) {
  if (thread() != 9) __shfl_sync(ALL, 1, 0);  // here
  __syncthreads();
}

KERNEL(disagree_on_a_mask, uint32_t*) {
  __syncwarp(thread() % warpSize == 0 ? 3 : ALL);  // here
}

KERNEL(leave_out_the_caller, uint32_t*) {
  __syncwarp(ALL >> 1);  // here
}
