// The vendor's device calls, under names of ours. Each backend defines them. Addresses are this PE's
// own, and no size is zero.

#define VENDOR extern "C" __device__

// By all threads of a block, by those of a whole warp, and by one.
#define DECLARE_TRANSFERS(put, get)                                            \
  VENDOR void put(void* dst, const void* src, u64 bytes, bool is_blocking, int pe); \
  VENDOR void get(void* dst, const void* src, u64 bytes, bool is_blocking, int pe);
DECLARE_TRANSFERS(anyshmem_vendor_put, anyshmem_vendor_get)
DECLARE_TRANSFERS(anyshmem_vendor_warp_put, anyshmem_vendor_warp_get)
DECLARE_TRANSFERS(anyshmem_vendor_thread_put, anyshmem_vendor_thread_get)

// By one thread. `op` is an ATOMIC_* before ATOMIC_MIN.
VENDOR void anyshmem_vendor_put_value(void* dst, int width, u64 bits, int pe);
VENDOR u64 anyshmem_vendor_get_value(const void* src, int width, int pe);
VENDOR void anyshmem_vendor_signal(u64* signal, bool adds, u64 value, int pe);
VENDOR u64 anyshmem_vendor_atomic(void* word, int width, int op, u64 operand, u64 expected, bool fetches, int pe);
VENDOR void anyshmem_vendor_fence();
VENDOR void anyshmem_vendor_quiet();
// After a wait for `word` is over: makes what the network wrote before that update visible.
VENDOR void anyshmem_vendor_acquire(const void* word);
