// The handshake of exchange.rs. Each word of a row has the epoch in its top 16 bits.

constexpr u64 NOBODY = ~0ull;

INLINE u32 members_on(const TeamArgs& team, u32 host) { return team.starts[host + 1] - team.starts[host]; }
INLINE u64 member_at(const TeamArgs& team, u32 host, u32 local) {
  return local < members_on(team, host) ? team.ranks[team.starts[host] + local] : NOBODY;
}

// The rows of the last handshake.
INLINE u64* inbox_of(const TeamArgs& team) { return team.inboxes + (~*team.epoch & 1) * team.size * SIGNATURE_WORDS; }

// For a thread whose deadline has passed. With NOBODY, it waited for those whose rows are old.
INLINE void give_up_on(const TeamArgs& team, const Deadline& deadline, u64 member) {
  if (deadline.verdict == TIMED_OUT) {
    fail(team.control, ERROR_TEAM_TIMEOUT, {{team.slot, *team.epoch, member, member != NOBODY}}, inbox_of(team), team.size * SIGNATURE_WORDS);
  }
  hold_stream(team.control);
}

// Waits until `member` has raised a word to `least`, and tells whether it did.
INLINE bool await_member(const TeamArgs& team, const u64* word, u64 least, u64 member) {
  Deadline deadline(team.control, team.timeout_offset);
  while (poll(word) < least) {
    if (deadline.is_over()) return give_up_on(team, deadline, member), false;
  }
  return acquire_polled(), true;
}

// Writes a word of a member's heap, if a kernel can reach that.
INLINE void send_word(const TeamArgs& team, u64* word, u64 value, u64 member) {
  const u64 pe = team.members[member], base = ((u64*)((u64)team.control + CONTROL_BASES))[pe];
  if (base) return store_flag((u64*)(base + ((u64)word - (u64)team.control)), value);
#if HAS_DEVICE_CALLS
  anyshmem_vendor_put_value(word, 8, value, pe);
#endif
}

struct Handshake {
  enum Heard { SAME, DIFFERENT, NOTHING };
  struct Awaited { const u64* word; u64 expected; };
  const HandshakeArgs& a;
  const TeamArgs& team;
  u64 *const rows, tag;
  bool has_told_all;

  INLINE u64 own(u32 i) const { return tag | a.signature[i % SIGNATURE_WORDS]; }
  INLINE u32 words(bool of_all) const { return (of_all ? team.size : members_on(team, team.host)) * SIGNATURE_WORDS; }
  INLINE u64 member(bool of_all, u32 i) const { return of_all ? i / SIGNATURE_WORDS : member_at(team, team.host, i / SIGNATURE_WORDS); }

  // Sends this member's row to all, or to its neighbours.
  INLINE void tell(bool all) {
    for (u32 i = threadIdx.x; !has_told_all && i < words(all); i += block_width()) {
      send_word(team, rows + team.rank * SIGNATURE_WORDS + i % SIGNATURE_WORDS, own(i), member(all, i));
    }
    has_told_all |= all;
    // No thread may spin while another of its warp has yet to send.
    block_barrier();
  }

  // A member that waits long tells all that it is here, so that a timeout names only those that are not.
  template <class Word> INLINE Heard await(u32 count, Word awaited) {
    Deadline deadline(team.control, team.timeout_offset);
    const u64 restless_at = now() + load_relaxed((u64*)((u64)team.control + team.timeout_offset)) / 16;
    for (;; tell(true)) {
      bool is_absent = false, differs = false;
      for (u32 i = threadIdx.x; i < count && !is_absent; i += block_width()) {
        const Awaited it = awaited(i);
        u64 difference;
        while ((is_absent = (difference = poll(it.word) ^ it.expected) >> 48) && !deadline.is_over()) {
          if (!has_told_all && deadline.polls % 256 == 0 && now() > restless_at) break;
        }
        differs |= difference != 0;
      }
      acquire_polled();
      if (!block_any(is_absent)) return block_any(differs) ? DIFFERENT : SAME;
      if (!has_told_all) continue;
      if (is_absent) give_up_on(team, deadline, NOBODY);
      return NOTHING;
    }
  }

  INLINE Heard await_rows(bool of_all) {
    return await(words(of_all), [&](u32 i) { return Awaited{rows + member(of_all, i) * SIGNATURE_WORDS + i % SIGNATURE_WORDS, own(i)}; });
  }

  // Once a host's members agree, one word for each other member of a rail says so: a digest of their signature.
  INLINE Heard by_hosts() {
    tell(false);
    const Heard here = await_rows(false);
    if (here == NOTHING) return here;
    u64* const digests = a.digests + (tag >> 48 & 1) * team.hosts;
    const u64 digest = here == SAME ? tag | a.digest : tag;
    for (u32 host = threadIdx.x; team.local < team.rails && host < team.hosts; host += block_width()) {
      for (u32 local = team.local; local < members_on(team, host); local += team.rails) {
        send_word(team, digests + team.host, digest, member_at(team, host, local));
      }
    }
    block_barrier();
    return await(team.hosts, [&](u32 host) { return Awaited{digests + host, tag | a.digest}; });
  }
};

// One block runs it.
KERNEL(handshake, HandshakeArgs, a) {
  const TeamArgs& team = a.team;
  if (threadIdx.x == 0) {
    open_turn(a.turn, team.control);
    if (a.turn.opens) store_relaxed(&team.control->page->progress, now());
    *team.epoch += a.signs;
  }
  if (block_any(has_failed(team.control))) return hold_stream(team.control);
  Handshake handshake{a, team, inbox_of(team), *team.epoch << 48, !a.signs};
  Handshake::Heard heard = Handshake::DIFFERENT;
  if (HAS_DEVICE_CALLS) heard = handshake.by_hosts();
  // Only the rows themselves show who differs.
  if (heard == Handshake::DIFFERENT) {
    handshake.tell(true);
    if (!a.verifies) return;
    heard = handshake.await_rows(true);
    if (HAS_DEVICE_CALLS && heard == Handshake::SAME) heard = Handshake::DIFFERENT;
  }
  if (threadIdx.x != 0 || heard == Handshake::NOTHING) return;
  if (heard == Handshake::DIFFERENT) {
    return fail(team.control, ERROR_MISMATCH, {{team.slot}}, handshake.rows, handshake.words(true)), hold_stream(team.control);
  }
#if HAS_DEVICE_CALLS
  // A row that nobody waited for must not land on a later one.
  if (handshake.has_told_all) anyshmem_vendor_quiet();
  if (a.acquires) anyshmem_vendor_acquire(handshake.rows);
#endif
  store_relaxed(&team.control->page->progress, now());
  close_turn(a.turn);
}
