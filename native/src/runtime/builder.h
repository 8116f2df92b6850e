/* A model while it is being built. */
#pragma once
#include "model.h"

/* The derived tensors that are only needed meanwhile. */
typedef struct {
    int64_t longest_context;
    scale scales[2]; /* the norms' epsilon, and the embedding's */
    double score_scales[MAX_ROPES], softcaps[2]; /* of scores, and of logits */
} derived_numbers;

/* The layout runs twice: once to check the file's table and measure, and then with memory. */
typedef struct {
    intattn_model *model;
    const model_header *header;
    tensor_plan *plans, stray; /* the second takes the place of a tensor that the file gets wrong */
    arena weights, rest; /* weights stay together in a pass's order, so that prefetching runs on into the next */
    char prefix[48];
    derived_numbers derived;
    int8_t wide_layers[MAX_LAYERS];
    int64_t token_bytes;
} builder;

static inline int64_t channels_before(const model_config *c, int64_t rope) {
    int64_t channels = 0;
    for (int64_t i = 0; i < rope; i++) channels += c->rope_dims[i];
    return channels;
}

/* Whether the file has just the tensors that its config implies. */
bool place_tensors(builder *b);
