// The norm by itself, after an all-reduce that cannot end in it.

template <class T> INLINE void norm_alone(const NormAloneArgs& a) {
  const RmsNorm<T, false> output(a);
  for (u64 index = blockIdx.x; index * a.tile < a.bytes; index += gridDim.x) {
    const Tile<false> tile(index, a.tile, a.bytes, a.norm.row);
    for (u32 unit = threadIdx.x; unit < tile.units; unit += block_width()) output.accept(tile, unit, tile.load(a.sums, unit));
    output.finish(tile);
  }
}

KERNEL(norm, NormAloneArgs, a) {
  if (a.dtype == DTYPE_F16) norm_alone<f16>(a);
  else if (a.dtype == DTYPE_BF16) norm_alone<bf16>(a);
  else norm_alone<f32>(a);
}
