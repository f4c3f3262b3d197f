/* What the parts of the simulated NVML share. */
#pragma once

#include <stdatomic.h>

#include "gpus.h"
#include "nvml_api.h"

__attribute__((visibility("hidden"))) extern atomic_int clients;

#define REQUIRE(valid)                    \
    do {                                  \
        if (clients <= 0)                 \
            return NVML_UNINITIALIZED;    \
        if (!(valid))                     \
            return NVML_INVALID_ARGUMENT; \
    } while (0)

#define REQUIRE_GPU(gpu, valid)                                                                                  \
    do {                                                                                                         \
        REQUIRE((gpu) >= machine()->gpus && (void *)(gpu) < (void *)(machine() + 1) && (gpu)->board && (valid)); \
        if (gpu_is_lost(gpu))                                                                                    \
            return NVML_GPU_IS_LOST;                                                                             \
    } while (0)

#define SUPPORTED(condition)           \
    do {                               \
        if (!(condition))              \
            return NVML_NOT_SUPPORTED; \
    } while (0)

#define NUMBER_QUERY(function, value)                      \
    nvml_status function(struct gpu *gpu, unsigned *out) { \
        REQUIRE_GPU(gpu, out);                             \
        *out = (value);                                    \
        return NVML_SUCCESS;                               \
    }
