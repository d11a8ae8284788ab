// SHMEM calls for kernels: one vocabulary for NVSHMEM, rocSHMEM and the CPU.
//
// Every thread of a call's scope makes it together, with the same arguments, and they synchronize before and after.
// Any single thread makes a call that has no scope. Pointers name this PE's copy of symmetric memory, and `pe` is a
// world rank. docs/kernels.md says what is complete when.
#pragma once

namespace anyshmem {

enum class Scope { Thread, Warp, Block };
enum class SignalOp { Set, Add };
enum class Cmp { Eq, Ne, Gt, Ge, Lt, Le };

// `count` runs of `len` elements, whose starts lie `dst` and `src` elements apart.
struct Strides { decltype(sizeof 0) count, len, dst, src; };

namespace detail {
enum class AtomicOp { Fetch, Set, CompareSwap, Add, And, Or, Xor, Min, Max, SignedMin, SignedMax, FloatAdd };
// Its strides are in bytes.
struct Transfer { void* dst; const void* src; Strides strides; bool is_blocking; };
struct Condition { const void* word; int width; bool is_signed; Cmp cmp; unsigned long long value; int from = -1; };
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
template <class T> constexpr bool IS_INTEGER = T(1) / 2 == 0;
template <class T> constexpr bool IS_SIGNED = T(-1) < T(1);
}  // namespace detail
}  // namespace anyshmem

// The backend's half. It gives the fixed-width integers, ANYSHMEM_CALL (how to declare an inlined device
// function), and in anyshmem::primitives:
//
//   int my_pe(), n_pes()
//   const void* heap();  void* peer_ptr(const void* at, int pe)
//   void* dynamic_shared()
//   void await_previous_kernel(), admit_next_kernel(Line)
//   float f16_to_float(uint16_t);  uint16_t float_to_f16(float)
//   unsigned thread_in(Scope), threads_in(Scope)
//   unsigned world();  int team_rank(unsigned team), team_size(unsigned team), team_member(unsigned team, int rank)
//
// By all threads of the scope, which it synchronizes before and after; a transfer may be empty:
//   void put(Scope, Transfer, int pe, Line), get(Scope, Transfer, int pe, Line)
//   void put_signal(Scope, Transfer, uint64_t* signal, SignalOp, uint64_t value, int pe, Line)
//   uint64_t wait(Scope, Condition, Line)
//   void fence(Scope, Line), quiet(Scope, Line)
//   void sync(Scope, unsigned team, uint64_t signature, Line)    members' signatures must be equal
//
// By one thread; values are zero-extended from `width` bytes:
//   void put_value(void* dst, int width, uint64_t bits, int pe, Line)
//   uint64_t get_value(const void* src, int width, int pe, Line)
//   void signal(uint64_t* signal, SignalOp, uint64_t value, int pe, Line)
//   void signal_ready(uint64_t* signal, uint64_t value, int pe, Line)
//   uint64_t atomic(void* word, int width, AtomicOp, uint64_t operand, uint64_t expected, bool fetches, int pe, Line)
//   void fail_world(const char* text, size_t bytes, uint64_t first, uint64_t second, uint64_t third, Line)
//   bool test(Condition, Line)
//   size_t wait_any(size_t count, Conditions, Line)    `conditions(i)` has no word if `i` is left out; not all are
//   bool is_last_to_count(uint32_t* counter, uint32_t all)    it releases and acquires on this device, and ends at zero
//   Word load_acquire(const Word*);  void store_release(Word*, Word)    for uint32_t and uint64_t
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
  static_assert(sizeof(T) <= 8 && alignof(T) == sizeof(T), "a single value is an aligned 1, 2, 4 or 8 bytes; use put or get");
  return sizeof(T);
}

template <size_t BYTES> struct Word { static_assert(BYTES == 4, "a flag has 32 or 64 bits"); typedef uint32_t Type; };
template <> struct Word<8> { typedef uint64_t Type; };

template <class T> ANYSHMEM_CALL Transfer transfer(T* dst, const T* src, Strides in, bool is_blocking) {
  return {dst, src, {in.count, in.len * sizeof(T), in.dst * sizeof(T), in.src * sizeof(T)}, is_blocking};
}

template <class T> ANYSHMEM_CALL Condition condition(const T* word, Cmp cmp, T value) {
  static_assert((sizeof(T) == 4 || sizeof(T) == 8) && IS_INTEGER<T>, "a wait needs a signal, or an integer of 32 or 64 bits");
  return {word, sizeof(T), IS_SIGNED<T>, cmp, low_bytes<uint64_t>(value)};
}

template <AtomicOp OP, class T> ANYSHMEM_CALL T atomic(const T* word, T operand, T expected, bool fetches, int pe, Line at) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "atomics work on 32 and 64 bits");
  static_assert(IS_INTEGER<T> || OP <= AtomicOp::Add, "a float can only be fetched, set, swapped and added to");
  constexpr AtomicOp op = OP == AtomicOp::Add && !IS_INTEGER<T> ? AtomicOp::FloatAdd
                          : OP == AtomicOp::Min && IS_SIGNED<T> ? AtomicOp::SignedMin
                          : OP == AtomicOp::Max && IS_SIGNED<T> ? AtomicOp::SignedMax : OP;
  return low_bytes<T>(primitives::atomic((void*)word, sizeof(T), op, low_bytes<uint64_t>(operand), low_bytes<uint64_t>(expected), fetches, pe, at));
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

// In a launch that `Grid::early` starts, every thread calls this before any other call, and before it touches global memory.
ANYSHMEM_CALL void await_previous_kernel() { primitives::await_previous_kernel(); }

// Once every block has called this or ended, an early launch behind this one may take its place on the GPU.
ANYSHMEM_CALL void admit_next_kernel(ANYSHMEM_AT) { primitives::admit_next_kernel(at); }

// Each copies `count` elements, or those that `strides` picks. A put's source and a get's destination may be any memory.
#define ANYSHMEM_TRANSFER(name, primitive, is_blocking)                                                          \
  template <class T> ANYSHMEM_CALL void name(Scope scope, T* dst, const T* src, Strides strides, int pe, ANYSHMEM_AT) { \
    primitives::primitive(scope, detail::transfer(dst, src, strides, is_blocking), pe, at);                      \
  }                                                                                                              \
  template <class T> ANYSHMEM_CALL void name(Scope scope, T* dst, const T* src, size_t count, int pe, ANYSHMEM_AT) {    \
    name(scope, dst, src, Strides{1, count, 0, 0}, pe, at);                                                      \
  }
// On return, `src` can be reused.
ANYSHMEM_TRANSFER(put, put, true)
// `src` can be reused once the put has landed.
ANYSHMEM_TRANSFER(put_nbi, put, false)
// On return, `dst` is filled.
ANYSHMEM_TRANSFER(get, get, true)
// `dst` is filled after a quiet, which must come before the block ends.
ANYSHMEM_TRANSFER(get_nbi, get, false)

// A put that then updates a signal there. Whoever sees that update has the elements.
#define ANYSHMEM_PUT_SIGNAL(name, is_blocking)                                                                             \
  template <class T>                                                                                                       \
  ANYSHMEM_CALL void name(Scope scope, T* dst, const T* src, size_t count, uint64_t* signal, SignalOp op, uint64_t value, int pe, ANYSHMEM_AT) { \
    primitives::put_signal(scope, detail::transfer(dst, src, {1, count, 0, 0}, is_blocking), signal, op, value, pe, at);   \
  }
ANYSHMEM_PUT_SIGNAL(put_signal, true)
ANYSHMEM_PUT_SIGNAL(put_signal_nbi, false)

template <class T> ANYSHMEM_CALL void put_value(T* dst, ANYSHMEM_VALUE value, int pe, ANYSHMEM_AT) {
  primitives::put_value(dst, detail::value_width<T>(), detail::low_bytes<uint64_t>(value), pe, at);
}

template <class T> ANYSHMEM_CALL T get_value(const T* src, int pe, ANYSHMEM_AT) {
  return detail::low_bytes<T>(primitives::get_value(src, detail::value_width<T>(), pe, at));
}

ANYSHMEM_CALL void signal_set(uint64_t* signal, uint64_t value, int pe, ANYSHMEM_AT) {
  primitives::signal(signal, SignalOp::Set, value, pe, at);
}

// A `signal_set` that vouches only for what earlier work on the stream did in this PE's own memory. That saves a fence.
ANYSHMEM_CALL void signal_ready(uint64_t* signal, uint64_t value, int pe, ANYSHMEM_AT) {
  primitives::signal_ready(signal, value, pe, at);
}

ANYSHMEM_CALL void signal_add(uint64_t* signal, uint64_t value, int pe, ANYSHMEM_AT) {
  primitives::signal(signal, SignalOp::Add, value, pe, at);
}

// Waits for a signal or an integer of this PE to meet the condition, and gives the value that did.
template <class T> ANYSHMEM_CALL T wait_until(Scope scope, const T* word, Cmp cmp, ANYSHMEM_VALUE value, ANYSHMEM_AT) {
  return (T)primitives::wait(scope, detail::condition(word, cmp, value), at);
}

template <class T> ANYSHMEM_CALL T wait_until(const T* word, Cmp cmp, ANYSHMEM_VALUE value, ANYSHMEM_AT) {
  return wait_until(Scope::Thread, word, cmp, value, at);
}

// The same, for an update that `pe` is to make. A timeout names that PE.
template <class T> ANYSHMEM_CALL T wait_for_pe(int pe, const T* word, Cmp cmp, ANYSHMEM_VALUE value, ANYSHMEM_AT) {
  detail::Condition condition = detail::condition(word, cmp, value);
  condition.from = pe;
  return (T)primitives::wait(Scope::Thread, condition, at);
}

// Whether it meets the condition now. If so, this has the effect of a wait.
template <class T> ANYSHMEM_CALL bool test(const T* word, Cmp cmp, ANYSHMEM_VALUE value, ANYSHMEM_AT) {
  return primitives::test(detail::condition(word, cmp, value), at);
}

// Waits until each word has met the condition, one after the other.
template <class T> ANYSHMEM_CALL void wait_until_all(const T* words, size_t count, Cmp cmp, ANYSHMEM_VALUE value, ANYSHMEM_AT) {
  for (size_t i = 0; i < count; i++) wait_until(words + i, cmp, value, at);
}

// Gives the index of a word that has met the condition, or `count` if that is zero.
template <class T> ANYSHMEM_CALL size_t wait_until_any(const T* words, size_t count, Cmp cmp, ANYSHMEM_VALUE value, ANYSHMEM_AT) {
  return count ? primitives::wait_any(count, [=](size_t i) { return detail::condition(words + i, cmp, value); }, at) : 0;
}

// For flags of the program's own, in global memory of this PE or through `peer_ptr`. Whoever loads what was stored sees
// all that was complete for the storing thread.
template <class T> ANYSHMEM_CALL T load_acquire(const T* flag) {
  return detail::low_bytes<T>(primitives::load_acquire((const typename detail::Word<sizeof(T)>::Type*)flag));
}

template <class T> ANYSHMEM_CALL void store_release(T* flag, ANYSHMEM_VALUE value) {
  typedef typename detail::Word<sizeof(T)>::Type Word;
  primitives::store_release((Word*)flag, detail::low_bytes<Word>(value));
}

// By all threads of every block. It is true in the block that comes last, which then sees all that was complete for the
// others. `counter` is in this PE's global memory, and is zero before and after.
ANYSHMEM_CALL bool is_last_block(uint32_t* counter) {
  const uint32_t blocks = gridDim.x * gridDim.y * gridDim.z;
  __syncthreads();
  return blocks == 1 || __syncthreads_or(primitives::thread_in(Scope::Block) == 0 && primitives::is_last_to_count(counter, blocks));
}

// Atomics on 32 and 64 bits. Those that return give the old value, and have landed by then.
#define ANYSHMEM_ATOMIC(plain, fetching, op)                                                     \
  template <class T> ANYSHMEM_CALL void plain(T* word, ANYSHMEM_VALUE value, int pe, ANYSHMEM_AT) { \
    detail::atomic<detail::AtomicOp::op, T>(word, value, 0, false, pe, at);                      \
  }                                                                                              \
  template <class T> ANYSHMEM_CALL T fetching(T* word, ANYSHMEM_VALUE value, int pe, ANYSHMEM_AT) { \
    return detail::atomic<detail::AtomicOp::op, T>(word, value, 0, true, pe, at);                \
  }
ANYSHMEM_ATOMIC(atomic_set, atomic_swap, Set)
ANYSHMEM_ATOMIC(atomic_add, atomic_fetch_add, Add)
ANYSHMEM_ATOMIC(atomic_and, atomic_fetch_and, And)
ANYSHMEM_ATOMIC(atomic_or, atomic_fetch_or, Or)
ANYSHMEM_ATOMIC(atomic_xor, atomic_fetch_xor, Xor)
ANYSHMEM_ATOMIC(atomic_min, atomic_fetch_min, Min)
ANYSHMEM_ATOMIC(atomic_max, atomic_fetch_max, Max)

template <class T> ANYSHMEM_CALL T atomic_fetch(const T* word, int pe, ANYSHMEM_AT) {
  return detail::atomic<detail::AtomicOp::Fetch, T>(word, 0, 0, true, pe, at);
}

// Floats are compared by their bits.
template <class T>
ANYSHMEM_CALL T atomic_compare_swap(T* word, ANYSHMEM_VALUE expected, ANYSHMEM_VALUE value, int pe, ANYSHMEM_AT) {
  return detail::atomic<detail::AtomicOp::CompareSwap, T>(word, value, expected, true, pe, at);
}

// Fails the world with a message, in which each `{}` stands for the next value, and ends the calling thread.
template <size_t BYTES>
ANYSHMEM_CALL void fail_world(const char (&text)[BYTES], int64_t first = 0, int64_t second = 0, int64_t third = 0, ANYSHMEM_AT) {
  static_assert(BYTES <= 256, "a kernel's message has at most 255 bytes");
  primitives::fail_world(text, BYTES, first, second, third, at);
}

// The block's earlier puts, signals and atomics to each PE land before its later ones to that PE.
ANYSHMEM_CALL void fence(Scope scope = Scope::Thread, ANYSHMEM_AT) { primitives::fence(scope, at); }

// Returns once the block's earlier puts, signals, atomics and non-blocking gets have landed.
ANYSHMEM_CALL void quiet(Scope scope = Scope::Thread, ANYSHMEM_AT) { primitives::quiet(scope, at); }

}  // namespace anyshmem

#include <anyshmem_teams.cuh>

// Short forms for `Scope::Block`, and for the world.
namespace anyshmem {

#define ANYSHMEM_BY_BLOCK(name)                                                                                  \
  template <class T> ANYSHMEM_CALL void name##_block(T* dst, const T* src, size_t count, int pe, ANYSHMEM_AT) { \
    name(Scope::Block, dst, src, count, pe, at);                                                                 \
  }
ANYSHMEM_BY_BLOCK(put)
ANYSHMEM_BY_BLOCK(get)
ANYSHMEM_BY_BLOCK(get_nbi)

template <class T>
ANYSHMEM_CALL void put_signal_block(T* dst, const T* src, size_t count, uint64_t* signal, SignalOp op, uint64_t value, int pe, ANYSHMEM_AT) {
  put_signal(Scope::Block, dst, src, count, signal, op, value, pe, at);
}

template <class T> ANYSHMEM_CALL T wait_until_block(const T* word, Cmp cmp, ANYSHMEM_VALUE value, ANYSHMEM_AT) {
  return wait_until(Scope::Block, word, cmp, value, at);
}

ANYSHMEM_CALL void fence_block(ANYSHMEM_AT) { fence(Scope::Block, at); }
ANYSHMEM_CALL void quiet_block(ANYSHMEM_AT) { quiet(Scope::Block, at); }
ANYSHMEM_CALL void sync_block(ANYSHMEM_AT) { sync(Scope::Block, Team::world(), at); }
ANYSHMEM_CALL void barrier_block(ANYSHMEM_AT) { barrier(Scope::Block, Team::world(), at); }

}  // namespace anyshmem

#undef ANYSHMEM_AT
#undef ANYSHMEM_VALUE
#undef ANYSHMEM_TRANSFER
#undef ANYSHMEM_PUT_SIGNAL
#undef ANYSHMEM_ATOMIC
#undef ANYSHMEM_BY_BLOCK
