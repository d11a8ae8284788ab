// A GPU's half of anyshmem.cuh. Mapped peers get plain loads and stores, and every spin is our own.
//
// Unless every PE is mapped over a link with atomics, IS_LINKED is true. The vendor then reaches the
// unmapped peers, and does all atomics and signals, because a GPU's are not atomic with a network's.

// The host fills it once the module is loaded.
extern "C" { __constant__ ModuleContext anyshmem_context; }

INLINE Control* control() { return anyshmem_context.control; }
INLINE KernelTeam* team_at(u32 handle) { return (KernelTeam*)((u8*)control() + handle); }

// Ends a thread whose world has failed.
INLINE void give_up() {
  hold_stream(control());
  end_thread();
}

INLINE void refuse(u64 code, int pe, Line at) {
  fail(control(), code, {{(u64)at.number, (u64)pe, anyshmem_context.n_pes}}, nullptr, 0);
  give_up();
}

// The page has room for one text. No caller ends before the failure shows, or its block could still signal.
COLD_CALLER void fail_with_text(Control* control, const char* text, u32 bytes, Details details) {
  if (!atomicExch(&control->has_text, 1ull)) {
#pragma unroll 1
    for (u32 i = 0; i < bytes; i++) ((char*)control->page->text)[i] = text[i];
    fail(control, ERROR_KERNEL_TEXT, details, nullptr, 0);
  }
  while (!has_failed(control) && !is_aborted(control)) pause();
  hold_stream(control);
}

INLINE void check_rank(int pe, Line at) {
  if ((u64)pe >= anyshmem_context.n_pes) refuse(ERROR_KERNEL_RANK, pe, at);
}

// Where `pe`'s copy is, or zero.
INLINE u64 mapped(const void* mine, int pe) {
  u64 base = __ldg((const u64*)((u8*)control() + CONTROL_BASES) + pe);
  return base || !IS_LINKED ? base + ((u64)mine - (u64)control()) : 0;
}

// What a block has computed since a wait of one of its threads failed must not look like a result. This
// also ends a program's own loop around an atomic. The load takes no time beside the fence.
INLINE void begin_update() {
  const u64 culprit = load_relaxed(&control()->culprit);
  order_accesses();
  if (culprit && has_failed(control())) give_up();
}

// Reads the word into `found`. With the sign bit flipped, signed integers compare as unsigned ones.
INLINE bool is_met(const Condition& condition, u64& found) {
  found = condition.width == 4 ? poll((const u32*)condition.word) : poll((const u64*)condition.word);
  const u64 sign = (u64)condition.is_signed << (8 * condition.width - 1), left = found ^ sign, right = condition.value ^ sign;
  switch (condition.cmp) {
    case Cmp::Eq: return left == right;
    case Cmp::Ne: return left != right;
    case Cmp::Gt: return left > right;
    case Cmp::Ge: return left >= right;
    case Cmp::Lt: return left < right;
    default: return left <= right;
  }
}

INLINE void acquire(const void* word) {
  acquire_polled();
  if constexpr (IS_LINKED) anyshmem_vendor_acquire(word);
}

// False if the world has failed. A timeout is reported as `code`.
template <class IsOver> INLINE bool spin(u64 code, Details details, IsOver is_over) {
  for (Deadline deadline(control()); !is_over();) {
    if (!deadline.is_over()) continue;
    if (deadline.verdict == TIMED_OUT) fail(control(), code, details, nullptr, 0);
    return false;
  }
  return acquire(control()), true;
}

INLINE Details details_of(const Condition& condition, Line at) {
  return {{(u64)(condition.from + 1) << 32 | at.number, (u64)condition.word - (u64)control(), (u64)condition.cmp, condition.value}};
}

INLINE bool has_signal_adds() { return !IS_LINKED || anyshmem_context.atomics != ATOMICS_NONE; }

// `theirs` is looked up before the fence, which would make that load wait.
INLINE void update_signal(u64* signal, u64 theirs, SignalOp op, u64 value, int pe) {
  if constexpr (IS_LINKED) anyshmem_vendor_signal(signal, op == SignalOp::Add, value, pe);
  else apply_atomic(theirs, 8, op == SignalOp::Add ? ATOMIC_ADD : ATOMIC_SET, value, 0);
}

// A dissemination barrier: in each round, tell the member at twice the last distance, and hear from the one as
// far behind. The epoch lives in memory, so that a graph can replay.
INLINE bool sync_members(KernelTeam* team, Line at) {
  const u64 epoch = ++team->epoch, rank = team->rank, size = team->size;
  for (u64 *word = team->rounds, distance = 1, found; distance < size; word++, distance *= 2) {
    const int pe = team->members[(rank + distance) % size];
    const u64 theirs = mapped(word, pe);
    if (has_failed(control())) return false;
    order_accesses();
    // A network may reorder two sets. Without one, the word's only writer can store to it.
    const bool adds = has_signal_adds();
    update_signal(word, theirs, adds ? SignalOp::Add : SignalOp::Set, adds ? 1 : epoch, pe);
    const Details details = {{(u64)at.number, team->members[(rank + size - distance) % size]}};
    if (!spin(ERROR_KERNEL_SYNC, details, [&]() LARGE_LAMBDA { return is_met({word, 8, false, Cmp::Ge, epoch}, found); })) return false;
  }
  return true;
}

INLINE u64 load_value(u64 at, int width) {
  if (width == 1) return *(volatile u8*)at;
  if (width == 2) return *(volatile u16*)at;
  if (width == 4) return *(volatile u32*)at;
  return *(volatile u64*)at;
}

INLINE void store_value(u64 at, int width, u64 bits) {
  if (width == 1) *(volatile u8*)at = bits;
  else if (width == 2) *(volatile u16*)at = bits;
  else if (width == 4) *(volatile u32*)at = bits;
  else *(volatile u64*)at = bits;
}

#ifdef IS_HIP
// AMD's compiler stops inlining in a kernel that has many branches, so one way must do.
INLINE void copy_by(Scope scope, u64 dst, u64 src, u64 bytes, u32) { copy_bytes(dst, src, bytes, thread_in(scope), threads_in(scope)); }
#else
// All of a thread's loads are in flight at once.
template <class Unit, u32 DEPTH> INLINE void copy_short(u64 dst, u64 src, u32 bytes, u32 thread, u32 threads) {
  Unit units[DEPTH];
#pragma unroll
  for (u32 d = 0; d < DEPTH; d++) if (const u32 at = (d * threads + thread) * sizeof(Unit); at < bytes) units[d] = *(const Unit*)(src + at);
#pragma unroll
  for (u32 d = 0; d < DEPTH; d++) if (const u32 at = (d * threads + thread) * sizeof(Unit); at < bytes) *(Unit*)(dst + at) = units[d];
}

// Four are, until fewer are left.
template <class Unit> INLINE void copy_units(u64 dst, u64 src, u64 bytes, u32 thread, u32 threads) {
  const u32 step = threads * sizeof(Unit);
  u64 at = thread * sizeof(Unit);
#pragma unroll 1
  for (; at + 3 * step < bytes; at += 4 * step) {
    Unit units[4];
#pragma unroll
    for (u32 d = 0; d < 4; d++) units[d] = *(const Unit*)(src + at + d * step);
#pragma unroll
    for (u32 d = 0; d < 4; d++) *(Unit*)(dst + at + d * step) = units[d];
  }
#pragma unroll 1
  for (u32 left = at < bytes ? bytes - at : 0, done = 0; done < left; done += step) *(Unit*)(dst + at + done) = *(const Unit*)(src + at + done);
}

// Inlined in every transfer, it would be most of a module's code.
COLD void copy_unaligned(u64 dst, u64 src, u64 bytes, u32 thread, u32 threads) { copy_bytes(dst, src, bytes, thread, threads); }

// A short copy's time is that of its branches, and only a long one gains from lining its ends up. `alignment` is that of
// both sides, and is known before a peer's address is.
INLINE void copy_by(Scope scope, u64 dst, u64 src, u64 bytes, u32 alignment) {
  const u32 thread = thread_in(scope), threads = threads_in(scope);
  if (bytes <= 32 * threads) {
    if ((alignment | bytes) % 16 == 0) return copy_short<Widest, 2>(dst, src, bytes, thread, threads);
    if (bytes > 16 * threads && (alignment | bytes) % 4 == 0) {
      return (alignment | bytes) % 8 ? copy_short<u32, 8>(dst, src, bytes, thread, threads) : copy_short<u64, 4>(dst, src, bytes, thread, threads);
    }
  } else if (alignment % 16 == 0) {
    const u64 whole = bytes / 16 * 16;
    copy_units<Widest>(dst, src, whole, thread, threads);
    if (whole == bytes) return;
    dst += whole, src += whole, bytes -= whole;
  } else if (bytes <= 256 * threads) {
    return with_widest(alignment | bytes | 8, [&](auto unit) LARGE_LAMBDA { copy_units<decltype(unit)>(dst, src, bytes, thread, threads); });
  } else {
    return copy_unaligned(dst, src, bytes, thread, threads);
  }
  with_widest(alignment | bytes | 8, [&](auto unit) LARGE_LAMBDA {
    typedef decltype(unit) Unit;
#pragma unroll 1
    for (u32 at = thread * sizeof unit; at < (u32)bytes; at += threads * sizeof unit) *(Unit*)(dst + at) = *(const Unit*)(src + at);
  });
}
#endif

// A network reaches only symmetric memory. Other memory passes a value at a time, in the calls' arguments.
template <bool IS_GET> INLINE void move_by_vendor(Scope scope, void* dst, const void* src, u64 bytes, bool is_blocking, int pe) {
  if ((u64)(IS_GET ? dst : src) - (u64)control() >= control()->heap_bytes) {
    const u64 sizes = (u64)dst | (u64)src | bytes | 8, width = sizes & (0 - sizes);
    for (u64 at = thread_in(scope) * width; at < bytes; at += threads_in(scope) * width) {
      if (IS_GET) store_value((u64)dst + at, width, anyshmem_vendor_get_value((const u8*)src + at, width, pe));
      else anyshmem_vendor_put_value((u8*)dst + at, width, load_value((u64)src + at, width), pe);
    }
  } else if (scope == Scope::Block) {
    IS_GET ? anyshmem_vendor_get(dst, src, bytes, is_blocking, pe) : anyshmem_vendor_put(dst, src, bytes, is_blocking, pe);
  } else if (scope == Scope::Warp && threads_in(scope) == warp_width()) {
    IS_GET ? anyshmem_vendor_warp_get(dst, src, bytes, is_blocking, pe) : anyshmem_vendor_warp_put(dst, src, bytes, is_blocking, pe);
  } else if (thread_in(scope) == 0) {
    IS_GET ? anyshmem_vendor_thread_get(dst, src, bytes, is_blocking, pe) : anyshmem_vendor_thread_put(dst, src, bytes, is_blocking, pe);
  }
}

// The runs from `first` on, `step` apart.
template <bool IS_GET> INLINE void move_runs(Scope scope, const Transfer& transfer, u64 first, u64 step, int pe) {
  const Strides& strides = transfer.strides;
  for (u64 run = first; run < strides.count; run += step) {
    u8 *dst = (u8*)transfer.dst + run * strides.dst, *src = (u8*)transfer.src + run * strides.src;
    const u64 theirs = mapped(IS_GET ? src : dst, pe);
    if (!IS_LINKED || theirs) copy_by(scope, IS_GET ? (u64)dst : theirs, IS_GET ? theirs : (u64)src, strides.len, (u64)dst | (u64)src);
    else if constexpr (IS_LINKED) if (strides.len) move_by_vendor<IS_GET>(scope, dst, src, strides.len, transfer.is_blocking, pe);
  }
}

// Threads share a long run, and take short ones whole.
template <bool IS_GET> INLINE void move(Scope scope, const Transfer& transfer, int pe, Line at) {
  constexpr u64 SHORT_RUN = 64;
  meet(scope);
  check_rank(pe, at);
  if (transfer.strides.count <= 1 || transfer.strides.len > SHORT_RUN) move_runs<IS_GET>(scope, transfer, 0, 1, pe);
  else move_runs<IS_GET>(Scope::Thread, transfer, thread_in(scope), threads_in(scope), pe);
  meet(scope);
}

namespace gpu {

using detail::is_last_to_count;
using detail::thread_in;
using detail::threads_in;

INLINE const void* heap() { return control(); }
INLINE u32 world() { return anyshmem_context.world; }
INLINE int team_rank(u32 team) { return team_at(team)->rank; }
INLINE int team_size(u32 team) { return team_at(team)->size; }
INLINE int team_member(u32 team, int rank) { return team_at(team)->members[rank]; }
INLINE int my_pe() { return anyshmem_context.rank; }
INLINE int n_pes() { return anyshmem_context.n_pes; }

INLINE void* peer_ptr(const void* mine, int pe) {
  return (u64)pe < anyshmem_context.n_pes ? (void*)mapped(mine, pe) : nullptr;
}

INLINE void* dynamic_shared() {
  extern __shared__ Pair anyshmem_dynamic_shared[];
  return anyshmem_dynamic_shared;
}

// A signal will need these two.
INLINE void await_previous_kernel() {
  detail::await_previous_kernel();
  prefetch((u64)control()), prefetch((u64)control() + CONTROL_BASES);
}

INLINE void admit_next_kernel(Line) { detail::admit_next_kernel(); }

INLINE float f16_to_float(u16 bits) { return widen(f16{bits}); }
INLINE u16 float_to_f16(float value) {
  f16 narrowed;
  narrow(narrowed, value);
  return narrowed.bits;
}

INLINE void put(Scope scope, Transfer transfer, int pe, Line at) { move<false>(scope, transfer, pe, at); }
INLINE void get(Scope scope, Transfer transfer, int pe, Line at) { move<true>(scope, transfer, pe, at); }

INLINE void put_value(void* dst, int width, u64 bits, int pe, Line at) {
  check_rank(pe, at);
  if (u64 theirs = mapped(dst, pe)) store_value(theirs, width, bits);
  else if constexpr (IS_LINKED) anyshmem_vendor_put_value(dst, width, bits, pe);
}

INLINE u64 get_value(const void* src, int width, int pe, Line at) {
  check_rank(pe, at);
  u64 theirs = mapped(src, pe);
  if constexpr (IS_LINKED) if (!theirs) return anyshmem_vendor_get_value(src, width, pe);
  return load_value(theirs, width);
}

template <bool COMPLETES> INLINE void order_calls(Scope scope) {
  meet(scope);
  if (thread_in(scope) == 0) {
    COMPLETES ? system_fence() : order_accesses();
    if constexpr (IS_LINKED) anyshmem_vendor_quiet();
  }
  meet(scope);
}

INLINE void fence(Scope scope, Line) { order_calls<false>(scope); }
INLINE void quiet(Scope scope, Line) { order_calls<true>(scope); }

INLINE void signal(void* word, SignalOp op, u64 value, int pe, Line at) {
  check_rank(pe, at);
  if (op == SignalOp::Add && !has_signal_adds()) refuse(ERROR_KERNEL_ADD, pe, at);
  const u64 theirs = mapped(word, pe);
  begin_update();
  update_signal((u64*)word, theirs, op, value, pe);
}

// Only a failure before this kernel matters, which even the L1 cache shows.
INLINE void signal_ready(void* word, u64 value, int pe, Line at) {
  if (IS_LINKED) return signal(word, SignalOp::Set, value, pe, at);
  check_rank(pe, at);
  const u64 theirs = mapped(word, pe);
  if (control()->culprit && has_failed(control())) give_up();
  store_flag((u64*)theirs, value);
}

INLINE void put_signal(Scope scope, Transfer transfer, void* word, SignalOp op, u64 value, int pe, Line at) {
  put(scope, transfer, pe, at);
  if (thread_in(scope) == 0) {
    if constexpr (IS_LINKED) if (!mapped(word, pe)) anyshmem_vendor_fence();
    signal(word, op, value, pe, at);
  }
  meet(scope);
}

INLINE u64 atomic(void* word, int width, AtomicOp op, u64 operand, u64 expected, bool fetches, int pe, Line at) {
  static_assert((int)AtomicOp::Set == ATOMIC_SET + 1 && (int)AtomicOp::FloatAdd == ATOMIC_FLOAT_ADD + 1);
  const int code = op == AtomicOp::Fetch ? ATOMIC_ADD : (int)op - 1;
  check_rank(pe, at);
  begin_update();
  u64 old;
  if constexpr (IS_LINKED) {
    u64 needed = op == AtomicOp::Add && width == 8 && !fetches ? ATOMICS_ADDS : ATOMICS_ALL;
    if (anyshmem_context.atomics < needed) refuse(has_signal_adds() ? ERROR_KERNEL_ATOMIC : ERROR_KERNEL_ADD, pe, at);
    old = vendor_atomic(word, width, code, operand, expected, fetches, pe);
    if (fetches) anyshmem_vendor_acquire(word);
  } else {
    old = apply_atomic(mapped(word, pe), width, code, operand, expected);
  }
  if (fetches) order_accesses();
  return old;
}

INLINE void fail_world(const char* text, u64 bytes, u64 first, u64 second, u64 third, Line at) {
  fail_with_text(control(), text, bytes, {{(u64)at.number, first, second, third}});
  end_thread();
}

// These two end a program's own loop once the world has failed.
INLINE bool test(Condition condition, Line) {
  if (u64 found; is_met(condition, found)) return acquire(condition.word), true;
  if (has_failed(control())) give_up();
  return false;
}

template <class Word> INLINE Word load_acquire(const Word* flag) {
  const u64 culprit = load_relaxed(&control()->culprit);
  const Word found = poll(flag);
  acquire_polled();
  if (culprit && has_failed(control())) give_up();
  return found;
}

template <class Word> INLINE void store_release(Word* flag, Word value) { begin_update(), store_value((u64)flag, sizeof value, value); }

INLINE u64 wait(Scope scope, Condition condition, Line at) {
  __shared__ u64 of_block;
  u64 found = 0;
  by_first(scope, control(), [&]() LARGE_LAMBDA {
    const bool is_over = spin(ERROR_KERNEL_WAIT, details_of(condition, at), [&]() LARGE_LAMBDA { return is_met(condition, found); });
    if (scope == Scope::Block) of_block = found;
    return is_over;
  });
  return scope == Scope::Block ? of_block : scope == Scope::Warp ? of_first_lane(found) : found;
}

template <class Conditions> INLINE u64 wait_any(u64 count, Conditions conditions, Line at) {
  u64 index = 0, found;
  while (!conditions(index).word) index++;
  auto is_any_met = [&]() LARGE_LAMBDA {
    for (index = 0; index < count; index++) {
      if (conditions(index).word && is_met(conditions(index), found)) return true;
    }
    return false;
  };
  if (!spin(ERROR_KERNEL_WAIT, details_of(conditions(index), at), is_any_met)) give_up();
  return index;
}

INLINE void sync(Scope scope, u32 team, u64, Line at) {
  by_first(scope, control(), [&]() LARGE_LAMBDA { return sync_members(team_at(team), at); });
}

}  // namespace gpu
