// What needs the vendor's device calls where a peer is not mapped. Each struct mirrors one in `args.rs`.

struct AtomicArgs { Control* control; u64 word, width, op, operand, expected, result, is_for_host, pe; };

KERNEL anyshmem_atomic(AtomicArgs a) {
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

// Sends this member's row of a meeting to the others: one launch, where the host would queue a put for each.
struct AnnounceArgs { Control* control; u64* row; const u64* members; u64 rank, size; };

KERNEL anyshmem_announce(AnnounceArgs a) {
  if (has_failed(a.control)) return;
  for (u64 i = grid_thread(); i < a.size * SIGNATURE_WORDS; i += grid_threads()) {
    u64 member = i / SIGNATURE_WORDS, *word = a.row + i % SIGNATURE_WORDS;
    if (member != a.rank) anyshmem_vendor_put_value(word, 8, *word, a.members[member]);
  }
}

// A strided put or get: one launch, where the host would queue one for each row.
struct TransferArgs { u64 dst, src, bytes, rows, dst_stride, src_stride, is_get, pe; };

KERNEL anyshmem_transfer_rows(TransferArgs a) {
  for (u64 row = blockIdx.x; row < a.rows; row += gridDim.x) {
    void *dst = (void*)(a.dst + row * a.dst_stride), *src = (void*)(a.src + row * a.src_stride);
    if (a.is_get) anyshmem_vendor_get(dst, src, a.bytes, true, a.pe);
    else anyshmem_vendor_put(dst, src, a.bytes, a.pe);
  }
}

// An all-to-all-v is three kernels. Each member lays out what it sends; after a meeting, it gets the place
// of its own part from each other member, and then the parts themselves. Sizes are in elements.
struct Plan { u64 send_start, send_count, their_start, count, own_start; };
struct UnevenArgs {
  Control* control;
  Plan* plans;
  const u64* members;
  u64 slot, rank, size, dst, src, width;
  const u64* send_counts;
  u64* recv_counts;
  u64 src_capacity, dst_capacity;
};

INLINE u64 saturating_add(u64 a, u64 b) { return a + b < a ? ~0ull : a + b; }

KERNEL anyshmem_plan_sends(UnevenArgs a) {
  if (threadIdx.x != 0 || has_failed(a.control)) return;
  u64 total = 0;
  for (u64 member = 0; member < a.size; member++) {
    u64 count = a.send_counts[member];
    a.plans[member].send_start = total, a.plans[member].send_count = count;
    total = saturating_add(total, count);
  }
  if (total > a.src_capacity) fail(a.control, REPORT_SOURCE_COUNTS, {{a.slot, a.rank, total, a.src_capacity}}, nullptr, 0);
}

// One block runs it.
KERNEL anyshmem_plan_receives(UnevenArgs a) {
  if (block_any(has_failed(a.control))) return;
  for (u64 member = threadIdx.x; member < a.size; member += blockDim.x) {
    a.plans[member].their_start = anyshmem_vendor_get_value(&a.plans[a.rank].send_start, 8, a.members[member]);
    a.plans[member].count = anyshmem_vendor_get_value(&a.plans[a.rank].send_count, 8, a.members[member]);
  }
  block_barrier();
  if (threadIdx.x != 0) return;
  u64 total = 0;
  for (u64 member = 0; member < a.size; member++) {
    a.plans[member].own_start = total;
    total = saturating_add(total, a.plans[member].count);
  }
  if (total > a.dst_capacity) return fail(a.control, REPORT_DESTINATION_COUNTS, {{a.slot, a.rank, total, a.dst_capacity}}, nullptr, 0);
  for (u64 member = 0; member < a.size; member++) a.recv_counts[member] = a.plans[member].count;
}

KERNEL anyshmem_fetch_parts(UnevenArgs a) {
  if (block_any(has_failed(a.control))) return;
  for (u64 step = 0; step < a.size; step++) {
    u64 member = (a.rank + step) % a.size;
    // Two graphs that overlap on a team can overwrite the plans, so they are checked again.
    __shared__ u64 own_start, their_start, count;
    block_barrier();
    if (threadIdx.x == 0) own_start = a.plans[member].own_start, their_start = a.plans[member].their_start, count = a.plans[member].count;
    block_barrier();
    if (saturating_add(own_start, count) > a.dst_capacity || saturating_add(their_start, count) > a.src_capacity) continue;
    u64 dst = a.dst + own_start * a.width, src = a.src + their_start * a.width, bytes = count * a.width;
    // Each part starts at another block, so that short ones are fetched side by side.
    for (u64 at = (blockIdx.x + step) % gridDim.x * FETCH_BYTES; at < bytes; at += (u64)gridDim.x * FETCH_BYTES) {
      anyshmem_vendor_get((void*)(dst + at), (void*)(src + at), least<u64>(FETCH_BYTES, bytes - at), true, a.members[member]);
    }
  }
}
