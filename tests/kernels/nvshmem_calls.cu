// A call of each of NVSHMEM's families, at each of its scopes. It builds on the mock, where it also runs, and against
// NVSHMEM's own headers. Every PE is one block of one warp, and `words` has 64 zeros for each.
#include <assert.h>
#include <cuda.h>
#include <nvshmem.h>
#include <nvshmemx.h>
#include <stdint.h>
#include <stdio.h>

#define EACH_SCOPE(name, ...)                        \
  if (threadIdx.x == 0) nvshmem_##name(__VA_ARGS__); \
  __syncthreads(), nvshmemx_##name##_warp(__VA_ARGS__), nvshmemx_##name##_block(__VA_ARGS__)
// Each call of these lands before the next.
#define LANDING(name, ...)                                                        \
  if (threadIdx.x == 0) nvshmem_##name(__VA_ARGS__), nvshmem_barrier_all();       \
  __syncthreads(), nvshmemx_##name##_warp(__VA_ARGS__), nvshmemx_barrier_all_warp(); \
  nvshmemx_##name##_block(__VA_ARGS__), nvshmemx_barrier_all_block()

__global__ void each_family(int* words, uint64_t* signals) {
  const nvshmem_team_t world = NVSHMEM_TEAM_WORLD;
  const int me = nvshmem_my_pe(), n = nvshmem_n_pes(), right = (me + 1) % n, left = (me + n - 1) % n;
  assert(nvshmem_team_my_pe(world) == me && nvshmem_team_n_pes(world) == n && nvshmem_team_translate_pe(world, left, world) == left);
  int *src = words, *dst = words + 32 * n;
  if (threadIdx.x < 8 * n) src[threadIdx.x] = 100 * me + threadIdx.x;
  EACH_SCOPE(sync_all);
  EACH_SCOPE(team_sync, world);
  EACH_SCOPE(barrier, world);
  auto expect = [&](int index, int value) { assert(dst[index] == value), nvshmemx_sync_all_block(); };

  LANDING(int_put, dst, src, 2, right), expect(1, 100 * left + 1);
  LANDING(put32_nbi, dst, src + 1, 2, right), expect(1, 100 * left + 2);
  LANDING(getmem, dst, src + 2, 8, right), expect(1, 100 * right + 3);
  LANDING(float_get_nbi, (float*)dst, (float*)src + 3, 2, right), expect(1, 100 * right + 4);
  LANDING(int_iput, dst, src, 2, 3, 2, right), expect(2, 100 * left + 3);
  LANDING(iget32, dst, src, 3, 2, 2, right), expect(3, 100 * right + 2);
  LANDING(int_put_signal, dst, src + 4, 1, signals, 1, NVSHMEM_SIGNAL_ADD, right), expect(0, 100 * left + 4);
  LANDING(putmem_signal_nbi, dst, src + 5, 4, signals + 1, 7, NVSHMEM_SIGNAL_SET, right), expect(0, 100 * left + 5);
  LANDING(int_broadcast, world, dst, src, 2, n - 1), expect(1, 100 * (n - 1) + 1);
  LANDING(int_fcollect, world, dst, src, 2), expect(2 * left + 1, 100 * left + 1);
  LANDING(int_alltoall, world, dst, src, 2), expect(2 * left, 100 * left + 2 * me);
  LANDING(int_sum_reduce, world, dst, src, 2), expect(1, 50 * n * (n - 1) + n);
  LANDING(int_max_reducescatter, world, dst, src, 2), expect(0, 100 * (n - 1) + 2 * me);
  if (threadIdx.x != 0) return;

  size_t indices[2];
  uint64_t values[] = {3, 7};
  assert(nvshmem_signal_fetch(signals) == 3 && nvshmem_signal_wait_until(signals, NVSHMEM_CMP_LE, 3) == 3);
  nvshmem_uint64_wait_until_all_vector(signals, 2, NULL, NVSHMEM_CMP_EQ, values);
  assert(nvshmem_uint64_wait_until_any(signals, 2, NULL, NVSHMEM_CMP_GT, 3) == 1);
  assert(nvshmem_uint64_test_some(signals, 2, indices, NULL, NVSHMEM_CMP_GE, 3) == 2);
  assert(nvshmem_uint64_test_any(signals, 2, NULL, NVSHMEM_CMP_LT, 3) == SIZE_MAX);
  assert(!nvshmem_uint64_test_all(signals, 2, NULL, NVSHMEM_CMP_NE, 7));

  int* word = dst + 30;
  assert(nvshmem_int_atomic_fetch_add(word, 5, right) == 0 && nvshmem_int_atomic_fetch_inc(word, right) == 5);
  assert(nvshmem_int_atomic_compare_swap(word, 6, 12, right) == 6 && nvshmem_uint_atomic_fetch_xor((unsigned*)word, 5, right) == 12);
  assert(nvshmem_int_atomic_swap(word, 1, right) == 9 && nvshmem_int_atomic_fetch(word, right) == 1);
  nvshmem_int_p(word + 1, 4, right), nvshmem_quiet();
  assert(nvshmem_int_g(word + 1, right) == 4 && nvshmem_ptr(word, me) == word);
  nvshmem_fence(), nvshmemx_signal_op(signals + 2, 1, NVSHMEM_SIGNAL_SET, right);
}
