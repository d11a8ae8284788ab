#include <anyshmem.cuh>
using namespace anyshmem;

// A real expert is a small network. These only scale their rows, which are in order of expert.
extern "C" __global__ void run_experts(bf16* rows, size_t hidden, const int* counts, int first_expert) {
  size_t start = 0;
  for (unsigned earlier = 0; earlier < blockIdx.y; earlier++) start += counts[earlier];
  for (size_t row = start + blockIdx.x; row < start + counts[blockIdx.y]; row += gridDim.x) {
    for (size_t i = row * hidden + threadIdx.x; i < (row + 1) * hidden; i += blockDim.x) {
      rows[i] = bf16(rows[i] * float(first_expert + blockIdx.y + 1));
    }
  }
}
