/* Shares the keys and values of two tensors between threads, on their way to a store. */
#include "dense.h"

#define FILL_RUN 64 /* vectors a task: whole blocks, so that threads seldom share a cache line */

/* A task is `heads` heads of FILL_RUN tokens. Few tokens take many heads, so that the lanes are full. */
typedef struct {
    filling from;
    int64_t heads, head_runs, token_runs;
    int32_t *scratch; /* [threads, scratch_words] */
    int64_t scratch_words;
} fill_job;

static void fill_run(void *context, int64_t task, int worker) {
    const fill_job *job = context;
    const filling from = job->from;
    const int64_t entry = task / job->token_runs / job->head_runs, slots = from.store->slots;
    const int64_t first_head = task / job->token_runs % job->head_runs * job->heads;
    const int64_t first = task % job->token_runs * FILL_RUN;
    const int64_t end = min64(first + FILL_RUN, from.slots ? from.tokens : from.lengths[entry]);
    int32_t *scratch = job->scratch + worker * job->scratch_words;
    head_batch batch;
    start_batch(&batch, from.k->dtype, from.v->dtype);
    batch.keys.ahead = MAX_HEAD_BATCH * from.k->token_stride;
    batch.values.ahead = MAX_HEAD_BATCH * from.v->token_stride;
    batch.scalar_sites = from.scalar_sites;
    batch.details = from.details;
    for (int64_t head = first_head; head < min64(first_head + job->heads, from.store->kv_heads); head++) {
        if (from.wanted && !from.wanted[entry * from.store->kv_heads + head]) continue;
        const char *keys = tensor_at(from.k, entry, head, 0), *values = tensor_at(from.v, entry, head, 0);
        const int64_t key_stride = from.k->token_stride, value_stride = from.v->token_stride;
        for (int64_t token = first; token < end; token++) {
            int64_t slot = from.slots ? from.slots[token] : entry * from.page_size + token;
            if (slot < 0) continue;
            batch.keys.data[batch.count] = keys + token * key_stride;
            batch.values.data[batch.count] = values + token * value_stride;
            batch.places[batch.count++] = head * slots + slot;
            if (batch.count == MAX_HEAD_BATCH) store_batch(from.tier, from.store, &batch, scratch);
        }
        /* Each head starts a batch of its own, which then lies side by side in the store. */
        if (from.tokens >= BLOCK) store_batch(from.tier, from.store, &batch, scratch);
    }
    store_batch(from.tier, from.store, &batch, scratch);
}

intattn_status fill_store(filling from, int64_t batch, int32_t threads) {
    const intattn_store *store = from.store;
    fill_job job = {.from = from, .heads = max64(FILL_RUN / max64(from.tokens, 1), 1)};
    job.head_runs = ceil_div(store->kv_heads, job.heads);
    job.token_runs = ceil_div(from.tokens, FILL_RUN);
    int64_t tasks = batch * job.head_runs * job.token_runs;
    threads = tasks < 2 ? 1 : (int)min64(thread_count(threads), tasks);
    job.scratch_words = HEAD_SCRATCH_ROWS * round_up(max64(store->head_dim, store->v_head_dim), BLOCK);
    job.scratch = allocate(threads * job.scratch_words * sizeof *job.scratch);
    if (!job.scratch) return INTATTN_NO_MEMORY;
    parallel_ranges(threads, tasks, fill_run, &job);
    release(job.scratch);
    return INTATTN_OK;
}
