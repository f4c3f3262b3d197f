/* Virtual memory management. Physical memory lives until its last handle and its last mapping are gone. */
#include "limiter.h"

static bool add_reference(address physical) {
    struct entry *entry = table_find(PHYSICAL, physical);
    return entry && ++entry->link;
}

status cuMemCreate(address *physical, size_t bytes, const struct placement *placement, uint64_t flags) {
    struct entry entry = {.kind = PHYSICAL, .bytes = bytes, .link = 1};
    status result = placement ? gpu_at(placement->location, &entry.gpu) : OK;
    if (result != OK || !charge(&entry))
        return result ?: OUT_OF_MEMORY;
    if ((result = DRIVER(cuMemCreate)(physical, bytes, placement, flags)) == OK)
        entry.key = *physical;
    return keep(&entry, result);
}

status cuMemRetainAllocationHandle(address *physical, void *mapped) {
    status result = DRIVER(cuMemRetainAllocationHandle)(physical, mapped);
    LOCK(&mutex);
    if (result == OK)
        add_reference(*physical);
    return result;
}

status cuMemRelease(address physical) {
    struct entry entry;
    withdraw(PHYSICAL, physical, &entry);
    return refund(&entry, DRIVER(cuMemRelease)(physical));
}

/* Mappings of host and imported memory are listed too, since one cuMemUnmap can span all kinds. */
status cuMemMap(address start, size_t bytes, size_t offset, address physical, uint64_t flags) {
    status result = DRIVER(cuMemMap)(start, bytes, offset, physical, flags);
    LOCK(&mutex);
    if (result == OK)
        table_put((struct entry){.kind = MAPPING, .key = start, .bytes = bytes, .link = add_reference(physical) ? physical : 0});
    return result;
}

/* Under the lock throughout: once the driver has unmapped them, it may hand out the same handles again. */
status cuMemUnmap(address start, size_t bytes) {
    LOCK(&mutex);
    status result = DRIVER(cuMemUnmap)(start, bytes);
    struct entry *mapping;
    for (address at = start; result == OK && at - start < bytes && (mapping = table_find(MAPPING, at));) {
        address physical = mapping->link;
        at += mapping->bytes;
        table_remove(mapping);
        struct entry *entry = table_find(PHYSICAL, physical);
        if (entry && --entry->link == 0) {
            entry->gpu->allocated_bytes -= entry->bytes;
            ledgers_hold(entry->gpu, entry->gpu->held_bytes - entry->bytes, true);
            table_remove(entry);
        }
    }
    return result;
}
