// A stand-in for rocSHMEM's device bitcode, which no package that CI can install holds. It has the names
// and prototypes of projects/rocshmem/src/device/rocshmem_wrapper.cc in ROCm/rocm-systems at
// 0db0e9d05f374324a92a60e55b473aac6cbf15a4, and does nothing of use.

#define EXPORT extern "C" __device__ __attribute__((visibility("default")))

struct Context { volatile unsigned long long* calls; void* team; };
extern "C" {
__device__ Context ROCSHMEM_CTX_DEFAULT;
// No function here uses these two.
__constant__ void* ROCSHMEM_TEAM_WORLD;
__constant__ void* ROCSHMEM_TEAM_SHARED;
}

// The real bitcode has the kernels of the stream calls, which no module of ours should get.
extern "C" __global__ void rocshmem_stream_kernel() { ROCSHMEM_CTX_DEFAULT.calls[0] = 0; }

static __device__ unsigned long long note(int pe) { return ROCSHMEM_CTX_DEFAULT.calls[pe]; }

#define TRANSFER(name) EXPORT void rocshmem_##name(void*, const void*, size_t, int pe) { note(pe); }
#define TRANSFERS(name) TRANSFER(name) TRANSFER(name##_wave) TRANSFER(name##_wg)
TRANSFERS(putmem) TRANSFERS(putmem_nbi) TRANSFERS(getmem) TRANSFERS(getmem_nbi)
EXPORT void rocshmem_fence() { note(0); }
EXPORT void rocshmem_quiet() { note(0); }

#define VALUES(T, type) EXPORT void rocshmem_##type##_p(T*, T, int pe) { note(pe); }
VALUES(unsigned char, uchar)
VALUES(unsigned short, ushort)
VALUES(unsigned int, uint)
VALUES(unsigned long long, ulonglong)

#define UPDATE(T, plain, fetching)                          \
  EXPORT void rocshmem_##plain(T*, T, int pe) { note(pe); } \
  EXPORT T rocshmem_##fetching(T*, T, int pe) { return note(pe); }
#define ATOMICS(T, type)                                                                \
  EXPORT T rocshmem_##type##_atomic_compare_swap(T*, T, T, int pe) { return note(pe); } \
  UPDATE(T, type##_atomic_set, type##_atomic_swap)                                      \
  UPDATE(T, type##_atomic_add, type##_atomic_fetch_add)                                 \
  UPDATE(T, type##_atomic_and, type##_atomic_fetch_and)                                 \
  UPDATE(T, type##_atomic_or, type##_atomic_fetch_or)                                   \
  UPDATE(T, type##_atomic_xor, type##_atomic_fetch_xor)
ATOMICS(unsigned long long, ulonglong)
