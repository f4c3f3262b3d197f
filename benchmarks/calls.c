/*
 * Times driver calls with and without the limiter in one process, in turns, and prints the nanoseconds that it
 * adds to a launch, to an allocation and its free, and to an async one. Usage: calls LIVE_ALLOCATIONS
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "driver.h"

#define BATCH 2000
#define BATCHES 300

int cuCtxSetCurrent(handle context);
int cuModuleGetFunction(handle *function, handle module, const char *name);

static const char empty_kernel[] = ".version 7.0\n.target sm_50\n.address_size 64\n.visible .entry empty() { ret; }\n";
static handle function;

struct calls {
    __typeof__(&cuLaunchKernel) launch;
    __typeof__(&cuMemAlloc_v2) allocate;
    __typeof__(&cuMemFree_v2) free;
    __typeof__(&cuMemAllocAsync) allocate_async;
    __typeof__(&cuMemFreeAsync) free_async;
};

static status launch(const struct calls *calls) {
    return calls->launch(function, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL);
}

static status allocate(const struct calls *calls) {
    address memory;
    return calls->allocate(&memory, 4096) ?: calls->free(memory);
}

static status allocate_async(const struct calls *calls) {
    address memory;
    return calls->allocate_async(&memory, 4096, NULL) ?: calls->free_async(memory, NULL);
}

static double batch_ns(status work(const struct calls *), const struct calls *calls) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int i = 0; i < BATCH; i++)
        if (work(calls) != OK)
            exit(1);
    clock_gettime(CLOCK_MONOTONIC, &end);
    cuCtxSynchronize();
    return ((double)(end.tv_sec - start.tv_sec) * 1e9 + (double)(end.tv_nsec - start.tv_nsec)) / BATCH;
}

static int ascending(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static struct calls found_by(void *find(void *, const char *)) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    return (struct calls){find(driver, "cuLaunchKernel"), find(driver, "cuMemAlloc_v2"), find(driver, "cuMemFree_v2"),
                          find(driver, "cuMemAllocAsync"), find(driver, "cuMemFreeAsync")};
}

int main(int argc, char **argv) {
    handle context, module;
    address memory;
    if (argc != 2 || cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
        cuModuleLoadData(&module, empty_kernel) || cuModuleGetFunction(&function, module, "empty"))
        return 1;
    for (long live = atol(argv[1]); live > 0; live--)
        if (cuMemAlloc_v2(&memory, 512))
            return 1;
    if (atol(argv[1]) == 0)
        return 0;
    struct calls limited = found_by(dlsym), direct = found_by(dlsym(dlopen("libdl.so.2", RTLD_NOW), "dlsym"));
    if (limited.launch == direct.launch)
        return 1;
    status (*works[])(const struct calls *) = {launch, allocate, allocate_async};
    for (int i = 0; i < 3; i++) {
        double added[BATCHES];
        for (int n = 0; n < BATCHES; n++)
            added[n] = batch_ns(works[i], &limited) - batch_ns(works[i], &direct);
        qsort(added, BATCHES, sizeof *added, ascending);
        printf("%.0f\n", added[BATCHES / 2]);
    }
    return 0;
}
