// Memory ordering, for NVIDIA and AMD. Unless its name says "device", everything here has system scope:
// the other side may be another GPU. `cargo xtask kernels` audits the compiled code for these rules.
//
// Data is handed over in four steps, and each must hold by itself:
//
// 1. A block's threads finish their stores and synchronize, in `block_barrier`.
//    NVIDIA: a fence is cumulative, so it covers what its thread has seen through a barrier.
//    AMD: a write-back covers only stores that have reached the L2 cache, and `__syncthreads` does not
//    wait for that. So every wave waits for its own stores first.
// 2. One thread releases, and then stores a flag.
//    NVIDIA: `st.release.sys`, or a system fence before the store.
//    AMD: `buffer_wbl2` starts the write-back, and only `s_waitcnt vmcnt(0)` awaits it. LLVM before 23
//    drops that wait if nothing else is pending, so ours is assembly, which it cannot drop. For the same
//    reason no kernel uses HIP's own releases or `__threadfence_system`.
// 3. The reader calls `poll` until it sees the flag, and then `acquire_polled`.
//    NVIDIA: each poll acquires. AMD: an acquire empties caches that other blocks use, so it is done once.
// 4. A barrier, or the kernel's end, passes that on to the reader's other threads.
//
// Stores of earlier kernels need step 2 as well, if they went to another GPU. CUDA does it between plain
// launches, but promises only device scope in a graph and to a kernel that was started early. HIP does it
// only for the host. So signals and atomics always fence, and where another GPU is mapped, so do a
// stream's barrier and sync (`anyshmem_fenced_barrier`) and its fence and quiet (`anyshmem_fence`). The
// host cannot skip these when it has queued no put, because kernels that it never sees store to peers too.
// Stores to a GPU's own memory need none of this on NVIDIA: every reader goes through that GPU's L2 cache.
//
// A ring (`pipeline.cu`) takes all four steps for each tile. The same flag says that the block has finished
// reading, so a slot is written again only after its readers have released it. A message (`messages.cu`) takes them
// for each chunk, and again for the receiver's answer.
//
// An inbox (`inbox.cuh`) takes none: each 8 bytes are their own flag, stored and loaded indivisibly, and vouch
// for nothing else. A byte on the side is the exception, and has `order_accesses` on both sides. The reader's
// clearing is ordered before the next push, two collectives later, by the end of its kernel: the collective
// between them cannot end anywhere until every member has begun it. A norm's chunks are their own flags too.
//
// A network is a second path to a peer, even to a mapped one, whose atomics it may carry. A vendor's fence
// orders only that path, so a kernel's fence is the vendor's quiet. And a GPU may see a network's writes out
// of order, so the vendor's acquire follows every wait: in the kernel, or on a stream as `anyshmem_acquire`.

#ifdef IS_HIP

// Waits until this wave's loads, stores and write-backs are done.
INLINE void await_accesses() {
#if defined(__GFX12__)
  asm volatile("s_wait_loadcnt 0\ns_wait_storecnt 0" ::: "memory");
#elif defined(__GFX10__) || defined(__GFX11__)
  asm volatile("s_waitcnt vmcnt(0)\ns_waitcnt_vscnt null, 0" ::: "memory");
#elif defined(__AMDGCN__)
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
#endif
}
INLINE void release() { __builtin_amdgcn_fence(__ATOMIC_RELEASE, ""), await_accesses(); }
INLINE void acquire_polled() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, ""); }
INLINE void order_accesses() { release(), acquire_polled(); }
// AMD's sequentially consistent fence has the same instructions.
INLINE void system_fence() { order_accesses(); }

#define SYSTEM __HIP_MEMORY_SCOPE_SYSTEM
INLINE u64 load_relaxed(const u64* at) { return __hip_atomic_load(at, __ATOMIC_RELAXED, SYSTEM); }
INLINE u64 poll(const u64* at) { return load_relaxed(at); }
INLINE u32 poll(const u32* at) { return __hip_atomic_load(at, __ATOMIC_RELAXED, SYSTEM); }
INLINE void store_relaxed(u64* at, u64 word) { __hip_atomic_store(at, word, __ATOMIC_RELAXED, SYSTEM); }
INLINE void store_release(u64* at, u64 word) { release(), store_relaxed(at, word); }
INLINE void store_flag(u64* at, u64 word) { store_release(at, word); }
INLINE Pair load_relaxed(const Pair* at) { return {load_relaxed(&at->low), load_relaxed(&at->high)}; }
INLINE void store_relaxed(Pair* at, Pair pair) {
  store_relaxed(&at->low, pair.low);
  store_relaxed(&at->high, pair.high);
}
INLINE u64 device_fetch_add(u64* at, u64 term) { return atomicAdd(at, term); }
INLINE void device_add(u64* at, u64 term) { atomicAdd(at, term); }
INLINE void device_add_release(u64* at, u64 term) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
  await_accesses();
  device_add(at, term);
}
INLINE bool is_last_to_count(u32* counter, u32 all) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
  await_accesses();
  if (atomicInc(counter, all - 1) != all - 1) return false;
  return __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent"), true;
}

#else

INLINE void await_accesses() {}
INLINE void acquire_polled() {}
INLINE void order_accesses() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
INLINE void system_fence() { __threadfence_system(); }

INLINE u64 load_relaxed(const u64* at) {
  u64 word;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(at) : "memory");
  return word;
}
INLINE u64 poll(const u64* at) {
  u64 word;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(at) : "memory");
  return word;
}
INLINE u32 poll(const u32* at) {
  u32 word;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(word) : "l"(at) : "memory");
  return word;
}
INLINE void store_relaxed(u64* at, u64 word) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(at), "l"(word) : "memory");
}
INLINE void store_release(u64* at, u64 word) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(at), "l"(word) : "memory");
}
// For a flag that vouches only for what earlier kernels stored on this GPU, or for loads whose values have
// been used. A release would cost a microsecond.
INLINE void store_flag(u64* at, u64 word) { store_relaxed(at, word); }
INLINE Pair load_relaxed(const Pair* at) {
  Pair pair;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(pair.low), "=l"(pair.high) : "l"(at) : "memory");
  return pair;
}
INLINE void store_relaxed(Pair* at, Pair pair) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(pair.low), "l"(pair.high)
               : "memory");
}
// Unlike `atomicAdd`, these do not stop to ask whether the address is in shared memory.
INLINE u64 device_fetch_add(u64* at, u64 term) {
  u64 old;
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %2;" : "=l"(old) : "l"(at), "l"(term) : "memory");
  return old;
}
INLINE void device_add(u64* at, u64 term) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(at), "l"(term) : "memory");
}
INLINE void device_add_release(u64* at, u64 term) {
  asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(at), "l"(term) : "memory");
}
INLINE bool is_last_to_count(u32* counter, u32 all) {
  u32 old;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(old) : "l"(counter), "r"(all - 1) : "memory");
  return old == all - 1;
}

#endif

// From Hopper on, a launch may ask to be started while the kernel before it still runs.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
INLINE bool starts_early() { return true; }
INLINE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INLINE void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
#else
INLINE bool starts_early() { return false; }
INLINE void await_previous_kernel() {}
INLINE void admit_next_kernel() {}
#endif

INLINE void block_barrier() { await_accesses(), __syncthreads(); }
// The same, which also tells whether any thread voted yes.
INLINE int block_any(int vote) { return await_accesses(), uniform((u32)__syncthreads_or(vote)); }
