// Any memory, through a ring in each member's scratch that is short enough to stay in the cache.
//
// A block works only with the same block of the other members. In one step it copies a tile of its source to
// its ring, and reads the tile before that from theirs. In a two-shot algorithm it leaves its share of that
// tile's result in its ring, and reads their shares a step later. One flag ends the step.
//
// Peers may read the ring after this kernel has ended. The next one to write it has had a handshake by then.

// The threads that only exchange flags while the others copy: a warp of either vendor's.
constexpr u32 FLAG_THREADS = 64;

// Tells the members that this block has finished the steps before `step`, and waits for the same from them.
INLINE bool exchange_flags(const Call& call, u64 epoch, u32 block, u32 step, u32 thread) {
  for (u32 member = thread; member < call.size; member += FLAG_THREADS) {
    store_release(&call.channel_of(member)->progress[call.rank * gridDim.x + block], epoch << 8 | (u8)step);
  }
  Deadline deadline = call.deadline();
  for (u32 member = thread; member < call.size; member += FLAG_THREADS) {
    const u64* at = &call.own_channel()->progress[member * gridDim.x + block];
    // No member is more than a step ahead or behind.
    for (u64 flag; member != call.rank && ((flag = poll(at)) >> 8 != epoch || (i8)(flag - step) < 0);) {
      if (deadline.is_over()) return give_up_on(call, deadline, epoch, member), false;
    }
  }
  acquire_polled();
  return true;
}

template <class Reduction, class Output> INLINE void pipeline(const Call& call, u64 epoch, u32 block) {
  typedef Shares<Output, true> Tile;
  const u32 rank = call.rank, others = call.size - 1, copiers = block_width() - FLAG_THREADS;
  const u32 tiles = (call.tiles + gridDim.x - 1 - block) / gridDim.x, shots = call.split ? 2 : 1;
  const bool has_shares = call.split || call.part;
  const u32 spacing = has_shares ? call.share : 0, slot_units = has_shares ? call.size * call.share : call.share;
  const Output output(call);
  // Where `holder` has unit `i` of `owner`'s share of this block's tile number `nth`.
  auto slot = [&](u32 holder, u32 nth, u32 owner, u32 i) {
    return (Widest*)(call.bases[holder] + call.ring) + ((nth % RING_SLOTS * gridDim.x + block) * slot_units + owner * spacing + i);
  };

  for (u32 step = 0; tiles && step < tiles + shots; step++) {
    bool is_well = true;
    if (threadIdx.x >= copiers) {
      is_well = step == 0 || exchange_flags(call, epoch, block, step, threadIdx.x - copiers);
    } else if (step < tiles) {
      const Tile tile(call, block + step * gridDim.x);
      const u32 shares = is_move<Reduction> && !tile.is_sender(rank) ? 0 : has_shares ? others : 1;
      move_shares<Output::ALIGNED>(call, shares, copiers, [&](u32 member, u32 i) { return tile.has(member, i); },
                  [&](u32 member, u32 i) LARGE_LAMBDA { return tile.source(member, i); },
                  [&](u32 member, u32 i, Widest unit) { store_global(slot(rank, step, member, i), unit); });
    }
    if (block_any(!is_well)) return abandon_turn(call);

    if (call.split && step >= 2) {
      const Tile tile(call, block + (step - 2) * gridDim.x);
      output.begin(tile);
      move_shares<Output::ALIGNED>(call, others, block_width(), [&](u32 member, u32 i) { return tile.has(member, i); },
                  [&](u32 member, u32 i) { return load_global(slot(member, step - 2, member, i)); },
                  [&](u32 member, u32 i, Widest unit) LARGE_LAMBDA { output.accept(tile, tile.unit_of(member, i), unit); });
      output.finish(tile);
    }
    if (step >= 1 && step <= tiles) {
      const Tile tile(call, block + (step - 1) * gridDim.x);
      auto load = [&](u32 member, u32 i) LARGE_LAMBDA {
        if (!Output::ALIGNED && member == rank) return tile.source(rank, i);
        const u64 own = call.src + rank * call.part + tile.start + 16 * tile.unit_of(rank, 0);
        return load_global((member == rank ? (const Widest*)own : slot(member, step - 1, rank, 0)) + i);
      };
      auto keep = [&](u32 i, Widest result) LARGE_LAMBDA {
        if (call.split) store_global(slot(rank, step - 1, rank, i), result);
        output.accept(tile, tile.unit_of(rank, i), result);
      };
      if constexpr (is_move<Reduction>) {
        move_shares<Output::ALIGNED>(call, call.size, block_width(), [&](u32 member, u32 i) { return tile.is_sender(member) && tile.has(rank, i); },
                    load, [&](u32 member, u32 i, Widest unit) LARGE_LAMBDA { call.split ? keep(i, unit) : tile.deliver(member, i, unit); });
      } else {
        if (!call.split) output.begin(tile);
        reduce_members<Reduction, Output::ALIGNED>(call, tile.count(rank), load, keep);
        if (!call.split) output.finish(tile);
      }
    }
    block_barrier();
  }
  if (threadIdx.x == 0) retire(call, block);
}
