/* The simulated hardware, as both libraries see it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

#define MAX_GPUS 64

enum gpu_state { GPU_HEALTHY, GPU_LOST, GPU_IN_MIG_MODE };

#define MAX_TENANTS 128
#define PERIOD_NS 100000000ull
#define PERIODS 64
#define MAX_CGROUPS 16

/* A process that uses a GPU. */
struct tenant {
    _Atomic uint64_t bytes;
    _Atomic uint64_t periods[PERIODS]; /* the period's number << 32 | the nanoseconds of it spent on kernels */
};

/* The state of a GPU that all processes share. */
struct board {
    _Atomic uint64_t busy_until_ns;
    struct tenant tenants[MAX_TENANTS];
    struct {
        char path[256];
        uint64_t limit_bytes;
    } cgroups[MAX_CGROUPS];
};

struct gpu {
    unsigned minor, state, architecture, brand, pci_bus, pci_device_id;
    int capability_major, capability_minor, multiprocessors;
    unsigned long long total_bytes, reserved_bytes;
    char uuid[41], name[64];

    int node; /* the open device node, or -1 */
    struct board *board;
    struct tenant *self; /* null until this process uses the GPU */
};

struct machine {
    char driver_version[32];
    int cuda_version;
    bool driver_loaded; /* /dev/nvidiactl is there */
    bool hides_pids;    /* as drivers before 550 do, by giving the host's */
    bool uvm_loaded;    /* /dev/nvidia-uvm is there */
    unsigned gpu_count; /* only the GPUs whose device nodes are there */
    struct gpu gpus[MAX_GPUS];
};

struct machine *machine(void);

uint64_t clock_ns(void);

/* -1 if the slot is free, and 0 if its process is in a PID namespace that the caller cannot see. */
int tenant_pid(struct gpu *gpu, int slot);

/* What all processes, in any container, have allocated on the GPU. */
uint64_t gpu_used_bytes(struct gpu *gpu);

/* False if there is no room. Callers of these two must not overlap. */
bool gpu_take(struct gpu *gpu, uint64_t bytes);
void gpu_give_back(struct gpu *gpu, uint64_t bytes);

/* The GPU runs one kernel at a time, in the order of their launches. Returns when this one ends. */
uint64_t gpu_run(struct gpu *gpu, uint64_t not_before_ns, uint64_t duration_ns);

#pragma GCC visibility pop
