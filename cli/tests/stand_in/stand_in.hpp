// What the stand-ins share. They take their behaviour from the environment.
#pragma once

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <functional>

typedef struct ihipStream_t* hipStream_t;

inline long setting(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

inline void stick_if(const char* variable) {
  while (setting(variable, 0)) pause();
}

[[noreturn]] inline void die(const char* why) {
  fprintf(stderr, "stand-in: %s\n", why);
  abort();
}

// Call after each failed poll. There are far more pollers than cores, and one that only yielded
// would wait out a busy neighbour's whole time slice.
inline void relax(unsigned polls) {
  if (polls >= 4) usleep(polls < 64 ? 1 : polls < 2048 ? 100 : 2000);
}

inline size_t device_memory() { return setting("STAND_IN_MEMORY", 16l << 30); }

// Queues a kernel of one block. Like a launch by <<<>>>, it leaves any failure for hipGetLastError.
void launch_unchecked(hipStream_t stream, int threads, std::function<void()> kernel);

// Whether the caller, which is a kernel, is the first thread of its block.
unsigned thread_in_block();

extern "C" int hipGetDeviceCount(int* count);
extern "C" int hipGetDevice(int* device);
extern "C" int hipFree(void* address);
