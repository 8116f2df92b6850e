/* Sequences that lie end to end. Each is a call of its own, so it has the bits that it would have alone. */
#include "forms.h"

#define SHARES_A_THREAD 8 /* a sequence with more of the work than one of these takes all the threads */
#define SETUP_TOKENS 16 /* quantising a vector costs about as much as meeting this many others */
#define MIN_SHARED_WORK 16384 /* pairs of a query and a key, over all heads */

typedef struct {
    const intattn_tier *tier;
    intattn_request request;
    intattn_operands operands;
    const int64_t *query_starts, *key_starts;
    int64_t long_work;
    _Atomic int status;
} packed_call;

static int64_t work_of(const packed_call *c, int64_t sequence) {
    const int64_t queries = c->query_starts[sequence + 1] - c->query_starts[sequence];
    const int64_t keys = c->key_starts[sequence + 1] - c->key_starts[sequence];
    return queries ? (queries + SETUP_TOKENS) * (keys + SETUP_TOKENS) : 0;
}

static void skip_tokens(intattn_tensor *tensor, int64_t tokens) { tensor->data = tensor_at(tensor, 0, 0, tokens); }

static void attend_sequence(packed_call *c, int64_t sequence, int threads) {
    const int64_t first_query = c->query_starts[sequence], first_key = c->key_starts[sequence];
    intattn_request request = c->request;
    intattn_operands operands = c->operands;
    request.queries = c->query_starts[sequence + 1] - first_query;
    operands.keys = c->key_starts[sequence + 1] - first_key;
    if (!request.queries) return;
    intattn_span span = {.queries = request.queries, .keys = operands.keys, .offset = operands.keys - request.queries};
    request.spans = &span;
    request.span_count = 1;
    request.threads = threads;
    skip_tokens(&request.q, first_query);
    skip_tokens(&request.y, first_query);
    skip_tokens(&operands.k, first_key);
    skip_tokens(&operands.v, first_key);
    intattn_status status = intattn_attention(c->tier, &request, &operands);
    if (status) refuse(&c->status, status);
}

static void attend_if_short(void *context, int64_t sequence, int worker) {
    packed_call *c = context;
    (void)worker;
    if (work_of(c, sequence) < c->long_work) attend_sequence(c, sequence, 1);
}

intattn_status intattn_form_packed(const intattn_tier *tier, const intattn_form *form, void *q, void *k, void *v,
                                   void *y, const int64_t *query_starts, const int64_t *key_starts, int64_t sequences,
                                   const double *sinks) {
    packed_call c = {.tier = tier,
                     .request = request_of(form, q, y, NULL),
                     .operands = operands_of(form, k, v, NULL),
                     .query_starts = query_starts,
                     .key_starts = key_starts};
    c.request.sinks = sinks;

    int64_t work = 0;
    for (int64_t i = 0; i < sequences; i++) work += work_of(&c, i);
    const int threads = thread_count(c.request.threads);
    c.long_work = max64(work / (SHARES_A_THREAD * threads), MIN_SHARED_WORK / c.request.heads);
    for (int64_t i = 0; i < sequences; i++) {
        if (work_of(&c, i) < c.long_work) continue;
        attend_sequence(&c, i, threads);
        work -= work_of(&c, i);
    }
    parallel_for(work > MIN_SHARED_WORK / c.request.heads ? threads : 1, sequences, attend_if_short, &c);
    return (intattn_status)c.status;
}
