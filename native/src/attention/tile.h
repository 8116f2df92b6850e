/* The state of fused attention. A tile is a few rows (a query and a head each) that share one KV head. */
#pragma once
#include <stdatomic.h>

#include "../layout.h"

#define MAX_TILE_ROWS 32
#define VALUE_CHUNK_BLOCKS 32 /* 512 weights below 2^15, times codes up to 128, fit an int32 lane */
#define MAX_PIECE_WIDTH 512 /* likewise for a query's 16-bit pieces */
#define QUERY_PIECES 3
#define WIDE_PRODUCTS 4
#define WEIGHED_TOGETHER 4096 /* keys, over several short rows: one's sums across lanes then hide behind the next */
#define MAX_HEAD_BATCH MAX_TILE_ROWS /* vectors that are quantised together: whole sets of any tier's lanes */
#define HEAD_SCRATCH_ROWS (2 * MAX_HEAD_BATCH)

#define SPIKE (1 << 30) /* a flag on a key's peak */

/* What is kept beside int8 keys, to find the rows that they would get wrong. */
typedef struct {
    int32_t *peaks; /* null if nothing is; else [kv_heads, slots], packed like steps */
    int32_t *bounds; /* [kv_heads, 2]: the largest peak that was ever written, and the largest spike's */
    uint8_t *residuals;
    int planes; /* of those: `auto` measures a row with one, and a cache serves it with both */
    const intattn_tensor *floats; /* the keys as they came, for `careful` alone */
} key_details;

/* Vectors of one head each, which lie anywhere. */
typedef struct {
    intattn_dtype dtype;
    const char *data[MAX_HEAD_BATCH];
    scale scales[MAX_HEAD_BATCH]; /* of INT32 codes */
    int64_t ahead; /* bytes from each to one that will be read soon */
} head_vectors;

/* Keys and values on their way to a store. */
typedef struct {
    int count;
    head_vectors keys, values;
    int64_t places[MAX_HEAD_BATCH]; /* head * slots + slot */
    uint32_t scalar_sites;
    key_details details;
} head_batch;

/* Rows of a tensor that will be read soon. */
typedef struct {
    const char *data;
    int64_t heads, head_stride, tokens, token_stride, bytes;
} upcoming_rows;

/* What all tiles of a call share. */
typedef struct {
    const intattn_request *request;
    const intattn_store *store;
    key_details details;
    const intattn_page_table *table;
    /* For the decoder: q and y are INT32, with these scales by [token, head]. */
    const scale *q_scales;
    scale *y_scales;
    scale score_scale; /* times log2(e); signed */
    int64_t softcap; /* as a logit */
    intattn_scores score_kind;
    int64_t *scores, score_stride;
    uint8_t *wide_rows; /* null, or a store marks here the rows that it leaves to a finer one */
    upcoming_rows upcoming[2]; /* zeros, or the keys and values of the call that this thread will make next */
    bool mask_by_span; /* every span's first query has the mask's first row */
    bool only_marked; /* this is that finer store */
    _Atomic int *status; /* the lowest error of any row, so that it does not depend on the threads */
} attention_call;

typedef struct {
    int64_t token, head;
    bool served, biased;
    bool fine; /* it is scored with the keys' residuals */
    bool lane_bias; /* its biases suit the 32-bit form */
    const char *mask;
    uint16_t *seen; /* a bit a key: its own, or those of the row before */
    int64_t first_key, end_key;
    int64_t largest_bias; /* Q24 nats */
    int64_t largest_entry; /* the same, as the mask's own bits */
    int64_t logit_offset; /* what a fast row that is scored finely took from its logits */
    int32_t heavy_keys;
    int fraction_bits; /* of a wide weight */
} tile_row;

/* What is read and written for many rows at once. */
typedef struct {
    int32_t mantissa[MAX_TILE_ROWS], exponent[MAX_TILE_ROWS]; /* of the query's step */
    int32_t peak[MAX_TILE_ROWS], spike[MAX_TILE_ROWS]; /* the query's, and a mask: it is a spike */
    int32_t unit_mantissa[MAX_TILE_ROWS], unit_exponent[MAX_TILE_ROWS]; /* of the sums */
} row_lanes;

enum { UNSEEN, SEEN_BY_SOME, SEEN_BY_ALL };
#define BAND_FIELDS 4

#define MAX_FETCHED_ROWS 256

/* Rows that are fetched from memory a few at a time, while the products keep the core busy. */
typedef struct {
    const char *rows[MAX_FETCHED_ROWS];
    int64_t next, count, at_once, bytes;
    uintptr_t mask, mask_end, mask_at_once; /* the next tile's rows of it, which lie together */
} row_fetcher;

/* What only a fast tile has. */
typedef struct {
    bool rows_in_lanes; /* else keys have them */
    bool biased; /* some row is */
    bool see_alike; /* under a mask, all rows do */
    int64_t padded_rows; /* with the spare lanes, if rows have them */
    uint8_t *sight; /* [blocks] by which rows each is seen */
    uint16_t *seen_in_lanes; /* [blocks, padded rows] under a mask, a bit a key */
    int32_t *summaries; /* [bands, BAND_FIELDS, padded rows] */
    const int16_t *penalties[MAX_TILE_ROWS];
    char *outputs[MAX_TILE_ROWS];
    int32_t ranges[2][MAX_TILE_ROWS]; /* each row's first key and its end */
    int32_t top[MAX_TILE_ROWS], room[MAX_TILE_ROWS], reciprocal[MAX_TILE_ROWS]; /* see totals.h */
} band_state;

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
    int64_t number, tiles; /* of this tile, and of the call */
    int64_t tokens_ahead; /* to the queries that this thread is likely to take next */
    int rows;
    tile_row row[MAX_TILE_ROWS];
    row_lanes of;
    band_state bands;
    head_codes keys, values;
    const int64_t *ratios;
    ratio_plan plan;
    bool fast_scores, fast_values;
    bool short_sums; /* the weighted sums fit int32, and go straight to `outputs` */
    /* Only blocks of 16 keys that some row sees are kept; `stride` keys cover them and one block of padding. */
    int64_t blocks, stride;
    int64_t *position; /* [blocks] of each in the sequence, in blocks */
    int64_t *group; /* [blocks] and in the store */
    uint16_t *seen; /* [rows, stride / 16] */
    int32_t *query; /* [rows, key width], unless the operands hold all that is needed */
    int16_t *operands; /* [pieces, rows, key width] */
    int32_t offsets[QUERY_PIECES][MAX_TILE_ROWS];
    int32_t *dots; /* [products, rows, stride] */
    int16_t *weights; /* [2 if wide, rows, stride] */
    int64_t parts; /* into which the keys are split between threads */
    int64_t *sums; /* [parts, rows, value width] */
    int32_t *outputs; /* [rows, value width]: the sums, cut to 31 bits */
} tile;

/* One worker's own. */
typedef struct {
    int32_t *amounts; /* [stride, or WEIGHED_TOGETHER if that is more] */
    int64_t *logits; /* [stride] */
    int64_t *exact_logits; /* [stride] if the keys have details */
    int32_t *measured; /* [2, stride] if those hold residuals */
    row_fetcher fetcher;
    int32_t *lanes; /* [HEAD_SCRATCH_ROWS, the wider width] */
} row_scratch;

/* One arithmetic's kernels. Threads may share `scores` and `values` by parts of the keys. */
typedef struct {
    /* The scratch has HEAD_SCRATCH_ROWS padded heads. */
    void (*store_heads)(const intattn_store *store, head_batch *batch, int32_t *scratch);
    void (*begin)(tile *t, row_scratch *scratch);
    void (*scores)(tile *t, int64_t part, row_scratch *scratch);
    void (*weigh)(tile *t, int first_row, int end_row, row_scratch *scratch);
    void (*values)(tile *t, int64_t part, row_scratch *scratch);
    void (*finish)(tile *t, row_scratch *scratch);
    bool weighs_rows_apart; /* they may also share `weigh`, by rows */
} attention_stages;

INLINE bool is_wide(const tile *t) { return t->keys.planes > 1; }
INLINE int64_t *sums_of(const tile *t, int64_t part, int r) { return t->sums + (part * t->rows + r) * t->values.width; }
INLINE int logit_bits(bool wide) { return wide ? 20 : 12; }
INLINE int64_t cap_in_units(scale cap, int bits) { return max64(rnd_shift(cap.mantissa, -cap.exponent - bits), 1); }

INLINE char *tensor_at(const intattn_tensor *tensor, int64_t batch, int64_t head, int64_t token) {
    return (char *)tensor->data + batch * tensor->batch_stride + head * tensor->head_stride +
           token * tensor->token_stride;
}

/* Over [batch, heads, queries]. */
INLINE int64_t index_of(const tile *t, const tile_row *row) {
    return (t->span->batch * t->call->request->heads + row->head) * t->call->request->queries + row->token;
}

INLINE const char *query_of(const tile *t, const tile_row *row) {
    return tensor_at(&t->call->request->q, t->span->batch, row->head, row->token);
}

INLINE char *output_of(const tile *t, const tile_row *row) {
    return tensor_at(&t->call->request->y, t->span->batch, row->head, row->token);
}

static inline void refuse(_Atomic int *status, intattn_status cause) {
    int known = atomic_load(status);
    while ((!known || (int)cause < known) && !atomic_compare_exchange_weak(status, &known, (int)cause)) continue;
}

/* Serves a checked call; the decoder enters here. */
intattn_status run_attention(const intattn_tier *tier, attention_call call);
