// A collective's data in units of 16 bytes, at any alignment.

COLD Widest load_bytes(u64 at, u32 bytes) {
  if (bytes == 16 && at % 16 == 0) return load_global((const Widest*)at);
  u64 low = 0, high = 0;
  with_widest(at | bytes | 8, [&](auto word) {
    if constexpr (sizeof word <= 8) {
#pragma unroll
      for (u32 i = 0; i < 16; i += sizeof word) (i < 8 ? low : high) |= i < bytes ? (u64)*(const decltype(word)*)(at + i) << i % 8 * 8 : 0;
    }
  });
  return bit_cast<Widest>(Pair{low, high});
}

COLD void store_bytes(u64 at, u32 bytes, Widest unit) {
  if (bytes == 16 && at % 16 == 0) return store_global((Widest*)at, unit);
  const Pair pair = bit_cast<Pair>(unit);
  with_widest(at | bytes | 8, [&](auto word) {
    if constexpr (sizeof word <= 8) {
#pragma unroll 1
      for (u32 i = 0; i < bytes; i += sizeof word) *(decltype(word)*)(at + i) = (i < 8 ? pair.low : pair.high) >> i % 8 * 8;
    }
  });
}

// What a block takes at a time: the same bytes of every piece. In a norm each row starts a unit.
//
// If it is ALIGNED, so is each unit, and rows end with one. A load may then pass the piece's end within its
// last unit, which is on the same page. Otherwise each access is a call, which is slower but takes few registers.
template <bool ALIGNED> struct Tile {
  u64 start;
  u32 bytes, row, units;
  // Whether the data should be the first to leave the cache.
  bool is_streamed = false;

  // `row` is zero if there are none.
  INLINE Tile(u64 index, u32 size, u64 piece, u32 row = 0) : start(index * size), bytes(least<u64>(size, piece - start)), row(row ? row : bytes) {
    units = ALIGNED || !row ? (bytes + 15) / 16 : bytes / row * ((row + 15) / 16);
  }

  // A unit's offset in the tile, and its size.
  struct Extent { u32 offset, bytes; };
  INLINE Extent extent(u32 unit) const {
    if (ALIGNED || row == bytes) return {16 * unit, least(16u, bytes - 16 * unit)};
    const u32 row_units = (row + 15) / 16, column = unit % row_units * 16;
    return {unit / row_units * row + column, least(16u, row - column)};
  }

  INLINE Widest load(u64 piece, u32 unit) const {
    const u64 at = piece + start + extent(unit).offset;
    return ALIGNED ? load_global((const Widest*)at, is_streamed) : load_bytes(at, extent(unit).bytes);
  }

  // For where an ALIGNED tile is known to end with a unit.
  INLINE void store_whole(u64 piece, u32 unit, Widest value) const {
    if (ALIGNED) store_global((Widest*)(piece + start) + unit, value, is_streamed);
    else store(piece, unit, value);
  }

  INLINE void store(u64 piece, u32 unit, Widest value) const {
    const u64 at = piece + start + extent(unit).offset;
    if (ALIGNED && __builtin_expect(unit < bytes / 16, 1)) store_global((Widest*)at, value, is_streamed);
    else store_bytes(at, extent(unit).bytes, value);
  }
};
