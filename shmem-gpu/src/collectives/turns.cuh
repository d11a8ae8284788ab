// Counting a team's turns, so that the next can wait for the last from another stream, and so that two
// which the host could not order do not overlap unnoticed.

// The blocks of one launch add up to exactly WHOLE_LAUNCH, in any order.
INLINE u64 share_of(u32 block) { return block == 0 ? WHOLE_LAUNCH - (gridDim.x - 1) : 1; }

// A turn that failed never ends, which is no news.
COLD_CALLER void report_overlap(Control* control, u64 slot) {
  if (!has_failed(control)) fail(control, ERROR_OVERLAP, {{slot}}, nullptr, 0);
}

// One thread of the grid calls this.
INLINE void open_turn(const Turn& turn, Control* control) {
  if (turn.opens && device_fetch_add(&turn.turns->begun, WHOLE_LAUNCH) != load_relaxed(&turn.turns->ended)) report_overlap(control, turn.slot);
}

// One thread of each block calls this, after a barrier that follows the work.
INLINE void close_turn(const Turn& turn) {
  if (turn.closes) device_add(&turn.turns->ended, share_of(blockIdx.x));
  if (turn.closes && turn.is_counted) device_add_release(&turn.turns->counted, share_of(blockIdx.x));
}
