/* libcuda.so.1 for simulated GPUs: devices, contexts and memory. It runs no kernels. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "gpus.h"

#define STATUSES(X)                                                                                                    \
    X(CUDA_SUCCESS, 0, "no error")                                                                                     \
    X(CUDA_ERROR_INVALID_VALUE, 1, "invalid argument")                                                                 \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2, "out of memory")                                                                    \
    X(CUDA_ERROR_NOT_INITIALIZED, 3, "initialization error")                                                           \
    X(CUDA_ERROR_NO_DEVICE, 100, "no CUDA-capable device is detected")                                                 \
    X(CUDA_ERROR_INVALID_DEVICE, 101, "invalid device ordinal")                                                        \
    X(CUDA_ERROR_INVALID_CONTEXT, 201, "invalid device context")                                                       \
    X(CUDA_ERROR_NOT_SUPPORTED, 801, "operation not supported")                                                        \
    X(CUDA_ERROR_UNKNOWN, 999, "unknown error")

#define AS_ENUMERATOR(name, code, text) name = code,
typedef enum { STATUSES(AS_ENUMERATOR) } status;

enum { ATTRIBUTE_MULTIPROCESSORS = 16, ATTRIBUTE_PCI_BUS = 33, ATTRIBUTE_MAJOR = 75, ATTRIBUTE_MINOR = 76 };
enum { GRANULE_BYTES = 2 << 20, MAX_STACK_DEPTH = 32 };

/* Device memory is untouched host memory, so that copies work and large allocations cost nothing. */
struct allocation {
    char *start;
    size_t bytes;
    struct allocation *next;
};

struct context {
    int device, references;
    struct allocation *allocations;
    struct context *next; /* contexts are never freed, so that a stale handle is recognised */
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct gpu *devices[MAX_GPUS];
static struct context *primary[MAX_GPUS], *contexts;
static int device_count;
static __thread struct context *stack[MAX_STACK_DEPTH];
static __thread int depth;

static void unlock(int *unused) {
    (void)unused;
    pthread_mutex_unlock(&mutex);
}

#define LOCK() int locked __attribute__((cleanup(unlock), unused)) = pthread_mutex_lock(&mutex)
#define CHECK(condition, error)                                                                                        \
    if (!(condition))                                                                                                  \
    return error
#define ENTER(valid)                                                                                                   \
    LOCK();                                                                                                            \
    CHECK(device_count, CUDA_ERROR_NOT_INITIALIZED);                                                                   \
    CHECK(valid, CUDA_ERROR_INVALID_VALUE)
#define ENTER_DEVICE(device, valid)                                                                                    \
    ENTER(valid);                                                                                                      \
    CHECK(device >= 0 && device < device_count, CUDA_ERROR_INVALID_DEVICE)
#define ENTER_CONTEXT(valid)                                                                                           \
    ENTER(valid);                                                                                                      \
    CHECK(depth && stack[depth - 1]->references, CUDA_ERROR_INVALID_CONTEXT);                                          \
    struct context *context __attribute__((unused)) = stack[depth - 1]

/* Errors */

static status describe(status error, const char **out, bool by_name) {
#define AS_CASE(name, code, text)                                                                                      \
    case name: *out = by_name ? #name : text; return CUDA_SUCCESS;
    switch (error) { STATUSES(AS_CASE) }
    *out = NULL;
    return CUDA_ERROR_INVALID_VALUE;
}

status cuGetErrorName(status error, const char **name) { return describe(error, name, true); }
status cuGetErrorString(status error, const char **text) { return describe(error, text, false); }

/* Devices */

/* An entry of CUDA_VISIBLE_DEVICES is an index or the start of a UUID. */
static struct gpu *named_gpu(const char *entry) {
    char *end;
    unsigned long index = strtoul(entry, &end, 10);
    if (end != entry)
        return index < machine()->gpu_count ? &machine()->gpus[index] : NULL;
    for (unsigned i = 0; i < machine()->gpu_count; i++)
        if (strncmp(machine()->gpus[i].uuid, entry, strlen(entry)) == 0)
            return &machine()->gpus[i];
    return NULL;
}

static void add_device(struct gpu *gpu) {
    if (gpu->state == GPU_HEALTHY && device_count < MAX_GPUS)
        devices[device_count++] = gpu;
}

status cuInit(unsigned flags) {
    LOCK();
    CHECK(flags == 0, CUDA_ERROR_INVALID_VALUE);
    CHECK(machine()->driver_loaded, CUDA_ERROR_NO_DEVICE);
    CHECK(machine()->uvm_loaded, CUDA_ERROR_UNKNOWN);
    if (device_count)
        return CUDA_SUCCESS;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible) {
        char *rest = strdupa(visible), *entry;
        while ((entry = strtok_r(rest, ",", &rest)) && named_gpu(entry))
            add_device(named_gpu(entry));
    } else {
        for (unsigned i = 0; i < machine()->gpu_count; i++)
            add_device(&machine()->gpus[i]);
    }
    return device_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

status cuDriverGetVersion(int *version) {
    CHECK(version, CUDA_ERROR_INVALID_VALUE);
    *version = machine()->cuda_version;
    return CUDA_SUCCESS;
}

status cuDeviceGetCount(int *count) {
    ENTER(count);
    *count = device_count;
    return CUDA_SUCCESS;
}

status cuDeviceGet(int *device, int ordinal) {
    ENTER_DEVICE(ordinal, device);
    *device = ordinal;
    return CUDA_SUCCESS;
}

status cuDeviceGetName(char *name, int size, int device) {
    ENTER_DEVICE(device, name && size > 0);
    snprintf(name, (size_t)size, "%s", devices[device]->name);
    return CUDA_SUCCESS;
}

status cuDeviceGetPCIBusId(char *bus_id, int size, int device) {
    ENTER_DEVICE(device, bus_id && size > 0);
    snprintf(bus_id, (size_t)size, "0000:%02X:00.0", devices[device]->pci_bus);
    return CUDA_SUCCESS;
}

status cuDeviceGetUuid_v2(unsigned char uuid[16], int device) {
    ENTER_DEVICE(device, uuid);
    const char *digits = devices[device]->uuid + strlen("GPU");
    for (int i = 0; i < 16; i++, digits += 2) {
        digits += *digits == '-';
        sscanf(digits, "%2hhx", &uuid[i]);
    }
    return CUDA_SUCCESS;
}

status cuDeviceGetUuid(unsigned char uuid[16], int device) { return cuDeviceGetUuid_v2(uuid, device); }

static size_t usable_bytes(int device) { return devices[device]->total_bytes - devices[device]->reserved_bytes; }

status cuDeviceTotalMem_v2(size_t *bytes, int device) {
    ENTER_DEVICE(device, bytes);
    *bytes = usable_bytes(device);
    return CUDA_SUCCESS;
}

status cuDeviceGetAttribute(int *value, int attribute, int device) {
    ENTER_DEVICE(device, value);
    switch (attribute) {
    case ATTRIBUTE_MULTIPROCESSORS: *value = devices[device]->multiprocessors; break;
    case ATTRIBUTE_PCI_BUS: *value = (int)devices[device]->pci_bus; break;
    case ATTRIBUTE_MAJOR: *value = devices[device]->capability_major; break;
    case ATTRIBUTE_MINOR: *value = devices[device]->capability_minor; break;
    default: return CUDA_ERROR_NOT_SUPPORTED;
    }
    return CUDA_SUCCESS;
}

/* Memory */

static uint64_t in_granules(size_t bytes) { return (bytes + GRANULE_BYTES - 1) / GRANULE_BYTES * GRANULE_BYTES; }

static void release(struct context *context, struct allocation **link) {
    struct allocation *allocation = *link;
    struct gpu *gpu = devices[context->device];
    gpu_set_own_bytes(gpu, gpu->own_bytes - in_granules(allocation->bytes));
    munmap(allocation->start, allocation->bytes);
    *link = allocation->next;
    free(allocation);
}

/* The link to the allocation that holds the range, in any context: addresses are unified. */
static struct allocation **find(const char *start, size_t bytes, struct context **owner) {
    for (*owner = contexts; *owner; *owner = (*owner)->next)
        for (struct allocation **link = &(*owner)->allocations; *link; link = &(*link)->next) {
            size_t offset = (uintptr_t)start - (uintptr_t)(*link)->start;
            if (offset < (*link)->bytes && bytes <= (*link)->bytes - offset)
                return link;
        }
    return NULL;
}

status cuMemAlloc_v2(char **pointer, size_t bytes) {
    ENTER_CONTEXT(pointer && bytes);
    struct gpu *gpu = devices[context->device];
    CHECK(bytes <= gpu->total_bytes, CUDA_ERROR_OUT_OF_MEMORY);
    char *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(start != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    struct allocation *allocation = malloc(sizeof *allocation);
    if (!allocation || !gpu_set_own_bytes(gpu, gpu->own_bytes + in_granules(bytes))) {
        munmap(start, bytes);
        free(allocation);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *allocation = (struct allocation){start, bytes, context->allocations};
    context->allocations = allocation;
    *pointer = start;
    return CUDA_SUCCESS;
}

status cuMemFree_v2(char *pointer) {
    ENTER_CONTEXT(true);
    if (!pointer)
        return CUDA_SUCCESS;
    struct allocation **link = find(pointer, 1, &context);
    CHECK(link && (*link)->start == pointer, CUDA_ERROR_INVALID_VALUE);
    release(context, link);
    return CUDA_SUCCESS;
}

status cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    ENTER_CONTEXT(free_bytes && total_bytes);
    *total_bytes = usable_bytes(context->device);
    *free_bytes = *total_bytes - gpu_used_bytes(devices[context->device]);
    return CUDA_SUCCESS;
}

static status copy(void *to, const void *from, const char *on_device, size_t bytes) {
    ENTER_CONTEXT(to && from);
    CHECK(find(on_device, bytes, &context), CUDA_ERROR_INVALID_VALUE);
    memcpy(to, from, bytes);
    return CUDA_SUCCESS;
}

status cuMemcpyHtoD_v2(char *to, const void *from, size_t bytes) { return copy(to, from, to, bytes); }
status cuMemcpyDtoH_v2(void *to, const char *from, size_t bytes) { return copy(to, from, from, bytes); }

status cuMemsetD8_v2(char *to, unsigned char value, size_t bytes) {
    ENTER_CONTEXT(to);
    CHECK(find(to, bytes, &context), CUDA_ERROR_INVALID_VALUE);
    memset(to, value, bytes);
    return CUDA_SUCCESS;
}

/* Contexts */

static struct context *new_context(int device) {
    struct context *context = malloc(sizeof *context);
    if (context) {
        *context = (struct context){.device = device, .next = contexts};
        contexts = context;
    }
    return context;
}

static status drop_reference(struct context *context) {
    CHECK(context && context->references, CUDA_ERROR_INVALID_CONTEXT);
    if (--context->references == 0)
        while (context->allocations)
            release(context, &context->allocations);
    return CUDA_SUCCESS;
}

static status push(struct context *context) {
    CHECK(depth < MAX_STACK_DEPTH, CUDA_ERROR_OUT_OF_MEMORY);
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

status cuDevicePrimaryCtxRetain(struct context **context, int device) {
    ENTER_DEVICE(device, context);
    CHECK(primary[device] || (primary[device] = new_context(device)), CUDA_ERROR_OUT_OF_MEMORY);
    *context = primary[device];
    (*context)->references++;
    return CUDA_SUCCESS;
}

status cuDevicePrimaryCtxRelease_v2(int device) {
    ENTER_DEVICE(device, true);
    return drop_reference(primary[device]);
}

status cuCtxCreate_v2(struct context **context, unsigned flags, int device) {
    (void)flags;
    ENTER_DEVICE(device, context);
    CHECK((*context = new_context(device)), CUDA_ERROR_OUT_OF_MEMORY);
    (*context)->references = 1;
    return push(*context);
}

status cuCtxCreate_v3(struct context **context, void *affinities, int count, unsigned flags, int device) {
    (void)affinities, (void)count;
    return cuCtxCreate_v2(context, flags, device);
}

status cuCtxCreate_v4(struct context **context, void *parameters, unsigned flags, int device) {
    (void)parameters;
    return cuCtxCreate_v2(context, flags, device);
}

status cuCtxDestroy_v2(struct context *context) {
    ENTER(context);
    if (depth && stack[depth - 1] == context)
        depth--;
    return drop_reference(context);
}

status cuCtxPushCurrent_v2(struct context *context) {
    ENTER(context);
    return push(context);
}

status cuCtxPopCurrent_v2(struct context **context) {
    ENTER(true);
    CHECK(depth, CUDA_ERROR_INVALID_CONTEXT);
    depth--;
    if (context)
        *context = stack[depth];
    return CUDA_SUCCESS;
}

status cuCtxSetCurrent(struct context *context) {
    ENTER(true);
    if (depth)
        depth--;
    return context ? push(context) : CUDA_SUCCESS;
}

status cuCtxGetCurrent(struct context **context) {
    ENTER(context);
    *context = depth ? stack[depth - 1] : NULL;
    return CUDA_SUCCESS;
}

status cuCtxGetDevice(int *device) {
    ENTER_CONTEXT(device);
    *device = context->device;
    return CUDA_SUCCESS;
}

status cuCtxSynchronize(void) {
    ENTER_CONTEXT(true);
    return CUDA_SUCCESS;
}

/* Look-up by name */

status cuGetProcAddress(const char *name, void **function, int version, uint64_t flags);
status cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *outcome);

enum { FOUND, SYMBOL_NOT_FOUND, VERSION_NOT_SUFFICIENT };

#define SINCE(version, name, suffix) {#name, version, (void *)name##suffix}

/* The variants of one name are listed oldest first. */
static const struct {
    const char *name;
    int since;
    void *function;
} entry_points[] = {
    SINCE(2000, cuInit, ),
    SINCE(2020, cuDriverGetVersion, ),
    SINCE(6000, cuGetErrorName, ),
    SINCE(6000, cuGetErrorString, ),
    SINCE(11030, cuGetProcAddress, ),
    SINCE(12000, cuGetProcAddress, _v2),
    SINCE(2000, cuDeviceGet, ),
    SINCE(2000, cuDeviceGetCount, ),
    SINCE(2000, cuDeviceGetName, ),
    SINCE(2000, cuDeviceGetAttribute, ),
    SINCE(4010, cuDeviceGetPCIBusId, ),
    SINCE(9020, cuDeviceGetUuid, ),
    SINCE(11040, cuDeviceGetUuid, _v2),
    SINCE(3020, cuDeviceTotalMem, _v2),
    SINCE(7000, cuDevicePrimaryCtxRetain, ),
    SINCE(11000, cuDevicePrimaryCtxRelease, _v2),
    SINCE(3020, cuCtxCreate, _v2),
    SINCE(11040, cuCtxCreate, _v3),
    SINCE(12050, cuCtxCreate, _v4),
    SINCE(4000, cuCtxDestroy, _v2),
    SINCE(4000, cuCtxPushCurrent, _v2),
    SINCE(4000, cuCtxPopCurrent, _v2),
    SINCE(4000, cuCtxSetCurrent, ),
    SINCE(4000, cuCtxGetCurrent, ),
    SINCE(2000, cuCtxGetDevice, ),
    {"cuCtxGetDevice", 13000, NULL}, /* these two gained a parameter, which is not simulated */
    SINCE(2000, cuCtxSynchronize, ),
    {"cuCtxSynchronize", 13000, NULL},
    SINCE(3020, cuMemAlloc, _v2),
    SINCE(3020, cuMemFree, _v2),
    SINCE(3020, cuMemGetInfo, _v2),
    SINCE(3020, cuMemcpyHtoD, _v2),
    SINCE(3020, cuMemcpyDtoH, _v2),
    SINCE(3020, cuMemsetD8, _v2),
};

status cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *outcome) {
    (void)flags; /* without kernels, the per-thread default stream is no different */
    CHECK(name && function, CUDA_ERROR_INVALID_VALUE);
    int missing = SYMBOL_NOT_FOUND;
    *function = NULL;
    for (size_t i = 0; i < sizeof entry_points / sizeof *entry_points; i++) {
        if (strcmp(entry_points[i].name, name) != 0)
            continue;
        if (entry_points[i].since <= version)
            *function = entry_points[i].function;
        else
            missing = VERSION_NOT_SUFFICIENT;
    }
    if (outcome)
        *outcome = *function ? FOUND : missing;
    return CUDA_SUCCESS;
}

status cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
    return cuGetProcAddress_v2(name, function, version, flags, NULL);
}
