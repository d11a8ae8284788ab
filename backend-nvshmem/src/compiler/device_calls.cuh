// NVSHMEM's part of the shim that gives its device calls plain C names. The shim is compiled once for each
// release, so that a program's own source never meets a vendor's header.

#include <nvshmem.h>
#include <nvshmemx.h>

#define THREAD_CALL(name) nvshmem_##name
#define WARP_CALL(name) nvshmemx_##name##_warp
#define BLOCK_CALL(name) nvshmemx_##name##_block

VENDOR void anyshmem_vendor_signal(u64* signal, bool adds, u64 value, int pe) {
  nvshmemx_signal_op((uint64_t*)signal, value, adds ? NVSHMEM_SIGNAL_ADD : NVSHMEM_SIGNAL_SET, pe);
}

// A test that succeeds, as this one must, flushes what the network has written to the GPU.
VENDOR void anyshmem_vendor_acquire(const void* word) { nvshmem_uint_test((unsigned*)word, NVSHMEM_CMP_GE, 0); }
