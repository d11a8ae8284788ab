// Every member checks every count, so that all give the same error before anything is written.
KERNEL anyshmem_all_to_all_v(const Call call) {
  __shared__ u64 sent[MAX_MEMBERS], inbound[MAX_MEMBERS], starts[MAX_MEMBERS], counts[MAX_MEMBERS];
  collective<false>(call, [] {}, [](u64) {}, [&](Job job) LARGE_LAMBDA {
    const u64 thread = (u64)job.block * block_width() + threadIdx.x;
    auto count = [&](u32 from, u32 to) { return ((const u64*)(call.bases[from] + call.send_counts))[to]; };
    for (u32 member = threadIdx.x; member < call.size; member += block_width()) {
      u64 row = 0, column = 0;
      for (u32 other = 0; other < call.size; other++) {
        u64 to_other = count(member, other);
        if (other == call.rank) starts[member] = row, counts[member] = to_other;
        row = saturating_add(row, to_other), column = saturating_add(column, count(other, member));
      }
      sent[member] = row, inbound[member] = column;
    }
    block_barrier();
    // In a racy program counts change under us, so the ones that we go on to use are summed afresh.
    u64 received = 0;
    for (u32 member = 0; member < call.size; member++) received = saturating_add(received, counts[member]);
    for (u32 is_dst = 0; is_dst < 2; is_dst++) {
      for (u32 member = 0; member < call.size; member++) {
        u64 total = !is_dst ? sent[member] : member == call.rank ? received : inbound[member];
        u64 capacity = is_dst ? call.dst_capacity : call.src_capacity;
        if (total <= capacity) continue;
        if (threadIdx.x == 0) fail(call.control(), ERROR_SOURCE_COUNTS + is_dst, {{call.slot, member, total, capacity}}, nullptr, 0);
        return abandon_turn(call);
      }
    }
    u64 dst = call.dst;
    for (u32 member = 0; member < call.rank; member++) dst += counts[member] * call.width;
    // From this member on, so that not all of them read one peer at once.
    for (u32 steps = 0; steps < call.size; steps++) {
      const u32 member = call.after(steps);
      if (member == 0) dst = call.dst;
      u64 src = call.on(member, call.src) + starts[member] * call.width, bytes = counts[member] * call.width;
      copy_bytes(dst, src, bytes, thread, grid_threads());
      dst += bytes;
      if (thread == 0) ((u64*)(call.own_base + call.recv_counts))[member] = counts[member];
    }
    exit_barrier(call, job.epoch, job.block, false);
  });
}
