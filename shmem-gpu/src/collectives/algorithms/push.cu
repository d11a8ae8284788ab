// Each member gets all that it needs at once. One thread both reads and writes a given unit of every piece,
// which makes in-place calls safe.
template <class Reduction, class Output> INLINE void one_shot_push(const Call& call) {
  typedef Shares<Output> Tile;
  const Output output(call);
  const u64 own_piece = call.src + call.rank * call.part;
  FirstUnits<Output> first_units(call, own_piece);

  auto send = [&](auto inbox) LARGE_LAMBDA {
    if (is_move<Reduction> && !Tile::is_sender(call, call.rank)) return;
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
    for (u32 i = threadIdx.x; i < tile.units; i += blockDim.x) {
      const u32 unit = index * call.tile_units + i;
      const Widest own = tile.load(own_piece, i);
      if constexpr (!is_move<Reduction>) {
        Reduction reduction(call.dtype, call.op);
        if (!inbox.take_from_all(unit, own, [&](u32 member, Widest value) LARGE_LAMBDA { reduction.fold(member == 0, value); })) return;
        output.accept(tile, i, reduction.result());
      } else {
        auto deliver = [&](u32 member, Widest value) LARGE_LAMBDA { if (member != call.rank || !call.in_place) tile.deliver(member, i, value); };
        Awaited root[] = {{call.root, inbox.slot_of(call.root, unit), call.root != call.rank, own}};
        if (call.kind == KIND_BROADCAST ? !inbox.take(root, 0) : !inbox.take_from_all(unit, own, deliver)) return;
        if (call.kind == KIND_BROADCAST) deliver(call.root, root[0].value);
      }
    }
  };
  push_collective<Reduction>(call, output, first_units, send, receive);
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
    const u32 results = (call.tiles * call.share + 31) / 32 * 32 * inbox.size + index * call.tile_units;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < tile.count(call.rank); i += blockDim.x) {
      const u32 unit = tile.unit_of(call.rank, i);
      Reduction reduction(call.dtype, call.op);
      auto fold = [&](u32 member, Widest value) LARGE_LAMBDA { reduction.fold(member == 0, value); };
      if (!inbox.take_from_all(index * call.share + i, tile.load(call.src, unit), fold)) return;
      inbox.push_to_others(results + unit, reduction.result());
      output.accept(tile, unit, reduction.result());
    }
#pragma unroll 1
    for (u32 first = threadIdx.x; first < tile.units; first += COUNT * blockDim.x) {
      Awaited units[COUNT];
#pragma unroll
      for (u32 d = 0, unit = first; d < COUNT; d++, unit += blockDim.x) {
        units[d] = {owner_of(unit), results + unit, unit < tile.units && owner_of(unit) != call.rank, Widest()};
      }
      if (!inbox.take(units, 0)) return;
#pragma unroll
      for (u32 d = 0; d < COUNT; d++) if (units[d].is_pushed) output.accept(tile, first + d * blockDim.x, units[d].value);
    }
  };
  push_collective<Reduction>(call, output, first_units, send, receive);
}
