// Reduces `bytes` of each of `size` members, in rank order. This member's are at `own`, and the
// others' are `rows`, `stride` bytes apart.
KERNEL anyshmem_fold(FoldArgs a) {
  const Tile<false> all(0, a.bytes, a.bytes);
  for (u32 unit = grid_thread(); unit < all.units; unit += grid_threads()) {
    AnyReduction<true> reduction(a.reduces);
#pragma unroll 1
    for (u64 member = 0; member < a.size; member++) {
      const u64 row = member == a.rank ? a.own : a.rows + (member - (member > a.rank)) * a.stride;
      reduction.fold(member == 0, all.load(row, unit));
    }
    all.store(a.dst, unit, reduction.result());
  }
}
