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

static bool read_either(slice json, const char *name, const char *no, const char *yes, bool *is_yes) {
    slice value = json_field(json, name);
    *is_yes = slice_is(value, yes);
    return *is_yes || slice_is(value, no);
}

static bool read_flag(slice json, const char *name, bool *flag) {
    return read_either(json, name, "false", "true", flag);
}

static bool read_choices(slice json, model_config *c) {
    return read_either(json, "activation", "\"silu\"", "\"gelu_tanh\"", &c->gelu) &&
           read_flag(json, "tied_head", &c->tied_head) && read_flag(json, "qkv_bias", &c->qkv_bias) &&
           read_flag(json, "out_bias", &c->out_bias) && read_flag(json, "mlp_bias", &c->mlp_bias) &&
           read_flag(json, "qk_norm", &c->qk_norm) && read_flag(json, "output_norms", &c->output_norms);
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
    return config->weights.name && read_sizes(json, config) && read_choices(json, config) && read_layers(json, config);
}
