// The half, bfloat16 and FP8 types of CUDA and HIP. A result is worked out in a double, and rounded once.
#pragma once
#pragma GCC system_header

namespace anyshmem::cpu {

// What a format does with its top exponent: as IEEE, only NaN in its last code, or NaN in place of -0.
enum Specials { INFINITIES, ONE_NAN, NO_NEGATIVE_ZERO };

template <class Bits, int MANTISSA, Specials SPECIALS> struct Format {
  typedef Bits Storage;
  static constexpr int SIGN = 1 << (8 * sizeof(Bits) - 1), UNIT = 1 << MANTISSA;
  static constexpr int BIAS = SIGN / UNIT / 2 - (SPECIALS != NO_NEGATIVE_ZERO);
  static constexpr int LARGEST = SIGN - 1 - (SPECIALS == INFINITIES ? UNIT : SPECIALS == ONE_NAN);
  static constexpr int NOT_A_NUMBER = SIGN - (SPECIALS != NO_NEGATIVE_ZERO);

  static float decode(Bits bits) {
    const int size = bits & (SIGN - 1), exponent = size / UNIT;
    if (bits == NOT_A_NUMBER || size > LARGEST + (SPECIALS == INFINITIES)) return __builtin_nanf("");
    const int whole = size % UNIT + (exponent ? UNIT : 0);
    const float value = size > LARGEST ? __builtin_inff() : __builtin_ldexpf(whole, max(exponent, 1) - BIAS - MANTISSA);
    return bits & SIGN ? -value : value;
  }

  static Bits encode(double value, bool saturates) {
    if (value != value) return NOT_A_NUMBER;
    const int exponent = min(max(int(bits_as<u64>(value) >> 52 & 0x7ff) - 1023 + BIAS, 1), SIGN / UNIT);
    // A carry out of the mantissa lands in the exponent.
    const double code = (exponent - 1) * UNIT + __builtin_rint(__builtin_ldexp(fabs(value), BIAS + MANTISSA - exponent));
    if (code > LARGEST && !saturates && SPECIALS != INFINITIES) return NOT_A_NUMBER;
    const int size = code > LARGEST ? LARGEST + !saturates : int(code);
    return __builtin_signbit(value) && (size || SPECIALS != NO_NEGATIVE_ZERO) ? size | SIGN : size;
  }
};

template <class T> concept Number = !__is_class(T) && requires(T x) { x * 1.0; };

// As in CUDA, it turns into a float by itself, and so an expression that mixes the two is ambiguous.
template <class F> struct Half {
  unsigned short __x;
  Half() = default;
  template <Number T> ANYSHMEM_CALL Half(T value) : __x(F::encode(value, false)) {}
  ANYSHMEM_CALL operator float() const { return F::decode(__x); }
  friend ANYSHMEM_CALL Half operator-(Half x) { return x.__x ^= F::SIGN, x; }
#define ANYSHMEM_OPERATOR(op)                                                                 \
  friend ANYSHMEM_CALL Half operator op(Half x, Half y) { return double(x) op double(y); }    \
  friend ANYSHMEM_CALL Half& operator op##=(Half& x, Half y) { return x = x op y; }
  ANYSHMEM_OPERATOR(+) ANYSHMEM_OPERATOR(-) ANYSHMEM_OPERATOR(*) ANYSHMEM_OPERATOR(/)
#undef ANYSHMEM_OPERATOR
};

template <class T> struct alignas(4) Pair {
  T x, y;
  Pair() = default;
  ANYSHMEM_CALL Pair(T x, T y) : x(x), y(y) {}
  friend ANYSHMEM_CALL Pair operator-(Pair a) { return {-a.x, -a.y}; }
#define ANYSHMEM_OPERATOR(op)                                                                 \
  friend ANYSHMEM_CALL Pair operator op(Pair a, Pair b) { return {a.x op b.x, a.y op b.y}; }  \
  friend ANYSHMEM_CALL Pair& operator op##=(Pair& a, Pair b) { return a = a op b; }
  ANYSHMEM_OPERATOR(+) ANYSHMEM_OPERATOR(-) ANYSHMEM_OPERATOR(*) ANYSHMEM_OPERATOR(/)
#undef ANYSHMEM_OPERATOR
};

template <class F> struct Quarter {
  unsigned char __x;
  Quarter() = default;
  template <Number T> ANYSHMEM_CALL explicit Quarter(T value) : __x(F::encode(value, true)) {}
  template <class G> ANYSHMEM_CALL explicit Quarter(Half<G> value) : Quarter(float(value)) {}
  template <Number T> ANYSHMEM_CALL explicit operator T() const { return F::decode(__x); }
  template <class G> ANYSHMEM_CALL explicit operator Half<G>() const { return F::decode(__x); }
};

template <class F, class Bits, class Floats> struct Quarters {
  Bits __x;
  Quarters() = default;
  ANYSHMEM_CALL explicit Quarters(Floats values) : __x(0) {
    for (unsigned i = 0; i < sizeof __x; i++) __x |= Bits(F::encode(((float*)&values)[i], true)) << 8 * i;
  }
  ANYSHMEM_CALL explicit operator Floats() const {
    Floats values;
    for (unsigned i = 0; i < sizeof __x; i++) ((float*)&values)[i] = F::decode(__x >> 8 * i);
    return values;
  }
};

typedef Format<unsigned char, 3, ONE_NAN> E4M3;
typedef Format<unsigned char, 2, INFINITIES> E5M2;
typedef Format<unsigned char, 3, NO_NEGATIVE_ZERO> E4M3Fnuz;
typedef Format<unsigned char, 2, NO_NEGATIVE_ZERO> E5M2Fnuz;

}  // namespace anyshmem::cpu

typedef anyshmem::cpu::Half<anyshmem::cpu::Format<unsigned short, 10, anyshmem::cpu::INFINITIES>> __half, half;
typedef anyshmem::cpu::Half<anyshmem::cpu::Format<unsigned short, 7, anyshmem::cpu::INFINITIES>> __nv_bfloat16, nv_bfloat16,
    __hip_bfloat16, hip_bfloat16;
typedef anyshmem::cpu::Pair<__half> __half2, half2;
typedef anyshmem::cpu::Pair<__nv_bfloat16> __nv_bfloat162, nv_bfloat162, __hip_bfloat162;

#define ANYSHMEM_HALVES(T, one, two)                                                                    \
  ANYSHMEM_CALL T __float2##one(float x) { return x; }                                                  \
  ANYSHMEM_CALL T __float2##one##_rn(float x) { return x; }                                             \
  ANYSHMEM_CALL T __double2##one(double x) { return x; }                                                \
  ANYSHMEM_CALL T __int2##one##_rn(int x) { return x; }                                                 \
  ANYSHMEM_CALL float __##one##2float(T x) { return x; }                                                \
  ANYSHMEM_CALL unsigned short __##one##_as_ushort(T x) { return x.__x; }                               \
  ANYSHMEM_CALL short __##one##_as_short(T x) { return x.__x; }                                         \
  ANYSHMEM_CALL T __ushort_as_##one(unsigned short x) { return anyshmem::cpu::bits_as<T>(x); }          \
  ANYSHMEM_CALL T __short_as_##one(short x) { return anyshmem::cpu::bits_as<T>(x); }                    \
  ANYSHMEM_CALL T##2 make_##two(T x, T y) { return {x, y}; }                                            \
  ANYSHMEM_CALL T##2 __halves2##two(T x, T y) { return {x, y}; }                                        \
  ANYSHMEM_CALL T##2 __##one##2##two(T x) { return {x, x}; }                                            \
  ANYSHMEM_CALL T##2 __float2##two##_rn(float x) { return {x, x}; }                                     \
  ANYSHMEM_CALL T##2 __floats2##two##_rn(float x, float y) { return {x, y}; }                           \
  ANYSHMEM_CALL T##2 __float22##two##_rn(float2 a) { return {a.x, a.y}; }                               \
  ANYSHMEM_CALL float2 __##two##2float2(T##2 a) { return {a.x, a.y}; }                                  \
  ANYSHMEM_CALL T __low2##one(T##2 a) { return a.x; }                                                   \
  ANYSHMEM_CALL T __high2##one(T##2 a) { return a.y; }                                                  \
  ANYSHMEM_CALL float __low2float(T##2 a) { return a.x; }                                               \
  ANYSHMEM_CALL float __high2float(T##2 a) { return a.y; }                                              \
  ANYSHMEM_CALL bool __hisnan(T x) { return isnan(float(x)); }                                          \
  ANYSHMEM_CALL T __hneg(T x) { return -x; }                                                            \
  ANYSHMEM_CALL T##2 __hneg2(T##2 a) { return -a; }                                                     \
  ANYSHMEM_CALL T __habs(T x) { return fabsf(x); }                                                      \
  ANYSHMEM_CALL T##2 __habs2(T##2 a) { return {__habs(a.x), __habs(a.y)}; }                             \
  ANYSHMEM_CALL T __hfma(T x, T y, T z) { return double(x) * double(y) + double(z); }                   \
  ANYSHMEM_CALL T##2 __hfma2(T##2 a, T##2 b, T##2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; } \
  ANYSHMEM_HALF_CALL(T, __hadd, x + y) ANYSHMEM_HALF_CALL(T, __hsub, x - y) ANYSHMEM_HALF_CALL(T, __hmul, x * y) \
  ANYSHMEM_HALF_CALL(T, __hmax, fmaxf(x, y)) ANYSHMEM_HALF_CALL(T, __hmin, fminf(x, y))                 \
  ANYSHMEM_CALL T __hdiv(T x, T y) { return x / y; }                                                    \
  ANYSHMEM_CALL T##2 __h2div(T##2 a, T##2 b) { return a / b; }                                          \
  ANYSHMEM_HALF_TEST(T, __heq, ==) ANYSHMEM_HALF_TEST(T, __hlt, <) ANYSHMEM_HALF_TEST(T, __hle, <=)     \
  ANYSHMEM_HALF_TEST(T, __hgt, >) ANYSHMEM_HALF_TEST(T, __hge, >=)                                      \
  ANYSHMEM_CALL bool __hne(T x, T y) { return __hlt(x, y) || __hgt(x, y); }
#define ANYSHMEM_HALF_CALL(T, name, result)          \
  ANYSHMEM_CALL T name(T x, T y) { return result; }  \
  ANYSHMEM_CALL T##2 name##2(T##2 a, T##2 b) { return {name(a.x, b.x), name(a.y, b.y)}; }
#define ANYSHMEM_HALF_TEST(T, name, op) ANYSHMEM_CALL bool name(T x, T y) { return float(x) op float(y); }
ANYSHMEM_HALVES(__half, half, half2)
ANYSHMEM_HALVES(__nv_bfloat16, bfloat16, bfloat162)

#define ANYSHMEM_QUARTERS(vendor, name, F)                                                     \
  typedef anyshmem::cpu::Quarter<anyshmem::cpu::F> vendor##_fp8_##name;                        \
  typedef anyshmem::cpu::Quarters<anyshmem::cpu::F, unsigned short, float2> vendor##_fp8x2_##name; \
  typedef anyshmem::cpu::Quarters<anyshmem::cpu::F, unsigned, float4> vendor##_fp8x4_##name;
ANYSHMEM_QUARTERS(__nv, e4m3, E4M3) ANYSHMEM_QUARTERS(__nv, e5m2, E5M2)
ANYSHMEM_QUARTERS(__hip, e4m3, E4M3) ANYSHMEM_QUARTERS(__hip, e5m2, E5M2)
ANYSHMEM_QUARTERS(__hip, e4m3_fnuz, E4M3Fnuz) ANYSHMEM_QUARTERS(__hip, e5m2_fnuz, E5M2Fnuz)

typedef unsigned char __nv_fp8_storage_t, __hip_fp8_storage_t;
typedef unsigned short __nv_fp8x2_storage_t, __hip_fp8x2_storage_t;
typedef unsigned __nv_fp8x4_storage_t, __hip_fp8x4_storage_t;
typedef enum { __NV_NOSAT, __NV_SATFINITE, __HIP_NOSAT = 0, __HIP_SATFINITE } __nv_saturation_t, __hip_saturation_t;
typedef enum {
  __NV_E4M3, __NV_E5M2, __HIP_E4M3 = 0, __HIP_E5M2, __HIP_E4M3_FNUZ, __HIP_E5M2_FNUZ
} __nv_fp8_interpretation_t, __hip_fp8_interpretation_t;

#define ANYSHMEM_TO_FP8(vendor)                                                                                        \
  ANYSHMEM_CALL unsigned char vendor##_cvt_float_to_fp8(float x, __nv_saturation_t limit, __nv_fp8_interpretation_t as) { \
    using namespace anyshmem::cpu;                                                                                     \
    return (as == 0 ? E4M3::encode : as == 1 ? E5M2::encode : as == 2 ? E4M3Fnuz::encode : E5M2Fnuz::encode)(x, limit); \
  }                                                                                                                    \
  ANYSHMEM_CALL unsigned short vendor##_cvt_float2_to_fp8x2(float2 a, __nv_saturation_t limit, __nv_fp8_interpretation_t as) { \
    return vendor##_cvt_float_to_fp8(a.x, limit, as) | vendor##_cvt_float_to_fp8(a.y, limit, as) << 8;                 \
  }
ANYSHMEM_TO_FP8(__nv) ANYSHMEM_TO_FP8(__hip)
