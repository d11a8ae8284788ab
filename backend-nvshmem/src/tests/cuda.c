/* A stand-in for the CUDA driver. A context is its device's ordinal plus one. */
#include "stand_in.h"

#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

static _Thread_local uintptr_t current;
static int capturing;

static void *idle(void *unused) {
    pause();
    return unused;
}

int cuInit(unsigned flags) {
    pthread_t thread; /* The real one makes threads too. */
    pthread_create(&thread, NULL, idle, NULL);
    return setting("STAND_IN_CUDA_STATUS", setting("STAND_IN_GPUS", 1) ? 0 : 100);
}

/* NVRTC 13 calls this without checking that it exists. */
int cuGetExportTable(const void **table, const void *id) { return 801; }

int cuDriverGetVersion(int *version) { return *version = setting("STAND_IN_CUDA", 13000), 0; }
int cuDeviceGetCount(int *count) { return *count = setting("STAND_IN_GPUS", 1), 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetPCIBusId(char *id, int size, int device) {
    return snprintf(id, size, "0000:%02x:00.0", device), 0;
}

int cuDeviceGetByPCIBusId(int *device, const char *id) {
    return sscanf(id, "0000:%x", device) == 1 && *device < setting("STAND_IN_GPUS", 1) ? 0 : 101;
}

int cuDeviceGetP2PAttribute(int *value, int attribute, int from, int to) {
    return *value = setting("STAND_IN_NVLINK", 0), 0;
}

/* A module is its only variable. */
static int state[2048];
int cuModuleLoadData(void **module, const void *image) { return *module = state, 0; }
int cuModuleGetGlobal_v2(void **address, size_t *bytes, void *module, const char *name) {
    return *address = module, *bytes = sizeof state, 0;
}

/* An allocation is a word that is nonzero until it is freed. */
int cuPointerGetAttribute(unsigned *value, int attribute, const int *address) { return *address ? 0 : 1; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    if (attribute == 132) return *value = setting("STAND_IN_MULTICAST", 0), 0;
    *value = attribute == 16 ? 132 : attribute == 75 ? 9 : attribute == 122;
    return 0;
}

int cuDevicePrimaryCtxRetain(uintptr_t *context, int device) {
    record("context on device %d", device);
    return *context = device + 1, 0;
}

int cuCtxGetCurrent(uintptr_t *context) { return *context = current, 0; }
int cuCtxSetCurrent(uintptr_t context) { return current = context, 0; }
int cuCtxGetDevice(int *device) { return current ? (*device = current - 1, 0) : 201; }
int cuCtxGetExecAffinity(unsigned affinity[2], int kind) {
    affinity[1] = setting("STAND_IN_MPS_SHARE", 0);
    return affinity[1] ? 0 : 224;
}

/* These give their handle, or their size, as their status. */
int cuStreamQuery(size_t stream) { return stream; }
int cuEventQuery(size_t event) { return event; }
int cuMemAlloc_v2(size_t *address, size_t bytes) { return *address = 0x1000, bytes % 1000; }
int cuModuleGetFunction(void **kernel, size_t module, const char *name) { return module; }

int cuStreamBeginCapture_v2(void *stream, int mode) { return capturing = 1, 0; }
int cuStreamEndCapture(void *stream, void **graph) { return capturing = 0, 0; }
int cuStreamGetCaptureInfo_v2(void *stream, int *status) { return *status = capturing, 0; }
int cuMemcpyAsync(size_t dst, const uint64_t *src, size_t bytes, void *stream) {
    if (src == (void *)state) return memcpy((void *)dst, src, bytes), 0;
    record("copy %#zx = %lu", dst, *src);
    return 0;
}
