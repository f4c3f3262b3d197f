/*
 * A share's ledger is a file that all its processes map. Each has a slot with the bytes that it holds, and
 * proves that it lives by a lock on that slot, which the kernel drops however it ends. No process ever waits
 * for another, and there is no total that a death could leave wrong.
 *
 * Nodes keep ledgers across upgrades: this layout belongs to version 1 of the grant file. All zeros is empty.
 */
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "limiter.h"

#ifndef F_OFD_SETLK
#define F_OFD_SETLK 37
#endif

#define SLOTS 1021
/* How much of its idle time a share may make up for. It also absorbs late wake-ups. */
#define BURST_NS (40 * MILLISECOND)

struct ledger {
    _Atomic uint64_t slots_ever_used;
    _Atomic uint64_t next_turn_ns; /* when the GPU time spent so far is paid for, on CLOCK_MONOTONIC */
    _Atomic uint64_t spent_at_ns;
    _Atomic uint64_t bytes[SLOTS];
};
_Static_assert(sizeof(struct ledger) == 8192, "the plugin makes files of this size");

static bool lock_slot(int file, unsigned slot, short type) {
    struct flock range = {.l_type = type, .l_whence = SEEK_SET, .l_start = slot, .l_len = 1};
    return fcntl(file, F_OFD_SETLK, &range) == 0;
}

static void raise_to(_Atomic uint64_t *value, uint64_t least) {
    for (uint64_t seen = *value; seen < least && !atomic_compare_exchange_weak(value, &seen, least);)
        ;
}

/*
 * The mapping alone keeps the lock alive. So there is no descriptor for the program to close or for a child
 * to inherit, and exec ends the lock along with the process's GPU memory.
 */
bool ledger_join(struct share *share) {
    int file = open(share->ledger_path, O_RDWR | O_CLOEXEC);
    if (file < 0)
        return false;
    while (share->slot < SLOTS && !lock_slot(file, share->slot, F_WRLCK))
        share->slot++;
    struct ledger *ledger = MAP_FAILED;
    errno = EUSERS;
    if (share->slot < SLOTS && ftruncate(file, sizeof *ledger) == 0)
        ledger = mmap(NULL, sizeof *ledger, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (ledger == MAP_FAILED || madvise(ledger, sizeof *ledger, MADV_DONTFORK) != 0)
        return false;
    ledger->bytes[share->slot] = 0;
    if (ledger->spent_at_ns > now_ns(CLOCK_MONOTONIC)) /* from before a reboot */
        ledger->next_turn_ns = ledger->spent_at_ns = 0;
    share->ledger = ledger;
    return true;
}

static uint64_t used_bytes(const struct share *share) {
    uint64_t sum = 0;
    for (uint64_t slot = smaller(share->ledger->slots_ever_used, SLOTS); slot-- > 0;)
        sum = plus(sum, share->ledger->bytes[slot]);
    return sum;
}

static void set_own(struct share *share, uint64_t bytes) {
    raise_to(&share->ledger->slots_ever_used, share->slot + 1);
    share->ledger->bytes[share->slot] = share->own_bytes = bytes;
}

/* Writes first and looks after, so that of two processes that race, at least one sees the other. */
static uint64_t take(struct share *share, uint64_t wanted) {
    set_own(share, share->own_bytes + wanted);
    uint64_t excess = smaller(minus(used_bytes(share), share->limit_bytes), wanted);
    if (excess)
        set_own(share, share->own_bytes - excess);
    return wanted - excess;
}

/* Last shares first, the reverse of how they are filled. */
static uint64_t give_back(struct share *share, uint64_t bytes) {
    if (!share || !(bytes = give_back(share->next, bytes)))
        return bytes;
    uint64_t part = smaller(bytes, share->own_bytes);
    set_own(share, share->own_bytes - part);
    return bytes - part;
}

bool ledgers_hold(struct gpu *gpu, uint64_t bytes, bool even_past_limit) {
    uint64_t held = gpu->held_bytes, lacking = minus(bytes, held);
    give_back(gpu->shares, minus(held, bytes));
    for (struct share *share = gpu->shares; share && lacking; share = share->next) {
        lacking -= take(share, lacking);
        if (lacking && even_past_limit && !share->next)
            set_own(share, share->own_bytes + lacking);
    }
    if (lacking && !even_past_limit) {
        give_back(gpu->shares, bytes - held - lacking);
        return false;
    }
    atomic_store_explicit(&gpu->held_bytes, bytes, memory_order_relaxed);
    return true;
}

uint64_t ledgers_used_bytes(struct gpu *gpu) {
    uint64_t sum = 0;
    for (struct share *share = gpu->shares; share; share = share->next)
        sum = plus(sum, used_bytes(share));
    return sum;
}

/* A slot whose lock can be taken has no living owner. */
void ledgers_reap(struct gpu *gpu) {
    for (struct share *share = gpu->shares; share; share = share->next) {
        int file = open(share->ledger_path, O_RDWR | O_CLOEXEC);
        for (unsigned slot = 0; file >= 0 && slot < SLOTS; slot++)
            if (share->ledger->bytes[slot] && slot != share->slot && lock_slot(file, slot, F_WRLCK)) {
                share->ledger->bytes[slot] = 0;
                lock_slot(file, slot, F_UNLCK);
            }
        if (file >= 0)
            close(file);
    }
}

/* At N percent, each moment of GPU time is paid for with 100/N moments of the clock's. */
void ledgers_spend_time(struct gpu *gpu, uint64_t from_ns, uint64_t busy_ns) {
    for (struct share *share = gpu->shares; share; share = share->next) {
        share->ledger->spent_at_ns = now_ns(CLOCK_MONOTONIC);
        raise_to(&share->ledger->next_turn_ns, minus(from_ns, BURST_NS));
        share->ledger->next_turn_ns += busy_ns * 100 / gpu->percent;
    }
}

uint64_t ledgers_next_turn_ns(struct gpu *gpu) {
    uint64_t latest = 0;
    for (struct share *share = gpu->shares; share; share = share->next)
        latest = larger(latest, share->ledger->next_turn_ns);
    return latest;
}
