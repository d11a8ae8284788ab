// The CPU's half of anyshmem.cuh. Each call goes to the engine.
#pragma once

#include <anyshmem_c_library.h>

namespace anyshmem::primitives {

using cpu::f16_to_float, cpu::float_to_f16;
using detail::AtomicOp;
using detail::Line;

ANYSHMEM_CALL int my_pe() { return cpu::launch->rank; }
ANYSHMEM_CALL int n_pes() { return cpu::launch->n_pes; }
ANYSHMEM_CALL void* dynamic_shared() { return cpu::dynamic_shared_memory(); }

ANYSHMEM_CALL void* peer_ptr(const void* mine, int pe) {
  const size_t* bases = cpu::launch->bases;
  return pe >= 0 && pe < n_pes() && bases[pe] ? (void*)((size_t)mine - bases[my_pe()] + bases[pe]) : nullptr;
}

ANYSHMEM_CALL void put(void* dst, const void* src, size_t bytes, int pe, Line at) {
  cpu::perform_together({cpu::PUT, at, pe, 0, dst, src, bytes});
}

ANYSHMEM_CALL void get(void* dst, const void* src, size_t bytes, int pe, bool is_blocking, Line at) {
  cpu::perform_together({is_blocking ? cpu::GET : cpu::GET_NBI, at, pe, 0, dst, src, bytes});
}

ANYSHMEM_CALL void put_signal(void* dst, const void* src, size_t bytes, uint64_t* word, SignalOp op, uint64_t value, int pe, Line at) {
  cpu::perform_together({cpu::PUT_SIGNAL, at, pe, (unsigned)op, dst, src, bytes, word, 8, value});
}

ANYSHMEM_CALL uint64_t wait_block(const void* word, size_t width, Cmp cmp, uint64_t value, Line at) {
  cpu::perform_together({cpu::WAIT, at, 0, (unsigned)cmp, nullptr, nullptr, 0, word, width, value});
  __syncthreads();
  return cpu::shared_result();
}

ANYSHMEM_CALL void sync(Line at) { cpu::perform_together({cpu::SYNC, at}); }

ANYSHMEM_CALL uint64_t on_word(cpu::Kind kind, const void* word, size_t width, unsigned op, uint64_t value, uint64_t expected, int pe, Line at) {
  return cpu::perform({kind, at, pe, op, nullptr, nullptr, 0, word, width, value, expected});
}

ANYSHMEM_CALL void put_value(void* dst, int width, uint64_t bits, int pe, Line at) {
  on_word(cpu::PUT_VALUE, dst, width, 0, bits, 0, pe, at);
}

ANYSHMEM_CALL uint64_t get_value(const void* src, int width, int pe, Line at) {
  return on_word(cpu::GET_VALUE, src, width, 0, 0, 0, pe, at);
}

ANYSHMEM_CALL void signal(uint64_t* word, SignalOp op, uint64_t value, int pe, Line at) {
  on_word(cpu::SIGNAL, word, 8, (unsigned)op, value, 0, pe, at);
}

ANYSHMEM_CALL uint64_t atomic(void* word, int width, AtomicOp op, uint64_t operand, uint64_t expected, bool fetches, int pe, Line at) {
  return on_word(fetches ? cpu::FETCHING_ATOMIC : cpu::ATOMIC, word, width, (unsigned)op, operand, expected, pe, at);
}

ANYSHMEM_CALL uint64_t wait(const void* word, int width, Cmp cmp, uint64_t value, Line at) {
  return on_word(cpu::WAIT, word, width, (unsigned)cmp, value, 0, 0, at);
}

ANYSHMEM_CALL void fence(Line at) { cpu::perform({cpu::FENCE, at}); }
ANYSHMEM_CALL void quiet(Line at) { cpu::perform({cpu::QUIET, at}); }

}  // namespace anyshmem::primitives
