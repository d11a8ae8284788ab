// SHMEM calls for kernels: one vocabulary for NVSHMEM, rocSHMEM and the CPU.
//
// Every thread of a block makes a `_block` call together, with the same arguments, and it acts as
// __syncthreads() before and after. Any single thread makes the others. Pointers name this PE's copy of
// symmetric memory, and `pe` is a world rank. docs/kernels.md says what is complete when.
#pragma once

namespace anyshmem {

enum class SignalOp { Set, Add };
enum class Cmp { Eq, Ne, Gt, Ge, Lt, Le };

namespace detail {
enum class AtomicOp { Fetch, Set, CompareSwap, Add, And, Or, Xor };
// The line of the program that made a call, for reports.
#ifdef ANYSHMEM_ON_CPU
using cpu::Line;
#define ANYSHMEM_AT ANYSHMEM_HERE
#else
struct Line { int number; };
// With the type named before the braces, g++ gives this line and not the caller's.
#define ANYSHMEM_AT detail::Line at = {__builtin_LINE()}
#endif
// Keeps an argument from taking part in deduction, so that `atomic_add(word, 1, pe)` fits any word.
template <class T> struct Same { typedef T Type; };
template <class T> struct Never { static constexpr bool value = false; };
}  // namespace detail
}  // namespace anyshmem

// The backend's half. It gives the fixed-width integers, size_t, ANYSHMEM_CALL (how to declare an
// inlined device function), and in anyshmem::primitives:
//
//   int my_pe(), n_pes()
//   void* peer_ptr(const void* at, int pe)
//   void* dynamic_shared()
//   float f16_to_float(uint16_t);  uint16_t float_to_f16(float)
//
// By all threads of a block, between two __syncthreads(); `bytes` may be zero:
//   void put(void* dst, const void* src, size_t bytes, int pe, Line)
//   void get(void* dst, const void* src, size_t bytes, int pe, bool is_blocking, Line)
//   void put_signal(void* dst, const void* src, size_t bytes, uint64_t* signal, SignalOp, uint64_t value, int pe, Line)
//   uint64_t wait_block(const void* word, int width, Cmp, uint64_t value, Line)
//   void sync(Line)
//
// By one thread; values are zero-extended from `width` bytes:
//   void put_value(void* dst, int width, uint64_t bits, int pe, Line)
//   uint64_t get_value(const void* src, int width, int pe, Line)
//   void signal(uint64_t* signal, SignalOp, uint64_t value, int pe, Line)
//   uint64_t atomic(void* word, int width, AtomicOp, uint64_t operand, uint64_t expected, bool fetches, int pe, Line)
//   uint64_t wait(const void* word, int width, Cmp, uint64_t value, Line)
//   void fence(Line), quiet(Line)
//
// A wait that cannot succeed, because the world has failed, never returns: it ends its callers.
#include <anyshmem_primitives.cuh>

#define ANYSHMEM_VALUE typename detail::Same<T>::Type

namespace anyshmem {

namespace detail {
template <class To, class From> ANYSHMEM_CALL To low_bytes(From from) {
  To to{};
  memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}

template <class T> ANYSHMEM_CALL int value_width() {
  static_assert(sizeof(T) <= 8 && alignof(T) == sizeof(T), "a single value is an aligned 1, 2, 4 or 8 bytes; use put_block or get_block");
  return sizeof(T);
}

template <class T> ANYSHMEM_CALL int word_width() {
  static_assert((sizeof(T) == 4 || sizeof(T) == 8) && T(1) / 2 == 0 && T(-1) > 0, "a wait needs a signal or a uint32_t");
  return sizeof(T);
}

template <class T> ANYSHMEM_CALL T atomic(const T* word, AtomicOp op, T operand, T expected, bool fetches, int pe, Line at) {
  static_assert((sizeof(T) == 4 || sizeof(T) == 8) && T(1) / 2 == 0, "atomics work on 32- and 64-bit integers");
  return (T)primitives::atomic((void*)word, sizeof(T), op, low_bytes<uint64_t>(operand), low_bytes<uint64_t>(expected), fetches, pe, at);
}
}  // namespace detail

// Half types, with the bits of Rust's. They turn into float by themselves, and round to nearest even.
struct f16 {
  uint16_t bits;
  f16() = default;
  ANYSHMEM_CALL explicit f16(float value) : bits(primitives::float_to_f16(value)) {}
  ANYSHMEM_CALL operator float() const { return primitives::f16_to_float(bits); }
};

struct bf16 {
  uint16_t bits;
  bf16() = default;
  ANYSHMEM_CALL explicit bf16(float value) {
    uint32_t wide = detail::low_bytes<uint32_t>(value);
    bits = (value != value ? wide | 0x400000 : wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  ANYSHMEM_CALL operator float() const { return detail::low_bytes<float>((uint32_t)bits << 16); }
};

ANYSHMEM_CALL int my_pe() { return primitives::my_pe(); }
ANYSHMEM_CALL int n_pes() { return primitives::n_pes(); }

// `pe`'s copy, for plain loads and stores, or null if that PE is not mapped.
template <class T> ANYSHMEM_CALL T* peer_ptr(T* mine, int pe) { return (T*)primitives::peer_ptr(mine, pe); }

// The block's dynamic shared memory, aligned to 16 bytes.
template <class T> ANYSHMEM_CALL T* dynamic_shared() { return (T*)primitives::dynamic_shared(); }

// Copies `count` elements to `pe`. On return, `src` can be reused.
template <class T> ANYSHMEM_CALL void put_block(T* dst, const T* src, size_t count, int pe, ANYSHMEM_AT) {
  __syncthreads();
  primitives::put(dst, src, count * sizeof(T), pe, at);
  __syncthreads();
}

// The same, and then updates a signal there. Whoever sees that update has the elements.
template <class T>
ANYSHMEM_CALL void put_signal_block(T* dst, const T* src, size_t count, uint64_t* signal, SignalOp op, uint64_t value, int pe, ANYSHMEM_AT) {
  __syncthreads();
  primitives::put_signal(dst, src, count * sizeof(T), signal, op, value, pe, at);
  __syncthreads();
}

// Copies `count` elements from `pe`. On return, `dst` is filled.
template <class T> ANYSHMEM_CALL void get_block(T* dst, const T* src, size_t count, int pe, ANYSHMEM_AT) {
  __syncthreads();
  primitives::get(dst, src, count * sizeof(T), pe, true, at);
  __syncthreads();
}

// Starts such a copy. `dst` is filled after the block's next quiet, which must come before it ends.
template <class T> ANYSHMEM_CALL void get_nbi_block(T* dst, const T* src, size_t count, int pe, ANYSHMEM_AT) {
  __syncthreads();
  primitives::get(dst, src, count * sizeof(T), pe, false, at);
  __syncthreads();
}

template <class T> ANYSHMEM_CALL void put_value(T* dst, ANYSHMEM_VALUE value, int pe, ANYSHMEM_AT) {
  primitives::put_value(dst, detail::value_width<T>(), detail::low_bytes<uint64_t>(value), pe, at);
}

template <class T> ANYSHMEM_CALL T get_value(const T* src, int pe, ANYSHMEM_AT) {
  return detail::low_bytes<T>(primitives::get_value(src, detail::value_width<T>(), pe, at));
}

ANYSHMEM_CALL void signal_set(uint64_t* signal, uint64_t value, int pe, ANYSHMEM_AT) {
  primitives::signal(signal, SignalOp::Set, value, pe, at);
}

ANYSHMEM_CALL void signal_add(uint64_t* signal, uint64_t value, int pe, ANYSHMEM_AT) {
  primitives::signal(signal, SignalOp::Add, value, pe, at);
}

// Waits for a signal or a uint32_t of this PE to meet the condition, and gives the value that did.
template <class T> ANYSHMEM_CALL T wait_until(const T* word, Cmp cmp, ANYSHMEM_VALUE value, ANYSHMEM_AT) {
  return (T)primitives::wait(word, detail::word_width<T>(), cmp, value, at);
}

template <class T> ANYSHMEM_CALL T wait_until_block(const T* word, Cmp cmp, ANYSHMEM_VALUE value, ANYSHMEM_AT) {
  __syncthreads();
  T found = (T)primitives::wait_block(word, detail::word_width<T>(), cmp, value, at);
  __syncthreads();
  return found;
}

// Atomics on 32- and 64-bit integers. Those that return give the old value, and have landed by then.
#define ANYSHMEM_ATOMIC(plain, fetching, op)                                                     \
  template <class T> ANYSHMEM_CALL void plain(T* word, ANYSHMEM_VALUE value, int pe, ANYSHMEM_AT) { \
    detail::atomic<T>(word, detail::AtomicOp::op, value, 0, false, pe, at);                      \
  }                                                                                              \
  template <class T> ANYSHMEM_CALL T fetching(T* word, ANYSHMEM_VALUE value, int pe, ANYSHMEM_AT) { \
    return detail::atomic<T>(word, detail::AtomicOp::op, value, 0, true, pe, at);                \
  }
ANYSHMEM_ATOMIC(atomic_set, atomic_swap, Set)
ANYSHMEM_ATOMIC(atomic_add, atomic_fetch_add, Add)
ANYSHMEM_ATOMIC(atomic_and, atomic_fetch_and, And)
ANYSHMEM_ATOMIC(atomic_or, atomic_fetch_or, Or)
ANYSHMEM_ATOMIC(atomic_xor, atomic_fetch_xor, Xor)

template <class T> ANYSHMEM_CALL T atomic_fetch(const T* word, int pe, ANYSHMEM_AT) {
  return detail::atomic<T>(word, detail::AtomicOp::Fetch, 0, 0, true, pe, at);
}

template <class T>
ANYSHMEM_CALL T atomic_compare_swap(T* word, ANYSHMEM_VALUE expected, ANYSHMEM_VALUE value, int pe, ANYSHMEM_AT) {
  return detail::atomic<T>(word, detail::AtomicOp::CompareSwap, value, expected, true, pe, at);
}

// The block's earlier puts, signals and atomics to each PE land before its later ones to that PE.
ANYSHMEM_CALL void fence(ANYSHMEM_AT) { primitives::fence(at); }

// Returns once the block's earlier puts, signals, atomics and non-blocking gets have landed.
ANYSHMEM_CALL void quiet(ANYSHMEM_AT) { primitives::quiet(at); }

ANYSHMEM_CALL void fence_block(ANYSHMEM_AT) {
  __syncthreads();
  if (threadIdx.x + threadIdx.y + threadIdx.z == 0) primitives::fence(at);
  __syncthreads();
}

ANYSHMEM_CALL void quiet_block(ANYSHMEM_AT) {
  __syncthreads();
  if (threadIdx.x + threadIdx.y + threadIdx.z == 0) primitives::quiet(at);
  __syncthreads();
}

// Waits until one block of every PE has arrived. It completes nothing. On each PE, one block at a time
// may be in a sync or a barrier.
ANYSHMEM_CALL void sync_block(ANYSHMEM_AT) {
  __syncthreads();
  primitives::sync(at);
  __syncthreads();
}

// A quiet, then a sync.
ANYSHMEM_CALL void barrier_block(ANYSHMEM_AT) {
  quiet_block(at);
  sync_block(at);
}

// Not every vendor has these in a kernel.
#define ANYSHMEM_HOST_ONLY(name)                                                                    \
  template <class... Any> ANYSHMEM_CALL void name##_block(Any...) {                                 \
    static_assert(detail::Never<void(Any...)>::value,                                               \
                  "a kernel cannot do " #name "; end it, and queue PeStream::" #name " from the host"); \
  }
ANYSHMEM_HOST_ONLY(broadcast)
ANYSHMEM_HOST_ONLY(all_gather)
ANYSHMEM_HOST_ONLY(all_to_all)
ANYSHMEM_HOST_ONLY(all_to_all_v)
ANYSHMEM_HOST_ONLY(reduce_scatter)
ANYSHMEM_HOST_ONLY(all_reduce)

}  // namespace anyshmem

#undef ANYSHMEM_AT
#undef ANYSHMEM_VALUE
#undef ANYSHMEM_ATOMIC
#undef ANYSHMEM_HOST_ONLY
