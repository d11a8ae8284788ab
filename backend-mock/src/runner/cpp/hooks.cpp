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

extern "C" {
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
