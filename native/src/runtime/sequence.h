#pragma once
#include "model.h"

#define TOKENS_A_THREAD 48 /* in a pass: enough for each thread to keep its own tokens throughout */
#define SNAPSHOTS 3

/* Some of a sequence's tokens, on their way through the layers. */
typedef struct {
    int64_t layers_done;
    intattn_hidden hidden;
    intattn_placement placement;
    intattn_span spans[2];
    intattn_segment segment;
    void *memory; /* null if there is no such pass */
} running_pass;

/* The caches that move on with the tokens: the windows' stores, or the state of convolutions and delta nets. */
typedef struct {
    void *memory;
    int64_t done; /* the tokens that have been through every layer */
    int64_t oldest; /* the first that the windows' stores still have */
} recent_caches;

struct intattn_sequence {
    const intattn_model *model;
    intattn_network network; /* the model's, over these layers */
    intattn_layer *layers;
    intattn_store *stores; /* by layer. Each is one page of `room` slots, or for a window a ring of `ring` */
    int32_t *tokens; /* [room] */
    int64_t length, room, ring;
    void *memory; /* of the caches and the tokens */
    recent_caches recent, snapshots[SNAPSHOTS]; /* the second are earlier copies of the first, the oldest first */
    int64_t recent_bytes;
    int snapshot_count;
    bool is_spoilt; /* only some layers' state has moved on */
    int32_t *logits;
    bool has_logits;
    /* A feed's tokens lie from `length` to `feed_end`. It starts from `recent.done`, which a rewind may have lowered.
     */
    int64_t feed_end;
    running_pass pass;
};

INLINE int64_t longest_sequence(const intattn_model *model) {
    return min64(model->facts.longest_context, INTATTN_MAX_KEYS);
}

/* Sized for 4 to 16 threads: for fewer a pass would waste reads of the weights, and for more, memory. */
INLINE int64_t longest_pass(const intattn_model *model) {
    return TOKENS_A_THREAD * clamp64(model->facts.threads, 4, 16);
}

/* The first key that the windows must have for the token at that position: the start of a band. */
INLINE int64_t window_start(const intattn_model *model, int64_t position) {
    return model->window < 0 ? 0 : max64(position - model->window, 0) / BAND * BAND;
}

/* ---- caches.c ---- */

intattn_status grow_caches(intattn_sequence *s, int64_t tokens);
void free_caches(intattn_sequence *s);
/* Whether a pass can start after that many tokens, as the caches are. */
bool caches_serve(const intattn_sequence *s, int64_t tokens);
/* Takes the caches back to that many tokens, or to as few less as it can. No pass may be under way. */
void fall_back(intattn_sequence *s, int64_t tokens);
/* If it has been a while since the last, and there is memory. */
void keep_snapshot(intattn_sequence *s);
/* Says where the pass's tokens, from `start` on, go. `pages` has room for one more than the ring's. */
void place_pass(intattn_sequence *s, running_pass *pass, int64_t start, int64_t *pages);

/* Makes the caches serve that many of the sequence's tokens, by computing them again if it must. */
intattn_status catch_up(intattn_sequence *s, int64_t tokens);
