// Collectives over peer pointers. Small ones push tagged data (`small.cuh`). In bulk ones the members
// work on each other's buffers, between two meetings.

// `work` does a block's share, and tells the whole block whether it could.
template <class Work> INLINE void bulk_collective(const Call& call, bool writes_to_peers, Work work) {
  collective(
      call, [] {}, [&](u64 epoch) { announce(call, epoch), sweep(call, epoch, 0); },
      [&](u64 epoch, u32 block) LARGE_LAMBDA {
        if (work(epoch, block)) leave(call, epoch, block, writes_to_peers);
        else abandon_turn(call);
      });
}

// The barrier and the sync, where earlier kernels may have stored to another GPU. One block runs it.
KERNEL anyshmem_fenced_meeting(const Call call) {
  collective(
      call, [] { if (threadIdx.x == 0) order_accesses(); },
      [&](u64 epoch) { announce(call, epoch), sweep(call, epoch, 0); },
      [&](u64, u32 block) {
        retire(call, block);
        if (call.counted_in && threadIdx.x == 0) count_turn(call, block);
      });
}

// Also any other meeting, as a collective of no data.
KERNEL anyshmem_small_move(const Call call) {
  small_collective(call, [&](u32 line, u32 member, u64 word) {
    if (call.in_place && member == call.rank) return;
    store_line(call, call.dst + (call.kind == KIND_BROADCAST ? 0 : member * call.piece), line, word);
  });
}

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

KERNEL anyshmem_bulk_move(const Call call) {
  const bool broadcasts = call.kind == KIND_BROADCAST, scatters = call.kind == KIND_ALL_TO_ALL;
  const u32 senders = broadcasts ? 1 : call.size;
  const u64 tiles = (call.piece + call.tile - 1) / call.tile * senders;
  bulk_collective(call, scatters && call.in_place, [&](u64 epoch, u32 block) LARGE_LAMBDA {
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

INLINE u64 saturating_add(u64 a, u64 b) { return a + b < a ? ~0ull : a + b; }

// Every member checks every count, so that all give the same error before anything is written.
KERNEL anyshmem_all_to_all_v(const Call call) {
  __shared__ u64 sent[MAX_MEMBERS], inbound[MAX_MEMBERS], starts[MAX_MEMBERS], counts[MAX_MEMBERS];
  bulk_collective(call, false, [&](u64, u32 block) {
    const u64 thread = (u64)block * blockDim.x + threadIdx.x;
    auto count = [&](u32 from, u32 to) { return ((const u64*)(call.bases[from] + call.send_counts))[to]; };
    for (u32 member = threadIdx.x; member < call.size; member += blockDim.x) {
      u64 row = 0, column = 0;
      for (u32 other = 0; other < call.size; other++) {
        u64 to_other = count(member, other);
        if (other == call.rank) starts[member] = row, counts[member] = to_other;
        row = saturating_add(row, to_other), column = saturating_add(column, count(other, member));
      }
      sent[member] = row, inbound[member] = column;
    }
    block_barrier();
    // In a racy program counts change under us, so the ones that we go on to use are summed afresh.
    u64 received = 0;
    for (u32 member = 0; member < call.size; member++) received = saturating_add(received, counts[member]);
    for (u32 is_dst = 0; is_dst < 2; is_dst++) {
      for (u32 member = 0; member < call.size; member++) {
        u64 total = !is_dst ? sent[member] : member == call.rank ? received : inbound[member];
        u64 capacity = is_dst ? call.dst_capacity : call.src_capacity;
        if (total <= capacity) continue;
        if (threadIdx.x == 0) fail(call.control(), REPORT_SOURCE_COUNTS + is_dst, {{call.slot, member, total, capacity}}, nullptr, 0);
        return false;
      }
    }
    u64 dst = call.own_base + call.dst;
    for (u32 member = 0; member < call.size; member++) {
      u64 src = call.bases[member] + call.src + starts[member] * call.width, bytes = counts[member] * call.width;
      copy_bytes(dst, src, bytes, thread, grid_threads());
      dst += bytes;
      if (thread == 0) ((u64*)(call.own_base + call.recv_counts))[member] = counts[member];
    }
    return true;
  });
}

template <class T> INLINE void small_reduce(const Call& call, u32 op) {
  Totals<T, u64> totals;
  small_collective(call, [&](u32 line, u32 member, u64 word) {
    totals.fold(op, member == 0, word);
    if (member + 1 == call.size) store_line(call, call.dst, line, totals.result());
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
      if (!call.is_shared_out) ((Unit*)(call.own_base + dst))[i] = result;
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

// If the work is shared out, each member reduces every `size`-th tile for all. Otherwise it reduces its
// whole destination. TUNED adds code for common team sizes, which takes time to compile.
template <class T, bool TUNED> INLINE void bulk_reduce(const Call& call, u32 op) {
  const u32 workers = call.is_shared_out ? call.size : 1, worker = call.is_shared_out ? call.rank : 0;
  const u64 tiles = ((call.piece + call.tile - 1) / call.tile + workers - 1 - worker) / workers;
  const u64 piece = call.src + (call.kind == KIND_REDUCE_SCATTER ? call.rank * call.piece : 0);
  bulk_collective(call, call.is_shared_out, [&](u64 epoch, u32 block) LARGE_LAMBDA {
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

// The host appends one use of these for each element type that it wants.
#define REDUCE_KERNELS(T)                                                     \
  KERNEL anyshmem_small_reduce_##T(const Call call) { small_reduce<T>(call, call.op); } \
  KERNEL anyshmem_bulk_reduce_##T(const Call call) { bulk_reduce<T, false>(call, call.op); }
#define SUM_KERNELS(T)                                                     \
  KERNEL anyshmem_small_sum_##T(const Call call) { small_reduce<T>(call, OP_SUM); } \
  KERNEL anyshmem_bulk_sum_##T(const Call call) { bulk_reduce<T, true>(call, OP_SUM); }
