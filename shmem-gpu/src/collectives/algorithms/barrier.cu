// The handshake alone. One block runs it.

template <bool FENCES> INLINE void handshake_only(const Call& call) {
  collective(
      call, [] { if (FENCES && threadIdx.x == 0) order_accesses(); },
      [&](u64 epoch) { announce(call, epoch), sweep(call, epoch, 0); },
      [&](u64, u32 block) {
        retire(call, block);
        if (call.counted_in && threadIdx.x == 0) count_turn(call, block);
      });
}

KERNEL anyshmem_barrier(const Call call) { handshake_only<false>(call); }
KERNEL anyshmem_fenced_barrier(const Call call) { handshake_only<true>(call); }
