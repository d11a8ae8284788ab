// What a kernel, the runtime and the Rust side pass to each other. The structs mirror those of abi.rs.
#pragma once

typedef __SIZE_TYPE__ size_t;

namespace anyshmem::cpu {

typedef unsigned long long u64;

enum Kind : unsigned {
  PUT, PUT_SIGNAL, PUT_VALUE, GET, GET_NBI, GET_VALUE, SIGNAL, ATOMIC, FETCHING_ATOMIC,
  FENCE, QUIET, SYNC, WAIT, PAUSE, DIVERGED, WARP_DIVERGED, TRAP, NO_MEMORY
};

enum Mode : unsigned { LOAD, STORE, DEVICE_ATOMIC };

// `file` is how far its name lies from `anyshmem_run`.
struct Line { int number, file; };

// It has no padding, so that two can be compared as bytes.
struct Call {
  Kind kind;
  Line at;
  int pe;
  // A SignalOp, an AtomicOp or a Cmp.
  u64 op;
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

enum WarpOp : unsigned char { BALLOT, MATCH, SHUFFLE };

// Which lanes take part in a call: those of its mask; those that are at it once no other can go on; or
// those that come to it soon.
enum Gathering : unsigned char { NAMED, CONVERGED, PRESENT };

struct WarpCall {
  WarpOp op;
  Gathering gathering;
  Line at;
  unsigned warp_size, source;
  u64 mask, value;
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

extern "C" __attribute__((visibility("default"))) void anyshmem_run(const Launch* launch);

#pragma GCC visibility push(hidden)
extern __thread const Launch* launch;

// By one thread.
u64 perform(const Call& call);
// By all the threads of a block. The last to come performs it, and `shared_result` then has its result.
void perform_together(const Call& call);
u64 shared_result();
u64 perform_in_warp(const WarpCall& call);
// Gives how many threads voted yes.
unsigned barrier(bool vote);
// Lets the other threads run now and then, in case this one is spinning.
void poll();
[[noreturn]] void end_thread();
void* dynamic_shared_memory();

// The two halves of CUDA's own atomics.
u64 begin_update(void* at, size_t width);
bool try_update(void* at, size_t width, u64& old, u64 value);
void fence_memory();
#pragma GCC visibility pop

}  // namespace anyshmem::cpu
