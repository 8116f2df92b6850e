/* A config's whole numbers and choices, within the limits that Python's has. Its real numbers come derived. */
#include "header.h"

static const char *const FIELDS[] = {
    "activation",    "context",       "family",        "gain_offset", "head_dim",      "heads",   "hidden",
    "kv_heads",      "layer_ropes",   "layer_windows", "layers",      "logit_softcap", "mlp",     "mlp_bias",
    "norm_eps",      "out_bias",      "output_norms",  "qk_norm",     "qkv_bias",      "ropes",   "scale_embedding",
    "score_divisor", "score_softcap", "stop_tokens",   "tied_head",   "vocab",         "weights", NULL};

static const struct {
    const char *stored, *name;
    int layer_bits, table_bits;
} FORMATS[] = {{"", "int8", 8, 8}, {"\"fit8\"", "fit8", 8, 8}, {"\"fit6\"", "fit6", 6, 6}, {"\"fit4\"", "fit4", 4, 6}};

static bool read_size(slice json, const char *name, int64_t limit, int64_t *size) {
    return json_integer(json_field(json, name), 1, limit, size);
}

static bool read_sizes(slice json, model_config *c) {
    return read_size(json, "vocab", 1 << 20, &c->vocab) && read_size(json, "hidden", 8192, &c->hidden) &&
           read_size(json, "mlp", 65536, &c->mlp) && read_size(json, "layers", MAX_LAYERS, &c->layers) &&
           read_size(json, "heads", 1024, &c->heads) && read_size(json, "kv_heads", 1024, &c->kv_heads) &&
           read_size(json, "head_dim", 512, &c->head_dim) && read_size(json, "context", MAX_CONTEXT, &c->context) &&
           c->head_dim % 2 == 0 && c->heads % c->kv_heads == 0 && c->heads * c->head_dim <= 65536;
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

static bool read_format(slice json, model_config *c) {
    for (size_t i = 0; i < sizeof FORMATS / sizeof *FORMATS; i++) {
        if (!slice_is(json_field(json, "weights"), FORMATS[i].stored)) continue;
        c->weights = FORMATS[i].name;
        c->layer_bits = FORMATS[i].layer_bits;
        c->table_bits = FORMATS[i].table_bits;
        c->is_fitted = i > 0;
    }
    return c->weights;
}

bool read_config(slice json, model_config *config) {
    if (!json_has_only(json, FIELDS)) return false;
    for (const char *const *name = FIELDS; *name; name++) {
        if (!json_field(json, *name).start && strcmp(*name, "weights")) return false;
    }
    config->stop_tokens = json_field(json, "stop_tokens");
    return read_sizes(json, config) && read_choices(json, config) && read_layers(json, config) &&
           read_format(json, config);
}
