// An all-to-all-v is three kernels. Each member lays out what it sends; after a handshake, it gets the place
// of its own part from each other member, and then the parts themselves. Sizes are in elements.
struct Part { u64 send_start, send_count, their_start, count, own_start; };

KERNEL anyshmem_plan_sends(UnevenArgs a) {
  if (threadIdx.x != 0 || has_failed(a.control)) return;
  u64 total = 0;
  for (u64 member = 0; member < a.size; member++) {
    u64 count = a.send_counts[member];
    a.parts[member].send_start = total, a.parts[member].send_count = count;
    total = saturating_add(total, count);
  }
  if (total > a.src_capacity) fail(a.control, ERROR_SOURCE_COUNTS, {{a.slot, a.rank, total, a.src_capacity}}, nullptr, 0);
}

// One block runs it.
KERNEL anyshmem_plan_receives(UnevenArgs a) {
  if (block_any(has_failed(a.control))) return;
  for (u64 member = threadIdx.x; member < a.size; member += block_width()) {
    a.parts[member].their_start = anyshmem_vendor_get_value(&a.parts[a.rank].send_start, 8, a.members[member]);
    a.parts[member].count = anyshmem_vendor_get_value(&a.parts[a.rank].send_count, 8, a.members[member]);
  }
  block_barrier();
  if (threadIdx.x != 0) return;
  u64 total = 0;
  for (u64 member = 0; member < a.size; member++) {
    a.parts[member].own_start = total;
    total = saturating_add(total, a.parts[member].count);
  }
  if (total > a.dst_capacity) return fail(a.control, ERROR_DESTINATION_COUNTS, {{a.slot, a.rank, total, a.dst_capacity}}, nullptr, 0);
  for (u64 member = 0; member < a.size; member++) a.recv_counts[member] = a.parts[member].count;
}

KERNEL anyshmem_fetch_parts(UnevenArgs a) {
  if (block_any(has_failed(a.control))) return;
  for (u64 step = 0; step < a.size; step++) {
    u64 member = (a.rank + step) % a.size;
    // Two graphs that overlap on a team can overwrite the parts, so they are checked again.
    __shared__ u64 own_start, their_start, count;
    block_barrier();
    if (threadIdx.x == 0) own_start = a.parts[member].own_start, their_start = a.parts[member].their_start, count = a.parts[member].count;
    block_barrier();
    if (saturating_add(own_start, count) > a.dst_capacity || saturating_add(their_start, count) > a.src_capacity) continue;
    u64 dst = a.dst + own_start * a.width, src = a.src + their_start * a.width, bytes = count * a.width;
    // Each part starts at another block, so that short ones are fetched side by side.
    for (u64 at = (blockIdx.x + step) % gridDim.x * FETCH_BYTES; at < bytes; at += (u64)gridDim.x * FETCH_BYTES) {
      anyshmem_vendor_get((void*)(dst + at), (void*)(src + at), least<u64>(FETCH_BYTES, bytes - at), true, a.members[member]);
    }
  }
}
