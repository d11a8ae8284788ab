// A stand-in for the HIP runtime. A stream is a thread, and a graph is a list of what was queued.
//
// As on AMD's GPUs, host memory has another address on the device, and freeing waits for every stream.
// Streams share a few hardware queues, each of which runs its work in order.
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "anyshmem_abi.h"
#include "stand_in.hpp"

using namespace anyshmem::cpu;

using Work = std::function<void()>;
using Graph = std::vector<Work>;
// The time at which a stream passed one recording of an event, or zero.
using Stamp = std::shared_ptr<std::atomic<unsigned long long>>;

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONFIGURATION = 9, NO_DEVICE = 100, INVALID_DEVICE = 101,
       INVALID_IMAGE = 200, NO_BINARY = 209, INVALID_HANDLE = 400, ILLEGAL_STATE = 401, NOT_FOUND = 500,
       NOT_READY = 600, NOT_REGISTERED = 713, CAPTURE_UNSUPPORTED = 900 };

constexpr int RELAXED = 2;
static thread_local int device, last_error, capture_mode;
static int fail(int status) { return last_error = status; }
static int gpus() { return setting("STAND_IN_GPUS", 16); }

// These are never destroyed, because streams' threads outlive `main`.
static auto& lock = *new std::mutex;
static auto& streams = *new std::set<hipStream_t>;
struct Registration { uintptr_t device, bytes; };
static auto& registered = *new std::map<uintptr_t, Registration>;
static auto& pinned = *new std::map<void*, void*>;

struct HardwareQueue { std::atomic<size_t> streams = 0, issued = 0, done = 0; };

// The one with the fewest streams, among those of a priority. The default stream has the first.
static HardwareQueue* take_queue(int priority) {
  static const size_t limit = setting("GPU_MAX_HW_QUEUES", 4);
  static auto& pools = *new std::map<int, std::vector<HardwareQueue>>;
  auto [pool, is_new] = pools.try_emplace(priority, limit);
  auto& queues = pool->second;
  queues[0].streams += is_new && priority == 0;
  auto queue = std::min_element(queues.begin(), queues.end(), [](auto& a, auto& b) { return a.streams < b.streams; });
  return queue->streams++, &*queue;
}

struct ihipStream_t {
  HardwareQueue* hardware;
  const int owner = device;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::pair<size_t, Work>> queue;
  std::atomic<size_t> pending = 0;
  std::optional<Graph> capture;
  unsigned long long capture_id = 0;
  bool is_destroyed = false;

  int push(Work work) {
    if (device != owner) return fail(INVALID_HANDLE);
    std::lock_guard guard(mutex);
    if (is_destroyed) puts("a destroyed stream is used"), fflush(stdout), abort();
    if (capture) return capture->push_back(std::move(work)), 0;
    pending++, queue.emplace_back(hardware->issued++, std::move(work));
    return changed.notify_one(), 0;
  }

  void serve() {
    for (;; pending--) {
      std::unique_lock guard(mutex);
      changed.wait(guard, [&] { return is_destroyed || !queue.empty(); });
      if (queue.empty()) break;
      auto [turn, work] = std::move(queue.front());
      queue.pop_front(), guard.unlock();
      for (unsigned polls = 0; hardware->done != turn;) relax(polls++);
      work(), hardware->done++;
    }
    std::lock_guard guard(lock);
    // Not deleted, so that a later use is caught.
    streams.erase(this);
  }
};

static void wait_for_device() {
  for (unsigned polls = 0;; relax(polls++)) {
    std::lock_guard guard(lock);
    size_t pending = 0;
    for (hipStream_t stream : streams) pending += stream->pending;
    if (!pending) return;
  }
}

// Registered memory cannot be mapped twice, so its device addresses lead nowhere until translated.
static uintptr_t translate(uintptr_t address) {
  std::lock_guard guard(lock);
  for (auto [host, registration] : registered) {
    if (address - registration.device < registration.bytes) return address - registration.device + host;
    if (address - host < registration.bytes) die("the device was given a host address");
  }
  return address;
}

static int check_block(long threads) {
  return threads < 1 || threads > 1024 ? fail(INVALID_CONFIGURATION) : 0;
}

void launch_unchecked(hipStream_t stream, int threads, Work kernel) {
  static const bool lacks_code = setting("STAND_IN_NO_KERNELS", 0);
  if (lacks_code) fail(NO_BINARY);
  else if (!check_block(threads)) stream->push(std::move(kernel));
}

// Each module has its own copy of the mock's scheduler, and with it of `threadIdx`.
struct Kernel {
  std::string name;
  const Entry* entry;
  void (*run_blocks)(const Launch*);
  unsigned (*thread_in_block)();
};

static thread_local const Kernel* running;
unsigned thread_in_block() { return running->thread_in_block(); }

// Runs blocks one after another, on this thread.
static void run_blocks(const Kernel* kernel, Launch launch, u64 first, u64 end) {
  struct Host { u64 next, end; unsigned pauses; } host = {first, end, 0};
  running = kernel, launch.host = &host;
  launch.next_block = [](void* at, u64* block) {
    Host& host = *(Host*)at;
    return host.pauses = 0, (*block = host.next++) < host.end;
  };
  launch.call = [](void* at, unsigned, const Call* call, u64*) {
    if (call->kind != PAUSE) die("a kernel trapped");
    return relax(((Host*)at)->pauses++), true;
  };
  kernel->run_blocks(&launch);
}

// A kernel may count on neither: that its blocks run at the same time, or that they do not.
static void run_grid(const Kernel* kernel, const Launch& launch, bool is_cooperative) {
  static const bool traces = setting("STAND_IN_TRACE_KERNELS", 0), all_at_once = setting("STAND_IN_RESIDENT_BLOCKS", 0);
  u64 blocks = (u64)launch.blocks.x * launch.blocks.y * launch.blocks.z;
  if (traces) fprintf(stderr, "PE %ld runs %s. Blocks: %zu.\n", setting("ANYSHMEM_RANK", 0), kernel->name.c_str(), (size_t)blocks);
  std::vector<std::thread> others;
  // The exception: the few blocks that share a row of a norm wait for each other.
  is_cooperative |= kernel->name.find("spread_norm") != std::string::npos;
  for (; (is_cooperative || all_at_once) && blocks > 1; blocks--) others.emplace_back(run_blocks, kernel, launch, blocks - 1, blocks);
  run_blocks(kernel, launch, 0, blocks);
  for (std::thread& other : others) other.join();
}

static int queue_kernel(const Kernel* kernel, Index blocks, Index threads, hipStream_t stream, void** arguments, bool is_cooperative) {
  if (int status = check_block(blocks.x ? threads.x * threads.y * threads.z : 0)) return status;
  std::vector<std::vector<uintptr_t>> copies;
  for (size_t index = 0; index < kernel->entry->parameters; index++) {
    auto& words = copies.emplace_back((kernel->entry->sizes[index] + 7) / 8);
    memcpy(words.data(), arguments[index], kernel->entry->sizes[index]);
    for (uintptr_t& word : words) word = translate(word);
  }
  return stream->push([=]() mutable {
    std::vector<void*> pointers;
    for (auto& words : copies) pointers.push_back(words.data());
    Launch launch{};
    launch.invoke = kernel->entry->invoke, launch.arguments = pointers.data(), launch.blocks = blocks, launch.threads = threads;
    run_grid(kernel, launch, is_cooperative);
  });
}

extern "C" {

// It counts at 100 MHz, as on an MI300X.
u64 wall_clock64() { return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(10); }

int hipRuntimeGetVersion(int* version) { return *version = setting("STAND_IN_HIP", 71400000), 0; }
const char* hipGetErrorName(int) { return "hipErrorStandIn"; }
const char* hipGetErrorString(int) { return "the stand-in refuses"; }
int hipGetLastError() { return std::exchange(last_error, 0); }

int hipGetDeviceCount(int* count) {
  // The real one makes threads too, after which the environment cannot be changed.
  static std::once_flag once;
  std::call_once(once, [] { std::thread([] { pause(); }).detach(); });
  return *count = gpus(), setting("STAND_IN_HIP_STATUS", *count ? 0 : NO_DEVICE);
}

int hipGetDevice(int* ordinal) { return *ordinal = device, 0; }
int hipSetDevice(int ordinal) { return ordinal < 0 || ordinal >= gpus() ? fail(INVALID_DEVICE) : (device = ordinal, 0); }

int hipGetDevicePropertiesR0600(char* properties, int) {
  memset(properties, 0, 1472);
  return strcpy(properties + 1160, getenv("STAND_IN_TARGET") ?: "gfx942:sramecc+:xnack-"), 0;
}

int hipDeviceGetAttribute(int* value, int attribute, int) {
  if (attribute == 74) return *value = 64 << 10, 0;
  return attribute == 63 ? (*value = setting("STAND_IN_MULTIPROCESSORS", 2), 0) : attribute == 10017 ? (*value = setting("STAND_IN_STATED_KHZ", 100000), 0) : fail(INVALID_VALUE);
}

int hipDeviceGetP2PAttribute(int* value, int attribute, int, int) { return *value = attribute == 2, 0; }
int hipDeviceGetPCIBusId(char* id, int size, int ordinal) { return snprintf(id, size, "0000:%02x:00.0", ordinal), 0; }
int hipDeviceGetByPCIBusId(int* ordinal, const char* id) { return sscanf(id, "0000:%x", ordinal) == 1 ? 0 : fail(INVALID_VALUE); }
int hipDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 1, *greatest = -1, 0; }

int hipMemGetInfo(size_t* free, size_t* total) { return *free = *total = device_memory(), 0; }

int hipMalloc(void** address, size_t bytes) {
  if (bytes > device_memory() || posix_memalign(address, 256, bytes)) return fail(OUT_OF_MEMORY);
  return memset(*address, 0xa5, bytes), 0;
}

int hipDeviceSynchronize() { return stick_if("STAND_IN_STUCK_finish"), wait_for_device(), 0; }

int hipFree(void* address) { return stick_if("STAND_IN_STUCK_freeing"), wait_for_device(), free(address), 0; }

int hipHostMalloc(void** host, size_t bytes, unsigned) {
  if (capture_mode != RELAXED) die("an allocation could have ruined a capture");
  *host = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  std::lock_guard guard(lock);
  // An old size of zero asks for a second mapping of the same pages.
  pinned[*host] = mremap(*host, 0, bytes, MREMAP_MAYMOVE);
  return pinned[*host] == MAP_FAILED ? fail(OUT_OF_MEMORY) : 0;
}

int hipHostRegister(uintptr_t host, size_t bytes, unsigned) {
  stick_if("STAND_IN_STUCK_pinning");
  std::lock_guard guard(lock);
  auto reserved = (uintptr_t)mmap(nullptr, bytes + 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return registered[host] = {reserved + host % 4096, bytes}, 0;
}

int hipHostUnregister(uintptr_t host) {
  stick_if("STAND_IN_STUCK_unpinning");
  wait_for_device();
  std::lock_guard guard(lock);
  return registered.erase(host) ? 0 : fail(NOT_REGISTERED);
}

int hipHostGetDevicePointer(void** address, void* host, unsigned) {
  std::lock_guard guard(lock);
  if (pinned.count(host)) return *address = pinned[host], 0;
  if (!registered.count((uintptr_t)host)) return fail(INVALID_VALUE);
  return *address = (void*)registered[(uintptr_t)host].device, 0;
}

int hipMemcpyAsync(uintptr_t dst, uintptr_t src, size_t bytes, int, hipStream_t stream) {
  return stream->push([bytes, dst = translate(dst), src = translate(src)] { memcpy((void*)dst, (void*)src, bytes); });
}

int hipMemsetAsync(void* dst, int value, size_t bytes, hipStream_t stream) {
  return stream->push([=] { memset(dst, value, bytes); });
}

int hipStreamCreateWithPriority(hipStream_t* stream, unsigned, int priority) {
  std::lock_guard guard(lock);
  streams.insert(*stream = new ihipStream_t);
  (*stream)->hardware = take_queue(priority);
  // As a framework's stream is, with work that we never see.
  if (long millis = setting("STAND_IN_BUSY_MILLIS", 0)) (*stream)->push([=] { usleep(1000 * millis); });
  return std::thread(&ihipStream_t::serve, *stream).detach(), 0;
}

int hipStreamDestroy(hipStream_t stream) {
  std::lock_guard guard(stream->mutex);
  return stream->hardware->streams--, stream->is_destroyed = true, stream->changed.notify_one(), 0;
}

int hipStreamGetCaptureInfo(hipStream_t stream, int* status, unsigned long long* id) {
  std::lock_guard guard(stream->mutex);
  return *status = stream->capture.has_value(), *id = stream->capture_id, 0;
}

int hipStreamQuery(hipStream_t stream) {
  std::lock_guard guard(stream->mutex);
  return stream->capture ? fail(CAPTURE_UNSUPPORTED) : stream->pending ? fail(NOT_READY) : 0;
}

int hipStreamBeginCapture(hipStream_t stream, int) {
  std::lock_guard guard(stream->mutex);
  static std::atomic<unsigned long long> captures;
  return stream->capture ? fail(ILLEGAL_STATE) : (stream->capture.emplace(), stream->capture_id = ++captures, 0);
}

int hipStreamEndCapture(hipStream_t stream, Graph** graph) {
  std::lock_guard guard(stream->mutex);
  return stream->capture ? (*graph = new Graph(*std::exchange(stream->capture, {})), 0) : fail(ILLEGAL_STATE);
}

int hipGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) { return *executable = new Graph(*graph), 0; }
int hipGraphDestroy(Graph* graph) { return delete graph, 0; }
int hipGraphExecDestroy(Graph* graph) { return delete graph, 0; }

int hipGraphLaunch(Graph* graph, hipStream_t stream) {
  return stream->push([list = *graph] { for (const Work& work : list) work(); });
}

int hipEventCreate(Stamp** event) { return *event = new Stamp(new Stamp::element_type(1)), 0; }
int hipThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }

int hipEventQuery(Stamp* event) {
  if (capture_mode != RELAXED) die("a query could have ruined another thread's capture");
  return **event ? 0 : fail(NOT_READY);
}

int hipEventRecord(Stamp* event, hipStream_t stream) {
  event->reset(new Stamp::element_type(0));
  return stream->push([stamp = *event] { *stamp = wall_clock64(); });
}

int hipStreamWaitEvent(hipStream_t stream, Stamp* event, unsigned) {
  return stream->push([stamp = *event] { for (unsigned polls = 0; !*stamp;) relax(polls++); });
}

int hipEventElapsedTime(float* millis, Stamp* start, Stamp* end) {
  return **start && **end ? (*millis = (long long)(**end - **start) / 1e5, 0) : fail(NOT_READY);
}

// An image is the path of the shared object that the stand-in hiprtc built.
int hipModuleLoadData(void** module, const char* image) {
  if (!(*module = dlopen(image, RTLD_NOW))) fprintf(stderr, "%s\n", dlerror());
  return *module ? 0 : fail(INVALID_IMAGE);
}

int hipModuleGetFunction(Kernel** kernel, void* module, const char* name) {
  auto entry = (const Entry*)dlsym(module, (std::string("anyshmem_entry_") + name).c_str());
  if (!entry) return fail(NOT_FOUND);
  *kernel = new Kernel{name, entry, (void (*)(const Launch*))dlsym(module, "anyshmem_run"), (unsigned (*)())dlsym(module, "stand_in_thread_in_block")};
  return 0;
}

int hipModuleGetGlobal(void** address, size_t* bytes, void* module, const char* name) {
  Dl_info file;
  ElfW(Sym)* symbol;
  if (!(*address = dlsym(module, name)) || !dladdr1(*address, &file, (void**)&symbol, RTLD_DL_SYMENT)) return fail(NOT_FOUND);
  return *bytes = symbol->st_size, 0;
}

int hipFuncGetAttribute(int* value, int attribute, void*) { return *value = attribute == 0 ? 1024 : 0, 0; }
int hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, void*, int, size_t) { return *blocks = 2, 0; }

int hipModuleLaunchKernel(const Kernel* kernel, unsigned bx, unsigned by, unsigned bz, unsigned tx, unsigned ty,
                          unsigned tz, unsigned, hipStream_t stream, void** arguments, void**) {
  return queue_kernel(kernel, {bx, by, bz}, {tx, ty, tz}, stream, arguments, false);
}

int hipModuleLaunchCooperativeKernel(const Kernel* kernel, unsigned bx, unsigned by, unsigned bz, unsigned tx,
                                     unsigned ty, unsigned tz, unsigned, hipStream_t stream, void** arguments) {
  return queue_kernel(kernel, {bx, by, bz}, {tx, ty, tz}, stream, arguments, true);
}

// What the code that clang adds to a relinked library calls.
void* __hipRegisterFatBinary(void* code) { return code; }
void __hipUnregisterFatBinary(void*) {}
void __hipRegisterFunction() {}
void __hipRegisterVar() {}
int __hipPopCallConfiguration() { return INVALID_VALUE; }
int hipLaunchKernel() { return INVALID_VALUE; }
}
