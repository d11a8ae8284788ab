// The handshake with which every direct collective begins.
//
// Each member sends its signature to every other, whatever the algorithm.
// That tells them that it has arrived, shows a mismatch, and keeps any member from getting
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
  // By the epoch's parity and the sender; each word has the epoch in its top 16 bits. The host reads them too.
  alignas(128) u64 headers[2][MAX_MEMBERS * SIGNATURE_WORDS];
  // In whole launches: the blocks that have begun, and those that no longer mind if the next collective does.
  alignas(128) u64 tickets;
  alignas(128) u64 retired;
  // By the epoch's parity: how many tiles the blocks have claimed.
  alignas(128) u64 tiles[2];
  // The epoch that each block of each member has finished.
  alignas(128) u64 done[MAX_MEMBERS * MAX_BLOCKS];
  // A keeper's word is the last epoch in which it dismissed its followers. A follower's is twice the last
  // epoch in which it left, or one more once its keeper no longer lets it.
  alignas(128) u64 leaves[MAX_BLOCKS];
};
static_assert(sizeof(Channel) <= CHANNEL_BYTES, "the slot has too little room");

struct Call : CallArgs {
  INLINE Control* control() const { return (Control*)own_base; }
  INLINE Channel* own_channel() const { return (Channel*)(own_base + channel); }
  INLINE Channel* channel_of(u32 member) const { return (Channel*)(bases[member] + channel); }
  // Counting from this member, so that not all of them queue at one peer.
  INLINE u32 after(u32 steps) const { return rank + steps < size ? rank + steps : rank + steps - size; }
};

// For a thread whose deadline for a member has passed.
COLD_CALLER void give_up_on(Control* control, Verdict verdict, Details slot_epoch_member, const u64* headers, u32 words) {
  if (verdict == TIMED_OUT) fail(control, ERROR_TEAM_TIMEOUT, slot_epoch_member, headers, words);
  hold_stream(control);
}

INLINE void give_up_on(const Call& call, const Deadline& deadline, u64 epoch, u32 member) {
  const u64* headers = call.own_channel()->headers[epoch & 1];
  give_up_on(call.control(), deadline.verdict, {{call.slot, epoch, member}}, headers, call.size * SIGNATURE_WORDS);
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

// Never zero, which is what an inbox holds when it is cleared.
INLINE u64 tag_of(u64 epoch) { return (epoch | 1ull << 31) << 32; }

INLINE Pair* inbox_of(const Call& call, u64 base, u64 epoch, u32 sender) {
  return (Pair*)(base + call.inbox) + ((epoch & 1) * call.size + sender) * call.inbox_lines;
}

// Tags repeat after 2^31 epochs, so a line that no message has reached since must not keep its old one.
// Each collective, whatever its algorithm, clears one line of every inbox, unless that sender is using it.
INLINE void sweep(const Call& call, u64 epoch, u32 lines_in_use) {
  u32 line = (u32)(epoch >> 1) & ((u32)call.inbox_lines - 1);
  if (blockIdx.x != 0) return;
  for (u32 member = threadIdx.x; member < call.size; member += blockDim.x) {
    bool is_in_use = line < lines_in_use && (call.kind != KIND_BROADCAST || member == call.root);
    if (!is_in_use) store_relaxed(inbox_of(call, call.own_base, epoch, member) + line, {0, 0});
  }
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

enum Handshake { ARRIVED, ARRIVED_WITHOUT_FOLLOWERS, DISMISSED, FAILED };

// Goes on with a handshake that did not succeed at once. Each of the first `words` threads expects a word.
COLD_CALLER Handshake await_late_members(Control* control, Channel* channel, u64 epoch, u64 expected, u32 words, u32 slot, u32 keepers, u64 linger) {
  const u64* headers = channel->headers[epoch & 1];
  if (block_any(load_relaxed(&channel->retired) / WHOLE_LAUNCH + 1 != epoch)) {
    if (threadIdx.x == 0) report_overlap(control, slot);
    return FAILED;
  }
  const bool is_keeper = blockIdx.x < keepers;
  const u64 until = now() + linger;
  auto has_lingered = [&] { return is_keeper ? now() > until : load_relaxed(&channel->leaves[blockIdx.x % keepers]) == epoch; };
  Deadline deadline(control);
  for (bool lingers = true;; lingers = false) {
    u64 difference = 0;
    bool is_restless = false;
    while (threadIdx.x < words && (difference = poll(headers + threadIdx.x) ^ expected) >> 48) {
      if (deadline.is_over() || (is_restless = lingers && deadline.polls % 16 == 0 && has_lingered())) break;
    }
    acquire_polled();
    if (!block_any(difference != 0)) return is_keeper && !lingers ? ARRIVED_WITHOUT_FOLLOWERS : ARRIVED;
    const bool is_absent = difference >> 48;
    if (!block_any(is_restless)) {
      if (!block_any(is_absent) && threadIdx.x == 0) fail(control, ERROR_MISMATCH, {{slot}}, headers, words);
      if (is_absent) give_up_on(control, deadline.verdict, {{slot, epoch, threadIdx.x / SIGNATURE_WORDS}}, headers, words);
      return FAILED;
    }
    u64* own_word = &channel->leaves[blockIdx.x];
    if (is_keeper) store_relaxed(own_word, epoch);
    else if (block_any(threadIdx.x == 0 && atomicMax(own_word, 2 * epoch) < 2 * epoch)) return DISMISSED;
  }
}

// Waits until every member has arrived with the same signature. The whole block gets one answer. It has a
// thread for each word, and one more, which sees by the same load whether the last collective has retired.
INLINE Handshake await_members(const Call& call, u64 epoch) {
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
  if (__builtin_expect(!block_any(difference >= (reads_header ? 1 : WHOLE_LAUNCH)), 1)) return admit_next_kernel(), ARRIVED;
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
// overlaps the one for the ticket. `send(epoch)` runs before the handshake. `work(epoch, block)` does a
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
  const Handshake handshake = await_members(call, epoch);
  if (handshake == FAILED) return abandon_turn(call);
  if (handshake == DISMISSED) return;
  admit_next_kernel();
  for (u32 block = blockIdx.x; block < gridDim.x; block = next_orphan(call.own_channel(), epoch, block, call.keepers)) {
    work(epoch, block);
    if (__builtin_expect(handshake == ARRIVED, 1)) return;
  }
}
