// One-shot push for a norm of few rows. One multiprocessor takes microseconds to store a row for each peer, so
// the rows are spread over the grid, a unit to a thread. Their chunks tell each other their sums through the
// channel. So the few blocks of one row must find room on the GPU together.

// Tells this chunk's value to its row, and folds all of the row's in order. Half of one travels in each word,
// under the epoch. The tellers' own waits have deadlines, so only a failure keeps one away.
struct RowExchange {
  const Call& call;
  const u64 tag;
  const Place at;

  INLINE void tell(u32 stage, u32 value) const {
    if (at.is_live && threadIdx.x % 32 == 0) store_relaxed(&call.own_channel()->chunks[stage][at.chunk], {tag | (u16)value, tag | value >> 16});
  }

  template <class Fold> INLINE u32 fold_row(u32 stage, Fold fold) const {
    const u32 position = threadIdx.x % 32;
    u32 total = 0;
#pragma unroll 1
    for (u32 first = 0; first < call.norm.row_chunks; first += 32) {
      const bool has_chunk = first + position < call.norm.row_chunks;
      const Pair* from = &call.own_channel()->chunks[stage][at.row * call.norm.row_chunks + (has_chunk ? first + position : 0)];
      Pair words;
      for (u32 polls = 1;; polls++) {
        words = load_relaxed(from);
        if (!any_beside(((words.low ^ tag) | (words.high ^ tag)) >> 16)) break;
        if (polls % 256 == 0 && look_up(call.control(), ~0ull).verdict != GO_ON) {
          hold_stream(call.control());
          break;
        }
      }
      const u32 value = has_chunk ? (u16)words.low | (u32)words.high << 16 : 0;
#pragma unroll
      for (u32 other = 0; other < 32; other++) total = fold(total, shuffle_xor(value, position ^ other));
    }
    return total;
  }
};

template <class Reduction, class Output> INLINE void spread_norm(const Call& call) {
  constexpr u32 STAGES = 3;
  const NormArgs& norm = call.norm;
  const Output steps(call);
  const Tile<Output::ALIGNED> all(0, call.tile, call.piece, norm.row);
  auto place = [&](u32 block) { return place_of(norm, block * block_width() + threadIdx.x, call.tiles); };
  const Place first = place(blockIdx.x);
  Widest own = {};

  auto send = [&](u64 epoch) LARGE_LAMBDA {
    const Inbox<Reduction, Output::ALIGNED> inbox(call, epoch);
    if (first.is_live) inbox.push_to_others(inbox.slot_of(call.rank, first.unit), own);
  };

  collective<true, STAGES>(call, [&]() LARGE_LAMBDA { own = all.load(call.src, first.unit); }, send, [&](Job job) LARGE_LAMBDA {
    const Place at = place(job.block);
    const RowExchange exchange = {call, job.epoch << 16, at};
    const Widest weight = steps.weight(at);
    Widest x = all.load(norm.residual, at.unit);
    f32 scale = norm.scaling == SCALING_STATIC ? *(const f32*)norm.scales : 1;
    if (job.first_stage == 0) {
      if (at.is_live) {
        Reduction reduction(call.reduces);
        const Inbox<Reduction, Output::ALIGNED> inbox(call, job.epoch);
        inbox.take_from_all(at.unit, all.load(call.src, at.unit), [&](u32 member, Widest value) LARGE_LAMBDA { reduction.fold(member == 0, value); });
        x = steps.with_residual(reduction.result(), x);
      }
      exchange.tell(0, steps.squares_of(at, x));
      if (at.is_live) all.store_whole(norm.residual, at.unit, x);
    }
    if (job.last_stage == 0) return;
    const Widest y = steps.normalised(x, steps.inverse_rms(exchange.fold_row(0, [](u32 a, u32 b) { return add_bits(a, b); })), weight);
    if (norm.scaling == SCALING_PER_ROW) exchange.tell(1, steps.largest_of(at, y, 32));
    if (job.last_stage == 1) return;

    if (norm.scaling == SCALING_NONE) {
      if (at.is_live) all.store_whole(call.dst, at.unit, y);
    } else {
      if (norm.scaling == SCALING_PER_GROUP) scale = steps.group_scale(all, at, y);
      if (norm.scaling == SCALING_PER_ROW) {
        scale = scale_for(exchange.fold_row(1, [](u32 a, u32 b) { return maximum(a, b); }));
        if (at.is_live && at.column == 0) ((f32*)norm.scales)[at.row] = scale;
      }
      steps.store_fp8(all, at, y, 1 / scale);
    }
    block_barrier();
    if (threadIdx.x == 0) retire(call, job.block);
  });
}
