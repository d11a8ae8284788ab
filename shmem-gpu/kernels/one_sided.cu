// Transfers, atomics and waits over mapped memory. Each argument struct mirrors one in `args.rs`.

struct CopyArgs { u64 dst, src, bytes, rows, dst_stride, src_stride; };

KERNEL anyshmem_copy_rows(CopyArgs a) {
  if (a.rows == 1) return copy_bytes(a.dst, a.src, a.bytes, grid_thread(), grid_threads());
  with_widest(a.dst | a.src | a.bytes | a.dst_stride | a.src_stride, [&](auto unit) {
    typedef decltype(unit) Unit;
    u64 per_row = a.bytes / sizeof unit;
    for (u64 i = grid_thread(); i < per_row * a.rows; i += grid_threads()) {
      u64 row = i / per_row, column = i - row * per_row;
      ((Unit*)(a.dst + row * a.dst_stride))[column] = ((const Unit*)(a.src + row * a.src_stride))[column];
    }
  });
}

// `pattern` is the element, repeated to fill a word.
struct FillArgs { u64 dst, bytes, pattern; };

KERNEL anyshmem_fill(FillArgs a) {
  u64 head = least<u64>((0 - a.dst) % 16, a.bytes), count = (a.bytes - head) / 16;
  for (u64 i = grid_thread(); i < count; i += grid_threads()) ((Pair*)(a.dst + head))[i] = {a.pattern, a.pattern};
  for (u64 i = grid_thread(); i < a.bytes - count * 16; i += grid_threads()) {
    u64 at = a.dst + (i < head ? i : i + count * 16);
    *(u8*)at = a.pattern >> at % 8 * 8;
  }
}

// Completes for the whole system what earlier kernels stored.
KERNEL anyshmem_fence(u64) {
  if (threadIdx.x == 0) system_fence();
}

// An atomic, after an optional small copy that it vouches for. One block runs it.
struct UpdateArgs { Control* control; u64 dst, src, bytes, word, width, op, operand, expected, result, is_for_host; };

template <class T> INLINE void apply(const UpdateArgs& a) {
  T *word = (T*)a.word, operand = a.operand, old;
  switch (a.op) {
    case ATOMIC_SET: old = atomicExch_system(word, operand); break;
    case ATOMIC_COMPARE_SWAP: old = atomicCAS_system(word, (T)a.expected, operand); break;
    case ATOMIC_AND: old = atomicAnd_system(word, operand); break;
    case ATOMIC_OR: old = atomicOr_system(word, operand); break;
    case ATOMIC_XOR: old = atomicXor_system(word, operand); break;
    default: old = atomicAdd_system(word, operand); break;
  }
  if (a.result) {
    system_fence();
    *(T*)a.result = old;
  }
}

KERNEL anyshmem_update(UpdateArgs a) {
  bool failed = threadIdx.x == 0 && has_failed(a.control);
  if (a.bytes) copy_bytes(a.dst, a.src, a.bytes, threadIdx.x, blockDim.x);
  block_barrier();
  if (failed && a.result && !a.is_for_host) hold_stream(a.control);
  if (threadIdx.x != 0 || failed) return;
  system_fence();
  if (a.width == 4) apply<u32>(a);
  else apply<u64>(a);
}

// A signal meets the condition if `signal - low <= span` is `inside`, which covers all six comparisons.
// One block runs it.
struct WaitArgs { Control* control; const u64* signals; u64 count, low, span, inside, any; u64* index; Details details; };

KERNEL anyshmem_wait(WaitArgs a) {
  const u64 NONE = ~0ull;
  __shared__ u64 found;
  if (threadIdx.x == 0) found = NONE;
  block_barrier();
  auto is_met = [&](u64 i) { return (poll(a.signals + i) - a.low <= a.span) == (a.inside != 0); };

  Patience patience(a.control);
  bool over = false;
  if (a.any) {
    for (bool done = false; !done;) {
      u64 i = threadIdx.x;
      while (i < a.count && !is_met(i)) i += blockDim.x;
      if (i < a.count) atomicMin(&found, i);
      else over = threadIdx.x == 0 && patience.is_over();
      done = block_any(i < a.count || over);
    }
    over = over && found == NONE;
    if (threadIdx.x == 0 && found != NONE && a.index) *a.index = found;
  } else {
    for (u64 i = threadIdx.x; i < a.count && !over; i += blockDim.x) {
      while (!over && !is_met(i)) over = patience.is_over();
    }
  }
  acquire_polled();
  if (over && patience.verdict == TIMED_OUT) fail(a.control, REPORT_WAIT_TIMEOUT, a.details, nullptr, 0);
  if (over) hold_stream(a.control);
}
