/* Runs the tier's probes on every thread. */
#include "tier.h"

#define READ_RUN (1 << 20)

typedef struct {
    const intattn_tier *tier;
    const uint8_t *data;
    int64_t size;
    _Atomic int64_t total;
} probe;

static void multiply_task(void *context, int64_t task, int worker) {
    probe *p = context;
    (void)task;
    (void)worker;
    p->total += p->tier->probe_multiply(p->size);
}

static void read_task(void *context, int64_t task, int worker) {
    probe *p = context;
    (void)worker;
    p->total += p->tier->probe_read(p->data + task * READ_RUN, min64(p->size - task * READ_RUN, READ_RUN));
}

int64_t intattn_probe_multiply(const intattn_tier *tier, int64_t rounds, int32_t threads) {
    probe p = {.tier = tier, .size = rounds};
    threads = thread_count(threads);
    parallel_for(threads, threads, multiply_task, &p);
    return p.total;
}

int64_t intattn_probe_read(const intattn_tier *tier, const uint8_t *data, int64_t bytes, int32_t threads) {
    probe p = {.tier = tier, .data = data, .size = bytes};
    parallel_for(thread_count(threads), ceil_div(bytes, READ_RUN), read_task, &p);
    return p.total;
}
