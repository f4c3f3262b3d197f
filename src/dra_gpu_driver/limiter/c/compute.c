/*
 * Holds a share to its part of the GPU's time. Events before and after each launch tell how long it ran;
 * the ledger turns that into the moment from which the share may launch again.
 */
#include <stdlib.h>

#include "limiter.h"

/* Work is paid for once it has run, so only about this much may be queued. */
#define QUEUE_NS (20 * MILLISECOND)
#define MOST_QUEUED 256
/* A kernel may be waiting for one that is not launched yet, so the queue is not waited for any longer. */
#define PATIENCE_NS SECOND
#define CALIBRATION_NS SECOND
#define MOST_DISCOUNT 0.95

struct sample {
    handle start, end, stream;
    uint64_t launched_at_ns;
    bool overdue;
    struct meter *meter;
    struct sample *next;
};

/* Events belong to a context, so each context has a meter. */
struct meter {
    handle context;
    struct gpu *gpu; /* null if it is not throttled */
    pthread_mutex_t mutex;
    atomic_int launching; /* threads that hold the mutex to wait for their turn, or want to */
    struct sample *running, **running_end, *spare;
    struct sample *latest; /* of the finished ones, the one that ended last */
    unsigned queued;       /* running, and not overdue */
    uint64_t typical_ns;
    uint64_t window_start_ns, window_ns;
    int64_t overcharged_ns; /* in earlier windows, and not yet made up for */
    double discount;
    struct meter *next;
};

static pthread_mutex_t meters_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct meter *meters;

static uint64_t elapsed_ns(handle from, handle to) {
    float milliseconds = 0;
    DRIVER(cuEventElapsedTime)(&milliseconds, from, to);
    return milliseconds > 0 ? (uint64_t)((double)milliseconds * MILLISECOND) : 0;
}

/*
 * Events also count the time during which the GPU served other processes. NVML knows this process's own time,
 * but late and coarsely. So events are charged in full, and what NVML later shows to have been too much is
 * taken off the next charges. An error of NVML's then costs no more than its own size.
 */
static void compare_with_nvml(struct meter *meter, uint64_t window_length_ns) {
    double percent, charged = (double)meter->window_ns, excess = 0;
    /* NVML keeps its samples for a few seconds only, and rounds them. */
    if (window_length_ns < 5 * CALIBRATION_NS && nvml_own_busy_percent(meter->gpu, window_length_ns, &percent))
        excess = (double)meter->overcharged_ns + charged - (double)window_length_ns * (percent + 0.5) / 100;
    excess = excess > charged ? charged : excess < -charged ? -charged : excess;
    meter->overcharged_ns = (int64_t)excess;
    meter->discount = excess > 0 ? MOST_DISCOUNT * excess / charged : 0;
}

static uint64_t without_others_time(struct meter *meter, uint64_t event_ns) {
    uint64_t now = now_ns(CLOCK_MONOTONIC);
    meter->window_ns += event_ns;
    if (now - meter->window_start_ns > CALIBRATION_NS) {
        compare_with_nvml(meter, now - meter->window_start_ns);
        meter->window_start_ns = now;
        meter->window_ns = 0;
    }
    if (meter->overcharged_ns <= 0)
        return event_ns;
    uint64_t taken_off = smaller((uint64_t)((double)event_ns * meter->discount), (uint64_t)meter->overcharged_ns);
    meter->overcharged_ns -= (int64_t)taken_off;
    return event_ns - taken_off;
}

static void recycle(struct sample *sample) {
    if (sample) {
        sample->next = sample->meter->spare;
        sample->meter->spare = sample;
    }
}

/* Kernels that overlap, in different streams, are charged once for the time that they share. */
static void pay_for(struct meter *meter, struct sample *sample) {
    uint64_t ran = elapsed_ns(sample->start, sample->end);
    uint64_t beyond_latest = meter->latest ? elapsed_ns(meter->latest->end, sample->end) : UINT64_MAX;
    uint64_t charged = sample->overdue ? ran : smaller(ran, beyond_latest);
    meter->typical_ns = (3 * meter->typical_ns + charged) / 4;
    ledgers_spend_time(meter->gpu, sample->launched_at_ns, without_others_time(meter, charged));
    recycle(beyond_latest ? meter->latest : sample);
    if (beyond_latest)
        meter->latest = sample;
}

static void collect(struct meter *meter, bool past_unfinished) {
    for (struct sample **link = &meter->running, *sample; (sample = *link);) {
        if (DRIVER(cuEventQuery)(sample->end) == NOT_READY) {
            if (!past_unfinished && !sample->overdue)
                return;
            link = &sample->next;
            continue;
        }
        if (!(*link = sample->next))
            meter->running_end = link;
        meter->queued -= !sample->overdue;
        pay_for(meter, sample);
    }
}

static void wait_for_turn(struct meter *meter) {
    uint64_t since = now_ns(CLOCK_MONOTONIC);
    for (bool waited = false;; waited = true) {
        collect(meter, waited);
        uint64_t now = now_ns(CLOCK_MONOTONIC), pause = minus(ledgers_next_turn_ns(meter->gpu), now);
        bool queue_is_full = meter->queued >= MOST_QUEUED || (meter->queued >= 2 && meter->queued * meter->typical_ns > QUEUE_NS);
        if (queue_is_full && now - since > PATIENCE_NS) {
            for (struct sample *sample = meter->running; sample; sample = sample->next)
                sample->overdue = true;
            meter->queued = 0;
        } else if (queue_is_full) {
            pause = larger(pause, smaller(meter->typical_ns / 4 + 1, MILLISECOND));
        }
        if (!pause)
            return;
        nanosleep(&(struct timespec){.tv_nsec = (long)smaller(pause, 100 * MILLISECOND)}, NULL);
    }
}

static struct meter *meter_for(handle context) {
    LOCK(&meters_mutex);
    struct meter *meter = meters, *unused = NULL;
    for (; meter && meter->context != context; meter = meter->next)
        unused = meter->context ? unused : meter;
    if (meter)
        return meter;
    if (!(meter = unused) && (meter = malloc(sizeof *meter))) {
        *meter = (struct meter){.mutex = PTHREAD_MUTEX_INITIALIZER, .running_end = &meter->running, .next = meters};
        meters = meter;
    }
    if (meter) {
        gpu_of_context(meter->context = context, &meter->gpu);
        meter->gpu = meter->gpu && meter->gpu->percent < 100 ? meter->gpu : NULL;
        meter->typical_ns = QUEUE_NS;
        meter->window_start_ns = now_ns(CLOCK_MONOTONIC);
    }
    return meter;
}

static struct sample *new_sample(struct meter *meter) {
    struct sample *sample = meter->spare;
    handle popped;
    if (sample) {
        meter->spare = sample->next;
    } else if ((sample = calloc(1, sizeof *sample)) && DRIVER(cuCtxPushCurrent_v2)(meter->context) == OK) {
        DRIVER(cuEventCreate)(&sample->start, 0);
        DRIVER(cuEventCreate)(&sample->end, 0);
        DRIVER(cuCtxPopCurrent_v2)(&popped);
    }
    return sample;
}

/* Waits for the share's turn. A captured launch does not run now: its graph's launch is metered instead. */
struct sample *begin_launch(handle stream) {
    handle context;
    struct meter *meter = !is_capturing(stream) && DRIVER(cuStreamGetCtx)(stream, &context) == OK ? meter_for(context) : NULL;
    if (!meter || !meter->gpu)
        return NULL;
    RELAX_CAPTURE();
    meter->launching++;
    LOCK(&meter->mutex);
    wait_for_turn(meter);
    meter->launching--;
    struct sample *sample = new_sample(meter);
    if (sample) {
        *sample = (struct sample){sample->start, sample->end, stream, now_ns(CLOCK_MONOTONIC), .meter = meter};
        DRIVER(cuEventRecord)(sample->start, stream);
    }
    return sample;
}

status end_launch(struct sample *sample, status result) {
    if (!sample)
        return result;
    struct meter *meter = sample->meter;
    bool runs = result == OK && DRIVER(cuEventRecord)(sample->end, sample->stream) == OK;
    LOCK(&meter->mutex);
    if (runs) {
        *meter->running_end = sample;
        meter->running_end = &sample->next;
        meter->queued++;
    } else {
        recycle(sample);
    }
    return result;
}

static void forget(struct meter *meter) {
    recycle(meter->latest);
    *meter->running_end = meter->spare;
    for (struct sample *sample = meter->running, *next; sample; sample = next) {
        next = sample->next;
        DRIVER(cuEventDestroy_v2)(sample->start);
        DRIVER(cuEventDestroy_v2)(sample->end);
        free(sample);
    }
    meter->running = meter->spare = meter->latest = meter->context = NULL;
    meter->running_end = &meter->running;
    meter->queued = 0;
}

/* Pays for what has finished. Before a context ends, the events must also go, while they are still valid. */
void settle_launches(bool and_forget) {
    if (!any_throttled)
        return;
    RELAX_CAPTURE();
    LOCK(&meters_mutex);
    for (struct meter *meter = meters; meter; meter = meter->next) {
        if (meter->launching && !and_forget)
            continue; /* that thread is collecting already */
        pthread_mutex_lock(&meter->mutex);
        collect(meter, and_forget);
        if (and_forget)
            forget(meter);
        pthread_mutex_unlock(&meter->mutex);
    }
}

void meters_reset(void) {
    meters = NULL;
    meters_mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}
