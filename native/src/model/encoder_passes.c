/* Cuts an encoder's texts into passes. None of it decides a bit. */
#include "schedule.h"

static int64_t PASS_TOKENS = 128, SHARED = 0;

typedef struct {
    const intattn_tier *tier;
    const intattn_encoder *encoder;
    intattn_encoding *passes;
    _Atomic int status;
} pass_list;

/* Takes the first texts of `rest`: as many as come nearest to `wanted` tokens. */
static intattn_encoding take_pass(intattn_encoding *rest, const intattn_encoder *encoder, int64_t wanted) {
    intattn_encoding taken = *rest;
    int64_t texts = 1, tokens = rest->lengths[0];
    while (texts < rest->texts && tokens + rest->lengths[texts] / 2 < wanted) tokens += rest->lengths[texts++];
    taken.texts = texts;
    taken.hidden.tokens = tokens;

    rest->tokens += tokens;
    rest->lengths += texts;
    rest->texts -= texts;
    rest->hidden.codes += tokens * encoder->hidden;
    rest->hidden.scales += tokens;
    rest->hidden.tokens -= tokens;
    if (rest->taps) rest->taps += tokens * (3 * encoder->hidden + encoder->mlp);
    if (rest->pooled.codes) {
        rest->pooled.codes += texts * rest->pooled_width;
        rest->pooled.scales += texts;
    }
    return taken;
}

static void run_alone(void *context, int64_t task, int worker) {
    pass_list *list = context;
    (void)worker;
    intattn_status status = encode_texts(list->tier, list->encoder, list->passes[task], 1);
    if (status) refuse(&list->status, status);
}
#include <stdlib.h>
intattn_status intattn_encode(const intattn_tier *tier, const intattn_encoder *encoder, const intattn_encoding *job,
                              int32_t threads) {
    if (getenv("PT")) PASS_TOKENS = atoi(getenv("PT"));
    if (getenv("SH")) SHARED = atoi(getenv("SH"));
    threads = thread_count(threads);
    pass_list list = {.tier = tier, .encoder = encoder, .passes = allocate(job->texts * sizeof *job)};
    if (!list.passes) return INTATTN_NO_MEMORY;
    /* A thread that has a pass to itself waits for no other. The last texts are shared, so that all end together. */
    intattn_encoding rest = *job;
    int64_t count = 0;
    const bool apart = !SHARED && rest.hidden.tokens >= 4 * threads * PASS_TOKENS;
    while (apart && rest.texts) list.passes[count++] = take_pass(&rest, encoder, PASS_TOKENS);
    parallel_for(threads, count, run_alone, &list);
    intattn_status status = (intattn_status)list.status;
    while (!status && rest.texts)
        status = encode_texts(tier, encoder, take_pass(&rest, encoder, threads * PASS_TOKENS), threads);
    release(list.passes);
    return status;
}
