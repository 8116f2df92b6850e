/* A model file's header, checked as far as it can be without the tensors. docs/model-file.md specifies it. */
#pragma once
#include "formats.h"
#include "hash.h"

typedef struct {
    intattn_reader *read;
    void *context;
    int64_t size;
} model_source;

typedef struct {
    int64_t vocab, hidden, mlp, layers, heads, kv_heads, head_dim, context, ropes;
    int64_t layer_ropes[MAX_LAYERS], layer_windows[MAX_LAYERS], layer_needs[MAX_LAYERS];
    int64_t experts, active_experts, expert_mlp;
    int64_t layer_mixers[MAX_LAYERS], conv_taps, delta_key_heads, delta_key_dim, delta_heads, delta_dim;
    int64_t full_head_dim, full_kv_heads; /* the usual ones, unless the file has others */
    int64_t shared_layers, shared_mlp, own_embedding;
    int64_t rope_dims[MAX_ROPES];
    int64_t longest_window; /* or -1 */
    bool is_dense[MAX_LAYERS];
#define DECLARE_FLAG(name) bool name;
    CONFIG_FLAGS(DECLARE_FLAG)
    bool gelu;
    weight_format weights;
    slice stop_tokens; /* an array, unchecked */
} model_config;

INLINE int64_t head_dim_of(const model_config *c, int64_t layer) {
    return c->layer_windows[layer] < 0 ? c->full_head_dim : c->head_dim;
}

/* The layer that makes a layer's keys and values, or -1 if a config lacks it. */
static inline int64_t key_owner(const model_config *c, int64_t layer) {
    int64_t owner = min64(layer, c->layers - c->shared_layers - 1);
    while (owner >= 0 && c->layer_windows[owner] != c->layer_windows[layer]) owner--;
    return owner;
}

typedef enum { TYPE_I64, TYPE_I32, TYPE_I8, TYPE_U8, TENSOR_TYPES } tensor_type; /* in file order */

INLINE int type_bytes(tensor_type type) { return type == TYPE_I64 ? 8 : type == TYPE_I32 ? 4 : 1; }

/* It lies within the file, and has as many bytes as its type and shape say. */
typedef struct {
    slice name;
    tensor_type type;
    int64_t rows, width; /* a vector's width is 0 */
    int64_t offset, bytes;
} tensor_entry;

typedef struct {
    model_config config;
    slice config_json, plain_digest, export_digest;
    bool is_fast;
    char digest[HASH_DIGITS + 1]; /* the model's, at its precision */
    tensor_entry *tensors; /* by rising name */
    int64_t tensor_count;
    char *text, *metadata; /* which the slices point into */
} model_header;

/* Takes a zeroed header, which needs `free_header` whatever comes of it. */
intattn_status read_header(const model_source *source, model_header *header);
void free_header(model_header *header);
/* Of a config whose fields `lowest_version` has checked. */
bool read_config(slice json, model_config *config);
/* Its index, or -1. */
int64_t find_tensor(const model_header *header, const char *name);
