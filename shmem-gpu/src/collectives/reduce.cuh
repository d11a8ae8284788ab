// Reductions of the elements packed in one load. They give the same bits as the CPU's.

template <class T> INLINE T add(T a, T b) { return (T)((u64)a + (u64)b); }
template <class T> INLINE T multiply(T a, T b) { return (T)((u64)a * (u64)b); }
template <class T> INLINE T minimum(T a, T b) { return b < a ? b : a; }
template <class T> INLINE T maximum(T a, T b) { return b > a ? b : a; }
INLINE u64 bitwise(u32 op, u64 a, u64 b) { return op == OP_AND ? a & b : op == OP_OR ? a | b : a ^ b; }

// NaN wins, and -0.0 is below 0.0. The host refuses bitwise operators on floats.
#define FLOAT_OPERATORS(T, Bits)                                                                     \
  INLINE T add(T a, T b) { return a + b; }                                                           \
  INLINE T multiply(T a, T b) { return a * b; }                                                      \
  INLINE T minimum(T a, T b) { return a != a || a < b || (a == b && bit_cast<Bits>(a) < 0) ? a : b; } \
  INLINE T maximum(T a, T b) { return a != a || a > b || (a == b && bit_cast<Bits>(b) < 0) ? a : b; }
FLOAT_OPERATORS(f32, i32)
FLOAT_OPERATORS(f64, i64)

// The `T`s of a unit, as `f32`.
template <class T> struct Floats {
  static constexpr u32 COUNT = 16 / sizeof(T);
  struct Packed { T of[COUNT]; };
  f32 of[COUNT];

  INLINE static Floats from(Widest unit) {
    const Packed packed = bit_cast<Packed>(unit);
    Floats floats;
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) floats.of[i] = widen(packed.of[i]);
    return floats;
  }

  INLINE Floats operator+(Floats other) const {
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) other.of[i] = of[i] + other.of[i];
    return other;
  }

  INLINE Widest rounded() const {
    if constexpr (COUNT == 4) return bit_cast<Widest>(*this);
    else return bit_cast<Widest>(Pair{narrow_two(T(), of[0], of[1]) | (u64)narrow_two(T(), of[2], of[3]) << 32,
                                      narrow_two(T(), of[4], of[5]) | (u64)narrow_two(T(), of[6], of[7]) << 32});
  }
};

template <class T> INLINE Widest add_rounded(T, Widest a, Widest b) { return (Floats<T>::from(a) + Floats<T>::from(b)).rounded(); }
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
// An `f32` has over twice the digits of a half, so rounding a sum once or twice gives the same.
#define ADD_HALVES(T)                                                                                   \
  INLINE Widest add_rounded(T, Widest first, Widest second) {                                           \
    struct Words { u32 of[4]; } a = bit_cast<Words>(first), b = bit_cast<Words>(second);                \
    for (u32 i = 0; i < 4; i++) asm("add.rn." #T "x2 %0, %0, %1;" : "+r"(a.of[i]) : "r"(b.of[i])); \
    return bit_cast<Widest>(a);                                                                         \
  }
ADD_HALVES(f16)
ADD_HALVES(bf16)
#endif

// A running reduction of units. Members are folded in rank order, so rank 0 starts it. One that SCALES multiplies even a plain
// sum by its operand of 1, which costs less than a branch.
template <class T, bool SCALES = false> struct Sum {
  const Operator how;
  Floats<T> totals = {};

  INLINE explicit Sum(Operator how) : how(how) {}
  INLINE void fold(bool is_first, Widest unit) { totals = is_first ? Floats<T>::from(unit) : totals + Floats<T>::from(unit); }

  INLINE Widest result() const {
    if (!SCALES) return totals.rounded();
    const f32 operand = bit_cast<f32>((u32)how.operand);
    Floats<T> scaled = totals;
    // A size that has kernels of its own is a power of two, whose average is a product.
#if !TEAM_SIZE
    if (how.op == OP_AVG) {
#pragma unroll
      for (u32 i = 0; i < Floats<T>::COUNT; i++) scaled.of[i] /= operand;
      return scaled.rounded();
    }
#endif
#pragma unroll
    for (u32 i = 0; i < Floats<T>::COUNT; i++) scaled.of[i] *= operand;
    return scaled.rounded();
  }
};

INLINE bool scales(u32 op) { return op == OP_AVG || op == OP_SCALED_SUM; }

// Scales the totals in a word, which for half types are `f32`.
INLINE u64 scaled(Operator how, u64 totals) {
  auto scale = [&](auto total, auto operand) { return how.op == OP_AVG ? total / operand : total * operand; };
  const u32 dtype = how.dtype;
  if (dtype == DTYPE_F64) return bit_cast<u64>(scale(bit_cast<f64>(totals), bit_cast<f64>(how.operand)));
  const bool is_float = dtype == DTYPE_F16 || dtype == DTYPE_BF16 || dtype == DTYPE_F32;
  const bool is_signed = dtype == DTYPE_I8 || dtype == DTYPE_I16 || dtype == DTYPE_I32 || dtype == DTYPE_I64;
  const u32 bits = dtype == DTYPE_I8 || dtype == DTYPE_U8 ? 8 : dtype == DTYPE_I16 || dtype == DTYPE_U16 ? 16 : dtype == DTYPE_I64 || dtype == DTYPE_U64 ? 64 : 32;
  const u64 mask = ~0ull >> (64 - bits);
  u64 results = 0;
#pragma unroll 1
  for (u32 shift = 0; shift < 64; shift += bits) {
    u64 value = totals >> shift & mask;
    if (is_float) {
      value = bit_cast<u32>(scale(bit_cast<f32>((u32)value), bit_cast<f32>((u32)how.operand)));
    } else {
      const bool is_negative = is_signed && value >> (bits - 1);
      value = (is_negative ? (0 - value) & mask : value) / how.operand;
      if (is_negative) value = (0 - value) & mask;
    }
    results |= value << shift;
  }
  return results;
}

template <class T, class Units> INLINE Units combine(u32 op, Units first, Units second) {
  struct Packed { T of[sizeof(Units) / sizeof(T)]; } a = bit_cast<Packed>(first), b = bit_cast<Packed>(second);
  auto each = [&](auto step) LARGE_LAMBDA {
#pragma unroll
    for (u32 i = 0; i < sizeof(Units) / sizeof(T); i++) a.of[i] = step(a.of[i], b.of[i]);
  };
  if (op == OP_PRODUCT) each([](T a, T b) { return multiply(a, b); });
  else if (op == OP_MIN) each([](T a, T b) { return minimum(a, b); });
  else if (op == OP_MAX) each([](T a, T b) { return maximum(a, b); });
  else each([](T a, T b) { return add(a, b); });
  return bit_cast<Units>(a);
}

INLINE Widest combine(u32 dtype, u32 op, Widest a, Widest b) {
  if (op == OP_AND || op == OP_OR || op == OP_XOR) {
    const Pair first = bit_cast<Pair>(a), second = bit_cast<Pair>(b);
    return bit_cast<Widest>(Pair{bitwise(op, first.low, second.low), bitwise(op, first.high, second.high)});
  }
  switch (dtype) {
    case DTYPE_I8: return combine<i8>(op, a, b);
    case DTYPE_U8: return combine<u8>(op, a, b);
    case DTYPE_I16: return combine<i16>(op, a, b);
    case DTYPE_U16: return combine<u16>(op, a, b);
    case DTYPE_I32: return combine<i32>(op, a, b);
    case DTYPE_U32: return combine<u32>(op, a, b);
    case DTYPE_I64: return combine<i64>(op, a, b);
    case DTYPE_U64: return combine<u64>(op, a, b);
    case DTYPE_F64: return combine<f64>(op, a, b);
    default: return combine<f32>(op, a, b);
  }
}

// The same for any type and operator, in one kernel. Half types accumulate as two units of `f32`.
template <bool SCALES> struct AnyReduction {
  struct Wide { Widest low, high; };
  const u64 operand;
  const u32 dtype, op;
  Wide totals = {};

  INLINE explicit AnyReduction(Operator how) : operand(how.operand), dtype(how.dtype), op(how.op) {}

  // Folds in the totals of another reduction of a half type.
  INLINE void merge(bool is_first, Wide wide) { totals = is_first ? wide : combine<f32>(op, totals, wide); }

  INLINE void fold(bool is_first, Widest unit) {
    if (dtype == DTYPE_F16 || dtype == DTYPE_BF16) {
      const Wide wide = dtype == DTYPE_F16 ? bit_cast<Wide>(Floats<f16>::from(unit)) : bit_cast<Wide>(Floats<bf16>::from(unit));
      merge(is_first, wide);
    } else {
      totals.low = is_first ? unit : combine(dtype, op, totals.low, unit);
    }
  }

  // Once for each total.
  INLINE Widest result() {
    if (SCALES && scales(op)) {
      // The words take turns, so that one copy of the code serves them all.
      Pair low = bit_cast<Pair>(totals.low), high = bit_cast<Pair>(totals.high);
#pragma unroll 1
      for (u32 turn = 0; turn < 4; turn++) {
        const u64 word = turn < 2 || dtype == DTYPE_F16 || dtype == DTYPE_BF16 ? scaled({operand, dtype, op}, low.low) : 0;
        low = {low.high, high.low}, high = {high.high, word};
      }
      totals = {bit_cast<Widest>(low), bit_cast<Widest>(high)};
    }
    if (dtype == DTYPE_F16) return bit_cast<Floats<f16>>(totals).rounded();
    return dtype == DTYPE_BF16 ? bit_cast<Floats<bf16>>(totals).rounded() : totals.low;
  }
};
