// Runs a kernel on the CPU: its blocks one after another unless they cooperate, and a block's threads as fibers that take
// turns at barriers and while they poll. A thread that never waits needs no fiber of its own.
#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <chrono>
#include <memory>
#include <thread>
#include <vector>

#include "device.hpp"
#include "stand_in.hpp"

namespace stand_in {
namespace {

constexpr size_t STACK = 64 << 10;

// swapcontext makes a system call, so it serves only for a fiber's first start.
using Context = void* [5];

struct Fiber {
  Context context, end;
  void* stack = mmap(nullptr, STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  bool is_new = true, is_busy = false;
  unsigned thread = 0, polls = 0;
  ~Fiber() { munmap(stack, STACK); }
};

struct Block {
  const Entry* kernel;
  void* const* arguments;
  Place place;
  unsigned threads, started, finished, arrived, barriers;
  int votes, outcome;
  Context scheduler;
  Fiber* current;
  std::vector<std::unique_ptr<Fiber>> fibers;

  void open_barrier_if_full() {
    if (arrived == 0 || arrived + finished < threads) return;
    outcome = votes, votes = 0, arrived = 0, barriers++;
  }
};

thread_local Block block;

[[noreturn]] __attribute__((noinline)) void jump(Context to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) void yield() {
  if (!__builtin_setjmp(block.current->context)) jump(block.scheduler);
}

Index index_in(Index size, unsigned index) { return {index % size.x, index / size.x % size.y, index / size.x / size.y}; }

__attribute__((noinline)) void run_thread() {
  if (!__builtin_setjmp(block.current->end)) block.kernel->run(block.arguments);
}

void serve() {
  for (Fiber* self = block.current;; yield()) {
    for (self->is_busy = true; block.started < block.threads;) {
      block.place.thread = index_in(block.place.threads, self->thread = block.started++);
      self->polls = 0;
      run_thread();
      block.finished++;
      block.open_barrier_if_full();
    }
    self->is_busy = false;
  }
}

__attribute__((noinline)) void start(Fiber& fiber) {
  ucontext_t first;
  getcontext(&first);
  first.uc_stack = {fiber.stack, 0, STACK};
  makecontext(&first, serve, 0);
  fiber.is_new = false;
  setcontext(&first);
}

__attribute__((noinline)) void resume(Fiber& fiber) {
  block.current = &fiber, block.place.thread = index_in(block.place.threads, fiber.thread);
  if (__builtin_setjmp(block.scheduler)) return;
  if (fiber.is_new) start(fiber);
  jump(fiber.context);
}

void run_block() {
  Block& b = block;
  b.started = b.finished = b.arrived = b.votes = 0;
  size_t used = 0;
  for (; b.started < b.threads; used++) {
    if (used == b.fibers.size()) b.fibers.push_back(std::make_unique<Fiber>());
    resume(*b.fibers[used]);
  }
  for (unsigned rounds = 0; b.finished < b.threads; rounds++) {
    if (rounds > 4) relax(rounds);
    for (size_t i = 0; i < used; i++) {
      if (b.fibers[i]->is_busy) resume(*b.fibers[i]);
    }
  }
}

}  // namespace

void run_kernel(const Entry& kernel, void* const* arguments, Index blocks, Index threads, bool is_cooperative) {
  static const bool traces = setting("STAND_IN_TRACE_KERNELS", 0);
  if (Dl_info symbol; traces && dladdr(&kernel, &symbol)) fprintf(stderr, "PE %ld runs %s\n", setting("ANYSHMEM_RANK", 0), symbol.dli_sname);
  auto run = [&](unsigned index) {
    block.kernel = &kernel, block.arguments = arguments, block.threads = threads.x * threads.y * threads.z;
    block.place = {{}, index_in(blocks, index), threads, blocks};
    run_block();
  };
  static const bool runs_all_at_once = setting("STAND_IN_RESIDENT_BLOCKS", 0);
  std::vector<std::thread> others;
  for (unsigned index = 0; index < blocks.x * blocks.y * blocks.z; index++) {
    if (is_cooperative || (runs_all_at_once && blocks.x > 1)) others.emplace_back(run, index);
    else run(index);
  }
  for (std::thread& other : others) other.join();
}

void end_thread() { jump(block.current->end); }

Place place() { return block.place; }

const void* launch() { return block.arguments; }

void poll() {
  if (++block.current->polls % 32 == 0) yield();
}

int barrier(int vote) {
  Block& b = block;
  unsigned entered = b.barriers;
  b.votes += vote != 0, b.arrived++;
  b.open_barrier_if_full();
  while (b.barriers == entered) yield();
  return b.outcome;
}

// It counts at 100 MHz, as on an MI300X.
unsigned long long clock() { return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(10); }

}  // namespace stand_in
