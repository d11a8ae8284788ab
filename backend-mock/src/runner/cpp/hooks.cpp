// Stands in for the thread sanitizer's runtime, which is never linked. Code built with
// -fsanitize=thread calls these before each access. It follows runtime.cpp in one translation unit.

#define FROM __builtin_return_address(0)

#define HOOKS(kind, bytes, load, store)                                         \
  void __tsan_##kind##read##bytes(void* at) { note(at, bytes, load, FROM); }    \
  void __tsan_##kind##write##bytes(void* at) { note(at, bytes, store, FROM); }
#define SIZED(kind, bytes) HOOKS(kind, bytes, LOAD, STORE)
// On a GPU, a volatile access of up to 8 bytes is a relaxed atomic.
#define FLAG(bytes) HOOKS(volatile_, bytes, FLAG_LOAD, FLAG_STORE)

// The kernel's own calls come here under the first prefix, and some compilers emit the second.
#define RANGES(prefix)                                                                                         \
  void* prefix##memmove(void* dst, const void* src, size_t bytes) {                                            \
    return note(src, bytes, LOAD, FROM), note(dst, bytes, STORE, FROM), memmove(dst, src, bytes);              \
  }                                                                                                            \
  void* prefix##memcpy(void* dst, const void* src, size_t bytes) __attribute__((alias(#prefix "memmove")));    \
  void* prefix##memset(void* dst, int byte, size_t bytes) { return note(dst, bytes, STORE, FROM), memset(dst, byte, bytes); }

// Does the part of `order` that is among `sides`. g++ keeps flags of its own above the order.
[[gnu::noinline]] static void fence_for(int order, unsigned sides) {
  order &= 7;
  if (order < __ATOMIC_RELEASE) sides &= ACQUIRES;
  if (order == __ATOMIC_RELEASE) sides &= RELEASES;
  if (block && sides && order != __ATOMIC_RELAXED) fence_memory(FOR_SYSTEM | sides);
}

// Every module builds all the hooks, so they share this.
[[gnu::noinline]] static void begin_atomic(const void* at, size_t bytes, Mode mode, int order, void* from) {
  if (mode != FLAG_LOAD) fence_for(order, RELEASES);
  if (block) poll();
  note(at, bytes, mode, from);
}

// The compiler's own atomics, which HIP's sources use: an access between fences.
#define ATOMIC(mode, result)                       \
  begin_atomic(at, sizeof *at, mode, order, FROM); \
  const auto found = result;                       \
  return fence_for(order, ACQUIRES), found;
#define UPDATE(T, bits, name, builtin)                                     \
  T __tsan_atomic##bits##_##name(T* at, T value, int order) {              \
    ATOMIC(SYSTEM_ATOMIC, __atomic_##builtin(at, value, __ATOMIC_SEQ_CST)) \
  }
#define FETCH(T, bits, name) UPDATE(T, bits, fetch_##name, fetch_##name)
#define SWAP(T, bits, strength)                                                                                        \
  int __tsan_atomic##bits##_compare_exchange_##strength(T* at, T* expected, T value, int order, int) {                 \
    ATOMIC(SYSTEM_ATOMIC, __atomic_compare_exchange_n(at, expected, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) \
  }
#define ATOMICS(T, bits)                                                                                  \
  T __tsan_atomic##bits##_load(const T* at, int order) {                                                  \
    ATOMIC(FLAG_LOAD, __atomic_load_n(at, __ATOMIC_SEQ_CST))                                              \
  }                                                                                                       \
  void __tsan_atomic##bits##_store(T* at, T value, int order) {                                           \
    begin_atomic(at, sizeof *at, FLAG_STORE, order, FROM), __atomic_store_n(at, value, __ATOMIC_SEQ_CST); \
  }                                                                                                       \
  T __tsan_atomic##bits##_compare_exchange_val(T* at, T expected, T value, int order, int) {              \
    ATOMIC(SYSTEM_ATOMIC, __sync_val_compare_and_swap(at, expected, value))                               \
  }                                                                                                       \
  UPDATE(T, bits, exchange, exchange_n) SWAP(T, bits, strong) SWAP(T, bits, weak)                         \
  FETCH(T, bits, add) FETCH(T, bits, sub) FETCH(T, bits, and) FETCH(T, bits, or) FETCH(T, bits, xor) FETCH(T, bits, nand)

extern "C" {
ATOMICS(unsigned char, 8) ATOMICS(unsigned short, 16) ATOMICS(unsigned, 32) ATOMICS(u64, 64)
void __tsan_atomic_thread_fence(int order) { fence_for(order, ACQUIRES | RELEASES); }
void __tsan_atomic_signal_fence(int) {}

SIZED(, 1) SIZED(, 2) SIZED(, 4) SIZED(, 8) SIZED(, 16)
SIZED(unaligned_, 2) SIZED(unaligned_, 4) SIZED(unaligned_, 8) SIZED(unaligned_, 16)
FLAG(1) FLAG(2) FLAG(4) FLAG(8) SIZED(volatile_, 16)
SIZED(unaligned_volatile_, 2) SIZED(unaligned_volatile_, 4) SIZED(unaligned_volatile_, 8) SIZED(unaligned_volatile_, 16)
RANGES(anyshmem_) RANGES(__tsan_)

void __tsan_read_range(void* at, size_t bytes) { note(at, bytes, LOAD, FROM); }
void __tsan_write_range(void* at, size_t bytes) { note(at, bytes, STORE, FROM); }
void __tsan_vptr_read(void** at) { note(at, sizeof *at, LOAD, FROM); }
void __tsan_vptr_update(void** at, void*) { note(at, sizeof *at, STORE, FROM); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
}
