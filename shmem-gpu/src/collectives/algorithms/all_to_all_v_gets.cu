// An all-to-all-v is three kernels. Each member lays out what it sends; after a handshake, it gets the place
// of its own part from each other member, and then the parts themselves. Sizes are in elements.
struct Part { u64 send_start, send_count, their_start, count, own_start, offered, taken, expected; };
static_assert(sizeof(Part) <= WORK_PER_MEMBER, "a small slot has too little room");

// Sizes that the host knows come first, a batch at a time.
KERNEL(note_sizes, NoteSizesArgs, a) {
  for (u64 i = threadIdx.x; i < a.count; i += block_width()) {
    Part& part = a.parts[a.first + i];
    part.send_count = a.sizes.sent[i], part.expected = a.sizes.expected[i];
  }
}

KERNEL(plan_sends, UnevenArgs, a) {
  if (threadIdx.x != 0 || has_failed(a.team.control)) return;
  u64 total = 0;
  for (u64 member = 0; member < a.team.size; member++) {
    u64 count = a.are_known ? a.parts[member].send_count : a.send_counts[member];
    if (a.is_shared) total = 0;
    a.parts[member].send_start = total, a.parts[member].send_count = count;
    a.parts[member].offered = a.parts[member].taken = 0;
    total = saturating_add(total, count);
  }
  if (total > a.src_capacity) fail(a.team.control, ERROR_SOURCE_COUNTS, {{a.team.slot, a.team.rank, total, a.src_capacity}}, nullptr, 0);
}

// One block runs it.
KERNEL(plan_receives, UnevenArgs, a) {
  if (block_any(has_failed(a.team.control))) return;
  for (u64 member = threadIdx.x; member < a.team.size; member += block_width()) {
    a.parts[member].their_start = anyshmem_vendor_get_value(&a.parts[a.team.rank].send_start, 8, a.team.members[member]);
    a.parts[member].count = anyshmem_vendor_get_value(&a.parts[a.team.rank].send_count, 8, a.team.members[member]);
  }
  block_barrier();
  if (threadIdx.x != 0) return;
  u64 total = 0;
  for (u64 member = 0; member < a.team.size; member++) {
    const Part& part = a.parts[member];
    if (a.are_known && part.count != part.expected) return fail(a.team.control, ERROR_SIZES, {{a.team.slot, member << 32 | a.team.rank, part.count, part.expected}}, nullptr, 0);
    a.parts[member].own_start = total;
    total = saturating_add(total, a.parts[member].count);
  }
  if (total > a.dst_capacity) fail(a.team.control, ERROR_DESTINATION_COUNTS, {{a.team.slot, a.team.rank, total, a.dst_capacity}}, nullptr, 0);
}

INLINE void write_counts(const UnevenArgs& a) {
  if (a.are_known) return;
  for (u64 member = grid_thread(); member < a.team.size; member += grid_threads()) a.recv_counts[member] = a.parts[member].count;
}

// What this member sends `to` one and receives `from` one. Two graphs that overlap on a team can overwrite the
// parts, so a block takes a copy and checks it again.
INLINE bool copy_part(const UnevenArgs& a, Part& part, u64 to, u64 from) {
  block_barrier();
  if (threadIdx.x == 0) {
    part.send_start = a.parts[to].send_start, part.send_count = a.parts[to].send_count;
    part.own_start = a.parts[from].own_start, part.their_start = a.parts[from].their_start, part.count = a.parts[from].count;
  }
  block_barrier();
  return saturating_add(part.own_start, part.count) <= a.dst_capacity && saturating_add(part.send_start, part.send_count) <= a.src_capacity;
}

KERNEL(fetch_parts, UnevenArgs, a) {
  __shared__ Part part;
  if (block_any(has_failed(a.team.control))) return;
  write_counts(a);
  for (u64 step = 0; step < a.team.size; step++) {
    u64 member = (a.team.rank + step) % a.team.size;
    if (!copy_part(a, part, member, member) || saturating_add(part.their_start, part.count) > a.src_capacity) continue;
    u64 dst = a.dst + part.own_start * a.width, src = a.src + part.their_start * a.width, bytes = part.count * a.width;
    // Each part starts at another block, so that short ones are fetched side by side.
    for (u64 at = (blockIdx.x + step) % gridDim.x * FETCH_BYTES; at < bytes; at += (u64)gridDim.x * FETCH_BYTES) {
      anyshmem_vendor_get((void*)(dst + at), (void*)(src + at), least<u64>(FETCH_BYTES, bytes - at), true, a.team.members[member]);
    }
  }
}

// One thread tells `to` that this member has come to `step`, if `tells`, and waits for the same word of `from`, if
// `waits`. The words are `Part`s' fields, given as those of the first.
INLINE bool trade_steps(const UnevenArgs& a, u64* words, u64 step, bool tells, u64 to, bool waits, u64 from) {
  constexpr u64 SPACING = sizeof(Part) / 8;
  block_barrier();
  bool is_absent = false;
  if (threadIdx.x == 0) {
    system_fence();
    if (tells) anyshmem_vendor_put_value(words + a.team.rank * SPACING, 8, step, a.team.members[to]);
    is_absent = waits && !await_member(a.team, words + from * SPACING, step, from);
  }
  return !block_any(is_absent);
}

// Takes the place of `fetch_parts` on memory that the vendor cannot reach. A block sends to one member while it receives
// from another, a slot at a time: the sender offers its slot, and the receiver gets it into a slot of its own.
KERNEL(relay_parts, UnevenArgs, a) {
  __shared__ Part part;
  if (block_any(has_failed(a.team.control))) return hold_stream(a.team.control);
  write_counts(a);
  const u64 outbound = a.ring + 2 * blockIdx.x * a.relayed, inbound = outbound + a.relayed;
  for (u64 distance = blockIdx.x; distance < a.team.size; distance += gridDim.x) {
    const u64 to = (a.team.rank + distance) % a.team.size, from = (a.team.rank + a.team.size - distance) % a.team.size;
    if (!copy_part(a, part, to, from)) continue;
    const u64 src = a.src + part.send_start * a.width, to_send = part.send_count * a.width;
    const u64 dst = a.dst + part.own_start * a.width, to_receive = part.count * a.width;
    if (distance == 0) {
      if (dst != src) copy_bytes(dst, src, least(to_send, to_receive), threadIdx.x, block_width());
      continue;
    }
    for (u64 at = 0, step = 1; at < to_send || at < to_receive; at += a.relayed, step++) {
      const bool sends = at < to_send, receives = at < to_receive;
      if (sends) copy_bytes(outbound, src + at, least<u64>(a.relayed, to_send - at), threadIdx.x, block_width());
      if (!trade_steps(a, &a.parts->offered, step, sends, to, receives, from)) return;
      if (receives) {
        const u64 bytes = least<u64>(a.relayed, to_receive - at);
        anyshmem_vendor_get((void*)inbound, (void*)outbound, bytes, true, a.team.members[from]);
        // The slot's last contents may still be in this multiprocessor's cache.
        block_barrier(), order_accesses();
        copy_bytes(dst + at, inbound, bytes, threadIdx.x, block_width());
      }
      if (!trade_steps(a, &a.parts->taken, step, receives, from, sends, to)) return;
    }
  }
}
