// How members divide a tile, and the two loops of which the algorithms are made.
//
// A tile holds a *share* for each member: `split` units apart in a two-shot algorithm, `part` bytes apart in
// a collective that scatters, and otherwise one and the same for all.

// A kernel is made for one `Reduction`, or for this, and for one `Output`, which says whether it is ALIGNED.
struct Move;
template <class Reduction> constexpr bool is_move = false;
template <> constexpr bool is_move<Move> = true;

// The plain `Output`, for which a result goes to the destination. `norm.cuh` has the other.
template <bool IS_ALIGNED> struct Destination {
  static constexpr bool ALIGNED = IS_ALIGNED, HAS_ROWS = false;
  const Call& call;

  INLINE explicit Destination(const Call& call) : call(call) {}
  INLINE void begin(const Tile<ALIGNED>&) const {}
  INLINE void accept(const Tile<ALIGNED>& tile, u32 unit, Widest value) const {
    if (call.dst) tile.store(call.dst, unit, value);
  }
  INLINE void finish(const Tile<ALIGNED>&) const {}
};

template <class Output, bool MAY_STREAM = false> struct Shares : Tile<Output::ALIGNED> {
  const Call& call;

  INLINE Shares(const Call& call, u32 index)
      : Tile<Output::ALIGNED>(index, call.tile, call.piece, Output::HAS_ROWS ? call.norm.row : 0), call(call) {
    this->is_streamed = MAY_STREAM && call.is_streamed;
  }
  INLINE u32 unit_of(u32 member, u32 i) const { return member * call.split + i; }
  INLINE bool has(u32 member, u32 i) const { return unit_of(member, i) < this->units; }
  INLINE u32 count(u32 member) const { return has(member, 0) ? least(call.share, this->units - unit_of(member, 0)) : 0; }
  // Unit `i` of this member's source for `member`.
  INLINE Widest source(u32 member, u32 i) const { return this->load(call.src + member * call.part, unit_of(member, i)); }
  // The same of its destination from `member`, in a collective that only moves.
  INLINE void deliver(u32 member, u32 i, Widest value) const {
    this->store(call.dst + (call.kind == KIND_BROADCAST ? 0 : member * call.piece), unit_of(member, i), value);
  }
  INLINE bool is_sender(u32 member) const { return call.kind != KIND_BROADCAST || member == call.origin; }
};

// The first `threads` threads move the units that `is_wanted` picks from the shares of the next `members`
// members. Each member starts after itself, so that not all of them queue at one peer.
template <bool ALIGNED, class Wanted, class Load, class Store>
INLINE void move_shares(const Call& call, u32 members, u32 threads, Wanted is_wanted, Load load, Store store) {
  constexpr u32 DEPTH = ALIGNED ? 4 : 1;
  const u32 count = members * call.share;
#pragma unroll 1
  for (u32 first = threadIdx.x; first < count; first += DEPTH * threads) {
    struct { u32 member, i; bool is_live; Widest unit; } slots[DEPTH];
#pragma unroll
    for (u32 d = 0; d < DEPTH; d++) {
      const u32 at = first + d * threads, steps = (u64)at * call.share_reciprocal >> 31;
      const u32 member = call.after(steps + 1), i = at - steps * call.share;
      const bool is_live = at < count && is_wanted(member, i);
      slots[d] = {member, i, is_live, is_live ? load(member, i) : Widest()};
    }
#pragma unroll
    for (u32 d = 0; d < DEPTH; d++) {
      if (slots[d].is_live) store(slots[d].member, slots[d].i, slots[d].unit);
    }
  }
}

// A whole block reduces `count` units of every member. Each thread has DEPTH units of BATCH members in flight.
template <class Reduction, u32 BATCH, u32 DEPTH, class Load, class Store>
INLINE void reduce_in_batches(const Call& call, u32 size, u32 count, Load load, Store store) {
#pragma unroll 1
  for (u32 first = threadIdx.x; first < count; first += DEPTH * block_width()) {
    Reduction reduction(call.reduces);
#pragma unroll 1
    for (u32 batch = 0; batch < size; batch += BATCH) {
      // A register that some path left unset would count as in use throughout the kernel.
      Widest units[DEPTH][BATCH] = {};
      auto each = [&](auto action) LARGE_LAMBDA {
#pragma unroll
        for (u32 d = 0; d < DEPTH; d++) {
          if (d > 0 && first + d * block_width() >= count) continue;
#pragma unroll
          for (u32 b = 0; b < BATCH; b++) {
            if (batch + b < size) action(batch + b, first + d * block_width(), units[d][b]);
          }
        }
      };
      each([&](u32 member, u32 i, Widest& unit) LARGE_LAMBDA { unit = load(member, i); });
      each([&](u32 member, u32 i, Widest& unit) LARGE_LAMBDA {
        reduction.fold(member == 0, unit);
        if (DEPTH > 1 && member + 1 == size) store(i, reduction.result());
      });
    }
    if (DEPTH == 1) store(first, reduction.result());
  }
}

// The same with one copy of the fold and of `store`, for where those are long. A thread goes through its units
// member by member, and loads DEPTH steps at a time.
template <class Reduction, class Load, class Store> INLINE void reduce_in_turn(const Call& call, u32 count, Load load, Store store) {
  constexpr u32 DEPTH = 4;
  struct Step { u32 member, i; };
  auto after = [&](Step at) { return at.member + 1 < call.size ? Step{at.member + 1, at.i} : Step{0, at.i + block_width()}; };
  Reduction reduction(call.reduces);
#pragma unroll 1
  for (Step at = {0, threadIdx.x}; at.i < count;) {
    Widest queue[DEPTH] = {};
    Step ahead = at;
#pragma unroll
    for (u32 d = 0; d < DEPTH; d++, ahead = after(ahead)) if (ahead.i < count) queue[d] = load(ahead.member, ahead.i);
#pragma unroll 1
    for (u32 turn = 0; turn < DEPTH; turn++, at = after(at)) {
      reduction.fold(at.member == 0, queue[0]);
      if (at.member + 1 == call.size && at.i < count) store(at.i, reduction.result());
#pragma unroll
      for (u32 d = 1; d < DEPTH; d++) queue[d - 1] = queue[d];
    }
  }
}

// Whether a reduction is short enough to be unrolled over several members.
template <class Reduction, bool ALIGNED> constexpr bool is_unrolled = false;
template <class T, bool SCALES> constexpr bool is_unrolled<Sum<T, SCALES>, true> = true;

template <class Reduction, bool ALIGNED, class Load, class Store> INLINE void reduce_members(const Call& call, u32 count, Load load, Store store) {
  if constexpr (!is_unrolled<Reduction, ALIGNED>) reduce_in_turn<Reduction>(call, count, load, store);
  else if (call.size == 2) reduce_in_batches<Reduction, 2, 2>(call, 2, count, load, store);
  else reduce_in_batches<Reduction, 4, 1>(call, call.size, count, load, store);
}
