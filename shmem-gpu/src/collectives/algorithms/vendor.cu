// A vendor reduces only i32, i64, f32 and f64 for us. Narrower types are widened. For min and max,
// unsigned integers and floats become signed keys of the same order, with NaN as the key that wins.

// Maps a float's bits to its key, and back.
INLINE i32 flip(i32 bits) { return bits ^ (bits >> 31 & 0x7fffffff); }
INLINE i64 flip(i64 bits) { return bits ^ (bits >> 63 & 0x7fffffffffffffffll); }

INLINE i32 encode(f32 value, u64 op) {
  if (op != OP_MIN && op != OP_MAX) return bit_cast<i32>(value);
  return value != value ? 0x7fffffff ^ -(op == OP_MIN) : flip(bit_cast<i32>(value));
}

INLINE i64 encode(f64 value, u64 op) {
  if (op != OP_MIN && op != OP_MAX) return bit_cast<i64>(value);
  return value != value ? 0x7fffffffffffffffll ^ -(i64)(op == OP_MIN) : flip(bit_cast<i64>(value));
}

KERNEL(to_wide, ConvertArgs, a) {
  u64 orders = a.reduces.op == OP_MIN || a.reduces.op == OP_MAX;
  for (u64 i = grid_thread(); i < a.count; i += grid_threads()) {
    i32& word = ((i32*)a.wide)[i];
    i64& long_word = ((i64*)a.wide)[i];
    switch (a.reduces.dtype) {
      case DTYPE_I8: word = ((i8*)a.elements)[i]; break;
      case DTYPE_U8: word = ((u8*)a.elements)[i]; break;
      case DTYPE_I16: word = ((i16*)a.elements)[i]; break;
      case DTYPE_U16: word = ((u16*)a.elements)[i]; break;
      case DTYPE_I32: word = ((i32*)a.elements)[i]; break;
      case DTYPE_U32: word = ((u32*)a.elements)[i] ^ orders << 31; break;
      case DTYPE_I64: long_word = ((i64*)a.elements)[i]; break;
      case DTYPE_U64: long_word = ((u64*)a.elements)[i] ^ orders << 63; break;
      case DTYPE_F16: word = encode(widen(((f16*)a.elements)[i]), a.reduces.op); break;
      case DTYPE_BF16: word = encode(widen(((bf16*)a.elements)[i]), a.reduces.op); break;
      case DTYPE_F32: word = encode(((f32*)a.elements)[i], a.reduces.op); break;
      case DTYPE_F64: long_word = encode(((f64*)a.elements)[i], a.reduces.op); break;
    }
  }
}

KERNEL(from_wide, ConvertArgs, a) {
  u64 orders = a.reduces.op == OP_MIN || a.reduces.op == OP_MAX;
  for (u64 i = grid_thread(); i < a.count; i += grid_threads()) {
    const bool is_long = a.reduces.dtype == DTYPE_I64 || a.reduces.dtype == DTYPE_U64 || a.reduces.dtype == DTYPE_F64;
    const u64 total = is_long ? ((u64*)a.wide)[i] : ((u32*)a.wide)[i];
    const i64 long_word = scales(a.reduces.op) ? scaled(a.reduces, total) : total;
    const i32 word = long_word;
    auto single = [&] { return bit_cast<f32>(orders ? flip(word) : word); };
    switch (a.reduces.dtype) {
      case DTYPE_I8: case DTYPE_U8: ((u8*)a.elements)[i] = word; break;
      case DTYPE_I16: case DTYPE_U16: ((u16*)a.elements)[i] = word; break;
      case DTYPE_I32: ((i32*)a.elements)[i] = word; break;
      case DTYPE_U32: ((u32*)a.elements)[i] = word ^ orders << 31; break;
      case DTYPE_I64: ((i64*)a.elements)[i] = long_word; break;
      case DTYPE_U64: ((u64*)a.elements)[i] = long_word ^ orders << 63; break;
      case DTYPE_F16: narrow(((f16*)a.elements)[i], single()); break;
      case DTYPE_BF16: narrow(((bf16*)a.elements)[i], single()); break;
      case DTYPE_F32: ((f32*)a.elements)[i] = single(); break;
      case DTYPE_F64: ((i64*)a.elements)[i] = orders ? flip(long_word) : long_word; break;
    }
  }
}
