/*
 * An ordinary CUDA program for the lab's image, which has no compiler and no Python. It allocates the number
 * of MiB on each line of its input, on its first GPU, and keeps it all until the input ends.
 */
#include <stdio.h>

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuMemAlloc_v2(void **memory, size_t bytes);
int cuMemGetInfo_v2(size_t *free, size_t *total);
int cuGetErrorName(int status, const char **name);

int main(void) {
    void *context, *memory;
    const char *name = "";
    int status = cuInit(0) ?: cuDevicePrimaryCtxRetain(&context, 0) ?: cuCtxSetCurrent(context);
    for (size_t mib, free = 0, total = 0; scanf("%zu", &mib) == 1; fflush(stdout)) {
        cuGetErrorName(status ?: cuMemAlloc_v2(&memory, mib << 20), &name);
        cuMemGetInfo_v2(&free, &total);
        printf("%s %zu %zu\n", name, free >> 20, total >> 20);
    }
    return status != 0;
}
