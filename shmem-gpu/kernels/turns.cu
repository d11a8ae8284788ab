// The kernels that keep a team's turns in order where no collective's own kernel can.

// The first or last copy of a staged collective. With no bytes, it only opens or closes the turn.
struct TurnCopyArgs { Control* control; u64 dst, src, bytes; Turn turn; };

KERNEL anyshmem_copy_in_turn(TurnCopyArgs a) {
  if (grid_thread() == 0) a.turn.open(a.control);
  copy_bytes(a.dst, a.src, a.bytes, grid_thread(), grid_threads());
  block_barrier();
  if (threadIdx.x != 0) return;
  a.turn.close();
  if (has_failed(a.control)) hold_stream(a.control);
}

struct AwaitTurnsArgs { Control* control; Turns* turns; u64 count; };

// Like a wait for an event, it has no deadline: work of any length may come before the turns that it
// waits for. Those have deadlines of their own, and any failure ends this wait too.
KERNEL anyshmem_await_turns(AwaitTurnsArgs a) {
  auto reaches = [&](const u64* word, u64 least) {
    for (u32 polls = 1; (i64)(poll(word) - least) < 0; polls++) {
      if (polls % 256 == 0 && (has_failed(a.control) || is_aborted(a.control))) return false;
    }
    return true;
  };
  if (!reaches(&a.turns->counted, a.count)) return hold_stream(a.control);
  acquire_polled();
  const auto last = a.turns->last_flags;
  for (u64 i = threadIdx.x; i < last.count; i += blockDim.x) {
    if (!reaches(last.flags + i, last.epoch)) return hold_stream(a.control);
  }
  acquire_polled();
}
