// For members that work on each other's buffers, a tile at a time, between the handshake and a
// barrier.

// Calls `work` with a block's share of `count` tiles. Multiprocessors differ in how fast they reach
// memory, so after its first tile a block claims whichever is next.
// It tells the block's last thread whether the team's next collective has begun.
template <class Work> INLINE bool for_tiles(const Call& call, u64 epoch, u32 block, u64 count, Work work) {
  __shared__ u64 claimed[2];
  const bool watches = starts_early() && call.counted_in && threadIdx.x + 1 == block_width();
  u64 tickets = 0;
  if (count <= 2 * gridDim.x) {
    for (u64 tile = block; tile < count; tile += gridDim.x) {
      if (watches) tickets = load_relaxed(&call.own_channel()->tickets);
      work(tile);
    }
    return tickets > epoch * WHOLE_LAUNCH;
  }
  u32 turn = 0;
  for (u64 tile = block; tile < count; tile = uniform(claimed[turn]), turn ^= 1) {
    u64 next = threadIdx.x == 0 ? device_fetch_add(&call.own_channel()->tiles[epoch & 1], 1) : 0;
    if (watches) tickets = load_relaxed(&call.own_channel()->tickets);
    work(tile);
    if (threadIdx.x == 0) claimed[turn] = gridDim.x + next;
    // It hands over no data, so the tile's stores may stay in flight.
    __syncthreads();
  }
  return tickets > epoch * WHOLE_LAUNCH;
}

// Keeps the kernel from ending until no member touches this one's buffers any more. All members launch
// the same grid. Only its last block stays, so the blocks need not all be resident at once.
INLINE void exit_barrier(const Call& call, u64 epoch, u32 block, bool has_written_to_peers, bool has_successor = false) {
  block_barrier();
  for (u32 member = threadIdx.x; member < call.size; member += block_width()) {
    u64* at = &call.channel_of(member)->progress[call.rank * gridDim.x + block];
    if (has_written_to_peers) store_release(at, epoch << 8);
    else store_flag(at, epoch << 8);
  }
  // Counting only after the wait below would add a trip to memory, so whoever follows repeats that wait.
  if (threadIdx.x + 1 == block_width()) {
    Turns* turns = call.counted_in;
    if (turns && block == 0) turns->flags = call.own_channel()->progress, turns->flag_count = call.size * gridDim.x, turns->flag_value = epoch << 8;
    retire(call, block, has_successor);
  }
  if (block + 1 != gridDim.x) return;
  Deadline deadline = call.deadline();
  for (u32 i = threadIdx.x; i < call.size * gridDim.x; i += block_width()) {
    while (i / gridDim.x != call.rank && poll(&call.own_channel()->progress[i]) < epoch << 8) {
      if (deadline.is_over()) return give_up_on(call, deadline, epoch, i / gridDim.x);
    }
  }
  acquire_polled();
}
