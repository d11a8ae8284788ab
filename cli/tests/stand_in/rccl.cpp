// A stand-in for RCCL's sends and receives. Each pair of ranks has a short pipe in a file that all map.
//
// Like the real one it waits for ever, until it is aborted, and that waits for the device. It refuses what would
// make the real one block the host: a first transfer with a peer, after the communicator's first group.
#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "stand_in.hpp"

enum { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_USAGE = 5, REMOTE_ERROR = 6, UINT8 = 1 };

struct Pipe {
  std::atomic<size_t> filled;
  // Of the whole transfer.
  size_t length;
  char bytes[64 << 10];
};

struct File {
  std::atomic<int> arrivals;
  char hosts[64][64];
  Pipe pipes[];
};

struct Communicator {
  File* file;
  int rank, size;
  std::set<std::pair<bool, int>> connected = {};
  bool is_used = false;
  std::atomic<bool> is_aborted = false;
  std::atomic<int> status = SUCCESS;
};

struct Transfer { bool is_send; int peer; char* at; size_t length, left; };
struct Id { char path[128]; };

static std::atomic<int> unaborted;
static thread_local struct { Communicator* communicator; hipStream_t stream; std::vector<Transfer> transfers; } group;

// Moves a pipe's worth, if it can.
static bool advance(Communicator* c, Transfer& t) {
  Pipe& pipe = c->file->pipes[t.is_send ? c->rank * c->size + t.peer : t.peer * c->size + c->rank];
  const size_t bytes = std::min(t.left, sizeof pipe.bytes);
  // The first transfers, which connect, are shorter.
  const bool is_cut = setting("STAND_IN_CUT_LINK", 0) && t.length > 16;
  if (is_cut && setting("STAND_IN_CUT_LINK", 0) == REMOTE_ERROR) c->status = REMOTE_ERROR;
  if (!bytes || is_cut || (pipe.filled == 0) != t.is_send || (!t.is_send && pipe.length != t.length)) return false;
  if (t.is_send) memcpy(pipe.bytes, t.at, bytes), pipe.length = t.length, pipe.filled = bytes;
  else memcpy(t.at, pipe.bytes, bytes), pipe.filled = 0;
  return t.at += bytes, t.left -= bytes, true;
}

static int add(bool is_send, void* at, size_t bytes, int type, int peer, Communicator* c, hipStream_t stream) {
  if (type != UINT8 || peer < 0 || peer >= c->size || peer == c->rank) die("no such transfer");
  if (c->connected.insert({is_send, peer}).second && c->is_used) die("connecting would block the host");
  group.communicator = c, group.stream = stream;
  return group.transfers.push_back({is_send, peer, (char*)at, bytes, bytes}), SUCCESS;
}

extern "C" {

int ncclGetVersion(int* version) {
  return *version = 22707 + setting("STAND_IN_RCCL_PATCHED_BY_RANK", 0) * setting("ANYSHMEM_RANK", 0), SUCCESS;
}
const char* ncclGetErrorString(int status) { return status == REMOTE_ERROR ? "remote process exited" : "invalid usage"; }
const char* ncclGetLastError(Communicator*) { return ""; }
int ncclGetUniqueId(Id* id) { return snprintf(id->path, sizeof id->path, "/proc/%d/fd/%d", getpid(), memfd_create("pipes", MFD_CLOEXEC)), SUCCESS; }

int ncclCommInitRank(Communicator** made, int size, Id id, int rank) {
  if (setting("STAND_IN_RCCL_REFUSES", -1) == setting("ANYSHMEM_RANK", 0)) return INVALID_USAGE;
  if (unaborted == 0) sleep(setting("STAND_IN_RCCL_START_SECONDS", 0));
  const size_t bytes = sizeof(File) + size * size * sizeof(Pipe);
  const int descriptor = open(id.path, O_RDWR | O_CLOEXEC);
  if (descriptor < 0 || ftruncate(descriptor, bytes)) return SYSTEM_ERROR;
  File* file = (File*)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  snprintf(file->hosts[rank], sizeof *file->hosts, "%s", getenv("NCCL_HOSTID") ?: "");
  file->arrivals++;
  for (unsigned polls = 0; file->arrivals < size;) relax(polls++);
  // The real one refuses two ranks on one GPU of one host.
  if (std::set<std::string>(file->hosts, file->hosts + size).size() < (size_t)size) return INVALID_USAGE;
  if (unaborted++ == 0) atexit([] { if (unaborted && !setting("STAND_IN_RCCL_REFUSES", 0)) die("the exit tore RCCL down before its aborts had ended"); });
  return *made = new Communicator{file, rank, size}, SUCCESS;
}

int ncclGroupStart() { return group.transfers.clear(), SUCCESS; }
int ncclSend(void* at, size_t bytes, int type, int peer, Communicator* c, hipStream_t stream) { return add(true, at, bytes, type, peer, c, stream); }
int ncclRecv(void* at, size_t bytes, int type, int peer, Communicator* c, hipStream_t stream) { return add(false, at, bytes, type, peer, c, stream); }

int ncclGroupEnd() {
  Communicator* c = group.communicator;
  if (group.transfers.empty()) return SUCCESS;
  if (c->is_aborted) die("a communicator was used after its abort");
  for (const Transfer& t : group.transfers) {
    if (t.is_send && c->is_used && setting("STAND_IN_TRACE", 0)) fprintf(stderr, "RCCL sends %zu bytes\n", t.length);
  }
  c->is_used = true;
  launch_unchecked(group.stream, 1, [c, queued = group.transfers] {
    std::vector<Transfer> transfers = queued;
    for (unsigned polls = 0; !c->is_aborted && !transfers.empty(); relax(polls++)) {
      for (Transfer& t : transfers) if (advance(c, t)) polls = 0;
      std::erase_if(transfers, [](const Transfer& t) { return t.left == 0; });
    }
  });
  return SUCCESS;
}

int ncclCommGetAsyncError(Communicator* c, int* status) { return *status = c->status, SUCCESS; }
// The real one takes about half a second.
int ncclCommAbort(Communicator* c) { return c->is_aborted = true, hipFree(nullptr), usleep(200000), unaborted--, SUCCESS; }
}
