// Between the order of slots, in which tokens arrive, and that of experts. A choice is one id of one slot.

// A stable counting sort, with a block for each local expert and a last one for the choices of none. Each thread
// has a stretch of the ids.
extern "C" KERNEL sort_choices(const int* ids, uint32_t count, uint32_t first_expert, int* counts, int* choices, int* places) {
  __shared__ uint32_t all_below[MOST_THREADS], all_own[MOST_THREADS];
  const uint32_t stretch = (count + blockDim.x - 1) / blockDim.x, begin = threadIdx.x * stretch;
  const uint32_t end = begin + stretch < count ? begin + stretch : count, none = gridDim.x - 1;
  auto group_of = [&](uint32_t choice) { return ids[choice] - first_expert < none ? ids[choice] - first_expert : none; };
  uint32_t below = 0, own = 0;
  for (uint32_t choice = begin; choice < end; choice++) below += group_of(choice) < blockIdx.x, own += group_of(choice) == blockIdx.x;
  all_below[threadIdx.x] = below, all_own[threadIdx.x] = own;
  __syncthreads();

  uint32_t place = 0, total = 0;
  for (uint32_t thread = 0; thread < blockDim.x; thread++) {
    place += all_below[thread] + (thread < threadIdx.x ? all_own[thread] : 0), total += all_own[thread];
  }
  if (threadIdx.x == 0) counts[blockIdx.x] = blockIdx.x == none ? count - total : total;
  // The ids change meanwhile if the call comes too late.
  for (uint32_t choice = begin; choice < end && place < count; choice++) {
    if (group_of(choice) != blockIdx.x) continue;
    places[choice] = blockIdx.x == none ? -1 : (int)place;
    choices[place++] = blockIdx.x == none ? -1 : (int)choice;
  }
}

INLINE void check_room(uint32_t total, uint64_t rows) {
  if (total > rows) fail_world("the experts of this PE were chosen {} times, but there are only {} rows in their order; allow for more", total, rows);
}

// The program can write the indexes at any time, so each is checked where it is used.
extern "C" KERNEL gather_rows(char* dst, uint64_t dst_rows, const char* src, uint32_t slots, uint64_t row_bytes, const int* choices, const int* total) {
  const uint32_t rows = *total;
  check_room(rows, dst_rows);
  for (uint32_t row = blockIdx.x; row < rows && row < slots * TOP_K; row += gridDim.x) {
    const uint32_t slot = (uint32_t)choices[row] / TOP_K;
    if (slot < slots) copy_row(dst + row * row_bytes, src + slot * row_bytes, row_bytes);
  }
}

template <class T, class Unit> INLINE void weigh(char* dst, const char* src, uint64_t src_rows, uint64_t row_bytes, const int* places, const float* weights) {
  for (uint32_t i = threadIdx.x; i < row_bytes / sizeof(Unit); i += blockDim.x) {
    Sums<T, Unit> sums;
    for (int k = 0; k < TOP_K; k++) {
      const int64_t place = places[k];
      if ((uint64_t)place < src_rows) sums.add(((const Unit*)(src + place * row_bytes))[i], weights[k]);
    }
    ((Unit*)dst)[i] = sums.rounded();
  }
}

// A block has a slot.
template <class T> KERNEL weigh_rows(char* dst, const char* src, uint64_t src_rows, uint64_t row_bytes, const int* places, const float* weights, const int* total) {
  places += blockIdx.x * TOP_K, weights += blockIdx.x * TOP_K, dst += blockIdx.x * row_bytes;
  check_room(*total, src_rows);
  if (!has_expert(places)) return;
  is_aligned(dst, row_bytes) && is_aligned(src, row_bytes) ? weigh<T, Chunk>(dst, src, src_rows, row_bytes, places, weights) : weigh<T, T>(dst, src, src_rows, row_bytes, places, weights);
}
