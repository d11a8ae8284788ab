// On symmetric memory each member reads the others' counts, and then its parts, where they lie.
//
// Members that choose their own memory offer their counts in their channels. Each source then passes through its
// member's ring as it is, a tile at a time, so that one long part moves as fast as many short ones. A block works
// with the same block of the other members, and takes what their tiles hold of this member's parts.
//
// Sizes that the host knows are offered in the same way, with those that the member expects. A *shared* source is
// every member's part.

struct UnevenCall : Call { SizesArgs sizes; };

// What a member sends and receives, in elements.
struct Traffic {
  // For its source and its destination.
  u64 totals[2], capacities[2];
  // Its part for this member, and where its part for itself ends.
  u64 start, count, pivot;
  // A member that expects another size than this one sends it, or the team's size.
  u32 objector;
};

// Before the handshake, which vouches for them. No peer reads the last ones after their kernel has ended.
INLINE void offer_counts(const UnevenCall& call) {
  Channel* channel = call.own_channel();
  if (const u32 member = threadIdx.x; member < call.size) {
    if (call.sizes.are_known) channel->counts[member] = call.sizes.sent[member], channel->expected[member] = call.sizes.expected[member];
    else channel->counts[member] = ((const u64*)call.send_counts)[member];
  }
  if (threadIdx.x == 0) channel->capacities[0] = call.src_capacity, channel->capacities[1] = call.dst_capacity;
  block_barrier();
  order_accesses();
}

// Every member checks every count, so that all give the same error before anything is written.
INLINE bool take_counts(const UnevenCall& call, Traffic* traffic) {
  const u64 counts = call.mixes ? (u64)call.own_channel()->counts : call.send_counts;
  auto count = [&](u32 from, u32 to) { return ((const u64*)call.on(from, counts))[to]; };
  auto expected = [&](u32 from, u32 to) { return call.channel_of(to)->expected[from]; };
  for (u32 member = threadIdx.x; member < call.size; member += block_width()) {
    Traffic& its = traffic[member];
    its.objector = call.size;
    its.capacities[0] = call.src_capacity, its.capacities[1] = call.dst_capacity;
    if (call.mixes && member != call.rank) {
      for (u32 is_dst = 0; is_dst < 2; is_dst++) its.capacities[is_dst] = call.channel_of(member)->capacities[is_dst];
    }
    u64 row = 0, column = 0;
    for (u32 other = 0; other < call.size; other++) {
      u64 to_other = count(member, other);
      if (other == call.rank) its.start = row, its.count = to_other;
      row = saturating_add(row, to_other), column = saturating_add(column, count(other, member));
      if (other == member) its.pivot = row;
      if (call.sizes.are_known && to_other != expected(member, other)) its.objector = other;
    }
    if (call.sizes.is_shared) its.start = its.pivot = 0, row = its.count;
    its.totals[0] = row, its.totals[1] = column;
  }
  block_barrier();
  for (u32 from = 0; from < call.size; from++) {
    const u32 to = traffic[from].objector;
    if (to == call.size) continue;
    if (threadIdx.x == 0) fail(call.control(), ERROR_SIZES, {{call.slot, (u64)from << 32 | to, count(from, to), expected(from, to)}}, nullptr, 0);
    return false;
  }
  // In a racy program counts change under us, so the ones that we go on to use are summed afresh.
  u64 received = 0;
  for (u32 member = 0; member < call.size; member++) received = saturating_add(received, traffic[member].count);
  for (u32 is_dst = 0; is_dst < 2; is_dst++) {
    for (u32 member = 0; member < call.size; member++) {
      const u64 total = is_dst && member == call.rank ? received : traffic[member].totals[is_dst];
      const u64 capacity = traffic[member].capacities[is_dst];
      if (total <= capacity) continue;
      if (threadIdx.x == 0) fail(call.control(), ERROR_SOURCE_COUNTS + is_dst, {{call.slot, member, total, capacity}}, nullptr, 0);
      return false;
    }
  }
  return true;
}

// Bytes of a member's source.
struct Span { u64 start, end; };

// Calls `action` with each member, its part for this one, and that part's address in the destination. It starts with
// this member, so that not all of them read one peer at once.
template <class Action> INLINE void for_parts(const Call& call, const Traffic* traffic, Action action) {
  u64 dst = call.dst;
  for (u32 member = 0; member < call.rank; member++) dst += uniform(traffic[member].count) * call.width;
#pragma unroll 1
  for (u32 steps = 0; steps < call.size; steps++) {
    const u32 member = call.after(steps);
    const u64 start = uniform(traffic[member].start) * call.width, bytes = uniform(traffic[member].count) * call.width;
    if (member == 0) dst = call.dst;
    action(member, Span{start, start + bytes}, dst);
    dst += bytes;
  }
}

// A block has two slots in the ring. Its flag says that it has filled one, and has read the peers' other ones.
INLINE void pass_tiles(const Call& call, const Traffic* traffic, u64 epoch, u32 block) {
  constexpr u32 SMALLEST_TILE = 4 << 10;
  u64 longest = 0;
  for (u32 member = 0; member < call.size; member++) longest = traffic[member].totals[0] > longest ? traffic[member].totals[0] : longest;
  longest = uniform(longest) * call.width;
  u32 shift = 63 - __clzll(call.tile);
  while (1u << shift > SMALLEST_TILE && longest >> shift < gridDim.x) shift--;
  const u64 tile_bytes = 1u << shift;
  // A member begins with its part for the next one, so that not all of them serve one peer at once.
  auto tile_of = [&](u32 member, u64 nth) LARGE_LAMBDA {
    const u64 total = uniform(traffic[member].totals[0]) * call.width, tiles = (total + tile_bytes - 1) >> shift;
    const u64 index = nth + (uniform(traffic[member].pivot) * call.width >> shift);
    const u64 start = (index < tiles ? index : index - tiles) << shift;
    return nth < tiles ? Span{start, least(start + tile_bytes, total)} : Span{0, 0};
  };
  const u64 kept_start = uniform(traffic[call.rank].start) * call.width, kept_end = uniform(traffic[call.rank].pivot) * call.width;

  for (u32 step = 0;; step++) {
    const u64 nth = block + (u64)step * gridDim.x, slot = call.ring + (u64)(2 * block + step % 2) * call.tile;
    const Span own = tile_of(call.rank, nth);
    // What the member keeps needs no stop in the ring, so it is left out of a tile that holds nothing else.
    if (own.start < kept_start || own.end > kept_end) {
      copy_bytes(call.own_base + slot, call.src + own.start, own.end - own.start, thread_index(), block_width());
    }
    block_barrier();
    if (block_any(threadIdx.x < FLAG_THREADS && !exchange_flags(call, epoch, block, step + 1, threadIdx.x))) return abandon_turn(call);
    // This last flag frees the ring and the counts: on a team that stages, no handshake precedes their next use.
    if (nth << shift >= longest) break;
    for_parts(call, traffic, [&](u32 member, Span part, u64 dst) LARGE_LAMBDA {
      const Span tile = tile_of(member, nth);
      const u64 start = tile.start > part.start ? tile.start : part.start, end = least(tile.end, part.end);
      const u64 src = member == call.rank ? call.src : call.bases[member] + slot - tile.start;
      // In place, the part that this member keeps is there already.
      if (start < end && !(call.in_place && member == call.rank)) copy_bytes(dst + (start - part.start), src + start, end - start, thread_index(), block_width());
    });
  }
  if (threadIdx.x == 0) retire(call, block);
}

KERNEL(all_to_all_v, UnevenCall, call) {
  __shared__ Traffic traffic[MAX_MEMBERS];
  auto offer = [&]() LARGE_LAMBDA { if (call.mixes && blockIdx.x == 0) offer_counts(call); };
  collective<false>(call, offer, [](u64) {}, [&](Job job) LARGE_LAMBDA {
    if (!take_counts(call, traffic)) return abandon_turn(call);
    if (!call.sizes.are_known && job.block == 0 && threadIdx.x < call.size) ((u64*)call.recv_counts)[threadIdx.x] = traffic[threadIdx.x].count;
    if (call.mixes) return pass_tiles(call, traffic, job.epoch, job.block);
    for_parts(call, traffic, [&](u32 member, Span part, u64 dst) LARGE_LAMBDA {
      copy_bytes(dst, call.on(member, call.src) + part.start, part.end - part.start, (u64)job.block * block_width() + thread_index(), grid_threads());
    });
    exit_barrier(call, job.epoch, job.block, false);
  });
}
