/* Turns the events around finished launches into GPU time to pay for. Callers must not overlap. */
#pragma once

#include "limiter.h"

#pragma GCC visibility push(hidden)

#define RECENT_SPANS 32

struct bill {
    /* Busy times that are paid for, and never overlap, on a clock whose zero is arbitrary. */
    struct span {
        int64_t from_ns, to_ns;
    } recent[RECENT_SPANS];
    uint64_t window_start_ns, window_ns;
    int64_t overcharged_ns; /* in earlier windows, and not yet made up for */
    double discount;
};

uint64_t time_to_pay(struct bill *bill, const struct gpu *gpu, struct span busy);

#pragma GCC visibility pop
