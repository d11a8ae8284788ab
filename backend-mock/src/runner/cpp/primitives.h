// The CPU's half of anyshmem.cuh. Each call goes to the engine.
#pragma once

#include <anyshmem_c_library.h>

namespace anyshmem::primitives {

using cpu::f16_to_float, cpu::float_to_f16;
using detail::AtomicOp, detail::Condition, detail::Line, detail::Transfer;

ANYSHMEM_CALL int my_pe() { return cpu::launch->rank; }
ANYSHMEM_CALL int n_pes() { return cpu::launch->n_pes; }
ANYSHMEM_CALL const void* heap() { return (const void*)cpu::launch->bases[my_pe()]; }
ANYSHMEM_CALL void* dynamic_shared() { return cpu::dynamic_shared_memory(); }

ANYSHMEM_CALL void await_previous_kernel() { cpu::await_previous_kernel(); }
ANYSHMEM_CALL void admit_next_kernel(Line at) { cpu::refuse_if_too_early(at); }

ANYSHMEM_CALL void* peer_ptr(const void* mine, int pe) {
  const size_t* bases = cpu::launch->bases;
  return pe >= 0 && pe < n_pes() && bases[pe] ? (void*)((size_t)mine - bases[my_pe()] + bases[pe]) : nullptr;
}

ANYSHMEM_CALL unsigned thread_in(Scope scope) {
  return scope == Scope::Thread ? 0 : scope == Scope::Warp ? cpu::lane() : cpu::thread_in_block();
}

ANYSHMEM_CALL unsigned threads_in(Scope scope) {
  const unsigned in_block = blockDim.x * blockDim.y * blockDim.z, first = cpu::thread_in_block() - cpu::lane();
  return scope == Scope::Thread ? 1 : scope == Scope::Warp ? min(in_block - first, warpSize) : in_block;
}

ANYSHMEM_CALL const cpu::Team& team_at(unsigned handle) {
  const cpu::Team* team = cpu::launch->teams;
  while (team->handle != handle) {
    if (++team == cpu::launch->teams + cpu::launch->n_teams) cpu::perform({.kind = cpu::ARRIVE, .pe = (int)handle});
  }
  return *team;
}

ANYSHMEM_CALL unsigned world() { return 0; }
ANYSHMEM_CALL int team_rank(unsigned team) { return team_at(team).rank; }
ANYSHMEM_CALL int team_size(unsigned team) { return team_at(team).size; }
ANYSHMEM_CALL int team_member(unsigned team, int rank) { return team_at(team).members[rank]; }

ANYSHMEM_CALL uint64_t perform(Scope scope, const cpu::Call& call) {
  return scope == Scope::Thread ? cpu::perform(call) : cpu::perform_together(call, scope == Scope::Warp ? warpSize : 0);
}

ANYSHMEM_CALL cpu::Call moving(cpu::Kind kind, Transfer transfer, int pe, Line at) {
  const Strides in = transfer.strides;
  return {kind, at, pe, 0, false, transfer.dst, transfer.src, in.count ? in.len : 0, in.count, in.dst, in.src};
}

ANYSHMEM_CALL void put(Scope scope, Transfer transfer, int pe, Line at) {
  perform(scope, moving(transfer.is_blocking ? cpu::PUT : cpu::PUT_NBI, transfer, pe, at));
}

ANYSHMEM_CALL void get(Scope scope, Transfer transfer, int pe, Line at) {
  perform(scope, moving(transfer.is_blocking ? cpu::GET : cpu::GET_NBI, transfer, pe, at));
}

ANYSHMEM_CALL void put_signal(Scope scope, Transfer transfer, uint64_t* word, SignalOp op, uint64_t value, int pe, Line at) {
  cpu::Call call = moving(transfer.is_blocking ? cpu::PUT : cpu::PUT_NBI, transfer, pe, at);
  call.op = (unsigned)op, call.word = word, call.width = 8, call.value = value;
  perform(scope, call);
}

ANYSHMEM_CALL uint64_t on_word(cpu::Kind kind, const void* word, size_t width, unsigned short op, uint64_t value, uint64_t expected, int pe, Line at) {
  return cpu::perform({.kind = kind, .at = at, .pe = pe, .op = op, .word = word, .width = width, .value = value, .expected = expected});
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

ANYSHMEM_CALL void signal_ready(uint64_t* word, uint64_t value, int pe, Line at) {
  on_word(cpu::READY_SIGNAL, word, 8, (unsigned)SignalOp::Set, value, 0, pe, at);
}

ANYSHMEM_CALL uint64_t atomic(void* word, int width, AtomicOp op, uint64_t operand, uint64_t expected, bool fetches, int pe, Line at) {
  return on_word(fetches ? cpu::FETCHING_ATOMIC : cpu::ATOMIC, word, width, (unsigned)op, operand, expected, pe, at);
}

ANYSHMEM_CALL void fail_world(const char* text, size_t bytes, uint64_t first, uint64_t second, uint64_t third, Line at) {
  cpu::perform({.kind = cpu::FAIL, .at = at, .src = text, .bytes = bytes, .width = first, .value = second, .expected = third});
}

ANYSHMEM_CALL cpu::Call asking(cpu::Kind kind, Condition is, size_t index, Line at) {
  return {.kind = kind, .at = at, .pe = is.from, .op = (unsigned short)is.cmp, .is_signed = is.is_signed, .word = is.word, .width = (size_t)is.width, .value = is.value, .expected = index};
}

ANYSHMEM_CALL bool test(Condition condition, Line at) { return cpu::perform(asking(cpu::TEST, condition, 0, at)); }
ANYSHMEM_CALL uint64_t wait(Scope scope, Condition condition, Line at) { return perform(scope, asking(cpu::WAIT, condition, 0, at)); }

template <class Conditions> ANYSHMEM_CALL size_t wait_any(size_t count, Conditions conditions, Line at) {
  for (size_t i = 0; i < count; i++) {
    if (const Condition condition = conditions(i); condition.word) cpu::add_wait(asking(cpu::WAIT, condition, i, at));
  }
  return cpu::await_any();
}

ANYSHMEM_CALL bool is_last_to_count(uint32_t* counter, uint32_t all) {
  __threadfence();
  return atomicInc(counter, all - 1) == all - 1 && (__threadfence(), true);
}

template <class Word> ANYSHMEM_CALL Word load_acquire(const Word* flag) {
  const Word found = cpu::load_flag(flag, sizeof found);
  return cpu::fence_memory(cpu::FOR_SYSTEM | cpu::ACQUIRES), found;
}

template <class Word> ANYSHMEM_CALL void store_release(Word* flag, Word value) {
  cpu::fence_memory(cpu::FOR_SYSTEM | cpu::RELEASES), cpu::store_flag(flag, sizeof value, value);
}

ANYSHMEM_CALL void fence(Scope scope, Line at) { perform(scope, {cpu::FENCE, at}); }
ANYSHMEM_CALL void quiet(Scope scope, Line at) { perform(scope, {cpu::QUIET, at}); }

ANYSHMEM_CALL void sync(Scope scope, unsigned team, uint64_t signature, Line at) {
  perform(scope, {.kind = cpu::ARRIVE, .at = at, .pe = (int)team, .value = signature});
}

}  // namespace anyshmem::primitives
