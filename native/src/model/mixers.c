/* The first half of a decoder's layer, which mixes each token with those before it. */
#include "decoder.h"

/* Finishing the layer before here saves a parallel region. */
static void enter_layer(pass *p, int64_t token, int32_t *scratch) {
    finish_layer(p, token, scratch);
    set_normed_input(p, token, &p->layer->attention_norm, scratch);
}

INLINE int group_of(const intattn_layer *layer) { return layer->window >= 0; }

/* Of the start of the first product's row, which attention leaves there. */
INLINE int64_t query_and_gate_width(const pass *p) { return mixed_width(p->network, p->layer) << p->layer->is_gated; }

/* A token's queries or its keys pass their norm and RoPE, in place. */
static void turn_heads(const pass *p, int64_t token, int32_t *codes, scale unit, intattn_vector gain, int64_t heads,
                       scale *scales) {
    const int64_t dim = p->layer->store->head_dim;
    const int32_t *turn = p->placement->turns + p->layer->rope * p->hidden->tokens + p->origins[token] * dim;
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
        int32_t *q = output_at(p, token), *k = q + query_and_gate_width(p);
        const scale unit = p->gate_scales[token] = take_output(p, token, q).scale;
        scale *key_scales = p->attention.output_scales + token * heads; /* which attention has yet to fill */
        turn_heads(p, token, q, unit, p->layer->q_norm, heads, p->attention.query_scales + token * heads);
        if (p->layer->borrows_keys) continue;
        turn_heads(p, token, k, unit, p->layer->k_norm, store->kv_heads, key_scales);
        for (int64_t head = 0; head < store->kv_heads; head++) {
            int32_t *v = k + (store->kv_heads + head) * dim;
            batch.keys.data[batch.count] = (const char *)(k + head * dim);
            batch.keys.scales[batch.count] = key_scales[head];
            batch.values.data[batch.count] = (const char *)v;
            batch.values.scales[batch.count] = normed(p, v, int32_row(v, unit), p->layer->v_norm, dim).scale;
            batch.places[batch.count++] = head * store->slots + p->attention.slots[group_of(p->layer)][token];
            if (batch.count == MAX_HEAD_BATCH) store_batch(p->tier, store, &batch, scratch);
        }
    }
    store_batch(p->tier, store, &batch, scratch);
}

static intattn_status attend(pass *p) {
    const attention_buffers *a = &p->attention;
    const intattn_cache_group *group = &p->placement->groups[group_of(p->layer)];
    const intattn_request request = {.heads = p->network->heads,
                                     .spans = a->has_only_ends ? a->end_spans[group_of(p->layer)] : group->spans,
                                     .span_count = p->placement->span_count,
                                     .left = p->layer->window,
                                     .right = p->network->two_sided ? p->layer->window : 0,
                                     .scale = p->layer->score_scale,
                                     .softcap = p->layer->softcap,
                                     .scalar_sites = p->layer->scalar_sites};
    const attention_call call = {
        .store = p->layer->store, .table = &group->table, .q_scales = a->query_scales, .y_scales = a->output_scales};
    return attend_from_product(&p->crew, &p->linear, request, call, a->output);
}

static void join_heads(pass *p, int64_t token, int32_t *scratch) {
    int64_t heads = p->network->heads, dim = p->layer->store->head_dim;
    int32_t *codes = p->attention.output + token * heads * dim;
    scale unit = p->steps->join_heads(codes, p->attention.output_scales + token * heads, heads, dim);
    const row gate = int32_row(output_at(p, token) + heads * dim, p->gate_scales[token]);
    if (p->layer->is_gated) unit = p->tier->sigmoid_gate(codes, int32_row(codes, unit), gate, heads * dim);
    set_gained_input(p, token, int32_row(codes, unit), p->layer->mixed_gain, heads * dim, scratch);
}

INLINE int64_t last_token(const intattn_span *span) { return span->first_query + span->queries - 1; }

static void move_hidden(pass *p, int64_t to, int64_t from) {
    memmove(hidden_at(p, to), hidden_at(p, from), p->network->hidden * sizeof(int32_t));
    p->hidden->scales[to] = p->hidden->scales[from];
}

static intattn_span end_of(intattn_span span, int64_t token) {
    span.offset += span.queries - 1;
    span.first_query = token;
    span.queries = 1;
    return span;
}

/* Once every key and value is stored, the pass goes on with each span's last token alone, as token i. */
static void keep_ends(pass *p) {
    const int64_t heads = p->network->heads;
    const intattn_cache_group *groups = p->placement->groups;
    attention_buffers *attention = &p->attention;
    for (int64_t i = 0; i < p->placement->span_count; i++) {
        const int64_t last = p->origins[i] = last_token(&groups->spans[i]);
        move_hidden(p, i, last);
        memmove(output_at(p, i), output_at(p, last), query_and_gate_width(p) * sizeof(int32_t));
        memmove(attention->query_scales + i * heads, attention->query_scales + last * heads, heads * sizeof(scale));
        p->gate_scales[i] = p->gate_scales[last];
        p->positions[i] = p->positions[last];
        p->linear.input.fine[i] = p->linear.input.fine[last];
        for (int g = 0; g < 2; g++) {
            if (groups[g].table.count) attention->end_spans[g][i] = end_of(groups[g].spans[i], i);
        }
    }
    attention->has_only_ends = true;
    p->crew.tokens = p->placement->span_count;
}

void put_ends_back(pass *p) {
    for (int64_t i = p->placement->span_count - 1; p->attention.has_only_ends && i >= 0; i--)
        move_hidden(p, p->origins[i], i);
}

static intattn_status mix_by_attention(pass *p) {
    for_each_run(&p->crew, place_heads);
    charge(&p->clock, INTATTN_STAGE_ROPE);
    if (p->placement->ends_only && p->layer->ends_suffice && !p->attention.has_only_ends) keep_ends(p);
    const intattn_status status = attend(p);
    charge(&p->clock, INTATTN_STAGE_ATTENTION);
    if (!status) project(p, join_heads, INTATTN_STAGE_JOIN, mixed_width(p->network, p->layer), &p->layer->out);
    return status;
}

intattn_status mix(pass *p) {
    project(p, enter_layer, INTATTN_STAGE_NORM, p->network->hidden, &p->layer->qkv);
    switch (p->layer->mixer_kind) {
    case INTATTN_MIXER_ATTENTION: return mix_by_attention(p);
    case INTATTN_MIXER_CONVOLUTION: mix_by_convolution(p); break;
    case INTATTN_MIXER_DELTA_NET: mix_by_delta_net(p); break;
    }
    return INTATTN_OK;
}
