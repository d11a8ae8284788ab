// The kernels that keep a team's turns in order where no collective's own kernel can.

// The first or last copy of a staged collective. With no bytes, it only opens or closes the turn.
KERNEL(copy_in_turn, TurnCopyArgs, a) {
  if (grid_thread() == 0) open_turn(a.turn, a.control);
  copy_bytes(a.dst, a.src, a.bytes, grid_thread(), grid_threads());
  block_barrier();
  if (threadIdx.x != 0) return;
  close_turn(a.turn);
  if (has_failed(a.control)) hold_stream(a.control);
}

// Like a wait for an event, it has no deadline: work of any length may come before the turns that it
// waits for. Those have deadlines of their own, and any failure ends this wait too.
KERNEL(await_turns, AwaitTurnsArgs, a) {
  auto reaches = [&](const u64* word, u64 least) {
    for (u32 polls = 1; (i64)(poll(word) - least) < 0; polls++) {
      if (polls % 256 == 0 && (has_failed(a.control) || is_aborted(a.control))) return false;
    }
    return true;
  };
  if (!reaches(&a.turns->counted, a.count)) return hold_stream(a.control);
  acquire_polled();
  const Turns last = *a.turns;
  for (u64 i = threadIdx.x; i < last.flag_count; i += block_width()) {
    if (!reaches(last.flags + i, last.flag_value)) return hold_stream(a.control);
  }
  acquire_polled();
}
