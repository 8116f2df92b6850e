/* The public ways into attention: a caller's paged store, and plain tensors through a store of our own. */
#include <stdlib.h>

#include "tier.h"

#define MAX_EXTENT (1ll << 31)
#define MAX_POSITION (1ll << 61) /* so that a position and a window add up without overflow */
#define MAX_SINK (1ull << (23 + 24)) /* in Q24 */
#define MAX_SOFTCAP (1ll << (30 + 24))
#define WRITE_RUN 32 /* tokens a task: whole blocks, so that threads seldom share a cache line */

static bool within(int64_t value, int64_t low, int64_t high) { return value >= low && value <= high; }
static bool holds_floats(const intattn_tensor *tensor) { return tensor->data && is_float(tensor->dtype); }

static bool shape_is_valid(int64_t kv_heads, int64_t head_dim, int64_t v_head_dim) {
    return within(kv_heads, 1, MAX_EXTENT) && within(head_dim, 1, INTATTN_MAX_HEAD_DIM) &&
           within(v_head_dim, 1, INTATTN_MAX_HEAD_DIM);
}

static bool store_is_valid(const intattn_store *store) {
    if (!store || !store->keys || !store->values || !store->key_steps || !store->value_steps) return false;
    if (!shape_is_valid(store->kv_heads, store->head_dim, store->v_head_dim) || store->slots < 0 ||
        store->slots % BLOCK)
        return false;
    for (int64_t i = 0; store->ratios && i < store->kv_heads * store->head_dim; i++) {
        if (store->wide || store->ratios[i] >> 32) return false;
    }
    return true;
}

static bool sinks_are_valid(const intattn_request *request) {
    for (int64_t head = 0; request->sinks && head < request->heads; head++) {
        unpacked sink = unpack_float(request->sinks, head, INTATTN_FLOAT64);
        if (magnitude(to_q24(sink)) > MAX_SINK && !is_minus_infinity(sink, INTATTN_FLOAT64)) return false;
    }
    return true;
}

static bool mask_is_valid(const intattn_request *request) {
    intattn_dtype dtype = request->mask.dtype;
    bool readable = dtype == INTATTN_BOOL || dtype == INTATTN_FLOAT32 || dtype == INTATTN_FLOAT64;
    return !request->mask.data || (readable && request->mask_keys >= 0);
}

static bool settings_are_valid(const intattn_request *request) {
    unpacked cap = unpack_float(&request->softcap, 0, INTATTN_FLOAT64);
    if (cap.significand < 0 || to_q24(cap) > MAX_SOFTCAP) return false;
    if (!unpack_float(&request->scale, 0, INTATTN_FLOAT64).finite) return false;
    if (!within(request->left, -1, MAX_POSITION) || !within(request->right, -1, MAX_POSITION)) return false;
    return within(request->threads, 0, INTATTN_MAX_THREADS) && sinks_are_valid(request) && mask_is_valid(request);
}

static bool request_is_valid(const intattn_request *request, int64_t kv_heads, int64_t max_keys) {
    if (!request || !holds_floats(&request->q) || !holds_floats(&request->y) || request->span_count < 0 ||
        (request->span_count && !request->spans))
        return false;
    if (!within(request->batch, 0, MAX_EXTENT) || !within(request->queries, 0, MAX_EXTENT) ||
        !within(request->heads, 0, MAX_EXTENT) || request->heads % kv_heads)
        return false;
    for (int64_t i = 0; i < request->span_count; i++) {
        const intattn_span *span = &request->spans[i];
        if (!within(span->batch, 0, request->batch - 1) || !within(span->first_query, 0, request->queries) ||
            !within(span->queries, 0, request->queries - span->first_query) || !within(span->keys, 0, max_keys) ||
            !within(span->offset, -MAX_POSITION, MAX_POSITION))
            return false;
    }
    return settings_are_valid(request);
}

typedef struct {
    const intattn_tier *tier;
    const intattn_store *store;
    const intattn_tensor *k, *v;
    const int64_t *slots; /* null for plain tensors: each batch entry fills a page, as far as its spans look */
    const int64_t *lengths;
    int64_t tokens, page_size;
    uint32_t scalar_sites;
    int32_t *scratch; /* [threads, 3, width] */
    int64_t width;
    const careful_rule *careful; /* null, or where the keys' peaks go */
} writing;

static row read_head(const writing *w, int32_t *codes, const char *data, intattn_dtype dtype, int64_t dim, int32_t bad,
                     int32_t *flags) {
    if (dtype == INTATTN_INT8) {
        w->tier->widen(codes, (const int8_t *)data, dim);
        return int32_row(codes, (scale){0, 0});
    }
    scale unit = w->tier->read_floats(codes, data, dtype, dim);
    if (unit.mantissa) return int32_row(codes, unit);
    *flags |= bad; /* refused only if a query sees it */
    memset(codes, 0, dim * sizeof *codes);
    return int32_row(codes, power_of_two(0));
}

static void note_peak(const writing *w, int64_t at, int32_t peak) {
    w->careful->peaks[at] = peak;
    if (is_spike(peak, w->store->key_steps[at], KEY_SPIKE_STEPS)) w->careful->spikes[at] = peak;
}

static void write_run(void *context, int64_t task, int worker) {
    const writing *w = context;
    const intattn_store *store = w->store;
    int32_t *scratch = w->scratch + worker * 3 * w->width;
    int64_t runs = ceil_div(w->tokens, WRITE_RUN);
    int64_t head = task / runs % store->kv_heads, batch = task / runs / store->kv_heads;
    int64_t first = task % runs * WRITE_RUN, end = min64(first + WRITE_RUN, w->slots ? w->tokens : w->lengths[batch]);
    for (int64_t token = first; token < end; token++) {
        int64_t slot = w->slots ? w->slots[token] : batch * w->page_size + token;
        if (slot < 0) continue;
        int32_t flags = 0;
        row key =
            read_head(w, scratch, tensor_at(w->k, batch, head, token), w->k->dtype, store->head_dim, BAD_KEY, &flags);
        row value = read_head(w, scratch + w->width, tensor_at(w->v, batch, head, token), w->v->dtype,
                              store->v_head_dim, BAD_VALUE, &flags);
        int32_t peak =
            w->tier->store_token(store, slot, head, key, value, flags, w->scalar_sites, scratch + 2 * w->width);
        if (w->careful) note_peak(w, head * store->slots + slot, peak);
    }
}

static intattn_status write_all(writing *w, int64_t batch, int32_t threads) {
    threads = batch * w->tokens * w->store->kv_heads < 2 * WRITE_RUN ? 1 : thread_count(threads);
    w->width = round_up(max64(w->store->head_dim, w->store->v_head_dim), BLOCK);
    w->scratch = aligned_alloc(64, threads * 3 * w->width * sizeof *w->scratch);
    if (!w->scratch) return INTATTN_NO_MEMORY;
    parallel_for(threads, batch * w->store->kv_heads * ceil_div(w->tokens, WRITE_RUN), write_run, w);
    free(w->scratch);
    return INTATTN_OK;
}

intattn_status intattn_store_write(const intattn_tier *tier, const intattn_store *store, const intattn_tensor *k,
                                   const intattn_tensor *v, const int64_t *slots, int64_t tokens, int32_t threads) {
    if (!tier || !store_is_valid(store) || !k || !v || !slots || !within(tokens, 0, MAX_EXTENT) ||
        !within(threads, 0, INTATTN_MAX_THREADS))
        return INTATTN_BAD_ARGUMENT;
    bool keys_suit = store->ratios ? k->data && k->dtype == INTATTN_INT8 : holds_floats(k);
    if (!keys_suit || !holds_floats(v)) return INTATTN_BAD_ARGUMENT;
    for (int64_t token = 0; token < tokens; token++) {
        if (!within(slots[token], -1, store->slots - 1)) return INTATTN_BAD_SLOT;
    }
    writing w = {.tier = tier, .store = store, .k = k, .v = v, .slots = slots, .tokens = tokens};
    return write_all(&w, 1, threads);
}

intattn_status intattn_store_attend(const intattn_tier *tier, const intattn_store *store,
                                    const intattn_page_table *table, const intattn_request *request) {
    if (!tier || !store_is_valid(store) || !request_is_valid(request, store->kv_heads, INTATTN_MAX_KEYS))
        return INTATTN_BAD_ARGUMENT;
    if (!table || !table->pages || !within(table->page_size, BLOCK, INTATTN_MAX_KEYS) || table->page_size % BLOCK)
        return INTATTN_BAD_ARGUMENT;
    int64_t last_page = store->slots / table->page_size - 1;
    for (int64_t i = 0; i < request->span_count; i++) {
        int64_t first = request->spans[i].first_page, pages = ceil_div(request->spans[i].keys, table->page_size);
        if (!within(first, 0, table->count) || pages > table->count - first) return INTATTN_BAD_SLOT;
        for (int64_t page = first; page < first + pages; page++) {
            if (!within(table->pages[page], 0, last_page)) return INTATTN_BAD_SLOT;
        }
    }
    return run_attention(tier, (attention_call){.request = request, .store = store, .table = table});
}

/* Gives a store and any rule their zeroed arrays, in one block for the caller to free. Returns null without room. */
static void *allocate_store(intattn_store *store, careful_rule *careful) {
    int planes = store->wide ? 3 : 1, words = careful ? 4 : 2;
    int64_t key_bytes = planes * round_up(store->head_dim, BLOCK);
    int64_t value_bytes = planes * round_up(store->v_head_dim, BLOCK);
    size_t vectors;
    if (__builtin_mul_overflow(store->slots, store->kv_heads, &vectors) || vectors >> 40) return NULL;
    uint8_t *memory = calloc(vectors * (key_bytes + value_bytes + words * sizeof(int32_t)) + 64, 1);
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

static intattn_status attend_at(const intattn_tier *tier, attention_call call, const intattn_operands *operands,
                                const int64_t *lengths, bool wide) {
    const intattn_request *request = call.request;
    intattn_store store = {.slots = request->batch * call.table->page_size,
                           .kv_heads = operands->kv_heads,
                           .head_dim = operands->head_dim,
                           .v_head_dim = operands->v_head_dim,
                           .wide = wide};
    if (wide) call.careful = NULL;
    void *memory = allocate_store(&store, call.careful);
    if (!memory) return INTATTN_NO_MEMORY;
    call.store = &store;
    writing w = {.tier = tier,
                 .store = &store,
                 .k = &operands->k,
                 .v = &operands->v,
                 .lengths = lengths,
                 .tokens = operands->keys,
                 .page_size = call.table->page_size,
                 .scalar_sites = request->scalar_sites,
                 .careful = call.careful};
    intattn_status status = write_all(&w, request->batch, request->threads);
    if (!status) status = run_attention(tier, call);
    free(memory);
    return status;
}

intattn_status intattn_attention_advised(const intattn_tier *tier, const intattn_request *request,
                                         const intattn_operands *operands, int32_t *careful_differs) {
    if (!tier || !operands || !holds_floats(&operands->k) || !holds_floats(&operands->v) ||
        !shape_is_valid(operands->kv_heads, operands->head_dim, operands->v_head_dim) ||
        !within(operands->keys, 0, INTATTN_MAX_KEYS) ||
        !within(operands->precision, INTATTN_PRECISION_AUTO, INTATTN_PRECISION_CAREFUL) ||
        !within(operands->score_kind, INTATTN_SCORES_NONE, INTATTN_SCORES_SOFTMAX) ||
        (operands->score_kind && !operands->scores) || !request_is_valid(request, operands->kv_heads, operands->keys))
        return INTATTN_BAD_ARGUMENT;
    size_t rows;
    if (__builtin_mul_overflow(request->batch * request->heads, request->queries, &rows)) return INTATTN_BAD_ARGUMENT;
    intattn_span *spans = calloc(request->span_count + 1, sizeof *spans);
    int64_t *pages = calloc(2 * request->batch + 1, sizeof *pages);
    int64_t *lengths = pages ? pages + request->batch : NULL;
    uint8_t *noisy = calloc(rows + 1, 1);
    intattn_status status = spans && pages && noisy ? INTATTN_OK : INTATTN_NO_MEMORY;
    for (int64_t i = 0; !status && i < request->span_count; i++) {
        spans[i] = request->spans[i];
        int64_t batch = spans[i].batch;
        spans[i].first_page = batch;
        pages[batch] = batch;
        lengths[batch] = max64(lengths[batch], spans[i].keys);
    }
    intattn_request paged = *request;
    paged.spans = spans;
    intattn_page_table table = {pages, request->batch, round_up(max64(operands->keys, 1), BLOCK)};
    bool automatic = operands->precision == INTATTN_PRECISION_AUTO;
    bool careful = operands->precision == INTATTN_PRECISION_CAREFUL;
    careful_rule rule = {.k = &operands->k, .advises = automatic && careful_differs};
    attention_call call = {.request = &paged,
                           .table = &table,
                           .score_kind = operands->score_kind,
                           .scores = operands->scores,
                           .score_stride = operands->keys,
                           .noisy = automatic || careful ? noisy : NULL,
                           .careful = careful || rule.advises ? &rule : NULL};
    if (!status && operands->precision == INTATTN_PRECISION_WIDE)
        memset(noisy, 1, rows);
    else if (!status)
        status = attend_at(tier, call, operands, lengths, false);
    if (!status && memchr(noisy, 1, rows)) status = attend_at(tier, call, operands, lengths, true);
    if (!status && operands->wide_rows) memcpy(operands->wide_rows, noisy, rows);
    if (careful_differs) *careful_differs = rule.met;
    free(spans);
    free(pages);
    free(noisy);
    return status;
}

intattn_status intattn_attention(const intattn_tier *tier, const intattn_request *request,
                                 const intattn_operands *operands) {
    return intattn_attention_advised(tier, request, operands, NULL);
}
