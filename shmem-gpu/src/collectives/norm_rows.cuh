// The `Output` with which a block normalises a tile of whole rows, in shared memory.

// Two blocks must fit into AMD's 64 KiB.
#ifdef IS_HIP
enum { KEPT_UNITS = 1792 };
#else
enum { KEPT_UNITS = NORM_TILE_UNITS };
#endif

struct NormMemory {
  // The first units of the tile. Any others wait in the residual.
  Widest kept[KEPT_UNITS];
  // For each chunk: the sum of its squares, and later its largest size.
  u32 chunks[NORM_CHUNKS];
  // For each row.
  f32 inverse_rms[NORM_CHUNKS], inverse_scale[NORM_CHUNKS];
};

INLINE NormMemory& norm_memory() {
  __shared__ NormMemory memory;
  return memory;
}

template <class T, bool IS_ALIGNED> struct RmsNorm : NormSteps<T, IS_ALIGNED> {
  static constexpr bool ALIGNED = IS_ALIGNED, HAS_ROWS = true;
  // A thread works on DEPTH units side by side, because one block has few warps to hide its waits with.
  static constexpr u32 DEPTH = ALIGNED ? 2 : 1;
  typedef Tile<ALIGNED> Rows;
  using NormSteps<T, ALIGNED>::norm;

  template <class Args> INLINE explicit RmsNorm(const Args& args) : NormSteps<T, ALIGNED>{args.norm, args.dst} {}

  INLINE void begin(const Rows& tile) const {
#pragma unroll 1
    for (u32 at = threadIdx.x * 32; at < tile.bytes; at += block_width() * 32) {
      prefetch(norm.residual + tile.start + at);
      if (at < norm.row) prefetch(norm.weight + at);
    }
  }

  INLINE static bool is_kept(u32 unit) { return sizeof(T) * 16384 <= 16 * KEPT_UNITS || unit < KEPT_UNITS; }

  INLINE void accept(const Rows& tile, u32 unit, Widest sum) const {
    if (is_kept(unit)) norm_memory().kept[unit] = sum;
    else tile.store_whole(norm.residual, unit, this->with_residual(sum, tile.load(norm.residual, unit)));
  }

  // Gives `use(place, load(place))` each unit, after all of a thread's loads have been started.
  template <class Load, class Use> INLINE void for_units(u32 rows, Load load, Use use) const {
#pragma unroll 1
    for (u32 first = 0; first < rows * norm.row_chunks * 32; first += DEPTH * block_width()) {
      Place places[DEPTH];
      Widest loaded[DEPTH];
#pragma unroll
      for (u32 d = 0; d < DEPTH; d++) loaded[d] = load(places[d] = place_of(norm, first + d * block_width() + thread_index(), rows));
#pragma unroll
      for (u32 d = 0; d < DEPTH; d++) use(places[d], loaded[d]);
    }
  }

  INLINE static void note_chunk(Place at, u32 bits) {
    if (at.is_live && threadIdx.x % 32 == 0) norm_memory().chunks[at.chunk] = bits;
  }

  // One thread folds each row's chunks.
  template <class Fold, class Use> INLINE void for_rows(u32 rows, Fold fold, Use use) const {
    block_barrier();
#pragma unroll 1
    for (u32 row = threadIdx.x; row < rows; row += block_width()) {
      u32 total = 0;
#pragma unroll 4
      for (u32 chunk = 0; chunk < norm.row_chunks; chunk++) total = fold(total, norm_memory().chunks[row * norm.row_chunks + chunk]);
      use(row, total);
    }
    block_barrier();
  }

  // Gives `use(place, y)` each normalised unit.
  template <class Use> INLINE void normalise(const Rows& tile, u32 rows, Use use) const {
    for_units(rows, [&](Place at) LARGE_LAMBDA { return this->weight(at); }, [&](Place at, Widest weight) LARGE_LAMBDA {
      const Widest x = is_kept(at.unit) ? norm_memory().kept[at.unit] : tile.load(norm.residual, at.unit);
      use(at, this->normalised(x, norm_memory().inverse_rms[at.row], weight));
    });
  }

  // The whole block calls this, once it has accepted every unit.
  INLINE void finish(const Rows& tile) const {
    const u32 rows = tile.bytes / norm.row;
    f32* scales = (f32*)norm.scales;
    const f32 static_scale = norm.scaling == SCALING_STATIC ? *scales : 1;
    block_barrier();
    for_units(rows, [&](Place at) LARGE_LAMBDA { return tile.load(norm.residual, at.unit); }, [&](Place at, Widest x) LARGE_LAMBDA {
      if (is_kept(at.unit) && at.is_live) {
        norm_memory().kept[at.unit] = x = this->with_residual(norm_memory().kept[at.unit], x);
        tile.store_whole(norm.residual, at.unit, x);
      }
      note_chunk(at, this->squares_of(at, x));
    });
    for_rows(rows, [](u32 a, u32 b) { return add_bits(a, b); }, [&](u32 row, u32 squares) {
      norm_memory().inverse_rms[row] = this->inverse_rms(squares), norm_memory().inverse_scale[row] = 1 / static_scale;
    });
    if (norm.scaling == SCALING_PER_ROW) {
      normalise(tile, rows, [&](Place at, Widest y) LARGE_LAMBDA { note_chunk(at, this->largest_of(at, y, 32)); });
      for_rows(rows, [](u32 a, u32 b) { return maximum(a, b); }, [&](u32 row, u32 largest) {
        norm_memory().inverse_scale[row] = 1 / (scales[tile.start / norm.row + row] = scale_for(largest));
      });
    }
    if (norm.scaling == SCALING_NONE) {
      normalise(tile, rows, [&](Place at, Widest y) LARGE_LAMBDA { if (at.is_live) tile.store_whole(this->dst, at.unit, y); });
    } else {
      normalise(tile, rows, [&](Place at, Widest y) LARGE_LAMBDA {
        this->store_fp8(tile, at, y, norm.scaling == SCALING_PER_GROUP ? 1 / this->group_scale(tile, at, y) : norm_memory().inverse_scale[at.row]);
      });
    }
    block_barrier();
  }
};
