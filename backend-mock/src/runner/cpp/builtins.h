// The common built-ins of CUDA C++, for the host's compiler.
#pragma once
#pragma GCC system_header

#include "anyshmem_abi.h"

typedef __PTRDIFF_TYPE__ ptrdiff_t;

// A first pass finds the kernels by this mark in the assembly.
#ifdef ANYSHMEM_LISTING
#define __global__ __attribute__((visibility("protected")))
#elif defined(ANYSHMEM_CHECKED) && !defined(__clang__)
#define __global__ __attribute__((flatten))
#else
#define __global__
#endif
#define __device__
#define __host__
#define __constant__
// A thread of the system runs one block at a time.
#define __shared__ thread_local
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define NULL __null
#define assert(condition) ((condition) ? (void)0 : __trap())

#define ANYSHMEM_CALL inline __attribute__((always_inline))

// The caller's line. With the type named before the braces, g++ would give this one.
#define ANYSHMEM_HERE \
  anyshmem::cpu::Line at = {(int)__builtin_LINE(), int((long)__builtin_FILE() - (long)anyshmem::cpu::anyshmem_run)}

#define ANYSHMEM_VECTORS(name, T)                                                \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                             \
  struct name##3 { T x, y, z; };                                                 \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };  \
  ANYSHMEM_CALL name##2 make_##name##2(T x, T y) { return {x, y}; }              \
  ANYSHMEM_CALL name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }      \
  ANYSHMEM_CALL name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
ANYSHMEM_VECTORS(char, signed char) ANYSHMEM_VECTORS(uchar, unsigned char)
ANYSHMEM_VECTORS(short, short) ANYSHMEM_VECTORS(ushort, unsigned short)
ANYSHMEM_VECTORS(int, int) ANYSHMEM_VECTORS(uint, unsigned)
ANYSHMEM_VECTORS(longlong, long long) ANYSHMEM_VECTORS(ulonglong, unsigned long long)
ANYSHMEM_VECTORS(float, float) ANYSHMEM_VECTORS(double, double)

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 sizes) : x(sizes.x), y(sizes.y), z(sizes.z) {}
};

extern "C" {
// Each fiber sees one value for as long as it lives.
extern __attribute__((visibility("hidden"))) const __thread uint3 threadIdx, blockIdx, blockDim, gridDim;

int printf(const char* format, ...);
void* anyshmem_memcpy(void* dst, const void* src, size_t bytes);
void* anyshmem_memset(void* dst, int byte, size_t bytes);
}

#ifdef ANYSHMEM_CHECKED
// clang copies structs by calling these, and counts on the sanitizer to intercept them.
asm("memcpy = anyshmem_memcpy\nmemmove = anyshmem_memmove\nmemset = anyshmem_memset");
ANYSHMEM_CALL void* memcpy(void* dst, const void* src, size_t bytes) { return anyshmem_memcpy(dst, src, bytes); }
ANYSHMEM_CALL void* memset(void* dst, int byte, size_t bytes) { return anyshmem_memset(dst, byte, bytes); }
#else
ANYSHMEM_CALL void* memcpy(void* dst, const void* src, size_t bytes) { return __builtin_memcpy(dst, src, bytes); }
ANYSHMEM_CALL void* memset(void* dst, int byte, size_t bytes) { return __builtin_memset(dst, byte, bytes); }
#endif

ANYSHMEM_CALL void __syncthreads() { anyshmem::cpu::barrier(false); }
ANYSHMEM_CALL int __syncthreads_count(int vote) { return anyshmem::cpu::barrier(vote); }
ANYSHMEM_CALL int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
ANYSHMEM_CALL int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
#define ANYSHMEM_FENCE(name, reach) \
  ANYSHMEM_CALL void name() { using namespace anyshmem::cpu; fence_memory(reach | ACQUIRES | RELEASES); }
ANYSHMEM_FENCE(__threadfence_block, FOR_BLOCK) ANYSHMEM_FENCE(__threadfence, FOR_DEVICE) ANYSHMEM_FENCE(__threadfence_system, FOR_SYSTEM)
ANYSHMEM_CALL void __nanosleep(unsigned) { anyshmem::cpu::poll(); }
ANYSHMEM_CALL void __trap(ANYSHMEM_HERE) { anyshmem::cpu::perform({anyshmem::cpu::TRAP, at}); }
template <class T> ANYSHMEM_CALL T __ldg(const T* at) { return *at; }

namespace anyshmem::cpu {

template <class T> struct Same { typedef T Type; };

template <class To, class From> ANYSHMEM_CALL To bits_as(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}

ANYSHMEM_CALL float f16_to_float(unsigned short bits) {
  unsigned rest = (bits & 0x7fff) << 13;
  // The product moves the exponent to a float's bias, and normalizes a subnormal.
  float size = rest >= 0x7c00 << 13 ? bits_as<float>(rest | 0x7f800000) : bits_as<float>(rest) * 0x1p112f;
  return bits >> 15 ? -size : size;
}

ANYSHMEM_CALL unsigned short float_to_f16(float value) {
  unsigned sign = bits_as<unsigned>(value) >> 16 & 0x8000, rest = bits_as<unsigned>(value) & 0x7fffffff;
  if (value != value) return sign | 0x7e00;
  if (__builtin_fabsf(value) >= 65520) return sign | 0x7c00;
  if (__builtin_fabsf(value) < 0x1p-14f) return sign | (unsigned)__builtin_rintf(__builtin_fabsf(value) * 0x1p24f);
  return sign | (rest - (112 << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
}

// How a kernel is called with arguments that arrive as bytes.
template <auto kernel> struct Invoker;
template <class... Parameter, void (*kernel)(Parameter...)> struct Invoker<kernel> {
  template <size_t... index> static void unpack(void* const* arguments) {
    if constexpr (sizeof...(index) == sizeof...(Parameter)) kernel(*(Parameter*)arguments[index]...);
    else unpack<index..., sizeof...(index)>(arguments);
  }
  static constexpr size_t sizes[] = {sizeof(Parameter)..., 0};
  static constexpr Entry entry = {unpack<>, sizeof...(Parameter), sizes};
};

// Drops a `noexcept`.
template <class... Parameter> constexpr auto plain(void (*kernel)(Parameter...)) { return kernel; }

}  // namespace anyshmem::cpu

#define ANYSHMEM_ENTRY(name, ...)                                                                      \
  extern "C" __attribute__((visibility("default"))) const ::anyshmem::cpu::Entry anyshmem_entry_##name = \
      ::anyshmem::cpu::Invoker<::anyshmem::cpu::plain(__VA_ARGS__)>::entry;

#define ANYSHMEM_UPDATE(name, mode, parameters, result)                                      \
  template <class T> ANYSHMEM_CALL T name(T* at, parameters) {                               \
    static_assert(sizeof(T) == 4 || sizeof(T) == 8, "the mock's atomics have 32 or 64 bits"); \
    using namespace anyshmem::cpu;                                                           \
    for (u64 seen = begin_update(at, sizeof(T), mode);;) {                                   \
      T old = bits_as<T>(seen);                                                              \
      if (try_update(at, sizeof(T), seen, bits_as<u64, T>(result))) return old;              \
    }                                                                                        \
  }
#define ANYSHMEM_ONE typename anyshmem::cpu::Same<T>::Type value
#define ANYSHMEM_TWO typename anyshmem::cpu::Same<T>::Type expected, ANYSHMEM_ONE
#define ANYSHMEM_UPDATES(name, count, result)                              \
  ANYSHMEM_UPDATE(name, DEVICE_ATOMIC, ANYSHMEM_##count, result)           \
  ANYSHMEM_UPDATE(name##_block, DEVICE_ATOMIC, ANYSHMEM_##count, result)   \
  ANYSHMEM_UPDATE(name##_system, SYSTEM_ATOMIC, ANYSHMEM_##count, result)
ANYSHMEM_UPDATES(atomicAdd, ONE, old + value)
ANYSHMEM_UPDATES(atomicSub, ONE, old - value)
ANYSHMEM_UPDATES(atomicExch, ONE, value)
ANYSHMEM_UPDATES(atomicMin, ONE, value < old ? value : old)
ANYSHMEM_UPDATES(atomicMax, ONE, value > old ? value : old)
ANYSHMEM_UPDATES(atomicAnd, ONE, old & value)
ANYSHMEM_UPDATES(atomicOr, ONE, old | value)
ANYSHMEM_UPDATES(atomicXor, ONE, old ^ value)
ANYSHMEM_UPDATES(atomicInc, ONE, old >= value ? 0 : old + 1)
ANYSHMEM_UPDATES(atomicDec, ONE, old == 0 || old > value ? value : old - 1)
ANYSHMEM_UPDATES(atomicCAS, TWO, old == expected ? value : old)

#define ANYSHMEM_MATH(name, floats, doubles, ...)                              \
  ANYSHMEM_CALL float name##f floats { return __builtin_##name##f(__VA_ARGS__); } \
  ANYSHMEM_CALL float name floats { return __builtin_##name##f(__VA_ARGS__); }    \
  ANYSHMEM_CALL double name doubles { return __builtin_##name(__VA_ARGS__); }
// The templates take the integers and mixed types that would fit both overloads equally well.
#define ANYSHMEM_UNARY(name)                    \
  ANYSHMEM_MATH(name, (float x), (double x), x) \
  template <class X> ANYSHMEM_CALL auto name(X x) { return name(x * 1.0); }
#define ANYSHMEM_BINARY(name)                                          \
  ANYSHMEM_MATH(name, (float x, float y), (double x, double y), x, y)  \
  template <class X, class Y> ANYSHMEM_CALL double name(X x, Y y) { return name((double)x, (double)y); }
ANYSHMEM_UNARY(sqrt) ANYSHMEM_UNARY(cbrt) ANYSHMEM_UNARY(fabs) ANYSHMEM_UNARY(erf) ANYSHMEM_UNARY(erfc)
ANYSHMEM_UNARY(exp) ANYSHMEM_UNARY(exp2) ANYSHMEM_UNARY(expm1)
ANYSHMEM_UNARY(log) ANYSHMEM_UNARY(log2) ANYSHMEM_UNARY(log10) ANYSHMEM_UNARY(log1p)
ANYSHMEM_UNARY(sin) ANYSHMEM_UNARY(cos) ANYSHMEM_UNARY(tan) ANYSHMEM_UNARY(asin) ANYSHMEM_UNARY(acos) ANYSHMEM_UNARY(atan)
ANYSHMEM_UNARY(sinh) ANYSHMEM_UNARY(cosh) ANYSHMEM_UNARY(tanh)
ANYSHMEM_UNARY(floor) ANYSHMEM_UNARY(ceil) ANYSHMEM_UNARY(trunc) ANYSHMEM_UNARY(round) ANYSHMEM_UNARY(rint)
ANYSHMEM_BINARY(pow) ANYSHMEM_BINARY(fmin) ANYSHMEM_BINARY(fmax) ANYSHMEM_BINARY(fmod)
ANYSHMEM_BINARY(atan2) ANYSHMEM_BINARY(hypot) ANYSHMEM_BINARY(copysign)
ANYSHMEM_MATH(fma, (float x, float y, float z), (double x, double y, double z), x, y, z)
ANYSHMEM_MATH(ldexp, (float x, int power), (double x, int power), x, power)

ANYSHMEM_CALL float rsqrtf(float x) { return 1 / sqrtf(x); }
ANYSHMEM_CALL float rsqrt(float x) { return rsqrtf(x); }
ANYSHMEM_CALL double rsqrt(double x) { return 1 / sqrt(x); }
ANYSHMEM_CALL float __expf(float x) { return expf(x); }
ANYSHMEM_CALL float __logf(float x) { return logf(x); }
ANYSHMEM_CALL float __sinf(float x) { return sinf(x); }
ANYSHMEM_CALL float __cosf(float x) { return cosf(x); }
ANYSHMEM_CALL float __powf(float x, float y) { return powf(x, y); }
ANYSHMEM_CALL float __fdividef(float x, float y) { return x / y; }
ANYSHMEM_CALL bool isnan(double x) { return __builtin_isnan(x); }
ANYSHMEM_CALL bool isinf(double x) { return __builtin_isinf(x); }
ANYSHMEM_CALL bool isfinite(double x) { return __builtin_isfinite(x); }

// Overloads, as in CUDA, so that a source can have templates of these names. A NaN loses to any number.
#define ANYSHMEM_EXTREMES(X, Y, T)                                      \
  ANYSHMEM_CALL T min(X x, Y y) { return (T)y < (T)x || x != x ? y : x; } \
  ANYSHMEM_CALL T max(X x, Y y) { return (T)y > (T)x || x != x ? y : x; }
#define ANYSHMEM_PAIR(Narrow, Wide)                                                 \
  ANYSHMEM_EXTREMES(Narrow, Narrow, Narrow) ANYSHMEM_EXTREMES(Narrow, Wide, Wide)   \
  ANYSHMEM_EXTREMES(Wide, Narrow, Wide) ANYSHMEM_EXTREMES(Wide, Wide, Wide)
ANYSHMEM_PAIR(int, unsigned) ANYSHMEM_PAIR(long, unsigned long) ANYSHMEM_PAIR(long long, unsigned long long)
ANYSHMEM_PAIR(float, double)
ANYSHMEM_CALL int abs(int x) { return x < 0 ? -x : x; }
ANYSHMEM_CALL long abs(long x) { return x < 0 ? -x : x; }
ANYSHMEM_CALL long long abs(long long x) { return x < 0 ? -x : x; }
ANYSHMEM_CALL float abs(float x) { return fabsf(x); }
ANYSHMEM_CALL double abs(double x) { return fabs(x); }

ANYSHMEM_CALL int __popc(unsigned x) { return __builtin_popcount(x); }
ANYSHMEM_CALL int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
ANYSHMEM_CALL int __clz(int x) { return x ? __builtin_clz(x) : 32; }
ANYSHMEM_CALL int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
ANYSHMEM_CALL int __ffs(int x) { return __builtin_ffs(x); }
ANYSHMEM_CALL int __ffsll(long long x) { return __builtin_ffsll(x); }
ANYSHMEM_CALL unsigned __umulhi(unsigned x, unsigned y) { return (unsigned long long)x * y >> 32; }
ANYSHMEM_CALL int __float_as_int(float x) { return anyshmem::cpu::bits_as<int>(x); }
ANYSHMEM_CALL unsigned __float_as_uint(float x) { return anyshmem::cpu::bits_as<unsigned>(x); }
ANYSHMEM_CALL float __int_as_float(int x) { return anyshmem::cpu::bits_as<float>(x); }
ANYSHMEM_CALL float __uint_as_float(unsigned x) { return anyshmem::cpu::bits_as<float>(x); }
ANYSHMEM_CALL long long __double_as_longlong(double x) { return anyshmem::cpu::bits_as<long long>(x); }
ANYSHMEM_CALL double __longlong_as_double(long long x) { return anyshmem::cpu::bits_as<double>(x); }
