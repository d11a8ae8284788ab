// Sends this member's row of a handshake to the others: one launch, where the host would queue a put for each.
KERNEL anyshmem_announce(AnnounceArgs a) {
  if (has_failed(a.control)) return;
  for (u64 i = grid_thread(); i < a.size * SIGNATURE_WORDS; i += grid_threads()) {
    u64 member = i / SIGNATURE_WORDS, *word = a.row + i % SIGNATURE_WORDS;
    if (member != a.rank) anyshmem_vendor_put_value(word, 8, *word, a.members[member]);
  }
}
