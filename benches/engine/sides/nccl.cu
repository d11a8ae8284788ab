// NCCL's all-reduce, on ordinary memory or, for the symmetric case, on registered windows.
// The environment sets the number of thread blocks, which is fixed when NCCL starts.
#include <nccl.h>

#include "measure.cuh"

void* make_window(ncclComm_t comm) {
  void* memory;
  ncclWindow_t window;
  REQUIRE_ZERO(ncclMemAlloc(&memory, MOST_BYTES));
  REQUIRE_ZERO(ncclCommWindowRegister(comm, memory, MOST_BYTES, &window, NCCL_WIN_COLL_SYMMETRIC));
  // Where NCCL has no symmetric memory, it succeeds without making one.
  REQUIRE_ZERO(window == nullptr);
  return memory;
}

int main(int argc, char** argv) {
  Job job(argc, argv);
  Values values(job);
  ncclUniqueId id{};
  ncclComm_t comm;
  if (job.rank == 0) REQUIRE_ZERO(ncclGetUniqueId(&id));
  id = job.all_gather(id)[0];
  REQUIRE_ZERO(ncclCommInitRank(&comm, job.n_pes, id, job.rank));

  bool has_windows = job.wants("symmetric");
  void* in = has_windows ? make_window(comm) : job.zeros(MOST_BYTES);
  void* out = has_windows ? make_window(comm) : job.zeros(MOST_BYTES);
  // The empty name is NCCL's own choice. Its model assumes links, so each kernel is forced too.
  using Names = std::vector<std::string>;
  Names kernels = has_windows ? Names{"", "SYMK_AGxLL_R", "SYMK_RSxLD_AGxST"}
                              : Names{"", "RING_LL", "RING_LL128", "RING_SIMPLE", "TREE_LL"};

  for (Shape shape : job.shapes) {
    for (const std::string& kernel : kernels) {
      bool is_low_latency = kernel.find("LL") != kernel.npos && kernel != "RING_LL128";
      if (is_low_latency && shape.bytes() > (2 << 20)) continue;
      ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
      config.algSelection = kernel.c_str();
      auto reduce = [&] {
        return ncclAllReduceConfig(in, out, shape.count(), ncclBfloat16, ncclSum, comm, job.stream,
                                   &config);
      };
      // NCCL declines a kernel that cannot run this call.
      if (!kernel.empty() && reduce() != ncclSuccess) continue;
      measure_sum(job, values, has_windows ? "symmetric" : "ordinary", shape,
                  kernel.empty() ? "its own choice" : kernel, out, in, Rounding::AT_EVERY_HOP,
                  [&] { REQUIRE_ZERO(reduce()); });
    }
  }
  REQUIRE_ZERO(ncclCommDestroy(comm));
}
