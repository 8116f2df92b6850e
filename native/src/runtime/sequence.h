#pragma once
#include "model.h"

/* Some of a sequence's tokens, on their way through the layers. */
typedef struct {
    int64_t start, layers_done;
    intattn_hidden hidden;
    int32_t *turns;
    void *memory; /* null if there is no such pass */
} running_pass;

struct intattn_sequence {
    const intattn_model *model;
    intattn_network network; /* the model's, over these layers */
    intattn_layer *layers;
    intattn_store *stores; /* each is one page of `room` slots */
    int32_t *tokens; /* [room] */
    int64_t length, room;
    void *memory; /* of the stores and the tokens */
    int32_t *logits;
    bool has_logits;
    /* A feed's tokens lie from `length` to `feed_end`. Those before `fed` have been through every layer. */
    int64_t fed, feed_end;
    running_pass pass;
};

INLINE int64_t longest_sequence(const intattn_model *model) {
    return min64(model->facts.longest_context, INTATTN_MAX_KEYS);
}
