#include "gpus.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* driver_root.py writes the machine's description over this, so that a container needs no other file. */
static volatile char description[16384] = "@SIMULATED-MACHINE@";

static struct machine the_machine;
static char root[PATH_MAX];

/* A library in ROOT/usr/lib* uses ROOT/dev: the driver root's on a node, and /dev in a container. */
static void find_root(void) {
    Dl_info self;
    if (!dladdr((void *)find_root, &self) || !realpath(self.dli_fname, root))
        root[0] = '\0';
    char *end = root;
    for (char *at = root; (at = strstr(at, "/usr/lib")); at++)
        end = at;
    *end = '\0';
}

static bool has_node(const char *name, int *opened) {
    char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "%s/dev/%s", root, name);
    if (opened)
        *opened = open(path, O_RDWR | O_CLOEXEC);
    return access(path, F_OK) == 0;
}

static void load(void) {
    static char text[sizeof description];
    for (size_t i = 0; i < sizeof text; i++)
        text[i] = description[i];
    find_root();
    struct machine *m = &the_machine;
    char *rest, *line = strtok_r(text, "\n", &rest);
    m->driver_loaded = sscanf(line, "%31s %d", m->driver_version, &m->cuda_version) == 2 && has_node("nvidiactl", NULL);
    m->uvm_loaded = has_node("nvidia-uvm", NULL);
    while (m->gpu_count < MAX_GPUS && (line = strtok_r(NULL, "\n", &rest))) {
        struct gpu g = {.slot = -1};
        sscanf(line, "%u %u %u %u %u %u %d %d %d %llu %llu %40s %63[^\n]", &g.minor, &g.state, &g.architecture,
               &g.brand, &g.pci_bus, &g.pci_device_id, &g.capability_major, &g.capability_minor, &g.multiprocessors,
               &g.total_bytes, &g.reserved_bytes, g.uuid, g.name);
        char node[32];
        snprintf(node, sizeof node, "nvidia%u", g.minor);
        if (has_node(node, &g.node))
            m->gpus[m->gpu_count++] = g;
    }
}

struct machine *machine(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return &the_machine;
}

/*
 * Memory in use is kept as byte-range locks on the device node: each process locks as many bytes of its own
 * slot as it has allocated. Like real GPU memory, that is seen across containers and freed by kill -9.
 * The ranges depend on the minor, since a runtime may bind all nodes from one file.
 */
enum { SLOT_BITS = 40, SLOTS = 256, MUTEX_SLOT = SLOTS, MINOR_SHIFT = 52 };

static struct flock range(const struct gpu *gpu, short type, int slot, uint64_t offset, uint64_t length) {
    off_t start = ((off_t)gpu->minor << MINOR_SHIFT) + ((off_t)slot << SLOT_BITS) + (off_t)offset;
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = (off_t)length};
}

static bool lock(const struct gpu *gpu, int command, struct flock what) {
    return fcntl(gpu->node, command, &what) == 0;
}

uint64_t gpu_used_bytes(struct gpu *gpu) {
    uint64_t used = gpu->own_bytes;
    for (int slot = 0; slot < SLOTS && gpu->node >= 0; slot++) {
        struct flock held = range(gpu, F_WRLCK, slot, 0, 1);
        if (fcntl(gpu->node, F_OFD_GETLK, &held) == 0 && held.l_type != F_UNLCK)
            used += (uint64_t)held.l_len - 1;
    }
    return used;
}

/* A slot's first byte marks it as taken; the allocated bytes follow. */
static bool hold(struct gpu *gpu, uint64_t bytes) {
    for (int slot = 0; slot < SLOTS && gpu->slot < 0; slot++)
        if (lock(gpu, F_OFD_SETLK, range(gpu, F_WRLCK, slot, 0, 1)))
            gpu->slot = slot;
    if (gpu->slot < 0)
        return false;
    if (bytes < gpu->own_bytes)
        return lock(gpu, F_OFD_SETLK, range(gpu, F_UNLCK, gpu->slot, 1 + bytes, gpu->own_bytes - bytes));
    return lock(gpu, F_OFD_SETLK, range(gpu, F_WRLCK, gpu->slot, 0, 1 + bytes));
}

bool gpu_set_own_bytes(struct gpu *gpu, uint64_t bytes) {
    bool shared = lock(gpu, F_OFD_SETLKW, range(gpu, F_WRLCK, MUTEX_SLOT, 0, 1));
    bool fits = bytes <= gpu->own_bytes ||
                gpu_used_bytes(gpu) - gpu->own_bytes + bytes <= gpu->total_bytes - gpu->reserved_bytes;
    bool done = fits && (!shared || hold(gpu, bytes));
    if (done)
        gpu->own_bytes = bytes;
    if (shared)
        lock(gpu, F_OFD_SETLK, range(gpu, F_UNLCK, MUTEX_SLOT, 0, 1));
    return done;
}
