// The steps of `steps.rs`. Each has three phases, with a crossing after the first two:
//
// 0. Each member stages its source. Those on a rail then collect their host's part of what crosses on it.
// 1. They fold what the hosts have sent.
// 2. Each member takes its results from them.
//
// A block waits only for the blocks of the same number on other members, and only it touches its bytes of a slot.

enum Leg { STAGE, COLLECT, DELIVER };
struct Route { u64 dst, src, bytes; };

struct Step {
  const TwoLevelArgs& a;
  const TeamArgs& team;
  const Steps& s;
  u64 chunk, staged, shift;
  // The index of the first member of the layer that sends, and of the one that receives.
  u32 senders, receivers;
  // This block's bytes of each slot.
  u32 low, high;

  INLINE bool is(u64 kind) const { return s.kind == kind; }
  INLINE bool is_shared_out() const { return is(KIND_ALL_REDUCE) || is(KIND_BROADCAST); }
  INLINE bool is_reduction() const { return is(KIND_ALL_REDUCE) || is(KIND_REDUCE_SCATTER); }
  // A neighbour's copy of an address in the scratch.
  INLINE u64 on(u32 local, u64 address) const { return address + a.offsets[local]; }

  INLINE u64 received(u32 host) const { return staged + shift + s.received + host * s.width * s.slot; }
  INLINE u64 result(u32 index) const { return staged + shift + s.results + index * s.slot; }
  INLINE u64 partial(u32 host) const {
    return s.shares == 1 || host == team.host ? received(team.host) : staged + shift + s.partials + host * s.width * s.slot;
  }
  // Which staged slot this member's rail takes to a host.
  INLINE u64 staged_for(u32 host) const { return is_shared_out() ? team.local * s.shares + host : member_at(team, host, receivers + team.local); }

  INLINE u32 slots(Leg leg) const {
    if (leg == STAGE) {
      if (is(KIND_BROADCAST) && (team.host != a.root_host || team.local != a.root_local)) return 0;
      return is_shared_out() ? s.rails * s.shares : is(KIND_ALL_GATHER) ? 1 : team.size;
    }
    if (leg == COLLECT) {
      if (is(KIND_BROADCAST) && team.host != a.root_host) return 0;
      return is(KIND_ALL_GATHER) ? senders + team.local < members_on(team, team.host) : is(KIND_ALL_TO_ALL) ? s.rails * s.hosts : s.shares;
    }
    const bool scatters = is(KIND_REDUCE_SCATTER) || is(KIND_ALL_TO_ALL);
    if (!a.dst || (scatters && team.local - receivers >= s.rails)) return 0;
    return is(KIND_REDUCE_SCATTER) ? 1 : s.rails * s.shares;
  }

  // Where this chunk lies in a source or a destination: in a piece, or among the slots into which one is shared out.
  INLINE Route in_buffer(u64 buffer, u64 index) const {
    const u64 at = (is_shared_out() ? chunk * s.rails * s.shares + index : chunk) * s.slot;
    const u64 address = buffer + (is_shared_out() ? 0 : index * a.piece) + at;
    return {address, address, index == NOBODY || at > a.piece ? 0 : a.piece - at};
  }

  INLINE Route route(Leg leg, u32 index) const {
    const u32 rail = index / (u32)s.shares, host = index % (u32)s.shares;
    if (leg == STAGE) {
      const Route source = in_buffer(a.src, index);
      return {staged + index * s.slot, source.src, source.bytes};
    }
    if (leg == COLLECT) {
      if (is(KIND_ALL_GATHER)) return {result(team.host), on(senders + team.local, staged), s.slot};
      const u64 wanted = staged_for(host);
      const u32 from = is(KIND_BROADCAST) ? a.root_local : senders + rail;
      if (wanted == NOBODY || from >= members_on(team, team.host)) return {};
      return {is(KIND_BROADCAST) ? result(host) : partial(host) + rail * s.slot, on(from, staged + wanted * s.slot), s.slot};
    }
    const Route to = in_buffer(a.dst, is_shared_out() || is(KIND_REDUCE_SCATTER) ? index : member_at(team, host, senders + rail));
    if (is(KIND_ALL_TO_ALL)) return {to.dst, on(team.local - receivers, received(host) + rail * s.slot), to.bytes};
    return {to.dst, on(is(KIND_REDUCE_SCATTER) ? team.local - receivers : rail, result(host)), to.bytes};
  }

  // Short slots are spread over groups of threads.
  INLINE void move(Leg leg) const {
    u32 group = block_width();
    while (group % 2 == 0 && 8 * group >= high - low) group /= 2;
    const u32 count = slots(leg), thread = thread_index();
#pragma unroll 1
    for (u32 index = thread / group; index < count; index += block_width() / group) {
      const Route r = route(leg, index);
      if (r.bytes > low) copy_bytes(r.dst + low, r.src + low, least<u64>(r.bytes, high) - low, thread % group, group);
    }
  }

  // Folds the neighbours' staged slots into partials, or else the hosts' partials into a result.
  INLINE void fold(bool is_within_host) const {
    typedef AnyReduction<true> Reduction;
    const u32 units = (high - low) / 16, inputs = is_within_host ? members_on(team, team.host) : s.hosts;
    const bool loads_wide = s.width == 2 && !is_within_host;
#pragma unroll 1
    for (u32 i = thread_index(); i < (is_within_host ? s.shares : 1) * units; i += block_width()) {
      const u32 host = is_within_host ? i / units : team.host, at = low + i % units * 16;
      const u64 wanted = staged_for(host);
      if (wanted == NOBODY) continue;
      auto load = [&](u32 input) LARGE_LAMBDA {
        const u64 from = at + (is_within_host ? on(input, staged + wanted * s.slot) : received(input));
        return Reduction::Wide{load_global((Widest*)from), loads_wide ? load_global((Widest*)(from + s.slot)) : Widest()};
      };
      Reduction reduction(a.reduces);
      Reduction::Wide next = load(0);
#pragma unroll 1
      for (u32 input = 0; input < inputs; input++) {
        const Reduction::Wide unit = next;
        if (input + 1 < inputs) next = load(input + 1);
        if (loads_wide) reduction.merge(input == 0, unit);
        else reduction.fold(input == 0, unit.low);
      }
      if (is_within_host) {
        store_global((Widest*)(partial(host) + at), reduction.totals.low);
        if (s.width == 2) store_global((Widest*)(partial(host) + s.slot + at), reduction.totals.high);
      } else {
        store_global((Widest*)(result(is(KIND_ALL_REDUCE) && s.shares > 1 ? team.host : 0) + at), reduction.result());
      }
    }
  }

  // For each neighbour and then for each host, how often its block has come to a barrier. This member's own words
  // keep its counts from one launch to the next.
  INLINE u64* arrivals() const { return a.arrivals + blockIdx.x * (s.widest + s.hosts); }

  // A barrier among the neighbours, or along the rail. The whole block learns whether all came.
  INLINE bool barrier(bool is_within_host) const {
    u64* const words = arrivals() + (is_within_host ? 0 : s.widest);
    const u32 own = is_within_host ? team.local : team.host, parties = is_within_host ? members_on(team, team.host) : s.hosts;
    const u64 count = load_relaxed(words + own) + 1;
    block_barrier();
    if (parties == 1) return true;
    auto party = [&](u32 i) { return is_within_host ? member_at(team, team.host, i) : member_at(team, i, team.local); };
    for (u32 i = thread_index(); i < parties; i += block_width()) order_accesses(), send_word(team, words + own, count, party(i));
    block_barrier();
    bool is_absent = false;
    for (u32 i = thread_index(); i < parties && !is_absent; i += block_width()) is_absent = !await_member(team, words + i, count, party(i));
    return !block_any(is_absent);
  }

#if HAS_DEVICE_CALLS
  // `Steps::transfer` says the same of where the bytes lie.
  INLINE void put(const Crossing& crossing) const {
    // The network reads what the block has written.
    block_barrier(), order_accesses(), block_barrier();
    const u32 present = members_on(team, team.host) > senders ? least<u32>(members_on(team, team.host) - senders, s.rails) : 0;
    const u32 count = crossing.only_from != NOBODY && crossing.only_from != team.host ? 0 : is(KIND_ALL_TO_ALL) ? present : team.local < present;
#pragma unroll 1
    for (u32 distance = 1; count && distance < s.hosts; distance++) {
      const u32 to = ((u32)team.host + distance) % (u32)s.hosts;
      if (to == crossing.not_to || receivers + team.local >= members_on(team, to)) continue;
      auto at = [&](u64 start, bool is_by_receiver) { return (void*)(staged + shift + start + (is_by_receiver ? to : team.host) * crossing.stride); };
      anyshmem_vendor_put(at(crossing.dst, crossing.is_dst_by_receiver), at(crossing.src, crossing.is_src_by_receiver),
                          count * crossing.bytes, false, team.members[member_at(team, to, team.local)]);
    }
    block_barrier();
    if (threadIdx.x == 0) anyshmem_vendor_quiet();
  }
#endif

  INLINE bool run(u32 phase, bool is_first_layer) const {
    const bool is_on_rail = team.local < s.rails;
    // Phase 0 stages before its barrier, so that each call below is made in one place.
#pragma unroll 1
    for (u32 turn = phase == 0 && is_first_layer ? 0 : 1; turn < 2; turn++) {
      if (turn == 1 && phase != 1 && !barrier(true)) return false;
      const Leg leg = turn == 0 ? STAGE : phase == 0 ? COLLECT : DELIVER;
      if (turn == 1 && phase < 2 && !is_on_rail) return true;
      if (is_reduction() && (phase == 1 || (leg == COLLECT && s.widest > 1))) block_barrier(), fold(phase == 0);
      else if (phase != 1) move(leg);
    }
#if HAS_DEVICE_CALLS
    if (phase < 2 && s.own_room && (phase == 0 ? s.first.bytes : s.second.bytes)) {
      put(phase == 0 ? s.first : s.second);
      if (!barrier(false)) return false;
      if (threadIdx.x == 0) anyshmem_vendor_acquire(arrivals());
      block_barrier();
    }
#endif
    return true;
  }
};

KERNEL(two_level, TwoLevelArgs, a) {
  const Steps& s = a.steps;
  Control* const control = a.team.control;
  const u64 layers = s.sending_layers * s.receiving_layers;
  const bool keeps_time = a.handed_over && grid_thread() == 0, is_last = a.end_phase == 3 * s.chunks * layers;
  if (keeps_time) store_relaxed(a.handed_over, 0);
  // NCCL leaves its work undone when the host aborts it.
  bool is_well = !block_any(threadIdx.x == 0 && (has_failed(control) || (a.handed_over && is_aborted(control))));
  const u32 share = s.own_room ? s.slot : ((u32)s.slot / 128 / gridDim.x + 1) * 128;
  const u32 low = s.own_room ? 0 : least<u32>(blockIdx.x * share, s.slot), high = least<u32>(low + share, s.slot);
#pragma unroll 1
  for (u64 phase = a.first_phase; is_well && phase < a.end_phase; phase++) {
    const u64 number = phase / 3, chunk = s.own_room ? number / layers * gridDim.x + blockIdx.x : number / layers;
    if (chunk >= s.chunks) break;
    const u32 layer = number % layers, senders = layer % (u32)s.sending_layers * s.rails, receivers = layer / (u32)s.sending_layers * s.rails;
    const Step step{a, a.team, s, chunk, a.scratch + blockIdx.x * s.own_room, number % 2 * s.alternate, senders, receivers, low, high};
    is_well = step.run(phase % 3, layer == 0);
  }
  // NCCL's work is queued already, so the host must hear of it after a failure too.
  if (keeps_time && !is_last) store_relaxed(a.handed_over, now() | 1);
  if (!is_well) return hold_stream(control);
  block_barrier();
  if (threadIdx.x == 0) close_turn(a.turn);
}
