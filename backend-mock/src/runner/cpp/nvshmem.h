// NVSHMEM's device calls, over ours.
#pragma once
#pragma GCC system_header

#include <anyshmem_narrow_floats.h>
#include <anyshmem_openshmem.h>

typedef int nvshmem_team_t;
enum : int { NVSHMEM_TEAM_INVALID = -1, NVSHMEM_TEAM_WORLD, NVSHMEMX_TEAM_NODE, NVSHMEM_TEAM_SHARED };
enum : int { NVSHMEM_CMP_EQ, NVSHMEM_CMP_NE, NVSHMEM_CMP_GT, NVSHMEM_CMP_LE, NVSHMEM_CMP_LT, NVSHMEM_CMP_GE };
enum : int { NVSHMEM_SIGNAL_SET = 9, NVSHMEM_SIGNAL_ADD };

namespace anyshmem::nvidia {
struct Bits128 { uint64_t halves[2]; };
ANYSHMEM_CALL Cmp comparison(int cmp) { return cmp == NVSHMEM_CMP_LE ? Cmp::Le : cmp == NVSHMEM_CMP_GE ? Cmp::Ge : (Cmp)cmp; }
ANYSHMEM_CALL SignalOp signal_op(int op) { return op == NVSHMEM_SIGNAL_ADD ? SignalOp::Add : SignalOp::Set; }
}  // namespace anyshmem::nvidia

#define ANYSHMEM_OWN anyshmem::nvidia
#define ANYSHMEM_SINGLE(Result, stem, ...) ANYSHMEM_DEFINE(NVSHMEM_RULES, Thread, Result, nvshmem_##stem, __VA_ARGS__)
#define ANYSHMEM_SCOPED(Result, stem, ...)                                            \
  ANYSHMEM_DEFINE(NVSHMEM_RULES, Thread, Result, nvshmem_##stem, __VA_ARGS__)         \
  ANYSHMEM_DEFINE(NVSHMEM_RULES, Warp, Result, nvshmemx_##stem##_warp, __VA_ARGS__)   \
  ANYSHMEM_DEFINE(NVSHMEM_RULES, Block, Result, nvshmemx_##stem##_block, __VA_ARGS__)

#define ANYSHMEM_STRIDED(stem, ours, Dst, Src, to, from)                                                                   \
  ANYSHMEM_SCOPED(void, stem, anyshmem::ours(scope, to, from, Strides{count, 1, (size_t)dst_stride, (size_t)src_stride}, pe, at), \
                  Dst dst, Src src, ptrdiff_t dst_stride, ptrdiff_t src_stride, size_t count, int pe)
#define ANYSHMEM_SIZED(bits, T)                                                      \
  ANYSHMEM_MOVES(, bits, void*, const void*, (T*)dst, (const T*)src)                 \
  ANYSHMEM_STRIDED(iput##bits, put, void*, const void*, (T*)dst, (const T*)src)      \
  ANYSHMEM_STRIDED(iget##bits, get, void*, const void*, (T*)dst, (const T*)src)
#define ANYSHMEM_ANY_TYPE(type, T)                                                                          \
  ANYSHMEM_STRIDED(type##_iput, put, ANYSHMEM_IN(T), ANYSHMEM_IN(T), dst.at, src.at)                        \
  ANYSHMEM_STRIDED(type##_iget, get, ANYSHMEM_IN(T), ANYSHMEM_IN(T), dst.at, src.at)                        \
  ANYSHMEM_MOVING_COLLECTIVES(ANYSHMEM_COLLECTIVE, type##_, , ANYSHMEM_IN(T), ANYSHMEM_IN(T), dst.at, src.at) \
  ANYSHMEM_ARITHMETIC(ANYSHMEM_COLLECTIVE, type, T, reduce, all_reduce)                                     \
  ANYSHMEM_ARITHMETIC(ANYSHMEM_COLLECTIVE, type, T, reducescatter, reduce_scatter)
#define ANYSHMEM_INTEGER_TYPE(type, T)                                 \
  ANYSHMEM_LOGIC(ANYSHMEM_COLLECTIVE, type, T, reduce, all_reduce)     \
  ANYSHMEM_LOGIC(ANYSHMEM_COLLECTIVE, type, T, reducescatter, reduce_scatter)

ANYSHMEM_COMMON_CALLS
ANYSHMEM_SIZED(8, uint8_t) ANYSHMEM_SIZED(16, uint16_t) ANYSHMEM_SIZED(32, uint32_t) ANYSHMEM_SIZED(64, uint64_t)
ANYSHMEM_SIZED(128, anyshmem::nvidia::Bits128)
ANYSHMEM_INTEGER_TYPES(ANYSHMEM_ANY_TYPE) ANYSHMEM_FLOAT_TYPES(ANYSHMEM_ANY_TYPE) ANYSHMEM_INTEGER_TYPES(ANYSHMEM_INTEGER_TYPE)
ANYSHMEM_TRANSFERS(half, __half) ANYSHMEM_ANY_TYPE(half, __half)
ANYSHMEM_TRANSFERS(bfloat16, __nv_bfloat16) ANYSHMEM_ANY_TYPE(bfloat16, __nv_bfloat16)
ANYSHMEM_MOVING_COLLECTIVES(ANYSHMEM_COLLECTIVE, , mem, void*, const void*, (char*)dst, (const char*)src)

ANYSHMEM_SINGLE(uint64_t, signal_fetch, atomic_fetch(word.at, my_pe(), at), ANYSHMEM_IN(uint64_t) word)
ANYSHMEM_SINGLE(uint64_t, signal_wait_until, wait_until(word.at, nvidia::comparison(cmp), value, at), ANYSHMEM_IN(uint64_t) word, int cmp, uint64_t value)
ANYSHMEM_DEFINE(NVSHMEM_RULES, Thread, void, nvshmemx_signal_op, primitives::signal(word.at, nvidia::signal_op(op), value, pe, at),
                ANYSHMEM_IN(uint64_t) word, uint64_t value, int op, int pe)

#undef ANYSHMEM_OWN
#undef ANYSHMEM_SINGLE
#undef ANYSHMEM_SCOPED
