// What the small headers of C add to the built-ins. The host's own would declare those again, and its
// `int64_t` is not the type that decides overloads on a GPU.
#pragma once
#pragma GCC system_header

#define ANYSHMEM_INTEGERS(bits, T) \
  typedef signed T int##bits##_t;  \
  typedef unsigned T uint##bits##_t; \
  namespace std { using ::int##bits##_t, ::uint##bits##_t; }
ANYSHMEM_INTEGERS(8, char) ANYSHMEM_INTEGERS(16, short) ANYSHMEM_INTEGERS(32, int) ANYSHMEM_INTEGERS(64, long long)
ANYSHMEM_INTEGERS(ptr, long)
typedef long ssize_t;

#define INT8_MAX 0x7f
#define INT16_MAX 0x7fff
#define INT32_MAX 0x7fffffff
#define INT64_MAX 0x7fffffffffffffffll
#define INT8_MIN (-INT8_MAX - 1)
#define INT16_MIN (-INT16_MAX - 1)
#define INT32_MIN (-INT32_MAX - 1)
#define INT64_MIN (-INT64_MAX - 1)
#define UINT8_MAX 0xff
#define UINT16_MAX 0xffff
#define UINT32_MAX 0xffffffffu
#define UINT64_MAX 0xffffffffffffffffull
#define SIZE_MAX __SIZE_MAX__
#define INT64_C(number) number##ll
#define UINT64_C(number) number##ull
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define M_PI 3.14159265358979323846

namespace std {
// <algorithm> names it.
int rand();
using ::size_t, ::ptrdiff_t, ::printf, ::memcpy, ::memset, ::abs, ::fabs, ::fma, ::fmin, ::fmax, ::fmod, ::copysign;
using ::sqrt, ::cbrt, ::pow, ::hypot, ::exp, ::exp2, ::expm1, ::log, ::log2, ::log10, ::log1p, ::ldexp, ::erf, ::erfc;
using ::sin, ::cos, ::tan, ::asin, ::acos, ::atan, ::atan2, ::sinh, ::cosh, ::tanh;
using ::floor, ::ceil, ::trunc, ::round, ::rint, ::isnan, ::isinf, ::isfinite;
}  // namespace std
