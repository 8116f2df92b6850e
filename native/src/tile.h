/* The state of fused attention. A tile is a few rows (a query and a head each) that share one KV head. */
#pragma once
#include <stdatomic.h>

#include "layout.h"

#define MAX_TILE_ROWS 24
#define VALUE_CHUNK_BLOCKS 32 /* 512 weights below 2^15, times codes up to 128, fit an int32 lane */
#define MAX_PIECE_WIDTH 512 /* likewise for a query's 16-bit pieces */
#define QUERY_PIECES 3
#define WIDE_PRODUCTS 4
#define KEY_SPIKE_STEPS 64

/* A peak is a vector's largest magnitude before the rotation, packed like a step. That of a one-hot vector is over 112
 * steps, and that of a normal one of 64 channels about 15. */
INLINE bool is_spike(int32_t peak, int32_t step, int steps) {
    return peak && step_mantissa(peak) >> (step_exponent(step) - step_exponent(peak)) >= steps * step_mantissa(step);
}

/* What `careful`'s rule reads, besides the int8 store. */
typedef struct {
    const intattn_tensor *k;
    int32_t *peaks, *spikes; /* [kv_heads, slots]: every key's peak, and the same with 0 for each that is no spike */
    bool advises; /* for `auto`: a row that meets the rule stays on int8 */
    _Atomic bool met; /* while advising, by some row: the others then need no look */
} careful_rule;

/* What all tiles of a call share. */
typedef struct {
    const intattn_request *request;
    const intattn_store *store;
    const intattn_page_table *table;
    /* For the decoder: q and y are INT32, with these scales by [token, head]. */
    const scale *q_scales;
    scale *y_scales;
    scale score_scale; /* times log2(e); signed */
    int64_t softcap; /* as a logit */
    intattn_scores score_kind;
    int64_t *scores, score_stride;
    uint8_t *noisy; /* `auto`: an int8 store marks rows here, and a wide one serves only those */
    careful_rule *careful; /* null, or a second reason to mark them */
    _Atomic int *status; /* the lowest error of any row, so that it does not depend on the threads */
} attention_call;

typedef struct {
    int64_t token, head, index; /* the index counts over [batch, heads, queries] */
    bool served, biased;
    bool spike; /* the query is one, and large enough to matter */
    int32_t mantissa, exponent; /* the query's step */
    int32_t peak;
    const char *mask;
    int64_t first_key, end_key;
    int64_t largest_bias; /* Q24 nats */
    int64_t heavy_keys;
    int fraction_bits; /* of a wide weight */
    scale unit; /* of the sums; a mantissa of 0 where the row sees nothing */
} tile_row;

/* How Q31 ratios split a query. */
typedef struct {
    int pieces; /* 0 outside the guard */
    int zeros; /* low bits that every ratio lacks */
    bool above_one;
} ratio_plan;

typedef struct {
    const attention_call *call;
    const intattn_span *span;
    int64_t kv_head, first_row;
    int rows;
    tile_row row[MAX_TILE_ROWS];
    head_codes keys, values;
    const int64_t *ratios;
    ratio_plan plan;
    bool fast_scores, fast_values;
    int32_t largest_peak, largest_spike; /* in the blocks below, so no row sees a larger one */
    /* Only blocks of 16 keys that some row sees are kept; `stride` keys cover them and one block of padding. */
    int64_t blocks, stride;
    int64_t *position; /* [blocks] of each in the sequence, in blocks */
    int64_t *group; /* [blocks] and in the store */
    uint16_t *seen; /* [rows, stride / 16] a bit a key */
    int32_t *query; /* [rows, key width] */
    int16_t *operands; /* [pieces, rows, key width] */
    int32_t offsets[QUERY_PIECES][MAX_TILE_ROWS];
    int32_t *dots; /* [products, rows, stride] */
    int16_t *weights; /* [2 if wide, rows, stride] */
    int64_t parts; /* into which the keys are split between threads */
    int64_t *sums; /* [parts, rows, value width] */
} tile;

/* One worker's own. */
typedef struct {
    int32_t *amounts; /* [stride] */
    int64_t *logits; /* [stride] */
    int64_t *exact_logits; /* [stride] under `careful`'s rule */
    int32_t *lanes; /* [MAX_TILE_ROWS + 3, the wider width] */
} row_scratch;

INLINE int logit_bits(bool wide) { return wide ? 20 : 12; }
INLINE int64_t cap_in_units(scale cap, int bits) { return max64(rnd_shift(cap.mantissa, -cap.exponent - bits), 1); }

INLINE char *tensor_at(const intattn_tensor *tensor, int64_t batch, int64_t head, int64_t token) {
    return (char *)tensor->data + batch * tensor->batch_stride + head * tensor->head_stride +
           token * tensor->token_stride;
}

static inline void refuse(_Atomic int *status, intattn_status cause) {
    int known = atomic_load(status);
    while ((!known || (int)cause < known) && !atomic_compare_exchange_weak(status, &known, (int)cause)) continue;
}

/* Serves a checked call; the decoder enters here. */
intattn_status run_attention(const intattn_tier *tier, attention_call call);
