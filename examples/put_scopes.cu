// The same puts by our header and by the vendor's own call, which one source may mix.
#include <anyshmem.cuh>
using anyshmem::Scope;

#ifdef FOR_ROCSHMEM
#include <rocshmem/rocshmem.hpp>
using namespace rocshmem;
#define BY_THREAD rocshmem_putmem
#define BY_WARP rocshmem_putmem_wave
#define BY_BLOCK rocshmem_putmem_wg
#else
#include <nvshmem.h>
#include <nvshmemx.h>
#define BY_THREAD nvshmem_putmem
#define BY_WARP nvshmemx_putmem_warp
#define BY_BLOCK nvshmemx_putmem_block
#endif

// One thread, warp or block makes them. Each put has a slot of its own, so that the compiler can drop none.
template <Scope SCOPE, bool IS_OURS> __global__ void fill(uint8_t* slots, const uint8_t* message, size_t bytes, int puts, int pe) {
  if (SCOPE == Scope::Warp && threadIdx.x >= warpSize) return;
  for (int i = 0; i < puts; i++, slots += bytes) {
    if constexpr (IS_OURS) anyshmem::put(SCOPE, slots, message, bytes, pe);
    else if constexpr (SCOPE == Scope::Thread) BY_THREAD(slots, message, bytes, pe);
    else if constexpr (SCOPE == Scope::Warp) BY_WARP(slots, message, bytes, pe);
    else BY_BLOCK(slots, message, bytes, pe);
  }
}
