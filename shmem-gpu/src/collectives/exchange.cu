// The handshake of exchange.rs. Each word of a row has the epoch in its top 16 bits.

// Writes this member's row, which is then put to the others.
KERNEL anyshmem_sign(HandshakeArgs a) {
  if (threadIdx.x != 0) return;
  open_turn(a.turn, a.control);
  if (a.turn.opens) store_relaxed(&a.control->page->progress, now());
  if (has_failed(a.control)) return;
  u64 epoch = ++*a.epoch;
#pragma unroll
  for (int i = 0; i < SIGNATURE_WORDS; i++) a.rows[a.rank * SIGNATURE_WORDS + i] = epoch << 48 | a.signature[i];
}

// Waits for every member's row, and compares it with this one's. One block runs it.
KERNEL anyshmem_verify(HandshakeArgs a) {
  if (block_any(has_failed(a.control))) return hold_stream(a.control);
  u64 words = a.size * SIGNATURE_WORDS;
  Deadline deadline(a.control, a.timeout_offset);
  bool absent = false, differs = false;
  for (u64 i = threadIdx.x; i < words && !absent; i += block_width()) {
    u64 own = a.rows[a.rank * SIGNATURE_WORDS + i % SIGNATURE_WORDS], difference;
    do {
      difference = poll(a.rows + i) ^ own;
      absent = difference >> 48;
    } while (absent && !deadline.is_over());
    differs |= difference != 0;
    if (absent && deadline.verdict == TIMED_OUT) {
      fail(a.control, ERROR_TEAM_TIMEOUT, {{a.slot, *a.epoch, i / SIGNATURE_WORDS}}, a.rows, words);
    }
  }
  acquire_polled();
  differs = block_any(differs), absent = block_any(absent);
  if (threadIdx.x != 0) return;
  if (differs && !absent) fail(a.control, ERROR_MISMATCH, {{a.slot}}, a.rows, words);
  store_relaxed(&a.control->page->progress, now());
  if (differs) hold_stream(a.control);
}
