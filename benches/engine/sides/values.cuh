// Inputs that every PE can compute for every other, and the checks of what is made of them.
#pragma once

#include <cuda_fp8.h>

#include "job.cuh"

constexpr float EPS = 1e-6f, FP8_SCALE = 1 / 64.f;

// Each round of checks has its own inputs, so that a stale result is a wrong one.
struct Inputs {
  unsigned round;
  int n_pes;

  // Tensors 0 to 7 are the PEs' sources.
  static constexpr int RESIDUAL = MOST_PES, WEIGHT = MOST_PES + 1;

  // A multiple of 2^-15 in [-1, 1], so that sums are exact in f32, in any order.
  __device__ bf16 element(int tensor, size_t index) const {
    unsigned long long bits = ((round * 16ull + tensor) << 32 | index) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 31) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 29) * 0x94d049bb133111ebull;
    return bf16(unsigned(bits >> 48) / 32768.f - 1);
  }
};

enum class Rounding { ONCE, AT_EVERY_HOP };

namespace kernels {

constexpr int BLOCKS = 256, THREADS = 256;

__device__ inline void expect(float found, float expected, float tolerance, int* is_wrong) {
  if (!(fabsf(found - expected) <= tolerance)) *is_wrong = 1;
}

__global__ void fill(bf16* to, size_t count, Inputs inputs, int tensor) {
  for (size_t i = blockIdx.x * THREADS + threadIdx.x; i < count; i += BLOCKS * THREADS) {
    to[i] = inputs.element(tensor, i);
  }
}

__global__ void check_sum(const bf16* out, size_t count, Inputs inputs, Rounding rounding,
                          int* is_wrong) {
  for (size_t i = blockIdx.x * THREADS + threadIdx.x; i < count; i += BLOCKS * THREADS) {
    float sum = 0, magnitude = 0;
    for (int pe = 0; pe < inputs.n_pes; pe++) {
      float term = inputs.element(pe, i);
      sum += term;
      magnitude += fabsf(term);
    }
    float rounded = rounding == Rounding::ONCE ? fabsf(sum) : magnitude * (inputs.n_pes - 1);
    expect(out[i], sum, rounded / 256, is_wrong);
  }
}

// A block checks a row, whose sum has been added to the residual `additions` times.
__global__ void check_norm(const void* out, bool is_fp8, const bf16* residual, int additions,
                           Inputs inputs, int* is_wrong) {
  __shared__ float row[ROW_LENGTH];
  __shared__ double squares;
  size_t first = size_t(blockIdx.x) * ROW_LENGTH;
  if (threadIdx.x == 0) squares = 0;
  __syncthreads();

  double my_squares = 0;
  for (int i = threadIdx.x; i < ROW_LENGTH; i += THREADS) {
    float sum = 0, x = inputs.element(Inputs::RESIDUAL, first + i);
    for (int pe = 0; pe < inputs.n_pes; pe++) sum += float(inputs.element(pe, first + i));
    for (int call = 0; call < additions; call++) x = bf16(float(bf16(sum)) + x);
    expect(residual[first + i], x, 0, is_wrong);
    row[i] = x;
    my_squares += double(x) * x;
  }
  atomicAdd(&squares, my_squares);
  __syncthreads();

  double rms = sqrt(squares / ROW_LENGTH + EPS);
  for (int i = threadIdx.x; i < ROW_LENGTH; i += THREADS) {
    float y = row[i] / rms * float(inputs.element(Inputs::WEIGHT, i));
    if (is_fp8) {
      float found = float(((const __nv_fp8_e4m3*)out)[first + i]) * FP8_SCALE;
      expect(found, y, fabsf(y) / 15 + FP8_SCALE / 1000, is_wrong);
    } else {
      expect(((const bf16*)out)[first + i], y, fabsf(y) / 250, is_wrong);
    }
  }
}

}  // namespace kernels

class Values {
 public:
  explicit Values(Job& job)
      : job_(job), inputs_{0, job.n_pes}, is_wrong_((int*)job.zeros(sizeof(int))) {}

  void next_round() { inputs_.round++; }

  void fill(void* to, size_t count, int tensor) {
    using namespace kernels;
    kernels::fill<<<BLOCKS, THREADS, 0, job_.stream>>>((bf16*)to, count, inputs_, tensor);
  }

  // These bytes are NaN in bf16 and in FP8.
  void poison(void* out, Shape shape) {
    REQUIRE_ZERO(cudaMemsetAsync(out, 0xff, shape.bytes(), job_.stream));
  }

  bool has_sum(const void* out, Shape shape, Rounding rounding) {
    using namespace kernels;
    check_sum<<<BLOCKS, THREADS, 0, job_.stream>>>((const bf16*)out, shape.count(), inputs_,
                                                   rounding, is_wrong_);
    return verdict();
  }

  bool has_norm(const void* out, bool is_fp8, const void* residual, int additions, Shape shape) {
    using namespace kernels;
    check_norm<<<shape.rows, THREADS, 0, job_.stream>>>(out, is_fp8, (const bf16*)residual,
                                                        additions, inputs_, is_wrong_);
    return verdict();
  }

  // `check` is a kernel that also takes the inputs, and where to say that something is wrong.
  template <class Check, class Argument>
  bool passes(Check check, int blocks, Argument argument) {
    job_.barrier();
    check<<<blocks, kernels::THREADS, 0, job_.stream>>>(argument, inputs_, is_wrong_);
    return verdict();
  }

 private:
  bool verdict() {
    int is_wrong = 1;
    job_.copy(&is_wrong, is_wrong_, sizeof(int));
    REQUIRE_ZERO(cudaMemsetAsync(is_wrong_, 0, sizeof(int), job_.stream));
    job_.barrier();
    return !is_wrong;
  }

  Job& job_;
  Inputs inputs_;
  int* is_wrong_;
};
