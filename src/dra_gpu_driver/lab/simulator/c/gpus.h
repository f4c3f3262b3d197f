/* The simulated hardware, as both libraries see it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

#define MAX_GPUS 64

enum gpu_state { GPU_HEALTHY, GPU_LOST, GPU_IN_MIG_MODE };

struct gpu {
    unsigned minor, state, architecture, brand, pci_bus, pci_device_id;
    int capability_major, capability_minor, multiprocessors;
    unsigned long long total_bytes, reserved_bytes;
    char uuid[41], name[64];

    int node;           /* the open device node, or -1 */
    int slot;           /* this process's slot on the node, or -1 */
    uint64_t own_bytes; /* what this process has allocated */
};

struct machine {
    char driver_version[32];
    int cuda_version;
    bool driver_loaded; /* /dev/nvidiactl is there */
    bool uvm_loaded;    /* /dev/nvidia-uvm is there */
    unsigned gpu_count; /* only the GPUs whose device nodes are there */
    struct gpu gpus[MAX_GPUS];
};

struct machine *machine(void);

/* What all processes, in any container, have allocated on the GPU. */
uint64_t gpu_used_bytes(struct gpu *gpu);

/* Changes what this process holds; false if that does not fit. Callers must not overlap. */
bool gpu_set_own_bytes(struct gpu *gpu, uint64_t bytes);

#pragma GCC visibility pop
