/* The public ways into attention: a caller's paged store, and plain tensors. Each checks its arguments. */
#include "dense.h"

#define MAX_EXTENT (1ll << 31)
#define MAX_POSITION (1ll << 61) /* so that a position and a window add up without overflow */
#define MAX_SINK (1ull << (23 + 24)) /* in Q24 */
#define MAX_SOFTCAP (1ll << (30 + 24))

static bool within(int64_t value, int64_t low, int64_t high) { return value >= low && value <= high; }
static bool holds_floats(const intattn_tensor *tensor) { return tensor->data && is_float(tensor->dtype); }

static bool shape_is_valid(int64_t kv_heads, int64_t head_dim, int64_t v_head_dim) {
    return within(kv_heads, 1, MAX_EXTENT) && within(head_dim, 1, INTATTN_MAX_HEAD_DIM) &&
           within(v_head_dim, 1, INTATTN_MAX_HEAD_DIM);
}

static bool store_is_valid(const intattn_store *store) {
    if (!store || !store->keys || !store->values || !store->key_steps || !store->value_steps) return false;
    if (!within(store->wide, INTATTN_ARITHMETIC_INT8, INTATTN_ARITHMETIC_FAST)) return false;
    if (!shape_is_valid(store->kv_heads, store->head_dim, store->v_head_dim) || store->slots < 0 ||
        store->slots % BLOCK)
        return false;
    for (int64_t i = 0; store->ratios && i < store->kv_heads * store->head_dim; i++) {
        if (arithmetic_of(store) != INTATTN_ARITHMETIC_INT8 || store->ratios[i] >> 32) return false;
    }
    return true;
}

static bool residuals_are_valid(const intattn_store *store, const intattn_residuals *residuals) {
    return !residuals ||
           (residuals->codes && residuals->peaks && residuals->bounds && !store_is_wide(store) && !store->ratios);
}

static key_details details_of(const intattn_residuals *residuals) {
    if (!residuals) return (key_details){0};
    return (key_details){.peaks = residuals->peaks,
                         .bounds = residuals->bounds,
                         .residuals = residuals->codes,
                         .planes = RESIDUAL_PLANES};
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

intattn_status intattn_store_write_auto(const intattn_tier *tier, const intattn_store *store,
                                        const intattn_residuals *residuals, const intattn_tensor *k,
                                        const intattn_tensor *v, const int64_t *slots, int64_t tokens,
                                        int32_t threads) {
    if (!tier || !store_is_valid(store) || !residuals_are_valid(store, residuals) || !k || !v || !slots ||
        !within(tokens, 0, MAX_EXTENT) || !within(threads, 0, INTATTN_MAX_THREADS))
        return INTATTN_BAD_ARGUMENT;
    bool keys_suit = store->ratios ? k->data && k->dtype == INTATTN_INT8 : holds_floats(k);
    if (!keys_suit || !holds_floats(v)) return INTATTN_BAD_ARGUMENT;
    for (int64_t token = 0; token < tokens; token++) {
        if (!within(slots[token], -1, store->slots - 1)) return INTATTN_BAD_SLOT;
    }
    filling from = {.tier = tier,
                    .store = store,
                    .details = details_of(residuals),
                    .k = k,
                    .v = v,
                    .slots = slots,
                    .tokens = tokens};
    return fill_store(from, 1, threads);
}

intattn_status intattn_store_write(const intattn_tier *tier, const intattn_store *store, const intattn_tensor *k,
                                   const intattn_tensor *v, const int64_t *slots, int64_t tokens, int32_t threads) {
    return intattn_store_write_auto(tier, store, NULL, k, v, slots, tokens, threads);
}

intattn_status intattn_store_attend_auto(const intattn_tier *tier, const intattn_store *store,
                                         const intattn_residuals *residuals, const intattn_page_table *table,
                                         const intattn_request *request) {
    if (!tier || !store_is_valid(store) || !residuals_are_valid(store, residuals) ||
        !request_is_valid(request, store->kv_heads, INTATTN_MAX_KEYS))
        return INTATTN_BAD_ARGUMENT;
    if (!table || !table->pages || !within(table->page_size, BLOCK, INTATTN_MAX_KEYS) || table->page_size % BLOCK)
        return INTATTN_BAD_ARGUMENT;
    int64_t last_page = store->slots / table->page_size - 1;
    for (int64_t i = 0; i < request->span_count; i++) {
        int64_t first = request->spans[i].first_page, pages = ceil_div(request->spans[i].keys, table->page_size);
        if (!within(first, 0, table->count) || pages > table->count - first) return INTATTN_BAD_SLOT;
        const int64_t unseen = request->left < 0 ? 0 : max64(request->spans[i].offset - request->left, 0) / BAND * BAND;
        for (int64_t page = first + unseen / table->page_size; page < first + pages; page++) {
            if (!within(table->pages[page], 0, last_page)) return INTATTN_BAD_SLOT;
        }
    }
    attention_call call = {.request = request, .store = store, .details = details_of(residuals), .table = table};
    return run_attention(tier, call);
}

intattn_status intattn_store_attend(const intattn_tier *tier, const intattn_store *store,
                                    const intattn_page_table *table, const intattn_request *request) {
    return intattn_store_attend_auto(tier, store, NULL, table, request);
}

intattn_status intattn_attention(const intattn_tier *tier, const intattn_request *request,
                                 const intattn_operands *operands) {
    if (!tier || !operands || !holds_floats(&operands->k) || !holds_floats(&operands->v) ||
        !shape_is_valid(operands->kv_heads, operands->head_dim, operands->v_head_dim) ||
        !within(operands->keys, 0, INTATTN_MAX_KEYS) ||
        !within(operands->precision, INTATTN_PRECISION_AUTO, INTATTN_PRECISION_FAST) ||
        !within(operands->score_kind, INTATTN_SCORES_NONE, INTATTN_SCORES_SOFTMAX) ||
        (operands->score_kind && (!operands->scores || operands->precision == INTATTN_PRECISION_FAST)) ||
        !request_is_valid(request, operands->kv_heads, operands->keys))
        return INTATTN_BAD_ARGUMENT;
    size_t rows;
    if (__builtin_mul_overflow(request->batch * request->heads, request->queries, &rows)) return INTATTN_BAD_ARGUMENT;
    return attend_tensors(tier, request, operands);
}
