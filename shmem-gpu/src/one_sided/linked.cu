// What needs the vendor's device calls where a peer is not mapped.

KERNEL anyshmem_atomic(UpdateArgs a) {
  if (threadIdx.x != 0) return;
  if (has_failed(a.control)) {
    if (a.result && !a.is_for_host) hold_stream(a.control);
    return;
  }
  system_fence();
  u64 old = anyshmem_vendor_atomic((void*)a.word, a.width, a.op, a.operand, a.expected, a.result != 0, a.pe);
  if (!a.result) return;
  anyshmem_vendor_acquire((void*)a.word);
  if (a.width == 4) *(u32*)a.result = old;
  else *(u64*)a.result = old;
}

// Follows a wait of ours, so that later kernels see what the network wrote before the awaited word.
KERNEL anyshmem_acquire(Control* control) {
  if (threadIdx.x == 0) anyshmem_vendor_acquire(control);
}

// A strided put or get: one launch, where the host would queue one for each row.
KERNEL anyshmem_transfer_rows(TransferArgs a) {
  for (u64 row = blockIdx.x; row < a.rows; row += gridDim.x) {
    void *dst = (void*)(a.dst + row * a.dst_stride), *src = (void*)(a.src + row * a.src_stride);
    if (a.is_get) anyshmem_vendor_get(dst, src, a.bytes, true, a.pe);
    else anyshmem_vendor_put(dst, src, a.bytes, a.pe);
  }
}
