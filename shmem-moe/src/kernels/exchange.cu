// Dispatch pushes each token into its own slot at every member that has one of its experts. Combine pulls the
// answers from those slots. Each has one signal from every member to every member, and that is all the order needed:
//
// - A member signals a dispatch after its last combine. So whoever has heard from all may write new answers.
// - A member signals a combine after its experts have run. So whoever has heard from all may send new tokens.
//
// With few tokens each is one kernel, in which the last block to end signals a dispatch, and the first to begin a combine.
// Many take `meet` beside it, so that a large grid neither fences in every block nor holds the GPU while a member is late.
// No block waits for one that has yet to start, so no launch is cooperative.

// The halves of a round. A position counts all that have begun.
enum Half { DISPATCH_SEND, DISPATCH_RECEIVE, COMBINE_SEND, COMBINE_RECEIVE, HALVES };

// A position lies above a signature in a signal, and above a count of blocks in `State::tickets`.
constexpr uint64_t ONE_HALF = 1 << LOW_BITS, ONE_ROUND = 1ull << 32;
constexpr int TILE = 32 * DEPTH * sizeof(Chunk);

INLINE uint64_t device_add(uint64_t* word, uint64_t term) { return atomicAdd((unsigned long long*)word, term); }

struct Exchange : Layout {
  char* memory;

  template <class T> INLINE T* at(uint64_t offset) const { return (T*)(memory + offset); }
  INLINE State* own() const { return at<State>(state); }
  INLINE Member member(int rank) const { return at<Member>(members)[rank]; }
  // This member's ids as `receiver` gets them, and where it gets them.
  INLINE int* routes_to(int receiver) const { return at<int>(routes) + receiver * max_tokens * TOP_K; }
  INLINE uint64_t own_ids() const { return ids + rank * max_tokens * TOP_K * sizeof(int); }

  // As in `Config::experts_of`.
  INLINE bool has(uint32_t owner, int expert) const {
    const uint32_t each = (uint32_t)experts / RANKS, rest = (uint32_t)experts % RANKS;
    return expert - owner * each - (owner < rest ? owner : rest) < each + (owner < rest);
  }

  // The blocks of a round's last kernel add up to ONE_ROUND.
  INLINE void end_round() const {
    if (threadIdx.x == 0) device_add(&own()->ended, blockIdx.x ? 1 : ONE_ROUND - (gridDim.x - 1));
  }
};

// Those of one dispatch or combine. A block makes these calls, with a thread for each member.
struct Signals {
  // By sender.
  uint64_t* words;
  uint64_t least, signature;

  // `position` is that of either half.
  INLINE Signals(const Exchange& exchange, uint64_t position, uint64_t signature)
      : words(exchange.at<uint64_t>(exchange.signals) + position / 2 % 2 * RANKS), least((position | 1) * ONE_HALF), signature(signature) {}

  INLINE void send(const Member* members, int rank, bool follows_stores) const {
    for (int receiver = threadIdx.x; receiver < RANKS; receiver += blockDim.x) {
      if (follows_stores) signal_set(words + rank, least + signature, members[receiver].pe);
      else signal_ready(words + rank, least + signature, members[receiver].pe);
    }
  }

  // A member can be further only if it has had a call refused, as this one has.
  INLINE void await(const Member* members) const {
    for (int sender = threadIdx.x; sender < RANKS; sender += blockDim.x) {
      const int pe = members[sender].pe;
      const uint64_t theirs = wait_for_pe(pe, words + sender, Cmp::Ge, least) - least;
      if (theirs == signature || theirs >= ONE_HALF) continue;
      const int odd = theirs > signature ? pe : my_pe(), other = theirs > signature ? my_pe() : pe;
      if (theirs == REFUSED || signature == REFUSED) {
        fail_world("PE {} refused the arguments of a dispatch or combine that PE {} made; see that call's error", odd, other);
      }
      if (theirs == SKIPPED || signature == SKIPPED) {
        fail_world("PE {} left out a combine that PE {} made; make the same calls on all members", odd, other);
      }
      fail_world("PE {} and PE {} differ in the rows of a dispatch or combine; give all members the same payloads, and answers of one length and type", odd, other);
    }
  }
};

INLINE void check_half(uint64_t position, uint64_t half) {
  if (position % HALVES == half) return;
  fail_world("an exchange came to half {} of a round where half {} was due. They are 0 dispatch_send, 1 dispatch_receive, 2 combine_send and 3 combine_receive; call and replay them in that order", half, position % HALVES);
}

// The signals alone, in one block.
extern "C" KERNEL meet(Layout layout, char* memory, Step step) {
  await_previous_kernel();
  const Exchange exchange{layout, memory};
  const Member* members = exchange.at<Member>(layout.members);
  const uint64_t position = exchange.own()->tickets / ONE_HALF;
  const bool is_refusal = step.signature == REFUSED, ends_sends = position % HALVES == DISPATCH_SEND && !is_refusal;
  __syncthreads();
  // The host cannot know whether a replay has made the combine since.
  if (step.signature == SKIPPED && position % HALVES == DISPATCH_SEND) return;
  check_half(position, is_refusal ? position & COMBINE_SEND : step.half);
  if (threadIdx.x == 0) exchange.own()->tickets = (position + (is_refusal ? (uint64_t)HALVES : step.signals + step.waits)) * ONE_HALF;
  if (HAS_UNMAPPED && ends_sends) {
    for (int receiver = 0; receiver < RANKS; receiver++) {
      if (members[receiver].memory) continue;
      put_nbi(Scope::Block, exchange.at<int>(exchange.own_ids()), exchange.routes_to(receiver), layout.max_tokens * TOP_K, members[receiver].pe);
    }
    quiet_block();
  }
  const Signals signals(exchange, position, step.signature);
  if (step.signals) signals.send(members, layout.rank, ends_sends);
  if (step.waits) signals.await(members);
  if (step.signature >= SKIPPED) exchange.end_round();
}

// What 32 threads move of one payload of a token.
struct Tile {
  const char* src;
  // In the inbox, and in the staging.
  uint64_t offset;
  int bytes;
  bool has_chunks;
  Chunk chunks[DEPTH];

  static INLINE int place(int d) { return (d * 32 + threadIdx.x % 32) * sizeof(Chunk); }

  INLINE void load() {
#pragma unroll
    for (int d = 0; d < DEPTH; d++) if (has_chunks && place(d) < bytes) chunks[d] = *(const Chunk*)(src + place(d));
  }

  INLINE void store(char* area) const {
#pragma unroll
    for (int d = 0; d < DEPTH; d++) if (has_chunks && place(d) < bytes) *(Chunk*)(area + offset + place(d)) = chunks[d];
#pragma unroll 1
    for (int i = threadIdx.x % 32; !has_chunks && i < bytes; i += 32) area[offset + i] = src[i];
  }
};

// An index that is not constant would move a kernel's arguments to slow memory.
INLINE uint64_t pick(const EachPayload& of, int p) { return p == 0 ? of[0] : p == 1 ? of[1] : p == 2 ? of[2] : of[3]; }

// A block sends one part of a token, in which the tiles of all payloads follow each other.
extern "C" KERNEL send_tokens(Layout layout, char* memory, Step step, Payloads payloads, uint32_t tokens, uint32_t parts, const int* ids,
                              const char* first, const char* second, const char* third, const char* fourth) {
  __shared__ uint64_t position, rounds_ended;
  __shared__ Member members[RANKS];
  __shared__ bool goes_to[RANKS];
  const Exchange exchange{layout, memory};
  const uint32_t token = blockIdx.x / parts, part = blockIdx.x % parts * blockDim.x / 32 * TILE, own = part + threadIdx.x / 32 * TILE;
  const uint64_t slot = layout.rank * layout.max_tokens + token;

  const int payload = (own >= payloads.firsts[1]) + (own >= payloads.firsts[2]) + (own >= payloads.firsts[3]);
  const uint32_t row_bytes = pick(payloads.row_bytes, payload), at = own - pick(payloads.firsts, payload);
  const char* rows = payload == 0 ? first : payload == 1 ? second : payload == 2 ? third : fourth;
  const int left = token < tokens ? row_bytes - at : 0;
  Tile tile{rows + (uint64_t)token * row_bytes + at, pick(payloads.starts, payload) + slot * row_bytes + at, left < TILE ? left : TILE, is_aligned(rows, row_bytes)};
  await_previous_kernel();
  tile.load();

  // The last warp has the least to move, and its trip to memory overlaps with that of the first.
  auto id_at = [&](uint32_t choice) { return choice < tokens * TOP_K ? ids[choice] : -1; };
  uint32_t choice = (blockIdx.x + 1) * blockDim.x - 1 - threadIdx.x;
  int id = id_at(choice);
  if (threadIdx.x + 1 == blockDim.x) position = exchange.own()->tickets / ONE_HALF, rounds_ended = exchange.own()->ended;
  for (int receiver = threadIdx.x; receiver < RANKS; receiver += blockDim.x) {
    const Member member = exchange.member(receiver);
    bool goes = false;
#pragma unroll
    for (int k = 0; k < TOP_K; k++) goes |= exchange.has(receiver, token < tokens ? ids[token * TOP_K + k] : -1);
    members[receiver] = member, goes_to[receiver] = goes;
  }
  __syncthreads();
  check_half(position, DISPATCH_SEND);
  if (rounds_ended != position / HALVES * ONE_ROUND) fail_world("an exchange began a dispatch during its last combine; use one stream, or order the two with an event");
  // It is `meet`, or else what runs between the halves.
  if (!step.waits) admit_next_kernel();

  bool is_staged = false;
  for (int steps = 0, receiver = layout.rank; steps < RANKS; steps++, receiver = receiver + 1 < RANKS ? receiver + 1 : 0) {
    char* theirs = (char*)members[receiver].memory;
    is_staged |= HAS_UNMAPPED && goes_to[receiver] && !theirs;
    if (goes_to[receiver] && theirs) tile.store(theirs + layout.inbox);
  }

  // Every slot gets its ids, with -1 for an expert that is not the receiver's.
  for (; choice < layout.max_tokens * TOP_K; id = id_at(choice += gridDim.x * blockDim.x)) {
    if (id < -1 || id >= (int)layout.experts) fail_world("token {} of a dispatch chose expert {}, but there are {}; use an id below that, or -1 for none", choice / TOP_K, id, layout.experts);
    for (int receiver = 0; receiver < RANKS; receiver++) {
      const int theirs = exchange.has(receiver, id) ? id : -1;
      exchange.routes_to(receiver)[choice] = theirs;
      if (members[receiver].memory) ((int*)(members[receiver].memory + exchange.own_ids()))[choice] = theirs;
    }
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) exchange.own()->tokens = tokens;

  // A network reads only symmetric memory.
  if (is_staged) {
    tile.store(memory + layout.staging);
#pragma unroll 1
    for (int p = 0; p < MOST_PAYLOADS; p++) {
      const int bytes = pick(payloads.row_bytes, p), from = part - pick(payloads.firsts, p), to = from + blockDim.x / 32 * TILE;
      const int begin = from > 0 ? from : 0, count = (to < bytes ? to : bytes) - begin;
      const uint64_t offset = pick(payloads.starts, p) + slot * bytes + begin;
      for (int receiver = 0; count > 0 && receiver < RANKS; receiver++) {
        if (!goes_to[receiver] || members[receiver].memory) continue;
        put_nbi(Scope::Block, memory + layout.inbox + offset, memory + layout.staging + offset, count, members[receiver].pe);
      }
    }
  }
  if (!step.signals) return;
  if (!is_last_block((uint32_t*)&exchange.own()->senders)) return;

  const Signals signals(exchange, position, step.signature);
  signals.send(members, layout.rank, true);
  if (threadIdx.x + 1 == blockDim.x) exchange.own()->tickets = (position + 1 + step.waits) * ONE_HALF;
  if (step.waits) signals.await(members);
}

// Brings answers from elsewhere to where the members read them. A block has a slot.
extern "C" KERNEL copy_answers(Layout layout, char* memory, const char* answers, uint64_t row_bytes) {
  await_previous_kernel();
  const Exchange exchange{layout, memory};
  const bool is_used = has_expert(exchange.at<int>(layout.ids) + blockIdx.x * TOP_K);
  check_half(exchange.own()->tickets / ONE_HALF, COMBINE_SEND);
  if (is_used) copy_row(memory + layout.answers + blockIdx.x * row_bytes, answers + blockIdx.x * row_bytes, row_bytes);
}

// Each thread has ANSWER_RANKS * ANSWER_DEPTH loads in flight. A large team passes over absent rows. In a small one
// an absent row counts as zeros, which change no sum.
template <class T, class Unit> INLINE void sum_rows(char* out, const char* const* rows, uint32_t begin, uint32_t end) {
  for (uint32_t first = begin / sizeof(Unit) + threadIdx.x; first < end / sizeof(Unit); first += ANSWER_DEPTH * blockDim.x) {
    Sums<T, Unit> sums[ANSWER_DEPTH];
#pragma unroll 1
    for (int low = 0, next = 0; low < MOST_ANSWERS; low += ANSWER_RANKS) {
      Unit units[ANSWER_RANKS][ANSWER_DEPTH] = {};
#pragma unroll
      for (int r = 0; r < ANSWER_RANKS; r++) {
        while (ANSWER_RANKS < RANKS && next < RANKS && !rows[next]) next++;
        const Unit* row = next < RANKS ? (const Unit*)rows[next++] : nullptr;
#pragma unroll
        for (uint32_t d = 0, i = first; d < ANSWER_DEPTH; d++, i += blockDim.x) if (row && i < end / sizeof(Unit)) units[r][d] = row[i];
      }
#pragma unroll
      for (uint32_t d = 0, i = first; d < ANSWER_DEPTH; d++, i += blockDim.x) {
        if (i >= end / sizeof(Unit)) break;
#pragma unroll
        for (int r = 0; r < ANSWER_RANKS; r++) sums[d].add(units[r][d]);
        if (low + ANSWER_RANKS >= MOST_ANSWERS) ((Unit*)out)[i] = sums[d].rounded();
      }
    }
  }
}

// A block sums `part_bytes` of a token's answers.
template <class T> KERNEL sum_answers(Layout layout, char* memory, Step step, Parts parts, char* out) {
  __shared__ uint64_t ticket, dispatched;
  __shared__ Member members[RANKS];
  __shared__ const char* rows[RANKS];
  const Exchange exchange{layout, memory};
  const uint32_t token = blockIdx.x / parts.of_a_token, begin = blockIdx.x % parts.of_a_token * parts.part_bytes;
  const uint32_t end = parts.row_bytes - begin < parts.part_bytes ? parts.row_bytes : begin + parts.part_bytes;
  const uint64_t answer = layout.answers + (layout.rank * layout.max_tokens + token) * parts.row_bytes;
  auto staged = [&](int sender) { return memory + layout.staging + (sender * layout.max_tokens + token) * parts.row_bytes; };

  await_previous_kernel();
  if (threadIdx.x + 1 == blockDim.x) {
    const uint64_t tokens = exchange.own()->tokens;
    ticket = step.waits ? device_add(&exchange.own()->tickets, 1) : 0, dispatched = tokens;
  }
  for (int sender = threadIdx.x; sender < RANKS; sender += blockDim.x) {
    const Member member = exchange.member(sender);
    const bool has_answer = has_expert(exchange.routes_to(sender) + token * TOP_K) && token < parts.tokens;
    members[sender] = member;
    rows[sender] = !has_answer ? nullptr : HAS_UNMAPPED && !member.memory ? staged(sender) : (const char*)member.memory + answer;
  }
  __syncthreads();
  const uint64_t position = ticket / ONE_HALF, arrival = ticket % ONE_HALF;
  if (step.waits) check_half(position, step.half);
  if (dispatched != parts.tokens) fail_world("a combine of {} tokens followed a dispatch of {}; replay the two of one round together", parts.tokens, dispatched);
  if (step.waits) {
    const Signals signals(exchange, position, step.signature);
    if (step.signals && arrival == 0) signals.send(members, layout.rank, false);
    if (threadIdx.x + 1 == blockDim.x && arrival + 1 == gridDim.x) device_add(&exchange.own()->tickets, (step.signals + 1) * ONE_HALF - gridDim.x);
    signals.await(members);
    __syncthreads();
  }
  // Not sooner: the next kernel's blocks would crowd the GPU for as long as a member is late.
  admit_next_kernel();

  if (HAS_UNMAPPED) {
    for (int sender = 0; sender < RANKS; sender++) {
      if (rows[sender] && !members[sender].memory) get_nbi_block(staged(sender) + begin, memory + answer + begin, end - begin, members[sender].pe);
    }
    quiet_block();
  }
  char* sum = out + (uint64_t)token * parts.row_bytes;
  if (token < parts.tokens) is_aligned(out, parts.row_bytes) ? sum_rows<T, Chunk>(sum, rows, begin, end) : sum_rows<T, T>(sum, rows, begin, end);
  __syncthreads();
  exchange.end_round();
}
