// A stand-in for rocSHMEM, whose heaps lie in one file that all its processes map.
//
// It is as harsh as the real one. It reads its variables as it is loaded, ends the process over a bad
// start, and drops a stream call whose size is no positive `int`. All but the smallest puts land
// only at a quiet.
// OLD_NAMES gives the world's team its older name; LEAN leaves out what a release may lack.
#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <ctime>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "rocshmem_subset.hpp"
#include "stand_in.hpp"

namespace rocshmem {

#ifdef OLD_NAMES
rocshmem_team_t ROCSHMEM_TEAM_WORLD;
#else
rocshmem_team_t host::ROCSHMEM_TEAM_WORLD;
#define ROCSHMEM_TEAM_WORLD host::ROCSHMEM_TEAM_WORLD
#endif
rocshmem_ctx_t ROCSHMEM_HOST_CTX_DEFAULT;

namespace {

constexpr size_t HUGE_PAGE = 2 << 20;
const size_t heap_size = setting("ROCSHMEM_HEAP_SIZE", 1 << 30);
const size_t heap_stride = (heap_size + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
const size_t max_teams = setting("ROCSHMEM_MAX_NUM_TEAMS", 40);
const long bootstrap_timeout = setting("ROCSHMEM_BOOTSTRAP_TIMEOUT", 5);
const std::string transport = getenv("ROCSHMEM_BACKEND") ?: "ipc";
// Off IPC, only the PEs of one such group map each other. With 0, a PE does not even map itself.
const int group = transport == "ipc" ? 1 << 30 : setting("STAND_IN_MAPPED_GROUP", 0);

// The file begins with a hash table of these.
struct Barrier { std::atomic<uint64_t> key, arrivals; };
constexpr size_t BARRIERS = HUGE_PAGE / sizeof(Barrier);

char* file;
int me = -1, n_pes = -1;
size_t heap_used = 1 << 20;
bool is_finalized;

char* heap(int pe) { return file + HUGE_PAGE + pe * heap_stride; }

void verify_started() {
  if (!file || is_finalized) die("rocSHMEM is not started");
}

char* at(const void* address, size_t bytes, int pe) {
  verify_started();
  size_t offset = (const char*)address - heap(me);
  if (pe < 0 || pe >= n_pes || offset > heap_size || bytes > heap_size - offset) die("no such symmetric memory");
  return heap(pe) + offset;
}

void rendezvous(uint64_t key, uint64_t size, long seconds = 1l << 40) {
  Barrier* barrier;
  for (size_t index = key * 0x9e3779b97f4a7c15 >> 40;; index++) {
    uint64_t found = 0;
    barrier = (Barrier*)file + index % BARRIERS;
    if (barrier->key.compare_exchange_strong(found, key) || found == key) break;
  }
  const uint64_t all = (barrier->arrivals++ / size + 1) * size;
  const time_t start = time(nullptr);
  for (unsigned polls = 0; barrier->arrivals < all; relax(polls++)) {
    if (time(nullptr) - start > seconds) die("the bootstrap timed out");
  }
}

struct Team {
  int start, stride, size;
  // Tells apart the teams that have the same members. The members' hosts synchronize on 0.
  uint64_t copy;

  int pe(int rank) const { return start + rank * stride; }
  int rank() const { return (me - start) / stride; }
  uint64_t key() const { return ((copy << 12 | start) << 12 | stride) << 12 | size; }
  // The real one mixes the two kinds of rank up, and hangs or overruns its scratch.
  void verify_ranks() const { if (start != 0 || (size > 1 && stride != 1)) die("a world rank is no team rank"); }
  void sync() const { rendezvous(key(), size); }
  void sync_hosts() const { Team{start, stride, size, 0}.sync(); }
};

std::set<rocshmem_team_t> teams;

Team live(rocshmem_team_t team) {
  if (!teams.count(team)) die("no such team");
  return *(Team*)team;
}

struct Put { char* dst; std::vector<char> bytes; };
auto& in_flight = *new std::vector<Put>;
auto& in_flight_lock = *new std::mutex;

// An aligned word of a small transfer is never torn, as on a GPU.
void deliver(char* dst, const void* src, size_t bytes) {
  if (bytes > 64 || ((uintptr_t)dst | bytes) % 8) return (void)memmove(dst, src, bytes);
  for (size_t at = 0; at < bytes; at += 8) {
    uint64_t word;
    memcpy(&word, (const char*)src + at, 8);
    __atomic_store_n((uint64_t*)(dst + at), word, __ATOMIC_RELEASE);
  }
}

void quiet() {
  std::lock_guard guard(in_flight_lock);
  for (Put& put : in_flight) deliver(put.dst, put.bytes.data(), put.bytes.size());
  in_flight.clear();
}

void launch(hipStream_t stream, size_t bytes, std::function<void()> kernel) {
  verify_started();
  launch_unchecked(stream, std::min((int)bytes, 1024), std::move(kernel));
}

int version() { return setting("STAND_IN_VERSION", 30500); }

template <class T, class Combine>
int reduce(rocshmem_ctx_t context, Team team, T* dst, const T* src, int count, hipStream_t stream, Combine combine) {
  if (context.ctx_opaque != file) die("no such context");
  team.verify_ranks();
  if (setting("STAND_IN_TRACE", 0)) fprintf(stderr, "PE %d reduces\n", me);
  // The real one loses a member's share now and then.
  const bool is_partial = team.size > 2 && count * sizeof(T) >= 512 && (version() < 30700 || team.size & (team.size - 1));
  launch(stream, count, [=] {
    team.sync();
    // Not in rank order, which the real one does not promise either.
    memcpy(at(dst, count * sizeof(T), me), at(src, count * sizeof(T), team.pe(team.size - 1)), count * sizeof(T));
    for (int rank = is_partial; rank < team.size - 1; rank++) {
      const T* theirs = (T*)at(src, count * sizeof(T), team.pe(rank));
      for (int i = 0; i < count; i++) dst[i] = combine(dst[i], theirs[i]);
    }
    team.sync();
  });
  return 0;
}

}  // namespace

void rocshmem_vendor_get_version_info(int* major, int* minor, int* patch) {
  *major = version() / 10000, *minor = version() / 100 % 100, *patch = version() % 100;
}

int rocshmem_get_uniqueid(rocshmem_uniqueid_t* id) {
  return snprintf((char*)id->data(), id->size(), "/proc/%d/fd/%d", getpid(), memfd_create("heaps", MFD_CLOEXEC)), 0;
}

int rocshmem_set_attr_uniqueid_args(int rank, int size, rocshmem_uniqueid_t* id, rocshmem_init_attr_t* attributes) {
  return *attributes = {rank, size, *id, nullptr}, 0;
}

int rocshmem_init_attr(unsigned flags, rocshmem_init_attr_t* attributes) {
  int gpus, device;
  hipGetDeviceCount(&gpus), hipGetDevice(&device);
  if (flags != ROCSHMEM_INIT_WITH_UNIQUEID) return 1;
  if (file || !gpus) die("it was started twice, or with no GPU");
  me = attributes->rank, n_pes = attributes->nranks;
  if (setting("STAND_IN_TRACE", 0)) printf("PE %d starts on GPU %d with %zu bytes\n", me, device, heap_size), fflush(stdout);
  if (heap_size > device_memory() || (transport == "ro" && setting("OMPI_COMM_WORLD_SIZE", 0) != n_pes)) exit(1);
  sleep(setting("STAND_IN_START_SECONDS", 0));

  const size_t bytes = HUGE_PAGE + n_pes * heap_stride;
  auto room = (uintptr_t)mmap(nullptr, bytes + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  int descriptor = open((char*)attributes->uid.data(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0 || ftruncate(descriptor, bytes)) die("the bootstrap cannot connect");
  file = (char*)mmap((void*)((room / HUGE_PAGE + 1) * HUGE_PAGE), bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor, 0);
  rendezvous(~0ull, n_pes, bootstrap_timeout);

  teams.insert(ROCSHMEM_TEAM_WORLD = (rocshmem_team_t) new Team{0, 1, n_pes, 1});
  ROCSHMEM_HOST_CTX_DEFAULT.ctx_opaque = file;
  return 0;
}

// The device calls of the bitcode. A kernel's puts, and its gets that do not block, wait for a fence or a quiet.
static bool has_module;
int rocshmem_hipmodule_init(hipModule_t, hipStream_t) { return has_module = true, 0; }

template <class T> static T* on_device(const T* address, size_t count, int pe) {
  if (!has_module) die("a module was not initialised");
  return (T*)at(address, count * sizeof(T), pe);
}

// The first of each `threads` threads does it.
static void copy_by(unsigned threads, char* dst, const char* src, size_t bytes, bool is_late) {
  if (thread_in_block() % threads) return;
  std::lock_guard guard(in_flight_lock);
  if (is_late) in_flight.push_back({dst, {src, src + bytes}});
  else memmove(dst, src, bytes);
}

#define TRANSFER(name, threads, to, from, is_late) \
  void rocshmem_##name(char* dst, char* src, size_t bytes, int pe) { copy_by(threads, on_device(dst, bytes, to), on_device(src, bytes, from), bytes, is_late); }
#define TRANSFERS(scope, threads)                                                                              \
  TRANSFER(putmem##scope, threads, pe, me, true) TRANSFER(putmem_nbi##scope, threads, pe, me, true) \
  TRANSFER(getmem##scope, threads, me, pe, false) TRANSFER(getmem_nbi##scope, threads, me, pe, true)
// There is no get of one value and no 32-bit atomic, since those abort over GDA.
#define VALUES(T, type) \
  void rocshmem_##type##_p(T* dst, T value, int pe) { __atomic_store_n(on_device(dst, 1, pe), value, __ATOMIC_RELAXED); }
#define UPDATE(T, plain, fetching, builtin)                                                                      \
  T rocshmem_##fetching(T* word, T value, int pe) { return builtin(on_device(word, 1, pe), value, __ATOMIC_SEQ_CST); } \
  void rocshmem_##plain(T* word, T value, int pe) { rocshmem_##fetching(word, value, pe); }
#define ATOMICS(T, type)                                                            \
  T rocshmem_##type##_atomic_compare_swap(T* word, T expected, T value, int pe) {   \
    return __sync_val_compare_and_swap(on_device(word, 1, pe), expected, value);    \
  }                                                                                 \
  UPDATE(T, type##_atomic_set, type##_atomic_swap, __atomic_exchange_n)             \
  UPDATE(T, type##_atomic_add, type##_atomic_fetch_add, __atomic_fetch_add)         \
  UPDATE(T, type##_atomic_and, type##_atomic_fetch_and, __atomic_fetch_and)         \
  UPDATE(T, type##_atomic_or, type##_atomic_fetch_or, __atomic_fetch_or)            \
  UPDATE(T, type##_atomic_xor, type##_atomic_fetch_xor, __atomic_fetch_xor)

extern "C" {
rocshmem_ctx_t ROCSHMEM_CTX_DEFAULT;
TRANSFERS(, 1) TRANSFERS(_wave, 64) TRANSFERS(_wg, 1024)
void rocshmem_fence() { quiet(); }
void rocshmem_quiet() { quiet(); }
VALUES(uint8_t, uchar) VALUES(uint16_t, ushort) VALUES(uint32_t, uint) VALUES(uint64_t, ulonglong)
ATOMICS(uint64_t, ulonglong)
}

void rocshmem_finalize() {
  stick_if("STAND_IN_STUCK_shutdown");
  if (setting("STAND_IN_TRACE", 0)) fprintf(stderr, "PE %d finalizes\n", me);
  rocshmem_barrier_all(), is_finalized = true;
}
int rocshmem_my_pe() { return setting("STAND_IN_SINGLETON", 0) ? 0 : me; }
int rocshmem_n_pes() { return setting("STAND_IN_SINGLETON", 0) ? 1 : n_pes; }
void rocshmem_barrier_all() { verify_started(), stick_if("STAND_IN_STUCK_barrier"), live(ROCSHMEM_TEAM_WORLD).sync_hosts(); }

void* rocshmem_align(size_t alignment, size_t bytes) {
  stick_if("STAND_IN_STUCK_allocation");
  rocshmem_barrier_all();
  if (alignment % 8 || (alignment & (alignment - 1)) || bytes + alignment + 128 > heap_size - heap_used) return nullptr;
  size_t start = (heap_used + 128 + alignment - 1) / alignment * alignment;
  heap_used = start + bytes;
  memset(heap(me) + start, 0xa5, std::min(bytes, HUGE_PAGE));
  // Another PE may write here as soon as it returns.
  return rocshmem_barrier_all(), heap(me) + start;
}

void* rocshmem_ptr(const void* address, int pe) { return group && pe / group == me / group ? at(address, 0, pe) : nullptr; }

int rocshmem_team_split_strided(rocshmem_team_t from, int start, int stride, int size, const rocshmem_team_config_t*, long,
                                rocshmem_team_t* made) {
  stick_if("STAND_IN_STUCK_split");
  const Team parent = live(from);
  *made = nullptr;
  // Each PE tests the limit alone.
  if (teams.size() + 1 >= max_teams || start < 0 || stride < 1 || size < 1 || size > parent.size) return -1;
  Team team{parent.pe(start), stride * parent.stride, size, 1};
  if (me < team.start || (me - team.start) % team.stride || team.rank() >= size) return 0;
  while (std::any_of(teams.begin(), teams.end(), [&](auto other) { return live(other).key() == team.key(); })) team.copy++;
  team.sync_hosts();
  return teams.insert(*made = (rocshmem_team_t) new Team(team)), 0;
}

void rocshmem_putmem_on_stream(void* dst, const void* src, size_t bytes, int pe, hipStream_t stream) {
  launch(stream, bytes, [=] {
    const char* from = at(src, bytes, me);
    if (bytes <= 64) return deliver(at(dst, bytes, pe), from, bytes);
    Put put{at(dst, bytes, pe), {from, from + bytes}};
    std::lock_guard guard(in_flight_lock);
    in_flight.push_back(std::move(put));
  });
}

void rocshmem_getmem_on_stream(void* dst, const void* src, size_t bytes, int pe, hipStream_t stream) {
  launch(stream, bytes, [=] { deliver(at(dst, bytes, me), at(src, bytes, pe), bytes); });
}

void rocshmem_putmem_signal_on_stream(void* dst, const void* src, size_t bytes, uint64_t* signal, uint64_t value, int op,
                                      int pe, hipStream_t stream) {
  if (op != ROCSHMEM_SIGNAL_SET && op != ROCSHMEM_SIGNAL_ADD) die("no such signal operator");
  launch(stream, bytes, [=] {
    // Over GDA, a peer on this host gets only the share of the first thread.
    deliver(at(dst, bytes, pe), at(src, bytes, me), transport == "gda" ? std::min<size_t>(bytes, 16) : bytes);
    auto word = (std::atomic<uint64_t>*)at(signal, 8, pe);
    op == ROCSHMEM_SIGNAL_SET ? word->exchange(value) : word->fetch_add(value);
  });
}

void rocshmem_quiet_on_stream(hipStream_t stream) { launch(stream, 1, quiet); }

void rocshmem_barrier_all_on_stream(hipStream_t stream) {
  launch(stream, 1, [] { quiet(), rendezvous(~1ull, n_pes); });
}

// The root's own destination is not written.
void rocshmem_broadcastmem_on_stream(rocshmem_team_t handle, void* dst, const void* src, size_t bytes, int root,
                                     hipStream_t stream) {
  launch(stream, bytes, [=, team = live(handle)] {
    if (team.rank() != root) memcpy(at(dst, bytes, me), at(src, bytes, team.pe(root)), (int)bytes);
    team.sync();
  });
}

void rocshmem_alltoallmem_on_stream(rocshmem_team_t handle, void* dst, const void* src, size_t bytes, hipStream_t stream) {
  launch(stream, bytes, [=, team = live(handle)] {
    team.verify_ranks();
    if (bytes * team.size > 0x7fffffff) die("an offset overflowed");
    for (int rank = 0; rank < team.size; rank++) {
      memcpy(at((char*)dst + team.rank() * bytes, bytes, team.pe(rank)), at((char*)src + rank * bytes, bytes, me), bytes);
    }
    team.sync();
  });
}

#define DEFINE(T, OP, combined) \
  REDUCTION(T, OP) { return reduce(ctx, live(team), dest, source, nreduce, stream, [](T a, T b) { return combined; }); }
#define DEFINE_FOR_INTEGERS(T)                                                      \
  DEFINE(T, sum, a + b) DEFINE(T, prod, a * b) DEFINE(T, min, std::min(a, b)) \
  DEFINE(T, max, std::max(a, b)) DEFINE(T, and, a & b) DEFINE(T, or, a | b) DEFINE(T, xor, a ^ b)
DEFINE_FOR_INTEGERS(int)
DEFINE_FOR_INTEGERS(long)
DEFINE(float, sum, a + b)
DEFINE(float, prod, a * b)
DEFINE(double, sum, a + b)

#ifndef LEAN
DEFINE(double, prod, a * b)

void rocshmem_barrier_on_stream(rocshmem_team_t handle, hipStream_t stream) {
  launch(stream, 1, [team = live(handle)] { quiet(), team.sync(); });
}
#endif

}  // namespace rocshmem
