// Runs blocks on the calling thread of the system, one after the other. The tests' stand-in for HIP uses it too.
//
// A block's threads are fibers that take turns on one stretch of the stack: one that must wait has its
// frames copied aside. Those are a few hundred bytes, whereas a guarded stack for each of 100,000 threads
// would exhaust the process's mappings. As on a GPU, no thread can use a pointer to another's locals.
#include <link.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include "anyshmem_abi.h"

using namespace anyshmem::cpu;

#define NOINLINE __attribute__((noinline))

extern "C" {
__thread Index threadIdx, blockIdx, blockDim, gridDim;
alignas(128) __thread char anyshmem_dynamic_shared[ANYSHMEM_SHARED_BYTES];
}

namespace {

// Room for the scheduler's own calls and for signal handlers, above the fibers' frames.
constexpr size_t GAP = 64 << 10;
constexpr unsigned POLLS_PER_TURN = 64;

enum State : unsigned char { NEW, READY, AT_BARRIER, IN_WARP, WAITING, ENDED };

struct Fiber {
  State state;
  // Whether it has yet to wait for the kernel before.
  bool is_early;
  Index index;
  char* frames;
  size_t size, capacity;
  WarpCall in_warp;
  // How long it has waited in that call for lanes that need not come.
  unsigned rounds;
  u64 found, wait_met;
  jmp_buf resume;
};

// The call of a block or a warp that `joined` of its threads have made so far.
struct Together {
  Call call;
  unsigned joined;
  u64 result;
};

constexpr unsigned MOST_WARPS = 32;

struct Block {
  Fiber* fibers;
  Waiter* waiters;
  unsigned threads, current, live, at_barrier, in_warps, warp_size, yes, votes, polls;
  size_t waiting, room_for_waiters;
  // The last says whether the barrier that is filling orders its threads' accesses.
  bool has_yielded, is_stopped, is_barrier_ordering;
  // Each warp's, and then the block's.
  Together together[MOST_WARPS + 1];
  // Where the fibers' frames end.
  char* top;
  jmp_buf scheduler;
};

__thread Block* block;

void tell(Block& b, const Call& call, u64& result) {
  b.is_stopped = b.is_stopped || !launch->call(launch->host, b.current, &call, &result);
}

void announce([[maybe_unused]] Event event, [[maybe_unused]] u64 subject = 0, [[maybe_unused]] u64 detail = 0) {
#ifdef ANYSHMEM_CHECKED
  launch->event(launch->host, event, subject, detail);
#endif
}

void tell(Block& b, Kind kind, Line at = {}) {
  u64 unused;
  tell(b, Call{kind, at}, unused);
}

// Its own frame lies below all of its caller's.
NOINLINE void save_and_leave(Block& b, Fiber& fiber) {
  char* low = (char*)__builtin_frame_address(0);
  fiber.size = b.top - low;
  if (fiber.size > fiber.capacity) {
    free(fiber.frames);
    fiber.frames = (char*)malloc(fiber.capacity = fiber.size + 128);
  }
  if (fiber.frames) memcpy(fiber.frames, low, fiber.size);
  else tell(b, NO_MEMORY);
  _longjmp(b.scheduler, 1);
}

NOINLINE void park(Block& b, State state, Event event) {
  announce(event, b.current);
  Fiber& fiber = b.fibers[b.current];
  fiber.state = state;
  if (!_setjmp(fiber.resume)) save_and_leave(b, fiber);
}

NOINLINE void run_thread(Block& b) {
  launch->invoke(launch->arguments);
  end_thread();
}

NOINLINE void start_thread(Block& b) {
  b.top = (char*)__builtin_alloca(GAP);
  run_thread(b);
  // Keeps the gap in place during the call.
  asm volatile("" ::: "memory");
}

// Runs each thread that can run, until it ends or must wait.
NOINLINE void run_round(Block& b) {
  b.current = -1;
  _setjmp(b.scheduler);
  while (!b.is_stopped && ++b.current < b.threads) {
    Fiber& fiber = b.fibers[b.current];
    if (fiber.state > READY) continue;
    threadIdx = fiber.index;
    if (fiber.state == NEW) start_thread(b);
    memcpy(b.top - fiber.size, fiber.frames, fiber.size);
    _longjmp(fiber.resume, 1);
  }
}

// As on a GPU, a barrier does not wait for threads that have ended.
void open_barrier(Block& b) {
  if (b.is_barrier_ordering) announce(BLOCK_MEETS);
  b.votes = b.yes;
  b.at_barrier = b.yes = 0;
  for (unsigned i = 0; i < b.threads; i++) {
    if (b.fibers[i].state == AT_BARRIER) b.fibers[i].state = READY;
  }
}

// What a shuffle gives from a lane that takes no part. As a float it is NaN.
constexpr u64 UNDEFINED = ~0ull;
constexpr unsigned PATIENCE = 16;

struct Warp {
  Fiber* lanes;
  unsigned size;

  template <class Test> u64 those(Test test) const {
    u64 mask = 0;
    for (unsigned i = 0; i < size; i++) mask |= u64(test(lanes[i])) << i;
    return mask;
  }

  // Those that make this call, if it can go ahead. A mask's lanes may be on different lines.
  u64 members_of(Fiber& caller) const {
    const WarpCall& call = caller.in_warp;
    const u64 there = those([&](const Fiber& lane) {
      const WarpCall& theirs = lane.in_warp;
      return lane.state == IN_WARP && theirs.op == call.op && theirs.gathering == call.gathering &&
             (call.gathering == NAMED ? theirs.mask == call.mask : !memcmp(&theirs.at, &call.at, sizeof call.at));
    });
    // A lane may only have paused on its way here, or may be spinning until this one goes on.
    if (call.gathering == PRESENT) {
      return !those([](const Fiber& lane) { return lane.state == READY; }) || ++caller.rounds > PATIENCE ? there : 0;
    }
    const u64 awaited = those([&](const Fiber& lane) {
      if (call.gathering == NAMED) return lane.state != ENDED;
      // Lanes that have parted meet again further down, so the earliest line goes first.
      const bool is_behind = lane.in_warp.gathering == CONVERGED && lane.in_warp.at.number < call.at.number;
      return lane.state == READY || lane.state == WAITING || (lane.state == IN_WARP && is_behind);
    });
    return (call.gathering == NAMED ? there == (awaited & call.mask) : !awaited) ? there : 0;
  }

  void complete(u64 members, WarpOp op) const {
    const u64 votes = members & those([](const Fiber& lane) { return lane.in_warp.value != 0; });
    for (u64 left = members; left; left &= left - 1) {
      Fiber& me = lanes[__builtin_ctzll(left)];
      const unsigned source = me.in_warp.source;
      me.state = READY;
      if (op == BALLOT || op == MEET) me.found = votes;
      else if (op == MATCH) me.found = members & those([&](const Fiber& lane) { return lane.in_warp.value == me.in_warp.value; });
      else me.found = source < size && members >> source & 1 ? lanes[source].in_warp.value : UNDEFINED;
    }
  }
};

// Says whether any call could go ahead.
bool serve_warps(Block& b) {
  const unsigned before = b.in_warps;
  for (unsigned first = 0; b.in_warps && first < b.threads; first += b.warp_size) {
    const Warp warp{b.fibers + first, b.threads - first < b.warp_size ? b.threads - first : b.warp_size};
    for (unsigned i = 0; i < warp.size; i++) {
      Fiber& lane = warp.lanes[i];
      const u64 members = lane.state == IN_WARP ? warp.members_of(lane) : 0;
      if (!members) continue;
      if (lane.in_warp.op == MEET) announce(WARP_MEETS, first, members);
      warp.complete(members, lane.in_warp.op), b.in_warps -= __builtin_popcountll(members);
    }
  }
  return b.in_warps < before;
}

void refuse_stuck_warp(Block& b) {
  const Fiber* stuck = b.fibers;
  while (stuck->state != IN_WARP) stuck++;
  tell(b, WARP_DIVERGED, stuck->in_warp.at);
}

void serve_waiters(Block& b, bool is_idle) {
  // A thread has paused while it lists its waits.
  for (size_t i = 0; i < b.waiting; i++) {
    if (b.fibers[b.waiters[i].thread].state != WAITING) return;
  }
  b.is_stopped = !launch->wait(launch->host, b.waiters, b.waiting, is_idle);
  for (const Waiter* waiter = b.waiters; waiter < b.waiters + b.waiting; waiter++) {
    Fiber& fiber = b.fibers[waiter->thread];
    if (waiter->is_met && fiber.state == WAITING) fiber.state = READY, fiber.found = waiter->found, fiber.wait_met = waiter->call.expected;
  }
  size_t kept = 0;
  for (size_t i = 0; i < b.waiting; i++) {
    if (b.fibers[b.waiters[i].thread].state == WAITING) b.waiters[kept++] = b.waiters[i];
  }
  b.waiting = kept;
}

void run_block(Block& b) {
  for (unsigned i = 0; i < b.threads; i++) b.fibers[i].state = NEW, b.fibers[i].is_early = launch->is_early;
  for (b.live = b.threads; b.live && !b.is_stopped;) {
    b.has_yielded = false;
    run_round(b);
    if (b.has_yielded) tell(b, PAUSE);
    if (b.is_stopped) return;
    const bool have_warps_moved = serve_warps(b);
    if (b.at_barrier == b.live) open_barrier(b);
    else if (b.waiting) serve_waiters(b, !b.has_yielded && !have_warps_moved);
    else if (b.at_barrier + b.in_warps == b.live) refuse_stuck_warp(b);
  }
}

Index unflatten(u64 at, Index size) {
  return {unsigned(at % size.x), unsigned(at / size.x % size.y), unsigned(at / size.x / size.y)};
}

void yield(Block& b) {
  b.has_yielded = true;
  park(b, READY, STEPS_OUT);
}

// Ends the block if the engine has stopped it.
u64 ask(Block& b, const Call& call) {
  u64 result = 0;
  tell(b, call, result);
  if (b.is_stopped) _longjmp(b.scheduler, 1);
  return result;
}

void meet_block(Block& b, bool vote, bool orders) {
  b.at_barrier++, b.yes += vote, b.is_barrier_ordering = orders;
  park(b, AT_BARRIER, orders ? SETTLES : HOLDS);
}

}  // namespace

// The linker's name for the start of this module.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[];

// A block's shared memory is this module's thread-local storage.
inline int announce_shared_memory(dl_phdr_info* module, size_t, void*) {
  if (module->dlpi_addr != (size_t)__ehdr_start) return 0;
  for (const ElfW(Phdr)* segment = module->dlpi_phdr; segment < module->dlpi_phdr + module->dlpi_phnum; segment++) {
    if (segment->p_type == PT_TLS) announce(SHARED_MEMORY, (size_t)module->dlpi_tls_data, segment->p_memsz);
  }
  return 1;
}

// `from` is the address to which the hook returns.
inline void note(const void* at, size_t bytes, Mode mode, void* from) {
#ifdef ANYSHMEM_CHECKED
  // These lie among the shared memory, but are no part of it.
  auto is_in = [&](const auto& own) { return (size_t)at - (size_t)&own < sizeof own; };
  if (is_in(threadIdx) || is_in(blockIdx) || is_in(blockDim) || is_in(gridDim) || is_in(launch)) at = nullptr;
  // A module's constructors run outside any block.
  if (block && at) refuse_if_too_early({}, at);
  while (block && !launch->access(launch->host, at, bytes, mode, (char*)from - 1 - __ehdr_start)) yield(*block);
#else
  if (block && mode == FLAG_LOAD) poll();
#endif
}

namespace anyshmem::cpu {

__thread const Launch* launch;

void await_previous_kernel() { block->fibers[block->current].is_early = false; }

void refuse_if_too_early(Line at, const void* address) {
  if (block->fibers[block->current].is_early) ask(*block, {.kind = TOO_EARLY, .at = at, .src = address});
}

void add_wait(const Call& call) {
  Block& b = *block;
  refuse_if_too_early(call.at);
  if (b.waiting == b.room_for_waiters) {
    void* larger = realloc(b.waiters, (b.room_for_waiters = 2 * b.waiting + 8) * sizeof(Waiter));
    if (!larger) ask(b, {NO_MEMORY});
    b.waiters = (Waiter*)larger;
  }
  b.waiters[b.waiting++] = {call, 0, b.current, false};
}

u64 await_any() { return park(*block, WAITING, STEPS_OUT), block->fibers[block->current].wait_met; }

u64 perform(const Call& call) {
  Block& b = *block;
  Call part = call;
  refuse_if_too_early(call.at);
  if (call.kind == ARRIVE) part.kind = SYNC, part.value = ask(b, call);
  if (part.kind == WAIT || part.kind == SYNC) return add_wait(part), await_any(), b.fibers[b.current].found;
  for (; part.rows > 1; part.rows--) {
    ask(b, part);
    part.dst = (const char*)part.dst + part.dst_stride, part.src = (const char*)part.src + part.src_stride;
  }
  const u64 result = ask(b, part);
  if (call.kind == FETCHING_ATOMIC || call.kind == GET_VALUE || call.kind == TEST) poll();
  return result;
}

u64 perform_together(const Call& call, unsigned warp_size) {
  Block& b = *block;
  Together& together = b.together[warp_size ? b.current / warp_size : MOST_WARPS];
  const unsigned from_first = b.threads - (warp_size ? b.current / warp_size * warp_size : 0);
  const unsigned threads = warp_size && warp_size < from_first ? warp_size : from_first;
  auto meet = [&](bool orders) {
    if (warp_size) perform_in_warp({MEET, NAMED, call.at, warp_size, 0, ~0ull});
    else meet_block(b, false, orders);
  };
  refuse_if_too_early(call.at);
  if (together.joined++ == 0) together.call = call;
  else if (memcmp(&together.call, &call, sizeof call)) ask(b, {DIVERGED, call.at});
  // A workgroup of rocSHMEM's does not wait for its threads before it moves data.
  meet(call.at.rules != ROCSHMEM_RULES || call.kind > GET_NBI);
  // The first to go on makes the call for all.
  if (together.joined) {
    if (together.joined != threads) ask(b, {DIVERGED, call.at});
    together.joined = 0;
    together.result = perform(call);
  }
  return meet(true), together.result;
}

u64 perform_in_warp(const WarpCall& call) {
  Block& b = *block;
  b.fibers[b.current].in_warp = call, b.fibers[b.current].rounds = 0;
  b.in_warps++, b.warp_size = call.warp_size;
  park(b, IN_WARP, HOLDS);
  return b.fibers[b.current].found;
}

unsigned barrier(bool vote) { return meet_block(*block, vote, true), block->votes; }

void poll() {
  if (++block->polls % POLLS_PER_TURN == 0) yield(*block);
}

void end_thread() {
  refuse_if_too_early({});
  announce(SETTLES, block->current);
  block->fibers[block->current].state = ENDED;
  block->live--;
  _longjmp(block->scheduler, 1);
}

void* dynamic_shared_memory() { return anyshmem_dynamic_shared; }

static u64 begin(const void* at, size_t width, Mode mode, void* from) {
  poll();
  note(at, width, mode, from);
  return width == 4 ? __atomic_load_n((const unsigned*)at, __ATOMIC_RELAXED) : __atomic_load_n((const u64*)at, __ATOMIC_RELAXED);
}

u64 begin_update(void* at, size_t width, Mode mode) { return begin(at, width, mode, __builtin_return_address(0)); }
u64 load_flag(const void* at, size_t width) { return begin(at, width, FLAG_LOAD, __builtin_return_address(0)); }

void store_flag(void* at, size_t width, u64 value) {
  note(at, width, FLAG_STORE, __builtin_return_address(0));
  if (width == 4) __atomic_store_n((unsigned*)at, value, __ATOMIC_RELAXED);
  else __atomic_store_n((u64*)at, value, __ATOMIC_RELAXED);
}

bool try_update(void* at, size_t width, u64& old, u64 value) {
  u64 seen = old;
  old = width == 4 ? __sync_val_compare_and_swap((unsigned*)at, seen, value) : __sync_val_compare_and_swap((u64*)at, seen, value);
  return old == seen;
}

void fence_memory(unsigned bits) {
  if (bits & 3) __atomic_thread_fence(__ATOMIC_SEQ_CST);
  announce(FENCES, block->current, bits);
  poll();
}

}  // namespace anyshmem::cpu

void anyshmem::cpu::anyshmem_run(const Launch* given) {
  Block b{};
  launch = given, block = &b, gridDim = given->blocks, blockDim = given->threads;
  b.threads = blockDim.x * blockDim.y * blockDim.z;
  b.fibers = (Fiber*)calloc(b.threads, sizeof(Fiber));
  if (b.fibers) {
#ifdef ANYSHMEM_CHECKED
    dl_iterate_phdr(announce_shared_memory, nullptr);
#endif
    for (unsigned i = 0; i < b.threads; i++) b.fibers[i].index = unflatten(i, blockDim);
    for (u64 number; !b.is_stopped && given->next_block(given->host, &number);) {
      blockIdx = unflatten(number, gridDim);
      run_block(b);
    }
    for (unsigned i = 0; i < b.threads; i++) free(b.fibers[i].frames);
  } else {
    tell(b, NO_MEMORY);
  }
  free(b.fibers), free(b.waiters);
  block = nullptr;
}

// Makes an `extern __shared__` array of the source another name for the dynamic shared memory.
#define ANYSHMEM_ALIAS(number, name) \
  extern __thread char anyshmem_alias_##number[ANYSHMEM_SHARED_BYTES] asm(name) __attribute__((alias("anyshmem_dynamic_shared")));
