// The handshake with which every direct collective begins.
//
// Each member sends its signature to every other, whatever the algorithm. That shows a mismatch, and keeps
// any member from getting two collectives ahead, so two buffers that take turns are enough.
//
// A *late* signature is sent once the stream's earlier kernels have ended, and so vouches for the member's
// buffers. Where data from every member says as much, it is sent *early*, while those kernels still run.
// Between back-to-back collectives the handshake then costs no time.
//
// A grid that waited for a late member could starve the very kernel that the member waits for. So after a
// while the first few blocks, the *keepers*, dismiss the others, and later do their shares for them.
//
// A collective may be started while the kernel before it still runs. Until `await_previous_kernel` it touches only
// the team's channel: a collective admits the next kernel only after its own handshake, and a wait admits none
// before it has ended.

// One per team, in symmetric memory. Epochs live here, not in arguments, so that a graph can replay.
struct Channel {
  // By the epoch's parity and the sender; each word has the epoch in its top 16 bits. The host reads them too.
  alignas(128) u64 headers[2][MAX_MEMBERS * SIGNATURE_WORDS];
  // In whole launches: the blocks that have begun, and those that no longer mind if the next collective does.
  alignas(128) u64 tickets;
  alignas(128) u64 retired;
  // By the epoch's parity: how many tiles the blocks have claimed.
  alignas(128) u64 tiles[2];
  // A keeper's word is the last epoch in which it dismissed its followers. A follower's is twice the last
  // epoch in which it left, or one more once its keeper no longer lets it.
  alignas(128) u64 leaves[MAX_BLOCKS];
  // This member's in an all-to-all-v on any memory.
  alignas(128) u64 capacities[2], counts[MAX_MEMBERS], expected[MAX_MEMBERS];
  // How far each block of each member has come: the epoch, above 8 bits that count its steps. A short channel ends in it.
  alignas(128) u64 progress[MAX_MEMBERS * MAX_BLOCKS];
  // What the blocks that share the rows of a norm tell each other: two values for each chunk.
  alignas(128) Pair chunks[2][NORM_SHARED_CHUNKS];
};
static_assert(sizeof(Channel) - sizeof(Channel::progress) - sizeof(Channel::chunks) <= CHANNEL_HEAD, "a short channel has too little room");
static_assert(sizeof(Channel) <= CHANNEL_BYTES, "the slot has too little room");

// The team's timeout is the word before its channel, which lies at that heap offset.
INLINE Deadline team_deadline(Control* control, u32 channel) { return Deadline(control, channel - 8); }

struct Call : CallArgs {
#if TEAM_SIZE
  // It hides the field, in a kernel that is made for teams of one size.
  static constexpr u32 size = TEAM_SIZE;
#endif
  INLINE Control* control() const { return (Control*)own_base; }
  INLINE Deadline deadline() const { return team_deadline(control(), channel); }
  INLINE Channel* own_channel() const { return (Channel*)(own_base + channel); }
  INLINE Channel* channel_of(u32 member) const { return (Channel*)(bases[member] + channel); }
  // A member's copy of a symmetric address.
  INLINE u64 on(u32 member, u64 address) const { return bases[member] + (address - own_base); }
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

// Ends a block's share. One thread calls this, after a barrier that follows the work.
//
// A collective that `has_successor` on its stream is not the last that another stream waits for. The successor's
// count follows this kernel's end, so this one's needs no fence, which takes long while stores are in flight.
INLINE void retire(const Call& call, u32 block, bool has_successor = false) {
  device_add(&call.own_channel()->retired, share_of(block));
  if (!call.counted_in) return;
  if (has_successor) device_add(&call.counted_in->counted, share_of(block));
  else device_add_release(&call.counted_in->counted, share_of(block));
}

// For a block that will not do its share. Whoever waits for the count must not wait for ever.
INLINE void abandon_turn(const Call& call) {
  if (threadIdx.x != 0) return;
  if (call.counted_in) atomicMax(&call.counted_in->counted, 1ull << 62);
  hold_stream(call.control());
}

// A handshake that succeeds gives any of the first two. Members are MIXED if their memory differs.
enum Outcome { WITHOUT_FOLLOWERS = 1, MIXED = 2, DISMISSED = 4, FAILED = 8 };

// Goes on with a handshake that did not succeed at once. Each of the first `words` threads expects a word,
// apart from the `free` bits.
COLD_CALLER u32 await_late_members(Control* control, Channel* channel, u64 epoch, u64 expected, u64 free, u32 words, u32 slot, u32 keepers, u64 linger) {
  const u64* headers = channel->headers[epoch & 1];
  if (block_any(load_relaxed(&channel->retired) / WHOLE_LAUNCH + 1 != epoch)) {
    if (threadIdx.x == 0) report_overlap(control, slot);
    return FAILED;
  }
  const bool is_keeper = blockIdx.x < keepers;
  const u64 until = now() + linger;
  auto has_lingered = [&] { return is_keeper ? now() > until : load_relaxed(&channel->leaves[blockIdx.x % keepers]) == epoch; };
  Deadline deadline = team_deadline(control, (u64)channel - (u64)control);
  for (bool lingers = true;; lingers = false) {
    u64 difference = 0;
    bool is_restless = false;
    while (threadIdx.x < words && (difference = poll(headers + threadIdx.x) ^ expected) >> 48) {
      if (deadline.is_over() || (is_restless = lingers && deadline.polls % 16 == 0 && has_lingered())) break;
    }
    acquire_polled();
    if (!block_any((difference & ~free) != 0)) return (is_keeper && !lingers ? WITHOUT_FOLLOWERS : 0) | (block_any(difference != 0) ? MIXED : 0);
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

// One thread's part of the handshake. A block has a thread for each word of each member, and one more,
// which sees by the same load whether the last collective has retired.
template <bool VOUCHES_FOR_BUFFERS> struct Handshake {
  static_assert(MAX_MEMBERS * SIGNATURE_WORDS < THREADS, "a block is too small");
  const u32 words;
  const bool has_word;
  u64 *to, *from, expected, found = 0;

  // What needs no epoch is done while the ticket is on its way.
  INLINE explicit Handshake(const Call& call) : words(call.size * SIGNATURE_WORDS), has_word(threadIdx.x < words) {
    const u32 member = has_word ? threadIdx.x / SIGNATURE_WORDS : 0, word = threadIdx.x % SIGNATURE_WORDS;
    to = &call.channel_of(member)->headers[0][call.rank * SIGNATURE_WORDS + word];
    from = has_word ? &call.own_channel()->headers[0][threadIdx.x] : &call.own_channel()->retired;
    expected = call.signature[word];
    settle(to), settle(from), settle(expected);
  }

  INLINE void begin(u64 epoch) {
    const u32 parity = has_word && epoch % 2 ? MAX_MEMBERS * SIGNATURE_WORDS : 0;
    to += parity, from += parity;
    expected = has_word ? epoch << 48 | expected : (epoch - 1) * WHOLE_LAUNCH;
    found = expected;
  }

  INLINE void announce() const {
    if (blockIdx.x == 0 && has_word) store_flag(to, expected);
  }

  INLINE void look() {
    if (threadIdx.x <= words) found = VOUCHES_FOR_BUFFERS ? poll(from) : load_relaxed(from);
  }

  // After a first look, waits until every member has arrived with the same signature. The whole block gets one
  // `Outcome`.
  INLINE u32 finish(const Call& call, u64 epoch) {
    constexpr u32 PROMPT_POLLS = 64;
#pragma unroll 1
    for (u32 polls = 0; (found ^ expected) >> 48 && polls < PROMPT_POLLS; polls++) look();
    if (VOUCHES_FOR_BUFFERS && threadIdx.x <= words) acquire_polled();
    // Not sooner: the next kernel's blocks would crowd out other streams for as long as this one waits.
    if (__builtin_expect(!block_any((found ^ expected) >= (has_word ? 1 : WHOLE_LAUNCH)), 1)) return admit_next_kernel(), 0;
    const u64 free = call.mixes && (PLACEMENT_WORDS >> threadIdx.x % SIGNATURE_WORDS & 1) ? ~0ull >> 16 : 0;
    return await_late_members(call.control(), call.own_channel(), epoch, expected, free, words, call.slot, call.keepers, call.linger);
  }
};

// The next of a keeper's followers after `block` that has left, or a number beyond the grid. Those that it
// passes over can no longer leave, so it never has to wait for one that has yet to start.
COLD u32 next_orphan(Channel* channel, u64 epoch, u32 block, u32 keepers) {
  auto has_left = [&] {
    if (atomicMax(channel->leaves + block, 2 * epoch + 1) != 2 * epoch) return false;
    // For the next stage to find.
    return store_relaxed(channel->leaves + block, 2 * epoch), true;
  };
  do block += keepers;
  while (block < gridDim.x && !block_any(threadIdx.x == 0 && has_left()));
  return block;
}

// One call of a collective's `work`.
struct Job {
  u64 epoch;
  // Whose share to do.
  u32 block;
  // Whether the peers' own buffers may be used.
  bool is_zero_copy;
  // A share has several stages if it waits for other blocks' earlier ones. A keeper does each for all of its own.
  u32 first_stage, last_stage;
};

// What every direct collective does. `first_loads` runs as early as it may, and `send(epoch)` before the
// handshake. `work(job)` does a block's share after it, and retires that.
template <bool PUSHES, u32 STAGES = 1, class Loads, class Send, class Work>
INLINE void collective(const Call& call, Loads first_loads, Send send, Work work) {
  __shared__ u64 shared_epoch;
  const u64 share = share_of(blockIdx.x);
  const u64 ticket = threadIdx.x == 0 ? device_fetch_add(&call.own_channel()->tickets, share) : 0;
  const u64 culprit = threadIdx.x == 0 ? load_relaxed(&call.control()->culprit) : 0;
  Handshake<!PUSHES> handshake(call);
  // All blocks of one launch see the same number of whole launches, unless another's came between them.
  if (threadIdx.x == 0) shared_epoch = culprit || ticket % WHOLE_LAUNCH + share > WHOLE_LAUNCH ? 0 : ticket / WHOLE_LAUNCH + 1;
  block_barrier();
  const u64 epoch = uniform(shared_epoch);
  const bool is_early = PUSHES && call.is_early;
  handshake.begin(epoch);
  if (is_early && epoch) handshake.announce();
  await_previous_kernel();
  first_loads();
  if (__builtin_expect(!epoch, 0)) {
    if (threadIdx.x == 0) report_overlap(call.control(), call.slot);
    return abandon_turn(call);
  }
  if (!is_early) handshake.announce();
  handshake.look();
  send(epoch);
  const u32 outcome = uniform(handshake.finish(call, epoch));
  if (outcome == FAILED) return abandon_turn(call);
  if (outcome == DISMISSED) return;
  admit_next_kernel();
  if (grid_thread() == 0) call.own_channel()->tiles[~epoch & 1] = 0;
  const bool has_orphans = outcome & WITHOUT_FOLLOWERS;
  for (u32 block = blockIdx.x, stage = 0;;) {
    work(Job{epoch, block, call.is_symmetric && !(outcome & MIXED), stage, has_orphans ? stage : STAGES - 1});
    if (__builtin_expect(!has_orphans, 1)) return;
    if ((block = uniform(next_orphan(call.own_channel(), epoch, block, call.keepers))) < gridDim.x) continue;
    if (STAGES == 1 || ++stage == STAGES) return;
    block = blockIdx.x;
  }
}
