// Copies by many threads, at any alignment. An aligned 8-byte word is never torn.

// Calls `action` with a value of the widest type, up to 16 bytes, whose size divides `alignment`.
template <class Action> INLINE void with_widest(u64 alignment, Action action) {
  if (alignment & 1) action(u8());
  else if (alignment & 2) action(u16());
  else if (alignment & 4) action(u32());
  else if (alignment & 8) action(u64());
  else action(Widest());
}

// One thread copies the few bytes before or after the aligned middle.
COLD void copy_edge(u64 dst, u64 src, u64 bytes) {
  while (bytes) {
    u64 fitting = 1ull << (63 - __clzll(bytes));
    with_widest(dst | src | fitting, [&](auto unit) {
      *(decltype(unit)*)dst = *(const decltype(unit)*)src;
      dst += sizeof unit, src += sizeof unit, bytes -= sizeof unit;
    });
  }
}

// `thread` counts up to `threads`, which all make the same call.
INLINE void copy_bytes(u64 dst, u64 src, u64 bytes, u64 thread, u64 threads) {
  with_widest(dst ^ src, [&](auto unit) {
    typedef decltype(unit) Unit;
    u64 head = least<u64>((0 - dst) % sizeof unit, bytes), count = (bytes - head) / sizeof unit;
    u64 tail = head + count * sizeof unit;
    Unit* to = (Unit*)(dst + head);
    const Unit* from = (const Unit*)(src + head);
    u64 i = thread;
    // Several loads are in flight before the first store.
    for (; i + 3 * threads < count; i += 4 * threads) {
      Unit a = from[i], b = from[i + threads], c = from[i + 2 * threads], d = from[i + 3 * threads];
      to[i] = a, to[i + threads] = b, to[i + 2 * threads] = c, to[i + 3 * threads] = d;
    }
    for (; i < count; i += threads) to[i] = from[i];
    if (thread == 0 && head) copy_edge(dst, src, head);
    if (thread == threads - 1 && tail < bytes) copy_edge(dst + tail, src + tail, bytes - tail);
  });
}
