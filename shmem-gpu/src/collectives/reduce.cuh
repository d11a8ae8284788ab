// Reductions of the elements packed in one load. They give the same bits as the CPU's.

template <class T> INLINE T add(T a, T b) { return (T)((u64)a + (u64)b); }
template <class T> INLINE T multiply(T a, T b) { return (T)((u64)a * (u64)b); }
template <class T> INLINE T minimum(T a, T b) { return b < a ? b : a; }
template <class T> INLINE T maximum(T a, T b) { return b > a ? b : a; }
template <class T> INLINE T bitwise(u32 op, T a, T b) { return op == OP_AND ? a & b : op == OP_OR ? a | b : a ^ b; }

// NaN wins, and -0.0 is below 0.0. The host refuses bitwise operators on floats.
#define FLOAT_OPERATORS(T, Bits)                                                                     \
  INLINE T add(T a, T b) { return a + b; }                                                           \
  INLINE T multiply(T a, T b) { return a * b; }                                                      \
  INLINE T minimum(T a, T b) { return a != a || a < b || (a == b && bit_cast<Bits>(a) < 0) ? a : b; } \
  INLINE T maximum(T a, T b) { return a != a || a > b || (a == b && bit_cast<Bits>(b) < 0) ? a : b; } \
  INLINE T bitwise(u32, T a, T) { return a; }
FLOAT_OPERATORS(f32, i32)
FLOAT_OPERATORS(f64, i64)

// The running totals of the `T`s in a `Unit`.
template <class T, class Unit> struct Totals {
  static constexpr int COUNT = sizeof(Unit) / sizeof(T);
  struct Elements { T of[COUNT]; };
  decltype(widen(T())) totals[COUNT];

  // Members are folded in rank order, so rank 0 starts the totals.
  INLINE void fold(u32 op, bool is_first, Unit unit) {
    Elements elements = bit_cast<Elements>(unit);
    auto each = [&](auto step) {
#pragma unroll
      for (int i = 0; i < COUNT; i++) totals[i] = step(totals[i], widen(elements.of[i]));
    };
    if (is_first) {
#pragma unroll
      for (int i = 0; i < COUNT; i++) totals[i] = widen(elements.of[i]);
    } else if (op == OP_SUM) each([](auto a, auto b) { return add(a, b); });
    else if (op == OP_PRODUCT) each([](auto a, auto b) { return multiply(a, b); });
    else if (op == OP_MIN) each([](auto a, auto b) { return minimum(a, b); });
    else if (op == OP_MAX) each([](auto a, auto b) { return maximum(a, b); });
    else each([op](auto a, auto b) { return bitwise(op, a, b); });
  }

  INLINE Unit result() const {
    Elements elements;
#pragma unroll
    for (int i = 0; i < COUNT; i++) narrow(elements.of[i], totals[i]);
    return bit_cast<Unit>(elements);
  }
};
