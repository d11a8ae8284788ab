// The few things that CUDA and HIP spell differently, apart from those in ordering.cuh. No kernel includes
// a header, because a run-time compiler may come without any, and none assumes a warp's width.

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

// Two words that move together, though only each of them is indivisible.
struct alignas(16) Pair { u64 low, high; };

#define INLINE __device__ inline __attribute__((always_inline))
#define COLD static __device__ inline __attribute__((noinline, unused))

template <class To, class From> INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "sizes differ");
#ifdef __AMDGCN__
  // HIP's `memcpy` goes byte by byte, and LLVM 19 sometimes crashes on the vectors of bytes that come of it.
  return __builtin_bit_cast(To, from);
#else
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
#endif
}

// Two blocks of an ENTRY fit on a multiprocessor, so one waiting kernel never keeps another from starting.
// `Widest` is the most that one instruction copies. A COLD function that calls another is a COLD_CALLER,
// and a lambda that a compiler might find too large to inline is a LARGE_LAMBDA.
#if defined(__HIPCC_RTC__) || defined(__HIP__)

#define IS_HIP
// HIP counts waves for each of a multiprocessor's four SIMDs, where CUDA counts blocks.
#define ENTRY extern "C" __global__ void __launch_bounds__(THREADS, 4)
// Arrays of a struct, nested calls and captures that outlive inlining would all take scratch memory.
typedef u32 Widest __attribute__((vector_size(16)));
#define COLD_CALLER INLINE
#define LARGE_LAMBDA __attribute__((always_inline))

INLINE u64 now() { return wall_clock64(); }
INLINE void pause() { __builtin_amdgcn_s_sleep(127); }
INLINE void trap() { __builtin_trap(); }
INLINE void end_thread() { __builtin_amdgcn_endpgm(); }
INLINE u64 launch_id() { return (u64)__builtin_amdgcn_dispatch_ptr(); }
// Threads exchange values within aligned groups of 32, all of which make the call.
INLINE u32 shuffle_xor(u32 value, u32 mask) { return __shfl_xor(value, mask); }
INLINE Widest load_global(const Widest* at, bool = false) { return *at; }
INLINE void store_global(Widest* at, Widest unit, bool = false) { *at = unit; }
INLINE bool any_beside(bool is_true) { return is_true; }
INLINE void prefetch(u64) {}
template <class T> INLINE void settle(T&) {}
INLINE f32 widen(f16 value) { return bit_cast<_Float16>(value); }
INLINE void narrow(f16& to, f32 value) { to = bit_cast<f16>((_Float16)value); }

#else

#define ENTRY extern "C" __global__ void __launch_bounds__(THREADS, 2)
typedef Pair Widest;
#define COLD_CALLER COLD
#define LARGE_LAMBDA

INLINE void pause() { asm volatile("nanosleep.u32 100000;"); }
INLINE void trap() { asm volatile("trap;"); }
// A barrier does not wait for threads that have ended.
INLINE void end_thread() { asm volatile("exit;" ::: "memory"); }
// Never zero, and unlike that of any other running kernel.
INLINE u64 launch_id() {
  u64 id;
  asm volatile("mov.u64 %0, %%gridid;" : "=l"(id));
  return ~id;
}
INLINE u64 now() {
  u64 nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}
INLINE u32 shuffle_xor(u32 value, u32 mask) { return __shfl_xor_sync(~0u, value, mask); }
// Whether it holds for any thread that runs in step with this one. Threads that leave a polling loop at different
// times stay apart, and then run all that follows once for each group, and a shuffle 20 times as slowly.
INLINE bool any_beside(bool is_true) { return __any_sync(__activemask(), is_true); }
// An address that was a number could be of shared memory, for all that the compiler knows.
// What `is_streamed` is the first to leave the cache.
INLINE Widest load_global(const Widest* at, bool is_streamed = false) {
  Widest unit;
  if (is_streamed) asm volatile("ld.global.cs.v2.u64 {%0, %1}, [%2];" : "=l"(unit.low), "=l"(unit.high) : "l"(at) : "memory");
  else asm volatile("ld.global.v2.u64 {%0, %1}, [%2];" : "=l"(unit.low), "=l"(unit.high) : "l"(at) : "memory");
  return unit;
}
INLINE void store_global(Widest* at, Widest unit, bool is_streamed = false) {
  if (is_streamed) asm volatile("st.global.cs.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(unit.low), "l"(unit.high) : "memory");
  else asm volatile("st.global.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(unit.low), "l"(unit.high) : "memory");
}
// Keeps the compiler from putting off a value's computation until it is used.
template <class T> INLINE void settle(T& value) { asm volatile("" : "+l"(value)); }
INLINE void prefetch(u64 at) { asm volatile("prefetch.global.L1 [%0];" ::"l"(at)); }
INLINE f32 widen(f16 value) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}
INLINE void narrow(f16& to, f32 value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(value)); }

#endif

// Two hints, without which AMD's compilers run out of vector registers. A `uniform` value is the same for the whole
// block, so it and what follows from it fit in scalar ones. And what follows from `thread_index()`, which is
// `threadIdx.x`, is computed where it is used rather than before the outermost loop.
#ifdef __AMDGCN__
INLINE u32 uniform(u32 value) { return __builtin_amdgcn_readfirstlane(value); }
INLINE u64 uniform(u64 value) { return (u64)uniform((u32)(value >> 32)) << 32 | uniform((u32)value); }
INLINE u32 unhoisted(u32 index) {
  asm volatile("" : "+v"(index));
  return index;
}
// In a long kernel `blockDim.x` stays a call, which waits for every load in flight.
INLINE u32 block_width() { return __builtin_amdgcn_workgroup_size_x(); }
#else
template <class T> INLINE T uniform(T value) { return value; }
INLINE u32 unhoisted(u32 index) { return index; }
INLINE u32 block_width() { return blockDim.x; }
#endif
INLINE u32 thread_index() { return unhoisted(threadIdx.x); }

INLINE f32 widen(bf16 value) { return bit_cast<f32>((u32)value.bits << 16); }
INLINE void narrow(bf16& to, f32 value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(value));
#else
  u32 bits = bit_cast<u32>(value);
  to.bits = (value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// Two halves of the type of the first argument, packed.
template <class T> INLINE u32 narrow_two(T half, f32 low, f32 high) {
  const u32 first = (narrow(half, low), half.bits);
  return narrow(half, high), first | (u32)half.bits << 16;
}
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
INLINE u32 narrow_two(f16, f32 low, f32 high) {
  u32 bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
INLINE u32 narrow_two(bf16, f32 low, f32 high) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
#endif

INLINE f32 widen(f32 value) { return value; }

template <class T> INLINE T least(T a, T b) { return a < b ? a : b; }
INLINE u64 saturating_add(u64 a, u64 b) { return a + b < a ? ~0ull : a + b; }

INLINE u64 grid_thread() { return (u64)blockIdx.x * block_width() + threadIdx.x; }
INLINE u64 grid_threads() { return (u64)gridDim.x * block_width(); }
