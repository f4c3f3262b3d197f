#include "billing.h"

#define WINDOW_NS SECOND
#define MOST_DISCOUNT 0.95

static int64_t earlier(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t later(int64_t a, int64_t b) { return a > b ? a : b; }

/* Kernels that overlap, in different streams, are charged once for the time that they share. */
static uint64_t not_yet_paid(struct bill *bill, struct span busy) {
    int64_t unpaid = busy.to_ns - busy.from_ns;
    struct span merged = busy, *oldest = bill->recent;
    for (struct span *span = bill->recent; span < bill->recent + RECENT_SPANS; span++) {
        int64_t shared = earlier(span->to_ns, busy.to_ns) - later(span->from_ns, busy.from_ns);
        if (shared > 0) {
            unpaid -= shared;
            merged = (struct span){earlier(merged.from_ns, span->from_ns), later(merged.to_ns, span->to_ns)};
            *span = (struct span){0, 0};
        }
        oldest = span->to_ns < oldest->to_ns ? span : oldest;
    }
    *oldest = merged;
    return (uint64_t)unpaid;
}

/*
 * Events also count the time during which the GPU served other processes. NVML knows this process's own time,
 * but late and coarsely. So events are charged in full, and what NVML later shows to have been too much is
 * taken off the next charges. An error of NVML's then costs no more than its own size.
 */
static void compare_with_nvml(struct bill *bill, const struct gpu *gpu, uint64_t length_ns) {
    double percent, charged = (double)bill->window_ns;
    /* NVML keeps its samples for a few seconds only, and rounds them. */
    if (!charged || length_ns > 5 * WINDOW_NS || !nvml_own_busy_percent(gpu, length_ns, &percent)) {
        bill->overcharged_ns = 0;
        return;
    }
    double excess = charged - (double)length_ns * (percent + 0.5) / 100;
    bill->overcharged_ns = later(earlier(bill->overcharged_ns + (int64_t)excess, WINDOW_NS), -(int64_t)WINDOW_NS);
    /* Slowly, or two shares would take turns at spending all that they are owed. */
    double wanted = (excess + (double)bill->overcharged_ns / 8) / charged;
    bill->discount += ((wanted < 0 ? 0 : wanted > MOST_DISCOUNT ? MOST_DISCOUNT : wanted) - bill->discount) / 2;
}

uint64_t time_to_pay(struct bill *bill, const struct gpu *gpu, struct span busy) {
    uint64_t unpaid = not_yet_paid(bill, busy), now = now_ns(CLOCK_MONOTONIC);
    bill->window_ns += unpaid;
    if (now - bill->window_start_ns > WINDOW_NS) {
        compare_with_nvml(bill, gpu, now - bill->window_start_ns);
        bill->window_start_ns = now;
        bill->window_ns = 0;
    }
    uint64_t taken_off = smaller((uint64_t)((double)unpaid * bill->discount), (uint64_t)later(bill->overcharged_ns, 0));
    bill->overcharged_ns -= (int64_t)taken_off;
    return unpaid - taken_off;
}
