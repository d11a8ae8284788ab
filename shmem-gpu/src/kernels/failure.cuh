// How a spin ends when its peer never comes, and how the host and the other PEs hear of it.

// Unrolled, it needs more registers than a linked kernel's launch bounds may leave.
COLD void fail(Control* control, u64 code, Details details, const u64* signatures, u64 words) {
  if (atomicExch(&control->is_reported, 1ull)) return;
  ErrorPage* page = control->page;
  for (int i = 0; i < 4; i++) page->details[i] = details.words[i];
#pragma unroll 1
  for (u64 i = 0; i < words; i++) ((u64*)(page + 1))[i] = load_relaxed(signatures + i);
  store_release(&page->code, code);
  Control** peers = (Control**)((u8*)control + CONTROL_BASES);
#pragma unroll 1
  for (u64 pe = 0; pe < control->n_pes; pe++) {
    if (peers[pe] && !load_relaxed(&peers[pe]->culprit)) store_release(&peers[pe]->culprit, control->rank + 1);
  }
}

// Whether the world has failed. Work that follows a failed wait must not signal anyone or enter a collective.
INLINE bool has_failed(Control* control) {
  u64 culprit = load_relaxed(&control->culprit);
  if (culprit) store_relaxed(&control->page->culprit, culprit);
  return culprit != 0;
}

// Whether the host has released the spins. That fails this PE, so that its later work sees it too.
INLINE bool is_aborted(Control* control) {
  if (!load_relaxed(&control->page->abort)) return false;
  store_relaxed(&control->culprit, control->rank + 1);
  return true;
}

// Whoever leaves work undone because of a failure calls this. A program that holds the vendor's handle of
// a stream can wait for it without us, and would take what it then finds for a result. So the stream stays
// here until the program has been given the error. If it never asks, the driver gets to give it one.
COLD void hold_stream(Control* control) {
  // One thread is enough, and the host needs room on the GPU to find out what went wrong.
  if (atomicExch(&control->holder, launch_id()) == launch_id()) return;
  const u64 deadline = now() + control->longest_hold;
  while (load_relaxed(&control->page->hold) == HOLD_UNTIL_REPORTED) {
    if (now() > deadline) trap();
    pause();
  }
}

enum Verdict { GO_ON, GIVE_UP, TIMED_OUT };

struct Expiry { u64 time; Verdict verdict; };

// A call keeps this out of the way of the loops that poll. So that a team's timeout costs them no register, `time` is
// at first the heap offset of that, or zero for the world's.
COLD Expiry look_up(Control* control, u64 time) {
  if (has_failed(control)) return system_fence(), Expiry{time, GIVE_UP};
  constexpr u64 HAS_BEGUN = 1ull << 63;
  if (time < HAS_BEGUN) time = (now() + load_relaxed(time ? (u64*)((u64)control + time) : &control->timeout)) | HAS_BEGUN;
  return {time, is_aborted(control) ? GIVE_UP : (now() | HAS_BEGUN) > time ? TIMED_OUT : GO_ON};
}

// Bounds one thread's polling.
struct Deadline {
  Control* control;
  u32 polls = 0;
  Verdict verdict = GO_ON;
  u64 expiry;

  INLINE explicit Deadline(Control* control, u64 timeout_offset = 0) : control(control), expiry(timeout_offset) {}

  // Call after each failed poll. What was written before a failure still counts, so one more poll is
  // allowed after learning of it.
  INLINE bool is_over() {
    if (verdict != GO_ON) return true;
    if (++polls % 256) return false;
    const Expiry found = look_up(control, expiry);
    expiry = found.time, verdict = found.verdict;
    return false;
  }
};
