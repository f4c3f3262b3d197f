/* Contexts, modules and context limits take memory unasked. Each is made, measured, and undone if it does not fit. */
#include "limiter.h"

static atomic_int primary_references[MAX_DEVICES];

static bool fits_with_context(struct gpu *gpu, uint64_t held_before) {
    pthread_mutex_lock(&mutex);
    if (gpu)
        gpu->has_context = true;
    pthread_mutex_unlock(&mutex);
    return still_fits(gpu, held_before, WITH_OVERHEAD);
}

static bool primary_is_active(int device) {
    unsigned flags;
    int active = 0;
    return DRIVER(cuDevicePrimaryCtxGetState)(device, &flags, &active) == OK && active;
}

status cuDevicePrimaryCtxRetain(handle *context, int device) {
    struct gpu *gpu;
    bool was_active = primary_is_active(device);
    status result = gpu_of_device(device, &gpu) ?: DRIVER(cuDevicePrimaryCtxRetain)(context, device);
    if (result != OK)
        return result;
    primary_references[device]++;
    if (was_active || fits_with_context(gpu, held_bytes(gpu)))
        return OK;
    cuDevicePrimaryCtxRelease_v2(device);
    return OUT_OF_MEMORY;
}

static status end_primary(int device, status end(int), bool is_reset) {
    struct gpu *gpu;
    status result = gpu_of_device(device, &gpu);
    if (result != OK)
        return result;
    if (is_reset || --primary_references[device] <= 0)
        settle_launches(true);
    if ((result = end(device)) == OK && (is_reset || !primary_is_active(device)))
        forget_context(gpu, NULL);
    return result;
}

status cuDevicePrimaryCtxRelease(int device) { return end_primary(device, DRIVER(cuDevicePrimaryCtxRelease), false); }
status cuDevicePrimaryCtxRelease_v2(int device) { return end_primary(device, DRIVER(cuDevicePrimaryCtxRelease_v2), false); }
status cuDevicePrimaryCtxReset(int device) { return end_primary(device, DRIVER(cuDevicePrimaryCtxReset), true); }
status cuDevicePrimaryCtxReset_v2(int device) { return end_primary(device, DRIVER(cuDevicePrimaryCtxReset_v2), true); }

static status keep_context(struct gpu *gpu, handle context, status destroy(handle)) {
    pthread_mutex_lock(&mutex);
    table_put((struct entry){.kind = CONTEXT, .key = (uintptr_t)context, .gpu = gpu});
    pthread_mutex_unlock(&mutex);
    if (fits_with_context(gpu, held_bytes(gpu)))
        return OK;
    destroy(context);
    return OUT_OF_MEMORY;
}

#define CREATE(destroy, call)                                                              \
    struct gpu *gpu;                                                                       \
    return gpu_of_device(device, &gpu) ?: call ?: keep_context(gpu, *context, destroy)

status cuCtxCreate_v2(handle *context, unsigned flags, int device) {
    CREATE(cuCtxDestroy_v2, DRIVER(cuCtxCreate_v2)(context, flags, device));
}

status cuCtxCreate_v3(handle *context, void *affinities, int count, unsigned flags, int device) {
    CREATE(cuCtxDestroy_v2, DRIVER(cuCtxCreate_v3)(context, affinities, count, flags, device));
}

status cuCtxCreate_v4(handle *context, void *parameters, unsigned flags, int device) {
    CREATE(cuCtxDestroy_v2, DRIVER(cuCtxCreate_v4)(context, parameters, flags, device));
}

status cuGreenCtxCreate(handle *context, handle resources, int device, unsigned flags) {
    CREATE(cuGreenCtxDestroy, DRIVER(cuGreenCtxCreate)(context, resources, device, flags));
}

static status destroy_context(handle context, status destroy(handle), struct gpu **gpu) {
    settle_launches(true);
    status result = destroy(context);
    LOCK(&mutex);
    struct entry *entry = result == OK ? table_find(CONTEXT, (uintptr_t)context) : NULL;
    *gpu = entry ? entry->gpu : NULL;
    if (entry)
        table_remove(entry);
    return result;
}

status cuCtxDestroy_v2(handle context) {
    struct gpu *gpu;
    status result = destroy_context(context, DRIVER(cuCtxDestroy_v2), &gpu);
    forget_context(gpu, context);
    return result;
}

/* Its allocations are the primary context's, which may end with it. */
status cuGreenCtxDestroy(handle context) {
    struct gpu *gpu;
    status result = destroy_context(context, DRIVER(cuGreenCtxDestroy), &gpu);
    if (gpu && !primary_is_active(gpu->device))
        forget_context(gpu, NULL);
    update(gpu, WITH_OVERHEAD);
    return result;
}

status cuCtxSetLimit(int limit, size_t value) {
    struct gpu *gpu;
    size_t earlier = 0;
    DRIVER(cuCtxGetLimit)(&earlier, limit);
    status result = current_gpu(&gpu) ?: DRIVER(cuCtxSetLimit)(limit, value);
    if (result != OK || still_fits(gpu, held_bytes(gpu), WITH_OVERHEAD))
        return result;
    DRIVER(cuCtxSetLimit)(limit, earlier);
    update(gpu, WITH_OVERHEAD);
    return OUT_OF_MEMORY;
}

static status keep_module(const handle *module, status result) {
    struct gpu *gpu;
    if (result != OK || current_gpu(&gpu) != OK || still_fits(gpu, held_bytes(gpu), WITH_OVERHEAD))
        return result;
    cuModuleUnload(*module);
    return OUT_OF_MEMORY;
}

status cuModuleLoad(handle *module, const char *path) { return keep_module(module, DRIVER(cuModuleLoad)(module, path)); }

status cuModuleLoadData(handle *module, const void *image) {
    return keep_module(module, DRIVER(cuModuleLoadData)(module, image));
}

status cuModuleLoadDataEx(handle *module, const void *image, unsigned count, void *options, void **values) {
    return keep_module(module, DRIVER(cuModuleLoadDataEx)(module, image, count, options, values));
}

status cuModuleLoadFatBinary(handle *module, const void *image) {
    return keep_module(module, DRIVER(cuModuleLoadFatBinary)(module, image));
}

status cuModuleUnload(handle module) {
    struct gpu *gpu;
    status result = DRIVER(cuModuleUnload)(module);
    current_gpu(&gpu);
    update(gpu, WITH_OVERHEAD);
    return result;
}
