// Reduces `count` elements of each of `size` members, in rank order. This member's are at `own`, and the
// others' are `rows`, `stride` bytes apart.
template <class T> INLINE void fold_rows(const FoldArgs& a) {
  for (u64 i = grid_thread(); i < a.count; i += grid_threads()) {
    Totals<T, T> totals;
#pragma unroll 1
    for (u64 member = 0; member < a.size; member++) {
      const u64 row = member == a.rank ? a.own : a.rows + (member - (member > a.rank)) * a.stride;
      totals.fold(a.op, member == 0, ((const T*)row)[i]);
    }
    ((T*)a.dst)[i] = totals.result();
  }
}

KERNEL anyshmem_fold(FoldArgs a) {
  switch (a.dtype) {
    case DTYPE_I8: return fold_rows<i8>(a);
    case DTYPE_U8: return fold_rows<u8>(a);
    case DTYPE_I16: return fold_rows<i16>(a);
    case DTYPE_U16: return fold_rows<u16>(a);
    case DTYPE_I32: return fold_rows<i32>(a);
    case DTYPE_U32: return fold_rows<u32>(a);
    case DTYPE_I64: return fold_rows<i64>(a);
    case DTYPE_U64: return fold_rows<u64>(a);
    case DTYPE_F16: return fold_rows<f16>(a);
    case DTYPE_BF16: return fold_rows<bf16>(a);
    case DTYPE_F32: return fold_rows<f32>(a);
    case DTYPE_F64: return fold_rows<f64>(a);
  }
}
