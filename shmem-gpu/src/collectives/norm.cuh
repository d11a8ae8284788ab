// Adding a residual to rows of sums, and normalising them. `Norm` in shmem-api defines the arithmetic, in which 32
// threads take each *chunk* of 32 units. So no bit depends on the algorithm or the grid.

// Two E4M3 values, packed. They saturate.
INLINE u32 to_fp8(f32 low, f32 high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  u16 bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
#else
  auto one = [](f32 value) -> u32 {
    const u32 sign = bit_cast<u32>(value) >> 24 & 0x80, size = least(bit_cast<u32>(value) & 0x7fffffff, bit_cast<u32>(448.0f));
    if (value != value) return 0x7f;
    // Below 2^-6 the steps are those of an `f32` near 2^14.
    if (size < bit_cast<u32>(0.015625f)) return sign | (bit_cast<u32>(bit_cast<f32>(size) + 16384.0f) & 15);
    return sign | (((size + 0x7ffff + (size >> 20 & 1)) >> 20) - (120 << 3));
  };
  return one(low) | one(high) << 8;
#endif
}

// Sums of squares and sizes both travel as bits. Among sizes, those of a NaN are the highest.
INLINE u32 add_bits(u32 a, u32 b) { return bit_cast<u32>(bit_cast<f32>(a) + bit_cast<f32>(b)); }

INLINE f32 scale_for(u32 largest) {
  const f32 scale = bit_cast<f32>(largest) / 448;
  return scale < 0x1p-126f ? 0x1p-126f : scale;
}

// A thread's unit. One that has none reads another, so that all take part in each shuffle.
struct Place { u32 chunk, row, column, unit; bool is_live; };

INLINE Place place_of(const NormArgs& norm, u32 thread, u32 rows) {
  const u32 row = (u64)(thread / 32) * norm.chunks_reciprocal >> 31, column = thread - row * norm.row_chunks * 32;
  const bool is_live = row < rows && column < norm.row_units;
  return {thread / 32, row < rows ? row : 0, is_live ? column : 0, is_live ? row * norm.row_units + column : 0, is_live};
}

// The steps on one unit.
template <class T, bool ALIGNED> struct NormSteps {
  static constexpr u32 COUNT = Floats<T>::COUNT;
  const NormArgs& norm;
  const u64 dst;

  INLINE Widest weight(Place at) const { return Tile<ALIGNED>(0, norm.row, norm.row).load(norm.weight, at.column); }

  INLINE static Widest with_residual(Widest sum, Widest residual) { return add_rounded(T(), sum, residual); }

  // Of the whole chunk.
  INLINE static u32 squares_of(Place at, Widest unit) {
    const Floats<T> x = Floats<T>::from(unit);
    f32 squares = x.of[0] * x.of[0];
#pragma unroll
    for (u32 i = 1; i < COUNT; i++) squares += x.of[i] * x.of[i];
    u32 bits = at.is_live ? bit_cast<u32>(squares) : 0;
#pragma unroll
    for (u32 mask = 1; mask < 32; mask *= 2) bits = add_bits(bits, shuffle_xor(bits, mask));
    return bits;
  }

  INLINE f32 inverse_rms(u32 squares) const {
    return 1 / sqrtf(bit_cast<f32>(squares) / (f32)(norm.row / (u32)sizeof(T)) + bit_cast<f32>(norm.eps_bits));
  }

  INLINE Widest normalised(Widest unit, f32 inverse_rms, Widest weights) const {
    // Adding -0 changes nothing.
    const f32 offset = norm.adds_one ? 1.0f : -0.0f;
    Floats<T> x = Floats<T>::from(unit), weight = Floats<T>::from(weights);
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) x.of[i] = x.of[i] * inverse_rms * (offset + weight.of[i]);
    return x.rounded();
  }

  // Of that many neighbouring threads.
  INLINE static u32 largest_of(Place at, Widest unit, u32 threads) {
    const Floats<T> y = Floats<T>::from(unit);
    u32 largest = 0;
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) largest = maximum(largest, bit_cast<u32>(y.of[i]) & 0x7fffffff);
    largest = at.is_live ? largest : 0;
#pragma unroll
    for (u32 mask = 1; mask < 32; mask *= 2) largest = maximum(largest, shuffle_xor(largest, mask < threads ? mask : 0));
    return largest;
  }

  // Also stores the scale.
  INLINE f32 group_scale(const Tile<ALIGNED>& tile, Place at, Widest y) const {
    const f32 scale = scale_for(largest_of(at, y, norm.group / COUNT));
    const u64 element = tile.start / sizeof(T) + at.unit * COUNT;
    if (at.is_live && (element & (norm.group - 1)) == 0) ((f32*)norm.scales)[element >> (63 - __clzll(norm.group))] = scale;
    return scale;
  }

  INLINE void store_fp8(const Tile<ALIGNED>& tile, Place at, Widest unit, f32 inverse_scale) const {
    const Floats<T> y = Floats<T>::from(unit);
    u64 bytes = 0;
#pragma unroll
    for (u32 i = 0; i < COUNT; i += 2) bytes |= (u64)to_fp8(y.of[i] * inverse_scale, y.of[i + 1] * inverse_scale) << 8 * i;
    const u64 to = dst + tile.start / sizeof(T) + tile.extent(at.unit).offset / sizeof(T);
    if (!at.is_live) return;
    if (!ALIGNED) store_bytes(to, tile.extent(at.unit).bytes / sizeof(T), bit_cast<Widest>(Pair{bytes, 0}));
    else if (COUNT == 8) *(u64*)to = bytes;
    else *(u32*)to = bytes;
  }
};
