/* A tile's queries, from the caller's tensor to the operands of its first product. */
#pragma once
#include "heads.h"
#include "../rows/score.h"

INLINE int16_t *operands_of(const tile *t, int piece, int r) {
    return t->operands + (piece * t->rows + r) * t->keys.width;
}

INLINE int query_pieces(const tile *t) {
    if (t->ratios) return t->plan.pieces;
    return is_wide(t) ? 2 : 1;
}

/* The queries take it on, so that a dot product needs only the two steps. */
INLINE scale size_of_score_scale(const attention_call *call) {
    return (scale){(int32_t)magnitude(call->score_scale.mantissa), call->score_scale.exponent};
}

/* One query as codes, under that size. It is finite, and the scale is not zero. */
static row scaled_query(const tile *t, int r, int32_t *codes) {
    const attention_call *call = t->call;
    const char *data = query_of(t, &t->row[r]);
    if (call->q_scales) {
        const scale own = call->q_scales[t->row[r].token * call->request->heads + t->row[r].head];
        return int32_row((const int32_t *)data, scale_mul(own, size_of_score_scale(call)));
    }
    scale unit = read_floats(codes, data, call->request->q.dtype, call->store->head_dim);
    return int32_row(codes, scale_mul(unit, size_of_score_scale(call)));
}

/* Wide dot products count in units of 256; rotating both sides multiplies by the block size. */
INLINE int dot_exponent(const tile *t) {
    if (is_wide(t)) return 8;
    return t->ratios ? 0 : 1 - bit_length(hadamard_size(t->keys.width));
}

/* Plain int8 codes become operands while they are still across the lanes. */
static void pack_operands(tile *t, int first, int count, vi32 *pairs) {
    const int64_t width = t->keys.width;
    vi32 sum = {0};
    for (int64_t i = 0; i < width / 2; i += 2) {
        sum = v_madd_add(sum, pairs[i] + pairs[i + 1], v_int16_ones());
        if (HAS_DOT4) {
            pairs[i / 2] = (vi32)(v_biased_quad(pairs + i) ^ 0x80808080);
        } else {
            pairs[i] = (vi32)((vi16)pairs[i] - 128);
            pairs[i + 1] = (vi32)((vi16)pairs[i + 1] - 128);
        }
    }
    store_rows_across(operands_of(t, 0, first), width * sizeof *t->operands, count, pairs, width / (HAS_DOT4 ? 4 : 2));
    v_store(t->offsets[0] + first, CODE_FLIP ? (128 * (int32_t)width - sum) * 128 : (vi32){0});
}

/* A word for each code again, in place. */
static void unpair(vi32 *codes, int64_t width) {
    for (int64_t i = width / 2 - 1; i >= 0; i--) {
        vi32 pair = codes[i];
        codes[2 * i] = (pair & 0xFFFF) - 128;
        codes[2 * i + 1] = (pair >> 16) - 128;
    }
}

static void negate(vi32 *codes, int64_t width, bool wide) {
    for (int64_t i = 0; i < (wide ? width : width / 2); i++) codes[i] = (wide ? 0 : 2 * (int32_t)PAIR_BIAS) - codes[i];
}

/* With ratios, or wide, a query has several pieces. */
static void split_operands(tile *t, int r) {
    int64_t width = t->keys.width;
    const int32_t *codes = t->query + r * width;
    int16_t *first = operands_of(t, 0, r);
    if (t->ratios) {
        split_query(first, t->rows * width, codes, t->ratios, t->call->store->head_dim, t->plan);
    } else {
        int16_t *second = operands_of(t, 1, r);
        for (int64_t d = 0; d < width; d++) {
            first[d] = (int16_t)((codes[d] + 128) >> 8);
            second[d] = (int8_t)codes[d];
        }
    }
    for (int piece = 0; piece < query_pieces(t); piece++)
        t->offsets[piece][r] = flip_offset(operands_of(t, piece, r), width);
}

static void name_queries(head_vectors *queries, const tile *t) {
    const attention_call *call = t->call;
    const intattn_tensor q = call->request->q;
    const int64_t heads = call->request->heads, batch = t->span->batch;
    queries->dtype = q.dtype;
    queries->ahead = t->tokens_ahead * q.token_stride;
    for (int r = 0; r < t->rows; r++) queries->data[r] = tensor_at(&q, batch, t->row[r].head, t->row[r].token);
    for (int r = 0; call->q_scales && r < t->rows; r++)
        queries->scales[r] = call->q_scales[t->row[r].token * heads + t->row[r].head];
}

INLINE void note_queries(tile *t, int first, const head_set *q) {
    if (v_sign_bits(q->not_finite)) refuse(t->call->status, INTATTN_QUERY_NOT_FINITE);
    v_store(t->of.mantissa + first, q->mantissa);
    v_store(t->of.exponent + first, q->exponent + dot_exponent(t));
    v_store(t->of.peak + first, q->peak);
    v_store(t->of.spike + first, v_is_spike(q, QUERY_SPIKE_STEPS) | q->lone);
}

static void quantise_queries(tile *t, int32_t *scratch) {
    const attention_call *call = t->call;
    const scale factor = size_of_score_scale(call);
    const bool fast = allows(call->request->scalar_sites, INTATTN_SITE_REQUANT);
    const head_form form = {call->store->head_dim,
                            &factor,
                            KEY_BITS,
                            is_wide(t),
                            !t->ratios,
                            fast,
                            .finds_lone = call->details.peaks != NULL};
    const bool plain = t->fast_scores && !t->ratios && !is_wide(t);
    const int64_t width = t->keys.width;
    head_vectors queries;
    head_sets all;
    name_queries(&queries, t);
    quantise_heads(&all, &queries, t->rows, &form, scratch);
    for (int first = 0; first < t->rows; first += LANES) {
        const head_set *q = &all.set[first / LANES];
        const int count = (int)min64(t->rows - first, LANES);
        if (call->score_scale.mantissa < 0) negate(q->codes, width, is_wide(t));
        note_queries(t, first, q);
        if (plain) {
            pack_operands(t, first, count, q->codes);
            continue;
        }
        if (!is_wide(t)) unpair(q->codes, width);
        store_rows_across(t->query + first * width, width * sizeof *t->query, count, q->codes, width);
    }
    for (int r = 0; t->fast_scores && !plain && r < t->rows; r++) split_operands(t, r);
}
