// rocSHMEM's device calls, by the plain C names of its bitcode, so that no header of it is needed.

#define THREAD_CALL(name) rocshmem_##name
#define WARP_CALL(name) rocshmem_##name##_wave
#define BLOCK_CALL(name) rocshmem_##name##_wg
// Over GDA, a get of one value and a 32-bit atomic abort.
#define ONLY_WIDE_WORDS

#define DECLARE_TRANSFER(name)                                                         \
  VENDOR void THREAD_CALL(name)(void* dst, const void* src, unsigned long bytes, int pe); \
  VENDOR void WARP_CALL(name)(void* dst, const void* src, unsigned long bytes, int pe);   \
  VENDOR void BLOCK_CALL(name)(void* dst, const void* src, unsigned long bytes, int pe);
DECLARE_TRANSFER(putmem) DECLARE_TRANSFER(putmem_nbi) DECLARE_TRANSFER(getmem) DECLARE_TRANSFER(getmem_nbi)
VENDOR void rocshmem_fence();
VENDOR void rocshmem_quiet();

VENDOR void rocshmem_uchar_p(u8* dst, u8 value, int pe);
VENDOR void rocshmem_ushort_p(u16* dst, u16 value, int pe);
VENDOR void rocshmem_uint_p(u32* dst, u32 value, int pe);
VENDOR void rocshmem_ulonglong_p(u64* dst, u64 value, int pe);

#define DECLARE_UPDATE(plain, fetching)                                    \
  VENDOR void rocshmem_ulonglong_atomic_##plain(u64* word, u64 value, int pe); \
  VENDOR u64 rocshmem_ulonglong_atomic_##fetching(u64* word, u64 value, int pe);
DECLARE_UPDATE(set, swap)
DECLARE_UPDATE(add, fetch_add)
DECLARE_UPDATE(and, fetch_and)
DECLARE_UPDATE(or, fetch_or)
DECLARE_UPDATE(xor, fetch_xor)
VENDOR u64 rocshmem_ulonglong_atomic_compare_swap(u64* word, u64 expected, u64 value, int pe);

// It has no call that only updates a signal.
VENDOR void anyshmem_vendor_signal(u64* signal, bool adds, u64 value, int pe) {
  if (adds) rocshmem_ulonglong_atomic_add(signal, value, pe);
  else rocshmem_ulonglong_atomic_set(signal, value, pe);
}

VENDOR void anyshmem_vendor_acquire(const void*) { order_accesses(); }

#ifdef __AMDGCN__
// Only what a source names is linked in, and `rocshmem_hipmodule_init` needs these. The function is then
// dropped, so a release may lack any of them.
extern "C" __device__ char ROCSHMEM_CTX_DEFAULT;
extern "C" __constant__ char ROCSHMEM_TEAM_WORLD, ROCSHMEM_TEAM_SHARED, _ZN8rocshmem8constmemE;
VENDOR int anyshmem_name_variables() { return ROCSHMEM_CTX_DEFAULT + ROCSHMEM_TEAM_WORLD + ROCSHMEM_TEAM_SHARED + _ZN8rocshmem8constmemE; }
#endif
