// Counting a team's turns, so that the next can wait for the last from another stream, and so that two
// which the host could not order do not overlap unnoticed.

// The blocks of one launch add up to exactly this, in any order.
constexpr u64 WHOLE_LAUNCH = 1 << 16;
INLINE u64 share_of(u32 block) { return block == 0 ? WHOLE_LAUNCH - (gridDim.x - 1) : 1; }

// One per team, in whole launches. `counted` leaves out graphs, whose replays the host may not see.
struct Turns { u64 begun, ended, counted; };

// A kernel's place in a turn. Mirrors `TurnArgs` in `args.rs`.
struct Turn {
  Turns* turns;
  u64 slot, opens, closes, is_counted;

  // One thread of the grid opens the turn, and gets the turns that must have ended by then.
  INLINE u64 open() const { return atomicAdd(&turns->begun, WHOLE_LAUNCH); }

  // One thread of each block calls this, after a barrier that follows the block's work.
  INLINE void close(u32 block) const {
    if (!closes) return;
    atomicAdd(&turns->ended, share_of(block));
    if (is_counted) device_add_release(&turns->counted, share_of(block));
  }

  // A turn that failed never ends, which is no news.
  INLINE void report_overlap(Control* control) const {
    if (!has_failed(control)) fail(control, REPORT_OVERLAP, {{slot}}, nullptr, 0);
  }

  // For a kernel that starts only when the one before it has ended.
  INLINE void open_alone(Control* control) const {
    if (opens && open() != load_relaxed(&turns->ended)) report_overlap(control);
  }
};
