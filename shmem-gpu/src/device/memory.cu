// Copies and fills of mapped memory.

KERNEL(copy_rows, CopyArgs, a) {
  if (a.rows == 1) return copy_bytes(a.dst, a.src, a.bytes, grid_thread(), grid_threads());
  with_widest(a.dst | a.src | a.bytes | a.dst_stride | a.src_stride, [&](auto unit) {
    typedef decltype(unit) Unit;
    u64 per_row = a.bytes / sizeof unit;
    for (u64 i = grid_thread(); i < per_row * a.rows; i += grid_threads()) {
      u64 row = i / per_row, column = i - row * per_row;
      ((Unit*)(a.dst + row * a.dst_stride))[column] = ((const Unit*)(a.src + row * a.src_stride))[column];
    }
  });
}

KERNEL(fill, FillArgs, a) {
  u64 head = least<u64>((0 - a.dst) % 16, a.bytes), count = (a.bytes - head) / 16;
  for (u64 i = grid_thread(); i < count; i += grid_threads()) ((Pair*)(a.dst + head))[i] = {a.pattern, a.pattern};
  for (u64 i = grid_thread(); i < a.bytes - count * 16; i += grid_threads()) {
    u64 at = a.dst + (i < head ? i : i + count * 16);
    *(u8*)at = a.pattern >> at % 8 * 8;
  }
}
