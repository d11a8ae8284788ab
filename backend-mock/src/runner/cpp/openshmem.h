// What NVSHMEM's and rocSHMEM's device calls share: OpenSHMEM's families, over ours.
//
// A vendor's header says how to spell a call, before it expands these lists:
//   ANYSHMEM_SINGLE(Result, stem, body, parameters...)   one that a thread makes
//   ANYSHMEM_SCOPED(Result, stem, body, parameters...)   one for each scope, which `body` knows as `scope`
// ANYSHMEM_OWN names its namespace, whose `comparison` and `signal_op` give ours for its constants.
#pragma once
#pragma GCC system_header

#include <anyshmem.cuh>

// The checker then lets a fence or a quiet cover the whole PE.
extern "C" __attribute__((visibility("default"), weak)) const char anyshmem_has_vendor = 1;

namespace anyshmem::vendor {

template <class T, class U> constexpr bool ARE_ALIKE = __is_same(const volatile T, const volatile U);
template <> constexpr bool ARE_ALIKE<long, long long> = true;
template <> constexpr bool ARE_ALIKE<long long, long> = true;
template <> constexpr bool ARE_ALIKE<unsigned long, unsigned long long> = true;
template <> constexpr bool ARE_ALIKE<unsigned long long, unsigned long> = true;

// A `T*`. Whether `uint64_t` is `long` or `long long` depends on the compiler, so it takes either.
template <class T> struct At {
  T* at;
  ANYSHMEM_CALL At(decltype(nullptr)) : at(nullptr) {}
  template <class U> requires ARE_ALIKE<T, U> ANYSHMEM_CALL At(const volatile U* given) : at((T*)given) {}
};

// The words of a call for several, but for those whose `status` is set.
template <class T> struct Words {
  const T* first;
  size_t count;
  const int* status;
  Cmp cmp;
  // One for each word, or null.
  const T* values;
  T value;
  cpu::Line at;

  ANYSHMEM_CALL bool has(size_t i) const { return !status || !status[i]; }
  ANYSHMEM_CALL T value_for(size_t i) const { return values ? values[i] : value; }
  ANYSHMEM_CALL detail::Condition operator()(size_t i) const { return detail::condition(has(i) ? first + i : nullptr, cmp, value_for(i)); }

  // Gives how many are met, up to `most`, and stores their indices.
  ANYSHMEM_CALL size_t test_some(size_t* indices, size_t most) const {
    size_t found = 0;
    for (size_t i = 0; i < count && found < most; i++) {
      if (has(i) && test(first + i, cmp, value_for(i), at)) indices[found++] = i;
    }
    return found;
  }
  ANYSHMEM_CALL size_t test_any(size_t index = SIZE_MAX) const { return test_some(&index, 1), index; }
  ANYSHMEM_CALL bool test_all() const {
    for (size_t i = 0; i < count; i++) {
      if (has(i) && !test(first + i, cmp, value_for(i), at)) return false;
    }
    return true;
  }
  ANYSHMEM_CALL void wait_all() const {
    for (size_t i = 0; i < count; i++) {
      if (has(i)) wait_until(first + i, cmp, value_for(i), at);
    }
  }
  ANYSHMEM_CALL size_t wait_any() const {
    for (size_t i = 0; i < count; i++) {
      if (has(i)) return primitives::wait_any(count, *this, at);
    }
    return SIZE_MAX;
  }
  // It may leave out any but one.
  ANYSHMEM_CALL size_t wait_some(size_t* indices) const {
    const size_t index = wait_any();
    return index == SIZE_MAX ? 0 : (*indices = index, 1);
  }
};

// The vendors' members write to each other as soon as they arrive, so every `dst` must be ready before.
template <class T> ANYSHMEM_CALL int scatter(Scope scope, Team team, T* dst, const T* src, size_t count, size_t step, bool sends, cpu::Line at) {
  for (int rank = 0; sends && rank < team.size(); rank++) {
    if (dst != src + rank * step || rank != team.rank()) put(scope, dst, src + rank * step, count, team.world_rank(rank), at);
  }
  return barrier(scope, team, at), 0;
}

}  // namespace anyshmem::vendor

#define ANYSHMEM_DEFINE(whose, scope_name, Result, name, body, ...)                         \
  template <class = void> ANYSHMEM_CALL Result name(__VA_ARGS__ __VA_OPT__(,) ANYSHMEM_HERE) { \
    using namespace anyshmem;                                                               \
    using namespace anyshmem::vendor;                                                       \
    [[maybe_unused]] constexpr Scope scope = Scope::scope_name;                             \
    at.rules = cpu::whose;                                                                  \
    return (Result)(body);                                                                  \
  }
#define ANYSHMEM_IN(T) anyshmem::vendor::At<T>

#define ANYSHMEM_BITWISE_TYPES(X)                                                                           \
  X(uint, unsigned) X(ulong, unsigned long) X(ulonglong, unsigned long long) X(int32, int32_t) X(int64, int64_t) \
  X(uint32, uint32_t) X(uint64, uint64_t)
#define ANYSHMEM_WORD_TYPES(X) \
  ANYSHMEM_BITWISE_TYPES(X) X(int, int) X(long, long) X(longlong, long long) X(size, size_t) X(ptrdiff, ptrdiff_t)
#define ANYSHMEM_INTEGER_TYPES(X)                                                                     \
  ANYSHMEM_WORD_TYPES(X) X(char, char) X(schar, signed char) X(uchar, unsigned char) X(short, short) \
  X(ushort, unsigned short) X(int8, int8_t) X(int16, int16_t) X(uint8, uint8_t) X(uint16, uint16_t)
#define ANYSHMEM_FLOAT_TYPES(X) X(float, float) X(double, double)

// `Dst` and `Src` are the parameters' types, which `to` and `from` turn into pointers to what is counted.
#define ANYSHMEM_MOVES(prefix, suffix, Dst, Src, to, from)                                                                     \
  ANYSHMEM_MOVE(prefix##put##suffix, put, Dst, Src, to, from) ANYSHMEM_MOVE(prefix##put##suffix##_nbi, put_nbi, Dst, Src, to, from) \
  ANYSHMEM_MOVE(prefix##get##suffix, get, Dst, Src, to, from) ANYSHMEM_MOVE(prefix##get##suffix##_nbi, get_nbi, Dst, Src, to, from) \
  ANYSHMEM_SIGNALLING(prefix##put##suffix##_signal, put_signal, Dst, Src, to, from)                                            \
  ANYSHMEM_SIGNALLING(prefix##put##suffix##_signal_nbi, put_signal_nbi, Dst, Src, to, from)
#define ANYSHMEM_MOVE(stem, ours, Dst, Src, to, from) \
  ANYSHMEM_SCOPED(void, stem, anyshmem::ours(scope, to, from, count, pe, at), Dst dst, Src src, size_t count, int pe)
#define ANYSHMEM_SIGNALLING(stem, ours, Dst, Src, to, from)                                                   \
  ANYSHMEM_SCOPED(void, stem, anyshmem::ours(scope, to, from, count, word.at, ANYSHMEM_OWN::signal_op(op), value, pe, at), \
                  Dst dst, Src src, size_t count, ANYSHMEM_IN(uint64_t) word, uint64_t value, int op, int pe)

#define ANYSHMEM_TRANSFERS(type, T)                                                             \
  ANYSHMEM_MOVES(type##_, , ANYSHMEM_IN(T), ANYSHMEM_IN(T), dst.at, src.at)                     \
  ANYSHMEM_SINGLE(void, type##_p, put_value(dst.at, value, pe, at), ANYSHMEM_IN(T) dst, T value, int pe) \
  ANYSHMEM_SINGLE(T, type##_g, get_value(src.at, pe, at), ANYSHMEM_IN(T) src, int pe)

#define ANYSHMEM_ATOMIC(Result, type, T, name) \
  ANYSHMEM_SINGLE(Result, type##_##name, anyshmem::name(word.at, value, pe, at), ANYSHMEM_IN(T) word, T value, int pe)
#define ANYSHMEM_SWAPS(type, T)                                                                         \
  ANYSHMEM_SINGLE(T, type##_atomic_fetch, atomic_fetch(word.at, pe, at), ANYSHMEM_IN(T) word, int pe)   \
  ANYSHMEM_ATOMIC(void, type, T, atomic_set) ANYSHMEM_ATOMIC(T, type, T, atomic_swap)
#define ANYSHMEM_COUNTERS(type, T)                                                                                 \
  ANYSHMEM_ATOMIC(void, type, T, atomic_add) ANYSHMEM_ATOMIC(T, type, T, atomic_fetch_add)                         \
  ANYSHMEM_SINGLE(void, type##_atomic_inc, atomic_add(word.at, 1, pe, at), ANYSHMEM_IN(T) word, int pe)            \
  ANYSHMEM_SINGLE(T, type##_atomic_fetch_inc, atomic_fetch_add(word.at, 1, pe, at), ANYSHMEM_IN(T) word, int pe)   \
  ANYSHMEM_SINGLE(T, type##_atomic_compare_swap, atomic_compare_swap(word.at, expected, value, pe, at), ANYSHMEM_IN(T) word, T expected, T value, int pe)
#define ANYSHMEM_BITWISE(type, T)                                                              \
  ANYSHMEM_ATOMIC(void, type, T, atomic_and) ANYSHMEM_ATOMIC(T, type, T, atomic_fetch_and)     \
  ANYSHMEM_ATOMIC(void, type, T, atomic_or) ANYSHMEM_ATOMIC(T, type, T, atomic_fetch_or)       \
  ANYSHMEM_ATOMIC(void, type, T, atomic_xor) ANYSHMEM_ATOMIC(T, type, T, atomic_fetch_xor)

// `...` are the parameters between `count` and `status`.
#define ANYSHMEM_SEVERAL(Result, stem, T, call, ...)                                                                         \
  ANYSHMEM_SINGLE(Result, stem, (Words<T>{words.at, count, status, ANYSHMEM_OWN::comparison(cmp), nullptr, value, at}.call), \
                  ANYSHMEM_IN(T) words, size_t count __VA_OPT__(,) __VA_ARGS__, const int* status, int cmp, T value)          \
  ANYSHMEM_SINGLE(Result, stem##_vector, (Words<T>{words.at, count, status, ANYSHMEM_OWN::comparison(cmp), values.at, 0, at}.call), \
                  ANYSHMEM_IN(T) words, size_t count __VA_OPT__(,) __VA_ARGS__, const int* status, int cmp, ANYSHMEM_IN(T) values)
#define ANYSHMEM_WAITS(type, T)                                                                                                          \
  ANYSHMEM_SINGLE(void, type##_wait_until, wait_until(word.at, ANYSHMEM_OWN::comparison(cmp), value, at), ANYSHMEM_IN(T) word, int cmp, T value) \
  ANYSHMEM_SINGLE(int, type##_test, test(word.at, ANYSHMEM_OWN::comparison(cmp), value, at), ANYSHMEM_IN(T) word, int cmp, T value)      \
  ANYSHMEM_SEVERAL(void, type##_wait_until_all, T, wait_all()) ANYSHMEM_SEVERAL(int, type##_test_all, T, test_all())                     \
  ANYSHMEM_SEVERAL(size_t, type##_wait_until_any, T, wait_any()) ANYSHMEM_SEVERAL(size_t, type##_test_any, T, test_any())                \
  ANYSHMEM_SEVERAL(size_t, type##_wait_until_some, T, wait_some(indices), size_t* indices)                                               \
  ANYSHMEM_SEVERAL(size_t, type##_test_some, T, test_some(indices, count), size_t* indices)

#define ANYSHMEM_COMMON_CALLS                                                                                   \
  ANYSHMEM_SINGLE(int, my_pe, anyshmem::my_pe()) ANYSHMEM_SINGLE(int, n_pes, anyshmem::n_pes())                 \
  ANYSHMEM_SINGLE(void*, ptr, peer_ptr(mine, pe), const void* mine, int pe)                                     \
  ANYSHMEM_SINGLE(void, fence, anyshmem::fence(scope, at)) ANYSHMEM_SINGLE(void, quiet, anyshmem::quiet(scope, at)) \
  ANYSHMEM_SINGLE(int, team_my_pe, team == -1 ? -1 : Team{(unsigned)team}.rank(), int team)                     \
  ANYSHMEM_SINGLE(int, team_n_pes, team == -1 ? -1 : Team{(unsigned)team}.size(), int team)                     \
  ANYSHMEM_SINGLE(int, team_translate_pe, Team{(unsigned)from}.translate(rank, Team{(unsigned)to}), int from, int rank, int to) \
  ANYSHMEM_SCOPED(void, sync_all, anyshmem::sync(scope, Team::world(), at))                                     \
  ANYSHMEM_SCOPED(void, barrier_all, anyshmem::barrier(scope, Team::world(), at))                               \
  ANYSHMEM_SCOPED(int, sync, (anyshmem::sync(scope, Team{(unsigned)team}, at), 0), int team)                    \
  ANYSHMEM_SCOPED(int, team_sync, (anyshmem::sync(scope, Team{(unsigned)team}, at), 0), int team)               \
  ANYSHMEM_SCOPED(int, barrier, (anyshmem::barrier(scope, Team{(unsigned)team}, at), 0), int team)              \
  ANYSHMEM_MOVES(, mem, void*, const void*, (char*)dst, (const char*)src)                                       \
  ANYSHMEM_INTEGER_TYPES(ANYSHMEM_TRANSFERS) ANYSHMEM_FLOAT_TYPES(ANYSHMEM_TRANSFERS)                           \
  ANYSHMEM_WORD_TYPES(ANYSHMEM_SWAPS) ANYSHMEM_FLOAT_TYPES(ANYSHMEM_SWAPS) ANYSHMEM_WORD_TYPES(ANYSHMEM_COUNTERS) \
  ANYSHMEM_BITWISE_TYPES(ANYSHMEM_BITWISE) ANYSHMEM_WORD_TYPES(ANYSHMEM_WAITS)

// `DEFINE(stem, body, parameters...)` spells a collective.
#define ANYSHMEM_MOVING_COLLECTIVES(DEFINE, before, after, Dst, Src, to, from)                                                          \
  DEFINE(before##broadcast##after, scatter(scope, Team{(unsigned)team}, to, from, count, 0, Team{(unsigned)team}.rank() == root, at),   \
         int team, Dst dst, Src src, size_t count, int root)                                                                            \
  DEFINE(before##fcollect##after, scatter(scope, Team{(unsigned)team}, to + Team{(unsigned)team}.rank() * count, from, count, 0, true, at), \
         int team, Dst dst, Src src, size_t count)                                                                                      \
  DEFINE(before##alltoall##after, scatter(scope, Team{(unsigned)team}, to + Team{(unsigned)team}.rank() * count, from, count, count, true, at), \
         int team, Dst dst, Src src, size_t count)
#define ANYSHMEM_REDUCTION(DEFINE, stem, T, ours, op) \
  DEFINE(stem, (ours<ReduceOp::op>(scope, Team{(unsigned)team}, dst.at, src.at, count, at), 0), int team, ANYSHMEM_IN(T) dst, ANYSHMEM_IN(T) src, size_t count)
#define ANYSHMEM_ARITHMETIC(DEFINE, type, T, after, ours)                                                                          \
  ANYSHMEM_REDUCTION(DEFINE, type##_sum_##after, T, ours, Sum) ANYSHMEM_REDUCTION(DEFINE, type##_prod_##after, T, ours, Product)   \
  ANYSHMEM_REDUCTION(DEFINE, type##_min_##after, T, ours, Min) ANYSHMEM_REDUCTION(DEFINE, type##_max_##after, T, ours, Max)
#define ANYSHMEM_LOGIC(DEFINE, type, T, after, ours)                                                                          \
  ANYSHMEM_REDUCTION(DEFINE, type##_and_##after, T, ours, And) ANYSHMEM_REDUCTION(DEFINE, type##_or_##after, T, ours, Or)     \
  ANYSHMEM_REDUCTION(DEFINE, type##_xor_##after, T, ours, Xor)
#define ANYSHMEM_COLLECTIVE(stem, ...) ANYSHMEM_SCOPED(int, stem, __VA_ARGS__)
