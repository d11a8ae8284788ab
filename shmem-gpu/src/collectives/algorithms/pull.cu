// Each member reads what it needs from the others' buffers, if all of those are symmetric. If not, it reads
// their rings, by `pipeline.cu`. Only the handshake shows which, so each kernel has both.

// An all-to-all in place: each pair of members swaps two tiles, and each of them does half.
INLINE void swap_halves(u64 here, u64 there, u64 bytes, bool is_first_half) {
  with_widest(here | there | bytes, [&](auto unit) {
    typedef decltype(unit) Unit;
    u32 count = bytes / sizeof unit, half = count / 2;
    for (u32 i = (is_first_half ? 0 : half) + thread_index(); i < (is_first_half ? half : count); i += block_width()) {
      Unit ours = ((Unit*)here)[i], theirs = ((Unit*)there)[i];
      ((Unit*)here)[i] = theirs, ((Unit*)there)[i] = ours;
    }
  });
}

// With one block to a multiprocessor, memory stays busy only if all of a largest tile is in flight at once.
INLINE void copy_tile(u64 dst, u64 src, u32 bytes) {
  constexpr u32 DEPTH = 8;
  const u32 thread = thread_index();
  if ((dst | src) % 16 || bytes != DEPTH * 16 * block_width()) return copy_bytes(dst, src, bytes, thread, block_width());
  Widest units[DEPTH];
#pragma unroll
  for (u32 d = 0; d < DEPTH; d++) units[d] = ((const Widest*)src)[thread + d * block_width()];
#pragma unroll
  for (u32 d = 0; d < DEPTH; d++) ((Widest*)dst)[thread + d * block_width()] = units[d];
}

INLINE void move_from_peers(const Call& call, u64 epoch, u32 block) {
  const bool broadcasts = call.kind == KIND_BROADCAST, scatters = call.kind == KIND_ALL_TO_ALL;
  const u32 senders = broadcasts ? 1 : call.size;
  const bool has_successor = for_tiles(call, epoch, block, call.pull_tiles, [&](u32 tile) {
    const u32 member = broadcasts ? call.origin : call.after(tile % senders);
    const u64 start = (u64)(tile / senders) * call.pull_tile, bytes = least<u64>(call.pull_tile, call.piece - start);
    const u64 dst = call.dst + (broadcasts ? 0 : member * call.piece) + start;
    const u64 src = scatters ? call.src + call.rank * call.piece + start : call.in_place ? dst : call.src + start;
    if (call.in_place && member == call.rank) return;
    if (call.in_place && scatters) swap_halves(dst, call.on(member, src), bytes, call.rank < member);
    else copy_tile(dst, call.on(member, src), bytes);
  });
  exit_barrier(call, epoch, block, scatters && call.in_place, has_successor);
}

// In a two-shot all-reduce each member reduces every `size`-th tile for all. Otherwise it reduces its whole
// destination.
template <class Reduction, bool ALIGNED> INLINE void reduce_from_peers(const Call& call, u64 epoch, u32 block) {
  const u32 workers = call.is_two_shot_pull ? call.size : 1, worker = call.is_two_shot_pull ? call.rank : 0;
  const u64 src = call.src + call.rank * call.part;
  const bool has_successor = for_tiles(call, epoch, block, call.pull_tiles, [&](u32 index) LARGE_LAMBDA {
    const Tile<ALIGNED> tile((u64)index * workers + worker, call.pull_tile, call.piece);
    auto load = [&](u32 member, u32 unit) LARGE_LAMBDA { return tile.load(call.on(member, src), unit); };
    reduce_members<Reduction, ALIGNED>(call, tile.units, load, [&](u32 unit, Widest result) LARGE_LAMBDA {
      for (u32 steps = 0; steps < workers; steps++) tile.store(call.on(call.after(steps), call.dst), unit, result);
    });
  });
  exit_barrier(call, epoch, block, call.is_two_shot_pull, has_successor);
}

template <class Reduction, class Output> INLINE void pull(const Call& call) {
  collective<false>(call, [] {}, [](u64) {}, [&](Job job) LARGE_LAMBDA {
    if (Output::HAS_ROWS || !job.is_zero_copy) pipeline<Reduction, Output>(call, job.epoch, job.block);
    else if constexpr (is_move<Reduction>) move_from_peers(call, job.epoch, job.block);
    else reduce_from_peers<Reduction, Output::ALIGNED>(call, job.epoch, job.block);
  });
}
