// What a kernel, the runtime and the Rust side pass to each other. The structs mirror those of abi.rs.
#pragma once

typedef __SIZE_TYPE__ size_t;

namespace anyshmem::cpu {

typedef unsigned long long u64;

enum Kind : unsigned {
  PUT, PUT_SIGNAL, PUT_VALUE, GET, GET_NBI, GET_VALUE, SIGNAL, ATOMIC, FETCHING_ATOMIC,
  FENCE, QUIET, SYNC, WAIT, PAUSE, DIVERGED, TRAP, NO_MEMORY
};

enum Mode : unsigned { LOAD, STORE, DEVICE_ATOMIC };

struct Call {
  Kind kind;
  int line, pe;
  // A SignalOp, an AtomicOp or a Cmp.
  unsigned op;
  const void *dst, *src;
  size_t bytes;
  const void* word;
  size_t width;
  u64 value, expected;
};

struct Waiter {
  Call call;
  u64 found;
  unsigned thread;
  bool is_met;
};

struct Index { unsigned x, y, z; };

struct Entry {
  void (*invoke)(void* const* arguments);
  size_t parameters;
  const size_t* sizes;
};

// A callback that gives false ends the launch, but for `access`, which then wants to be asked again
// after a pause.
struct Launch {
  void* host;
  bool (*next_block)(void* host, u64* block);
  bool (*call)(void* host, const Call* call, u64* result);
  bool (*wait)(void* host, Waiter* waiters, size_t count, bool is_idle);
  bool (*access)(void* host, const void* at, size_t bytes, Mode mode, size_t code);
  void (*invoke)(void* const* arguments);
  void* const* arguments;
  // Each PE's heap, or zero.
  const size_t* bases;
  Index blocks, threads;
  int rank, n_pes;
};

#pragma GCC visibility push(hidden)
extern __thread const Launch* launch;

// By one thread.
u64 perform(const Call& call);
// By all the threads of a block. The last to come performs it, and `shared_result` then has its result.
void perform_together(const Call& call);
u64 shared_result();
// Gives how many threads voted yes.
unsigned barrier(bool vote);
// Lets the other threads run now and then, in case this one is spinning.
void poll();
// Lets them run now, for a thread that waits for one of its own block.
void give_way();
[[noreturn]] void end_thread();
void* dynamic_shared_memory();

// The two halves of CUDA's own atomics.
u64 begin_update(void* at, size_t width);
bool try_update(void* at, size_t width, u64& old, u64 value);
void fence_memory();
#pragma GCC visibility pop

}  // namespace anyshmem::cpu
