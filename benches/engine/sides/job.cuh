// One PE of a rival's job: its arguments, a barrier between the hosts, and memory that peers map.
//
//   anyshmem run -n N -- PROGRAM BARRIER_FILE CASE,... ROWS:CALLS,...
//
// The build defines the constants of cases.py. job.py is the same for the sides in Python.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

using bf16 = __nv_bfloat16;

constexpr int MOST_PES = 8;
constexpr size_t ROW_BYTES = ROW_LENGTH * sizeof(bf16);
constexpr size_t MOST_BYTES = 2048 * ROW_BYTES;

// The rivals' kernels have no deadline, so an alarm ends a PE that is stuck.
constexpr unsigned START_SECONDS = 20, MEASURE_SECONDS = 8;

#define REQUIRE_ZERO(call)                                                            \
  do {                                                                                \
    if (long long status = (long long)(call)) {                                       \
      fprintf(stderr, "%s:%d: %s gave %lld\n", __FILE_NAME__, __LINE__, #call, status); \
      _exit(1);                                                                       \
    }                                                                                 \
  } while (0)

struct Shape {
  int rows;
  int calls;  // in one graph

  size_t count() const { return size_t(rows) * ROW_LENGTH; }
  size_t bytes() const { return rows * ROW_BYTES; }
};

// One allocation of each PE, as this PE addresses them.
struct Peers {
  void* of[MOST_PES];
};

class Job {
 public:
  int rank, n_pes;
  int sms;  // under MPS, this PE's share
  cudaStream_t stream;
  std::vector<Shape> shapes;

  Job(int argc, char** argv) {
    const char *rank_text = getenv("ANYSHMEM_RANK"), *size_text = getenv("ANYSHMEM_N_PES");
    if (argc != 4 || !rank_text || !size_text) {
      fprintf(stderr, "this program is for `benches/compare.py engine` to run\n");
      exit(2);
    }
    alarm(START_SECONDS);
    setvbuf(stdout, nullptr, _IOLBF, 0);
    rank = atoi(rank_text);
    n_pes = atoi(size_text);
    cases_ = std::string(",") + argv[2] + ",";
    for (char* word = strtok(argv[3], ","); word; word = strtok(nullptr, ",")) {
      Shape& shape = shapes.emplace_back();
      REQUIRE_ZERO(sscanf(word, "%d:%d", &shape.rows, &shape.calls) != 2);
    }

    int file = open(argv[1], O_RDWR | O_CREAT, 0600);
    REQUIRE_ZERO(file < 0 || ftruncate(file, sizeof(Page)));
    page_ = (Page*)mmap(nullptr, sizeof(Page), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    REQUIRE_ZERO(page_ == MAP_FAILED);

    REQUIRE_ZERO(cudaFree(nullptr));
    REQUIRE_ZERO(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    REQUIRE_ZERO(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0));
  }

  bool wants(const std::string& name) const {
    return cases_.find("," + name + ",") != std::string::npos;
  }

  // Returns once every PE's stream is idle.
  void barrier() {
    REQUIRE_ZERO(cudaStreamSynchronize(stream));
    REQUIRE_ZERO(cudaGetLastError());
    arrivals_ += n_pes;
    page_->arrivals++;
    while (page_->arrivals < arrivals_) {
    }
  }

  template <class T>
  std::vector<T> all_gather(const T& mine) {
    static_assert(sizeof(T) <= sizeof page_->slots[0]);
    std::vector<T> all(n_pes);
    memcpy(page_->slots[rank], &mine, sizeof(T));
    barrier();
    for (int pe = 0; pe < n_pes; pe++) memcpy(&all[pe], page_->slots[pe], sizeof(T));
    barrier();
    return all;
  }

  void* zeros(size_t bytes) {
    void* memory;
    REQUIRE_ZERO(cudaMalloc(&memory, bytes));
    REQUIRE_ZERO(cudaMemsetAsync(memory, 0, bytes, stream));
    return memory;
  }

  Peers mapped_zeros(size_t bytes) {
    Peers peers{};
    cudaIpcMemHandle_t mine;
    peers.of[rank] = zeros(bytes);
    REQUIRE_ZERO(cudaIpcGetMemHandle(&mine, peers.of[rank]));
    auto handles = all_gather(mine);
    for (int pe = 0; pe < n_pes; pe++) {
      if (pe == rank) continue;
      REQUIRE_ZERO(cudaIpcOpenMemHandle(&peers.of[pe], handles[pe], cudaIpcMemLazyEnablePeerAccess));
    }
    return peers;
  }

  void copy(void* to, const void* from, size_t bytes) {
    REQUIRE_ZERO(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
  }

  void* upload(const void* from, size_t bytes) {
    void* memory = zeros(bytes);
    copy(memory, from, bytes);
    return memory;
  }

 private:
  struct Page {
    std::atomic<unsigned> arrivals;
    char slots[MOST_PES][128];
  };

  Page* page_;
  unsigned arrivals_ = 0;
  std::string cases_;
};
