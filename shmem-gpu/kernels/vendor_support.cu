// What surrounds a vendor's collective to give it our meaning.

// A meeting, as meeting.rs describes it. Each word of a row has the epoch in its top 16 bits.
struct MeetArgs { Control* control; u64 *epoch, *rows; u64 slot, rank, size; u64 signature[SIGNATURE_WORDS]; Turn turn; };

// Writes this member's row, which is then put to the others.
KERNEL anyshmem_sign(MeetArgs a) {
  if (threadIdx.x != 0) return;
  a.turn.open(a.control);
  if (a.turn.opens) store_relaxed(&a.control->report->progress, now());
  if (has_failed(a.control)) return;
  u64 epoch = ++*a.epoch;
#pragma unroll
  for (int i = 0; i < SIGNATURE_WORDS; i++) a.rows[a.rank * SIGNATURE_WORDS + i] = epoch << 48 | a.signature[i];
}

// Waits for every member's row, and compares it with this one's. One block runs it.
KERNEL anyshmem_verify(MeetArgs a) {
  if (block_any(has_failed(a.control))) return hold_stream(a.control);
  u64 words = a.size * SIGNATURE_WORDS;
  Patience patience(a.control);
  bool absent = false, differs = false;
  for (u64 i = threadIdx.x; i < words && !absent; i += blockDim.x) {
    u64 own = a.rows[a.rank * SIGNATURE_WORDS + i % SIGNATURE_WORDS], difference;
    do {
      difference = poll(a.rows + i) ^ own;
      absent = difference >> 48;
    } while (absent && !patience.is_over());
    differs |= difference != 0;
    if (absent && patience.verdict == TIMED_OUT) {
      fail(a.control, REPORT_TEAM_TIMEOUT, {{a.slot, *a.epoch, i / SIGNATURE_WORDS}}, a.rows, words);
    }
  }
  acquire_polled();
  differs = block_any(differs), absent = block_any(absent);
  if (threadIdx.x != 0) return;
  if (differs && !absent) fail(a.control, REPORT_MISMATCH, {{a.slot}}, a.rows, words);
  store_relaxed(&a.control->report->progress, now());
  if (differs) hold_stream(a.control);
}

// Reduces `count` elements of each of `size` members, in rank order. This member's are at `own`, and the
// others' are `rows`, `stride` bytes apart.
struct FoldArgs { u64 dst, own, rows, stride, rank, size, count, dtype, op; };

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

// A vendor reduces only i32, i64, f32 and f64 for us. Narrower types are widened. For min and max,
// unsigned integers and floats become signed keys of the same order, with NaN as the key that wins.
struct ConvertArgs { u64 elements, wide, count, dtype, op; };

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

KERNEL anyshmem_to_wide(ConvertArgs a) {
  u64 orders = a.op == OP_MIN || a.op == OP_MAX;
  for (u64 i = grid_thread(); i < a.count; i += grid_threads()) {
    i32& word = ((i32*)a.wide)[i];
    i64& long_word = ((i64*)a.wide)[i];
    switch (a.dtype) {
      case DTYPE_I8: word = ((i8*)a.elements)[i]; break;
      case DTYPE_U8: word = ((u8*)a.elements)[i]; break;
      case DTYPE_I16: word = ((i16*)a.elements)[i]; break;
      case DTYPE_U16: word = ((u16*)a.elements)[i]; break;
      case DTYPE_I32: word = ((i32*)a.elements)[i]; break;
      case DTYPE_U32: word = ((u32*)a.elements)[i] ^ orders << 31; break;
      case DTYPE_I64: long_word = ((i64*)a.elements)[i]; break;
      case DTYPE_U64: long_word = ((u64*)a.elements)[i] ^ orders << 63; break;
      case DTYPE_F16: word = encode(widen(((f16*)a.elements)[i]), a.op); break;
      case DTYPE_BF16: word = encode(widen(((bf16*)a.elements)[i]), a.op); break;
      case DTYPE_F32: word = encode(((f32*)a.elements)[i], a.op); break;
      case DTYPE_F64: long_word = encode(((f64*)a.elements)[i], a.op); break;
    }
  }
}

KERNEL anyshmem_from_wide(ConvertArgs a) {
  u64 orders = a.op == OP_MIN || a.op == OP_MAX;
  for (u64 i = grid_thread(); i < a.count; i += grid_threads()) {
    const i32& word = ((i32*)a.wide)[i];
    const i64& long_word = ((i64*)a.wide)[i];
    auto single = [&] { return bit_cast<f32>(orders ? flip(word) : word); };
    switch (a.dtype) {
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
