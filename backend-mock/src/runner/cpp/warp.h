// CUDA's and HIP's calls among the lanes of a warp.
#pragma once
#pragma GCC system_header

#include "anyshmem_builtins.h"

#ifndef ANYSHMEM_WARP_SIZE
#define ANYSHMEM_WARP_SIZE 32
#endif
constexpr int warpSize = ANYSHMEM_WARP_SIZE;
static_assert(warpSize == 32 || warpSize == 64, "ANYSHMEM_WARP_SIZE must be 32 or 64");

namespace anyshmem::cpu {

#if ANYSHMEM_WARP_SIZE == 64
typedef u64 Lanes;
#else
typedef unsigned Lanes;
#endif

ANYSHMEM_CALL unsigned thread_in_block() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
ANYSHMEM_CALL unsigned lane() { return thread_in_block() % warpSize; }

// Those that a call names, or with none those that come to it together.
struct Members {
  u64 mask = 0;
  Gathering gathering = CONVERGED;
  Members() = default;
  ANYSHMEM_CALL Members(Lanes mask) : mask(mask), gathering(NAMED) {}
};

ANYSHMEM_CALL u64 among(Members members, WarpOp op, u64 value, unsigned source, Line at) {
  return perform_in_warp({op, members.gathering, at, warpSize, source, members.mask, value});
}

template <class T> ANYSHMEM_CALL u64 bits_of(T value) {
  static_assert(sizeof(T) <= 8, "a warp passes at most 8 bytes at a time");
  return bits_as<u64>(value);
}

// A lane whose source lies outside its part of the warp keeps its own value.
template <class T> ANYSHMEM_CALL T shuffle(Members members, T value, unsigned source, bool is_inside, Line at) {
  return bits_as<T>(among(members, SHUFFLE, bits_of(value), is_inside ? source : lane(), at));
}

template <class T, class Fold> ANYSHMEM_CALL T fold_lanes(Lanes mask, T value, Line at, Fold fold) {
  Lanes left = among(mask, BALLOT, true, 0, at);
  T total = shuffle(mask, value, __builtin_ctzll(left), true, at);
  while (left &= left - 1) total = fold(total, shuffle(mask, value, __builtin_ctzll(left), true, at));
  return total;
}

}  // namespace anyshmem::cpu

#define ANYSHMEM_MASK anyshmem::cpu::Lanes mask

// Each has CUDA's form, with a mask, and HIP's, without.
#define ANYSHMEM_SHUFFLE(name, Argument, source, is_inside)                                                            \
  template <class T>                                                                                                   \
  ANYSHMEM_CALL T name##_sync(anyshmem::cpu::Members mask, T value, Argument by, int width = warpSize, ANYSHMEM_HERE) { \
    const unsigned me = anyshmem::cpu::lane(), first = me / width * width;                                             \
    return anyshmem::cpu::shuffle(mask, value, source, is_inside, at);                                                 \
  }                                                                                                                    \
  template <class T> ANYSHMEM_CALL T name(T value, Argument by, int width = warpSize, ANYSHMEM_HERE) {                 \
    return name##_sync({}, value, by, width, at);                                                                      \
  }
ANYSHMEM_SHUFFLE(__shfl, int, first + (by & (width - 1)), true)
ANYSHMEM_SHUFFLE(__shfl_up, unsigned, me - by, by <= me - first)
ANYSHMEM_SHUFFLE(__shfl_down, unsigned, me + by, by < first + width - me)
ANYSHMEM_SHUFFLE(__shfl_xor, int, me ^ by, (me ^ by) < first + width)

#define ANYSHMEM_VOTE(name, Result, vote, verdict)                                                  \
  ANYSHMEM_CALL Result name##_sync(anyshmem::cpu::Members mask, int holds, ANYSHMEM_HERE) {         \
    return anyshmem::cpu::among(mask, anyshmem::cpu::BALLOT, vote, 0, at) verdict;                  \
  }                                                                                                 \
  ANYSHMEM_CALL Result name(int holds, ANYSHMEM_HERE) { return name##_sync({}, holds, at); }
ANYSHMEM_VOTE(__ballot, anyshmem::cpu::Lanes, holds != 0, )
ANYSHMEM_VOTE(__any, int, holds != 0, != 0)
ANYSHMEM_VOTE(__all, int, holds == 0, == 0)

ANYSHMEM_CALL void __syncwarp(ANYSHMEM_MASK = -1, ANYSHMEM_HERE) { anyshmem::cpu::among(mask, anyshmem::cpu::MEET, 0, 0, at); }
ANYSHMEM_CALL unsigned __lane_id() { return anyshmem::cpu::lane(); }

ANYSHMEM_CALL anyshmem::cpu::Lanes __activemask(ANYSHMEM_HERE) {
  anyshmem::cpu::Members present;
  present.gathering = anyshmem::cpu::PRESENT;
  return __ballot_sync(present, 1, at);
}

template <class T> ANYSHMEM_CALL anyshmem::cpu::Lanes __match_any_sync(ANYSHMEM_MASK, T value, ANYSHMEM_HERE) {
  return anyshmem::cpu::among(mask, anyshmem::cpu::MATCH, anyshmem::cpu::bits_of(value), 0, at);
}

template <class T> ANYSHMEM_CALL anyshmem::cpu::Lanes __match_all_sync(ANYSHMEM_MASK, T value, int* are_equal, ANYSHMEM_HERE) {
  *are_equal = __match_any_sync(mask, value, at) == __ballot_sync(mask, 1, at);
  return *are_equal ? mask : 0;
}

#define ANYSHMEM_REDUCE(name, result)                                                              \
  template <class T> ANYSHMEM_CALL T __reduce_##name##_sync(ANYSHMEM_MASK, T value, ANYSHMEM_HERE) { \
    return anyshmem::cpu::fold_lanes(mask, value, at, [](T x, T y) -> T { return result; });       \
  }
ANYSHMEM_REDUCE(add, x + y) ANYSHMEM_REDUCE(min, y < x ? y : x) ANYSHMEM_REDUCE(max, y > x ? y : x)
ANYSHMEM_REDUCE(and, x & y) ANYSHMEM_REDUCE(or, x | y) ANYSHMEM_REDUCE(xor, x ^ y)
