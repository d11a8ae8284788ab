// Kernels that note for a trace when they ran.

// In shared memory, so that it takes none of the body's registers.
struct BlockStamp {
  Stamp stamp;
  u32 threads_left, last_block;

  // After a failure, kernels leave their work undone.
  INLINE void write(u64* word) const {
    const u64 time = now();
    if (!load_relaxed(&stamp.control->culprit)) store_relaxed(word, time << STAMP_LAUNCH_BITS | stamp.launch);
  }

  INLINE void begin(const Stamp& given) {
    await_previous_kernel();
    if (thread_index() == 0) {
      stamp = given, threads_left = block_width(), last_block = gridDim.x - 1;
      if (given.started && blockIdx.x == 0) write(given.started);
    }
    block_barrier();
  }

  // It has no barrier, because some threads may have left the body before one of that.
  INLINE void end() {
    if (atomicAdd(&threads_left, ~0u) != 1) return;
    if (atomicInc(stamp.blocks_done, last_block) == last_block) write(stamp.ended);
  }
};

#define KERNEL(name, Args, argument) \
  INLINE void body_of_##name(const Args&); \
  ENTRY anyshmem_##name(const Args args, const Stamp stamp) { \
    __shared__ BlockStamp of_block; \
    if (stamp.ended) of_block.begin(stamp); \
    body_of_##name(args); \
    if (stamp.ended) of_block.end(); \
  } \
  INLINE void body_of_##name(const Args& argument)
