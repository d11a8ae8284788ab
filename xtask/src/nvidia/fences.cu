// A kernel for each call of the device header whose fences are audited.
#include <anyshmem.cuh>
using namespace anyshmem;

#define PROBE(name) extern "C" __global__ void name(uint64_t* words, int pe)

PROBE(signals) { words[1] = 1, signal_add(words, 1, pe); }
PROBE(puts_and_signals) { put_signal_block(words + 1, words + 9, 8, words, SignalOp::Set, 1, pe); }
PROBE(fetches) { words[1] = 1, words[2] = atomic_fetch_add(words, 1, pe); }
PROBE(syncs) { words[pe] = 1, sync_block(); }
PROBE(counts) { words[1] = 1, words[2] = is_last_block((uint32_t*)words); }
PROBE(waits) { wait_until(words, Cmp::Ge, pe); }
PROBE(fences) { atomic_add(words, 1, pe), fence(), put_value(words + 1, 1, pe); }
PROBE(quiets) { atomic_add(words, 1, pe), quiet(), put_value(words + 1, 1, pe); }
