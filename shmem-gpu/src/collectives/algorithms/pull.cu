// Each member reads what it needs from the others' buffers.

// An all-to-all in place: each pair of members swaps two tiles, and each of them does half.
INLINE void swap_halves(u64 here, u64 there, u64 bytes, bool is_first_half) {
  with_widest(here | there | bytes, [&](auto unit) {
    typedef decltype(unit) Unit;
    u32 count = bytes / sizeof unit, half = count / 2;
    for (u32 i = (is_first_half ? 0 : half) + threadIdx.x; i < (is_first_half ? half : count); i += blockDim.x) {
      Unit ours = ((Unit*)here)[i], theirs = ((Unit*)there)[i];
      ((Unit*)here)[i] = theirs, ((Unit*)there)[i] = ours;
    }
  });
}

// With one block to a multiprocessor, memory stays busy only if all of a largest tile is in flight at once.
INLINE void copy_tile(u64 dst, u64 src, u32 bytes) {
  constexpr u32 DEPTH = 8;
  if ((dst | src) % 16 || bytes != DEPTH * 16 * blockDim.x) return copy_bytes(dst, src, bytes, threadIdx.x, blockDim.x);
  Widest units[DEPTH];
#pragma unroll
  for (u32 d = 0; d < DEPTH; d++) units[d] = ((const Widest*)src)[threadIdx.x + d * blockDim.x];
#pragma unroll
  for (u32 d = 0; d < DEPTH; d++) ((Widest*)dst)[threadIdx.x + d * blockDim.x] = units[d];
}

KERNEL anyshmem_pull_move(const Call call) {
  const bool broadcasts = call.kind == KIND_BROADCAST, scatters = call.kind == KIND_ALL_TO_ALL;
  const u32 senders = broadcasts ? 1 : call.size;
  const u64 tiles = (call.piece + call.tile - 1) / call.tile * senders;
  between_barriers(call, scatters && call.in_place, [&](u64 epoch, u32 block) LARGE_LAMBDA {
    for_tiles(call, epoch, block, tiles, [&](u32 tile) {
      u32 member = broadcasts ? call.root : call.after(tile % senders);
      u64 start = tile / senders * call.tile, bytes = least(call.tile, call.piece - start);
      u64 dst = call.dst + (broadcasts ? 0 : member * call.piece) + start;
      u64 src = scatters ? call.src + call.rank * call.piece + start : call.in_place ? dst : call.src + start;
      if (call.in_place && member == call.rank) return;
      if (call.in_place && scatters) swap_halves(call.own_base + dst, call.bases[member] + src, bytes, call.rank < member);
      else copy_tile(call.own_base + dst, call.bases[member] + src, bytes);
    });
    return true;
  });
}

// A block reduces `count` units at `src` on all `size` members into `dst`, on all of them or on this
// one. Each thread has DEPTH units of BATCH members in flight.
template <class T, class Unit, u32 BATCH, u32 DEPTH>
INLINE void reduce_units(const Call& call, u32 op, u32 size, u64 dst, u64 src, u32 count) {
  const u32 step = blockDim.x;
  for (u32 first = threadIdx.x; first < count; first += DEPTH * step) {
    Totals<T, Unit> totals[DEPTH];
    for (u32 batch = 0; batch < size; batch += BATCH) {
      Unit units[DEPTH][BATCH];
#pragma unroll
      for (u32 d = 0; d < DEPTH; d++) {
#pragma unroll
        for (u32 b = 0; b < BATCH; b++) {
          u32 i = first + d * step;
          units[d][b] = i < count && batch + b < size ? ((const Unit*)(call.bases[batch + b] + src))[i] : Unit();
        }
      }
#pragma unroll
      for (u32 d = 0; d < DEPTH; d++) {
#pragma unroll
        for (u32 b = 0; b < BATCH; b++) {
          if (batch + b < size) totals[d].fold(op, batch + b == 0, units[d][b]);
        }
      }
    }
#pragma unroll
    for (u32 d = 0; d < DEPTH; d++) {
      u32 i = first + d * step;
      if (i >= count) break;
      Unit result = totals[d].result();
      if (!call.is_two_shot) ((Unit*)(call.own_base + dst))[i] = result;
      else for (u32 member = 0; member < size; member++) ((Unit*)(call.bases[member] + dst))[i] = result;
    }
  }
}

// How many loads a thread of a tuned sum has in flight. AMD's registers do not hold eight of unpacked halves.
#ifdef IS_HIP
template <class T> constexpr u32 LOADS = sizeof(T) == 2 ? 4 : 8;
#else
template <class T> constexpr u32 LOADS = 8;
#endif

// In a two-shot all-reduce each member reduces every `size`-th tile for all. Otherwise it reduces its
// whole destination. TUNED adds code for common team sizes, which takes time to compile.
template <class T, bool TUNED> INLINE void pull_reduce(const Call& call, u32 op) {
  const u32 workers = call.is_two_shot ? call.size : 1, worker = call.is_two_shot ? call.rank : 0;
  const u64 tiles = ((call.piece + call.tile - 1) / call.tile + workers - 1 - worker) / workers;
  const u64 piece = call.src + (call.kind == KIND_REDUCE_SCATTER ? call.rank * call.piece : 0);
  between_barriers(call, call.is_two_shot, [&](u64 epoch, u32 block) LARGE_LAMBDA {
    for_tiles(call, epoch, block, tiles, [&](u64 tile) LARGE_LAMBDA {
      u64 start = (tile * workers + worker) * call.tile, dst = call.dst + start, src = piece + start;
      u32 bytes = least(call.tile, call.piece - start), wide = (dst | src) % 16 == 0 ? bytes / 16 : 0, done = wide * 16;
      if (TUNED && call.size == 2) reduce_units<T, Widest, 2, LOADS<T> / 2>(call, op, 2, dst, src, wide);
      else if (TUNED && call.size == 4) reduce_units<T, Widest, 4, LOADS<T> / 4>(call, op, 4, dst, src, wide);
      else if (TUNED && call.size == 8) reduce_units<T, Widest, LOADS<T>, 1>(call, op, 8, dst, src, wide);
      else reduce_units<T, Widest, 4, 1>(call, op, call.size, dst, src, wide);
      reduce_units<T, T, 4, 1>(call, op, call.size, dst + done, src + done, (bytes - done) / sizeof(T));
    });
    return true;
  });
}
