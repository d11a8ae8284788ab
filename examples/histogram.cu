#include <anyshmem.cuh>
using namespace anyshmem;

// Mirrors `Slot` in histogram.rs. A hash of zero marks a free slot.
struct Slot { uint64_t hash, count; };

constexpr uint64_t MAX_PROBES = 256;

// Mirrors `hash_word` in histogram.rs.
__device__ inline uint64_t hash_word(const uint8_t* word) {
  uint64_t hash = 0;
  for (; *word; word++) {
    hash = (hash ^ *word) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 29;
  }
  return hash ? hash : 1;
}

// Claims or finds the word's slot on the PE that owns its hash, and counts it. False if there is no room.
__device__ inline bool count_word(Slot* table, size_t slots, uint64_t hash) {
  int owner = hash % n_pes();
  for (uint64_t probe = 0; probe < MAX_PROBES; probe++) {
    Slot* slot = &table[(hash / n_pes() + probe) % slots];
    uint64_t found = atomic_compare_swap(&slot->hash, 0, hash, owner);
    if (found != 0 && found != hash) continue;
    atomic_add(&slot->count, 1, owner);
    return true;
  }
  return false;
}

// Counts the words in the `len` bytes of `words`, each of which ends in a zero.
extern "C" __global__ void count_words(const uint8_t* words, size_t len, Slot* table, size_t slots,
                                       uint32_t* is_full) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < len; i += gridDim.x * blockDim.x) {
    if (i > 0 && words[i - 1]) continue;
    if (!count_word(table, slots, hash_word(words + i))) return atomic_set(is_full, 1, my_pe());
  }
}
