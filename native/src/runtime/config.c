/* A config's whole numbers and choices, within the limits of formats.h. Its real numbers come derived. */
#include "header.h"

static bool read_size(slice json, const char *name, int64_t limit, int64_t *size) {
    return json_integer(json_field(json, name), 1, limit, size);
}

static bool read_sizes(slice json, model_config *c) {
    return read_size(json, "vocab", MAX_VOCAB, &c->vocab) && read_size(json, "hidden", MAX_HIDDEN, &c->hidden) &&
           read_size(json, "mlp", MAX_MLP, &c->mlp) && read_size(json, "layers", MAX_LAYERS, &c->layers) &&
           read_size(json, "heads", MAX_HEADS, &c->heads) && read_size(json, "kv_heads", MAX_HEADS, &c->kv_heads) &&
           read_size(json, "head_dim", MAX_MODEL_HEAD_DIM, &c->head_dim) &&
           read_size(json, "context", MAX_CONTEXT, &c->context) && c->head_dim % 2 == 0 &&
           c->heads % c->kv_heads == 0 && c->heads * c->head_dim <= MAX_QUERY_WIDTH;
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
           read_layers(json, config) && read_experts(json, config) && read_needs(json, config) && is_runnable(config);
}
