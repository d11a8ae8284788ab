// Any atomic, through the vendor. Neither has those from ATOMIC_MIN on for every transport.
INLINE u64 vendor_atomic(void* word, int width, int op, u64 operand, u64 expected, bool fetches, int pe) {
  if (op < ATOMIC_MIN) return anyshmem_vendor_atomic(word, width, op, operand, expected, fetches, pe);
  auto compare_swap = [&](u64 guess, u64 next) LARGE_LAMBDA { return anyshmem_vendor_atomic(word, width, ATOMIC_COMPARE_SWAP, next, guess, true, pe); };
  return width == 4 ? combine_by_swaps<u32>(op, operand, compare_swap) : combine_by_swaps<u64>(op, operand, compare_swap);
}
