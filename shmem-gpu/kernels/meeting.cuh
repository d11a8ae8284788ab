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

// One per team, in symmetric memory. Epochs live here, not in arguments, so that a graph can replay.
struct Channel {
  // In whole launches: the blocks that have begun, and those that no longer mind if the next collective does.
  alignas(128) u64 tickets;
  alignas(128) u64 retired;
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

// Mirrors `CollectiveArgs` in `args.rs`. Memory is named by heap offset. Each 64 bytes that a kernel reads
// of this cost it a cache miss, so what few need comes last.
struct Call {
  u64 channel, inbox, inbox_lines, rank, size, kind;
  u64 op, root, dst, src, piece, in_place, is_shared_out, tile;
  // If it is a whole turn outside a graph.
  Turns* counted_in;
  u64 own_base;
  u64 signature[SIGNATURE_WORDS];
  u64 bases[MAX_MEMBERS];
  u64 slot, keepers, linger;
  u64 send_counts, recv_counts, width, src_capacity, dst_capacity;

  INLINE Control* control() const { return (Control*)own_base; }
  INLINE Channel* own_channel() const { return (Channel*)(own_base + channel); }
  INLINE Channel* channel_of(u32 member) const { return (Channel*)(bases[member] + channel); }
  // Counting from this member, so that not all of them queue at one peer.
  INLINE u32 after(u32 steps) const { return rank + steps < size ? rank + steps : rank + steps - size; }
};

// For a thread whose patience with a member is over.
COLD_CALLER void give_up_on(Control* control, Verdict verdict, Details slot_epoch_member, const u64* headers, u32 words) {
  if (verdict == TIMED_OUT) fail(control, REPORT_TEAM_TIMEOUT, slot_epoch_member, headers, words);
  hold_stream(control);
}

INLINE void give_up_on(const Call& call, const Patience& patience, u64 epoch, u32 member) {
  const u64* headers = call.own_channel()->headers[epoch & 1];
  give_up_on(call.control(), patience.verdict, {{call.slot, epoch, member}}, headers, call.size * SIGNATURE_WORDS);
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

// Called once for each block's share, by a whole block.
INLINE void retire(const Call& call, u32 block) {
  if (threadIdx.x == 0) device_add(&call.own_channel()->retired, share_of(block));
}

// One thread calls this for each block's share, after a barrier that follows the work.
INLINE void count_turn(const Call& call, u32 block) { device_add_release(&call.counted_in->counted, share_of(block)); }

// For a block that will not do its share. Whoever waits for the count must not wait for ever.
INLINE void abandon_turn(const Call& call) {
  if (threadIdx.x != 0) return;
  if (call.counted_in) atomicMax(&call.counted_in->counted, 1ull << 62);
  hold_stream(call.control());
}

enum Meeting { MET, MET_WITHOUT_FOLLOWERS, DISMISSED, FAILED };

// Goes on with a meeting that did not succeed at once. Each of the first `words` threads expects a word.
COLD_CALLER Meeting await_late_members(Control* control, Channel* channel, u64 epoch, u64 expected, u32 words, u32 slot, u32 keepers, u64 linger) {
  const u64* headers = channel->headers[epoch & 1];
  if (block_any(load_relaxed(&channel->retired) / WHOLE_LAUNCH + 1 != epoch)) {
    if (threadIdx.x == 0) report_overlap(control, slot);
    return FAILED;
  }
  const bool is_keeper = blockIdx.x < keepers;
  const u64 until = now() + linger;
  auto has_lingered = [&] { return is_keeper ? now() > until : load_relaxed(&channel->leaves[blockIdx.x % keepers]) == epoch; };
  Patience patience(control);
  for (bool lingers = true;; lingers = false) {
    u64 difference = 0;
    bool is_restless = false;
    while (threadIdx.x < words && (difference = poll(headers + threadIdx.x) ^ expected) >> 48) {
      if (patience.is_over() || (is_restless = lingers && patience.polls % 16 == 0 && has_lingered())) break;
    }
    acquire_polled();
    if (!block_any(difference != 0)) return is_keeper && !lingers ? MET_WITHOUT_FOLLOWERS : MET;
    const bool is_absent = difference >> 48;
    if (!block_any(is_restless)) {
      if (!block_any(is_absent) && threadIdx.x == 0) fail(control, REPORT_MISMATCH, {{slot}}, headers, words);
      if (is_absent) give_up_on(control, patience.verdict, {{slot, epoch, threadIdx.x / SIGNATURE_WORDS}}, headers, words);
      return FAILED;
    }
    u64* own_word = &channel->leaves[blockIdx.x];
    if (is_keeper) store_relaxed(own_word, epoch);
    else if (block_any(threadIdx.x == 0 && atomicMax(own_word, 2 * epoch) < 2 * epoch)) return DISMISSED;
  }
}

// Waits until every member has arrived with the same signature. The whole block gets one answer. It has a
// thread for each word, and one more, which sees by the same load whether the last collective has retired.
INLINE Meeting await_members(const Call& call, u64 epoch) {
  static_assert(MAX_MEMBERS * SIGNATURE_WORDS < THREADS, "a block is too small");
  constexpr u32 PROMPT_POLLS = 64;
  Channel* channel = call.own_channel();
  const u32 words = call.size * SIGNATURE_WORDS;
  const bool reads_header = threadIdx.x < words;
  const u64* at = reads_header ? &channel->headers[epoch & 1][threadIdx.x] : &channel->retired;
  const u64 expected = reads_header ? epoch << 48 | call.signature[threadIdx.x % SIGNATURE_WORDS] : (epoch - 1) * WHOLE_LAUNCH;
  u64 difference = 0;
  auto has_word = [&] { return threadIdx.x > words || !((difference = poll(at) ^ expected) >> 48); };
  for (u32 polls = 1; !has_word() && polls < PROMPT_POLLS;) polls++;
  if (threadIdx.x <= words) acquire_polled();
  // Not sooner: the next kernel's blocks would crowd out other streams for as long as this one waits.
  if (__builtin_expect(!block_any(difference >= (reads_header ? 1 : WHOLE_LAUNCH)), 1)) return admit_next_kernel(), MET;
  return await_late_members(call.control(), channel, epoch, expected, words, call.slot, call.keepers, call.linger);
}

// The next of a keeper's followers after `block` that has left, or a number beyond the grid. Those that it
// passes over can no longer leave, so it never has to wait for one that has yet to start.
COLD u32 next_orphan(Channel* channel, u64 epoch, u32 block, u32 keepers) {
  do block += keepers;
  while (block < gridDim.x && !block_any(threadIdx.x == 0 && atomicMax(channel->leaves + block, 2 * epoch + 1) == 2 * epoch));
  return block;
}

// What every direct collective does. `first_loads` runs as early as it may, so that its trip to memory
// overlaps the one for the ticket. `send(epoch)` runs before the meeting. `work(epoch, block)` does a
// block's share after it, and retires and counts that.
template <class Loads, class Send, class Work> INLINE void collective(const Call& call, Loads first_loads, Send send, Work work) {
  __shared__ u64 shared_epoch;
  if (threadIdx.x == 0) {
    // All blocks of one launch see the same number of whole launches, unless another's came between them.
    const u64 share = share_of(blockIdx.x), ticket = device_fetch_add(&call.own_channel()->tickets, share);
    const bool is_over = has_failed(call.control()), is_mixed = ticket % WHOLE_LAUNCH + share > WHOLE_LAUNCH;
    shared_epoch = is_over || is_mixed ? 0 : ticket / WHOLE_LAUNCH + 1;
  }
  await_previous_kernel();
  first_loads();
  block_barrier();

  const u64 epoch = shared_epoch;
  if (__builtin_expect(!epoch, 0)) {
    if (threadIdx.x == 0) report_overlap(call.control(), call.slot);
    return abandon_turn(call);
  }
  send(epoch);
  const Meeting meeting = await_members(call, epoch);
  if (meeting == FAILED) return abandon_turn(call);
  if (meeting == DISMISSED) return;
  admit_next_kernel();
  for (u32 block = blockIdx.x; block < gridDim.x; block = next_orphan(call.own_channel(), epoch, block, call.keepers)) {
    work(epoch, block);
    if (__builtin_expect(meeting == MET, 1)) return;
  }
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
    u64 next = threadIdx.x == 0 ? device_fetch_add(&call.own_channel()->tiles[epoch & 1], 1) : 0;
    work(tile);
    if (threadIdx.x == 0) claimed[turn] = gridDim.x + next;
    // It hands over no data, so the tile's stores may stay in flight.
    __syncthreads();
  }
}

// Keeps the kernel from ending until no member touches this one's buffers any more. All members launch
// the same grid. Only its last block stays, so the blocks need not all be resident at once.
INLINE void leave(const Call& call, u64 epoch, u32 block, bool has_written_to_peers) {
  block_barrier();
  for (u32 member = threadIdx.x; member < call.size; member += blockDim.x) {
    u64* at = &call.channel_of(member)->done[call.rank * gridDim.x + block];
    if (has_written_to_peers) store_release(at, epoch);
    else store_flag(at, epoch);
  }
  retire(call, block);
  // Counting only after the wait below would add a trip to memory, so whoever follows repeats that wait.
  if (call.counted_in && threadIdx.x + 1 == blockDim.x) {
    if (block == 0) call.counted_in->last_flags = {call.own_channel()->done, call.size * gridDim.x, epoch};
    count_turn(call, block);
  }
  if (block + 1 != gridDim.x) return;
  Patience patience(call.control());
  for (u32 i = threadIdx.x; i < call.size * gridDim.x; i += blockDim.x) {
    while (i / gridDim.x != call.rank && poll(&call.own_channel()->done[i]) < epoch) {
      if (patience.is_over()) return give_up_on(call, patience, epoch, i / gridDim.x);
    }
  }
  acquire_polled();
}
