// A batch of sends and receives.
//
// A receiver tells the sender what it wants. The sender then offers a chunk at a time in its own heap, where the source
// lies or in a buffer, and the receiver copies it from there and says so. A buffer is thus only ever held for a
// receiver that is running, so a few of them serve all pairs and teams.
//
// A message's chunks are dealt out to stripes. A block passes one stripe of every message on its routes, and works
// only with that stripe of the peers. A thread for each route looks for what can be done without waiting, and the whole
// block copies it.

// The words that one member writes to another, for one stripe. Whoever reads one clears it before it answers, so a
// graph can replay, and no two writes to a word are ever under way at once.
struct Mailbox {
  // The envelope of its receive.
  u64 wanted;
  // For two chunks in turn: the offset, plus one, at which it offers the chunk, and that it has taken the chunk.
  u64 full[2], empty[2];
  // These are the owner's: whether it has a receive from that member under way, and a send.
  u64 is_busy[2];
};
static_assert(sizeof(Mailbox) == MAILBOX_BYTES, "the slot has other room");

// A copy for the whole block. If `via` is not zero, the vendor first gets `src` from `pe` to there.
struct Errand { u64 dst, src, via; u32 bytes, pe; };

// A batch's messages on one route, which pass one after another.
struct Run {
  static constexpr u32 NO_BUFFER = ~0u;
  const MessagesArgs& a;
  const u32 stripe;
  // The message under way, and of its chunks in this stripe: how many there are, were offered, and were taken.
  u64 link = 0, address = 0, envelope = 0;
  u32 chunks = 0, offered = 0, taken = 0;
  u32 pe = 0;
  // Those of the even and odd chunks, and where to look for the next.
  u32 even_buffer = NO_BUFFER, odd_buffer = NO_BUFFER, next_buffer = 2 * blockIdx.x;
  u64 peer_base = 0, offer = 0;
  bool is_active, is_wanted = false, has_errand = false, has_failed = false;

  INLINE Run(const MessagesArgs& a, u32 stripe, u32 first, bool is_active) : a(a), stripe(stripe), is_active(is_active) {
    if (!is_active) return;
    load(first), pe = a.members[route() / 2];
    peer_base = ((const u64*)(base() + CONTROL_BASES))[pe];
    if (atomicExch(&own()->is_busy[is_send()], 1ull)) report(ERROR_MESSAGE_OVERLAP);
    else begin(false);
  }

  INLINE u64 base() const { return (u64)a.control; }
  // The team rank, above a bit for a send.
  INLINE u32 route() const { return (u32)link / 2; }
  INLINE bool is_send() const { return route() & 1; }
  INLINE bool is_in_heap() const { return link & 1; }
  INLINE u64 bytes() const { return envelope & ((1ull << ENVELOPE_SIZE_BITS) - 1); }
  INLINE u64 start_of(u32 chunk) const { return ((u64)chunk * a.stripes + stripe) * MESSAGE_CHUNK; }
  INLINE u32 size_of(u32 chunk) const { return least<u64>(MESSAGE_CHUNK, bytes() - start_of(chunk)); }
  INLINE u64 buffer_at(u32 buffer) const { return a.buffers + (u64)buffer * MESSAGE_CHUNK; }
  INLINE Mailbox* mailbox(u64 member) const { return (Mailbox*)(base() + a.mailboxes) + member * a.stripes + stripe; }
  INLINE Mailbox* own() const { return mailbox(route() / 2); }
  // The peer's, at its address in this PE's heap.
  INLINE Mailbox* theirs() const { return mailbox(a.rank); }

  INLINE void report(u64 code, u64 wanted = 0) {
    fail(a.control, code, {{a.slot, route(), envelope, wanted}}, nullptr, 0);
    has_failed = true;
  }

  INLINE void tell(u64* word, u64 value) const {
    u64* mapped = (u64*)(peer_base + ((u64)word - base()));
#if REACHES_UNMAPPED
    system_fence();
    if (peer_base) store_relaxed(mapped, value);
    else anyshmem_vendor_put_value(word, 8, value, pe);
#else
    store_release(mapped, value);
#endif
  }

  // Takes what the peer has written, or gives zero.
  INLINE u64 hear(u64* word) const {
    const u64 value = poll(word);
    if (value) acquire_polled(), store_relaxed(word, 0);
    return value;
  }

  // Tries a few of the `count` buffers from `first` on.
  INLINE u32 claim(u32 first, u32 count) {
#pragma unroll 1
    for (u32 tries = 0; tries < 8; tries++) {
      const u32 buffer = first + next_buffer++ % count;
      if (!atomicExch((u64*)(base() + a.claims) + buffer, 1ull)) return order_accesses(), buffer;
    }
    return NO_BUFFER;
  }

  // Makes `buffer` that of the chunk, and frees the one that was.
  INLINE void hold(u32 chunk, u32 buffer) {
    const u32 last = chunk % 2 ? odd_buffer : even_buffer;
    if (last != NO_BUFFER) store_release((u64*)(base() + a.claims) + last, 0), next_buffer = last;
    odd_buffer = chunk % 2 ? buffer : odd_buffer, even_buffer = chunk % 2 ? even_buffer : buffer;
  }

  INLINE void load(u32 entry) {
    // With two plain loads, a compiler would choose between the addresses, and copy the argument to give it one.
    auto word = [&](u32 at) LARGE_LAMBDA { return a.table ? load_relaxed(a.table + gridDim.x + 3 * entry + at) : a.entries[3 * entry + at]; };
    link = word(0), address = word(1), envelope = word(2);
  }

  // Moves on to the first message that has a chunk in this stripe. An empty one has one in the first.
  INLINE void begin(bool skips) {
    for (; !skips || link >> 32; skips = true) {
      if (skips) load(link >> 32);
      const u32 all = bytes() ? (bytes() + MESSAGE_CHUNK - 1) / MESSAGE_CHUNK : 1;
      if (all <= stripe) continue;
      chunks = (all - stripe - 1) / (u32)a.stripes + 1, offered = taken = 0, is_wanted = false;
      if (!is_send()) tell(&theirs()->wanted, envelope);
      return;
    }
    store_relaxed(&own()->is_busy[is_send()], 0), is_active = false;
  }

  INLINE void count_taken() {
    hold(taken, NO_BUFFER);
    if (++taken == chunks) begin(true);
  }

  // These two say whether anything has happened.
  INLINE bool plan_send(Errand& errand) {
    if (!is_wanted) {
      const u64 wanted = hear(&own()->wanted);
      if (wanted && wanted != envelope) report(ERROR_MESSAGE_MISMATCH, wanted);
      if (!(is_wanted = wanted == envelope)) return false;
    }
    if (taken < offered && hear(&own()->empty[taken % 2])) return count_taken(), true;
    if (offered == chunks || offered == taken + 2) return false;
    const u64 src = address + start_of(offered);
    if (is_in_heap() || !bytes()) return offer = bytes() ? src - base() : 0, has_errand = true;
    const u32 buffer = claim(0, OUTBOUND_BUFFERS);
    if (buffer == NO_BUFFER) return false;
    hold(offered, buffer), offer = buffer_at(buffer);
    errand = {base() + offer, src, 0, size_of(offered), pe};
    return has_errand = true;
  }

  INLINE bool plan_receive(Errand& errand) {
    if (!offer && !(offer = hear(&own()->full[taken % 2]))) return false;
    const u64 dst = address + start_of(taken);
    u64 via = peer_base ? 0 : dst;
    // The vendor reaches only the heap.
    if (!peer_base && !is_in_heap()) {
      const u32 buffer = claim(OUTBOUND_BUFFERS, INBOUND_BUFFERS);
      if (buffer == NO_BUFFER) return false;
      hold(taken, buffer), via = base() + buffer_at(buffer);
    }
    errand = {dst, (peer_base ? peer_base : base()) + offer - 1, via, size_of(taken), pe};
    return has_errand = true;
  }

  // After the barrier that follows the copy.
  INLINE void finish_errand() {
    tell(is_send() ? &theirs()->full[offered % 2] : &theirs()->empty[taken % 2], is_send() ? offer + 1 : 1);
    has_errand = false, offer = 0;
    if (is_send()) offered++;
    else count_taken();
  }
};

INLINE void run_errand(const Errand& errand) {
  u64 src = uniform(errand.src);
  const u64 dst = uniform(errand.dst), bytes = uniform(errand.bytes);
  if (!bytes) return;
#if REACHES_UNMAPPED
  if (const u64 via = uniform(errand.via)) {
    anyshmem_vendor_get((void*)via, (void*)src, bytes, true, uniform(errand.pe));
    // The buffer's last contents may still be in this multiprocessor's cache.
    block_barrier(), order_accesses();
    if ((src = via) == dst) return;
  }
#endif
  copy_bytes(dst, src, bytes, threadIdx.x, block_width());
}

INLINE void pass_messages(const MessagesArgs& a) {
  __shared__ Errand errands[ROUTES_PER_BLOCK];
  if (block_any(has_failed(a.control))) return hold_stream(a.control);
  const u32 groups = ((u32)a.routes + ROUTES_PER_BLOCK - 1) / ROUTES_PER_BLOCK, first = blockIdx.x % groups * ROUTES_PER_BLOCK;
  const u32 routes = least<u32>(ROUTES_PER_BLOCK, a.routes - first);
  Run run(a, blockIdx.x / groups, first + threadIdx.x, threadIdx.x < routes);
  for (Deadline deadline(a.control, a.timeout_offset);;) {
    if (threadIdx.x < routes) errands[threadIdx.x].bytes = 0;
    if (run.is_active && !run.has_failed) {
      if (run.is_send() ? run.plan_send(errands[threadIdx.x]) : run.plan_receive(errands[threadIdx.x])) {
        deadline = Deadline(a.control, a.timeout_offset);
      } else if (deadline.is_over()) {
        if (deadline.verdict == TIMED_OUT) run.report(ERROR_MESSAGE_TIMEOUT);
        run.has_failed = true;
      }
    }
    if (!block_any(run.has_errand || run.has_failed)) {
      if (block_any(run.is_active)) continue;
      return;
    }
    if (block_any(run.has_failed)) return hold_stream(a.control);
#pragma unroll 1
    for (u32 index = 0; index < routes; index++) run_errand(errands[index]);
    block_barrier();
    if (run.has_errand) run.finish_errand();
  }
}

// It follows a barrier, after which no thread reads an entry.
INLINE void return_table(const MessagesArgs& a) {
  if (a.table && threadIdx.x == 0) store_relaxed(a.table + blockIdx.x, 1);
}
