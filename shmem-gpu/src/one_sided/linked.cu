// What needs the vendor's device calls where a peer is not mapped.

KERNEL(atomic, UpdateArgs, a) {
  if (threadIdx.x != 0) return;
  if (has_failed(a.control)) {
    if (a.result && !a.is_for_host) hold_stream(a.control);
    return;
  }
  system_fence();
  u64 old = vendor_atomic((void*)a.word, a.width, a.op, a.operand, a.expected, a.result != 0, a.pe);
  if (!a.result) return;
  anyshmem_vendor_acquire((void*)a.word);
  if (a.width == 4) *(u32*)a.result = old;
  else *(u64*)a.result = old;
}

// Follows a wait of ours, so that later kernels see what the network wrote before the awaited word.
KERNEL(acquire, u64, control) {
  if (threadIdx.x == 0) anyshmem_vendor_acquire((void*)control);
}

// A strided put or get: one launch, where the host would queue one for each row.
KERNEL(transfer_rows, TransferArgs, a) {
  for (u64 row = blockIdx.x; row < a.rows; row += gridDim.x) {
    void *dst = (void*)(a.dst + row * a.dst_stride), *src = (void*)(a.src + row * a.src_stride);
    if (a.is_get) anyshmem_vendor_get(dst, src, a.bytes, true, a.pe);
    else anyshmem_vendor_put(dst, src, a.bytes, true, a.pe);
  }
}

// A put from, or a get into, memory that the vendor cannot reach. Any stream or graph may run one at any time, so each block
// locks a slot of the heap to pass its part through. Whoever holds one is running, and waits for no program.
KERNEL(relay, RelayArgs, a) {
  __shared__ u32 slot;
  bool is_stopped = false;
  if (threadIdx.x == 0) {
    for (slot = blockIdx.x % RELAY_SLOTS; atomicExch(a.locks + slot, 1ull); slot = (slot + 1) % RELAY_SLOTS) {
      if ((is_stopped = has_failed(a.control) || is_aborted(a.control))) break;
      pause();
    }
    order_accesses();
  }
  if (block_any(is_stopped)) return hold_stream(a.control);
  const u64 near = a.slots + slot * RELAY_SLOT_BYTES;
  for (u64 at = (u64)blockIdx.x * RELAY_SLOT_BYTES; at < a.bytes; at += (u64)gridDim.x * RELAY_SLOT_BYTES) {
    const u64 bytes = least<u64>(RELAY_SLOT_BYTES, a.bytes - at);
    if (a.is_get) anyshmem_vendor_get((void*)near, (void*)(a.remote + at), bytes, true, a.pe);
    else copy_bytes(near, a.local + at, bytes, threadIdx.x, block_width());
    // The network is one of the slot's two users.
    block_barrier(), order_accesses(), block_barrier();
    if (a.is_get) copy_bytes(a.local + at, near, bytes, threadIdx.x, block_width());
    else anyshmem_vendor_put((void*)(a.remote + at), (void*)near, bytes, true, a.pe);
    block_barrier();
  }
  if (threadIdx.x == 0) store_release(a.locks + slot, 0);
}
