// Runs blocks on the calling thread of the system, one after the other. The tests' stand-in for HIP uses it too.
//
// A block's threads are fibers that take turns on one stretch of the stack: one that must wait has its
// frames copied aside. Those are a few hundred bytes, whereas a guarded stack for each of 100,000 threads
// would exhaust the process's mappings. As on a GPU, no thread can use a pointer to another's locals.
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

enum State : unsigned char { NEW, READY, AT_BARRIER, WAITING, ENDED };

struct Fiber {
  State state;
  Index index;
  char* frames;
  size_t size, capacity;
  u64 found;
  jmp_buf resume;
};

struct Block {
  Fiber* fibers;
  Waiter* waiters;
  unsigned threads, current, live, at_barrier, waiting, yes, votes, polls;
  bool has_yielded, is_stopped;
  // The `_block` call that `joined` threads have made so far.
  Call together;
  unsigned joined;
  u64 result;
  // Where the fibers' frames end.
  char* top;
  jmp_buf scheduler;
};

__thread Block* block;

void tell(Block& b, const Call& call, u64& result) {
  b.is_stopped = b.is_stopped || !launch->call(launch->host, &call, &result);
}

void tell(Block& b, Kind kind, int line) {
  u64 unused;
  tell(b, Call{kind, line}, unused);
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
  else tell(b, NO_MEMORY, 0);
  _longjmp(b.scheduler, 1);
}

NOINLINE void park(Block& b, State state) {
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
  if (b.joined) return tell(b, DIVERGED, b.together.line);
  b.votes = b.yes;
  b.at_barrier = b.yes = 0;
  for (unsigned i = 0; i < b.threads; i++) {
    if (b.fibers[i].state == AT_BARRIER) b.fibers[i].state = READY;
  }
}

void serve_waiters(Block& b) {
  b.is_stopped = !launch->wait(launch->host, b.waiters, b.waiting, !b.has_yielded);
  unsigned kept = 0;
  for (unsigned i = 0; i < b.waiting; i++) {
    Fiber& fiber = b.fibers[b.waiters[i].thread];
    if (b.waiters[i].is_met) fiber.state = READY, fiber.found = b.waiters[i].found;
    else b.waiters[kept++] = b.waiters[i];
  }
  b.waiting = kept;
}

void run_block(Block& b) {
  for (unsigned i = 0; i < b.threads; i++) b.fibers[i].state = NEW;
  for (b.live = b.threads; b.live && !b.is_stopped;) {
    b.has_yielded = false;
    run_round(b);
    if (b.has_yielded) tell(b, PAUSE, 0);
    if (b.is_stopped) return;
    if (b.at_barrier == b.live) open_barrier(b);
    else if (b.waiting) serve_waiters(b);
  }
}

Index unflatten(u64 at, Index size) {
  return {unsigned(at % size.x), unsigned(at / size.x % size.y), unsigned(at / size.x / size.y)};
}

void yield(Block& b) {
  b.has_yielded = true;
  park(b, READY);
}

}  // namespace

// The linker's name for the start of this module.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[];

// `from` is the address to which the hook returns.
inline void note(const void* at, size_t bytes, Mode mode, void* from) {
#ifdef ANYSHMEM_CHECKED
  // A module's constructors run outside any block.
  while (block && !launch->access(launch->host, at, bytes, mode, (char*)from - 1 - __ehdr_start)) yield(*block);
#endif
}

namespace anyshmem::cpu {

__thread const Launch* launch;

u64 perform(const Call& call) {
  Block& b = *block;
  if (call.kind == WAIT) {
    b.waiters[b.waiting++] = {call, 0, b.current, false};
    park(b, WAITING);
    return b.fibers[b.current].found;
  }
  u64 result = 0;
  tell(b, call, result);
  if (b.is_stopped) _longjmp(b.scheduler, 1);
  if (call.kind == FETCHING_ATOMIC || call.kind == GET_VALUE) poll();
  return result;
}

void perform_together(const Call& call) {
  Block& b = *block;
  if (b.joined++ == 0) b.together = call;
  else if (memcmp(&b.together, &call, sizeof call)) perform({DIVERGED, call.line});
  if (b.joined < b.threads) return;
  b.joined = 0;
  b.result = perform(call);
}

u64 shared_result() { return block->result; }

unsigned barrier(bool vote) {
  Block& b = *block;
  b.at_barrier++, b.yes += vote;
  park(b, AT_BARRIER);
  return b.votes;
}

void poll() {
  if (++block->polls % POLLS_PER_TURN == 0) yield(*block);
}

void give_way() { park(*block, READY); }

void end_thread() {
  block->fibers[block->current].state = ENDED;
  block->live--;
  _longjmp(block->scheduler, 1);
}

void* dynamic_shared_memory() { return anyshmem_dynamic_shared; }

u64 begin_update(void* at, size_t width) {
  poll();
  note(at, width, DEVICE_ATOMIC, __builtin_return_address(0));
  return width == 4 ? __atomic_load_n((unsigned*)at, __ATOMIC_RELAXED) : __atomic_load_n((u64*)at, __ATOMIC_RELAXED);
}

bool try_update(void* at, size_t width, u64& old, u64 value) {
  u64 seen = old;
  old = width == 4 ? __sync_val_compare_and_swap((unsigned*)at, seen, value) : __sync_val_compare_and_swap((u64*)at, seen, value);
  return old == seen;
}

void fence_memory() {
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
  poll();
}

}  // namespace anyshmem::cpu

extern "C" __attribute__((visibility("default"))) void anyshmem_run(const Launch* given) {
  Block b{};
  launch = given, block = &b, gridDim = given->blocks, blockDim = given->threads;
  b.threads = blockDim.x * blockDim.y * blockDim.z;
  b.fibers = (Fiber*)calloc(b.threads, sizeof(Fiber));
  b.waiters = (Waiter*)malloc(b.threads * sizeof(Waiter));
  if (b.fibers && b.waiters) {
    for (unsigned i = 0; i < b.threads; i++) b.fibers[i].index = unflatten(i, blockDim);
    for (u64 number; !b.is_stopped && given->next_block(given->host, &number);) {
      blockIdx = unflatten(number, gridDim);
      run_block(b);
    }
    for (unsigned i = 0; i < b.threads; i++) free(b.fibers[i].frames);
  } else {
    tell(b, NO_MEMORY, 0);
  }
  free(b.fibers), free(b.waiters);
  block = nullptr;
}

// Makes an `extern __shared__` array of the source another name for the dynamic shared memory.
#define ANYSHMEM_ALIAS(number, name) \
  extern __thread char anyshmem_alias_##number[ANYSHMEM_SHARED_BYTES] asm(name) __attribute__((alias("anyshmem_dynamic_shared")));
