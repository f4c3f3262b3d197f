/* libnvidia-ml.so.1 for simulated GPUs. A device handle is a pointer to its struct gpu. */
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "gpus.h"
#include "nvml_api.h"

enum { ARCHITECTURE_AMPERE = 7, MIG_MEMORY_GIB = 40, ADDRESSING_NONE = 0 };

static atomic_int clients;

#define REQUIRE(valid)                                                                                                 \
    do {                                                                                                               \
        if (clients <= 0)                                                                                              \
            return NVML_UNINITIALIZED;                                                                                 \
        if (!(valid))                                                                                                  \
            return NVML_INVALID_ARGUMENT;                                                                              \
    } while (0)

#define REQUIRE_GPU(gpu, valid) REQUIRE((gpu) >= machine()->gpus && (gpu) < machine()->gpus + machine()->gpu_count && (valid))

static nvml_status copy_text(char *to, unsigned size, const char *text) {
    if (strlen(text) >= size)
        return NVML_INSUFFICIENT_SIZE;
    strcpy(to, text);
    return NVML_SUCCESS;
}

const char *nvmlErrorString(nvml_status status) {
    switch (status) {
    case NVML_SUCCESS: return "Success";
    case NVML_UNINITIALIZED: return "Uninitialized";
    case NVML_INVALID_ARGUMENT: return "Invalid Argument";
    case NVML_NOT_SUPPORTED: return "Not Supported";
    case NVML_NOT_FOUND: return "Not Found";
    case NVML_INSUFFICIENT_SIZE: return "Insufficient Size";
    case NVML_DRIVER_NOT_LOADED: return "Driver Not Loaded";
    case NVML_GPU_IS_LOST: return "GPU is lost";
    case NVML_ARGUMENT_VERSION_MISMATCH: return "Argument version mismatch";
    }
    return "Unknown Error";
}

nvml_status nvmlInit_v2(void) {
    if (!machine()->driver_loaded)
        return NVML_DRIVER_NOT_LOADED;
    clients++;
    return NVML_SUCCESS;
}

nvml_status nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    return nvmlInit_v2();
}

nvml_status nvmlShutdown(void) {
    REQUIRE(true);
    clients--;
    return NVML_SUCCESS;
}

nvml_status nvmlSystemGetDriverVersion(char *version, unsigned size) {
    REQUIRE(version);
    return copy_text(version, size, machine()->driver_version);
}

nvml_status nvmlSystemGetCudaDriverVersion_v2(int *version) {
    REQUIRE(version);
    *version = machine()->cuda_version;
    return NVML_SUCCESS;
}

nvml_status nvmlSystemGetCudaDriverVersion(int *version) { return nvmlSystemGetCudaDriverVersion_v2(version); }

nvml_status nvmlDeviceGetCount_v2(unsigned *count) {
    REQUIRE(count);
    *count = machine()->gpu_count;
    return NVML_SUCCESS;
}

nvml_status nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **gpu) {
    REQUIRE(gpu && index < machine()->gpu_count);
    if (machine()->gpus[index].state == GPU_LOST)
        return NVML_GPU_IS_LOST;
    *gpu = &machine()->gpus[index];
    return NVML_SUCCESS;
}

nvml_status nvmlDeviceGetHandleByUUID(const char *uuid, struct gpu **gpu) {
    REQUIRE(uuid && gpu);
    for (unsigned index = 0; index < machine()->gpu_count; index++)
        if (strcmp(machine()->gpus[index].uuid, uuid) == 0)
            return nvmlDeviceGetHandleByIndex_v2(index, gpu);
    return NVML_NOT_FOUND;
}

nvml_status nvmlDeviceGetName(struct gpu *gpu, char *name, unsigned size) {
    REQUIRE_GPU(gpu, name);
    return copy_text(name, size, gpu->name);
}

nvml_status nvmlDeviceGetUUID(struct gpu *gpu, char *uuid, unsigned size) {
    REQUIRE_GPU(gpu, uuid);
    return copy_text(uuid, size, gpu->uuid);
}

#define NUMBER_QUERY(function, value)                                                                                  \
    nvml_status function(struct gpu *gpu, unsigned *out) {                                                             \
        REQUIRE_GPU(gpu, out);                                                                                         \
        *out = (value);                                                                                                \
        return NVML_SUCCESS;                                                                                           \
    }

NUMBER_QUERY(nvmlDeviceGetIndex, (unsigned)(gpu - machine()->gpus))
NUMBER_QUERY(nvmlDeviceGetMinorNumber, gpu->minor)
NUMBER_QUERY(nvmlDeviceGetArchitecture, gpu->architecture)
NUMBER_QUERY(nvmlDeviceGetBrand, gpu->brand)

nvml_status nvmlDeviceGetAddressingMode(struct gpu *gpu, unsigned version_and_mode[2]) {
    REQUIRE_GPU(gpu, version_and_mode);
    version_and_mode[1] = ADDRESSING_NONE;
    return NVML_SUCCESS;
}

nvml_status nvmlDeviceGetCudaComputeCapability(struct gpu *gpu, int *major, int *minor) {
    REQUIRE_GPU(gpu, major && minor);
    *major = gpu->capability_major;
    *minor = gpu->capability_minor;
    return NVML_SUCCESS;
}

nvml_status nvmlDeviceGetMigMode(struct gpu *gpu, unsigned *current, unsigned *pending) {
    REQUIRE_GPU(gpu, current && pending);
    if (gpu->architecture < ARCHITECTURE_AMPERE || gpu->total_bytes >> 30 < MIG_MEMORY_GIB)
        return NVML_NOT_SUPPORTED;
    *current = *pending = gpu->state == GPU_IN_MIG_MODE;
    return NVML_SUCCESS;
}

nvml_status nvmlDeviceGetMemoryInfo_v2(struct gpu *gpu, struct nvml_memory_v2 *memory) {
    REQUIRE_GPU(gpu, memory);
    if (memory->version != NVML_MEMORY_V2)
        return NVML_ARGUMENT_VERSION_MISMATCH;
    memory->total = gpu->total_bytes;
    memory->reserved = gpu->reserved_bytes;
    memory->used = gpu_used_bytes(gpu);
    memory->free = memory->total - memory->reserved - memory->used;
    return NVML_SUCCESS;
}

struct nvml_memory {
    unsigned long long total, free, used; /* used includes what the driver reserves */
};

nvml_status nvmlDeviceGetMemoryInfo(struct gpu *gpu, struct nvml_memory *memory) {
    REQUIRE_GPU(gpu, memory);
    unsigned long long used = gpu->reserved_bytes + gpu_used_bytes(gpu);
    *memory = (struct nvml_memory){gpu->total_bytes, gpu->total_bytes - used, used};
    return NVML_SUCCESS;
}

nvml_status nvmlDeviceGetPciInfo_v3(struct gpu *gpu, struct nvml_pci *pci) {
    REQUIRE_GPU(gpu, pci);
    *pci = (struct nvml_pci){.bus = gpu->pci_bus, .device_id = gpu->pci_device_id};
    snprintf(pci->legacy_bus_id, sizeof pci->legacy_bus_id, "0000:%02X:00.0", gpu->pci_bus & 0xff);
    snprintf(pci->bus_id, sizeof pci->bus_id, "00000000:%02X:00.0", gpu->pci_bus & 0xff);
    return NVML_SUCCESS;
}
