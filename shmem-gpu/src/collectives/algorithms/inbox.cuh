// Members push their data into each other's inboxes, where it shows its own arrival. So there is no fence and
// no barrier, and a member touches only its own source and destination.
//
// An inbox holds zeros, and whoever takes a unit clears it again. The upper half of each 8 bytes serves as its
// flag, and travels under a mask so that no common value is zero. The two that then come out as 0 and 1 both
// travel as 1, after their low bit has gone to a byte on the side. So every bit pattern arrives unchanged.

struct Wire {
  u32 low, low_flag, high, high_flag;

  INLINE Wire masked(u32 mask) const { return {low, low_flag ^ mask, high, high_flag ^ mask}; }
  // 0 until it has arrived, and 1 if it has bytes on the side.
  INLINE u32 state() const { return least(low_flag, high_flag); }
};

// A unit that a thread waits for, if it `is_pushed`. Otherwise it has the value already.
struct Awaited { u32 sender, slot; bool is_pushed; Widest value; };

// One of the two inboxes that take turns. Its slots have the same numbers on every member. A thread waits for
// up to BATCH members at once.
template <class Reduction, bool ALIGNED> struct Inbox {
  const Call& call;
  const u64 epoch;
  const u32 size, first;
  static constexpr u32 BATCH = TEAM_SIZE ? TEAM_SIZE : is_unrolled<Reduction, ALIGNED> ? 4 : 2;

  INLINE Inbox(const Call& call, u64 epoch) : call(call), epoch(epoch), size(call.size), first(epoch % 2 ? call.inbox_units : 0) {}
  // The members' units alternate in runs of 32, which keeps their distance a constant.
  INLINE u32 slot_of(u32 sender, u32 unit) const { return (unit / 32 * size + sender) * 32 + unit % 32; }
  INLINE Pair* at(u64 base, u32 slot) const { return (Pair*)(base + (call.inbox + 16 * (first + slot))); }
  INLINE volatile u8* side(u64 base, u32 slot) const { return (u8*)(base + call.inbox) + 32 * call.inbox_units + 2 * (first + slot); }

  // `for_members(action)` calls that with each receiver's heap.
  template <class Members> INLINE void push(Members for_members, u32 slot, Widest value) const {
    Wire wire = bit_cast<Wire>(value).masked(INBOX_MASK);
    if (__builtin_expect(wire.state() < 2, 0)) {
      for_members([&](u64 base) {
        side(base, slot)[0] = wire.low_flag;
        side(base, slot)[1] = wire.high_flag;
      });
      order_accesses();
      wire.low_flag += !wire.low_flag, wire.high_flag += !wire.high_flag;
    }
    for_members([&](u64 base) { store_relaxed(at(base, slot), bit_cast<Pair>(wire)); });
  }

  INLINE void push_to(u32 member, u32 slot, Widest value) const {
    push([&](auto action) { action(call.bases[member]); }, slot, value);
  }

  INLINE void push_to_others(u32 slot, Widest value) const {
    push([&](auto action) LARGE_LAMBDA {
#pragma unroll BATCH
      for (u32 member = 0; member < size; member++) if (member != call.rank) action(call.bases[member]);
    }, slot, value);
  }

  // Fills in the values, which lie `apart` slots from the first one's if that is not zero. False if one never comes.
  template <u32 COUNT> INLINE bool take(Awaited (&units)[COUNT], u32 apart) const {
    Pair* first_at = at(call.own_base, units[0].slot);
    settle(first_at);
    auto each = [&](auto action) LARGE_LAMBDA {
#pragma unroll
      for (u32 i = 0; i < COUNT; i++) {
        if (units[i].is_pushed) action(units[i], apart || i == 0 ? first_at + i * apart : at(call.own_base, units[i].slot));
      }
    };
    auto wire_of = [](const Awaited& unit) { return bit_cast<Wire>(unit.value); };
    u32 state;
    for (Deadline deadline = call.deadline();;) {
      each([&](Awaited& unit, Pair* at) { unit.value = bit_cast<Widest>(load_relaxed(at)); });
      state = 2;
      each([&](Awaited& unit, Pair*) { state = least(state, wire_of(unit).state()); });
      if (!any_beside(!state)) break;
      if (__builtin_expect(deadline.is_over() && !state, 0)) {
        u32 absent = 0;
        each([&](Awaited& unit, Pair*) { absent = wire_of(unit).state() ? absent : unit.sender; });
        return give_up_on(call, deadline, epoch, absent), false;
      }
    }
    if (__builtin_expect(state == 1, 0)) {
      order_accesses();
      each([&](Awaited& unit, Pair*) LARGE_LAMBDA {
        Wire wire = wire_of(unit);
        if (wire.low_flag == 1) wire.low_flag = side(call.own_base, unit.slot)[0];
        if (wire.high_flag == 1) wire.high_flag = side(call.own_base, unit.slot)[1];
        unit.value = bit_cast<Widest>(wire);
      });
    }
    each([&](Awaited& unit, Pair* at) { unit.value = bit_cast<Widest>(wire_of(unit).masked(INBOX_MASK)), store_relaxed(at, {0, 0}); });
    return true;
  }

  // Calls `use(member, value)` in rank order with `unit` of every member. This one's is `own`.
  template <class Use> INLINE bool take_from_all(u32 unit, Widest own, Use use) const {
#pragma unroll 1
    for (u32 from = 0; from < size; from += BATCH) {
      Awaited units[BATCH];
#pragma unroll
      for (u32 i = 0; i < BATCH; i++) units[i] = {from + i, slot_of(from + i, unit), from + i < size && from + i != call.rank, own};
      if (!take(units, 32)) return false;
#pragma unroll
      for (u32 i = 0; i < BATCH; i++) if (from + i < size) use(from + i, units[i].value);
    }
    return true;
  }
};

// The first units of a thread's source, whose addresses are ready before the last kernel has ended.
template <class Output> struct FirstUnits {
  // A row has more units than a block has threads.
  static constexpr u32 COUNT = Output::HAS_ROWS && Output::ALIGNED ? 2 : 1;
  const Shares<Output> tile;
  const u64 piece;
  Widest values[COUNT] = {};

  INLINE FirstUnits(const Call& call, u64 piece) : tile(call, blockIdx.x), piece(piece) {}
  INLINE void load() { load_from(tile, threadIdx.x); }

  INLINE void load_from(const Shares<Output>& tile, u32 first) {
#pragma unroll
    for (u32 d = 0; d < COUNT; d++) if (first + d * block_width() < tile.units) values[d] = tile.load(piece, first + d * block_width());
  }

  // Calls `use(tile's index, unit, value)` for each of this thread's units, which begin with those.
  template <class Use> INLINE void for_all(const Call& call, Use use) {
    u32 index = blockIdx.x, first = threadIdx.x;
#pragma unroll 1
    for (u32 units = tile.units;;) {
#pragma unroll
      for (u32 d = 0; d < COUNT; d++) if (first + d * block_width() < units) use(index, first + d * block_width(), values[d]);
      if ((first += COUNT * block_width()) >= units) first = threadIdx.x, index += gridDim.x;
      if (index >= call.tiles) return;
      const Shares<Output> next(call, index);
      load_from(next, first), units = next.units;
    }
  }
};

// `send(inbox)` does a block's pushes that need nothing from the others, and `receive(inbox, tile, its index)` the rest.
template <class Reduction, class Output, class Send, class Receive>
INLINE void push_collective(const Call& call, const Output& output, FirstUnits<Output>& first_units, Send send, Receive receive) {
  typedef ::Inbox<Reduction, Output::ALIGNED> Inbox;
  auto send_all = [&](u64 epoch) LARGE_LAMBDA { send(Inbox(call, epoch)); };
  collective<true>(call, [&]() LARGE_LAMBDA { first_units.load(); }, send_all, [&](Job job) LARGE_LAMBDA {
#pragma unroll 1
    for (u32 index = job.block; index < call.tiles; index += gridDim.x) {
      const Shares<Output> tile(call, index);
      output.begin(tile);
      receive(Inbox(call, job.epoch), tile, index);
      output.finish(tile);
    }
    block_barrier();
    if (threadIdx.x == 0) retire(call, job.block);
  });
}
