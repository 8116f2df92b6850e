/* Cuts an encoder's texts into passes. None of it decides a bit. */
#include "pass.h"

#define PASS_TOKENS 128
#define LEAST_PASS_TOKENS 32 /* the last passes shrink to this, so that the threads end together */
#define TEXTS_APART 4 /* for each thread */

typedef struct {
    const intattn_tier *tier;
    const intattn_encoder *encoder;
    intattn_encoding *passes;
    _Atomic int status;
} pass_list;

/* For each thread: enough to pay for reading the weights. */
static int64_t pass_tokens(const intattn_tier *tier) { return max64(PASS_TOKENS, tier->owned_tokens); }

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
    if (rest->taps) rest->taps += tokens * encoder_tap_width(encoder);
    return taken;
}

static void run_alone(void *context, int64_t task, int worker) {
    pass_list *list = context;
    (void)worker;
    intattn_status status = encode_texts(list->tier, list->encoder, list->passes[task], 1);
    if (status) refuse(&list->status, status);
}

/* Threads that take passes of their own wait for no other. That needs texts enough to end at about the same time. */
static bool can_work_apart(const intattn_encoding *job, int threads) {
    int64_t longest = 0;
    for (int64_t text = 0; text < job->texts; text++) longest = max64(longest, job->lengths[text]);
    return job->texts >= TEXTS_APART * threads && longest * threads <= job->hidden.tokens;
}

static intattn_status work_apart(const intattn_tier *tier, const intattn_encoder *encoder, intattn_encoding rest,
                                 int threads) {
    pass_list list = {.tier = tier, .encoder = encoder, .passes = allocate(rest.texts * sizeof rest)};
    if (!list.passes) return INTATTN_NO_MEMORY;
    int64_t count = 0;
    while (rest.texts) {
        const int64_t wanted = clamp64(rest.hidden.tokens / (2 * threads - 1), LEAST_PASS_TOKENS, pass_tokens(tier));
        list.passes[count++] = take_pass(&rest, encoder, wanted);
    }
    parallel_for(threads, count, run_alone, &list);
    release(list.passes);
    return (intattn_status)list.status;
}

intattn_status intattn_encode(const intattn_tier *tier, const intattn_encoder *encoder, const intattn_encoding *job,
                              int32_t threads) {
    threads = thread_count(threads);
    if (can_work_apart(job, threads)) return work_apart(tier, encoder, *job, threads);
    intattn_encoding rest = *job;
    intattn_status status = INTATTN_OK;
    while (!status && rest.texts)
        status = encode_texts(tier, encoder, take_pass(&rest, encoder, threads * pass_tokens(tier)), threads);
    return status;
}
