/* What NVML has measured of this process. */
#include <stdlib.h>
#include <unistd.h>

#include "limiter.h"

#define MOST_ROWS 4096
#define SMALLEST_CONTEXT_BYTES (64 * MIB)

/* The program may shut NVML down as often as it started it, or more often. */
static bool find_device(const struct gpu *gpu, handle *device) {
    return DRIVER(nvmlDeviceGetHandleByUUID)(gpu->uuid, device) == OK ||
           (DRIVER(nvmlInit_v2)() == OK && DRIVER(nvmlDeviceGetHandleByUUID)(gpu->uuid, device) == OK);
}

enum listing nvml_own_bytes(const struct gpu *gpu, uint64_t *bytes) {
    handle device;
    unsigned count = MOST_ROWS, self = (unsigned)getpid();
    struct nvml_process *rows = malloc(count * sizeof *rows);
    bool answered = rows && find_device(gpu, &device) &&
                    DRIVER(nvmlDeviceGetComputeRunningProcesses_v3)(device, &count, rows) == OK;
    enum listing listing = answered ? NOT_LISTED : NO_ANSWER;
    for (unsigned i = 0; listing == NOT_LISTED && i < count; i++)
        if (rows[i].pid == self && rows[i].bytes != UINT64_MAX) {
            *bytes = rows[i].bytes;
            listing = LISTED;
        }
    free(rows);
    return listing;
}

/* Processes in other containers are not listed, but their memory gives them away. */
static bool has_company(const struct gpu *gpu, handle device) {
    struct nvml_memory_v2 memory = {.version = sizeof memory | 2u << 24};
    uint64_t own_bytes;
    return DRIVER(nvmlDeviceGetMemoryInfo_v2)(device, &memory) == OK && nvml_own_bytes(gpu, &own_bytes) == LISTED &&
           memory.used > own_bytes + SMALLEST_CONTEXT_BYTES;
}

/*
 * False also for a process that is alone on its GPU: its events need no second opinion.
 *
 * NVML looks five times a second, and puts all work since down to the process that has the GPU just then. So only
 * the mean of many answers is right, those of zero included.
 */
bool nvml_own_busy_percent(const struct gpu *gpu, uint64_t last_ns, double *percent) {
    static atomic_bool ever_sampled; /* never, under drivers that give the host's PIDs */
    handle device;
    if (!find_device(gpu, &device) || !has_company(gpu, device))
        return false;
    unsigned count = MOST_ROWS, self = (unsigned)getpid(), own_rows = 0, sum = 0;
    unsigned long long since_us = (now_ns(CLOCK_REALTIME) - last_ns) / 1000;
    struct nvml_sample *rows = malloc(count * sizeof *rows);
    status result = rows ? DRIVER(nvmlDeviceGetProcessUtilization)(device, rows, &count, since_us) : OUT_OF_MEMORY;
    for (unsigned i = 0; result == OK && i < count; i++)
        if (rows[i].pid == self && rows[i].busy_percent <= 100) {
            sum += rows[i].busy_percent;
            own_rows++;
        }
    free(rows);
    *percent = own_rows ? (double)sum / own_rows : 0;
    ever_sampled |= sum > 0;
    return ever_sampled && (result == OK || result == NVML_FOUND_NOTHING);
}
