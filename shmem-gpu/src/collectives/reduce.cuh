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

// A running reduction of units. Members are folded in rank order, so rank 0 starts it.
template <class T> struct Sum {
  Floats<T> totals = {};

  INLINE Sum(u32, u32) {}
  INLINE void fold(bool is_first, Widest unit) { totals = is_first ? Floats<T>::from(unit) : totals + Floats<T>::from(unit); }
  INLINE Widest result() const { return totals.rounded(); }
};

template <class T, class Units> INLINE Units combine(u32 op, Units first, Units second) {
  struct Packed { T of[sizeof(Units) / sizeof(T)]; } a = bit_cast<Packed>(first), b = bit_cast<Packed>(second);
  auto each = [&](auto step) LARGE_LAMBDA {
#pragma unroll
    for (u32 i = 0; i < sizeof(Units) / sizeof(T); i++) a.of[i] = step(a.of[i], b.of[i]);
  };
  if (op == OP_SUM) each([](T a, T b) { return add(a, b); });
  else if (op == OP_PRODUCT) each([](T a, T b) { return multiply(a, b); });
  else if (op == OP_MIN) each([](T a, T b) { return minimum(a, b); });
  else each([](T a, T b) { return maximum(a, b); });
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
struct AnyReduction {
  struct Wide { Widest low, high; };
  const u32 dtype, op;
  Wide totals = {};

  INLINE AnyReduction(u32 dtype, u32 op) : dtype(dtype), op(op) {}

  INLINE void fold(bool is_first, Widest unit) {
    if (dtype == DTYPE_F16 || dtype == DTYPE_BF16) {
      const Wide wide = dtype == DTYPE_F16 ? bit_cast<Wide>(Floats<f16>::from(unit)) : bit_cast<Wide>(Floats<bf16>::from(unit));
      totals = is_first ? wide : combine<f32>(op, totals, wide);
    } else {
      totals.low = is_first ? unit : combine(dtype, op, totals.low, unit);
    }
  }

  INLINE Widest result() const {
    if (dtype == DTYPE_F16) return bit_cast<Floats<f16>>(totals).rounded();
    return dtype == DTYPE_BF16 ? bit_cast<Floats<bf16>>(totals).rounded() : totals.low;
  }
};
