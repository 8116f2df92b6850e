/* intattn: bit-exact integer attention. Every function may be called from several threads at once. */
#ifndef INTATTN_H
#define INTATTN_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum {
    INTATTN_OK = 0,
    INTATTN_BAD_ARGUMENT, /* a null pointer, or a size, type or setting outside its limits */
    INTATTN_BAD_SCALE,
    INTATTN_NEGATIVE_WEIGHT,
    INTATTN_BAD_SLOT, /* a slot or page outside the store */
    INTATTN_BAD_MASK,
    INTATTN_QUERY_NOT_FINITE,
    INTATTN_KEY_NOT_FINITE,
    INTATTN_VALUE_NOT_FINITE,
    INTATTN_SCORE_OUT_OF_RANGE,
    INTATTN_WEIGHT_NOT_FINITE,
    INTATTN_NO_MEMORY,
    INTATTN_UNKNOWN_TIER,
    INTATTN_TIER_UNSUPPORTED,
    /* Those of intattn_model.h. */
    INTATTN_CANNOT_READ,
    INTATTN_WRONG_FORMAT,
    INTATTN_NOT_EXPORTED,
    INTATTN_NEWER_VERSION,
    INTATTN_TRUNCATED,
    INTATTN_CORRUPTED,
    INTATTN_OTHER_MODEL,
    INTATTN_BAD_TOKEN,
    INTATTN_BAD_TOKEN_MASK,
    INTATTN_PAST_CONTEXT,
    INTATTN_ALREADY_OVER
} intattn_status;

const char *intattn_status_message(intattn_status status);
int intattn_arithmetic_version(void);

/* ---- Tiers and threads ---- */

typedef struct intattn_tier intattn_tier;

/* A null name opens the best tier that this CPU runs. Handles are static and need no closing. */
intattn_status intattn_tier_open(const char *name, const intattn_tier **tier);
const char *intattn_tier_name(const intattn_tier *tier);
/* The cores that affinity and the cgroup quota allow. Wherever `threads` is asked for, 0 means this many. */
int intattn_default_threads(void);

typedef enum {
    INTATTN_SITE_TABLES,
    INTATTN_SITE_PROB_V,
    INTATTN_SITE_REQUANT,
    INTATTN_SITE_SOFTMAX,
    INTATTN_SITE_SCORE,
    INTATTN_SITES
} intattn_site;

/* Rows that took, and that skipped, a site's fast path since the process began. */
intattn_status intattn_counters(const intattn_tier *tier, intattn_site site, int64_t *taken, int64_t *skipped);

/* ---- Row kernels. Each serves `count` contiguous rows; outputs must not overlap inputs. ---- */

typedef enum {
    INTATTN_FLOAT32,
    INTATTN_FLOAT16,
    INTATTN_BFLOAT16,
    INTATTN_FLOAT64,
    INTATTN_BOOL,
    INTATTN_INT8,
    INTATTN_INT32,
    INTATTN_INT64
} intattn_dtype;

/* mantissa * 2^exponent, with the mantissa in [2^30, 2^31) and the exponent within +-4096. */
typedef struct {
    int32_t mantissa, exponent;
} intattn_scale;

typedef struct {
    const void *codes; /* [count, width] */
    const intattn_scale *scales; /* [count] */
    intattn_dtype dtype; /* INT8 or INT32; requant also takes INT64 */
} intattn_rows;

enum {
    INTATTN_MAX_ROW_WIDTH = 65536, /* of the score, RMSNorm and value rows; the others go to INTATTN_MAX_ROW_KEYS */
    INTATTN_MAX_ROW_KEYS = 16777216,
    INTATTN_MAX_HEAD_DIM = 32768,
    INTATTN_MAX_KEYS = 67108864,
    INTATTN_MAX_THREADS = 256
};

/* q, ratios [count, dim]; keys [count, length, dim]; scores [count, length] = rnd(sum(q * k * ratios) / 2^31). */
intattn_status intattn_score_rows(const intattn_tier *tier, int64_t count, int64_t length, int64_t dim, const int8_t *q,
                                  const int8_t *keys, const int64_t *ratios, int64_t *scores);
/* weights / sums = softmax(scores * scales), over [count, length]. */
intattn_status intattn_softmax_rows(const intattn_tier *tier, int64_t count, int64_t length, const int64_t *scores,
                                    const intattn_scale *scales, int32_t *weights, int64_t *sums);
/* p [count, length], not negative; values [count, length, dim]; out [count, dim]. */
intattn_status intattn_prob_v_rows(const intattn_tier *tier, int64_t count, int64_t length, int64_t dim,
                                   const int32_t *p, const int8_t *values, int64_t *out);
intattn_status intattn_requant_rows(const intattn_tier *tier, int64_t count, int64_t width, const intattn_rows *x,
                                    int8_t *codes, intattn_scale *scales);
/* `eps` may also be {0, 0}. */
intattn_status intattn_rmsnorm_rows(const intattn_tier *tier, int64_t count, int64_t width, const intattn_rows *x,
                                    const intattn_rows *gain, intattn_scale eps, int32_t *codes, intattn_scale *scales);
intattn_status intattn_swiglu_rows(const intattn_tier *tier, int64_t count, int64_t width, const intattn_rows *gate,
                                   const intattn_rows *up, int32_t *codes, intattn_scale *scales);
intattn_status intattn_residual_rows(const intattn_tier *tier, int64_t count, int64_t width, const intattn_rows *a,
                                     const intattn_rows *b, int32_t *codes, intattn_scale *scales);

/* ---- Attention ---- */

/* [batch, heads, tokens, last], the last axis contiguous. Strides are in bytes; 0 broadcasts an input. */
typedef struct {
    void *data;
    intattn_dtype dtype;
    int64_t batch_stride, head_stride, token_stride;
} intattn_tensor;

typedef enum {
    INTATTN_PRECISION_AUTO,
    INTATTN_PRECISION_INT8,
    INTATTN_PRECISION_WIDE,
    INTATTN_PRECISION_CAREFUL, /* as AUTO1, and wide wherever a spike meets a large channel */
    INTATTN_PRECISION_AUTO1, /* AUTO's first test alone, which misses roundings that add up */
    INTATTN_PRECISION_FAST /* byte weights; it reports no scores */
} intattn_precision;
typedef enum { INTATTN_SCORES_NONE, INTATTN_SCORES_RAW, INTATTN_SCORES_CAPPED, INTATTN_SCORES_SOFTMAX } intattn_scores;

/* One sequence. Its query i stands at position offset + i among its keys. */
typedef struct {
    int64_t batch, first_query, queries; /* its place in q, the mask and y */
    int64_t keys, offset;
    int64_t first_page; /* its place in the page table; intattn_attention ignores it */
} intattn_span;

/* Zero a request, then fill it in. Doubles are read as bit patterns; nothing computes with them. */
typedef struct {
    intattn_tensor q, y; /* floats; rows that no span names are left alone */
    int64_t batch, heads, queries; /* the extents of both */
    const intattn_span *spans;
    int64_t span_count;
    int64_t left, right; /* a query at p sees keys p - left to p + right; -1 is no bound, right = 0 is causal */
    double scale, softcap; /* a softcap of 0 is none */
    const double *sinks; /* null, or [heads] */
    intattn_tensor mask; /* null data, or BOOL, FLOAT32 or FLOAT64 */
    int64_t mask_keys; /* its last extent; later keys are hidden */
    uint32_t scalar_sites; /* 1 << site holds that site to its general form; the bits stay the same */
    int32_t threads;
} intattn_request;

typedef struct {
    intattn_tensor k, v; /* floats, [batch, kv_heads, keys, dim] */
    int64_t kv_heads, keys, head_dim, v_head_dim;
    intattn_precision precision;
    intattn_scores score_kind;
    /* If asked for: zeroed [batch, heads, queries, keys]; Q24 nats (INT64_MIN for a key that is not finite), or Q60. */
    int64_t *scores;
    uint8_t *wide_rows; /* null, or [batch, heads, queries]: set to whether the row was served wide */
} intattn_operands;

intattn_status intattn_attention(const intattn_tier *tier, const intattn_request *request,
                                 const intattn_operands *operands);

typedef enum { INTATTN_ARITHMETIC_INT8, INTATTN_ARITHMETIC_WIDE, INTATTN_ARITHMETIC_FAST } intattn_arithmetic;

/* Quantised keys and values in zeroed memory of the caller's, laid out for one tier. With dim rounded up to 16, the
 * codes take kv_heads * slots * dim bytes (three times that if wide), and the steps kv_heads * slots words. */
typedef struct {
    uint8_t *keys, *values;
    int32_t *key_steps, *value_steps;
    const int64_t *ratios; /* null, or [kv_heads, head_dim] in [0, 2^32): keys are scored by the Q31 row */
    int64_t slots; /* a multiple of 16 */
    int64_t kv_heads, head_dim, v_head_dim;
    int32_t wide; /* an intattn_arithmetic: 0 for int8, 1 for wide, 2 for fast */
} intattn_store;

/* Token i of k and v (batch entry 0) goes to slots[i], or nowhere if that is -1. Slots must be distinct.
 * A store with ratios takes INT8 keys. */
intattn_status intattn_store_write(const intattn_tier *tier, const intattn_store *store, const intattn_tensor *k,
                                   const intattn_tensor *v, const int64_t *slots, int64_t tokens, int32_t threads);

/* A span's key j is in slot pages[first_page + j / page_size] * page_size + j % page_size. */
typedef struct {
    const int64_t *pages;
    int64_t count, page_size; /* the size is a multiple of 16 */
} intattn_page_table;

intattn_status intattn_store_attend(const intattn_tier *tier, const intattn_store *store,
                                    const intattn_page_table *table, const intattn_request *request);

/* What int8 drops from a store's keys, in more zeroed memory of the caller's. With these the store has the precision
 * AUTO: a row that int8 would get wrong is scored from 23 bits. It must not be wide, nor have ratios. */
typedef struct {
    uint8_t *codes; /* twice the bytes of the store's keys */
    int32_t *peaks; /* as many as its key steps */
    int32_t *bounds; /* two for each KV head */
} intattn_residuals;

/* With null residuals, these are the two above. */
intattn_status intattn_store_write_auto(const intattn_tier *tier, const intattn_store *store,
                                        const intattn_residuals *residuals, const intattn_tensor *k,
                                        const intattn_tensor *v, const int64_t *slots, int64_t tokens, int32_t threads);
intattn_status intattn_store_attend_auto(const intattn_tier *tier, const intattn_store *store,
                                         const intattn_residuals *residuals, const intattn_page_table *table,
                                         const intattn_request *request);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
