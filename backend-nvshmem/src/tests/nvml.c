/* A stand-in for NVML, with two GPUs whatever CUDA sees. A handle is its GPU's bus plus one. */
#include "stand_in.h"

#include <stdint.h>

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 2, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *gpu) { return *gpu = index + 1, 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, uintptr_t *gpu) {
    unsigned bus;
    return sscanf(id, "0000:%x", &bus) == 1 && bus < 2 ? (*gpu = bus + 1, 0) : 6;
}

/* Index 3 asks about atomics, and status 5 is "not supported". */
int nvmlDeviceGetP2PStatus(uintptr_t from, uintptr_t to, int index, int *status) {
    return *status = from == to || (index == 3 && !setting("STAND_IN_NVLINK", 0)) ? 5 : 0, 0;
}
