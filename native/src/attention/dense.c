/* Attention on plain tensors, through stores of our own: a plain one first, then a finer one for the rows that need it.
 */
#include <stdlib.h>

#include "dense.h"

#define MIN_SLICE_VECTORS 512 /* queries and keys, so that setting a slice up costs little beside it */
#define SLICES_A_THREAD 4 /* with as many, an uneven share costs less than one store for all would */

/* A call, or some KV heads of one of its spans. */
typedef struct {
    const intattn_tier *tier;
    intattn_request request;
    intattn_operands operands;
    upcoming_rows upcoming[2];
} tensor_call;

static void *zeroed(int64_t bytes) { return fits_address_space(bytes) ? calloc((size_t)bytes, 1) : NULL; }

/* Gives a store, and the details that it `keeps`, their zeroed arrays, in one block for the caller to free. Returns
 * null without room. */
static void *allocate_store(intattn_store *store, key_details *details, bool keeps) {
    int planes = planes_of(store), words = keeps ? 3 : 2;
    int64_t key_width = round_up(store->head_dim, BLOCK);
    int64_t key_bytes = planes * key_width, residual_bytes = details->planes * key_width;
    int64_t value_bytes = planes * round_up(store->v_head_dim, BLOCK);
    int64_t vectors;
    if (__builtin_mul_overflow(store->slots, store->kv_heads, &vectors) || vectors >> 40) return NULL;
    int64_t word_bytes = (words * vectors + 2 * store->kv_heads) * sizeof(int32_t);
    uint8_t *memory = zeroed(vectors * (key_bytes + value_bytes + residual_bytes) + word_bytes + 64);
    if (!memory) return NULL;
    store->keys = memory + (-(uintptr_t)memory & 63);
    store->values = store->keys + vectors * key_bytes;
    details->residuals = store->values + vectors * value_bytes;
    store->key_steps = (int32_t *)(details->residuals + vectors * residual_bytes);
    store->value_steps = store->key_steps + vectors;
    details->peaks = keeps ? store->value_steps + vectors : NULL;
    details->bounds = store->key_steps + words * vectors;
    return memory;
}

/* What one pass's store keeps. */
typedef struct {
    intattn_arithmetic arithmetic;
    bool peaks;
    int residual_planes;
} pass_store;

/* Each precision's first pass, and the second for the rows that it leaves. */
static const pass_store PASSES[][2] = {
    [INTATTN_PRECISION_AUTO] = {{INTATTN_ARITHMETIC_INT8, true, 1}, {.arithmetic = INTATTN_ARITHMETIC_WIDE}},
    [INTATTN_PRECISION_INT8] = {{.arithmetic = INTATTN_ARITHMETIC_INT8}},
    [INTATTN_PRECISION_WIDE] = {{.arithmetic = INTATTN_ARITHMETIC_WIDE}},
    [INTATTN_PRECISION_CAREFUL] = {{INTATTN_ARITHMETIC_INT8, true, 0}, {.arithmetic = INTATTN_ARITHMETIC_WIDE}},
    [INTATTN_PRECISION_AUTO1] = {{.arithmetic = INTATTN_ARITHMETIC_INT8}, {.arithmetic = INTATTN_ARITHMETIC_WIDE}},
    [INTATTN_PRECISION_FAST] = {{INTATTN_ARITHMETIC_FAST, true, 0}, {INTATTN_ARITHMETIC_FAST, true, RESIDUAL_PLANES}}};

/* Keys and values as far as `lengths`. A second pass has only the heads that are `wanted`. */
static intattn_status attend_at(const tensor_call *c, attention_call call, const int64_t *lengths,
                                const uint8_t *wanted) {
    const intattn_request *request = call.request;
    const intattn_operands *operands = &c->operands;
    const pass_store kind = PASSES[operands->precision][wanted != NULL];
    const bool careful = operands->precision == INTATTN_PRECISION_CAREFUL && !wanted;
    intattn_store store = {.slots = request->batch * call.table->page_size,
                           .kv_heads = operands->kv_heads,
                           .head_dim = operands->head_dim,
                           .v_head_dim = operands->v_head_dim,
                           .wide = kind.arithmetic};
    call.only_marked = wanted != NULL;
    if (!wanted) memcpy(call.upcoming, c->upcoming, sizeof call.upcoming);
    call.details = (key_details){.planes = kind.residual_planes, .floats = careful ? &operands->k : NULL};
    void *memory = allocate_store(&store, &call.details, kind.peaks);
    if (!memory) return INTATTN_NO_MEMORY;
    call.store = &store;
    filling from = {.tier = c->tier,
                    .store = &store,
                    .details = call.details,
                    .k = &operands->k,
                    .v = &operands->v,
                    .tokens = operands->keys,
                    .lengths = lengths,
                    .page_size = call.table->page_size,
                    .scalar_sites = request->scalar_sites,
                    .wanted = wanted};
    intattn_status status = fill_store(from, request->batch, request->threads);
    if (!status) status = run_attention(c->tier, call);
    free(memory);
    return status;
}

/* `marks` is zeroed, and has a byte for each row and then one for each KV head of each entry. */
static intattn_status choose_and_attend(const tensor_call *c, const intattn_request *paged, const int64_t *pages,
                                        const int64_t *lengths, uint8_t *marks) {
    const intattn_operands *operands = &c->operands;
    const intattn_precision precision = operands->precision;
    const bool chooses = precision != INTATTN_PRECISION_INT8 && precision != INTATTN_PRECISION_WIDE;
    const size_t heads = paged->batch * operands->kv_heads;
    const size_t head_rows = paged->heads / operands->kv_heads * paged->queries, rows = heads * head_rows;
    intattn_page_table table = {pages, paged->batch, round_up(max64(operands->keys, 1), BLOCK)};
    attention_call call = {.request = paged,
                           .table = &table,
                           .score_kind = operands->score_kind,
                           .scores = operands->scores,
                           .score_stride = operands->keys,
                           .wide_rows = chooses ? marks : NULL};
    intattn_status status = attend_at(c, call, lengths, NULL);
    if (!status && memchr(marks, 1, rows)) {
        uint8_t *wanted = marks + rows;
        for (size_t head = 0; head < heads; head++) wanted[head] = !!memchr(marks + head * head_rows, 1, head_rows);
        status = attend_at(c, call, lengths, wanted);
    }
    if (precision == INTATTN_PRECISION_WIDE) memset(marks, 1, rows);
    if (!status && operands->wide_rows) memcpy(operands->wide_rows, marks, rows);
    return status;
}

/* All its threads fill one store, with a page for each batch entry, and then share its tiles. */
static intattn_status attend_together(const tensor_call *c) {
    intattn_request paged = c->request;
    int64_t span_bytes = paged.span_count * sizeof(intattn_span), page_bytes = paged.batch * sizeof(int64_t);
    int64_t marks = paged.batch * (paged.heads * paged.queries + c->operands.kv_heads);
    char *memory = zeroed(span_bytes + 2 * page_bytes + marks + 1);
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

static upcoming_rows rows_of_slice(const slicing *s, int64_t task, const intattn_tensor *tensor, int64_t dim) {
    const intattn_span *span = &s->whole->request.spans[task / s->a_span];
    const int64_t head = task % s->a_span * s->kv_heads;
    return (upcoming_rows){.data = tensor_at(tensor, span->batch, head, 0),
                           .heads = min64(s->kv_heads, s->whole->operands.kv_heads - head),
                           .head_stride = tensor->head_stride,
                           .tokens = span->keys,
                           .token_stride = tensor->token_stride,
                           .bytes = dim * float_bytes(tensor->dtype)};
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
    if (task + 1 < request->span_count * s->a_span) {
        c.upcoming[0] = rows_of_slice(s, task + 1, &operands->k, operands->head_dim);
        c.upcoming[1] = rows_of_slice(s, task + 1, &operands->v, operands->v_head_dim);
    }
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
                              const intattn_operands *operands) {
    tensor_call c = {.tier = tier, .request = *request, .operands = *operands};
    c.request.threads = thread_count(request->threads);
    slicing s = {.whole = &c};
    int64_t slices = plan_slices(&s, c.request.threads);
    if (slices)
        parallel_ranges(c.request.threads, slices, attend_slice, &s);
    else
        s.status = attend_together(&c);
    return (intattn_status)s.status;
}
