// rocSHMEM's device calls, over ours. All contexts are one.
#pragma once
#pragma GCC system_header

#include <anyshmem_openshmem.h>

namespace rocshmem {

struct rocshmem_ctx_t { void *ctx_opaque, *team_opaque; };
constexpr rocshmem_ctx_t ROCSHMEM_CTX_DEFAULT = {};
typedef int rocshmem_team_t;
enum : int { ROCSHMEM_TEAM_INVALID = -1, ROCSHMEM_TEAM_WORLD, ROCSHMEM_TEAM_SHARED = 2 };
enum rocshmem_cmps : int { ROCSHMEM_CMP_EQ, ROCSHMEM_CMP_NE, ROCSHMEM_CMP_GT, ROCSHMEM_CMP_GE, ROCSHMEM_CMP_LT, ROCSHMEM_CMP_LE };
enum : int { ROCSHMEM_SIGNAL_SET, ROCSHMEM_SIGNAL_ADD };
enum : int { ROCSHMEM_SUCCESS, ROCSHMEM_CTX_NOSTORE = 1, ROCSHMEM_CTX_SERIALIZED = 2, ROCSHMEM_CTX_WG_PRIVATE = 4, ROCSHMEM_CTX_SHARED = 8 };

namespace own {
ANYSHMEM_CALL anyshmem::Cmp comparison(int cmp) { return (anyshmem::Cmp)cmp; }
ANYSHMEM_CALL anyshmem::SignalOp signal_op(int op) { return (anyshmem::SignalOp)op; }
}  // namespace own

#define ANYSHMEM_OWN rocshmem::own
#define ANYSHMEM_EITHER(scope, Result, stem, body, ...)                                  \
  ANYSHMEM_DEFINE(ROCSHMEM_RULES, scope, Result, rocshmem_##stem, body, __VA_ARGS__)     \
  ANYSHMEM_DEFINE(ROCSHMEM_RULES, scope, Result, rocshmem_ctx_##stem, body, rocshmem_ctx_t __VA_OPT__(,) __VA_ARGS__)
#define ANYSHMEM_SINGLE(...) ANYSHMEM_EITHER(Thread, __VA_ARGS__)
#define ANYSHMEM_SCOPED(Result, stem, ...)                                                                   \
  ANYSHMEM_EITHER(Thread, Result, stem, __VA_ARGS__) ANYSHMEM_EITHER(Warp, Result, stem##_wave, __VA_ARGS__) \
  ANYSHMEM_EITHER(Block, Result, stem##_wg, __VA_ARGS__)
// A workgroup's call, whose name has `_wg` already. Before ROCm 7 that came before a collective's name.
#define ANYSHMEM_BY_GROUP(stem, ...) ANYSHMEM_EITHER(Block, int, stem, __VA_ARGS__)

#define ANYSHMEM_ANY_ELEMENT(type, T)                                                                                \
  ANYSHMEM_MOVING_COLLECTIVES(ANYSHMEM_COLLECTIVE, type##_, , ANYSHMEM_IN(T), ANYSHMEM_IN(T), dst.at, src.at)        \
  ANYSHMEM_MOVING_COLLECTIVES(ANYSHMEM_BY_GROUP, type##_wg_, , ANYSHMEM_IN(T), ANYSHMEM_IN(T), dst.at, src.at)
#define ANYSHMEM_NUMBER(type, T) \
  ANYSHMEM_ARITHMETIC(ANYSHMEM_BY_GROUP, type, T, reduce_wg, all_reduce) ANYSHMEM_ARITHMETIC(ANYSHMEM_BY_GROUP, type, T, wg_reduce, all_reduce)
#define ANYSHMEM_INTEGER(type, T)                                                    \
  ANYSHMEM_NUMBER(type, T) ANYSHMEM_LOGIC(ANYSHMEM_BY_GROUP, type, T, reduce_wg, all_reduce) \
  ANYSHMEM_LOGIC(ANYSHMEM_BY_GROUP, type, T, wg_reduce, all_reduce)

ANYSHMEM_COMMON_CALLS
ANYSHMEM_INTEGER_TYPES(ANYSHMEM_ANY_ELEMENT) ANYSHMEM_FLOAT_TYPES(ANYSHMEM_ANY_ELEMENT) ANYSHMEM_FLOAT_TYPES(ANYSHMEM_NUMBER)
ANYSHMEM_INTEGER(short, short) ANYSHMEM_INTEGER(int, int) ANYSHMEM_INTEGER(long, long) ANYSHMEM_INTEGER(longlong, long long)

ANYSHMEM_SINGLE(void, fence, anyshmem::fence(scope, at), int)
ANYSHMEM_SINGLE(void, threadfence_system, __threadfence_system())
ANYSHMEM_SINGLE(uint64_t, signal_fetch, atomic_fetch(word.at, my_pe(), at), ANYSHMEM_IN(uint64_t) word)
ANYSHMEM_BY_GROUP(wg_sync_all, (anyshmem::sync(scope, Team::world(), at), 0))
ANYSHMEM_BY_GROUP(wg_barrier_all, (anyshmem::barrier(scope, Team::world(), at), 0))
ANYSHMEM_BY_GROUP(wg_team_sync, (anyshmem::sync(scope, Team{(unsigned)team}, at), 0), int team)

ANYSHMEM_CALL void rocshmem_wg_init() {}
ANYSHMEM_CALL void rocshmem_wg_finalize() {}
ANYSHMEM_CALL int rocshmem_wg_ctx_create(long, rocshmem_ctx_t*) { return __syncthreads(), 0; }
ANYSHMEM_CALL void rocshmem_wg_ctx_destroy(rocshmem_ctx_t*) {}

#undef ANYSHMEM_OWN
#undef ANYSHMEM_SINGLE
#undef ANYSHMEM_SCOPED

}  // namespace rocshmem
