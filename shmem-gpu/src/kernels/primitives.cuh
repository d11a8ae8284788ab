// A GPU's half of anyshmem.cuh. Mapped peers get plain loads and stores, and every spin is our own.
//
// Unless every PE is mapped over a link with atomics, IS_LINKED is true. The vendor then reaches the
// unmapped peers, and does all atomics and signals, because a GPU's are not atomic with a network's.

// The host fills it once the module is loaded.
extern "C" { __device__ ModuleContext anyshmem_context; }

INLINE Control* control() { return anyshmem_context.control; }
INLINE u32 block_thread() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
INLINE u32 block_threads() { return blockDim.x * blockDim.y * blockDim.z; }

// Ends a thread whose world has failed.
INLINE void give_up() {
  hold_stream(control());
  end_thread();
}

INLINE void refuse(u64 code, int pe, Line at) {
  fail(control(), code, {{(u64)at.number, (u64)pe, anyshmem_context.n_pes}}, nullptr, 0);
  give_up();
}

INLINE void check_rank(int pe, Line at) {
  if ((u64)pe >= anyshmem_context.n_pes) refuse(ERROR_KERNEL_RANK, pe, at);
}

// Where `pe`'s copy is, or zero.
INLINE u64 mapped(const void* mine, int pe) {
  u64 base = ((const u64*)((u8*)control() + CONTROL_BASES))[pe];
  return base ? base + ((u64)mine - (u64)control()) : 0;
}

// What a block has computed since a wait of one of its threads failed must not look like a result. This
// also ends a program's own loop around an atomic.
INLINE void begin_update() {
  if (has_failed(control())) give_up();
  order_accesses();
}

INLINE bool holds(u64 found, Cmp cmp, u64 value) {
  switch (cmp) {
    case Cmp::Eq: return found == value;
    case Cmp::Ne: return found != value;
    case Cmp::Gt: return found > value;
    case Cmp::Ge: return found >= value;
    case Cmp::Lt: return found < value;
    default: return found <= value;
  }
}

// False if the world has failed. A timeout is reported as `code`.
INLINE bool spin(const void* word, int width, Cmp cmp, u64 value, u64& found, u64 code, Details details) {
  for (Deadline deadline(control());;) {
    found = width == 4 ? poll((const u32*)word) : poll((const u64*)word);
    if (holds(found, cmp, value)) break;
    if (!deadline.is_over()) continue;
    if (deadline.verdict == TIMED_OUT) fail(control(), code, details, nullptr, 0);
    return false;
  }
  acquire_polled();
  if constexpr (IS_LINKED) anyshmem_vendor_acquire(word);
  return true;
}

INLINE bool await(const void* word, int width, Cmp cmp, u64 value, u64& found, Line at) {
  return spin(word, width, cmp, value, found, ERROR_KERNEL_WAIT, {{(u64)at.number, (u64)word - (u64)control(), (u64)cmp, value}});
}

INLINE int atomic_code(AtomicOp op) {
  switch (op) {
    case AtomicOp::Set: return ATOMIC_SET;
    case AtomicOp::CompareSwap: return ATOMIC_COMPARE_SWAP;
    case AtomicOp::And: return ATOMIC_AND;
    case AtomicOp::Or: return ATOMIC_OR;
    case AtomicOp::Xor: return ATOMIC_XOR;
    default: return ATOMIC_ADD;
  }
}

template <class T> INLINE T apply(T* word, AtomicOp op, T operand, T expected) {
  switch (op) {
    case AtomicOp::Set: return atomicExch_system(word, operand);
    case AtomicOp::CompareSwap: return atomicCAS_system(word, expected, operand);
    case AtomicOp::And: return atomicAnd_system(word, operand);
    case AtomicOp::Or: return atomicOr_system(word, operand);
    case AtomicOp::Xor: return atomicXor_system(word, operand);
    default: return atomicAdd_system(word, operand);
  }
}

INLINE bool has_signal_adds() { return !IS_LINKED || anyshmem_context.atomics != ATOMICS_NONE; }

INLINE void update_signal(u64* signal, SignalOp op, u64 value, int pe) {
  if constexpr (IS_LINKED) anyshmem_vendor_signal(signal, op == SignalOp::Add, value, pe);
  else apply<u64>((u64*)mapped(signal, pe), op == SignalOp::Add ? AtomicOp::Add : AtomicOp::Set, value, 0);
}

// A dissemination barrier: in each round, tell the PE at twice the last distance, and hear from the one as
// far behind. The epoch lives in memory, so that a graph can replay.
INLINE bool sync_world(Line at) {
  u64 *words = (u64*)((u8*)control() + KERNEL_SYNC), epoch = ++words[0], found;
  u64 rank = anyshmem_context.rank, n_pes = anyshmem_context.n_pes;
  for (u64 round = 1, distance = 1; distance < n_pes; round++, distance *= 2) {
    if (has_failed(control())) return false;
    order_accesses();
    // A network may reorder two sets. Without one, the word's only writer can store to it.
    bool adds = has_signal_adds();
    update_signal(words + round, adds ? SignalOp::Add : SignalOp::Set, adds ? 1 : epoch, (rank + distance) % n_pes);
    Details details = {{(u64)at.number, (rank + n_pes - distance) % n_pes}};
    if (!spin(words + round, 8, Cmp::Ge, epoch, found, ERROR_KERNEL_SYNC, details)) return false;
  }
  return true;
}

namespace gpu {

INLINE int my_pe() { return anyshmem_context.rank; }
INLINE int n_pes() { return anyshmem_context.n_pes; }

INLINE void* peer_ptr(const void* mine, int pe) {
  return (u64)pe < anyshmem_context.n_pes ? (void*)mapped(mine, pe) : nullptr;
}

INLINE void* dynamic_shared() {
  extern __shared__ Pair anyshmem_dynamic_shared[];
  return anyshmem_dynamic_shared;
}

INLINE float f16_to_float(u16 bits) { return widen(f16{bits}); }
INLINE u16 float_to_f16(float value) {
  f16 narrowed;
  narrow(narrowed, value);
  return narrowed.bits;
}

INLINE void put(void* dst, const void* src, u64 bytes, int pe, Line at) {
  check_rank(pe, at);
  if (u64 theirs = mapped(dst, pe)) copy_bytes(theirs, (u64)src, bytes, block_thread(), block_threads());
  else if constexpr (IS_LINKED) if (bytes) anyshmem_vendor_put(dst, src, bytes, pe);
}

INLINE void get(void* dst, const void* src, u64 bytes, int pe, bool is_blocking, Line at) {
  check_rank(pe, at);
  if (u64 theirs = mapped(src, pe)) copy_bytes((u64)dst, theirs, bytes, block_thread(), block_threads());
  else if constexpr (IS_LINKED) if (bytes) anyshmem_vendor_get(dst, src, bytes, is_blocking, pe);
}

INLINE void put_value(void* dst, int width, u64 bits, int pe, Line at) {
  check_rank(pe, at);
  if (u64 theirs = mapped(dst, pe)) {
    if (width == 1) *(volatile u8*)theirs = bits;
    else if (width == 2) *(volatile u16*)theirs = bits;
    else if (width == 4) *(volatile u32*)theirs = bits;
    else *(volatile u64*)theirs = bits;
  } else if constexpr (IS_LINKED) {
    anyshmem_vendor_put_value(dst, width, bits, pe);
  }
}

INLINE u64 get_value(const void* src, int width, int pe, Line at) {
  check_rank(pe, at);
  u64 theirs = mapped(src, pe);
  if constexpr (IS_LINKED) if (!theirs) return anyshmem_vendor_get_value(src, width, pe);
  if (width == 1) return *(volatile u8*)theirs;
  if (width == 2) return *(volatile u16*)theirs;
  if (width == 4) return *(volatile u32*)theirs;
  return *(volatile u64*)theirs;
}

INLINE void fence(Line) {
  order_accesses();
  if constexpr (IS_LINKED) anyshmem_vendor_quiet();
}

INLINE void quiet(Line) {
  system_fence();
  if constexpr (IS_LINKED) anyshmem_vendor_quiet();
}

INLINE void signal(void* word, SignalOp op, u64 value, int pe, Line at) {
  check_rank(pe, at);
  if (op == SignalOp::Add && !has_signal_adds()) refuse(ERROR_KERNEL_ADD, pe, at);
  begin_update();
  update_signal((u64*)word, op, value, pe);
}

// NVSHMEM's own put-with-signal has a uint64_t in its mangled name, which NVRTC spells differently.
INLINE void put_signal(void* dst, const void* src, u64 bytes, void* word, SignalOp op, u64 value, int pe, Line at) {
  put(dst, src, bytes, pe, at);
  block_barrier();
  if (block_thread() != 0) return;
  if constexpr (IS_LINKED) if (!mapped(dst, pe)) anyshmem_vendor_fence();
  signal(word, op, value, pe, at);
}

INLINE u64 atomic(void* word, int width, AtomicOp op, u64 operand, u64 expected, bool fetches, int pe, Line at) {
  check_rank(pe, at);
  begin_update();
  u64 old;
  if constexpr (IS_LINKED) {
    u64 needed = op == AtomicOp::Add && width == 8 && !fetches ? ATOMICS_ADDS : ATOMICS_ALL;
    if (anyshmem_context.atomics < needed) refuse(has_signal_adds() ? ERROR_KERNEL_ATOMIC : ERROR_KERNEL_ADD, pe, at);
    old = anyshmem_vendor_atomic(word, width, atomic_code(op), operand, expected, fetches, pe);
    if (fetches) anyshmem_vendor_acquire(word);
  } else if (width == 4) {
    old = apply<u32>((u32*)mapped(word, pe), op, operand, expected);
  } else {
    old = apply<u64>((u64*)mapped(word, pe), op, operand, expected);
  }
  if (fetches) order_accesses();
  return old;
}

INLINE u64 wait(const void* word, int width, Cmp cmp, u64 value, Line at) {
  u64 found;
  if (!await(word, width, cmp, value, found, at)) give_up();
  return found;
}

INLINE u64 wait_block(const void* word, int width, Cmp cmp, u64 value, Line at) {
  __shared__ u64 shared;
  u64 found = 0;
  bool failed = block_thread() == 0 && !await(word, width, cmp, value, found, at);
  if (block_thread() == 0) shared = found;
  if (failed) hold_stream(control());
  if (block_any(failed)) end_thread();
  return shared;
}

INLINE void sync(Line at) {
  bool failed = block_thread() == 0 && !sync_world(at);
  if (failed) hold_stream(control());
  if (block_any(failed)) end_thread();
}

}  // namespace gpu
