// The handshake alone. One block runs it.

template <bool FENCES> INLINE void handshake_only(const Call& call) {
  auto fence = [] {
    if (!FENCES) return;
    if (threadIdx.x == 0) order_accesses();
    block_barrier();
  };
  collective<false>(call, fence, [](u64) {}, [&](Job job) { if (threadIdx.x == 0) retire(call, job.block); });
}

KERNEL(barrier, Call, call) { handshake_only<false>(call); }
KERNEL(fenced_barrier, Call, call) { handshake_only<true>(call); }
