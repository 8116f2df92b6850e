/* From a header to a network: reads its tensors into their places, and settles all that follows from them. */
#include <stdlib.h>

#include "../model/state_layout.h"
#include "builder.h"

static bool is_scale_within(scale a, int lowest_exponent, int highest_exponent) {
    return a.mantissa >= 1 << 30 && a.exponent >= lowest_exponent && a.exponent <= highest_exponent;
}

static bool derived_are_valid(const builder *b) {
    const int32_t *ends = b->model->token_ends;
    for (int64_t i = 1; i < 2 * b->header->config.vocab; i++) {
        if (ends[i] < ends[i - 1]) return false;
    }
    _Static_assert(MAX_HIDDEN < 1 << 14, "the embedding's scale is below 2^17");
    const scale eps =
        b->derived.scales[0]; /* a double from 0 to 1; the other is from 2^-10 to 2^10 times the root of MAX_HIDDEN */
    const bool is_zero = !eps.mantissa && !eps.exponent;
    return (is_zero || is_scale_within(eps, -1104, -30)) && is_scale_within(b->derived.scales[1], -40, -14);
}

static int64_t pair_peak(const int32_t *pair, int64_t half) { return max64(magnitude(pair[0]), magnitude(pair[half])); }

/* For a store that has no ratios: they go back into the gains, and each RoPE pair's product is shared evenly. */
static void balance_gains(intattn_layer *layer, const int64_t *ratios, int64_t head_dim) {
    int32_t *q = (int32_t *)layer->q_norm.codes, *k = (int32_t *)layer->k_norm.codes;
    const int64_t half = head_dim / 2;
    for (int64_t d = 0; d < head_dim; d++) k[d] = (int32_t)((k[d] * ratios[d] + (1 << 30)) >> 31);
    for (int64_t pair = 0; pair < half; pair++) {
        const int64_t q_peak = pair_peak(q + pair, half), k_peak = pair_peak(k + pair, half);
        const int64_t root = q_peak && k_peak ? floor_sqrt((uint64_t)(q_peak * k_peak)) : 0;
        for (int64_t d = pair; d < head_dim; d += half) {
            q[d] = (int32_t)(q[d] * root / max64(q_peak, 1));
            k[d] = (int32_t)(k[d] * root / max64(k_peak, 1));
        }
    }
}

static void settle_vector(intattn_vector *vector) { vector->scale = power_of_two(vector->scale.exponent); }

static void settle_store(const builder *b, int64_t index, bool was_predicted) {
    const model_config *c = &b->header->config;
    intattn_store *shape = &b->model->store_shapes[index];
    const bool wide = was_predicted || c->layer_needs[index] & NEED_WIDE_ATTENTION;
    const int64_t dim = shape->head_dim;
    shape->wide = wide ? INTATTN_ARITHMETIC_WIDE : b->model->network.precision;
    if (shape->ratios && arithmetic_of(shape) != INTATTN_ARITHMETIC_INT8 && !was_predicted)
        balance_gains(&b->model->layers[index], shape->ratios, dim);
    if (arithmetic_of(shape) != INTATTN_ARITHMETIC_INT8) shape->ratios = NULL;
    int64_t *ratios = (int64_t *)shape->ratios; /* the file has one head's */
    for (int64_t i = dim; ratios && i < shape->kv_heads * dim; i++) ratios[i] = ratios[i - dim];
}

static void settle_layer(const builder *b, int64_t index) {
    const model_config *c = &b->header->config;
    intattn_model *model = b->model;
    intattn_layer *layer = &model->layers[index];
    const bool was_predicted =
        b->wide_layers[index] && (c->weights.is_fitted || !c->qk_norm); /* int8's ratios overrule it */
    layer->fine_inputs = was_predicted || c->layer_needs[index] & NEED_FINE_INPUTS || index == c->layers - 1;
    layer->attention_norm.only_gains = layer->mlp_norm.only_gains = c->no_input_norms;
    layer->softmax_of_all = c->softmax_of_all;
    layer->state_offset = model->state_words;
    model->state_words += round_up(state_words(&layer->state), BLOCK);
    if (layer->mixer_kind != INTATTN_MIXER_ATTENTION) return;

    layer->store = &model->store_shapes[key_owner(c, index)];
    layer->borrows_keys = key_owner(c, index) != index;
    layer->ends_suffice = index >= c->layers - c->shared_layers - 1;
    layer->whole_qk_norm = c->whole_qk_norm;
    layer->is_gated = c->gated_attention;
    layer->rope = channels_before(c, c->layer_ropes[index]);
    layer->window = c->layer_windows[index];
    layer->score_scale = b->derived.score_scales[c->layer_ropes[index]];
    layer->softcap = b->derived.softcaps[0];
    settle_store(b, index, was_predicted);
}

static void settle(const builder *b) {
    const model_config *c = &b->header->config;
    intattn_model *model = b->model;
    intattn_network *network = &model->network;
    network->hidden = c->hidden;
    network->heads = c->heads;
    network->layer_count = c->layers;
    network->gelu = c->gelu;
    network->precision = b->header->is_fast ? INTATTN_ARITHMETIC_FAST : INTATTN_ARITHMETIC_INT8;
    network->eps = b->derived.scales[0];
    network->embedding_scale = b->derived.scales[1];
    network->logit_softcap = b->derived.softcaps[1];
    if (c->tied_head) network->head = network->embedding;
    for (int64_t i = 0; i < b->header->tensor_count; i++) {
        if (b->plans[i].vector) settle_vector(b->plans[i].vector);
    }
    for (int64_t i = 0; i < c->layers; i++) settle_layer(b, i);
    model->window = c->longest_window;
    model->ropes = c->ropes;
    memcpy(model->rope_dims, c->rope_dims, sizeof c->rope_dims);

    intattn_model_facts *facts = &model->facts;
    memcpy(facts->digest, b->header->digest, HASH_DIGITS);
    memcpy(facts->export_digest, b->header->export_digest.start, HASH_DIGITS);
    facts->weights = c->weights.name;
    facts->layers = (int32_t)c->layers;
    facts->vocab = (int32_t)c->vocab;
    facts->context = c->context;
    facts->longest_context = b->derived.longest_context;
    model->key = blake3(facts->tier, facts->digest, HASH_DIGITS);
}

static intattn_status read_stop_tokens(intattn_model *model, const model_config *config) {
    slice rest = json_inside(config->stop_tokens, "[]"), item;
    model->stop_tokens = calloc(rest.size / 2 + 1, sizeof *model->stop_tokens);
    if (!model->stop_tokens) return INTATTN_NO_MEMORY;
    for (int64_t token; json_next_item(&rest, &item);) {
        if (!json_integer(item, 0, config->vocab - 1, &token)) return INTATTN_CORRUPTED;
        model->stop_tokens[model->stop_token_count++] = (int32_t)token;
    }
    return rest.start && !rest.size ? INTATTN_OK : INTATTN_CORRUPTED;
}

static intattn_status build(builder *b, const model_source *source) {
    intattn_status status = read_stop_tokens(b->model, &b->header->config);
    if (status) return status;
    if (!place_tensors(b)) return INTATTN_CORRUPTED;
    const int64_t weight_bytes = b->weights.used;
    b->weights.used += b->rest.used;
    if (!(b->model->memory = arena_allocate_zeroed(&b->weights))) return INTATTN_NO_MEMORY;
    b->rest = (arena){.base = b->weights.base + weight_bytes};
    place_tensors(b);
    if ((status = read_tensors(source, b->header, b->plans, &b->model->facts))) return status;
    if (!derived_are_valid(b)) return INTATTN_CORRUPTED;
    settle(b);
    return INTATTN_OK;
}

intattn_status build_model(intattn_model *model, const model_source *source, const model_header *header) {
    builder b = {.model = model, .header = header, .plans = calloc((size_t)header->tensor_count + 1, sizeof *b.plans)};
    model->layers = calloc((size_t)header->config.layers, sizeof *model->layers);
    model->store_shapes = calloc((size_t)header->config.layers, sizeof *model->store_shapes);
    model->experts = calloc((size_t)(header->config.layers * (header->config.experts + 1)), sizeof *model->experts);
    const bool has_memory = b.plans && model->layers && model->store_shapes && model->experts;
    intattn_status status = has_memory ? build(&b, source) : INTATTN_NO_MEMORY;
    free(b.plans);
    return status;
}
