// Atomics on a mapped word, by their ATOMIC_* codes.

template <class T> struct Views;
template <> struct Views<u32> { typedef i32 Signed; typedef f32 Float; };
template <> struct Views<u64> { typedef i64 Signed; typedef f64 Float; };

// What an operation from ATOMIC_MIN on leaves where `old` was.
template <class T> INLINE T combined(int op, T old, T operand) {
  typedef typename Views<T>::Signed Signed;
  typedef typename Views<T>::Float Float;
  if (op == ATOMIC_FLOAT_ADD) return bit_cast<T>(bit_cast<Float>(old) + bit_cast<Float>(operand));
  const bool is_less = op >= ATOMIC_SIGNED_MIN ? (Signed)operand < (Signed)old : operand < old;
  return is_less == (op == ATOMIC_MIN || op == ATOMIC_SIGNED_MIN) ? operand : old;
}

// Such an operation, where there is only a compare-and-swap.
template <class T, class CompareSwap> INLINE T combine_by_swaps(int op, T operand, CompareSwap compare_swap) {
  for (T guess = 0, found;; guess = found) {
    if ((found = compare_swap(guess, combined(op, guess, operand))) == guess) return found;
  }
}

template <class T> INLINE T apply_atomic(T* word, int op, T operand, T expected) {
  switch (op) {
    case ATOMIC_SET: return atomicExch_system(word, operand);
    case ATOMIC_COMPARE_SWAP: return atomicCAS_system(word, expected, operand);
    case ATOMIC_ADD: return atomicAdd_system(word, operand);
    case ATOMIC_AND: return atomicAnd_system(word, operand);
    case ATOMIC_OR: return atomicOr_system(word, operand);
    case ATOMIC_XOR: return atomicXor_system(word, operand);
  }
  // Not all of AMD's own work across a link.
#ifndef IS_HIP
  typedef typename Views<T>::Signed Signed;
  typedef typename Views<T>::Float Float;
  switch (op) {
    case ATOMIC_MIN: return atomicMin_system(word, operand);
    case ATOMIC_MAX: return atomicMax_system(word, operand);
    case ATOMIC_SIGNED_MIN: return atomicMin_system((Signed*)word, (Signed)operand);
    case ATOMIC_SIGNED_MAX: return atomicMax_system((Signed*)word, (Signed)operand);
  }
  // The hardware takes a subnormal f32 for zero. Beside a term this large, none arises or shows.
  const Float term = bit_cast<Float>(operand);
  if (sizeof term == 8 || term >= 0x1p-100f || term <= -0x1p-100f) return bit_cast<T>(atomicAdd_system((Float*)word, term));
#endif
  return combine_by_swaps(op, operand, [&](T guess, T next) LARGE_LAMBDA { return atomicCAS_system(word, guess, next); });
}

INLINE u64 apply_atomic(u64 word, int width, int op, u64 operand, u64 expected) {
  return width == 4 ? apply_atomic<u32>((u32*)word, op, operand, expected) : apply_atomic<u64>((u64*)word, op, operand, expected);
}
