// libcu++'s atomics, as a relaxed access between fences.
#pragma once
#pragma GCC system_header

#include <anyshmem_c_library.h>

namespace cuda {

enum thread_scope { thread_scope_system, thread_scope_device, thread_scope_block, thread_scope_thread };
enum memory_order { memory_order_relaxed, memory_order_consume, memory_order_acquire, memory_order_release, memory_order_acq_rel, memory_order_seq_cst };

namespace detail {
using namespace anyshmem::cpu;

// Does the part of `order` that is among `sides`.
ANYSHMEM_CALL void fence(memory_order order, thread_scope scope, unsigned sides) {
  if (order == memory_order_relaxed || scope == thread_scope_thread) return;
  if (order < memory_order_release) sides &= ACQUIRES;
  if (order == memory_order_release) sides &= RELEASES;
  if (sides) fence_memory(sides | (FOR_SYSTEM - scope));
}
}  // namespace detail

ANYSHMEM_CALL void atomic_thread_fence(memory_order order, thread_scope scope = thread_scope_system) {
  detail::fence(order, scope, detail::ACQUIRES | detail::RELEASES);
}

#define ANYSHMEM_ORDER memory_order order = memory_order_seq_cst
#define ANYSHMEM_FETCH(name, result)                                   \
  ANYSHMEM_CALL T name(T value, ANYSHMEM_ORDER) const {                \
    for (detail::u64 seen = begin(order);;) {                          \
      const T old = detail::bits_as<T>(seen);                          \
      if (detail::try_update(at, sizeof(T), seen, detail::bits_as<detail::u64, T>(result))) return end(old, order); \
    }                                                                  \
  }

template <class T, thread_scope SCOPE = thread_scope_system> class atomic_ref {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "the mock's atomics have 32 or 64 bits");
  T* at;

  ANYSHMEM_CALL detail::u64 begin(memory_order order) const {
    detail::fence(order, SCOPE, detail::RELEASES);
    return detail::begin_update(at, sizeof(T), SCOPE == thread_scope_system ? detail::SYSTEM_ATOMIC : detail::DEVICE_ATOMIC);
  }
  ANYSHMEM_CALL T end(T found, memory_order order) const { return detail::fence(order, SCOPE, detail::ACQUIRES), found; }

 public:
  ANYSHMEM_CALL explicit atomic_ref(T& object) : at(&object) {}

  ANYSHMEM_CALL T load(ANYSHMEM_ORDER) const { return end(detail::bits_as<T>(detail::load_flag(at, sizeof(T))), order); }
  ANYSHMEM_CALL void store(T value, ANYSHMEM_ORDER) const {
    detail::fence(order, SCOPE, detail::RELEASES), detail::store_flag(at, sizeof(T), detail::bits_as<detail::u64>(value));
  }
  ANYSHMEM_FETCH(exchange, value) ANYSHMEM_FETCH(fetch_add, old + value) ANYSHMEM_FETCH(fetch_sub, old - value)
  ANYSHMEM_FETCH(fetch_and, old & value) ANYSHMEM_FETCH(fetch_or, old | value) ANYSHMEM_FETCH(fetch_xor, old ^ value)
  ANYSHMEM_FETCH(fetch_min, value < old ? value : old) ANYSHMEM_FETCH(fetch_max, value > old ? value : old)

  ANYSHMEM_CALL bool compare_exchange_strong(T& expected, T value, memory_order success, memory_order failure) const {
    detail::u64 seen = (begin(success), detail::bits_as<detail::u64>(expected));
    const bool is_swapped = detail::try_update(at, sizeof(T), seen, detail::bits_as<detail::u64>(value));
    return expected = end(detail::bits_as<T>(seen), is_swapped ? success : failure), is_swapped;
  }
  ANYSHMEM_CALL bool compare_exchange_strong(T& expected, T value, ANYSHMEM_ORDER) const {
    return compare_exchange_strong(expected, value, order, order);
  }
  template <class... Order> ANYSHMEM_CALL bool compare_exchange_weak(T& expected, T value, Order... orders) const {
    return compare_exchange_strong(expected, value, orders...);
  }

  ANYSHMEM_CALL void wait(T old, ANYSHMEM_ORDER) const {
    while (load(order) == old) {}
  }
  ANYSHMEM_CALL void notify_one() const {}
  ANYSHMEM_CALL void notify_all() const {}

  ANYSHMEM_CALL operator T() const { return load(); }
  ANYSHMEM_CALL T operator=(T value) const { return store(value), value; }
  ANYSHMEM_CALL T operator+=(T value) const { return fetch_add(value) + value; }
  ANYSHMEM_CALL T operator-=(T value) const { return fetch_sub(value) - value; }
  ANYSHMEM_CALL T operator++() const { return *this += 1; }
  ANYSHMEM_CALL T operator--() const { return *this -= 1; }
  ANYSHMEM_CALL T operator++(int) const { return fetch_add(1); }
  ANYSHMEM_CALL T operator--(int) const { return fetch_sub(1); }
};

namespace std {
using cuda::atomic_thread_fence, cuda::memory_order, cuda::memory_order_relaxed, cuda::memory_order_consume;
using cuda::memory_order_acquire, cuda::memory_order_release, cuda::memory_order_acq_rel, cuda::memory_order_seq_cst;
template <class T> using atomic_ref = cuda::atomic_ref<T>;
}  // namespace std

}  // namespace cuda

#undef ANYSHMEM_ORDER
#undef ANYSHMEM_FETCH
