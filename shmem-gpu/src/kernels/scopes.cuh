// The threads that make a call of the device header together.

#ifdef IS_HIP
// In a large kernel HIP's `threadIdx` and `blockDim` stay calls, which wait for every load.
#define THREAD_IDX(axis) unhoisted(__builtin_amdgcn_workitem_id_##axis())
#define BLOCK_DIM(axis) __builtin_amdgcn_workgroup_size_##axis()
INLINE u32 warp_width() { return warpSize; }
#else
#define THREAD_IDX(axis) threadIdx.axis
#define BLOCK_DIM(axis) blockDim.axis
// NVRTC's `warpSize` is no constant.
INLINE u32 warp_width() { return 32; }
#endif

INLINE u32 block_thread() { return (THREAD_IDX(z) * BLOCK_DIM(y) + THREAD_IDX(y)) * BLOCK_DIM(x) + THREAD_IDX(x); }
INLINE u32 block_threads() { return BLOCK_DIM(x) * BLOCK_DIM(y) * BLOCK_DIM(z); }
#undef THREAD_IDX
#undef BLOCK_DIM

INLINE u32 thread_in(Scope scope) { return scope == Scope::Thread ? 0 : scope == Scope::Warp ? block_thread() % warp_width() : block_thread(); }

// A block's last warp may be short.
INLINE u32 threads_in(Scope scope) {
  if (scope != Scope::Warp) return scope == Scope::Thread ? 1 : block_threads();
  return least(warp_width(), block_threads() - block_thread() / warp_width() * warp_width());
}

// Lanes that do not exist count as ended, which a mask may name.
#ifdef IS_HIP
INLINE void warp_barrier() { await_accesses(), __builtin_amdgcn_wave_barrier(); }
INLINE u64 of_first_lane(u64 value) { return __shfl(value, 0); }
INLINE bool warp_any(bool holds) { return __any(holds); }
#else
INLINE void warp_barrier() { __syncwarp(); }
INLINE u64 of_first_lane(u64 value) { return __shfl_sync(~0u, value, 0); }
INLINE bool warp_any(bool holds) { return __any_sync(~0u, holds); }
#endif

INLINE void meet(Scope scope) {
  if (scope == Scope::Block) block_barrier();
  else if (scope == Scope::Warp) warp_barrier();
}

// The first thread does `work` between two meetings. All end if it gives false, or if a failure has ended that thread.
template <class Work> INLINE void by_first(Scope scope, Control* control, Work work) {
  meet(scope);
  bool is_done = thread_in(scope) == 0 && work();
  if (thread_in(scope) == 0 && !is_done) hold_stream(control);
  if (scope == Scope::Block) is_done = block_any(is_done);
  else if (scope == Scope::Warp) warp_barrier(), is_done = warp_any(is_done);
  if (!is_done) end_thread();
}
