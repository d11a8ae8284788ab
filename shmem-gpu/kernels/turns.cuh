// Counting a team's turns, so that the next can wait for the last from another stream, and so that two
// which the host could not order do not overlap unnoticed.

// The blocks of one launch add up to exactly WHOLE_LAUNCH, in any order.
INLINE u64 share_of(u32 block) { return block == 0 ? WHOLE_LAUNCH - (gridDim.x - 1) : 1; }

// One per team, in whole launches. `begun` and `ended` leave out turns that are one direct collective, which
// watches for an overlap by itself. `counted` leaves out graphs, whose replays the host may not see.
struct Turns {
  u64 counted, begun, ended;
  // The last counted turn is over only once all of these have reached that epoch.
  struct { const u64* flags; u64 count, epoch; } last_flags;
};

// A turn that failed never ends, which is no news.
COLD_CALLER void report_overlap(Control* control, u64 slot) {
  if (!has_failed(control)) fail(control, REPORT_OVERLAP, {{slot}}, nullptr, 0);
}

// A kernel's place in a turn of several. Mirrors `TurnArgs` in `args.rs`.
struct Turn {
  Turns* turns;
  u64 slot, opens, closes, is_counted;

  // One thread of the grid calls this.
  INLINE void open(Control* control) const {
    if (opens && device_fetch_add(&turns->begun, WHOLE_LAUNCH) != load_relaxed(&turns->ended)) report_overlap(control, slot);
  }

  // One thread of each block calls this, after a barrier that follows the block's work.
  INLINE void close() const {
    if (!closes) return;
    device_add(&turns->ended, share_of(blockIdx.x));
    if (is_counted) device_add_release(&turns->counted, share_of(blockIdx.x));
  }
};
