// How the members of a team meet inside a direct collective.
//
// Every collective begins with each member sending its signature to every other, whatever the
// algorithm. That tells them that it has arrived, shows a mismatch, and keeps any member from getting
// two collectives ahead, so two buffers that take turns are enough.
//
// A grid that waited for a late member could starve the very kernel that the member waits for. So after a
// while the first few blocks, the *keepers*, dismiss the others, and later do their shares for them.

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
// From Hopper on, a collective may be started while the kernel before it still runs. Until
// `await_previous_kernel` it only takes its ticket and looks for a failure: a collective admits the next
// kernel only after it has taken its own, and a wait admits none before it has ended.
INLINE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INLINE void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
#else
INLINE void await_previous_kernel() {}
INLINE void admit_next_kernel() {}
#endif

// Stores a flag that vouches only for earlier kernels, or for loads whose values have been used.
// On CUDA both are complete for the whole system already, and a release would cost a microsecond.
INLINE void store_flag(u64* at, u64 word) {
#ifdef __CUDA_ARCH__
  store_relaxed(at, word);
#else
  store_release(at, word);
#endif
}

// One per team, in symmetric memory. Epochs live here, not in arguments, so that a graph can replay.
struct Channel {
  alignas(128) u64 tickets;
  // By the epoch's parity: how many tiles the blocks have claimed.
  alignas(128) u64 tiles[2];
  // By the epoch's parity and the sender; each word has the epoch in its top 16 bits.
  alignas(128) u64 headers[2][MAX_MEMBERS * SIGNATURE_WORDS];
  // The epoch that each block of each member has finished.
  alignas(128) u64 done[MAX_MEMBERS * MAX_BLOCKS];
  // A keeper's word is the last epoch in which it dismissed its followers. A follower's is twice the last
  // epoch in which it left, or one more once its keeper no longer lets it.
  alignas(128) u64 leaves[MAX_BLOCKS];
};
static_assert(sizeof(Channel) <= CHANNEL_BYTES, "the slot has too little room");

// Mirrors `CollectiveArgs` in `args.rs`. Memory is named by heap offset.
struct Call {
  u64 channel, inbox, inbox_lines, slot, rank, size;
  u64 kind, op, root, dst, src, piece, in_place, is_shared_out, tile, keepers, linger;
  u64 send_counts, recv_counts, width, src_capacity, dst_capacity;
  u64 signature[SIGNATURE_WORDS];
  Turn turn;
  u64 own_base;
  u64 bases[MAX_MEMBERS];

  INLINE Control* control() const { return (Control*)own_base; }
  INLINE Channel* own_channel() const { return (Channel*)(own_base + channel); }
  INLINE Channel* channel_of(u32 member) const { return (Channel*)(bases[member] + channel); }
  // Counting from this member, so that not all of them queue at one peer.
  INLINE u32 after(u32 steps) const { return rank + steps < size ? rank + steps : rank + steps - size; }
};

INLINE void time_out(const Call& call, u64 epoch, u32 member) {
  fail(call.control(), REPORT_TEAM_TIMEOUT, {{call.slot, epoch, member}}, call.own_channel()->headers[epoch & 1],
       call.size * SIGNATURE_WORDS);
}

INLINE void announce(const Call& call, u64 epoch) {
  if (blockIdx.x != 0) return;
  for (u32 i = threadIdx.x; i < call.size * SIGNATURE_WORDS; i += blockDim.x) {
    u32 word = i % SIGNATURE_WORDS;
    u64* at = &call.channel_of(i / SIGNATURE_WORDS)->headers[epoch & 1][call.rank * SIGNATURE_WORDS + word];
    store_flag(at, epoch << 48 | call.signature[word]);
  }
  if (threadIdx.x == 0) call.own_channel()->tiles[~epoch & 1] = 0;
}

enum Meeting { MET, MET_WITHOUT_FOLLOWERS, DISMISSED, FAILED };

// Waits until every member has arrived with the same signature. The whole block gets one answer.
INLINE Meeting await_members(const Call& call, u64 epoch, bool has_failed_here) {
  Channel* channel = call.own_channel();
  const u64* headers = channel->headers[epoch & 1];
  const u32 words = call.size * SIGNATURE_WORDS;
  const bool is_keeper = blockIdx.x < call.keepers;
  Patience patience(call.control());
  u64 since = 0;
  auto has_lingered = [&] {
    if (!is_keeper) return load_relaxed(&channel->leaves[blockIdx.x % (u32)call.keepers]) == epoch;
    if (!since) since = now();
    return now() - since > call.linger;
  };
  for (bool lingers = true;; lingers = false) {
    bool absent = false, differs = has_failed_here, is_restless = false;
    for (u32 i = threadIdx.x; i < words && !absent; i += blockDim.x) {
      const u64 expected = epoch << 48 | call.signature[i % SIGNATURE_WORDS];
      u64 difference;
      do {
        difference = load_acquire(headers + i) ^ expected;
        absent = difference >> 48;
      } while (absent && !patience.is_over() && !(is_restless = lingers && patience.polls % 64 == 0 && has_lingered()));
      differs |= difference != 0;
      if (absent && !is_restless && patience.verdict == TIMED_OUT) time_out(call, epoch, i / SIGNATURE_WORDS);
    }
    if (!__syncthreads_or(differs)) {
      // Not sooner: the next kernel's blocks would crowd out other streams for as long as this one waits.
      admit_next_kernel();
      return is_keeper && !lingers ? MET_WITHOUT_FOLLOWERS : MET;
    }
    if (!__syncthreads_or(is_restless)) {
      if (!__syncthreads_or(absent) && threadIdx.x == 0) fail(call.control(), REPORT_MISMATCH, {{call.slot}}, headers, words);
      return FAILED;
    }
    u64* own_word = &channel->leaves[blockIdx.x];
    if (is_keeper) store_relaxed(own_word, epoch);
    else if (__syncthreads_or(threadIdx.x == 0 && atomicMax(own_word, 2 * epoch) < 2 * epoch)) return DISMISSED;
  }
}

// The next of a keeper's followers after `block` that has left, or a number beyond the grid. Those that it
// passes over can no longer leave, so it never has to wait for one that has yet to start.
INLINE u32 next_orphan(const Call& call, u64 epoch, u32 block) {
  u64* leaves = call.own_channel()->leaves;
  do block += call.keepers;
  while (block < gridDim.x && !__syncthreads_or(threadIdx.x == 0 && atomicMax(leaves + block, 2 * epoch + 1) == 2 * epoch));
  return block;
}

// What every direct collective does. `first_loads` runs as early as it may, so that its trip to memory
// overlaps the one for the ticket. `send(epoch)` runs before the meeting. `work(epoch, block)` does a
// block's share after it, and says whether it could.
template <class Loads, class Send, class Work> INLINE void collective(const Call& call, Loads first_loads, Send send, Work work) {
  __shared__ u64 shared_epoch;
  if (threadIdx.x == 0) {
    // All blocks of one launch see the same number of whole launches.
    u64 ticket = atomicAdd(&call.own_channel()->tickets, share_of(blockIdx.x));
    shared_epoch = has_failed(call.control()) ? 0 : ticket / WHOLE_LAUNCH + 1;
  }
  // Of all threads, the last has the least to do before the meeting.
  const bool opens = call.turn.opens && blockIdx.x == 0 && threadIdx.x + 1 == blockDim.x;
  const u64 begun = opens ? call.turn.open() : 0;
  await_previous_kernel();
  const u64 ended = opens ? load_relaxed(&call.turn.turns->ended) : 0;
  first_loads();
  __syncthreads();

  const u64 epoch = shared_epoch;
  Meeting meeting = FAILED;
  if (epoch) {
    send(epoch);
    if (begun != ended) call.turn.report_overlap(call.control());
    meeting = await_members(call, epoch, begun != ended);
  }
  if (meeting == DISMISSED) return;
  for (u32 block = blockIdx.x; meeting != FAILED && !__syncthreads_or(!work(epoch, block));) {
    if (threadIdx.x == 0) call.turn.close(block);
    if (meeting == MET || (block = next_orphan(call, epoch, block)) >= gridDim.x) return;
  }
  if (threadIdx.x == 0) hold_stream(call.control());
}

// Calls `work` with a block's share of `count` tiles. Multiprocessors differ in how fast they reach
// memory, so after its first tile a block claims whichever is next.
template <class Work> INLINE void for_tiles(const Call& call, u64 epoch, u32 block, u64 count, Work work) {
  __shared__ u64 claimed[2];
  if (count <= 2 * gridDim.x) {
    for (u64 tile = block; tile < count; tile += gridDim.x) work(tile);
    return;
  }
  u32 turn = 0;
  for (u64 tile = block; tile < count; tile = claimed[turn], turn ^= 1) {
    u64 next = threadIdx.x == 0 ? atomicAdd(&call.own_channel()->tiles[epoch & 1], 1ull) : 0;
    work(tile);
    if (threadIdx.x == 0) claimed[turn] = gridDim.x + next;
    __syncthreads();
  }
}

// Keeps the kernel from ending until no member touches this one's buffers any more. All members launch
// the same grid. Only its last block stays, so the blocks need not all be resident at once.
INLINE bool leave(const Call& call, u64 epoch, u32 block, bool has_written_to_peers) {
  __syncthreads();
  for (u32 member = threadIdx.x; member < call.size; member += blockDim.x) {
    u64* at = &call.channel_of(member)->done[call.rank * gridDim.x + block];
    if (has_written_to_peers) store_release(at, epoch);
    else store_flag(at, epoch);
  }
  if (block + 1 != gridDim.x) return true;
  Patience patience(call.control());
  for (u32 i = threadIdx.x; i < call.size * gridDim.x; i += blockDim.x) {
    while (i / gridDim.x != call.rank && load_acquire(&call.own_channel()->done[i]) < epoch) {
      if (!patience.is_over()) continue;
      if (patience.verdict == TIMED_OUT) time_out(call, epoch, i / gridDim.x);
      return false;
    }
  }
  return true;
}
