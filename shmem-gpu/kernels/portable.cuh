// The few things that CUDA and HIP spell differently. No kernel includes a header, because a
// run-time compiler may come without any, and none assumes a warp's width.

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
#define COLD static __device__ inline __attribute__((noinline))
// Two blocks fit on a multiprocessor, so one waiting kernel never keeps another from starting.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 2)

template <class To, class From> INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "sizes differ");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Unless it says "device", every access below has system scope: the other side may be another GPU.
#if defined(__HIPCC_RTC__) || defined(__HIP__)

#define SYSTEM __HIP_MEMORY_SCOPE_SYSTEM
INLINE u64 load_relaxed(const u64* at) { return __hip_atomic_load(at, __ATOMIC_RELAXED, SYSTEM); }
INLINE u64 load_acquire(const u64* at) { return __hip_atomic_load(at, __ATOMIC_ACQUIRE, SYSTEM); }
INLINE void store_relaxed(u64* at, u64 word) { __hip_atomic_store(at, word, __ATOMIC_RELAXED, SYSTEM); }
INLINE void store_release(u64* at, u64 word) { __hip_atomic_store(at, word, __ATOMIC_RELEASE, SYSTEM); }
INLINE Pair load_relaxed(const Pair* at) { return {load_relaxed(&at->low), load_relaxed(&at->high)}; }
INLINE void store_relaxed(Pair* at, Pair pair) {
  store_relaxed(&at->low, pair.low);
  store_relaxed(&at->high, pair.high);
}
INLINE u64 device_fetch_add(u64* at, u64 term) { return atomicAdd(at, term); }
INLINE void device_add(u64* at, u64 term) { atomicAdd(at, term); }
INLINE void device_add_release(u64* at, u64 term) {
  __hip_atomic_fetch_add(at, term, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_AGENT);
}
INLINE u64 now() { return wall_clock64(); }
INLINE void pause() { __builtin_amdgcn_s_sleep(127); }
INLINE void trap() { __builtin_trap(); }
INLINE u64 launch_id() { return (u64)__builtin_amdgcn_dispatch_ptr(); }
INLINE f32 widen(f16 value) { return bit_cast<_Float16>(value); }
INLINE void narrow(f16& to, f32 value) { to = bit_cast<f16>((_Float16)value); }

#else

INLINE u64 load_relaxed(const u64* at) {
  u64 word;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(at) : "memory");
  return word;
}
INLINE u64 load_acquire(const u64* at) {
  u64 word;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(at) : "memory");
  return word;
}
INLINE void store_relaxed(u64* at, u64 word) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(at), "l"(word) : "memory");
}
INLINE void store_release(u64* at, u64 word) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(at), "l"(word) : "memory");
}
INLINE Pair load_relaxed(const Pair* at) {
  Pair pair;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(pair.low), "=l"(pair.high) : "l"(at) : "memory");
  return pair;
}
INLINE void store_relaxed(Pair* at, Pair pair) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(pair.low), "l"(pair.high)
               : "memory");
}
// Unlike `atomicAdd`, these do not stop to ask whether the address is in shared memory.
INLINE u64 device_fetch_add(u64* at, u64 term) {
  u64 old;
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %2;" : "=l"(old) : "l"(at), "l"(term) : "memory");
  return old;
}
INLINE void device_add(u64* at, u64 term) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(at), "l"(term) : "memory");
}
INLINE void device_add_release(u64* at, u64 term) {
  asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(at), "l"(term) : "memory");
}
INLINE void pause() { asm volatile("nanosleep.u32 100000;"); }
INLINE void trap() { asm volatile("trap;"); }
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
INLINE f32 widen(f16 value) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}
INLINE void narrow(f16& to, f32 value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(value)); }

#endif

INLINE f32 widen(bf16 value) { return bit_cast<f32>((u32)value.bits << 16); }
INLINE void narrow(bf16& to, f32 value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(value));
#else
  u32 bits = bit_cast<u32>(value);
  to.bits = (value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// Every other type accumulates as itself.
template <class T> INLINE T widen(T value) { return value; }
template <class T> INLINE void narrow(T& to, T value) { to = value; }

template <class T> INLINE T least(T a, T b) { return a < b ? a : b; }

INLINE u64 grid_thread() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }
INLINE u64 grid_threads() { return (u64)gridDim.x * blockDim.x; }
