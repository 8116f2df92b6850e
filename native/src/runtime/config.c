/* A config's whole numbers and choices, within the limits of formats.h. Its real numbers come derived. */
#include "header.h"

static bool read_size(slice json, const char *name, int64_t limit, int64_t *size) {
    return json_integer(json_field(json, name), 1, limit, size);
}

/* One that may be absent, and then stays as it is. */
static bool read_later_size(slice json, const char *name, int64_t limit, int64_t *size) {
    return !json_field(json, name).start || read_size(json, name, limit, size);
}

static bool heads_fit(int64_t heads, int64_t kv_heads, int64_t head_dim) {
    return head_dim % 2 == 0 && heads % kv_heads == 0 && heads * head_dim <= MAX_QUERY_WIDTH;
}

static bool read_sizes(slice json, model_config *c) {
    return read_size(json, "vocab", MAX_VOCAB, &c->vocab) && read_size(json, "hidden", MAX_HIDDEN, &c->hidden) &&
           read_size(json, "mlp", MAX_MLP, &c->mlp) && read_size(json, "layers", MAX_LAYERS, &c->layers) &&
           read_size(json, "heads", MAX_HEADS, &c->heads) && read_size(json, "kv_heads", MAX_HEADS, &c->kv_heads) &&
           read_size(json, "head_dim", MAX_MODEL_HEAD_DIM, &c->head_dim) &&
           read_size(json, "context", MAX_CONTEXT, &c->context) && heads_fit(c->heads, c->kv_heads, c->head_dim);
}

/* Also which layers share keys, and the size of the heads that each rope turns. */
static bool read_heads(slice json, model_config *c) {
    c->full_head_dim = c->head_dim, c->full_kv_heads = c->kv_heads, c->shared_mlp = c->mlp, c->longest_window = -1;
    bool are_right = read_later_size(json, "full_head_dim", MAX_MODEL_HEAD_DIM, &c->full_head_dim) &&
                     read_later_size(json, "full_kv_heads", MAX_HEADS, &c->full_kv_heads) &&
                     read_later_size(json, "shared_layers", c->layers - 1, &c->shared_layers) &&
                     read_later_size(json, "shared_mlp", MAX_MLP, &c->shared_mlp) &&
                     read_later_size(json, "own_embedding", MAX_HIDDEN, &c->own_embedding) &&
                     heads_fit(c->heads, c->full_kv_heads, c->full_head_dim);
    for (int64_t i = 0; i < c->ropes; i++) c->rope_dims[i] = c->head_dim;
    for (int64_t i = 0; i < c->layers; i++) c->rope_dims[c->layer_ropes[i]] = head_dim_of(c, i);
    for (int64_t i = 0; i < c->layers; i++) {
        are_right &= c->rope_dims[c->layer_ropes[i]] == head_dim_of(c, i) && key_owner(c, i) >= 0;
        c->longest_window = max64(c->longest_window, c->layer_windows[i]);
    }
    return are_right;
}

static bool read_delta_nets(slice json, model_config *c, int64_t count) {
    return read_size(json, "delta_key_heads", MAX_HEADS, &c->delta_key_heads) &&
           read_size(json, "delta_heads", MAX_HEADS, &c->delta_heads) &&
           read_size(json, "delta_key_dim", MAX_DELTA_DIM, &c->delta_key_dim) &&
           read_size(json, "delta_dim", MAX_DELTA_DIM, &c->delta_dim) && (c->delta_key_dim | c->delta_dim) % 16 == 0 &&
           c->delta_heads % c->delta_key_heads == 0 && c->delta_heads * c->delta_dim <= MAX_QUERY_WIDTH &&
           count * c->delta_heads * c->delta_key_dim * c->delta_dim <= MAX_STATE_WORDS;
}

static bool read_mixers(slice json, model_config *c) {
    const slice mixers = json_field(json, "layer_mixers");
    if (!mixers.start) return true;
    if (json_integers(mixers, 0, INTATTN_MIXER_DELTA_NET, c->layer_mixers, MAX_LAYERS) != c->layers) return false;
    int64_t counts[INTATTN_MIXER_DELTA_NET + 1] = {0};
    for (int64_t i = 0; i < c->layers; i++) counts[c->layer_mixers[i]]++;
    if (counts[INTATTN_MIXER_ATTENTION] == c->layers) return true;
    return json_integer(json_field(json, "conv_taps"), 2, MAX_TAPS, &c->conv_taps) && c->longest_window < 0 &&
           (!counts[INTATTN_MIXER_DELTA_NET] || read_delta_nets(json, c, counts[INTATTN_MIXER_DELTA_NET]));
}

static bool read_flag(slice value, bool *flag) {
    *flag = slice_is(value, "true");
    return *flag || !value.start || slice_is(value, "false");
}

/* `lowest_version` has found that each is of its kind, and that those of the first version are there. */
static bool read_choices(slice json, model_config *c) {
    c->gelu = slice_is(json_field(json, "activation"), "\"gelu_tanh\"");
    bool are_flags = true;
#define READ_FLAG(name) are_flags &= read_flag(json_field(json, #name), &c->name);
    CONFIG_FLAGS(READ_FLAG)
    return are_flags;
}

static bool read_experts(slice json, model_config *c) {
    const slice dense = json_field(json, "dense_layers");
    int64_t layers[MAX_LAYERS];
    const int64_t count = dense.start ? json_integers(dense, 0, c->layers - 1, layers, MAX_LAYERS) : 0;
    for (int64_t i = 0; i < count; i++) c->is_dense[layers[i]] = true;
    if (!json_field(json, "experts").start) return count >= 0;
    return count >= 0 && read_size(json, "experts", min64(MAX_EXPERTS, MAX_ALL_EXPERTS / c->layers), &c->experts) &&
           read_size(json, "active_experts", c->experts, &c->active_experts) &&
           read_size(json, "expert_mlp", MAX_MLP, &c->expert_mlp);
}

static bool read_needs(slice json, model_config *c) {
    const slice needs = json_field(json, "layer_needs");
    return !needs.start || json_integers(needs, 0, ALL_NEEDS, c->layer_needs, MAX_LAYERS) == c->layers;
}

static bool is_runnable(const model_config *c) {
#define CLASHES(first, second) || (c->first && c->second)
    return !(false EXCLUSIVE_FIELDS(CLASHES)) && !(c->learned_positions && c->context > MAX_POSITIONS);
}

static bool read_layers(slice json, model_config *c) {
    slice ropes = json_inside(json_field(json, "ropes"), "[]"), rope;
    while (c->ropes < MAX_ROPES && json_next_item(&ropes, &rope)) c->ropes++;
    return c->ropes && !ropes.size &&
           json_integers(json_field(json, "layer_ropes"), 0, c->ropes - 1, c->layer_ropes, MAX_LAYERS) == c->layers &&
           json_integers(json_field(json, "layer_windows"), -1, MAX_CONTEXT, c->layer_windows, MAX_LAYERS) == c->layers;
}

static const weight_format *format_of(slice json) {
    slice name = json_inside(json_field(json, "weights"), "\"\"");
    if (!name.start) name = slice_of(PLAIN_WEIGHTS);
    const weight_format *format = WEIGHT_FORMATS;
    while (format->name && !slice_is(name, format->name)) format++;
    return format;
}

bool read_config(slice json, model_config *config) {
    config->stop_tokens = json_field(json, "stop_tokens");
    config->weights = *format_of(json);
    return config->weights.name && read_sizes(json, config) && read_choices(json, config) &&
           read_layers(json, config) && read_heads(json, config) && read_mixers(json, config) &&
           read_experts(json, config) && read_needs(json, config) && is_runnable(config);
}
