// The part of anyshmem.cuh that has teams and their collectives.
//
// One thread, warp or block of each member makes a collective, and on each PE a team is in one at a time. Members read
// each other's sources between two syncs, so only a barrier completes any put.
#pragma once

namespace anyshmem {

// What a `PeTeam` arrives as. A rank that names no member gives -1. Its size tells it from NVSHMEM's handle.
struct alignas(8) Team {
  unsigned handle;

  static ANYSHMEM_CALL Team world() { return {primitives::world()}; }
  ANYSHMEM_CALL int rank() const { return primitives::team_rank(handle); }
  ANYSHMEM_CALL int size() const { return primitives::team_size(handle); }
  ANYSHMEM_CALL int world_rank(int rank) const { return rank >= 0 && rank < size() ? primitives::team_member(handle, rank) : -1; }

  ANYSHMEM_CALL int rank_of(int pe) const {
    int rank = size() - 1;
    while (rank >= 0 && primitives::team_member(handle, rank) != pe) rank--;
    return rank;
  }

  // The rank in `other` of one of this team's members.
  ANYSHMEM_CALL int translate(int rank, Team other) const { return other.rank_of(world_rank(rank)); }
};

enum class ReduceOp { Sum, Product, Min, Max, And, Or, Xor };

namespace detail {
// A plain sync's signature is zero.
enum class Collective { Broadcast = 1, AllGather, AllToAll, ReduceScatter, AllReduce };

// A collective's syncs, which carry what the members must agree on.
struct Meeting {
  Scope scope;
  Team team;
  uint64_t signature;
  Line at;

  ANYSHMEM_CALL Meeting(Scope scope, Team team, Collective kind, size_t bytes, const void* src, int root_or_op, Line at)
      : scope(scope), team(team), signature((uint64_t)kind), at(at) {
    const uint64_t offset = bytes ? (uint64_t)src - (uint64_t)primitives::heap() : 0;
    signature |= ((offset * 1000003 + bytes) * 1000003 + root_or_op) << 3;
    sync();
  }
  ANYSHMEM_CALL void sync() const { primitives::sync(scope, team.handle, signature, at); }

  // Counting from this member, so that not all of them queue at one peer.
  ANYSHMEM_CALL int after(int steps) const { return (team.rank() + steps) % team.size(); }
};

// Half types accumulate in float.
template <class T, bool IS_HALF = __is_class(T)> struct Total { typedef T Type; };
template <class T> struct Total<T, true> { typedef float Type; };

template <ReduceOp OP, class T> ANYSHMEM_CALL T combine(T a, T b) {
  static_assert(IS_INTEGER<T> || OP < ReduceOp::And, "only integers have bitwise reductions");
  if constexpr (OP == ReduceOp::Sum) return a + b;
  else if constexpr (OP == ReduceOp::Product) return a * b;
  else if constexpr (OP == ReduceOp::And) return a & b;
  else if constexpr (OP == ReduceOp::Or) return a | b;
  else if constexpr (OP == ReduceOp::Xor) return a ^ b;
  else if constexpr (IS_INTEGER<T>) return (b < a) == (OP == ReduceOp::Min) ? b : a;
  // As on the host, a NaN wins, and -0 lies below 0.
  else return a != a || (b == b && (a == b ? 1 / b < 1 / a : b < a) != (OP == ReduceOp::Min)) ? a : b;
}

// Reduces every member's `src`, in rank order, into this one's `dst`.
template <ReduceOp OP, class T> ANYSHMEM_CALL void reduce(const Meeting& meeting, T* dst, const T* src, size_t count) {
  for (size_t i = primitives::thread_in(meeting.scope); i < count; i += primitives::threads_in(meeting.scope)) {
    typename Total<T>::Type total{};
    for (int rank = 0; rank < meeting.team.size(); rank++) {
      const int pe = meeting.team.world_rank(rank);
      const T* theirs = peer_ptr(src + i, pe);
      const decltype(total) term = theirs ? *theirs : get_value(src + i, pe, meeting.at);
      total = rank ? combine<OP>(total, term) : term;
    }
    dst[i] = T(total);
  }
}
}  // namespace detail

// Waits until every member has arrived. It completes nothing.
ANYSHMEM_CALL void sync(Scope scope, Team team, ANYSHMEM_AT) { primitives::sync(scope, team.handle, 0, at); }

// A quiet, then a sync.
ANYSHMEM_CALL void barrier(Scope scope, Team team, ANYSHMEM_AT) { quiet(scope, at), sync(scope, team, at); }

// Copies `count` elements of the member with team rank `root` to every `dst`, which may be `src`.
template <class T> ANYSHMEM_CALL void broadcast(Scope scope, Team team, T* dst, const T* src, size_t count, int root, ANYSHMEM_AT) {
  const detail::Meeting meeting(scope, team, detail::Collective::Broadcast, count * sizeof(T), src, root, at);
  if (dst != src || team.rank() != root) get(scope, dst, src, count, team.world_rank(root), at);
  meeting.sync();
}

// Fills `dst` with `count` elements of each member, in rank order. `src` may be this member's part of it.
template <class T> ANYSHMEM_CALL void all_gather(Scope scope, Team team, T* dst, const T* src, size_t count, ANYSHMEM_AT) {
  const bool is_in_place = src == dst + team.rank() * count;
  const detail::Meeting meeting(scope, team, detail::Collective::AllGather, count * sizeof(T), is_in_place ? dst : src, is_in_place, at);
  for (int steps = is_in_place; steps < team.size(); steps++) {
    T* part = dst + meeting.after(steps) * count;
    get(scope, part, is_in_place ? part : src, count, team.world_rank(meeting.after(steps)), at);
  }
  meeting.sync();
}

// Sends part `i` of `src`, of `count` elements, to member `i`, whose `dst` gets the parts in rank order. The two must not overlap.
template <class T> ANYSHMEM_CALL void all_to_all(Scope scope, Team team, T* dst, const T* src, size_t count, ANYSHMEM_AT) {
  const detail::Meeting meeting(scope, team, detail::Collective::AllToAll, count * sizeof(T), src, 0, at);
  for (int steps = 0; steps < team.size(); steps++) {
    get(scope, dst + meeting.after(steps) * count, src + team.rank() * count, count, team.world_rank(meeting.after(steps)), at);
  }
  meeting.sync();
}

// Gives member `i` the reduction of part `i` of every `src`, of `count` elements. `dst` may be this member's part.
template <ReduceOp OP, class T> ANYSHMEM_CALL void reduce_scatter(Scope scope, Team team, T* dst, const T* src, size_t count, ANYSHMEM_AT) {
  const detail::Meeting meeting(scope, team, detail::Collective::ReduceScatter, count * sizeof(T), src, (int)OP, at);
  detail::reduce<OP>(meeting, dst, src + team.rank() * count, count);
  meeting.sync();
}

// Reduces `count` elements of every `src` into every `dst`, which is symmetric and may be `src`.
template <ReduceOp OP, class T> ANYSHMEM_CALL void all_reduce(Scope scope, Team team, T* dst, const T* src, size_t count, ANYSHMEM_AT) {
  const detail::Meeting meeting(scope, team, detail::Collective::AllReduce, count * sizeof(T), src, (int)OP + 8 * (int)(dst - src), at);
  auto start = [=](int rank) { return count * rank / team.size(); };
  const size_t own = start(team.rank());
  detail::reduce<OP>(meeting, dst + own, src + own, start(team.rank() + 1) - own);
  meeting.sync();
  for (int steps = 1; steps < team.size(); steps++) {
    const int rank = meeting.after(steps);
    get(scope, dst + start(rank), dst + start(rank), start(rank + 1) - start(rank), team.world_rank(rank), at);
  }
  meeting.sync();
}

}  // namespace anyshmem
