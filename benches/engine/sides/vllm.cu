// vLLM's custom all-reduce, as FlashInfer ships it. It reads registered memory, so an ordinary
// source is copied there first, as vLLM does.
#include <flashinfer/comm/vllm_custom_all_reduce.cuh>

#include "measure.cuh"

int main(int argc, char** argv) {
  constexpr size_t TABLE_BYTES = 8 << 20;
  constexpr bool HAS_FULL_NVLINK = true;
  Job job(argc, argv);
  Values values(job);
  Peers signals = job.mapped_zeros(sizeof(vllm::Signal) + MOST_BYTES);
  Peers sources = job.mapped_zeros(MOST_BYTES);
  bf16* registered = (bf16*)sources.of[job.rank];
  bf16* ordinary = (bf16*)job.zeros(MOST_BYTES);
  bf16* out = (bf16*)job.zeros(MOST_BYTES);
  vllm::CustomAllreduce rival((vllm::Signal**)signals.of, job.zeros(TABLE_BYTES), TABLE_BYTES,
                              job.rank, job.n_pes, HAS_FULL_NVLINK);
  job.barrier();
  rival.register_buffer(sources.of);

  // Each captured call takes the next entry of a table of the peers' pointers, to be filled later.
  auto fill_table = [&] {
    for (size_t call = 0; call < rival.graph_unreg_buffers_.size(); call++) {
      rival.register_buffer(sources.of);
    }
    rival.graph_unreg_buffers_.clear();
    REQUIRE_ZERO(cudaDeviceSynchronize());
  };
  std::vector<int> block_limits{vllm::kMaxBlocks};
  if (job.sms < vllm::kMaxBlocks) block_limits.push_back(job.sms);

  for (bf16* in : {ordinary, registered}) {
    const char* name = in == ordinary ? "ordinary" : "symmetric";
    if (!job.wants(name)) continue;
    for (Shape shape : job.shapes) {
      for (int blocks : block_limits) {
        auto call = [&] {
          if (in == ordinary) job.copy(registered, ordinary, shape.bytes());
          rival.allreduce(job.stream, registered, out, shape.count(), blocks);
        };
        measure_sum(job, values, name, shape, std::to_string(blocks) + " blocks", out, in,
                    Rounding::ONCE, call, fill_table);
      }
    }
  }
}
