// A thread sends one unit to one member, and gets the same from it, which makes in-place calls safe.
//
// That member's thread is in another block. So each block has one run of these errands: members then meet in rank
// order, and no two wait for blocks that cannot start before theirs have ended.
template <bool ALIGNED> INLINE void push_to_move(const Call& call) {
  const Tile<ALIGNED> piece(0, call.piece, call.piece);
  const bool broadcasts = call.kind == KIND_BROADCAST;
  auto end_of = [&](u32 block) { return least(call.tiles, (block + 1) * call.tile_units); };
  const u32 step = block_width(), first = blockIdx.x * call.tile_units + threadIdx.x, end = end_of(blockIdx.x);
  struct Errand { u32 member, unit; bool has_source; };
  auto errand_of = [&](u32 index) {
    const u32 member = index / call.share;
    return Errand{member, index - member * call.share, index < end && (!broadcasts || call.rank == call.origin)};
  };
  auto load = [&](Errand errand) LARGE_LAMBDA { return errand.has_source ? piece.load(call.src + errand.member * call.part, errand.unit) : Widest(); };
  auto deliver = [&](Errand errand, Widest value) LARGE_LAMBDA { piece.store(call.dst + (broadcasts ? 0 : errand.member * call.piece), errand.unit, value); };
  Errand errand = errand_of(first);
  Widest value = {};

  auto send = [&](u64 epoch) LARGE_LAMBDA {
    const Inbox<Move, ALIGNED> inbox(call, epoch);
#pragma unroll 1
    for (u32 index = first; errand.has_source; value = load(errand = errand_of(index += step))) {
      if (errand.member != call.rank) inbox.push_to(errand.member, call.rank * call.share + errand.unit, value);
      else if (!call.in_place) deliver(errand, value);
    }
  };

  collective<true>(call, [&]() LARGE_LAMBDA { value = load(errand); }, send, [&](Job job) LARGE_LAMBDA {
    const Inbox<Move, ALIGNED> inbox(call, job.epoch);
#pragma unroll 1
    for (u32 index = job.block * call.tile_units + threadIdx.x; index < end_of(job.block); index += step) {
      const Errand errand = errand_of(index);
      if (errand.member == call.rank || (broadcasts && errand.member != call.origin)) continue;
      Awaited units[] = {{errand.member, index, true, Widest()}};
      if (!inbox.take(units, 0)) break;
      deliver(errand, units[0].value);
    }
    block_barrier();
    if (threadIdx.x == 0) retire(call, job.block);
  });
}

// One thread both reads and writes a given unit of every piece, which makes in-place calls safe.
template <class Reduction, class Output> INLINE void push_to_reduce(const Call& call) {
  typedef Shares<Output> Tile;
  const Output output(call);
  const u64 own_piece = call.src + call.rank * call.part;
  FirstUnits<Output> first_units(call, own_piece);

  auto send = [&](auto inbox) LARGE_LAMBDA {
    first_units.for_all(call, [&](u32 index, u32 i, Widest value) LARGE_LAMBDA {
      const u32 slot = inbox.slot_of(call.rank, index * call.tile_units + i);
      if (__builtin_expect(!call.part, 1)) return inbox.push_to_others(slot, value);
      constexpr u32 BATCH = decltype(inbox)::BATCH - 1;
#pragma unroll 1
      for (u32 steps = 1; steps < inbox.size; steps += BATCH) {
        Widest values[BATCH] = {};
#pragma unroll
        for (u32 b = 0; b < BATCH; b++) if (steps + b < inbox.size) values[b] = Tile(call, index).source(call.after(steps + b), i);
#pragma unroll
        for (u32 b = 0; b < BATCH; b++) if (steps + b < inbox.size) inbox.push_to(call.after(steps + b), slot, values[b]);
      }
    });
  };

  auto receive = [&](auto inbox, const Tile& tile, u32 index) LARGE_LAMBDA {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < tile.units; i += block_width()) {
      Reduction reduction(call.reduces);
      auto fold = [&](u32 member, Widest value) LARGE_LAMBDA { reduction.fold(member == 0, value); };
      if (!inbox.take_from_all(index * call.tile_units + i, tile.load(own_piece, i), fold)) return;
      output.accept(tile, i, reduction.result());
    }
  };
  push_collective<Reduction>(call, output, first_units, send, receive);
}

// Each member gets all that it needs at once.
template <class Reduction, class Output> INLINE void one_shot_push(const Call& call) {
  if constexpr (is_move<Reduction>) push_to_move<Output::ALIGNED>(call);
  else push_to_reduce<Reduction, Output>(call);
}

// Each member gets its share of each tile, reduces that, and pushes the result. A unit is written only after
// its owner has had it, which makes in-place calls safe. The results follow all the shares in the inbox.
template <class Reduction, class Output> INLINE void two_shot_push(const Call& call) {
  constexpr u32 COUNT = FirstUnits<Output>::COUNT;
  const Output output(call);
  FirstUnits<Output> first_units(call, call.src);
  auto owner_of = [&](u32 unit) -> u32 { return (u64)unit * call.share_reciprocal >> 31; };

  auto send = [&](auto inbox) LARGE_LAMBDA {
    first_units.for_all(call, [&](u32 index, u32 unit, Widest value) LARGE_LAMBDA {
      const u32 owner = owner_of(unit);
      if (owner != call.rank) inbox.push_to(owner, inbox.slot_of(call.rank, (index - owner) * call.share + unit), value);
    });
  };

  auto receive = [&](auto inbox, const Shares<Output>& tile, u32 index) LARGE_LAMBDA {
    const u32 results = call.origin + index * call.tile_units;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < tile.count(call.rank); i += block_width()) {
      const u32 unit = tile.unit_of(call.rank, i);
      Reduction reduction(call.reduces);
      auto fold = [&](u32 member, Widest value) LARGE_LAMBDA { reduction.fold(member == 0, value); };
      if (!inbox.take_from_all(index * call.share + i, tile.load(call.src, unit), fold)) return;
      const Widest result = reduction.result();
      inbox.push_to_others(results + unit, result);
      output.accept(tile, unit, result);
    }
#pragma unroll 1
    for (u32 first = threadIdx.x; first < tile.units; first += COUNT * block_width()) {
      Awaited units[COUNT];
#pragma unroll
      for (u32 d = 0, unit = first; d < COUNT; d++, unit += block_width()) {
        units[d] = {owner_of(unit), results + unit, unit < tile.units && owner_of(unit) != call.rank, Widest()};
      }
      if (!inbox.take(units, 0)) return;
#pragma unroll
      for (u32 d = 0; d < COUNT; d++) if (units[d].is_pushed) output.accept(tile, first + d * block_width(), units[d].value);
    }
  };
  push_collective<Reduction>(call, output, first_units, send, receive);
}
