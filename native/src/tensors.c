/* Attention on plain tensors, through stores of our own: int8 first, then wide for the rows that need it. */
#include <stdlib.h>

#include "tensors.h"

#define MIN_SLICE_VECTORS 512 /* queries and keys, so that setting a slice up costs little beside it */
#define SLICES_A_THREAD 4 /* with as many, an uneven share costs less than one store for all would */

/* A call, or some KV heads of one of its spans. */
typedef struct {
    const intattn_tier *tier;
    intattn_request request;
    intattn_operands operands;
    bool advises;
    _Atomic bool *careful_differs;
} tensor_call;

static void *zeroed(int64_t bytes) { return fits_address_space(bytes) ? calloc((size_t)bytes, 1) : NULL; }

/* Gives a store and any rule their zeroed arrays, in one block for the caller to free. Returns null without room. */
static void *allocate_store(intattn_store *store, careful_rule *careful) {
    int planes = store->wide ? 3 : 1, words = careful ? 4 : 2;
    int64_t key_bytes = planes * round_up(store->head_dim, BLOCK);
    int64_t value_bytes = planes * round_up(store->v_head_dim, BLOCK);
    int64_t vectors;
    if (__builtin_mul_overflow(store->slots, store->kv_heads, &vectors) || vectors >> 40) return NULL;
    uint8_t *memory = zeroed(vectors * (key_bytes + value_bytes + words * sizeof(int32_t)) + 64);
    if (!memory) return NULL;
    store->keys = memory + (-(uintptr_t)memory & 63);
    store->values = store->keys + vectors * key_bytes;
    store->key_steps = (int32_t *)(store->values + vectors * value_bytes);
    store->value_steps = store->key_steps + vectors;
    if (careful) {
        careful->peaks = store->value_steps + vectors;
        careful->spikes = careful->peaks + vectors;
    }
    return memory;
}

static intattn_status attend_at(const tensor_call *c, attention_call call, const int64_t *lengths, bool wide) {
    const intattn_request *request = call.request;
    const intattn_operands *operands = &c->operands;
    intattn_store store = {.slots = request->batch * call.table->page_size,
                           .kv_heads = operands->kv_heads,
                           .head_dim = operands->head_dim,
                           .v_head_dim = operands->v_head_dim,
                           .wide = wide};
    if (wide) call.careful = NULL;
    void *memory = allocate_store(&store, call.careful);
    if (!memory) return INTATTN_NO_MEMORY;
    call.store = &store;
    filling from = {.tier = c->tier,
                    .store = &store,
                    .k = &operands->k,
                    .v = &operands->v,
                    .tokens = operands->keys,
                    .lengths = lengths,
                    .page_size = call.table->page_size,
                    .scalar_sites = request->scalar_sites,
                    .careful = call.careful};
    intattn_status status = fill_store(from, request->batch, request->threads);
    if (!status) status = run_attention(c->tier, call);
    free(memory);
    return status;
}

/* `noisy` is zeroed, and has a byte for each row. */
static intattn_status choose_and_attend(const tensor_call *c, const intattn_request *paged, const int64_t *pages,
                                        const int64_t *lengths, uint8_t *noisy) {
    const intattn_operands *operands = &c->operands;
    const intattn_precision precision = operands->precision;
    const size_t rows = paged->batch * paged->heads * paged->queries;
    intattn_page_table table = {pages, paged->batch, round_up(max64(operands->keys, 1), BLOCK)};
    bool careful = precision == INTATTN_PRECISION_CAREFUL;
    careful_rule rule = {.k = &operands->k, .advises = c->advises && !*c->careful_differs};
    attention_call call = {.request = paged,
                           .table = &table,
                           .score_kind = operands->score_kind,
                           .scores = operands->scores,
                           .score_stride = operands->keys,
                           .noisy = precision == INTATTN_PRECISION_AUTO || careful ? noisy : NULL,
                           .careful = careful || rule.advises ? &rule : NULL};
    intattn_status status = INTATTN_OK;
    if (precision == INTATTN_PRECISION_WIDE)
        memset(noisy, 1, rows);
    else
        status = attend_at(c, call, lengths, false);
    if (!status && memchr(noisy, 1, rows)) status = attend_at(c, call, lengths, true);
    if (!status && operands->wide_rows) memcpy(operands->wide_rows, noisy, rows);
    if (rule.met) *c->careful_differs = true;
    return status;
}

/* All its threads fill one store, with a page for each batch entry, and then share its tiles. */
static intattn_status attend_together(const tensor_call *c) {
    intattn_request paged = c->request;
    int64_t span_bytes = paged.span_count * sizeof(intattn_span), page_bytes = paged.batch * sizeof(int64_t);
    char *memory = zeroed(span_bytes + 2 * page_bytes + paged.batch * paged.heads * paged.queries + 1);
    if (!memory) return INTATTN_NO_MEMORY;
    intattn_span *spans = (intattn_span *)memory;
    int64_t *pages = (int64_t *)(memory + span_bytes), *lengths = pages + paged.batch;
    for (int64_t i = 0; i < paged.span_count; i++) {
        spans[i] = paged.spans[i];
        int64_t batch = spans[i].batch;
        spans[i].first_page = batch;
        pages[batch] = batch;
        lengths[batch] = max64(lengths[batch], spans[i].keys);
    }
    paged.spans = spans;
    intattn_status status = choose_and_attend(c, &paged, pages, lengths, (uint8_t *)(lengths + paged.batch));
    free(memory);
    return status;
}

/* ---- Slices. One thread quantises a slice's keys and uses them while they are in its cache. ---- */

typedef struct {
    const tensor_call *whole;
    int64_t kv_heads, a_span; /* in a slice; slices in a span */
    _Atomic int status;
} slicing;

static void skip_to(intattn_tensor *tensor, int64_t batch, int64_t head) {
    if (tensor->data) tensor->data = tensor_at(tensor, batch, head, 0);
}

static void attend_slice(void *context, int64_t task, int worker) {
    slicing *s = context;
    tensor_call c = *s->whole;
    intattn_request *request = &c.request;
    intattn_operands *operands = &c.operands;
    intattn_span span = request->spans[task / s->a_span];
    const int64_t group = request->heads / operands->kv_heads, kv_head = task % s->a_span * s->kv_heads;
    const int64_t head = kv_head * group, first_row = (span.batch * request->heads + head) * request->queries;
    (void)worker;
    skip_to(&request->q, span.batch, head);
    skip_to(&request->y, span.batch, head);
    skip_to(&request->mask, span.batch, head);
    skip_to(&operands->k, span.batch, kv_head);
    skip_to(&operands->v, span.batch, kv_head);
    if (request->sinks) request->sinks += head;
    if (operands->score_kind) operands->scores += first_row * operands->keys;
    if (operands->wide_rows) operands->wide_rows += first_row;
    operands->kv_heads = min64(s->kv_heads, operands->kv_heads - kv_head);
    span.batch = 0;
    request->heads = operands->kv_heads * group;
    request->batch = 1;
    request->spans = &span;
    request->span_count = 1;
    request->threads = 1;
    intattn_status status = attend_together(&c);
    if (status) refuse(&s->status, status);
}

/* Every batch entry is one span, in order. */
static bool spans_are_entries(const intattn_request *request) {
    for (int64_t i = 0; i < request->span_count; i++) {
        if (request->spans[i].batch != i) return false;
    }
    return request->span_count == request->batch;
}

/* Slices of unlike spans even out only if they are many. */
static bool spans_are_alike(const intattn_request *request) {
    for (const intattn_span *span = request->spans; span < request->spans + request->span_count; span++) {
        if (span->keys != request->spans->keys || span->queries != request->spans->queries) return false;
    }
    return true;
}

/* Sizes the slices. Returns how many there are, or 0 if they would not keep the threads equally busy. */
static int64_t plan_slices(slicing *s, int threads) {
    const intattn_request *request = &s->whole->request;
    const int64_t kv_heads = s->whole->operands.kv_heads;
    const int64_t vectors = request->heads / kv_heads * request->queries + s->whole->operands.keys;
    if (!spans_are_entries(request)) return 0;
    s->kv_heads = min64(ceil_div(MIN_SLICE_VECTORS, max64(vectors, 1)), kv_heads);
    s->a_span = ceil_div(kv_heads, s->kv_heads);
    s->kv_heads = ceil_div(kv_heads, s->a_span);
    int64_t slices = request->span_count * s->a_span;
    bool even = slices % threads == 0 && kv_heads % s->kv_heads == 0 && spans_are_alike(request);
    return slices >= SLICES_A_THREAD * threads || (even && slices >= 2 * threads) ? slices : 0;
}

intattn_status attend_tensors(const intattn_tier *tier, const intattn_request *request,
                              const intattn_operands *operands, int32_t *careful_differs) {
    _Atomic bool differs = false;
    bool advises = careful_differs && operands->precision == INTATTN_PRECISION_AUTO;
    tensor_call c = {tier, *request, *operands, advises, &differs};
    c.request.threads = thread_count(request->threads);
    slicing s = {.whole = &c};
    int64_t slices = plan_slices(&s, c.request.threads);
    if (slices)
        parallel_ranges(c.request.threads, slices, attend_slice, &s);
    else
        s.status = attend_together(&c);
    if (careful_differs) *careful_differs = differs;
    return (intattn_status)s.status;
}
