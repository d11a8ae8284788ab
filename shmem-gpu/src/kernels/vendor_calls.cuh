// Defines most of vendor.cuh. Both vendors follow OpenSHMEM's names, so a backend only says how to spell
// one, by THREAD_CALL, WARP_CALL and BLOCK_CALL, and adds the signal and the acquire.
//
// Words are `uint` and `ulonglong`: NVSHMEM 3.4 does some atomics on `long` and `ulong` with 32 bits.

#define VENDOR_TRANSFER(name, blocking, other)                                       \
  VENDOR void name(void* dst, const void* src, u64 bytes, bool is_blocking, int pe) { \
    if (is_blocking) blocking(dst, src, bytes, pe);                                  \
    else other(dst, src, bytes, pe);                                                 \
  }
VENDOR_TRANSFER(anyshmem_vendor_put, BLOCK_CALL(putmem), BLOCK_CALL(putmem_nbi))
VENDOR_TRANSFER(anyshmem_vendor_get, BLOCK_CALL(getmem), BLOCK_CALL(getmem_nbi))
VENDOR_TRANSFER(anyshmem_vendor_warp_put, WARP_CALL(putmem), WARP_CALL(putmem_nbi))
VENDOR_TRANSFER(anyshmem_vendor_warp_get, WARP_CALL(getmem), WARP_CALL(getmem_nbi))
VENDOR_TRANSFER(anyshmem_vendor_thread_put, THREAD_CALL(putmem), THREAD_CALL(putmem_nbi))
VENDOR_TRANSFER(anyshmem_vendor_thread_get, THREAD_CALL(getmem), THREAD_CALL(getmem_nbi))

VENDOR void anyshmem_vendor_put_value(void* dst, int width, u64 bits, int pe) {
  if (width == 1) THREAD_CALL(uchar_p)((unsigned char*)dst, bits, pe);
  else if (width == 2) THREAD_CALL(ushort_p)((unsigned short*)dst, bits, pe);
  else if (width == 4) THREAD_CALL(uint_p)((unsigned*)dst, bits, pe);
  else THREAD_CALL(ulonglong_p)((u64*)dst, bits, pe);
}

#define VENDOR_UPDATE(word, plain, fetching) \
  return fetches ? THREAD_CALL(fetching)(word, operand, pe) : (THREAD_CALL(plain)(word, operand, pe), 0)

#define VENDOR_ATOMIC(type, word)                                                                   \
  switch (op) {                                                                                     \
    case ATOMIC_COMPARE_SWAP: return THREAD_CALL(type##_atomic_compare_swap)(word, expected, operand, pe); \
    case ATOMIC_SET: VENDOR_UPDATE(word, type##_atomic_set, type##_atomic_swap);                    \
    case ATOMIC_AND: VENDOR_UPDATE(word, type##_atomic_and, type##_atomic_fetch_and);               \
    case ATOMIC_OR: VENDOR_UPDATE(word, type##_atomic_or, type##_atomic_fetch_or);                  \
    case ATOMIC_XOR: VENDOR_UPDATE(word, type##_atomic_xor, type##_atomic_fetch_xor);               \
    default: VENDOR_UPDATE(word, type##_atomic_add, type##_atomic_fetch_add);                       \
  }

#ifndef ONLY_WIDE_WORDS

VENDOR u64 anyshmem_vendor_get_value(const void* src, int width, int pe) {
  if (width == 1) return THREAD_CALL(uchar_g)((const unsigned char*)src, pe);
  if (width == 2) return THREAD_CALL(ushort_g)((const unsigned short*)src, pe);
  if (width == 4) return THREAD_CALL(uint_g)((const unsigned*)src, pe);
  return THREAD_CALL(ulonglong_g)((const u64*)src, pe);
}

VENDOR u64 anyshmem_vendor_atomic(void* word, int width, int op, u64 operand, u64 expected, bool fetches, int pe) {
  if (width == 4) VENDOR_ATOMIC(uint, (unsigned*)word)
  VENDOR_ATOMIC(ulonglong, (u64*)word)
}

#else  // The vendor can fetch only by 64-bit atomics, so these work on the enclosing word.

VENDOR u64 anyshmem_vendor_get_value(const void* src, int width, int pe) {
  // Unlike an add of 0, this almost never writes, so it cannot undo a store to the word's other bytes.
  const u64 rare = 0x9e3779b97f4a7c15;
  u64 word = THREAD_CALL(ulonglong_atomic_compare_swap)((u64*)((u64)src & ~7ull), rare, rare, pe);
  return word >> (u64)src % 8 * 8 & ~0ull >> (64 - 8 * width);
}

VENDOR u64 anyshmem_vendor_atomic(void* word, int width, int op, u64 operand, u64 expected, bool fetches, int pe) {
  if (width == 8) VENDOR_ATOMIC(ulonglong, (u64*)word)
  u64 *wide = (u64*)((u64)word & ~7ull), shift = (u64)word % 8 * 8;
  for (u64 guess = anyshmem_vendor_get_value(wide, 8, pe);;) {
    unsigned old = guess >> shift, next = operand;
    if (op == ATOMIC_COMPARE_SWAP) next = old == (unsigned)expected ? next : old;
    else if (op == ATOMIC_AND) next &= old;
    else if (op == ATOMIC_OR) next |= old;
    else if (op == ATOMIC_XOR) next ^= old;
    else if (op != ATOMIC_SET) next += old;
    u64 found = THREAD_CALL(ulonglong_atomic_compare_swap)(wide, guess, guess ^ (u64)(old ^ next) << shift, pe);
    if (found == guess) return old;
    guess = found;
  }
}

#endif

VENDOR void anyshmem_vendor_fence() { THREAD_CALL(fence)(); }
VENDOR void anyshmem_vendor_quiet() { THREAD_CALL(quiet)(); }
