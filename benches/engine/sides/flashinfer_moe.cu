// FlashInfer's one-sided exchange for mixtures of experts, which comes from TensorRT-LLM. The payloads are a
// token's row, its ids and its weights. The answers lie in mapped memory, and no expert runs between the halves.
#include <tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.h>

#include <algorithm>

#include "measure.cuh"

namespace rival = tensorrt_llm::kernels::moe_comm;

constexpr int EXPERTS = ALL_EXPERTS, TOP_K = EXPERTS_OF_A_TOKEN;
constexpr size_t IDS_BYTES = 2048 * TOP_K * sizeof(int);

// What the checks need of one PE.
struct Exchange {
  int rank, n_pes, tokens;
  bf16 *in, *out;
  int *ids, *weights, *slots;
  Peers rows, row_ids, row_weights, answers;

  // The row of `pe`'s buffers that holds this PE's token, or -1 if `pe` has none of its experts.
  __device__ long long place(int token, int pe) const {
    for (int choice = token * TOP_K; choice < (token + 1) * TOP_K; choice++) {
      if (ids[choice] / (EXPERTS / n_pes) == pe) return (long long)rank * tokens + slots[choice];
    }
    return -1;
  }
};

// A block checks a token's copies, and the sum of its answers.
__global__ void check_exchange(Exchange x, Inputs inputs, int* is_wrong) {
  const size_t token = blockIdx.x;
  for (int i = threadIdx.x; i < ROW_LENGTH; i += blockDim.x) {
    float sum = 0;
    for (int pe = 0; pe < x.n_pes; pe++) {
      const long long row = x.place(token, pe);
      if (row < 0) continue;
      kernels::expect(((bf16*)x.rows.of[pe])[row * ROW_LENGTH + i], x.in[token * ROW_LENGTH + i], 0, is_wrong);
      sum += float(inputs.element(pe, row * ROW_LENGTH + i));
      if (i >= TOP_K) continue;
      const size_t there = row * TOP_K + i, here = token * TOP_K + i;
      if (((int*)x.row_ids.of[pe])[there] != x.ids[here] || ((int*)x.row_weights.of[pe])[there] != x.weights[here]) *is_wrong = 1;
    }
    kernels::expect(x.out[token * ROW_LENGTH + i], sum, fabsf(sum) / 256, is_wrong);
  }
}

// The same draws as `routing` in experts.py, so that both sides move the same bytes.
std::vector<int> routing(int rank, int tokens) {
  std::vector<int> ids;
  for (unsigned long long state = rank + 1; ids.size() < size_t(tokens) * TOP_K;) {
    state = state * 6364136223846793005ull + 1442695040888963407ull;
    const int id = (state >> 33) % EXPERTS;
    if (std::find(ids.begin() + ids.size() / TOP_K * TOP_K, ids.end(), id) == ids.end()) ids.push_back(id);
  }
  return ids;
}

int main(int argc, char** argv) {
  Job job(argc, argv);
  Values values(job);
  const int n = job.n_pes, me = job.rank;
  auto words = [&](size_t bytes) { return (int*)job.zeros(bytes); };
  Exchange x{me, n, 0, (bf16*)job.zeros(MOST_BYTES), (bf16*)job.zeros(MOST_BYTES), words(IDS_BYTES), words(IDS_BYTES), words(IDS_BYTES),
             job.mapped_zeros(n * MOST_BYTES), job.mapped_zeros(n * IDS_BYTES), job.mapped_zeros(n * IDS_BYTES), job.mapped_zeros(n * MOST_BYTES)};
  const Peers counts = job.mapped_zeros(4096), flags = job.mapped_zeros(4096);

  rival::MoeA2ADispatchParams dispatch{};
  rival::MoeA2ACombineParams combine{};
  dispatch.ep_size = combine.ep_size = n, dispatch.ep_rank = combine.ep_rank = me;
  dispatch.top_k = combine.top_k = TOP_K, dispatch.stream = combine.stream = job.stream;
  dispatch.timeout_cycles = combine.timeout_cycles = 8'000'000'000;
  dispatch.flag_val = combine.flag_val = (unsigned*)words(4);
  dispatch.topk_target_ranks = words(IDS_BYTES), combine.topk_target_ranks = dispatch.topk_target_ranks;
  dispatch.topk_target_indices = x.slots, combine.topk_target_indices = x.slots;
  dispatch.num_experts = EXPERTS, dispatch.token_selected_experts = x.ids;
  dispatch.local_token_counter = words(4), dispatch.send_counters = words(4 * n);
  dispatch.num_payloads = 3;
  dispatch.payloads[0] = {x.in, 2, ROW_LENGTH}, dispatch.payloads[1] = {x.ids, 4, TOP_K}, dispatch.payloads[2] = {x.weights, 4, TOP_K};
  combine.output_data = x.out, combine.elements_per_token = ROW_LENGTH, combine.dtype = tensorrt_llm::DataType::kBF16;
  combine.source_stride_per_token = combine.workspace_stride_per_token = ROW_BYTES;
  combine.wire_bytes_per_token = combine.reduce_stride_per_token = ROW_BYTES;
  combine.source_payload = x.answers.of[me], combine.recv_counters = (int*)counts.of[me];
  for (int pe = 0; pe < n; pe++) {
    void** inboxes = dispatch.recv_buffers[pe];
    inboxes[0] = x.rows.of[pe], inboxes[1] = x.row_ids.of[pe], inboxes[2] = x.row_weights.of[pe];
    dispatch.recv_counters[pe] = (int*)counts.of[pe];
    combine.combine_input_buffers[pe] = (uint8_t*)x.answers.of[pe];
    // It waits for equality, so the two halves need flags of their own.
    dispatch.completion_flags[pe] = (unsigned*)flags.of[pe];
    combine.completion_flags[pe] = (unsigned*)flags.of[pe] + 64;
  }

  auto call = [&] {
    rival::moe_a2a_prepare_dispatch_launch(dispatch), rival::moe_a2a_dispatch_launch(dispatch);
    rival::moe_a2a_prepare_combine_launch(combine), rival::moe_a2a_combine_launch(combine);
  };
  for (Shape shape : job.shapes) {
    const std::vector<int> ids = routing(me, x.tokens = shape.rows);
    job.copy(x.ids, ids.data(), ids.size() * sizeof(int));
    dispatch.local_num_tokens = dispatch.max_tokens_per_rank = combine.local_num_tokens = combine.max_tokens_per_rank = shape.rows;
    auto prepare = [&] {
      values.fill(x.in, shape.count(), MOST_PES + me);
      values.fill(x.weights, 2 * ids.size(), MOST_PES + me);
      values.fill(x.answers.of[me], n * shape.count(), me);
      values.poison(x.out, shape);
      values.poison(x.rows.of[me], {n * shape.rows});
    };
    auto is_right = [&](int) { return values.passes(check_exchange, shape.rows, x); };
    for (bool overlaps : {true, false}) {
      dispatch.enable_pdl = combine.enable_pdl = overlaps;
      measure(job, values, "moe", shape, overlaps ? "overlapping launches" : "plain launches", {call, prepare, is_right});
    }
  }
}
