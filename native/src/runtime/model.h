/* An open model, and the steps that open one. */
#pragma once
#include "header.h"

struct intattn_model {
    intattn_model_facts facts;
    hash_words key; /* stands for the digest in saved states and in the chain */
    intattn_network network;
    /* Each sequence has copies of these, in which the stores have memory. */
    intattn_layer *layers;
    intattn_store *store_shapes; /* by layer; with no heads where it makes no keys */
    intattn_expert *experts; /* [layers, experts] */
    int64_t window; /* the longest, or -1 */
    int64_t state_words; /* of all its convolutions and delta nets */
    int64_t ropes, rope_dims[MAX_ROPES], rope_channels; /* the last is the sum */
    const uint64_t *frequencies; /* [head_dim / 2] for each rope, in 2^-64 turns a position */
    const int32_t *token_ends; /* [2, vocab] in `token_bytes`: within a text, and opening one */
    const char *token_bytes;
    int32_t *stop_tokens;
    int64_t stop_token_count;
    void *memory;
};

/* What becomes of a tensor as it is read. One with no destination is only hashed. */
typedef struct {
    bool is_expected;
    void *destination;
    int64_t low, high; /* of its values, unless they are bytes */
    int32_t *energies; /* of a matrix, which is packed into its destination */
    int bits;
    intattn_vector *vector; /* whose exponent it is */
    char hash[HASH_DIGITS + 1];
} tensor_plan;

/* Reads and checks each tensor, and then both digests. */
intattn_status read_tensors(const model_source *source, const model_header *header, tensor_plan *plans,
                            const intattn_model_facts *facts);
/* Gives a model, whose tier and threads are set, all the rest. */
intattn_status build_model(intattn_model *model, const model_source *source, const model_header *header);

/* Q30 cosines and sines, [count, head_dim] for each rope, from the position `start` on. */
void write_turns(const intattn_model *model, int64_t start, int64_t count, int32_t *turns);

INLINE bool tokens_are_valid(const intattn_model *model, const int32_t *tokens, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        if (tokens[i] < 0 || tokens[i] >= model->facts.vocab) return false;
    }
    return true;
}

/* Doubles that are not negative are in the order of their bit patterns. */
INLINE int64_t bits_of(const double *number) {
    int64_t bits;
    memcpy(&bits, number, sizeof bits);
    return bits;
}
