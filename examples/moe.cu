#include <anyshmem.cuh>
using namespace anyshmem;

// Mirrors `Shape` in moe.rs.
struct Shape { size_t tokens, hidden, experts, top_k; };

// Expert `e` lives on PE `e % n_pes()`. There it has an inbox for each sender, with room for all its tokens.
// A choice is one token's pick of one expert, and `routes` holds the expert of each.
//
// Every inbox is signalled and answered in every round, even an empty one. So no PE gets a round ahead.
// Blocks wait for what other blocks send, so the launch is cooperative.
extern "C" __global__ void dispatch(Shape shape, const bf16* tokens, const uint32_t* routes, bf16* inboxes,
                                    uint32_t* choices, uint64_t* filled, bf16* answers, uint64_t* answered) {
  size_t me = my_pe(), n = n_pes(), hidden = shape.hidden;

  for (size_t expert = blockIdx.x; expert < shape.experts; expert += gridDim.x) {
    size_t inbox = expert / n * n + me, count = 0;
    int owner = expert % n;
    for (uint32_t choice = 0; choice < shape.tokens * shape.top_k; choice++) {
      if (routes[choice] != expert) continue;
      size_t slot = inbox * shape.tokens + count++;
      put_block(inboxes + slot * hidden, tokens + choice / shape.top_k * hidden, hidden, owner);
      if (threadIdx.x == 0) put_value(&choices[slot], choice, owner);
    }
    fence_block();
    if (threadIdx.x == 0) signal_set(&filled[inbox], count + 1, owner);
  }

  for (size_t inbox = blockIdx.x; inbox / n * n + me < shape.experts; inbox += gridDim.x) {
    size_t expert = inbox / n * n + me, count = wait_until_block(&filled[inbox], Cmp::Ne, 0) - 1;
    int sender = inbox % n;
    for (size_t slot = inbox * shape.tokens; slot < inbox * shape.tokens + count; slot++) {
      bf16* token = inboxes + slot * hidden;
      // A real expert is a small network. This one only scales.
      for (size_t i = threadIdx.x; i < hidden; i += blockDim.x) token[i] = bf16(token[i] * (float)(expert + 1));
      put_block(answers + choices[slot] * hidden, token, hidden, sender);
    }
    fence_block();
    if (threadIdx.x == 0) {
      // Unlike a signal_set, a swap has landed on return, so the next round finds the inbox clear.
      atomic_swap(&filled[inbox], 0, me);
      signal_add(answered, 1, sender);
    }
  }
}

// One block for each token sums its experts' answers.
extern "C" __global__ void combine(Shape shape, bf16* output, const bf16* answers, const float* weights) {
  size_t first = blockIdx.x * shape.top_k;
  for (size_t i = threadIdx.x; i < shape.hidden; i += blockDim.x) {
    float sum = 0;
    for (size_t choice = first; choice < first + shape.top_k; choice++) {
      sum += weights[choice] * answers[choice * shape.hidden + i];
    }
    output[blockIdx.x * shape.hidden + i] = bf16(sum);
  }
}
