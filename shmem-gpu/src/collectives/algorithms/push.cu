// Each member pushes its data into the others' inboxes, with the epoch beside every 4 bytes: NCCL's
// low-latency (LL) protocol. Data that has arrived shows it, so there is no fence and no barrier.
//
// One thread both sends and writes a given 8 bytes of every piece, which makes in-place calls safe.

COLD u64 load_ragged(u64 at, u64 bytes) {
  u64 word = 0;
  for (u32 i = 0; i < bytes; i++) word |= (u64)((const u8*)at)[i] << 8 * i;
  return word;
}

COLD void store_ragged(u64 at, u64 bytes, u64 word) {
  for (u32 i = 0; i < bytes; i++) ((u8*)at)[i] = word >> 8 * i;
}

// Word `line` of the piece at `offset` in this PE's heap.
INLINE u64 load_line(const Call& call, u64 offset, u32 line) {
  u64 at = call.own_base + offset + 8 * line, left = call.piece - 8 * line;
  return at % 8 == 0 && left >= 8 ? *(const u64*)at : load_ragged(at, least<u64>(left, 8));
}

INLINE void store_line(const Call& call, u64 offset, u32 line, u64 word) {
  u64 at = call.own_base + offset + 8 * line, left = call.piece - 8 * line;
  if (at % 8 == 0 && left >= 8) *(u64*)at = word;
  else store_ragged(at, least<u64>(left, 8), word);
}

// `receive(line, member, word)` is called for each line, in rank order.
template <class Receive> INLINE void one_shot_push(const Call& call, Receive receive) {
  const bool scatters = call.kind == KIND_ALL_TO_ALL || call.kind == KIND_REDUCE_SCATTER;
  const bool broadcasts = call.kind == KIND_BROADCAST;
  const u32 lines = (call.piece + 7) / 8, first = grid_thread(), step = grid_threads();
  const u32 size = call.size, rank = call.rank;
  const u64 own_piece = call.src + (scatters ? rank * call.piece : 0);
  u64 first_word = 0;
  auto own_word = [&](u32 line) { return line == first ? first_word : load_line(call, own_piece, line); };
  auto load_first_word = [&] { if (first < lines) first_word = load_line(call, own_piece, first); };

  auto push = [&](u64 epoch) LARGE_LAMBDA {
    const u64 tag = tag_of(epoch);
    for (u32 line = first; line < lines && !(broadcasts && rank != call.root); line += step) {
      u64 word = own_word(line);
      for (u32 steps = 1; steps < size; steps++) {
        u32 member = call.after(steps);
        if (scatters) word = load_line(call, call.src + member * call.piece, line);
        store_relaxed(inbox_of(call, call.bases[member], epoch, rank) + line, {tag | (u32)word, tag | word >> 32});
      }
    }
    announce(call, epoch);
    sweep(call, epoch, lines);
  };

  auto collect = [&](u64 epoch, u32 block) LARGE_LAMBDA {
    Deadline deadline(call.control());
    const u64 tag = tag_of(epoch);
    const u32 from = broadcasts ? call.root : 0, to = broadcasts ? from + 1 : size;
    for (u32 line = block * blockDim.x + threadIdx.x; line < lines; line += step) {
      const u64 own = own_word(line);
      // Four members are polled at a time, so that their trips to memory overlap.
      for (u32 batch = from; batch < to; batch += 4) {
        Pair pairs[4];
        for (;;) {
#pragma unroll
          for (u32 i = 0; i < 4; i++) {
            pairs[i] = {tag | (u32)own, tag | own >> 32};
            if (batch + i < to && batch + i != rank) {
              pairs[i] = load_relaxed(inbox_of(call, call.own_base, epoch, batch + i) + line);
            }
          }
          u32 awaited = to;
#pragma unroll
          for (u32 i = 0; i < 4; i++) {
            if (((pairs[i].low ^ tag) | (pairs[i].high ^ tag)) >> 32) awaited = batch + i;
          }
          if (awaited == to) break;
          if (deadline.is_over()) return give_up_on(call, deadline, epoch, awaited);
        }
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
          if (batch + i < to) receive(line, batch + i, (u32)pairs[i].low | pairs[i].high << 32);
        }
      }
    }
  };

  collective(call, load_first_word, push, [&](u64 epoch, u32 block) LARGE_LAMBDA {
    // The tags keep what follows apart from the next collective's data.
    retire(call, block);
    collect(epoch, block);
    if (!call.counted_in) return;
    block_barrier();
    if (threadIdx.x == 0) count_turn(call, block);
  });
}

KERNEL anyshmem_push_move(const Call call) {
  one_shot_push(call, [&](u32 line, u32 member, u64 word) {
    if (call.in_place && member == call.rank) return;
    store_line(call, call.dst + (call.kind == KIND_BROADCAST ? 0 : member * call.piece), line, word);
  });
}

template <class T, bool> INLINE void push_reduce(const Call& call, u32 op) {
  Totals<T, u64> totals;
  one_shot_push(call, [&](u32 line, u32 member, u64 word) {
    totals.fold(op, member == 0, word);
    if (member + 1 == call.size) store_line(call, call.dst, line, totals.result());
  });
}
