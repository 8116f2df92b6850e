/* The first half of a decoder's layer, which mixes each token with those before it. */
#include "decoder.h"

/* Finishing the layer before here saves a parallel region. */
static void enter_layer(pass *p, int64_t token, int32_t *scratch) {
    finish_layer(p, token, scratch);
    set_normed_input(p, token, &p->layer->attention_norm, scratch);
}

/* A token's queries or its keys pass their norm and RoPE, in place. */
static void turn_heads(const pass *p, int64_t token, int32_t *codes, scale unit, intattn_vector gain, int64_t heads,
                       scale *scales) {
    const int64_t dim = p->network->head_dim;
    const int32_t *turn = p->placement->turns + (p->layer->rope * p->hidden->tokens + token) * dim;
    if (p->layer->whole_qk_norm) {
        unit = normed(p, codes, int32_row(codes, unit), gain, heads * dim).scale;
        gain.codes = NULL;
    }
    for (int64_t head = 0; head < heads; head++, codes += dim)
        scales[head] = p->steps->rope(codes, normed(p, codes, int32_row(codes, unit), gain, dim).scale, turn, dim);
}

/* Queries stay in the product's output; keys and values go to the store, a batch of heads at a time. */
static void place_heads(pass *p, int64_t first, int64_t end, int32_t *scratch) {
    const intattn_store *store = p->layer->store;
    const int64_t heads = p->network->heads, dim = store->head_dim;
    head_batch batch;
    start_batch(&batch, INTATTN_INT32, INTATTN_INT32);
    for (int64_t token = first; token < end; token++) {
        int32_t *q = output_at(p, token), *k = q + heads * dim, *v = k + store->kv_heads * dim;
        const scale unit = take_output(p, token, q).scale;
        scale *key_scales = p->attention.output_scales + token * heads; /* which attention has yet to fill */
        turn_heads(p, token, q, unit, p->layer->q_norm, heads, p->attention.query_scales + token * heads);
        turn_heads(p, token, k, unit, p->layer->k_norm, store->kv_heads, key_scales);
        for (int64_t head = 0; head < store->kv_heads; head++) {
            batch.keys.data[batch.count] = (const char *)(k + head * dim);
            batch.keys.scales[batch.count] = key_scales[head];
            batch.values.data[batch.count] = (const char *)(v + head * dim);
            batch.values.scales[batch.count] = unit;
            batch.places[batch.count++] = head * store->slots + p->attention.slots[token];
            if (batch.count == MAX_HEAD_BATCH) store_batch(p->tier, store, &batch, scratch);
        }
    }
    store_batch(p->tier, store, &batch, scratch);
}

static intattn_status attend(pass *p) {
    const attention_buffers *a = &p->attention;
    const intattn_request request = {.heads = p->network->heads,
                                     .spans = a->spans,
                                     .span_count = p->placement->span_count,
                                     .left = p->layer->window,
                                     .right = 0,
                                     .scale = p->layer->score_scale,
                                     .softcap = p->layer->softcap,
                                     .scalar_sites = p->layer->scalar_sites};
    const attention_call call = {.store = p->layer->store,
                                 .table = &p->placement->table,
                                 .q_scales = a->query_scales,
                                 .y_scales = a->output_scales};
    return attend_from_product(&p->crew, &p->linear, request, call, a->output);
}

static void join_heads(pass *p, int64_t token, int32_t *scratch) {
    int64_t heads = p->network->heads, dim = p->layer->store->head_dim;
    int32_t *codes = p->attention.output + token * heads * dim;
    scale unit = p->steps->join_heads(codes, p->attention.output_scales + token * heads, heads, dim);
    set_input(p, token, int32_row(codes, unit), heads * dim, scratch);
}

INLINE int64_t last_token(const intattn_span *span) { return span->first_query + span->queries - 1; }

static void move_hidden(pass *p, int64_t to, int64_t from) {
    memmove(hidden_at(p, to), hidden_at(p, from), p->network->hidden * sizeof(int32_t));
    p->hidden->scales[to] = p->hidden->scales[from];
}

/* Once the last layer has every key and value, the pass goes on with each span's last token alone, as token i. */
static void keep_ends(pass *p) {
    const int64_t heads = p->network->heads, query_bytes = heads * p->layer->store->head_dim * sizeof(int32_t);
    attention_buffers *attention = &p->attention;
    for (int64_t i = 0; i < p->placement->span_count; i++) {
        intattn_span span = p->placement->spans[i];
        int64_t last = last_token(&span);
        move_hidden(p, i, last);
        memmove(output_at(p, i), output_at(p, last), query_bytes);
        memmove(attention->query_scales + i * heads, attention->query_scales + last * heads, heads * sizeof(scale));
        span.offset += span.queries - 1;
        span.first_query = i;
        span.queries = 1;
        attention->end_spans[i] = span;
    }
    attention->spans = attention->end_spans;
    p->crew.tokens = p->placement->span_count;
}

void put_ends_back(pass *p) {
    if (p->attention.spans == p->placement->spans) return;
    for (int64_t i = p->placement->span_count - 1; i >= 0; i--) move_hidden(p, last_token(&p->placement->spans[i]), i);
}

intattn_status mix(pass *p) {
    const intattn_network *network = p->network;
    project(p, enter_layer, INTATTN_STAGE_NORM, network->hidden, &p->layer->qkv);
    for_each_run(&p->crew, place_heads);
    charge(&p->clock, INTATTN_STAGE_ROPE);
    if (p->placement->ends_only && p->layer == &network->layers[network->layer_count - 1]) keep_ends(p);
    const intattn_status status = attend(p);
    charge(&p->clock, INTATTN_STAGE_ATTENTION);
    if (!status) project(p, join_heads, INTATTN_STAGE_JOIN, query_width(network), &p->layer->out);
    return status;
}
