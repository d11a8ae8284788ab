// Fences, atomics and waits over mapped memory.

// Completes for the whole system what earlier kernels stored.
KERNEL(fence, u64, ) {
  if (threadIdx.x == 0) system_fence();
}

// An atomic, after an optional short copy that it vouches for. One block runs it.
KERNEL(update, UpdateArgs, a) {
  bool failed = threadIdx.x == 0 && has_failed(a.control);
  if (a.bytes) copy_bytes(a.dst, a.src, a.bytes, threadIdx.x, blockDim.x);
  block_barrier();
  if (failed && a.result && !a.is_for_host) hold_stream(a.control);
  if (threadIdx.x != 0 || failed) return;
  system_fence();
  const u64 old = apply_atomic(a.word, a.width, a.op, a.operand, a.expected);
  if (!a.result) return;
  system_fence();
  if (a.width == 4) *(u32*)a.result = old;
  else *(u64*)a.result = old;
}

// A signal meets the condition if `signal - low <= span` is `inside`, which covers all six comparisons.
// One block runs it.
KERNEL(wait, WaitArgs, a) {
  const u64 NONE = ~0ull;
  __shared__ u64 found;
  if (threadIdx.x == 0) found = NONE;
  block_barrier();
  auto is_met = [&](u64 i) { return (poll(a.signals + i) - a.low <= a.span) == (a.inside != 0); };

  Deadline deadline(a.control);
  bool over = false;
  if (a.any) {
    for (bool done = false; !done;) {
      u64 i = threadIdx.x;
      while (i < a.count && !is_met(i)) i += blockDim.x;
      if (i < a.count) atomicMin(&found, i);
      else over = threadIdx.x == 0 && deadline.is_over();
      done = block_any(i < a.count || over);
    }
    over = over && found == NONE;
    if (threadIdx.x == 0 && found != NONE && a.index) *a.index = found;
  } else {
    for (u64 i = threadIdx.x; i < a.count && !over; i += blockDim.x) {
      while (!over && !is_met(i)) over = deadline.is_over();
    }
  }
  acquire_polled();
  if (over && deadline.verdict == TIMED_OUT) fail(a.control, ERROR_WAIT_TIMEOUT, a.details, nullptr, 0);
  if (over) hold_stream(a.control);
}
