/* A stand-in for NVSHMEM's host library. It moves no data, and dies where the real one does. */
#include "stand_in.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <unistd.h>

#define HEAP ((size_t)1 << 40)
#define HEAP_SIZE ((size_t)128 << 30)

static int status, rank, n_pes, teams = 6, team_pool;
static size_t used = 1 << 20;

static int device(void) {
    int (*get)(int *) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxGetDevice");
    int ordinal;
    if (get(&ordinal) != 0) exit(255);
    return ordinal;
}

static void team_call(void) {
    device();
    if (status == 3) exit(255);
}

void nvshmemx_vendor_get_version_info(int *major, int *minor, int *patch) {
    long version = setting("STAND_IN_VERSION", 30405);
    *major = version / 10000, *minor = version / 100 % 100, *patch = version % 100;
}

int nvshmemx_get_uniqueid(int *id) {
    const char *interface = getenv("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME");
    record("listen on %s", interface ? interface : "an outward interface");
    /* This library has no run path, like those that are built from source. */
    return dlopen("nvshmem_bootstrap_uid.so.3", RTLD_NOW) ? 0 : 7;
}

int nvshmemx_set_attr_uniqueid_args(int my_rank, int size, void *id, void *attributes) {
    return rank = my_rank, n_pes = size, 0;
}

static _Atomic int is_starting;

/* The real one crashes a process that exits during its start-up. */
__attribute__((destructor)) static void tear_down(void) {
    if (is_starting) raise(SIGABRT);
}

int nvshmemx_hostlib_init_attr(unsigned flags, void *attributes) {
    is_starting = 1;
    record("init on device %d", device());
    while (setting("STAND_IN_ABSENT_PE", 0)) pause();
    is_starting = 0;
    if (setting("STAND_IN_BROKEN_MULTICAST", 0) && !setting("NVSHMEM_DISABLE_NVLS", 0)) exit(255);
    if (setting("STAND_IN_SINGLETON", 0)) rank = 0, n_pes = 1;
    status = setting("STAND_IN_STATUS", 2);
    int has_multicast = n_pes > 1 && setting("STAND_IN_MULTICAST", 0) && !setting("NVSHMEM_DISABLE_NVLS", 0);
    team_pool = !(has_multicast && setting("STAND_IN_LOST_TEAMS", 0));
    if (setting("STAND_IN_IBGDA", 0)) dlopen("nvshmem_transport_ibgda.so.3", RTLD_NOW);
    void *transport = dlopen("nvshmem_transport_ibrc.so.3", RTLD_NOW);
    if (transport && !setting("STAND_IN_ADAPTER", 0)) dlclose(transport);
    if (setting("STAND_IN_LOADS_GDRCOPY", 0)) dlopen("libgdrapi.so.2", RTLD_LAZY);
    return 0;
}

/* The device state has `job_connectivity` at byte 32, and `team_pool` at byte 96. */
int nvshmemx_cumodule_init(int *state) {
    state[8] = setting("STAND_IN_ADAPTER", 0) ? 4 : 2;
    *(int **)&state[24] = &team_pool;
    return 0;
}

int nvshmemx_init_status(void) { return status; }
void nvshmemx_hostlib_finalize(void) { status = 0; }
int nvshmem_my_pe(void) { return rank; }
int nvshmem_n_pes(void) { return n_pes; }
int nvshmem_team_my_pe(int team) { return rank; }

/* Team 2 is this host's. Several hosts have their ranks in blocks, or in turns. */
#define HOSTS setting("STAND_IN_HOSTS", 1)
int nvshmem_team_n_pes(int team) { return team == 2 ? n_pes / HOSTS : n_pes; }
int nvshmem_team_translate_pe(int team, int pe, int other) {
    if (!team_pool) raise(SIGSEGV);
    if (team != 2) return pe;
    return setting("STAND_IN_ROUND_ROBIN", 0) ? rank % HOSTS + pe * HOSTS : rank - rank % (n_pes / HOSTS) + pe;
}

size_t nvshmem_align(size_t align, size_t bytes) {
    device();
    if (!team_pool) raise(SIGSEGV);
    used = (used + align - 1) / align * align + bytes;
    if (used > HEAP_SIZE) exit(255);
    return HEAP + used - bytes;
}

size_t nvshmem_ptr(size_t address, int pe) {
    if (pe != rank && setting("STAND_IN_REMOTE", 0)) return 0;
    return address - HEAP < HEAP_SIZE ? address + (pe == rank ? 0 : HEAP) : 0;
}

int nvshmem_team_split_strided(int parent, int start, int stride, int size, void *config, long mask,
                               int *team) {
    team_call();
    while (setting("STAND_IN_ROUND_ROBIN", 0)) pause();
    return teams == 32 ? 7 : (*team = teams++, 0);
}

int nvshmemx_barrier_on_stream(int team, void *stream) {
    team_call();
    record("barrier of team %d", team);
    return 0;
}

void nvshmemx_putmem_on_stream(size_t dst, size_t src, size_t bytes, int pe, void *stream) {
    device();
    record("put %#zx %#zx %#zx to %d", dst, src, bytes, pe);
}

void nvshmemx_signal_op_on_stream(size_t word, uint64_t value, int op, int pe, void *stream) {
    device();
    record("signal %#zx op %d value %lu to %d", word, op, value, pe);
}

void nvshmemx_putmem_signal_on_stream(size_t dst, size_t src, size_t bytes, size_t word,
                                      uint64_t value, int op, int pe, void *stream) {
    device();
    record("put and signal op %d", op);
}

int nvshmemx_alltoallmem_on_stream(int team, size_t dst, size_t src, size_t bytes, void *stream) {
    team_call();
    record("alltoall %#zx", bytes);
    return 0;
}

int nvshmemx_float_sum_reduce_on_stream(int team, size_t dst, size_t src, size_t count,
                                        void *stream) {
    team_call();
    record("sum %#zx %#zx %#zx", dst, src, count);
    return 0;
}
