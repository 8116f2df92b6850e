/* Which tensors a config implies, and where each goes. */
#include "builder.h"

static tensor_plan *expect(builder *b, const char *name, const char *part, tensor_type type, int64_t rows,
                           int64_t width) {
    char full_name[112];
    snprintf(full_name, sizeof full_name, "%s%s%s", b->prefix, name, part);
    const int64_t index = find_tensor(b->header, full_name);
    const tensor_entry *entry = index < 0 ? NULL : &b->header->tensors[index];
    const bool agrees = entry && entry->type == type && entry->rows == rows && entry->width == width;
    tensor_plan *plan = agrees ? &b->plans[index] : &b->stray;
    plan->is_expected = true;
    return plan;
}

static void *send(tensor_plan *plan, void *destination, int64_t low, int64_t high) {
    plan->low = low;
    plan->high = high;
    return plan->destination = destination;
}

static tensor_plan *place_exponent(builder *b, const char *name, int32_t *exponent) {
    tensor_plan *plan = expect(b, name, ".exponent", TYPE_I32, 1, 0);
    send(plan, exponent, -EXPONENT_LIMIT, EXPONENT_LIMIT);
    return plan;
}

/* Its scale's exponent is the stored one, until the tensors are read. */
static void place_vector(builder *b, intattn_vector *vector, const char *name, int64_t width) {
    int32_t *codes = carve(&b->rest, width, sizeof *codes);
    vector->codes = send(expect(b, name, ".codes", TYPE_I32, width, 0), codes, -MAX_CODE, MAX_CODE);
    place_exponent(b, name, &vector->scale.exponent)->vector = vector;
}

static void place_bias(builder *b, intattn_vector *bias, const char *owner, int64_t width) {
    char name[32];
    snprintf(name, sizeof name, "%s_bias", owner);
    place_vector(b, bias, name, width);
}

static void place_norm(builder *b, intattn_norm *norm, const char *name) {
    const model_config *c = &b->header->config;
    place_vector(b, &norm->gain, name, c->hidden);
    if (c->layer_norm) place_bias(b, &norm->bias, name, c->hidden);
}

typedef struct {
    int bits;
    bool is_fine, has_bias;
} matrix_form;

static void place_matrix(builder *b, intattn_matrix *matrix, const char *name, int64_t outputs, int64_t width,
                         matrix_form form) {
    const int bits = form.bits;
    const int64_t rows = outputs << form.is_fine, padded = round_up(width, GROUP), row_bytes = padded * bits / 8;
    tensor_plan *plan =
        expect(b, name, bits < 8 ? ".indices" : ".codes", bits < 8 ? TYPE_U8 : TYPE_I8, rows, row_bytes);
    matrix->rows = rows;
    matrix->outputs = outputs;
    matrix->bits = plan->bits = bits;
    matrix->panels = plan->destination = carve(&b->weights, padded_rows(rows) * row_bytes, 1);
    matrix->energies = plan->energies = carve(&b->rest, padded / BLOCK, sizeof *plan->energies);
    int32_t *row_scales = carve(&b->rest, padded_rows(rows), sizeof *row_scales);
    matrix->row_scales = send(expect(b, name, ".row_scales", TYPE_I32, rows, 0), row_scales, 1, MAX_CODE);
    place_exponent(b, name, &matrix->exponent);
    if (form.has_bias) place_bias(b, &matrix->bias, name, outputs);
}

static matrix_form form_in(const model_config *c, int64_t layer, bool has_bias) {
    return (matrix_form){c->weights.layer_bits, c->layer_needs[layer] & NEED_FINE_WEIGHTS, has_bias};
}

INLINE bool has_ratios(const model_config *c) { return c->qk_norm && !c->shared_layers; }

static void place_attention(builder *b, int index) {
    const model_config *c = &b->header->config;
    intattn_layer *layer = &b->model->layers[index];
    intattn_store *store = &b->model->store_shapes[index];
    const bool has_keys = key_owner(c, index) == index;
    const int64_t dim = head_dim_of(c, index), width = c->heads * dim;
    store->kv_heads = has_keys * (c->layer_windows[index] < 0 ? c->full_kv_heads : c->kv_heads);
    store->head_dim = store->v_head_dim = dim;
    const int64_t kv_width = store->kv_heads * dim, outputs = (width << c->gated_attention) + 2 * kv_width;
    place_matrix(b, &layer->qkv, "qkv", outputs, c->hidden, form_in(c, index, c->qkv_bias));
    place_matrix(b, &layer->out, "out", c->hidden, width, form_in(c, index, c->out_bias));
    if (c->qk_norm || c->whole_qk_norm) {
        place_vector(b, &layer->q_norm, "q_norm", c->qk_norm ? dim : width);
        if (has_keys) place_vector(b, &layer->k_norm, "k_norm", c->qk_norm ? dim : kv_width);
    }
    if (has_ratios(c)) {
        int64_t *ratios = carve(&b->rest, kv_width, sizeof *ratios);
        store->ratios = send(expect(b, "ratios", "", TYPE_I64, dim, 0), ratios, 0, MAX_RATIO);
    }
    if (c->value_norm) place_vector(b, &layer->mixed_gain, "mixed_gain", width);
    if (c->value_norm && has_keys) place_vector(b, &layer->v_norm, "v_norm", dim);
}

static void place_convolution(builder *b, int index) {
    const model_config *c = &b->header->config;
    intattn_layer *layer = &b->model->layers[index];
    layer->state = (intattn_state_shape){.taps = c->conv_taps, .channels = c->hidden};
    place_matrix(b, &layer->qkv, "qkv", 3 * c->hidden, c->hidden, form_in(c, index, c->conv_bias));
    place_matrix(b, &layer->out, "out", c->hidden, c->hidden, form_in(c, index, c->conv_bias));
    place_vector(b, &layer->filter, "filter", c->conv_taps * c->hidden);
    if (c->conv_bias) place_bias(b, &layer->filter_bias, "filter", c->hidden);
}

static void place_delta_net(builder *b, int index) {
    const model_config *c = &b->header->config;
    intattn_layer *layer = &b->model->layers[index];
    const int64_t heads = c->delta_heads, width = heads * c->delta_dim;
    const int64_t channels = 2 * c->delta_key_heads * c->delta_key_dim + width;
    layer->state =
        (intattn_state_shape){c->conv_taps, channels, c->delta_key_heads, c->delta_key_dim, heads, c->delta_dim};
    place_matrix(b, &layer->qkv, "qkv", channels + width + 2 * heads, c->hidden, form_in(c, index, false));
    place_matrix(b, &layer->out, "out", c->hidden, width, form_in(c, index, false));
    place_vector(b, &layer->filter, "filter", c->conv_taps * channels);
    place_vector(b, &layer->step_offsets, "step_offsets", heads);
    place_vector(b, &layer->rate_logs, "rate_logs", heads);
    place_vector(b, &layer->mixed_gain, "mixed_gain", width);
}

static void place_own_embedding(builder *b, int index) {
    const model_config *c = &b->header->config;
    intattn_layer *layer = &b->model->layers[index];
    const matrix_form form = form_in(c, index, false);
    const int64_t width = c->own_embedding;
    place_matrix(b, &layer->own_projection, "own_projection", width, c->hidden, form);
    place_matrix(b, &layer->own_gate, "own_gate", width, c->hidden, form);
    place_matrix(b, &layer->own_out, "own_out", c->hidden, width, form);
    place_matrix(b, &layer->own_table, "own_table", c->vocab, width, (matrix_form){.bits = c->weights.table_bits});
    place_vector(b, &layer->own_projection_gain, "own_projection_gain", c->hidden);
    place_vector(b, &layer->own_gate_gain, "own_gate_gain", c->hidden);
    place_vector(b, &layer->own_output_norm, "own_output_norm", c->hidden);
}

static void place_dense_mlp(builder *b, int index) {
    const model_config *c = &b->header->config;
    intattn_layer *layer = &b->model->layers[index];
    const matrix_form form = form_in(c, index, c->mlp_bias);
    layer->mlp_kind = c->plain_mlp ? INTATTN_MLP_PLAIN : INTATTN_MLP_GATED;
    const int64_t width = layer->mlp_width = index < c->layers - c->shared_layers ? c->mlp : c->shared_mlp;
    place_matrix(b, &layer->gate_up, "gate_up", c->plain_mlp ? width : 2 * width, c->hidden, form);
    place_matrix(b, &layer->down, "down", c->hidden, width, form);
    if (c->plain_mlp) place_vector(b, &layer->up_gain, "up_gain", width);
}

static void place_experts(builder *b, int index) {
    const model_config *c = &b->header->config;
    intattn_layer *layer = &b->model->layers[index];
    const int64_t count = c->experts + c->shared_expert;
    intattn_expert *experts = b->model->experts + index * count;
    const matrix_form form = form_in(c, index, false);
    layer->mlp_kind = INTATTN_MLP_EXPERTS;
    layer->mlp_width = c->expert_mlp;
    layer->experts = experts;
    layer->active_experts = c->active_experts + c->shared_expert;
    layer->shared_expert = c->shared_expert;
    place_matrix(b, &layer->router, "router", count, c->hidden, (matrix_form){.bits = 8, .is_fine = form.is_fine});
    for (int i = 0; i < count; i++) {
        snprintf(b->prefix, sizeof b->prefix, "layers.%d.experts.%d.", index, i);
        place_matrix(b, &experts[i].gate_up, "gate_up", 2 * c->expert_mlp, c->hidden, form);
        place_matrix(b, &experts[i].down, "down", c->hidden, c->expert_mlp, form);
    }
}

static void place_layer(builder *b, int index) {
    const model_config *c = &b->header->config;
    intattn_layer *layer = &b->model->layers[index];
    snprintf(b->prefix, sizeof b->prefix, "layers.%d.", index);
    place_norm(b, &layer->attention_norm, "attention_norm");
    place_norm(b, &layer->mlp_norm, "mlp_norm");
    if (c->output_norms) {
        place_vector(b, &layer->attention_output_norm, "attention_output_norm", c->hidden);
        place_vector(b, &layer->mlp_output_norm, "mlp_output_norm", c->hidden);
    }
    if (c->layer_gains) place_vector(b, &layer->layer_gain, "layer_gain", c->hidden);
    switch (layer->mixer_kind = (intattn_mixer_kind)c->layer_mixers[index]) {
    case INTATTN_MIXER_ATTENTION: place_attention(b, index); break;
    case INTATTN_MIXER_CONVOLUTION: place_convolution(b, index); break;
    case INTATTN_MIXER_DELTA_NET: place_delta_net(b, index); break;
    }
    (c->experts && !c->is_dense[index] ? place_experts : place_dense_mlp)(b, index);
    if (c->own_embedding) place_own_embedding(b, index);
}

/* Of a tensor whose length the config leaves open. */
static int64_t length_of(const builder *b, const char *name) {
    const int64_t index = find_tensor(b->header, name);
    return index < 0 ? 0 : b->header->tensors[index].rows;
}

static void *place_derived(builder *b, const char *name, tensor_type type, int64_t length, void *destination,
                           int64_t low, int64_t high) {
    if (!destination) destination = carve(&b->rest, length, type_bytes(type));
    return send(expect(b, "derived.", name, type, length, 0), destination, low, high);
}

static void place_all_derived(builder *b) {
    static const double largest_softcap = MAX_MODEL_SOFTCAP, largest_score_scale = 1e6;
    const model_config *c = &b->header->config;
    intattn_model *model = b->model;
    derived_numbers *d = &b->derived;
    b->token_bytes = length_of(b, "derived.token_bytes");
    place_derived(b, "longest_context", TYPE_I64, 1, &d->longest_context, c->context,
                  c->learned_positions ? c->context : MAX_CONTEXT);
    place_derived(b, "scales", TYPE_I32, 4, d->scales, INT32_MIN, INT32_MAX);
    place_derived(b, "score_scales", TYPE_I64, c->ropes, d->score_scales, 0, bits_of(&largest_score_scale));
    place_derived(b, "softcaps", TYPE_I64, 2, d->softcaps, 0, bits_of(&largest_softcap));
    model->rope_channels = channels_before(c, c->ropes);
    model->frequencies = place_derived(b, "frequencies", TYPE_I64, model->rope_channels / 2, NULL, 0, INT64_MAX);
    model->token_ends = place_derived(b, "token_ends", TYPE_I32, 2 * c->vocab, NULL, 0, b->token_bytes - 1);
    model->token_bytes = place_derived(b, "token_bytes", TYPE_U8, b->token_bytes, NULL, 0, 0);
}

bool place_tensors(builder *b) {
    const model_config *c = &b->header->config;
    intattn_network *network = &b->model->network;
    const matrix_form table = {.bits = c->weights.table_bits};
    place_matrix(b, &network->embedding, "embedding", c->vocab, c->hidden, table);
    if (c->fine_embedding)
        place_matrix(b, &network->embedding_rest, "embedding_rest", c->vocab, c->hidden, (matrix_form){.bits = 8});
    if (!c->tied_head) place_matrix(b, &network->head, "head", c->vocab, c->hidden, table);
    if (c->even_embedding) place_vector(b, &network->embedding_gain, "embedding_gain", c->hidden);
    if (c->learned_positions) place_vector(b, &network->positions, "positions", c->context * c->hidden);
    if (c->own_embedding) place_vector(b, &network->own_norm, "own_norm", c->own_embedding);
    place_norm(b, &network->final_norm, "final_norm");
    send(expect(b, "wide_layers", "", TYPE_I8, c->layers, 0), b->wide_layers, 0, 1);
    expect(b, "text", "", TYPE_U8, length_of(b, "text"), 0);
    place_all_derived(b);
    for (int i = 0; i < c->layers; i++) place_layer(b, i);
    b->prefix[0] = '\0';
    for (int64_t i = 0; i < b->header->tensor_count; i++) {
        if (!b->plans[i].is_expected) return false;
    }
    return !b->stray.is_expected;
}
