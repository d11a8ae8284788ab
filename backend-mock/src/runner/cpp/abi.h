// What a kernel, the runtime and the Rust side pass to each other. The structs mirror those of abi.rs.
#pragma once

typedef __SIZE_TYPE__ size_t;

namespace anyshmem::cpu {

typedef unsigned long long u64;

enum Kind : unsigned {
  PUT, PUT_NBI, PUT_VALUE, GET, GET_NBI, GET_VALUE, SIGNAL, ATOMIC, FETCHING_ATOMIC, FENCE, QUIET,
  ARRIVE, TEST, WAIT, SYNC, PAUSE, DIVERGED, WARP_DIVERGED, TRAP, NO_MEMORY, FAIL, READY_SIGNAL, TOO_EARLY
};

// A flag's accesses are volatile or relaxed.
enum Mode : unsigned char { LOAD, STORE, DEVICE_ATOMIC, SYSTEM_ATOMIC, FLAG_LOAD, FLAG_STORE };

// What a checked module says of its threads. abi.rs explains each.
enum Event : unsigned char { SHARED_MEMORY, HOLDS, STEPS_OUT, SETTLES, BLOCK_MEETS, WARP_MEETS, FENCES };

// A fence has one of the first three, and any of the others.
enum FenceBits : unsigned { FOR_BLOCK, FOR_DEVICE, FOR_SYSTEM, ACQUIRES = 4, RELEASES = 8 };

// Whose name a call was made by.
enum Rules : unsigned { OUR_RULES, NVSHMEM_RULES, ROCSHMEM_RULES };

// `file` is how far its name lies from `anyshmem_run`.
struct Line { int number, file; Rules rules; };

// It has no padding, so that two can be compared as bytes.
struct Call {
  Kind kind;
  Line at;
  // Or a team, or whom a wait is for.
  int pe;
  // A SignalOp, an AtomicOp or a Cmp.
  unsigned short op, is_signed;
  const void *dst, *src;
  size_t bytes, rows, dst_stride, src_stride;
  // A put has a signal if this has a width.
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

enum WarpOp : unsigned char { BALLOT, MATCH, SHUFFLE, MEET };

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

struct Team {
  unsigned handle;
  int rank, size;
  const size_t* members;
};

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
  bool (*call)(void* host, unsigned thread, const Call* call, u64* result);
  bool (*wait)(void* host, Waiter* waiters, size_t count, bool is_idle);
  bool (*access)(void* host, const void* at, size_t bytes, Mode mode, size_t code);
  void (*event)(void* host, Event event, u64 subject, u64 detail);
  void (*invoke)(void* const* arguments);
  void* const* arguments;
  // Each PE's heap, or zero.
  const size_t* bases;
  // The built-in ones, and those among the arguments.
  const Team* teams;
  Index blocks, threads;
  int rank, n_pes, n_teams;
  bool is_early;
};

extern "C" __attribute__((visibility("default"))) void anyshmem_run(const Launch* launch);

#pragma GCC visibility push(hidden)
extern __thread const Launch* launch;

// By one thread.
u64 perform(const Call& call);
// By all the threads of a block, or with a `warp_size` by those of a warp. They meet before and after.
u64 perform_together(const Call& call, unsigned warp_size);
// Makes the thread's next `await_any` wait for this too. That gives the `expected` of one that is met.
void add_wait(const Call& call);
u64 await_any();
u64 perform_in_warp(const WarpCall& call);
// Gives how many threads voted yes.
unsigned barrier(bool vote);
// Lets the other threads run now and then, in case this one is spinning.
void poll();
[[noreturn]] void end_thread();
void* dynamic_shared_memory();
void await_previous_kernel();
// Stops the block if its thread has yet to make that call, and is about to touch global memory at `address`, or with none to do anything.
void refuse_if_too_early(Line at, const void* address = nullptr);

// The two halves of CUDA's own atomics.
u64 begin_update(void* at, size_t width, Mode mode);
bool try_update(void* at, size_t width, u64& old, u64 value);
u64 load_flag(const void* at, size_t width);
void store_flag(void* at, size_t width, u64 value);
void fence_memory(unsigned bits);
#pragma GCC visibility pop

}  // namespace anyshmem::cpu
