// Arithmetic on rows, 16 bytes at a time where they allow it.
#include <anyshmem.cuh>
using namespace anyshmem;

#define INLINE __device__ inline __attribute__((always_inline))

// Each compiler keeps only its own form of these in registers. With no least number of blocks, NVIDIA's spills.
#ifdef __CUDACC_RTC__
#define KERNEL __global__ void __launch_bounds__(MOST_THREADS, 4)
typedef uint4 Chunk;
template <class To, class From> INLINE To bit_cast(From from) {
  To to;
  return memcpy(&to, &from, sizeof to), to;
}
#else
#define KERNEL __global__ void __launch_bounds__(MOST_THREADS)
typedef uint32_t Chunk __attribute__((vector_size(16)));
template <class To, class From> INLINE To bit_cast(From from) { return __builtin_bit_cast(To, from); }
#endif

INLINE f16 nan_like(f16) { return bit_cast<f16>((uint16_t)0x7e00); }
INLINE bf16 nan_like(bf16) { return bit_cast<bf16>((uint16_t)0x7fc0); }
INLINE float nan_like(float) { return bit_cast<float>(0x7fc00000u); }
INLINE double nan_like(double) { return bit_cast<double>(0x7ff8ull << 48); }

template <class T> struct Wide { typedef float Type; };
template <> struct Wide<double> { typedef double Type; };

// The sums of the elements of a `Unit`, which is a `T` or a `Chunk` of them.
template <class T, class Unit> struct Sums {
  static constexpr int COUNT = sizeof(Unit) / sizeof(T);
  typedef typename Wide<T>::Type Sum;
  Sum sums[COUNT] = {};

  INLINE void add(Unit unit, Sum factor = 1) {
    struct Elements { T at[COUNT]; };
    const Elements terms = bit_cast<Elements>(unit);
#pragma unroll
    for (int i = 0; i < COUNT; i++) sums[i] += factor * Sum(terms.at[i]);
  }

  // Processors differ in which NaN a sum or a rounding gives.
  INLINE Unit rounded() const {
    struct { T at[COUNT]; } elements;
#pragma unroll
    for (int i = 0; i < COUNT; i++) elements.at[i] = sums[i] == sums[i] ? T(sums[i]) : nan_like(T());
    return bit_cast<Unit>(elements);
  }
};

INLINE bool is_aligned(const void* at, uint64_t row_bytes) { return ((uint64_t)at | row_bytes) % sizeof(Chunk) == 0; }

// By a block.
INLINE void copy_row(char* dst, const char* src, uint64_t bytes) {
  if (is_aligned(dst, bytes) && is_aligned(src, bytes)) {
    const uint32_t count = bytes / sizeof(Chunk);
    for (uint32_t first = threadIdx.x; first < count; first += DEPTH * blockDim.x) {
      Chunk chunks[DEPTH] = {};
#pragma unroll
      for (uint32_t d = 0, i = first; d < DEPTH; d++, i += blockDim.x) if (i < count) chunks[d] = ((const Chunk*)src)[i];
#pragma unroll
      for (uint32_t d = 0, i = first; d < DEPTH; d++, i += blockDim.x) if (i < count) ((Chunk*)dst)[i] = chunks[d];
    }
  } else {
    for (uint32_t i = threadIdx.x; i < bytes; i += blockDim.x) dst[i] = src[i];
  }
}

// Whether any of a token's ids names an expert.
INLINE bool has_expert(const int* ids) {
  int all = -1;
#pragma unroll
  for (int k = 0; k < TOP_K; k++) all &= ids[k];
  return all >= 0;
}
