// A kernel as a user of one vendor writes it. It never waits, since a vendor's waits have no deadline.
#ifdef FOR_ROCSHMEM
#include <rocshmem/rocshmem.hpp>
using namespace rocshmem;
#define CALL(name) rocshmem_##name
#define BY_BLOCK(name) rocshmem_##name##_wg
#define CONSTANT(name) ROCSHMEM_##name
#else
#include <stdint.h>
#include <nvshmem.h>
#include <nvshmemx.h>
#define CALL(name) nvshmem_##name
#define BY_BLOCK(name) nvshmemx_##name##_block
#define CONSTANT(name) NVSHMEM_##name
#endif

// `words` has a source of 4, and room for three copies and three single values.
__global__ void shift(CALL(team_t) team, int* words, uint64_t* signal) {
  const int right = (CALL(my_pe)() + 1) % CALL(n_pes)();
  BY_BLOCK(int_put_nbi)(words + 4, words, 4, right);
  if (threadIdx.x != 0) return;
  CALL(int_put_signal)(words + 8, words, 4, signal, 3, CONSTANT(SIGNAL_SET), right);
  CALL(getmem)(words + 12, words, 4 * sizeof(int), right);
  CALL(int_p)(words + 16, CALL(team_my_pe)(team), right);
  words[17] = CALL(int_g)(words + 1, right), words[18] = CALL(int_test)(words, CONSTANT(CMP_LE), 0);
  CALL(quiet)();
}
