// The calls of Triton kernels that can fail. They are the device header's own, so they keep its deadlines
// and its errors. All threads of a program make each, and none may use shared memory, which Triton lays out.
// The header gives its macros a prefix.
#include <anyshmem.cuh>

namespace anyshmem::detail::gpu {

#define GUARD extern "C" __device__ __attribute__((always_inline, visibility("default"))) u64

// Triton does not tell a function its caller's line.
constexpr Line NO_LINE = {0};

// The first thread waits, and then the whole program goes on or ends.
template <class Work> ANYSHMEM_GPU_INLINE void wait_together(Work work) {
  if (block_thread() == 0 && !work()) {
    // Another program may still be writing the failure down.
    while (!has_failed(control()) && !is_aborted(control())) pause();
  }
  block_barrier();
  if (has_failed(control())) give_up();
}

GUARD anyshmem_device_check_rank(u64 pe) {
  if (pe >= anyshmem_context.n_pes) refuse(ANYSHMEM_GPU_ERROR_KERNEL_RANK, pe, NO_LINE);
  return 0;
}

GUARD anyshmem_device_peer_ptr(u64 address, u64 pe) { return anyshmem_device_check_rank(pe), mapped((void*)address, pe); }

GUARD anyshmem_device_wait(u64 word, u64 width, u64 cmp, u64 value) {
  const Condition condition = {(void*)word, (int)width, false, (Cmp)cmp, width == 4 ? (u32)value : value};
  wait_together([&]() ANYSHMEM_GPU_LARGE_LAMBDA {
    u64 found;
    return spin(ANYSHMEM_GPU_ERROR_KERNEL_WAIT, details_of(condition, NO_LINE), [&]() ANYSHMEM_GPU_LARGE_LAMBDA { return is_met(condition, found); });
  });
  return 0;
}

GUARD anyshmem_device_sync() {
  wait_together([]() ANYSHMEM_GPU_LARGE_LAMBDA { return sync_members(team_at(anyshmem_context.world), NO_LINE); });
  return 0;
}

}  // namespace anyshmem::detail::gpu
