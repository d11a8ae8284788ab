// Cooperative groups within a block, and a grid's indices.
#pragma once
#pragma GCC system_header

namespace cooperative_groups {

struct thread_block {
  static ANYSHMEM_CALL void sync() { __syncthreads(); }
  static ANYSHMEM_CALL unsigned thread_rank() { return anyshmem::cpu::thread_in_block(); }
  static ANYSHMEM_CALL unsigned num_threads() { return blockDim.x * blockDim.y * blockDim.z; }
  static ANYSHMEM_CALL unsigned size() { return num_threads(); }
  static ANYSHMEM_CALL dim3 group_index() { return blockIdx; }
  static ANYSHMEM_CALL dim3 thread_index() { return threadIdx; }
  static ANYSHMEM_CALL dim3 dim_threads() { return blockDim; }
  static ANYSHMEM_CALL dim3 group_dim() { return blockDim; }
};

struct grid_group {
  typedef unsigned long long Count;
  static ANYSHMEM_CALL Count block_rank() { return ((Count)blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x; }
  static ANYSHMEM_CALL Count num_blocks() { return (Count)gridDim.x * gridDim.y * gridDim.z; }
  static ANYSHMEM_CALL Count thread_rank() { return block_rank() * thread_block::size() + thread_block::thread_rank(); }
  static ANYSHMEM_CALL Count num_threads() { return num_blocks() * thread_block::size(); }
  static ANYSHMEM_CALL Count size() { return num_threads(); }
  static ANYSHMEM_CALL dim3 block_index() { return blockIdx; }
  static ANYSHMEM_CALL dim3 dim_blocks() { return gridDim; }
  template <class Never = void> static void sync() {
    static_assert(sizeof(Never*) == 0, "the mock has no grid-wide sync; let each block signal_add to its own PE, and wait_until_block");
  }
};

// Some lanes of a warp, ranked in their order.
class coalesced_group {
  typedef anyshmem::cpu::Lanes Lanes;
  Lanes lanes;

  ANYSHMEM_CALL int lane_of(unsigned rank) const {
    Lanes left = lanes;
    for (rank %= size(); rank > 0; rank--) left &= left - 1;
    return __builtin_ctzll(left);
  }

  ANYSHMEM_CALL Lanes by_rank(Lanes by_lane) const {
    Lanes packed = 0;
    for (unsigned rank = 0; rank < size(); rank++) packed |= (by_lane >> lane_of(rank) & 1) << rank;
    return packed;
  }

 public:
  ANYSHMEM_CALL explicit coalesced_group(Lanes lanes) : lanes(lanes) {}
  ANYSHMEM_CALL unsigned size() const { return __popcll(lanes); }
  ANYSHMEM_CALL unsigned num_threads() const { return size(); }
  ANYSHMEM_CALL unsigned thread_rank() const { return __popcll(lanes & ((1ull << __lane_id()) - 1)); }
  ANYSHMEM_CALL void sync(ANYSHMEM_HERE) const { __syncwarp(lanes, at); }
  ANYSHMEM_CALL int any(int holds, ANYSHMEM_HERE) const { return __any_sync(lanes, holds, at); }
  ANYSHMEM_CALL int all(int holds, ANYSHMEM_HERE) const { return __all_sync(lanes, holds, at); }
  ANYSHMEM_CALL Lanes ballot(int holds, ANYSHMEM_HERE) const { return by_rank(__ballot_sync(lanes, holds, at)); }
  template <class T> ANYSHMEM_CALL Lanes match_any(T value, ANYSHMEM_HERE) const { return by_rank(__match_any_sync(lanes, value, at)); }
  template <class T> ANYSHMEM_CALL T shfl(T value, unsigned rank, ANYSHMEM_HERE) const {
    return __shfl_sync(lanes, value, lane_of(rank), warpSize, at);
  }
  template <class T> ANYSHMEM_CALL T shfl_up(T value, unsigned by, ANYSHMEM_HERE) const {
    return shfl(value, thread_rank() - (by <= thread_rank() ? by : 0), at);
  }
  template <class T> ANYSHMEM_CALL T shfl_down(T value, unsigned by, ANYSHMEM_HERE) const {
    return shfl(value, thread_rank() + (by < size() - thread_rank() ? by : 0), at);
  }
  template <class T, class Fold> ANYSHMEM_CALL T fold(T value, Fold how, anyshmem::cpu::Line at) const {
    return anyshmem::cpu::fold_lanes(lanes, value, at, how);
  }
};

template <unsigned SIZE, class Parent = void> class thread_block_tile : public coalesced_group {
  static_assert(SIZE <= warpSize && (SIZE & (SIZE - 1)) == 0, "on the mock, a tile is a power of two of at most a warp");
  unsigned rank, count;

 public:
  ANYSHMEM_CALL thread_block_tile(unsigned parents_rank, unsigned parents_size)
      : coalesced_group(~0ull >> (64 - SIZE) << (__lane_id() / SIZE * SIZE)),
        rank(parents_rank / SIZE),
        count((parents_size + SIZE - 1) / SIZE) {}
  template <class Other>
  ANYSHMEM_CALL thread_block_tile(const thread_block_tile<SIZE, Other>& tile)
      : thread_block_tile(tile.meta_group_rank() * SIZE, tile.meta_group_size() * SIZE) {}
  static constexpr unsigned size() { return SIZE; }
  static constexpr unsigned num_threads() { return SIZE; }
  ANYSHMEM_CALL unsigned meta_group_rank() const { return rank; }
  ANYSHMEM_CALL unsigned meta_group_size() const { return count; }
  template <class T> ANYSHMEM_CALL T shfl_xor(T value, unsigned by, ANYSHMEM_HERE) const { return shfl(value, thread_rank() ^ by, at); }
};

ANYSHMEM_CALL thread_block this_thread_block() { return {}; }
ANYSHMEM_CALL grid_group this_grid() { return {}; }
ANYSHMEM_CALL coalesced_group coalesced_threads(ANYSHMEM_HERE) { return coalesced_group(__activemask(at)); }

template <unsigned SIZE, class Parent> ANYSHMEM_CALL thread_block_tile<SIZE, Parent> tiled_partition(const Parent& parent) {
  return {parent.thread_rank(), parent.size()};
}

template <class Group> ANYSHMEM_CALL void sync(const Group& group) { group.sync(); }

#define ANYSHMEM_FOLD(name, result) \
  template <class T> struct name { ANYSHMEM_CALL T operator()(T x, T y) const { return result; } };
ANYSHMEM_FOLD(plus, x + y) ANYSHMEM_FOLD(less, y < x ? y : x) ANYSHMEM_FOLD(greater, y > x ? y : x)
ANYSHMEM_FOLD(bit_and, x & y) ANYSHMEM_FOLD(bit_or, x | y) ANYSHMEM_FOLD(bit_xor, x ^ y)

template <class T, class Fold> ANYSHMEM_CALL T reduce(const coalesced_group& group, T value, Fold how, ANYSHMEM_HERE) {
  return group.fold(value, how, at);
}

template <class T, class Fold = plus<T>>
ANYSHMEM_CALL T inclusive_scan(const coalesced_group& group, T value, Fold how = {}, ANYSHMEM_HERE) {
  for (unsigned by = 1; by < group.size(); by *= 2) {
    T before = group.shfl_up(value, by, at);
    if (by <= group.thread_rank()) value = how(before, value);
  }
  return value;
}

template <class T, class Fold = plus<T>>
ANYSHMEM_CALL T exclusive_scan(const coalesced_group& group, T value, Fold how = {}, ANYSHMEM_HERE) {
  T before = group.shfl_up(inclusive_scan(group, value, how, at), 1, at);
  return group.thread_rank() ? before : T{};
}

}  // namespace cooperative_groups
