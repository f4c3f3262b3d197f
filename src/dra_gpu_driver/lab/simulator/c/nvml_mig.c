/* Simulated NVML: MIG instances. Each GPU instance has one compute instance, which fills it. */
#include "nvml_state.h"

enum { ARCHITECTURE_AMPERE = 7, MIG_MEMORY_GIB = 40 };

static bool can_be_partitioned(struct gpu *gpu) {
    return gpu->architecture >= ARCHITECTURE_AMPERE && gpu->total_bytes >> 30 >= MIG_MEMORY_GIB && !gpu->unified_memory;
}

nvml_status nvmlDeviceGetMigMode(struct gpu *gpu, unsigned *current, unsigned *pending) {
    REQUIRE_GPU(gpu, current && pending);
    SUPPORTED(can_be_partitioned(gpu));
    *current = *pending = gpu->board->condition.mig_enabled;
    return NVML_SUCCESS;
}

NUMBER_QUERY(nvmlDeviceGetMaxMigDeviceCount, can_be_partitioned(gpu) ? MAX_INSTANCES : 0)
NUMBER_QUERY(nvmlDeviceGetGpuInstanceId, gpu->gpu_instance)
NUMBER_QUERY(nvmlDeviceGetComputeInstanceId, 0)

nvml_status nvmlDeviceGetMigDeviceHandleByIndex(struct gpu *gpu, unsigned index, struct gpu **instance) {
    REQUIRE_GPU(gpu, instance && gpu->gpu_instance == WHOLE_GPU && index < MAX_INSTANCES);
    return (*instance = mig_instance(gpu, index)) ? NVML_SUCCESS : NVML_NOT_FOUND;
}

struct nvml_attributes {
    unsigned multiprocessors, copy_engines, decoders, encoders, jpeg_engines, ofa_engines, gpu_slices, compute_slices;
    unsigned long long memory_mib;
};

nvml_status nvmlDeviceGetAttributes_v2(struct gpu *gpu, struct nvml_attributes *attributes) {
    REQUIRE_GPU(gpu, attributes);
    SUPPORTED(gpu->gpu_instance != WHOLE_GPU);
    *attributes = (struct nvml_attributes){
        .multiprocessors = (unsigned)gpu->multiprocessors,
        .copy_engines = gpu->slices,
        .decoders = gpu->slices / 2,
        .gpu_slices = gpu->slices,
        .compute_slices = gpu->slices,
        .memory_mib = gpu->total_bytes >> 20,
    };
    return NVML_SUCCESS;
}
